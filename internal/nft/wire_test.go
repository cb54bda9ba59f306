package nft_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"sluice/internal/packet"
	"sluice/internal/policytest"
)

// rig puts single packets through a device on any pair of interfaces, and sees what comes of them.
//
// A table of its own logs and then drops whatever gets past everything else. So no connection is
// ever confirmed, and each packet is judged as the first of its flow.
type rig struct {
	*device
	inject  int
	raw     map[packet.Family]int
	log     *mdnetlink.Conn
	links   map[string]netlink.Link
	farEnds map[string]int
}

const (
	sentinelPort = 9
	watcher      = `table inet watch {
	chain first { type filter hook prerouting priority -400; udp dport 9 log group 1 drop; }
	chain arrived { type filter hook input priority 1000; log group 1 drop; }
	chain leaving { type filter hook postrouting priority 1000; icmpv6 type { 130-143 } drop; log group 1 drop; }
}`
)

// ownAddress is the address of the device's i-th interface.
func ownAddress(iface string, f packet.Family) netip.Addr {
	for i, name := range policytest.Interfaces {
		if name == iface && f == packet.IPv4 {
			return netip.AddrFrom4([4]byte{100, 64, byte(i), 1})
		} else if name == iface {
			return netip.MustParseAddr(fmt.Sprintf("fd00:%d::1", i+1))
		}
	}
	return netip.Addr{}
}

func newRig(d *device) *rig {
	r := &rig{device: d, raw: map[packet.Family]int{}, links: map[string]netlink.Link{}, farEnds: map[string]int{}}
	far := d.lab.Node("far").Set("ipv6/conf/default/disable_ipv6", "1")
	d.Forward().Set("ipv4/conf/all/send_redirects", "0").Set("ipv4/conf/default/send_redirects", "0")
	for _, name := range policytest.Interfaces {
		d.lab.Link(d.Port(name, ownAddress(name, packet.IPv4).String()+"/24", ownAddress(name, packet.IPv6).String()+"/64"), far.Port(name))
		if d.lab.Err() != nil {
			d.t.Fatal(d.lab.Err())
		}
		r.links[name], r.farEnds[name] = must(d.Links.LinkByName(name)), must(far.Links.LinkByName(name)).Attrs().Index
	}
	d.nft(watcher)
	err := errors.Join(
		far.Do(func() error {
			r.inject = must(unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))
			return nil
		}),
		d.Do(func() error {
			r.raw[packet.IPv4] = must(unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW))
			r.raw[packet.IPv6] = must(unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW))
			r.log = must(mdnetlink.Dial(unix.NETLINK_NETFILTER, nil))
			return nil
		}))
	if err != nil {
		d.t.Fatal(err)
	}
	d.t.Cleanup(func() {
		_ = errors.Join(unix.Close(r.inject), unix.Close(r.raw[packet.IPv4]), unix.Close(r.raw[packet.IPv6]), r.log.Close())
	})

	const config, command, mode, threshold, bind, copyPacket = 1, 1, 2, 5, 1, 2
	must(r.log.Execute(mdnetlink.Message{
		Header: mdnetlink.Header{Type: unix.NFNL_SUBSYS_ULOG<<8 | config, Flags: mdnetlink.Request | mdnetlink.Acknowledge},
		Data: append([]byte{unix.AF_UNSPEC, 0, 0, 1}, must(mdnetlink.MarshalAttributes([]mdnetlink.Attribute{
			{Type: command, Data: []byte{bind}}, {Type: mode, Data: []byte{0, 0, 1, 0, copyPacket, 0}}, {Type: threshold, Data: []byte{0, 0, 0, 1}},
		}))...),
	}))
	return r
}

// sighting is what became of a packet.
type sighting struct {
	Verdict packet.Verb
	// Header is how an accepted packet ended up.
	Header packet.Header
}

// send puts a flow's first packet through the device. Whatever is not the device's own leaves by via.
func (r *rig) send(f packet.Flow, via string) sighting {
	family := f.Family()
	route := &netlink.Route{Dst: netipx.PrefixIPNet(netip.PrefixFrom(f.Src, 0).Masked()), LinkIndex: r.links[via].Attrs().Index}
	r.check(r.Links.RouteReplace(route))
	if _, _, local := f.LocalEnd(); local {
		own := map[bool]netip.Addr{true: f.Src, false: f.Dst}[f.In == ""]
		route := &netlink.Route{Dst: netipx.AddrIPNet(own), Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, LinkIndex: 1, Scope: unix.RT_SCOPE_HOST}
		r.check(r.Links.RouteAdd(route))
		defer func() { r.check(r.Links.RouteDel(route)) }()
	}

	if f.In == "" {
		var to unix.Sockaddr = &unix.SockaddrInet6{Addr: f.Dst.As16(), ZoneId: uint32(r.links[via].Attrs().Index)}
		if family == packet.IPv4 {
			to = &unix.SockaddrInet4{Addr: f.Dst.As4()}
		}
		if err := unix.Sendto(r.raw[family], marshal(f.Header), 0, to); !errors.Is(err, unix.EPERM) {
			r.check(err)
		}
	} else {
		r.arrive(f.In, f.Header)
	}
	r.arrive(via, packet.Header{Proto: packet.UDP, Src: netip.MustParseAddr("192.0.2.99"), Dst: netip.MustParseAddr("192.0.2.98"), DstPort: sentinelPort})

	seen := sighting{Verdict: packet.Drop}
	r.check(r.log.SetReadDeadline(time.Now().Add(30 * time.Second)))
	for {
		for _, m := range must(r.log.Receive()) {
			const payload = 9
			for _, a := range must(mdnetlink.UnmarshalAttributes(m.Data[4:])) {
				if a.Type != payload {
					continue
				}
				switch h, refusal := unmarshal(a.Data); {
				case h.Proto == packet.UDP && h.DstPort == sentinelPort:
					return seen
				case refusal:
					seen.Verdict = packet.Reject
				case h.Proto == f.Proto:
					seen = sighting{packet.Accept, h}
				}
			}
		}
	}
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) arrive(iface string, h packet.Header) {
	etherType := map[packet.Family]uint16{packet.IPv4: unix.ETH_P_IP, packet.IPv6: unix.ETH_P_IPV6}[h.Family()]
	to := &unix.SockaddrLinklayer{Ifindex: r.farEnds[iface], Halen: 6, Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, etherType))}
	copy(to.Addr[:], r.links[iface].Attrs().HardwareAddr)
	r.check(unix.Sendto(r.inject, marshal(h), 0, to))
}

func checksum(parts ...[]byte) uint16 {
	sum := 0
	for _, part := range parts {
		for i := 0; i < len(part); i += 2 {
			sum += int(binary.BigEndian.Uint16(part[i:]))
		}
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}

func marshal(h packet.Header) []byte {
	const size = 20
	body := make([]byte, size)
	pseudo := append(append(h.Src.AsSlice(), h.Dst.AsSlice()...), 0, byte(h.Proto), 0, size)
	if h.Proto.HasPorts() {
		binary.BigEndian.PutUint32(body, uint32(h.SrcPort)<<16|uint32(h.DstPort))
	}
	switch h.Proto {
	case packet.TCP:
		body[12], body[13], body[14] = 5<<4, 0x02, 0xff
		binary.BigEndian.PutUint16(body[16:], checksum(pseudo, body))
	case packet.UDP:
		body[5] = size
		binary.BigEndian.PutUint16(body[6:], checksum(pseudo, body))
	case packet.ICMP:
		body[0] = byte(h.DstPort)
		binary.BigEndian.PutUint16(body[2:], checksum(body))
	case packet.ICMPv6:
		body[0] = byte(h.DstPort)
		binary.BigEndian.PutUint16(body[2:], checksum(pseudo, body))
	default:
	}
	if h.Family() == packet.IPv6 {
		return append(append([]byte{6 << 4, 0, 0, 0, 0, size, byte(h.Proto), 64}, pseudo[:2*net.IPv6len]...), body...)
	}
	ip := append([]byte{0x45, 0, 0, 20 + size, 0, 1, 0, 0, 64, byte(h.Proto), 0, 0}, pseudo[:2*net.IPv4len]...)
	binary.BigEndian.PutUint16(ip[10:], checksum(ip))
	return append(ip, body...)
}

// unmarshal reads a header, and says whether the packet is a reset or an ICMP "unreachable".
func unmarshal(data []byte) (h packet.Header, refusal bool) {
	if data[0]>>4 == 4 {
		h.Proto, h.Src, h.Dst, data = packet.Proto(data[9]), netip.AddrFrom4([4]byte(data[12:])), netip.AddrFrom4([4]byte(data[16:])), data[20:]
	} else {
		h.Proto, h.Src, h.Dst, data = packet.Proto(data[6]), netip.AddrFrom16([16]byte(data[8:])), netip.AddrFrom16([16]byte(data[24:])), data[40:]
	}
	if h.Proto.HasPorts() {
		h.SrcPort, h.DstPort = binary.BigEndian.Uint16(data), binary.BigEndian.Uint16(data[2:])
	} else if h.Proto.IsICMP() {
		h.DstPort = uint16(data[0])
	}
	return h, h.IsICMPError() || h.Proto == packet.TCP && data[13]&0x04 != 0
}
