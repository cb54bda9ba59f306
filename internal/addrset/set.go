// Package addrset holds sets of IPv4 and IPv6 addresses in one canonical form.
package addrset

import (
	"crypto/sha256"
	"encoding/hex"
	"net/netip"
	"slices"
	"sort"

	"go4.org/netipx"
)

// Range is an inclusive range of addresses of one family.
type Range = netipx.IPRange

// Set is an immutable set of addresses. The zero value is empty.
//
// Its ranges are sorted, IPv4 first, and neither overlap nor touch, so equal sets have equal ranges.
type Set struct{ ranges []Range }

// Every address of one family, and of both.
var (
	AllV4 = MustParse("0.0.0.0/0")
	AllV6 = MustParse("::/0")
	All   = AllV4.Union(AllV6)
)

// New returns the union of the ranges.
func New(ranges ...Range) Set {
	var b netipx.IPSetBuilder
	for _, r := range ranges {
		b.AddRange(r)
	}
	return build(&b)
}

// OfAddrs returns the set that holds exactly these addresses.
func OfAddrs(addrs ...netip.Addr) Set {
	var b netipx.IPSetBuilder
	for _, a := range addrs {
		b.Add(a)
	}
	return build(&b)
}

// OfPrefixes returns the union of the prefixes.
func OfPrefixes(prefixes ...netip.Prefix) Set {
	var b netipx.IPSetBuilder
	for _, p := range prefixes {
		b.AddPrefix(p)
	}
	return build(&b)
}

func build(b *netipx.IPSetBuilder) Set {
	set, err := b.IPSet()
	if err != nil {
		panic("addrset: " + err.Error()) // Parsing is the only source of ranges, and refuses invalid ones.
	}
	return Set{set.Ranges()}
}

// Ranges returns the canonical ranges. The caller must not change them.
func (s Set) Ranges() []Range { return s.ranges }

// Len is the number of ranges.
func (s Set) Len() int { return len(s.ranges) }

// IsZero reports whether the set is empty.
func (s Set) IsZero() bool { return len(s.ranges) == 0 }

// First returns the lowest address of a set that is not empty.
func (s Set) First() netip.Addr { return s.ranges[0].From() }

// Equal reports whether both sets hold the same addresses.
func (s Set) Equal(o Set) bool { return slices.Equal(s.ranges, o.ranges) }

// V4 returns the IPv4 part.
func (s Set) V4() Set { return Set{s.ranges[:s.firstV6()]} }

// V6 returns the IPv6 part.
func (s Set) V6() Set { return Set{s.ranges[s.firstV6():]} }

func (s Set) firstV6() int {
	return sort.Search(len(s.ranges), func(i int) bool { return s.ranges[i].From().Is6() })
}

// search returns the index of the first range that ends at or after a.
func (s Set) search(a netip.Addr) int {
	return sort.Search(len(s.ranges), func(i int) bool { return !s.ranges[i].To().Less(a) })
}

// Contains reports whether a is in the set.
func (s Set) Contains(a netip.Addr) bool {
	i := s.search(a)
	return i < len(s.ranges) && s.ranges[i].Contains(a)
}

// Union returns the addresses in s or in any of the others.
func (s Set) Union(others ...Set) Set {
	all := slices.Clone(s.ranges)
	for _, o := range others {
		all = append(all, o.ranges...)
	}
	return New(all...)
}

// Intersect returns the addresses in both sets. Its cost follows the smaller set.
func (s Set) Intersect(o Set) Set {
	if s.Len() > o.Len() {
		s, o = o, s
	}
	var out []Range
	for _, r := range s.ranges {
		for _, q := range o.ranges[o.search(r.From()):] {
			if r.To().Less(q.From()) {
				break
			}
			from, to := r.From(), r.To()
			if from.Less(q.From()) {
				from = q.From()
			}
			if q.To().Less(to) {
				to = q.To()
			}
			out = append(out, netipx.IPRangeFrom(from, to))
		}
	}
	return Set{out}
}

// Overlaps reports whether the sets share an address.
func (s Set) Overlaps(o Set) bool {
	if s.Len() > o.Len() {
		s, o = o, s
	}
	return slices.ContainsFunc(s.ranges, func(r Range) bool {
		i := o.search(r.From())
		return i < len(o.ranges) && o.ranges[i].Overlaps(r)
	})
}

// Minus returns the addresses of s that are not in o.
func (s Set) Minus(o Set) Set {
	if !s.Overlaps(o) {
		return s
	}
	var b netipx.IPSetBuilder
	for _, r := range s.ranges {
		b.AddRange(r)
	}
	for _, r := range o.ranges {
		b.RemoveRange(r)
	}
	return build(&b)
}

// Covers reports whether every address of o is in s.
func (s Set) Covers(o Set) bool { return s.Intersect(o).Equal(o) }

// Diff returns the whole ranges that s has and next lacks, and those that next has and s lacks.
// A range that both have is in neither, so applying the difference never disturbs it.
func (s Set) Diff(next Set) (removed, added Set) {
	a, b := s.ranges, next.ranges
	for len(a) > 0 || len(b) > 0 {
		switch {
		case len(a) > 0 && len(b) > 0 && a[0] == b[0]:
			a, b = a[1:], b[1:]
		case len(b) == 0 || len(a) > 0 && a[0].From().Less(b[0].From()):
			removed.ranges, a = append(removed.ranges, a[0]), a[1:]
		default:
			added.ranges, b = append(added.ranges, b[0]), b[1:]
		}
	}
	return removed, added
}

// Checksum identifies the set's contents.
func (s Set) Checksum() string {
	h := sha256.New()
	buf := make([]byte, 0, 33)
	for _, r := range s.ranges {
		buf = append(buf[:0], byte(r.From().BitLen()))
		buf, _ = r.From().AppendBinary(buf) // Cannot fail.
		buf, _ = r.To().AppendBinary(buf)
		h.Write(buf)
	}
	return hex.EncodeToString(h.Sum(nil)[:16])
}
