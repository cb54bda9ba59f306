package terraform

import (
	"encoding/json"
	"fmt"
	"maps"

	"sluice/internal/live"
)

// state is everything that has been acknowledged. It is immutable.
type state struct {
	objects objects
	// lastID is at least every id that was ever handed out.
	lastID int64
	// author made the last write.
	author string
	// groups are live groups that were resolved for a write and that the fleet did not have then.
	// They are kept so that a source which fails later cannot stop that write being published.
	groups map[string]live.Group
}

// with returns the objects as they are after some writes.
func (s *state) with(writes []*write) objects {
	all := objects{}
	maps.Copy(all, s.objects)
	for _, w := range writes {
		if w.object == nil {
			delete(all, w.key)
		} else {
			all[w.key] = *w.object
		}
	}
	return all
}

const recordVersion = 1

// record is the stored form of a state.
type record struct {
	Version int                   `json:"version"`
	LastID  int64                 `json:"last_id"`
	Author  string                `json:"author"`
	Objects []recordedObject      `json:"objects"`
	Groups  map[string]live.Group `json:"groups,omitempty"`
}

type recordedObject struct {
	key
	Fields fields `json:"fields"`
}

func (s *state) encode() ([]byte, error) {
	r := record{Version: recordVersion, LastID: s.lastID, Author: s.author, Groups: s.groups}
	for _, k := range s.objects.keys() {
		r.Objects = append(r.Objects, recordedObject{k, s.objects[k].fields})
	}
	return json.Marshal(r)
}

// decodeState reads a record. Nil is that of a server which Terraform has never written to.
func decodeState(data []byte) (*state, error) {
	r := record{Version: recordVersion}
	if data != nil {
		if err := json.Unmarshal(data, &r); err != nil {
			return nil, err
		}
	}
	if r.Version != recordVersion {
		return nil, fmt.Errorf("they have version %d, and this version of Sluice knows %d; upgrade Sluice", r.Version, recordVersion)
	}
	s := &state{objects: objects{}, lastID: r.LastID, author: r.Author, groups: r.Groups}
	for _, o := range r.Objects {
		var err error
		if s.objects[o.key], err = decode(o.Kind, o.Fields); err != nil {
			return nil, fmt.Errorf("%s: %w", o.key, err)
		}
	}
	return s, nil
}
