package importer

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

// This file reads values as iptables does, since both firewalls hand theirs on to it.

// The addresses that the kernel treats as being of a special type, as far as that does not depend on the machine.
var (
	Multicast = addrset.MustParse("224.0.0.0/4", "ff00::/8")
	Broadcast = addrset.MustParse("255.255.255.255")
)

// ParsePrefix reads an address with an optional prefix length or mask, and ignores its host bits.
func ParsePrefix(text string, family packet.Family) (netip.Prefix, error) {
	host, length, hasLength := strings.Cut(text, "/")
	addr, err := addrset.ParseAddr(host)
	if err != nil {
		return netip.Prefix{}, err
	}
	if packet.FamilyOf(addr) != family {
		return netip.Prefix{}, fmt.Errorf("%s is not an %s address; move it to the other family's files", addr, family)
	}
	bits := addr.BitLen()
	if mask, notMask := netip.ParseAddr(length); notMask == nil {
		if ones, size := net.IPMask(mask.AsSlice()).Size(); size == bits {
			return addr.Prefix(ones)
		}
	}
	if hasLength {
		bits, err = strconv.Atoi(length)
	}
	prefix, tooLong := addr.Prefix(bits)
	if err != nil || tooLong != nil {
		return prefix, fmt.Errorf("%q has a bad prefix length; write a number from 0 to %d after the slash", text, addr.BitLen())
	}
	return prefix, nil
}

// ParseAddrs reads a prefix, or two addresses joined by a hyphen.
func ParseAddrs(text string, family packet.Family) (addrset.Set, error) {
	first, last, isRange := strings.Cut(text, "-")
	prefix, err := ParsePrefix(first, family)
	if err != nil {
		return addrset.Set{}, err
	}
	if !isRange {
		return addrset.OfPrefixes(prefix), nil
	}
	r, err := addrset.ParseBounds(first, last)
	if err != nil {
		return addrset.Set{}, err
	}
	return addrset.New(r), nil
}

// ParseTarget reads the one address that a translation gives.
func ParseTarget(text string, family packet.Family) (netip.Prefix, error) {
	to, err := ParsePrefix(strings.Trim(text, "[]"), family)
	if err != nil || !to.IsSingleIP() || to.Addr().IsLoopback() || packet.LinkScoped.Contains(to.Addr()) {
		return to, fmt.Errorf("a policy translates to one fixed, routed address, and %q is not that; write a nat entry with one", text)
	}
	return to, nil
}

var linkName = regexp.MustCompile(`^([A-Za-z0-9_.@=-]{1,15}\+?|\+)$`)

// ParseLink reads an interface's name, in which a final + matches any ending.
func ParseLink(text string) (packet.Pattern, error) {
	if !linkName.MatchString(text) {
		return "", fmt.Errorf("%q is not an interface name; write up to 15 letters, digits, dots, hyphens and underscores", text)
	}
	return packet.Pattern(strings.Replace(text, "+", "*", 1)), nil
}

// ParseRate reads a count and a unit, as in 3/min. The unit may be cut short, and defaults to a second.
func ParseRate(rate, burst string) (*packet.Limit, error) {
	const maxBurst = 100_000
	countText, unit, _ := strings.Cut(rate, "/")
	count, badCount := strconv.ParseUint(countText, 10, 24)
	size, badBurst := strconv.ParseUint(cmp.Or(burst, "5"), 10, 32)
	for period, name := range packet.Periods {
		if strings.HasPrefix(name, cmp.Or(unit, "s")) && badCount == nil && badBurst == nil && count > 0 && size > 0 && size <= maxBurst {
			return &packet.Limit{Count: uint32(count), Period: period, Burst: uint32(size)}, nil
		}
	}
	return nil, fmt.Errorf("%q with the burst %q is not a rate; write one like 3/min, with a burst from 1 to %d", rate, burst, maxBurst)
}

// Window returns the limit that is nearest to "so many from one source within so many seconds", and says how it differs.
func Window(count, seconds int) (limit *packet.Limit, difference string, err error) {
	const most = 10_000
	if count < 1 || count > most || seconds < 1 || seconds > 24*60*60 {
		return nil, "", fmt.Errorf("%d connections in %d seconds is not a rate; write a rule with a limit", count, seconds)
	}
	limit = &packet.Limit{Burst: uint32(count), PerSource: true}
	for _, limit.Period = range []time.Duration{time.Second, time.Minute, time.Hour, 24 * time.Hour} {
		total := count * int(limit.Period/time.Second)
		if limit.Count = uint32(min(total/seconds, 1<<23)); total%seconds == 0 {
			break
		}
	}
	return limit, fmt.Sprintf("the limit of %d connections in %d seconds becomes %s: a source that keeps trying gets that rate and is not shut out, "+
		"and its excess is dropped; lower the rate if that is too much", count, seconds, limit), nil
}

// Numbers knows the names of protocols, ports and ICMP types.
type Numbers struct{ protocols, services map[string]string }

// NewNumbers reads the machine's lists of names. Without them, it knows those that a policy knows.
func NewNumbers(read Files) *Numbers {
	list := func(path string) map[string]string {
		numbers := map[string]string{}
		lines, _ := read.Lines(path) // A name that is missing is reported where it is used.
		for _, line := range lines {
			line, _, _ = strings.Cut(line, "#")
			if fields := strings.Fields(line); len(fields) >= 2 {
				number, proto, _ := strings.Cut(fields[1], "/")
				for _, name := range append(fields[2:], fields[0]) {
					numbers[strings.ToLower(name)+"/"+proto] = number
				}
			}
		}
		return numbers
	}
	n := &Numbers{list("/etc/protocols"), list("/etc/services")}
	for _, s := range policy.BuiltinServices() {
		for _, m := range s.Members {
			if key := s.Name + "/" + m.Proto.String(); n.services[key] == "" {
				n.services[key] = m.Ports.String()
			}
		}
	}
	return n
}

// Proto reads a protocol's name or number. Zero stands for all of them.
func (n *Numbers) Proto(text string) (proto packet.Proto, err error) {
	name := strings.ToLower(text)
	number := cmp.Or(map[string]string{"all": "0", "ipv6-icmp": "58", "icmp6": "58"}[name], n.protocols[name+"/"], name)
	if proto.UnmarshalText([]byte("proto/"+number)) != nil && proto.UnmarshalText([]byte(name)) != nil {
		err = fmt.Errorf("the protocol %q is not in /etc/protocols; write its number", text)
	}
	return proto, err
}

// Ports reads a list of ports and ranges, or of ICMP types. Either end of a range may be left out.
func (n *Numbers) Ports(proto packet.Proto, text string) (out packet.Ranges, err error) {
	if !proto.HasPorts() && !proto.IsICMP() {
		return nil, fmt.Errorf("a policy matches the ports of TCP, UDP and SCTP only; write a rule for all of %s", proto)
	}
	for item := range strings.SplitSeq(text, ",") {
		r, err := n.portRange(proto, item)
		if err != nil {
			return nil, err
		}
		out = append(out, r)
	}
	return out, nil
}

func (n *Numbers) portRange(proto packet.Proto, text string) (packet.Range, error) {
	if proto.IsICMP() {
		return icmpType(proto, strings.ToLower(text))
	}
	number := func(name string) string { return cmp.Or(n.services[strings.ToLower(name)+"/"+proto.String()], name) }
	numbers := number(text)
	if first, last, isRange := strings.Cut(text, ":"); isRange {
		numbers = cmp.Or(number(first), "0") + "-" + cmp.Or(number(last), "65535")
	}
	r, err := packet.ParsePorts(numbers)
	// iptables reads a number with a leading zero as octal.
	if err != nil || leadingZero.MatchString(numbers) {
		return r, fmt.Errorf("%q is not a port, a range, or a %s name in /etc/services; write plain numbers", text, proto)
	}
	return r, nil
}

var leadingZero = regexp.MustCompile(`(^|-)0\d`)

func icmpType(proto packet.Proto, name string) (packet.Range, error) {
	if name == "any" {
		return packet.AnyPort, nil
	}
	alias := map[string]string{
		"ping": "echo-request", "pong": "echo-reply", "ttl-exceeded": "time-exceeded",
		"source-quench": "4", "address-mask-request": "17", "address-mask-reply": "18",
	}[name]
	services, err := packet.ParseService(proto.String() + "/" + cmp.Or(alias, strings.Replace(name, "neighbour", "neighbor", 1)))
	if err != nil || services[0].Proto != proto {
		return packet.Range{}, fmt.Errorf("%q is not a whole %s type, and Sluice matches no codes; write the type's number", name, proto)
	}
	return services[0].Ports, nil
}

var errorCode = regexp.MustCompile(`^(3|5|11|12)/\d+$|-(unreachable|prohibited)$|^fragmentation-needed$|^ttl-zero-`)

// IsErrorCode reports whether text names a kind of ICMP error. Sluice passes all that concern permitted connections.
func IsErrorCode(text string) bool { return errorCode.MatchString(text) }
