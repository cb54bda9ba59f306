package shorewall

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

func sortedKeys[K cmp.Ordered, V any](m map[K]V) []K { return slices.Sorted(maps.Keys(m)) }

// links returns the patterns that the interfaces declare, and then the one for all others.
func links(configs ...*config) (out []packet.Pattern) {
	for _, c := range configs {
		for _, in := range c.interfaces {
			if !slices.Contains(out, in.link) && in.link != packet.AnyInterface {
				out = append(out, in.link)
			}
		}
	}
	return append(out, packet.AnyInterface)
}

// outermost returns the zones on a link that lie within no other zone there.
func (c *config) outermost(link packet.Pattern) (out []*zone) {
	for _, z := range slices.Backward(c.zones) {
		addrs := z.where.At(link)
		if !addrs.IsZero() && !slices.ContainsFunc(out, func(o *zone) bool { return o.where.At(link).Covers(addrs) }) {
			out = slices.DeleteFunc(out, func(o *zone) bool { return addrs.Covers(o.where.At(link)) })
			out = slices.Insert(out, 0, z)
		}
	}
	return out
}

// layout chooses the policy's zones. Shorewall's may overlap in any way, and Sluice's may not. So each
// interface gets its outermost zones, with subnets if that is possible, and those within become groups.
func layout(configs []*config) (zones []importer.Zone) {
	spare := "other"
	for slices.ContainsFunc(configs, func(c *config) bool { _, err := c.zone(spare); return err == nil }) {
		spare += "s"
	}
	var claimed addrset.Set
	for _, link := range links(configs...) {
		var parts []importer.Zone
		_, wild := link.Prefix()
		bySubnet, taken := !wild, claimed.Union(packet.LinkScoped)
		for _, c := range configs {
			for _, z := range c.outermost(link) {
				subnets := z.where.At(link).Minus(importer.Multicast).Minus(importer.Broadcast)
				bySubnet, taken = bySubnet && !subnets.IsZero() && !subnets.Overlaps(taken), taken.Union(subnets)
				if i := slices.IndexFunc(parts, func(p importer.Zone) bool { return p.Name == z.name }); i >= 0 {
					parts[i].Subnets = parts[i].Subnets.Union(subnets)
				} else {
					parts = append(parts, importer.Zone{Origin: z.Origin, Name: z.name, Link: link, Subnets: subnets})
				}
			}
		}
		switch {
		case bySubnet || parts == nil:
			claimed, parts = taken, append(parts, importer.Zone{Origin: importer.Origin{Comment: "what is in no zone of Shorewall's"}, Name: spare, Link: link, Spare: true})
		case len(parts) == 1:
			parts[0].Subnets = addrset.Set{}
		default:
			parts = []importer.Zone{{Name: cmp.Or(strings.TrimSuffix(string(link), "*"), spare), Link: link}}
		}
		zones = append(zones, parts...)
	}
	for _, c := range configs {
		for _, z := range c.zones {
			if addrs := z.where.Addrs(); !addrs.IsZero() && !addrs.Equal(c.all()) {
				c.addGroup(importer.Group{Origin: z.Origin, Name: z.name, Addrs: addrs})
			}
		}
	}
	return zones
}
