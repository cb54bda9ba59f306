package store

import (
	"context"
	"errors"
	"time"

	"sluice/internal/pki"
)

// Authority returns the certificate authority, which it makes on first use.
func (s *Store) Authority(ctx context.Context) (a pki.Authority, err error) {
	err = s.db.QueryRowContext(ctx, `SELECT certificate, private_key FROM authority`).Scan(&a.Certificate, &a.Key)
	if !errors.Is(err, ErrNotFound) {
		return a, err
	}
	if a, err = pki.NewAuthority(); err != nil {
		return a, err
	}
	return a, s.Write(ctx, func(t *Tx) { t.exec(`INSERT INTO authority VALUES (1, $1, $2)`, string(a.Certificate), string(a.Key)) })
}

// Kind says what a credential may do.
type Kind string

// The kinds.
const (
	Admin Kind = "admin"
	Agent Kind = "agent"
)

// Grant makes a secret the one credential of an operator or a device.
func (t *Tx) Grant(kind Kind, name, secret string) {
	t.exec(`INSERT INTO credentials VALUES ($1, $2, $3) ON CONFLICT (kind, name) DO UPDATE SET hash = excluded.hash`, kind, name, pki.Hash(secret))
}

// Holder returns who has a secret as a credential of the given kind.
func (s *Store) Holder(ctx context.Context, kind Kind, secret string) (name string, err error) {
	err = s.db.QueryRowContext(ctx, `SELECT name FROM credentials WHERE kind = $1 AND hash = $2`, kind, pki.Hash(secret)).Scan(&name)
	return name, err
}

// Invitation is what a join token stands for.
type Invitation struct {
	Device   string
	Expires  time.Time
	Replaces bool
	// UsedBy is the hash of the credential that it was traded for, if it has been.
	UsedBy string
}

// PutInvitation stores an invitation under its secret, and forgets those that expired long ago.
func (t *Tx) PutInvitation(secret string, i Invitation) {
	t.exec(`DELETE FROM invitations WHERE expires < $1`, time.Now().AddDate(0, -1, 0).UnixMilli())
	t.exec(`INSERT INTO invitations VALUES ($1, $2, $3, $4, $5) ON CONFLICT (hash) DO UPDATE SET used_by = excluded.used_by`,
		pki.Hash(secret), i.Device, i.Expires.UnixMilli(), i.Replaces, i.UsedBy)
}

// Invitation looks up a join token's secret.
func (s *Store) Invitation(ctx context.Context, secret string) (i Invitation, err error) {
	var expires int64
	err = s.db.QueryRowContext(ctx, `SELECT device, expires, replaces, used_by FROM invitations WHERE hash = $1`, pki.Hash(secret)).
		Scan(&i.Device, &expires, &i.Replaces, &i.UsedBy)
	i.Expires = time.UnixMilli(expires)
	return i, err
}
