package main

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"

	"sluice/internal/api"
	"sluice/internal/lab"
)

const watched = zones + firewalls + `
management: {source: "staff:10.1.0.11", service: ssh}
rules:
  - {action: accept, source: staff, dest: srv, service: ssh}
  - {action: accept, source: staff, dest: srv, service: tcp/1001, log: true, comment: "the \e[2J ledger"}
  - {action: reject, source: guest, dest: srv}
  - {action: accept, source: staff, dest: srv, service: tcp/1002}
nat:
  - {type: forward, source: net, service: tcp/2222, to: "10.4.0.10:22"}
`

func TestBlockAcrossTheFleet(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(22)
	s.start(watched)
	s.refused(s.Control, []string{"block", "10.1.0.0/24"}, "10.1.0.11 is a source of management")
	s.refused(s.Control, []string{"block", "10.9.0.10"}, "the server's address")
	s.refused(s.Control, []string{"block", "10.1.0.10", "--devices", "egde"}, `did you mean "edge"?`)
	s.open(s.office, "2001:db8:1::10", "[2001:db8:4::10]:22")
	cut, kept := s.connect(s.office, "10.1.0.10", s.servers, "10.4.0.10:1002"), s.connect(s.office, "10.1.1.10", s.servers, "10.4.0.10:1002")
	generation, onEdge, onCore := s.status().Generation, s.observe(s.edge), s.observe(s.core)
	inForce := func() {
		s.until("every device has confirmed the blocks", func() bool {
			return !slices.ContainsFunc(ask[api.BlockList](s, "blocks").Blocks, func(b api.Block) bool { return len(b.WaitingFor) > 0 })
		})
	}

	s.says(s.run("block", "10.1.0.10", "2001:db8:1::/64", "--devices", "core", "--for", "7d", "-m", "infected"), "Blocked 10.1.0.10 on core until")
	inForce()
	if !cut.silent() || !kept.alive() {
		t.Error("the block does not cut just its own address's connection")
	}
	s.closed(s.office, "2001:db8:1::10", "[2001:db8:4::10]:22")
	if edge, core := onEdge(), onCore(); edge != (lab.Changes{}) || core.Structural() != 0 || s.status().Generation != generation {
		t.Errorf("a block on core did %+v there, and %+v on edge", core, edge)
	}
	s.apply(watched+"policies: [{source: all, dest: all, action: accept}]\n", "--wait")
	s.closed(s.office, "10.1.0.10", "10.4.0.10:22")
	s.says(s.run("blocks")+s.run("status"), "2001:db8:1::/64", "infected", "2 blocks in force")
	s.run("unblock", "10.1.0.10")
	s.open(s.office, "10.1.0.10", "10.4.0.10:22")

	// A block ends by itself, with no server.
	s.run("block", "203.0.113.10", "--for", "4s")
	s.run("block", "203.0.113.20")
	inForce()
	s.server.Kill()
	s.open(s.internet, "203.0.113.10", public+":2222")
	s.closed(s.internet, "203.0.113.20", public+":2222")
}

func TestLogCountersAndMetrics(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(22, 1001)
	s.start(watched)
	follower := must(s.Spawn(t.Context(), s.Control, "follow", "log", "--follow", "--denied", "--device", "edge", "--json"))
	s.open(s.office, "10.1.0.10", "10.4.0.10:1001")
	s.open(s.internet, "203.0.113.10", public+":2222")
	s.closed(s.office, "10.2.0.10", "10.4.0.10:22")
	s.closed(s.office, "2001:db8:1::10", "[2001:db8:4::10]:23")

	for _, want := range []string{
		"edge accept staff:10.1.0.10 (eth1) -> srv:10.4.0.10 (eth2) tcp/1001 policy.yaml:15 (the",
		"core accept staff:10.1.0.10 (eth0) -> srv:10.4.0.10 (eth1) tcp/1001 policy.yaml:15",
		"edge reject guest:10.2.0.10 (eth1) -> srv:10.4.0.10 (eth2) tcp/22 policy.yaml:16",
		"edge drop staff:2001:db8:1::10 (eth1) -> srv:2001:db8:4::10 (eth2) tcp/23 no rule matches",
	} {
		s.until("the log has "+want, func() bool { return strings.Contains(strings.Join(strings.Fields(s.run("log")), " "), want) })
	}
	s.until("the follower has seen the last packet", func() bool { return strings.Contains(s.Log("follow"), `"dest_port":23`) })
	follower.Kill()
	for line := range strings.Lines(s.Log("follow")) {
		var e api.LogEntry
		if json.Unmarshal([]byte(line), &e) != nil || e.Device != "edge" || e.Verdict == "accept" {
			t.Errorf("the follower printed %s", line)
		}
	}

	// The forward's one connection is counted once on each device, though edge both translates and permits it.
	hits := func(args ...string) map[int]uint64 {
		byLine := map[int]uint64{}
		for _, r := range ask[api.FleetCounters](s, append([]string{"counters"}, args...)...).Rules {
			byLine[r.Line] = r.Packets
		}
		return byLine
	}
	s.until("both devices have counted", func() bool {
		return hits("core")[15] > 0 && hits("edge")[16] > 0 && hits("edge")[19] > 0 && hits("core")[19] > 0
	})
	if fleet, unused := hits(), hits("--unused"); fleet[15] != hits("edge")[15]+hits("core")[15] || hits("edge")[19] > hits("core")[19] || len(unused) != 3 {
		t.Errorf("the hits by line are %v, and %v never matched", fleet, unused)
	}
	text := s.run("counters") + s.run("log")
	if s.says(text, "Never matched: policy.yaml:12, policy.yaml:14", "policy.yaml:17."); strings.Contains(text, "\x1b") {
		t.Error("a comment can steer the terminal")
	}

	s.nft(s.edge, "flush ruleset")
	_, err := s.RunOn(t.Context(), s.core, "pause", "--state", "core", "--yes")
	s.check(err)
	client, token := s.httpClient(), strings.TrimSpace(s.run("tokens", "create", "prometheus", "--role", "read"))
	for _, want := range []string{`sluice_device_drift_repairs_total{device="edge"} 1`, `sluice_device_paused{device="core"} 1`} {
		s.until("the metrics have "+want, func() bool {
			_, body := s.call(client, token, http.MethodGet, serverAddress+"/metrics", nil)
			return strings.Contains(body, want)
		})
	}
	s.says(s.run("status"), "Paused, and filtering nothing: core.", "1 repair of drift")
}
