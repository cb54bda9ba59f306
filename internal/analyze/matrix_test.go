package analyze_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/policytest"
)

const matrixPolicy = `zones:
  net: {default: true}
  staff: {subnets: 10.1.0.0/24}
  guest: {subnets: 10.2.0.0/24}
  srv: {subnets: 10.4.0.0/24}
  far: {subnets: 10.8.0.0/24}
  away: {subnets: 10.9.0.0/24}
groups:
  cdn: {type: asn, members: AS64500}
devices:
  edge: {class: firewall, bindings: {net: eth0, staff: eth1, guest: eth1}, transit: eth2}
  core: {class: firewall, bindings: {srv: eth1}, transit: eth0}
  web1: {class: host, addresses: 10.4.0.1}
  web2: {class: host, addresses: 10.4.0.2}
rules:
  - {action: accept, source: staff, dest: srv, service: ssh}
  - {action: accept, source: staff, dest: srv, service: postgres, devices: core}
  - {action: accept, source: guest, dest: "net:+cdn", service: https}
  - {action: drop, source: staff, dest: srv, service: ssh}
  - {action: accept, source: guest, dest: "srv:10.4.0.2", service: http}
  - {action: reject, source: srv, dest: net, service: smtp}
  - {action: accept, source: staff, dest: fw, service: tcp/9100, devices: edge}
policies:
  - {source: [staff, srv], dest: net, action: accept}
`

func TestMatrix(t *testing.T) {
	r := load(t, matrixPolicy)
	for _, c := range []struct{ device, source, dest, passage, deciders string }{
		{"", "staff", "srv", "{some ssh (tcp/22) false}", "16 accept [core edge web1 web2]; 17 accept [core]; 0 drop [core edge web1 web2]"},
		{"core", "staff", "srv", "{some postgres (tcp/5432), ssh (tcp/22) false}", "16 accept [core]; 17 accept [core]; 0 drop [core]"},
		{"", "guest", "net", "{some https (tcp/443) true}", "18 accept [edge]; 0 drop [edge]"},
		{"", "guest", "srv", "{some http (tcp/80) true}", "20 accept [core edge web1 web2]; 0 drop [core edge web1 web2]"},
		{"", "staff", "net", "{all  false}", "24 accept [edge]"},
		{"", "srv", "net", "{some any service except smtp (tcp/25) false}", "21 reject [core edge web1 web2]; 24 accept [core edge web1 web2]"},
		{"", "net", "staff", "{nothing  false}", "0 drop [edge]"},
		{"edge", "staff", "fw", "{some tcp/9100 false}", "22 accept [edge]; 0 drop [edge]"},
		{"", "far", "away", "{unjudged  false}", ""},
		{"", "fw", "fw", "{unjudged  false}", ""},
	} {
		m := r.Matrix(r.Policy.Devices[c.device])
		deciders, _ := m.Deciders(c.source, c.dest, 10)
		var lines []string
		for _, d := range deciders {
			line := 0
			if d.Origin != nil {
				line = d.Line
			}
			lines = append(lines, fmt.Sprint(line, " ", d.Verdict, " ", d.On))
		}
		if passage, got := fmt.Sprint(m.Passage(c.source, c.dest)), strings.Join(lines, "; "); passage != c.passage || got != c.deciders {
			t.Errorf("%s to %s on %q is %s by %s\nand not %s by %s", c.source, c.dest, c.device, passage, got, c.passage, c.deciders)
		}
	}
	if first, omitted := r.Matrix(nil).Deciders("staff", "srv", 1); len(first) != 1 || omitted != 2 {
		t.Errorf("with room for one there are %v, and %d more", first, omitted)
	}
	want := "[{{firewall [{srv [eth1]}] [eth0] []} [core]} {{firewall [{guest [eth1]} {net [eth0]} {staff [eth1]}] [eth2] []} [edge]} {{host [] [*] [srv]} [web1 web2]}]"
	if places := fmt.Sprint(r.Places()); places != want {
		t.Errorf("the places are %s", places)
	}
}

func TestMatrixAgreesWithTheEvaluator(t *testing.T) {
	t.Parallel()
	judged := map[packet.Verb]int{}
	for seed := range seeds {
		random := policytest.Seed(seed)
		text := policytest.NewDraft(random, 2, 8).WithoutNAT().Files()[0].Text
		r := load(t, text)
		for _, d := range policy.Sorted(r.Policy.Devices) {
			m, members := r.Matrix(d), policytest.Members(random)
			for range 30 {
				h := policytest.Header(random)
				from, to := r.Policy.Owner(h.Src), r.Policy.Owner(h.Dst)
				if d.Class == policy.Host || d.Adopted || from == nil || to == nil || len(d.Home(from)) != 1 || len(d.Home(to)) != 1 ||
					h.Proto.IsICMP() || d.Addresses.Contains(h.Src) || d.Addresses.Contains(h.Dst) {
					continue
				}
				f := packet.Flow{Header: h, In: string(d.Home(from)[0].Pattern), Out: string(d.Home(to)[0].Pattern)}
				if d.IsBridge(f.In) || d.IsBridge(f.Out) {
					continue
				}
				e, err := r.Explain(d, analyze.Question{From: h.Src.String(), To: h.Dst.String(), Service: h.Service().String(), SourcePort: h.SrcPort, In: f.In, Out: f.Out},
					analyze.Situation{Members: members})
				if err != nil {
					t.Fatal(err)
				}
				judged[e.Verdict]++
				extent := m.Passage(from.Name, to.Name).Extent
				deciders, _ := m.Deciders(from.Name, to.Name, 100)
				listed := slices.ContainsFunc(deciders, func(by analyze.Decider) bool {
					return by.Verdict == e.Verdict && (by.Origin == nil) == (e.Origin == nil) && (by.Origin == nil || by.Pos == e.Pos)
				})
				if !listed || extent != analyze.PassesSome && (extent == analyze.PassesAll) != (e.Verdict == packet.Accept) {
					t.Fatalf("seed %d: %s gives %v %s (%s), but its cell passes %s by %+v\n%s", seed, d.Name, f, e.Verdict, e.Reason, extent, deciders, text)
				}
			}
		}
	}
	if judged[packet.Accept] < 30 || judged[packet.Drop] < 30 {
		t.Errorf("too few flows were judged: %v", judged)
	}
}
