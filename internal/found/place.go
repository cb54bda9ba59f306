package found

import (
	"context"
	"slices"
)

// place is a list of rules that Sluice can add to: a chain, a zone, or ufw's rules.
type place struct {
	firewall Kind
	// name says where in the firewall it is.
	name string
	// needs says which rules would be refused here without an opening.
	needs func(rule) bool
	// stored says that the rules are not in force but may come to be. They are only ever narrowed.
	stored bool
	have   []tagged
	// change must never leave a moment in which neither the added nor the removed rules stand.
	change func(ctx context.Context, add []rule, remove []tagged) error
}

func (p place) String() string { return string(p.firewall) + " (" + p.name + ")" }

// goal is how far a place is taken towards the wanted rules.
type goal int

const (
	// narrowed withdraws what is not wanted, and opens nothing that is closed now.
	narrowed goal = iota
	exact
)

// plan returns the changes that take a place to a goal.
func (p place) plan(wanted []rule, g goal) (add []rule, remove []tagged) {
	var target []rule
	if g == exact && !p.stored {
		target = slices.DeleteFunc(slices.Clone(wanted), func(r rule) bool { return !p.needs(r) })
	} else {
		for _, t := range p.have {
			target = append(target, t.within(wanted)...)
		}
	}
	standing := map[rule]bool{}
	for _, t := range p.have {
		if !slices.Contains(target, t.rule) || g == exact && (t.buried || standing[t.rule]) {
			remove = append(remove, t)
		} else {
			standing[t.rule] = true
		}
	}
	for _, r := range target {
		if !standing[r] {
			standing[r] = true
			add = append(add, r)
		}
	}
	return add, remove
}

// unwanted returns the rules that accept anything that the wanted ones do not.
func (p place) unwanted(wanted []rule) []tagged {
	return slices.DeleteFunc(slices.Clone(p.have), func(t tagged) bool { return t.coveredBy(wanted) })
}

// obstacle is a part of a firewall that Sluice cannot add to.
type obstacle struct {
	firewall Kind
	name     string
	stops    func(rule) bool
}
