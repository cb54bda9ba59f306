package store

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"

	"sluice/internal/api"
)

// maxSessions is how many browsers can be signed in with one token. Another ends the oldest session.
const maxSessions = 32

// StartSession lets the secret that has a hash stand in for a credential, until a time.
func (t *Tx) StartSession(hash string, c Credential, until time.Time) {
	t.exec(`DELETE FROM sessions WHERE expires < $1`, time.Now().UnixMilli())
	t.exec(`DELETE FROM sessions WHERE credential = $1 AND hash NOT IN
		(SELECT hash FROM sessions WHERE credential = $1 ORDER BY expires DESC LIMIT $2)`, c.Hash, maxSessions-1)
	t.exec(`INSERT INTO sessions VALUES ($1, $2, $3)`, hash, c.Hash, until.UnixMilli())
}

// EndSession makes a session unknown.
func (t *Tx) EndSession(hash string) { t.exec(`DELETE FROM sessions WHERE hash = $1`, hash) }

// Session returns the credential that a session stands in for, as it is now, with the session's own hash.
// A session that is over, or whose token has been revoked, is ErrNotFound.
func (s *Store) Session(ctx context.Context, hash string) (Credential, error) {
	c, err := first(s.credentials(ctx, fmt.Sprintf(`hash IN (SELECT credential FROM sessions WHERE hash = $1 AND expires > %d)`, time.Now().UnixMilli()), hash))
	c.Hash = hash
	return c, err
}

// Events returns the newest events before a position, newest first. Given actions, it returns only those.
func (s *Store) Events(ctx context.Context, before, limit int, actions ...api.Action) (events []api.NumberedEvent, err error) {
	args, wanted := []any{before, limit}, []string{"1 = 1"}
	if actions != nil {
		wanted = nil
	}
	for _, action := range actions {
		// Inside a JSON string the quotes would be escaped, so no message can pass for this.
		args = append(args, fmt.Sprintf(`%%"action":"%s"%%`, action))
		wanted = append(wanted, fmt.Sprintf("event LIKE $%d", len(args)))
	}
	query := `SELECT position, event FROM history WHERE position < $1 AND (` + strings.Join(wanted, " OR ") + `) ORDER BY position DESC LIMIT $2`
	err = s.each(ctx, query, func(position string, text []byte) (err error) {
		var e api.NumberedEvent
		if e.Position, err = strconv.Atoi(position); err == nil {
			err = json.Unmarshal(text, &e.Event)
		}
		events = append(events, e)
		return err
	}, args...)
	return events, err
}
