package main

import (
	"bytes"
	"cmp"
	encoding "encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/lab"
	"sluice/internal/packet"
)

// twin is a firewall whose interfaces all lead to one other node. That node has no addresses: the test
// writes packets onto its links and reads what comes back, so it can be any number of hosts, and a
// dropped packet costs no waiting.
type twin struct {
	t        *testing.T
	firewall *lab.Node
	// tap is a packet socket on the other node. The firewall's own are by family and protocol.
	tap     int
	own     map[[2]int]int
	links   map[string]unix.SockaddrLinklayer
	byIndex map[int]string
}

// twinLinks has the firewall's addresses. The first interface has the default routes.
var twinLinks = [][]string{
	{"eth0", "198.51.100.1/24", "198.51.100.5/24", "2001:db8:ff::1/64"},
	{"eth1", "192.168.1.1/24", "192.168.5.1/24", "2001:db8:1::1/64"},
	{"eth2", "192.168.2.1/24", "2001:db8:2::1/64"},
	{"eth3", "192.168.3.1/24", "2001:db8:3::1/64"},
	{"ppp0", "10.8.0.1/24", "2001:db8:8::1/64"},
	{"ppp1", "10.8.1.1/24", "2001:db8:9::1/64"},
}

const gre packet.Proto = 47

func newTwin(t *testing.T, l *lab.Lab, name string) *twin {
	w := &twin{t: t, firewall: l.Node(name), own: map[[2]int]int{}, links: map[string]unix.SockaddrLinklayer{}, byIndex: map[int]string{}}
	wire := l.Node(name+"-wire").Set("ipv6/conf/default/disable_ipv6", "1")
	w.firewall.Set("ipv6/icmp/ratemask", "\n")
	for _, link := range twinLinks {
		l.Link(w.firewall.Port(link[0], link[1:]...), wire.Port(link[0]))
		must(0, l.Err())
		near, far := must(w.firewall.Links.LinkByName(link[0])), must(wire.Links.LinkByName(link[0]))
		must(0, w.firewall.Links.LinkSetARPOff(near))
		address := unix.SockaddrLinklayer{Ifindex: far.Attrs().Index, Halen: 6}
		copy(address.Addr[:], near.Attrs().HardwareAddr)
		w.links[link[0]], w.byIndex[address.Ifindex] = address, link[0]
	}
	w.firewall.Route("198.51.100.2").Route("2001:db8:ff::2")
	must(0, l.Err())

	socket := func(n *lab.Node, domain, kind, proto int) (fd int) {
		must(0, n.Do(func() (err error) {
			fd, err = unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, proto)
			return err
		}))
		t.Cleanup(func() { _ = unix.Close(fd) })
		return fd
	}
	w.tap = socket(wire, unix.AF_PACKET, unix.SOCK_DGRAM, int(networkOrder(unix.ETH_P_ALL)))
	must(0, unix.SetsockoptInt(w.tap, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1))
	for domain, icmp := range map[int]packet.Proto{unix.AF_INET: packet.ICMP, unix.AF_INET6: packet.ICMPv6} {
		for _, proto := range []packet.Proto{packet.TCP, packet.UDP, icmp, gre, unix.IPPROTO_RAW} {
			w.own[[2]int{domain, int(proto)}] = socket(w.firewall, domain, unix.SOCK_RAW, int(proto))
		}
	}
	return w
}

func networkOrder(n uint16) uint16 {
	return encoding.NativeEndian.Uint16(encoding.BigEndian.AppendUint16(nil, n))
}

func checksum(parts ...[]byte) uint16 {
	var sum uint32
	for pair := range slices.Chunk(slices.Concat(parts...), 2) {
		sum += uint32(encoding.BigEndian.Uint16(pair))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}

// firstPacket returns a connection's first packet. The mark comes back in whatever answers or quotes it.
func firstPacket(h packet.Header, mark []byte) []byte {
	be := encoding.BigEndian
	ports, token := be.AppendUint16(be.AppendUint16(nil, h.SrcPort), h.DstPort), append(slices.Clone(mark), 0)
	body, sumAt := slices.Concat([]byte{0, 0, 8, 0}, token), -1
	switch h.Proto {
	case packet.TCP:
		body, sumAt = slices.Concat(ports, token, []byte{0, 0, 0, 0, 5 << 4, 2, 0xff, 0xff, 0, 0, 0, 0}), 16
	case packet.UDP:
		body, sumAt = slices.Concat(ports, []byte{0, 12, 0, 0}, token), 6
	case packet.ICMP, packet.ICMPv6:
		body, sumAt = slices.Concat([]byte{byte(h.DstPort), 0, 0, 0}, ports[:2], []byte{0, 1}, token, make([]byte, 8)), 2
	default:
	}
	addrs := slices.Concat(h.Src.AsSlice(), h.Dst.AsSlice())
	pseudo := append(slices.Clone(addrs), 0, byte(h.Proto), 0, byte(len(body)))
	if h.Proto == packet.ICMP {
		pseudo = nil
	}
	if sumAt >= 0 {
		be.PutUint16(body[sumAt:], cmp.Or(checksum(pseudo, body), 0xffff))
	}
	if h.Src.Is6() {
		return slices.Concat([]byte{6 << 4, 0, 0, 0, 0, byte(len(body)), byte(h.Proto), 64}, addrs, body)
	}
	header := append([]byte{4<<4 | 5, 0, 0, byte(20 + len(body)), 0, 0, 0, 0, 64, byte(h.Proto), 0, 0}, addrs...)
	be.PutUint16(header[10:], checksum(header))
	return append(header, body...)
}

// send sends a flow's first packet, waits, and says what became of it.
func (w *twin) send(f packet.Flow, serial int, wait time.Duration) string {
	mark := []byte{0xa0 | byte(serial>>16), byte(serial >> 8), byte(serial)}
	domain, ether, to := unix.AF_INET, uint16(unix.ETH_P_IP), unix.Sockaddr(&unix.SockaddrInet6{Addr: f.Dst.As16()})
	if f.Src.Is6() {
		domain, ether = unix.AF_INET6, unix.ETH_P_IPV6
	} else {
		to = &unix.SockaddrInet4{Addr: f.Dst.As4()}
	}
	fd := w.own[[2]int{domain, unix.IPPROTO_RAW}]
	if link, arrives := w.links[f.In]; arrives {
		link.Protocol = networkOrder(ether)
		fd, to = w.tap, &link
	}
	if err := unix.Sendto(fd, firstPacket(f.Header, mark), 0, to); err != nil && !errors.Is(err, unix.EPERM) {
		w.t.Fatalf("sending %v: %v", f, err)
	}
	time.Sleep(wait)

	verdict := "drop"
	see := func(place string, src, dst netip.Addr, proto packet.Proto, body []byte) {
		answer := proto != f.Proto || proto == packet.TCP && body[13] != 2 || proto.IsICMP() && uint16(body[0]) != f.DstPort
		switch {
		case !bytes.Contains(body, mark) || proto.IsICMP() && body[0] == map[packet.Proto]byte{packet.ICMP: 5, packet.ICMPv6: 137}[proto]:
		case !answer && proto.HasPorts():
			verdict = fmt.Sprintf("accept: %s sees %s -> %s port %d", place, src, dst, encoding.BigEndian.Uint16(body[2:]))
		case !answer:
			verdict = fmt.Sprintf("accept: %s sees %s -> %s", place, src, dst)
		case verdict == "drop":
			verdict = "reject"
		}
	}
	drain(w.tap, func(data []byte, from unix.Sockaddr) {
		if src, dst, proto, body := splitPacket(data); len(body) >= 8 {
			see(w.byIndex[from.(*unix.SockaddrLinklayer).Ifindex], src, dst, proto, body)
		}
	})
	for key, fd := range w.own {
		if key[0] != domain {
			continue
		}
		drain(fd, func(data []byte, from unix.Sockaddr) {
			if six, ok := from.(*unix.SockaddrInet6); ok {
				see("fw", netip.AddrFrom16(six.Addr), netip.IPv6Unspecified(), packet.Proto(key[1]), data)
			} else {
				src, dst, proto, body := splitPacket(data)
				see("fw", src, dst, proto, body)
			}
		})
	}
	return verdict
}

func drain(fd int, each func([]byte, unix.Sockaddr)) {
	var buffer [256]byte
	for {
		n, from, err := unix.Recvfrom(fd, buffer[:], 0)
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		if err == nil {
			each(buffer[:n], from)
		}
	}
}

func splitPacket(data []byte) (src, dst netip.Addr, proto packet.Proto, body []byte) {
	if data[0]>>4 == 6 {
		return netip.AddrFrom16([16]byte(data[8:])), netip.AddrFrom16([16]byte(data[24:])), packet.Proto(data[6]), data[40:]
	}
	return netip.AddrFrom4([4]byte(data[12:])), netip.AddrFrom4([4]byte(data[16:])), packet.Proto(data[9]), data[4*(data[0]&15):]
}
