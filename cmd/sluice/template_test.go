package main

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"sluice/internal/api"
	"sluice/internal/lab"
)

var machines = flag.Int("machines", 8, "how many agents enrol from one template, up to 250")

// webAndDB has web machines send to some ports, and db take some from them.
func webAndDB(sent, taken string) string {
	return fmt.Sprintf(`
zones: {lan: {subnets: 10.9.0.0/16}}
groups: {web: {type: devices, members: role=web}}
devices:
  db: {class: host, addresses: 10.9.0.20}
  web-*: {class: host, addresses: 10.9.1.0/24, labels: {role: web}, ephemeral: 3s}
rules:
  - {action: accept, source: fw, dest: "lan:10.9.0.20", service: [%s], devices: role=web}
  - {action: accept, source: "lan:+web", dest: fw, service: [%s], devices: db}
policies: [{source: all, dest: all, action: reject}]
`, sent, taken)
}

func TestMachinesOfATemplateComeAndGo(t *testing.T) {
	t.Parallel()
	l := lab.New()
	s := &site{Fleet: &lab.Fleet{Binary: binary, Dir: t.TempDir(), Control: l.Node("control")}, t: t, lab: l, agents: map[string]*lab.Process{}}
	t.Cleanup(l.Close)
	hub, db := l.Node("hub"), l.Node("db")
	l.Link(s.Control.Port("eth0", "10.9.0.10/16"), hub.Port("eth0"))
	l.Share(hub, "eth0", db.Port("eth0", "10.9.0.20/16"))
	db.Answer(1001, 1002, 1003)
	web := make([]*lab.Node, *machines+1)
	for i := range web {
		web[i] = l.Node(fmt.Sprintf("web-%03d", i))
		l.Share(hub, "eth0", web[i].Port("eth0", fmt.Sprintf("10.9.1.%d/16", i+1), fmt.Sprintf("10.9.2.%d/16", i+1)))
	}
	s.check(l.Err())
	stranger, web := web[*machines], web[:*machines]
	doomed, survivors := web[:(*machines+9)/10+1], web[(*machines+9)/10+1:]
	start := time.Now()
	lap := func(what string) {
		t.Logf("%s: %v", what, time.Since(start).Round(time.Millisecond))
		start = time.Now()
	}

	s.serve()
	s.apply(webAndDB("tcp/1001, tcp/1002", "tcp/1001"))
	s.agent(db)
	before, onDB := s.await(lab.Settled(1)), s.observe(db)
	s.check(s.Write("token", s.run("enroll", "web-*", "--uses", fmt.Sprint(*machines), "--ttl", "1d")))
	join := func(n *lab.Node) []string {
		return []string{"agent", "--state", n.Name, "--join-file", "token", "--name", n.Name}
	}
	lap("setting up")
	for _, n := range web {
		s.agents[n.Name] = must(s.Spawn(t.Context(), n, n.Name, join(n)...))
	}
	after := s.await(lab.Settled(1 + len(web)))
	lap(fmt.Sprint(len(web), " machines enrol and converge"))
	s.refused(stranger, join(stranger), "have been used")
	for _, n := range web {
		s.open(n, "", "10.9.0.20:1001")
	}
	s.closed(stranger, "", "10.9.0.20:1001")
	s.closed(web[0], "10.9.2.1", "10.9.0.20:1001") // It reports this address too, but the policy's bounds leave it out.
	if changes := onDB(); changes.Structural() != 0 || after.Generation != before.Generation {
		t.Errorf("new machines did %+v on db, and took the generation from %d to %d", changes, before.Generation, after.Generation)
	}

	lap("probing")
	s.run("block", "203.0.113.7")
	s.until("the block is confirmed", func() bool { return len(ask[api.BlockList](s, "blocks").Blocks[0].WaitingFor) == 0 })
	lap("a block is made, and listed as confirmed by all")

	// The denial of port 1002 moves from db to the web machines, some of which hang and then die.
	for _, n := range doomed {
		s.agents[n.Name].Signal(syscall.SIGSTOP)
	}
	s.apply(webAndDB("tcp/1001", "tcp/1001, tcp/1002"))
	s.await(func(st api.Status) bool {
		return st.Devices[0].Phase == "holding" && len(st.Devices[0].HeldFor) <= len(doomed) && len(st.WaitingFor) <= len(doomed)
	})
	lap("the survivors close")
	for _, n := range doomed {
		s.closed(n, "", "10.9.0.20:1002")
	}
	s.says(s.run("devices", "retire", doomed[0].Name), "Retired web-000.")
	lap("probing")
	for _, n := range doomed {
		s.agents[n.Name].Kill()
	}
	s.await(func(st api.Status) bool {
		return lab.Settled(1+len(survivors))(st) && len(st.Devices) == 1+len(survivors)
	})
	lap(fmt.Sprint(len(doomed), " machines die and retire, and the fleet converges"))

	plan := ask[api.Plan](s, "apply", s.write(webAndDB("tcp/1002, tcp/1003", "tcp/1003")), "--yes", "--wait")
	lap("a later staged rollout")
	if !plan.Staged || len(plan.Offline) > 0 || slices.Contains(plan.Phases[1].WaitsFor, doomed[1].Name) {
		t.Errorf("the later rollout was %+v", plan.Phases)
	}
	for _, n := range survivors {
		s.open(n, "", "10.9.0.20:1003")
	}
	list := s.run("devices", "list") + s.run("groups", "show", "web", "--members")
	if s.says(list, fmt.Sprintf("Template web-* has %d machines.", len(survivors)), "role=web"); strings.Contains(list, "10.9.1.1-") {
		t.Errorf("the dead are still members:\n%s", list)
	}
	s.says(strings.Join(strings.Fields(s.run("history")), " "), "server retire web-001 silent for 3s", "admin retire web-000")
}
