package terraform

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"sluice/internal/addrset"
)

// A policy binds whole zones to interfaces, and a host object binds some addresses of one. So a zone
// is cut into parts that every host object either includes or leaves out. The parts are its children,
// which whatever names the zone covers, and each is bound where it belongs.

// limit is a host object once it has been read.
type limit struct {
	from        key
	zone, iface string
	addrs       addrset.Set
}

// nowhere is bound to the addresses that a device's host objects all leave out. Left unbound, they
// would be let in on transit interfaces, or wherever their parent is.
const nowhere = "sluice-nowhere"

func (t *translation) readHosts() {
	n := &t.net
	var limits []limit
	for h := range each[host](t) {
		deviceName := t.required("device", h.Device)
		l := limit{from: t.at, zone: t.required("zone", h.Zone), iface: t.pattern("interface", t.required("interface", h.Interface)), addrs: addrset.All}
		if h.Dynamic {
			t.invalid("dynamic", "dynamic hosts are not supported by Sluice; list the addresses, or narrow the rules with an address group")
		}
		if len(h.Addresses) > 0 {
			l.addrs = t.addresses("addresses", h.Addresses)
		}
		if included := l.addrs; !included.IsZero() {
			if l.addrs = included.Minus(t.addresses("exclusions", h.Exclusions)); l.addrs.IsZero() {
				t.invalid("exclusions", "they leave no address; remove one, or the whole object")
			}
		}
		if n.own[l.zone] {
			t.conflict([]key{{Kind: zoneKind, Name: l.zone}}, "zone %s is the device itself, so it is behind no interface; name another zone", l.zone)
		} else if t.needs(zoneKind, l.zone) && t.needs(deviceKind, deviceName) {
			if n.zones[l.zone].open && !l.addrs.Equal(addrset.All) {
				t.claim(l)
			}
			m := n.devices[deviceName]
			m.hosts, limits = append(m.hosts, l), append(limits, l)
		}
	}
	if limits != nil {
		t.cutZones(limits)
	}
}

func (t *translation) addresses(field string, sent []string) addrset.Set {
	var ranges []addrset.Range
	for _, text := range t.list(field, sent) {
		if r, ok := parsed(t, field, text, addrset.ParseRange); ok {
			ranges = append(ranges, r)
		}
	}
	return addrset.New(ranges...)
}

func prefixes(s addrset.Set) (out []netip.Prefix) {
	for _, r := range s.Ranges() {
		out = r.AppendPrefixes(out)
	}
	return out
}

func prefixTexts(s addrset.Set) (out []string) {
	for _, p := range prefixes(s) {
		out = append(out, p.String())
	}
	return out
}

// claim gives a zone without subnets the addresses that a host object lists.
func (t *translation) claim(l limit) {
	n := &t.net
	for _, prefix := range prefixes(l.addrs) {
		switch owner := n.owner(prefix); {
		case prefix.Bits() <= 1:
			t.conflict([]key{n.zones[l.zone].from}, "zone %s has no subnets, so it would own %s in the whole fleet; list fewer addresses, or use a binding", l.zone, prefix)
			return
		case owner != "" && !n.within(l.zone, owner):
			t.conflict([]key{n.zones[l.zone].from, n.zones[owner].from}, "%s belongs to zone %s; make that the parent of %s, or leave the addresses out", prefix, owner, l.zone)
			return
		}
		n.claims[prefix] = l.zone
	}
}

// owned returns the addresses whose longest subnet is a zone's.
func (n *network) owned() map[string]addrset.Set {
	var taken addrset.Set
	owned := map[string]addrset.Set{}
	for _, subnet := range slices.SortedFunc(maps.Keys(n.claims), func(a, b netip.Prefix) int { return cmp.Compare(b.Bits(), a.Bits()) }) {
		addrs, name := addrset.OfPrefixes(subnet), n.claims[subnet]
		owned[name], taken = owned[name].Union(addrs.Minus(taken)), taken.Union(addrs)
	}
	return owned
}

// cut splits addresses by each limit in turn. What they all leave out comes first.
func cut(addrs addrset.Set, limits []limit) []addrset.Set {
	parts := []addrset.Set{addrs}
	for _, l := range limits {
		var finer []addrset.Set
		for _, part := range parts {
			finer = append(finer, part.Minus(l.addrs), part.Intersect(l.addrs))
		}
		parts = slices.DeleteFunc(finer, addrset.Set.IsZero)
	}
	return parts
}

func (t *translation) cutZones(limits []limit) {
	n := &t.net
	owned, names := n.owned(), slices.Sorted(maps.Keys(n.zones))
	for _, l := range limits {
		if t.at = l.from; !l.addrs.Equal(addrset.All) && !slices.ContainsFunc(names, func(name string) bool { return n.within(name, l.zone) && owned[name].Overlaps(l.addrs) }) {
			t.conflict([]key{n.zones[l.zone].from}, "none of %s is in zone %s; add the subnet to the zone, or list addresses of the zone", l.addrs, l.zone)
		}
	}

	// New bindings are gathered first, since all are worked out from those that were sent.
	rebound := map[*machine]map[string][]string{}
	for _, m := range n.devices {
		rebound[m] = maps.Clone(m.bindings)
	}
	bind := func(part, name string, addrs addrset.Set, otherwise []string) {
		for m, bindings := range rebound {
			if ifaces, limited := n.behind(m, name, addrs); limited {
				if ifaces == nil {
					ifaces = otherwise
				}
				if bindings[part] = ifaces; ifaces == nil {
					delete(bindings, part)
				}
			}
		}
	}
	for _, name := range names {
		z := n.zones[name]
		relevant := slices.DeleteFunc(slices.Clone(limits), func(l limit) bool { return !n.within(name, l.zone) })
		if len(relevant) == 0 {
			continue
		}
		parts := cut(owned[name], relevant)
		if z.open && slices.ContainsFunc(relevant, func(l limit) bool { return l.zone == name }) {
			bind(name, name, addrset.All, nil)
		} else if len(parts) > 0 {
			if len(parts) > 1 {
				z.subnets = prefixTexts(parts[0])
			}
			bind(name, name, parts[0], []string{nowhere})
			parts = parts[1:]
		}
		for i, addrs := range parts {
			part := fmt.Sprintf("%s--part%d", name, i+1)
			if t.at = z.from; n.zones[part] != nil {
				t.conflict([]key{n.zones[part].from}, "its host objects need the zone name %s; rename that zone", part)
			}
			n.zones[part] = &segment{from: z.from, parent: name, subnets: prefixTexts(addrs)}
			bind(part, name, addrs, []string{nowhere})
		}
	}
	for m, bindings := range rebound {
		m.bindings = bindings
	}
}

// behind returns the interfaces of a device behind which a part of a zone lies, if host objects have a say in that.
// As with bindings, the nearest zone that the device knows decides for its descendants.
func (n *network) behind(m *machine, name string, addrs addrset.Set) (ifaces []string, limited bool) {
	for _, anchor := range n.lineage(name) {
		var listed []string
		plain := slices.Clone(m.bindings[anchor])
		for _, l := range m.hosts {
			if l.zone == anchor {
				limited, plain = true, slices.DeleteFunc(plain, func(iface string) bool { return iface == l.iface })
				if l.addrs.Covers(addrs) {
					listed = append(listed, l.iface)
				}
			}
		}
		if limited || plain != nil {
			return slices.Compact(slices.Sorted(slices.Values(append(plain, listed...)))), limited
		}
	}
	return nil, false
}
