package rollout

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policytest"
	"sluice/internal/program"
)

// scenario is a few revisions of a random policy, and flows on random paths to watch.
// Many schedules are played on each, so everything that it works out is remembered.
type scenario struct {
	devices   int
	revisions []*analyze.Revision
	members   program.Members
	probes    []probe
	hasNAT    bool

	plain    [][]*analyze.Evaluator // By revision and device.
	intended map[hopKey]program.Passage
	judges   map[string]*program.Judge
	actual   map[runKey]*step
	planner  *Planner
	holds    map[string]map[string]hold
	traces   map[string][][]*step
	checked  map[string]bool
}

const revisionCount = 3

// probe is a header and the devices that it crosses.
type probe struct {
	header packet.Header
	path   []hop
}

type hop struct {
	device  int
	in, out string
}

type hopKey struct {
	revision int
	hop      hop
	header   packet.Header
}

type runKey struct {
	program string
	hop     hop
	header  packet.Header
}

func newScenario(seed int, edit func(policytest.Draft, policytest.Rand) policytest.Draft) *scenario {
	r := policytest.Seed(seed)
	s := &scenario{
		devices: 2 + r.IntN(3), members: policytest.Members(r), hasNAT: seed%2 == 0,
		intended: map[hopKey]program.Passage{}, judges: map[string]*program.Judge{}, actual: map[runKey]*step{},
		planner: NewPlanner(flowset.DefaultBudget), holds: map[string]map[string]hold{}, traces: map[string][][]*step{}, checked: map[string]bool{},
	}
	draft := policytest.NewDraft(r, s.devices, 6)
	for range revisionCount {
		if !s.hasNAT {
			draft = draft.WithoutNAT()
		}
		revision, err := analyze.Load(draft.Files(), nil)
		if err != nil {
			panic(err)
		}
		var plain []*analyze.Evaluator
		for d := range s.devices {
			plain = append(plain, &analyze.Evaluator{Policy: revision.Policy, Device: revision.Policy.Devices[policytest.DeviceName(d)], Members: s.members})
		}
		s.revisions, s.plain = append(s.revisions, revision), append(s.plain, plain)
		draft = edit(edit(edit(draft, r), r), r)
	}
	s.chooseProbes(r)
	return s
}

// chooseProbes keeps the flows that the most devices change their minds about, and some that all let through.
func (s *scenario) chooseProbes(r policytest.Rand) {
	var byInterest [3][]probe
	for range 600 {
		p := probe{header: policytest.Header(r)}
		order := r.Perm(s.devices)[:2+r.IntN(s.devices-1)]
		if r.OneIn(3) {
			p.header.Dst = policytest.OwnAddress(order[len(order)-1], p.header.Family())
		}
		own := r.OneIn(6)
		if own {
			p.header.Src = policytest.OwnAddress(order[0], p.header.Family())
		}
		undecided, h, guide := 0, p.header, r.IntN(len(s.revisions))
		for i, d := range order {
			next := hop{d, s.plain[guide][d].Home(h.Src), s.plain[guide][d].Home(h.Dst)}
			if own && i == 0 {
				next.in = ""
			} else if r.OneIn(8) {
				next.in = policytest.Pick(r, policytest.Interfaces...)
			}
			p.path = append(p.path, next)
			for k := range s.revisions {
				if !alike(s.intends(k, next, h), s.intends(guide, next, h)) {
					undecided++
					break
				}
			}
			h = leaving(next, s.intends(guide, next, h))
		}
		if !slices.ContainsFunc(p.path, s.onBridge) {
			byInterest[min(undecided, 2)] = append(byInterest[min(undecided, 2)], p)
		}
	}
	for interest, most := range []int{8, 16, 40} {
		s.probes = append(s.probes, byInterest[interest][:min(most, len(byInterest[interest]))]...)
	}
}

// onBridge reports whether a hop uses what some revision takes for a container bridge, and so for no part of a path.
func (s *scenario) onBridge(at hop) bool {
	return slices.ContainsFunc(s.plain, func(devices []*analyze.Evaluator) bool {
		return devices[at.device].Device.IsBridge(at.in) || devices[at.device].Device.IsBridge(at.out)
	})
}

// alike reports whether two passages refuse a flow, or carry it with the same translation.
func alike(a, b program.Passage) bool {
	return a.Passes() == b.Passes() && (!a.Passes() || a.DNAT == b.DNAT && a.SNAT == b.SNAT)
}

func (h hop) own(header packet.Header) netip.Addr {
	return policytest.OwnAddress(h.device, header.Family())
}

func (h hop) flow(header packet.Header) packet.Flow {
	if header.Dst == h.own(header) {
		return packet.Flow{Header: header, In: h.in}
	}
	return packet.Flow{Header: header, In: h.in, Out: h.out}
}

func (h hop) route(f packet.Flow, action packet.Action) packet.Flow {
	return h.flow(action.Rewrite(f.Header, h.own(f.Header)))
}

func leaving(h hop, p program.Passage) packet.Header {
	return p.SNAT.Rewrite(p.Judged.Header, h.own(p.Judged.Header))
}

func ownAddresses(device int) addrset.Set {
	return addrset.OfAddrs(policytest.OwnAddress(device, packet.IPv4), policytest.OwnAddress(device, packet.IPv6))
}

// intends returns what a revision does at a hop, by the plain evaluator.
func (s *scenario) intends(revision int, at hop, h packet.Header) program.Passage {
	p, ok := s.intended[hopKey{revision, at, h}]
	if !ok {
		plain := s.plain[revision][at.device]
		p = program.Passage{Judged: at.flow(h)}
		if p.DNAT = plain.DNAT(p.Judged).Action; p.DNAT != packet.Pass {
			p.Judged = at.route(p.Judged, p.DNAT)
		}
		p.Verdict, p.SNAT = plain.Filter(p.Judged).Action, plain.SNAT(p.Judged).Action
		s.intended[hopKey{revision, at, h}] = p
	}
	return p
}

// does returns what a program does at a hop. The kernel's tests hold the judge to the kernel.
func (s *scenario) does(running *program.Program, at hop, h packet.Header) *step {
	key := runKey{running.Hash(), at, h}
	p, ok := s.actual[key]
	if !ok {
		if s.judges[key.program] == nil {
			s.judges[key.program] = program.NewJudge(running, s.members)
		}
		p = &step{hop: at, header: h, passage: s.judges[key.program].Follow(at.flow(h), at.route)}
		for revision := range p.intended {
			p.intended[revision] = s.intends(revision, at, h)
		}
		s.actual[key] = p
	}
	return p
}

// step is one hop of a probe's way through a fleet.
type step struct {
	hop     hop
	header  packet.Header
	passage program.Passage
	// intended is what each revision would have done.
	intended [revisionCount]program.Passage
	// found says that this is not the device's table, but a firewall found on it that refuses all but the openings.
	found bool
}

func admits(p *program.Program, h packet.Header) program.Passage {
	if slices.ContainsFunc(p.Workloads.Openings, func(o program.Opening) bool { return packet.AnyContains(o.Boxes(), h) }) {
		return program.Passage{Verdict: packet.Pass}
	}
	return program.Passage{Verdict: packet.Deny}
}

func (s *scenario) foundStep(running *program.Program, at hop, h packet.Header) *step {
	found := &step{hop: at, header: h, passage: admits(running, h), found: true}
	for i, r := range s.revisions {
		found.intended[i] = admits(r.Devices[policytest.DeviceName(at.device)].Program, h)
	}
	return found
}

// trace follows a probe through the programs. It goes on past a refusal if no revision translates it
// there, since the guarantee is about every device that permits a flow, not only those that it reaches.
func (s *scenario) trace(p probe, running []*program.Program) (steps []*step) {
	h := p.header
	for _, at := range p.path {
		next := s.does(running[at.device], at, h)
		if steps = append(steps, next); at.flow(h).Out == "" {
			steps = append(steps, s.foundStep(running[at.device], at, h))
		}
		translated := func(p program.Passage) bool { return p.DNAT != packet.Pass || p.SNAT != packet.Pass }
		if next.passage.Judged.Out == "" || !next.passage.Passes() && slices.ContainsFunc(next.intended[:], translated) {
			break
		}
		h = leaving(at, next.passage)
	}
	return steps
}

// closes reports whether a device that runs a program lets a header through, on some interfaces and
// for some live members, where a revision does not. It tries them all.
func (s *scenario) closes(device int, running *program.Program, revision int, h packet.Header) bool {
	target := s.revisions[revision].Devices[policytest.DeviceName(device)].Program
	if ownAddresses(device).Contains(h.Dst) && admits(running, h).Passes() && !admits(target, h).Passes() {
		return true
	}
	members := program.Members{}
	judge, plain := program.NewJudge(running, members), *s.plain[revision][device]
	plain.Members = members
	interfaces := append([]string{"eth9", "other"}, policytest.Interfaces...)
	ins, outs := interfaces, interfaces
	if ownAddresses(device).Contains(h.Src) {
		ins = append([]string{""}, ins...)
	}
	if ownAddresses(device).Contains(h.Dst) {
		outs = append([]string{""}, outs...)
	}
	subsets := []addrset.Set{{}, addrset.OfAddrs(h.Src), addrset.OfAddrs(h.Dst), addrset.OfAddrs(h.Src, h.Dst)}
	for n := range 16 {
		members["l0"], members["l1"] = subsets[n%4], subsets[n/4]
		for _, in := range ins {
			for _, out := range outs {
				f := packet.Flow{Header: h, In: in, Out: out}
				// What came from a zone and is now a container's is another flow, even if that passes too.
				contained := plain.Device.IsBridge(in) && !running.Builtins.IsBridge(in)
				if (in != "" || out != "") && judge.Follow(f, nil).Passes() && (contained || plain.Filter(f).Action.Refuses()) {
					return true
				}
			}
		}
	}
	return false
}

func (s *step) String() string {
	return fmt.Sprintf("%v at %+v: %+v\n", s.header, s.hop, s.passage)
}
