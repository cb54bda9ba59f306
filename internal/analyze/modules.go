package analyze

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"sluice/internal/module"
	"sluice/internal/policy"
)

// Exposure is some mappings of a module on a device, and who may reach them.
type Exposure struct {
	// Declared is as the module has it, and Publish as the device does. That is empty if it is withheld.
	Declared string   `json:"declared"`
	Publish  string   `json:"publish"`
	Sources  []string `json:"sources"`
}

// Exposures lists a workload's ports, with a range as one.
func Exposures(w *policy.Workload) (out []Exposure) {
	var declared, published []module.Mapping
	for i, p := range w.Ports {
		if declared = append(declared, p.Declared); !p.Withheld {
			published = append(published, p.Effective)
		}
		if i+1 < len(w.Ports) && continues(p, w.Ports[i+1]) {
			continue
		}
		e := Exposure{Declared: module.Words(declared)[0], Sources: p.Sources()}
		if published != nil {
			e.Publish = module.Words(published)[0]
		}
		out, declared, published = append(out, e), nil, nil
	}
	return out
}

func continues(p, next policy.Port) bool {
	return next.Declared.Follows(p.Declared) && next.Effective.Follows(p.Effective) && p.Withheld == next.Withheld && slices.Equal(p.Sources(), next.Sources())
}

// PortChange is a mapping that changes alike on some devices. A side is nil where the device lacks it.
type PortChange struct {
	Devices []string  `json:"devices"`
	Module  string    `json:"module"`
	Before  *Exposure `json:"before"`
	After   *Exposure `json:"after"`
}

// Opens reports whether anyone can reach a port who could not before.
func (c PortChange) Opens() bool {
	return c.After != nil && slices.ContainsFunc(c.After.Sources, func(source string) bool {
		return c.Before == nil || c.Before.Publish != c.After.Publish || !slices.Contains(c.Before.Sources, source)
	})
}

func portChanges(before, after *policy.Policy) (changes []PortChange) {
	type key struct{ module, declared string }
	of := func(d *policy.Device) map[key]*Exposure {
		exposures := map[key]*Exposure{}
		if d != nil {
			for _, w := range d.Workloads {
				for _, e := range Exposures(w) {
					exposures[key{w.Name, e.Declared}] = &e
				}
			}
		}
		return exposures
	}
	index := map[string]int{}
	for _, d := range policy.Sorted(after.Devices) {
		was, now := of(before.Devices[d.Name]), of(d)
		both := maps.Clone(was)
		maps.Copy(both, now)
		for _, k := range slices.SortedFunc(maps.Keys(both), func(a, b key) int {
			return cmp.Or(cmp.Compare(a.module, b.module), cmp.Compare(a.declared, b.declared))
		}) {
			if fmt.Sprint(was[k]) == fmt.Sprint(now[k]) {
				continue
			}
			text := fmt.Sprint(k.module, was[k], now[k])
			if _, ok := index[text]; !ok {
				index[text], changes = len(changes), append(changes, PortChange{Module: k.module, Before: was[k], After: now[k]})
			}
			changes[index[text]].Devices = append(changes[index[text]].Devices, d.Name)
		}
	}
	return changes
}

// Occupied finds the ports that a revision newly gives to a module on a machine, and that another
// program holds there. A move onto such a port is refused if it is being made now. Anything else only
// draws a warning, since a module's many machines must not wait for one.
func Occupied(before, after *Revision, machine string, holders []module.Holder, made func(*policy.Setting) bool) (refusals, warnings policy.Problems) {
	d := after.Policy.Match(machine)
	if d == nil {
		return nil, nil
	}
	for _, w := range policy.Sorted(d.Workloads) {
		if len(w.Containers) == 0 {
			continue // A daemon is the program that listens.
		}
		had := map[module.Mapping]module.Mapping{}
		if before != nil {
			if old, err := before.Policy.Workload(d.Name, w.Name); err == nil {
				for _, p := range old.Ports {
					had[p.Declared] = p.Effective
				}
			}
		}
		for _, p := range w.Ports {
			old, known := had[p.Declared]
			if h, held := module.HolderOf(p.Effective, holders); held && !p.Withheld && old != p.Effective {
				if taken := fmt.Sprintf("%s holds %s on %s", h, p.Effective.Service(), machine); p.Move != nil && made(p.Move) {
					refusals = append(refusals, policy.Problem{
						Pos: *cmp.Or(p.Move.Pos, &w.At), Message: fmt.Sprintf("%s is refused: %s", p.Move, taken), Remedy: "stop that first, or choose another port",
					})
				} else {
					warnings = append(warnings, policy.Problem{
						Pos: w.At, Message: fmt.Sprintf("%s, which module %s needs and closes to all but its own sources", taken, w.Name), Remedy: "stop that first, or move the mapping with ports",
					})
				}
			}
			if h, held := module.HolderOf(p.Declared, holders); held && !known && p.Declared != p.Effective && !p.Declared.Address.IsLoopback() {
				warnings = append(warnings, policy.Problem{
					Pos:     w.At,
					Message: fmt.Sprintf("%s holds %s on %s, which stays closed as the declared port of module %s", h, p.Declared.Service(), machine, w.Name),
					Remedy:  "if it is to be reached, open it with a rule or with management",
				})
			}
		}
	}
	return refusals, warnings
}
