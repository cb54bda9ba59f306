package main

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"sluice/internal/api"
	"sluice/internal/lab"
)

const rejectRest = "policies: [{source: all, dest: all, action: reject}]\n"

// Staff may do much and guests little. Each firewall has a port that it alone denies to each zone.
const moveRules = firewalls + rejectRest + `
rules:
  - {action: accept, source: [staff, guest], dest: srv, service: tcp/80}
  - {action: accept, source: staff, dest: srv, service: tcp/22}
  - {action: accept, source: guest, dest: srv, service: tcp/8080}
  - {action: accept, source: guest, dest: srv, service: [tcp/1001, tcp/1003], devices: edge}
  - {action: accept, source: staff, dest: srv, service: [tcp/1002, tcp/1003], devices: edge}
  - {action: accept, source: guest, dest: srv, service: [tcp/1002, tcp/1004], devices: core}
  - {action: accept, source: staff, dest: srv, service: [tcp/1001, tcp/1004], devices: core}
`

var movedZones = strings.NewReplacer(`, 10.1.1.0/24, "2001:db8:1::/64"]`, "]", "[10.2.0.0/24]", `[10.2.0.0/24, 10.1.1.0/24, "2001:db8:1::/64"]`).Replace(zones)

// watchMove probes from the subnets that move. The flows "edge" and "core" are denied under both
// policies, and pass if that one device changes over alone. "only-edge" and "only-core" are denied by
// that device under both policies and by the other under neither, so they show what it alone permits.
func (s *site) watchMove() *watch {
	s.servers.Answer(22, 80, 8080, 1001, 1002, 1003, 1004)
	w := &watch{s: s}
	for _, ends := range [][2]string{{"10.1.1.10", "10.4.0.10"}, {"2001:db8:1::10", "[2001:db8:4::10]"}} {
		s.open(s.office, ends[0], ends[1]+":80")
		for name, port := range map[string]int{"both": 80, "old": 22, "new": 8080, "edge": 1001, "core": 1002, "only-core": 1003, "only-edge": 1004} {
			w.add(name, s.office, ends[0], fmt.Sprintf("%s:%d", ends[1], port))
		}
	}
	return w
}

const neverOpen = "edge core only-edge only-core "

func TestSubnetMoveNeverLeaks(t *testing.T) {
	for _, lagging := range []string{"edge", "core"} {
		t.Run(lagging+" lags", func(t *testing.T) {
			s := newSite(t)
			s.start(zones + moveRules)
			w := s.watchMove()
			w.expect("before", "both old", neverOpen+"new")

			plan := ask[api.Plan](s, "plan", s.write(movedZones+moveRules))
			if len(plan.Moves) != 1 || !plan.Staged || len(plan.Phases) != 2 || !slices.Equal(plan.Phases[1].WaitsFor, []string{"core", "edge"}) || s.status().Revision != 1 {
				t.Fatalf("the plan does not foretell a staged move, or has changed something: %+v", plan)
			}
			s.agents[lagging].Signal(syscall.SIGSTOP)
			s.apply(movedZones + moveRules)
			s.await(lab.Only(lagging))
			w.expect("while closing", "both", neverOpen+"new")

			// A server that restarts in the middle recomputes every hold, and must come to the same.
			s.server.Kill()
			s.serve()
			status := s.await(func(st api.Status) bool { return st.Devices[0].Online || st.Devices[1].Online })
			w.expect("while one lags", "both", neverOpen+"new old")
			if status.Generation != 2 || status.Converged || len(status.Held) == 0 || !slices.Equal(status.Held[0].WaitingFor, []string{lagging}) {
				t.Errorf("the status does not show generation 2 held for %s: %+v", lagging, status)
			}

			s.agents[lagging].Signal(syscall.SIGCONT)
			if status = s.await(lab.Settled(2)); status.Generation != 3 {
				t.Errorf("the move ended at generation %d, want 3", status.Generation)
			}
			w.expect("while opening", "both", neverOpen+"old")
			w.expect("after", "both new", neverOpen+"old")
		})
	}
}

func TestSubnetMoveLeaksWithoutStaging(t *testing.T) {
	for _, first := range []string{"edge", "core"} {
		t.Run(first+" first", func(t *testing.T) {
			s := newSite(t)
			s.applyLocal(s.edge, zones+moveRules)
			s.applyLocal(s.core, zones+moveRules)
			w := s.watchMove()
			w.expect("before", "both old", neverOpen+"new")
			s.applyLocal(map[string]*lab.Node{"edge": s.edge, "core": s.core}[first], movedZones+moveRules)
			w.take()
			w.expect("with one device changed over", "both "+first, "")
		})
	}
}

func TestHealthyMoveTakesTwoGenerations(t *testing.T) {
	s := newSite(t)
	s.start(zones + moveRules)
	out := s.apply(movedZones+moveRules, "--wait")
	s.says(out, "Subnet move: 10.1.1.0/24", "generation 2  closing", "generation 3  opening", "Converged at revision 2, generation 3.")
	s.says(s.apply(movedZones+moveRules, "--wait"), "No change", "Converged at revision 2, generation 3.")
}

// Putting each subnet in both its zones would let the first reach the second by the rule from a to d.
func TestTwoSubnetsMoveAtOnce(t *testing.T) {
	policy := func(a, b, c, d string) string {
		return fmt.Sprintf(`
zones:
  a: {subnets: [10.1.0.0/24%s]}
  b: {subnets: [10.2.0.0/24%s]}
  c: {subnets: [10.5.0.0/24%s]}
  d: {subnets: [10.6.0.0/24%s]}
devices:
  edge: {class: firewall, bindings: {a: eth1, b: eth1}, transit: eth2}
  core: {class: firewall, bindings: {c: eth1, d: eth1}, transit: eth0}
rules:
  - {action: accept, source: [a, b], dest: [c, d], service: tcp/80}
  - {action: accept, source: a, dest: d, service: tcp/22}
  - {action: accept, source: b, dest: c, service: tcp/22}
  - {action: accept, source: b, dest: d, service: tcp/8080}
  - {action: accept, source: a, dest: c, service: tcp/8080, devices: core}
`, a, b, c, d) + rejectRest
	}
	s := newSite(t)
	s.servers.Answer(22, 80, 8080)
	s.start(policy(", 10.1.1.0/24", "", ", 10.4.0.0/24", ""))
	s.open(s.office, "10.1.1.10", "10.4.0.10:80")
	w := &watch{s: s}
	for name, port := range map[string]string{"both": "80", "crossed": "22", "new": "8080"} {
		w.add(name, s.office, "10.1.1.10", "10.4.0.10:"+port)
	}
	s.agents["core"].Signal(syscall.SIGSTOP)
	s.apply(policy("", ", 10.1.1.0/24", "", ", 10.4.0.0/24"))
	if status := s.await(lab.Only("core")); len(status.Moves) != 2 {
		t.Errorf("status shows the moves %+v, want two", status.Moves)
	}
	w.expect("while core lags", "both", "crossed new")
	s.agents["core"].Signal(syscall.SIGCONT)
	s.await(lab.Settled(2))
	w.expect("while opening", "both", "crossed")
	w.expect("after", "both new", "crossed")
}

// denialOn has one device deny port 1001 and edge alone deny those in alsoDenied.
func denialOn(device, alsoDenied string) string {
	return zones + firewalls + rejectRest + fmt.Sprintf(`
rules:
  - {action: reject, source: staff, dest: srv, service: tcp/1001, devices: %s}
  - {action: reject, source: staff, dest: srv, service: %s, devices: edge}
  - {action: accept, source: staff, dest: srv}
`, device, alsoDenied)
}

func TestDenialMovesToASilentDevice(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(80, 1001, 1002, 1003)
	s.start(denialOn("edge", "tcp/1002"))
	s.open(s.office, "10.1.0.10", "10.4.0.10:80")
	w := &watch{s: s}
	for name, port := range map[string]string{"steady": "80", "moving": "1001", "unrelated": "1002", "closing": "1003"} {
		w.add(name, s.office, "10.1.0.10", "10.4.0.10:"+port)
	}
	w.expect("before", "steady closing", "moving unrelated")

	s.agents["core"].Kill()
	s.await(func(st api.Status) bool { return !st.Devices[0].Online })
	s.says(s.apply(denialOn("core", "tcp/1003")), "on edge, waiting for core", "Offline, and so holding up the rollout: core")
	s.await(lab.Only("core"))
	w.expect("while closing", "steady", "moving")
	w.expect("while core is offline", "steady unrelated", "moving closing")
	s.says(s.run("status"), "waiting for core", "staff -> srv: tcp/1001")
	s.says(s.run("explain", "--live", "--from", "10.1.0.10", "--to", "10.4.0.10", "--service", "tcp/1001"), "reject on edge: held by the rollout", "held for core")
	s.refused(s.Control, []string{"apply", "policy.yaml", "--yes", "--wait", "--timeout", "3s"}, "stopped waiting for core")

	// Going back in the middle needs nothing of core, which never heard of the change.
	s.says(s.run("rollback", "1", "--wait"), "Converged at revision 3")
	w.expect("while rolling back", "steady", "moving")
	w.expect("after rolling back", "steady closing", "moving unrelated")

	s.run("rollback", "2")
	s.await(lab.Only("core"))
	s.agent(s.core)
	s.await(lab.Settled(2))
	w.expect("through the rollout", "steady", "moving")
	if out := s.nft(s.edge, "list", "table", "inet", "sluice"); strings.Contains(out, "hold-") || strings.Contains(out, "dport 1001") {
		t.Errorf("edge still has a hold or the denial:\n%s", out)
	}
}

func TestSkipWaivesTheGuarantee(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(1001)
	s.start(denialOn("edge", "tcp/1002"))
	s.refused(s.Control, []string{"rollout", "skip", "core"}, "nothing to skip")
	s.agents["core"].Kill()
	s.apply(denialOn("core", "tcp/1002"))
	s.await(lab.Only("core"))
	s.closed(s.office, "10.1.0.10", "10.4.0.10:1001")

	s.says(s.run("rollout", "skip", "core"), "waived")
	s.open(s.office, "10.1.0.10", "10.4.0.10:1001")
	s.says(s.run("plan", "policy.yaml"), "waived for flows that cross core")
	events := ask[api.History](s, "history").Events
	if last := events[len(events)-1]; last.Action != api.Skipped || last.Subject != "core" {
		t.Errorf("the history ends with %+v", last)
	}
	s.agent(s.core)
	if status := s.await(lab.Settled(2)); len(status.Waived) > 0 {
		t.Errorf("%v is still waived after connecting", status.Waived)
	}
	s.closed(s.office, "10.1.0.10", "10.4.0.10:1001")
}

// Both firewalls' filters let the new target through under the old policy, so only following the
// translation shows that edge has to wait.
func TestForwardChangesTargetBehindALaggingFirewall(t *testing.T) {
	policy := func(port int, denied string) string {
		return zones + firewalls + fmt.Sprintf(`
rules:
  - {action: reject, source: net, dest: srv, service: tcp/%s, devices: core}
  - {action: accept, source: net, dest: srv}
nat:
  - {type: forward, source: net, service: tcp/443, to: "10.4.0.10:%d"}
  - {type: forward, source: net, service: tcp/80, to: 10.4.0.10}
`, denied, port) + rejectRest
	}
	s := newSite(t)
	s.servers.Answer(80, 8001, 8002)
	s.start(policy(8001, "8001"))
	s.open(s.internet, "", public+":80")
	w := &watch{s: s}
	w.add("steady", s.internet, "", public+":80")
	w.add("forwarded", s.internet, "", public+":443")

	s.agents["core"].Signal(syscall.SIGSTOP)
	s.says(s.apply(policy(8002, "8002")), "was dnat to 10.4.0.10:8001, is dnat to 10.4.0.10:8002", "Staged rollout")
	s.await(lab.Only("core"))
	w.expect("while core lags", "steady", "forwarded")
	s.open(s.internet, "", "10.4.0.10:8002") // Both devices still permit this untranslated, so it is not held.
	s.agents["core"].Signal(syscall.SIGCONT)
	s.await(lab.Settled(2))
	w.expect("through the rollout", "steady", "forwarded")

	s.apply(policy(8002, "9"), "--wait")
	w.take()
	w.expect("once core lets it through", "steady forwarded", "")
}

// The office's subnet moves and its masquerading starts, which holds every flow from it but one.
func TestHoldNeverCutsAnAgentOff(t *testing.T) {
	policy := func(zones, nat string) string {
		return zones + "  ctl: {subnets: 10.9.0.0/24}\n" + `
devices:
  edge: {class: firewall, bindings: {net: eth0, staff: eth1, guest: eth1, ctl: eth2}}
  core: {class: firewall, bindings: {srv: eth1, ctl: eth2}, transit: eth0}
  office: {class: host}
rules:
  - {action: accept, source: [guest, fw], dest: ctl}
` + rejectRest + nat
	}
	s := newSite(t)
	s.Control.Answer(80)
	s.start(policy(zones, ""))
	s.agent(s.office) // It joins through two firewalls that have no rule for it.
	s.await(lab.Settled(3))

	var failed, passed atomic.Int32
	dialling, stop := context.WithTimeout(t.Context(), 5*time.Minute)
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = lab.Until(dialling, func() bool {
			conn, err := s.office.Dial(dialling, "10.1.1.10", serverAddress)
			if err == nil {
				passed.Add(1)
				_ = conn.(*net.TCPConn).Close()
			} else if dialling.Err() == nil {
				failed.Add(1)
			}
			return false
		})
	}()

	s.agents["core"].Signal(syscall.SIGSTOP)
	s.apply(policy(movedZones, "nat: [{type: masquerade, source: guest, egress: ctl, devices: edge}]"))
	s.await(lab.Only("core"))
	s.closed(s.office, "10.1.1.10", "10.9.0.10:80")
	if log := s.Log("edge"); strings.Count(log, "connections_cut=") != strings.Count(log, "connections_cut=0") {
		t.Error("edge cut a connection, and the only ones open are to the server")
	}
	s.agents["office"].Kill()
	s.await(func(st api.Status) bool { return !st.Devices[2].Online })
	s.agent(s.office)
	s.await(func(st api.Status) bool { return st.Devices[2].Online })
	s.agents["core"].Signal(syscall.SIGCONT)
	s.await(lab.Settled(3))
	stop()
	if <-done; failed.Load() > 0 || passed.Load() == 0 {
		t.Errorf("%d connections to the server failed and %d passed", failed.Load(), passed.Load())
	}
}

func TestStaticGroupEditsAreElementsAndAreStaged(t *testing.T) {
	policy := func(edge, core string) string {
		return zones + firewalls + rejectRest + fmt.Sprintf(`
groups:
  outer: {type: static, members: %s}
  inner: {type: static, members: %s}
rules:
  - {action: accept, source: "staff:+outer", dest: srv, devices: edge}
  - {action: accept, source: "staff:+inner", dest: srv, devices: core}
`, edge, core)
	}
	s := newSite(t)
	s.servers.Answer(80)
	s.start(policy("10.1.1.10", "10.1.1.10"))
	changes := s.observe(s.core)
	s.apply(policy("10.1.1.10", "[10.1.1.10, 10.1.0.10]"), "--wait")
	if c, status := changes(), s.status(); c.Structural() > 0 || c.ElementsAdded == 0 || status.Generation != 1 || status.Revision != 2 {
		t.Errorf("adding a member did %+v, and left generation %d", c, status.Generation)
	}

	s.open(s.office, "10.1.1.10", "10.4.0.10:80")
	w := &watch{s: s}
	w.add("steady", s.office, "10.1.1.10", "10.4.0.10:80")
	w.add("swapped", s.office, "10.1.0.10", "10.4.0.10:80")
	s.agents["core"].Signal(syscall.SIGSTOP)
	s.apply(policy("[10.1.1.10, 10.1.0.10]", "10.1.1.10"))
	s.await(lab.Only("core"))
	w.expect("while core lags", "steady", "swapped")
	s.agents["core"].Signal(syscall.SIGCONT)
	s.await(lab.Settled(2))
	w.expect("through the rollout", "steady", "swapped")
}

func TestHoldsOutliveAnAgentsState(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(80, 1001)
	s.start(denialOn("edge", "tcp/1002"))
	s.agents["core"].Kill()
	s.apply(denialOn("core", "tcp/1002"))
	s.await(lab.Only("core"))
	s.open(s.office, "10.1.0.10", "10.4.0.10:80")
	w := &watch{s: s}
	w.add("steady", s.office, "10.1.0.10", "10.4.0.10:80")
	w.add("moving", s.office, "10.1.0.10", "10.4.0.10:1001")

	for _, flags := range [][]string{nil, {"--join", s.run("enroll", "edge", "--replace")}} {
		s.agents["edge"].Kill()
		s.await(func(st api.Status) bool { return !st.Devices[1].Online })
		s.check(s.Write("edge/floor.json", "junk"))
		s.check(s.Write("edge/floor.json.spare", "junk"))
		s.agents["edge"] = must(s.Spawn(t.Context(), s.edge, "edge", append([]string{"agent", "--state", "edge"}, flags...)...))
		s.await(func(st api.Status) bool { return st.Devices[1].Online && lab.Only("core")(st) })
		w.expect("after edge has lost its floor", "steady", "moving")
	}
}
