package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/program"
	"sluice/internal/resolve"
)

// fedSets is the live groups as the set feed has them. It is safe for concurrent use.
type fedSets struct {
	changed signal

	mu     sync.Mutex
	groups map[string]storedGroup
	// unsaved names the groups that changed or went since the last save.
	unsaved map[string]bool
}

func (s *fedSets) holdings() api.Holdings {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := api.Holdings{Checksums: map[string]string{}}
	for name, g := range s.groups {
		h.Checksums[name] = g.Checksum
	}
	return h
}

// update applies one message. If a group diverges from the server's, it keeps its members but
// disowns their checksum, and the error restarts the feed, which then sends a snapshot.
func (s *fedSets) update(m api.SetUpdates) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.changed.raise()
	for _, u := range m.Groups {
		held := s.groups[u.Name]
		if u.Drop {
			delete(s.groups, u.Name)
			s.unsaved[u.Name] = true
			continue
		}
		members, ok := u.Apply(held.Members)
		if !ok {
			if held.Checksum = ""; held.Name != "" {
				s.groups[u.Name] = held
			}
			return fmt.Errorf("group %s has diverged from the server's, and is being fetched whole", u.Name)
		}
		g := storedGroup{Group: live.Group{Name: u.Name, Members: members}, Checksum: u.Checksum}
		if u.Local != nil {
			g.Spec, g.Resolvers = u.Local.Spec, u.Local.Resolvers
		}
		if g.Checksum != held.Checksum || !slices.Equal(g.Resolvers, held.Resolvers) || !reflect.DeepEqual(g.Spec, held.Spec) {
			s.groups[u.Name], s.unsaved[u.Name] = g, true
		}
	}
	return nil
}

func (s *fedSets) snapshot() map[string]storedGroup {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.groups)
}

// save writes what has changed to disk.
func (s *fedSets) save(state stateDir) (err error) {
	s.mu.Lock()
	groups, unsaved := maps.Clone(s.groups), s.unsaved
	s.unsaved = map[string]bool{}
	s.mu.Unlock()
	for name := range unsaved {
		if g, ok := groups[name]; ok {
			err = errors.Join(err, state.saveGroup(fedGroups, g.Group, g.Resolvers))
		} else {
			err = errors.Join(err, state.removeGroup(fedGroups, name))
		}
	}
	if err != nil {
		s.mu.Lock()
		maps.Copy(s.unsaved, unsaved)
		s.mu.Unlock()
	}
	return err
}

// ownLookups resolves DNS groups with the device's own resolver.
type ownLookups struct {
	state     stateDir
	log       *slog.Logger
	resolvers live.Resolvers
	keeper    *resolve.Keeper
	// stop ends the keeper, and waits for that.
	stop func()
}

// follow brings the lookups into line with what the server asks for.
func (o *ownLookups) follow(ctx context.Context, fed map[string]storedGroup) error {
	wanted, resolvers := map[string]live.Group{}, live.Resolvers(nil)
	for name, g := range fed {
		if g.Resolvers != nil {
			wanted[name], resolvers = live.Group{Name: name, Spec: g.Spec}, g.Resolvers
		}
	}
	if o.keeper == nil || !slices.Equal(resolvers, o.resolvers) {
		o.stop()
		saved, _ := LocalGroups(string(o.state)) // What is damaged is looked up again.
		o.resolvers, o.keeper = resolvers, newKeeper(o.state, resolve.Config{Resolvers: resolvers}, saved, o.log)
		o.stop = func() {}
		if err := o.adopt(wanted); err != nil {
			return err
		}
		o.stop = background(ctx, o.keeper.Run)
	}
	return o.adopt(wanted)
}

func (o *ownLookups) adopt(wanted map[string]live.Group) error {
	current := o.keeper.Groups().ByName
	if maps.EqualFunc(current, wanted, func(a, b live.Group) bool { return reflect.DeepEqual(a.Spec, b.Spec) }) {
		return nil
	}
	return adoptOnly(o.keeper, o.state, wanted)
}

// withOwn returns the server's members, except for groups of which the device has resolved every name itself.
func withOwn(fed map[string]storedGroup, own map[string]live.Group) program.Members {
	members := program.Members{}
	for name, g := range fed {
		members[name] = g.Members
	}
	for name, g := range own {
		if _, sent := members[name]; sent && g.Complete() {
			members[name] = g.Members
		} else if sent {
			members[name] = members[name].Union(g.Members)
		}
	}
	return members
}

// warning says which lookups are failing.
func (o *ownLookups) warning() string {
	var problems []string
	for name, g := range o.keeper.Groups().ByName {
		if g.Problem != "" {
			problems = append(problems, fmt.Sprintf("group %s is stale here: %s", name, g.Problem))
		}
	}
	slices.Sort(problems)
	return strings.Join(problems, "; ")
}

func newKeeper(state stateDir, sources resolve.Config, saved map[string]live.Group, log *slog.Logger) *resolve.Keeper {
	sources.CacheDir = state.path(downloadsDir)
	return resolve.NewKeeper(resolve.New(sources), saved, func(g live.Group) error { return state.saveGroup(ownGroups, g, nil) }, log)
}

// adoptOnly has a keeper keep the given groups and no others.
func adoptOnly(k *resolve.Keeper, state stateDir, groups map[string]live.Group) error {
	before := k.Groups().ByName
	return k.Adopt(groups, func(string) bool { return false }, func(after map[string]live.Group) error { return state.replaceOwnGroups(before, after) })
}

// background runs f until the returned function is called, which waits for it.
func background(ctx context.Context, f func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { f(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}
