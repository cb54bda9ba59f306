package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"sluice/internal/disk"
	"sluice/internal/live"
	"sluice/internal/pki"
	"sluice/internal/program"
)

// stateFormat is the version of every file in the state directory.
const stateFormat = 1

// stateDir is where a machine keeps what it needs in order to filter with no server.
type stateDir string

// identity is how an enrolled machine finds the server and who it is there.
type identity struct {
	Device     string   `json:"device"`
	Servers    []string `json:"servers"`
	CA         string   `json:"ca"`
	Credential string   `json:"credential"`
	// Token is the hash of the join token, so that a command line that still has it keeps working.
	Token string `json:"token"`
}

// floor is the program that the machine never goes back from. Its serial is zero unless the server issued it.
type floor struct {
	Serial  uint64
	Program *program.Program
}

type storedFloor struct {
	Serial  uint64          `json:"serial"`
	Program json.RawMessage `json:"program"`
}

// The two folders of groups: those that the server sent, and those that were resolved on this machine.
const (
	fedGroups = "sets"
	ownGroups = "groups"
)

func (s stateDir) path(name ...string) string {
	return filepath.Join(append([]string{string(s)}, name...)...)
}

func (s stateDir) lock() (io.Closer, error) {
	lock, err := disk.Lock(string(s))
	if errors.Is(err, disk.ErrLocked) {
		return nil, fmt.Errorf("%w; stop the agent that is running here first", err)
	}
	if err != nil {
		return nil, fmt.Errorf("%w; run as root, or choose another directory with --state", err)
	}
	return lock, nil
}

// identity returns nil if the machine has not enrolled.
func (s stateDir) identity() (id *identity, err error) {
	if err = disk.Load(s.path("identity.json"), stateFormat, &id); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return id, err
}

func (s stateDir) saveIdentity(id *identity) error {
	return disk.Save(s.path("identity.json"), stateFormat, id)
}

// floor returns the zero floor if there is none.
func (s stateDir) floor() (f floor, err error) {
	var stored storedFloor
	switch err = disk.Load(s.path("floor.json"), stateFormat, &stored); {
	case errors.Is(err, fs.ErrNotExist):
		return f, nil
	case err != nil:
		return f, err
	}
	if f.Program, err = program.Decode(stored.Program); err != nil {
		return floor{}, fmt.Errorf("%s: %w", s.path("floor.json"), err)
	}
	f.Serial = stored.Serial
	return f, nil
}

func (s stateDir) saveFloor(f floor) error {
	return disk.Save(s.path("floor.json"), stateFormat, storedFloor{f.Serial, f.Program.Encode()})
}

// storedGroup has a checksum, since a group that is wrong but readable could open the machine.
type storedGroup struct {
	live.Group
	Checksum string `json:"checksum"`
	// Resolver is set for a DNS group that the server has this machine resolve itself.
	Resolver netip.AddrPort `json:"resolver,omitzero"`
}

func (s stateDir) groupPath(folder, name string) string {
	return s.path(folder, pki.Hash(name)[:32]+".json")
}

// groups returns those that are sound, and an error for each that is not.
func (s stateDir) groups(folder string) (map[string]storedGroup, error) {
	groups := map[string]storedGroup{}
	entries, err := os.ReadDir(s.path(folder))
	if errors.Is(err, fs.ErrNotExist) {
		return groups, nil
	}
	errs := []error{err}
	for _, entry := range entries {
		var g storedGroup
		path := s.path(folder, entry.Name())
		if !strings.HasSuffix(path, ".json") {
			continue
		}
		if err := disk.Load(path, stateFormat, &g); err != nil {
			errs = append(errs, err)
		} else if g.Members.Checksum() != g.Checksum {
			errs = append(errs, fmt.Errorf("%s is damaged: it does not match its checksum", path))
		} else {
			groups[g.Name] = g
		}
	}
	return groups, errors.Join(errs...)
}

func (s stateDir) saveGroup(folder string, g live.Group, resolver netip.AddrPort) error {
	return disk.Save(s.groupPath(folder, g.Name), stateFormat, storedGroup{g, g.Members.Checksum(), resolver})
}

func (s stateDir) removeGroup(folder, name string) error {
	if err := os.Remove(s.groupPath(folder, name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// replaceOwnGroups makes the folder of groups resolved here hold exactly the given ones.
func (s stateDir) replaceOwnGroups(before, after map[string]live.Group) (err error) {
	for _, g := range after {
		err = errors.Join(err, s.saveGroup(ownGroups, g, netip.AddrPort{}))
	}
	for name := range before {
		if _, kept := after[name]; !kept {
			err = errors.Join(err, s.removeGroup(ownGroups, name))
		}
	}
	return err
}

// LocalGroups returns the live groups that were resolved on this machine.
func LocalGroups(dir string) (map[string]live.Group, error) {
	stored, err := stateDir(dir).groups(ownGroups)
	groups := map[string]live.Group{}
	for name, g := range stored {
		groups[name] = g.Group
	}
	return groups, err
}
