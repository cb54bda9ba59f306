// Package server stores revisions, rolls them out, and serves agents and operators.
//
// A process is a replica. One replica at a time has a term, in which it runs a server; the others relay to it.
//
// All state that matters is one immutable value. Every change goes through commit, which stores
// the next value before anyone can see it; readers and feeds only ever look at a whole one.
package server

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"sluice/internal/live"
	"sluice/internal/pki"
	"sluice/internal/resolve"
	"sluice/internal/rollout"
	"sluice/internal/store"
	"sluice/internal/terraform"
)

// server issues programs for one term. It starts from the database alone, so nothing carries over from an earlier one.
type server struct {
	log  *slog.Logger
	term *store.Term
	// store refuses every write once the term is over.
	store     *store.Store
	authority pki.Authority
	// reach is where any of the replicas can be reached.
	reach    reachability
	groups   *resolve.Keeper
	guard    *guard
	metrics  *metrics
	activity *activity
	// scratch is a directory for copies of the database.
	scratch string
	// terraform holds the objects of the Terraform API.
	terraform *terraform.Adapter

	current atomic.Pointer[state]
	// writing is held from reading the current state to publishing the next. It also guards planner.
	writing sync.Mutex
	planner *rollout.Planner
	// events carries what agents report, which is committed in batches.
	events   chan event
	sessions atomic.Uint64
	bells    bells
	encoded  encodings
	// backingUp is held while a backup is made.
	backingUp sync.Mutex
}

// load picks up where the last server left off.
func (s *server) load(ctx context.Context, sources *resolve.Resolver) error {
	groups, err := s.store.Groups(ctx)
	if err != nil {
		return err
	}
	s.groups = resolve.NewKeeper(sources, groups, func(g live.Group) error {
		return s.store.Write(ctx, func(tx *store.Tx) { tx.PutGroup(g) })
	}, s.log)

	if err := s.openTerraform(ctx); err != nil {
		return err
	}

	fleet, err := s.store.Fleet(ctx)
	if err != nil {
		return err
	}
	st := &state{fleet: fleet, contacts: map[string]contact{}, began: time.Now().UTC(), superseded: make(chan struct{})}
	if st.ledger, err = readLedger(ctx, s.store); err != nil {
		return err
	}
	if s.current.Store(st); fleet.Revision == 0 {
		return nil
	}
	revision, err := s.loadRevision(ctx, fleet.Revision)
	if err != nil {
		return err
	}
	_, err = s.commit(ctx, func(d *draft) error {
		d.revision, d.advance = revision, true
		d.fleet.Revise(fleet.Revision, goals(revision, d.fleet), nil)
		return nil
	})
	return err
}

// run does the server's own work until the context ends.
func (s *server) run(ctx context.Context) {
	var work sync.WaitGroup
	work.Go(func() { s.groups.Run(ctx) })
	work.Go(func() { s.takeEvents(ctx) })
	work.Go(func() { s.terraform.Run(ctx) })
	work.Go(func() { s.retireSilent(ctx) })
	work.Wait()
}
