package analyze

import (
	"fmt"
	"slices"

	"sluice/internal/flowset"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// Unguarded warns of flows that a change opens on an enrolled device and that only devices which
// are not enrolled would refuse. Those enforce nothing, so the flows really pass.
func Unguarded(before, after *Revision, enrolled func(device string) bool) (out policy.Problems) {
	devices := policy.Sorted(after.Policy.Devices)
	if before == nil || !slices.ContainsFunc(devices, func(d *policy.Device) bool { return !enrolled(d.Name) }) {
		return nil
	}
	err := reach.Compute(func(s *reach.Space) {
		c, p := newComparer(s, before, after), newPaths(s, after)
		done, warned := map[*shift]bool{}, map[string]bool{}
		for _, d := range devices {
			if before.Devices[d.Name] == nil || !enrolled(d.Name) {
				continue
			}
			for _, shift := range c.shifts(before.Devices[d.Name], after.Devices[d.Name], program.Filter, flowset.All) {
				if done[shift] || shift.after.Refuses() {
					continue
				}
				done[shift] = true
				for _, cell := range shift.cells {
					for absent, flows := range c.onlyRefusedBy(p, cell, shift.flows, enrolled) {
						if !warned[absent.Name] {
							warned[absent.Name] = true
							h, _ := s.Example(flows)
							out = append(out, policy.Problem{
								Pos:     absent.Pos,
								Message: fmt.Sprintf("this change opens flows on %s, such as %s, that only %s would refuse, and %s is not enrolled", d.Name, h, absent.Name, absent.Name),
								Remedy:  "enroll it first, with: sluice enroll " + absent.Name,
							})
						}
					}
				}
			}
		}
	})
	if err != nil {
		out = append(out, policy.Problem{
			Pos: devices[0].Pos, Message: "some devices are not enrolled, and it was too costly to find what only they would refuse", Remedy: "enroll them first",
		})
	}
	return out.Sorted()
}

// onlyRefusedBy returns, for each device that is not enrolled, the flows of a cell that it refuses and no enrolled one does.
func (c *comparer) onlyRefusedBy(p paths, cell reach.Cell, flows flowset.Set, enrolled func(string) bool) map[*policy.Device]flowset.Set {
	srcs, dsts := c.leaves(cell.Src.Classes[newZones], p.Policy), c.leaves(cell.Dst.Classes[newZones], p.Policy)
	if len(srcs) != 1 || len(dsts) != 1 {
		return nil
	}
	flows = c.Real(c.And(cell.Within(flows), c.Between(c.homeAddrs(cell.Src), c.homeAddrs(cell.Dst))))
	if flows == flowset.Empty {
		return nil
	}
	refused, guarded := map[*policy.Device]flowset.Set{}, flowset.Empty
	for _, crossing := range p.crossings(p.Policy.Zones[srcs[0]], p.Policy.Zones[dsts[0]], flows, nil) {
		if enrolled(crossing.device.Name) {
			guarded = c.Or(guarded, p.refuses(crossing))
		} else {
			refused[crossing.device] = c.Or(refused[crossing.device], p.refuses(crossing))
		}
	}
	for d, set := range refused {
		if refused[d] = c.Minus(set, guarded); refused[d] == flowset.Empty {
			delete(refused, d)
		}
	}
	return refused
}
