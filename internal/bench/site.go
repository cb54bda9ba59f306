package bench

import (
	"context"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/lab"
)

// site is a router between a client on "lan" (eth0) and a sink on "dmz" (eth1), which counts what arrives.
type site struct {
	*trial
	client, router, sink *lab.Node
	// own is the site's lab. Closing it ends all that runs there, and otherwise that happens with the trial.
	own *lab.Lab
}

func (s *site) close() { s.own.Close() }

var clientAddr = netip.MustParseAddr("10.1.0.2")

// dmz is routed to the sink, which has none of its addresses and so never answers.
const dmz = "10.128.0.0/9"

func (t *trial) newSite() *site {
	own := lab.New()
	t.labs = append(t.labs, own)
	s := &site{t, own.Node("client"), own.Node("router"), own.Node("sink"), own}
	for _, n := range []*lab.Node{s.client, s.router, s.sink} {
		n.Set("ipv6/conf/default/disable_ipv6", "1") // Its chatter would be counted.
	}
	own.Link(s.client.Port("eth0", "10.1.0.2/24"), s.router.Forward().Port("eth0", "10.1.0.1/24"))
	own.Link(s.sink.Port("eth0", "10.2.0.2/24"), s.router.Port("eth1", "10.2.0.1/24"))
	s.client.Route("10.1.0.1")
	s.router.Route("10.2.0.2", dmz).Route("10.1.0.2")
	t.check(nil)
	return s
}

// flow is UDP that is never answered. So conntrack keeps it new, and the rules judge each of its packets.
type flow struct {
	from netip.Addr
	to   netip.AddrPort
}

// burst is how many packets are sent between looks at the clock.
const burst = 50

// send sends a flow's packets for some time, and returns how many were sent and arrived, and the time that it took.
// The kernel takes each through the router within the call that sends it.
func (s *site) send(f flow, d time.Duration) (sent, arrived int, took time.Duration) {
	var conn net.PacketConn
	anySource := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1) }) // Binding fails without it.
	}}
	s.check(s.client.Do(func() (err error) {
		conn, err = anySource.ListenPacket(s.ctx, "udp4", netip.AddrPortFrom(f.from, 0).String())
		return err
	}))
	defer func() { _ = conn.Close() }()
	to, payload := net.UDPAddrFromAddrPort(f.to), make([]byte, 18)
	before, start := s.received(), time.Now()
	for ; sent == 0 || time.Since(start) < d; sent += burst {
		for range burst {
			if _, err := conn.WriteTo(payload, to); err != nil {
				s.check(err)
			}
		}
	}
	took = time.Since(start)
	return sent, s.received() - before, took
}

func (s *site) received() int {
	link, err := s.sink.Links.LinkByName("eth0")
	s.check(err)
	return int(link.Attrs().Statistics.RxPackets)
}

// expect ends the trial unless a flow passes, or does not.
func (s *site) expect(when string, f flow, passes bool) {
	ctx, cancel := context.WithTimeout(s.ctx, 2*time.Second)
	defer cancel()
	err := lab.Until(ctx, func() bool {
		sent, arrived, _ := s.send(f, 0)
		return passes == (arrived > sent/2) // The odd ARP packet arrives too.
	})
	s.insist(err == nil, "%s, whether %v passes to %v should be %t", when, f.from, f.to, passes)
}

// verify checks with packets that a piece of work is in force.
func (s *site) verify(who string, w work) {
	passing, stopped := w.probes()
	s.expect("under "+who, passing, true)
	s.expect("under "+who, stopped, false)
}
