package main

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/policy"
)

func proposal(text string) api.Proposal {
	return api.Proposal{Files: []policy.File{{Name: "policy.yaml", Text: text}}}
}

func (s *site) postgres() *lab.Postgres {
	dir := must(os.MkdirTemp("", "sluice-pg-")) // The test's own directory has too long a name for a socket.
	s.t.Cleanup(func() { _ = os.RemoveAll(dir) })
	pg, err := lab.NewPostgres(s.t.Context(), dir)
	s.check(err)
	s.t.Cleanup(pg.Kill)
	s.check(pg.Start(s.t.Context()))
	return pg
}

func TestAcknowledgedWritesSurviveBeingKilled(t *testing.T) {
	for _, kind := range []string{"sqlite", "postgres"} {
		t.Run(kind, func(t *testing.T) {
			s, random := newSite(t), rand.New(rand.NewPCG(6, 0))
			var flags []string
			var pg *lab.Postgres
			if kind == "postgres" {
				pg = s.postgres()
				flags = []string{"--db", pg.URL("postgres")}
			}
			s.serve(flags...)
			client, token := s.httpClient(), s.admin().Token
			var acknowledged sync.Map
			for round := range 6 {
				var writers sync.WaitGroup
				first := make(chan struct{}, 2)
				for writer := range 2 {
					writers.Go(func() {
						for i := 0; ; i++ {
							var plan api.Plan
							text := fmt.Sprintf("%s# %d %d %d\n", sshFor([]string{"staff", "guest"}[i%2]), round, writer, i)
							status, body := s.call(client, token, http.MethodPost, serverAddress+"/v1/apply", proposal(text))
							if i == 0 {
								first <- struct{}{}
							}
							if status != http.StatusOK || json.Unmarshal([]byte(body), &plan) != nil {
								return
							}
							if _, twice := acknowledged.Swap(plan.Revision, text); twice {
								t.Errorf("revision %d was given out twice", plan.Revision)
							}
						}
					})
				}
				<-first
				time.Sleep(time.Duration(random.IntN(40_000)) * time.Microsecond) // This picks the moment.
				if pg != nil && round%2 == 1 {
					pg.Kill()
				}
				s.server.Kill()
				writers.Wait()
				if pg != nil && round%2 == 1 {
					s.check(pg.Start(t.Context()))
				}
				s.serve(flags...)
			}
			checked := 0
			for revision, text := range acknowledged.Range {
				var stored api.Export
				_, body := s.call(client, token, http.MethodGet, fmt.Sprint(serverAddress, "/v1/policy?revision=", revision), nil)
				if checked++; json.Unmarshal([]byte(body), &stored) != nil || len(stored.Files) != 1 || stored.Files[0].Text != text {
					t.Errorf("revision %d was acknowledged, and is now %s", revision, body)
				}
			}
			if events := ask[api.History](s, "history").Events; checked < 6 || len(events) != s.status().Revision {
				t.Errorf("%d revisions were acknowledged, and the history has %d for %d", checked, len(events), s.status().Revision)
			}
		})
	}
}

func TestBackupAndRestore(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(22)
	s.start(sshFor("staff"))
	s.run("tokens", "create", "ci", "--role", "apply", "--ttl", "7d", "--output", "ci.json")
	s.refused(s.Control, []string{"backup", "fleet.backup", "--context", "ci.json"}, "needs admin")
	s.check(os.Symlink("ci.json", s.Path("link")))
	s.refused(s.Control, []string{"backup", "link"}, "name a plain file")
	s.refused(s.Control, []string{"tokens", "create", "other", "--output", "link"}, "name a plain file")
	s.run("backup", "fleet.backup")
	s.apply(sshFor("guest"), "--wait", "--context", "ci.json")
	s.run("block", "10.1.0.11")
	changes := s.observe(s.edge)
	lose := func() {
		s.server.Kill()
		s.check(os.RemoveAll(s.Path("server")))
	}

	// An empty server at the same address is a stranger to the agents.
	lose()
	s.serve()
	s.apply(sshFor("staff"))
	s.until("edge has turned the new server down", func() bool { return strings.Contains(s.Log("edge"), "unknown authority") })
	s.server.Kill()
	serve := []string{"serve", "--data", "server", "--listen", serverAddress, "--asn-source", "asn.csv", "--resolver", "127.0.0.1", "--restore"}
	s.refused(s.Control, append(serve, "fleet.backup"), "in use already")
	lose()
	s.refused(s.Control, append(serve, "policy.yaml"), `not a file that "sluice backup" wrote`)

	s.serve("--restore", "fleet.backup")
	s.await(func(st api.Status) bool {
		return strings.Contains(st.Devices[0].Error, "never issued") && strings.Contains(st.Devices[1].Error, "never issued")
	})
	s.until("both devices have shown their block", func() bool {
		blocks := ask[api.BlockList](s, "blocks").Blocks
		return len(blocks) == 1 && len(blocks[0].Devices) == 2 && len(blocks[0].WaitingFor) == 0
	})
	if s.open(s.office, "10.2.0.10", "10.4.0.10:22"); changes().Structural() != 0 {
		t.Error("an empty or a restored server has changed the rules")
	}
	s.apply(sshFor("staff"), "--wait", "--context", "ci.json")
	s.open(s.office, "10.1.0.10", "10.4.0.10:22")
	s.closed(s.office, "10.1.0.11", "10.4.0.10:22")
	s.closed(s.office, "10.2.0.10", "10.4.0.10:22")
	for _, secret := range []string{"ci.json", "fleet.backup"} {
		if mode := must(os.Stat(s.Path(secret))).Mode(); mode != 0o600 {
			t.Errorf("%s has mode %v", secret, mode)
		}
	}
}

func TestReplicas(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(22)
	pg := s.postgres()
	s.serve("--db", pg.URL("postgres"))
	s.apply(sshFor("staff"))
	s.agent(s.edge) // Its token names only the first replica.
	s.await(lab.Settled(1))

	const secondAddress = "10.9.0.10:7444"
	first, client, token := s.server, s.httpClient(), s.admin().Token
	second := must(s.Spawn(t.Context(), s.Control, "second", "serve", "--data", "second", "--listen", secondAddress, "--db", pg.URL("postgres"), "--asn-source", "asn.csv", "--resolver", "127.0.0.1"))
	s.until("the second replica is ready", func() bool { return strings.Contains(s.Log("second"), "msg=serving") })
	s.check(os.Rename(s.Path("second", "admin.json"), s.Context()))
	readiness := func(address, want string) {
		t.Helper()
		s.until(address+" says "+want, func() bool {
			_, body := s.call(client, "", http.MethodGet, address+"/readyz", nil)
			return strings.Contains(body, want)
		})
	}
	readiness(secondAddress, `"issuer":false`)
	allow := func(zone, open, closed string) {
		t.Helper()
		s.apply(sshFor(zone), "--wait")
		s.open(s.office, open, "10.4.0.10:22")
		s.closed(s.office, closed, "10.4.0.10:22")
	}

	// An agent and the operator are served by the replica that does not issue.
	s.agents["core"] = must(s.Agent(t.Context(), s.core, "--server", secondAddress))
	s.await(lab.Settled(2))
	allow("guest", "10.2.0.10", "10.1.0.10")

	// The issuer freezes. What it is asked meanwhile, it must not decide by itself when it wakes.
	s.call(client, token, http.MethodGet, serverAddress+"/healthz", nil)
	first.Signal(syscall.SIGSTOP)
	late := make(chan string)
	go func() {
		stale := proposal(sshFor("guest") + "# Late.\n")
		stale.IfRevision = new(2)
		status, body := s.call(client, token, http.MethodPost, serverAddress+"/v1/apply", stale)
		late <- fmt.Sprint(status, body)
	}()
	readiness(secondAddress, `"issuer":true`)
	s.apply(sshFor("staff"))
	first.Signal(syscall.SIGCONT)
	if answer := <-late; strings.HasPrefix(answer, "200") {
		t.Errorf("the deposed replica answered %s", answer)
	}
	readiness(serverAddress, `"issuer":false`)
	if st := s.await(lab.Settled(2)); st.Revision != 3 || s.run("export") != sshFor("staff") {
		t.Errorf("after the takeover the fleet is %+v", st)
	}

	// Without its database nothing changes, and nothing is lost.
	pg.Kill()
	readiness(secondAddress, "no replica is issuing")
	s.open(s.office, "10.1.0.10", "10.4.0.10:22")
	s.check(pg.Start(t.Context()))
	readiness(secondAddress, `"ok":true`)

	// Only the replica that edge learnt of from its program is left.
	first.Signal(syscall.SIGTERM)
	s.check(first.Wait())
	readiness(secondAddress, `"issuer":true`)
	allow("guest", "10.2.0.10", "10.1.0.10")

	// The context's first address is dead.
	second.Kill()
	s.check(os.Rename(s.Context(), s.Path("both.json")))
	s.serve("--db", pg.URL("postgres"))
	s.says(s.run("history", "--context", "both.json"), "admin@"+secondAddress)
	if strings.Contains(s.Log("second"), "DATA RACE") {
		t.Error(s.Log("second"))
	}
}
