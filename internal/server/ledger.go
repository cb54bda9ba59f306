package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"time"

	"sluice/internal/store"
)

// ledger is what is stored about the fleet beside its revisions and its rollout.
// Its lists are replaced and never written into, so a copy of it is a draft.
type ledger struct {
	Format int `json:"format"`
	// Restored is when the database was last restored from a backup.
	Restored time.Time `json:"restored,omitzero"`
	// Unvouched says that no operator has applied a policy since then.
	Unvouched bool `json:"unvouched,omitempty"`
	// Unheard names the devices that have yet to say which blocks they were given after that backup,
	// in which the last change to the blocks was at BlocksBackedUp.
	Unheard        []string  `json:"unheard,omitempty"`
	BlocksBackedUp time.Time `json:"blocks_backed_up,omitzero"`

	// Blocks may have some that have expired.
	Blocks        []block   `json:"blocks,omitempty"`
	BlocksChanged time.Time `json:"blocks_changed,omitzero"`
}

const (
	ledgerName   = "ledger"
	ledgerFormat = 1
)

func readLedger(ctx context.Context, from *store.Store) (ledger, error) {
	l := ledger{Format: ledgerFormat}
	text, err := from.Document(ctx, ledgerName)
	if errors.Is(err, store.ErrNotFound) {
		return l, nil
	}
	if err == nil {
		err = json.Unmarshal(text, &l)
	}
	if l.Format > ledgerFormat {
		err = fmt.Errorf("the database has records of format %d, and this version of Sluice reads up to %d; upgrade Sluice", l.Format, ledgerFormat)
	}
	return l, err
}

// put stores the ledger if it differs from the one that is stored.
func (l *ledger) put(tx *store.Tx, stored ledger) {
	if !reflect.DeepEqual(*l, stored) {
		text, _ := json.Marshal(l) // Plain data always marshals.
		tx.PutDocument(ledgerName, text)
	}
}
