package compile

import (
	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

func bridges(d *policy.Device) (out []program.Bridge) {
	for _, pattern := range d.Bridges {
		bridge := program.Bridge{Pattern: pattern}
		for _, link := range d.Links {
			if pattern.Matches(string(link.Pattern)) && packet.BySpecificity(link.Pattern, pattern) < 0 {
				bridge.Except = append(bridge.Except, link.Pattern)
			}
		}
		out = append(out, bridge)
	}
	return out
}

func (c *Compiler) workloads(d *policy.Device) (out program.Workloads) {
	for _, w := range policy.Sorted(d.Workloads) {
		published := len(w.Containers) > 0
		if published {
			out.Modules = append(out.Modules, program.Module{Name: w.Name, Containers: w.Composed()})
		}
		for _, o := range w.Openings() {
			var sources addrset.Set
			for _, s := range o.Sources {
				sources = sources.Union(c.cover(s))
			}
			if o.Address.IsValid() {
				sources = packet.FamilyOf(o.Address).Part(sources)
			}
			for _, s := range o.Services {
				opening := program.Opening{Module: w.Name, Proto: s.Proto, Ports: s.Ports, Sources: sources, Published: published}
				if !o.Address.IsUnspecified() {
					opening.Address = o.Address
				}
				if !sources.IsZero() {
					out.Openings = append(out.Openings, opening)
				}
			}
		}
	}
	return out
}

// fewRanges is how many ranges of a group are worth a rule each in a found firewall.
const fewRanges = 16

// cover returns addresses that take in all that a selector can match. A live or a long group gives
// way to its zone, so that its members never become another firewall's rules.
func (c *Compiler) cover(s policy.Selector) addrset.Set {
	zone := addrset.All
	if s.Zone != policy.All {
		zone = addrset.Set{}
		for _, z := range c.policy.Covered(s.Zone) {
			if zone = zone.Union(z.Owned); len(z.Subnets) == 0 || z.Connected {
				zone = addrset.All
			}
		}
	}
	switch {
	case s.Group == nil && !s.Addrs.IsZero():
		return zone.Intersect(s.Addrs)
	case s.Group != nil && !s.Group.Live() && s.Group.Addrs.Len() <= fewRanges:
		return zone.Intersect(s.Group.Addrs)
	}
	return zone
}
