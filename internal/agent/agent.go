// Package agent keeps one machine running the program that it is given, by a server or by a file.
//
// It knows programs and nothing of policies.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/machine"
	"sluice/internal/pki"
	"sluice/internal/program"
)

// Config is how an agent is started.
type Config struct {
	Dir string
	// Join is a join token. It is needed once.
	Join string
	Log  *slog.Logger
}

// agent owns the machine. Only Run's goroutine touches it; the link and the lookups wake that one.
type agent struct {
	log     *slog.Logger
	state   stateDir
	machine *machine.Machine
	link    *link
	lookups *ownLookups
	// servers are the addresses that this agent dials. They pass whatever a program says.
	servers []netip.AddrPort

	floor floor
	// running is in the kernel. It is nil until this process has put something there.
	running *program.Program
	// refused is a serial that cannot be taken however often it is tried.
	refused uint64
}

// Run follows the server until the context ends. The rules stay in force afterwards.
func Run(ctx context.Context, c Config) (err error) {
	a := &agent{log: c.Log, state: stateDir(c.Dir)}
	lock, err := a.state.lock()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lock.Close()) }()

	// Whatever is damaged is left out: the kernel keeps what it has until the server has sent it again.
	var floorErr error
	a.floor, floorErr = a.state.floor()
	fed, setsErr := a.state.groups(fedGroups)
	if err := errors.Join(floorErr, setsErr); errors.Is(err, disk.ErrNewer) {
		return err
	} else if err != nil {
		a.log.Warn("some state is damaged; the rules in force stay until the server has sent it again", "error", err)
	}
	// The machine is opened first, so that a lack of privilege does not use up the join token.
	if a.machine, err = machine.Open(a.floor.Program); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, a.machine.Close()) }()
	if err := a.connect(ctx, c.Join, fed); err != nil {
		return errors.Join(err, guardBare(a.machine, a.floor.Program, membersOf(fed), a.log))
	}
	a.lookups = &ownLookups{state: a.state, log: a.log, stop: func() {}}
	defer func() { a.lookups.stop() }()

	// The floor goes in before the first contact, so a machine filters even with no network.
	a.refresh(ctx)
	defer background(ctx, a.link.run)()
	moved := newSignal()
	defer background(ctx, func(ctx context.Context) {
		if err := machine.WatchAddresses(ctx, moved.raise); ctx.Err() == nil {
			a.log.Warn("changes of address will not be reported until the agent restarts", "error", err)
		}
	})()

	for retry := new(backoff); ; {
		keeper := a.lookups.keeper
		lookedUp := keeper.Groups().Superseded
		var again <-chan time.Time
		if ok := a.refresh(ctx); a.takeHandout(ctx) && ok {
			retry = new(backoff)
		} else {
			again = time.After(retry.next())
		}
		if keeper != a.lookups.keeper {
			continue // The resolver has changed, and it is the new keeper that must be listened to.
		}
		select {
		case <-ctx.Done():
			return nil
		case <-a.link.handed:
		case <-a.link.sets.changed:
		case <-lookedUp:
		case <-moved:
		case <-again:
		}
	}
}

func (a *agent) connect(ctx context.Context, token string, fed map[string]storedGroup) error {
	id, joined, err := identify(ctx, a.state, token)
	if err != nil {
		return err
	}
	if joined {
		// Serials from an earlier enrolment mean nothing now. The program stays until the first new one.
		if a.floor.Serial = 0; a.floor.Program != nil {
			err = a.state.saveFloor(a.floor)
		}
		if err = errors.Join(err, a.state.saveIdentity(id)); err != nil {
			return err
		}
		a.log.Info("enrolled", "device", id.Device)
	}
	config, err := pki.ClientConfig(id.CA)
	if err != nil {
		return fmt.Errorf("%s: %w", a.state.path("identity.json"), err)
	}
	for _, server := range id.Servers {
		if addr, err := netip.ParseAddrPort(server); err == nil && !addr.Addr().IsLoopback() {
			a.servers = append(a.servers, addr)
		}
	}
	a.link = &link{
		client: api.NewClient(id.Servers, config, id.Credential), log: a.log, handed: newSignal(), reported: newSignal(),
		sets: &fedSets{changed: newSignal(), groups: fed, unsaved: map[string]bool{}},
	}
	if a.floor.Serial != 0 {
		a.link.report = api.Report{Serial: a.floor.Serial, Program: a.floor.Program.Hash()}
	}
	return nil
}

// membersFor returns the live members, and false if the program names a group that has not arrived.
// Taking that one for empty would open whatever it is there to keep out.
func (a *agent) membersFor(p *program.Program) (program.Members, bool) {
	members := a.lookups.members(a.link.sets.snapshot())
	return members, len(missing(p, members)) == 0
}

func missing(p *program.Program, members program.Members) []string {
	return slices.DeleteFunc(p.LiveGroups(), func(name string) bool {
		_, ok := members[name]
		return ok
	})
}

// guardBare is for when an agent cannot start as it should. If the kernel has no rules, as after a
// boot, it loads the last program, erring on the side of refusal for any group whose members are lost.
func guardBare(m *machine.Machine, last *program.Program, members program.Members, log *slog.Logger) error {
	if last == nil || !m.IsBare() {
		return nil
	}
	lost := missing(last, members)
	_, err := m.Run(last.Lacking(lost), members)
	if err == nil {
		log.Warn("the last program is in force", "without_groups", lost)
	}
	return err
}

func (a *agent) run(p *program.Program, members program.Members) error {
	result, err := a.machine.Run(p.WithServer(a.servers), members)
	if err != nil {
		a.running = nil
		return err
	}
	a.running = p
	a.log.Info("program in force", "program", p.Hash(), "kernel", result.Operations.String(), "connections_cut", result.Cut)
	return nil
}

// refresh brings the kernel, the disk and the report up to date with the live groups and the
// machine's addresses. It returns false if it should be tried again.
func (a *agent) refresh(ctx context.Context) bool {
	err := a.lookups.follow(ctx, a.link.sets.snapshot())
	switch p := a.running; {
	case p != nil:
		if members, ok := a.membersFor(p); ok {
			ops, setErr := a.machine.SetMembers(members)
			if err = errors.Join(err, setErr); !ops.IsZero() {
				a.log.Info("sets updated", "kernel", ops.String())
			}
		}
	case a.floor.Program != nil:
		if members, ok := a.membersFor(a.floor.Program); ok {
			err = errors.Join(err, a.run(a.floor.Program, members))
		} else {
			err = errors.Join(err, guardBare(a.machine, a.floor.Program.WithServer(a.servers), members, a.log))
		}
	}
	addrs, addrErr := machine.Addresses()
	warning := a.lookups.warning()
	if err = errors.Join(err, addrErr, a.link.sets.save(a.state)); err != nil {
		warning = err.Error()
		a.log.Error("keeping the machine up to date", "error", err)
	}
	a.link.update(func(r *api.Report) { r.Addresses, r.Warning = addrs, warning })
	return err == nil
}

// takeHandout moves to the latest program, if there is a new one. It returns false if it should be tried again.
func (a *agent) takeHandout(ctx context.Context) bool {
	h, _ := a.link.latest()
	if h.Serial <= a.floor.Serial || h.Serial == a.refused {
		return true
	}
	p, err := program.Decode(h.Program)
	if err != nil {
		a.refused = h.Serial
	} else if members, ok := a.membersFor(p); !ok {
		return true // The set feed will wake us.
	} else {
		err = a.take(ctx, h.Serial, p, members)
	}
	if err != nil && ctx.Err() == nil {
		a.log.Error("the program was not taken", "revision", h.Revision, "generation", h.Generation, "error", err)
		a.link.update(func(r *api.Report) { r.Failed, r.Error = h.Serial, err.Error() })
		return a.refused == h.Serial
	}
	return true
}

// take applies a program, makes sure that it has not cut the agent off, makes it the floor, and only then confirms it.
func (a *agent) take(ctx context.Context, serial uint64, p *program.Program, members program.Members) error {
	// A program is only blamed if contact goes and comes back with it twice: once may be the network.
	for strikes := 0; ; {
		if err := a.run(p, members); err != nil {
			return err
		}
		cause := a.link.reachable(ctx)
		if cause == nil || ctx.Err() != nil {
			break
		}
		if !a.fallBack() || a.link.reachable(ctx) != nil {
			// Falling back did not help, so the server or the network is down. That undoes nothing.
			if err := a.run(p, members); err != nil {
				return err
			}
			break
		}
		if strikes++; strikes == 2 {
			a.refused = serial
			return fmt.Errorf("it cut the agent off, so the one before is back in force: %w; mend the policy, or apply it again to retry", cause)
		}
	}
	next := floor{serial, p}
	if err := errors.Join(ctx.Err(), a.link.sets.save(a.state)); err != nil {
		return err
	}
	if err := a.state.saveFloor(next); err != nil {
		return fmt.Errorf("it is in force, but would not survive a restart: %w", err)
	}
	a.floor = next
	a.link.update(func(r *api.Report) { r.Serial, r.Program, r.Failed, r.Error = serial, p.Hash(), 0, "" })
	return nil
}

// fallBack returns to the floor, or to no rules if this was the machine's very first program.
func (a *agent) fallBack() bool {
	if a.floor.Program == nil {
		a.running = nil
		return a.machine.Withdraw()
	}
	members, ok := a.membersFor(a.floor.Program)
	return ok && a.run(a.floor.Program, members) == nil
}
