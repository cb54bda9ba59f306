package main

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"net/http/cookiejar"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"sluice/internal/api"
	"sluice/internal/lab"
)

const markup = `<img src=x onerror=alert(1)><b>bold</b>&amp;`

// Neither zone reaches the database: edge stops staff, and core stops guests.
const consolePolicy = zones + firewalls + `
rules:
  - {action: accept, source: staff, dest: srv, service: ssh, comment: "` + markup + `"}
  - {action: accept, source: guest, dest: srv, service: tcp/8080}
  - {action: accept, source: guest, dest: srv, service: postgres, devices: edge}
  - {action: accept, source: staff, dest: srv, service: postgres, devices: core}
`

// console returns an address on loopback that leads to the site's server.
func (s *site) console() string {
	door := must(new(net.ListenConfig).Listen(s.t.Context(), "tcp", "127.0.0.1:0"))
	s.t.Cleanup(func() { _ = door.Close() })
	go func() {
		for outside, err := door.Accept(); err == nil; outside, err = door.Accept() {
			go s.Control.Relay(s.t.Context(), outside, serverAddress)
		}
	}()
	return "https://" + door.Addr().String() + "/"
}

func TestConsole(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(22, 8080)
	s.serve()
	b := newBrowser(t)

	// An address survives signing in, and a wrong token does not get in.
	b.do(chromedp.Navigate(s.console() + "#/policy"))
	b.enter("token", "wrong\r")
	b.sees("[role=alert]", "does not accept this token")
	b.do(chromedp.Reload())
	b.enter("token", strings.Join(strings.Fields(string(must(os.ReadFile(s.Context())))), " ")+"\r")
	b.sees("main", "No policy yet", "sluice apply")
	if kept := b.eval("document.cookie + JSON.stringify([localStorage, sessionStorage]) + location.hash"); kept != `[{"theme":"auto"},{}]#/policy` {
		t.Errorf("scripts can read %s", kept)
	}
	s.apply(consolePolicy, "--message", markup)
	s.agent(s.edge, s.core)
	s.await(lab.Settled(2))

	// Each firewall accepts postgres from one zone, but the matrix has only what passes both.
	b.sees(".matrix", "ssh", "tcp/8080")
	if text := b.text(".matrix"); strings.Contains(text, "postgres") {
		t.Errorf("the matrix has %s", text)
	}
	s.open(s.office, "10.1.1.10", "10.4.0.10:22")
	b.eval(`document.querySelector('.cell[aria-label^="staff to staff"]').focus()`)
	b.do(chromedp.KeyEvent(kb.ArrowLeft + "\r"))
	b.sees(".entries", "staff → srv", "accept ssh (tcp/22) 2 hits")

	staysText := func(selector string) {
		t.Helper()
		if b.sees(selector, markup); b.eval(`document.querySelectorAll("main img, main b").length`) != "0" {
			t.Errorf("markup became elements in %s", selector)
		}
	}
	staysText(".entries .comment")
	b.press(".entries a", "policy.yaml:13")
	staysText(".source .marked")
	b.visit("/history")
	staysText(".picks")
	b.visit("/fleet/" + strings.ReplaceAll(markup, "/", "%2F"))
	staysText(".empty")

	b.press(".side a", "Explain")
	b.enter("from", "10.1.1.10")
	b.enter("to", "10.4.0.10")
	b.enter("service", "postgres\r")
	b.sees(".outcome", "Refused", "The flow ends at edge.")
	b.sees(".way", "edge drop", "core accept", "service: postgres, devices: core}", "policy.yaml:16")
	b.visit("/explain?from=10.1.1.10&to=10.4.0.10&service=ssh")
	b.sees(".outcome", "Passes")
	staysText(".way")

	// A staged move, with each agent frozen in turn so that every stage stays to be seen.
	b.press(".side a", "Rollout")
	stage := func(name string) { t.Helper(); b.sees(".stages [aria-current] strong", name) }
	stage("Converged")
	edge, core := s.agents["edge"], s.agents["core"]
	edge.Signal(syscall.SIGSTOP)
	core.Signal(syscall.SIGSTOP)
	moved := strings.NewReplacer("10.1.1.0/24, ", "", "[10.2.0.0/24]", "[10.2.0.0/24, 10.1.1.0/24]").Replace(consolePolicy)
	s.apply(moved)
	stage("Close")
	b.sees("main", "10.1.1.0/24 moves from zone staff to zone guest", "Waiting for 2")
	edge.Signal(syscall.SIGCONT)
	stage("Confirm")
	b.sees(".columns", "Waiting for 1", "core closing", "tcp/8080", "waiting for core")
	edge.Signal(syscall.SIGSTOP)
	core.Signal(syscall.SIGCONT)
	stage("Open")
	edge.Signal(syscall.SIGCONT)
	stage("Converged")
	s.open(s.office, "10.1.1.10", "10.4.0.10:8080")
	b.press("main a", "What it changes")
	b.sees(".revisions", "Revision 2", "Opened", "tcp/8080", "Closed", "ssh (tcp/22)")

	// An admin rolls back, and skips the device that this waits for. Cancelling does nothing.
	core.Signal(syscall.SIGSTOP)
	b.visit("/history/1")
	b.press("main button", "Roll back")
	b.sees("dialog", "as revision 3", "Opens", "ssh (tcp/22)")
	b.press("dialog button", "Cancel")
	if revision := s.status().Revision; revision != 2 {
		t.Fatalf("the revision is %d", revision)
	}
	b.press("main button", "Roll back")
	b.press("dialog :enabled", "Roll back")
	stage("Confirm")
	b.press("[data-key=core] button", "Skip")
	b.press("dialog :enabled", "Skip it")
	b.sees("main", "The guarantee is waived for flows that cross core")
	core.Signal(syscall.SIGCONT)
	s.open(s.office, "10.1.1.10", "10.4.0.10:22")

	b.visit("/denied?search=tcp/8080")
	s.closed(s.office, "10.1.0.10", "10.4.0.10:8080")
	b.press("main td button", "Block")
	b.press("dialog :enabled", "Block it")
	b.sees("#notices", "Blocked 10.1.0.10")
	s.until("the block is in force", func() bool { return !reaches(s.office, "10.1.0.10", "10.4.0.10:22") })

	// A reader sees the same, is offered nothing, and is refused if it asks anyway.
	b.press(".side button", "Sign out")
	b.enter("token", ask[api.NewToken](s, "tokens", "create", "reader", "--role", "read").Token+"\r")
	for place, text := range map[string]string{"/denied": "Blocks 1", "/history/1": "The first revision"} {
		b.visit(place)
		if b.sees("main", text); b.text(".action") != "" {
			t.Errorf("%s offers a reader %q", place, b.text(".action"))
		}
	}
	if answer := b.eval(`import("/assets/api.js").then((api) => api.post("apply", {rollback: 2})).catch((e) => e.status)`); answer != "403" || s.status().Revision != 3 {
		t.Errorf("a reader's rollback is answered with %s", answer)
	}
	s.run("tokens", "revoke", "reader")
	b.sees("main", "Your session is over")
}

func TestASessionHoldsOnEveryReplica(t *testing.T) {
	const standby = "10.9.0.10:7444"
	s := newSite(t)
	db := s.postgres().URL("postgres")
	s.serve("--db", db)
	must(s.Spawn(t.Context(), s.Control, "replica", append([]string{"serve", "--data", "replica", "--listen", standby, "--db", db}, ownSources...)...))
	client := s.httpClient()
	client.Jar = must(cookiejar.New(nil))
	asConsole := func(method, url string) int {
		req := must(http.NewRequestWithContext(t.Context(), method, "https://"+url, nil))
		req.Header.Set(api.ConsoleHeader, "1")
		resp, err := client.Do(req)
		s.check(err)
		s.check(resp.Body.Close())
		return resp.StatusCode
	}
	s.until("the standby signs a browser in", func() bool {
		status, _ := s.call(client, s.admin().Token, http.MethodPost, standby+"/v1/session", api.Nothing{})
		return status == http.StatusOK
	})
	for _, replica := range []string{serverAddress, standby} {
		s.until(replica+" takes the session", func() bool { return asConsole(http.MethodGet, replica+"/v1/fleet") == http.StatusOK })
	}
	s.server.Kill()
	s.until("the session outlasts the issuer", func() bool { return asConsole(http.MethodGet, standby+"/v1/fleet") == http.StatusOK })
}

func TestTheKeptDemoOpensTheConsole(t *testing.T) {
	t.Parallel()
	cmd := (&lab.Fleet{Binary: binary}).Command(t.Context(), "demo", "--keep")
	cmd.Env = append(cmd.Env, "SLUICE_LAB_OUTER=") // It takes this namespace for the machine's own.
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	out := must(cmd.StdoutPipe())
	cmd.Stderr = cmd.Stdout
	must(0, cmd.Start())
	t.Cleanup(func() {
		_, _ = io.Copy(io.Discard, out)
		_ = cmd.Wait() // It was interrupted.
	})
	var said, address string
	for lines := bufio.NewScanner(out); address == "" && lines.Scan(); said += lines.Text() + "\n" {
		address = regexp.MustCompile(`http://127\.0\.0\.1:\d+/#token=\w+`).FindString(lines.Text())
	}
	if address == "" {
		t.Fatalf("the demo says:\n%s", said)
	}

	b := newBrowser(t)
	b.do(chromedp.Navigate(address))
	b.sees("main", "All devices 3")
	if place := b.eval("location.hash"); place != "#/fleet" {
		t.Errorf("the address still ends in %s", place)
	}
	b.do(chromedp.EmulateViewport(390, 844))
	for _, view := range [][2]string{
		{"/fleet?search=adopted", "Matching 1"}, {"/fleet/git1", "222:22/tcp"}, {"/rollout", "holding"},
		{"/policy?source=net&dest=srv", "known scanners"}, {"/policy/map", "10.4.0.0/23"}, {"/policy/text", "scanners.txt"},
		{"/explain?from=10.1.1.10&to=203.0.113.200&service=https", "masquerade"}, {"/history", "10.1.2.0/24 moves"}, {"/history/events", "guesses passwords"},
		{"/denied?cause=block", "tcp/22"}, {"/groups", "held back"}, {"/groups/scanners", "A result of 12 ranges is held back"},
	} {
		b.visit(view[0])
		if b.sees("main", view[1]); b.eval("document.documentElement.scrollWidth <= innerWidth") != "true" {
			t.Errorf("%s is wider than a phone", view[0])
		}
	}
	if sizes := b.eval(`document.querySelector(".chart").ariaLabel`); sizes != "Ranges over time: 40, 64, 58, 96" {
		t.Errorf("the chart has %q", sizes)
	}
	b.press("main button", "Accept")
	b.sees("dialog", "from 96 ranges to 12 ranges")
	b.press("dialog :enabled", "Accept it")
	b.sees("main", "with 12 ranges", "fresh")
}
