package reach

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// End is a set of addresses that each of several tables puts in one class.
// It joins all the interfaces on which that is so.
type End struct {
	// Own says that this is the device's own end.
	Own bool
	// Classes has one class for each table, or nil where the table puts the end in no zone.
	Classes []*program.Class
	// names has the classes' names.
	names []className
	// of has the pieces of the whole cut, and first is the place of this end's first.
	of    *pieces
	first int32
	field flowset.Field
	// addrs and flows are worked out on first use, which most ends never see.
	addrs addrset.Set
	flows flowset.Set
}

// pieces are the addresses behind every interface, in order. A fleet has hundreds of cuts of hundreds
// of ends each, so they are kept in one list without pointers.
type pieces struct {
	ifaces []string
	list   []piece
}

// piece, like span, starts after the one before it.
type piece struct {
	to point
	// iface is a place in ifaces, and next that of the same end's next piece, or zero.
	iface, next int32
}

// parts yields the end's addresses, and the interface of each.
func (e *End) parts(yield func(addrset.Range, string) bool) {
	list := e.of.list
	for i := e.first; ; i = list[i].next {
		from := firstPoint
		if i > 0 {
			from = list[i-1].to.next()
		}
		if !yield(netipx.IPRangeFrom(from.addr(), list[i].to.addr()), e.of.ifaces[list[i].iface]) || list[i].next == 0 {
			return
		}
	}
}

func (e *End) firstInterface() string { return e.of.ifaces[e.of.list[e.first].iface] }

// Addrs returns the end's addresses.
func (e *End) Addrs() addrset.Set {
	if e.addrs.IsZero() {
		var ranges []addrset.Range
		for r := range e.parts {
			ranges = append(ranges, r)
		}
		e.addrs = addrset.New(ranges...)
	}
	return e.addrs
}

// Flows returns the flows that have their end there.
func (s *Space) Flows(e *End) flowset.Set {
	if e.flows == flowset.Empty {
		e.flows = s.Addrs(e.field, e.Addrs())
	}
	return e.flows
}

func (e *End) overlaps(addrs addrset.Set) bool {
	for r := range e.parts {
		if addrs.OverlapsRange(r) {
			return true
		}
	}
	return false
}

// Interface names an interface on which the end has the address.
func (e *End) Interface(a netip.Addr) string {
	for r, iface := range e.parts {
		if r.Contains(a) {
			return iface
		}
	}
	return ""
}

// className stands for a class's name within a Space. Zero is for an end in no zone.
type className int32

func (s *Space) nameOf(c *program.Class) className {
	if c == nil {
		return 0
	}
	return className(intern(s.classNames, c.Name()) + 1)
}

func intern[K comparable](numbers map[K]int32, key K) int32 {
	n, ok := numbers[key]
	if !ok {
		n = int32(len(numbers))
		numbers[key] = n
	}
	return n
}

// point is an address without a pointer in it. A fleet's classes come to millions, which the collector then need not scan.
type point struct {
	hi, lo uint64
	v6     bool
}

func pointOf(a netip.Addr) point {
	b := a.As16()
	return point{binary.BigEndian.Uint64(b[:8]), binary.BigEndian.Uint64(b[8:]), a.Is6()}
}

func (p point) addr() netip.Addr {
	var b [16]byte
	binary.BigEndian.PutUint64(b[:8], p.hi)
	binary.BigEndian.PutUint64(b[8:], p.lo)
	if p.v6 {
		return netip.AddrFrom16(b)
	}
	return netip.AddrFrom16(b).Unmap()
}

func (p point) compare(o point) int {
	switch {
	case p == o:
		return 0
	case p.v6 != o.v6 && o.v6, p.v6 == o.v6 && (p.hi < o.hi || p.hi == o.hi && p.lo < o.lo):
		return -1
	}
	return 1
}

var (
	firstPoint     = pointOf(addrset.AllV4.First())
	lastV4, lastV6 = pointOf(addrset.AllV4.Ranges()[0].To()), pointOf(addrset.AllV6.Ranges()[0].To())
)

// next goes from the last address of either family to the first of the other.
func (p point) next() point {
	switch p {
	case lastV4:
		return point{v6: true}
	case lastV6:
		return firstPoint
	}
	lo, carry := bits.Add64(p.lo, 1, 0)
	return point{p.hi + carry, lo, p.v6}
}

// before is for any address but a family's first.
func (p point) before() point {
	lo, borrow := bits.Sub64(p.lo, 1, 0)
	return point{p.hi - borrow, lo, p.v6}
}

// span is a range of addresses in the class at some place of a list, or at -1 in none.
// It starts after the one before it.
type span struct {
	to    point
	class int32
	name  className
}

// placedSpan is one that has yet to be put in order.
type placedSpan struct {
	from point
	span
}

var noClasses = []span{{lastV4, -1, 0}, {lastV6, -1, 0}}

// spansOf returns ranges that cover all addresses in order. Devices that are alike share their classes, and so these.
func (s *Space) spansOf(classes []program.Class) []span {
	if len(classes) == 0 {
		return noClasses
	}
	if spans, ok := s.spans[&classes[0]]; ok {
		return spans
	}
	taken, spans := s.cutting.placed[:0], s.cutting.spans[:0]
	for i := range classes {
		name := s.nameOf(&classes[i])
		for _, r := range classes[i].Addrs.Ranges() {
			taken = append(taken, placedSpan{pointOf(r.From()), span{pointOf(r.To()), int32(i), name}})
		}
	}
	slices.SortFunc(taken, func(a, b placedSpan) int { return a.from.compare(b.from) })
	s.cutting.placed = taken
	next := firstPoint
	for _, rest := range noClasses {
		for ; len(taken) > 0 && taken[0].from.v6 == rest.to.v6; taken = taken[1:] {
			if next != taken[0].from {
				spans = append(spans, span{taken[0].from.before(), -1, 0})
			}
			spans, next = append(spans, taken[0].span), taken[0].to.next()
		}
		if next.v6 == rest.to.v6 {
			spans, next = append(spans, rest), rest.to.next()
		}
	}
	s.cutting.spans, s.spans[&classes[0]] = spans, slices.Clone(spans)
	return s.spans[&classes[0]]
}

// cut is one end of all flows, in the pieces on which every table has one class and allows the same.
type cut struct {
	all []*End
	// own are those of all that are the device's own.
	own []*End
}

func classifierOf(t *program.Table, field flowset.Field) program.Classifier {
	if field == flowset.Dst {
		return t.Dest
	}
	return t.Source
}

func (s *Space) cut(field flowset.Field, tables []*program.Table) (c cut) {
	patterns := []packet.Pattern{packet.AnyInterface}
	classifiers := make([]program.Classifier, len(tables))
	for i, t := range tables {
		classifiers[i] = classifierOf(t, field)
		for _, link := range classifiers[i].Links {
			patterns = append(patterns, link.Pattern)
		}
		for _, a := range t.Allow {
			patterns = append(patterns, a.Pattern)
		}
	}
	slices.SortFunc(patterns, packet.BySpecificity)

	// All is gathered in buffers that the next cut uses again, and copied out at its final size.
	b, n := &s.cutting, len(tables)
	b.reset()
	spans, classes, all, owned := make([][]span, n), make([][]program.Class, n), new(pieces), 0
	var key []byte
	for _, pattern := range append([]packet.Pattern{""}, slices.Compact(patterns)...) {
		iface := string(pattern)
		if onlyBridge(classifiers, iface) {
			continue
		}
		key = fmt.Append(key[:0], iface == "")
		for i, t := range tables {
			classes[i] = classifiers[i].On(iface)
			if spans[i] = s.spansOf(classes[i]); t.Allow != nil {
				key = fmt.Append(key, i, t.Allowances(iface))
			}
		}
		all.ifaces = append(all.ifaces, iface)
		for prefix := len(key); len(spans[0]) > 0; {
			// Every table's first span takes in the start of this piece.
			to := spans[0][0].to
			key = key[:prefix]
			for _, rest := range spans {
				if rest[0].to.compare(to) < 0 {
					to = rest[0].to
				}
				key = binary.LittleEndian.AppendUint32(key, uint32(rest[0].name))
			}
			here := int32(len(b.pieces))
			b.pieces = append(b.pieces, piece{to: to, iface: int32(len(all.ifaces) - 1)})
			if end, known := b.byKey[string(key)]; known {
				b.pieces[b.lasts[end]].next, b.lasts[end] = here, here
			} else {
				b.byKey[string(key)], b.firsts, b.lasts = len(b.firsts), append(b.firsts, here), append(b.lasts, here)
				for i, rest := range spans {
					var class *program.Class
					if rest[0].class >= 0 {
						class = &classes[i][rest[0].class]
					}
					b.classes, b.names = append(b.classes, class), append(b.names, rest[0].name)
				}
			}
			for i, rest := range spans {
				if rest[0].to == to {
					spans[i] = rest[1:]
				}
			}
		}
		if iface == "" {
			owned = len(b.firsts)
		}
	}

	all.list, c.all = slices.Clone(b.pieces), make([]*End, len(b.firsts))
	ends, ofEnds, names := make([]End, len(b.firsts)), slices.Clone(b.classes), slices.Clone(b.names)
	for i, first := range b.firsts {
		ends[i] = End{Own: i < owned, Classes: ofEnds[i*n : (i+1)*n : (i+1)*n], names: names[i*n : (i+1)*n], of: all, first: first, field: field}
		c.all[i] = &ends[i]
	}
	c.own = c.all[:owned:owned]
	return c
}

// cutting is a cut in the making. firsts and lasts have a piece for each end, and classes and names an entry for each end and table.
type cutting struct {
	byKey         map[string]int
	pieces        []piece
	firsts, lasts []int32
	classes       []*program.Class
	names         []className
	// placed and spans are for spansOf.
	placed []placedSpan
	spans  []span
}

func (b *cutting) reset() {
	if clear(b.byKey); b.byKey == nil {
		b.byKey = map[string]int{}
	}
	*b = cutting{b.byKey, b.pieces[:0], b.firsts[:0], b.lasts[:0], b.classes[:0], b.names[:0], b.placed, b.spans}
}

// onlyBridge reports whether an interface leads to containers and to no zone. No table judges its flows as they come.
func onlyBridge(classifiers []program.Classifier, iface string) bool {
	return slices.ContainsFunc(classifiers, func(c program.Classifier) bool { return c.Link(iface).Bridge }) &&
		!slices.ContainsFunc(classifiers, func(c program.Classifier) bool { return len(c.On(iface)) > 0 })
}

// sharedCut is cut, but does the work once for tables that have the very same classifiers.
func (s *Space) sharedCut(field flowset.Field, tables []*program.Table) cut {
	key := binary.LittleEndian.AppendUint32(nil, uint32(field))
	identify := func(classes []program.Class) {
		var first *program.Class
		if len(classes) > 0 {
			first = &classes[0]
		}
		key = binary.LittleEndian.AppendUint32(key, uint32(intern(s.classLists, first)))
	}
	for _, t := range tables {
		c := classifierOf(t, field)
		identify(c.Own)
		for _, link := range c.Links {
			identify(link.Classes)
			if key = append(append(key, link.Pattern...), 0); link.Bridge {
				key = append(key, 1)
			}
		}
		key = fmt.Append(key, t.Allow)
	}
	c, ok := s.cuts[string(key)]
	if !ok {
		c = s.cut(field, tables)
		s.cuts[string(key)] = c
	}
	return c
}
