package server

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
)

func (s *server) status() api.Status {
	st := s.current.Load()
	f := st.fleet
	status := api.Status{Revision: f.Revision, Generation: f.Generation, Converged: f.Converged(), WaitingFor: f.WaitingFor(), Waived: f.Waived(), Held: st.heldFlows()}
	if status.Blocks = len(st.ledger.blocks()); st.revision != nil {
		status.Degraded = analyze.Degradations(st.revision.Policy.Stored)
	}
	for _, m := range f.Moves {
		status.Moves = append(status.Moves, analyze.DescribeMove(m.Move))
	}
	for _, name := range f.Names() {
		status.Devices = append(status.Devices, st.deviceStatus(name))
	}
	for i, d := range status.Devices {
		if more := len(d.HeldFor) - maxHeldFor; more > 0 {
			status.Devices[i].HeldFor, status.Devices[i].HeldForMore = d.HeldFor[:maxHeldFor], more
		}
	}
	groups := s.groups.Groups().ByName
	for _, name := range slices.Sorted(maps.Keys(groups)) {
		if groups[name].Problem != "" {
			status.StaleGroups = append(status.StaleGroups, api.NewGroup(groups[name]))
		}
	}
	return status
}

func (st *state) deviceStatus(name string) api.DeviceStatus {
	f := st.fleet
	d, heard := f.Devices[name], st.contacts[name]
	device := api.DeviceStatus{
		Name: name, Phase: st.phases[name], Online: d.Online, HeldFor: st.awaitedBy(name), Coarse: d.Coarse, Skipped: d.Skipped,
		Error: st.failure(name), Warning: heard.report.Warning, LastSeen: heard.seen, Addresses: d.Addresses().Strings(),
	}
	device.Firewalls, device.Paused, device.Pause, device.Drift = heard.report.Survey.Firewalls, d.Paused, heard.report.Pause, heard.report.Drift
	if d.Target != nil {
		declared := st.revision.Policy.Match(name)
		if device.Mode = api.ModeOf(declared); declared.IsTemplate() {
			device.Template = declared.Name
		}
		for _, w := range policy.Sorted(declared.Workloads) {
			if w.Degraded() {
				device.Degraded = append(device.Degraded, w.Name)
			}
		}
	}
	if floor, ok := d.Floor(); ok {
		device.Revision, device.Generation, device.Program = floor.Revision, floor.Generation, floor.Program.Hash()
	}
	if d.Current() {
		device.Revision, device.Generation = f.Revision, f.Generation
	}
	if d.Online {
		device.LastSeen = time.Now().UTC()
	}
	return device
}

// maxHeldFor keeps the status from growing with the square of the fleet.
const maxHeldFor = 100

// awaitedBy is fleet.HeldFor, worked out once for all the devices that share a list.
func (st *state) awaitedBy(name string) []string {
	list := st.fleet.Devices[name].HeldFor
	if len(list) == 0 {
		return nil
	}
	names, _ := st.heldFor.LoadOrStore(&list[0], sync.OnceValue(func() []string { return st.fleet.HeldFor(name) }))
	return names.(func() []string)()
}

// failure says why a device is not taking its program, if that is known.
func (st *state) failure(name string) string {
	d, report := st.fleet.Devices[name], st.contacts[name].report
	if d.Ahead {
		return "it runs a program that this server never issued, and keeps it; check that the server's policy is the current one, then apply it"
	}
	if latest, ok := d.Latest(); ok && latest.Serial == report.Failed {
		return report.Error
	}
	return ""
}

// longPoll is how long a request for progress waits for some.
const longPoll = 2 * time.Second

// progress returns the steps after a cursor. With wait, it waits a little for some if any are to be expected.
func (s *server) progress(ctx context.Context, cursor int, wait bool) api.Progress {
	ctx, cancel := context.WithTimeout(ctx, longPoll)
	defer cancel()
	for {
		st := s.current.Load()
		p := api.Progress{
			Cursor: st.stepsBefore + len(st.steps), Revision: st.fleet.Revision, Generation: st.fleet.Generation,
			Converged: st.fleet.Converged(), WaitingFor: st.fleet.WaitingFor(), Failed: map[string]string{},
			Steps: st.steps[min(max(cursor-st.stepsBefore, 0), len(st.steps)):],
		}
		for _, name := range p.WaitingFor {
			if failure := st.failure(name); failure != "" {
				p.Failed[name] = failure
			}
			if !st.fleet.Devices[name].Online {
				p.Offline = append(p.Offline, name)
			}
		}
		if !wait || len(p.Steps) > 0 || p.Converged || len(p.Failed) > 0 || ctx.Err() != nil {
			return p
		}
		select {
		case <-st.superseded:
		case <-ctx.Done():
		}
	}
}
