package server

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/pki"
	"sluice/internal/resolve"
	"sluice/internal/store"
)

// Config is how a server is started.
type Config struct {
	// Dir holds admin.json, downloads and, unless DB is set, the database.
	Dir string
	// DB is the URL of a PostgreSQL database, which other replicas may share.
	DB string
	// Restore names a backup to fill the database from.
	Restore string
	Listen  string
	// Advertise lists names or addresses, with or without a port, by which agents reach the server.
	Advertise []string
	// Peer, if set, is the host:port by which other replicas reach this one.
	Peer string
	// Certificate and Key, if set, are files with the operator's own certificate.
	Certificate, Key string
	Sources          resolve.Config
	Log              *slog.Logger
	// Ready, if set, is called once requests are being answered and admin.json is written.
	Ready func()
}

// Run serves until the context ends.
func Run(ctx context.Context, c Config) (err error) {
	lock, err := disk.Lock(c.Dir)
	if err != nil {
		return fmt.Errorf("%w; choose a directory of its own with --data", err)
	}
	defer func() { err = errors.Join(err, lock.Close()) }()

	// What can be wrong with the flags is found out before a backup is restored.
	listener, err := (&net.ListenConfig{KeepAlive: -1}).Listen(ctx, "tcp", c.Listen) // Deadlines and pings do that job.
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	defer func() { _ = listener.Close() }()
	c.Sources.Fleet = true
	r := &replica{log: c.Log, sources: resolve.New(c.Sources), scratch: filepath.Join(c.Dir, "scratch"), started: make(chan struct{})}
	if r.self, err = findSelf(ctx, listener.Addr(), c.Advertise, c.Peer); err != nil {
		return err
	}
	if c.Certificate != "" {
		if r.certificate, err = pki.WatchFiles(c.Certificate, c.Key, c.Log); err != nil {
			return err
		}
	}
	if r.store, err = openStore(ctx, c, r.scratch); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.store.Close()) }()
	tlsConfig, err := r.open(ctx)
	if err != nil {
		return err
	}

	work, ctx := errgroup.WithContext(ctx)
	work.Go(func() error {
		return serveHTTP(ctx, limitConnections(knockListener{listener, r.authority.DER()}), tlsConfig, r, c.Log)
	})
	work.Go(func() error { return r.run(ctx) })
	work.Go(func() error {
		select {
		case <-ctx.Done():
			return nil
		case <-r.started:
		}
		if err := r.writeContext(ctx, c.Dir); err != nil {
			return err
		}
		r.log.Info("serving", "listen", listener.Addr(), "context", filepath.Join(c.Dir, contextFile))
		if c.Ready != nil {
			c.Ready()
		}
		return nil
	})
	return work.Wait()
}

func openStore(ctx context.Context, c Config, scratch string) (s *store.Store, err error) {
	if err := os.RemoveAll(scratch); err != nil { // A crash may have left a copy of the database there.
		return nil, err
	}
	if c.DB == "" {
		s, err = store.Open(ctx, filepath.Join(c.Dir, "sluice.db"))
	} else if s, err = store.Connect(ctx, c.DB); err != nil {
		err = fmt.Errorf("--db: %w", err)
	}
	if err == nil && c.Restore != "" {
		if err := restore(ctx, s, c.Restore, scratch); err != nil {
			return nil, errors.Join(err, s.Close())
		}
		c.Log.Info("restored", "backup", c.Restore)
	}
	return s, err
}

// knockListener answers agents that check their contact, ahead of TLS.
type knockListener struct {
	net.Listener
	authority []byte
}

func (l knockListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return api.AnswerKnocks(conn, l.authority), nil
}

func serveHTTP(ctx context.Context, listener net.Listener, config *tls.Config, handler http.Handler, log *slog.Logger) error {
	web := &http.Server{
		Handler: patiently(handler), TLSConfig: config, HTTP2: &api.Keepalive,
		ReadHeaderTimeout: stallTime, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: maxHeaderBytes,
		BaseContext: func(net.Listener) context.Context { return ctx }, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { _ = web.Close() })()
	if err := web.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

const contextFile = "admin.json"

// writeContext keeps the token that admin.json has if that still works. So deleting the file revokes it.
// A replica grants its own token whoever has the term: anyone who can reach the database could.
func (r *replica) writeContext(ctx context.Context, dir string) error {
	var admin api.Context
	if data, err := os.ReadFile(filepath.Join(dir, contextFile)); err == nil {
		_ = json.Unmarshal(data, &admin) // A damaged file is replaced.
	}
	name := adminName
	if r.store.Shared() {
		name += "@" + r.self.Name()
	}
	old, err := r.store.Credential(ctx, pki.Hash(admin.Token))
	if errors.Is(err, store.ErrNotFound) || err == nil && (!isServersOwn(old.Name) || old.Role != api.AdminRole) {
		admin.Token, old, err = pki.NewSecret(), store.Credential{}, nil
	}
	if err == nil && old.Name != name {
		err = r.store.Write(ctx, func(tx *store.Tx) {
			tx.Revoke(api.AdminRole, old.Name)
			tx.Grant(store.Credential{Hash: pki.Hash(admin.Token), Name: name, Role: api.AdminRole, Created: time.Now()})
		})
	}
	if err != nil {
		return err
	}
	replicas, err := r.replicas(ctx)
	if err == nil {
		err = disk.Replace(filepath.Join(dir, "ca.pem"), func(w io.Writer) error {
			_, err := w.Write(r.authority.Certificate)
			return err
		})
	}
	if err != nil {
		return err
	}
	return disk.Replace(filepath.Join(dir, contextFile), func(w io.Writer) error {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(reachOf(r.self, replicas).context(r.authority, admin.Token))
	})
}
