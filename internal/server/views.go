package server

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
	"sluice/internal/rollout"
)

// maxShown bounds each list of an answer that is meant for a screen.
const maxShown = 50

type fleetQuery struct {
	Search   string       `query:"search" maxLength:"256" doc:"Words, each of which is part of a name, an address, a label=value, a class, a mode, a phase or a trouble, or is zone=NAME"`
	Name     string       `query:"name" doc:"One device's whole name"`
	Standing api.Standing `query:"standing" enum:"trouble,changing,unenrolled,healthy"`
	Offset   int          `query:"offset" minimum:"0"`
	Limit    int          `query:"limit" default:"50" minimum:"1" maximum:"500"`
}

type eventQuery struct {
	Revisions bool `query:"revisions" doc:"Only the events that made a revision"`
	Before    int  `query:"before" minimum:"0" maximum:"2147483647" doc:"A position"`
	Limit     int  `query:"limit" default:"50" minimum:"1" maximum:"500"`
}

func (s *server) viewRoutes(a huma.API) {
	route(a, "GET /v1/fleet", "Search the devices, those in trouble first", func(_ context.Context, q *fleetQuery) (api.FleetPage, error) {
		return s.current.Load().page(*q), nil
	})
	route(a, "GET /v1/rollout", "Sum up the rollout", func(context.Context, *struct{}) (api.Rollout, error) { return s.rollout(), nil })
	route(a, "GET /v1/events", "Page through what was done, newest first", func(ctx context.Context, q *eventQuery) (api.Events, error) {
		var actions []api.Action
		if q.Revisions {
			actions = []api.Action{api.Applied, api.RolledBack, api.Set}
		}
		events, err := s.store.Events(ctx, cmp.Or(q.Before, math.MaxInt32), q.Limit+1, actions...)
		return api.Events{Events: firstOf(events, q.Limit), More: len(events) > q.Limit}, err
	})
	newStudy(s).routes(a)
}

func firstOf[T any](list []T, limit int) []T { return list[:min(len(list), limit)] }

// driftMemory is how long a change by another program counts as trouble after it has been undone.
const driftMemory = time.Hour

// troubles says what is wrong with a device, the worst first.
func (st *state) troubles(name string) (words []string) {
	d, report := st.fleet.Devices[name], st.contacts[name].report
	note := func(wrong bool, word string) {
		if wrong {
			words = append(words, word)
		}
	}
	note(st.failure(name) != "", "failed")
	note(d.Paused, "paused")
	note(d.Enrolled && !d.Online, "offline")
	note(d.Skipped, "skipped")
	note(st.phases[name] == rollout.Unmanaged, "not in the policy")
	// Only a stored setting can degrade a module, and finding each machine's template is most of the work here.
	if st.revision != nil && len(st.revision.Policy.Stored) > 0 && d.Target != nil {
		for _, w := range st.revision.Policy.Match(name).Workloads {
			note(w.Degraded(), "degraded")
		}
	}
	note(time.Since(report.Drift.Last) < driftMemory, "drift")
	note(report.Warning != "" || slices.ContainsFunc(report.Survey.Firewalls, func(f api.FoundFirewall) bool { return len(f.Problems) > 0 }), "warning")
	return slices.Compact(words)
}

func standingOf(phase rollout.Phase, troubles []string) api.Standing {
	switch {
	case troubles != nil:
		return api.InTrouble
	case phase == rollout.Unenrolled:
		return api.Unenrolled
	case phase == rollout.Converged:
		return api.Healthy
	}
	return api.Changing
}

// matches reports whether each of some lower-case words is part of what is known about a device.
// zones are those that the words ask for.
func (st *state) matches(name string, troubles, words []string, zones []*policy.Zone) bool {
	if len(words) == 0 {
		return true
	}
	known := slices.Concat([]string{name, string(st.phases[name])}, troubles, st.fleet.Devices[name].Addresses().Strings())
	if d := match(st.revision, name); d != nil {
		known = append(known, d.Name, string(d.Class), string(api.ModeOf(d)))
		for label, value := range d.Labels {
			known = append(known, label+"="+value)
		}
		for _, z := range zones {
			if d.Binds(z) || d.MayBeIn(z) && !d.Bounds.IsZero() {
				known = append(known, "zone="+z.Name)
			}
		}
	}
	text := strings.ToLower(strings.Join(known, " "))
	return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) })
}

func (st *state) page(q fleetQuery) api.FleetPage {
	page, words := api.FleetPage{Counts: map[api.Standing]int{}}, strings.Fields(strings.ToLower(q.Search))
	found := map[api.Standing][]string{}
	var urgent, offline []string
	var zones []*policy.Zone
	if st.revision != nil {
		zones = slices.DeleteFunc(policy.Sorted(st.revision.Policy.Zones), func(z *policy.Zone) bool { return !slices.Contains(words, "zone="+strings.ToLower(z.Name)) })
	}
	for _, name := range st.fleet.Names() {
		troubles := st.troubles(name)
		if q.Name != "" && name != q.Name || !st.matches(name, troubles, words, zones) {
			continue
		}
		standing := standingOf(st.phases[name], troubles)
		// When a whole site is cut off, the one device that has failed must not be on page twenty.
		switch page.Counts[standing]++; {
		case slices.Contains(troubles, "failed") || slices.Contains(troubles, "paused"):
			urgent = append(urgent, name)
		case slices.Equal(troubles, []string{"offline"}):
			offline = append(offline, name)
		default:
			found[standing] = append(found[standing], name)
		}
	}
	found[api.InTrouble] = slices.Concat(urgent, found[api.InTrouble], offline)
	var names []string
	for _, standing := range api.Standings {
		if q.Standing == "" || q.Standing == standing {
			names = append(names, found[standing]...)
		}
	}
	// Past the end is the last page, since devices leave a standing while it is being looked at.
	page.Matching, page.Offset = len(names), min(q.Offset, max(len(names)-1, 0)/q.Limit*q.Limit)
	waiting := st.fleet.WaitingFor()
	for _, name := range firstOf(names[page.Offset:], q.Limit) {
		d := api.FleetDevice{DeviceStatus: st.deviceStatus(name), Troubles: st.troubles(name), Labels: map[string]string{}}
		heldFor := api.SomeOf(d.HeldFor)
		d.Standing, d.HeldFor, d.HeldForMore = standingOf(d.Phase, d.Troubles), heldFor.Names, heldFor.Total-len(heldFor.Names)
		_, d.Awaited = slices.BinarySearch(waiting, name)
		if declared := match(st.revision, name); declared != nil {
			d.Class = declared.Class
			maps.Copy(d.Labels, declared.Labels)
		}
		page.Devices = append(page.Devices, d)
	}
	return page
}

func (s *server) rollout() api.Rollout {
	st := s.current.Load()
	f := st.fleet
	out := api.Rollout{Revision: f.Revision, Generation: f.Generation, Since: st.unsettled, Phases: map[rollout.Phase]int{}, Waived: api.SomeOf(f.Waived())}
	awaited, holding := f.WaitingFor(), f.Holding()
	for name, phase := range st.phases {
		d := f.Devices[name]
		if out.Phases[phase]++; st.troubles(name) != nil {
			out.Troubled++
		}
		out.Coarse = out.Coarse || d.Coarse
	}
	for _, g := range s.groups.Groups().ByName {
		if g.Problem != "" {
			out.StaleGroups++
		}
	}
	for _, m := range firstOf(f.Moves, maxShown) {
		out.Moves = append(out.Moves, analyze.DescribeMove(m.Move))
	}
	held := st.heldFlows()
	out.Held.Total = len(held)
	for _, h := range firstOf(held, maxShown) {
		change := briefChange(h.Change)
		change.WaitingFor = api.SomeOf(h.WaitingFor)
		out.Held.Flows = append(out.Held.Flows, change)
	}
	out.Steps = briefSteps(st.steps)
	out.Awaited, out.AwaitedTotal = st.describeAwaited(awaited), len(awaited)
	out.Staged = holding || slices.ContainsFunc(st.steps, func(step api.Step) bool { return step.Phase != rollout.Applying && step.Phase != rollout.Converged })
	switch {
	case f.Converged():
		out.Stage = api.StageDone
	case holding && out.Phases[rollout.Holding] == 0 && out.Phases[rollout.Opening] == 0:
		out.Stage = api.StageClose
	case holding:
		out.Stage = api.StageConfirm
	case out.Phases[rollout.Opening] > 0:
		out.Stage, out.Staged = api.StageOpen, true
	default:
		out.Stage = api.StageApply
	}
	return out
}

// briefSteps returns the latest steps, with those of one generation and phase as one.
func briefSteps(steps []api.Step) (brief []api.BriefStep) {
	for _, step := range steps {
		i := slices.IndexFunc(brief, func(b api.BriefStep) bool { return b.Generation == step.Generation && b.Phase == step.Phase })
		if i < 0 {
			i, brief = len(brief), append(brief, api.BriefStep{Generation: step.Generation, Phase: step.Phase})
		}
		some := &brief[i].Devices
		some.Names, some.Total = api.SomeOf(append(some.Names, api.SomeOf(step.Devices).Names...)).Names, some.Total+len(step.Devices)
	}
	return brief[max(len(brief)-maxShown, 0):]
}

// describeAwaited puts those first that will not confirm without help.
func (st *state) describeAwaited(names []string) []api.AwaitedDevice {
	var stuck, offline, busy []api.AwaitedDevice
	for _, name := range slices.Sorted(slices.Values(names)) {
		d := st.fleet.Devices[name]
		switch a := (api.AwaitedDevice{Name: name, Phase: st.phases[name], Online: d.Online, Paused: d.Paused, Since: st.waits[name].behind, Error: st.failure(name)}); {
		case a.Error != "" || a.Paused:
			stuck = append(stuck, a)
		case !a.Online:
			offline = append(offline, a)
		default:
			busy = append(busy, a)
		}
	}
	return firstOf(slices.Concat(stuck, offline, busy), maxShown)
}

func briefChange(c analyze.Change) api.BriefChange {
	devices := api.SomeOf(c.Devices)
	c.Devices = devices.Names
	return api.BriefChange{Change: c, DevicesTotal: devices.Total}
}
