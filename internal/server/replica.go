package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sluice/internal/pki"
	"sluice/internal/resolve"
	"sluice/internal/store"
)

const (
	// beatInterval is how often the issuer renews its lease, and watchInterval how often the others look at it.
	beatInterval  = time.Second
	watchInterval = 250 * time.Millisecond
	// leaseTime is how long a lease may stand still before another replica takes over.
	leaseTime = 5 * time.Second
	// handoverPatience is how long a request waits for there to be an issuer.
	handoverPatience = 2 * leaseTime
	// registerInterval is how often a replica records that it is still there.
	registerInterval = 10 * time.Minute
)

// replica is one server process. With SQLite it is the only one, and its first term is its last.
type replica struct {
	log       *slog.Logger
	store     *store.Store
	self      store.Replica
	authority pki.Authority
	// certificate is the operator's own, or nil.
	certificate *pki.Files
	sources     *resolve.Resolver
	scratch     string
	guard       *guard
	metrics     *metrics
	// own has the routes that a replica answers whoever has the term.
	own *router

	duty atomic.Pointer[duty]
	// started is closed when the replica first has a duty.
	started    chan struct{}
	startOnce  sync.Once
	registered time.Time
	// alive is when the replica last saw the issuer's lease move, or moved it.
	alive atomic.Pointer[time.Time]
}

// duty is how a replica answers requests during one term.
type duty struct {
	// serve returns false if it could not so much as begin.
	serve func(http.ResponseWriter, *http.Request) bool
	// server is nil unless this replica is the issuer.
	server *server
}

func (r *replica) open(ctx context.Context) (_ *tls.Config, err error) {
	if r.authority, err = r.store.Authority(ctx); err != nil {
		return nil, err
	}
	r.metrics = newMetrics(r)
	r.guard = newGuard(r.store, r.authority, r.metrics)
	r.guard.vouches = func(c store.Credential) bool {
		s := r.issuing()
		return s != nil && s.current.Load().contacts[c.Name].credential == c.Hash
	}
	r.own = r.routes()
	return r.authority.ServerConfig(hostsOf(r.self.Servers), r.certificate)
}

func (r *replica) take(d *duty) {
	r.duty.Store(d)
	r.startOnce.Do(func() { close(r.started) })
}

func (r *replica) noteAlive() { r.alive.Store(new(time.Now())) }

// ready reports whether requests can be expected to succeed.
func (r *replica) ready() bool {
	alive := r.alive.Load()
	return r.duty.Load() != nil && (!r.store.Shared() || alive != nil && time.Since(*alive) < leaseTime/2)
}

var errNoIssuer = refuse(http.StatusServiceUnavailable, "no replica is issuing programs just now, so nothing was done; check that they can reach the database and each other")

func (r *replica) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	if r.own.has(req) {
		r.own.ServeHTTP(w, req)
		return
	}
	for start := time.Now(); time.Since(start) < handoverPatience; {
		if d := r.duty.Load(); d != nil && d.serve(w, req) {
			return
		}
		if !sleep(req.Context(), watchInterval/2) {
			break
		}
	}
	fail(w, errNoIssuer)
}

// sleep returns false if the context ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// replicas returns all that agents may be using.
func (r *replica) replicas(ctx context.Context) ([]store.Replica, error) {
	if !r.store.Shared() {
		return []store.Replica{r.self}, nil
	}
	return r.store.Replicas(ctx)
}

// look reads the lease and the replicas, and sees to it that this one is among them.
func (r *replica) look(ctx context.Context) (lease store.Lease, replicas []store.Replica, err error) {
	ctx, cancel := context.WithTimeout(ctx, leaseTime)
	defer cancel()
	if r.store.Shared() && time.Since(r.registered) > registerInterval {
		if err := r.store.Write(ctx, func(tx *store.Tx) { tx.Register(r.self) }); err != nil {
			return lease, nil, err
		}
		r.registered = time.Now()
	}
	if lease, err = r.store.Lease(ctx); err == nil {
		replicas, err = r.replicas(ctx)
	}
	if err == nil && !slices.ContainsFunc(replicas, func(other store.Replica) bool { return other.Name() == r.self.Name() }) {
		r.registered, err = time.Time{}, errors.New("it has no record of this replica")
	}
	return lease, replicas, err
}

// run takes turns at standing by and issuing, until the context ends.
func (r *replica) run(ctx context.Context) error {
	for last := ""; ; {
		term, replicas, err := r.standBy(ctx, last)
		if err == nil {
			last, err = term.ID, r.issue(term, replicas)
		}
		if r.store.Shared() && term != nil && !errors.Is(err, errReplicasChanged) {
			limit, cancel := context.WithTimeout(context.WithoutCancel(ctx), beatInterval)
			_ = term.Resign(limit) // Otherwise the lease lapses.
			cancel()
		}
		switch {
		case ctx.Err() != nil:
			return nil //nolint:nilerr // Being told to stop is no failure.
		case !r.store.Shared():
			return err
		case errors.Is(err, errReplicasChanged):
			r.log.Info("the replicas have changed, and every device will be told")
		default:
			r.log.Warn("no longer issuing", "reason", err)
			sleep(ctx, beatInterval) // Another replica may do better.
		}
	}
}

// standBy relays to the issuer for as long as there is one, and then claims the next term.
// last is this replica's own last term, if it has had one.
func (r *replica) standBy(ctx context.Context, last string) (*store.Term, []store.Replica, error) {
	var seen store.Lease
	var since time.Time
	var relaying []string
	stop := func() {}
	defer func() { stop() }()
	for failure := ""; ctx.Err() == nil; sleep(ctx, watchInterval) {
		lease, replicas, err := r.look(ctx)
		if err == nil && last == "" {
			// A lease in this replica's name is from the process before it, which has given up the port.
			if last = "none"; slices.Equal(lease.Peer, r.self.Peer) {
				last = lease.Term
			}
		}
		if moved := lease.Term != seen.Term || lease.Beat != seen.Beat; err != nil || moved {
			// Time in which the database could not be asked does not count against the issuer.
			if since = time.Now(); err == nil {
				seen = lease
				r.noteAlive()
			}
		}
		switch {
		case err != nil:
		case !r.store.Shared() || lease.Term == "" || lease.Term == last || time.Since(since) > leaseTime:
			stop()
			relaying, stop = nil, func() {}
			holder := store.Holder{Peer: r.self.Peer}
			for _, other := range replicas {
				holder.Knows = append(holder.Knows, other.Name())
			}
			var term *store.Term
			if term, err = r.store.Claim(ctx, lease, holder); err == nil {
				return term, replicas, nil
			}
		case !slices.Equal(lease.Peer, relaying) && slices.Contains(lease.Knows, r.self.Name()):
			stop()
			relaying, stop = lease.Peer, r.relayTo(ctx, lease.Peer)
		}
		switch {
		case err == nil || errors.Is(err, store.ErrDeposed):
			failure = ""
		case !r.store.Shared():
			return nil, nil, err
		case err.Error() != failure && ctx.Err() == nil:
			failure = err.Error()
			r.log.Warn("the database cannot be used; trying again", "error", err)
		}
	}
	return nil, nil, ctx.Err()
}

// errReplicasChanged ends a term so that the next compiles every program with the new addresses.
var errReplicasChanged = errors.New("the replicas have changed")

// issue runs a server for one term, and returns why that ended.
func (r *replica) issue(term *store.Term, replicas []store.Replica) error {
	s := &server{
		log: r.log, term: term, store: term.Store, authority: r.authority, reach: reachOf(r.self, replicas),
		guard: r.guard, metrics: r.metrics, activity: newActivity(), scratch: r.scratch, events: make(chan event, 16384),
	}
	ctx := term.Context()
	var work sync.WaitGroup
	if r.store.Shared() {
		work.Go(func() { r.keep(s, replicas) })
	}
	if err := s.load(ctx, r.sources); err != nil {
		term.End(err)
	} else {
		routes := s.withTerraform(s.routes())
		r.metrics.termsRun.Inc()
		r.take(&duty{server: s, serve: func(w http.ResponseWriter, req *http.Request) bool {
			ctx, release := term.Bound(req.Context())
			defer release()
			if ctx.Err() != nil {
				return false
			}
			routes.ServeHTTP(w, req.WithContext(ctx))
			return true
		}})
		r.log.Info("issuing", "revision", s.current.Load().fleet.Revision, "replicas", len(replicas))
		s.run(ctx)
		r.duty.Store(nil)
	}
	work.Wait()
	return context.Cause(ctx)
}

// keep renews the lease, and ends the term when it can no longer be counted on.
func (r *replica) keep(s *server, replicas []store.Replica) {
	ctx, renewed := s.term.Context(), time.Now()
	for r.noteAlive(); sleep(ctx, beatInterval); {
		limit, cancel := context.WithTimeout(ctx, leaseTime/2)
		err := s.term.Renew(limit)
		cancel()
		if err != nil {
			if time.Since(renewed) > leaseTime {
				s.term.End(fmt.Errorf("the lease could not be renewed: %w", err))
			}
			continue
		}
		renewed = time.Now()
		r.noteAlive()
		// A change that is being stored is left to finish; the next beat is soon enough.
		if _, now, err := r.look(ctx); err == nil && !reflect.DeepEqual(now, replicas) && s.writing.TryLock() {
			s.term.End(errReplicasChanged)
			s.writing.Unlock()
		}
	}
}
