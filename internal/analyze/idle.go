package analyze

import (
	"fmt"
	"slices"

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
	all := &surveys{Space: s, found: map[policy.Pos]*finding{}, byList: map[**policy.Origin][]*finding{}, indexes: map[*program.Case]*boundsIndex{}}
	// Redundancy is judged in a second pass, without the shadowed rules. Otherwise, of two equal rules,
	// each would be reported because of the other.
	devices := policy.Sorted(r.Policy.Devices)
	for _, goal := range []use{redundant, needed} {
		seen := map[*compile.Compiled]bool{}
		for _, d := range devices {
			if c := r.Devices[d.Name]; !seen[c] {
				seen[c] = true
				for _, stage := range program.Stages {
					(&survey{surveys: all, table: c.Program.Tables[stage], origins: c.Origins[stage], findings: all.of(c.Origins[stage]), goal: goal}).run()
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
		switch f := all.at(o.Pos); {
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

// surveys is what the surveys of all tables share.
type surveys struct {
	*reach.Space
	found map[policy.Pos]*finding
	// byList and indexes go by the first item of lists that many tables have.
	byList  map[**policy.Origin][]*finding
	indexes map[*program.Case]*boundsIndex
}

func (s *surveys) at(pos policy.Pos) *finding {
	if s.found[pos] == nil {
		s.found[pos] = new(finding)
	}
	return s.found[pos]
}

func (s *surveys) of(origins []*policy.Origin) []*finding {
	if len(origins) == 0 {
		return nil
	}
	if s.byList[&origins[0]] == nil {
		findings := make([]*finding, len(origins))
		for i, o := range origins {
			findings[i] = s.at(o.Pos)
		}
		s.byList[&origins[0]] = findings
	}
	return s.byList[&origins[0]]
}

// survey raises the findings for one table's entries, as far as a goal.
type survey struct {
	*surveys
	table    *program.Table
	origins  []*policy.Origin
	findings []*finding
	goal     use
	bySource map[*reach.End][]int
}

type boundedList struct {
	reach.List
	*boundsIndex
}

func (s *survey) wants(i int) bool {
	use := s.findings[i].use
	return use < s.goal && (s.goal != needed || use == redundant)
}

func (s *survey) run() {
	var grid *reach.Grid
	var srcs, dsts endsByZone
	for i, rule := range s.table.Rules {
		if !s.wants(i) {
			continue
		}
		if grid == nil {
			grid, s.bySource = s.Grid(s.table), map[*reach.End][]int{}
			from, to := grid.Ends()
			srcs, dsts = byZone(from), byZone(to)
		}
		to := dsts.within(rule.Dest)
		for _, src := range srcs.within(rule.Source) {
			for _, dst := range to {
				if s.wants(i) && (!src.Own || !dst.Own) {
					s.examine(grid.Cell(src, dst), i)
				}
			}
		}
	}
}

type endsByZone map[string][]*reach.End

func byZone(ends []*reach.End) endsByZone {
	index := make(endsByZone, len(ends))
	for _, e := range ends {
		if e.Classes[0] != nil {
			index[program.AnyZone] = append(index[program.AnyZone], e)
			for _, zone := range e.Classes[0].Zones {
				index[zone] = append(index[zone], e)
			}
		}
	}
	return index
}

func (index endsByZone) within(condition program.End) []*reach.End {
	ends := index[condition.Any[0].Zone]
	if len(condition.Any) > 1 {
		ends = index[program.AnyZone]
	} else if condition.Not == nil && condition.Via == nil {
		return ends
	}
	return slices.DeleteFunc(slices.Clone(ends), func(e *reach.End) bool {
		_, ok := condition.Within(*e.Classes[0])
		return !ok
	})
}

func (s *survey) bounded(list reach.List) boundedList {
	if len(list.Cases) == 0 {
		return boundedList{list, new(boundsIndex)}
	}
	if s.indexes[&list.Cases[0]] == nil {
		s.indexes[&list.Cases[0]] = newBoundsIndex(list.Cases, s.table)
	}
	return boundedList{list, s.indexes[&list.Cases[0]]}
}

func (s *survey) raise(i int, use use, other *policy.Origin) {
	if use > s.findings[i].use {
		*s.findings[i] = finding{use, other}
	}
}

// differs reports whether a later case would treat a rule's flows in any other way.
func differs(rule, later *program.Rule) bool {
	return later.Action != rule.Action || later.Log || later.Limit != nil
}

// examine looks at what the table's i-th rule does in one cell.
func (s *survey) examine(c reach.Cell, i int) {
	list := c.List(0)
	at, present := slices.BinarySearchFunc(list.Cases, i, func(k program.Case, i int) int { return k.Index - i })
	if !present {
		if at > 0 { // The list ends at a rule that matches everything.
			s.raise(i, shadowed, s.origins[list.Cases[at-1].Index])
		}
		return
	}
	l, rule := s.bounded(list), list.Cases[at]
	near := l.meeting(&l.cases[at])
	self, _ := slices.BinarySearch(near, at)

	// Most rules stand alone ahead of a policy that does otherwise, which takes no diagram to see.
	if later := near[self+1:]; self == 0 && surelyMatches(rule, s.table, c) &&
		(len(later) == 1 && l.Cases[later[0]].Unconditional() && differs(rule.Rule, l.Cases[later[0]].Rule) ||
			len(later) == 0 && !rule.Unconditional() && s.table.Default != rule.Action) {
		s.raise(i, needed, nil)
		return
	}

	flows := s.Real(c.Within(s.Match(l.List, at)))
	var other *policy.Origin
	for _, j := range near[:self] {
		if flows != flowset.Empty && s.Overlap(flows, s.Match(l.List, j)) {
			flows, other = s.Minus(flows, s.Match(l.List, j)), s.origins[l.Cases[j].Index]
		}
	}
	switch {
	case flows == flowset.Empty && other == nil:
	case flows == flowset.Empty:
		s.raise(i, shadowed, other)
	case s.origins[i].Section != "rules" || rule.Log || rule.Limit != nil:
		s.raise(i, needed, nil)
	case s.goal == redundant:
		s.raise(i, redundant, nil)
	default:
		s.examineLater(c, l, at, near[self+1:], flows)
	}
}

// examineLater looks at what would become of the flows of a list's case without it.
func (s *survey) examineLater(c reach.Cell, l boundedList, at int, near []int, flows flowset.Set) {
	rule, covers := l.Cases[at], l.cases[at]
	var other *policy.Origin
	for {
		for _, j := range near {
			if !s.Overlap(flows, s.Match(l.List, j)) {
				continue
			}
			later := l.Cases[j]
			if differs(rule.Rule, later.Rule) {
				s.raise(rule.Index, needed, nil)
				return
			}
			// A shadowed entry has a warning of its own, and may be removed because of it.
			if s.findings[later.Index].use > shadowed {
				if flows, other = s.Minus(flows, s.Match(l.List, j)), s.origins[later.Index]; flows == flowset.Empty {
					*s.findings[rule.Index] = finding{redundant, other}
					return
				}
			}
		}
		if len(l.Cases) == 0 || !l.Cases[len(l.Cases)-1].Unconditional() {
			break
		}
		l = s.listAfter(c, l.Cases[len(l.Cases)-1].Index)
		near = l.meeting(&covers)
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
