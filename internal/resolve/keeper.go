package resolve

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/live"
	"sluice/internal/program"
)

// Groups is the live groups at one moment. It is immutable.
type Groups struct {
	ByName map[string]live.Group
	// Superseded is closed once there is a later one.
	Superseded chan struct{}
	// versions has each group's members as they are, then as they were a few changes back.
	versions map[string][]Version
}

// Version is a group's members with their checksum.
type Version struct {
	Checksum string
	Members  addrset.Set
}

// keptVersions is how many changes an agent may miss and still be sent a delta.
const keptVersions = 4

// Versions returns a group's current members, then earlier ones. It is empty for an unknown group.
func (g *Groups) Versions(name string) []Version { return g.versions[name] }

// Members returns the members of the groups that have ever been resolved.
func (g *Groups) Members() program.Members {
	members := program.Members{}
	for name, group := range g.ByName {
		if !group.Refreshed.IsZero() {
			members[name] = group.Members
		}
	}
	return members
}

// Keeper refreshes live groups when they are due. It is safe for concurrent use.
type Keeper struct {
	resolver *Resolver
	// save stores a group before anyone sees its change.
	save func(live.Group) error
	log  *slog.Logger

	mu     sync.Mutex
	groups *Groups
	// busy has, for each group being refreshed, a channel that is closed when that ends.
	busy map[string]chan struct{}
	// swept is when unused downloads were last deleted, or zero if the groups have been redefined since.
	swept time.Time
}

// NewKeeper starts from groups that were saved earlier.
func NewKeeper(r *Resolver, saved map[string]live.Group, save func(live.Group) error, log *slog.Logger) *Keeper {
	k := &Keeper{resolver: r, save: save, log: log, groups: &Groups{Superseded: make(chan struct{})}, busy: map[string]chan struct{}{}}
	k.publish(saved)
	return k
}

// Groups returns the groups as they are now.
func (k *Keeper) Groups() *Groups {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.groups
}

func (k *Keeper) publish(byName map[string]live.Group) {
	next := &Groups{ByName: map[string]live.Group{}, Superseded: make(chan struct{}), versions: map[string][]Version{}}
	for name, g := range byName {
		versions := k.groups.versions[name]
		if len(versions) == 0 || !versions[0].Members.Equal(g.Members) {
			versions = append([]Version{{g.Members.Checksum(), g.Members}}, versions[:min(len(versions), keptVersions)]...)
		}
		next.ByName[name], next.versions[name] = g, versions
	}
	close(k.groups.Superseded)
	k.groups = next
}

// Prepare resolves the groups that are new or whose members were edited, or with refresh all of them,
// and changes nothing yet. It also returns those that could not be resolved and have no members to
// fall back on. accept lists those whose result is taken even if suspect.
func (k *Keeper) Prepare(ctx context.Context, specs map[string]live.Spec, refresh bool, accept []string) (map[string]live.Group, []live.Group) {
	current := k.Groups().ByName
	prepared := map[string]live.Group{}
	var fresh []live.Group
	for _, name := range slices.Sorted(maps.Keys(specs)) {
		if specs[name].Type == live.Devices && k.resolver.Fleet {
			continue
		}
		g, known := current[name]
		if known = known && g.Spec.SameMembers(specs[name]); !known {
			g = g.Redefined(specs[name])
		}
		if g.Name, g.Spec = name, specs[name]; known && !refresh && !slices.Contains(accept, name) {
			prepared[name] = g
		} else {
			fresh = append(fresh, g)
		}
	}
	var failed []live.Group
	for _, g := range k.resolver.Refresh(ctx, fresh) {
		if slices.Contains(accept, g.Name) {
			g, _ = g.Accept(time.Now())
		}
		if prepared[g.Name] = g; !g.Complete() {
			failed = append(failed, g)
		}
	}
	return prepared, failed
}

// Adopt switches to prepared groups, and keeps of the others those that retain names.
// store must save the new whole, in place of the old; if it fails, nothing changes.
func (k *Keeper) Adopt(prepared map[string]live.Group, retain func(name string) bool, store func(map[string]live.Group) error) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	next := maps.Clone(k.groups.ByName)
	maps.DeleteFunc(next, func(name string, _ live.Group) bool { return !retain(name) })
	for name, g := range prepared {
		if current, ok := k.groups.ByName[name]; ok && current.Spec.SameMembers(g.Spec) && !current.Checked.Before(g.Checked) {
			current.Spec = g.Spec // It may have been refreshed since it was prepared.
			g = current
		}
		next[name] = rescheduled(g)
	}
	if err := store(next); err != nil {
		return err
	}
	k.swept = time.Time{}
	k.publish(next)
	return nil
}

// rescheduled brings a group's next refresh forward if its period was shortened.
func rescheduled(g live.Group) live.Group {
	if due := g.Refreshed.Add(g.Spec.Period()); g.Problem == "" && due.Before(g.Next) {
		g.Next = due
	}
	return g
}

// Refresh asks the sources of some groups now, and returns once the result is stored.
// Other groups that the same downloads serve are refreshed along with them.
func (k *Keeper) Refresh(ctx context.Context, names ...string) error {
	for {
		k.mu.Lock()
		var underWay chan struct{}
		for _, name := range names {
			if k.busy[name] != nil {
				underWay = k.busy[name]
			}
		}
		if underWay == nil {
			run := k.begin(names)
			k.mu.Unlock()
			return run(ctx)
		}
		k.mu.Unlock()
		select { // That one may have read the source before the caller changed it.
		case <-underWay:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// begin claims groups for a refresh, and returns the work, which is to be done without the lock.
func (k *Keeper) begin(names []string) func(context.Context) error {
	var batch []live.Group
	done := make(chan struct{})
	for name, g := range k.groups.ByName {
		if k.busy[name] == nil && slices.ContainsFunc(names, func(asked string) bool {
			return asked == name || k.resolver.share(k.groups.ByName[asked].Spec, g.Spec)
		}) {
			batch, k.busy[name] = append(batch, g), done
		}
	}
	return func(ctx context.Context) error {
		results := k.resolver.Refresh(ctx, batch)
		k.mu.Lock()
		defer k.mu.Unlock()
		defer close(done)
		var valid []live.Group
		for i, g := range batch {
			delete(k.busy, g.Name)
			// Being interrupted says nothing about the source, and a late result must not undo an accept or an edit.
			if now, ok := k.groups.ByName[g.Name]; ok && ctx.Err() == nil && now.Checked.Equal(g.Checked) && now.Spec.SameMembers(g.Spec) {
				if result := &results[i]; now.Spec.Refresh != g.Spec.Refresh || now.Spec.Grace != g.Spec.Grace {
					result.Spec = now.Spec
					*result = rescheduled(*result)
				}
				valid = append(valid, results[i])
			}
		}
		return errors.Join(ctx.Err(), k.record(valid))
	}
}

// record stores and publishes new states of groups.
func (k *Keeper) record(results []live.Group) (err error) {
	next := maps.Clone(k.groups.ByName)
	for _, g := range results {
		before := next[g.Name]
		if saveErr := k.save(g); saveErr != nil {
			g, err = before.Fail("its new members could not be stored: "+saveErr.Error(), time.Now()), saveErr
		}
		if g.Problem != "" && g.Problem != before.Problem {
			k.log.Warn("group is stale and keeps its members", "group", g.Name, "reason", g.Problem)
		} else if !g.Members.Equal(before.Members) {
			k.log.Info("group changed", "group", g.Name, "ranges", g.Members.Len(), "added", g.Changes[0].Added, "removed", g.Changes[0].Removed)
		}
		next[g.Name] = g
	}
	k.publish(next)
	return err
}

// ErrNothingHeld says that a group has no suspect result to accept.
var ErrNothingHeld = errors.New("no result is being held back")

// Accept takes the result that was held back for a group.
func (k *Keeper) Accept(name string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	g, ok := k.groups.ByName[name].Accept(time.Now())
	if !ok {
		return ErrNothingHeld
	}
	return k.record([]live.Group{g})
}

// Run refreshes groups as they fall due, until the context ends. A slow source delays no other.
func (k *Keeper) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	for ctx.Err() == nil {
		k.mu.Lock()
		groups, wait := k.groups, time.Hour
		for name, g := range groups.ByName {
			switch due := time.Until(g.Next); {
			case k.busy[name] != nil, g.Spec.Type == live.Devices:
			case due > 0:
				wait = min(wait, due)
			default:
				run := k.begin([]string{name})
				running.Go(func() { _ = run(ctx) }) // A failure is logged, and kept with the group.
			}
		}
		if time.Since(k.swept) > time.Hour {
			k.swept = time.Now()
			running.Go(func() { k.resolver.sweep(ctx, groups.ByName) })
		}
		k.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-groups.Superseded:
		case <-time.After(wait):
		}
	}
}
