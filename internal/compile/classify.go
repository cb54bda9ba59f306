package compile

import (
	"maps"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// classes gathers addresses under the zones that they are in.
type classes map[string]*gathered

type gathered struct {
	zones []string
	addrs []addrset.Set
}

func (cs classes) add(zones []string, addrs addrset.Set) {
	if addrs.IsZero() {
		return
	}
	zones = slices.Compact(slices.Sorted(slices.Values(zones)))
	name := program.Class{Zones: zones}.Name()
	if cs[name] == nil {
		cs[name] = &gathered{zones: zones}
	}
	cs[name].addrs = append(cs[name].addrs, addrs)
}

func (cs classes) list() (out []program.Class) {
	for _, name := range slices.Sorted(maps.Keys(cs)) {
		class := program.Class{Zones: cs[name].zones, Addrs: cs[name].addrs[0]}
		if more := cs[name].addrs[1:]; len(more) > 0 {
			class.Addrs = class.Addrs.Union(more...)
		}
		out = append(out, class)
	}
	return out
}

func lineages(zones []*policy.Zone) (names []string) {
	for _, z := range zones {
		names = append(names, z.Lineage()...)
	}
	return names
}

// classifier spells out, for every interface and address, the zones that an end is in.
func (c *Compiler) classifier(d *policy.Device) program.Classifier {
	own := classes{}
	var zoned []addrset.Set
	for _, z := range c.policy.OwnZones(d) {
		own.add(append(z.Lineage(), program.OwnZone), z.Owned)
		zoned = append(zoned, z.Owned)
	}
	own.add([]string{program.OwnZone}, addrset.All.Minus(addrset.Set{}.Union(zoned...)))

	anchors := map[*policy.Zone]*policy.Zone{}
	for _, z := range c.zones {
		anchors[z] = d.Anchor(z)
	}
	out := program.Classifier{Own: own.list()}
	for _, link := range d.Links {
		out.Links = append(out.Links, program.Link{Pattern: link.Pattern, Classes: c.linkClasses(link, anchors)})
	}
	// A bridge is in no zone, whatever wider pattern it matches.
	for _, bridge := range d.Bridges {
		out.Links = append(out.Links, program.Link{Pattern: bridge, Bridge: true})
	}
	slices.SortStableFunc(out.Links, func(a, b program.Link) int { return packet.BySpecificity(a.Pattern, b.Pattern) })
	return out
}

func (c *Compiler) linkClasses(link *policy.Link, anchors map[*policy.Zone]*policy.Zone) []program.Class {
	found := classes{}
	add := func(addrs addrset.Set, zones ...*policy.Zone) {
		names := lineages(zones)
		for _, z := range zones {
			if slices.Contains(link.Zones, anchors[z]) {
				for _, name := range z.Lineage() {
					names = append(names, program.Via(name))
				}
			}
		}
		found.add(names, addrs)
	}

	var linkScoped addrset.Set
	if len(link.Zones) > 0 {
		linkScoped = packet.LinkScoped
		add(linkScoped, link.Zones...)
	}
	catchAll := link.CatchAll()
	for _, z := range c.zones {
		switch owned := z.Owned.Minus(linkScoped); {
		case slices.Contains(link.Zones, anchors[z]) || anchors[z] == nil && link.Transit:
			add(owned, z)
		case catchAll != nil && len(catchAll.Subnets) == 0:
			add(owned, catchAll)
		}
	}
	switch unowned := c.policy.Unowned.Minus(linkScoped); {
	case catchAll != nil:
		add(unowned, catchAll)
	case link.Transit && c.policy.DefaultZone != nil:
		add(unowned, c.policy.DefaultZone)
	}
	return found.list()
}

// beforeRouting classifies destinations while there is no outgoing interface yet.
func (c *Compiler) beforeRouting(routed program.Classifier, d *policy.Device) program.Classifier {
	elsewhere := classes{}
	for _, z := range c.zones {
		elsewhere.add(lineages(c.policy.ZonesBeforeRouting(d, z)), z.Owned)
	}
	elsewhere.add(lineages(c.policy.ZonesBeforeRouting(d, nil)), c.policy.Unowned)
	return program.Classifier{Own: routed.Own, Links: []program.Link{{Pattern: packet.AnyInterface, Classes: elsewhere.list()}}}
}

// coarsen merges the classes that the rules cannot tell apart. A change to a zone then leaves alone
// every device whose rules do not name it.
func coarsen(c program.Classifier, rules []*program.Rule, end func(*program.Rule) program.End) program.Classifier {
	named := map[string]bool{}
	for _, r := range rules {
		e := end(r)
		for _, t := range e.Any {
			named[t.Zone] = true
		}
		for _, t := range e.Not {
			named[t.Zone] = true
		}
		for _, via := range e.Via {
			named[via] = true
		}
	}
	// The own end keeps its name even so: other classes' chains then never move when a rule first names it.
	named[program.OwnZone] = true

	merge := func(fine []program.Class) []program.Class {
		merged := classes{}
		for _, class := range fine {
			merged.add(slices.DeleteFunc(slices.Clone(class.Zones), func(z string) bool { return !named[z] }), class.Addrs)
		}
		return merged.list()
	}
	out := program.Classifier{Own: merge(c.Own)}
	for _, link := range c.Links {
		out.Links = append(out.Links, program.Link{Pattern: link.Pattern, Classes: merge(link.Classes), Bridge: link.Bridge})
	}
	return out
}
