package rollout

import (
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// Planner computes holds. It remembers its work, since one batch of confirmations changes little,
// and is only a cache: drop it at any time, and do once a rollout is over. It is not safe for concurrent use.
type Planner struct {
	*reach.Space
	budget int
	// used says that earlier rounds have spent some of the budget.
	used bool

	zonings  map[[2]string]string
	closings map[[3]string]flowset.Set
	nats     map[[2]string][]reach.Translation
	openings map[openingKey]flowset.Set
	guards   map[[3]flowset.Set]guard
	pruned   map[pruning]*program.Table
	programs map[string]*program.Program
}

type openingKey struct {
	was, target, own string
	stage            program.Stage
	outcome          packet.Action
	guard            flowset.Set
}

type pruning struct {
	table string
	guard flowset.Set
}

// NewPlanner returns a planner whose exact holds may take up to a budget: see flowset.NewSpace.
func NewPlanner(budget int) *Planner {
	return &Planner{
		Space: reach.NewSpace(budget), budget: budget,
		zonings: map[[2]string]string{}, closings: map[[3]string]flowset.Set{}, nats: map[[2]string][]reach.Translation{},
		openings: map[openingKey]flowset.Set{}, guards: map[[3]flowset.Set]guard{}, pruned: map[pruning]*program.Table{},
		programs: map[string]*program.Program{},
	}
}

func remember[K comparable, V any](cache map[K]V, key K, compute func() V) V {
	v, ok := cache[key]
	if !ok {
		v = compute()
		cache[key] = v
	}
	return v
}

// awaiting names the devices that a move affects and that have not confirmed a revision with it.
func (p *Planner) awaiting(f *Fleet, m Move) (names []string) {
	subnets := m.Subnets.Checksum()
	zoning := func(t *program.Table) string {
		return remember(p.zonings, [2]string{t.Hash(), subnets}, func() string {
			return program.Digest([]program.Classifier{within(t.Source, m.Subnets), within(t.Dest, m.Subnets)})
		})
	}
	for _, name := range f.Names() {
		d := f.Devices[name]
		if d.counts() && slices.ContainsFunc(d.Handed, func(h Handout) bool {
			return h.Revision < m.Revision && slices.ContainsFunc(program.Stages[:], func(s program.Stage) bool {
				return zoning(h.Program.Tables[s]) != zoning(d.Target.Tables[s])
			})
		}) {
			names = append(names, name)
		}
	}
	return names
}

// within cuts a classifier down to some addresses.
func within(c program.Classifier, addrs addrset.Set) program.Classifier {
	cut := func(classes []program.Class) (out []program.Class) {
		for _, class := range classes {
			if class.Addrs = class.Addrs.Intersect(addrs); !class.Addrs.IsZero() {
				out = append(out, class)
			}
		}
		return out
	}
	out := program.Classifier{Own: cut(c.Own)}
	for _, link := range c.Links {
		out.Links = append(out.Links, program.Link{Pattern: link.Pattern, Classes: cut(link.Classes)})
	}
	return out
}
