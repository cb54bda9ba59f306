package main

import (
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"sluice/internal/lab"
)

// host is a site whose servers node is a machine in use. A neighbour shares its link, so that what
// the machine itself does can be told from what the firewalls on the way do.
type host struct {
	*site
	neighbour *lab.Node
}

// client is where a probe starts, and the machine's address in that family.
type client struct {
	node     *lab.Node
	from, to string
}

func newHost(t *testing.T) (h *host, staff, guest, friend, stranger []client) {
	if !lab.CanBoot() {
		t.Skip("needs root")
	}
	s := newSite(t)
	h = &host{s, s.lab.Node("neighbour")}
	s.servers.Boot()
	s.lab.Share(s.core, "eth1", h.neighbour.Port("eth0", "10.4.0.50/24", "10.4.0.51/24", "2001:db8:4::50/64", "2001:db8:4::51/64"))
	s.check(s.lab.Err())
	const v4, v6 = "10.4.0.10", "[2001:db8:4::10]"
	return h, []client{{s.office, "10.1.0.10", v4}, {s.office, "2001:db8:1::10", v6}}, []client{{s.office, "10.2.0.10", v4}},
		[]client{{h.neighbour, "10.4.0.50", v4}, {h.neighbour, "2001:db8:4::50", v6}},
		[]client{{h.neighbour, "10.4.0.51", v4}, {h.neighbour, "2001:db8:4::51", v6}}
}

func (h *host) sh(script string) string {
	h.t.Helper()
	out, err := h.servers.Shell(h.t.Context(), script)
	h.check(err)
	return out
}

// answers waits until each client is given an answer on a port.
func (h *host) answers(port int, want string, groups ...[]client) {
	h.t.Helper()
	for _, clients := range groups {
		for _, c := range clients {
			h.until(fmt.Sprintf("%s is told %q on port %d", c.from, want, port), func() bool {
				answer, _ := c.node.Probe(c.from, fmt.Sprintf("%s:%d", c.to, port))
				return strings.HasPrefix(answer, want)
			})
		}
	}
}

// shut checks that no client reaches any of some ports.
func (h *host) shut(ports []int, groups ...[]client) {
	h.t.Helper()
	var probes sync.WaitGroup
	var leaks sync.Map
	for _, port := range ports {
		for _, clients := range groups {
			for _, c := range clients {
				probes.Go(func() {
					if reaches(c.node, c.from, fmt.Sprintf("%s:%d", c.to, port)) {
						leaks.Store(fmt.Sprintf("%s reaches port %d", c.from, port), nil)
					}
				})
			}
		}
	}
	probes.Wait()
	for leak := range leaks.Range {
		h.t.Error(leak)
	}
}

func (h *host) set(key, value string) {
	h.t.Helper()
	h.run("settings", "set", "servers", "forge", key, value)
	h.await(lab.Settled(3))
}

// hostPolicy has a forge that staff and a friend may reach, and a vault with the same inner port that nobody may.
func hostPolicy(mode string) string {
	return zones + firewalls + `
  servers: {class: host, mode: ` + mode + `, addresses: [10.4.0.10, "2001:db8:4::10"], modules: {forge: {}, vault: {}}}
modules:
  forge:
    containers: {app: {publish: ["3000", "2222:22", "7001:7", "7002:7"]}}
    listens:
      - {port: 3000, source: staff}
      - {port: 7001, source: srv}
      - {port: 7002, source: srv}
      - {port: 2222, source: [staff, "srv:10.4.0.50", "srv:2001:db8:4::50"]}
  vault:
    containers: {app: {publish: "2200:22"}}
rules:
  - {action: accept, source: srv, dest: net, service: tcp/80}
`
}

// project writes a Compose project whose container tells each client the project's name and its own port, and echoes on port 7.
func (h *host) project(name, ports, network string) {
	h.check(h.servers.WriteFile("/var/srv/"+name+"/compose.yaml", fmt.Sprintf(`
services:
  app:
    image: %s
    command: [sh, -c, "nc -ll -p 7 -e busybox cat & nc -ll -p 3000 -e echo %[2]s 3000 & nc -ll -p 22 -e echo %[2]s 22"]
    stop_signal: SIGKILL
    ports: %s
networks: {default: %s}
`, lab.Image, name, ports, network), 0o644))
}

func (h *host) startWithHook(policy string) {
	h.t.Helper()
	hook := h.Path("hook")
	h.check(os.WriteFile(hook, []byte("#!/bin/sh\ncd /var/srv/\"$1\" && exec docker compose -f compose.yaml -f \"$2\" up -d\n"), 0o700))
	h.start(policy)
	p, err := h.Agent(h.t.Context(), h.servers, "--hook", hook)
	h.check(err)
	h.agents["servers"] = p
	h.await(lab.Settled(3))
}

// revokingCuts checks that closing one of two mappings to the same inner port cuts only its own connections.
// The clients are the machine's neighbours, so that no firewall on the way can do it instead.
func (h *host) revokingCuts(clients []client) {
	h.t.Helper()
	echoes := func(conn net.Conn, patience time.Duration) bool {
		_ = conn.SetDeadline(time.Now().Add(patience))
		_, _ = conn.Write([]byte{1}) // The read shows any failure.
		_, err := conn.Read(make([]byte, 1))
		return err == nil
	}
	conns := map[net.Conn]int{}
	for _, c := range clients {
		for _, port := range []int{7001, 7002} {
			conn, err := c.node.Dial(h.t.Context(), c.from, fmt.Sprintf("%s:%d", c.to, port))
			h.check(err)
			defer func() { _ = conn.Close() }()
			if conns[conn] = port; !echoes(conn, time.Minute) {
				h.t.Fatalf("no echo from %s", conn.RemoteAddr())
			}
		}
	}
	h.set("expose", "7001=none")
	for conn, port := range conns {
		if port == 7001 && echoes(conn, 500*time.Millisecond) || port == 7002 && !echoes(conn, time.Minute) {
			h.t.Errorf("after 7001 was closed, the connection to %s is not as it should be", conn.RemoteAddr())
		}
	}
}

// Here IPv4 is translated, and IPv6 ends at Docker's proxy.
func TestAPortMovesOnAMachineInUse(t *testing.T) {
	h, staff, guest, friend, stranger := newHost(t)
	h.internet.Answer(80)
	h.servers.Answer(22)
	old := h.sh("busybox nc -ll -p 222 -e echo old >/dev/null 2>&1 & echo $!")
	h.sh("ufw allow 22/tcp; ufw allow 2222/tcp; ufw allow 2200/tcp; ufw --force enable")
	h.check(h.servers.StartDocker(t.Context(), ""))
	h.project("forge", `["3000:3000", "2222:22"]`, "{}")
	h.project("vault", `["2200:22"]`, "{}")
	h.sh("docker run -d --name stray -p 2299:22 " + lab.Image + " nc -ll -p 22 -e echo stray")
	ufwAsFound := h.sh("ufw status verbose; cat /etc/ufw/*.rules")
	outbound := func() {
		t.Helper()
		h.says(h.sh("docker exec forge-app-1 nc -w 20 203.0.113.10 80"), "internet saw 10.4.0.10")
	}

	h.startWithHook(hostPolicy("adopted"))
	h.answers(2222, "forge 22", staff, friend)
	h.answers(3000, "forge 3000", staff)
	h.until("the vault runs", func() bool { return strings.Contains(h.sh("docker ps"), "2200->22") })
	h.shut([]int{2222, 3000, 2200}, guest, stranger)
	h.shut([]int{2200, 3000}, friend)
	// What is no module's is as it was found: Docker passes what it publishes, whatever ufw says.
	h.answers(22, "servers", stranger)
	h.answers(2299, "stray", stranger[:1])
	h.shut([]int{222}, friend)
	outbound()
	h.says(h.run("status"), "ufw")

	// The service that the forge replaces still holds its port.
	h.refused(h.Control, []string{"settings", "set", "servers", "forge", "ports", "2222=222"}, "servers", "forge", "222", "busybox")
	h.sh("kill " + old)
	h.until("the agent sees it gone", func() bool { return !strings.Contains(h.run("adoption", "servers"), "tcp/222 ") })

	was := 2222
	for _, move := range []struct {
		reference string
		to        int
	}{{"2222", 222}, {"22", 223}, {"2222:22", 224}} {
		h.set("ports", fmt.Sprintf("%s=%d", move.reference, move.to))
		h.answers(move.to, "forge 22", staff, friend)
		if ports := h.sh("docker port forge-app-1 22"); strings.Contains(ports, fmt.Sprintf(":%d\n", was)) {
			t.Errorf("Compose added the new port to the old:\n%s", ports)
		}
		if was == 2222 {
			h.servers.Answer(was) // ufw allows it, but it is the declared port, which stays closed.
		}
		h.shut([]int{was, 2200}, staff, friend)
		h.shut([]int{move.to}, guest, stranger)
		was = move.to
	}
	override, err := os.ReadFile(h.Path("servers", "compose", "forge.yaml"))
	h.check(err)
	if shown := h.run("modules", "show", "servers", "--compose", "forge"); shown != string(override) {
		t.Errorf("modules show prints\n%s\nbut the agent wrote\n%s", shown, override)
	}
	h.set("expose", "3000=staff,guest")
	h.answers(3000, "forge 3000", staff, guest)

	h.revokingCuts(friend)

	h.says(h.run("adoption", "servers"), "tcp/22", "2299")
	h.apply(hostPolicy("enforcing"), "--wait")
	h.answers(224, "forge 22", staff, friend)
	h.answers(3000, "forge 3000", staff, guest)
	h.shut([]int{22, 2222, 2200, 2299}, staff, friend, stranger)
	h.shut([]int{224}, guest, stranger)
	outbound()

	// Both programs' own commands still work, and take nothing away.
	h.sh("ufw reload; ufw allow 99/tcp; ufw delete allow 99/tcp; docker restart -t 0 stray; docker network create spare; docker network rm spare")
	h.set("ports", "22=225")
	h.answers(225, "forge 22", staff, friend)
	h.set("expose", "22=none")
	h.shut([]int{225, 2299}, staff, friend)
	h.answers(3000, "forge 3000", staff, guest)

	const others = "{ iptables-save; ip6tables-save; } | grep '^-A' | grep -v -e sluice: -e '-A ufw6*-user-input'"
	dockerInUse := h.sh(others)
	h.agents["servers"].Kill()
	_, err = h.RunOn(t.Context(), h.servers, "uninstall", "--state", h.Path("servers"), "--yes")
	h.check(err)
	if diff := cmp.Diff(ufwAsFound+dockerInUse, h.sh("ufw status verbose; cat /etc/ufw/*.rules; "+others+"; ip6tables-save | grep sluice: || true")); diff != "" {
		t.Errorf("the machine is not as it was found:\n%s", diff)
	}
}

// Here both families are translated, no proxy runs, and the operator guards containers in Docker's chain for that.
func TestAPortMovesWithoutDockersProxy(t *testing.T) {
	h, staff, guest, friend, stranger := newHost(t)
	h.check(h.servers.StartDocker(t.Context(), "--userland-proxy=false --experimental --ip6tables"))
	h.sh("iptables -I DOCKER-USER -i eth0 -m conntrack --ctstate NEW -j DROP")
	h.project("forge", `["3000:3000", "2222:22"]`, `{enable_ipv6: true, ipam: {config: [{subnet: "fd18::/64"}]}}`)
	h.project("vault", `["2200:22"]`, `{enable_ipv6: true, ipam: {config: [{subnet: "fd19::/64"}]}}`)
	h.startWithHook(hostPolicy("adopted"))
	h.until("both are reported as published", func() bool {
		report := h.run("adoption", "servers", "--json")
		return strings.Contains(h.sh("ip6tables-save -t nat"), "--dport 2200") && strings.Contains(report, "iptables")
	})
	for port, mode := range []string{"adopted", "enforcing"} {
		port += 222
		h.apply(hostPolicy(mode), "--wait")
		h.set("ports", fmt.Sprintf("22=%d", port))
		h.answers(port, "forge 22", staff, friend)
		h.shut([]int{port}, guest, stranger)
		h.shut([]int{22, 2200, 2222}, staff, friend)
	}
}

// Docker passes what it publishes, and the policy no longer knows the port, so only the agent can keep it closed.
func TestAPortStaysClosedUntilItsContainerHasLeftIt(t *testing.T) {
	h, _, _, friend, stranger := newHost(t)
	h.check(h.servers.StartDocker(t.Context(), ""))
	h.project("forge", "[]", "{}")
	recreate := "cd /var/srv/forge; docker compose -f compose.yaml -f " + h.Path("servers", "compose", "forge.yaml") + " up -d"
	h.start(hostPolicy("adopted"))
	h.agent(h.servers)
	h.await(lab.Settled(3))
	h.set("ports", "22=222")
	h.sh(recreate)
	h.answers(222, "forge 22", friend)

	h.set("ports", "22=223")
	h.shut([]int{222}, friend, stranger)
	h.until("status says why", func() bool { return strings.Contains(h.run("status"), "forge has yet to leave tcp/222") })

	// As at a boot: the rules are gone, and the agent is up before the container.
	h.agents["servers"].Kill()
	h.sh("docker stop forge-app-1; nft delete table inet sluice")
	h.agent(h.servers)
	h.until("the agent sees no container", func() bool {
		return strings.Contains(h.sh("nft list tables"), "sluice") && !strings.Contains(h.run("status"), "yet to leave")
	})
	h.sh("docker start forge-app-1")
	h.until("it is back", func() bool { return strings.Contains(h.run("status"), "yet to leave") })
	h.shut([]int{222}, friend, stranger)

	// On an enforcing device, the policies would decide a port that is no module's. A rule has its say, as it had before the move.
	h.apply(hostPolicy("enforcing")+`  - {action: accept, source: ["srv:10.4.0.50", "srv:2001:db8:4::50"], dest: fw}
policies: [{source: srv, dest: fw, action: accept}]`, "--wait")
	h.shut([]int{222}, stranger)
	h.answers(222, "forge 22", friend)

	h.sh(recreate)
	h.answers(223, "forge 22", friend)
	h.servers.Answer(222)
	h.answers(222, "servers", stranger)
}

func TestAPortThatIsBoundMoreNarrowlyStaysClosedElsewhere(t *testing.T) {
	h, _, _, friend, stranger := newHost(t)
	h.check(h.servers.StartDocker(t.Context(), ""))
	h.project("forge", "[]", "{}")
	recreate := "cd /var/srv/forge; docker compose -f compose.yaml -f " + h.Path("servers", "compose", "forge.yaml") + " up -d"
	policy := func(first, second string) string {
		return fmt.Sprintf(zones+`
devices: {servers: {class: host, mode: adopted, addresses: [10.4.0.10, "2001:db8:4::10"], modules: forge}}
modules:
  forge:
    containers: {app: {publish: ["%s3000:3000", "%s2222:22"]}}
    listens: {port: 2222, source: ["srv:10.4.0.50", "srv:2001:db8:4::50"]}`, first, second)
	}
	h.serve()
	h.apply(policy("", ""))
	h.agent(h.servers)
	h.await(lab.Settled(1))
	h.sh(recreate)
	h.answers(2222, "forge 22", friend)

	h.apply(policy("127.0.0.1:", "0.0.0.0:"), "--wait")
	h.shut([]int{3000, 2222}, stranger)
	h.answers(2222, "forge 22", friend[:1])
	if t.Failed() {
		return
	}
	h.until("status says why", func() bool { return strings.Contains(h.run("status"), "yet to leave tcp/3000, tcp/2222") })

	h.sh(recreate)
	h.until("the container has left", func() bool { return !strings.Contains(h.sh("nft list ruleset")+h.run("status"), "yet to leave") })
	h.answers(2222, "forge 22", friend[:1])
}

func TestOpeningsOutlastAFirewallsReload(t *testing.T) {
	const iptables = `for t in iptables ip6tables; do printf '*filter\n:INPUT DROP\n-A INPUT -p icmpv6 -j ACCEPT\n-A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT\nCOMMIT\n' | $t%s-restore; done`
	const nftables = `nft 'flush ruleset; table inet filter { chain input { type filter hook input priority 0; policy drop; ct state established accept; meta l4proto ipv6-icmp accept; }; }'`
	for name, c := range map[string]struct{ load, list string }{
		"iptables":        {fmt.Sprintf(iptables, ""), "iptables-save; ip6tables-save"},
		"iptables-legacy": {fmt.Sprintf(iptables, "-legacy"), "iptables-legacy-save; ip6tables-legacy-save"},
		"nftables":        {nftables, "nft list table inet filter"},
		"firewalld":       {"firewall-cmd --reload", "nft list table inet firewalld"},
	} {
		t.Run(name, func(t *testing.T) {
			h, _, _, friend, stranger := newHost(t)
			policy := func(port int) string {
				return fmt.Sprintf(zones+`
devices: {servers: {class: host, mode: adopted, addresses: [10.4.0.10, "2001:db8:4::10"], modules: {db: {}}}}
modules: {db: {listens: {port: %d, source: ["srv:10.4.0.50", "srv:2001:db8:4::50"]}}}`, port)
			}
			h.servers.Answer(5432, 5433)
			if name == "firewalld" {
				h.check(h.servers.StartFirewalld(t.Context()))
			} else {
				h.sh(c.load)
			}
			h.shut([]int{5432}, friend)
			h.serve()
			h.apply(policy(5432))
			h.agent(h.servers)
			h.await(lab.Settled(1))
			h.says(h.sh(c.list), "sluice:db")
			h.answers(5432, "servers", friend)
			h.says(h.run("status"), name)

			h.sh(c.load)
			h.answers(5432, "servers", friend)
			if name == "firewalld" {
				h.check(h.servers.StopDaemon(t.Context(), name))
				h.check(h.servers.StartFirewalld(t.Context()))
				h.answers(5432, "servers", friend)
			}
			h.shut([]int{5432}, stranger)

			// Sluice's table says nothing of a port that is no module's, so only the withdrawal closes it.
			h.apply(policy(5433), "--wait")
			h.shut([]int{5432}, friend)
			h.answers(5433, "servers", friend)
		})
	}
}

func TestAFailedWithdrawalIsNotConfirmedAndAFailedAdditionBlocksNothing(t *testing.T) {
	h, _, _, friend, _ := newHost(t)
	policy := func(ports ...int) string {
		text := zones + "devices: {servers: {class: host, mode: adopted, addresses: 10.4.0.10, modules: {db: {}}}}\nmodules:\n  db:\n    listens:\n"
		for _, port := range ports {
			text += fmt.Sprintf("      - {port: %d, source: srv}\n", port)
		}
		return text
	}
	const restore = "/usr/sbin/iptables-nft-restore"
	const damage, mend = "ln -sf /usr/bin/false " + restore, "ln -sf xtables-nft-multi " + restore
	h.servers.Answer(5432, 5433)
	h.sh("iptables -A INPUT -p tcp --dport 5000:6000 -j DROP; " + damage)
	h.serve()
	h.apply(policy(5432, 5433))
	h.agent(h.servers)
	h.await(lab.Settled(1))
	h.until("the failure shows", func() bool { return strings.Contains(h.run("status"), "iptables-nft-restore") })
	h.sh(mend)
	h.answers(5432, "servers", friend[:1])

	h.sh(damage)
	h.apply(policy(5433))
	h.until("the failure shows", func() bool { return strings.Contains(h.run("status"), "still accepts tcp/5432") })
	h.await(lab.Only("servers"))
	h.sh(mend)
	h.await(lab.Settled(1))
	h.shut([]int{5432}, friend[:1])
	h.answers(5433, "servers", friend[:1])

	// A firewall that cannot be read holds up only a program that withdraws something from it.
	h.sh("for program in nft iptables-nft-save; do ln -sf /usr/bin/false /usr/sbin/$program; done; iptables -N changed")
	h.apply(policy(5433, 5434), "--wait")
	h.apply(policy(5434))
	h.until("the failure shows", func() bool {
		return strings.Contains(h.run("status"), "withdrawing openings: a found firewall cannot be read")
	})
	h.await(lab.Only("servers"))
}
