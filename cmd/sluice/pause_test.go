package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"sluice/internal/agent"
	"sluice/internal/lab"
)

func TestPauseStopsFilteringAndKeepsNAT(t *testing.T) {
	policy := guarded("ssh") + "nat: [{type: forward, source: net, service: tcp/443, to: 10.4.0.10}]\n"
	for _, kind := range []string{"enrolled", "standalone", "no agent"} {
		t.Run(kind, func(t *testing.T) {
			s := newGuardedSite(t)
			s.servers.Answer(443)
			s.refused(s.edge, []string{"pause", "--state", "edge"}, "no program has been applied")
			switch kind {
			case "enrolled":
				s.enrolEdge(policy, "--metrics", "127.0.0.1:7444")
			case "standalone":
				s.standAlone(policy, "--metrics", "127.0.0.1:7444")
			default:
				s.applyLocal(s.edge, policy, ownSources...)
			}
			want := s.table(s.edge)

			s.onEdge("pause")
			s.open(s.office, bad, edgeWeb)
			s.open(s.internet, "", public+":443")
			s.says(s.onEdge("status", "--local"), "Paused", "sluice resume --state edge")
			if kind != "no agent" {
				s.says(s.get("/metrics"), "sluice_agent_paused 1", "sluice_agent_drift_repairs_total 0")
				s.says(s.get("/readyz")+s.get("/healthz"), "503", "paused", "200 OK")
			}
			if kind == "enrolled" {
				s.until("the server knows", func() bool { return strings.Contains(s.run("status"), "paused") })
				s.server.Kill()
			}

			s.reboot()
			s.onEdge("load")
			switch kind {
			case "enrolled":
				s.agent(s.edge)
				s.until("the agent answers", func() bool { return s.local().Agent })
			case "standalone":
				s.standAlone(policy)
			}
			intruder := s.connect(s.office, bad, s.edge, "10.1.0.1:1001")
			s.onEdge("resume")
			if s.onlySSH(); !intruder.silent() || s.table(s.edge) != want || s.local().Paused || s.local().Drift.Repairs > 0 {
				t.Errorf("resuming left a connection, other rules, or the status %+v", s.local())
			}

			s.onEdge("pause")
			intruder = s.connect(s.office, bad, s.edge, "10.1.0.1:1002")
			s.onEdge("pause", "--for", "1s")
			s.until("the pause has ended", func() bool { return s.table(s.edge) == want && s.timers() == nil && !s.local().Paused })
			if !intruder.silent() {
				t.Error("a connection has outlasted the pause")
			}
		})
	}
}

func TestTheKernelEndsAPauseByItself(t *testing.T) {
	s := newGuardedSite(t)
	s.standAlone(guarded("ssh"))
	s.onEdge("pause", "--for", "1h")
	s.open(s.office, bad, edgeWeb)
	s.onEdge("pause", "--for", "3s")
	s.agents["edge"].Kill()
	s.until("the pause has ended", func() bool { return !reaches(s.office, bad, edgeWeb) })
	s.onlySSH()
}

func TestUninstallRemovesOnlyWhatIsSluices(t *testing.T) {
	s := newGuardedSite(t)
	s.says(s.onEdge("uninstall"), "Nothing to remove")
	s.nft(s.edge, "add table inet other; add chain inet other c; add rule inet other c ip saddr 192.0.2.1 counter")
	foreign := s.nft(s.edge, "-a", "list", "ruleset")
	s.enrolEdge(guarded("ssh"))
	s.server.Kill()
	s.check(s.Write("edge/notes.txt", "mine"))

	s.says(s.onEdge("uninstall", "--dry-run"), "Would remove", "table inet sluice", "floor.json", "identity.json")
	s.refused(s.edge, []string{"uninstall", "--state", "edge", "--yes"}, "stop the agent")
	s.agents["edge"].Kill()
	s.refused(s.edge, []string{"uninstall", "--state", "edge"}, "add --yes")
	s.onlySSH()

	s.onEdge("uninstall", "--yes")
	left := must(os.ReadDir(s.Path("edge")))
	if rules := s.nft(s.edge, "-a", "list", "ruleset"); rules != foreign || len(left) != 1 || left[0].Name() != "notes.txt" {
		t.Errorf("it left the files %v and the rules:\n%s", left, rules)
	}
	s.says(s.onEdge("load"), "Nothing to load")

	s.check(os.Remove(s.Path("edge", "notes.txt")))
	s.applyLocal(s.edge, guarded("ssh"), ownSources...)
	s.says(s.atTerminal("y\n", "uninstall", "--state", "edge"), "This removes", "Removed.")
	if _, err := os.Stat(s.Path("edge")); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the state directory is still there: %v", err)
	}
}

func TestBlocksOutlastAgentAndServer(t *testing.T) {
	for _, mode := range []string{"enforcing", "adopted"} {
		t.Run(mode, func(t *testing.T) {
			s := newGuardedSite(t)
			s.enrolEdge(zones + "devices: {edge: {class: host, mode: " + mode + "}}\npolicies: [{source: all, dest: all, action: accept}]\n")
			const client6, edge6 = "2001:db8:1::10", "[2001:db8:1::1]"
			streams := []stream{s.connect(s.office, bad, s.edge, "10.1.0.1:1001"), s.connect(s.edge, "", s.office, "["+client6+"]:1001")}
			changes, generation := s.observe(s.edge), s.status().Generation
			s.run("block", bad, "--for", "1h")
			s.run("block", client6, "--for", "1h")
			s.until("the blocks are there", func() bool { return len(s.local().Blocks) > 0 && !reaches(s.office, client6, edge6+":22") })
			if s.onlyElements("blocking", changes(), generation); !streams[0].silent() || !streams[1].silent() {
				t.Error("an open connection goes on")
			}
			s.open(s.office, good, edgeSSH)
			s.closed(s.office, bad, edgeSSH)
			s.edgeLogs("cause=block source=" + bad)
			s.nft(s.edge, "flush set inet sluice blocked_v4")
			s.edgeLogs("changes to set blocked_v4")
			s.closed(s.office, bad, edgeSSH)

			// A short block around the long one ends with neither a server nor an agent, and the long one stays.
			s.run("block", "10.1.0.8/29", "--for", "4s")
			s.closed(s.office, good, edgeSSH)
			s.server.Kill()
			s.agents["edge"].Signal(syscall.SIGSTOP)
			s.open(s.office, good, edgeSSH)
			s.closed(s.office, bad, edgeSSH)
			s.agents["edge"].Signal(syscall.SIGCONT)
			s.until("the agent has tidied up", func() bool { return strings.Count(s.Log("edge"), "blocks in force") >= 4 })
			if status := s.local(); len(status.Problems) > 0 || status.Drift.Repairs != 1 {
				t.Errorf("the status is %+v", status)
			}

			s.reboot()
			s.check(s.Write("edge/blocks.json", "junk"))
			s.onEdge("load")
			s.open(s.office, good, edgeSSH)
			s.closed(s.office, bad, edgeSSH)
			if s.says(s.onEdge("status", "--local"), "Blocked", bad); s.local().Rules != agent.RulesInForce {
				t.Errorf("the blocks do not read back as they were written: %+v", s.local())
			}
			s.serve()
			s.agent(s.edge)
			s.await(lab.Settled(1))
			s.run("unblock", bad)
			s.open(s.office, bad, edgeSSH)
		})
	}
}

func TestPacketsAreLoggedWithTheirRuleAndCounted(t *testing.T) {
	s := newGuardedSite(t)
	policy := zones + firewalls + `
rules:
  - {action: accept, source: staff, dest: fw, service: ssh, log: true, comment: "a\nb\" c"}
  - {action: reject, source: staff, dest: fw, service: http, comment: no web}
  - {action: accept, source: staff, dest: fw, service: tcp/1001, limit: {rate: 1/hour, burst: 1}, comment: rare}
  - {action: accept, source: guest, dest: fw, service: tcp/1002, comment: unused}
`
	s.enrolEdge(policy)
	s.open(s.office, good, edgeSSH)
	s.closed(s.office, "2001:db8:1::10", "[2001:db8:1::1]:80")
	s.closed(s.office, "10.2.0.10", "10.4.0.10:23")
	for range 2 {
		s.closed(s.office, good, "10.1.0.1:1001")
	}
	for _, line := range []string{
		`verdict=accept cause=rule source=10.1.0.11 dest=10.1.0.1 service=tcp/22 in=eth1 source_zones=staff dest_zones=fw rule=`, `comment="a\nb\" c"`,
		`verdict=reject cause=rule source=2001:db8:1::10 dest=2001:db8:1::1 service=tcp/80 in=eth1 source_zones=staff`, `comment="no web"`,
		`verdict=drop cause=default source=10.2.0.10 dest=10.4.0.10 service=tcp/23 in=eth1 out=eth2 source_zones=guest`,
		`verdict=drop cause=limit source=10.1.0.11`,
	} {
		s.edgeLogs(line)
	}
	s.until("the server has them", func() bool { return strings.Contains(s.run("log", "--denied"), "10.2.0.10") })

	// A flood is bounded at each step, and counted in full, across a restart and a boot.
	flood := func() {
		for range 500 {
			_, _ = s.office.Probe(good, edgeWeb)
		}
	}
	hits := func(want int) {
		t.Helper()
		s.until(fmt.Sprint("the rule has ", want, " hits"), func() bool {
			return slices.ContainsFunc(strings.Split(s.run("counters", "edge"), "\n"), func(line string) bool {
				return strings.Contains(line, "no web") && slices.Contains(strings.Fields(line), fmt.Sprint(want))
			})
		})
	}
	flood()
	hits(501)
	if lines := strings.Count(s.Log("edge"), "msg=packet"); lines > 250 {
		t.Errorf("the agent logged %d packets", lines)
	}
	s.agents["edge"].Signal(syscall.SIGTERM)
	s.check(s.agents["edge"].Wait())
	s.closed(s.office, good, edgeWeb)
	s.agent(s.edge)
	hits(502)
	s.nft(s.edge, "flush ruleset")
	s.edgeLogs("drift repaired")
	s.closed(s.office, good, edgeWeb)
	hits(503)
}

// In IPv4 that goes without saying, as no block sees ARP.
func TestBlockingARouterLeavesTheWayThroughIt(t *testing.T) {
	s := newGuardedSite(t)
	s.servers.Answer(22)
	s.core.Answer(22)
	s.enrolEdge(zones + firewalls + "policies: [{source: all, dest: all, action: accept}]\n")
	s.run("block", "10.0.0.2", "fd00::2")
	s.until("the blocks are there", func() bool { return len(s.local().Blocks) == 2 })
	s.open(s.office, "", "10.4.0.10:22")
	s.open(s.office, "", "[2001:db8:4::10]:22")
	s.closed(s.edge, "", "[fd00::2]:22")
	s.closed(s.core, "fd00::2", "[fd00::1]:22")
}
