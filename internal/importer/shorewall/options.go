package shorewall

import (
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

// option is a rule that comes from an interface's options. Its comment says from which.
type option struct {
	importer.Rule
	of *iface
}

const (
	dhcp      = "DHCP"
	unmanaged = "unmanaged"
)

// interfaceOptions carries over or reports each option but those that shape the zones.
func (c *config) interfaceOptions(in *iface, options map[string]string) {
	link, own := importer.On(in.link, c.all()), c.fw.where
	first := func(verb packet.Verb, comment string, f importer.Flows) {
		c.options = append(c.options, option{importer.Rule{Origin: importer.Origin{Pos: in.Pos, Comment: comment}, Flows: f, Action: verb}, in})
	}
	var kernel, screening []string
	for _, name := range sortedKeys(options) {
		switch value := options[name]; name {
		case "physical", "nets", "routeback", "bridge", "optional", "required", "wait", "ignore", "loopback", "dbl", "nodbl", "omitanycast":
		case "routefilter", "logmartians", "sourceroute", "arp_filter", "arp_ignore", "proxyarp", "proxyndp", "accept_ra", "forward":
			kernel = append(kernel, name+"="+value)
		case "tcpflags", "nosmurfs":
			screening = append(screening, name)
		case "blacklist", "norfc1918", "detectnets":
			c.reportObsolete(in.Pos, name)
		case "mss":
			c.SetMSS(in.Pos, in.link, value)
		case "dhcp":
			// An interface's allow would open DHCP for the other family too.
			ports := map[packet.Family]packet.Range{packet.IPv4: {First: 67, Last: 68}, packet.IPv6: {First: 546, Last: 547}}[c.family]
			ways := []importer.Flows{importer.Between(link, own), importer.Between(own, link)}
			if truth(options["bridge"]) {
				ways = append(ways, importer.Between(link, link))
			}
			for _, f := range ways {
				f.Services = importer.Ports(packet.UDP, packet.Ranges{ports})
				first(packet.Accept, dhcp, f)
			}
		case unmanaged:
			first(packet.Accept, unmanaged, importer.Between(link, own))
			first(packet.Accept, unmanaged, importer.Between(own, link))
		case "sfilter":
			if addrs, err := c.fixedAddresses(value); err != nil {
				c.Report(in.Pos, importer.Denial, "sfilter: %v", err)
			} else {
				// It comes before the other options' rules.
				first(c.disposition("SFILTER"), "sfilter", importer.Between(importer.On(in.link, addrs), c.anywhere()))
				c.options = slices.Insert(c.options[:len(c.options)-1], 0, c.options[len(c.options)-1])
			}
		case "upnp", "upnpclient":
			c.Report(in.Pos, importer.Permission, "%s: %v", name, importer.Unsupported("be opened by UPnP", "write forward entries"))
		case "rpfilter":
			c.Report(in.Pos, importer.Denial, "rpfilter: %v", importer.Unsupported("check the route back to a source", "give the zone its subnets, or set rp_filter with sysctl"))
		default:
			c.Report(in.Pos, importer.Denial, "%v", importer.Unsupported("do what the option "+name+" does", "write rules by address instead"))
		}
	}
	var notes []string
	if kernel != nil {
		notes = append(notes, "Sluice leaves the kernel's settings alone; keep these with sysctl: "+strings.Join(kernel, ", "))
	}
	if screening != nil {
		notes = append(notes, "the drop of invalid packets stands in for "+strings.Join(screening, " and "))
	}
	if notes != nil {
		c.Report(in.Pos, importer.Note, "%s", strings.Join(notes, "; "))
	}
}

func (c *config) reportObsolete(at importer.Pos, option string) {
	c.Report(at, importer.Note, "Shorewall 5 ignores the option %s, and so does the import", option)
}

func (c *config) disposition(of string) packet.Verb {
	if strings.HasSuffix(c.setting(of+"_DISPOSITION", "DROP"), "REJECT") {
		return packet.Reject
	}
	return packet.Drop
}

// placeOptions returns the options' rules that come ahead of every chain, and the steps that follow the blacklist in each.
func (c *config) placeOptions() (first []importer.Rule, steps []step) {
	for _, o := range c.options {
		leaving := o.Source.Equal(c.fw.where)
		switch {
		case o.Comment == unmanaged:
			for _, z := range c.zones {
				if z != c.fw {
					o.Source.Where, o.Dest.Where = o.Source.Minus(z.where), o.Dest.Minus(z.where)
				}
			}
			fallthrough
		case !c.hasBlacklist:
			first = append(first, o.Rule)
			continue
		case leaving:
			o.Dest.Where = c.anywhere() // The copy in a zone's chain no longer names the interface.
		}
		zones := side{zones: slices.DeleteFunc(slices.Clone(c.zones), func(z *zone) bool { return !slices.Contains(z.interfaces, o.of) })}
		if leaving {
			steps = append(steps, step{Rule: o.Rule, chains: chains(side{zones: []*zone{c.fw}}, zones)})
			continue
		}
		steps = append(steps, step{Rule: o.Rule, chains: chains(zones, side{zones: c.zones})})
		// A client that has no address yet may be in no zone.
		if o.Comment == dhcp && c.family == packet.IPv4 && o.Dest.Equal(c.fw.where) &&
			!slices.ContainsFunc(zones.zones, func(z *zone) bool { return z.where.At(o.of.link).Equal(c.all()) }) {
			o.Source.Where = importer.On(o.of.link, addrset.MustParse("0.0.0.0"))
			first = append(first, o.Rule)
		}
	}
	return first, steps
}
