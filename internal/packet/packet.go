// Package packet names the parts of a connection's first packet, and simple sets of them.
package packet

import (
	"fmt"
	"net/netip"
	"strings"

	"sluice/internal/addrset"
)

// Family is an IP version. The zero value stands for both.
type Family uint8

// The families.
const (
	BothFamilies Family = 0
	IPv4         Family = 4
	IPv6         Family = 6
)

// Families lists the two IP versions.
var Families = [...]Family{IPv4, IPv6}

// FamilyOf returns the family of an address.
func FamilyOf(a netip.Addr) Family {
	if a.Is4() {
		return IPv4
	}
	return IPv6
}

// Includes reports whether f is o or stands for both.
func (f Family) Includes(o Family) bool { return f == BothFamilies || f == o }

// Part returns the addresses of s that are of this family.
func (f Family) Part(s addrset.Set) addrset.Set {
	switch f {
	case IPv4:
		return s.V4()
	case IPv6:
		return s.V6()
	default:
		return s
	}
}

func (f Family) String() string {
	if f == BothFamilies {
		return "IPv4 and IPv6"
	}
	return fmt.Sprintf("IPv%d", uint8(f))
}

// LinkScoped are the unspecified, link-local, broadcast and multicast addresses.
// They say nothing about which network a packet belongs to.
var LinkScoped = addrset.MustParse("0.0.0.0", "169.254.0.0/16", "224.0.0.0/4", "255.255.255.255", "::", "fe80::/10", "ff00::/8")

// Header is what rules look at. For ICMP, DstPort is the type; ports that a protocol lacks are zero.
type Header struct {
	Proto   Proto      `json:"protocol"`
	Src     netip.Addr `json:"source"`
	SrcPort uint16     `json:"source_port,omitzero"`
	Dst     netip.Addr `json:"dest"`
	DstPort uint16     `json:"dest_port,omitzero"`
}

// Family returns the header's IP version.
func (h Header) Family() Family { return FamilyOf(h.Src) }

// Service returns the narrowest service that matches the header.
func (h Header) Service() Service {
	if !h.Proto.HasPorts() && !h.Proto.IsICMP() {
		return Service{h.Proto, AnyPort}
	}
	return Service{h.Proto, One(h.DstPort)}
}

func (h Header) String() string { return h.Between(h.Src.String(), h.Dst.String()) }

// Between is String with other words for the two addresses.
func (h Header) Between(src, dst string) string {
	text := fmt.Sprintf("%s -> %s %s", src, dst, h.Service())
	if h.Proto.HasPorts() && h.SrcPort != EphemeralPort {
		text += fmt.Sprintf(" from port %d", h.SrcPort)
	}
	return text
}

// EphemeralPort is the source port of a flow whose source port nobody chose.
const EphemeralPort = 49152

// Flow is a header as one device sees it. An empty interface name is the device itself.
type Flow struct {
	Header
	In  string `json:"in,omitzero"`
	Out string `json:"out,omitzero"`
}

// Pattern is an interface name, or a prefix of names followed by a star.
//
// Where several patterns match a name the most specific one wins. So a pattern, taken as a name,
// stands for all the names that it wins.
type Pattern string

// AnyInterface matches every name.
const AnyInterface Pattern = "*"

// Prefix returns the pattern without its star, and whether it had one.
func (p Pattern) Prefix() (prefix string, wild bool) { return strings.CutSuffix(string(p), "*") }

// Matches reports whether the pattern covers an interface.
func (p Pattern) Matches(name string) bool {
	if prefix, wild := p.Prefix(); wild {
		return name != "" && strings.HasPrefix(name, prefix)
	}
	return name == string(p)
}

// BySpecificity orders patterns so that the first to match a name is the most specific.
func BySpecificity(a, b Pattern) int {
	_, wildA := a.Prefix()
	_, wildB := b.Prefix()
	switch {
	case wildA && !wildB:
		return 1
	case !wildA && wildB:
		return -1
	case wildA && len(a) != len(b):
		return len(b) - len(a)
	}
	return strings.Compare(string(a), string(b))
}
