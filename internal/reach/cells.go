package reach

import (
	"fmt"
	"iter"
	"math/big"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
	"sluice/internal/seq"
)

// End is a set of addresses that each of several tables puts in one class.
// It joins all the interfaces on which that is so.
type End struct {
	// Own says that this is the device's own end.
	Own bool
	// Classes has one class for each table, or nil where the table puts the end in no zone.
	Classes []*program.Class
	Addrs   addrset.Set
	// on has the part of Addrs that each interface contributes.
	on      []linkPart
	flows   flowset.Set
	touched big.Int
}

type linkPart struct {
	name   string
	ranges []addrset.Range
}

// Interface names an interface on which the end has the address.
func (e *End) Interface(a netip.Addr) string {
	for _, part := range e.on {
		if addrset.New(part.ranges...).Contains(a) {
			return part.name
		}
	}
	return ""
}

// ends cuts one end of all flows into the pieces on which every table has one class and allows the same.
func (s *Space) ends(field flowset.Field, tables []*program.Table) (ends []*End) {
	patterns := []packet.Pattern{packet.AnyInterface}
	classifiers := make([]program.Classifier, len(tables))
	for i, t := range tables {
		if classifiers[i] = t.Source; field == flowset.Dst {
			classifiers[i] = t.Dest
		}
		for _, link := range classifiers[i].Links {
			patterns = append(patterns, link.Pattern)
		}
		for _, a := range t.Allow {
			patterns = append(patterns, a.Pattern)
		}
	}
	slices.SortFunc(patterns, packet.BySpecificity)

	byKey := map[string]*End{}
	for _, pattern := range append([]packet.Pattern{""}, slices.Compact(patterns)...) {
		iface, allowances := string(pattern), ""
		if onlyBridge(classifiers, iface) {
			continue
		}
		for _, t := range tables {
			allowances += fmt.Sprint(t.Allowances(iface))
		}
		for r, classes := range segments(classifiers, iface) {
			key := endKey(iface == "", classes) + allowances
			e := byKey[key]
			if e == nil {
				e = &End{Own: iface == "", Classes: slices.Clone(classes)}
				byKey[key], ends = e, append(ends, e)
			}
			if len(e.on) == 0 || e.on[len(e.on)-1].name != iface {
				e.on = append(e.on, linkPart{name: iface})
			}
			e.on[len(e.on)-1].ranges = append(e.on[len(e.on)-1].ranges, r)
		}
	}
	for _, e := range ends {
		var ranges []addrset.Range
		for _, part := range e.on {
			ranges = append(ranges, part.ranges...)
		}
		e.Addrs = addrset.New(ranges...)
		e.flows = s.Addrs(field, e.Addrs)
	}
	return ends
}

// onlyBridge reports whether an interface leads to containers and to no zone. No table judges its flows as they come.
func onlyBridge(classifiers []program.Classifier, iface string) bool {
	return slices.ContainsFunc(classifiers, func(c program.Classifier) bool { return c.Link(iface).Bridge }) &&
		!slices.ContainsFunc(classifiers, func(c program.Classifier) bool { return len(c.On(iface)) > 0 })
}

func endKey(own bool, classes []*program.Class) string {
	var key strings.Builder
	if own {
		key.WriteByte('!')
	}
	for _, c := range classes {
		key.WriteString(program.NameOf(c) + " ")
	}
	return key.String()
}

// segments yields, in order, ranges that cover all addresses, each with its class in every classifier.
func segments(classifiers []program.Classifier, iface string) iter.Seq2[addrset.Range, []*program.Class] {
	type span struct {
		addrset.Range
		class *program.Class
	}
	spans := make([][]span, len(classifiers))
	starts := []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	for i, c := range classifiers {
		classes := c.On(iface)
		for j := range classes {
			for _, r := range classes[j].Addrs.Ranges() {
				spans[i], starts = append(spans[i], span{r, &classes[j]}), append(starts, r.From())
				if next := r.To().Next(); next.IsValid() {
					starts = append(starts, next)
				}
			}
		}
		slices.SortFunc(spans[i], func(a, b span) int { return a.From().Compare(b.From()) })
	}
	slices.SortFunc(starts, netip.Addr.Compare)
	starts = slices.Compact(starts)

	return func(yield func(addrset.Range, []*program.Class) bool) {
		classes := make([]*program.Class, len(classifiers))
		for n, start := range starts {
			last := packet.FamilyOf(start).Part(addrset.All).Ranges()[0].To()
			if n+1 < len(starts) && starts[n+1].Is4() == start.Is4() {
				last = starts[n+1].Prev()
			}
			for i := range spans {
				for len(spans[i]) > 0 && spans[i][0].To().Less(start) {
					spans[i] = spans[i][1:]
				}
				if classes[i] = nil; len(spans[i]) > 0 && spans[i][0].Contains(start) {
					classes[i] = spans[i][0].class
				}
			}
			if !yield(netipx.IPRangeFrom(start, last), classes) {
				return
			}
		}
	}
}

// Cell is the flows between two ends. Within it each table is a plain first-match list.
type Cell struct {
	Src, Dst *End
	space    *Space
	tables   []*program.Table
}

// Forwarded reports whether neither end is the device's own.
func (c Cell) Forwarded() bool { return !c.Src.Own && !c.Dst.Own }

// List returns the cell's list in the i-th table.
func (c Cell) List(i int) List {
	return c.space.List(c.tables[i], c.Src.on[0].name, c.Src.Classes[i], c.Dst.on[0].name, c.Dst.Classes[i])
}

// Within returns the flows of a set that lie in the cell.
func (c Cell) Within(a flowset.Set) flowset.Set {
	return c.space.And(a, c.space.And(c.Src.flows, c.Dst.flows))
}

func (s *Space) bothEnds(tables []*program.Table) (srcs, dsts []*End) {
	key := ""
	for _, t := range tables {
		key += t.Hash()
	}
	if _, ok := s.cuts[key]; !ok {
		s.cuts[key] = [2][]*End{s.ends(flowset.Src, tables), s.ends(flowset.Dst, tables)}
	}
	return s.cuts[key][0], s.cuts[key][1]
}

// cells yields the cells that meet a scope and that keep admits.
func (s *Space) cells(tables []*program.Table, srcs, dsts []*End, scope flowset.Set, keep func(Cell) bool) iter.Seq[Cell] {
	return func(yield func(Cell) bool) {
		for _, src := range srcs {
			var reachable addrset.Set
			known := scope == flowset.All
			for _, dst := range dsts {
				c := Cell{src, dst, s, tables}
				if src.Own && dst.Own || !keep(c) {
					continue
				}
				if !known {
					reachable, known = s.Addresses(s.And(scope, src.flows), flowset.Dst), true
				}
				if (scope == flowset.All || reachable.Overlaps(dst.Addrs)) && !yield(c) {
					return
				}
			}
		}
	}
}

// Cells yields the cells of the tables that meet a scope.
func (s *Space) Cells(scope flowset.Set, tables ...*program.Table) iter.Seq[Cell] {
	srcs, dsts := s.bothEnds(tables)
	return s.cells(tables, srcs, dsts, scope, func(Cell) bool { return true })
}

// Grid returns the ends of one table, and the cell between any two of them.
func (s *Space) Grid(t *program.Table) (srcs, dsts []*End, cell func(src, dst *End) Cell) {
	tables := []*program.Table{t}
	srcs, dsts = s.bothEnds(tables)
	return srcs, dsts, func(src, dst *End) Cell { return Cell{src, dst, s, tables} }
}

// ChangedCells is Cells, less the cells in which the first two tables surely agree.
func (s *Space) ChangedCells(scope flowset.Set, tables ...*program.Table) iter.Seq[Cell] {
	a, b := tables[0], tables[1]
	if a.Hash() == b.Hash() {
		return func(func(Cell) bool) {}
	}
	srcs, dsts := s.bothEnds(tables)

	// Each rule that only one table has gets a bit, set on the ends that it can match.
	inA, inB := seq.Common(s.view(a).ruleKeys, s.view(b).ruleKeys)
	bit := 0
	for side, shared := range [][]bool{inA, inB} {
		from, to := zoneBits{}, zoneBits{}
		for i, r := range tables[side].Rules {
			if !shared[i] {
				from.set(r.Source, bit)
				to.set(r.Dest, bit)
				bit++
			}
		}
		from.touch(srcs, side)
		to.touch(dsts, side)
	}
	moved := map[*End]bool{}
	for _, e := range slices.Concat(srcs, dsts) {
		moved[e] = program.NameOf(e.Classes[0]) != program.NameOf(e.Classes[1]) || !slices.Equal(a.Allowances(e.on[0].name), b.Allowances(e.on[0].name))
	}

	var both big.Int
	enforcedAlike := s.Boxes(a.Enforced...) == s.Boxes(b.Enforced...)
	return s.cells(tables, srcs, dsts, scope, func(c Cell) bool {
		switch {
		case a.Adopted != b.Adopted, c.Dst.Own && !enforcedAlike:
			return true
		case a.Adopted && !c.Dst.Own:
			return false
		}
		if c.Forwarded() && (a.Forwarded.Verb != "" || b.Forwarded.Verb != "") {
			return a.Forwarded != b.Forwarded
		}
		return a.Default != b.Default || moved[c.Src] || moved[c.Dst] || both.And(&c.Src.touched, &c.Dst.touched).Sign() != 0
	})
}

// zoneBits has, for each zone, the bits of the rules that name it.
type zoneBits map[string]*big.Int

func (z zoneBits) set(condition program.End, bit int) {
	for _, t := range condition.Any {
		if z[t.Zone] == nil {
			z[t.Zone] = new(big.Int)
		}
		z[t.Zone].SetBit(z[t.Zone], bit, 1)
	}
}

func (z zoneBits) touch(ends []*End, side int) {
	for _, e := range ends {
		if e.Classes[side] == nil {
			continue
		}
		for _, zone := range append([]string{program.AnyZone}, e.Classes[side].Zones...) {
			if z[zone] != nil {
				e.touched.Or(&e.touched, z[zone])
			}
		}
	}
}
