// Package store keeps the server's state in SQLite or PostgreSQL, with one set of queries for both.
// The schema's version is that of its last migration.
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
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"
	_ "modernc.org/sqlite" // The driver.
)

//go:embed migrations/*.sql
var migrations embed.FS

// ErrNotFound says that there is no such record.
var ErrNotFound = sql.ErrNoRows

// Store is an open database. It is safe for concurrent use.
type Store struct {
	db *sql.DB
	// shared is true for PostgreSQL, which other replicas may be using too.
	shared bool
	// term, if not nil, fences every write.
	term *Term
}

// MaxConnections is how many connections a store has at most.
const MaxConnections = 8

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
	db.SetMaxOpenConns(MaxConnections)
	if err := migrate(ctx, goose.DialectSQLite3, db); err != nil {
		return nil, errors.Join(fmt.Errorf("opening %s: %w", path, err), db.Close())
	}
	return &Store{db: db}, nil
}

// ErrNotPostgres refuses a database's URL. It does not repeat it, since that may hold a password.
var ErrNotPostgres = errors.New("this is not a URL like postgres://USER@HOST/DATABASE; percent-encode any odd characters in a password")

// Connect creates or migrates the tables in a PostgreSQL database.
func Connect(ctx context.Context, location string) (*Store, error) {
	config, err := pgx.ParseConfig(location)
	if err != nil || !strings.HasPrefix(location, "postgres://") && !strings.HasPrefix(location, "postgresql://") {
		return nil, ErrNotPostgres
	}
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = 5 * time.Second
	}
	db := stdlib.OpenDB(*config)
	db.SetMaxOpenConns(MaxConnections)
	db.SetMaxIdleConns(MaxConnections)

	// Replicas that start together take turns. The lock's number is "sluice" in ASCII.
	turn, err := db.BeginTx(ctx, nil)
	if err == nil {
		if _, err = turn.ExecContext(ctx, `SELECT pg_advisory_xact_lock(126909663503205)`); err == nil {
			err = migrate(ctx, goose.DialectPostgres, db)
		}
		_ = turn.Rollback() // It changed nothing.
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("opening the database: %w", err), db.Close())
	}
	return &Store{db: db, shared: true}, nil
}

func migrate(ctx context.Context, dialect goose.Dialect, db *sql.DB) error {
	files, err := fs.Sub(migrations, "migrations")
	if err != nil {
		return err
	}
	provider, err := goose.NewProvider(dialect, db, files)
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

// Shared reports whether other replicas can use the database too.
func (s *Store) Shared() bool { return s.shared }

// Close closes the database.
func (s *Store) Close() error { return s.db.Close() }

// Tx gathers the statements of one write.
type Tx struct{ statements []statement }

type statement struct {
	query string
	args  []any
}

func (t *Tx) exec(query string, args ...any) {
	t.statements = append(t.statements, statement{query, args})
}

// ErrUnsure says that a write may or may not have been stored. It ends the term, since what the
// writer believes the database to hold can no longer be trusted.
var ErrUnsure = errors.New("the database did not say whether it stored the change")

// Write makes all of f's changes durable, or none of them.
func (s *Store) Write(ctx context.Context, f func(*Tx)) error {
	var t Tx
	if f(&t); t.statements == nil {
		return nil
	}
	return s.transact(ctx, func(ctx context.Context, tx *sql.Tx) error {
		prepared := map[string]*sql.Stmt{} // They are closed with the transaction.
		for _, st := range t.statements {
			var err error
			if prepared[st.query] == nil {
				prepared[st.query], err = tx.PrepareContext(ctx, st.query)
			}
			if err == nil {
				_, err = prepared[st.query].ExecContext(ctx, st.args...)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// A commit must reach the disk whatever the database's default, and a frozen replica must let go of its locks.
const postgresSettings = `SET LOCAL synchronous_commit = on; SET LOCAL idle_in_transaction_session_timeout = '10s'`

func (s *Store) transact(ctx context.Context, work func(context.Context, *sql.Tx) error) error {
	ctx, release := s.term.Bound(ctx)
	defer release()
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return s.term.explain(err)
	}
	defer func() { _ = tx.Rollback() }() // After a commit it does nothing.
	if s.shared {
		_, err = tx.ExecContext(ctx, postgresSettings)
	}
	if err == nil {
		err = work(ctx, tx)
	}
	// The fence comes last, so that its row is locked only for as long as the commit takes.
	if err == nil && s.term != nil {
		err = s.term.beat(ctx, tx)
	}
	if err != nil {
		return s.term.explain(err)
	}
	if err = tx.Commit(); err != nil && s.shared {
		err = fmt.Errorf("%w: %w", ErrUnsure, err)
		s.term.End(err)
	}
	return err
}

func encode[T any](v T) string {
	data, err := json.Marshal(v)
	if err != nil {
		panic(err) // Only plain data is stored.
	}
	return string(data)
}

type querier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

func eachRow(ctx context.Context, q querier, query string, row func(*sql.Rows) error, args ...any) error {
	rows, err := q.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		if err := row(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

// each runs a query of two columns, a key and a text.
func (s *Store) each(ctx context.Context, query string, row func(key string, text []byte) error, args ...any) error {
	return eachRow(ctx, s.db, query, func(rows *sql.Rows) error {
		var key string
		var text []byte
		if err := rows.Scan(&key, &text); err != nil {
			return err
		}
		if err := row(key, text); err != nil {
			return fmt.Errorf("reading the stored %s: %w", key, err)
		}
		return nil
	}, args...)
}
