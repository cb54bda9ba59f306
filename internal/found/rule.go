package found

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// flows is what one rule of a found firewall accepts. The zero value stands for a rule that could not be understood.
type flows struct {
	// translated flows are forwarded to a container. The others end at a program on the machine.
	translated bool
	proto      packet.Proto
	// ports and dest are what the client asked for. The zero dest is any address.
	ports packet.Range
	dest  netip.Addr
	// source also gives the family.
	source netip.Prefix
}

// rule is an opening, cut down to what every firewall can say in one rule.
type rule struct {
	module string
	flows
}

// tagged is a rule that stands in a found firewall.
type tagged struct {
	rule
	// ref is how the firewall is told to delete it.
	ref string
	// buried says that a denial has been put ahead of it.
	buried bool
}

const tagPrefix = "sluice:"

// longestName keeps a tag within the 127 bytes that nftables allows.
const longestName = 100

func (r rule) tag() string { return tagPrefix + r.module }

func (f flows) family() packet.Family { return packet.FamilyOf(f.source.Addr()) }

func (r rule) String() string {
	if !r.source.IsValid() {
		return "a rule tagged " + strconv.Quote(r.tag())
	}
	text := fmt.Sprintf("%s/%s from %s", r.proto, r.ports, r.source)
	if r.dest.IsValid() {
		text += " to " + r.dest.String()
	}
	if r.translated {
		text += " when translated"
	}
	return text + " for " + r.module
}

// mostSources bounds the rules for one opening and family, since ufw takes a process for each.
// More sources are widened to one prefix, which is safe because Sluice's own table is exact.
const mostSources = 8

func rulesFor(openings []program.Opening) (rules []rule) {
	seen := map[flows]bool{}
	for _, o := range openings {
		for _, family := range packet.Families {
			for _, source := range prefixes(family.Part(o.Sources)) {
				for _, translated := range []bool{false, true} {
					f := flows{translated, o.Proto, o.Ports, o.Address, source}
					if !seen[f] && (o.Published || !translated) {
						seen[f] = true
						rules = append(rules, rule{o.Module[:min(len(o.Module), longestName)], f})
					}
				}
			}
		}
	}
	return rules
}

// prefixes returns a few prefixes that cover addresses of one family.
func prefixes(s addrset.Set) (list []netip.Prefix) {
	for _, r := range s.Ranges() {
		if list = r.AppendPrefixes(list); len(list) > mostSources {
			last := s.Ranges()[s.Len()-1].To()
			cover := netip.PrefixFrom(s.First(), last.BitLen())
			for !cover.Contains(last) {
				cover = netip.PrefixFrom(s.First(), cover.Bits()-1).Masked()
			}
			return []netip.Prefix{cover}
		}
	}
	return list
}

// within returns the parts of a rule that the wanted ones accept too: only itself, if one accepts all of it.
func (r rule) within(wanted []rule) (parts []rule) {
	for _, w := range wanted {
		part := r
		part.ports = packet.Range{First: max(r.ports.First, w.ports.First), Last: min(r.ports.Last, w.ports.Last)}
		if w.source.Bits() > r.source.Bits() {
			part.source = w.source
		}
		if w.dest.IsValid() {
			part.dest = w.dest
		}
		switch {
		case w.translated != r.translated || w.proto != r.proto || part.ports.First > part.ports.Last ||
			!w.source.Overlaps(r.source) || r.dest.IsValid() && r.dest != part.dest:
		case part == r:
			return []rule{r}
		case !slices.Contains(parts, part):
			parts = append(parts, part)
		}
	}
	return parts
}

func (r rule) coveredBy(wanted []rule) bool { return slices.Equal(r.within(wanted), []rule{r}) }

// The parsers below read what firewalls print. Each returns the zero value for anything else.

func parseProto(text string) (p packet.Proto) {
	if n, err := strconv.ParseUint(text, 10, 8); err == nil {
		return packet.Proto(n)
	}
	_ = p.UnmarshalText([]byte(text))
	return p
}

// parsePorts reads 80, 80-82 and 80:82.
func parsePorts(text string) packet.Range {
	first, last, isRange := strings.Cut(strings.Replace(text, ":", "-", 1), "-")
	if !isRange {
		last = first
	}
	from, fromErr := strconv.ParseUint(first, 10, 16)
	to, toErr := strconv.ParseUint(last, 10, 16)
	if fromErr != nil || toErr != nil {
		return packet.Range{}
	}
	return packet.Range{First: uint16(from), Last: uint16(to)}
}

// parsePrefix reads a prefix or an address. No text is the whole family.
func parsePrefix(text string, family packet.Family) netip.Prefix {
	if text == "" {
		return netip.PrefixFrom(unspecified(family), 0)
	}
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen())
	}
	prefix, _ := netip.ParsePrefix(text)
	return prefix
}

// parseHost reads an address, which may be written as a prefix.
func parseHost(text string) netip.Addr {
	if prefix := parsePrefix(text, packet.IPv4); prefix.IsSingleIP() {
		return prefix.Addr()
	}
	return netip.Addr{}
}

func unspecified(family packet.Family) netip.Addr {
	if family == packet.IPv4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// colonPorts writes ports as iptables and ufw take them.
func colonPorts(r packet.Range) string { return strings.Replace(r.String(), "-", ":", 1) }
