package terraform

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/policy"
)

// network is the zones and devices once they have been read. Zones that "sluice apply" defines are not in it.
type network struct {
	zones map[string]*segment
	// own has the names of the zones of type firewall, which stand for the device itself.
	own     map[string]bool
	devices map[string]*machine
	// claims has the zone of each subnet.
	claims      map[netip.Prefix]string
	defaultZone string
}

// segment is a zone of the policy.
type segment struct {
	from    key
	parent  string
	subnets []string
	// open says that the zone was given no subnets, and so takes what arrives on its interfaces.
	open, ipv6 bool
}

// machine is a device of the policy.
type machine struct {
	from    key
	class   string
	options entry
	// bindings has the interfaces of each zone, and hosts what limits them.
	bindings map[string][]string
	hosts    []limit
	// uplink is an interface that stays transit though a nat object has bound it.
	uplink string
}

// lineage returns a zone and its ancestors, nearest first. It ends at a loop, which the gate refuses.
func (n *network) lineage(name string) (names []string) {
	for name != "" && !slices.Contains(names, name) {
		names = append(names, name)
		if z := n.zones[name]; z != nil {
			name = z.parent
		}
	}
	return names
}

func (n *network) within(name, ancestor string) bool {
	return ancestor == policy.All || slices.Contains(n.lineage(name), ancestor)
}

// owner returns the zone with the longest subnet that holds a prefix.
func (n *network) owner(prefix netip.Prefix) string {
	for bits := prefix.Bits(); bits >= 0; bits-- {
		if name, ok := n.claims[netip.PrefixFrom(prefix.Addr(), bits).Masked()]; ok {
			return name
		}
	}
	return ""
}

// binds reports whether a device has a zone, or a part of it, on an interface.
func (n *network) binds(m *machine, name string) bool {
	for bound := range m.bindings {
		if n.within(name, bound) || n.within(bound, name) {
			return true
		}
	}
	return false
}

func (t *translation) readZones() {
	n := &t.net
	n.zones, n.own, n.claims = map[string]*segment{}, map[string]bool{}, map[netip.Prefix]string{}
	declared := map[string]addrset.Set{}
	for z := range each[zone](t) {
		zoneType := t.keyword("type", cmp.Or(z.Type, "ip"), "ip", "ip6", "firewall")
		s := &segment{from: t.at, parent: t.text(z.Parent), subnets: t.list("subnets", z.Subnets), open: len(z.Subnets) == 0, ipv6: zoneType == "ip6"}
		if zoneType != "firewall" || z.Name != policy.FW {
			t.vetName("name", "zones", z.Name, entry{})
		}
		if zoneType == "firewall" {
			if n.own[z.Name] = true; !s.open || s.parent != "" {
				t.invalid("type", "a zone of type firewall is the device itself; remove its subnets and its parent")
			}
			continue
		}
		if n.zones[z.Name] = s; s.parent == z.Name {
			t.invalid("parent", "a zone cannot be its own parent; remove it")
		}
		var prefixes []netip.Prefix
		for _, text := range s.subnets {
			subnet, ok := parsed(t, "subnets", text, addrset.ParsePrefix)
			switch other := n.claims[subnet]; {
			case !ok:
			case s.ipv6 && subnet.Addr().Is4():
				t.invalid("subnets", "%s is IPv4, and the zone has type ip6; use type ip, which holds both families", subnet)
			case other != "" && other != z.Name:
				t.conflict([]key{n.zones[other].from}, "%s is a subnet of both %s and %s; keep it in one zone", subnet, other, z.Name)
			default:
				n.claims[subnet], prefixes = z.Name, append(prefixes, subnet)
			}
		}
		declared[z.Name] = addrset.OfPrefixes(prefixes...)
	}
	for z := range each[zone](t) {
		if s := n.zones[z.Name]; s != nil && n.zones[s.parent] != nil {
			room := declared[s.parent]
			if parent := n.zones[s.parent]; parent.open {
				if room = addrset.All; parent.ipv6 {
					room = room.V6()
				}
			}
			if outside := declared[z.Name].Minus(room); !outside.IsZero() {
				t.conflict([]key{n.zones[s.parent].from}, "%s is not inside its parent %s; widen the parent's subnets, or remove the parent", outside, s.parent)
			}
		}
	}
	t.chooseDefaultZone()
}

// defaultVariable names the zone of outside addresses on transit interfaces.
const defaultVariable = "SLUICE_DEFAULT_ZONE"

// chooseDefaultZone goes by name. Taking any zone without subnets could give a VPN's rights to an unbound uplink.
func (t *translation) chooseDefaultZone() {
	usable := func(name string) bool { z := t.net.zones[name]; return z != nil && z.open && !z.ipv6 }
	t.at = key{Kind: varKind, Name: defaultVariable}
	if chosen, ok := t.objects[t.at].value.(*variable); ok {
		if usable(chosen.Value) {
			t.net.defaultZone = chosen.Value
		} else if chosen.Value != "none" {
			t.conflict([]key{{Kind: zoneKind, Name: chosen.Value}}, `Terraform has no zone %q of type ip without subnets; name one, or "none"`, chosen.Value)
		}
		return
	}
	usual := []string{"net", "wan", "internet"}
	if i := slices.IndexFunc(usual, usable); i >= 0 {
		t.net.defaultZone = usual[i]
	}
}

func (t *translation) readDevices() {
	for f := range each[fabric](t) {
		t.vetName("name", "fabrics", f.Name, entry{})
		t.define("fabrics", f.Name, entry{{"enforce_on_routers", f.EnforceOnRouters}})
	}
	t.net.devices = map[string]*machine{}
	for d := range each[device](t) {
		m := &machine{from: t.at, class: t.keyword("class", d.Class, "firewall", "router"), bindings: map[string][]string{}}
		t.net.devices[d.Name], m.options = m, entry{{"fabric", t.text(d.Fabric)}}
		if t.vetName("name", "devices", d.Name, entry{{"class", m.class}}); strings.Contains(d.Name, "*") {
			t.invalid("name", "templates are not supported through Terraform; name one device")
		}
		if resolvers := t.list("resolver", d.Resolver); len(resolvers) > 0 {
			for _, resolver := range resolvers {
				parsed(t, "resolver", resolver, policy.ParseResolver)
			}
			m.options = append(m.options, pair{"resolver", resolvers})
		}
		for _, name := range slices.Sorted(maps.Keys(d.Settings)) {
			switch field, value := "settings."+name, d.Settings[name]; name {
			case "table_name":
				t.keyword(field, value, "sluice")
			case "address_family":
				t.keyword(field, value, "inet")
			case "log_level":
				t.logs(field, value)
			case "forwarding":
				m.options = append(m.options, pair{name, t.keyword(field, value, "false", "true") == "true"})
			default:
				t.invalid("settings", "%q is not supported by Sluice; use table_name, address_family, log_level or forwarding", name)
			}
		}
	}
	for b := range each[binding](t) {
		t.vetName("zone", "zones", b.Zone, entry{})
		var patterns []string
		for _, name := range t.list("interfaces", b.Interfaces) {
			patterns = append(patterns, t.pattern("interfaces", name))
		}
		if len(b.Interfaces) == 0 {
			t.invalid("interfaces", "the list is empty; name an interface, or remove the binding")
		}
		if t.needs(deviceKind, b.Device) && patterns != nil {
			t.net.devices[b.Device].bindings[b.Zone] = patterns
		}
	}
}

// pattern reads an interface's name, where Shorewall's wildcard will do too.
func (t *translation) pattern(field, name string) string {
	if stem, wild := strings.CutSuffix(name, "+"); wild {
		name = stem + "*"
	}
	t.vet(field, entry{{"devices", entry{{"d", entry{{"class", "router"}, {"transit", name}}}}}})
	return name
}

func (t *translation) writeNetwork() {
	n := &t.net
	t.bindUplinks()
	for _, name := range slices.Sorted(maps.Keys(n.zones)) {
		z := n.zones[name]
		t.at = z.from
		t.define("zones", name, entry{{"subnets", z.subnets}, {"parent", z.parent}, {"default", name == n.defaultZone}})
	}
	for _, name := range slices.Sorted(maps.Keys(n.devices)) {
		m := n.devices[name]
		var bindings entry
		// The contract has no transit interfaces, so every unbound one is.
		transit := []string{"*"}
		for _, z := range slices.Sorted(maps.Keys(m.bindings)) {
			if bindings = append(bindings, pair{z, m.bindings[z]}); slices.Contains(m.bindings[z], "*") {
				transit = []string{}
			}
		}
		if m.uplink != "" {
			transit = append(transit, m.uplink)
		}
		t.at = m.from
		t.define("devices", name, append(entry{{"class", m.class}, {"bindings", bindings}, {"transit", transit}}, m.options...))
	}
}
