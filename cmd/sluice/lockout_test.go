package main

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/agent"
	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/pki"
	"sluice/internal/policy"
)

// timers returns the processes that commands of this test have left to watch edge's state directory.
func (s *site) timers() (pids []int) {
	for _, path := range must(filepath.Glob("/proc/[0-9]*/cmdline")) {
		if line, _ := os.ReadFile(path); bytes.HasSuffix(line, []byte("\x00timer\x00--state\x00"+s.Path("edge")+"\x00")) {
			pids = append(pids, must(strconv.Atoi(filepath.Base(filepath.Dir(path)))))
		}
	}
	return pids
}

func (s *site) signalTimer(signal syscall.Signal) {
	s.t.Helper()
	s.until("one timer is running", func() bool { return len(s.timers()) == 1 })
	s.check(syscall.Kill(s.timers()[0], signal))
}

func (s *site) try(policy, within string) {
	s.t.Helper()
	s.says(s.applyLocal(s.edge, policy, append([]string{"--confirm-within", within}, ownSources...)...), "sluice confirm --state edge")
}

// atTerminal runs a command on edge as at the prompt of a login, and hangs up afterwards.
func (s *site) atTerminal(typed string, args ...string) string {
	s.t.Helper()
	master := must(os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0))
	defer func() { _ = master.Close() }()
	s.check(unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	terminal := must(os.OpenFile(fmt.Sprint("/dev/pts/", must(unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN))), os.O_RDWR|unix.O_NOCTTY, 0))
	defer func() { _ = terminal.Close() }()
	must(master.WriteString(typed))
	var out strings.Builder
	cmd := s.Command(s.t.Context(), args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = terminal, &out, &out, &syscall.SysProcAttr{Setsid: true, Setctty: true}
	s.check(s.edge.Do(cmd.Start))
	if err := cmd.Wait(); err != nil {
		s.t.Fatalf("%v\n%s", err, &out)
	}
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // Whatever is left of its process group, as a shell would.
	return out.String()
}

func TestAnUnconfirmedChangeIsUndone(t *testing.T) {
	s := newGuardedSite(t)
	s.edge.Set("ipv4/ip_forward", "0")
	s.refused(s.edge, []string{"confirm", "--state", "edge"}, "no change is waiting")
	undone := func(why string) {
		t.Helper()
		s.until("the change is undone", func() bool { return s.local().ConfirmBy.IsZero() })
		s.refused(s.edge, []string{"confirm", "--state", "edge"}, "has been undone", why)
	}

	// A machine's first rules go altogether, and so does the forwarding that came with them.
	s.try(strings.Replace(guarded("http"), "transit: eth2", "transit: eth2, forwarding: true", 1), "1s")
	undone("in time")
	s.check(s.edge.Do(func() error {
		if forwards := must(os.ReadFile("/proc/sys/net/ipv4/ip_forward")); forwards[0] != '0' {
			t.Error("the machine still forwards")
		}
		return nil
	}))
	if rules := s.nft(s.edge, "list ruleset"); rules != "" {
		t.Errorf("the first rules are still there:\n%s", rules)
	}

	s.applyLocal(s.edge, guarded("ssh"), ownSources...)
	// The change does without the group, whose members must be there for the way back.
	lockout := zones + firewalls + rejectRest + "rules: [{action: accept, source: staff, dest: fw, service: http}]"
	onTrial := func() {
		t.Helper()
		s.open(s.office, bad, edgeWeb)
		s.closed(s.office, good, edgeSSH)
	}
	s.says(s.atTerminal("y\n", "apply", s.write(lockout), "--local", "--device", "edge", "--state", "edge"), "undone in 1m0s")
	onTrial()
	s.says(s.onEdge("status", "--local"), "On trial", "in force")
	s.refused(s.edge, s.localArgs(s.edge, guarded("ssh"), ownSources...), "still on trial")
	s.signalTimer(syscall.SIGTERM) // As a login manager that ends every process of a session does.
	undone("")
	s.onlySSH()

	s.try(lockout, "1h")
	s.signalTimer(syscall.SIGKILL)
	s.reboot()
	s.onEdge("load")
	undone("started again")
	s.onlySSH()

	s.try(lockout, "1h")
	s.onEdge("confirm", "--undo")
	s.onlySSH()

	s.try(lockout, "1h")
	s.says(s.onEdge("confirm"), "Confirmed")
	s.until("the timer has gone", func() bool { return s.timers() == nil })
	s.reboot()
	s.onEdge("load")
	onTrial()
}

// standIn is a server that hands out what it is told to, which no real one would.
type standIn struct {
	s         *site
	authority pki.Authority
	handouts  chan api.Handout
	server    *http.Server

	mu     sync.Mutex
	report api.Report
	// turnedAway has the times at which the program feed was refused, while refusing is set.
	refusing   bool
	turnedAway []time.Time
}

// standIn enrols edge with a stand-in, which it knows at a dead address first.
func (s *site) standIn() *standIn {
	m := &standIn{s: s, authority: must(pki.NewAuthority()), handouts: make(chan api.Handout, 1)}
	identity := map[string]any{"device": "edge", "servers": []string{"10.9.0.10:7440"}, "ca": string(m.authority.Certificate), "credential": "x"}
	s.check(os.Mkdir(s.Path("edge"), 0o700))
	s.check(s.Write("edge/identity.json", string(must(json.Marshal(map[string]any{"format": 1, "data": identity})))))
	m.listen()
	s.agents["edge"] = must(s.Agent(s.t.Context(), s.edge, "--server", "10.9.0.10:7441,10.9.0.10"))
	return m
}

func (m *standIn) listen() {
	config := must(m.authority.ServerConfig(nil, nil))
	config.NextProtos = []string{"h2"}
	m.server = &http.Server{Handler: m, ErrorLog: log.New(io.Discard, "", 0)}
	go func(server *http.Server, l net.Listener) { _ = server.Serve(l) }(m.server, tls.NewListener(must(m.s.Control.Listen(serverAddress)), config))
	m.s.t.Cleanup(func() { _ = m.server.Close() })
}

func (m *standIn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.mu.Lock()
	if r.URL.Path == api.ProgramsRoute || r.URL.Path == api.ReportRoute {
		m.report = api.Report{}
		_ = json.NewDecoder(r.Body).Decode(&m.report)
	}
	refusing := m.refusing
	if refusing {
		m.turnedAway = append(m.turnedAway, time.Now())
	}
	m.mu.Unlock()
	switch {
	case refusing:
		w.WriteHeader(http.StatusInternalServerError)
	case r.URL.Path == api.ProgramsRoute || r.URL.Path == api.SetsRoute:
		handouts := map[string]chan api.Handout{api.ProgramsRoute: m.handouts}[r.URL.Path]
		for http.NewResponseController(w).Flush() == nil {
			select {
			case h := <-handouts:
				_ = json.NewEncoder(w).Encode(h)
			case <-r.Context().Done():
				return
			}
		}
	default:
		_, _ = io.WriteString(w, "{}")
	}
}

func (m *standIn) await(what string, condition func(api.Report) bool) {
	m.s.t.Helper()
	m.s.until(what, func() bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		return condition(m.report)
	})
}

// handout opens one port on edge. With cutting, answers from the server never come back.
func handout(serial uint64, service string, cutting bool) api.Handout {
	text := zones + "  ctl: {subnets: 10.9.0.0/24}\ndevices: {edge: {class: firewall, bindings: {ctl: eth2, staff: eth1}}}\n" + rejectRest +
		"rules: [{action: accept, source: staff, dest: fw, service: " + service + "}]\n"
	if cutting {
		text += "nat: [{type: snat, source: fw, egress: ctl, to: 10.4.0.99}]"
	}
	return api.Handout{Serial: serial, Program: must(analyze.Load([]policy.File{{Name: "p.yaml", Text: text}}, nil)).Devices["edge"].Program.Encode()}
}

func (m *standIn) confirmed(serial uint64) {
	m.s.t.Helper()
	m.await(fmt.Sprint("program ", serial, " is confirmed"), func(r api.Report) bool { return r.Serial == serial && r.Failed == 0 })
}

func TestANewerFormatIsRefusedAndRetriesBackOff(t *testing.T) {
	s := newGuardedSite(t)
	m := s.standIn()
	m.handouts <- handout(1, "ssh", false)
	m.confirmed(1)
	changes := s.observe(s.edge)
	m.handouts <- api.Handout{Serial: 2, Program: []byte(`{"format": 99, "program": {"anything": "else"}}`)}
	m.await("the program is refused", func(r api.Report) bool {
		return r.Serial == 1 && r.Failed == 2 && strings.Contains(r.Error, "upgrade Sluice")
	})
	if s.says(s.onEdge("status", "--local"), "format 99", ": connected"); changes() != (lab.Changes{}) {
		t.Error("a program that cannot be read changed the rules")
	}
	m.handouts <- handout(3, "http", false)
	m.confirmed(3)

	// It comes back to the address that it was given once, and less and less often.
	s.agents["edge"].Kill()
	m.mu.Lock()
	m.refusing = true
	m.mu.Unlock()
	s.agent(s.edge)
	m.await("it has tried five times", func(api.Report) bool {
		if len(m.turnedAway) >= 5 && m.turnedAway[4].Sub(m.turnedAway[3]) < 800*time.Millisecond {
			t.Errorf("it tried at %v", m.turnedAway)
		}
		return len(m.turnedAway) >= 5
	})
	s.open(s.office, good, edgeWeb)
}

func TestFallingBackOutlastsARestart(t *testing.T) {
	for _, serial := range []uint64{1, 2} {
		t.Run(map[uint64]string{1: "to no rules", 2: "to the floor"}[serial], func(t *testing.T) {
			s := newGuardedSite(t)
			m := s.standIn()
			if serial > 1 {
				m.handouts <- handout(1, "ssh", false)
				m.confirmed(1)
			}
			cutting := func() bool { return strings.Contains(s.nft(s.edge, "list ruleset"), "snat") }
			m.handouts <- handout(serial, "http", true)
			s.until("the program is in force", cutting)
			s.agents["edge"].Kill()
			s.agent(s.edge)
			if serial > 1 {
				s.until("the floor is back", func() bool { return !cutting() })
				s.until("the agent is connected", func() bool { return s.local().Connected })
				m.handouts <- handout(serial, "http", true)
			}
			failed := func(r api.Report) bool {
				return r.Serial == serial-1 && r.Failed == serial && strings.Contains(r.Error, "cut the agent off")
			}
			m.await("the program is reported as failed", failed)
			s.open(s.office, good, edgeSSH)

			changes := s.observe(s.edge)
			s.agents["edge"].Kill()
			m.await("", func(api.Report) bool { m.report = api.Report{}; return true })
			s.agent(s.edge)
			m.await("the failure is remembered", failed)
			m.handouts <- handout(serial, "http", true)
			s.until("the handout is taken", func() bool { return len(m.handouts) == 0 })
			if s.open(s.office, good, edgeSSH); s.local().Rules == agent.RulesUnknown || changes() != (lab.Changes{}) {
				t.Error("the failed program was tried again")
			}
			m.handouts <- handout(serial+1, "http", false)
			m.confirmed(serial + 1)
		})
	}
}

func TestAnOutageUndoesNothingAndHidesNoLockOut(t *testing.T) {
	s := newGuardedSite(t)
	m := s.standIn()
	m.handouts <- handout(1, "ssh", false)
	m.confirmed(1)

	// The open connection brings the program, but a new one is refused.
	refuse := "add table inet down; add chain inet down c { type filter hook input priority 0; }; add rule inet down c tcp flags syn reject with tcp reset"
	s.nft(s.Control, refuse)
	changes := s.observe(s.edge)
	m.handouts <- handout(2, "http", false)
	s.edgeLogs("stays in force unconfirmed")
	if s.closed(s.office, good, edgeSSH); changes().Transactions != 1 {
		t.Error("the outage undid the program")
	}
	m.await("nothing is confirmed", func(r api.Report) bool { return r.Serial == 1 })
	s.nft(s.Control, "flush ruleset")
	m.confirmed(2)

	// This time the program is at fault as well, which only shows once the server is back.
	s.nft(s.Control, refuse)
	m.handouts <- handout(3, "ssh", true)
	s.until("it has given up for now", func() bool { return strings.Count(s.Log("edge"), "stays in force unconfirmed") == 2 })
	s.nft(s.Control, "flush ruleset")
	m.await("the program is reported as failed", func(r api.Report) bool { return r.Serial == 2 && r.Failed == 3 })
	if s.open(s.office, good, edgeWeb); !slices.ContainsFunc(s.local().Problems, func(p string) bool { return strings.Contains(p, "cut the agent off") }) {
		t.Errorf("the machine's own status is %+v", s.local())
	}
}
