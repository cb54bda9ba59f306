package policy

import (
	"net/netip"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// NAT is one entry of the nat section, spelt out as what it does on the way in and on the way out.
type NAT struct {
	Origin
	Devices Scope
	// Lands names the zones of which a device must bind one for the entry to apply there.
	Lands   []string
	In, Out []*Translation
	// Permits are the flows that the entry lets through, as they are after translation.
	Permits []*Rule
	// OnTheWay says that Permits hold on every device, not only where the entry lands.
	OnTheWay bool
}

// Translation rewrites the flows that it matches.
//
// On the way in there is no outgoing interface yet, so the destination's zones follow from its
// address alone: see ZonesBeforeRouting.
type Translation struct {
	Source, Dest End
	Traffic      packet.Traffic
	// Egress, if set, needs the flow to leave for one of these zones by an interface bound to it.
	Egress []string
	Action packet.Action
}

// LandsOn reports whether a device carries out the entry.
func (p *Policy) LandsOn(n *NAT, d *Device) bool {
	return n.Devices.Includes(d) && slices.ContainsFunc(n.Lands, func(name string) bool {
		covered := func(z *Zone) bool { return name == All || slices.Contains(z.Lineage(), name) }
		return d.Anchor(p.Zones[name]) != nil || slices.ContainsFunc(d.Links, func(l *Link) bool { return slices.ContainsFunc(l.Zones, covered) })
	})
}

// Landed returns the devices that carry out the entry. It is nil if none does.
func (p *Policy) Landed(n *NAT) (landed Scope) {
	for name, d := range p.Devices {
		if p.LandsOn(n, d) {
			landed = append(landed, name)
		}
	}
	slices.Sort(landed)
	return landed
}

// Filter returns every rule of the policy in the order in which a device tries them, each with the
// scope in which it really applies.
func (p *Policy) Filter() []*Rule {
	rules := slices.Concat(p.Management, p.Rules)
	for _, n := range p.NAT {
		landed := p.Landed(n)
		if landed == nil {
			continue // With no translation there is no translated flow to permit.
		}
		for _, permit := range n.Permits {
			scoped := *permit
			if !n.OnTheWay {
				scoped.Devices = landed
			}
			rules = append(rules, &scoped)
		}
	}
	return slices.Concat(rules, p.Openings, p.Policies)
}

// ZonesBeforeRouting returns the zones of a destination that has not been routed yet, given its owner.
// An address without one could be in any zone that takes such addresses on this device.
func (p *Policy) ZonesBeforeRouting(d *Device, owner *Zone) []*Zone {
	if owner != nil {
		return []*Zone{owner}
	}
	return slices.DeleteFunc(Sorted(p.Zones), func(z *Zone) bool { return !p.TakesUnowned(d, z) })
}

// TakesUnowned reports whether addresses without an owner can be in a zone on a device.
func (p *Policy) TakesUnowned(d *Device, z *Zone) bool {
	return z == p.DefaultZone || z.catchesAll() && d.Binds(z)
}

func at(zone string, prefix netip.Prefix) End {
	return End{Any: []Selector{{Zone: zone, Addrs: addrset.OfPrefixes(prefix)}}}
}

func zonesEnd(names []string) (end End) {
	for _, name := range names {
		end.Any = append(end.Any, Selector{Zone: name})
	}
	return end
}

// atPort returns the traffic as it is once its destination port has been replaced.
func atPort(t packet.Traffic, port uint16) packet.Traffic {
	if port != 0 {
		t.Services = slices.Clone(t.Services)
		for i := range t.Services {
			t.Services[i].Ports = packet.One(port)
		}
		t.Services = slices.Compact(t.Services)
	}
	return t
}

func (n *NAT) permit(source, dest End, traffic packet.Traffic) {
	n.Permits = append(n.Permits, &Rule{Origin: n.Origin, Action: packet.Pass, Source: source, Dest: dest, Traffic: traffic})
}

// forward spells out a port forward. With hairpin zones, public is one address or else the device itself.
func (p *Policy) forward(n *NAT, source, public End, traffic packet.Traffic, to packet.Action, hairpin []string) {
	translated := atPort(traffic, to.Port)
	n.OnTheWay = true
	n.In = append(n.In, &Translation{Source: source, Dest: public, Traffic: traffic, Action: to})
	n.permit(source, at(All, to.To), translated)
	if hairpin == nil {
		return
	}

	inside := zonesEnd(hairpin)
	var insideAddrs addrset.Set
	for _, name := range hairpin {
		for _, z := range p.Covered(name) {
			insideAddrs = insideAddrs.Union(z.Owned)
		}
	}
	if public.Any[0].Zone == FW && !insideAddrs.IsZero() {
		// The device's addresses inside these zones keep serving the device itself.
		public.Not = []Selector{{Zone: FW, Addrs: insideAddrs}}
	}
	n.In = append(n.In, &Translation{Source: inside, Dest: public, Traffic: traffic, Action: to})
	n.permit(inside, at(All, to.To), translated)

	// A client on the target's own subnet would be answered directly, from an address that it did not ask.
	owner := p.Owner(to.To.Addr())
	if owner == nil {
		return
	}
	var neighbours End
	for _, subnet := range owner.Subnets {
		for _, name := range hairpin {
			if subnet.Contains(to.To.Addr()) {
				neighbours.Any = append(neighbours.Any, at(name, subnet).Any...)
			}
		}
	}
	n.Out = append(n.Out, &Translation{Source: neighbours, Dest: at(All, to.To), Traffic: translated, Action: packet.Action{Verb: packet.Masquerade}})
}

// mapPrefix spells out a static or netmap entry.
func (n *NAT) mapPrefix(internal, external netip.Prefix) {
	traffic := packet.Traffic{Family: packet.FamilyOf(internal.Addr())}
	n.In = []*Translation{{
		Source: zonesEnd(n.Lands), Dest: at(All, external), Traffic: traffic,
		Action: packet.Action{Verb: packet.DNAT, To: internal},
	}}
	n.Out = []*Translation{{
		Source: at(All, internal), Dest: Anywhere, Traffic: traffic, Egress: n.Lands,
		Action: packet.Action{Verb: packet.SNAT, To: external},
	}}
}
