package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/lab"
)

// members reads a group back from a kernel, by nft.
func (s *site) members(n *lab.Node, group string) addrset.Set {
	var texts []string
	for _, family := range []string{"_v4", "_v6"} {
		_, elements, _ := strings.Cut(s.nft(n, "list", "set", "inet", "sluice", "group_"+group+family), "elements =")
		texts = append(texts, strings.FieldsFunc(elements, func(r rune) bool { return strings.ContainsRune("{}, \t\n", r) })...)
	}
	return addrset.MustParse(texts...)
}

func (s *site) ruleCount(n *lab.Node) int {
	return strings.Count(s.nft(n, "--terse", "list", "table", "inet", "sluice"), " comment ")
}

// onlyElements checks what an observer has seen since it was last asked.
func (s *site) onlyElements(what string, c lab.Changes, generation int) {
	s.t.Helper()
	if now := s.status().Generation; c.Structural() > 0 || c.ElementsAdded+c.ElementsDeleted == 0 || now != generation {
		s.t.Errorf("%s did %+v in the kernel, and took the generation from %d to %d", what, c, generation, now)
	}
}

func guestsMayReach(groups, selector string) string {
	return zones + firewalls + rejectRest + fmt.Sprintf("groups: %s\nrules: [{action: accept, source: guest, dest: %q, devices: edge}]\n", groups, selector)
}

// asnTable returns a gzipped table that gives AS64500 a number of ranges, half in each family, and one address more.
func asnTable(ranges int, address string) (string, addrset.Set) {
	var table bytes.Buffer
	zipped := must(gzip.NewWriterLevel(&table, gzip.BestSpeed))
	texts := []string{address}
	must(fmt.Fprintf(zipped, "%[1]s,%[1]s,64500,\"Example, Inc.\"\n192.0.2.0,192.0.2.255,645001,Another\n", address))
	for i := range ranges - 1 {
		first := netip.AddrFrom4([4]byte{100, 64 + byte(i>>14), byte(i >> 6), byte(i << 2)})
		if i%2 == 1 {
			first = netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 0xaa, byte(i >> 16), byte(i >> 8), byte(i)})
		}
		must(fmt.Fprintf(zipped, "%s,%s,64500,Example\n", first, first.Next().Next()))
		texts = append(texts, first.String()+"-"+first.Next().Next().String())
	}
	must(0, zipped.Close())
	return table.String(), addrset.MustParse(texts...)
}

func TestASNChangesAreElementsOnly(t *testing.T) {
	s := newSite(t)
	s.internet.Answer(443)
	publish := func(ranges int, address string) addrset.Set {
		table, members := asnTable(ranges, address)
		s.check(s.Write("asn.csv", table))
		return members
	}
	publish(10, "203.0.113.10")
	s.start(guestsMayReach("{cdn: {type: asn, members: AS64500}}", "net:+cdn"))
	s.open(s.office, "10.2.0.10", "203.0.113.10:443")
	s.closed(s.office, "10.2.0.10", "203.0.113.20:443")
	rulesFor10, onEdge, onCore := s.ruleCount(s.edge), s.observe(s.edge), s.observe(s.core)

	publish(10, "203.0.113.20")
	s.run("groups", "refresh", "cdn")
	s.open(s.office, "10.2.0.10", "203.0.113.20:443")
	s.closed(s.office, "10.2.0.10", "203.0.113.10:443")
	if c := onEdge(); c != (lab.Changes{Transactions: 1, ElementsAdded: 2, ElementsDeleted: 2}) || s.status().Generation != 1 {
		t.Errorf("one range in place of another did %+v", c)
	}

	// Editing which ASNs a group has is no change of rules either.
	s.apply(guestsMayReach("{cdn: {type: asn, members: [AS64500, 645001]}}", "net:+cdn"), "--wait")
	s.until("the other ASN arrives", func() bool { return s.members(s.edge, "cdn").Contains(netip.MustParseAddr("192.0.2.1")) })
	s.onlyElements("editing the members", onEdge(), 1)
	if c := onCore(); c != (lab.Changes{}) || strings.Contains(s.Log("core"), "sets updated") {
		t.Errorf("core does not use the group, but saw %+v", c)
	}

	// The large table is loaded as a new group, which also works through the small socket of a user namespace.
	want := publish(100_000, "203.0.113.200")
	s.apply(guestsMayReach("{big: {type: asn, members: AS64500}}", "net:+big"), "--wait")
	s.open(s.office, "10.2.0.10", "203.0.113.200:443")
	if got := s.members(s.edge, "big"); want.Len() != 100_000 || !got.Equal(want) {
		t.Errorf("%d ranges read back, of %d", got.Len(), want.Len())
	}
	if rules := s.ruleCount(s.edge); rules != rulesFor10 {
		t.Errorf("%d rules for 100,000 members, and %d for 10", rules, rulesFor10)
	}
	onEdge = s.observe(s.edge)
	publish(100_000, "203.0.113.10")
	s.run("groups", "refresh", "big")
	s.open(s.office, "10.2.0.10", "203.0.113.10:443")
	if c := onEdge(); c != (lab.Changes{Transactions: 1, ElementsAdded: 2, ElementsDeleted: 2}) {
		t.Errorf("one range among 100,000 did %+v", c)
	}
}

// publisher is a web server on the control node's loopback.
type publisher struct {
	mu    sync.Mutex
	pages map[string]string
}

const publisherURL = "http://127.0.0.1:8000"

func (s *site) publisher(n *lab.Node) *publisher {
	p := &publisher{pages: map[string]string{}}
	listener := must(n.Listen("127.0.0.1:8000"))
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			p.mu.Lock()
			defer p.mu.Unlock()
			if page, ok := p.pages[r.URL.Path]; ok {
				_, _ = io.WriteString(w, page)
			} else {
				w.WriteHeader(http.StatusInternalServerError)
			}
		}))
	}()
	return p
}

func (p *publisher) put(path, format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pages[path] = fmt.Sprintf(format, args...)
}

func TestEveryPublisherReachesTheKernel(t *testing.T) {
	for _, c := range []struct{ name, group, path, page string }{
		{"RIPEstat", "asn, members: 64500", "/data/announced-prefixes/data.json", `{"status":"ok","data":{"resource":"64500","query_endtime":"2026-03-02T00:00:00",
			"prefixes":[{"prefix":"%s/32","timelines":[{"starttime":"2026-02-16T00:00:00","endtime":"2026-03-02T00:00:00"}]}]}}`},
		{"iptoasn", "asn, members: 64500", "/ip2asn.tsv", "%[1]s\t%[1]s\t64500\tNone\tExample, Inc.\n"},
		{"bgp.tools", "asn, members: 64500", "/table.jsonl", `{"CIDR":"%s/32","ASN":64500,"Hits":12}`},
		{"plain", "feed, members: " + publisherURL + "/list", "/list", "\ufeff; a list\r\n%s # one\r\n"},
		{"AWS", "feed, filter: {service: S3}, members: " + publisherURL + "/aws", "/aws",
			`{"syncToken":"7","prefixes":[{"ip_prefix":"%s/32","service":"S3"},{"ip_prefix":"203.0.113.0/24","service":"EC2"}],"ipv6_prefixes":[]}`},
		{"Cloudflare", "feed, members: " + publisherURL + "/ips", "/ips", `{"success":true,"result":{"ipv4_cidrs":["%s/32"],"ipv6_cidrs":[]}}`},
		{"Spamhaus", "feed, members: " + publisherURL + "/drop", "/drop", `{"cidr":"%s/32","sblid":"SBL1","rir":"arin"}` + "\n" + `{"type":"metadata","timestamp":7,"records":1}`},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newSite(t)
			s.internet.Answer(443)
			web := s.publisher(s.Control)
			web.put(c.path, c.page, "203.0.113.10")
			s.serve("--asn-source", publisherURL+c.path)
			s.apply(guestsMayReach("{g: {refresh: 1s, type: "+c.group+"}}", "net:+g"))
			s.agent(s.edge)
			s.await(lab.Settled(1))
			s.open(s.office, "10.2.0.10", "203.0.113.10:443")
			s.closed(s.office, "10.2.0.10", "203.0.113.20:443")

			changes := s.observe(s.edge)
			web.put(c.path, c.page, "203.0.113.20")
			s.open(s.office, "10.2.0.10", "203.0.113.20:443")
			s.closed(s.office, "10.2.0.10", "203.0.113.10:443")
			s.onlyElements("the refresh", changes(), 1)
		})
	}
}

func TestBrokenFeedKeepsItsMembers(t *testing.T) {
	s := newSite(t)
	s.internet.Answer(443)
	web := s.publisher(s.Control)
	policy := guestsMayReach("{g: {type: feed, members: "+publisherURL+"/list}}", "net:+g")
	s.serve()
	s.refused(s.Control, []string{"apply", s.write(policy), "--yes"}, "policy.yaml:", "group g cannot be resolved", "HTTP 500")
	s.refused(s.Control, []string{"apply", s.write(guestsMayReach("{g: {type: feed, members: ../admin.json}}", "net:+g")), "--yes"}, "--feed-dir")
	if status := s.status(); status.Revision != 0 {
		t.Fatalf("a refused policy became revision %d", status.Revision)
	}
	web.put("/list", "203.0.113.10")
	s.apply(policy)
	s.agent(s.edge)
	s.await(lab.Settled(1))

	web.put("/list", "<html>Are you human?</html>")
	s.refused(s.Control, []string{"groups", "refresh", "g"}, "keeps its last members", "HTML")
	web.put("/list", "0.0.0.0/0")
	s.refused(s.Control, []string{"groups", "refresh", "g"}, "groups accept")

	// Neither forgets: the agent loads an empty kernel with no server, and the server still doubts the result.
	s.server.Kill()
	s.agents["edge"].Kill()
	s.nft(s.edge, "flush ruleset")
	s.agent(s.edge)
	s.until("the agent has loaded its floor", func() bool { return s.nft(s.edge, "list tables") != "" })
	s.serve()
	s.says(s.run("status"), "Group g is stale")
	s.says(s.run("groups", "show", "g"), "203.0.113.10", "next refresh", "100% of all IPv4")
	s.open(s.office, "10.2.0.10", "203.0.113.10:443")
	s.closed(s.office, "10.2.0.10", "203.0.113.20:443")

	s.run("groups", "accept", "g")
	s.open(s.office, "10.2.0.10", "203.0.113.20:443")
}

// dnsmasq serves one name, behind an alias, on a node's loopback. It returns a way to change the address.
func (s *site) dnsmasq(n *lab.Node, address string) func(string) {
	hosts := n.Name + ".hosts"
	s.check(s.Write(hosts, address+" real.example.test\n"))
	cmd := exec.CommandContext(s.t.Context(), "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--pid-file=", "--no-resolv", "--no-hosts",
		"--bind-interfaces", "--listen-address=127.0.0.1", "--local=/test/", "--local-ttl=1",
		"--addn-hosts="+s.Path(hosts), "--cname=www.example.test,real.example.test")
	log := must(os.Create(s.Path(hosts + ".log")))
	defer func() { _ = log.Close() }()
	cmd.Stderr = log
	p := must(n.Start(cmd))
	s.until("dnsmasq has started", func() bool { return strings.Contains(s.Log(hosts), "read ") })
	return func(address string) {
		s.check(s.Write(hosts, address+" real.example.test\n"))
		p.Signal(syscall.SIGHUP)
	}
}

func TestNamesFollowTheirTTL(t *testing.T) {
	s := newSite(t)
	s.internet.Answer(443)
	change := s.dnsmasq(s.Control, "203.0.113.10")
	s.start(guestsMayReach("{}", "net:&www.example.test"))
	s.refused(s.Control, []string{"apply", s.write(guestsMayReach("{}", "net:&wwww.example.test")), "--yes"}, "NXDOMAIN")
	s.open(s.office, "10.2.0.10", "203.0.113.10:443")
	s.closed(s.office, "10.2.0.10", "203.0.113.20:443")

	changes := s.observe(s.edge)
	change("203.0.113.20")
	s.open(s.office, "10.2.0.10", "203.0.113.20:443")
	s.until("the old address has expired", func() bool { return !reaches(s.office, "10.2.0.10", "203.0.113.10:443") })
	s.onlyElements("the change of address", changes(), 1)
	g := ask[api.Group](s, "groups", "show", "&www.example.test")
	if len(g.Changes) < 2 || g.Changes[0].Removed != 1 || g.Source != "resolver 127.0.0.1:53" {
		t.Errorf("the group does not show its resolver and its changes: %+v", g)
	}
}

func TestDeviceWithItsOwnResolver(t *testing.T) {
	s := newSite(t)
	s.internet.Answer(443)
	s.dnsmasq(s.Control, "203.0.113.10")
	s.start(strings.Replace(guestsMayReach("{web: {type: dns, members: www.example.test}}", "net:+web"), "transit: eth2", "transit: eth2, resolver: ['127.0.0.1:1', 127.0.0.1]", 1))
	s.await(func(st api.Status) bool { return strings.Contains(st.Devices[1].Warning, "group web is stale here") })
	s.open(s.office, "10.2.0.10", "203.0.113.10:443")

	s.dnsmasq(s.edge, "203.0.113.20")
	s.open(s.office, "10.2.0.10", "203.0.113.20:443")
	s.closed(s.office, "10.2.0.10", "203.0.113.10:443")
	s.await(func(st api.Status) bool { return st.Devices[1].Warning == "" && st.Generation == 1 })
}

func TestGroupsWithNoServer(t *testing.T) {
	s := newSite(t)
	s.internet.Answer(443)
	policy := guestsMayReach("{g: {type: feed, members: list.txt, refresh: 1s}}", "net:+g")
	s.refused(s.edge, s.localArgs(s.edge, policy), "group g cannot be resolved")
	if tables := s.nft(s.edge, "list tables"); tables != "" {
		t.Errorf("a refused policy left %s", tables)
	}
	s.check(s.Write("list.txt", "203.0.113.10\n"))
	s.applyLocal(s.edge, policy)
	s.check(s.Write("list.txt", "# retired\n"))
	s.says(s.applyLocal(s.edge, policy, "--json"), "keeps its last members")
	s.open(s.office, "10.2.0.10", "203.0.113.10:443")

	agent := must(s.Spawn(t.Context(), s.edge, "edge", "agent", "--policy", "policy.yaml", "--device", "edge", "--state", "edge"))
	s.check(s.Write("list.txt", "203.0.113.20\n"))
	s.open(s.office, "10.2.0.10", "203.0.113.20:443")
	s.closed(s.office, "10.2.0.10", "203.0.113.10:443")
	s.says(s.run("groups", "show", "g", "--local", "--state", "edge"), "203.0.113.20")

	s.write("zones: [")
	agent.Signal(syscall.SIGHUP)
	s.until("the agent has refused the policy", func() bool { return strings.Contains(s.Log("edge"), "was not applied") })
	s.write(guestsMayReach("{}", "net:203.0.113.200"))
	agent.Signal(syscall.SIGHUP)
	s.open(s.office, "10.2.0.10", "203.0.113.200:443")
}

// The members that stay are next to the ones that come and go, so their ranges keep splitting and merging.
func TestSteadyMembersSurviveChurn(t *testing.T) {
	const rounds = 1000
	s := newSite(t)
	web := s.publisher(s.Control)
	publish := func(round int) {
		web.put("/list", "203.0.113.10\n203.0.113.20\n%s\n%s\n", []string{"203.0.113.9", "203.0.113.11", "203.0.113.40"}[round%3], []string{"203.0.113.21", "203.0.113.19"}[round%2])
	}
	publish(0)
	s.serve()
	s.apply(zones + firewalls + rejectRest + `
groups: {g: {type: feed, members: "` + publisherURL + `/list"}}
rules:
  - {action: drop, source: "net:+g", dest: fw, service: udp/1}
  - {action: accept, source: net, dest: fw, service: udp/1}
  - {action: accept, source: "net:+g", dest: fw, service: udp/2}
`)
	s.agent(s.edge)
	s.await(lab.Settled(1))
	s.nft(s.edge, `add table inet t; add chain inet t before { type filter hook input priority -10; }; add chain inet t after { type filter hook input priority 100; }
		add rule inet t before udp dport 2 counter; add rule inet t after udp dport 1 counter drop; add rule inet t after udp dport 2 counter drop`)

	client, token := s.httpClient(), s.admin().Token
	var stop atomic.Bool
	var senders sync.WaitGroup
	defer senders.Wait()
	defer stop.Store(true)
	for port, from := range map[uint16]string{1: "203.0.113.10:4000", 2: "203.0.113.20:4000"} {
		conn := must(s.internet.ListenUDP(from))
		senders.Go(func() {
			for n, pace := 0, time.Tick(time.Millisecond); !stop.Load() && n < 5_000_000; n++ {
				_, _ = conn.WriteToUDPAddrPort([]byte{1}, netip.AddrPortFrom(netip.MustParseAddr(public), port))
				if n%20 == 0 {
					<-pace
				}
			}
		})
	}

	changes := s.observe(s.edge)
	for round, deadline := 1, time.Now().Add(8*time.Minute); round <= rounds; round++ {
		publish(round)
		if status, body := s.call(client, token, http.MethodPost, serverAddress+"/v1/groups/g/refresh", api.Nothing{}); status != http.StatusOK {
			t.Fatalf("refreshing: %s", body)
		}
		for pace := time.Tick(time.Millisecond); ; <-pace {
			c := changes()
			if c.Structural() > 0 || time.Now().After(deadline) {
				t.Fatalf("change %d did %+v", round, c)
			}
			if c.Transactions > 0 {
				break
			}
		}
	}
	stop.Store(true)
	senders.Wait()

	var counts []int
	for _, rest := range strings.Split(s.nft(s.edge, "list table inet t"), "counter packets ")[1:] {
		counts = append(counts, 0)
		must(fmt.Sscan(rest, &counts[len(counts)-1]))
	}
	sent, leaked, arrived := counts[0], counts[1], counts[2]
	if t.Logf("%d changes, %d packets from each member", rounds, sent); leaked > 0 || arrived != sent || sent < rounds {
		t.Errorf("%d denied packets got through, and %d of %d allowed ones", leaked, arrived, sent)
	}
}

func TestOnlyChangesOfPolicyCutFormerMembers(t *testing.T) {
	s := newSite(t)
	policy := func(first string) string {
		return zones + firewalls + `
groups: {good: {type: feed, members: good.txt}, bad: {type: feed, members: bad.txt}}
rules:
  - ` + first + `
  - {action: accept, source: "staff:+good", dest: fw}
`
	}
	s.check(errors.Join(s.Write("good.txt", "10.1.0.10"), s.Write("bad.txt", "10.1.0.10")))
	s.applyLocal(s.edge, policy("{action: accept, source: guest, dest: fw}"))
	st := s.connect(s.office, "10.1.0.10", s.edge, "10.1.0.1:1001")
	s.check(s.Write("good.txt", "10.1.0.11"))
	if s.applyLocal(s.edge, policy("{action: accept, source: srv, dest: fw}")); !st.alive() {
		t.Error("leaving a live group, or an unrelated rule, cut a connection")
	}
	if s.applyLocal(s.edge, policy(`{action: drop, source: "staff:+bad", dest: all}`)); !st.silent() {
		t.Error("a new rule that drops the client left its connection open")
	}
}

func TestBootNeverLeavesTheMachineOpen(t *testing.T) {
	s := newSite(t)
	s.edge.Answer(22, 80)
	s.core.Answer(22, 80)
	policy := zones + firewalls + rejectRest + `
groups: {bad: {type: asn, members: 64500}}
rules:
  - {action: accept, source: all, dest: fw, service: ssh}
  - {action: reject, source: "all:+bad", dest: fw}
  - {action: accept, source: all, dest: fw, service: http}
`
	s.check(s.Write("asn.csv", "10.1.0.10,10.1.0.10,64500,Example\n10.4.0.10,10.4.0.10,64500,Example\n"))
	guarded := func(client *lab.Node, from, device string) {
		t.Helper()
		s.open(client, from, device+":22")
		s.closed(client, from, device+":80")
	}

	s.applyLocal(s.core, policy, "--asn-source", "asn.csv")
	s.nft(s.core, "flush ruleset")
	s.refused(s.core, []string{"agent", "--policy", s.write(policy + "typo:"), "--device", "core", "--state", "core", "--asn-source", "asn.csv"}, "typo")
	guarded(s.servers, "10.4.0.10", "10.4.0.1")

	s.serve()
	s.apply(policy)
	s.nft(s.core, "flush ruleset")
	s.agent(s.edge)
	s.await(lab.Settled(1))
	s.server.Kill()
	s.agents["edge"].Kill()
	s.nft(s.edge, "flush ruleset")
	s.check(os.RemoveAll(s.Path("edge", "sets")))
	s.agent(s.edge)
	s.until("the agent has loaded what it can", func() bool { return strings.Contains(s.Log("edge"), "without_groups=[bad]") })
	guarded(s.office, "10.1.0.10", "10.1.0.1")
	s.serve()
	s.open(s.office, "10.1.0.11", "10.1.0.1:80")

	s.agents["edge"].Kill()
	s.nft(s.edge, "flush ruleset")
	s.check(s.Write("edge/identity.json", "junk"))
	s.refused(s.edge, []string{"agent", "--state", "edge"}, "identity.json is damaged")
	guarded(s.office, "10.1.0.10", "10.1.0.1")
}
