package compile

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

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
	if !addrs.IsZero() {
		cs.addSorted(slices.Compact(slices.Sorted(slices.Values(zones))), addrs)
	}
}

func (cs classes) addSorted(zones []string, addrs addrset.Set) {
	if len(zones) == 0 {
		zones = nil
	}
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

func zoneNames(zones []*policy.Zone) []string {
	names := make([]string, len(zones))
	for i, z := range zones {
		names[i] = z.Name
	}
	return names
}

// sharedClasses returns the classes that a key says all about, and works them out if they are new.
func (c *Compiler) sharedClasses(find func(classes), key ...any) []program.Class {
	text := fmt.Sprintln(key...)
	list, ok := c.classLists[text]
	if !ok {
		found := classes{}
		find(found)
		list = found.list()
		c.classLists[text] = list
	}
	return list
}

func (c *Compiler) ownZones(d *policy.Device) []*policy.Zone {
	return slices.DeleteFunc(slices.Clone(c.zones), func(z *policy.Zone) bool { return !d.MayBeIn(z) })
}

// classifier spells out, for every interface and address, the zones that an end is in.
func (c *Compiler) classifier(d *policy.Device, own []*policy.Zone) (out program.Classifier) {
	out.Own = c.sharedClasses(func(found classes) {
		var zoned []addrset.Set
		for _, z := range own {
			found.add(append(z.Lineage(), program.OwnZone), z.Owned)
			zoned = append(zoned, z.Owned)
		}
		found.add([]string{program.OwnZone}, addrset.All.Minus(addrset.Set{}.Union(zoned...)))
	}, "own", zoneNames(own))

	bound, anchors := boundZones(d), sync.OnceValue(func() []*policy.Zone {
		anchors := make([]*policy.Zone, len(c.zones))
		for i, z := range c.zones {
			anchors[i] = d.Anchor(z)
		}
		return anchors
	})
	for _, link := range d.Links {
		classes := c.sharedClasses(func(found classes) { c.linkClasses(found, link, anchors()) }, "link", zoneNames(link.Zones), link.Transit, bound)
		out.Links = append(out.Links, program.Link{Pattern: link.Pattern, Classes: classes})
	}
	// A bridge is in no zone, whatever wider pattern it matches.
	for _, bridge := range d.Bridges {
		out.Links = append(out.Links, program.Link{Pattern: bridge, Bridge: true})
	}
	slices.SortStableFunc(out.Links, func(a, b program.Link) int { return packet.BySpecificity(a.Pattern, b.Pattern) })
	return out
}

// linkClasses takes each zone's anchor, in the order of the zones.
func (c *Compiler) linkClasses(found classes, link *policy.Link, anchors []*policy.Zone) {
	add := func(addrs addrset.Set, zones ...*policy.Zone) {
		names := lineages(zones)
		for _, z := range zones {
			if i, _ := slices.BinarySearchFunc(c.zones, z.Name, func(z *policy.Zone, name string) int { return strings.Compare(z.Name, name) }); slices.Contains(link.Zones, anchors[i]) {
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
	for i, z := range c.zones {
		switch {
		case slices.Contains(link.Zones, anchors[i]) || anchors[i] == nil && link.Transit:
			add(z.Owned.Minus(linkScoped), z)
		case catchAll != nil && len(catchAll.Subnets) == 0:
			add(z.Owned.Minus(linkScoped), catchAll)
		}
	}
	switch unowned := c.policy.Unowned.Minus(linkScoped); {
	case catchAll != nil:
		add(unowned, catchAll)
	case link.Transit && c.policy.DefaultZone != nil:
		add(unowned, c.policy.DefaultZone)
	}
}

func boundZones(d *policy.Device) (names []string) {
	for _, link := range d.Links {
		names = append(names, zoneNames(link.Zones)...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// beforeRouting classifies destinations while there is no outgoing interface yet.
func (c *Compiler) beforeRouting(routed program.Classifier, d *policy.Device) program.Classifier {
	unowned := slices.DeleteFunc(slices.Clone(c.zones), func(z *policy.Zone) bool { return !c.policy.TakesUnowned(d, z) })
	elsewhere := c.sharedClasses(func(found classes) {
		for _, z := range c.zones {
			found.add(z.Lineage(), z.Owned)
		}
		found.add(lineages(unowned), c.policy.Unowned)
	}, "unrouted", zoneNames(unowned))
	return program.Classifier{Own: routed.Own, Links: []program.Link{{Pattern: packet.AnyInterface, Classes: elsewhere}}}
}

// coarsening is some classes, and the zones that rules name.
type coarsening struct {
	fine  *program.Class
	named string
}

// coarsen merges the classes that the rules cannot tell apart. A change to a zone then leaves alone
// every device whose rules do not name it.
func (c *Compiler) coarsen(fine program.Classifier, named string) program.Classifier {
	// The own end keeps its name even so: other classes' chains then never move when a rule first names it.
	unnamed := func(zone string) bool {
		id, ok := c.zoneIDs[zone]
		return zone != program.OwnZone && (!ok || named[id] == 0)
	}
	merge := func(fine []program.Class) []program.Class {
		if len(fine) == 0 {
			return nil
		}
		key := coarsening{&fine[0], named}
		if c.coarsenings[key] == nil {
			merged := classes{}
			for _, class := range fine {
				zones := class.Zones
				if slices.ContainsFunc(zones, unnamed) {
					zones = slices.DeleteFunc(slices.Clone(zones), unnamed)
				}
				merged.addSorted(zones, class.Addrs)
			}
			c.coarsenings[key] = merged.list()
		}
		return c.coarsenings[key]
	}
	out := program.Classifier{Own: merge(fine.Own)}
	for _, link := range fine.Links {
		out.Links = append(out.Links, program.Link{Pattern: link.Pattern, Classes: merge(link.Classes), Bridge: link.Bridge})
	}
	return out
}
