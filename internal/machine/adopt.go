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

// beginTracking prepares for a machine's first rules, so that they do not break what is open and permitted.
// It reports whether it had to watch the traffic.
//
// The kernel takes whoever speaks first on an untracked connection for the one that opened it. If that
// is the server, its packets would be refused. So connections have to be entered the right way round.
func (m *Machine) beginTracking(mayWatch bool) (watched bool, err error) {
	if !mayWatch {
		return false, m.trackOwnSockets()
	}
	entries, err := m.tracker.Dump(nil)
	if err == nil {
		err = m.trackOwnSockets()
	}
	if err != nil || len(entries) > 0 || !hasForwarded() {
		return false, err
	}
	if _, err := m.kernel.Apply(nft.Tracking()); err != nil {
		return false, err
	}
	time.Sleep(listenFor)
	return true, nil
}

// turnRound mends the connections that were picked up from the server's side. The rules must be in
// force by now, or the server's next packet could put the wrong entry back.
func (m *Machine) turnRound(members program.Members, watched bool) error {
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
		reverse := reversed(c.arrived)
		joinedLate := watched && c.arrived.Proto == packet.UDP && c.Status.SeenReply() ||
			c.ProtoInfo.TCP != nil && c.ProtoInfo.TCP.OriginalFlags&liberal != 0 && c.ProtoInfo.TCP.ReplyFlags&liberal != 0
		if joinedLate && c.arrived == c.left && !r.passage(r.now, c, c.arrived).Passes() && r.passage(r.now, c, reverse).Passes() {
			if err := errors.Join(ignoreGone(m.tracker.Delete(c.key())), m.track(reverse)); err != nil {
				return err
			}
		}
	}
	return nil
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

// trackOwnSockets enters the machine's own TCP connections. One on a listening port was opened from outside.
func (m *Machine) trackOwnSockets() error {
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
