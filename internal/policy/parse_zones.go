package policy

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/addrset"
)

func (p *parser) zone(name string) (*Zone, error) { return lookUp("zone", p.Zones, name) }

func (p *parser) readZones(parts []node) {
	defs := definitions("zone", plainName, parts)
	for _, def := range defs {
		if slices.Contains([]string{FW, All, "none"}, strings.ToLower(def.name)) {
			def.key.fail("the zone name %q is reserved; choose another", def.name)
		}
		p.Zones[def.name] = &Zone{Named: def.named()}
	}

	claimed := map[netip.Prefix]*Zone{}
	for _, def := range defs {
		z := p.Zones[def.name]
		o := def.value.object("zone "+z.Name).only("subnets", "parent", "connected", "default")
		z.Connected = value(o.get("connected"), asBool)
		p.readSubnets(z, o.get("subnets"), claimed)

		if parent := value(o.get("parent"), p.zone); parent != nil {
			if slices.Contains(parent.Lineage(), z.Name) {
				o.get("parent").fail("zone %s would be its own ancestor; remove a parent from the loop", z.Name)
			} else {
				z.Parent = parent
			}
		}

		switch isDefault := o.get("default"); {
		case !value(isDefault, asBool):
		case len(z.Subnets) > 0:
			isDefault.fail("the default zone takes the addresses that no zone owns, so it cannot have subnets; remove subnets or default")
		case p.DefaultZone != nil:
			isDefault.fail("zone %s is already the default; keep default on one zone", p.DefaultZone.Name)
		default:
			p.DefaultZone = z
		}
	}
	p.assignOwners(claimed)
}

func (p *parser) readSubnets(z *Zone, subnets node, claimed map[netip.Prefix]*Zone) {
	if subnets.present() && len(subnets.items()) == 0 {
		subnets.fail("subnets is empty, and a zone without subnets takes every address on its interfaces; add a subnet, or remove the key if that is meant")
	}
	for _, item := range subnets.items() {
		switch subnet := value(item, addrset.ParsePrefix); {
		case !subnet.IsValid():
			// Keep the zone one with subnets, so that this mistake is not reported again as another.
			z.Subnets = append(z.Subnets, subnet)
		case claimed[subnet] == nil:
			claimed[subnet], z.Subnets = z, append(z.Subnets, subnet)
		case claimed[subnet] != z:
			item.fail("%s is already a subnet of zone %s (%s); keep it in one zone", subnet, claimed[subnet].Name, claimed[subnet].Pos.Short())
		}
	}
}

// assignOwners gives each zone its subnets less the longer ones inside them.
func (p *parser) assignOwners(claimed map[netip.Prefix]*Zone) {
	subnets := make([]netip.Prefix, 0, len(claimed))
	for subnet := range claimed {
		subnets = append(subnets, subnet)
	}
	slices.SortFunc(subnets, func(a, b netip.Prefix) int {
		return cmp.Or(a.Addr().Compare(b.Addr()), a.Bits()-b.Bits())
	})
	pieces := map[*Zone][]addrset.Set{}
	for i, subnet := range subnets {
		end := i + 1
		for end < len(subnets) && subnet.Contains(subnets[end].Addr()) {
			end++
		}
		z := claimed[subnet]
		pieces[z] = append(pieces[z], addrset.OfPrefixes(subnet).Minus(addrset.OfPrefixes(subnets[i+1:end]...)))
	}
	for z, owned := range pieces {
		z.Owned = addrset.Set{}.Union(owned...)
	}
	p.Unowned = addrset.All.Minus(addrset.OfPrefixes(subnets...))
}
