package server

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"sluice/internal/api"
	"sluice/internal/store"
)

// backup makes the whole file before it answers, so that a slow client keeps no transaction open.
func (s *server) backup(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	_, err := s.commit(ctx, func(d *draft) error {
		d.events = []api.Event{{Author: caller(ctx), Action: api.BackedUp}}
		return nil
	})
	var f *os.File
	if err == nil {
		f, err = s.makeBackup(ctx)
	}
	if err != nil {
		fail(w, refusalIn(ctx, err))
		return
	}
	defer func() { _ = f.Close() }()
	w.Header().Set("Content-Type", "application/gzip")
	http.ServeContent(w, r, "", time.Time{}, f)
}

// makeBackup returns a file that has no name.
func (s *server) makeBackup(ctx context.Context) (*os.File, error) {
	s.backingUp.Lock()
	defer s.backingUp.Unlock()
	if err := os.MkdirAll(s.scratch, 0o700); err != nil {
		return nil, err
	}
	f, err := os.CreateTemp(s.scratch, "")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Remove(f.Name()), s.store.Backup(ctx, f, s.scratch)); err != nil {
		return nil, errors.Join(fmt.Errorf("making the backup: %w", err), f.Close())
	}
	return f, nil
}

func restore(ctx context.Context, into *store.Store, path, scratch string) error {
	f, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("--restore: %w", err)
	}
	defer func() { _ = f.Close() }()
	err = into.Restore(ctx, f, scratch, func(copied *store.Store) error { return doubt(ctx, copied) })
	switch {
	case errors.Is(err, store.ErrNotEmpty):
		return fmt.Errorf("--restore %s: %w; restore into an empty --data directory or --db database, or leave --restore out to go on with this one", path, err)
	case err != nil:
		return fmt.Errorf("--restore %s: %w; nothing was restored", path, err)
	}
	return nil
}

// doubt has a backup's copy of the fleet allow for all that may have happened since it was made.
// Each device counts as possibly permitting everything until it says what it runs, and each live
// group is due at once.
func doubt(ctx context.Context, copied *store.Store) error {
	fleet, fleetErr := copied.Fleet(ctx)
	groups, groupsErr := copied.Groups(ctx)
	operators, operatorsErr := copied.Operators(ctx)
	stored, err := readLedger(ctx, copied)
	if err := errors.Join(fleetErr, groupsErr, operatorsErr, err); err != nil {
		return err
	}
	doubted, amended := fleet.Clone(), stored
	amended.Unheard, amended.BlocksBackedUp = nil, stored.BlocksChanged
	amended.Restored, amended.Unvouched = amended.touchBlocks(), true
	for name, d := range fleet.Devices {
		if d.Enrolled {
			d.Confirmed, amended.Unheard = 0, append(amended.Unheard, name)
			doubted.Devices[name] = d
		}
	}
	return copied.Write(ctx, func(tx *store.Tx) {
		tx.PutFleet(fleet, doubted)
		for _, g := range groups {
			g.Next = time.Time{}
			tx.PutGroup(g)
		}
		// The token of a lost admin.json makes way for the new one's, so that copies of the file still work.
		for _, c := range operators {
			if isServersOwn(c.Name) && !strings.Contains(c.Name, restoredMark) {
				tx.Revoke(c.Role, c.Name)
				c.Name += restoredMark + amended.Restored.Format("20060102T150405")
				tx.Grant(c)
			}
		}
		amended.put(tx, stored)
		tx.Record(api.Event{Time: amended.Restored, Author: serverName, Action: api.Restored, Revision: fleet.Revision, Generation: fleet.Generation})
	})
}
