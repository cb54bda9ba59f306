package packet

import (
	"fmt"
	"strconv"
	"strings"
)

// Proto is an IP protocol number.
type Proto uint8

// The protocols that Sluice looks into or names.
const (
	ICMP   Proto = 1
	IGMP   Proto = 2
	TCP    Proto = 6
	UDP    Proto = 17
	ICMPv6 Proto = 58
	OSPF   Proto = 89
	VRRP   Proto = 112
	SCTP   Proto = 132
)

var protoNames = map[Proto]string{
	ICMP: "icmp", IGMP: "igmp", 4: "ipip", TCP: "tcp", UDP: "udp", 47: "gre", 50: "esp", 51: "ah",
	ICMPv6: "icmpv6", OSPF: "ospf", 103: "pim", VRRP: "vrrp", SCTP: "sctp",
}

var icmpTypes = map[Proto]map[uint16]string{
	ICMP: {
		0: "echo-reply", 3: "destination-unreachable", 5: "redirect", 8: "echo-request",
		9: "router-advertisement", 10: "router-solicitation", 11: "time-exceeded", 12: "parameter-problem",
		13: "timestamp-request", 14: "timestamp-reply",
	},
	ICMPv6: {
		1: "destination-unreachable", 2: "packet-too-big", 3: "time-exceeded", 4: "parameter-problem",
		128: "echo-request", 129: "echo-reply", 130: "mld-listener-query", 131: "mld-listener-report",
		132: "mld-listener-done", 133: "router-solicitation", 134: "router-advertisement",
		135: "neighbor-solicitation", 136: "neighbor-advertisement", 137: "redirect", 143: "mld2-listener-report",
	},
}

// HasPorts reports whether rules can match the protocol's ports.
func (p Proto) HasPorts() bool { return p == TCP || p == UDP || p == SCTP }

// IsICMP reports whether the protocol is either family's ICMP.
func (p Proto) IsICMP() bool { return p == ICMP || p == ICMPv6 }

// Family returns the family that the protocol runs over.
func (p Proto) Family() Family {
	switch p {
	case ICMP:
		return IPv4
	case ICMPv6:
		return IPv6
	default:
		return BothFamilies
	}
}

func (p Proto) String() string {
	if name, ok := protoNames[p]; ok {
		return name
	}
	return fmt.Sprintf("proto/%d", uint8(p))
}

// MarshalText writes the protocol's name.
func (p Proto) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads a protocol's name, or "proto/" and its number.
func (p *Proto) UnmarshalText(text []byte) error {
	if number, ok := strings.CutPrefix(string(text), "proto/"); ok {
		n, err := strconv.ParseUint(number, 10, 8)
		if err != nil {
			return fmt.Errorf("%q is not a protocol number; write one from 0 to 255, like proto/89", number)
		}
		*p = Proto(n)
		return nil
	}
	for proto, name := range protoNames {
		if name == string(text) {
			*p = proto
			return nil
		}
	}
	return fmt.Errorf("unknown protocol %q; write tcp, udp, sctp, icmp, or a number like proto/89", text)
}
