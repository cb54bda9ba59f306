package rollout

import (
	"slices"

	"sluice/internal/flowset"
	"sluice/internal/program"
)

// A machine's found firewall counts as a device of its own, whose program is the openings: what else it
// permits never changes. It need not wait for its own machine's table, nor that for it, since the agent
// withdraws openings before it changes the table and adds them afterwards.

// mayWithdraw reports whether a program has an opening that no single one of the target's takes in.
func mayWithdraw(running, target *program.Program) bool {
	return slices.ContainsFunc(running.Workloads.Openings, func(o program.Opening) bool {
		return !slices.ContainsFunc(o.Within(target.Workloads.Openings), o.Equal)
	})
}

// admitted returns the flows that some openings let in on a device.
func (p *Planner) admitted(d Device, openings ...program.Opening) flowset.Set {
	sets := make([]flowset.Set, len(openings))
	for i, o := range openings {
		sets[i] = p.Boxes(o.Boxes()...)
	}
	if own := d.own(); !own.IsZero() {
		return p.And(p.Or(sets...), p.Addrs(flowset.Dst, own))
	}
	return p.Or(sets...)
}

// withdrawing returns the flows that a found firewall may be letting in and that the target has no opening for.
func (p *Planner) withdrawing(d Device, running *program.Program) flowset.Set {
	if !mayWithdraw(running, d.Target) {
		return flowset.Empty
	}
	return p.Minus(p.admitted(d, running.Workloads.Openings...), p.admitted(d, d.Target.Workloads.Openings...))
}

// holdOpenings returns the target with each opening that must wait cut down to what was granted
// before. It is nil if none must.
func holdOpenings(d Device, mustWait func(o program.Opening, granted []program.Opening) bool) *program.Program {
	if d.Target == nil {
		return nil
	}
	var granted, openings []program.Opening
	if last := d.granted(); last != nil {
		granted = last.Workloads.Openings
	}
	held := false
	for _, o := range d.Target.Workloads.Openings {
		parts := []program.Opening{o}
		if !slices.ContainsFunc(o.Within(granted), o.Equal) && mustWait(o, granted) {
			parts, held = o.Within(granted), true
		}
		for _, part := range parts {
			if !slices.ContainsFunc(openings, part.Equal) {
				openings = append(openings, part)
			}
		}
	}
	if !held {
		return nil
	}
	return d.Target.WithHeldOpenings(openings)
}
