package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"sluice/internal/machine"
	"sluice/internal/workload"
)

// Removal is all that Sluice has put on a machine.
type Removal struct {
	Table bool `json:"table"`
	// Openings describes the changes to found firewalls.
	Openings []string `json:"openings"`
	Files    []string `json:"files"`
}

// IsZero reports whether there is nothing to remove.
func (r Removal) IsZero() bool { return !r.Table && len(r.Openings)+len(r.Files) == 0 }

// ownFiles lists what Sluice made in the directory, which may hold other things too. The identity
// comes last, so that a removal that was interrupted can be run again.
func (s stateDir) ownFiles() (paths []string, err error) {
	if used, err := s.wasUsed(); err != nil || !used {
		return nil, err
	}
	entries, err := os.ReadDir(string(s))
	for _, name := range []string{fedGroups, ownGroups, downloadsDir, "openings.json", "mappings.json", socketFile, countersFile, blocksFile, pauseFile, trialFile, floorFile, identityFile} {
		for _, entry := range entries {
			if strings.TrimSuffix(strings.TrimSuffix(entry.Name(), ".new"), spare) == name {
				paths = append(paths, s.path(entry.Name()))
			}
		}
	}
	return paths, err
}

// Uninstall removes the table, the openings and the state. It first calls agree, and stops if that returns an error.
// With dryRun it only returns what it would remove.
func Uninstall(ctx context.Context, dir string, dryRun bool, agree func(Removal) error, log *slog.Logger) (r Removal, err error) {
	state := stateDir(filepath.Clean(dir))
	m, err := machine.Open(nil)
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	work := workload.New(workload.Config{Dir: dir, Log: log})
	r.Table, r.Openings = !m.IsBare(), work.Preview(ctx, nil)
	if r.Files, err = state.ownFiles(); err != nil || dryRun || r.IsZero() {
		return r, err
	}
	if err := agree(r); err != nil {
		return r, err
	}
	if r.Files != nil {
		var lock io.Closer
		if lock, err = state.lock(lockPatience); err != nil {
			return r, err
		}
		defer func() { err = errors.Join(err, lock.Close()) }()
		if r.Files, err = state.ownFiles(); err != nil {
			return r, err
		}
	}
	if err := work.Narrow(ctx, nil); err != nil {
		return r, fmt.Errorf("the table and the state are left as they are: %w", err)
	}
	if err := m.Withdraw(machine.Untouched{}); err != nil {
		return r, err
	}
	for _, path := range r.Files {
		if err := os.RemoveAll(path); err != nil {
			return r, err
		}
	}
	if r.Files != nil {
		_ = os.Remove(string(state)) // It stays if it holds anything else, or is a mount point.
	}
	return r, nil
}
