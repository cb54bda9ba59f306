package addrset

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"go4.org/netipx"
)

// universe is small enough to compare every operation with a plain array, and includes both ends of both families.
var universe = func() (all []netip.Addr) {
	for _, start := range []string{"0.0.0.0", "255.255.255.248", "::", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fff8"} {
		for a, n := netip.MustParseAddr(start), 0; n < 8; a, n = a.Next(), n+1 {
			all = append(all, a)
		}
	}
	return all
}()

func randomSet(rnd *rand.Rand) Set {
	var ranges []Range
	for range rnd.IntN(6) {
		i := rnd.IntN(len(universe))
		ranges = append(ranges, netipx.IPRangeFrom(universe[i], universe[min(i+rnd.IntN(4), i|7)]))
	}
	return New(ranges...)
}

func TestOperationsMatchMembership(t *testing.T) {
	rnd := rand.New(rand.NewPCG(1, 1))
	for range 10_000 {
		a, b := randomSet(rnd), randomSet(rnd)
		overlaps, covers := false, true
		for _, addr := range universe {
			inA, inB := a.Contains(addr), b.Contains(addr)
			overlaps, covers = overlaps || inA && inB, covers && (inA || !inB)
			if a.Union(b).Contains(addr) != (inA || inB) || a.Intersect(b).Contains(addr) != (inA && inB) ||
				a.Minus(b).Contains(addr) != (inA && !inB) {
				t.Fatalf("{%v} and {%v} disagree at %v", a, b, addr)
			}
		}
		if a.Overlaps(b) != overlaps || a.Covers(b) != covers || a.Equal(b) != (a.Checksum() == b.Checksum()) {
			t.Fatalf("a predicate is wrong for {%v} and {%v}", a, b)
		}
		// The library's own operations give the canonical form.
		var union, rest netipx.IPSetBuilder
		c := randomSet(rnd)
		for _, r := range a.Ranges() {
			union.AddRange(r)
			rest.AddRange(r)
		}
		for _, r := range slices.Concat(b.Ranges(), c.Ranges()) {
			union.AddRange(r)
			rest.RemoveRange(r)
		}
		for builder, got := range map[*netipx.IPSetBuilder]Set{&union: a.Union(b, c), &rest: a.Minus(b).Minus(c)} {
			if want, err := builder.IPSet(); err != nil || !slices.Equal(got.Ranges(), want.Ranges()) {
				t.Fatalf("{%v}, {%v} and {%v} give {%v}, want %v", a, b, c, got, want.Ranges())
			}
		}
		removed, added := a.Diff(b)
		if !a.Minus(removed).Union(added).Equal(b) || a.Len()-removed.Len()+added.Len() != b.Len() {
			t.Fatalf("{%v} less {%v} plus {%v} is not {%v}", a, removed, added, b)
		}
		if !a.Patch(removed, added).Equal(b) || !a.Patch(b, c).Equal(a.Minus(b).Union(c)) || !a.Patch(removed, c).Equal(a.Minus(removed).Union(c)) {
			t.Fatalf("patching {%v} goes wrong with {%v} and {%v}", a, b, c)
		}
		if rest := All.Minus(a); !MustParse(rest.String()).Equal(rest) {
			t.Fatalf("{%v} does not survive its text form", rest)
		}
	}
}

func TestParseRangeNamesTheRemedy(t *testing.T) {
	for text, want := range map[string]string{
		"10.1.0.5/24":       "write 10.1.0.0/24 for the network, or 10.1.0.5/32 for the one address",
		"10.01.0.5":         "leading zero",
		"10.0.0.0/33":       "from 0 to 32",
		"::ffff:10.0.0.1":   "write 10.0.0.1",
		"fe80::1%eth0":      "write fe80::1",
		"10.0.0.9-10.0.0.1": "write 10.0.0.1-10.0.0.9",
		"10.0.0.1-::1":      "mixes IPv4 and IPv6",
	} {
		if _, err := ParseRange(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
