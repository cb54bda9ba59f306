package server

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/compile"
	"sluice/internal/flowset"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/rollout"
	"sluice/internal/store"
)

func (s *server) export(ctx context.Context, revision int) (api.Export, error) {
	newest := s.current.Load().fleet.Revision
	if newest == 0 {
		return api.Export{}, errNoPolicy
	}
	if revision == 0 {
		revision = newest
	}
	files, err := s.store.Revision(ctx, revision)
	if errors.Is(err, store.ErrNotFound) {
		err = refuse(http.StatusNotFound, `there is no revision %d; choose one from 1 to %d, as "sluice history" lists them`, revision, newest)
	}
	return api.Export{Revision: revision, Files: files}, err
}

// check puts a proposal through the gate.
func (s *server) check(ctx context.Context, p api.Proposal) (*analyze.Revision, error) {
	if p.Rollback != 0 {
		old, err := s.export(ctx, p.Rollback)
		if err != nil {
			return nil, err
		}
		p.Files = old.Files
	}
	return analyze.Check(p.Files, s.reach.addresses)
}

// revise makes a policy the fleet's newest revision, unless its text is that of the newest already.
func revise(fleet *rollout.Fleet, current, next *analyze.Revision) (changed bool) {
	fleet.Overrule()
	if current != nil && slices.EqualFunc(current.Files, next.Files, func(a, b policy.File) bool { return a.Text == b.Text }) {
		return false
	}
	var moves []compile.Move
	if current != nil {
		moves = compile.Moves(current.Policy, next.Policy)
	}
	fleet.Revise(fleet.Revision+1, goals(next), moves)
	return true
}

func (s *server) plan(ctx context.Context, p api.Proposal) (api.Plan, error) {
	next, err := s.check(ctx, p)
	if err != nil {
		return api.Plan{}, err
	}
	before := s.current.Load()
	after := &state{revision: next, fleet: before.fleet.Clone()}
	revise(after.fleet, before.revision, next)
	after.fleet.Advance(rollout.NewPlanner(flowset.DefaultBudget))
	return describe(transition{before, after}), nil
}

func (s *server) apply(ctx context.Context, p api.Proposal) (api.Plan, error) {
	next, err := s.check(ctx, p)
	if err != nil {
		return api.Plan{}, err
	}
	groups, failed := s.groups.Prepare(ctx, next.Policy.LiveSpecs(), false, p.AcceptGroups)
	if failed != nil {
		return api.Plan{}, next.Unresolved(failed)
	}
	t, err := s.commit(ctx, func(d *draft) error {
		if p.IfRevision != nil && *p.IfRevision != d.fleet.Revision {
			return refuse(http.StatusConflict, "the newest revision is %d, not %d, so someone else has applied a policy; plan again", d.fleet.Revision, *p.IfRevision)
		}
		if d.advance, d.groups = true, groups; !revise(d.fleet, d.revision, next) {
			d.retryFailed()
			return nil
		}
		e := api.Event{Author: caller(ctx), Action: api.Applied, Message: p.Message}
		if p.Rollback != 0 {
			e.Action, e.Subject = api.RolledBack, strconv.Itoa(p.Rollback)
		}
		d.revision, d.events = next, []api.Event{e}
		d.writes = append(d.writes, func(tx *store.Tx) { tx.AddRevision(d.fleet.Revision, next.Files) })
		return nil
	})
	if err != nil {
		return api.Plan{}, err
	}
	// The closings are on their way already: putting the change into words delays nothing.
	return describe(t), nil
}

// retryFailed has each device try once more the program that it has refused.
func (d *draft) retryFailed() {
	for name, device := range d.fleet.Devices {
		if latest, ok := device.Latest(); ok && d.contacts[name].report.Failed == latest.Serial {
			d.fleet.Retry(name)
		}
	}
}

func describe(t transition) api.Plan {
	before, after := t.before.fleet, t.after.fleet
	plan := api.Plan{
		Base: before.Revision, Revision: after.Revision, Diff: analyze.Compare(t.before.revision, t.after.revision),
		Staged: after.Holding(), Waived: after.Waived(), Held: t.after.heldFlows(),
		Warnings: slices.Concat(t.after.revision.Warnings(), analyze.Unguarded(t.before.revision, t.after.revision, func(name string) bool { return after.Devices[name].Enrolled })),
	}
	for _, group := range plan.Groups {
		if g := t.after.revision.Policy.Groups[group]; g.Live() && len(plan.Opened)+len(plan.Closed) > 0 {
			plan.Warnings = append(plan.Warnings, policy.Problem{
				Pos:     g.Pos,
				Message: "the members of live group " + group + " change along with rules and are not staged, so for a moment the old rules may meet the new members, or the reverse",
				Remedy:  "to stage it, give the group a new name",
			})
		}
	}
	first, second := api.PlanPhase{Name: "apply", Generation: after.Generation, Devices: after.WaitingFor()}, api.PlanPhase{Name: "open", Generation: after.Generation + 1}
	for _, name := range after.Names() {
		d := after.Devices[name]
		if plan.Coarse = plan.Coarse || d.Coarse; d.HeldFor != nil {
			second.Devices, second.WaitsFor = append(second.Devices, name), append(second.WaitsFor, d.HeldFor...)
		}
		if d.Target == nil && before.Devices[name].Target != nil {
			plan.Warnings = append(plan.Warnings, policy.Problem{
				Pos:     t.before.revision.Policy.Devices[name].Pos,
				Message: "the enrolled device " + name + " leaves the policy: it keeps its last rules, gets no changes, and no rollout waits for it",
				Remedy:  "keep it in the policy for as long as it carries traffic",
			})
		}
	}
	plan.Offline = slices.DeleteFunc(slices.Clone(first.Devices), func(name string) bool { return after.Devices[name].Online })
	second.WaitsFor = slices.Compact(slices.Sorted(slices.Values(second.WaitsFor)))
	switch {
	case plan.Staged:
		first.Name = "close"
		plan.Phases = []api.PlanPhase{first, second}
	case len(first.Devices) > 0 || after.Generation != before.Generation:
		plan.Phases = []api.PlanPhase{first}
	}
	return plan
}

// heldFlows says which openings are being held back.
func (st *state) heldFlows() []api.Held {
	st.heldOnce.Do(func() {
		holding := map[string]*program.Program{}
		for name, d := range st.fleet.Devices {
			if d.HeldFor != nil && !d.Coarse {
				holding[name] = d.Next
			}
		}
		if len(holding) == 0 {
			return
		}
		for _, change := range st.revision.Held(holding) {
			held := api.Held{Change: change}
			for _, name := range change.Devices {
				held.WaitingFor = append(held.WaitingFor, st.fleet.HeldFor(name)...)
			}
			held.WaitingFor = slices.Compact(slices.Sorted(slices.Values(held.WaitingFor)))
			st.held = append(st.held, held)
		}
	})
	return st.held
}

// skip stops the fleet waiting for a device.
func (s *server) skip(ctx context.Context, name string) (api.Status, error) {
	_, err := s.commit(ctx, func(d *draft) error {
		if _, err := findDevice(d.revision, name); err != nil {
			return err
		}
		if !slices.Contains(d.fleet.WaitingFor(), name) {
			return refuse(http.StatusConflict, `no rollout is waiting for %s, so there is nothing to skip; see "sluice status"`, name)
		}
		d.fleet.Skip(name)
		d.advance, d.events = true, []api.Event{{Author: caller(ctx), Action: api.Skipped, Subject: name}}
		return nil
	})
	return s.status(), err
}

func findDevice(r *analyze.Revision, name string) (*policy.Device, error) {
	if r == nil {
		return nil, errNoPolicy
	}
	d, err := r.Policy.Device(name)
	if err != nil {
		return nil, refuse(http.StatusNotFound, "%v", err)
	}
	return d, nil
}
