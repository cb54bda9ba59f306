package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/compile"
	"sluice/internal/flowset"
	"sluice/internal/live"
	"sluice/internal/rollout"
	"sluice/internal/store"
)

// state is everything about the fleet at one moment. It is immutable once published.
type state struct {
	// revision is nil until the first policy is applied.
	revision *analyze.Revision
	fleet    *rollout.Fleet
	contacts map[string]contact
	ledger   ledger
	// began is when the term did.
	began time.Time

	// unsettled is when the fleet ceased to be converged, or zero while it is. Like waits, it counts from this term's start at most.
	unsettled time.Time
	waits     map[string]wait

	// steps is the rollout of the newest revision so far, and stepsBefore how many came before it.
	steps       []api.Step
	stepsBefore int
	phases      map[string]rollout.Phase

	// superseded is closed once there is a later state.
	superseded chan struct{}
	heldOnce   sync.Once
	held       []api.Held
	// heldFor caches fleet.HeldFor, by the first name of each list that devices share.
	heldFor sync.Map
}

// contact is what the server has heard from a device since it started. None of it is stored.
type contact struct {
	// session tells the device's current program feed from earlier ones.
	session uint64
	seen    time.Time
	report  api.Report
	// credential is the hash that the device enrolled with, if that was in this term.
	credential string
}

// wait says since when a device has had a program to confirm, and has been holding openings back.
type wait struct{ behind, holding time.Time }

// draft is the next state while it is being made.
type draft struct {
	revision *analyze.Revision
	fleet    *rollout.Fleet
	contacts map[string]contact
	ledger   ledger
	// advance asks for holds to be recomputed and programs to be handed out.
	advance bool
	// groups, if not nil, are the live groups that are new or have changed.
	groups map[string]live.Group
	// events go into the history, and writes do the rest of the storing.
	events []api.Event
	writes []func(*store.Tx)
	// invitations and joined have the joins of this draft, which the database cannot know of yet:
	// the invitations that they used, and the name for each credential, all by hash.
	invitations map[string]store.Invitation
	joined      map[string]string
}

// transition is a change that has been stored.
type transition struct{ before, after *state }

// commit applies a change, stores the result, and only then lets anyone see it.
func (s *server) commit(ctx context.Context, change func(*draft) error) (transition, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	before, start := s.current.Load(), time.Now()
	if s.term.Context().Err() != nil {
		return transition{}, store.ErrDeposed
	}
	d := &draft{revision: before.revision, fleet: before.fleet.Clone(), contacts: maps.Clone(before.contacts), ledger: before.ledger}
	if err := change(d); err != nil {
		return transition{}, err
	}
	d.regroup(before, s.groups.Groups().ByName)
	if d.advance {
		if s.planner == nil || d.revision != before.revision { // Its caches would keep old revisions alive.
			s.planner = rollout.NewPlanner(flowset.DefaultBudget)
		}
		if d.fleet.Advance(s.planner); !d.fleet.Holding() {
			s.planner = nil
		}
	}

	// A client that gives up must not leave a change half decided.
	if err := s.save(context.WithoutCancel(ctx), before, d); err != nil {
		s.metrics.failedCommits.Inc()
		s.log.Error("a change could not be stored", "error", err)
		if errors.Is(err, store.ErrUnsure) {
			return transition{}, fmt.Errorf(`%w; see "sluice history" for whether it was made`, err)
		}
		return transition{}, fmt.Errorf("the change could not be stored, and was not made: %w", err)
	}
	after := &state{revision: d.revision, fleet: d.fleet, contacts: d.contacts, ledger: d.ledger, began: before.began, superseded: make(chan struct{})}
	after.noteSteps(before)
	after.noteWaits(before, start)
	s.current.Store(after)
	close(before.superseded)
	s.bells.ring(transition{before, after})
	s.metrics.committed(transition{before, after}, time.Since(start))
	for _, e := range d.events {
		s.log.Info(string(e.Action), "by", e.Author, "subject", e.Subject, "revision", after.fleet.Revision)
	}
	if after.fleet.Generation != before.fleet.Generation {
		s.log.Info("issued", "revision", after.fleet.Revision, "generation", after.fleet.Generation, "holding", after.fleet.Holding())
	}
	return transition{before, after}, nil
}

func (s *server) save(ctx context.Context, before *state, d *draft) error {
	write := func(more func(*store.Tx)) error {
		return s.store.Write(ctx, func(tx *store.Tx) {
			tx.PutFleet(before.fleet, d.fleet)
			d.ledger.put(tx, before.ledger)
			for _, e := range d.events {
				e.Time, e.Revision, e.Generation = time.Now().UTC(), d.fleet.Revision, d.fleet.Generation
				tx.Record(e)
			}
			for _, w := range append(d.writes, more) {
				w(tx)
			}
		})
	}

	// A group that has left the policy lives on for as long as a device may be running a program that names it.
	stored := s.groups.Groups().ByName
	inUse := sync.OnceValue(func() map[string]bool {
		names := map[string]bool{}
		for _, p := range d.fleet.Programs() {
			for _, name := range p.LiveGroups() {
				names[name] = true
			}
		}
		return names
	})
	retain := func(name string) bool {
		g := d.revision.Policy.Groups[name]
		return g != nil && g.Live() || inUse()[name]
	}
	if d.groups == nil && !slices.ContainsFunc(slices.Collect(maps.Keys(stored)), func(name string) bool { return !retain(name) }) {
		return write(func(*store.Tx) {})
	}
	return s.groups.Adopt(d.groups, retain, func(groups map[string]live.Group) error {
		return write(func(tx *store.Tx) { tx.PutGroups(stored, groups) })
	})
}

// maxSteps bounds the memory of a rollout that never ends, with devices that come and go.
const maxSteps = 1000

// noteSteps records the devices that have entered another phase.
func (st *state) noteSteps(before *state) {
	st.phases, st.steps, st.stepsBefore = st.fleet.Phases(), slices.Clip(before.steps), before.stepsBefore
	revised := st.fleet.Revision != before.fleet.Revision
	if revised || len(st.steps) > maxSteps {
		st.steps, st.stepsBefore = nil, st.stepsBefore+len(st.steps)
	}
	entered := map[rollout.Phase][]string{}
	for name, phase := range st.phases {
		if phase != before.phases[name] || revised && phase != rollout.Converged {
			entered[phase] = append(entered[phase], name)
		}
	}
	for _, phase := range []rollout.Phase{rollout.Applying, rollout.Closing, rollout.Holding, rollout.Opening, rollout.Converged} {
		if names := entered[phase]; names != nil {
			slices.Sort(names)
			st.steps = append(st.steps, api.Step{Generation: st.fleet.Generation, Phase: phase, Devices: names})
		}
	}
}

func (st *state) noteWaits(before *state, now time.Time) {
	since := func(waiting bool, was time.Time) time.Time {
		if !waiting {
			return time.Time{}
		}
		return cmp.Or(was, now)
	}
	st.unsettled, st.waits = since(!st.fleet.Converged(), before.unsettled), map[string]wait{}
	for name, phase := range st.phases {
		if phase != rollout.Converged && phase != rollout.Unenrolled && phase != rollout.Unmanaged {
			was := before.waits[name]
			st.waits[name] = wait{since(phase != rollout.Holding, was.behind), since(st.fleet.Devices[name].HeldFor != nil, was.holding)}
		}
	}
}

// compiled returns a device's program in the newest revision, or nil.
func (st *state) compiled(name string) *compile.Compiled {
	if d := match(st.revision, name); d != nil {
		return st.revision.Devices[d.Name]
	}
	return nil
}
