// Package server stores revisions, rolls them out, and serves agents and operators.
//
// All state that matters is one immutable value. Every change goes through commit, which stores
// the next value before anyone can see it; readers and feeds only ever look at a whole one.
package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/live"
	"sluice/internal/pki"
	"sluice/internal/resolve"
	"sluice/internal/rollout"
	"sluice/internal/store"
)

// Config is how a server is started.
type Config struct {
	// Dir holds the database, admin.json and downloads.
	Dir    string
	Listen string
	// Advertise lists names or addresses, with or without a port, by which agents reach the server.
	Advertise []string
	Sources   resolve.Config
	Log       *slog.Logger
}

// server is a running server.
type server struct {
	log       *slog.Logger
	store     *store.Store
	authority pki.Authority
	reach     reachability
	groups    *resolve.Keeper

	current atomic.Pointer[state]
	// writing is held from reading the current state to publishing the next. It also guards planner.
	writing sync.Mutex
	planner *rollout.Planner
	// events carries what agents report, which is committed in batches.
	events   chan event
	sessions atomic.Uint64
}

// Run serves until the context ends.
func Run(ctx context.Context, c Config) (err error) {
	lock, err := disk.Lock(c.Dir)
	if err != nil {
		return fmt.Errorf("%w; choose a directory of its own with --data", err)
	}
	defer func() { err = errors.Join(err, lock.Close()) }()
	s := &server{log: c.Log, events: make(chan event, 4096)}
	if s.store, err = store.Open(ctx, filepath.Join(c.Dir, "sluice.db")); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.store.Close()) }()

	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", c.Listen)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	defer func() { _ = listener.Close() }()
	if s.reach, err = findReachability(ctx, listener.Addr(), c.Advertise); err != nil {
		return err
	}
	if err := s.load(ctx, c); err != nil {
		return err
	}
	tlsConfig, err := s.authority.ServerConfig(s.reach.hosts())
	if err != nil {
		return err
	}
	contextFile := filepath.Join(c.Dir, "admin.json")
	if err := s.writeAdminContext(ctx, contextFile); err != nil {
		return err
	}

	work, ctx := errgroup.WithContext(ctx)
	web := &http.Server{
		Handler: s.routes(), TLSConfig: tlsConfig, HTTP2: &api.Keepalive, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute,
		BaseContext: func(net.Listener) context.Context { return ctx }, ErrorLog: slog.NewLogLogger(s.log.Handler(), slog.LevelDebug),
	}
	work.Go(func() error {
		if err := web.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	work.Go(func() error {
		s.groups.Run(ctx)
		return nil
	})
	work.Go(func() error {
		s.takeEvents(ctx)
		return web.Close()
	})
	s.log.Info("serving", "listen", listener.Addr(), "context", contextFile, "revision", s.current.Load().fleet.Revision)
	return work.Wait()
}

// load picks up where the last server left off.
func (s *server) load(ctx context.Context, c Config) (err error) {
	if s.authority, err = s.store.Authority(ctx); err != nil {
		return err
	}
	groups, err := s.store.Groups(ctx)
	if err != nil {
		return err
	}
	s.groups = resolve.NewKeeper(resolve.New(c.Sources), groups, func(g live.Group) error {
		return s.store.Write(ctx, func(tx *store.Tx) { tx.PutGroup(g) })
	}, s.log)

	fleet, err := s.store.Fleet(ctx)
	if err != nil {
		return err
	}
	s.current.Store(&state{fleet: fleet, contacts: map[string]contact{}, superseded: make(chan struct{})})
	if fleet.Revision == 0 {
		return nil
	}
	revision, err := s.loadRevision(ctx, fleet.Revision)
	if err != nil {
		return err
	}
	_, err = s.commit(ctx, func(d *draft) error {
		d.revision, d.advance = revision, true
		d.fleet.Revise(fleet.Revision, goals(revision), nil)
		return nil
	})
	return err
}

// writeAdminContext keeps the token that the file has if that still works. So deleting the file revokes it.
func (s *server) writeAdminContext(ctx context.Context, path string) error {
	var admin api.Context
	if data, err := os.ReadFile(path); err == nil {
		_ = json.Unmarshal(data, &admin) // A damaged file is replaced.
	}
	_, err := s.store.Holder(ctx, store.Admin, admin.Token)
	if errors.Is(err, store.ErrNotFound) {
		admin.Token = pki.NewSecret()
		err = s.store.Write(ctx, func(tx *store.Tx) { tx.Grant(store.Admin, "admin", admin.Token) })
	}
	if err != nil {
		return err
	}
	admin.Server, admin.CA = "https://"+s.reach.servers[0], string(s.authority.Certificate)
	return disk.Replace(path, func(w io.Writer) error {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(admin)
	})
}
