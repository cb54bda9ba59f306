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
func New(ranges ...Range) Set { return canonical(slices.Clone(ranges)) }

// OfAddrs returns the set that holds exactly these addresses.
func OfAddrs(addrs ...netip.Addr) Set {
	ranges := make([]Range, len(addrs))
	for i, a := range addrs {
		ranges[i] = netipx.IPRangeFrom(a, a)
	}
	return canonical(ranges)
}

// OfPrefixes returns the union of the prefixes.
func OfPrefixes(prefixes ...netip.Prefix) Set {
	ranges := make([]Range, len(prefixes))
	for i, p := range prefixes {
		ranges[i] = netipx.RangeOfPrefix(p)
	}
	return canonical(ranges)
}

// canonical sorts and merges ranges in place.
func canonical(ranges []Range) Set {
	slices.SortFunc(ranges, func(a, b Range) int { return a.From().Compare(b.From()) })
	out := ranges[:0]
	for _, r := range ranges {
		if !r.IsValid() {
			panic("addrset: invalid range " + r.String()) // Parsing is the only source of ranges, and refuses invalid ones.
		}
		out = extend(out, r)
	}
	return of(out)
}

// of makes a set of canonical ranges. It lets go of a buffer that they fill less than half.
func of(ranges []Range) Set {
	switch {
	case len(ranges) == 0:
		return Set{}
	case 2*len(ranges) < cap(ranges):
		return Set{slices.Clone(ranges)}
	}
	return Set{ranges}
}

// joins reports whether a range overlaps or touches one that does not start before it.
func joins(a, b Range) bool { return !a.To().Less(b.From()) || a.To().Next() == b.From() }

// extend adds to canonical ranges one that starts before none of them.
func extend(ranges []Range, r Range) []Range {
	n := len(ranges) - 1
	if n < 0 || !joins(ranges[n], r) {
		return append(ranges, r)
	}
	if ranges[n].To().Less(r.To()) {
		ranges[n] = netipx.IPRangeFrom(ranges[n].From(), r.To())
	}
	return ranges
}

// below counts the ranges that end before an address. Its cost follows the answer, so that a walk
// through two sets is linear if they are alike in size, and logarithmic if one is small.
func below(ranges []Range, a netip.Addr) int {
	limit := 1
	for limit < len(ranges) && ranges[limit-1].To().Less(a) {
		limit *= 2
	}
	return sort.Search(min(limit, len(ranges)), func(i int) bool { return !ranges[i].To().Less(a) })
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
func (s Set) Equal(o Set) bool {
	return s.Len() == o.Len() && (s.IsZero() || &s.ranges[0] == &o.ranges[0] || slices.Equal(s.ranges, o.ranges))
}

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
	switch n := len(others); {
	case n == 0:
		return s
	case n > 1:
		return s.Union(others[:n/2]...).Union(others[n/2].Union(others[n/2+1:]...))
	case s.IsZero():
		return others[0]
	case others[0].IsZero():
		return s
	}
	a, b := s.ranges, others[0].ranges
	out := make([]Range, 0, len(a)+len(b))
	for len(a)+len(b) > 0 {
		if len(a) == 0 || len(b) > 0 && b[0].From().Less(a[0].From()) {
			a, b = b, a
		}
		out, a = extend(out, a[0]), a[1:]
		if len(a) == 0 || joins(out[len(out)-1], a[0]) {
			continue
		}
		// What comes before the other set's next range needs no looking at.
		n := len(a)
		if len(b) > 0 {
			n = below(a, b[0].From())
		}
		out, a = append(out, a[:n]...), a[n:]
	}
	return of(out)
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
	out, rest, cuts := make([]Range, 0, s.Len()+1), s.ranges, o.ranges
	for len(rest) > 0 {
		if cuts = cuts[below(cuts, rest[0].From()):]; len(cuts) == 0 {
			break
		}
		if n := below(rest, cuts[0].From()); n > 0 {
			out, rest = append(out, rest[:n]...), rest[n:]
			continue
		}
		from, to := rest[0].From(), rest[0].To()
		for rest = rest[1:]; from.IsValid() && len(cuts) > 0 && !to.Less(cuts[0].From()); {
			if from.Less(cuts[0].From()) {
				out = append(out, netipx.IPRangeFrom(from, cuts[0].From().Prev()))
			}
			if cuts[0].To().Less(to) {
				from, cuts = cuts[0].To().Next(), cuts[1:]
			} else {
				from = netip.Addr{} // Nothing is left of it, and the cut may reach into the next.
			}
		}
		if from.IsValid() {
			out = append(out, netipx.IPRangeFrom(from, to))
		}
	}
	return of(append(out, rest...))
}

// Covers reports whether every address of o is in s.
func (s Set) Covers(o Set) bool {
	rest := s.ranges
	for _, r := range o.ranges {
		if rest = rest[below(rest, r.To()):]; len(rest) == 0 || r.From().Less(rest[0].From()) {
			return false
		}
	}
	return true
}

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

// Patch returns s without one set and with another. If they are what Diff gave, that takes one copy of s.
func (s Set) Patch(removed, added Set) Set {
	rest, gone, come := s.ranges, removed.ranges, added.ranges
	out := make([]Range, 0, max(len(rest)-len(gone), 0)+len(come))
	for len(gone)+len(come) > 0 {
		removes := len(come) == 0 || len(gone) > 0 && !come[0].To().Less(gone[0].From())
		var r Range
		if removes {
			r, gone = gone[0], gone[1:]
		} else {
			r, come = come[0], come[1:]
		}
		n := below(rest, r.From())
		out, rest = append(out, rest[:n]...), rest[n:]
		switch {
		case removes && len(rest) > 0 && rest[0] == r:
			rest = rest[1:]
		case removes || len(out) > 0 && joins(out[len(out)-1], r) || len(rest) > 0 && joins(r, rest[0]):
			return s.Minus(removed).Union(added)
		default:
			out = append(out, r)
		}
	}
	return of(append(out, rest...))
}

// Checksum identifies the set's contents.
func (s Set) Checksum() string {
	h := sha256.New()
	const chunk, longest = 4096, 33
	buf := make([]byte, 0, min(chunk, longest*s.Len())+longest)
	for _, r := range s.ranges {
		if r.From().Is4() {
			from, to := r.From().As4(), r.To().As4()
			buf = append(append(append(buf, 32), from[:]...), to[:]...)
		} else {
			from, to := r.From().As16(), r.To().As16()
			buf = append(append(append(buf, 128), from[:]...), to[:]...)
		}
		if len(buf) >= chunk {
			h.Write(buf)
			buf = buf[:0]
		}
	}
	h.Write(buf)
	return hex.EncodeToString(h.Sum(nil)[:16])
}
