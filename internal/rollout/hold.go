package rollout

import (
	"slices"
	"sync"

	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// hold is what one device keeps closed for now.
type hold struct {
	gates      []program.Gate
	waitingFor []string
	coarse     bool
}

const (
	// tidyGuard is a number of boxes that is not worth reducing further.
	tidyGuard = 16
	// maxGuard is the most boxes that a guard may have. Each is a rule that new flows must pass.
	maxGuard = 1024
)

// holds computes every device's hold: exactly if the budget allows, and otherwise coarsely.
func (f *Fleet) holds(budget int) map[string]hold {
	behind := slices.DeleteFunc(f.Names(), func(name string) bool { return !f.Devices[name].counts() || !f.Devices[name].behind() })
	if len(behind) == 0 {
		return nil
	}
	holds := map[string]hold{}
	err := reach.Compute(budget, func(s *reach.Space) {
		// Most changes open nothing or close nothing, so what is pending is only worked out when needed.
		pending := sync.OnceValue(func() *pending { return newPending(s, f) })
		g := gater{s, map[pruning]*program.Table{}}
		for _, name := range f.Names() {
			holds[name] = g.exactHold(name, f.Devices[name], pending)
		}
	})
	if err != nil {
		for name, d := range f.Devices {
			holds[name] = coarseHold(name, d, behind, len(f.Moves) > 0)
		}
	}
	return holds
}

// candidates returns gates that together confine a device's target to what it was last granted: the
// granted program's own gates, and one for each table that has changed since, with no guard yet.
func candidates(d Device) []program.Gate {
	granted := d.granted()
	if granted == nil || d.Target == nil {
		return nil // A device that was filtering nothing has nothing to open.
	}
	gates := slices.Clone(granted.Gates)
	for _, stage := range program.Stages {
		was, now := granted.Tables[stage], d.Target.Tables[stage]
		if was.Hash() == now.Hash() {
			continue
		}
		outcomes := now.Actions()
		if stage == program.Filter {
			outcomes = []packet.Action{packet.Pass}
		}
		for _, outcome := range outcomes {
			gates = append(gates, program.Gate{Stage: stage, Outcome: outcome, Was: was})
		}
	}
	return gates
}

// coarseHold keeps every opening closed for as long as any other device is behind.
func coarseHold(name string, d Device, behind []string, moving bool) hold {
	if !moving {
		behind = slices.DeleteFunc(slices.Clone(behind), func(other string) bool { return other == name })
	}
	gates := candidates(d)
	if len(behind) == 0 || len(gates) == 0 {
		return hold{}
	}
	for i, g := range gates {
		if g.Guard == nil {
			gates[i].Guard = []packet.Box{packet.Everything(packet.IPv4), packet.Everything(packet.IPv6)}
		}
		if g.Stage != program.Filter {
			gates[i].Now = d.Target.Tables[g.Stage]
		}
	}
	return hold{gates, behind, true}
}

// gater builds gates, and remembers the work that devices have in common.
type gater struct {
	*reach.Space
	pruned map[pruning]*program.Table
}

type pruning struct {
	table string
	guard flowset.Set
}

func (g gater) prune(t *program.Table, guard flowset.Set) *program.Table {
	key := pruning{t.Hash(), guard}
	if g.pruned[key] == nil {
		g.pruned[key] = g.Prune(t, guard)
	}
	return g.pruned[key]
}

func (g gater) exactHold(name string, d Device, pending func() *pending) (h hold) {
	allHeld := flowset.Empty
	for _, gate := range candidates(d) {
		guard, own, now := flowset.All, d.Addresses(), d.Target.Tables[gate.Stage]
		if gate.Guard != nil {
			guard = g.Boxes(gate.Guard...)
		}
		opening := g.At(g.Gained(gate.Was, now, nil, guard)[gate.Outcome], own)
		if opening = g.Carried(d.Target, gate.Stage, gate.Outcome, opening, own); opening == flowset.Empty {
			continue
		}
		held := g.And(opening, pending().of(name))
		if held == flowset.Empty {
			continue
		}
		// A gate that still holds all that it did stays as it is, so that waiting issues nothing.
		if gate.Guard == nil || held != opening {
			var exact bool
			guard, exact = g.guard(held, opening, guard)
			gate.Guard, gate.Was, h.coarse = g.boxes(guard), g.prune(gate.Was, guard), h.coarse || !exact
		}
		if gate.Stage != program.Filter {
			gate.Now = g.prune(now, guard)
		}
		h.gates, allHeld = append(h.gates, gate), g.Or(allHeld, held)
	}
	if h.gates != nil {
		h.waitingFor = pending().blockers(name, allHeld)
	}
	return h
}

// guard picks a set of few boxes that covers held and, if it can, no other opening.
// It stays within bound, since flows outside an earlier guard have been granted already.
func (g gater) guard(held, opening, bound flowset.Set) (guard flowset.Set, exact bool) {
	guard, size := bound, maxGuard+1
	for _, candidate := range []flowset.Set{
		held,
		g.Only(held, flowset.Src, flowset.Dst),
		g.Only(held, flowset.Proto, flowset.DstPort),
		g.Hull(held),
		flowset.All,
	} {
		candidate = g.And(candidate, bound)
		pieces, fits := g.Pieces(candidate, size-1)
		if fits && g.And(candidate, opening) == held {
			if guard, size, exact = candidate, len(pieces), true; size <= tidyGuard {
				break
			}
		}
	}
	if exact {
		return guard, true
	}
	hull := g.And(g.Hull(held), bound)
	if _, fits := g.Pieces(hull, maxGuard); fits {
		return hull, false
	}
	return bound, false
}

func (g gater) boxes(guard flowset.Set) []packet.Box {
	pieces, _ := g.Pieces(guard, maxGuard)
	boxes := make([]packet.Box, len(pieces))
	for i, p := range pieces {
		boxes[i] = p.Box
	}
	return boxes
}
