package server

import (
	"context"
	"fmt"

	"sluice/internal/analyze"
	"sluice/internal/rollout"
)

// loadRevision compiles a stored revision. It passed the gate when it was stored, so its tests are not run again.
func (s *server) loadRevision(ctx context.Context, number int) (*analyze.Revision, error) {
	files, err := s.store.Revision(ctx, number)
	if err != nil {
		return nil, err
	}
	revision, err := analyze.Load(files, s.reach.addresses)
	if err != nil {
		return nil, fmt.Errorf("reading the stored revision %d: %w", number, err)
	}
	return revision, nil
}

func goals(r *analyze.Revision) map[string]rollout.Goal {
	goals := make(map[string]rollout.Goal, len(r.Devices))
	for name, c := range r.Devices {
		goals[name] = rollout.Goal{Program: c.Program, Addresses: r.Policy.Devices[name].Addresses}
	}
	return goals
}
