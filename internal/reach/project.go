package reach

import (
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// Flows is a set of a device's flows with interfaces and live groups forgotten. It keeps apart those
// that have the device at one end, since a table does not know the device's addresses.
type Flows struct{ forwarded, inbound, outbound flowset.Set }

// At returns the flows as they are on a device with the given addresses. None means unknown.
func (s *Space) At(f Flows, own addrset.Set) flowset.Set {
	if own.IsZero() {
		return s.Or(f.forwarded, f.inbound, f.outbound)
	}
	// Broadcasts and multicasts reach the device too, but they come straight from the link.
	return s.Or(f.forwarded, s.And(f.inbound, s.Addrs(flowset.Dst, own)), s.And(f.outbound, s.Addrs(flowset.Src, own)))
}

type gathering struct{ forwarded, inbound, outbound []flowset.Set }

func (g *gathering) add(c Cell, flows flowset.Set) {
	into := &g.forwarded
	if c.Dst.Own {
		into = &g.inbound
	} else if c.Src.Own {
		into = &g.outbound
	}
	*into = append(*into, c.Within(c.grid.space.ForgetLive(flows)))
}

func (s *Space) gathered(g *gathering) Flows {
	return Flows{s.Or(g.forwarded...), s.Or(g.inbound...), s.Or(g.outbound...)}
}

type listChange struct {
	before, after List
	scope         flowset.Set
}

type gain struct {
	outcome packet.Action
	flows   flowset.Set
}

// Gains yields, for each outcome but refusal, the flows of a scope that one list gives it and an earlier did not.
func (s *Space) Gains(before, after List, scope flowset.Set, yield func(outcome packet.Action, gained flowset.Set)) {
	if before.allowed == after.allowed && before.Default == after.Default && slices.Equal(before.IDs, after.IDs) {
		return
	}
	key := listChange{before, after, scope}
	gains, ok := s.listGains[key]
	if !ok {
		gains = s.findGains(before, after, s.And(scope, s.Differ(before, after)))
		s.listGains[key] = gains
	}
	for _, g := range gains {
		yield(g.outcome, g.flows)
	}
}

func (s *Space) findGains(before, after List, scope flowset.Set) (gains []gain) {
	if scope == flowset.Empty {
		return nil
	}
	was, now := s.Steps(before, scope), s.Steps(after, scope)
	seen := []packet.Action{packet.Deny}
	for _, step := range now {
		if outcome := Outcome(step.Action); !slices.Contains(seen, outcome) {
			seen = append(seen, outcome)
			if gained := s.Minus(s.Given(now, outcome), s.Given(was, outcome)); gained != flowset.Empty {
				gains = append(gains, gain{outcome, gained})
			}
		}
	}
	return gains
}

type gainKey struct {
	before, after, gates string
	scope                flowset.Set
}

// Gained returns, by outcome, the flows of a scope to which the table after gives an outcome that
// the table before did not give them. Flows that after's gates hold back are left out.
func (s *Space) Gained(before, after *program.Table, gates []program.Gate, scope flowset.Set) map[packet.Action]Flows {
	key := gainKey{before: before.Hash(), after: after.Hash(), scope: scope}
	tables := []*program.Table{before, after}
	guards := make([]flowset.Set, len(gates))
	for i, g := range gates {
		tables, guards[i] = append(tables, g.Was), s.Boxes(g.Guard...)
		key.gates += g.Was.Hash() + g.Outcome.String() + program.Digest(g.Guard)
	}
	if gained, ok := s.gains[key]; ok {
		return gained
	}

	found := map[packet.Action]*gathering{}
	for c := range s.ChangedCells(scope, tables...) {
		s.Gains(c.List(0), c.List(1), scope, func(outcome packet.Action, gained flowset.Set) {
			for i, g := range gates {
				if guarded := s.And(gained, guards[i]); g.Outcome == outcome && guarded != flowset.Empty {
					gained = s.Minus(gained, s.Minus(guarded, s.Gives(c.List(2+i), outcome, guarded)))
				}
			}
			if found[outcome] == nil {
				found[outcome] = &gathering{}
			}
			found[outcome].add(c, gained)
		})
	}
	s.gains[key] = map[packet.Action]Flows{}
	for outcome, g := range found {
		s.gains[key][outcome] = s.gathered(g)
	}
	return s.gains[key]
}

var (
	refuseAll = &program.Table{Default: packet.Deny}
	leaveAll  = &program.Table{Default: packet.Pass}
)

// Permitted returns the flows of a scope that a program's filter accepts and its filter gates let by.
func (s *Space) Permitted(p *program.Program, scope flowset.Set) Flows {
	return s.Gained(refuseAll, p.Tables[program.Filter], GatesOf(p, program.Filter), scope)[packet.Pass]
}

// GatesOf returns a program's gates on one stage.
func GatesOf(p *program.Program, stage program.Stage) []program.Gate {
	return slices.DeleteFunc(slices.Clone(p.Gates), func(g program.Gate) bool { return g.Stage != stage })
}

// Prune returns a table that agrees with t within a scope, without the rules that cannot match there.
func (s *Space) Prune(t *program.Table, scope flowset.Set) *program.Table {
	needed := make([]bool, len(t.Rules))
	for c := range s.Cells(scope, t) {
		l := c.List(0)
		if !slices.ContainsFunc(l.Cases, func(c program.Case) bool { return !needed[c.Index] }) {
			continue
		}
		for _, step := range s.Steps(l, c.Within(scope)) {
			if step.Case >= 0 {
				needed[l.Cases[step.Case].Index] = true
			}
		}
	}
	var rules []*program.Rule
	for i, r := range t.Rules {
		if needed[i] {
			rules = append(rules, r)
		}
	}
	return t.WithRules(rules)
}
