package ufw

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

// match is what a rule says.
type match struct {
	importer.Flows
	target string
	// leaves says that the chain is left after the target has been tried.
	leaves bool
	// loopback says that it is for that interface alone, so Flows is empty.
	loopback bool
	// options are the values of those that no field stands for.
	options map[string]string
	// states are the connection states that it matches.
	states []string
	// flaw says why Flows is more than it matches, and doubt why it is less.
	flaw, doubt error
}

var (
	allStates = []string{"NEW", "ESTABLISHED", "RELATED", "INVALID", "UNTRACKED"}
	// longNames spells out the options that have several names.
	longNames = map[string]string{
		"-s": "--source", "--src": "--source", "-d": "--destination", "--dst": "--destination", "-p": "--protocol", "-i": "--in-interface",
		"-o": "--out-interface", "-m": "--match", "-j": "--jump", "-g": "--goto", "--src-range": "--source", "--dst-range": "--destination",
		"--dports": "--dport", "--destination-port": "--dport", "--destination-ports": "--dport", "--icmp-type": "--dport", "--icmpv6-type": "--dport",
		"--sports": "--sport", "--source-port": "--sport", "--source-ports": "--sport", "--state": "--ctstate",
		"--to-destination": "--to", "--to-source": "--to", "--to-ports": "--to", "--to-port": "--to", "--rcheck": "--update",
	}
	// plainOptions say nothing about which flows match, or are read by whoever needs them.
	plainOptions = strings.Fields(`--comment --reject-with --to --random --persistent --log-prefix --log-level --log-uid --set-mss --clamp-mss-to-pmtu
		--limit --limit-burst --set --update --seconds --hitcount --name --rsource --hl-eq --rt-type`)
	plainMatches = strings.Fields("tcp udp sctp icmp icmp6 icmpv6 multiport conntrack state comment addrtype iprange limit recent hl rt")
	// synOnly matches the other ways to write --syn.
	synOnly = regexp.MustCompile(`^((FIN|RST|ACK),)*SYN(,(FIN|RST|ACK))* SYN$`)
)

// parse reads a rule as it applies to flows that arrive, leave, or both.
func (r *ruleset) parse(words []string, hook string) match {
	all := r.family.Part(addrset.All)
	m := match{Flows: importer.Between(importer.Everywhere(all), importer.Everywhere(all)), options: map[string]string{}, states: allStates}
	var proto packet.Proto
	for len(words) > 0 {
		not := words[0] == "!" && len(words) > 1
		if not {
			words = words[1:]
		}
		option, value := cmp.Or(longNames[words[0]], words[0]), ""
		if words = words[1:]; len(words) > 0 && (option == "--comment" || option == "--log-prefix" || words[0] != "!" && !strings.HasPrefix(words[0], "-")) {
			value, words = words[0], words[1:]
		}
		narrow := func(end *importer.End, w importer.Where) {
			if not {
				end.Where = end.Minus(w)
			} else {
				end.Where = end.Intersect(w)
			}
		}
		end := &m.Dest
		if option == "--source" || option == "--in-interface" {
			end = &m.Source
		}
		var err error
		switch option {
		case "--source", "--destination":
			var addrs addrset.Set
			if addrs, err = r.addresses(value); err == nil {
				narrow(end, importer.Everywhere(addrs))
			}
		case "--in-interface", "--out-interface":
			var link packet.Pattern
			if link, err = importer.ParseLink(value); link == "lo" {
				narrow(end, nil)
				m.loopback = m.loopback || !not
			} else if err == nil {
				narrow(end, importer.On(link, all))
			}
		case "--dst-type":
			var w importer.Where
			if w, err = m.addressType(value, hook, all); err == nil {
				narrow(end, w)
			}
		case "--protocol":
			if proto, err = r.numbers.Proto(value); err == nil && proto != 0 {
				if m.Services = importer.Ports(proto, nil); not {
					m.Services, proto = m.Services.Complement(), 0
				}
			}
		case "--dport", "--sport":
			err = r.parsePorts(&m, option, value, proto, not)
		case "--ctstate":
			given := strings.Split(strings.ToUpper(value), ",")
			m.states = slices.DeleteFunc(slices.Clone(m.states), func(s string) bool { return slices.Contains(given, s) == not })
			if slices.ContainsFunc(given, func(s string) bool { return !slices.Contains(allStates, s) }) {
				m.states, err = allStates, importer.Unsupported("match by "+value, "write the rule with the inside address")
			}
		case "--syn", "--tcp-flags":
			if option == "--tcp-flags" && len(words) > 0 {
				value, words = value+" "+words[0], words[1:]
			}
			if m.options["--syn"] = "yes"; not || option == "--tcp-flags" && !synOnly.MatchString(value) {
				err = importer.Unsupported("match by TCP flags", "remove the rule if the drop of invalid packets will do")
			}
		case "--jump", "--goto":
			m.target, m.leaves = value, option == "--goto"
		case "--match":
			if !slices.Contains(plainMatches, value) {
				err = importer.Unsupported("match with the iptables module "+strconv.Quote(value), "write a rule that does without")
			}
		default:
			if m.options[option] = cmp.Or(value, "yes"); not || !slices.Contains(plainOptions, option) {
				err = importer.Unsupported("do what "+strconv.Quote(option)+" does", "write a rule that does without")
			}
		}
		m.flaw = cmp.Or(m.flaw, err)
	}
	return m
}

func (r *ruleset) addresses(text string) (addrs addrset.Set, err error) {
	for item := range strings.SplitSeq(text, ",") {
		more, err := importer.ParseAddrs(item, r.family)
		if err != nil {
			return addrs, err
		}
		addrs = addrs.Union(more)
	}
	return addrs, nil
}

func (r *ruleset) parsePorts(m *match, option, value string, proto packet.Proto, not bool) error {
	if proto.IsICMP() && importer.IsErrorCode(value) && !not {
		m.states = slices.DeleteFunc(slices.Clone(m.states), func(s string) bool { return s != "RELATED" })
		return nil
	}
	ports, err := r.numbers.Ports(proto, value)
	if not {
		ports = importer.OtherPorts(proto, ports)
	}
	switch {
	case err != nil:
	case option == "--dport":
		m.Services = m.Services.Intersect(importer.Ports(proto, ports))
	case proto.HasPorts() && m.SrcPorts == nil:
		m.SrcPorts = ports
	default:
		err = importer.Unsupported("have these source ports", "give one list, for TCP or UDP")
	}
	return err
}

func (m *match) addressType(kind, hook string, all addrset.Set) (importer.Where, error) {
	switch {
	case kind == "MULTICAST":
		return importer.Everywhere(importer.Multicast), nil
	case kind == "BROADCAST":
		m.doubt = importer.Unsupported("tell a subnet's broadcast address, so this holds for 255.255.255.255 only", "add the others to the rule")
		return importer.Everywhere(importer.Broadcast), nil
	case kind == "LOCAL" && hook == "INPUT":
		return importer.Everywhere(all.Minus(importer.Multicast).Minus(importer.Broadcast)), nil
	case kind == "LOCAL" && hook == "PREROUTING":
		return importer.On(importer.Own, all), nil
	}
	return nil, importer.Unsupported("match the address type "+strconv.Quote(kind), "write the addresses")
}

// opensNothing reports whether a set of ICMP types has none that rules decide. Errors pass with the connection that
// they concern, neighbour discovery always, and the kernel finds any other type that is no request invalid.
func opensNothing(f importer.Flows) bool {
	requests := slices.Concat(
		importer.Ports(packet.ICMP, packet.Ranges{packet.One(8), packet.One(13), packet.One(15), packet.One(17)}),
		importer.Ports(packet.ICMPv6, packet.Ranges{packet.One(128), packet.One(139)}),
	)
	return f.Services != nil && !slices.ContainsFunc(f.Services, func(s packet.Service) bool { return !s.Proto.IsICMP() }) && len(f.Services.Intersect(requests)) == 0
}
