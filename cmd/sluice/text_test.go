package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"sluice/internal/api"
)

// hostile would end a string in nft, SQL, a shell or Markdown, start a new statement, and clear a terminal.
const hostile = "a\" accept; flush ruleset #\\\n'); DROP TABLE revisions; -- $(touch pwned) `touch pwned` %s \x1b[2J\u202e"

func TestAnOperatorsTextStaysText(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(80, 81)
	policy := zones + firewalls + fmt.Sprintf(`rules:
  - {action: drop, source: staff, dest: srv, service: tcp/80, log: true, comment: %[1]q}
  - {action: accept, source: staff, dest: srv, log: true, comment: %[1]q}
`, hostile)
	s.start(policy)
	s.apply(policy+"# again\n", "--wait", "--message", hostile)
	s.open(s.office, staffer, "10.4.0.10:81")
	s.closed(s.office, staffer, "10.4.0.10:80")

	// The rendered text means the same to nft.
	s.check(s.Write("edge.nft", s.run("render", "policy.yaml", "--device", "edge")))
	s.nft(s.internet, "add table inet bystander")
	s.nft(s.internet, "-f", s.Path("edge.nft"))
	s.says(s.nft(s.internet, "list tables"), "bystander")

	events := ask[api.History](s, "history").Events
	if got := events[len(events)-1].Message; got != hostile {
		t.Errorf("the message came back as %q", got)
	}
	s.until("the packet is logged", func() bool { return strings.Contains(s.run("log"), "DROP TABLE") })
	for _, args := range [][]string{{"history"}, {"log"}, {"counters"}, {"explain", "--live", "--from", staffer, "--to", "10.4.0.10", "--service", "http"}} {
		if out := s.run(args...); strings.ContainsAny(out, "\x1b\u202e") || strings.Contains(out, "\n'); DROP") || !strings.Contains(out, "flush ruleset") {
			t.Errorf("%s prints %q", args[0], out)
		}
	}
	if strings.Contains(s.Log("edge")+s.Log("server"), "\x1b") {
		t.Error("an escape reached a log")
	}
	for _, section := range []string{"zones: {%q: {}}", "modules: {%q: {listens: {port: 1, source: all}}}", "modules: {m: {containers: {%q: {publish: 1}}}}", "devices: {%q: {class: host}}"} {
		s.refused(s.Control, []string{"apply", s.write(fmt.Sprintf(section, hostile)), "--yes"}, "cannot name a")
	}
}

func TestOnlyATerminalGetsColour(t *testing.T) {
	s := newSite(t)
	args := []string{"check", s.write(zones + firewalls)}
	if out := s.run(args...); strings.Contains(out, "\x1b") {
		t.Errorf("a pipe gets %q", out)
	}
	for setting, coloured := range map[string]bool{"NO_COLOR=": true, "NO_COLOR=1": false, "TERM=dumb": false} {
		screen := must(os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0))
		s.check(unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
		terminal := must(os.OpenFile(fmt.Sprint("/dev/pts/", must(unix.IoctlGetInt(int(screen.Fd()), unix.TIOCGPTN))), os.O_RDWR|unix.O_NOCTTY, 0))
		cmd := s.Command(t.Context(), args...)
		cmd.Stdout, cmd.Env = terminal, append(cmd.Env, "TERM=xterm", "NO_COLOR=", setting)
		s.check(s.Control.Run(cmd))
		s.check(terminal.Close())
		shown, _ := io.ReadAll(screen) // It ends with an error once nobody has the terminal open.
		s.check(screen.Close())
		if strings.Contains(string(shown), "\x1b[32mok:") != coloured || !strings.Contains(string(shown), "ok:") {
			t.Errorf("with %s the terminal gets %q", setting, shown)
		}
	}
}
