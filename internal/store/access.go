package store

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"sluice/internal/api"
	"sluice/internal/pki"
)

// Authority returns the certificate authority, which it makes on first use.
func (s *Store) Authority(ctx context.Context) (a pki.Authority, err error) {
	read := func() error {
		return s.db.QueryRowContext(ctx, `SELECT certificate, private_key FROM authority`).Scan(&a.Certificate, &a.Key)
	}
	if err = read(); !errors.Is(err, ErrNotFound) {
		return a, err
	}
	if a, err = pki.NewAuthority(); err != nil {
		return a, err
	}
	// Of replicas that start together, the first one's stands.
	err = s.Write(ctx, func(t *Tx) {
		t.exec(`INSERT INTO authority VALUES (1, $1, $2) ON CONFLICT DO NOTHING`, string(a.Certificate), string(a.Key))
	})
	if err == nil {
		err = read()
	}
	return a, err
}

func millis(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixMilli()
}

func fromMillis(ms int64) time.Time {
	if ms == 0 {
		return time.Time{}
	}
	return time.UnixMilli(ms).UTC()
}

// Credential is the token of an operator or a device. Only the hash of its secret is ever stored.
type Credential struct {
	Hash string
	Name string
	Role api.Role
	// Expires is zero for never.
	Created, Expires time.Time
}

// Grant makes a credential the only one of its name and role.
func (t *Tx) Grant(c Credential) {
	t.exec(`INSERT INTO credentials VALUES ($1, $2, $3, $4, $5)
		ON CONFLICT (kind, name) DO UPDATE SET hash = excluded.hash, created = excluded.created, expires = excluded.expires`,
		string(c.Role), c.Name, c.Hash, millis(c.Created), millis(c.Expires))
}

// Revoke removes a credential.
func (t *Tx) Revoke(role api.Role, name string) {
	t.exec(`DELETE FROM credentials WHERE kind = $1 AND name = $2`, string(role), name)
}

func (s *Store) credentials(ctx context.Context, where string, arg string) (found []Credential, err error) {
	err = eachRow(ctx, s.db, `SELECT hash, name, kind, created, expires FROM credentials WHERE `+where+` ORDER BY name`, func(rows *sql.Rows) error {
		var c Credential
		var created, expires int64
		err := rows.Scan(&c.Hash, &c.Name, &c.Role, &created, &expires)
		c.Created, c.Expires = fromMillis(created), fromMillis(expires)
		found = append(found, c)
		return err
	}, arg)
	return found, err
}

// Credential returns the credential that has a hash, even if it has expired.
func (s *Store) Credential(ctx context.Context, hash string) (Credential, error) {
	return first(s.credentials(ctx, `hash = $1`, hash))
}

// Operators returns every credential that is not an agent's.
func (s *Store) Operators(ctx context.Context) ([]Credential, error) {
	return s.credentials(ctx, `kind <> $1`, string(api.AgentRole))
}

func first[T any](all []T, err error) (v T, _ error) {
	switch {
	case err != nil:
		return v, err
	case len(all) == 0:
		return v, ErrNotFound
	}
	return all[0], nil
}

// Invitation is what a join token stands for.
type Invitation struct {
	Hash string
	// Device names a device or a template.
	Device     string
	Expires    time.Time
	Replaces   bool
	Uses, Used int
}

// PutInvitation stores an invitation, and forgets those that expired long ago.
func (t *Tx) PutInvitation(i Invitation) {
	t.exec(`DELETE FROM invitations WHERE expires < $1`, time.Now().AddDate(0, -1, 0).UnixMilli())
	t.exec(`INSERT INTO invitations VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (hash) DO UPDATE SET used = excluded.used`,
		i.Hash, i.Device, millis(i.Expires), i.Replaces, i.Uses, i.Used)
}

// DeleteInvitation makes a join token unknown.
func (t *Tx) DeleteInvitation(hash string) { t.exec(`DELETE FROM invitations WHERE hash = $1`, hash) }

func (s *Store) invitations(ctx context.Context, where string, arg any) (found []Invitation, err error) {
	query := `SELECT hash, device, expires, replaces, uses, used FROM invitations WHERE ` + where + ` ORDER BY device, expires`
	err = eachRow(ctx, s.db, query, func(rows *sql.Rows) error {
		var i Invitation
		var expires int64
		err := rows.Scan(&i.Hash, &i.Device, &expires, &i.Replaces, &i.Uses, &i.Used)
		i.Expires = fromMillis(expires)
		found = append(found, i)
		return err
	}, arg)
	return found, err
}

// Invitation returns the invitation that has a hash, even if it can no longer be used.
func (s *Store) Invitation(ctx context.Context, hash string) (Invitation, error) {
	return first(s.invitations(ctx, `hash = $1`, hash))
}

// OpenInvitations returns those that can still be used.
func (s *Store) OpenInvitations(ctx context.Context) ([]Invitation, error) {
	return s.invitations(ctx, `used < uses AND expires > $1`, time.Now().UnixMilli())
}
