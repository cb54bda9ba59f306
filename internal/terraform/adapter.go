package terraform

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sluice/internal/live"
	"sluice/internal/policy"
)

// Fleet is what the adapter needs of the server.
type Fleet interface {
	// Newest returns the newest revision's number and files.
	Newest() (int, []policy.File)
	// Check is the gate. It refuses with a policy.Problems.
	Check(ctx context.Context, files []policy.File) (*policy.Policy, error)
	// Resolve returns live groups with their members, and those that have none to go by. It changes nothing.
	Resolve(ctx context.Context, specs map[string]live.Spec) (map[string]live.Group, []live.Group)
	// Group returns a live group as the fleet has it.
	Group(name string) (live.Group, bool)
	// Save makes the adapter's record durable.
	Save(ctx context.Context, record []byte) error
	// Publish stores a revision and rolls it out.
	Publish(ctx context.Context, p Publication) error
}

// Publication is a revision to be made, unless Base is no longer the newest.
type Publication struct {
	Base   int
	Files  []policy.File
	Groups map[string]live.Group
	Author string
}

// Timing says how long the adapter waits. Zero values stand for the defaults.
type Timing struct {
	// Quiet is the time without a write after which the writes are published, and MaxDelay the longest that one is held back.
	Quiet, MaxDelay time.Duration
	// Patience is the time without any progress after which a write stops waiting for another, and MaxWait the longest that it waits.
	Patience, MaxWait time.Duration
}

// Adapter holds Terraform's objects. Only the server that issues revisions has one.
type Adapter struct {
	fleet  Fleet
	log    *slog.Logger
	timing Timing

	current atomic.Pointer[state]
	lastID  atomic.Int64
	// turn is held while a write is judged and stored, and while anyone stores a revision.
	turn     sync.Mutex
	arrivals chan *write
	// revised tells of an operator's revision, which may be what a write is waiting for.
	revised chan struct{}
	lookups *lookups
}

// Open returns an adapter that goes on from the record that was last saved, or from nil.
func Open(fleet Fleet, saved []byte, timing Timing, log *slog.Logger) (*Adapter, error) {
	s, err := decodeState(saved)
	if err != nil {
		return nil, fmt.Errorf("reading the stored Terraform objects: %w", err)
	}
	a := &Adapter{fleet: fleet, log: log, lookups: newLookups(fleet), arrivals: make(chan *write, 64), revised: make(chan struct{}, 1), timing: Timing{
		Quiet: cmp.Or(timing.Quiet, 2*time.Second), MaxDelay: cmp.Or(timing.MaxDelay, 30*time.Second),
		Patience: cmp.Or(timing.Patience, 5*time.Second), MaxWait: cmp.Or(timing.MaxWait, time.Minute),
	}}
	a.current.Store(s)
	a.lastID.Store(s.lastID)
	return a, nil
}

// Run takes writes and publishes them, until the context ends. What an earlier server acknowledged
// and did not publish goes out after the first quiet.
func (a *Adapter) Run(ctx context.Context) {
	var waiting []*write
	progress := time.Now()
	// unpublished is when the oldest write that has not been published was stored, or zero.
	unpublished, publishAt := progress, progress.Add(a.timing.Quiet)
	for {
		var due []time.Time
		if !unpublished.IsZero() {
			due = append(due, publishAt)
		}
		for _, w := range waiting {
			due = append(due, a.deadline(w, progress))
		}
		var timer <-chan time.Time
		if due != nil {
			timer = time.After(time.Until(slices.MinFunc(due, time.Time.Compare)))
		}
		select {
		case <-ctx.Done():
			return
		case w := <-a.arrivals:
			waiting = append(waiting, w)
		case <-a.revised:
			retry(waiting)
		case result := <-a.lookups.finished:
			a.lookups.take(result)
			progress = time.Now()
			retry(waiting)
		case <-timer:
		}
		for len(a.arrivals) > 0 {
			waiting = append(waiting, <-a.arrivals)
		}

		before := a.current.Load()
		if waiting = a.settle(ctx, waiting); a.current.Load() != before {
			progress = time.Now()
			unpublished = cmp.Or(unpublished, progress)
			publishAt = earlier(progress.Add(a.timing.Quiet), unpublished.Add(a.timing.MaxDelay))
		}
		waiting = slices.DeleteFunc(waiting, func(w *write) bool {
			late := !time.Now().Before(a.deadline(w, progress))
			if late {
				w.giveUp()
			}
			return late
		})
		if len(waiting) == 0 {
			clear(a.lookups.results)
		}
		if !unpublished.IsZero() && !time.Now().Before(publishAt) {
			if err := a.publish(ctx); err == nil {
				unpublished = time.Time{}
			} else if ctx.Err() == nil {
				a.log.Error("Terraform's writes are stored but could not be published; trying again", "error", err)
				publishAt = time.Now().Add(a.timing.Patience)
			}
		}
	}
}

func retry(waiting []*write) {
	for _, w := range waiting {
		w.tried = nil
	}
}

func earlier(a, b time.Time) time.Time { return slices.MinFunc([]time.Time{a, b}, time.Time.Compare) }

// lookupWait is the longest that a write waits while a group is being resolved. It outlasts the time that a download gets.
const lookupWait = 10 * time.Minute

// deadline moves on while other writes are being stored: the awaited one may be in the client's queue behind them.
func (a *Adapter) deadline(w *write, progress time.Time) time.Time {
	if len(a.lookups.underWay) > 0 {
		return w.arrived.Add(lookupWait)
	}
	from := w.arrived
	if progress.After(from) {
		from = progress
	}
	return earlier(from.Add(a.timing.Patience), w.arrived.Add(a.timing.MaxWait))
}

// publish makes a revision of the stored objects, unless the newest has them.
func (a *Adapter) publish(ctx context.Context) error {
	a.turn.Lock()
	defer a.turn.Unlock()
	return a.Flush(ctx)
}

// Flush publishes without waiting for the quiet. The caller has called Hold.
func (a *Adapter) Flush(ctx context.Context) error {
	s := a.current.Load()
	base, newest := a.fleet.Newest()
	own, published := split(newest)
	text, faults := translate(s.objects, false)
	if faults != nil {
		return refusal(0, key{}, faults)
	}
	if text.file == published {
		return nil
	}
	files := join(own, text.file)
	p, err := a.fleet.Check(ctx, files)
	if err != nil {
		return err
	}
	groups, failed := a.resolve(ctx, p, s)
	if failed != nil {
		return fmt.Errorf("group %s cannot be resolved: %s", failed[0].Name, failed[0].Problem)
	}
	return a.fleet.Publish(ctx, Publication{Base: base, Files: files, Groups: groups, Author: s.author})
}

// resolve returns every live group of a policy. It asks only for those that neither the fleet nor the state has.
func (a *Adapter) resolve(ctx context.Context, p *policy.Policy, s *state) (groups map[string]live.Group, failed []live.Group) {
	specs, kept := p.LiveSpecs(), map[string]live.Group{}
	for name, g := range s.groups {
		if spec, named := specs[name]; named && g.Spec.SameMembers(spec) && !fleetHas(a.fleet, name, spec) {
			g.Spec = spec
			kept[name] = g
			delete(specs, name)
		}
	}
	groups, failed = a.fleet.Resolve(ctx, specs)
	maps.Copy(groups, kept)
	return groups, failed
}
