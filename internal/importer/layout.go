package importer

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

// zone is a zone of the policy.
type zone struct {
	Origin
	name     string
	parent   *zone
	children []*zone
	links    []packet.Pattern
	subnets  addrset.Set
	// extent is the ends that Sluice will find to be in the zone or its children.
	extent Where
}

// names hands out names of one kind that a policy takes, each once.
type names map[string]bool

var notInNames = regexp.MustCompile(`[^A-Za-z0-9_]+`)

func (taken names) claim(wish string) string {
	const longest = 56
	base := strings.Trim(notInNames.ReplaceAllString(wish, "-"), "-_")
	if base = base[:min(len(base), longest)]; base == "" {
		base = "unnamed"
	}
	name := base
	for n := 2; taken[strings.ToLower(name)] || strings.EqualFold(name, "null"); n++ {
		name = fmt.Sprintf("%s-%d", base, n)
	}
	taken[strings.ToLower(name)] = true
	return name
}

// ends yields every set of ends that must be written, less what is settled when it is reached.
func (d *Draft) ends(yield func(family packet.Family, w, settled Where) bool) {
	for _, t := range d.Tables {
		for i, r := range slices.Concat(t.Rules, t.Policies) {
			if settled := t.settledAt(i); !yield(t.Family, r.Source.Where, settled) || !yield(t.Family, r.Dest.Where, settled) {
				return
			}
		}
		for _, n := range t.NAT {
			if !yield(t.Family, n.Source.Where, nil) || !yield(t.Family, n.Egress, nil) {
				return
			}
		}
	}
}

func (t *Table) settledAt(rule int) Where {
	if rule < t.SettledBy {
		return nil
	}
	return t.Settled
}

// parts returns the draft's zones, with a part for each interface that some entry singles out.
func (d *Draft) parts() []Zone {
	parts := slices.Clone(d.Zones)
	links := Where{}
	for _, z := range parts {
		links[z.Link] = addrset.Set{}
	}
	d.ends(func(_ packet.Family, w, _ Where) bool {
		for _, link := range w.Links() {
			if _, known := links[link]; known || link == Own {
				continue
			}
			links[link] = addrset.Set{}
			var wider []Zone
			for _, z := range d.Zones {
				if z.Subnets.IsZero() && z.Link.Matches(string(link)) {
					wider = append(wider, Zone{Name: z.Name, Link: z.Link, Spare: z.Spare})
				}
			}
			if wider != nil {
				part := slices.MinFunc(wider, func(a, b Zone) int { return packet.BySpecificity(a.Link, b.Link) })
				part.Link = link
				parts = append(parts, part)
			}
		}
		return true
	})
	return parts
}

// extentOf mirrors how a device sorts ends into zones, for the layouts that Zone allows.
func extentOf(part Zone, parts []Zone) Where {
	extent, addrs := Where{}, addrset.All
	for _, other := range parts {
		if other.Link == part.Link {
			addrs = addrs.Minus(other.Subnets)
		} else if part.Link.Matches(string(other.Link)) {
			extent[other.Link] = addrset.Set{}
		}
	}
	if !part.Subnets.IsZero() {
		addrs = part.Subnets
	}
	extent[part.Link] = addrs.Union(packet.LinkScoped)
	return extent
}

// accepts reports whether any entry lets through flows of these ends.
func (d *Draft) accepts(extent Where) bool {
	return slices.ContainsFunc(d.Tables, func(t *Table) bool {
		return slices.ContainsFunc(slices.Concat(t.Rules, t.Policies), func(r Rule) bool {
			return r.Action == packet.Accept && (r.Source.Overlaps(extent) || r.Dest.Overlaps(extent))
		})
	})
}

// neededParts leaves out the spare parts in which everything is refused: an end without a zone is dropped anyway.
func (d *Draft) neededParts() []Zone {
	parts := d.parts()
	needed := slices.DeleteFunc(slices.Clone(parts), func(z Zone) bool {
		alone := extentOf(z, parts)
		if slices.ContainsFunc(parts, func(o Zone) bool { return o.Link == z.Link && !o.Spare }) {
			alone = alone.Minus(Everywhere(packet.LinkScoped))
		}
		return z.Spare && !d.accepts(alone)
	})
	return slices.DeleteFunc(parts, func(z Zone) bool {
		// An interface that lost its last zone would fall to a wider pattern.
		return !slices.ContainsFunc(needed, func(n Zone) bool {
			return n.Link == z.Link && n.Subnets.Equal(z.Subnets) || n.Link != z.Link && n.Link.Matches(string(z.Link))
		})
	})
}

// rank puts the author's zones first, and of a zone's parts the one for all other interfaces last.
func rank(z Zone) (n int) {
	if z.Spare {
		n += 2
	}
	if z.Link == packet.AnyInterface {
		n++
	}
	return n
}

// layout returns the policy's topmost zones. A zone gets a child for each of its interfaces only if some entry tells them apart.
func (d *Draft) layout() (zones []*zone) {
	parts := d.neededParts()
	slices.SortStableFunc(parts, func(a, b Zone) int { return cmp.Compare(rank(a), rank(b)) })
	taken := names{policy.FW: true, policy.All: true, "none": true}
	byName := map[string]*zone{}
	for _, part := range parts {
		z := byName[part.Name]
		if z == nil {
			z = &zone{Origin: part.Origin, name: taken.claim(part.Name)}
			byName[part.Name], zones = z, append(zones, z)
		}
		child := &zone{parent: z, links: []packet.Pattern{part.Link}, subnets: part.Subnets, extent: extentOf(part, parts)}
		z.children, z.extent = append(z.children, child), z.extent.Union(child.extent)
	}
	for _, z := range zones {
		whole := len(z.children) == 1
		if !whole && !slices.ContainsFunc(z.children, func(c *zone) bool { return !c.subnets.IsZero() }) {
			whole = true
			d.ends(func(family packet.Family, w, settled Where) bool {
				in, out := split(family, z.extent.Minus(settled), w)
				whole = !in.Overlaps(out)
				return whole
			})
		}
		for _, child := range z.children {
			if whole {
				z.links, z.subnets, z.children = append(z.links, child.links...), child.subnets, nil
			} else {
				child.name = taken.claim(z.name + "-" + cmp.Or(strings.TrimSuffix(string(child.links[0]), "*"), "rest"))
			}
		}
	}
	return zones
}

// split returns the addresses that an extent has inside a set and outside it. If no address is on both
// sides, then addresses alone tell the two apart.
func split(family packet.Family, extent, w Where) (in, out addrset.Set) {
	return family.Part(extent.Intersect(w).Addrs()), family.Part(extent.Minus(w).Addrs())
}

// flatten returns zones with their children after them.
func flatten(zones []*zone) (all []*zone) {
	for _, z := range zones {
		all = append(append(all, z), z.children...)
	}
	return all
}
