package reach

import (
	"iter"
	"slices"
	"sync"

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

// edit is the rules that only one of two lists has, by the list and by the zones of their sources.
type edit [2]map[string][]*program.Rule

func (s *Space) edit(a, b *view) *edit {
	if e := s.edits[[2]*view{a, b}]; e != nil {
		return e
	}
	e := new(edit)
	inA, inB := seq.Common(a.keys, b.keys)
	for side, shared := range [][]bool{inA, inB} {
		e[side] = map[string][]*program.Rule{}
		for i, r := range []*view{a, b}[side].Table.Rules {
			if shared[i] {
				continue
			}
			for _, t := range r.Source.Any {
				e[side][t.Zone] = append(e[side][t.Zone], r)
			}
		}
	}
	s.edits[[2]*view{a, b}] = e
	return e
}

// sidedZone is a zone in the first or the second of two tables.
type sidedZone struct {
	side int
	zone string
}

// zones yields the zones that cover the end in the first two tables.
func (e *End) zones(yield func(sidedZone) bool) {
	for side, class := range e.Classes[:2] {
		if class != nil && (!yield(sidedZone{side, program.AnyZone}) || slices.ContainsFunc(class.Zones, func(zone string) bool { return !yield(sidedZone{side, zone}) })) {
			return
		}
	}
}

// touching returns the zones of a source that edited rules name.
func (e *edit) touching(src *End) (zones []sidedZone) {
	for z := range src.zones {
		if e[z.side][z.zone] != nil {
			zones = append(zones, z)
		}
	}
	return zones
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

	movedDst := make([]bool, len(dsts))
	for i, dst := range dsts {
		movedDst[i] = moved(dst)
	}
	byZone := sync.OnceValue(func() map[sidedZone][]int {
		places := map[sidedZone][]int{}
		for i, dst := range dsts {
			for z := range dst.zones {
				places[z] = append(places[z], i)
			}
		}
		return places
	})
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
		zones []sidedZone
		dsts  []*End
	}{}
	return g.cells(scope, func(src *End) []*End {
		if moved(src) {
			return choose(src, func(int) bool { return true })
		}
		zones := edit.touching(src)
		last, ok := chosen[src.Own]
		if !ok || !slices.Equal(last.zones, zones) {
			differs := slices.Clone(movedDst)
			for _, z := range zones {
				for _, rule := range edit[z.side][z.zone] {
					for _, t := range rule.Dest.Any {
						for _, i := range byZone()[sidedZone{z.side, t.Zone}] {
							differs[i] = true
						}
					}
				}
			}
			last.zones, last.dsts = zones, choose(src, func(i int) bool { return differs[i] })
			chosen[src.Own] = last
		}
		return last.dsts
	})
}
