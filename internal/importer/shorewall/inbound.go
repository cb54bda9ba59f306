package shorewall

import (
	"cmp"
	"errors"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

// inbound is a translation of what arrives from some zones. One without a Type exempts its flows from the later ones.
type inbound struct {
	importer.NAT
	zones []*zone
}

// translate carries out DNAT, REDIRECT and the actions that exempt from them.
func (l *ruleLine) translate(r row, t target, from call) error {
	if from.outer != nil || l.inBlacklist || l.section != "NEW" {
		return errors.New("a translation is imported only from the NEW section, or a macro there; move it")
	}
	source, err := l.side(r.columns["source"])
	if err != nil {
		return err
	}
	name := t.basic()
	if name == "NONAT" || name == "ACCEPT+" {
		return l.noNAT(r, t, from, source)
	}
	n := importer.NAT{Origin: importer.Origin{Pos: l.Pos, Comment: r.Comment}}
	to, err := l.destination(r, strings.HasPrefix(name, "REDIRECT"), &n)
	if err != nil {
		return err
	}
	if to == nil && !strings.HasSuffix(name, "-") {
		return errors.New("the DEST of a DNAT rule starts with a zone; write it like loc:192.0.2.5")
	}
	original := r.columns["origdest"]
	detected := (original == "" || original == "detect") && l.enabled("DETECT_DNAT_IPADDRS") && (n.Type == importer.Forward || original != "") || strings.HasPrefix(original, "&")
	if detected || original == "all" || original == "detect" {
		original = ""
	}
	flows, err := l.flows(r, source.narrowing, original)
	if err != nil {
		return err
	}
	var limit *packet.Limit
	if text := r.columns["rate"]; text != "" {
		if limit, err = parseLimit(text); err != nil {
			return err
		}
	}

	zones := slices.DeleteFunc(slices.Clone(source.zones), func(z *zone) bool { return source.wild && !source.within && z == to })
	if i := slices.Index(zones, l.fw); i >= 0 {
		zones = slices.Delete(zones, i, i+1)
		l.Report(l.Pos, importer.Permission, "%v", importer.Unsupported("translate the destination of the firewall's own connections", "have them use the inside address"))
	}
	for _, n.Flows = range flows {
		if n.ServiceName = from.name; detected {
			n.Dest.Where = l.fw.where
			l.Report(l.Pos, importer.Wider, "the entry translates for all of the firewall's addresses, not just the one that Shorewall looks up; give it an address")
		}
		if _, err := n.Entries(nil); err != nil {
			return err
		}
		if last := len(l.inbound) - 1; last < 0 || !l.inbound[last].sameBut(n, zones) || !l.inbound[last].Absorb(n.Flows) {
			l.inbound = append(l.inbound, inbound{n, zones})
		}
		if strings.HasSuffix(name, "-") {
			continue
		}
		permit := step{Rule: importer.Rule{Origin: n.Origin, Flows: n.Translated(), Action: packet.Accept, Log: logs(t.level), Limit: limit, Implied: true}}
		for _, z := range zones {
			permit.chains = append(permit.chains, chain{z, to})
		}
		l.add(permit)
		if original != "" || n.Port != 0 && !slices.Equal(n.Services, n.Translated().Services) {
			l.Report(l.Pos, importer.Wider, "a client that can reach the new address and port directly is let in too, which Shorewall refused; bind the service so that this does no harm")
		}
	}
	return nil
}

func (in inbound) sameBut(n importer.NAT, zones []*zone) bool {
	return in.Type == n.Type && in.To == n.To && in.Port == n.Port && slices.Equal(in.zones, zones)
}

var server = regexp.MustCompile(`^(\[.*\]|[^:]*)(?::(.+))?$`)

// destination reads the DEST of a translation into n, and returns its zone if it has one.
func (l *ruleLine) destination(r row, redirect bool, n *importer.NAT) (to *zone, err error) {
	text := strings.TrimSuffix(r.columns["dest"], ":random")
	if name, rest, found := strings.Cut(text, ":"); found && zoneName.MatchString(name) {
		if to, err = l.usableZone(name); err != nil {
			return nil, err
		}
		text = rest
	}
	var port string
	if redirect {
		n.Type, n.Target, to = importer.Redirect, l.fw.where, l.fw
		port = cmp.Or(text[strings.LastIndex(text, ":")+1:], r.columns["dport"])
	} else {
		m := append(server.FindStringSubmatch(text), text, text, "")
		if n.To, err = importer.ParseTarget(m[1], l.family); err != nil {
			return nil, err
		}
		n.Type, n.Target, port = importer.Forward, importer.Everywhere(addrset.OfPrefixes(n.To)), m[2]
		if to != nil && to.where.Overlaps(n.Target) {
			n.Target = n.Target.Intersect(to.where)
		}
	}
	if port == "" {
		return to, nil
	}
	name, _, _ := strings.Cut(strings.Split(r.columns["proto"], ",")[0], ":")
	proto, err := l.numbers.Proto(name)
	if err != nil {
		return nil, err
	}
	ports, err := l.numbers.Ports(proto, port)
	if err != nil {
		return nil, err
	}
	if traffic, _ := l.traffic(r); !redirect && len(ports) == 1 && len(traffic) == 1 && traffic[0].Services.Within(ports[0]) {
		return to, nil
	}
	if n.Port = ports[0].First; len(ports) > 1 || ports[0].Last != n.Port || n.Port == 0 {
		return nil, importer.Unsupported("translate to several ports", "write one port, or none to keep the client's")
	}
	return to, nil
}

func (l *ruleLine) noNAT(r row, t target, from call, source side) error {
	dest := r.columns["dest"]
	if s, err := l.side(dest); err == nil {
		dest = s.narrowing
	}
	flows, err := l.flows(r, source.narrowing, cmp.Or(r.columns["origdest"], dest))
	if err != nil {
		return err
	}
	if slices.ContainsFunc(flows, importer.Flows.Named) || dest != "" && r.columns["origdest"] != "" {
		return errors.New("an exception needs one list of plain addresses at each end; write them")
	}
	for _, f := range flows {
		l.inbound = append(l.inbound, inbound{importer.NAT{Origin: importer.Origin{Pos: l.Pos}, Flows: f}, source.zones})
	}
	if t.basic() == "NONAT" {
		return nil
	}
	return l.filter(r, t, from, packet.Accept)
}

// shielded reports whether a nested zone's traffic is kept from the translations of the zones after it.
func (c *config) shielded(z *zone) bool {
	return slices.ContainsFunc(c.inbound, func(in inbound) bool {
		return slices.ContainsFunc(in.zones, func(o *zone) bool { return slices.Contains(z.parents, o) })
	}) && !slices.ContainsFunc(c.zones, func(to *zone) bool { return c.policyOf[chain{z, to}].verb == goOn })
}

// forwards returns the translations of destinations. Shorewall tries all those of a zone before those of the next
// one that has the same source, so they go out in rounds: each zone in the round after those that it overlaps.
func (c *config) forwards() (out []importer.NAT) {
	round, reached, rounds := map[*zone]int{}, map[*zone]importer.Where{}, 1
	var hidden importer.Where
	for i, z := range c.zones {
		for _, earlier := range c.zones[:i] {
			if earlier.where.Overlaps(z.where) && slices.ContainsFunc(c.inbound, func(in inbound) bool { return slices.Contains(in.zones, earlier) }) {
				round[z] = max(round[z], round[earlier]+1)
			}
		}
		if reached[z], rounds = z.where.Minus(hidden), max(rounds, round[z]+1); c.shielded(z) {
			hidden = hidden.Union(z.unexcluded)
		}
	}
	for now := range rounds {
		var exempt []importer.Flows
		for i, in := range c.inbound {
			var sources importer.Where
			for _, z := range in.zones {
				if round[z] == now && z != c.fw {
					sources = sources.Union(reached[z])
				}
			}
			if sources == nil && now < rounds-1 {
				continue
			}
			out, c.inbound[i].Remarks = append(out, importer.NAT{Origin: in.Origin}), nil
			in.Remarks, in.Source.Where = nil, in.Source.Intersect(sources)
			if in.Type == "" {
				exempt = append(exempt, in.Flows)
			} else {
				out = append(out, c.except(in.NAT, exempt)...)
			}
		}
	}
	return out
}

// except returns the entries for a translation, without the flows that are exempt from it.
func (c *config) except(n importer.NAT, exempt []importer.Flows) []importer.NAT {
	entries, err := n.Entries(exempt)
	if err != nil {
		c.Report(n.Pos, importer.Permission, "%v", err)
	}
	return entries
}
