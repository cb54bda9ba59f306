package agent

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"sluice/internal/api"
)

// backoff spaces out retries, with jitter so that a fleet does not return all at once.
type backoff struct{ failures int }

func (b *backoff) next() time.Duration {
	ceiling := min(200*time.Millisecond<<min(b.failures, 6), 8*time.Second)
	b.failures++
	return ceiling/2 + rand.N(ceiling/2) // Jitter needs no secrecy.
}

// wait returns false if the context ended first.
func (b *backoff) wait(ctx context.Context) bool {
	select {
	case <-time.After(b.next()):
		return true
	case <-ctx.Done():
		return false
	}
}

// signal wakes one waiter. Signals that nobody has taken yet count as one.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// wait returns false if the context ended first.
func (s signal) wait(ctx context.Context) bool {
	select {
	case <-s:
		return true
	case <-ctx.Done():
		return false
	}
}

// link is the agent's connection to the server. It keeps the latest of what goes either way, so
// neither side ever waits for the other.
type link struct {
	client  *api.Client
	servers []string
	sets    *fedSets
	log     *slog.Logger
	// handed is raised when there is a new handout, and reported when there is a new report.
	handed, reported signal
	// turnedAway is raised when the server does not know the agent's credential.
	turnedAway signal
	guard      *guard
	connected  atomic.Bool
	// failure is why the last session ended.
	failure atomic.Pointer[error]

	mu      sync.Mutex
	handout *api.Handout
	report  api.Report
}

func (l *link) latest() (*api.Handout, api.Report) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.handout, l.report
}

func (l *link) update(change func(*api.Report)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before := l.report
	if change(&l.report); !before.Equal(l.report) {
		l.reported.raise()
	}
}

// run stays connected until the context ends.
func (l *link) run(ctx context.Context) {
	retry, lastFailure := new(backoff), ""
	for {
		start := time.Now()
		err := l.session(ctx, func() {
			l.log.Info("connected to the server")
			lastFailure = ""
			l.connected.Store(true)
			l.handed.raise() // A program that was waiting for contact can be decided now.
		})
		l.failure.Store(&err)
		l.connected.Store(false)
		if ctx.Err() != nil {
			return
		}
		l.client.Close()
		if statusOf(err) == http.StatusUnauthorized {
			l.turnedAway.raise()
		}
		if time.Since(start) > 10*time.Second {
			retry = new(backoff)
		}
		if err.Error() != lastFailure {
			lastFailure = err.Error()
			l.log.Warn("no contact with the server; the rules stay in force", "error", err)
		}
		if !retry.wait(ctx) {
			return
		}
	}
}

// session follows both feeds and sends reports, until any of the three fails.
func (l *link) session(ctx context.Context, connected func()) error {
	work, ctx := errgroup.WithContext(ctx)
	_, hello := l.latest()
	opened := func() {
		connected()
		work.Go(func() error {
			holdings := l.sets.holdings()
			holdings.Blocks = l.guard.heldBlocks()
			return api.Follow(ctx, l.client, api.SetsRoute, holdings, func() {}, func(m api.SetUpdates) error {
				if m.Blocks != nil {
					l.guard.setBlocks(*m.Blocks)
				}
				return l.sets.update(m)
			})
		})
		work.Go(func() error { return l.sendReports(ctx, hello) })
		work.Go(func() error { return l.sendActivity(ctx) })
	}
	work.Go(func() error {
		return api.Follow(ctx, l.client, api.ProgramsRoute, hello, opened, func(h api.Handout) error {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.handout = &h
			l.handed.raise()
			return nil
		})
	})
	return work.Wait()
}

func (l *link) sendReports(ctx context.Context, sent api.Report) error {
	for {
		if _, report := l.latest(); !report.Equal(sent) {
			if _, err := api.Call[api.Nothing](ctx, l.client, http.MethodPost, api.ReportRoute, report); err != nil {
				return err
			}
			sent = report
		}
		if !l.reported.wait(ctx) {
			return ctx.Err()
		}
	}
}

// sendActivity never ends a session: rules matter more than what they have seen.
func (l *link) sendActivity(ctx context.Context) error {
	const rest = 500 * time.Millisecond
	var sent *api.Counters
	for retry := new(backoff); ; {
		activity, wait := l.guard.packets.take(), rest
		if counters := l.guard.packets.tally.latest(); counters != sent {
			activity.Counters = counters
		}
		if activity.Counters != nil || activity.Lost+len(activity.Packets) > 0 {
			if _, err := api.Call[api.Nothing](ctx, l.client, http.MethodPost, api.ActivityRoute, activity); err != nil {
				l.guard.packets.lose(activity.Lost + len(activity.Packets))
				wait += retry.next()
			} else {
				sent, retry = cmp.Or(activity.Counters, sent), new(backoff)
			}
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return nil
		}
	}
}

// statusOf returns the HTTP status of a refusal, or zero for any other error.
func statusOf(err error) int {
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		return refusal.Status
	}
	return 0
}

// learn adds addresses of the server. Only the agent's own goroutine calls it, and reachable.
func (l *link) learn(server string) {
	if !slices.Contains(l.servers, server) {
		l.servers = append(l.servers, server)
		l.client.Learn(server)
	}
}

// reachable checks over a new connection, since an open one would outlive a rule that shuts the server out.
// The machine may be cut off for as long as this takes, so it does not try its addresses one by one.
func (l *link) reachable(ctx context.Context) error {
	const headStart = 200 * time.Millisecond
	ctx, reached := context.WithCancelCause(ctx)
	defer reached(nil)
	done := errors.New("reached")
	failures := make([]error, len(l.servers))
	var dialling sync.WaitGroup
	for i, server := range l.servers {
		dialling.Go(func() {
			select {
			case <-time.After(time.Duration(min(i, 1)) * headStart):
			case <-ctx.Done():
			}
			for range 2 {
				if failures[i] = l.client.Probe(ctx, server); failures[i] == nil {
					reached(done)
					return
				}
			}
		})
	}
	if dialling.Wait(); errors.Is(context.Cause(ctx), done) {
		return nil
	}
	return errors.Join(append(failures, ctx.Err())...)
}
