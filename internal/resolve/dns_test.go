package resolve

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"

	"sluice/internal/live"
)

// nameServer answers on loopback, over UDP and TCP.
type nameServer struct {
	t       *testing.T
	mu      sync.Mutex
	records []dns.RR
	// codes has the response code by query type. With silent, there is no response.
	codes map[uint16]int
	// whole answers with every record, whatever was asked. Otherwise aliases are left for the client to follow.
	whole bool
}

const silent = -1

func serveNames(t *testing.T) (*nameServer, *Resolver) {
	s, c := &nameServer{t: t}, config(t)
	var udp net.PacketConn
	var tcp net.Listener
	var listen net.ListenConfig
	for tries := 0; udp == nil; tries++ {
		var err error
		tcp, err = listen.Listen(t.Context(), "tcp", "127.0.0.1:0")
		must(t, err)
		if udp, err = listen.ListenPacket(t.Context(), "udp", tcp.Addr().String()); err != nil {
			if must(t, tcp.Close()); tries > 10 {
				t.Fatal(err)
			}
		}
	}
	for _, server := range []*dns.Server{{PacketConn: udp}, {Listener: tcp}} {
		started := make(chan struct{})
		server.Handler, server.NotifyStartedFunc = s, func() { close(started) }
		go func() { _ = server.ActivateAndServe() }()
		<-started
		t.Cleanup(func() { must(t, server.Shutdown()) })
	}
	c.Resolvers = live.Resolvers{netip.MustParseAddrPort(tcp.Addr().String())}
	return s, New(c)
}

func (s *nameServer) set(whole bool, codes map[uint16]int, records ...string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.whole, s.codes, s.records = whole, codes, nil
	for _, text := range records {
		record, err := dns.NewRR(text)
		must(s.t, err)
		s.records = append(s.records, record)
	}
}

func (s *nameServer) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	s.mu.Lock()
	defer s.mu.Unlock()
	q := query.Question[0]
	if s.codes[q.Qtype] == silent {
		return
	}
	msg := new(dns.Msg).SetRcode(query, s.codes[q.Qtype])
	for _, record := range s.records {
		if h := record.Header(); s.whole || strings.EqualFold(h.Name, q.Name) && (h.Rrtype == q.Qtype || h.Rrtype == dns.TypeCNAME) {
			msg.Answer = append(msg.Answer, record)
		}
	}
	if w.LocalAddr().Network() == "udp" {
		msg.Truncate(int(query.IsEdns0().UDPSize()))
	}
	_ = w.WriteMsg(msg) // The client may have given up.
}

func TestAliases(t *testing.T) {
	s, r := serveNames(t)
	for _, whole := range []bool{true, false} {
		s.set(whole, nil, "c.test. 900 A 192.0.2.1", "c.test. 900 AAAA 2001:db8::1", "b.test. 40 CNAME C.test.", "a.test. 900 CNAME b.test.",
			"other.test. 900 A 192.0.2.66", "x.test. 9 CNAME y.test.", "y.test. 9 CNAME x.test.", "dangling.test. 9 CNAME nothing.test.")
		g := refresh(t, r, group(live.DNS, "a.test"))
		expect(t, g, "192.0.2.1 2001:db8::1", "")
		if wait := g.Next.Sub(g.Refreshed); wait != 30*time.Second || g.Source != "resolver "+r.Resolvers[0].String() {
			t.Errorf("next after %v, source %q", wait, g.Source)
		}
		expect(t, refresh(t, r, group(live.DNS, "x.test")), "", "loop of aliases")
		expect(t, refresh(t, r, group(live.DNS, "dangling.test")), "", "has no address")
	}
}

func TestTruncatedAnswerIsFetchedOverTCP(t *testing.T) {
	s, r := serveNames(t)
	var records []string
	for i := range 256 {
		records = append(records, fmt.Sprint("a.test. 60 A 192.0.2.", i))
	}
	s.set(false, nil, records...)
	expect(t, refresh(t, r, group(live.DNS, "a.test")), "192.0.2.0/24", "")
}

func TestAnswersAccumulateInAnyOrder(t *testing.T) {
	s, r := serveNames(t)
	const one, three = "a.test. 0 A 192.0.2.1", "a.test. 0 A 192.0.2.3"
	g := group(live.DNS, "a.test")
	g.Spec.Grace = time.Hour
	for _, records := range [][]string{{one, three}, {three, one}, {three}} {
		s.set(false, nil, records...)
		g = refresh(t, r, g)
		expect(t, g, "192.0.2.1 192.0.2.3", "")
	}
	if wait := g.Next.Sub(g.Refreshed); len(g.Changes) != 1 || wait != live.MinInterval {
		t.Errorf("changes %v, next after %v", g.Changes, wait)
	}
}

func TestResolverFailuresKeepTheMembers(t *testing.T) {
	s, r := serveNames(t)
	s.set(false, nil, "a.test. 0 A 192.0.2.1", "a.test. 0 AAAA 2001:db8::1")
	g := group(live.DNS, "a.test")
	g.Spec.Grace = time.Nanosecond // Only a failure keeps an address.
	g = refresh(t, r, g)
	for code, problem := range map[int]string{
		dns.RcodeServerFailure: "SERVFAIL", dns.RcodeRefused: "REFUSED", dns.RcodeNameError: "does not exist (NXDOMAIN)",
		dns.RcodeSuccess: "has no address", silent: "timeout",
	} {
		s.set(false, map[uint16]int{dns.TypeA: code, dns.TypeAAAA: code})
		patience := time.Minute
		if code == silent {
			patience = 50 * time.Millisecond
		}
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		expect(t, r.Refresh(ctx, []live.Group{g})[0], "192.0.2.1 2001:db8::1", problem)
		cancel()
	}
	s.set(false, map[uint16]int{dns.TypeAAAA: dns.RcodeServerFailure}, "a.test. 60 A 192.0.2.3")
	expect(t, refresh(t, r, g), "192.0.2.3 2001:db8::1", "the AAAA query")
}
