package shorewall

import (
	"fmt"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

// table puts together what the configuration does.
func (c *config) table() *importer.Table {
	t := &importer.Table{Family: c.family, NAT: slices.Concat(c.forwards(), c.early, c.static, c.out)}
	for _, z := range c.zones {
		if z.omitted == nil && z.where.IsEmpty() {
			c.Report(z.Pos, importer.Note, "zone %s has no interfaces or hosts, so no line about it needs an entry", z.name)
		}
	}
	turnedBack := c.turnedBack()
	m := c.matrix(turnedBack)
	if c.optimization()&1 != 0 && !c.enabled("EXPAND_POLICIES") && slices.ContainsFunc(m.classes, func(cl class) bool { return len(cl.zones) > 1 }) {
		c.Report(c.settings["OPTIMIZE"].at, importer.Wider, "without EXPAND_POLICIES, this makes Shorewall skip some policies of zones that overlap, "+
			"and the import applies them all; check that the policy file says what you mean")
	}
	order := slices.Concat([]*policy{turnedBack}, c.policies, []*policy{rejected, unwritten})

	// A rule for all zones is one entry, not one for each, if the cells without rules are decided before it.
	ahead := map[cell]bool{}
	var rules []importer.Rule
	first, options := c.placeOptions()
	for distance := range slices.Backward(m.cells) {
		for _, steps := range [][]step{c.blacklist, options, c.rules} {
			rules = append(rules, m.rulesAt(distance, steps, t.NAT, ahead)...)
		}
	}
	t.Rules = first
	c.settleLinkScoped(t)
	t.Rules = slices.Concat(t.Rules, m.decide(ahead, order), rules)
	t.Policies = m.policyEntries(order, ahead)
	c.ReportSpills(t, func(importer.Rule) bool { return true })
	return t
}

// settleLinkScoped decides the link-local and multicast addresses on interfaces whose zones have subnets.
// Sluice takes them to be in those zones, and Shorewall in none.
func (c *config) settleLinkScoped(t *importer.Table) {
	for _, part := range c.Zones {
		if !part.Subnets.IsZero() {
			t.Settled = t.Settled.Union(importer.On(part.Link, c.family.Part(packet.LinkScoped)))
		}
	}
	for _, z := range c.zones {
		t.Settled = t.Settled.Minus(z.where)
	}
	if t.Settled.IsEmpty() {
		return
	}
	c.addGroup(importer.Group{Name: "link-scoped", Addrs: c.family.Part(packet.LinkScoped)})
	remote := importer.On(packet.AnyInterface, c.all())
	settle := func(p *policy, source, dest importer.Where) {
		origin := importer.Origin{Comment: "in no zone of Shorewall's"}
		t.Rules = append(t.Rules, importer.Rule{Origin: origin, Flows: importer.Between(source, dest), Action: p.verb})
	}
	in, out, through := c.lastResort(true, false), c.lastResort(false, true), c.lastResort(false, false)
	if in.verb == through.verb && out.verb == through.verb {
		settle(through, t.Settled, c.anywhere())
		settle(through, c.anywhere(), t.Settled)
	} else {
		settle(in, t.Settled, c.fw.where)
		settle(out, c.fw.where, t.Settled)
		settle(through, t.Settled, remote)
		settle(through, remote, t.Settled)
	}
	t.SettledBy = len(t.Rules)
}

// rulesAt returns the entries for a list of steps, in the cells where their chains are at one distance.
func (m *matrix) rulesAt(distance int, steps []step, nat []importer.NAT, ahead map[cell]bool) (out []importer.Rule) {
	var exempt []importer.Flows
	for i, s := range steps {
		var wanted []cell
		for _, ch := range s.chains {
			wanted = append(wanted, m.cells[distance][ch]...)
		}
		if len(s.Remarks) > 0 && (wanted != nil || distance == 0) {
			out, steps[i].Remarks = append(out, importer.Rule{Origin: importer.Origin{Remarks: s.Remarks}}), nil
		}
		s.Remarks = nil
		for _, b := range cover(wanted, func(at cell) bool { return !m.ruled[at] }) {
			f := s.Intersect(m.flowsOf(b))
			if !s.original.IsZero() && !m.byOriginal(s, &f, nat) || f.IsEmpty() {
				continue
			}
			if s.Action == goOn {
				exempt = append(exempt, f)
				continue
			}
			for at := range b.cells {
				if !m.ruled[at] {
					ahead[at] = true
				}
			}
			pieces, err := f.Except(exempt)
			if err != nil {
				m.Report(s.Pos, importer.EffectOf(s.Action), "%v", err)
			}
			r := s.Rule
			for _, r.Flows = range pieces {
				out = append(out, r)
			}
		}
	}
	return out
}

// byOriginal narrows flows to a step's original destinations. That is the same as their destination unless they were translated.
func (m *matrix) byOriginal(s step, f *importer.Flows, nat []importer.NAT) bool {
	original := importer.Everywhere(s.original)
	for _, n := range nat {
		before, after := n.Dest.Where, n.Translated()
		if n.Type == importer.Netmap {
			before, after = importer.Everywhere(addrset.OfPrefixes(n.External)), importer.Between(n.Egress, importer.Everywhere(addrset.OfPrefixes(n.To)))
		} else if n.Type != importer.Forward && n.Type != importer.Redirect {
			continue
		}
		if f.Overlaps(after) && (before.Overlaps(original) || after.Dest.Overlaps(original)) {
			m.Report(s.Pos, importer.EffectOf(s.Action), "%v", importer.Unsupported("match the destination as it was before the translation at "+fmt.Sprint(n.Pos), "write the rule with the inside address"))
			return false
		}
	}
	f.Dest.Where = f.Dest.Intersect(original)
	return true
}

// policyEntries returns the policies. Each is written as its author did where the ones before it allow that.
func (m *matrix) policyEntries(order []*policy, decided map[cell]bool) (out []importer.Rule) {
	wanted := map[*policy][]cell{}
	every := m.classesIn(side{}, true)
	for at := range (block{every, every}).cells {
		if !decided[at] {
			wanted[m.verdict[at]] = append(wanted[m.verdict[at]], at)
		}
	}
	// A drop that nobody wrote needs an entry only if a later one would take its flows.
	tacit := func(p *policy) bool { return p.verb == packet.Drop && p.Line == 0 }
	ahead := map[cell]bool{}
	for _, p := range order {
		if out = append(out, importer.Rule{Origin: importer.Origin{Remarks: p.Remarks}}); tacit(p) {
			continue
		}
		spare := func(at cell) bool {
			v := m.verdict[at]
			return decided[at] || tacit(v) || v.verb == p.verb && v.log == p.log
		}
		written := block{m.classesIn(p.source, p.ends[0] == "all"), m.classesIn(p.dest, p.ends[1] == "all")}
		for _, b := range cover(wanted[p], spare, written, block{m.classesIn(p.source, false), m.classesIn(p.dest, false)}) {
			out = append(out, importer.Rule{Origin: importer.Origin{Pos: p.Pos, Comment: p.Comment}, Flows: m.flowsOf(b), Action: p.verb, Log: p.log})
			for at := range b.cells {
				if !decided[at] && m.verdict[at].verb != p.verb {
					ahead[at] = true
				}
				decided[at] = true
			}
		}
	}
	return append(m.decide(ahead, order), out...)
}

// classesIn returns the classes that are in a side's zones, or all of them.
func (m *matrix) classesIn(s side, all bool) (out []int) {
	for i, cl := range m.classes {
		if all || slices.ContainsFunc(cl.zones, func(z *zone) bool { return slices.Contains(s.zones, z) }) {
			out = append(out, i)
		}
	}
	return out
}
