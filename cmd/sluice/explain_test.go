package main

import (
	"fmt"
	"strings"
	"testing"

	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/packet"
)

// Each answer is held to a real connection with the same addresses.
func TestExplainLiveFollowsTheFlowThatPacketsTake(t *testing.T) {
	s := newSite(t)
	s.check(s.Write("asn.csv", "203.0.113.20,203.0.113.20,64500,Abuser\n"))
	s.start(zones + firewalls + `  servers: {class: host, addresses: [10.4.0.10, 10.4.0.11]}
  branch: {class: firewall, bindings: {net: eth0}, transit: eth1}
groups: {abusers: {type: asn, members: 64500}}
rules:
  - {action: drop, source: "net:+abusers", dest: all, devices: core}
  - {action: reject, source: net, dest: "srv:10.4.0.11", devices: servers}
  - {action: accept, source: [staff, guest], dest: net}
  - {action: accept, source: staff, dest: srv, devices: [edge, servers]}
nat:
  - {type: masquerade, source: [staff, guest], egress: net, devices: edge}
  - {type: forward, source: net, service: tcp/443, to: "10.4.0.10:8443", devices: edge}
  - {type: forward, source: net, service: tcp/444, to: "10.4.0.11:8443", devices: edge}
`)
	s.agent(s.servers)
	s.await(lab.Settled(3))
	s.servers.Answer(8443)
	s.internet.Answer(80)
	s.open(s.internet, "203.0.113.10", public+":443")
	s.run("block", "203.0.113.200", "--for", "1h")

	for _, c := range []struct {
		client         *lab.Node
		from, to, port string
		way, saying    string
	}{
		{s.internet, "203.0.113.10", public, "443", "edge accept, core accept, servers accept", "203.0.113.10 -> 10.4.0.10 tcp/8443"},
		{s.internet, "203.0.113.20", public, "443", "edge accept, core drop, servers accept", "203.0.113.20 is in abusers"},
		{s.internet, "203.0.113.10", public, "444", "edge accept, core accept, servers reject", "The flow ends at servers."},
		{s.internet, "203.0.113.10", public, "445", "edge drop", "no rule or policy matches"},
		{s.internet, "203.0.113.200", public, "443", "edge drop, core drop, servers drop", "203.0.113.200 is blocked"},
		{s.office, staffer, "10.4.0.10", "8443", "edge accept, core drop, servers accept", "The flow ends at core."},
		{s.office, staffer, "203.0.113.10", "80", "edge accept", "masquerade"},
	} {
		args := []string{"explain", "--live", "--from", c.from, "--to", c.to, "--service", "tcp/" + c.port}
		trace := ask[api.Answers](s, args...)
		var way []string
		for _, e := range trace.Devices {
			if !e.Perhaps {
				way = append(way, fmt.Sprint(e.Device, " ", e.Verdict))
			}
		}
		if got := strings.Join(way, ", "); got != c.way {
			t.Errorf("%v takes the way %q, want %q", args, got, c.way)
		}
		s.says(s.run(args...), c.saying)
		if trace.Verdict == packet.Accept {
			s.open(c.client, c.from, c.to+":"+c.port)
		} else {
			s.closed(c.client, c.from, c.to+":"+c.port)
		}
	}
}

func TestInitKeepsSSHAndWhatTheMachineServes(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(22, 443, 5432)
	_, err := s.RunOn(t.Context(), s.servers, "init", "--device", "db1")
	s.check(err)
	s.says(s.run("check", "policy.yaml"), "1 test passed, 0 warnings")
	s.refused(s.servers, []string{"init"}, "policy.yaml exists, and is left as it is")
	_, err = s.RunOn(t.Context(), s.servers, "apply", "policy.yaml", "--local", "--state", "db1", "--yes")
	s.check(err)

	s.servers.Answer(8080)
	s.open(s.office, staffer, "10.4.0.10:22")
	s.open(s.office, staffer, "10.4.0.10:443")
	s.open(s.core, "10.4.0.1", "10.4.0.10:5432")
	s.closed(s.office, staffer, "10.4.0.10:5432")
	s.closed(s.core, "10.4.0.1", "10.4.0.10:8080")

	// A router goes on forwarding.
	_, err = s.RunOn(t.Context(), s.core, "init", "core.yaml", "--device", "core")
	s.check(err)
	_, err = s.RunOn(t.Context(), s.core, "apply", "core.yaml", "--local", "--state", "core", "--yes")
	s.check(err)
	s.open(s.office, staffer, "10.4.0.10:443")
}
