package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"time"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/live"
	"sluice/internal/machine"
	"sluice/internal/nft"
	"sluice/internal/program"
	"sluice/internal/resolve"
)

// Local runs programs on a machine that has no server. It is not safe for concurrent use.
type Local struct {
	*guard
	hook   string
	keeper *resolve.Keeper
}

// OpenLocal claims a state directory.
func OpenLocal(dir, hook string, log *slog.Logger) (*Local, error) {
	// A running agent has the lock, and stopping it would not help.
	if id, _ := stateDir(dir).identity(); id != nil {
		return nil, errEnrolled(stateDir(dir), id)
	}
	g, err := openGuard(dir, hook, log, lockPatience)
	if err != nil {
		return nil, err
	}
	_, floorErr := g.state.floor()
	groups, groupsErr := LocalGroups(dir)
	id, err := g.state.identity()
	switch damage := errors.Join(floorErr, groupsErr); {
	case id != nil:
		err = errEnrolled(g.state, id)
	case errors.Is(damage, disk.ErrNewer):
		err = damage
	case damage != nil:
		log.Warn("some state is damaged, and is being replaced", "error", damage)
	}
	if err != nil {
		return nil, errors.Join(err, g.close())
	}
	return &Local{g, hook, newKeeper(g.state, resolve.Config{}, groups, log)}, nil
}

func errEnrolled(state stateDir, id *identity) error {
	return fmt.Errorf(`this machine is enrolled as %s, so its rules come from the server; use "sluice apply" without --local, or stop the agent and delete %s to leave the fleet`,
		id.Device, state.path(identityFile))
}

// Close leaves the rules in force.
func (l *Local) Close() error { return l.close() }

// Restore loads the last program that was applied here.
func (l *Local) Restore() error { return l.restore(l.state.best(), false) }

// Change is a program whose groups have been resolved.
type Change struct {
	program *program.Program
	groups  map[string]live.Group
	// earlier are the groups before the change.
	earlier map[string]live.Group
	keeper  *resolve.Keeper
	// Failed are new groups that could not be resolved. The change cannot be applied if there are any.
	Failed []live.Group
	// Stale are groups that keep their last members.
	Stale []live.Group
}

func (c Change) members() program.Members {
	return withEarlier((&resolve.Groups{ByName: c.groups}).Members(), c.earlier)
}

// withEarlier adds the groups that only the program before had. Without them, a connection that one
// of them let in would pass for that of a former member, which is not cut.
func withEarlier(members program.Members, earlier map[string]live.Group) program.Members {
	all := make(program.Members, len(members))
	for name, g := range earlier {
		all[name] = g.Members
	}
	maps.Copy(all, members)
	return all
}

// Prepare resolves a program's live groups and changes nothing. Groups that are known already are
// only asked for again if refresh is set. accept lists those whose result is taken even if suspect.
func (l *Local) Prepare(ctx context.Context, p *program.Program, specs map[string]live.Spec, sources resolve.Config, refresh bool, accept []string) Change {
	used := map[string]live.Spec{}
	for _, name := range p.LiveGroups() {
		used[name] = specs[name]
	}
	c := Change{program: p, earlier: l.keeper.Groups().ByName}
	c.keeper = newKeeper(l.state, sources, c.earlier, l.log)
	c.groups, c.Failed = c.keeper.Prepare(ctx, used, refresh, accept)
	for _, name := range slices.Sorted(maps.Keys(c.groups)) {
		if c.groups[name].Problem != "" {
			c.Stale = append(c.Stale, c.groups[name])
		}
	}
	return c
}

// Preview returns what Apply would do in the kernel.
func (l *Local) Preview(c Change) (nft.Operations, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.machine.Preview(l.completed(c.program), c.members())
}

// PreviewWorkloads returns what Apply and RunHooks would do outside the table, a line each.
func (l *Local) PreviewWorkloads(ctx context.Context, c Change) []string {
	return l.work.Preview(ctx, c.program)
}

// Survey looks at what else uses the machine's ports.
func (l *Local) Survey(ctx context.Context) api.Survey { return l.work.Look(ctx) }

// RunHooks runs the hook for the modules whose ports Apply has changed. What fails is in Warning.
func (l *Local) RunHooks(ctx context.Context) { _ = l.work.RunHooks(ctx) }

// Warning says what has failed outside the table.
func (l *Local) Warning() string { return l.work.Warning() }

// Paused reports whether the machine filters nothing, whatever is applied.
func (l *Local) Paused() bool { return l.look().Pause != nil }

// Apply puts a change in force, and records it.
func (l *Local) Apply(ctx context.Context, c Change) (machine.Result, error) {
	result, err := l.change(ctx, c.program, c.members())
	if err != nil {
		return result, err
	}
	l.keeper = c.keeper
	if err = adoptOnly(l.keeper, l.state, c.groups); err == nil {
		err = l.keep(newFloor(0, c.program))
	}
	if err != nil {
		return result, fmt.Errorf("the rules are in force, but would not survive a restart: %w", err)
	}
	return result, nil
}

// Serve repairs drift and answers commands and monitors, until the returned function is called.
func (l *Local) Serve(ctx context.Context, c Service) (stop func()) {
	stopWork := background(ctx, func(ctx context.Context) { l.work.Run(ctx, func() {}) })
	stopServing := l.serve(ctx, c, func() liveStatus { return liveStatus{standing: l.look(), Warning: l.Warning()} })
	return func() {
		stopWork()
		stopServing()
	}
}

// KeepFresh refreshes the live groups of the program in force, until the context ends or a signal comes.
func (l *Local) KeepFresh(ctx context.Context, interrupt <-chan os.Signal) {
	defer background(ctx, l.keeper.Run)()
	for retry := new(backoff); ; {
		groups := l.keeper.Groups()
		var again <-chan time.Time
		if err := l.setMembers(groups.Members()); err != nil {
			l.log.Error("updating the sets", "error", err)
			again = time.After(retry.next())
		} else {
			retry = new(backoff)
		}
		select {
		case <-ctx.Done():
			return
		case <-interrupt:
			return
		case <-groups.Superseded:
		case <-again:
		}
	}
}
