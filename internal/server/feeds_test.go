package server

import (
	"encoding/json"
	"fmt"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/resolve"
)

func TestSetFeedSendsDeltasAndSnapshotsAfterAGap(t *testing.T) {
	var many []string
	for i := range 5000 {
		many = append(many, fmt.Sprintf("10.%d.%d.1", i/256, i%256))
	}
	version := func(more string) resolve.Version {
		members := addrset.MustParse(append(many, more)...)
		return resolve.Version{Checksum: members.Checksum(), Members: members}
	}
	now, recent, forgotten := version("192.0.2.3"), version("192.0.2.2"), version("192.0.2.1")
	claimed := func(v resolve.Version) sentSet { return sentSet{Version: resolve.Version{Checksum: v.Checksum}} }

	for name, c := range map[string]struct {
		was     sentSet
		held    addrset.Set
		isDelta bool
	}{
		"connected all along":      {sentSet{Version: forgotten, known: true}, forgotten.Members, true},
		"back after a short while": {claimed(recent), recent.Members, true},
		"back with nothing missed": {claimed(now), now.Members, true},
		"back after a gap":         {claimed(forgotten), forgotten.Members, false},
		"new":                      {},
	} {
		u := update("g", c.was, sentSet{Version: now, known: true}, []resolve.Version{now, recent})
		wire, err := json.Marshal(u)
		if members, ok := u.Apply(c.held); err != nil || !ok || !members.Equal(now.Members) || (len(wire) < 256) != c.isDelta {
			t.Errorf("%s: %d bytes on the wire give %d ranges (checksum matches: %t)", name, len(wire), members.Len(), ok)
		}
	}
}
