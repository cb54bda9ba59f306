package packet

import (
	"slices"

	"sluice/internal/addrset"
)

// Allowance is traffic on one link that an interface can be told to pass ahead of all rules.
type Allowance string

// Allowances lists them all.
var Allowances = []Allowance{"dhcp-client", "dhcp-server", "mdns", "vrrp", "ospf"}

// Direction tells traffic to the device from traffic that it sends.
type Direction bool

// The directions.
const (
	Inbound  Direction = true
	Outbound Direction = false
)

// Boxes returns what the allowance passes in one direction.
func (a Allowance) Boxes(dir Direction) []Box {
	// DHCP matches no addresses: a client has none yet, and DHCPv6 servers may answer from a global one.
	toClient := []Box{udp(IPv4, 68, Ranges{One(67)}), udp(IPv6, 546, Ranges{One(547)})}
	toServer := []Box{udp(IPv4, 67, Ranges{{67, 68}}), udp(IPv6, 547, Ranges{{546, 547}})}
	switch a {
	case "dhcp-client":
		if dir == Inbound {
			return toClient
		}
		return toServer
	case "dhcp-server":
		if dir == Inbound {
			return toServer
		}
		// A server answers relays on the port that it listens on itself.
		return append(toClient, udp(IPv4, 67, Ranges{One(67)}), udp(IPv6, 547, Ranges{One(547)}))
	case "mdns":
		v4, v6 := udp(IPv4, 5353, nil), udp(IPv6, 5353, nil)
		v4.Dst, v6.Dst = addrset.MustParse("224.0.0.251"), addrset.MustParse("ff02::fb")
		return []Box{v4, v6}
	case "vrrp":
		return []Box{protocol(IPv4, VRRP), protocol(IPv6, VRRP)}
	case "ospf":
		return []Box{protocol(IPv4, OSPF), protocol(IPv6, OSPF)}
	}
	return nil
}

func protocol(f Family, p Proto) Box {
	b := Everything(f)
	b.Protos = Ranges{One(uint16(p))}
	return b
}

func udp(f Family, port uint16, from Ranges) Box {
	b := protocol(f, UDP)
	b.DstPorts, b.SrcPorts = Ranges{One(port)}, from
	return b
}

// LinkControl is what keeps a device on its links: neighbour discovery (RFC 4861) and multicast
// membership (RFC 3376, RFC 3810). It passes to and from the device on every interface.
var LinkControl = func() []Box {
	discovery, membership := protocol(IPv6, ICMPv6), protocol(IPv4, IGMP)
	discovery.DstPorts = Ranges{{130, 136}, One(143)}
	membership.Dst = addrset.MustParse("224.0.0.0/4")
	return []Box{discovery, membership}
}()

// IsICMPError reports whether the header is an error about another packet. It never starts a
// connection: it passes if it belongs to a permitted one, and is invalid otherwise.
func (h Header) IsICMPError() bool {
	return h.Proto == ICMP && slices.Contains([]uint16{3, 4, 5, 11, 12}, h.DstPort) || h.Proto == ICMPv6 && h.DstPort < 128
}

// AnyContains reports whether a header is in one of the boxes.
func AnyContains(boxes []Box, h Header) bool {
	return slices.ContainsFunc(boxes, func(b Box) bool { return b.Contains(h) })
}

// LocalEnd returns the direction and the interface of a flow to or from the device.
func (f Flow) LocalEnd() (dir Direction, iface string, ok bool) {
	switch {
	case f.In != "" && f.Out == "":
		return Inbound, f.In, true
	case f.In == "" && f.Out != "":
		return Outbound, f.Out, true
	}
	return Inbound, "", false
}
