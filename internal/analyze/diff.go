package analyze

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/compile"
	"sluice/internal/flowset"
	"sluice/internal/live"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// Diff is what changes from one revision to the next.
type Diff struct {
	// Opens says that something may pass, or end up somewhere, that did not before. It is true when in doubt.
	Opens  bool     `json:"opens"`
	Opened []Change `json:"opened"`
	Closed []Change `json:"closed"`
	// Translated are permitted flows whose translation changes. Their open connections end.
	Translated []Change `json:"translated"`
	Moves      []Move   `json:"moves"`
	// Changed are the devices whose program changes, whether or not any flow does.
	Changed []string `json:"changed_devices"`
	Added   []string `json:"added_devices"`
	Removed []string `json:"removed_devices"`
	// Groups are the live groups whose definition or devices change, which no list of flows can show.
	Groups []string `json:"changed_live_groups"`
	// Ports are the modules' ports that move, or that others may reach.
	Ports []PortChange `json:"changed_ports"`
	// Bridges are the devices on which other interfaces count as container bridges, which no list of flows shows.
	Bridges []string `json:"changed_bridges"`
	// Incomplete says that the flows were too costly to list, so the three lists of them are empty.
	Incomplete bool `json:"incomplete,omitempty"`
}

// Move is some subnets that go from one zone to another.
type Move struct {
	Subnets []string `json:"subnets"`
	From    string   `json:"from"`
	To      string   `json:"to"`
}

// DescribeMove spells a move out.
func DescribeMove(m compile.Move) Move { return Move{m.Subnets.Strings(), m.From, m.To} }

// Change is a set of flows that fare differently on some devices, for one reason.
type Change struct {
	Devices []string `json:"devices"`
	Source  []string `json:"source"`
	Dest    []string `json:"dest"`
	Service string   `json:"service"`
	// Before and After are the verdict or the translation.
	Before string `json:"before"`
	After  string `json:"after"`
	// Pos is the line that causes the change. It is in the old policy if the cause is that it was removed.
	policy.Pos
	Cause   string      `json:"cause"`
	Example packet.Flow `json:"example"`
	// Given says what the example needs of live groups.
	Given string `json:"example_given,omitempty"`

	// stray says that all the flows have a stray end: see endWords.
	stray bool
	// seen is where the example is to come from, and sweeper the rule that the change stands for, if it is told in its terms.
	seen    *sighting
	sweeper *program.Rule
}

// Compare returns the difference between two revisions. A nil before is a fleet with no policy yet.
func Compare(before, after *Revision) Diff {
	if before == nil {
		return Diff{Added: slices.Sorted(maps.Keys(after.Devices))}
	}
	diff := Diff{Ports: portChanges(before.Policy, after.Policy)}
	for _, m := range compile.Moves(before.Policy, after.Policy) {
		diff.Moves = append(diff.Moves, DescribeMove(m))
	}
	for _, d := range policy.Sorted(after.Policy.Devices) {
		if old, ok := before.Devices[d.Name]; !ok {
			diff.Added = append(diff.Added, d.Name)
		} else if old.Program.Hash() != after.Devices[d.Name].Program.Hash() {
			diff.Changed = append(diff.Changed, d.Name)
			if !reflect.DeepEqual(old.Program.Builtins.Bridges, after.Devices[d.Name].Program.Builtins.Bridges) {
				diff.Bridges = append(diff.Bridges, d.Name)
			}
		}
	}
	for _, d := range policy.Sorted(before.Policy.Devices) {
		if after.Devices[d.Name] == nil {
			diff.Removed = append(diff.Removed, d.Name)
		}
	}
	for _, g := range policy.Sorted(after.Policy.Groups) {
		if old := before.Policy.Groups[g.Name]; old != nil && (!old.Spec.SameMembers(g.Spec) || !sameDevices(before.Policy, after.Policy, g)) {
			diff.Groups = append(diff.Groups, g.Name)
		}
	}

	var opened, closed, translated changeList
	err := reach.Compute(func(s *reach.Space) {
		c := newComparer(s, withNamesOf(after, before), after)
		sweeps := c.sweeps(diff.Changed)
		for _, name := range diff.Changed {
			d, was, now := after.Policy.Devices[name], c.before.Devices[name], after.Devices[name]
			found := map[*changeList][]Change{}
			for _, stage := range program.Stages {
				for _, shift := range c.shifts(was, now, stage, flowset.All) {
					into := &translated
					if stage == program.Filter && shift.after.Refuses() {
						into = &closed
					} else if stage == program.Filter {
						into = &opened
					}
					if sweeps[shift.sweeper()] {
						found[into] = c.describeSweep(found[into], shift)
					} else {
						found[into] = append(found[into], c.describe(shift, d)...)
					}
				}
			}
			for into, changes := range found {
				into.add(c, name, withoutStrays(changes))
			}
		}
	})
	if diff.Incomplete = err != nil; !diff.Incomplete {
		diff.Opened, diff.Closed, diff.Translated = opened.sorted(), closed.sorted(), translated.sorted()
	}
	diff.Opens = diff.Incomplete || len(diff.Opened)+len(diff.Translated)+len(diff.Groups)+len(diff.Bridges) > 0 || slices.ContainsFunc(diff.Ports, PortChange.Opens)
	return diff
}

// sameDevices reports whether a group of devices has the same members under two policies, whatever the machines report.
func sameDevices(before, after *policy.Policy, g *policy.Group) bool {
	if g.Spec.Type != live.Devices {
		return true
	}
	// A machine that one policy has by name may fall under a template of the other.
	counted := func(p *policy.Policy, name string) (declared, bounds addrset.Set) {
		if d := cmp.Or(p.Devices[name], p.Match(strings.Replace(name, "*", "x", 1))); d != nil && policy.Scope(g.Spec.Members).Includes(d) {
			return d.Addresses, d.Bounds
		}
		return declared, bounds
	}
	for _, p := range []*policy.Policy{before, after} {
		for name := range p.Devices {
			declared, bounds := counted(before, name)
			if nowDeclared, nowBounds := counted(after, name); !declared.Equal(nowDeclared) || !bounds.Equal(nowBounds) {
				return false
			}
		}
	}
	return true
}

// withNamesOf returns the revision before as it would be had its live groups been given their new names.
// Members are unknown here, so two names would otherwise count as two sets of addresses.
func withNamesOf(after, before *Revision) *Revision {
	renamed, taken := map[string]string{}, map[string]bool{}
	for _, old := range policy.Sorted(before.Policy.Groups) {
		if !old.Live() || after.Policy.Groups[old.Name] != nil {
			continue
		}
		for _, g := range policy.Sorted(after.Policy.Groups) {
			if before.Policy.Groups[g.Name] == nil && !taken[g.Name] && g.Spec.SameMembers(old.Spec) {
				renamed[old.Name], taken[g.Name] = g.Name, true
				break
			}
		}
	}
	if len(renamed) == 0 {
		return before
	}
	p, err := policy.ParseWith(before.Files, before.Stored) // A copy that nobody else holds.
	if err != nil {
		panic(err)
	}
	for old, name := range renamed {
		p.Groups[name], p.Groups[old].Name = p.Groups[old], name
		delete(p.Groups, old)
	}
	return &Revision{before.Files, before.Stored, p, compile.New(p, before.Server).Fleet(), before.Server}
}

// withoutStrays drops a device's stray changes where their cause is listed anyway.
func withoutStrays(changes []Change) []Change {
	shown := map[string]bool{}
	for _, c := range changes {
		shown[c.Cause] = shown[c.Cause] || !c.stray
	}
	return slices.DeleteFunc(changes, func(c Change) bool { return c.stray && shown[c.Cause] })
}

// Held describes the flows that the gates of some devices' programs are holding back, and the openings
// of those that may have a found firewall.
func (r *Revision) Held(programs map[string]*program.Program, mayHaveFound func(device string) bool) []Change {
	var held changeList
	// Past the budget the list is merely shorter. Which devices hold, and for whom, is known all the same.
	_ = reach.Compute(func(s *reach.Space) {
		c := newComparer(s, r, r)
		earlier := map[string]*compile.Compiled{}
		for _, name := range slices.Sorted(maps.Keys(programs)) {
			d := r.Policy.Match(name)
			now := r.Devices[d.Name]
			if mayHaveFound(name) {
				held.add(c, name, heldOpenings(d, now.Program, programs[name]))
			}
			for _, g := range programs[name].Gates {
				key := g.Stage.String() + g.Was.Hash() + now.Zones.Hash()
				if earlier[key] == nil {
					earlier[key] = &compile.Compiled{Program: &program.Program{}, Zones: now.Zones, ZonesOnArrival: now.ZonesOnArrival}
					earlier[key].Program.Tables[g.Stage] = g.Was
				}
				for _, shift := range c.shifts(earlier[key], now, g.Stage, s.Boxes(g.Guard...)) {
					if reach.Outcome(shift.after) == g.Outcome {
						held.add(c, name, c.describe(shift, d))
					}
				}
			}
		}
	})
	return held.sorted()
}

// heldOpenings describes the openings that a device's found firewall has yet to be given.
func heldOpenings(d *policy.Device, target, held *program.Program) (changes []Change) {
	for _, o := range target.Workloads.Openings {
		for _, kept := range o.Within(held.Workloads.Openings) {
			if kept.Ports == o.Ports && kept.Address == o.Address {
				o.Sources = o.Sources.Minus(kept.Sources)
			}
		}
		if o.Sources.IsZero() {
			continue
		}
		w, box := d.Workloads[o.Module], o.Boxes()[0]
		if own := box.Dst.Intersect(d.Addresses); !own.IsZero() {
			box.Dst = own
		}
		example := packet.Header{Proto: o.Proto, Src: box.Src.First(), SrcPort: packet.EphemeralPort, Dst: box.Dst.First(), DstPort: o.Ports.First}
		changes = append(changes, Change{
			Source: []string{addrWords(o.Sources)}, Dest: []string{policy.FW}, Service: packet.Service{Proto: o.Proto, Ports: o.Ports}.String() + " in a found firewall",
			Before: packet.Deny.String(), After: packet.Pass.String(), Pos: w.Pos, Cause: "the opening of module " + w.Name,
			Example: packet.Flow{Header: example, In: string(packet.AnyInterface)},
		})
	}
	return changes
}

// changeList merges the changes that read the same on different devices.
type changeList struct {
	byText map[string]*Change
}

func (l *changeList) add(words *comparer, device string, changes []Change) {
	if l.byText == nil {
		l.byText = map[string]*Change{}
	}
	for _, c := range changes {
		text := "[" + strings.Join(c.Source, " ") + "] [" + strings.Join(c.Dest, " ") + "]" + c.Service + c.Before + c.After + c.Cause
		if l.byText[text] == nil {
			first := c
			words.illustrate(&first)
			l.byText[text] = &first
		}
		if merged := l.byText[text]; len(merged.Devices) == 0 || merged.Devices[len(merged.Devices)-1] != device {
			merged.Devices = append(merged.Devices, device)
		}
	}
}

func (l *changeList) sorted() (out []Change) {
	for _, text := range slices.Sorted(maps.Keys(l.byText)) {
		out = append(out, *l.byText[text])
	}
	slices.SortStableFunc(out, func(a, b Change) int { return cmp.Or(cmp.Compare(a.File, b.File), a.Line-b.Line) })
	return out
}
