package analyze

import (
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/compile"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// The tables of a comparison's cells.
const (
	oldTable = iota
	newTable
	oldZones
	newZones
)

// shift is a set of flows that one entry decided and another now decides otherwise, in some cells.
type shift struct {
	*shiftKey
	cells []reach.Cell
	// described caches the words, for devices that declare no addresses.
	described []Change
	blame     *blame
}

type shiftKey struct {
	stage         program.Stage
	before, after packet.Action
	// was and now are the deciding entries. Nil is the default.
	was, now *policy.Origin
	// wasRule and nowRule are their compiled forms.
	wasRule, nowRule *program.Rule
	// wasKept and nowKept say whether the other table has that rule too.
	wasKept, nowKept bool
	// allowance says that an interface option is one of the two that decide.
	allowance bool
	// flows still has to be cut down to each cell.
	flows flowset.Set
}

// comparer finds the shifts between two revisions, once for all devices that are alike.
type comparer struct {
	*reach.Space
	before, after *Revision
	found         map[comparison][]*shift
	cuts          map[listChange][]*shiftKey
	keys          map[shiftKey]*shiftKey
	services      []*policy.Service
	// serviceTexts holds the words for each set of services that has come up.
	serviceTexts map[flowset.Set]string
	slabbed      map[flowset.Set][]slab
	// groups are the static groups that mean the same in both revisions, or that only one has.
	groups []*policy.Group
	// edits is filled on first use.
	edits *edits
}

type comparison struct {
	was, now *compile.Compiled
	stage    program.Stage
	scope    flowset.Set
}

func newComparer(s *reach.Space, before, after *Revision) *comparer {
	services := slices.Concat(policy.Sorted(after.Policy.Services), policy.Sorted(before.Policy.Services), policy.BuiltinServices())
	groups := slices.DeleteFunc(slices.Concat(policy.Sorted(after.Policy.Groups), policy.Sorted(before.Policy.Groups)), func(g *policy.Group) bool {
		return g.Live() || membersEdited(before.Policy.Groups[g.Name], after.Policy.Groups[g.Name])
	})
	return &comparer{
		Space: s, before: before, after: after, services: services, groups: groups, found: map[comparison][]*shift{},
		cuts: map[listChange][]*shiftKey{}, keys: map[shiftKey]*shiftKey{}, serviceTexts: map[flowset.Set]string{}, slabbed: map[flowset.Set][]slab{},
	}
}

func (c *comparer) shifts(was, now *compile.Compiled, stage program.Stage, scope flowset.Set) []*shift {
	key := comparison{was, now, stage, scope}
	shifts, ok := c.found[key]
	if ok {
		return shifts
	}
	oldT, newT := was.Program.Tables[stage], now.Program.Tables[stage]
	byKey := map[*shiftKey]*shift{}
	for cell := range c.ChangedCells(scope, oldT, newT, zonesAt(was, stage), zonesAt(now, stage)) {
		oldList, newList := cell.List(oldTable), cell.List(newTable)
		for _, k := range c.keysOf(key, oldList, newList, c.changed(cell, oldList, newList, scope, stage, now)) {
			if byKey[k] == nil {
				byKey[k] = &shift{shiftKey: k}
				shifts = append(shifts, byKey[k])
			}
			byKey[k].cells = append(byKey[k].cells, cell)
		}
	}
	c.found[key] = shifts
	return shifts
}

type listChange struct {
	was, now reach.List
	stage    program.Stage
	changed  flowset.Set
}

// keysOf cuts the changed flows of two lists by the entries that decide them. Equal keys are the same pointer.
func (c *comparer) keysOf(in comparison, oldList, newList reach.List, changed flowset.Set) []*shiftKey {
	if changed == flowset.Empty {
		return nil
	}
	change := listChange{oldList, newList, in.stage, changed}
	keys, ok := c.cuts[change]
	if ok {
		return keys
	}
	for after, decided := range c.firstMatches(newList, changed) {
		for before, flows := range c.firstMatches(oldList, decided) {
			k := shiftKey{stage: in.stage, before: before.Action, after: after.Action, flows: flows, allowance: min(before.Case, after.Case) == reach.AllowedStep}
			if before.Case >= 0 {
				k.wasRule, k.was = entryAt(in.was, in.stage, oldList.Cases[before.Case])
				k.wasKept = c.HasRule(in.now.Program.Tables[in.stage], k.wasRule)
			}
			if after.Case >= 0 {
				k.nowRule, k.now = entryAt(in.now, in.stage, newList.Cases[after.Case])
				k.nowKept = c.HasRule(in.was.Program.Tables[in.stage], k.nowRule)
			}
			if c.keys[k] == nil {
				c.keys[k] = &k
			}
			keys = append(keys, c.keys[k])
		}
	}
	c.cuts[change] = keys
	return keys
}

// changed returns the flows whose outcome differs between a cell's two lists.
func (c *comparer) changed(cell reach.Cell, oldList, newList reach.List, scope flowset.Set, stage program.Stage, now *compile.Compiled) flowset.Set {
	changed := flowset.Empty
	note := func(outcome packet.Action, flows flowset.Set) {
		if stage != program.Filter {
			// A new translation only matters where the filter lets something through.
			carried := c.Carried(now.Program, stage, outcome, cell.Within(c.ForgetLive(flows)), addrset.Set{})
			if carried == flowset.Empty {
				return
			}
		}
		changed = c.Or(changed, flows)
	}
	c.Gains(oldList, newList, scope, note)
	if stage == program.Filter {
		c.Gains(newList, oldList, scope, note)
	}
	return changed
}

// firstMatches yields each step of a list with the part of the flows that it decides.
func (c *comparer) firstMatches(l reach.List, flows flowset.Set) func(func(reach.Step, flowset.Set) bool) {
	return func(yield func(reach.Step, flowset.Set) bool) {
		if flows == flowset.Empty {
			return
		}
		for _, step := range c.Steps(l, flows) {
			decided := c.And(flows, step.Match)
			if flows = c.Minus(flows, decided); decided != flowset.Empty && !yield(step, decided) {
				return
			}
		}
	}
}

func entryAt(c *compile.Compiled, stage program.Stage, k program.Case) (*program.Rule, *policy.Origin) {
	if c.Origins[stage] == nil {
		return c.Program.Tables[stage].Rules[k.Index], nil // A gate's table has outlived its policy.
	}
	return c.Program.Tables[stage].Rules[k.Index], c.Origins[stage][k.Index]
}

// zonesAt returns the table that names the zones of a stage's ends.
func zonesAt(c *compile.Compiled, stage program.Stage) *program.Table {
	if stage == program.DNAT {
		return c.ZonesOnArrival
	}
	return c.Zones
}
