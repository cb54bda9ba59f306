package analyze_test

import (
	"fmt"
	"strings"
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/policy"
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
	r, err := analyze.Load([]policy.File{{Name: "p.yaml", Text: matrixPolicy}}, nil)
	if err != nil {
		t.Fatal(err)
	}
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
