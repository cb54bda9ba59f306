package machine

import (
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/ti-mo/conntrack"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/nft"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// listenFor is how long a router that was tracking nothing watches its traffic before the first rules.
const listenFor = time.Second

// takeover is what was learnt of the open connections before a machine's first rules.
type takeover struct {
	// watched says that the traffic had to be watched.
	watched bool
	// accepted has the connections to the machine's listening ports, as their clients opened them.
	accepted map[packet.Header]bool
}

// beginTracking prepares for a machine's first rules, so that they do not break what is open and permitted.
//
// The kernel takes whoever speaks first on an untracked connection for the one that opened it. If that
// is the server, its packets would be refused. So connections have to be entered the right way round.
func (m *Machine) beginTracking(mayWatch bool) (t takeover, err error) {
	t.accepted = map[packet.Header]bool{}
	if !mayWatch {
		return t, m.trackOwnSockets(t.accepted)
	}
	entries, err := m.tracker.Dump(nil)
	if err == nil {
		err = m.trackOwnSockets(t.accepted)
	}
	if err != nil || len(entries) > 0 || !hasForwarded() {
		return t, err
	}
	if _, err := m.kernel.Apply(nft.Tracking()); err != nil {
		return t, err
	}
	time.Sleep(listenFor)
	t.watched = true
	return t, nil
}

// turnRound mends the connections that were picked up from the server's side. The rules must be in
// force by now, or the server's next packet could put the wrong entry back.
//
// Only one whose direction is in doubt gets the benefit of it. Most machines may send anywhere, so
// nearly every connection that they refuse would be permitted the other way round.
func (m *Machine) turnRound(members program.Members, t takeover) error {
	entries, err := m.tracker.Dump(nil)
	if err != nil {
		return err
	}
	routes, err := openRoutes()
	if err != nil {
		return err
	}
	defer routes.handle.Close()
	r := reviewer{routes: routes, now: program.NewJudge(m.running, members)}
	for _, entry := range entries {
		c := newConnection(entry)
		joinedLate := c.joinedLate() || t.watched && c.arrived.Proto == packet.UDP && c.Status.SeenReply()
		if !joinedLate || c.arrived != c.left || t.accepted[c.arrived] {
			continue
		}
		if t.accepted[reversed(c.arrived)] || !fromClient(c.arrived) && r.passesOnlyReversed(c) {
			if err := m.turn(c); err != nil {
				return err
			}
		}
	}
	return nil
}

// joinedLate reports whether a TCP connection is older than its entry.
func (c connection) joinedLate() bool {
	return c.ProtoInfo.TCP != nil && c.ProtoInfo.TCP.OriginalFlags&liberal != 0 && c.ProtoInfo.TCP.ReplyFlags&liberal != 0
}

// fromClient reports whether a header goes from a port that systems hand to clients, to one that they do not.
func fromClient(h packet.Header) bool {
	const firstEphemeral = 32768
	return h.SrcPort >= firstEphemeral && h.DstPort < firstEphemeral
}

// seemsBackwards is for forwarded connections only, since the machine's own were entered from its sockets.
func (r reviewer) seemsBackwards(c connection) bool {
	return c.joinedLate() && c.arrived == c.left && fromClient(reversed(c.arrived)) && !r.routes.isOwn(c.arrived.Src) && !r.routes.isOwn(c.arrived.Dst)
}

func (r reviewer) passesOnlyReversed(c connection) bool {
	return !r.passage(r.now, c, c.arrived).Passes() && r.passage(r.now, c, reversed(c.arrived)).Passes()
}

// turn replaces an entry by one in the other direction.
func (m *Machine) turn(c connection) error {
	return errors.Join(ignoreGone(m.tracker.Delete(c.key())), m.track(reversed(c.arrived)))
}

// liberal is conntrack's flag for a TCP connection whose window it cannot check, as it missed the
// start. The flag is in one byte, and its mask in the other.
const liberal = 0x0808

// track enters a connection as established, unless it is tracked already.
func (m *Machine) track(h packet.Header) error {
	const tcpEstablished, tcpSeconds, udpSeconds = 3, 5 * 24 * 60 * 60, 120
	status := conntrack.StatusConfirmed | conntrack.StatusSeenReply | conntrack.StatusAssured
	entry := conntrack.NewFlow(uint8(h.Proto), status, h.Src, h.Dst, h.SrcPort, h.DstPort, udpSeconds, 0)
	if h.Proto == packet.TCP {
		entry.Timeout = tcpSeconds
		entry.ProtoInfo.TCP = &conntrack.ProtoInfoTCP{State: tcpEstablished, OriginalFlags: liberal, ReplyFlags: liberal}
	}
	if err := m.tracker.Create(entry); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// trackOwnSockets enters the machine's own TCP connections. One on a listening port was opened from outside, and is noted in accepted.
func (m *Machine) trackOwnSockets(accepted map[packet.Header]bool) error {
	var sockets []*netlink.Socket
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		// A kernel without socket diagnostics, or without IPv6, leaves these to be picked up as they speak.
		found, _ := netlink.SocketDiagTCP(family)
		sockets = append(sockets, found...)
	}
	listening := map[uint16]bool{}
	for _, s := range sockets {
		listening[s.ID.SourcePort] = listening[s.ID.SourcePort] || s.State == netlink.TCP_LISTEN
	}
	for _, s := range sockets {
		near, _ := netip.AddrFromSlice(s.ID.Source)
		far, _ := netip.AddrFromSlice(s.ID.Destination)
		h := packet.Header{Proto: packet.TCP, Src: near.Unmap(), SrcPort: s.ID.SourcePort, Dst: far.Unmap(), DstPort: s.ID.DestinationPort}
		if s.State != netlink.TCP_ESTABLISHED || h.Dst.IsLoopback() {
			continue
		}
		if listening[h.SrcPort] {
			h = reversed(h)
			accepted[h] = true
		}
		if err := m.track(h); err != nil {
			return err
		}
	}
	return nil
}

// hasForwarded reports whether the machine has forwarded a packet since it started.
func hasForwarded() bool {
	v4, _ := os.ReadFile("/proc/net/snmp") // Missing counters count as zero.
	if lines := strings.SplitN(string(v4), "\n", 3); len(lines) == 3 {
		names, values := strings.Fields(lines[0]), strings.Fields(lines[1])
		if i := slices.Index(names, "ForwDatagrams"); i >= 0 && i < len(values) && values[i] != "0" {
			return true
		}
	}
	v6, _ := os.ReadFile("/proc/net/snmp6")
	fields := strings.Fields(string(v6))
	i := slices.Index(fields, "Ip6OutForwDatagrams")
	return i >= 0 && i+1 < len(fields) && fields[i+1] != "0"
}
