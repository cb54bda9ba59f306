package shorewall

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

var (
	unbracket = strings.NewReplacer("[", "", "]", "", "<", "", ">", "")
	dnsName   = regexp.MustCompile(`^([a-z0-9][a-z0-9-]{0,62}\.)+[a-z][a-z0-9-]{0,62}$`)
)

// errNoAddresses keeps an empty variable from standing for every address. Shorewall refuses such a line too.
var errNoAddresses = errors.New("a list of addresses is empty; write them, or give its variable a value in params")

// addresses reads a list of addresses and DNS names, with exclusions after "!". With names, it returns
// the other addresses, and the exclusions must be taken from those of the names too.
func (c *config) addresses(text string) (addrs addrset.Set, names []string, err error) {
	included, excluded, excludes := strings.Cut(unbracket.Replace(text), "!")
	if excludes && excluded == "" {
		return addrs, nil, errNoAddresses
	}
	if addrs = c.all(); included != "" {
		if addrs, names, err = c.addressList(strings.TrimSuffix(included, ",")); err != nil {
			return addrs, nil, err
		}
	}
	if excluded != "" {
		not, notNames, err := c.addressList(excluded)
		if err == nil && (names != nil || notNames != nil) {
			err = errors.New("DNS names do not go with exclusions; write the addresses")
		}
		return addrs.Minus(not), nil, err
	}
	return addrs, names, nil
}

func (c *config) addressList(text string) (_ addrset.Set, names []string, _ error) {
	var sets []addrset.Set
	for item := range strings.SplitSeq(text, ",") {
		name := strings.TrimSuffix(strings.ToLower(item), ".")
		set, err := importer.ParseAddrs(item, c.family)
		switch {
		case err == nil:
			sets = append(sets, set)
		case strings.HasPrefix(item, "+") || item == "dynamic":
			return set, nil, fmt.Errorf("the members of the ipset %s are not in the configuration; define a group with them, and write the entry with it", item)
		case strings.HasPrefix(item, "~"):
			return set, nil, importer.Unsupported("match by hardware address", "write the IP address")
		case strings.HasPrefix(item, "^"):
			return set, nil, importer.Unsupported("match by country", "use a group of the type feed")
		case strings.HasPrefix(item, "&") || strings.HasPrefix(item, "%") || item == "detect":
			return set, nil, errRuntimeAddress
		case dnsName.MatchString(name) && len(name) <= 253:
			names = append(names, name)
		default:
			return set, nil, err
		}
	}
	return addrset.Set{}.Union(sets...), names, nil
}

// fixedAddresses is addresses for a place that takes no names.
func (c *config) fixedAddresses(text string) (addrset.Set, error) {
	addrs, names, err := c.addresses(text)
	if err == nil && names != nil {
		err = importer.Unsupported("use a DNS name here", "write the address of "+names[0])
	}
	return addrs, err
}

var interfaceFirst = regexp.MustCompile(`^(!?)([A-Za-z][\w.@-]*\+?)(?::(.*))?$`)

// narrowing reads what follows a zone: an interface, addresses, or both. Addresses and names give an end each.
func (c *config) narrowing(text string) (ends []importer.End, err error) {
	place := c.anywhere()
	if m := interfaceFirst.FindStringSubmatch(text); m != nil {
		_, link, err := c.link(m[2])
		switch _, _, notAddress := c.addresses(text); {
		case err == nil && m[1] == "!":
			place, text = place.Minus(importer.On(link, c.all())), m[3]
		case err == nil:
			place, text = importer.On(link, c.all()), m[3]
		case notAddress != nil:
			return nil, err
		}
	}
	addrs, names, err := c.addresses(text)
	if ends = []importer.End{{Where: place.Intersect(importer.Everywhere(addrs))}}; names != nil {
		ends = append(ends, importer.End{Where: place, Names: names})
	}
	return ends, err
}

// traffic reads the columns for the protocol and the ports. Each set that it returns has ends that match everything.
func (c *config) traffic(r row) (out []importer.Flows, err error) {
	anything := importer.Between(c.anywhere(), c.anywhere())
	if r.columns["proto"] == "" {
		if r.columns["dport"]+r.columns["sport"] != "" {
			return nil, errors.New("ports need a protocol; add tcp or udp")
		}
		return []importer.Flows{anything}, nil
	}
	for _, text := range items(r.columns["proto"]) {
		// Only a connection's first packet meets the rules.
		name, inverted := strings.CutPrefix(strings.TrimSuffix(strings.TrimSuffix(strings.ToLower(text), ":syn"), ":all"), "!")
		proto, err := c.numbers.Proto(name)
		if err != nil {
			return nil, err
		}
		if proto == packet.ICMP && c.family == packet.IPv6 {
			proto = packet.ICMPv6
		}
		either := r.columns["sport"] == "="
		dports, err := c.ports(proto, r.columns["dport"])
		if err != nil {
			return nil, err
		}
		f := anything
		if !either {
			if f.SrcPorts, err = c.ports(proto, r.columns["sport"]); err != nil {
				return nil, err
			}
		}
		if (inverted || proto == 0) && (dports != nil || f.SrcPorts != nil) || !proto.HasPorts() && r.columns["sport"] != "" {
			return nil, fmt.Errorf("%s does not go with these ports; remove them", text)
		}
		if proto != 0 {
			f.Services = importer.Ports(proto, dports)
		}
		if inverted {
			f.Services = f.Services.Complement()
		}
		if len(out) == 0 || !out[0].Absorb(f) {
			out = append(out, f)
		}
		if either {
			f.Services, f.SrcPorts = importer.Ports(proto, nil), dports
			out = append(out, f)
		}
	}
	return out, nil
}

func (c *config) ports(proto packet.Proto, text string) (packet.Ranges, error) {
	if text == "" {
		return nil, nil
	}
	text, inverted := strings.CutPrefix(text, "!")
	if strings.HasPrefix(text, "+") {
		return nil, fmt.Errorf("the members of the ipset %s are not in the configuration; write the ports", text)
	}
	ports, err := c.numbers.Ports(proto, text)
	if inverted {
		ports = importer.OtherPorts(proto, ports)
	}
	return ports, err
}

// flows returns what a row matches, given the narrowings of its ends.
func (c *config) flows(r row, source, dest string) (out []importer.Flows, err error) {
	if err := r.checkColumns(); err != nil {
		return nil, err
	}
	sources, err := c.narrowing(source)
	if err != nil {
		return nil, err
	}
	dests, err := c.narrowing(dest)
	if err != nil {
		return nil, err
	}
	traffic, err := c.traffic(r)
	for _, f := range traffic {
		for _, f.Source = range sources {
			for _, f.Dest = range dests {
				out = append(out, f)
			}
		}
	}
	return slices.DeleteFunc(out, importer.Flows.IsEmpty), err
}

// side is the SOURCE or DEST of a rule.
type side struct {
	zones     []*zone
	narrowing string
	// wild marks a list of zones, which leaves out traffic within a zone unless one side is marked within.
	wild, within bool
	// listed tells names with commas between them from all.
	listed bool
}

var allZones = regexp.MustCompile(`^(all|any)([-+]*)(?:!(.+))?$`)

func (c *config) side(text string) (s side, err error) {
	names, narrowing, _ := strings.Cut(text, ":")
	s.narrowing = narrowing
	if m := allZones.FindStringSubmatch(names); m != nil {
		s.wild, s.within = true, strings.Contains(m[2], "+")
		excluded := items(m[3])
		for _, name := range excluded {
			if _, err := c.zone(name); err != nil {
				return s, err
			}
		}
		s.zones = slices.DeleteFunc(slices.Clone(c.zones), func(z *zone) bool {
			return slices.Contains(excluded, z.name) || z == c.fw && strings.Contains(m[2], "-") || m[1] == "any" && z.parents != nil
		})
		return s, nil
	}
	if s.wild = strings.Contains(names, ","); s.wild {
		names, s.within = strings.CutSuffix(names, "+")
		s.listed = true
	}
	for name := range strings.SplitSeq(names, ",") {
		find := c.usableZone
		if s.wild {
			find = c.zone
		}
		z, err := find(name)
		if err != nil {
			return s, err
		}
		s.zones = append(s.zones, z)
	}
	return s, nil
}

// chain is the rules and the policy from one zone to another.
type chain struct{ from, to *zone }

func chains(source, dest side) (out []chain) {
	for _, from := range source.zones {
		for _, to := range dest.zones {
			if from != to || !source.wild && !dest.wild || source.within || dest.within {
				out = append(out, chain{from, to})
			}
		}
	}
	return out
}

var rate = regexp.MustCompile(`^(?:([sd](?:/\d+)?):)?(?:([A-Za-z]\w*)?(?:\(\d+,\d+\))?:)?(\d+(?:/[a-z]+)?)(?::(\d+))?$`)

func parseLimit(text string) (*packet.Limit, error) {
	m := rate.FindStringSubmatch(text)
	if m == nil || m[1] != "" && m[1] != "s" {
		return nil, importer.Unsupported("limit other than for a rule or for each source address", "write a rate like s:3/min:5")
	}
	limit, err := importer.ParseRate(m[3], m[4])
	if err == nil {
		limit.PerSource = m[1] == "s"
	}
	return limit, err
}
