package server

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
)

func (s *server) workloadRoutes(a huma.API) {
	route(a, "GET /v1/settings", "List the settings of modules; plan and apply change them", func(context.Context, *struct{}) (api.Settings, error) {
		return listSettings(s.current.Load().revision), nil
	})
	route(a, "GET /v1/devices/{name}/modules", "Show a device's modules", func(_ context.Context, in *named) (api.Modules, error) {
		d, err := findDevice(s.current.Load().revision, in.Name)
		if err != nil {
			return api.Modules{}, err
		}
		return api.NewModules(d), nil
	})
	route(a, "GET /v1/devices/{name}/adoption", "Show what enforcing would close", func(_ context.Context, in *named) (api.Adoption, error) {
		st := s.current.Load()
		d, err := findDevice(st.revision, in.Name)
		if err != nil {
			return api.Adoption{}, err
		}
		if d.Name == in.Name && d.IsTemplate() {
			return api.Adoption{}, refuse(http.StatusUnprocessableEntity, "%s is a template; name one of its machines", d.Name)
		}
		return s.adoption(st, st.revision, in.Name)
	})
}

func listSettings(r *analyze.Revision) (out api.Settings) {
	if r == nil {
		return out
	}
	for _, d := range policy.Sorted(r.Policy.Devices) {
		for _, w := range policy.Sorted(d.Workloads) {
			for _, s := range w.Settings {
				if s.Pos != nil {
					out.Settings = append(out.Settings, *s)
				}
			}
		}
	}
	for _, s := range r.Policy.Stored {
		out.Settings = append(out.Settings, *s)
	}
	return out
}

// changeSettings returns the revision that follows from a change of settings.
func changeSettings(r *analyze.Revision, c api.SettingsChange) (next *analyze.Revision, err error) {
	switch {
	case r == nil:
		return nil, errNoPolicy
	case c.Unset == (len(c.Set) > 0) || !c.Unset && (c.Kind == "" || c.References != nil):
		err = errors.New("a change of settings has either kind and set, or unset; give one of the two")
	case c.Unset:
		next, err = r.Unset(c.Device, c.Module, c.Kind, c.References)
	default:
		var w *policy.Workload
		if w, err = r.Policy.Workload(c.Device, c.Module); err == nil {
			next, err = r.Set(w, c.Kind, c.Set)
		}
	}
	if problems, ok := errors.AsType[policy.Problems](err); ok {
		return nil, refuse(http.StatusUnprocessableEntity, "the change to the settings of module %s on %s is refused, since the policy needs them as they are:\n%v", c.Module, c.Device, problems)
	} else if err != nil {
		return nil, refuse(http.StatusUnprocessableEntity, "%v", err)
	}
	return next, nil
}

// reportDelay is how long an agent may take to report that a program has let go of a port.
const reportDelay = 2 * time.Second

// vacancy checks the ports that a revision gives to modules against what holds them on the machines.
// made picks the moves that are being made now: only those are refused.
func (s *server) vacancy(ctx context.Context, base, next *analyze.Revision, made func(*policy.Setting) bool) (refusals, warnings policy.Problems) {
	// An operator who has just stopped the old service must not be told that it is in the way.
	ctx, cancel := context.WithTimeout(ctx, reportDelay)
	defer cancel()
	for {
		st := s.current.Load()
		refusals, warnings = nil, nil
		for name, c := range st.contacts {
			r, w := analyze.Occupied(base, next, name, c.report.Survey.Holders(), made)
			refusals, warnings = append(refusals, r...), append(warnings, w...)
		}
		if refusals == nil || ctx.Err() != nil {
			return refusals.Sorted(), warnings.Sorted()
		}
		select {
		case <-st.superseded:
		case <-ctx.Done():
		}
	}
}

// adoption says what a machine would close if it enforced a revision.
func (s *server) adoption(st *state, r *analyze.Revision, machine string) (out api.Adoption, err error) {
	d, heard := r.Policy.Match(machine), st.contacts[machine]
	out = api.Adoption{
		Device: machine, Mode: api.ModeOf(d), Reported: heard.session != 0, Counted: heard.report.WouldDropTotal,
		Firewalls: heard.report.Survey.Firewalls, Omitted: heard.report.Survey.Omitted,
	}
	now := analyze.Situation{Members: s.groups.Groups().Members(), Addresses: st.fleet.Devices[machine].Addresses()}
	out.Adoption, err = r.Adoption(d, now, heard.report.Survey.Holders(), heard.report.WouldDrop)
	return out, err
}

// describeWorkloads adds to a plan what becomes of stored settings, and of the machines that begin to enforce.
func (s *server) describeWorkloads(plan *api.Plan, t transition) {
	before, after := t.before.revision, t.after.revision
	plan.Degraded = analyze.Degradations(after.Policy.Stored)
	if before == nil {
		return
	}
	for _, old := range before.Policy.Stored {
		if !slices.ContainsFunc(after.Policy.Stored, func(s *policy.Setting) bool { return s.SettingKey == old.SettingKey }) {
			plan.Unset = append(plan.Unset, *old)
		}
	}
	for _, name := range t.before.fleet.Names() {
		was, now := before.Policy.Match(name), after.Policy.Match(name)
		if was == nil || now == nil || !was.Adopted || now.Adopted || !t.before.fleet.Devices[name].Enrolled {
			continue
		}
		if a, err := s.adoption(t.before, after, name); err != nil {
			plan.Warnings = append(plan.Warnings, policy.NewProblem(now.Pos, err.Error()))
		} else {
			plan.Adoptions = append(plan.Adoptions, a)
		}
	}
}
