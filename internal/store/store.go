// Package store keeps the server's state in SQLite. The schema's version is that of its last migration.
package store

import (
	"context"
	"database/sql"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"

	"github.com/pressly/goose/v3"
	_ "modernc.org/sqlite" // The driver.
)

//go:embed migrations/*.sql
var migrations embed.FS

// ErrNotFound says that there is no such record.
var ErrNotFound = sql.ErrNoRows

// Store is an open database. It is safe for concurrent use.
type Store struct{ db *sql.DB }

// Open creates or migrates the database in a file.
func Open(ctx context.Context, path string) (*Store, error) {
	// SQLite gives its journal the mode of the database, which holds the authority's key.
	f, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
	if err == nil {
		err = f.Close()
	}
	if err != nil {
		return nil, err
	}
	options := "_pragma=journal_mode(WAL)&_pragma=synchronous(FULL)&_pragma=busy_timeout(30000)&_txlock=immediate"
	db, err := sql.Open("sqlite", (&url.URL{Scheme: "file", OmitHost: true, Path: path, RawQuery: options}).String())
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(8)
	if err := migrate(ctx, db); err != nil {
		return nil, errors.Join(fmt.Errorf("opening %s: %w", path, err), db.Close())
	}
	return &Store{db}, nil
}

func migrate(ctx context.Context, db *sql.DB) error {
	files, err := fs.Sub(migrations, "migrations")
	if err != nil {
		return err
	}
	provider, err := goose.NewProvider(goose.DialectSQLite3, db, files)
	if err != nil {
		return err
	}
	current, known, err := provider.GetVersions(ctx)
	if err != nil {
		return err
	}
	if current > known {
		return fmt.Errorf("its schema has version %d, and this version of Sluice knows up to %d; upgrade Sluice", current, known)
	}
	_, err = provider.Up(ctx)
	return err
}

// Close closes the database.
func (s *Store) Close() error { return s.db.Close() }

// Tx is a write in progress. Its methods keep the first failure for Write to return, so that they read straight through.
type Tx struct {
	ctx context.Context
	tx  *sql.Tx
	err error
}

// Write makes all of f's changes durable, or none of them.
func (s *Store) Write(ctx context.Context, f func(*Tx)) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	t := &Tx{ctx: ctx, tx: tx}
	if f(t); t.err != nil {
		return errors.Join(t.err, tx.Rollback())
	}
	return tx.Commit()
}

func (t *Tx) exec(query string, args ...any) {
	if t.err == nil {
		_, t.err = t.tx.ExecContext(t.ctx, query, args...)
	}
}

func encode[T any](v T) string {
	data, err := json.Marshal(v)
	if err != nil {
		panic(err) // Only plain data is stored.
	}
	return string(data)
}

// each runs a query of two columns, a key and a text.
func (s *Store) each(ctx context.Context, query string, row func(key string, text []byte) error) error {
	rows, err := s.db.QueryContext(ctx, query)
	if err != nil {
		return err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var key string
		var text []byte
		if err := rows.Scan(&key, &text); err != nil {
			return err
		}
		if err := row(key, text); err != nil {
			return fmt.Errorf("reading the stored %s: %w", key, err)
		}
	}
	return rows.Err()
}
