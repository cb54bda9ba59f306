package importer

import (
	"maps"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// Own is the link of the device's own end.
const Own packet.Pattern = ""

// Where is a set of ends of flows: for each interface, some addresses. An interface has those of the
// most specific pattern that matches it, or none. Values are never changed.
type Where map[packet.Pattern]addrset.Set

// On returns the addresses on the interfaces that a pattern matches, or at the device itself.
func On(link packet.Pattern, addrs addrset.Set) Where { return Where{link: addrs} }

// Everywhere returns the addresses on every interface and at the device itself.
func Everywhere(addrs addrset.Set) Where { return Where{Own: addrs, packet.AnyInterface: addrs} }

// At returns the addresses on an interface. A pattern stands for the interfaces that it wins.
func (w Where) At(link packet.Pattern) addrset.Set {
	if addrs, ok := w[link]; ok || link == Own {
		return addrs
	}
	for name, _ := link.Prefix(); ; name = name[:len(name)-1] {
		if addrs, ok := w[packet.Pattern(name+"*")]; ok || name == "" {
			return addrs
		}
	}
}

func (w Where) combine(o Where, op func(a, b addrset.Set) addrset.Set) Where {
	out := make(Where, len(w)+len(o))
	for link, addrs := range w {
		out[link] = op(addrs, o.At(link))
	}
	for link, addrs := range o {
		if _, done := out[link]; !done {
			out[link] = op(w.At(link), addrs)
		}
	}
	return out
}

// Union returns the ends in either set.
func (w Where) Union(o Where) Where {
	return w.combine(o, func(a, b addrset.Set) addrset.Set {
		switch {
		case a.IsZero():
			return b
		case b.IsZero():
			return a
		}
		return a.Union(b)
	})
}

// Intersect returns the ends in both sets.
func (w Where) Intersect(o Where) Where { return w.combine(o, addrset.Set.Intersect) }

// Minus returns the ends that are not in o.
func (w Where) Minus(o Where) Where { return w.combine(o, addrset.Set.Minus) }

// anyLink reports whether a relation holds between the two sets on some link.
func (w Where) anyLink(o Where, holds func(a, b addrset.Set) bool) bool {
	for _, side := range [...]Where{w, o} {
		for link := range side {
			if holds(w.At(link), o.At(link)) {
				return true
			}
		}
	}
	return false
}

// Overlaps reports whether the sets share an end.
func (w Where) Overlaps(o Where) bool { return w.anyLink(o, addrset.Set.Overlaps) }

// Covers reports whether every end of o is in the set.
func (w Where) Covers(o Where) bool {
	return !w.anyLink(o, func(a, b addrset.Set) bool { return !covers(a, b) })
}

// covers is quick to tell that a long list of hosts does not cover a whole network.
func covers(a, b addrset.Set) bool { return b.IsZero() || a.Contains(b.First()) && a.Covers(b) }

// Equal reports whether the sets hold the same ends.
func (w Where) Equal(o Where) bool {
	return !w.anyLink(o, func(a, b addrset.Set) bool { return !a.Equal(b) })
}

// IsEmpty reports whether the set holds no end.
func (w Where) IsEmpty() bool { return w.Equal(nil) }

// Addrs returns the addresses that the set has anywhere.
func (w Where) Addrs() addrset.Set { return addrset.Set{}.Union(slices.Collect(maps.Values(w))...) }

// Links returns the patterns that the set tells apart, in name order.
func (w Where) Links() []packet.Pattern { return slices.Sorted(maps.Keys(w)) }
