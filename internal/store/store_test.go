package store

import (
	"database/sql"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/api"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// database returns a file made by some SQL, with no help from this package.
func database(t *testing.T, script string) string {
	path := filepath.Join(t.TempDir(), "odd ?name#.db")
	db := must(sql.Open("sqlite", filepath.Join(filepath.Dir(path), "made.db")))
	must(db.ExecContext(t.Context(), script))
	must(0, errors.Join(db.Close(), os.Rename(filepath.Join(filepath.Dir(path), "made.db"), path)))
	return path
}

func schema1() string { return string(must(os.ReadFile("testdata/schema1.sql"))) }

func TestSchema1OpensWhole(t *testing.T) {
	ctx := t.Context()
	s := must(Open(ctx, database(t, schema1())))
	defer func() { _ = s.Close() }()

	fleet := must(s.Fleet(ctx))
	edge, core := fleet.Devices["edge"], fleet.Devices["core"]
	if fleet.Revision != 2 || fleet.Generation != 2 || len(fleet.Moves) != 1 || !edge.Current() || len(edge.Next.Gates) < 2 || len(core.Handed) != 2 || core.Reported.IsZero() {
		t.Errorf("the rollout is not where it was left: %+v", fleet)
	}
	for revision := 1; revision <= 2; revision++ {
		must(analyze.Check(must(s.Revision(ctx, revision)), nil))
	}
	if events := must(s.History(ctx)); len(events) != 4 || events[3].Action != api.Applied || events[3].Message != "move" {
		t.Errorf("the history is %+v", events)
	}
	if g := must(s.Groups(ctx))["cdn"]; g.Members.String() != "203.0.113.0/25" || !g.Complete() {
		t.Errorf("the group is %+v", g)
	}
}

func TestNewerSchemaIsRefused(t *testing.T) {
	_, err := Open(t.Context(), database(t, schema1()+"INSERT INTO goose_db_version (version_id, is_applied) VALUES (999, 1);"))
	if err == nil || !strings.Contains(err.Error(), "upgrade Sluice") {
		t.Errorf("got %v", err)
	}
}

func TestFailedWriteStoresNothing(t *testing.T) {
	s := must(Open(t.Context(), database(t, schema1())))
	defer func() { _ = s.Close() }()
	err := s.Write(t.Context(), func(tx *Tx) {
		tx.Record(api.Event{Message: "'); DROP TABLE history; --"})
		tx.AddRevision(2, nil)
	})
	if events := must(s.History(t.Context())); err == nil || len(events) != 4 {
		t.Errorf("storing a revision twice gave %v, and left %d events", err, len(events))
	}
}
