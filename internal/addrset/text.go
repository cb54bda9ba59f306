package addrset

import (
	"bytes"
	"fmt"
	"net/netip"
	"strings"

	"go4.org/netipx"
)

// ParseAddr reads one address. It refuses the forms that never appear in a packet.
func ParseAddr(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	switch {
	case err != nil && strings.Contains(err.Error(), "leading zero"):
		return addr, fmt.Errorf("%q has a leading zero, which some programs read as octal; remove it", text)
	case err != nil:
		return addr, fmt.Errorf("%q is not an IP address; write one like 192.0.2.1 or 2001:db8::1", text)
	case addr.Zone() != "":
		return addr, fmt.Errorf("%q names an interface; write %s", text, addr.WithZone(""))
	case addr.Is4In6():
		return addr, fmt.Errorf("%q is an IPv4-mapped address, which no packet carries; write %s", text, addr.Unmap())
	}
	return addr, nil
}

// ParsePrefix reads a prefix, or an address as the prefix that holds only it.
func ParsePrefix(text string) (netip.Prefix, error) {
	addrText, _, hasLength := strings.Cut(text, "/")
	addr, err := ParseAddr(addrText)
	if err != nil || !hasLength {
		return netip.PrefixFrom(addr, addr.BitLen()), err
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, fmt.Errorf("%q has a bad prefix length; write a number from 0 to %d after the slash", text, addr.BitLen())
	}
	if prefix != prefix.Masked() {
		return prefix, fmt.Errorf("%s has host bits set; write %s for the network, or %s/%d for the one address",
			text, prefix.Masked(), addr, addr.BitLen())
	}
	return prefix, nil
}

// ParseRange reads an address, a prefix, or two addresses joined by a hyphen.
func ParseRange(text string) (Range, error) {
	first, last, isRange := strings.Cut(text, "-")
	if !isRange {
		prefix, err := ParsePrefix(text)
		return netipx.RangeOfPrefix(prefix), err
	}
	return ParseBounds(strings.TrimSpace(first), strings.TrimSpace(last))
}

// ParseBounds reads the first and last address of a range.
func ParseBounds(first, last string) (Range, error) {
	from, err := ParseAddr(first)
	if err != nil {
		return Range{}, err
	}
	to, err := ParseAddr(last)
	if err != nil {
		return Range{}, err
	}
	switch {
	case from.Is4() != to.Is4():
		return Range{}, fmt.Errorf("the range %s-%s mixes IPv4 and IPv6; write one range for each family", from, to)
	case to.Less(from):
		return Range{}, fmt.Errorf("the range %s-%s runs backwards; write %s-%s", from, to, to, from)
	}
	return netipx.IPRangeFrom(from, to), nil
}

// MustParse returns the set of the given constants.
func MustParse(texts ...string) Set {
	var s Set
	if err := s.UnmarshalText([]byte(strings.Join(texts, " "))); err != nil {
		panic(err)
	}
	return s
}

// Format writes a range as an address if it can, else as a prefix, else with a hyphen.
func Format(r Range) string { return string(appendRange(nil, r)) }

func appendRange(text []byte, r Range) []byte {
	if r.From() == r.To() {
		return r.From().AppendTo(text)
	}
	if prefix, ok := r.Prefix(); ok {
		return prefix.AppendTo(text)
	}
	return r.AppendTo(text)
}

// Strings formats each range.
func (s Set) Strings() []string {
	out := make([]string, len(s.ranges))
	for i, r := range s.ranges {
		out[i] = Format(r)
	}
	return out
}

func (s Set) String() string { return string(s.text()) }

func (s Set) text() []byte {
	text := make([]byte, 0, len("192.168.100.0/24 ")*s.Len())
	for i, r := range s.ranges {
		if i > 0 {
			text = append(text, ' ')
		}
		text = appendRange(text, r)
	}
	return text
}

// MarshalText writes the ranges with spaces between them.
func (s Set) MarshalText() ([]byte, error) { return s.text(), nil }

// UnmarshalText reads what MarshalText wrote. Unlike ParseRange it takes IPv4-mapped bounds,
// which the complement of a set can have.
func (s *Set) UnmarshalText(text []byte) error {
	ranges := make([]Range, 0, bytes.Count(text, []byte(" "))+1)
	for field := range strings.FieldsSeq(string(text)) {
		var r Range
		if strings.Contains(field, "-") {
			r, _ = netipx.ParseIPRange(field)
		} else if strings.Contains(field, "/") {
			prefix, _ := netip.ParsePrefix(field)
			r = netipx.RangeOfPrefix(prefix)
		} else if addr, err := netip.ParseAddr(field); err == nil {
			r = netipx.IPRangeFrom(addr, addr)
		}
		if !r.IsValid() {
			return fmt.Errorf("%q is not an address, a prefix or a range", field)
		}
		ranges = append(ranges, r)
	}
	*s = canonical(ranges)
	return nil
}
