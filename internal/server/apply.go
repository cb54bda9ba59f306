package server

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"sync"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/compile"
	"sluice/internal/flowset"
	"sluice/internal/live"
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
	if err != nil {
		return api.Export{}, err
	}
	stored, err := s.storedSettings(ctx, revision)
	return api.Export{Revision: revision, Files: files, Settings: stored.Settings}, err
}

// candidate is a revision that has passed the gate. It took the settings of base, and so can only follow that.
type candidate struct {
	*analyze.Revision
	base     *analyze.Revision
	warnings policy.Problems
	// vouched says that an operator has given the whole policy. Only that may replace programs which this
	// server never issued: a change that builds on a restored revision would take the fleet back.
	vouched bool
}

// check puts a proposal through the gate. With files, a rollback only brings its settings back.
func (s *server) check(ctx context.Context, p api.Proposal) (c candidate, err error) {
	c.base, c.vouched = s.current.Load().revision, p.Settings == nil
	made := func(move *policy.Setting) bool { return move.Pos != nil }
	switch {
	case p.Settings != nil && (p.Rollback != 0 || p.Files != nil):
		err = refuse(http.StatusUnprocessableEntity, "a change of settings is a revision of its own; send it without files and rollback")
	case p.Settings != nil:
		c.Revision, err = changeSettings(c.base, *p.Settings)
		made = func(*policy.Setting) bool { return !p.Settings.Unset }
	case p.Rollback != 0:
		var old api.Export
		if old, err = s.export(ctx, p.Rollback); err != nil {
			return c, err
		}
		if p.Files != nil {
			old.Files = p.Files
		}
		c.Revision, err = analyze.Revise(c.base, old.Files, old.Settings, s.reach.addresses)
		made = func(*policy.Setting) bool { return false } // One machine's port must not keep the fleet from going back.
	default:
		c.Revision, err = analyze.Succeed(c.base, p.Files, s.reach.addresses)
	}
	if err != nil {
		return c, err
	}
	var refusals policy.Problems
	switch refusals, c.warnings = s.vacancy(ctx, c.base, c.Revision, made); {
	case refusals == nil:
		return c, nil
	case p.Settings != nil:
		return c, refuse(http.StatusUnprocessableEntity, "%s; %s", refusals[0].Message, refusals[0].Remedy)
	}
	return c, refusals
}

// revise makes a revision the fleet's newest, unless it is the same as that.
func revise(fleet *rollout.Fleet, current *analyze.Revision, next candidate) (changed bool) {
	if next.vouched {
		fleet.Overrule()
	}
	if current != nil && current.Same(next.Revision) {
		return false
	}
	var moves []compile.Move
	if current != nil {
		moves = compile.Moves(current.Policy, next.Policy)
	}
	fleet.Revise(fleet.Revision+1, goals(next.Revision, fleet), moves)
	return true
}

func (s *server) plan(ctx context.Context, p api.Proposal) (api.Plan, error) {
	next, err := s.checkBeside(ctx, p)
	if err != nil {
		return api.Plan{}, err
	}
	before := s.current.Load()
	review := beginReview(before, next)
	after := &state{revision: next.Revision, fleet: before.fleet.Clone(), contacts: before.contacts}
	revise(after.fleet, before.revision, next)
	after.fleet.Advance(rollout.NewPlanner(flowset.DefaultBudget))
	return s.describe(transition{before, after}, review), nil
}

func (s *server) apply(ctx context.Context, p api.Proposal) (api.Plan, error) {
	for {
		next, err := s.checkBeside(ctx, p)
		if err != nil {
			return api.Plan{}, err
		}
		groups, failed := s.groups.Prepare(ctx, next.Policy.LiveSpecs(), false, p.AcceptGroups)
		if failed != nil {
			return api.Plan{}, next.Unresolved(failed)
		}
		switch t, err := s.adoptBeside(ctx, p, next, groups); {
		case err == nil:
			// The closings are on their way already: putting the change into words delays nothing.
			return s.describe(t, beginReview(t.before, next)), nil
		case !errors.Is(err, errOvertaken) || ctx.Err() != nil:
			return api.Plan{}, err
		}
	}
}

// errOvertaken says that a candidate has to be checked again.
var errOvertaken = refuse(http.StatusConflict, "another revision was stored meanwhile; try again")

// adopt stores a candidate with its live groups, and starts its rollout.
func (s *server) adopt(ctx context.Context, p api.Proposal, next candidate, groups map[string]live.Group) (transition, error) {
	return s.commit(ctx, func(d *draft) error {
		if p.IfRevision != nil && *p.IfRevision != d.fleet.Revision {
			return refuse(http.StatusConflict, "the newest revision is %d, not %d, so someone else has applied a policy; plan again", d.fleet.Revision, *p.IfRevision)
		}
		if d.revision != next.base {
			return errOvertaken
		}
		d.ledger.Unvouched = d.ledger.Unvouched && !next.vouched
		if d.advance, d.groups = true, groups; !revise(d.fleet, d.revision, next) {
			d.retryFailed()
			return nil
		}
		e := api.Event{Author: caller(ctx), Action: api.Applied, Message: p.Message}
		if p.Rollback != 0 {
			e.Action, e.Subject = api.RolledBack, strconv.Itoa(p.Rollback)
		} else if p.Settings != nil {
			e.Action, e.Subject = api.Set, p.Settings.String()
		}
		d.revision, d.events = next.Revision, []api.Event{e}
		d.writes = append(d.writes, func(tx *store.Tx) { putRevision(tx, d.fleet.Revision, next.Revision) })
		return nil
	})
}

// retryFailed has each device try once more the program that it has refused.
func (d *draft) retryFailed() {
	for name, device := range d.fleet.Devices {
		if latest, ok := device.Latest(); ok && d.contacts[name].report.Failed == latest.Serial {
			d.fleet.Retry(name)
		}
	}
}

// review waits for the parts of a plan that need no rollout, and so are worked out side by side.
type review func() (analyze.Diff, policy.Problems)

func beginReview(before *state, next candidate) review {
	// A template is as good as enrolled: its machines are where its addresses are, or there is nothing there to guard.
	enrolled := func(name string) bool { return before.fleet.Devices[name].Enrolled || policy.IsTemplateName(name) }
	diff := begin(func() analyze.Diff { return analyze.Compare(before.revision, next.Revision) })
	warnings := begin(next.Warnings)
	unguarded := begin(func() policy.Problems { return analyze.Unguarded(before.revision, next.Revision, enrolled) })
	return func() (analyze.Diff, policy.Problems) {
		return diff(), slices.Concat(next.warnings, warnings(), unguarded())
	}
}

// begin starts some work, and returns a function that waits for its result. A panic is passed to
// that function's caller, so that it ends one request and not the server.
func begin[T any](work func() T) func() T {
	result := sync.OnceValue(work)
	go func() {
		defer func() { _ = recover() }()
		result()
	}()
	return result
}

func (s *server) describe(t transition, review review) api.Plan {
	before, after := t.before.fleet, t.after.fleet
	plan := api.Plan{Base: before.Revision, Revision: after.Revision, Staged: after.Holding(), Waived: after.Waived(), Held: t.after.heldFlows()}
	plan.Diff, plan.Warnings = review()
	s.describeWorkloads(&plan, t)
	for _, group := range plan.Groups {
		if g := t.after.revision.Policy.Groups[group]; g.Live() && len(plan.Opened)+len(plan.Closed) > 0 {
			remedy := "to stage it, give the group a new name"
			if g.Spec.Type == live.Devices {
				remedy = "change the devices and the rules in two applies"
			}
			plan.Warnings = append(plan.Warnings, policy.Problem{
				Pos:     g.Pos,
				Message: "the members of live group " + group + " change along with rules and are not staged, so for a moment the old rules may meet the new members, or the reverse",
				Remedy:  remedy,
			})
		}
	}
	first, second := api.PlanPhase{Name: "apply", Generation: after.Generation, Devices: after.WaitingFor()}, api.PlanPhase{Name: "open", Generation: after.Generation + 1}
	for _, name := range after.Names() {
		d := after.Devices[name]
		if plan.Coarse = plan.Coarse || d.Coarse; d.HeldFor != nil {
			second.Devices = append(second.Devices, name)
		}
		if d.Target == nil && before.Devices[name].Target != nil {
			plan.Warnings = append(plan.Warnings, policy.Problem{
				Pos:     t.before.revision.Policy.Match(name).Pos,
				Message: "the enrolled device " + name + " leaves the policy: it keeps its last rules, gets no changes, and no rollout waits for it",
				Remedy:  "keep it in the policy for as long as it carries traffic",
			})
		}
	}
	plan.Offline = slices.DeleteFunc(slices.Clone(first.Devices), func(name string) bool { return after.Devices[name].Online })
	second.WaitsFor = after.HeldFor(second.Devices...)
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
		mayHaveFound := func(name string) bool {
			return st.contacts[name].session == 0 || len(st.contacts[name].report.Survey.Firewalls) > 0
		}
		for _, change := range st.revision.Held(holding, mayHaveFound) {
			st.held = append(st.held, api.Held{Change: change, WaitingFor: st.fleet.HeldFor(change.Devices...)})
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
	if d := r.Policy.Match(name); d != nil {
		return d, nil
	}
	d, err := r.Policy.Device(name)
	if err != nil {
		return nil, refuse(http.StatusNotFound, "%v", err)
	}
	return d, nil
}
