package nft_test

import (
	"net/netip"
	"slices"
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/flowset"
	"sluice/internal/nft"
	"sluice/internal/packet"
	"sluice/internal/policytest"
	"sluice/internal/program"
)

// containerRuntime publishes every port of the machine to one port of one container, and masquerades what leaves it.
const containerRuntime = `table inet runtime {
	chain arriving {
		type nat hook prerouting priority -101;
		fib daddr type local meta l4proto { tcp, udp } dnat ip to 172.17.0.2:22
		fib daddr type local meta l4proto { tcp, udp } dnat ip6 to [fd17::2]:22
	}
	chain leaving { type nat hook postrouting priority 100; iifname "br-a" masquerade; }
}`

// The container's own address and port must have no say: it is the machine that is judged, also by the gates.
func TestAContainerIsJudgedAsItsMachine(t *testing.T) {
	const bridge = "br-a"
	container := map[packet.Family]netip.Addr{packet.IPv4: netip.MustParseAddr("172.17.0.2"), packet.IPv6: netip.MustParseAddr("fd17::2")}
	rig := newRig(newDevice(t))
	rig.nft(containerRuntime)
	seen := map[string]int{}
	for seed := range *policies {
		r := policytest.Seed(seed)
		p, revision := heldProgram(r, flowset.DefaultBudget)
		if !p.Builtins.IsBridge(bridge) || len(p.Tables[program.DNAT].Rules) > 0 {
			continue
		}
		members := policytest.Members(r)
		rules := nft.LowerEagerly(p)
		if r.OneIn(3) {
			rules = nft.Lower(p)
		}
		rig.apply(rules.WithMembers(members))
		judge := program.NewJudge(p, members)
		plain := &analyze.Evaluator{Policy: revision.Policy, Device: revision.Policy.Devices["d0"], Members: members}
		for range flowsPerPolicy {
			h, link := policytest.Header(r), policytest.Pick(r, "eth0", "eth1", "eth2")
			if !h.Proto.HasPorts() {
				continue
			}
			kind, sent, via := "to", packet.Flow{Header: h, In: link}, bridge
			judged, passed := sent, h
			if r.OneIn(2) {
				passed.Dst, passed.DstPort = container[h.Family()], 22
			} else {
				kind, via, sent.In, sent.Out, sent.Src = "from", link, bridge, link, container[h.Family()]
				passed.Src = ownAddress(link, h.Family())
				judged = packet.Flow{Header: passed, In: bridge, Out: link}
			}
			passage := judge.Follow(judged, nil)
			want := sighting{Verdict: passage.Verdict.Verb}
			if passage.Passes() {
				want.Header = passed
			}
			if !passage.Held && plain.Filter(judged).Action != passage.Verdict {
				t.Fatalf("seed %d, %v: the program gives %+v, and the policy %+v", seed, judged, passage, plain.Filter(judged))
			}
			// A gate on DNAT comes before the filter, and may drop what that would have rejected.
			if got := rig.send(sent, via); got != want && (got.Verdict != packet.Drop || want.Verdict != packet.Reject) {
				t.Fatalf("seed %d, %v in %q:\nthe kernel gives  %+v\nthe program gives %+v\n%s", seed, sent, sent.In, got, want, rules.Text())
			}
			if seen[kind+" "+string(want.Verdict)]++; passage.Held {
				seen[kind+" held"]++
			}
		}
		if slices.ContainsFunc(must(rig.Counters()), nft.Counter.InMap) {
			seen["decided by a map"]++
		}
	}
	for _, kind := range []string{"decided by a map", "to accept", "to drop", "to reject", "to held", "from accept", "from drop", "from held"} {
		if seen[kind] == 0 {
			t.Errorf("no packet of the kind %q among %v", kind, seen)
		}
	}
}
