package store

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/program"
	"sluice/internal/rollout"
)

// device is the stored form of a rollout.Device. The rest of that follows from the newest revision.
type device struct {
	Next      string      `json:"next,omitempty"`
	Handed    []handout   `json:"handed,omitempty"`
	Serial    uint64      `json:"serial"`
	Confirmed uint64      `json:"confirmed"`
	Reported  addrset.Set `json:"reported"`
	Enrolled  bool        `json:"enrolled"`
	Skipped   bool        `json:"skipped"`
	Ahead     bool        `json:"ahead"`
	Paused    bool        `json:"paused,omitempty"`
}

type handout struct {
	Serial     uint64 `json:"serial"`
	Revision   int    `json:"revision"`
	Generation int    `json:"generation"`
	Program    string `json:"program"`
}

func encodeDevice(d rollout.Device) string {
	stored := device{Serial: d.Serial, Confirmed: d.Confirmed, Reported: d.Reported, Enrolled: d.Enrolled, Skipped: d.Skipped, Ahead: d.Ahead, Paused: d.Paused}
	if d.Next != nil {
		stored.Next = d.Next.Hash()
	}
	for _, h := range d.Handed {
		stored.Handed = append(stored.Handed, handout{h.Serial, h.Revision, h.Generation, h.Program.Hash()})
	}
	return encode(stored)
}

// unchanged spares most devices being encoded. It may say no for devices that would be stored alike.
func unchanged(a, b rollout.Device) bool {
	return a.Next == b.Next && slices.Equal(a.Handed, b.Handed) && a.Serial == b.Serial && a.Confirmed == b.Confirmed &&
		a.Reported.Equal(b.Reported) && a.Enrolled == b.Enrolled && a.Skipped == b.Skipped && a.Ahead == b.Ahead && a.Paused == b.Paused
}

// rowsAtOnce spares a large fleet a round trip for each device.
const rowsAtOnce = 32

// pairs returns the placeholders for some rows of two columns.
func pairs(rows int) string {
	list := make([]string, rows)
	for i := range list {
		list[i] = fmt.Sprintf("($%d, $%d)", 2*i+1, 2*i+2)
	}
	return strings.Join(list, ", ")
}

// PutFleet stores the difference between the fleet as it is stored and as it is now.
func (t *Tx) PutFleet(before, after *rollout.Fleet) {
	if moves := encode(after.Moves); before.Revision != after.Revision || before.Generation != after.Generation || encode(before.Moves) != moves {
		t.exec(`UPDATE fleet SET revision = $1, generation = $2, moves = $3`, after.Revision, after.Generation, moves)
	}
	stored, needed := before.Programs(), after.Programs()
	for hash, p := range needed {
		if stored[hash] == nil {
			t.exec(`INSERT INTO programs VALUES ($1, $2)`, hash, string(p.Encode()))
		}
	}
	for hash := range stored {
		if needed[hash] == nil {
			t.exec(`DELETE FROM programs WHERE hash = $1`, hash)
		}
	}
	var changed []any
	for name, d := range after.Devices {
		if old, ok := before.Devices[name]; !ok || !unchanged(old, d) {
			changed = append(changed, name, encodeDevice(d))
		}
	}
	for rows := range slices.Chunk(changed, 2*rowsAtOnce) {
		t.exec(`INSERT INTO devices VALUES `+pairs(len(rows)/2)+` ON CONFLICT (name) DO UPDATE SET state = excluded.state`, rows...)
	}
	for name := range before.Devices {
		if _, kept := after.Devices[name]; !kept {
			t.exec(`DELETE FROM devices WHERE name = $1`, name)
		}
	}
}

// Fleet returns the stored fleet, with every device offline and no targets.
func (s *Store) Fleet(ctx context.Context) (*rollout.Fleet, error) {
	f := &rollout.Fleet{Devices: map[string]rollout.Device{}}
	var moves []byte
	if err := s.db.QueryRowContext(ctx, `SELECT revision, generation, moves FROM fleet`).Scan(&f.Revision, &f.Generation, &moves); err != nil {
		return nil, err
	}
	if err := json.Unmarshal(moves, &f.Moves); err != nil {
		return nil, err
	}
	programs := map[string]*program.Program{}
	err := s.each(ctx, `SELECT hash, body FROM programs`, func(hash string, body []byte) (err error) {
		programs[hash], err = program.Decode(body)
		return err
	})
	if err != nil {
		return nil, err
	}
	return f, s.each(ctx, `SELECT name, state FROM devices`, func(name string, text []byte) error {
		var stored device
		if err := json.Unmarshal(text, &stored); err != nil {
			return err
		}
		d := rollout.Device{
			Next: programs[stored.Next], Serial: stored.Serial, Confirmed: stored.Confirmed, Reported: stored.Reported,
			Enrolled: stored.Enrolled, Skipped: stored.Skipped, Ahead: stored.Ahead, Paused: stored.Paused,
		}
		for _, h := range stored.Handed {
			if programs[h.Program] == nil {
				return fmt.Errorf("program %s is missing", h.Program)
			}
			d.Handed = append(d.Handed, rollout.Handout{Serial: h.Serial, Revision: h.Revision, Generation: h.Generation, Program: programs[h.Program]})
		}
		f.Devices[name] = d
		return nil
	})
}
