package store

import (
	"compress/gzip"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
)

// A backup is a SQLite database, gzipped for the checksum. So it has the schema's version, an old one
// is brought up to date by the ordinary migrations, and it can be restored into either kind of database.

// backedUp lists every table but those about the replicas that happen to be running and the browsers that are signed in.
var backedUp = []string{"authority", "fleet", "revisions", "history", "programs", "devices", "live_groups", "credentials", "invitations", "documents"}

// backupMark is in the gzip header of every backup.
const backupMark = "sluice backup"

// Backup writes the database as it is at one moment, while writes go on. It makes a copy in the directory scratch.
func (s *Store) Backup(ctx context.Context, w io.Writer, scratch string) error {
	return withScratchFile(scratch, func(path string) error {
		copied, err := Open(ctx, path)
		if err != nil {
			return err
		}
		if err := errors.Join(copied.fill(ctx, s), copied.Close()); err != nil {
			return err
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer func() { _ = f.Close() }()
		packed := gzip.NewWriter(w)
		packed.Comment = backupMark
		if _, err := io.Copy(packed, f); err != nil {
			return err
		}
		return packed.Close()
	})
}

// Unpack copies the database out of a backup, and fails unless that is whole.
func Unpack(w io.Writer, backup io.Reader) error {
	packed, err := gzip.NewReader(backup)
	if err != nil || packed.Comment != backupMark {
		return errors.New(`it is not a file that "sluice backup" wrote`)
	}
	if _, err := io.Copy(w, packed); err != nil {
		return fmt.Errorf("it cannot be read to its end: %w", err)
	}
	return nil
}

// ErrNotEmpty refuses to restore over a database that a server has used.
var ErrNotEmpty = errors.New("the database is in use already")

// Restore fills an unused database from a backup, wholly or not at all. amend may change the copy first.
func (s *Store) Restore(ctx context.Context, backup io.Reader, scratch string, amend func(*Store) error) error {
	return withScratchFile(scratch, func(path string) error {
		f, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY, 0o600)
		if err != nil {
			return err
		}
		if err := errors.Join(Unpack(f, backup), f.Close()); err != nil {
			return err
		}
		copied, err := Open(ctx, path)
		if err != nil {
			return err
		}
		if err = amend(copied); err == nil {
			err = s.fill(ctx, copied)
		}
		return errors.Join(err, copied.Close())
	})
}

func withScratchFile(scratch string, f func(path string) error) error {
	if err := os.MkdirAll(scratch, 0o700); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(scratch, "")
	if err != nil {
		return err
	}
	return errors.Join(f(filepath.Join(dir, "backup.db")), os.RemoveAll(dir))
}

// fill copies every row of another database of the same schema.
func (s *Store) fill(ctx context.Context, from *Store) error {
	snapshot, err := from.db.BeginTx(ctx, &sql.TxOptions{ReadOnly: true, Isolation: sql.LevelRepeatableRead})
	if err != nil {
		return err
	}
	defer func() { _ = snapshot.Rollback() }()
	return s.transact(ctx, func(ctx context.Context, tx *sql.Tx) error {
		var used int
		if err := tx.QueryRowContext(ctx, `SELECT COUNT(*) FROM authority`).Scan(&used); err != nil {
			return err
		} else if used > 0 {
			return ErrNotEmpty
		}
		for _, table := range backedUp {
			_, err := tx.ExecContext(ctx, `DELETE FROM `+table)
			if err == nil {
				err = eachRow(ctx, snapshot, `SELECT * FROM `+table, func(row *sql.Rows) error { return copyRow(ctx, tx, table, row) })
			}
			if err != nil {
				return fmt.Errorf("copying %s: %w", table, err)
			}
		}
		return nil
	})
}

func copyRow(ctx context.Context, tx *sql.Tx, table string, row *sql.Rows) error {
	columns, err := row.ColumnTypes()
	if err != nil {
		return err
	}
	values, places := make([]any, len(columns)), make([]string, len(columns))
	for i, column := range columns {
		switch kind := column.DatabaseTypeName(); {
		case strings.HasPrefix(kind, "BOOL"):
			values[i] = new(bool)
		case strings.Contains(kind, "INT"):
			values[i] = new(int64)
		default:
			values[i] = new(string)
		}
		places[i] = fmt.Sprintf("$%d", i+1)
	}
	if err = row.Scan(values...); err == nil {
		_, err = tx.ExecContext(ctx, `INSERT INTO `+table+` VALUES (`+strings.Join(places, ", ")+`)`, values...)
	}
	return err
}
