package server

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/policy"
	"sluice/internal/rollout"
	"sluice/internal/store"
)

func (s *server) deviceRoutes(a huma.API) {
	route(a, "GET /v1/devices", "List the machines", func(context.Context, *struct{}) (api.Devices, error) { return s.current.Load().listDevices(), nil })
	route(a, "POST /v1/devices/{name}/enroll", "Make a join token", func(ctx context.Context, in *struct {
		Name string `path:"name"`
		Body api.Invitation
	},
	) (api.Token, error) {
		return s.invite(ctx, in.Name, in.Body)
	})
	route(a, "POST /v1/devices/{name}/retire", "Take a machine out of the fleet", func(ctx context.Context, in *named) (api.Device, error) {
		return s.retire(ctx, in.Name)
	})
}

// match returns the device or the template that a machine is in a revision, or nil.
func match(r *analyze.Revision, name string) *policy.Device {
	if r == nil {
		return nil
	}
	return r.Policy.Match(name)
}

func goalOf(r *analyze.Revision, name string) (rollout.Goal, bool) {
	d := match(r, name)
	if d == nil || policy.IsTemplateName(name) {
		return rollout.Goal{}, false
	}
	return rollout.Goal{Program: r.Devices[d.Name].Program, Addresses: d.Addresses, Bounds: d.Bounds}, true
}

// goals returns what a revision asks of the devices that it names, and of its templates' enrolled machines.
func goals(r *analyze.Revision, fleet *rollout.Fleet) map[string]rollout.Goal {
	goals := make(map[string]rollout.Goal, len(r.Devices))
	for _, name := range slices.Concat(slices.Collect(maps.Keys(r.Devices)), fleet.Names()) {
		if goal, ok := goalOf(r, name); ok && (r.Devices[name] != nil || fleet.Devices[name].Enrolled) {
			goals[name] = goal
		}
	}
	return goals
}

func (st *state) listDevices() (list api.Devices) {
	for _, name := range st.fleet.Names() {
		list.Devices = append(list.Devices, st.describeDevice(name))
	}
	if st.revision == nil {
		return list
	}
	machines := map[string]int{}
	for _, d := range list.Devices {
		machines[d.Template]++
	}
	for _, t := range st.revision.Policy.Templates {
		list.Templates = append(list.Templates, api.Template{Name: t.Name, Machines: machines[t.Name], Ephemeral: t.Ephemeral})
	}
	return list
}

func (st *state) describeDevice(name string) api.Device {
	d := st.fleet.Devices[name]
	out := api.Device{
		Name: name, Phase: st.phases[name], Enrolled: d.Enrolled, Online: d.Online, LastSeen: st.contacts[name].seen, Retires: st.retires(name),
		Labels: map[string]string{}, Addresses: d.Declared.Union(d.Reported.Intersect(d.Bounds)).Strings(), OutOfBounds: d.Reported.Minus(d.Bounds).Strings(),
	}
	if d.Online {
		out.LastSeen = time.Now().UTC()
	}
	if p := match(st.revision, name); p != nil {
		maps.Copy(out.Labels, p.Labels)
		if out.Class = p.Class; p.IsTemplate() {
			out.Template = p.Name
		}
	}
	return out
}

func (s *server) retire(ctx context.Context, name string) (api.Device, error) {
	t, err := s.commit(ctx, func(d *draft) error {
		if !d.fleet.Devices[name].Enrolled {
			if _, err := findDevice(d.revision, name); err != nil {
				return err
			}
			return refuse(http.StatusConflict, `no machine is enrolled as %s, so there is nothing to retire; see "sluice devices list"`, name)
		}
		d.retire(name, api.Event{Author: caller(ctx)})
		return nil
	})
	if err != nil {
		return api.Device{}, err
	}
	return t.before.describeDevice(name), nil
}

// retire shuts a machine's agent out, and has nothing wait for it any more. The machine keeps its last rules.
func (d *draft) retire(name string, e api.Event) {
	d.fleet.Retire(name, d.revision != nil && d.revision.Devices[name] != nil)
	delete(d.contacts, name)
	e.Action, e.Subject = api.Retired, name
	d.advance, d.events = true, append(d.events, e)
	d.writes = append(d.writes, func(tx *store.Tx) { tx.Revoke(api.AgentRole, name) })
}

// retires returns when an ephemeral machine will retire if it stays silent, or else zero.
// Time in which no server was listening is not held against it.
func (st *state) retires(name string) time.Time {
	if d := st.fleet.Devices[name]; !d.Enrolled || d.Online {
		return time.Time{}
	}
	p := match(st.revision, name)
	if p == nil || p.Ephemeral == 0 {
		return time.Time{}
	}
	if seen := st.contacts[name].seen; !seen.IsZero() {
		return seen.Add(p.Ephemeral)
	}
	return st.began.Add(max(p.Ephemeral, returnTime))
}

// returnTime is long enough for every agent that is alive to find a server that has just started.
const returnTime = 30 * time.Second

func (st *state) overdue() []string {
	var names []string
	for name := range st.fleet.Devices {
		if at := st.retires(name); !at.IsZero() && time.Now().After(at) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// retireSilent retires ephemeral machines as they fall due, until the context ends.
func (s *server) retireSilent(ctx context.Context) {
	for sleep(ctx, time.Second) {
		if len(s.current.Load().overdue()) == 0 {
			continue
		}
		_, _ = s.commit(ctx, func(d *draft) error { // A failure is logged, and they stay due.
			for _, name := range s.current.Load().overdue() {
				d.retire(name, api.Event{Author: serverName, Message: "silent for " + match(d.revision, name).Ephemeral.String()})
			}
			return nil
		})
	}
}

// regroup adds to a draft the groups of devices whose members it changes.
func (d *draft) regroup(before *state, current map[string]live.Group) {
	sameAddresses := func(a, b rollout.Device) bool { return a.Reported.Equal(b.Reported) }
	if d.revision == nil || d.revision == before.revision && maps.EqualFunc(before.fleet.Devices, d.fleet.Devices, sameAddresses) {
		return
	}
	if !slices.ContainsFunc(slices.Collect(maps.Values(d.revision.Policy.Groups)), func(g *policy.Group) bool { return g.Spec.Type == live.Devices }) {
		return
	}
	reported := map[string]addrset.Set{}
	for name, device := range d.fleet.Devices {
		reported[name] = device.Reported // An unenrolled one has none.
	}
	for name, members := range d.revision.Policy.DeviceGroups(reported) {
		g, spec := current[name], d.revision.Policy.Groups[name].Spec
		if !g.Spec.SameMembers(spec) || !g.Members.Equal(members) {
			if d.groups == nil {
				d.groups = map[string]live.Group{}
			}
			g.Name = name
			d.groups[name] = g.WithDevices(spec, members, time.Now())
		}
	}
}
