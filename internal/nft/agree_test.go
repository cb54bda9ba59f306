package nft_test

import (
	"flag"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"sluice/internal/analyze"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policytest"
	"sluice/internal/program"
	"sluice/internal/reach"
	"sluice/internal/rollout"
)

var policies = flag.Int("policies", 60, "how many random policies each test tries")

const flowsPerPolicy = 150

var verbs = []packet.Verb{packet.Accept, packet.Drop, packet.Reject, packet.DNAT, packet.Redirect, packet.SNAT, packet.Masquerade}

// route returns what the rig does with a flow once it is translated.
func route(via string) func(packet.Flow, packet.Action) packet.Flow {
	return func(f packet.Flow, action packet.Action) packet.Flow {
		own, wasOwn := f.Dst, f.Out == ""
		f.Header, f.Out = action.Rewrite(f.Header, ownAddress(f.In, f.Family())), via
		if action.Verb == packet.Redirect || wasOwn && f.Dst == own {
			f.Out = ""
		}
		return f
	}
}

// randomFlow prefers interfaces on which the addresses belong, since rules never see the other flows.
func randomFlow(r policytest.Rand, e *analyze.Evaluator) (f packet.Flow, via string) {
	f, via = policytest.Flow(r), policytest.Pick(r, policytest.Interfaces...)
	for range 3 {
		if f.In != "" && len(e.Zones(f.In, f.Src)) == 0 {
			f.In = policytest.Pick(r, policytest.Interfaces...)
		}
		if len(e.Zones(via, f.Dst)) == 0 {
			via = policytest.Pick(r, policytest.Interfaces...)
		}
	}
	if f.Out != "" {
		f.Out = via
	}
	return f, via
}

// expect returns what the rig should see of a passage, and false if the kernel's own rules get in the way.
func expect(arriving packet.Flow, p program.Passage) (want sighting, ok bool) {
	f := p.Judged
	if f.Header == arriving.Header && p.DNAT != packet.Pass {
		f.Header = p.DNAT.Rewrite(f.Header, f.Dst) // It is judged as it was asked for, and goes on as it was translated.
	}
	if p.DNAT.Verb == packet.DNAT && f.Header == arriving.Header && arriving.Out != "" && f.Out == "" {
		return want, false // Conntrack has no mark for a translation that changes nothing, so it enters no container.
	}
	if packet.LinkScoped.Contains(f.Src) && (f.Out != "" || p.DNAT.Verb == packet.DNAT) || f.Src == f.Dst {
		return want, false
	}
	if want.Verdict = p.Verdict.Verb; p.Passes() {
		want.Header = p.SNAT.Rewrite(f.Header, ownAddress(f.Out, f.Family()))
	}
	return want, true
}

func agree(f packet.Flow, got, want sighting) bool {
	if want.Verdict == packet.Reject && (!f.Proto.HasPorts() || packet.LinkScoped.Contains(f.Src) || packet.LinkScoped.Contains(f.Dst)) {
		return got.Verdict != packet.Accept // The kernel does not answer all of these.
	}
	if f.Dst.IsLinkLocalUnicast() && want.Header.Src != f.Src || want.Header.Dst == ownAddress(f.In, f.Family()) && f.Family() == packet.IPv6 {
		// The kernel may choose the interface's link-local address.
		got.Header.Src, got.Header.Dst = want.Header.Src, want.Header.Dst
	}
	return got == want
}

func TestEvaluatorDiagramAndKernelAgree(t *testing.T) {
	rig := newRig(newDevice(t))
	server := []netip.AddrPort{netip.MustParseAddrPort("10.1.0.5:8080"), netip.MustParseAddrPort("[2001:db8:1::5]:8080")}
	type kind struct {
		packet.Family
		packet.Verb
	}
	seen, kinds, inMaps := map[kind]int{}, map[string]int{}, 0
	for seed := range *policies {
		r := policytest.Seed(seed)
		draft := policytest.NewDraft(r, 1, 14)
		if seed%7 == 6 {
			draft = draft.WithLists(r)
		}
		files, members := draft.Files(), policytest.Members(r)
		revision := must(analyze.Load(files, server))
		compiled := revision.Devices["d0"].Program
		decoded := must(program.Decode(compiled.Encode()))
		rig.apply(lower(seed, decoded).WithMembers(members))
		plain := &analyze.Evaluator{Policy: revision.Policy, Device: revision.Policy.Devices["d0"], Members: members, Server: server}
		judge := program.NewJudge(decoded, members)

		err := reach.Compute(func(s *reach.Space) {
			for range flowsPerPolicy {
				f, via := randomFlow(r, plain)
				p := program.Passage{Judged: f, DNAT: plain.DNAT(f).Action}
				if p.DNAT != packet.Pass {
					p.Judged = route(via)(f, p.DNAT)
				}
				contained := plain.Device.IsBridge(f.In) || plain.Device.IsBridge(p.Judged.Out)
				if p.DNAT != packet.Pass && plain.Device.IsBridge(p.Judged.Out) {
					// The policy's own translation stands in for a runtime's.
					p.Judged = packet.Flow{Header: f.Header, In: f.In}
				}
				p.Verdict, p.SNAT = plain.Filter(p.Judged).Action, plain.SNAT(p.Judged).Action
				if d := plain.Filter(p.Judged); d.Spared != "" {
					kinds["spared"]++
				} else if d.Origin != nil && d.Origin.Section == "modules" {
					kinds["module "+string(d.Action.Verb)]++
				}
				if plain.Device.IsBridge(f.In) {
					p.Judged.In, kinds["from a container"] = "", kinds["from a container"]+1
				}

				got := judge.Follow(f, route(via))
				if got.Judged.In == "" && got.Judged.Out == "" {
					p.Judged = got.Judged // Nobody judged it.
				}
				if got != p {
					t.Fatalf("seed %d, %+v:\nthe program gives %+v\nthe policy gives  %+v\n%s", seed, f, got, p, files[0].Text)
				}
				if !contained && (!inDiagram(s, compiled.Tables[program.DNAT], f, p.DNAT, members) || !inDiagram(s, compiled.Tables[program.SNAT], p.Judged, p.SNAT, members) ||
					!compiled.Builtins.Pass(p.Judged) && !inDiagram(s, compiled.Tables[program.Filter], p.Judged, p.Verdict, members)) {
					t.Fatalf("seed %d, %+v: the diagram does not give %+v\n%s", seed, f, p, files[0].Text)
				}
				if want, ok := expect(f, p); ok {
					if got := rig.send(f, via); !agree(f, got, want) {
						t.Fatalf("seed %d, %+v in %q out %q:\nthe kernel gives %+v\nthe policy gives %+v\n%s", seed, f, f.In, f.Out, got, want, files[0].Text)
					}
					for _, a := range []packet.Action{p.Verdict, p.DNAT, p.SNAT} {
						if a == p.Verdict || p.Passes() {
							seen[kind{f.Family(), a.Verb}]++
						}
					}
				}
			}
		})
		rig.check(err)
		for _, c := range must(rig.Counters()) {
			if c.InMap() {
				inMaps++
			}
		}
	}
	if inMaps < 100 {
		t.Errorf("only %d rules in maps decided a packet", inMaps)
	}
	for _, family := range packet.Families {
		for _, verb := range verbs {
			if n := seen[kind{family, verb}]; n < 5 {
				t.Errorf("only %d %s packets met %s, so the test says little about that", n, family, verb)
			}
		}
	}
	if t.Log(seen, kinds, inMaps); len(kinds) < 4 {
		t.Error("no packet met some of containers, modules and adoption")
	}
}

func inDiagram(s *reach.Space, table *program.Table, f packet.Flow, action packet.Action, members program.Members) bool {
	list := s.List(table, f.In, table.Source.Classify(f.In, f.Src), f.Out, table.Dest.Classify(f.Out, f.Dst))
	return s.Contains(s.Gives(list, reach.Outcome(action), flowset.All), f.Header, func(m flowset.Membership) bool {
		return members[m.Group].Contains(map[flowset.Field]netip.Addr{flowset.Src: f.Src, flowset.Dst: f.Dst}[m.End])
	})
}

// heldProgram returns d0's program after some random revisions that d1 never hears of.
func heldProgram(r policytest.Rand, budget int) (*program.Program, *analyze.Revision) {
	fleet := &rollout.Fleet{Devices: map[string]rollout.Device{}}
	draft := policytest.NewDraft(r, 2, 8)
	var revision *analyze.Revision
	for n := range 4 {
		revision = must(analyze.Load(draft.Files(), nil))
		fleet.Revise(n+1, map[string]rollout.Goal{"d0": {Program: revision.Devices["d0"].Program}, "d1": {Program: revision.Devices["d1"].Program}}, nil)
		if n == 0 {
			fleet.Enroll("d0")
			fleet.Enroll("d1")
			fleet.Connect("d0", 0, "")
		}
		fleet.Advance(rollout.NewPlanner(budget))
		draft = draft.Edit(r).Edit(r).Edit(r)
	}
	return must(program.Decode(fleet.Devices["d0"].Next.Encode())), revision
}

func TestKernelHoldsWhatGatesHold(t *testing.T) {
	rig := newRig(newDevice(t))
	held, heldWithMaps, gates := 0, 0, map[program.Stage]int{}
	for seed := range *policies {
		r := policytest.Seed(seed)
		p, revision := heldProgram(r, policytest.Pick(r, flowset.DefaultBudget, flowset.DefaultBudget, 0))
		for _, g := range p.Gates {
			gates[g.Stage]++
		}
		members := policytest.Members(r)
		rules := lower(seed, p)
		rig.apply(rules.WithMembers(members))
		gatesHaveMaps := slices.ContainsFunc(rules.RuleMaps(), func(name string) bool { return strings.HasPrefix(name, "was-") })
		judge := program.NewJudge(p, members)
		plain := &analyze.Evaluator{Policy: revision.Policy, Device: revision.Policy.Devices["d0"]}
		for n := range 10 * flowsPerPolicy {
			f, via := randomFlow(r, plain)
			passage := judge.Follow(f, route(via))
			want, ok := expect(f, passage)
			// Flows on an interface that stops being a bridge are not staged.
			wasBridge := func(g program.Gate) bool {
				return g.Was.Source.Link(f.In).Bridge && !p.Builtins.IsBridge(f.In) || g.Was.Dest.Link(via).Bridge && !p.Builtins.IsBridge(via)
			}
			if !ok || !passage.Held && n >= flowsPerPolicy || slices.ContainsFunc(p.Gates, wasBridge) {
				continue
			}
			got := rig.send(f, via)
			// A gate on DNAT comes before the filter, and may drop what that would have rejected.
			if !agree(f, got, want) && (got.Verdict != packet.Drop || want.Verdict != packet.Reject) {
				t.Fatalf("seed %d, %+v in %q out %q:\nthe kernel gives  %+v\nthe program gives %+v\n%s", seed, f, f.In, f.Out, got, passage, rules.Text())
			}
			if passage.Held {
				held++
			}
			if passage.Held && gatesHaveMaps {
				heldWithMaps++
			}
		}
	}
	if t.Logf("%d packets held, %d by gates with maps; gates by stage: %v", held, heldWithMaps, gates); heldWithMaps == 0 || len(gates) < len(program.Stages) {
		t.Error("the test did not exercise a gate of every stage, and one with maps")
	}
}

// Three ways to a ruleset must end alike: by a difference from another, from nothing, and by nft from its text.
func TestEveryWayToARulesetEndsAlike(t *testing.T) {
	edited, fresh, loaded := newDevice(t), newDevice(t), newDevice(t)
	var draft policytest.Draft
	for seed := range *policies {
		r := policytest.Seed(seed)
		if seed%5 == 0 {
			draft = policytest.NewDraft(r, 1, 14)
		}
		if seed%30 == 2 {
			draft = draft.WithLists(r)
		}
		draft = draft.Edit(r).Edit(r)
		p := must(analyze.Load(draft.Files(), nil)).Devices["d0"].Program
		if seed%5 == 4 {
			p, _ = heldProgram(r, flowset.DefaultBudget)
		}
		rules := lower(seed/3, p).WithMembers(policytest.Members(r))

		if r.OneIn(2) {
			edited.reopen()
		}
		edited.apply(rules)
		if err := fresh.Remove(); err != nil {
			t.Fatal(err)
		}
		fresh.apply(rules)

		want := fresh.listing()
		if diff := cmp.Diff(want, edited.listing()); diff != "" {
			t.Fatalf("seed %d: applying the difference gives another ruleset:\n%s", seed, diff)
		}
		if out, err := loaded.tryNFT(rules.Text()); strings.Contains(out, "Message too long") {
			t.Logf("seed %d: nft cannot send this much from a user namespace", seed)
		} else if err != nil {
			t.Fatalf("seed %d: nft does not load the text: %s", seed, out)
		} else if diff := cmp.Diff(want, loaded.listing()); diff != "" {
			t.Fatalf("seed %d: loading the text gives another ruleset:\n%s", seed, diff)
		}
		edited.reopen()
		if ops := edited.apply(rules); !ops.IsZero() {
			t.Fatalf("seed %d: applying again did %v", seed, ops)
		}
	}
}
