package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/lab"
)

// stream is both ends of an open TCP connection.
type stream struct{ client, server net.Conn }

func (s *site) connect(client *lab.Node, from string, server *lab.Node, to string) stream {
	s.t.Helper()
	_, port, _ := net.SplitHostPort(to)
	listener, err := server.Listen(":" + port)
	s.check(err)
	defer func() { _ = listener.Close() }()
	var st stream
	st.client, err = client.Dial(s.t.Context(), from, to)
	s.check(err)
	st.server = must(listener.Accept())
	// A keepalive would mend a stalled connection behind the test's back.
	s.check(errors.Join(st.client.(*net.TCPConn).SetKeepAlive(false), st.server.(*net.TCPConn).SetKeepAlive(false)))
	s.t.Cleanup(func() { _ = errors.Join(st.client.Close(), st.server.Close()) })
	return st
}

// carries sends a byte, and waits as long as it is given for that to arrive.
func carries(from, to net.Conn, wait time.Duration) bool {
	_, err := from.Write([]byte{1})
	if err = errors.Join(err, to.SetReadDeadline(time.Now().Add(wait))); err == nil {
		_, err = to.Read(make([]byte, 1))
	}
	return err == nil
}

// The server speaks first in both checks, since that is what revives or misleads connection tracking.
func (st stream) alive() bool {
	return carries(st.server, st.client, 20*time.Second) && carries(st.client, st.server, 20*time.Second)
}

func (st stream) silent() bool {
	return !carries(st.server, st.client, time.Second) && !carries(st.client, st.server, time.Second)
}

func TestRevokedConnectionsStopBothWays(t *testing.T) {
	policy := func(ports, members string) string {
		return zones + firewalls + fmt.Sprintf(`
groups: {admins: {type: static, members: %s}}
rules:
  - {action: accept, source: staff, dest: [srv, fw], service: %s, devices: edge}
  - {action: accept, source: "staff:+admins", dest: srv, service: ssh, devices: edge}
policies:
  - {source: [srv, fw], dest: all, action: accept}
  - {source: all, dest: all, action: accept, devices: core}
`, members, ports)
	}
	s := newSite(t)
	s.start(policy("[tcp/1001, tcp/1002, udp/1001]", "[10.1.0.10, 10.1.0.11]"))
	revoked := map[string]stream{
		"forwarded":      s.connect(s.office, "", s.servers, "10.4.0.10:1001"),
		"IPv6":           s.connect(s.office, "", s.servers, "[2001:db8:4::10]:1001"),
		"to the device":  s.connect(s.office, "", s.edge, "10.1.0.1:1001"),
		"former member":  s.connect(s.office, "10.1.0.11", s.servers, "10.4.0.10:22"),
		"UDP, both ways": s.exchange("10.1.0.10:5000", "10.4.0.10:1001"),
	}
	kept := map[string]stream{
		"another port":   s.connect(s.office, "", s.servers, "10.4.0.10:1002"),
		"another member": s.connect(s.office, "10.1.0.10", s.servers, "10.4.0.10:22"),
		"other way":      s.connect(s.servers, "", s.office, "10.1.0.10:1001"),
	}
	for name, st := range revoked {
		if !carries(st.client, st.server, 20*time.Second) || !st.alive() {
			t.Fatalf("%s does not work to begin with", name)
		}
	}

	s.apply(policy("tcp/1002", "10.1.0.10"), "--wait")
	for name, st := range revoked {
		if !st.silent() {
			t.Errorf("%s goes on after the device has confirmed", name)
		}
	}
	for name, st := range kept {
		if !st.alive() {
			t.Errorf("%s was disturbed", name)
		}
	}

	s.run("rollback", "1", "--wait")
	if udp := revoked["UDP, both ways"]; !carries(udp.client, udp.server, 20*time.Second) {
		t.Error("a UDP flow stays cut although it is permitted again")
	}
}

// exchange returns a pair of connected UDP sockets, in the office and on the servers.
func (s *site) exchange(from, to string) (st stream) {
	a, b := net.UDPAddrFromAddrPort(netip.MustParseAddrPort(from)), net.UDPAddrFromAddrPort(netip.MustParseAddrPort(to))
	s.check(s.office.Do(func() (err error) { st.client, err = net.DialUDP("udp", a, b); return err }))
	s.check(s.servers.Do(func() (err error) { st.server, err = net.DialUDP("udp", b, a); return err }))
	s.t.Cleanup(func() { _ = errors.Join(st.client.Close(), st.server.Close()) })
	return st
}

func TestFirstApplyKeepsPermittedConnections(t *testing.T) {
	s := newSite(t)
	policy := zones + firewalls + rejectRest + "rules: [{action: accept, source: staff, dest: [srv, fw], service: tcp/1001-1003}]"
	own := s.connect(s.office, "", s.edge, "10.1.0.1:1001")
	own6 := s.connect(s.office, "", s.edge, "[2001:db8:1::1]:1001")
	must(s.edge.Listen(":1001"))
	denied := s.connect(s.office, "", s.edge, "10.1.0.1:2000")
	busy := s.connect(s.office, "", s.servers, "10.4.0.10:1002")
	idle := s.connect(s.office, "", s.servers, "10.4.0.10:1003")

	// On the busy one only the server ever speaks, as when a log is being followed.
	applied := make(chan error, 1)
	go func() {
		_, err := s.RunOn(t.Context(), s.edge, s.localArgs(s.edge, policy)...)
		applied <- err
	}()
	s.until("the rules are in force", func() bool { return !carries(busy.server, busy.client, 20*time.Second) || len(applied) > 0 })
	s.check(<-applied)

	for name, st := range map[string]stream{"to the device": own, "to the device by IPv6": own6, "forwarded": busy} {
		if !st.alive() {
			t.Errorf("the connection %s broke", name)
		}
	}
	// Nothing can tell who opened an idle one. The server's segment waits, unanswered, for the client's next.
	must(idle.server.Write([]byte{1}))
	if !carries(idle.client, idle.server, 20*time.Second) || !idle.alive() {
		t.Error("the idle forwarded connection broke")
	}
	if !denied.silent() {
		t.Error("a connection that the policy denies goes on")
	}
}

func TestSteadyUDPSenderFollowsTheTranslation(t *testing.T) {
	s := newSite(t)
	policy := func(nat string) string {
		return zones + firewalls + "policies: [{source: all, dest: all, action: accept}]\n" + nat
	}
	forward := func(to string) string {
		return fmt.Sprintf("nat: [{type: forward, source: net, service: udp/53, to: %q}]", to)
	}
	s.start(policy(""))
	sender := must(s.internet.ListenUDP("198.51.100.2:4000"))
	for _, step := range []struct {
		nat  string
		node *lab.Node
		at   string
	}{
		{"", s.edge, public + ":53"},
		{forward("10.4.0.10:5301"), s.servers, "10.4.0.10:5301"},
		{forward("10.4.0.11:5302"), s.servers, "10.4.0.11:5302"},
		{"nat: [{type: redirect, source: net, service: udp/53, to_port: 5303}]", s.edge, public + ":5303"},
		{"", s.edge, public + ":53"},
	} {
		s.apply(policy(step.nat), "--wait")
		target := must(step.node.ListenUDP(step.at))
		// The very first packet after the confirmation must arrive, and its answer makes the entry a lasting one.
		s.check(errors.Join(target.SetDeadline(time.Now().Add(20*time.Second)), sender.SetDeadline(time.Now().Add(20*time.Second))))
		must(sender.WriteToUDPAddrPort([]byte{1}, netip.MustParseAddrPort(public+":53")))
		_, from, err := target.ReadFromUDPAddrPort(make([]byte, 1))
		if err != nil {
			t.Fatalf("nothing reached %s: %v", step.at, err)
		}
		must(target.WriteToUDPAddrPort([]byte{1}, from))
		must(sender.Read(make([]byte, 1)))
		s.check(target.Close())
	}
}

func TestTranslationsAndLimits(t *testing.T) {
	s := newSite(t)
	s.office.Answer(8443)
	s.internet.Answer(80)
	s.edge.Answer(22, 23, 443, 3128)
	s.applyLocal(s.edge, zones+strings.Replace(firewalls, "transit: eth2}", "transit: eth2, interfaces: {eth0: {mss: 1200}}}", 1)+rejectRest+`
rules:
  - {action: accept, source: [staff, guest], dest: [net, fw]}
  - {action: accept, source: net, dest: "staff:10.1.0.11", service: tcp/8443}
  - {action: accept, source: net, dest: fw, service: tcp/22, limit: {rate: 1/day, burst: 2, per: source}, log: true}
  - {action: accept, source: net, dest: fw, service: tcp/23, limit: {rate: 1/day, burst: 1}}
nat:
  - {type: forward, source: "net:198.51.100.2", service: tcp/443, to: "10.1.0.10:8443", hairpin: staff}
  - {type: redirect, source: guest, service: tcp/80, to_port: 3128, not_dest: "net:203.0.113.20"}
  - {type: static, internal: 10.1.0.11, external: 192.0.2.11, egress: net}
  - {type: netmap, internal: 10.1.1.0/24, external: 100.64.7.0/24, egress: net}
  - {type: snat, source: guest, egress: net, to: 192.0.2.99}
  - {type: masquerade, source: staff, egress: net, family: both}
`)
	for _, c := range []struct {
		what           string
		node           *lab.Node
		from, to, want string
	}{
		{"forward", s.internet, "198.51.100.2", public + ":443", "office saw 198.51.100.2"},
		{"hairpin", s.neighbour(), "", public + ":443", "office saw 10.1.0.1"},
		{"the device's inside address", s.office, "10.1.0.11", "10.1.0.1:443", "edge saw 10.1.0.11"},
		{"redirect", s.office, "10.2.0.10", "203.0.113.10:80", "edge saw 10.2.0.10"},
		{"snat", s.office, "10.2.0.10", "203.0.113.20:80", "internet saw 192.0.2.99"},
		{"static, out", s.office, "10.1.0.11", "203.0.113.10:80", "internet saw 192.0.2.11"},
		{"static, in", s.internet, "198.51.100.2", "192.0.2.11:8443", "office saw 198.51.100.2"},
		{"netmap", s.office, "10.1.1.10", "203.0.113.10:80", "internet saw 100.64.7.10"},
		{"masquerade", s.office, "10.1.0.10", "203.0.113.10:80", "internet saw " + public},
		{"masquerade, IPv6", s.office, "", "[2001:db8:ff::2]:80", "internet saw 2001:db8:ff::1"},
	} {
		if got := s.open(c.node, c.from, c.to); got != c.want {
			t.Errorf("%s: %q, want %q", c.what, got, c.want)
		}
	}
	s.closed(s.internet, "203.0.113.10", public+":443")
	s.closed(s.internet, "", "100.64.7.10:8443")

	for i, c := range []struct {
		from, port string
		want       bool
	}{
		{"203.0.113.10", "22", true}, {"203.0.113.10", "22", true}, {"203.0.113.10", "22", false}, {"203.0.113.20", "22", true},
		{"203.0.113.10", "23", true}, {"203.0.113.20", "23", false},
	} {
		if got := reaches(s.internet, c.from, public+":"+c.port); got != c.want {
			t.Errorf("limits, connection %d: passed is %t", i+1, got)
		}
	}
	s.says(s.nft(s.edge, "list", "ruleset"), `log prefix "sluice accept: " counter packets 4 `)

	st := s.connect(s.office, "10.1.0.10", s.internet, "203.0.113.10:81")
	if size := segmentSize(st.client); size > 1200 || size < 1100 {
		t.Errorf("the segment size is %d, want it clamped to 1200", size)
	}
}

// neighbour adds a second machine to the office's link.
func (s *site) neighbour() *lab.Node {
	n := s.lab.Node("neighbour")
	s.lab.Share(s.office, "eth0", n.Port("eth0", "10.1.0.12/24"))
	n.Route("10.1.0.1")
	s.check(s.lab.Err())
	return n
}

func segmentSize(conn net.Conn) (size int) {
	must(0, must(conn.(*net.TCPConn).SyscallConn()).Control(func(fd uintptr) {
		size = must(unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG))
	}))
	return size
}

func TestEditsLeaveOtherRulesAlone(t *testing.T) {
	s := newSite(t)
	s.edge.Answer(22)
	s.nft(s.edge, "add table inet other; add chain inet other c; add rule inet other c ip saddr { 192.0.2.1, 192.0.2.2 } counter")
	foreign := s.nft(s.edge, "-a", "list", "table", "inet", "other")
	policy := func(first string) string {
		return zones + firewalls + rejectRest + "rules:\n" + first + `
  - {action: accept, source: staff, dest: fw, service: ssh, comment: "keep\"\n; flush ruleset $x"}
  - {action: accept, source: staff, dest: srv, service: [http, https]}
`
	}
	s.applyLocal(s.edge, policy(""))
	s.open(s.office, "", "10.1.0.1:22")
	before := s.nft(s.edge, "-a", "list", "table", "inet", "sluice")
	s.says(before, "tcp dport 22 counter packets 1 ")

	changes := s.observe(s.edge)
	s.says(s.applyLocal(s.edge, "# Lines move.\n"+policy("")), "No change")
	s.refused(s.edge, s.localArgs(s.edge, policy("  - {action: accept, source: staf, dest: fw}")), `did you mean "staff"?`)
	s.refused(s.edge, s.localArgs(s.edge, policy("")+"tests: [{source: staff, dest: srv, expect: deny}]"), "expects deny")
	s.refused(s.edge, []string{"apply", s.write(zones + firewalls), "--local", "--device", "edge", "--state", "edge"}, "add --yes")
	if c := changes(); c != (lab.Changes{}) {
		t.Errorf("a repeated apply and three refused ones did %+v", c)
	}

	s.applyLocal(s.edge, policy("  - {action: drop, source: staff, dest: fw, service: telnet}"))
	if c := changes(); c != (lab.Changes{Transactions: 1, Rules: 2}) { // One for the machine, and one for its containers.
		t.Errorf("one more rule did %+v", c)
	}
	after := s.nft(s.edge, "-a", "list", "table", "inet", "sluice")
	for line := range strings.Lines(before) {
		s.says(after, line) // With its handle and its counter.
	}

	want := s.nft(s.edge, "-s", "list", "table", "inet", "sluice")
	s.nft(s.edge, "insert rule inet sluice input tcp dport { 1, 2 } accept; flush chain inet sluice forward; add element inet sluice ports_80_443 { 99 }")
	s.applyLocal(s.edge, policy("  - {action: drop, source: staff, dest: fw, service: telnet}"))
	if got := s.nft(s.edge, "-s", "list", "table", "inet", "sluice"); got != want {
		t.Errorf("applying again left the tampering:\n%s", got)
	}
	if got := s.nft(s.edge, "-a", "list", "table", "inet", "other"); got != foreign {
		t.Errorf("another program's table changed:\n%s", got)
	}
}

func TestForwardingAndLateInterfaces(t *testing.T) {
	s := newSite(t)
	box, guest := s.lab.Node("box"), s.lab.Node("guest")
	s.applyLocal(box, `
zones: {lan: {}}
devices: {box: {class: firewall, bindings: {lan: "br-*"}, forwarding: true}}
rules: [{action: accept, source: lan, dest: fw, service: http}]
`)
	s.check(box.Do(func() error {
		if value := string(must(os.ReadFile("/proc/sys/net/ipv4/ip_forward"))); value != "1\n" {
			t.Errorf("ip_forward is %q", value)
		}
		return nil
	}))
	// Neighbour discovery has to work under default deny both ways.
	s.lab.Link(box.Port("br-late", "fd00:1::1/64"), guest.Port("eth0", "fd00:1::2/64"))
	s.lab.Link(box.Port("other", "fd00:2::1/64"), guest.Port("eth1", "fd00:2::2/64"))
	box.Answer(80)
	s.check(s.lab.Err())
	s.open(guest, "", "[fd00:1::1]:80")
	s.closed(guest, "", "[fd00:2::1]:80")
}
