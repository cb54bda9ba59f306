package packet

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Range is an inclusive range of ports, ICMP types or protocol numbers.
type Range struct {
	First uint16 `json:"first"`
	Last  uint16 `json:"last"`
}

// AnyPort is every port, and every ICMP type.
var AnyPort = Range{0, math.MaxUint16}

// One returns the range that holds only n.
func One(n uint16) Range { return Range{n, n} }

// Contains reports whether n is in the range.
func (r Range) Contains(n uint16) bool { return r.First <= n && n <= r.Last }

func (r Range) String() string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

// Ranges is a set of numbers. Where it is a condition, nil means any number.
type Ranges []Range

// Admits reports whether n meets the condition.
func (rs Ranges) Admits(n uint16) bool {
	return rs == nil || slices.ContainsFunc(rs, func(r Range) bool { return r.Contains(n) })
}

// Merged returns the same condition as sorted ranges that neither overlap nor touch, or nil for any.
func (rs Ranges) Merged() Ranges {
	var out Ranges
	for _, r := range slices.SortedFunc(slices.Values(rs), func(a, b Range) int { return cmp.Compare(a.First, b.First) }) {
		if n := len(out) - 1; n >= 0 && int(r.First) <= int(out[n].Last)+1 {
			out[n].Last = max(out[n].Last, r.Last)
		} else {
			out = append(out, r)
		}
	}
	if len(out) == 1 && out[0] == AnyPort {
		return nil
	}
	return out
}

// Complement returns the ports or ICMP types of a protocol that merged ranges leave out.
func (rs Ranges) Complement(p Proto) (out Ranges) {
	next, last := 0, math.MaxUint16
	if p.IsICMP() {
		last = math.MaxUint8
	}
	for _, r := range rs {
		if int(r.First) > next && next <= last {
			out = append(out, Range{uint16(next), min(r.First-1, uint16(last))})
		}
		next = int(r.Last) + 1
	}
	if rs != nil && next <= last {
		out = append(out, Range{uint16(next), uint16(last)})
	}
	return out
}

// ParsePort reads one port, always as decimal.
func ParsePort(text string) (uint16, error) {
	n, err := strconv.ParseUint(text, 10, 16)
	if err != nil {
		return 0, fmt.Errorf("%q is not a port; write a number up to 65535, or a range like 6000-6010", text)
	}
	return uint16(n), nil
}

// ParsePorts reads a port, or two joined by a hyphen.
func ParsePorts(text string) (Range, error) {
	firstText, lastText, isRange := strings.Cut(text, "-")
	first, err := ParsePort(strings.TrimSpace(firstText))
	if err != nil || !isRange {
		return One(first), err
	}
	last, err := ParsePort(strings.TrimSpace(lastText))
	if err == nil && last < first {
		err = fmt.Errorf("the ports %s run backwards; write %d-%d", text, last, first)
	}
	return Range{first, last}, err
}

// Service is a protocol with a range of destination ports or ICMP types.
type Service struct {
	Proto Proto `json:"protocol"`
	Ports Range `json:"ports"`
}

// Matches reports whether a header belongs to the service.
func (s Service) Matches(h Header) bool {
	return s.Proto == h.Proto && s.Proto.Family().Includes(h.Family()) && s.Ports.Contains(h.DstPort)
}

func (s Service) String() string {
	if s.Ports == AnyPort {
		return s.Proto.String()
	}
	if name, ok := icmpTypes[s.Proto][s.Ports.First]; ok && s.Ports.First == s.Ports.Last {
		return fmt.Sprintf("%s/%s", s.Proto, name)
	}
	return fmt.Sprintf("%s/%s", s.Proto, s.Ports)
}

// ParseService reads a form such as tcp/443, udp/6000-6010, icmp/echo-request, gre or proto/89, in any case.
// It returns two services where "icmp" has a meaning in both families.
func ParseService(text string) ([]Service, error) {
	text = strings.ToLower(text)
	name, detail, hasDetail := strings.Cut(text, "/")
	if name == "proto" {
		name, hasDetail = text, false
	}
	var proto Proto
	if err := proto.UnmarshalText([]byte(name)); err != nil {
		if _, portErr := ParsePorts(name); portErr == nil {
			return nil, fmt.Errorf("the protocol comes before the port; write %s/%s", cmp.Or(detail, "tcp"), name)
		}
		return nil, err
	}
	switch {
	case name == "icmp" && !hasDetail:
		return []Service{{ICMP, AnyPort}, {ICMPv6, AnyPort}}, nil
	case !hasDetail:
		return []Service{{proto, AnyPort}}, nil
	case proto.HasPorts():
		ports, err := ParsePorts(detail)
		return []Service{{proto, ports}}, err
	case proto.IsICMP():
		return parseICMP(proto, detail)
	}
	return nil, fmt.Errorf("%s has no ports; write %s alone", name, name)
}

// parseICMP reads a type. A number belongs to the one protocol; a name after "icmp" covers both.
func parseICMP(proto Proto, detail string) ([]Service, error) {
	if n, err := strconv.ParseUint(detail, 10, 8); err == nil {
		return []Service{{proto, One(uint16(n))}}, nil
	}
	var out []Service
	for _, p := range slices.Compact([]Proto{proto, ICMPv6}) {
		for number, name := range icmpTypes[p] {
			if name == detail {
				out = append(out, Service{p, One(number)})
			}
		}
	}
	if out == nil {
		return nil, fmt.Errorf("unknown %s type %q; write a number up to 255, or one of %s",
			proto, detail, strings.Join(slices.Sorted(maps.Values(icmpTypes[proto])), ", "))
	}
	return out, nil
}
