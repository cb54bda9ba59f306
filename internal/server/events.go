package server

import (
	"context"
	"time"
)

// settleTime is how long confirmations are gathered while others are still to come. On a healthy
// fleet they all arrive within it, so holds are lifted in one generation and not one by one.
const settleTime = time.Second

const (
	stormEvents  = 8
	maxGathering = 200 * time.Millisecond
)

// event is something that an agent reported. done gets the result of storing it.
type event struct {
	apply func(*draft)
	done  chan error
	// from is set in place of done if nobody waits. The event is then tried until it is stored, or that device has a later one.
	from string
}

// submit commits an event along with any others that are waiting.
func (s *server) submit(ctx context.Context, apply func(*draft)) error {
	ctx, release := s.term.Bound(ctx)
	defer release()
	e := event{apply: apply, done: make(chan error, 1)}
	if err := s.enqueue(ctx, e); err != nil {
		return err
	}
	select {
	case err := <-e.done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *server) enqueue(ctx context.Context, e event) error {
	select {
	case s.events <- e:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// storming reports whether events come faster than they can be committed one by one.
func (s *server) storming() bool { return len(s.events) >= stormEvents }

// unstored returns the events of a failed batch that nobody will send again.
func unstored(batch []event) (again []event) {
	last := map[string]int{}
	for i, e := range batch {
		last[e.from] = i
	}
	for i, e := range batch {
		if e.done == nil && last[e.from] == i {
			again = append(again, e)
		}
	}
	return again
}

func (s *server) takeEvents(ctx context.Context) {
	var settled <-chan time.Time
	var batch []event
	for {
		due := false
		select {
		case <-ctx.Done():
			return
		case <-settled:
			due = true
		case e := <-s.events:
			for batch = append(batch, e); len(s.events) > 0; {
				batch = append(batch, <-s.events)
			}
		}
		start := time.Now()
		_, err := s.commit(ctx, func(d *draft) error {
			for _, e := range batch {
				e.apply(d)
			}
			d.advance = d.advance || due || !d.fleet.Awaited()
			due = d.advance
			return nil
		})
		switch {
		case due && err == nil:
			settled = nil
		case due || settled == nil:
			settled = time.After(settleTime)
		}
		for _, e := range batch {
			if e.done != nil {
				e.done <- err
			}
		}
		if err == nil {
			batch = nil
		}
		batch = unstored(batch)
		// A commit costs as much for a few events as for thousands, so in a storm they are left to gather.
		if s.storming() {
			sleep(ctx, min(3*time.Since(start), maxGathering))
		}
	}
}
