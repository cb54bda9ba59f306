package importer

import (
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// inlineRanges is the most ranges that are written out in an entry. More become a group.
const inlineRanges = 4

// group is a group that the policy may define. It has its name from when it is first used.
type group struct {
	Group
	name string
}

// narrowing is a way to write some addresses after a zone. The zero value stands for all of them.
type narrowing struct {
	groups []*group
	addrs  addrset.Set
}

// cost is how hard the narrowing is to read. A range that runs to an end of the addresses is an exclusion in disguise.
func (n narrowing) cost() int {
	if n.groups == nil && n.addrs.IsZero() {
		return 2
	}
	cost := 2 * len(n.groups)
	for _, r := range n.addrs.Ranges() {
		if _, isPrefix := r.Prefix(); isPrefix {
			cost += 2
		} else if cost += 3; r.From().IsUnspecified() || !r.To().Next().IsValid() {
			cost += 3
		}
	}
	return cost
}

type selector struct {
	zone string
	narrowing
}

// choice is the selectors of one end: those that it has, and those that it leaves out.
type choice struct{ any, not []selector }

func (c choice) cost() int {
	cost := 2 * min(len(c.not), 1)
	for _, s := range slices.Concat(c.any, c.not) {
		cost += s.cost()
	}
	return cost
}

func (c choice) and(o choice) choice {
	return choice{slices.Concat(c.any, o.any), slices.Concat(c.not, o.not)}
}

// chooser finds short selectors for exactly one set of ends.
type chooser struct {
	*writer
	family          packet.Family
	target, settled Where
	// byExclusion leaves the narrowing of the selectors that are included to DNS names.
	byExclusion bool
	// noExclusion is for the policies section, which has no keys for that.
	noExclusion bool
}

func (w *writer) chooser(family packet.Family, end End, settled Where) chooser {
	return chooser{writer: w, family: family, target: end.Where, settled: settled, byExclusion: end.Names != nil}
}

// narrow returns a way to write addresses that has all of want and none of avoid. It may have any others.
func (c chooser) narrow(want, avoid addrset.Set) narrowing {
	for _, g := range c.groups {
		if members := c.family.Part(g.Addrs); covers(members, want) && !members.Overlaps(avoid) && (members.Equal(want) || want.Len() > members.Len()) {
			return narrowing{groups: []*group{g}}
		}
	}
	var groups []*group
	for _, g := range c.groups {
		if members := c.family.Part(g.Addrs); !members.IsZero() && members.Len() <= want.Len() && covers(want, members) && want.Minus(members).Len() < want.Len() {
			groups, want = append(groups, g), want.Minus(members)
		}
	}
	return narrowing{groups, nameable(want)}
}

// mapped are the IPv4-mapped addresses, which no packet carries and no policy may name.
var mapped = addrset.MustParse("::ffff:0.0.0.0/96")

// nameable returns the same addresses of packets, as ranges that a policy may name.
func nameable(addrs addrset.Set) addrset.Set {
	if slices.ContainsFunc(addrs.Ranges(), func(r addrset.Range) bool { return r.From().Is4In6() || r.To().Is4In6() }) {
		return addrs.Minus(mapped)
	}
	return addrs
}

// byAddress chooses among some ends of a zone, if addresses suffice for that.
func (c chooser) byAddress(name string, extent Where) (best choice, ok bool) {
	in, out := split(c.family, extent.Minus(c.settled), c.target)
	whole := []selector{{zone: name}}
	switch {
	case in.Minus(mapped).IsZero():
		return choice{}, true
	case out.Minus(mapped).IsZero():
		return choice{any: whole}, true
	case in.Overlaps(out):
		return choice{}, false
	}
	best = choice{any: whole, not: []selector{{name, c.narrow(out, in)}}}
	if direct := (choice{any: []selector{{name, c.narrow(in, out)}}}); c.noExclusion || !c.byExclusion && direct.cost() <= best.cost() {
		best = direct
	}
	return best, true
}

// within chooses among a zone and its children. It fails if the zone has none and addresses do not suffice.
// What is chosen already need not be chosen again: zones on one link share its link-local addresses.
func (c chooser) within(z *zone, chosen Where) (best choice, ok bool) {
	if chosen.Covers(z.extent.Intersect(c.target).Minus(c.settled)) {
		return choice{}, true
	}
	if best, ok = c.byAddress(z.name, z.extent); z.children == nil || ok && best.cost() <= 2 {
		return best, ok
	}
	consider := func(candidate choice, possible bool) {
		if possible && (!ok || candidate.cost() < best.cost()) {
			best, ok = candidate, true
		}
	}
	if consider(c.among(z.children, chosen)); c.noExclusion {
		return best, ok
	}
	rest, without := z.extent, choice{}
	for _, child := range z.children {
		if !child.extent.Minus(c.settled).Overlaps(c.target) {
			rest, without.not = rest.Minus(child.extent), append(without.not, selector{zone: child.name})
		}
	}
	remainder, possible := c.byAddress(z.name, rest)
	consider(remainder.and(without), possible)
	return best, ok
}

func (c chooser) among(zones []*zone, chosen Where) (all choice, ok bool) {
	for _, z := range zones {
		part, ok := c.within(z, chosen)
		if !ok {
			return choice{}, false
		}
		all, chosen = all.and(part), chosen.Union(z.extent)
	}
	return all, true
}

// choose returns the selectors of a set. They are none if no zone has any of it.
func (c chooser) choose() choice {
	best, ok := c.within(c.everything, nil)
	if !ok {
		panic("importer: the layout has a zone whose interfaces an entry tells apart")
	}
	return best
}

// spell writes selectors, and defines the groups that they need.
func (w *writer) spell(selectors []selector) (texts []string) {
	for _, s := range selectors {
		if s.groups == nil && s.addrs.IsZero() {
			texts = append(texts, s.zone)
		}
		if s.addrs.Len() > inlineRanges {
			i := slices.IndexFunc(w.groups, func(g *group) bool { return g.Addrs.Equal(s.addrs) })
			if i < 0 {
				i, w.groups = len(w.groups), append(w.groups, &group{Group: Group{Name: "addresses", Addrs: s.addrs}})
			}
			s.groups, s.addrs = append(slices.Clip(s.groups), w.groups[i]), addrset.Set{}
		}
		for _, g := range s.groups {
			if g.name == "" {
				g.name = w.groupNames.claim(strings.ToLower(g.Name))
			}
			texts = append(texts, s.zone+":+"+g.name)
		}
		for _, addrs := range s.addrs.Strings() {
			texts = append(texts, s.zone+":"+addrs)
		}
	}
	return texts
}

// spellEnd returns the selectors that an end has and those that it leaves out.
func (w *writer) spellEnd(c choice, dnsNames []string) (has, lacks []string) {
	if dnsNames == nil {
		return w.spell(c.any), w.spell(c.not)
	}
	for _, s := range c.any {
		for _, name := range dnsNames {
			has = append(has, s.zone+":&"+name)
		}
	}
	return has, w.spell(c.not)
}
