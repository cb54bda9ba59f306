package main

import (
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"sluice/internal/api"
	"sluice/internal/lab"
)

const forgeFleet = zones + firewalls + `  servers: {class: host, addresses: [10.4.0.10, "2001:db8:4::10"], modules: [forge, wiki]}
modules:
  forge:
    containers: {app: {publish: ["3000", "2222:22"]}}
    listens: [{port: 3000, source: staff}, {port: 2222, source: staff}]
  wiki:
    containers: {web: {publish: "8080:80"}, db: {publish: "9090:80"}}
    listens: {port: 8080, source: staff}
policies:
  - {source: all, dest: all, action: reject}
`

// forgeSite has listeners where the modules' containers would be, as a runtime's proxy has.
func forgeSite(t *testing.T) *site {
	s := newSite(t)
	s.start(forgeFleet)
	s.agent(s.servers)
	s.await(lab.Settled(3))
	s.servers.Answer(3000, 2222, 8080, 9090)
	return s
}

func (s *site) set(args ...string) string {
	s.t.Helper()
	return s.run(append(append([]string{"settings", "set", "servers"}, args...), "--wait")...)
}

func (s *site) module(name string) api.Module {
	modules := ask[api.Modules](s, "modules", "show", "servers").Modules
	return modules[slices.IndexFunc(modules, func(m api.Module) bool { return m.Name == name })]
}

const (
	staffer = "10.1.0.10"
	guest   = "10.2.0.10"
)

func TestABadSettingIsRefusedAndNotStored(t *testing.T) {
	s := forgeSite(t)
	s.servers.Answer(22)
	s.apply(forgeFleet + "tests: {source: guest, dest: srv, service: tcp/3000, expect: deny}\n")
	s.until("the listener is reported", func() bool { return strings.Contains(s.run("adoption", "servers"), "tcp/22 ") })
	revision := s.status().Revision
	for args, saying := range map[string][]string{
		"servers forge ports 2200=222":          {"ports 2200=222 of module forge on servers", "3000:3000/tcp, 2222:22/tcp"},
		"servers wiki ports 80=81":              {"ports 80=81 of module wiki on servers", "8080:80/tcp, 9090:80/tcp"},
		"servers forge ports 2222=8080":         {"module forge on servers", "tcp/8080 is taken by 8080:80/tcp of module wiki"},
		"servers forge ports 2222=3000":         {"tcp/3000 is taken by 3000:3000/tcp of module forge"},
		"servers forge ports 2222=22":           {"2222:22/tcp=22 of module forge on servers", "holds tcp/22 on servers"},
		"servers forge ports 2222=70000":        {"not a port to move to"},
		"servers forge ports 2222=222 22=223":   {"set twice"},
		"servers forge expose 2222=staf":        {`did you mean "staff"`},
		"servers forge expose 3000=staff,guest": {"expose 3000=staff,guest of module forge on servers", "this test expects deny"},
		"edge forge ports 2222=222":             {"edge does not run module forge"},
		"servers froge ports 2222=222":          {`did you mean "forge"`},
	} {
		s.refused(s.Control, append([]string{"settings", "set"}, strings.Fields(args)...), saying...)
	}
	s.refused(s.Control, []string{"settings", "unset", "servers", "forge"}, "no such stored setting")
	s.refused(s.Control, []string{"apply", s.write(strings.Replace(forgeFleet, "[forge, wiki]", "{forge: {ports: {2222: 22}}}", 1)), "--yes"}, "policy.yaml:", "holds tcp/22")
	if now := s.status().Revision; now != revision || len(ask[api.Settings](s, "settings", "list").Settings) > 0 {
		t.Errorf("refusals took the revision from %d to %d, or were stored", revision, now)
	}
}

func TestSettingsArePartOfEachRevision(t *testing.T) {
	s := forgeSite(t)
	s.open(s.office, staffer, "10.4.0.10:2222")
	s.set("forge", "ports", "22=222")
	s.set("forge", "expose", "3000=guest")
	s.servers.Answer(222)
	moved := s.status().Revision
	isMoved := func() {
		t.Helper()
		s.open(s.office, staffer, "10.4.0.10:222")
		s.open(s.office, "2001:db8:1::10", "[2001:db8:4::10]:222")
		s.open(s.office, guest, "10.4.0.10:3000")
		s.closed(s.office, staffer, "10.4.0.10:3000")
		s.closed(s.office, staffer, "10.4.0.10:2222")
		s.closed(s.office, guest, "10.4.0.10:222")
		s.closed(s.office, staffer, "10.4.0.11:222")
		s.closed(s.office, staffer, "10.4.0.10:9090")
	}
	isMoved()
	s.says(s.set("forge", "ports", "2222:22=222"), "No change")

	s.server.Kill()
	s.serve()
	s.apply(forgeFleet+"# edited\n", "--wait")
	isMoved()

	// The policy takes one key over, and leaves the other.
	s.says(s.apply(strings.Replace(forgeFleet, "[forge, wiki]", "{forge: {ports: {2222: 223}}}", 1), "--wait"), "No longer stored: the setting ports 2222:22/tcp=222")
	if m := s.module("forge"); !slices.Equal(m.Publish, []string{"3000:3000/tcp", "223:22/tcp"}) || !slices.Equal(m.Ports[0].Sources, []string{"guest"}) {
		t.Errorf("the module is %+v", m)
	}
	s.closed(s.office, staffer, "10.4.0.10:222")

	s.run("rollback", strconv.Itoa(moved), "--wait")
	isMoved()
	s.run("settings", "unset", "servers", "forge", "--wait")
	s.open(s.office, staffer, "10.4.0.10:2222")
	s.closed(s.office, staffer, "10.4.0.10:222")
	s.says(s.run("history"), "settings set servers forge ports 22=222", "settings unset servers forge")
}

func TestAnUnusableSettingDegradesOnlyItsModule(t *testing.T) {
	s := forgeSite(t)
	s.set("forge", "ports", "2222=222")
	s.servers.Answer(222, 2200, 5432, 80)

	// The mapping goes, and forge and wiki both gain a source, and a rule is added.
	next := strings.NewReplacer(`"2222:22"`, `"2200:22"`, "{port: 2222, source: staff}", "{port: 22, source: staff}",
		"3000, source: staff", "3000, source: [staff, guest]", "8080, source: staff", "8080, source: [staff, guest]").Replace(forgeFleet) +
		"rules: {action: accept, source: staff, dest: srv, service: postgres}\n"
	const mend = "sluice settings unset servers forge ports 2222:22/tcp"
	named := []string{"ports 2222:22/tcp=222 of module forge on servers", mend}
	s.says(s.run("plan", s.write(next)), named...)
	s.apply(next, "--wait")
	degraded := func() {
		t.Helper()
		s.says(s.run("status"), append(named, "degraded: forge")...)
		s.says(s.run("modules", "show", "servers"), named...)
		s.open(s.office, staffer, "10.4.0.10:5432")
		s.open(s.office, guest, "10.4.0.10:8080")
		s.open(s.office, staffer, "10.4.0.10:3000")
		s.closed(s.office, guest, "10.4.0.10:3000")
		s.closed(s.office, staffer, "10.4.0.10:222")
		s.closed(s.office, staffer, "10.4.0.10:2200")
	}
	degraded()
	if forge, wiki := s.module("forge"), s.module("wiki"); forge.State != api.ModuleDegraded || wiki.State != api.ModuleOK {
		t.Errorf("forge is %s and wiki %s", forge.State, wiki.State)
	}

	// It stays so over a restart and another revision.
	s.server.Kill()
	s.serve()
	s.apply(next+"# edited\n", "--wait")
	degraded()

	s.run(append(strings.Fields(mend)[1:], "--wait")...)
	s.open(s.office, staffer, "10.4.0.10:2200")
	s.open(s.office, guest, "10.4.0.10:3000")
}

// Edge lets guests through to port 222 and the machine refuses them. Then the machine's own port moves
// there, open to guests, and edge is to refuse them.
func TestAPortMoveIsStaged(t *testing.T) {
	s := forgeSite(t)
	before := forgeFleet + "rules: {action: accept, source: guest, dest: srv, service: tcp/222, devices: [edge, core]}\n"
	after := strings.Replace(forgeFleet, "[forge, wiki]", "{forge: {ports: {2222: 222}, expose: {2222: [staff, guest]}}}", 1) +
		"rules: {action: drop, source: guest, dest: srv, service: tcp/222, devices: edge}\n---\n" +
		"rules: {action: accept, source: guest, dest: srv, service: tcp/222, devices: core}\n"
	s.apply(before, "--wait")
	s.agents["edge"].Signal(syscall.SIGSTOP)
	s.agents["servers"].Signal(syscall.SIGSTOP) // So that it has not reported the listener by then.
	s.servers.Answer(222)
	w := &watch{s: s}
	w.add("guest", s.office, guest, "10.4.0.10:222")
	w.add("web", s.office, staffer, "10.4.0.10:3000")
	s.open(s.office, staffer, "10.4.0.10:3000")
	w.take()
	s.says(s.apply(after), "Staged rollout")
	s.agents["servers"].Signal(syscall.SIGCONT)
	s.await(lab.Only("edge"))
	w.expect("as the machine confirms", "web", "guest")
	w.expect("while edge lags", "web", "guest")
	s.agents["edge"].Signal(syscall.SIGCONT)
	s.await(lab.Settled(3))
	w.expect("as edge catches up", "web", "guest")
	s.open(s.office, staffer, "10.4.0.10:222")
}
