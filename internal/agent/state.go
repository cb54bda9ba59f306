package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/live"
	"sluice/internal/machine"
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
	Serial  uint64         `json:"serial"`
	Program *storedProgram `json:"program"`
}

// trial is a program that has been put in force but is not yet the floor, because it may have cut
// the machine off. An agent tries whether it reaches its server; "apply --local" waits for "confirm".
type trial struct {
	floor
	// Untouched is set if there were no rules before, and is what falling back then means.
	Untouched *machine.Untouched `json:"untouched,omitempty"`
	// Refusal says why the program was given up for good.
	Refusal string `json:"refusal,omitempty"`
	// Strikes counts the times that contact with the server went and came back with the program.
	Strikes int `json:"strikes,omitempty"`

	// A local trial is undone at Deadline, or by a restart. Its groups wait here with it.
	Deadline time.Time             `json:"deadline,omitzero"`
	Groups   map[string]live.Group `json:"groups,omitempty"`
	// Hook is run once the trial is confirmed.
	Hook string `json:"hook,omitempty"`
}

func (t trial) isOpen() bool { return t.Program != nil && t.Refusal == "" }

func (t trial) awaitsConfirm() bool { return t.isOpen() && !t.Deadline.IsZero() }

// storedProgram is a program in its versioned form, which is checked when it is read.
type storedProgram struct {
	*program.Program
	// encoded is that form, if it is at hand.
	encoded []byte
}

func (p storedProgram) MarshalJSON() ([]byte, error) {
	if p.encoded != nil {
		return p.encoded, nil
	}
	return p.Encode(), nil
}

func (p *storedProgram) UnmarshalJSON(data []byte) (err error) {
	p.Program, err = program.Decode(data)
	return err
}

func newFloor(serial uint64, p *program.Program) floor {
	return floor{serial, &storedProgram{Program: p}}
}

// program returns nil for the zero floor.
func (f floor) program() *program.Program {
	if f.Program == nil {
		return nil
	}
	return f.Program.Program
}

// The files of the state directory.
const (
	identityFile = "identity.json"
	floorFile    = "floor.json"
	trialFile    = "trial.json"
	pauseFile    = "pause.json"
	blocksFile   = "blocks.json"
	countersFile = "counters.json"
	socketFile   = "agent.sock"
	downloadsDir = "downloads"
	// spare ends the name of a file's second copy.
	spare = ".spare"
)

// The two folders of groups: those that the server sent, and those that were resolved on this machine.
const (
	fedGroups = "sets"
	ownGroups = "groups"
)

func (s stateDir) path(name ...string) string {
	return filepath.Join(append([]string{string(s)}, name...)...)
}

// lock waits a little, since commands such as "load" and "pause" hold the directory for a moment.
func (s stateDir) lock(patience time.Duration) (io.Closer, error) {
	lock, err := disk.Lock(string(s))
	for start := time.Now(); errors.Is(err, disk.ErrLocked) && time.Since(start) < patience; {
		time.Sleep(50 * time.Millisecond)
		lock, err = disk.Lock(string(s))
	}
	if errors.Is(err, disk.ErrLocked) {
		return nil, fmt.Errorf("%w; stop the agent that is running here first", err)
	}
	if err != nil {
		return nil, fmt.Errorf("%w; run as root, or choose another directory with --state", err)
	}
	return lock, nil
}

// load leaves the value as it is if there is no such file.
func load[T any](s stateDir, file string, into *T) error {
	if err := disk.Load(s.path(file), stateFormat, into); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// saveTwice is for what the machine would be open without.
func saveTwice[T any](s stateDir, file string, v T) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return s.saveJSONTwice(file, data)
}

func (s stateDir) saveJSONTwice(file string, data []byte) error {
	if err := disk.SaveJSON(s.path(file+spare), stateFormat, data); err != nil {
		return err
	}
	return disk.SaveJSON(s.path(file), stateFormat, data)
}

// loadEither reads what saveTwice wrote. With the error of a damaged file it returns the spare, if that is sound.
func loadEither[T any](s stateDir, file string) (*T, error) {
	var first, second *T
	err := load(s, file, &first)
	if err == nil && first != nil {
		return first, nil
	}
	if spareErr := load(s, file+spare, &second); spareErr != nil {
		return nil, errors.Join(err, spareErr)
	}
	return second, err
}

// identity returns nil if the machine has not enrolled.
func (s stateDir) identity() (id *identity, err error) {
	if err = load(s, identityFile, &id); err != nil {
		return nil, err
	}
	return id, nil
}

func (s stateDir) saveIdentity(id *identity) error {
	return disk.Save(s.path(identityFile), stateFormat, id)
}

// floor returns the zero floor if there is none. It may return a sound one along with an error.
func (s stateDir) floor() (floor, error) {
	f, err := loadEither[wholeFloor](s, floorFile)
	if f == nil {
		return floor{}, err
	}
	return f.floor, err
}

// wholeFloor takes a file without a program for damaged.
type wholeFloor struct{ floor }

func (f *wholeFloor) UnmarshalJSON(data []byte) error {
	if err := json.Unmarshal(data, &f.floor); err != nil || f.Program != nil {
		return err
	}
	return errors.New("it holds no program")
}

// saveFloor puts the parts together itself, since package json would go through the whole program again.
func (s stateDir) saveFloor(f floor) error {
	encoded, err := f.Program.MarshalJSON()
	if err != nil {
		return err
	}
	return s.saveJSONTwice(floorFile, fmt.Appendf(nil, `{"serial":%d,"program":%s}`, f.Serial, encoded))
}

// trial returns the zero trial if there is none.
func (s stateDir) trial() (t trial, err error) {
	if err = load(s, trialFile, &t); err != nil {
		return trial{}, err
	}
	return t, nil
}

func (s stateDir) saveTrial(t trial) error { return disk.Save(s.path(trialFile), stateFormat, t) }

// pause returns nil if the machine is not paused, and so too if the file is damaged.
func (s stateDir) pause() (p *api.Pause, err error) {
	if err = load(s, pauseFile, &p); err != nil {
		return nil, err
	}
	return p, nil
}

// storedGroup has a checksum, since a group that is wrong but readable could open the machine.
type storedGroup struct {
	live.Group
	Checksum string `json:"checksum"`
	// Resolvers is set for a DNS group that the server has this machine resolve itself.
	Resolvers live.Resolvers `json:"resolver,omitzero"`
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

func (s stateDir) saveGroup(folder string, g live.Group, resolvers live.Resolvers) error {
	return disk.Save(s.groupPath(folder, g.Name), stateFormat, storedGroup{g, g.Members.Checksum(), resolvers})
}

func (s stateDir) removeGroup(folder, name string) error {
	return disk.Remove(s.groupPath(folder, name))
}

// replaceOwnGroups makes the folder of groups resolved here hold exactly the given ones.
func (s stateDir) replaceOwnGroups(before, after map[string]live.Group) (err error) {
	for _, g := range after {
		err = errors.Join(err, s.saveGroup(ownGroups, g, nil))
	}
	for name := range before {
		if _, kept := after[name]; !kept && err == nil {
			err = s.removeGroup(ownGroups, name)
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

// members returns the live members that were last stored.
func (s stateDir) members() (program.Members, error) {
	fed, fedErr := s.groups(fedGroups)
	own, ownErr := LocalGroups(string(s))
	members := withOwn(fed, own)
	for name, g := range own {
		if _, sent := members[name]; !sent && !g.Refreshed.IsZero() {
			members[name] = g.Members
		}
	}
	return members, errors.Join(fedErr, ownErr)
}

// wasUsed reports whether the directory holds any sign that Sluice has run on this machine.
func (s stateDir) wasUsed() (bool, error) {
	for _, file := range []string{identityFile, floorFile, floorFile + spare, trialFile} {
		if _, err := os.Lstat(s.path(file)); err == nil {
			return true, nil
		} else if !errors.Is(err, fs.ErrNotExist) {
			return false, fmt.Errorf("%w; run as root, or choose another directory with --state", err)
		}
	}
	return false, nil
}
