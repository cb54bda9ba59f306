package store

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/policy"
	"sluice/internal/rollout"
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

var (
	cluster   *lab.Postgres
	databases atomic.Int64
)

func TestMain(m *testing.M) {
	dir := must(os.MkdirTemp("", "sluice-pg-"))
	cluster = must(lab.NewPostgres(context.Background(), dir))
	must(0, cluster.Start(context.Background()))
	defer func() { _ = os.RemoveAll(dir) }()
	defer cluster.Kill()
	m.Run()
}

// opener opens one database, as often as it is called.
type opener func() (*Store, error)

func (open opener) must(t *testing.T) *Store {
	s := must(open())
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func newSQLite(t *testing.T) opener {
	path := filepath.Join(t.TempDir(), "sluice.db")
	return func() (*Store, error) { return Open(t.Context(), path) }
}

func newPostgres(t *testing.T) opener {
	name := fmt.Sprint("test", databases.Add(1))
	must(0, cluster.Exec(t.Context(), "CREATE DATABASE "+name))
	return func() (*Store, error) { return Connect(t.Context(), cluster.URL(name)) }
}

// onBoth runs a test on an empty database of each kind.
func onBoth(t *testing.T, test func(*testing.T, opener)) {
	t.Parallel()
	for name, empty := range map[string]func(*testing.T) opener{"sqlite": newSQLite, "postgres": newPostgres} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, empty(t))
		})
	}
}

func fixture(t *testing.T) *Store {
	return opener(func() (*Store, error) { return Open(t.Context(), database(t, schema1())) }).must(t)
}

func backupOf(t *testing.T, s *Store) []byte {
	var backup bytes.Buffer
	must(0, s.Backup(t.Context(), &backup, t.TempDir()))
	return backup.Bytes()
}

func restore(t *testing.T, s *Store, backup []byte) error {
	return s.Restore(t.Context(), bytes.NewReader(backup), t.TempDir(), func(*Store) error { return nil })
}

func checkFixture(t *testing.T, s *Store) {
	t.Helper()
	ctx := t.Context()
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
	if c := must(s.Operators(ctx)); len(c) != 1 || c[0].Role != api.AdminRole || !c[0].Expires.IsZero() {
		t.Errorf("the operators are %+v", c)
	}
	if i := must(s.Invitation(ctx, "52984642c6061c11147968272b283f7743b308a0762479aa533d5660088c93b4")); i.Device != "edge" || i.Uses != 1 || i.Used != 1 {
		t.Errorf("a used invitation is %+v", i)
	}
}

func TestSchema1OpensWhole(t *testing.T) { checkFixture(t, fixture(t)) }

func TestBackupCarriesEverythingBetweenKindsOfDatabase(t *testing.T) {
	onBoth(t, func(t *testing.T, open opener) {
		original, s, last := fixture(t), open.must(t), newSQLite(t).must(t)
		authority := must(original.Authority(t.Context()))
		backup := backupOf(t, original)
		flipped := slices.Clone(backup)
		flipped[len(flipped)/2] ^= 1
		for _, bad := range [][]byte{nil, backup[:len(backup)-1], backup[:len(backup)/2], flipped, []byte(schema1())} {
			if err := restore(t, s, bad); err == nil || must(s.Fleet(t.Context())).Revision != 0 {
				t.Errorf("a damaged backup of %d bytes gave %v", len(bad), err)
			}
		}
		must(0, restore(t, s, backup))
		checkFixture(t, s)
		if err := restore(t, s, backup); !errors.Is(err, ErrNotEmpty) {
			t.Errorf("restoring over a used database gave %v", err)
		}
		must(0, restore(t, last, backupOf(t, s)))
		if checkFixture(t, last); !reflect.DeepEqual(must(last.Authority(t.Context())), authority) {
			t.Error("the authority was lost")
		}
	})
}

func TestEveryTableIsBackedUpOrLeftOutOnPurpose(t *testing.T) {
	must(0, fixture(t).each(t.Context(), `SELECT name, sql FROM sqlite_master WHERE type = 'table'`, func(table string, _ []byte) error {
		if !slices.Contains(backedUp, table) && !slices.Contains([]string{"issuer", "replicas", "sessions", "goose_db_version", "sqlite_sequence"}, table) {
			t.Errorf("%s is not backed up", table)
		}
		return nil
	}))
}

func TestNewerSchemaIsRefused(t *testing.T) {
	onBoth(t, func(t *testing.T, open opener) {
		must(open.must(t).db.ExecContext(t.Context(), "INSERT INTO goose_db_version (version_id, is_applied) VALUES (999, true)"))
		if _, err := open(); err == nil || !strings.Contains(err.Error(), "upgrade Sluice") {
			t.Errorf("got %v", err)
		}
	})
}

func TestWritesAreWholeAndTextStaysText(t *testing.T) {
	onBoth(t, func(t *testing.T, open opener) {
		const odd = "'); DROP TABLE history; -- \" $1 \\ \n\x00 é"
		ctx, s, files := t.Context(), open.must(t), []policy.File{{Name: odd, Text: odd}}
		write := func(tx *Tx) {
			tx.Record(api.Event{Message: odd})
			tx.PutDocument("'; --", []byte(encode(odd)))
			tx.AddRevision(1, files)
			tx.PutSettings(1, []byte(encode(odd)))
		}
		must(0, s.Write(ctx, write))
		if s.Write(ctx, write) == nil {
			t.Error("a revision was stored twice")
		}
		s = open.must(t)
		if events := must(s.History(ctx)); len(events) != 1 || events[0].Message != odd || !reflect.DeepEqual(must(s.Revision(ctx, 1)), files) ||
			string(must(s.Document(ctx, "'; --"))) != encode(odd) || string(must(s.Settings(ctx, 1))) != encode(odd) {
			t.Errorf("what was stored has changed; the history is %+v", events)
		}
	})
}

func TestFleetIsStoredByDifference(t *testing.T) {
	onBoth(t, func(t *testing.T, open opener) {
		ctx, s, full := t.Context(), open.must(t), must(fixture(t).Fleet(t.Context()))
		less := full.Clone()
		delete(less.Devices, "core")
		before := must(s.Fleet(ctx))
		for _, after := range []*rollout.Fleet{full, less, full} {
			must(0, s.Write(ctx, func(tx *Tx) { tx.PutFleet(before, after) }))
			before = must(s.Fleet(ctx))
			var programs int
			must(0, s.db.QueryRowContext(ctx, `SELECT COUNT(*) FROM programs`).Scan(&programs))
			if !slices.Equal(before.Names(), after.Names()) || encodeDevice(before.Devices["edge"]) != encodeDevice(after.Devices["edge"]) || programs != len(after.Programs()) {
				t.Errorf("%+v came back as %+v, with %d programs", after, before, programs)
			}
		}
	})
}

func TestCredentialsAndInvitations(t *testing.T) {
	onBoth(t, func(t *testing.T, open opener) {
		ctx, s, now := t.Context(), open.must(t), time.Now().UTC().Truncate(time.Millisecond)
		ci := Credential{Hash: "new", Name: "ci", Role: api.ApplyRole, Created: now, Expires: now.Add(time.Hour)}
		usable := Invitation{Hash: "usable", Device: "web-*", Expires: now.Add(time.Hour), Replaces: true, Uses: 3, Used: 2}
		must(0, s.Write(ctx, func(tx *Tx) {
			for _, c := range []Credential{{Hash: "old", Name: "ci", Role: api.ApplyRole}, ci, {Hash: "agent", Name: "ci", Role: api.AgentRole}, {Hash: "gone", Name: "x", Role: api.ReadRole}} {
				tx.Grant(c)
			}
			tx.Revoke(api.ReadRole, "x")
			tx.PutInvitation(usable)
			tx.PutInvitation(Invitation{Hash: "spent", Expires: usable.Expires, Uses: 1, Used: 1})
			tx.PutInvitation(Invitation{Hash: "late", Expires: now.Add(-time.Second), Uses: 1})
		}))
		for _, hash := range []string{"old", "gone", ""} {
			if _, err := s.Credential(ctx, hash); !errors.Is(err, ErrNotFound) {
				t.Errorf("%q gave %v", hash, err)
			}
		}
		if operators, usables := must(s.Operators(ctx)), must(s.OpenInvitations(ctx)); !slices.Equal(operators, []Credential{ci}) || !slices.Equal(usables, []Invitation{usable}) {
			t.Errorf("there are %+v and %+v", operators, usables)
		}
	})
}

func claim(ctx context.Context, s *Store) (*Term, error) {
	return s.Claim(ctx, must(s.Lease(ctx)), Holder{})
}

// The old issuer writes without pause while another takes over. Whatever it is told was stored, the
// new one must find at once, and nothing may be added afterwards.
func TestDeposedIssuerCannotWrite(t *testing.T) {
	onBoth(t, func(t *testing.T, open opener) {
		ctx, replicas := t.Context(), []*Store{open.must(t), open.must(t)}
		term, acknowledged := must(claim(ctx, replicas[0])), 0
		for round := range 20 {
			old, ended := term, make(chan error)
			write := func() error { return old.Store.Write(ctx, func(tx *Tx) { tx.Record(api.Event{}) }) }
			must(0, write())
			go func() {
				var err error
				for written := 0; err == nil && written < 1000; err, written = write(), written+1 {
					acknowledged++
					time.Sleep(time.Duration(written) * 100 * time.Microsecond) // A lease that never stands still cannot be claimed.
				}
				ended <- err
			}()
			for term = nil; term == nil; {
				term, _ = claim(ctx, replicas[(round+1)%2])
			}
			found := len(must(term.Store.History(ctx)))
			if err := <-ended; !errors.Is(err, ErrDeposed) || old.Context().Err() == nil || !errors.Is(old.Renew(ctx), ErrDeposed) {
				t.Fatalf("the old term's writes ended with %v", err)
			}
			must(0, old.Resign(ctx))
			if later := len(must(term.Store.History(ctx))); found != acknowledged || later != found || term.Renew(ctx) != nil {
				t.Fatalf("%d writes were acknowledged; the new term found %d, and later %d", acknowledged, found, later)
			}
		}
	})
}

func TestReplicasThatStartTogetherAgree(t *testing.T) {
	t.Parallel()
	open, authorities, terms := newPostgres(t), make([]string, 4), atomic.Int64{}
	var replicas sync.WaitGroup
	for i := range authorities {
		replicas.Go(func() {
			s := open.must(t)
			authorities[i] = must(s.Authority(t.Context())).Pin()
			must(0, s.Write(t.Context(), func(tx *Tx) { tx.Register(Replica{Peer: []string{fmt.Sprint(i)}}) }))
			if _, err := s.Claim(t.Context(), Lease{}, Holder{}); err == nil {
				terms.Add(1)
			}
		})
	}
	replicas.Wait()
	if registered := must(open.must(t).Replicas(t.Context())); len(slices.Compact(authorities)) != 1 || terms.Load() != 1 || len(registered) != 4 {
		t.Errorf("%d terms began, with the authorities %v and the replicas %v", terms.Load(), authorities, registered)
	}
}

func TestPasswordsStayOutOfErrors(t *testing.T) {
	for _, location := range []string{
		"postgres://u:hunter2@/nowhere?host=" + t.TempDir(), "postgres://u:hunter2%@h/d", "postgres://u:hunter2@h:port/d", "mysql://u:hunter2@h/d", "password=hunter2",
	} {
		if _, err := Connect(t.Context(), location); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s gave %v", location, err)
		}
	}
}
