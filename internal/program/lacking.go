package program

import "slices"

// Lacking returns a program that needs no members for some live groups, and whose filter accepts
// nothing that p's could refuse. A rule that names such a group goes if it accepts or translates, and
// otherwise refuses whatever it might.
func (p *Program) Lacking(groups []string) *Program {
	lacked := func(t Term) bool { return slices.Contains(groups, t.Live) }
	widen := func(e End) End {
		e.Any, e.Not = slices.Clone(e.Any), slices.DeleteFunc(slices.Clone(e.Not), lacked)
		for i, t := range e.Any {
			if lacked(t) {
				e.Any[i] = Term{Zone: t.Zone}
			}
		}
		return e
	}
	harden := func(t *Table) *Table {
		var rules []*Rule
		for _, r := range t.Rules {
			switch {
			case !slices.ContainsFunc(slices.Collect(r.Terms()), lacked):
				rules = append(rules, r)
			case r.Action.Refuses():
				wider := *r
				wider.Source, wider.Dest = widen(r.Source), widen(r.Dest)
				rules = append(rules, wider.Seal())
			}
		}
		return t.WithRules(rules)
	}

	next := p.WithGates(slices.Clone(p.Gates))
	for stage, t := range p.Tables {
		next.Tables[stage] = harden(t)
	}
	for i, g := range next.Gates {
		if next.Gates[i].Was = harden(g.Was); g.Now != nil {
			next.Gates[i].Now = harden(g.Now)
		}
	}
	return next
}
