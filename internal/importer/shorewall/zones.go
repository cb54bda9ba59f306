package shorewall

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

type zone struct {
	importer.Origin
	name    string
	parents []*zone
	// local zones exchange traffic with the firewall only.
	local bool
	// omitted says why no end can be told to be in the zone.
	omitted error
	// where is all its ends, whether or not an earlier zone has them too.
	where importer.Where
	// unexcluded is where without the exclusions of the hosts file.
	unexcluded importer.Where
	// routeback is the part of it that takes traffic from the zone itself, even if it has only one interface.
	routeback  importer.Where
	interfaces []*iface
	// complex is Shorewall's word for a zone that is more than one network on one interface, or has routeback.
	complex bool
}

type iface struct {
	importer.Origin
	name string
	link packet.Pattern
	// turnsBack says that what arrives on the interface is not dropped just for leaving by it.
	turnsBack bool
}

func (c *config) zone(name string) (*zone, error) {
	if i := slices.IndexFunc(c.zones, func(z *zone) bool { return z.name == name }); i >= 0 {
		return c.zones[i], nil
	}
	return nil, fmt.Errorf("there is no zone %q; declare it in the zones file", name)
}

// usableZone is zone for a line that is of no use if its zone was left out.
func (c *config) usableZone(name string) (*zone, error) {
	z, err := c.zone(name)
	if err == nil && z.omitted != nil {
		err = fmt.Errorf("zone %s is left out (%s); write the entry for a zone that is not", name, z.Pos)
	}
	return z, err
}

var zoneName = regexp.MustCompile(`^[A-Za-z]\w*$`)

const maxZones = 200

func (c *config) readZones() {
	c.readFile(file{name: "zones", columns: []string{"zone type options in_options out_options"}, effect: always(importer.Denial), read: c.readZone})
	if c.fw == nil {
		c.fatal = cmp.Or(c.fatal, fmt.Errorf("%s has no zone of the type firewall; add the line: fw firewall", c.find("zones")))
	}
	// A zone comes after its children, and otherwise keeps its place.
	for rest, sorted := c.zones, c.zones[:0:0]; len(rest) > 0; c.zones = sorted {
		i := slices.IndexFunc(rest, func(z *zone) bool {
			return !slices.ContainsFunc(rest, func(child *zone) bool { return slices.Contains(child.parents, z) })
		})
		sorted = append(sorted, rest[i])
		rest = slices.Delete(slices.Clone(rest), i, i+1)
	}
}

func (c *config) readZone(r row) error {
	name, parents, _ := strings.Cut(r.columns["zone"], ":")
	if _, unknown := c.zone(name); unknown == nil || !zoneName.MatchString(name) || slices.Contains([]string{"all", "any", "none"}, name) {
		return fmt.Errorf("%q is taken, or is no name for a zone; choose another", name)
	}
	if len(c.zones) == maxZones {
		return fmt.Errorf("an import takes at most %d zones; merge some", maxZones)
	}
	z := &zone{Origin: r.Origin, name: name}
	for _, name := range items(parents) {
		parent, err := c.zone(name)
		if err != nil {
			return err
		}
		z.parents = append(z.parents, parent)
	}
	switch kind := strings.ToLower(r.columns["type"]); {
	case kind == "firewall" && c.fw == nil:
		c.fw, z.where, c.variables["FW"] = z, importer.On(importer.Own, c.all()), variable{text: name}
	case kind == "" || kind == "ip" || kind == "local" || kind == strings.ToLower(c.family.String()):
		z.local = kind == "local"
	case strings.HasPrefix(kind, "ipsec"):
		z.omitted = importer.Unsupported("tell traffic that IPsec protects from the rest, so it counts as the zone of its interface", "use an xfrm interface, and bind the zone to it")
	case strings.HasPrefix(kind, "bport"):
		z.omitted = importer.Unsupported("tell the ports of a bridge apart", "define the zone by its addresses")
	case kind == "vserver" || kind == "loopback":
		z.omitted = importer.Unsupported("filter within the machine", "narrow fw by address instead")
	default:
		z.omitted = fmt.Errorf("%q is not a type for a zone of this %s configuration; write ip", kind, c.family)
	}
	c.zones = append(c.zones, z)
	if options := r.columns["options"] + r.columns["in_options"] + r.columns["out_options"]; options != "" && z.omitted == nil {
		c.Report(r.Pos, importer.Feature, "%v", importer.Unsupported("set options for a zone", "set mss on its interfaces"))
	}
	return z.omitted
}

func (c *config) readInterfaces() {
	columns := []string{"zone interface broadcast options", "zone interface options"}
	c.readFile(file{name: "interfaces", columns: columns, effect: always(importer.Denial), read: c.readInterface})
}

func parseOptions(text string) map[string]string {
	options := map[string]string{}
	for _, option := range items(text) {
		name, value, _ := strings.Cut(option, "=")
		options[name] = strings.NewReplacer("(", "", ")", "").Replace(cmp.Or(value, "1"))
	}
	return options
}

func (c *config) readInterface(r row) (err error) {
	options := parseOptions(r.columns["options"])
	in := &iface{Origin: r.Origin, name: r.columns["interface"]}
	if strings.Contains(in.name, ":") {
		return importer.Unsupported("tell the ports of a bridge apart", "define the zone by its addresses")
	}
	if in.link, err = importer.ParseLink(cmp.Or(options["physical"], in.name)); err != nil {
		return err
	}
	if in.link == "lo" {
		return nil // Loopback always passes, and a zone on it has been reported.
	}
	if len(c.interfaces) == maxZones || slices.ContainsFunc(c.interfaces, func(o *iface) bool { return o.name == in.name || o.link == in.link }) {
		return fmt.Errorf("interface %s is declared twice, or is one of more than %d; remove this line", in.name, maxZones)
	}
	_, routebackGiven := options["routeback"]
	routeback := truth(options["routeback"]) || truth(options["bridge"]) && !routebackGiven
	in.turnsBack = routeback || truth(options["routefilter"]) || truth(options["rpfilter"]) || options["sfilter"] != "" ||
		c.enabled("ROUTE_FILTER") || in.link == packet.AnyInterface
	for _, o := range c.interfaces {
		if o.link.Matches(string(in.link)) && !o.turnsBack || in.link.Matches(string(o.link)) && !in.turnsBack {
			c.Report(r.Pos, importer.Note, "%s and %s overlap, and traffic between them is dropped, as Shorewall may do; add routeback to the wildcard to pass it", o.name, in.name)
		}
	}
	c.interfaces = append(c.interfaces, in)
	c.interfaceOptions(in, options)
	if r.columns["zone"] == "" {
		return nil
	}
	addrs := c.all()
	if nets, given := options["nets"]; given {
		if nets == "" {
			return errNoAddresses
		}
		if addrs, err = c.fixedAddresses(nets); err != nil {
			return err
		}
		addrs = addrs.Union(c.family.Part(importer.Multicast.Union(importer.Broadcast)))
	}
	return c.addToZone(r, in, addrs, routeback)
}

func (c *config) addToZone(r row, in *iface, addrs addrset.Set, routeback bool) error {
	z, err := c.usableZone(r.columns["zone"])
	if err != nil {
		return err
	}
	if z == c.fw {
		return errors.New("the firewall's zone has no interfaces or hosts; name another zone")
	}
	part := importer.On(in.link, addrs)
	if z.where = z.where.Union(part); routeback {
		z.routeback, in.turnsBack = z.routeback.Union(part), true
	}
	_, hosts, _ := strings.Cut(r.columns["hosts"], ":")
	if included, _, excludes := strings.Cut(hosts, "!"); excludes {
		addrs, _ = c.fixedAddresses(included) // It has been read once.
	}
	z.unexcluded = z.unexcluded.Union(importer.On(in.link, addrs))
	z.complex = z.complex || routeback || z.interfaces != nil || strings.ContainsAny(r.columns["hosts"], ",!") || strings.Contains(r.columns["options"], "nets=")
	if !slices.Contains(z.interfaces, in) {
		z.interfaces = append(z.interfaces, in)
	}
	z.Remarks, z.Comment = slices.Concat(z.Remarks, r.Remarks), joinComments(z.Comment, r.Comment)
	return nil
}

// link finds an interface by its logical or its physical name, or as one of those that a wildcard declares.
func (c *config) link(name string) (*iface, packet.Pattern, error) {
	link, err := importer.ParseLink(name)
	for _, in := range c.interfaces {
		if in.name == name || in.link == link {
			return in, in.link, nil
		}
	}
	for _, in := range c.interfaces {
		if err == nil && link != "lo" && in.link.Matches(string(link)) {
			return in, link, nil
		}
	}
	return nil, "", fmt.Errorf("there is no interface %q; declare it in the interfaces file", name)
}

func (c *config) readHosts() {
	c.readFile(file{name: "hosts", columns: []string{"zone hosts|host options"}, effect: always(importer.Denial), read: func(r row) error {
		name, hosts, _ := strings.Cut(r.columns["hosts"], ":")
		in, link, err := c.link(name)
		if err != nil {
			return err
		}
		if link != in.link {
			return fmt.Errorf("interface %s is declared only by a wildcard; give it a line of its own", name)
		}
		if hosts == "" {
			return errNoAddresses
		}
		addrs, err := c.fixedAddresses(hosts)
		if err != nil {
			return err
		}
		options := parseOptions(r.columns["options"])
		for _, name := range sortedKeys(options) {
			switch name {
			case "routeback":
			case "broadcast":
				addrs = addrs.Union(c.family.Part(importer.Broadcast))
			case "tcpflags", "nosmurfs":
				c.Report(r.Pos, importer.Note, "the drop of invalid packets stands in for %s", name)
			case "blacklist", "norfc1918":
				c.reportObsolete(r.Pos, name)
			case "mss":
				c.Report(r.Pos, importer.Feature, "%v", importer.Unsupported("set mss for some hosts only", "set it on the interface"))
			default:
				return importer.Unsupported("do what the option "+name+" does, so these hosts are not in the zone", "define the zone by addresses alone")
			}
		}
		return c.addToZone(r, in, addrs, options["routeback"] != "")
	}})
}
