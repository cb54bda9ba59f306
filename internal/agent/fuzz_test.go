package agent

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/nft"
	"sluice/internal/program"
)

const frozen = stateDir("testdata/format1")

// Whatever becomes of a file, a boot has rules, and they are either the floor's own or stand in for it.
func FuzzStateFile(f *testing.F) {
	sound, _ := frozen.floor()
	files := []string{floorFile, identityFile, frozen.groupPath(fedGroups, "cdn")[len(frozen)+1:], trialFile, pauseFile, blocksFile}
	for i, file := range files {
		data, _ := os.ReadFile(frozen.path(file))
		f.Add(uint8(i), data)
		f.Add(uint8(i), []byte(`{"format":1,"data":null}`))
		f.Add(uint8(i), []byte(`{"format":1,"data":{"program":null,"deadline":"2030-01-01T00:00:00Z","entries":[{"addrs":"::/0"}]}}`))
	}
	f.Fuzz(func(t *testing.T, which uint8, data []byte) {
		state := stateDir(filepath.Join(t.TempDir(), "state"))
		if err := os.CopyFS(string(state), os.DirFS(string(frozen))); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(state.path(files[int(which)%len(files)]), data, 0o600); err != nil {
			t.Fatal(err)
		}
		_, _ = state.identity()
		_, _ = state.pause()
		blocks, _ := loadEither[blockList](state, blocksFile)
		best := state.current()
		if best.program == nil || best.as == RulesInForce && best.program.Hash() != sound.Program.Hash() {
			t.Fatalf("a boot would load %+v", best)
		}
		nft.Lower(best.program).WithMembers(best.members).With((&guard{blocks: blocks}).overrides())
	})
}

func FuzzSetFeed(f *testing.F) {
	members := addrset.MustParse("192.0.2.0/24")
	for _, u := range []api.SetUpdate{{Name: "g", Added: members, Checksum: members.Checksum()}, {Name: "g", Base: "x", Removed: members}, {Name: "g", Drop: true}} {
		data, _ := json.Marshal(api.SetUpdates{Groups: []api.SetUpdate{u}})
		f.Add(data, data)
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		sets := &fedSets{changed: newSignal(), groups: map[string]storedGroup{}, unsaved: map[string]bool{}}
		for _, data := range [][]byte{first, second} {
			var m api.SetUpdates
			if json.Unmarshal(data, &m) == nil {
				_ = sets.update(m)
			}
		}
		for name, g := range sets.snapshot() {
			if g.Checksum != "" && g.Checksum != g.Members.Checksum() {
				t.Errorf("group %q claims a checksum that is not its members'", name)
			}
		}
	})
}

func FuzzProgram(f *testing.F) {
	sound, _ := frozen.floor()
	f.Add(sound.Program.Encode())
	f.Add(lockdown().Encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		if p, err := program.Decode(data); err == nil {
			if again, err := program.Decode(p.Encode()); err != nil || again.Hash() != p.Hash() {
				t.Errorf("it does not read back: %v", err)
			}
			nft.Lower(p)
		}
	})
}

func FuzzJoinToken(f *testing.F) {
	f.Add(api.JoinToken{Servers: []string{"192.0.2.1:7443"}, Pin: "p", Secret: "s"}.String())
	f.Fuzz(func(t *testing.T, text string) {
		if token, err := api.ParseJoinToken(text); err == nil {
			if again, err := api.ParseJoinToken(token.String()); err != nil || again.String() != token.String() {
				t.Errorf("%q does not read back: %v", text, err)
			}
		}
	})
}
