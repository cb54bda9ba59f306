package rollout

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// hold is what one device keeps closed for now.
type hold struct {
	// program is the device's target with its gates, or nil if it needs none.
	program    *program.Program
	waitingFor []string
	coarse     bool
}

const (
	// tidyGuard is a number of boxes that is not worth reducing further.
	tidyGuard = 16
	// maxGuard is the most boxes that a guard may have. Each is a rule that new flows must pass.
	maxGuard = 1024
	// crowd is a number of devices beyond which those that are alike are no longer told apart by address.
	crowd = 256
)

// holds computes every device's hold: exactly if the budget allows, and otherwise coarsely.
func (p *Planner) holds(f *Fleet) map[string]hold {
	names := f.Names()
	behind := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !f.Devices[name].counts() || !f.Devices[name].behind() })
	if len(behind) == 0 {
		return nil
	}
	holds, used := map[string]hold{}, p.used
	p.used = true
	err := p.Try(func() {
		// Most changes open nothing or close nothing, so what is pending is only worked out when needed.
		pending := sync.OnceValue(func() *pending { return newPending(p, f, len(behind) > crowd) })
		for _, name := range names {
			if len(behind) == 1 && name == behind[0] && len(f.Moves) == 0 {
				continue // A device does not wait for itself.
			}
			holds[name] = p.exactHold(name, f.Devices[name].blurredIf(len(names) > crowd), pending)
		}
	})
	if err == nil {
		return holds
	}
	if *p = *NewPlanner(p.budget); used {
		return p.holds(f)
	}
	for name, d := range f.Devices {
		holds[name] = coarseHold(name, d, behind, len(f.Moves) > 0)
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
	if !moving && len(behind) <= crowd {
		behind = slices.DeleteFunc(slices.Clone(behind), func(other string) bool { return other == name })
	}
	gates, confined := candidates(d), holdOpenings(d, func(program.Opening, []program.Opening) bool { return true })
	if len(behind) == 0 || len(gates) == 0 && confined == nil {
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
	return hold{cmp.Or(confined, d.Target).WithGates(gates), behind, true}
}

func (p *Planner) prune(t *program.Table, guard flowset.Set) *program.Table {
	return remember(p.pruned, pruning{t.Hash(), guard}, func() *program.Table { return p.Prune(t, guard) })
}

// opening returns the flows within a guard that a device's target carries and that a gate would stop.
func (p *Planner) opening(d Device, gate program.Gate, guard flowset.Set) flowset.Set {
	own := d.own()
	return remember(p.openings, openingKey{gate.Was.Hash(), d.Target.Hash(), own.String(), gate.Stage, gate.Outcome, guard}, func() flowset.Set {
		gained := p.Gained(gate.Was, d.Target.Tables[gate.Stage], nil, guard)[gate.Outcome]
		return p.Carried(d.Target, gate.Stage, gate.Outcome, p.At(gained, own), own)
	})
}

func (p *Planner) exactHold(name string, d Device, pending func() *pending) (h hold) {
	var gates []program.Gate
	allHeld, key := flowset.Empty, ""
	for _, gate := range candidates(d) {
		bound := flowset.All
		if gate.Guard != nil {
			bound = p.Boxes(gate.Guard...)
		}
		opening := p.opening(d, gate, bound)
		if opening == flowset.Empty {
			continue
		}
		held := p.And(opening, pending().of(name))
		if held == flowset.Empty {
			continue
		}
		// A gate that still holds all that it did stays as it is, so that waiting issues nothing.
		if gate.Guard == nil || held != opening {
			g := remember(p.guards, [3]flowset.Set{held, opening, bound}, func() guard { return p.guard(held, opening, bound) })
			bound, gate.Guard, gate.Was, h.coarse = g.flows, g.boxes, p.prune(gate.Was, g.flows), h.coarse || !g.exact
		}
		if gate.Stage != program.Filter {
			gate.Now = p.prune(d.Target.Tables[gate.Stage], bound)
		}
		gates, allHeld = append(gates, gate), p.Or(allHeld, held)
		key += fmt.Sprint(gate.Stage, gate.Outcome, gate.Was.Hash(), bound, ";")
	}
	confined := holdOpenings(d, func(o program.Opening, granted []program.Opening) bool {
		held := p.And(p.Minus(p.admitted(d, o), p.admitted(d, granted...)), pending().of(name))
		allHeld = p.Or(allHeld, held)
		return held != flowset.Empty
	})
	if base := cmp.Or(confined, d.Target); gates != nil || confined != nil {
		h.program = remember(p.programs, base.Hash()+key, func() *program.Program { return base.WithGates(gates) })
		h.waitingFor = pending().blockers(name, allHeld)
	}
	return h
}

type guard struct {
	flows flowset.Set
	boxes []packet.Box
	// exact says that it covers no opening that need not be held.
	exact bool
}

// guard picks a set of few boxes that covers held and, if it can, no other opening.
// It stays within bound, since flows outside an earlier guard have been granted already.
func (p *Planner) guard(held, opening, bound flowset.Set) (best guard) {
	try := func(flows flowset.Set, limit int) (guard, bool) {
		g := guard{flows: p.And(flows, bound)}
		pieces, fits := p.Pieces(g.flows, limit)
		for _, piece := range pieces {
			g.boxes = append(g.boxes, piece.Box)
		}
		g.exact = p.And(g.flows, opening) == held
		return g, fits
	}
	limit := maxGuard
	for _, fields := range [][]flowset.Field{
		{flowset.Proto, flowset.DstPort, flowset.SrcPort, flowset.Src, flowset.Dst},
		{flowset.Src, flowset.Dst}, {flowset.Proto, flowset.DstPort}, {},
	} {
		if g, fits := try(p.Only(held, fields...), limit); fits && g.exact {
			if best, limit = g, len(g.boxes)-1; limit < tidyGuard {
				break
			}
		}
	}
	if best.exact {
		return best
	}
	if hull, fits := try(p.Hull(held), maxGuard); fits {
		return hull
	}
	best, _ = try(flowset.All, maxGuard) // The bound was a guard itself, so it fits.
	return best
}
