package server

import (
	"context"
	"encoding/json"
	"fmt"

	"sluice/internal/analyze"
	"sluice/internal/policy"
	"sluice/internal/store"
)

// loadRevision compiles a stored revision. It passed the gate when it was stored, so its tests are not run again.
func (s *server) loadRevision(ctx context.Context, number int) (*analyze.Revision, error) {
	files, err := s.store.Revision(ctx, number)
	if err != nil {
		return nil, err
	}
	stored, err := s.storedSettings(ctx, number)
	if err != nil {
		return nil, err
	}
	revision, err := analyze.LoadWith(files, stored, s.reach.addresses)
	if err != nil {
		return nil, fmt.Errorf("reading the stored revision %d: %w", number, err)
	}
	return revision, nil
}

// settingsFormat is the version of the form in which a revision's settings are stored.
const settingsFormat = 1

type settingsRecord struct {
	Format int `json:"format"`
	policy.Stored
}

func (s *server) storedSettings(ctx context.Context, number int) (policy.Stored, error) {
	record := settingsRecord{Format: settingsFormat}
	data, err := s.store.Settings(ctx, number)
	if err == nil && data != nil {
		err = json.Unmarshal(data, &record)
	}
	if err == nil && record.Format != settingsFormat {
		err = fmt.Errorf("they have format %d, and this version of Sluice reads format %d; upgrade Sluice", record.Format, settingsFormat)
	}
	if err != nil {
		return policy.Stored{}, fmt.Errorf("reading the settings of revision %d: %w", number, err)
	}
	return record.Stored, nil
}

func putRevision(tx *store.Tx, number int, r *analyze.Revision) {
	if tx.AddRevision(number, r.Files); len(r.Stored.Settings) > 0 {
		data, _ := json.Marshal(settingsRecord{settingsFormat, r.Stored}) // It is plain data.
		tx.PutSettings(number, data)
	}
}
