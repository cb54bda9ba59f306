package nft_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/lab"
	"sluice/internal/nft"
	"sluice/internal/program"
)

// awaitDrift asks until the kernel reports some.
func (d *device) awaitDrift() (drift string) {
	d.t.Helper()
	ctx, cancel := context.WithTimeout(d.t.Context(), time.Minute)
	defer cancel()
	if lab.Until(ctx, func() bool { drift = must(d.Drift()); return drift != "" }) != nil {
		d.t.Fatal("the drift was not seen")
	}
	return drift
}

func foreignSet(ranges int) string {
	return "add table inet other; add set inet other big { type ipv4_addr; flags interval; }; add element inet other big { " + strings.Join(manyRanges(ranges).Strings(), ", ") + " }"
}

func TestLargeSetsAreOnlyReadAfterAChange(t *testing.T) {
	t.Parallel()
	d := newDevice(t)
	rules := nft.Lower(load(t, withGroup).Devices["d"].Program).WithMembers(program.Members{"g": manyRanges(5000)})
	d.apply(rules)
	bytes := d.CountBytesRead()
	read := func(what string, most int) {
		t.Helper()
		*bytes = 0
		if drift := must(d.Drift()); drift != "" || *bytes > most {
			t.Errorf("%s, the check found %q and read %d bytes", what, drift, *bytes)
		}
	}
	read("with no change", 200)
	// The elements of either set are some 200 KB.
	d.nft(foreignSet(4000))
	read("after a large foreign set was loaded", 60_000)
	read("with no further change", 200)

	for _, tamper := range []string{
		"delete element inet sluice group_g_v4 { 10.0.7.0/25 }",
		"add element inet sluice group_g_v4 { 192.0.2.0/24 }",
		// The number of elements stays the same.
		"delete element inet sluice group_g_v4 { 10.0.7.0/25 }; add element inet sluice group_g_v4 { 192.0.2.0/24 }",
	} {
		d.nft(tamper)
		drift, ops := d.awaitDrift(), d.apply(rules)
		if drift != "changes to set group_g_v4" || ops.ElementsAdded != strings.Count(tamper, "delete") || ops.ElementsDeleted != strings.Count(tamper, "add") {
			t.Errorf("%s was seen as %q, and repaired by %v", tamper, drift, ops)
		}
	}
}

func TestAChangeThatMeetsTamperingStillReportsIt(t *testing.T) {
	t.Parallel()
	d := newDevice(t)
	rules := nft.Lower(load(t, withGroup).Devices["d"].Program)
	d.apply(rules.WithMembers(program.Members{"g": manyRanges(3000)}))
	d.nft("delete element inet sluice group_g_v4 { 10.0.7.0/25 }; add element inet sluice group_g_v4 { 192.0.2.0/24 }")
	d.apply(rules.WithMembers(program.Members{"g": manyRanges(3)}))
	if listed, drift := d.nft("list set inet sluice group_g_v4"), must(d.Drift()); strings.Count(listed, "/2") != 3 || drift == "" {
		t.Errorf("the drift is %q, and the set:\n%s", drift, listed)
	}
}

func TestTheTableMayGoWhileItIsRead(t *testing.T) {
	t.Parallel()
	d, rules := newDevice(t), lowerList(t, hostRules(20))
	for times := range 24 {
		for name, read := range map[string]func() error{
			"a preview":    func() error { d.reopen(); d.deleteAfter(times); _, err := d.Preview(rules); return err },
			"the counters": func() error { d.deleteAfter(times); _, err := d.Counters(); return err },
		} {
			d.apply(rules)
			if err := read(); err != nil {
				t.Fatalf("%s, with the table deleted after %d replies: %v", name, times, err)
			}
			d.AfterReceiving(0, func() {})
		}
	}
}

func (d *device) deleteAfter(replies int) {
	d.AfterReceiving(replies, func() { d.nft("delete table inet sluice") })
}

func TestAnErrorAfterTheCommitIsFoundOut(t *testing.T) {
	t.Parallel()
	d := newDevice(t)
	rules := nft.Lower(load(t, withGroup).Devices["d"].Program)
	d.apply(rules.WithMembers(program.Members{"g": manyRanges(2)}))
	d.OverflowAfterNextBatch()
	d.apply(rules.WithMembers(program.Members{"g": manyRanges(5)}))
	if listed, drift := d.nft("list set inet sluice group_g_v4"), must(d.Drift()); strings.Count(listed, "/25") != 5 || drift != "" {
		t.Errorf("the drift is %q, and the set:\n%s", drift, listed)
	}
}

func TestOverlappingBlocksEndWithTheLast(t *testing.T) {
	t.Parallel()
	d := newDevice(t)
	soon, late := time.Now().Add(time.Hour).Truncate(time.Second).UTC(), time.Now().Add(2*time.Hour).Truncate(time.Second).UTC()
	rules := nft.Lower(load(t, withGroup).Devices["d"].Program).With(nft.Overrides{Paused: true, PausedUntil: soon, Blocks: nft.NewBlocks([]nft.Block{
		{Addrs: addrset.MustParse("192.0.2.0/24", "::/0"), Until: soon}, {Addrs: addrset.MustParse("192.0.2.128/25"), Until: late}, {Addrs: addrset.MustParse("192.0.2.255")},
	})})
	d.apply(rules)
	elements := strings.Split(d.nft("list set inet sluice blocked_v4"), ",")[1:] // The first comma is among the flags.
	for i, want := range [][2]string{{"192.0.2.0/25", soon.Format(time.RFC3339)}, {"192.0.2.128-192.0.2.254", late.Format(time.RFC3339)}, {"192.0.2.255 }", ""}} {
		if !strings.Contains(elements[i], want[0]) || !strings.Contains(elements[i], want[1]) {
			t.Errorf("%q is not %v", elements[i], want)
		}
	}
	if d.reopen(); !d.apply(rules).IsZero() {
		t.Error("the overrides do not read back")
	}
}

// BenchmarkDrift is the time from tampering to the end of the repair, without the agent's rest between checks.
func BenchmarkDrift(b *testing.B) {
	for _, c := range []struct{ name, tamper string }{
		{"nothing", ""},
		{"foreign", "add rule inet other c counter"},
		{"rule", "insert rule inet sluice input accept"},
		{"flush", "delete table inet sluice"},
		{"element", "add element inet sluice group_g_v4 { 192.0.2.1 }"},
	} {
		for _, ranges := range []int{1000, 100_000} {
			b.Run(fmt.Sprint(c.name, "/", ranges), func(b *testing.B) {
				d := newDevice(b)
				rules := nft.Lower(load(b, withGroup).Devices["d"].Program).WithMembers(program.Members{"g": manyRanges(ranges)})
				d.nft(foreignSet(100_000) + "; add chain inet other c")
				d.apply(rules)
				for b.Loop() {
					if c.tamper != "" {
						b.StopTimer()
						d.nft(c.tamper)
						b.StartTimer()
					}
					if must(d.Drift()); c.tamper != "" && c.name != "foreign" && d.apply(rules).IsZero() {
						b.Fatal("nothing was repaired")
					}
				}
			})
		}
	}
}
