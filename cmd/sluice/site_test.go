package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"sluice/internal/api"
	"sluice/internal/lab"
)

// site is the network of most tests, in both families:
//
//	internet ─eth0 [edge] eth2──eth0 [core] eth1─ servers
//	                eth1              eth2
//	               office            control
type site struct {
	*lab.Fleet
	t                                     *testing.T
	lab                                   *lab.Lab
	edge, core, office, servers, internet *lab.Node
	server                                *lab.Process
	agents                                map[string]*lab.Process
}

const (
	serverAddress = "10.9.0.10:7443"
	public        = "198.51.100.1"

	firewalls = `
devices:
  edge: {class: firewall, bindings: {net: eth0, staff: eth1, guest: eth1}, transit: eth2}
  core: {class: firewall, bindings: {srv: eth1}, transit: eth0}
`
	zones = `
zones:
  net: {default: true}
  staff: {subnets: [10.1.0.0/24, 10.1.1.0/24, "2001:db8:1::/64"]}
  guest: {subnets: [10.2.0.0/24]}
  srv: {subnets: [10.4.0.0/24, "2001:db8:4::/64"]}
`
)

func newSite(t *testing.T) *site {
	t.Parallel()
	l := lab.New()
	s := &site{Fleet: &lab.Fleet{Binary: binary, Dir: t.TempDir()}, t: t, lab: l, agents: map[string]*lab.Process{}}
	t.Cleanup(func() {
		l.Close()
		for _, name := range []string{"server", "edge", "core", "office", "servers"} {
			if log := s.Log(name); t.Failed() && log != "" || strings.Contains(log, "DATA RACE") {
				t.Errorf("log of %s:\n%s", name, log[max(0, len(log)-4000):])
			}
		}
	})
	s.edge, s.core, s.Control = l.Node("edge").Forward(), l.Node("core").Forward(), l.Node("control")
	s.office, s.servers, s.internet = l.Node("office"), l.Node("servers"), l.Node("internet")
	l.Link(s.edge.Port("eth0", public+"/24", "2001:db8:ff::1/64"),
		s.internet.Port("eth0", "198.51.100.2/24", "203.0.113.10/32", "203.0.113.20/32", "203.0.113.200/32", "2001:db8:ff::2/64"))
	l.Link(s.edge.Port("eth1", "10.1.0.1/24", "10.1.1.1/24", "10.2.0.1/24", "2001:db8:1::1/64"),
		s.office.Port("eth0", "10.1.1.10/24", "10.1.0.10/24", "10.1.0.11/24", "10.2.0.10/24", "2001:db8:1::10/64"))
	l.Link(s.edge.Port("eth2", "10.0.0.1/30", "fd00::1/64"), s.core.Port("eth0", "10.0.0.2/30", "fd00::2/64"))
	l.Link(s.core.Port("eth1", "10.4.0.1/24", "10.5.0.1/24", "2001:db8:4::1/64"),
		s.servers.Port("eth0", "10.4.0.10/24", "10.4.0.11/24", "10.5.0.10/24", "2001:db8:4::10/64"))
	l.Link(s.core.Port("eth2", "10.9.0.1/24"), s.Control.Port("eth0", "10.9.0.10/24"))
	s.edge.Route("198.51.100.2").Route("10.0.0.2", "10.4.0.0/15", "10.9.0.0/24").Route("fd00::2", "2001:db8:4::/64")
	s.core.Route("10.0.0.1").Route("fd00::1")
	s.office.Route("10.1.1.1").Route("2001:db8:1::1")
	s.servers.Route("10.4.0.1").Route("2001:db8:4::1")
	s.internet.Route(public).Route("2001:db8:ff::1")
	s.Control.Route("10.9.0.1")
	s.check(l.Err())
	return s
}

func (s *site) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// run runs an operator's command, which must succeed.
func (s *site) run(args ...string) string {
	s.t.Helper()
	out, err := s.Run(s.t.Context(), args...)
	s.check(err)
	return out
}

// refused runs a command on a node, which must exit with status 1 and say all of the given things.
func (s *site) refused(n *lab.Node, args []string, saying ...string) {
	s.t.Helper()
	_, err := s.RunOn(s.t.Context(), n, args...)
	s.says(fmt.Sprint(err), append(saying, "exit status 1")...)
}

func (s *site) says(text string, parts ...string) {
	s.t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			s.t.Fatalf("%q is missing from:\n%s", part, text)
		}
	}
}

func ask[T any](s *site, args ...string) (out T) {
	s.t.Helper()
	s.check(json.Unmarshal([]byte(s.run(append(args, "--json")...)), &out))
	return out
}

func (s *site) write(policy string) string {
	s.t.Helper()
	s.check(s.Write("policy.yaml", policy))
	return "policy.yaml"
}

func (s *site) apply(policy string, flags ...string) string {
	s.t.Helper()
	return s.run(append([]string{"apply", s.write(policy), "--yes"}, flags...)...)
}

func (s *site) localArgs(n *lab.Node, policy string, flags ...string) []string {
	return append([]string{"apply", s.write(policy), "--local", "--device", n.Name, "--state", n.Name, "--yes"}, flags...)
}

func (s *site) applyLocal(n *lab.Node, policy string, flags ...string) string {
	s.t.Helper()
	out, err := s.RunOn(s.t.Context(), n, s.localArgs(n, policy, flags...)...)
	s.check(err)
	return out
}

// serve starts the server. Its default sources are replaced, so that no test can reach for a real one.
func (s *site) serve(flags ...string) {
	s.t.Helper()
	var err error
	s.server, err = s.Serve(s.t.Context(), append([]string{"--listen", serverAddress, "--asn-source", "asn.csv", "--resolver", "127.0.0.1"}, flags...)...)
	s.check(err)
}

func (s *site) agent(nodes ...*lab.Node) {
	s.t.Helper()
	for _, n := range nodes {
		p, err := s.Agent(s.t.Context(), n)
		s.check(err)
		s.agents[n.Name] = p
	}
}

// start brings up a server with a policy, and agents on both firewalls.
func (s *site) start(policy string) {
	s.t.Helper()
	s.serve()
	s.apply(policy)
	s.agent(s.edge, s.core)
	s.await(lab.Settled(2))
}

func (s *site) await(condition func(api.Status) bool) api.Status {
	s.t.Helper()
	status, err := s.Await(s.t.Context(), condition)
	s.check(err)
	return status
}

func (s *site) status() api.Status { return ask[api.Status](s, "status") }

func (s *site) until(what string, condition func() bool) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), 90*time.Second)
	defer cancel()
	if lab.Until(ctx, condition) != nil {
		s.t.Fatalf("gave up waiting until %s", what)
	}
}

func (s *site) nft(n *lab.Node, args ...string) string {
	s.t.Helper()
	var out bytes.Buffer
	cmd := exec.CommandContext(s.t.Context(), "nft", args...)
	cmd.Stdout, cmd.Stderr = &out, &out
	if err := n.Run(cmd); err != nil {
		s.t.Fatalf("nft %v: %v\n%s", args, err, &out)
	}
	return out.String()
}

func (s *site) observe(n *lab.Node) func() lab.Changes {
	observer, err := n.Observe()
	s.check(err)
	return func() lab.Changes {
		s.t.Helper()
		changes, err := observer.Take()
		s.check(err)
		return changes
	}
}

func reaches(n *lab.Node, from, to string) bool {
	_, err := n.Probe(from, to)
	return err == nil
}

// open waits until a flow passes. It may take a second try while neighbours are being discovered.
func (s *site) open(n *lab.Node, from, to string) (answer string) {
	s.t.Helper()
	s.until(from+" reaches "+to, func() bool {
		var err error
		answer, err = n.Probe(from, to)
		return err == nil
	})
	return answer
}

func (s *site) closed(n *lab.Node, from, to string) {
	s.t.Helper()
	if reaches(n, from, to) {
		s.t.Fatalf("%s reaches %s", from, to)
	}
}

// watch is a set of flows that are probed without pause.
type watch struct {
	s       *site
	names   []string
	probers []*lab.Prober
}

func (w *watch) add(name string, n *lab.Node, from, to string) {
	w.names, w.probers = append(w.names, name), append(w.probers, n.Keep(from, to))
}

func (w *watch) take() map[string]lab.Tally {
	tallies := map[string]lab.Tally{}
	for i, t := range lab.Take(w.probers...) {
		sum := tallies[w.names[i]]
		if sum.Answers == nil {
			sum.Answers = map[string]int{}
		}
		sum.Failed += t.Failed
		for answer, n := range t.Answers {
			sum.Answers[answer] += n
		}
		tallies[w.names[i]] = sum
	}
	return tallies
}

// expect checks every probe since the last call. Flows that neither list names may have done either.
func (w *watch) expect(when, open, closed string) {
	w.s.t.Helper()
	tallies := w.take()
	for name := range strings.FieldsSeq(open) {
		if t := tallies[name]; t.Failed > 0 || t.Passed() == 0 {
			w.s.t.Errorf("%s: %q must be open, but %d probes failed and %d passed", when, name, t.Failed, t.Passed())
		}
	}
	for name := range strings.FieldsSeq(closed) {
		if t := tallies[name]; t.Passed() > 0 || t.Failed == 0 {
			w.s.t.Errorf("%s: %q must be closed, but %d probes passed and %d failed", when, name, t.Passed(), t.Failed)
		}
	}
}
