package analyze

import (
	"maps"
	"slices"

	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// cause finds the line that is to blame for a shift in a cell, and says what it did.
func (c *comparer) cause(s *shift, cell reach.Cell, d *policy.Device) (policy.Pos, string) {
	old := c.before.Policy.Devices[d.Name]
	switch {
	case old.Adopted != d.Adopted && s.allowance:
		return d.Pos, "the device at " + d.Pos.Short() + ", which is now " + map[bool]string{true: "adopted", false: "enforcing"}[d.Adopted] + s.decidingIfAny()
	case s.now != nil && s.now.What != "" && (!s.nowKept || s.allowance):
		return s.now.Pos, cite(s.now)
	case s.was != nil && s.was.What != "" && (!s.wasKept || s.allowance):
		return s.was.Pos, "the end of " + cite(s.was) + " of the old policy" + s.decidingIfAny()
	case s.allowance && d.Adopted:
		return d.Pos, "the ports of the modules of the device at " + d.Pos.Short() + s.decidingIfAny()
	case s.allowance:
		far := cell.Src
		if far.Own {
			far = cell.Dst
		}
		return d.Pos, "the change to what the device at " + d.Pos.Short() + " allows on " + InterfaceName(far.Interface(far.Addrs().First()))
	case c.before == c.after && s.now != nil:
		return s.now.Pos, cite(s.now)
	case c.before == c.after:
		return d.Pos, "a change to the device at " + d.Pos.Short()
	}
	if s.stage == program.Filter && cell.Forwarded() && forwardingWords(old) != forwardingWords(d) {
		return d.Pos, "the device at " + d.Pos.Short() + ", which now " + forwardingWords(d)
	}

	if s.blame == nil {
		s.blame = c.blameEdit(s)
	}
	if s.blame.text != "" {
		return s.blame.pos, s.blame.text
	}
	deciding := s.deciding()
	for _, end := range []*reach.End{cell.Src, cell.Dst} {
		if slices.Equal(realZones(end.Classes[oldZones]), realZones(end.Classes[newZones])) {
			continue
		}
		for _, name := range slices.Concat(realZones(end.Classes[newZones]), realZones(end.Classes[oldZones])) {
			was, z := c.before.Policy.Zones[name], c.after.Policy.Zones[name]
			if z != nil && (was == nil || !was.Owned.Equal(z.Owned) || !slices.Equal(was.Lineage(), z.Lineage())) {
				return z.Pos, "the change to zone " + name + " at " + z.Pos.Short() + deciding
			}
		}
		return d.Pos, "the zones of the device at " + d.Pos.Short() + deciding
	}
	// A new comment makes a rule look new to the device. Only labels can really bring it an unedited one.
	if s.now != nil && s.was != nil && maps.Equal(old.Labels, d.Labels) && (s.nowKept || s.now.Section != "nat") && (s.wasKept || s.was.Section != "nat") {
		return s.now.Pos, cite(s.now) + ", which now comes first"
	}
	return d.Pos, "a change to the device at " + d.Pos.Short() + deciding
}

// deciding returns the end of a cause: what decides the flows now.
func (s *shift) deciding() string {
	switch {
	case s.now != nil:
		return "; " + cite(s.now) + " decides"
	case s.stage != program.Filter:
		return "; no nat entry matches"
	}
	return "; no rule or policy matches"
}

// decidingIfAny is deciding, but says nothing of flows that pass ahead of all rules.
func (s *shift) decidingIfAny() string {
	if s.allowance && s.now == nil && !s.after.Refuses() {
		return ""
	}
	return s.deciding()
}

// blame is a cause that holds for a whole shift. It has no text if the cause depends on the cell.
type blame struct {
	pos  policy.Pos
	text string
}

// blameEdit looks for the cause in the deciding entries and in what they name.
func (c *comparer) blameEdit(s *shift) *blame {
	pos, text := c.editedEntry(s, s.deciding())
	if g := c.editedGroup(s); text == "" && g != nil {
		pos, text = g.Pos, "the members of group "+g.Name+" at "+g.Pos.Short()+s.deciding()
	}
	return &blame{pos, text}
}

func forwardingWords(d *policy.Device) string {
	switch {
	case d.FiltersForwarded():
		return "filters what it forwards"
	case d.Forwards():
		return "forwards without filtering"
	}
	return "forwards nothing"
}

// editedEntry blames one of the two deciding entries, if it was added, removed or edited.
func (c *comparer) editedEntry(s *shift, deciding string) (policy.Pos, string) {
	if c.edits == nil {
		c.edits = findEdits(c.before.Policy, c.after.Policy)
	}
	if s.now != nil && !s.nowKept {
		if e := c.edits.added[s.now.Pos]; e != nil {
			if service := c.editedService(e.other, e); service != nil {
				return service.Pos, "the change to service " + service.Name + " at " + service.Pos.Short() + deciding
			}
			return s.now.Pos, cite(s.now)
		}
	}
	if s.was == nil || s.wasKept || c.edits.removed[s.was.Pos] == nil {
		return policy.Pos{}, ""
	}
	e := c.edits.removed[s.was.Pos]
	if e.other == nil {
		return s.was.Pos, "the removal of " + cite(s.was) + " of the old policy" + deciding
	}
	if service := c.editedService(e, e.other); service != nil {
		return service.Pos, "the change to service " + service.Name + " at " + service.Pos.Short() + deciding
	}
	return e.other.Pos, "the change to " + cite(e.other.Origin) + deciding
}

// editedService returns the service whose new definition accounts for all that an entry gains and loses.
func (c *comparer) editedService(was, now *entry) *policy.Service {
	if was == nil || slices.Equal(was.services, now.services) {
		return nil
	}
	less := func(a, b []packet.Service) []packet.Service {
		return slices.DeleteFunc(slices.Clone(a), func(s packet.Service) bool { return slices.Contains(b, s) })
	}
	for _, s := range policy.Sorted(c.after.Policy.Services) {
		old := c.before.Policy.Services[s.Name]
		if old != nil && len(less(old.Members, was.services))+len(less(s.Members, now.services)) == 0 &&
			slices.Equal(less(was.services, old.Members), less(now.services, s.Members)) {
			return s
		}
	}
	return nil
}

// editedGroup returns a static group with other members that one of the two deciding entries names.
func (c *comparer) editedGroup(s *shift) *policy.Group {
	for _, rule := range []*program.Rule{s.nowRule, s.wasRule} {
		if rule == nil {
			continue
		}
		for term := range rule.Terms() {
			if g := c.after.Policy.Groups[term.Static]; membersEdited(c.before.Policy.Groups[term.Static], g) {
				return g
			}
		}
	}
	return nil
}

func membersEdited(old, g *policy.Group) bool {
	return old != nil && g != nil && !old.Addrs.Equal(g.Addrs)
}
