package nft

import (
	"net/netip"
	"slices"

	"sluice/internal/packet"
)

// A long list of rules is laid out as layers, which a packet meets in order. A layer is one rule as it
// stands, or a hash map of entries that all have the same shape, so that at most one of them can match.
//
// An entry may go ahead of earlier ones, but never of one that could match the same packet. So every
// packet is decided, counted and logged by the first rule that matches it, as if the list were walked.

// shape is what the entries of one map have in common.
type shape struct {
	family packet.Family
	// proto is anyProto if the entries are not confined to one.
	proto int
	// srcBits and dstBits are how much of each address is in the key, and byPort says whether the destination port is.
	srcBits, dstBits int
	byPort           bool
	// rest is the text of the conditions that are not in the key.
	rest string
}

const anyProto = -1

func (s shape) hasKey() bool { return s.srcBits > 0 || s.dstBits > 0 || s.byPort }

// entry is a part of a rule. Its prefixes and ports hold every packet that it matches, and may hold more.
type entry struct {
	shape    *shape
	src, dst netip.Prefix
	ports    packet.Range
	// rule is its place in the list.
	rule int
}

func (s *shape) excludes(o *shape) bool {
	return s.family != o.family || s.proto != o.proto && s.proto != anyProto && o.proto != anyProto
}

func (e *entry) meets(o *entry) bool {
	return e.ports.First <= o.ports.Last && o.ports.First <= e.ports.Last && !e.shape.excludes(o.shape) && e.dst.Overlaps(o.dst) && e.src.Overlaps(o.src)
}

// lens is the part of the key that two shapes share. Entries of the two can only meet if they agree in it.
type lens struct {
	srcBits, dstBits int
	byPort           bool
}

type glimpse struct {
	src, dst [16]byte
	port     uint16
}

func (l lens) of(e *entry) glimpse {
	g := glimpse{src: netip.PrefixFrom(e.src.Addr(), l.srcBits).Masked().Addr().As16(), dst: netip.PrefixFrom(e.dst.Addr(), l.dstBits).Masked().Addr().As16()}
	if l.byPort {
		g.port = e.ports.First
	}
	return g
}

type layer struct {
	// shape is nil for a rule as it stands.
	shape   *shape
	entries []entry
	// rules counts those that it has entries of.
	rules   int
	indexes map[lens]*index
}

// index has what a lens sees of a layer's first entries.
type index struct {
	entries int
	seen    map[glimpse]bool
}

// meets reports whether some packet may match both the entry and the layer. If both have one shape, it is exact.
func (l *layer) meets(e *entry) bool {
	const few = 8
	if l.shape == nil || len(l.entries) <= few {
		for i := range l.entries {
			if l.entries[i].meets(e) {
				return true
			}
		}
		return false
	}
	if l.shape.excludes(e.shape) {
		return false
	}
	shared := lens{min(l.shape.srcBits, e.shape.srcBits), min(l.shape.dstBits, e.shape.dstBits), l.shape.byPort && e.shape.byPort}
	ix := l.indexes[shared]
	if ix == nil {
		ix = &index{seen: map[glimpse]bool{}}
		l.indexes[shared] = ix
	}
	for ; ix.entries < len(l.entries); ix.entries++ {
		ix.seen[shared.of(&l.entries[ix.entries])] = true
	}
	return ix.seen[shared.of(e)]
}

// reach is how many layers an entry can go ahead of. It keeps the work linear in a list that will not form maps.
const reach = 512

type layout struct {
	layers []*layer
	// first is the place of each shape's first layer.
	first map[*shape]int
}

// place puts an entry in the earliest layer that it may be in, so that an edit moves only the entries that it meets.
func (o *layout) place(e entry) {
	var into *layer
	first, known := o.first[e.shape]
	for i := len(o.layers) - 1; known && i >= max(first, len(o.layers)-reach); i-- {
		l := o.layers[i]
		if met := l.meets(&e); met && l.shape == e.shape {
			return // An earlier rule takes all its packets.
		} else if met {
			break
		}
		if l.shape == e.shape {
			into = l
		}
	}
	if !known {
		o.first[e.shape] = len(o.layers)
	}
	if into == nil {
		into = &layer{shape: e.shape, indexes: map[lens]*index{}}
		o.layers = append(o.layers, into)
	}
	if n := len(into.entries); n == 0 || into.entries[n-1].rule != e.rule {
		into.rules++
	}
	into.entries = append(into.entries, e)
}

// layOut arranges rules, given as their entries. Those that would be in a map of fewer than least rules stand as they are.
func layOut(rules [][]entry, least int) []*layer {
	// A rule of many shapes would cost more look-ups than it saves comparisons.
	const mostShapes = 8
	stands, users := make([]bool, len(rules)), map[*shape]int{}
	for i, entries := range rules {
		var shapes []*shape
		for _, e := range entries {
			if len(shapes) <= mostShapes && !slices.Contains(shapes, e.shape) {
				shapes = append(shapes, e.shape)
				users[e.shape]++
			}
		}
		stands[i] = len(shapes) > mostShapes
	}
	for i, entries := range rules {
		stands[i] = stands[i] || slices.ContainsFunc(entries, func(e entry) bool { return !e.shape.hasKey() || users[e.shape] < least })
	}

	// Taking a rule out of a small map can make another map small. Every layout is right, so there is no need to go on for long.
	const passes = 3
	for pass := 1; ; pass++ {
		o := layout{first: map[*shape]int{}}
		for i, entries := range rules {
			if stands[i] {
				o.layers = append(o.layers, &layer{entries: entries})
				continue
			}
			for _, e := range entries {
				o.place(e)
			}
		}
		settled := true
		for _, l := range o.layers {
			if l.shape != nil && l.rules < least {
				for _, e := range l.entries {
					stands[e.rule], settled = true, false
				}
			}
		}
		if settled || pass == passes {
			return o.layers
		}
	}
}
