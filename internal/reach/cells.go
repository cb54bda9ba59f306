package reach

import (
	"iter"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/program"
	"sluice/internal/seq"
)

// Cell is the flows between two ends. Within it each table is a plain first-match list.
type Cell struct {
	Src, Dst *End
	grid     *Grid
}

// Grid is the cells of some tables.
type Grid struct {
	space    *Space
	tables   []*program.Table
	views    []*view
	src, dst cut
}

// Grid cuts all flows into the cells of some tables.
func (s *Space) Grid(tables ...*program.Table) *Grid {
	g := &Grid{space: s, tables: tables, src: s.sharedCut(flowset.Src, tables), dst: s.sharedCut(flowset.Dst, tables)}
	for _, t := range tables {
		g.views = append(g.views, s.view(t))
	}
	return g
}

// Ends returns the sources and the destinations.
func (g *Grid) Ends() (srcs, dsts []*End) { return g.src.all, g.dst.all }

// Cell returns the cell between two of the ends.
func (g *Grid) Cell(src, dst *End) Cell { return Cell{src, dst, g} }

// Forwarded reports whether neither end is the device's own.
func (c Cell) Forwarded() bool { return !c.Src.Own && !c.Dst.Own }

// List returns the cell's list in the i-th table.
func (c Cell) List(i int) List {
	g := c.grid
	return g.space.list(g.tables[i], g.views[i], c.Src.firstInterface(), c.Dst.firstInterface(), [2]*program.Class{c.Src.Classes[i], c.Dst.Classes[i]}, [2]className{c.Src.names[i], c.Dst.names[i]})
}

// Within returns the flows of a set that lie in the cell.
func (c Cell) Within(a flowset.Set) flowset.Set {
	s := c.grid.space
	return s.And(a, s.And(s.Flows(c.Src), s.Flows(c.Dst)))
}

// cells yields, of the destinations that pick gives for each source, the cells that meet a scope.
func (g *Grid) cells(scope flowset.Set, pick func(src *End) []*End) iter.Seq[Cell] {
	return func(yield func(Cell) bool) {
		var from addrset.Set
		if scope != flowset.All {
			from = g.space.addresses(scope, flowset.Src)
		}
		for _, src := range g.src.all {
			if scope != flowset.All && !src.overlaps(from) {
				continue
			}
			dsts := pick(src)
			if scope != flowset.All && len(dsts) > 0 {
				dsts = g.space.among(dsts, g.space.And(scope, g.space.Flows(src)))
			}
			for _, dst := range dsts {
				if (!src.Own || !dst.Own) && !yield(Cell{src, dst, g}) {
					return
				}
			}
		}
	}
}

type projection struct {
	flows flowset.Set
	field flowset.Field
}

// addresses is Addresses, remembered.
func (s *Space) addresses(flows flowset.Set, field flowset.Field) addrset.Set {
	return s.projections[s.projected(flows, field)]
}

// projected returns the flows with all but one address forgotten. Many sets come to the same.
func (s *Space) projected(flows flowset.Set, field flowset.Field) projection {
	p := projection{s.Only(flows, field), field}
	if _, ok := s.projections[p]; !ok {
		s.projections[p] = s.Addresses(p.flows, field)
	}
	return p
}

type selection struct {
	first  **End
	length int
	projection
}

// among returns the destinations that some of the flows have.
func (s *Space) among(dsts []*End, flows flowset.Set) []*End {
	key := selection{&dsts[0], len(dsts), s.projected(flows, flowset.Dst)}
	met, ok := s.selections[key]
	if !ok {
		to := s.projections[key.projection]
		for _, dst := range dsts {
			if dst.overlaps(to) {
				met = append(met, dst)
			}
		}
		s.selections[key] = met
	}
	return met
}

// Cells yields the cells of a table that meet a scope, and in which its rules have a say.
func (s *Space) Cells(scope flowset.Set, t *program.Table) iter.Seq[Cell] {
	g := s.Grid(t)
	return g.cells(scope, func(src *End) []*End {
		if t.Forwarded.Verb != "" && !src.Own {
			return g.dst.own
		}
		return g.dst.all
	})
}

// edit is the rules that only one of two lists has, and for each zone those of them that name it at either end.
type edit struct{ from, to [2]map[string][]int }

func (s *Space) edit(a, b *view) *edit {
	if e := s.edits[[2]*view{a, b}]; e != nil {
		return e
	}
	e, number := new(edit), 0
	inA, inB := seq.Common(a.keys, b.keys)
	for side, shared := range [][]bool{inA, inB} {
		e.from[side], e.to[side] = map[string][]int{}, map[string][]int{}
		for i, r := range []*view{a, b}[side].Table.Rules {
			if shared[i] {
				continue
			}
			for _, t := range r.Source.Any {
				e.from[side][t.Zone] = append(e.from[side][t.Zone], number)
			}
			for _, t := range r.Dest.Any {
				e.to[side][t.Zone] = append(e.to[side][t.Zone], number)
			}
			number++
		}
	}
	s.edits[[2]*view{a, b}] = e
	return e
}

// touching returns the edited rules that can match an end.
func touching(byZone [2]map[string][]int, e *End) (rules []int) {
	for side, named := range byZone {
		if len(named) > 0 && e.Classes[side] != nil {
			rules = append(rules, named[program.AnyZone]...)
			for _, zone := range e.Classes[side].Zones {
				rules = append(rules, named[zone]...)
			}
		}
	}
	return rules
}

// ChangedCells yields the cells of some tables that meet a scope, less those in which the first two surely agree.
func (s *Space) ChangedCells(scope flowset.Set, tables ...*program.Table) iter.Seq[Cell] {
	a, b := tables[0], tables[1]
	if a.Hash() == b.Hash() {
		return func(func(Cell) bool) {}
	}
	g := s.Grid(tables...)
	edit, dsts := s.edit(g.views[0], g.views[1]), g.dst.all
	moved := func(e *End) bool {
		return e.names[0] != e.names[1] || !slices.Equal(a.Allowances(e.firstInterface()), b.Allowances(e.firstInterface()))
	}

	// forwarded and local say whether such cells may differ: always, never, or by their ends and rules.
	type verdict int
	const byRules, always, never verdict = 0, 1, 2
	kinds := map[bool]verdict{false: never, true: always}
	var inbound, outbound, forwarded verdict
	if a.Default != b.Default {
		inbound, outbound, forwarded = always, always, always
	}
	if a.Forwarded.Verb != "" || b.Forwarded.Verb != "" {
		forwarded = kinds[a.Forwarded != b.Forwarded]
	}
	if a.Adopted || b.Adopted {
		outbound, forwarded = kinds[a.Adopted != b.Adopted], kinds[a.Adopted != b.Adopted]
	}
	if a.Adopted != b.Adopted || s.Boxes(a.Enforced...) != s.Boxes(b.Enforced...) {
		inbound = always
	}

	movedDst, byRule := make([]bool, len(dsts)), map[int][]int{}
	for i, dst := range dsts {
		movedDst[i] = moved(dst)
		for _, rule := range touching(edit.to, dst) {
			byRule[rule] = append(byRule[rule], i)
		}
	}
	choose := func(src *End, differs func(int) bool) (chosen []*End) {
		for i, dst := range dsts {
			kind := forwarded
			if src.Own {
				kind = outbound
			} else if dst.Own {
				kind = inbound
			} else if forwarded == never {
				break // The device's own ends come first.
			}
			if kind == always || kind == byRules && differs(i) {
				chosen = append(chosen, dst)
			}
		}
		return chosen
	}
	// Sources that the same edits touch have the same destinations.
	chosen := map[bool]struct {
		rules []int
		dsts  []*End
	}{}
	return g.cells(scope, func(src *End) []*End {
		if moved(src) {
			return choose(src, func(int) bool { return true })
		}
		rules := touching(edit.from, src)
		last, ok := chosen[src.Own]
		if !ok || !slices.Equal(last.rules, rules) {
			differs := slices.Clone(movedDst)
			for _, rule := range rules {
				for _, i := range byRule[rule] {
					differs[i] = true
				}
			}
			last.rules, last.dsts = rules, choose(src, func(i int) bool { return differs[i] })
			chosen[src.Own] = last
		}
		return last.dsts
	})
}
