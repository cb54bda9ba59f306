package store

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"net/netip"
	"time"

	"sluice/internal/pki"
)

// Replica is one server process on the database.
type Replica struct {
	// Peer is where other replicas reach it, as host:port.
	Peer []string `json:"peer"`
	// Servers is what agents are told to dial, and Addresses what every device lets them through to.
	Servers   []string         `json:"servers"`
	Addresses []netip.AddrPort `json:"addresses"`
}

// Name tells the replica from the others, even from one that has some of the same addresses.
func (r Replica) Name() string {
	if len(r.Peer) == 1 {
		return r.Peer[0]
	}
	return r.Peer[0] + "+" + pki.Hash(encode(r.Peer))[:6]
}

// forgetAfter is how long a replica that has stopped is still counted on to return.
const forgetAfter = 24 * time.Hour

// Register records that a replica is running now.
func (t *Tx) Register(r Replica) {
	t.exec(`DELETE FROM replicas WHERE seen < $1`, time.Now().Add(-forgetAfter).UnixMilli())
	t.exec(`INSERT INTO replicas VALUES ($1, $2, $3) ON CONFLICT (name) DO UPDATE SET state = excluded.state, seen = excluded.seen`,
		r.Name(), encode(r), time.Now().UnixMilli())
}

// Replicas returns those that have run lately, by name.
func (s *Store) Replicas(ctx context.Context) (replicas []Replica, err error) {
	err = s.each(ctx, `SELECT name, state FROM replicas ORDER BY name`, func(_ string, text []byte) error {
		replicas = append(replicas, Replica{})
		return json.Unmarshal(text, &replicas[len(replicas)-1])
	})
	return replicas, err
}

// Lease says who issues programs. It holds no time: a lease has lapsed for whoever has watched Beat stand still.
type Lease struct {
	// Term is random, so that it is never reused, even by a database that has gone back in time. It is empty if nobody issues.
	Term string
	Beat int64
	Holder
}

// Holder is the replica that has a term.
type Holder struct {
	Peer []string `json:"peer"`
	// Knows names the replicas whose addresses its programs let through.
	Knows []string `json:"knows"`
}

// Lease returns the lease as it is now.
func (s *Store) Lease(ctx context.Context) (l Lease, err error) {
	var holder []byte
	if err = s.db.QueryRowContext(ctx, `SELECT term, beat, holder FROM issuer`).Scan(&l.Term, &l.Beat, &holder); err == nil {
		err = json.Unmarshal(holder, &l.Holder)
	}
	return l, err
}

// ErrDeposed says that a term is over, and that nothing was stored.
var ErrDeposed = errors.New("this replica no longer issues programs")

// Term is one replica's time as the issuer.
//
// Each of its writes updates the lease's row, on condition that the term is still there, in the
// transaction that makes the change. So a write is either committed before the next term begins, and
// is seen by it, or is never committed. Safety rests on that alone, and on no clock.
type Term struct {
	ID string
	// Store is the database, with every write fenced.
	Store *Store
	ctx   context.Context
	end   context.CancelCauseFunc
}

// Claim begins a term, unless the lease has changed since it was seen: then its error is ErrDeposed.
// The term ends with the context, if not sooner.
func (s *Store) Claim(ctx context.Context, seen Lease, holder Holder) (*Term, error) {
	t := &Term{ID: rand.Text()}
	limit, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	err := s.transact(limit, func(ctx context.Context, tx *sql.Tx) error {
		return fenced(tx.ExecContext(ctx, `UPDATE issuer SET term = $1, holder = $2 WHERE term = $3 AND beat = $4`, t.ID, encode(holder), seen.Term, seen.Beat))
	})
	if err != nil {
		return nil, err
	}
	t.ctx, t.end = context.WithCancelCause(ctx)
	t.Store = &Store{db: s.db, shared: s.shared, term: t}
	return t, nil
}

func fenced(result sql.Result, err error) error {
	if err != nil {
		return err
	}
	rows, err := result.RowsAffected()
	if err == nil && rows != 1 {
		return ErrDeposed
	}
	return err
}

type executor interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
}

func (t *Term) beat(ctx context.Context, on executor) error {
	err := fenced(on.ExecContext(ctx, `UPDATE issuer SET beat = beat + 1 WHERE term = $1`, t.ID))
	if errors.Is(err, ErrDeposed) {
		t.End(err)
	}
	return err
}

// Renew shows the other replicas that the holder is alive.
func (t *Term) Renew(ctx context.Context) error { return t.beat(ctx, t.Store.db) }

// Resign ends the term, and lets the next begin without waiting for the lease to lapse.
func (t *Term) Resign(ctx context.Context) error {
	t.End(ErrDeposed)
	_, err := t.Store.db.ExecContext(ctx, `UPDATE issuer SET term = '', holder = '{}' WHERE term = $1`, t.ID)
	return err
}

// Context ends with the term. Its cause says why.
func (t *Term) Context() context.Context { return t.ctx }

// End stops the term's writes, also those under way. Like Bound, it does nothing for a nil term.
func (t *Term) End(cause error) {
	if t != nil {
		t.end(cause)
	}
}

// Bound returns a context that also ends with the term, and then has ErrDeposed as its cause.
func (t *Term) Bound(ctx context.Context) (_ context.Context, release func()) {
	if t == nil {
		return ctx, func() {}
	}
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(t.ctx, func() { cancel(ErrDeposed) })
	if t.ctx.Err() != nil {
		cancel(ErrDeposed)
	}
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// explain blames the end of the term for a failure that came with it.
func (t *Term) explain(err error) error {
	if t != nil && t.ctx.Err() != nil {
		return ErrDeposed
	}
	return err
}
