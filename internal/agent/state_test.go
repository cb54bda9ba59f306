package agent

import (
	"errors"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/api"
)

// The files in testdata were written by the first version, and must never be edited or remade.
func TestFormat1OpensWhole(t *testing.T) {
	state := stateDir("testdata/format1")
	id, idErr := state.identity()
	f, floorErr := state.floor()
	sets, setsErr := state.groups(fedGroups)
	if err := errors.Join(idErr, floorErr, setsErr); err != nil {
		t.Fatal(err)
	}
	if id.Device != "edge" || f.Serial != 2 || len(f.Program.Gates) < 2 || sets["cdn"].Members.String() != "203.0.113.0/25" {
		t.Errorf("got %+v, %+v and %+v", id, f, sets)
	}
}

func TestDivergedGroupIsKeptButDisowned(t *testing.T) {
	have, theirs := addrset.MustParse("192.0.2.1"), addrset.MustParse("192.0.2.3", "192.0.2.5")
	sets := &fedSets{changed: newSignal(), groups: map[string]storedGroup{}, unsaved: map[string]bool{}}
	send := func(u api.SetUpdate) error {
		u.Name = "g"
		return sets.update(api.SetUpdates{Groups: []api.SetUpdate{u}})
	}
	if err := send(api.SetUpdate{Added: have, Checksum: have.Checksum()}); err != nil {
		t.Fatal(err)
	}

	err := send(api.SetUpdate{Base: "something else", Added: addrset.MustParse("192.0.2.5"), Checksum: theirs.Checksum()})
	if err == nil || !sets.snapshot()["g"].Members.Equal(have) || sets.holdings().Checksums["g"] != "" {
		t.Errorf("a delta on other members gave %v, and left %+v", err, sets.snapshot())
	}
	if err := send(api.SetUpdate{Added: theirs, Checksum: theirs.Checksum()}); err != nil || !sets.snapshot()["g"].Members.Equal(theirs) {
		t.Errorf("the snapshot gave %v, and left %+v", err, sets.snapshot())
	}
}
