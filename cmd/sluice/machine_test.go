package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"sluice/internal/agent"
	"sluice/internal/lab"
)

// guarded lets staff reach some ports of edge, except for one address that a live group shuts out.
func guarded(services string) string {
	return zones + firewalls + rejectRest + `
groups: {bad: {type: asn, members: 64500}}
rules:
  - {action: reject, source: "all:+bad", dest: fw, comment: the bad}
  - {action: accept, source: staff, dest: fw, service: [` + services + `]}
`
}

const (
	good, bad        = "10.1.0.11", "10.1.0.10"
	edgeSSH, edgeWeb = "10.1.0.1:22", "10.1.0.1:80"
)

var ownSources = []string{"--asn-source", "asn.csv", "--resolver", "127.0.0.1"}

func newGuardedSite(t *testing.T) *site {
	s := newSite(t)
	s.edge.Answer(22, 80)
	s.check(s.Write("asn.csv", bad+","+bad+",64500,Example\n"))
	return s
}

// enrolEdge starts a server, and an agent on edge alone.
func (s *site) enrolEdge(policy string, flags ...string) {
	s.t.Helper()
	s.serve()
	s.apply(policy)
	s.agents["edge"] = must(s.Agent(s.t.Context(), s.edge, flags...))
	s.await(lab.Settled(1))
}

// standAlone starts an agent on edge that follows a file.
func (s *site) standAlone(policy string, flags ...string) {
	s.t.Helper()
	args := slices.Concat([]string{"agent", "--state", "edge", "--policy", s.write(policy), "--device", "edge"}, ownSources, flags)
	s.agents["edge"] = must(s.Spawn(s.t.Context(), s.edge, "edge", args...))
	s.until("the agent answers", func() bool { return s.local().Agent })
}

// onEdge runs a command about edge itself, which must succeed.
func (s *site) onEdge(args ...string) string {
	s.t.Helper()
	out, err := s.RunOn(s.t.Context(), s.edge, append(args, "--state", "edge")...)
	s.check(err)
	return out
}

func (s *site) local() (status agent.Status) {
	s.t.Helper()
	s.check(json.Unmarshal([]byte(s.onEdge("status", "--local", "--json")), &status))
	return status
}

// reboot leaves edge as a boot would: with its disk, and no process or rule.
func (s *site) reboot() {
	if p := s.agents["edge"]; p != nil {
		p.Kill()
	}
	s.nft(s.edge, "flush ruleset")
}

// onlySSH checks that edge runs guarded("ssh"), with the members of its group.
func (s *site) onlySSH() {
	s.t.Helper()
	s.open(s.office, good, edgeSSH)
	s.closed(s.office, bad, edgeSSH)
	s.closed(s.office, good, edgeWeb)
}

func (s *site) edgeLogs(text string) {
	s.t.Helper()
	s.until("edge has logged "+text, func() bool { return strings.Contains(s.Log("edge"), text) })
}

// table returns the sets and chains as nft prints them, in an order that does not depend on their age.
func (s *site) table(n *lab.Node) string {
	text := strings.TrimSuffix(strings.TrimPrefix(s.nft(n, "-s", "list", "table", "inet", "sluice"), "table inet sluice {\n"), "\n}\n")
	return strings.Join(slices.Sorted(strings.SplitSeq(text, "\n\n")), "\n\n")
}

func TestTamperingIsRepairedAndReported(t *testing.T) {
	for _, kind := range []string{"enrolled", "standalone"} {
		t.Run(kind, func(t *testing.T) {
			s := newGuardedSite(t)
			if kind == "enrolled" {
				s.enrolEdge(guarded("ssh"))
			} else {
				s.standAlone(guarded("ssh"))
			}
			want := s.table(s.edge)
			s.check(s.Write("edited.nft", "delete table inet sluice\n"+strings.ReplaceAll(s.nft(s.edge, "list table inet sluice"), "tcp dport 22", "tcp dport 80")))
			handle := func() string {
				return regexp.MustCompile(`"invalid .*# handle (\d+)`).FindStringSubmatch(s.nft(s.edge, "-a", "list chain inet sluice input"))[1]
			}
			const foreign = "add table inet other; add chain inet other c; add rule inet other c ip saddr 192.0.2.1 counter"
			for i, c := range []struct{ tamper, reported string }{
				{"flush ruleset; " + foreign, "the table was deleted"},
				{"insert rule inet sluice input accept", "chain input"},
				{"delete rule inet sluice input handle HANDLE", "chain input"},
				{"delete element inet sluice group_bad_v4 { " + bad + " }", "set group_bad_v4"},
				{"add element inet sluice group_bad_v4 { 10.1.0.11-10.1.0.99 }", "set group_bad_v4"},
				{"add chain inet sluice input { policy accept; }", "a hook"},
				{"add table inet sluice { flags dormant; }", "switched off"},
				{"insert rule inet sluice input jump { accept; }", "chain input"},
				{`include "` + s.Path("edited.nft") + `"`, "chain "}, // The comments stay as they were.
			} {
				s.nft(s.edge, strings.Replace(c.tamper, "HANDLE", handle(), 1))
				s.until(c.tamper+" is repaired", func() bool { return strings.Count(s.Log("edge"), "drift repaired") > i })
				if drift, got := s.local().Drift, s.table(s.edge); got != want || drift.Repairs != i+1 || !strings.Contains(drift.What, c.reported) {
					t.Fatalf("%s was reported as %+v, and left:\n%s", c.tamper, drift, got)
				}
			}
			s.onlySSH()
			s.says(s.nft(s.edge, "list table inet other"), "192.0.2.1")

			if kind == "enrolled" {
				s.until("the server has heard", func() bool { return strings.Contains(s.run("status", "--json"), `"repairs": 9`) })
			}
		})
	}
}

func TestRepairCutsWhatCameInMeanwhile(t *testing.T) {
	s := newGuardedSite(t)
	s.standAlone(guarded("tcp/1001"))
	permitted := s.connect(s.office, good, s.edge, "10.1.0.1:1001")
	s.agents["edge"].Signal(syscall.SIGSTOP)
	s.nft(s.edge, "insert rule inet sluice input accept")
	intruders := []stream{s.connect(s.office, good, s.edge, "10.1.0.1:1002"), s.connect(s.office, bad, s.edge, "10.1.0.1:1001")}
	s.agents["edge"].Signal(syscall.SIGCONT)
	s.edgeLogs("drift repaired")
	if !intruders[0].silent() || !intruders[1].silent() || !permitted.alive() {
		t.Error("a connection that the policy refuses goes on, or one that it permits does not")
	}
}

func TestLoadNeedsNothingButTheDisk(t *testing.T) {
	s := newGuardedSite(t)
	s.says(s.onEdge("load"), "Nothing to load")
	if _, err := os.Stat(s.Path("edge")); err == nil || s.nft(s.edge, "list ruleset") != "" || s.local().Rules != agent.RulesAbsent {
		t.Error("loading did something on a machine that was never set up")
	}
	s.enrolEdge(guarded("ssh"))
	want := s.table(s.edge)
	s.says(s.onEdge("load"), "in force") // Beside the agent.
	s.server.Kill()
	s.check(os.Remove(s.Path("asn.csv")))

	s.reboot()
	s.says(s.onEdge("status", "--local"), "none", "not running")
	s.onEdge("load")
	if s.onlySSH(); s.table(s.edge) != want || s.local().Rules != agent.RulesInForce {
		t.Errorf("the rules are not those from before the boot:\n%s", s.table(s.edge))
	}

	// systemd is told only once the rules are there, and with no server.
	s.reboot()
	socket := must(net.ListenUnixgram("unixgram", &net.UnixAddr{Name: s.Path("notify"), Net: "unixgram"}))
	defer func() { _ = socket.Close() }()
	cmd := s.Command(t.Context(), "agent", "--state", "edge")
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+s.Path("notify"), "WATCHDOG_USEC=100000")
	s.agents["edge"] = must(s.edge.Start(cmd))
	s.check(socket.SetReadDeadline(time.Now().Add(time.Minute)))
	for heard := map[string]int{}; heard["READY=1"] == 0 || heard["WATCHDOG=1"] < 2; {
		message := make([]byte, 100)
		n, err := socket.Read(message)
		s.check(err)
		heard[string(message[:n])]++
		s.closed(s.office, good, edgeWeb)
	}
	changes := s.observe(s.edge)
	s.agents["edge"].Signal(syscall.SIGTERM)
	s.check(s.agents["edge"].Wait())
	if s.onEdge("load"); changes() != (lab.Changes{}) {
		t.Error("stopping the agent, or loading again, changed the rules")
	}
}

func TestDamagedStateNeverOpensTheMachine(t *testing.T) {
	s := newGuardedSite(t)
	s.enrolEdge(guarded("ssh"))
	s.server.Kill()
	s.reboot()
	floor := string(must(os.ReadFile(s.Path("edge", "floor.json"))))
	for _, damaged := range []string{"", floor[:len(floor)/2], strings.Repeat("\x00", len(floor)), `{"format":1,"data":{}}`, `{"format":99}`,
		strings.Replace(floor, `"reject"`, `"accept"`, 1), strings.Replace(floor, `"serial":`, `"serial":9`, 1)} {
		s.reboot()
		s.check(errors.Join(s.Write("edge/floor.json", damaged), s.Write("edge/pause.json", damaged[:min(len(damaged), 40)]+"!")))
		s.onEdge("load")
		s.onlySSH()
	}

	// With both copies gone it is closed to all but the server, which mends it.
	s.reboot()
	s.check(errors.Join(s.Write("edge/floor.json.spare", "junk"), os.Remove(s.Path("edge", "pause.json"))))
	s.says(s.onEdge("load"), "closed to all but the server")
	s.closed(s.office, good, edgeSSH)
	s.agent(s.edge)
	s.until("the agent answers", func() bool { return s.local().Agent })
	s.nft(s.edge, "flush ruleset")
	s.edgeLogs("drift repaired")
	s.closed(s.office, good, edgeSSH)
	s.serve()
	s.await(lab.Settled(1))
	s.onlySSH()
}

func TestARetiredMemberJoinsAgain(t *testing.T) {
	s := newSite(t)
	s.serve()
	s.apply(zones + "devices: {web-*: {class: host, ephemeral: 2s}}")
	join := []string{"agent", "--state", "edge", "--join-file", "token", "--name", "web-1"}
	s.refused(s.edge, join, "token holds no token")
	token := s.run("enroll", "web-*", "--uses", "2")
	s.check(s.Write("token", must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(token[:50]+"\r\n"+token[50:]))))
	for i := range 2 {
		p := must(s.Spawn(t.Context(), s.edge, "edge", join...))
		s.await(lab.Settled(1))
		if i == 0 {
			p.Kill()
			s.until("it has retired", func() bool { return !strings.Contains(s.run("status", "--json"), `"name": "web-1"`) })
		}
	}
	s.run("devices", "retire", "web-1") // Its token is used up.
	s.until("the machine says why it has no contact", func() bool { return strings.Contains(s.onEdge("status", "--local"), "turns this machine away") })
	if n := strings.Count(s.Log("edge"), "msg=enrolled device=web-1"); n != 2 {
		t.Errorf("it enrolled %d times", n)
	}
}

// smallDisk makes edge's state directory a file system of its own, and returns a file that can fill it.
// The mount is in a private namespace, and goes with the process that holds it.
func (s *site) smallDisk() (filler string) {
	s.check(os.Mkdir(s.Path("mount"), 0o700))
	holder := exec.CommandContext(s.t.Context(), "unshare", "--mount", "--propagation", "private",
		"sh", "-ec", "mount -t tmpfs -o size=1m none mount; mkdir mount/state; ln -s /proc/$$/root$PWD/mount/state edge; exec sleep 600")
	holder.Dir = s.Dir
	must(s.edge.Start(holder))
	s.until("the small disk is there", func() bool { _, err := os.Stat(s.Path("edge")); return err == nil })
	return s.Path("edge", "filler")
}

func TestAFullDiskConfirmsNothing(t *testing.T) {
	s := newGuardedSite(t)
	filler := s.smallDisk()
	s.enrolEdge(guarded("ssh, http"))
	fill := func() {
		if err := os.WriteFile(filler, make([]byte, 2<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("filling the disk gave %v", err)
		}
	}
	fill()
	s.refused(s.Control, []string{"apply", s.write(guarded("ssh")), "--yes", "--wait"}, "would not survive a restart", "no space left")
	s.refused(s.edge, []string{"pause", "--state", "edge"}, "not paused", "no space left")
	if s.onlySSH(); s.status().Converged {
		t.Error("a program that is not on the disk counts as confirmed")
	}

	s.reboot()
	s.onEdge("load")
	s.closed(s.office, bad, edgeSSH)
	s.agent(s.edge)
	s.until("closing has not waited for the disk", func() bool { return !reaches(s.office, good, edgeWeb) })
	s.check(os.Remove(filler))
	s.await(lab.Settled(1))
	s.reboot()
	s.onEdge("load")
	s.onlySSH()
}

// get asks edge's agent for one of its routes for monitors.
func (s *site) get(route string) string {
	s.t.Helper()
	conn, err := s.edge.Dial(s.t.Context(), "", "127.0.0.1:7444")
	s.check(err)
	defer func() { _ = conn.Close() }()
	must(fmt.Fprintf(conn, "%s %s HTTP/1.0\r\n\r\n", http.MethodGet, route))
	return string(must(io.ReadAll(conn)))
}
