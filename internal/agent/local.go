package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"slices"
	"time"

	"sluice/internal/disk"
	"sluice/internal/live"
	"sluice/internal/machine"
	"sluice/internal/nft"
	"sluice/internal/program"
	"sluice/internal/resolve"
)

// Local runs programs on a machine that has no server. It is not safe for concurrent use.
type Local struct {
	log     *slog.Logger
	state   stateDir
	lock    io.Closer
	machine *machine.Machine
	keeper  *resolve.Keeper
	// last is the program that was recorded when the directory was opened.
	last *program.Program
}

// OpenLocal claims a state directory.
func OpenLocal(dir string, log *slog.Logger) (l *Local, err error) {
	l = &Local{log: log, state: stateDir(dir)}
	if l.lock, err = l.state.lock(); err != nil {
		return nil, err
	}
	floor, floorErr := l.state.floor()
	groups, groupsErr := LocalGroups(dir)
	id, err := l.state.identity()
	switch damage := errors.Join(floorErr, groupsErr); {
	case id != nil:
		err = fmt.Errorf(`this machine is enrolled as %s, so its rules come from the server; use "sluice apply" without --local, or delete %s to leave the fleet`,
			id.Device, l.state.path("identity.json"))
	case errors.Is(damage, disk.ErrNewer):
		err = damage
	case damage != nil:
		log.Warn("some state is damaged, and is being replaced", "error", damage)
	}
	if err == nil {
		l.machine, err = machine.Open(floor.Program)
	}
	if err != nil {
		return nil, errors.Join(err, l.lock.Close())
	}
	l.last, l.keeper = floor.Program, newKeeper(l.state, resolve.Config{}, groups, log)
	return l, nil
}

// Close leaves the rules in force.
func (l *Local) Close() error { return errors.Join(l.machine.Close(), l.lock.Close()) }

// Restore loads the last program that was applied here, if the kernel has no rules.
func (l *Local) Restore() error {
	return guardBare(l.machine, l.last, l.keeper.Groups().Members(), l.log)
}

// Change is a program whose groups have been resolved.
type Change struct {
	program *program.Program
	groups  map[string]live.Group
	keeper  *resolve.Keeper
	// Failed are new groups that could not be resolved. The change cannot be applied if there are any.
	Failed []live.Group
	// Stale are groups that keep their last members.
	Stale []live.Group
}

func (c Change) members() program.Members { return (&resolve.Groups{ByName: c.groups}).Members() }

// Prepare resolves a program's live groups and changes nothing. Groups that are known already are
// only asked for again if refresh is set. accept lists those whose result is taken even if suspect.
func (l *Local) Prepare(ctx context.Context, p *program.Program, specs map[string]live.Spec, sources resolve.Config, refresh bool, accept []string) Change {
	used := map[string]live.Spec{}
	for _, name := range p.LiveGroups() {
		used[name] = specs[name]
	}
	c := Change{program: p, keeper: newKeeper(l.state, sources, l.keeper.Groups().ByName, l.log)}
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
	return l.machine.Preview(c.program, c.members())
}

// Apply puts a change in force, and records it.
func (l *Local) Apply(c Change) (machine.Result, error) {
	result, err := l.machine.Run(c.program, c.members())
	if err != nil {
		return result, err
	}
	l.keeper = c.keeper
	if err := errors.Join(adoptOnly(l.keeper, l.state, c.groups), l.state.saveFloor(floor{Program: c.program})); err != nil {
		return result, fmt.Errorf("the rules are in force, but could not be recorded: %w", err)
	}
	return result, nil
}

// KeepFresh refreshes the live groups of the program in force, until the context ends or a signal comes.
func (l *Local) KeepFresh(ctx context.Context, interrupt <-chan os.Signal) {
	defer background(ctx, l.keeper.Run)()
	for retry := new(backoff); ; {
		groups := l.keeper.Groups()
		var again <-chan time.Time
		if ops, err := l.machine.SetMembers(groups.Members()); err != nil {
			l.log.Error("updating the sets", "error", err)
			again = time.After(retry.next())
		} else if retry = new(backoff); !ops.IsZero() {
			l.log.Info("sets updated", "kernel", ops.String())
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
