package analyze

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/compile"
	"sluice/internal/flowset"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// use says how much an entry does, at best, anywhere in the fleet.
type use int

const (
	matchesNothing use = iota
	shadowed           // It matches flows, but never first.
	redundant          // It decides flows, but they would fare the same without it.
	needed
)

type finding struct {
	use use
	// other is an entry that shadows it or makes it redundant. Nil is the final drop.
	other *policy.Origin
}

// idleEntries warns of the rules, policies and nat entries that do nothing.
func idleEntries(s *reach.Space, r *Revision) (out policy.Problems) {
	found := map[policy.Pos]finding{}
	// Redundancy is judged in a second pass, without the shadowed rules. Otherwise, of two equal rules,
	// each would be reported because of the other.
	for _, goal := range []use{redundant, needed} {
		seen := map[*compile.Compiled]bool{}
		for _, d := range policy.Sorted(r.Policy.Devices) {
			if c := r.Devices[d.Name]; !seen[c] {
				seen[c] = true
				for _, stage := range program.Stages {
					(&survey{Space: s, table: c.Program.Tables[stage], origins: c.Origins[stage], found: found, goal: goal}).run()
				}
			}
		}
	}

	var origins []*policy.Origin
	for _, rule := range slices.Concat(r.Policy.Management, r.Policy.Rules, r.Policy.Policies) {
		origins = append(origins, &rule.Origin)
	}
	for _, n := range r.Policy.NAT {
		origins = append(origins, &n.Origin)
	}
	for _, o := range origins {
		p := policy.Problem{Pos: o.Pos}
		switch f := found[o.Pos]; {
		case f.use == matchesNothing && o.Section == "nat":
			p.Message, p.Remedy = "no device can match this entry", "bind its zone on a device that it names, or remove it"
		case f.use == matchesNothing:
			p.Message, p.Remedy = "no device can match this entry", "check its devices, zones, addresses and family, or remove it"
		case f.use == shadowed:
			p.Message, p.Remedy = fmt.Sprintf("this entry is shadowed: earlier ones, such as %s, decide all its flows", cite(f.other)), "move it up, or remove it"
		case f.use == redundant && f.other == nil:
			p.Message, p.Remedy = "this rule is redundant: nothing later accepts its flows", "remove it, or add log: true if it is there to be seen"
		case f.use == redundant:
			p.Message, p.Remedy = fmt.Sprintf("this rule is redundant: without it, %s would do the same", cite(f.other)), "remove it, or narrow the later one"
		default:
			continue
		}
		out = append(out, p)
	}
	return out
}

// survey raises the findings for one table's entries, as far as a goal.
type survey struct {
	*reach.Space
	table    *program.Table
	origins  []*policy.Origin
	found    map[policy.Pos]finding
	goal     use
	lists    map[[2]*reach.End]boundedList
	bySource map[*reach.End][]int
}

type boundedList struct {
	reach.List
	bounds []bounds
}

func (s *survey) wants(i int) bool {
	use := s.found[s.origins[i].Pos].use
	return use < s.goal && (s.goal != needed || use == redundant)
}

func (s *survey) run() {
	var srcs, dsts []*reach.End
	var cell func(src, dst *reach.End) reach.Cell
	for i, rule := range s.table.Rules {
		if !s.wants(i) {
			continue
		}
		if cell == nil {
			srcs, dsts, cell = s.Grid(s.table)
			s.lists, s.bySource = map[[2]*reach.End]boundedList{}, map[*reach.End][]int{}
		}
		to := within(dsts, rule.Dest)
		for _, src := range within(srcs, rule.Source) {
			for _, dst := range to {
				if s.wants(i) && (!src.Own || !dst.Own) {
					s.examine(cell(src, dst), i)
				}
			}
		}
	}
}

func within(ends []*reach.End, condition program.End) (out []*reach.End) {
	for _, e := range ends {
		if e.Classes[0] != nil {
			if _, ok := condition.Within(*e.Classes[0]); ok {
				out = append(out, e)
			}
		}
	}
	return out
}

func (s *survey) list(c reach.Cell) boundedList {
	key := [2]*reach.End{c.Src, c.Dst}
	l, ok := s.lists[key]
	if !ok {
		l = s.bounded(c.List(0))
		s.lists[key] = l
	}
	return l
}

func (s *survey) bounded(list reach.List) boundedList {
	l := boundedList{List: list}
	for _, k := range l.Cases {
		l.bounds = append(l.bounds, boundsOf(k, s.table))
	}
	return l
}

func (s *survey) raise(i int, use use, other *policy.Origin) {
	if pos := s.origins[i].Pos; use > s.found[pos].use {
		s.found[pos] = finding{use, other}
	}
}

// examine looks at what the table's i-th rule does in one cell.
func (s *survey) examine(c reach.Cell, i int) {
	l := s.list(c)
	at, present := slices.BinarySearchFunc(l.Cases, i, func(k program.Case, i int) int { return k.Index - i })
	if !present {
		if at > 0 { // The list ends at a rule that matches everything.
			s.raise(i, shadowed, s.origins[l.Cases[at-1].Index])
		}
		return
	}
	flows := s.Real(c.Within(s.Match(l.List, at)))
	var other *policy.Origin
	for j := 0; j < at && flows != flowset.Empty; j++ {
		if l.bounds[j].meets(&l.bounds[at]) && s.Overlap(flows, s.Match(l.List, j)) {
			flows, other = s.Minus(flows, s.Match(l.List, j)), s.origins[l.Cases[j].Index]
		}
	}
	rule := l.Cases[at]
	switch {
	case flows == flowset.Empty && other == nil:
		return
	case flows == flowset.Empty:
		s.raise(i, shadowed, other)
		return
	case s.origins[i].Section != "rules" || rule.Log || rule.Limit != nil:
		s.raise(i, needed, nil)
		return
	case s.goal == redundant:
		s.raise(i, redundant, nil)
		return
	}

	s.examineLater(c, l, at, flows)
}

// examineLater looks at what would become of the flows of a list's case without it.
func (s *survey) examineLater(c reach.Cell, l boundedList, at int, flows flowset.Set) {
	rule, covers := l.Cases[at], l.bounds[at]
	var other *policy.Origin
	for from := at + 1; ; from = 0 {
		for j := from; j < len(l.Cases); j++ {
			if !l.bounds[j].meets(&covers) || !s.Overlap(flows, s.Match(l.List, j)) {
				continue
			}
			later := l.Cases[j]
			if later.Action != rule.Action || later.Log || later.Limit != nil {
				s.raise(rule.Index, needed, nil)
				return
			}
			// A shadowed entry has a warning of its own, and may be removed because of it.
			if origin := s.origins[later.Index]; s.found[origin.Pos].use > shadowed {
				if flows, other = s.Minus(flows, s.Match(l.List, j)), origin; flows == flowset.Empty {
					s.found[s.origins[rule.Index].Pos] = finding{redundant, other}
					return
				}
			}
		}
		if len(l.Cases) == 0 || !l.Cases[len(l.Cases)-1].Unconditional() {
			break
		}
		l = s.listAfter(c, l.Cases[len(l.Cases)-1].Index)
	}
	if s.table.Default != rule.Action {
		s.raise(rule.Index, needed, nil)
	}
}

// listAfter continues a cell's list, which ends at the first rule that matches everything.
func (s *survey) listAfter(c reach.Cell, last int) boundedList {
	var rules []*program.Rule
	var places []int
	for _, i := range s.rulesFrom(c.Src) {
		if _, ok := s.table.Rules[i].Dest.Within(*c.Dst.Classes[0]); i > last && ok {
			rules, places = append(rules, s.table.Rules[i]), append(places, i)
		}
	}
	rest := (&program.Table{Default: s.table.Default, Static: s.table.Static}).WithRules(rules)
	l := s.bounded(s.List(rest, "", c.Src.Classes[0], "", c.Dst.Classes[0]))
	for j := range l.Cases {
		l.Cases[j].Index = places[l.Cases[j].Index]
	}
	return l
}

// rulesFrom returns the places of the rules that can match a source.
func (s *survey) rulesFrom(src *reach.End) []int {
	places, ok := s.bySource[src]
	if !ok {
		for i, rule := range s.table.Rules {
			if _, ok := rule.Source.Within(*src.Classes[0]); ok {
				places = append(places, i)
			}
		}
		s.bySource[src] = places
	}
	return places
}

// bounds is a cheap cover of a case. It spares the diagram nearly all of a long list's pairs.
type bounds struct {
	firstService, lastService uint32
	src, dst                  [2]netip.Addr
}

func boundsOf(c program.Case, t *program.Table) bounds {
	b := bounds{lastService: 1 << 24, src: span(c.Src, t), dst: span(c.Dst, t)}
	for i, s := range c.Traffic.Services {
		first, last := uint32(s.Proto)<<16|uint32(s.Ports.First), uint32(s.Proto)<<16|uint32(s.Ports.Last)
		if i == 0 {
			b.firstService, b.lastService = first, last
		}
		b.firstService, b.lastService = min(b.firstService, first), max(b.lastService, last)
	}
	return b
}

func span(n program.Narrowing, t *program.Table) [2]netip.Addr {
	addrs := addrset.All
	if len(n.Any) == 1 && !n.Any[0].Addrs.IsZero() {
		addrs = n.Any[0].Addrs
	} else if len(n.Any) == 1 && !t.Static[n.Any[0].Static].IsZero() {
		addrs = t.Static[n.Any[0].Static]
	}
	return [2]netip.Addr{addrs.First(), addrs.Ranges()[addrs.Len()-1].To()}
}

func (b *bounds) meets(o *bounds) bool {
	return b.firstService <= o.lastService && o.firstService <= b.lastService &&
		!b.dst[1].Less(o.dst[0]) && !o.dst[1].Less(b.dst[0]) && !b.src[1].Less(o.src[0]) && !o.src[1].Less(b.src[0])
}
