package terraform

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

// writeNAT puts the narrow kinds first, since the first match wins and none of them has a priority.
func (t *translation) writeNAT() {
	for o := range each[staticNAT](t) {
		t.writeStatic(o)
	}
	for o := range each[netmap](t) {
		t.writeNetmap(o)
	}
	for o := range each[snat](t) {
		t.writeSNAT(o)
	}
}

// bindUplinks binds the default zone to the interface of a nat object, where nothing else is bound to
// either. A policy translates only on bound interfaces, and the provider's users leave the uplink unbound.
func (t *translation) bindUplinks() {
	n := &t.net
	for o := range each[staticNAT](t) {
		m, iface := n.devices[t.text(o.Device)], t.text(o.Interface)
		if m != nil && iface != "" && n.defaultZone != "" && m.bindings[n.defaultZone] == nil && m.zonesOn(iface) == nil {
			m.uplink = t.pattern("interface", iface)
			m.bindings[n.defaultZone] = []string{m.uplink}
		}
	}
}

// zonesOn returns the zones that have a pattern which fits an interface.
func (m *machine) zonesOn(iface string) (zones []string) {
	for _, name := range slices.Sorted(maps.Keys(m.bindings)) {
		if slices.ContainsFunc(m.bindings[name], func(pattern string) bool { return packet.Pattern(pattern).Matches(iface) }) {
			zones = append(zones, name)
		}
	}
	return zones
}

// egressOn returns the zones that stand for one interface of a device and no other.
func (t *translation) egressOn(m *machine, iface string) []string {
	zones := m.zonesOn(iface)
	if zones == nil {
		t.conflict(t.bindingsOf(m), "no zone is bound to %s on %s; add a binding", iface, m.from.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(m.bindings)) {
		covered := slices.ContainsFunc(zones, func(z string) bool { return t.net.within(name, z) })
		if covered && slices.ContainsFunc(m.bindings[name], func(other string) bool { return other != iface && other != nowhere }) {
			t.conflict(t.bindingsOf(m), "Sluice translates by zone, and on %s zone %s is behind more than %s; give that interface a zone of its own, or name no interface",
				m.from.Name, name, iface)
		}
	}
	return zones
}

// bindingsOf returns the keys of the bindings that a device could have.
func (t *translation) bindingsOf(m *machine) (keys []key) {
	for name := range t.net.zones {
		keys = append(keys, key{Kind: bindingKind, Name: m.from.Name + ":" + name})
	}
	return keys
}

func (t *translation) writeStatic(o *staticNAT) {
	n, name := &t.net, t.required("device", o.Device)
	internal, external, iface := t.required("internal", o.Internal), t.required("external", o.External), t.pattern("interface", t.text(o.Interface))
	inside, insideOK := parsed(t, "internal", internal, addrset.ParseAddr)
	outside, outsideOK := parsed(t, "external", external, addrset.ParseAddr)
	if insideOK && outsideOK && inside.Is4() != outside.Is4() {
		t.invalid("external", "%s and %s are of different families; keep to one", inside, outside)
	}
	if !t.needs(deviceKind, name) || !outsideOK {
		return
	}
	var egress []string
	m, owner := n.devices[name], n.owner(netip.PrefixFrom(outside, outside.BitLen()))
	switch {
	case iface != "":
		egress = t.egressOn(m, iface)
	case owner != "" && n.binds(m, owner):
		egress = []string{owner}
	default:
		egress = slices.DeleteFunc(slices.Sorted(maps.Keys(m.bindings)), func(z string) bool { return n.zones[z] == nil || !n.zones[z].open })
		if len(egress) != 1 {
			t.conflict(t.bindingsOf(m), "the bindings of %s do not tell which interface carries %s; set interface", name, outside)
		}
	}
	t.add("nat", entry{{"type", "static"}, {"internal", internal}, {"external", external}, {"egress", egress}, {"devices", name}, {"comment", comment(o.Comment)}})
}

func (t *translation) writeNetmap(o *netmap) {
	from, to := t.required("from_net", o.FromNet), t.required("to_net", o.ToNet)
	matched, fromOK := parsed(t, "from_net", from, addrset.ParsePrefix)
	produced, toOK := parsed(t, "to_net", to, addrset.ParsePrefix)
	if fromOK && toOK && (matched.Addr().Is4() != produced.Addr().Is4() || matched.Bits() != produced.Bits()) {
		t.invalid("to_net", "%s and %s differ in size or family; give both the same", matched, produced)
	}
	e := entry{{"type", "netmap"}, {"direction", "out"}, {"internal", from}, {"external", to}}
	if t.keyword("type", o.Type, "dnat", "snat") == "dnat" {
		e = entry{{"type", "netmap"}, {"direction", "in"}, {"internal", to}, {"external", from}}
	}
	name, place, _ := strings.Cut(t.text(o.Anchor), ":")
	if name == "" || place == "" {
		t.invalid("anchor", `%q is not an anchor; write "DEVICE:ZONE" or "DEVICE:INTERFACE"`, o.Anchor)
		return
	}
	if !t.needs(deviceKind, name) {
		return
	}
	m, egress := t.net.devices[name], []string{place}
	switch {
	case t.net.binds(m, place):
	case t.has(zoneKind, place):
		t.conflict(t.bindingsOf(m), "zone %s is not bound on %s; add a binding", place, name)
	default:
		egress = t.egressOn(m, place)
	}
	t.add("nat", append(e, entry{{"egress", egress}, {"devices", name}, {"comment", comment(o.Comment)}}...))
}

func (t *translation) writeSNAT(o *snat) {
	n := &t.net
	action, to := t.keyword("action", o.Action, "masquerade", "snat"), t.text(o.Address)
	switch {
	case action == "masquerade" && to != "":
		t.invalid("address", `a masquerade takes the interface's address; remove it, or use the action "snat"`)
	case action == "masquerade":
	case to == "":
		t.invalid("address", `the action "snat" needs the new source address; set it`)
	case strings.ContainsAny(to, "-,/"):
		t.invalid("address", "a range of source addresses is not supported by Sluice; name one address")
	default:
		parsed(t, "address", to, addrset.ParseAddr)
	}
	if o.Probability != nil && *o.Probability != 1 {
		t.invalid("probability", "spreading connections over addresses is not supported by Sluice; remove it")
	}

	source, egress := t.required("source", o.Source), t.zoneName("egress", t.required("egress", o.Egress))
	sourceZone, _, _ := strings.Cut(source, ":")
	if isNarrowing(source) {
		sourceZone, source = policy.All, policy.All+":"+source
	}
	selectors := t.selectors("source", source)
	families := t.familiesOf(selectors)
	if addr, err := netip.ParseAddr(to); err == nil {
		if family := packet.FamilyOf(addr); !slices.Contains(families, family) && strings.Contains(source, ":") {
			t.invalid("address", "%s is not of the source's family; keep to one", addr)
		}
		families = []packet.Family{packet.FamilyOf(addr)}
	}

	// Only devices that bind both zones translate. Whether the operator's devices do is not known here.
	var devices []string
	if n.zones[sourceZone] != nil && n.zones[egress] != nil {
		for _, name := range slices.Sorted(maps.Keys(n.devices)) {
			if m := n.devices[name]; n.binds(m, sourceZone) && n.binds(m, egress) {
				devices = append(devices, name)
			}
		}
		if devices == nil {
			devices = []string{noDevice}
		}
	}
	for _, family := range families {
		t.add("nat", entry{
			{"type", action}, {"source", selectors}, {"egress", egress}, {"to", to},
			{"family", strings.ToLower(family.String())}, {"devices", devices}, {"comment", comment(o.Comment)},
		})
	}
}

// familiesOf returns the families of the addresses that selectors spell out. Otherwise it is IPv4, but for ip6 zones.
func (t *translation) familiesOf(selectors []string) (families []packet.Family) {
	for _, s := range selectors {
		name, narrowing, _ := strings.Cut(s, ":")
		family := packet.IPv4
		if r, err := addrset.ParseRange(narrowing); err == nil {
			family = packet.FamilyOf(r.From())
		} else if z := t.net.zones[name]; z != nil && z.ipv6 {
			family = packet.IPv6
		}
		if !slices.Contains(families, family) {
			families = append(families, family)
		}
	}
	return families
}
