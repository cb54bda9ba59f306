package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"sluice/internal/api"
	"sluice/internal/lab"
)

func sshFor(zone string) string {
	return zones + firewalls + rejectRest + "rules: [{action: accept, source: " + zone + ", dest: srv, service: ssh}]\n"
}

func (s *site) admin() (admin api.Context) {
	s.check(json.Unmarshal(must(os.ReadFile(s.Context())), &admin))
	return admin
}

// httpClient is an ordinary HTTPS client on the control node, which checks the server's address against its certificate.
func (s *site) httpClient() *http.Client {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(s.admin().CA))
	client := &http.Client{Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext:     func(ctx context.Context, _, to string) (net.Conn, error) { return s.Control.Dial(ctx, "", to) },
	}}
	s.t.Cleanup(client.CloseIdleConnections)
	return client
}

// call makes a request of the server at an address, as an ordinary HTTPS client. The status is zero if there was no answer.
func (s *site) call(client *http.Client, token, method, url string, in any) (status int, body string) {
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	defer cancel()
	req := must(http.NewRequestWithContext(ctx, method, "https://"+url, strings.NewReader(string(must(json.Marshal(in))))))
	req.Header.Set("Authorization", "Bearer "+token)
	resp, err := client.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer func() { _ = resp.Body.Close() }()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		return 0, err.Error()
	}
	return resp.StatusCode, string(text)
}

func TestRevisionsSurviveARestart(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(22)
	s.start(sshFor("staff"))
	s.apply(sshFor("guest"), "--wait", "--message", "guests\x1b[2J only")
	s.refused(s.Control, []string{"apply", s.write(sshFor("gest")), "--yes"}, "policy.yaml:", `did you mean "guest"?`)
	s.refused(s.Control, []string{"apply", s.write(sshFor("staff"))}, "add --yes")
	s.refused(s.Control, []string{"apply", "policy.yaml", "--yes", "--if-revision", "1"}, "newest revision is 2")
	s.refused(s.Control, []string{"rollback", "7"}, "no revision 7")
	before, admin := s.status(), s.admin()

	changes := s.observe(s.edge)
	s.server.Kill()
	s.agents["edge"].Signal(syscall.SIGTERM)
	s.check(s.agents["edge"].Wait())
	s.open(s.office, "10.2.0.10", "10.4.0.10:22")
	s.closed(s.office, "10.1.0.10", "10.4.0.10:22")
	s.serve()
	s.agent(s.edge)
	after := s.await(lab.Settled(2))
	if c := changes(); c != (lab.Changes{}) || after.Revision != 2 || after.Generation != before.Generation || s.admin().Token != admin.Token {
		t.Errorf("restarting did %+v, and left %+v", c, after)
	}
	if s.run("export") != sshFor("guest") || s.run("export", "1") != sshFor("staff") {
		t.Error("export does not give back what was applied")
	}

	s.run("rollback", "1", "--wait")
	s.open(s.office, "10.1.0.10", "10.4.0.10:22")
	history := s.run("history")
	if s.says(history, "enroll edge", "[2J only", "rollback 1"); strings.Contains(history, "\x1b") {
		t.Error("a message can steer the terminal")
	}
	for _, secret := range []string{"server/admin.json", "server/sluice.db", "edge/identity.json"} {
		if mode := must(os.Stat(s.Path(secret))).Mode(); mode != 0o600 {
			t.Errorf("%s has mode %v", secret, mode)
		}
	}
}

func TestEnrolment(t *testing.T) {
	s := newSite(t)
	s.serve()
	s.apply(sshFor("staff"))
	s.refused(s.Control, []string{"enroll", "egde"}, `did you mean "edge"?`)
	s.refused(s.edge, []string{"agent", "--state", "edge"}, "has not enrolled")
	join := func(state, token string) []string { return []string{"agent", "--state", state, "--join", token} }
	token := s.run("enroll", "edge")
	s.refused(s.edge, join("edge", token[:40]), "not a whole join token")
	s.refused(s.edge, join("edge", s.run("enroll", "edge", "--ttl", "1ns")), "expired")
	impostor := must(api.ParseJoinToken(token))
	impostor.Pin = strings.Repeat("0", len(impostor.Pin))
	s.refused(s.edge, join("edge", impostor.String()), "not from the authority")

	first := must(s.Spawn(t.Context(), s.edge, "edge", join("edge", token)...))
	s.await(lab.Settled(1))
	s.refused(s.core, join("other", token), "used already")
	s.refused(s.edge, join("edge", token), "another sluice process")
	s.refused(s.Control, []string{"enroll", "edge"}, "--replace")
	first.Kill()
	s.refused(s.edge, s.localArgs(s.edge, sshFor("staff")), "enrolled as edge")
	s.await(lab.Settled(0))
	must(s.Spawn(t.Context(), s.edge, "edge", join("edge", token)...)) // As a service file would, with the token still in it.
	s.await(lab.Settled(1))

	must(s.Spawn(t.Context(), s.office, "office", join("office", s.run("enroll", "edge", "--replace"))...))
	s.until("the replaced machine is turned away", func() bool { return strings.Contains(s.Log("edge"), "does not accept this token") })
	s.await(lab.Settled(1))
}

func TestAgentFallsBackFromAProgramThatCutsItOff(t *testing.T) {
	s := newSite(t)
	policy := zones + "  ctl: {subnets: 10.9.0.0/24}\ndevices: {edge: {class: firewall, bindings: {ctl: eth2}}}\n"
	s.serve()
	s.apply(policy)
	s.agent(s.edge)
	s.await(lab.Settled(1))
	// No rule can shut the server out, but answers to this address never come back.
	s.refused(s.Control, []string{"apply", s.write(policy + "nat: [{type: snat, source: fw, egress: ctl, to: 10.4.0.99}]"), "--yes", "--wait"}, "edge did not take its program", "cut the agent off")
	if rules := s.nft(s.edge, "list ruleset"); strings.Contains(rules, "snat") || s.status().Converged {
		t.Errorf("the program is still in force, or counts as confirmed:\n%s", rules)
	}

	// Once the answers do come back, applying the same policy again is enough.
	s.core.Route("10.0.0.1", "10.4.0.99/32")
	s.check(s.lab.Err())
	s.says(s.run("apply", "policy.yaml", "--yes", "--wait"), "Converged at revision 2")
}

func TestOlderStateOnEitherSide(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(22)
	s.start(sshFor("staff"))
	s.server.Kill()
	s.check(os.CopyFS(s.Path("copy"), os.DirFS(s.Path("server"))))
	s.serve()
	s.apply(sshFor("guest"), "--wait")

	// A server that has gone back in time must not take the fleet with it unasked.
	s.server.Kill()
	s.check(os.RemoveAll(s.Path("server")))
	s.check(os.Rename(s.Path("copy"), s.Path("server")))
	s.serve()
	s.await(func(st api.Status) bool {
		return strings.Contains(st.Devices[0].Error, "never issued") && strings.Contains(st.Devices[1].Error, "never issued")
	})
	s.open(s.office, "10.2.0.10", "10.4.0.10:22")
	s.apply(sshFor("staff"), "--wait")
	s.closed(s.office, "10.2.0.10", "10.4.0.10:22")

	// An agent whose state is torn leaves the kernel alone, and is sent its program again.
	s.agents["edge"].Kill()
	s.await(lab.Settled(1))
	floor := filepath.Join("edge", "floor.json")
	s.check(s.Write(floor, strings.Replace(string(must(os.ReadFile(s.Path(floor)))), `"reject"`, `"accept"`, 1)))
	changes := s.observe(s.edge)
	s.agent(s.edge)
	s.await(lab.Settled(2))
	if s.says(s.Log("edge"), "damaged"); changes() != (lab.Changes{}) {
		t.Error("damaged state changed the kernel")
	}

	s.agents["edge"].Kill()
	s.check(s.Write(floor, `{"format": 99}`))
	s.refused(s.edge, []string{"agent", "--state", "edge"}, "format 99", "upgrade")
}

func TestPlanWarnsOfWhatOnlyAnAbsentDeviceRefuses(t *testing.T) {
	s := newSite(t)
	s.serve()
	s.apply(denialOn("edge", "tcp/1002"))
	s.agent(s.edge)
	s.await(lab.Settled(1))
	s.says(s.run("plan", s.write(denialOn("core", "tcp/1002")), "--json"), "only core would refuse, and core is not enrolled", `"staged": false`)
}

func TestDemo(t *testing.T) {
	t.Parallel()
	temp := t.TempDir()
	cmd := (&lab.Fleet{Binary: binary}).Command(t.Context(), "demo")
	cmd.Env = append(cmd.Env, "TMPDIR="+temp, "SLUICE_LAB_OUTER=")
	out, err := cmd.CombinedOutput()
	for _, want := range []string{"Subnet move: 10.1.1.0/24", "held by the rollout", "0 rule, 0 chain and 0 set operations"} {
		if err != nil || !strings.Contains(string(out), want) {
			t.Fatalf("%v, or %q is missing:\n%s", err, want, out)
		}
	}
	if left := must(os.ReadDir(temp)); len(left) > 0 {
		t.Errorf("the demo left %v behind", left)
	}
}
