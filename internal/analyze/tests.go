package analyze

import (
	"fmt"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// runTests decides each of the policy's tests for every flow that it describes. Given earlier failures, it runs those tests only.
func (r *Revision) runTests(only policy.Problems) (failures policy.Problems) {
	for _, t := range r.Policy.Tests {
		if only != nil && !slices.ContainsFunc(only, func(p policy.Problem) bool { return p.Pos == t.Pos }) {
			continue
		}
		var failure *policy.Problem
		err := reach.Compute(func(s *reach.Space) { failure = tester{newPaths(s, r), t}.run() })
		if err != nil {
			failure = &policy.Problem{Message: "this test is too costly to decide", Remedy: "split it by service or by zone"}
		}
		if failure != nil {
			failure.Pos = t.Pos
			failures = append(failures, *failure)
		}
	}
	return failures
}

type tester struct {
	paths
	test *policy.Test
}

// part is what a selector describes within one zone; a nil zone is "fw".
type part struct {
	zone  *policy.Zone
	flows flowset.Set
	// live is the live group that the selector names, if any.
	live []flowset.Membership
}

// unroutable are the addresses that say nothing about where a flow is from, and that tests leave out.
var unroutable = packet.LinkScoped.Union(addrset.MustParse("127.0.0.0/8", "::1"))

func (t tester) parts(selectors []policy.Selector, end flowset.Field) (parts []part) {
	for _, s := range selectors {
		narrowing, narrowed := addrset.All.Minus(unroutable), true
		var live []flowset.Membership
		switch {
		case s.Group != nil && !s.Group.Live():
			narrowing = s.Group.Addrs
		case !s.Addrs.IsZero():
			narrowing = s.Addrs
		case s.Group != nil:
			live, narrowed = []flowset.Membership{{Group: s.Group.Name, End: end}}, false
		default:
			narrowed = false
		}
		if s.Zone == policy.FW || s.Zone == policy.All {
			parts = append(parts, part{nil, t.Addrs(end, narrowing), live})
		}
		covered := t.Policy.Covered(s.Zone)
		for _, z := range covered {
			addrs := z.Owned
			if len(z.Subnets) == 0 && (z == t.Policy.DefaultZone || slices.ContainsFunc(t.devices, func(d *policy.Device) bool { return d.Binds(z) })) {
				// Naming a source that another zone owns asks about a forged one.
				if addrs = t.Policy.Unowned; narrowed && end == flowset.Src && len(covered) == 1 {
					addrs = addrset.All
				}
			}
			parts = append(parts, part{z, t.Addrs(end, addrs.Intersect(narrowing)), live})
		}
	}
	return parts
}

func (t tester) run() *policy.Problem {
	traffic := t.Minus(t.Real(t.Traffic(t.test.Traffic)), t.Boxes(packet.LinkControl...))
	described, judged := false, false
	dsts := t.parts(t.test.Dest, flowset.Dst)
	for _, src := range t.parts(t.test.Source, flowset.Src) {
		for _, dst := range dsts {
			flows := t.And(src.flows, dst.flows, traffic)
			if flows == flowset.Empty || src.zone == nil && dst.zone == nil {
				continue
			}
			crossings := t.crossings(src.zone, dst.zone, flows, t.test.Devices)
			described, judged = true, judged || len(crossings) > 0
			if failure := t.judge(src, dst, flows, crossings); failure != nil {
				return failure
			}
		}
	}
	switch {
	case !described:
		return &policy.Problem{Message: "this test describes no flow", Remedy: "check that its addresses lie in their zones, and that both ends and the service share a family"}
	case !judged:
		return &policy.Problem{Message: "no device judges this test", Remedy: "name devices that see these flows, bind one of the zones, or give the host its addresses"}
	}
	return nil
}

func (t tester) judge(src, dst part, flows flowset.Set, crossings []crossing) *policy.Problem {
	named := slices.Concat(src.live, dst.live)
	switch {
	case t.test.Allow:
		for _, c := range crossings {
			if failure := t.mustAccept(c, named); failure != nil {
				return failure
			}
		}
	case src.zone == nil || dst.zone == nil:
		// Each device's "fw" is a different place, so none can refuse for another.
		for _, c := range crossings {
			if failure := t.mustRefuse(c.sees, []crossing{c}, named); failure != nil {
				return failure
			}
		}
	case len(crossings) > 0:
		if t.test.Devices != nil {
			// Naming devices asks about the flows that they see.
			flows = flowset.Empty
			for _, c := range crossings {
				flows = t.Or(flows, c.sees)
			}
		}
		return t.mustRefuse(flows, crossings, named)
	}
	return nil
}

func (t tester) mustAccept(c crossing, named []flowset.Membership) *policy.Problem {
	for _, in := range c.in {
		for _, out := range c.out {
			accepted := t.Assume(t.permits(c, in, out), func(m flowset.Membership) bool { return slices.Contains(named, m) })
			if refused := t.Minus(c.sees, accepted); refused != flowset.Empty {
				h, facts := t.Example(t.inGroups(refused, named))
				f := packet.Flow{Header: h, In: in, Out: out}
				d := t.decide(c.device, f, facts)
				return &policy.Problem{
					Message: fmt.Sprintf("this test expects allow, but %s %ss %s%s (%s)", c.device.Name, d.Action.Verb, ExampleWords(f), factWords(facts), d.why()),
					Remedy:  "permit the flow, or narrow the test",
				}
			}
		}
	}
	return nil
}

func (t tester) mustRefuse(flows flowset.Set, crossings []crossing, named []flowset.Membership) *policy.Problem {
	passing := t.inGroups(flows, named)
	for _, c := range crossings {
		if c.sees = t.And(c.sees, passing); c.sees != flowset.Empty {
			passing = t.Minus(passing, t.refuses(c))
		}
	}
	if passing == flowset.Empty {
		return nil
	}
	for _, c := range crossings {
		c.sees = t.And(c.sees, passing)
		for _, in := range c.in {
			for _, out := range c.out {
				if accepted := t.permits(c, in, out); accepted != flowset.Empty {
					h, facts := t.Example(accepted)
					f := packet.Flow{Header: h, In: in, Out: out}
					d := t.decide(c.device, f, facts)
					return &policy.Problem{
						Message: fmt.Sprintf("this test expects deny, but %s%s passes: %s accepts it (%s)", ExampleWords(f), factWords(facts), c.device.Name, d.why()),
						Remedy:  "refuse the flow, or narrow the test",
					}
				}
			}
		}
	}
	h, _ := t.Example(passing)
	return &policy.Problem{
		Message: fmt.Sprintf("this test expects deny, but no device sees %s", h),
		Remedy:  "narrow the test to the hosts' addresses, name them in devices, or bind one of the zones on a firewall",
	}
}

func (t tester) inGroups(flows flowset.Set, named []flowset.Membership) flowset.Set {
	for _, m := range named {
		flows = t.And(flows, t.Member(m))
	}
	return flows
}

func (t tester) decide(d *policy.Device, f packet.Flow, facts []flowset.Fact) Decision {
	members := program.Members{}
	for _, fact := range facts {
		addr := f.Src
		if fact.End == flowset.Dst {
			addr = f.Dst
		}
		if fact.Holds {
			members[fact.Group] = members[fact.Group].Union(addrset.OfAddrs(addr))
		}
	}
	return (&Evaluator{Policy: t.Policy, Device: d, Members: members}).enforcing(f)
}
