package analyze

import (
	"slices"

	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// maxOverruled is how many other entries a new or removed one may overrule before its effect is told in
// its own terms. A blocklist ahead of ten thousand rules is one change, not ten thousand.
const maxOverruled = 64

// sweeper returns the one of a shift's two deciding rules that only one revision has. It is nil if there is no such one.
func (s *shiftKey) sweeper() *program.Rule {
	switch {
	case s.stage != program.Filter || s.now == nil || s.was == nil || s.nowKept == s.wasKept:
		return nil
	case s.wasKept:
		return s.nowRule
	}
	return s.wasRule
}

// sweeps finds the rules that overrule, or overruled, too many others on some devices to list.
func (c *comparer) sweeps(devices []string) map[*program.Rule]bool {
	for _, name := range devices {
		c.shifts(c.before.Devices[name], c.after.Devices[name], program.Filter, flowset.All)
	}
	overruled, counts := map[[2]*program.Rule]bool{}, map[*program.Rule]int{}
	for _, k := range c.keys {
		if pair := [2]*program.Rule{k.wasRule, k.nowRule}; k.sweeper() != nil && !overruled[pair] {
			overruled[pair] = true
			counts[k.sweeper()]++
		}
	}
	sweeps := map[*program.Rule]bool{}
	for rule, count := range counts {
		sweeps[rule] = count > maxOverruled
	}
	return sweeps
}

// describeSweep adds a sweeping rule to a device's changes, unless it is there already.
func (c *comparer) describeSweep(changes []Change, s *shift) []Change {
	rule := s.sweeper()
	if slices.ContainsFunc(changes, func(change Change) bool { return change.sweeper == rule }) {
		return changes
	}
	origin, cause := s.now, cite(s.now)
	if rule == s.wasRule {
		origin, cause = s.was, "the removal of "+cite(s.was)+" of the old policy"
	}
	service := "any service"
	if rule.Traffic.Services != nil {
		service = c.serviceWords(packet.IPv4, c.Forget(c.Traffic(rule.Traffic), flowset.Family))
	}
	// Only a cell in which the shift has flows can give the example.
	i := slices.IndexFunc(s.cells, func(cell reach.Cell) bool { return c.Real(cell.Within(s.flows)) != flowset.Empty })
	if i < 0 {
		return changes
	}
	cell := s.cells[i]
	return append(changes, Change{
		Source: endText(rule.Source), Dest: endText(rule.Dest), Service: service + ", as far as other entries " + map[bool]string{true: "permit", false: "refuse"}[s.after.Refuses() == s.wasKept] + " it",
		Before: s.before.String(), After: s.after.String(), Pos: origin.Pos, Cause: cause, sweeper: rule,
		seen: &sighting{cell: cell, flows: s.flows, src: cell.Src.Addrs(), dst: cell.Dst.Addrs()},
	})
}

func endText(e program.End) (words []string) {
	word := func(t program.Term) string {
		switch {
		case t.Live != "" || t.Static != "":
			return t.Zone + ":" + policy.GroupMark(t.Live+t.Static)
		case !t.Addrs.IsZero():
			return t.Zone + ":" + addrWords(t.Addrs)
		}
		return t.Zone
	}
	for _, t := range e.Any {
		words = append(words, word(t))
	}
	for _, t := range e.Not {
		words[len(words)-1] += " except " + word(t)
	}
	return words
}
