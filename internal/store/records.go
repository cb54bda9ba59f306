package store

import (
	"context"
	"encoding/json"
	"reflect"

	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/policy"
)

// AddRevision stores a policy's text.
func (t *Tx) AddRevision(revision int, files []policy.File) {
	t.exec(`INSERT INTO revisions (revision, files) VALUES ($1, $2)`, revision, encode(files))
}

// PutSettings stores the per-device settings of a revision that has just been added.
func (t *Tx) PutSettings(revision int, settings json.RawMessage) {
	t.exec(`UPDATE revisions SET settings = $1 WHERE revision = $2`, string(settings), revision)
}

// Settings returns a revision's per-device settings, or nil if it has none.
func (s *Store) Settings(ctx context.Context, revision int) (json.RawMessage, error) {
	var text string
	if err := s.db.QueryRowContext(ctx, `SELECT settings FROM revisions WHERE revision = $1`, revision).Scan(&text); err != nil || text == "" {
		return nil, err
	}
	return json.RawMessage(text), nil
}

// Revision returns a policy's text.
func (s *Store) Revision(ctx context.Context, revision int) (files []policy.File, err error) {
	var text []byte
	if err = s.db.QueryRowContext(ctx, `SELECT files FROM revisions WHERE revision = $1`, revision).Scan(&text); err == nil {
		err = json.Unmarshal(text, &files)
	}
	return files, err
}

// Record adds to the history.
func (t *Tx) Record(e api.Event) {
	t.exec(`INSERT INTO history SELECT COALESCE(MAX(position), 0) + 1, CAST($1 AS TEXT) FROM history`, encode(e))
}

// History returns every event, oldest first.
func (s *Store) History(ctx context.Context) (events []api.Event, err error) {
	err = s.each(ctx, `SELECT position, event FROM history ORDER BY position`, func(_ string, text []byte) error {
		events = append(events, api.Event{})
		return json.Unmarshal(text, &events[len(events)-1])
	})
	return events, err
}

// PutGroup stores a live group.
func (t *Tx) PutGroup(g live.Group) {
	t.exec(`INSERT INTO live_groups VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET state = excluded.state`, g.Name, encode(g))
}

// PutGroups stores the difference between the live groups as they are stored and as they are now.
func (t *Tx) PutGroups(before, after map[string]live.Group) {
	for name := range before {
		if _, kept := after[name]; !kept {
			t.exec(`DELETE FROM live_groups WHERE name = $1`, name)
		}
	}
	for name, g := range after {
		if old := before[name]; !reflect.DeepEqual(old.Spec, g.Spec) || !old.Checked.Equal(g.Checked) {
			t.PutGroup(g)
		}
	}
}

// Groups returns the live groups.
func (s *Store) Groups(ctx context.Context) (map[string]live.Group, error) {
	groups := map[string]live.Group{}
	return groups, s.each(ctx, `SELECT name, state FROM live_groups`, func(name string, text []byte) error {
		var g live.Group
		err := json.Unmarshal(text, &g)
		groups[name] = g
		return err
	})
}

// PutDocument stores a JSON document under a name. The document carries the version of its own format.
func (t *Tx) PutDocument(name string, text []byte) {
	t.exec(`INSERT INTO documents VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET body = excluded.body`, name, string(text))
}

// Document returns what PutDocument stored.
func (s *Store) Document(ctx context.Context, name string) (text []byte, err error) {
	err = s.db.QueryRowContext(ctx, `SELECT body FROM documents WHERE name = $1`, name).Scan(&text)
	return text, err
}
