package importer

import (
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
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
	group *group
	addrs addrset.Set
}

func (n narrowing) length() int {
	if n.group != nil {
		return 1
	}
	return max(n.addrs.Len(), 1)
}

type selector struct {
	zone string
	narrowing
}

// choice is the selectors of one end: those that it has, and those that it leaves out.
type choice struct{ any, not []selector }

func (c choice) length() (n int) {
	for _, s := range slices.Concat(c.any, c.not) {
		n += s.length()
	}
	return n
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
}

// narrow returns a way to write addresses that has all of want and none of avoid. It may have any others.
func (c chooser) narrow(want, avoid addrset.Set) narrowing {
	for _, g := range c.groups {
		if members := c.family.Part(g.Addrs); members.Covers(want) && !members.Overlaps(avoid) && (members.Equal(want) || want.Len() > members.Len()) {
			return narrowing{group: g}
		}
	}
	return narrowing{addrs: nameable(want)}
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

// within chooses among a zone and its children. It fails if the zone has none and addresses do not suffice.
func (c chooser) within(z *zone) (best choice, ok bool) {
	in, out := split(c.family, z.extent.Minus(c.settled), c.target)
	whole := []selector{{zone: z.name}}
	switch {
	case in.Minus(mapped).IsZero():
		return choice{}, true
	case out.Minus(mapped).IsZero():
		return choice{any: whole}, true
	}
	consider := func(candidate choice) {
		if !ok || candidate.length() < best.length() {
			best, ok = candidate, true
		}
	}
	if !in.Overlaps(out) {
		if !c.byExclusion {
			consider(choice{any: []selector{{z.name, c.narrow(in, out)}}})
		}
		consider(choice{any: whole, not: []selector{{z.name, c.narrow(out, in)}}})
	}
	if z.children == nil {
		return best, ok
	}
	var byChild choice
	for _, child := range z.children {
		part, possible := c.within(child)
		if !possible {
			return best, ok
		}
		byChild = byChild.and(part)
	}
	consider(byChild)
	return best, ok
}

// choose returns the selectors of a set. They are none if no zone has any of it.
func (c chooser) choose() choice {
	best, ok := c.within(c.everything)
	if !ok {
		panic("importer: the layout has a zone whose interfaces an entry tells apart")
	}
	if c.byExclusion || best.length() <= 3 {
		return best
	}
	c.target = c.everything.extent.Minus(c.target)
	if rest, _ := c.within(c.everything); rest.not == nil && rest.length()+1 < best.length() {
		return choice{any: []selector{{zone: policy.All}}, not: rest.any}
	}
	return best
}

// spell writes selectors, and defines the groups that they need.
func (w *writer) spell(selectors []selector) (texts []string) {
	for _, s := range selectors {
		if s.group == nil && s.addrs.Len() > inlineRanges {
			i := slices.IndexFunc(w.groups, func(g *group) bool { return g.Addrs.Equal(s.addrs) })
			if i < 0 {
				i, w.groups = len(w.groups), append(w.groups, &group{Group: Group{Name: "addresses", Addrs: s.addrs}})
			}
			s.group = w.groups[i]
		}
		switch {
		case s.group != nil:
			if s.group.name == "" {
				s.group.name = w.groupNames.claim(strings.ToLower(s.group.Name))
			}
			texts = append(texts, s.zone+":+"+s.group.name)
		case s.addrs.IsZero():
			texts = append(texts, s.zone)
		default:
			for _, addrs := range s.addrs.Strings() {
				texts = append(texts, s.zone+":"+addrs)
			}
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
