// Package agent keeps one machine running the program that it is given, by a server or by a file.
//
// It knows programs and nothing of policies.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/machine"
	"sluice/internal/netif"
	"sluice/internal/pki"
	"sluice/internal/program"
)

// Config is how an agent is started.
type Config struct {
	Dir string
	// Join is a join token, or JoinFile holds one. It is needed once.
	Join, JoinFile string
	// Name is the name to ask for when joining.
	Name string
	// Servers are more addresses of the server, as host:port.
	Servers []string
	// Hook is the program to run when a module's ports change.
	Hook string
	Service
	Log *slog.Logger
}

// agent follows a server. Only Run's goroutine touches its fields; the link and the lookups wake that one.
type agent struct {
	*guard
	config  Config
	sets    *fedSets
	link    *link
	lookups *ownLookups
	// shown is the link, for other goroutines.
	shown atomic.Pointer[link]
	// telling keeps an older standing from overwriting a newer one in the report.
	telling sync.Mutex

	floor floor
	// trial is the latest program that is newer than the floor, and handout what it was read from.
	trial   trial
	handout *api.Handout
	doubt   doubt
	decoder program.Decoder

	triedRejoin time.Time
}

// Run follows the server until the context ends. The rules stay in force afterwards.
func Run(ctx context.Context, c Config) (err error) {
	// The machine is opened first, so that a lack of privilege does not use up the join token.
	g, err := openGuard(c.Dir, c.Hook, c.Log, lockPatience)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.close()) }()
	a := &agent{guard: g, config: c, lookups: &ownLookups{state: g.state, log: g.log, stop: func() {}}}
	defer func() { a.lookups.stop() }()

	id, token, err := a.credentials()
	if id != nil {
		a.follow(id.Servers)
	} else if token != nil {
		a.follow(a.withGiven(token.Servers))
	}
	// Whatever else is wrong, the floor goes in, and before the first contact.
	if startErr := a.start(ctx); err != nil {
		return errors.Join(err, startErr)
	} else if startErr != nil {
		a.log.Error("loading the last program", "error", startErr)
	}
	if err := a.recall(); err != nil {
		return err
	}
	a.packets.tally = newTally(a.state, a.log)
	defer a.serve(ctx, c.Service, a.status)()
	if token != nil {
		if id, err = a.join(ctx, *token, false); err != nil {
			return err
		}
	}
	for id != nil && err == nil {
		id, err = a.actAs(ctx, id)
	}
	return err
}

// recall reads the state. What is damaged is left out, and the server sends it again.
func (a *agent) recall() error {
	var floorErr error
	a.floor, floorErr = a.state.floor()
	fed, setsErr := a.state.groups(fedGroups)
	if err := errors.Join(floorErr, setsErr); errors.Is(err, disk.ErrNewer) {
		return err
	}
	if floorErr != nil && a.floor.Program != nil {
		_ = a.state.saveFloor(a.floor) // If the damaged copy cannot be mended, the sound one still serves.
	}
	a.sets = &fedSets{changed: newSignal(), groups: fed, unsaved: map[string]bool{}}
	if t, _ := a.state.trial(); t.Serial > a.floor.Serial && t.Program != nil { // A damaged one is tried afresh.
		a.trial = t
	}
	return nil
}

func (a *agent) status() liveStatus {
	s := liveStatus{standing: a.look(), Enrolled: true}
	if l := a.shown.Load(); l != nil {
		_, report := l.latest()
		s.Connected, s.Warning = l.connected.Load(), report.Warning
		if err := l.failure.Load(); err != nil && !s.Connected && statusOf(*err) == http.StatusUnauthorized {
			s.TurnedAway = "the server turns this machine away, and it keeps its last rules: " + (*err).Error()
		}
		if report.Failed != 0 {
			s.Failure = "the latest program was not taken: " + report.Error
		}
	}
	return s
}

func (a *agent) connect(id *identity) error {
	config, err := pki.ClientConfig(id.CA)
	if err != nil {
		return fmt.Errorf("%s: %w", a.state.path(identityFile), err)
	}
	a.link = &link{
		client: api.NewClient(id.Servers, config, id.Credential), servers: slices.Clone(id.Servers), log: a.log, guard: a.guard, sets: a.sets,
		handed: newSignal(), reported: newSignal(), turnedAway: newSignal(),
	}
	if a.floor.Serial != 0 {
		a.link.report = api.Report{Serial: a.floor.Serial, Program: a.floor.Program.Hash()}
		a.learnServers()
	}
	if a.trial.Refusal != "" {
		a.link.report.Failed, a.link.report.Error = a.trial.Serial, a.trial.Refusal
	}
	a.shown.Store(a.link)
	a.tell()
	a.tellWouldDrop()
	return nil
}

// learnServers lets the agent use replicas that were added after it joined.
func (a *agent) learnServers() {
	for _, server := range a.floor.Program.Builtins.Server {
		a.link.learn(server.String())
	}
}

// tell puts the standing in the report.
func (a *agent) tell() {
	a.telling.Lock()
	defer a.telling.Unlock()
	s := a.look()
	a.shown.Load().update(func(r *api.Report) { r.Pause, r.Drift, r.Blocks, r.ApplyTime = s.Pause, s.Drift, s.Blocks, s.ApplyTime })
}

// actAs follows the server until the context ends, or the machine has enrolled anew and has another identity.
func (a *agent) actAs(ctx context.Context, id *identity) (*identity, error) {
	if err := a.connect(id); err != nil {
		return nil, err
	}
	a.refresh(ctx)
	defer background(ctx, a.count)()
	defer background(ctx, a.link.run)()
	a.resumeWork(ctx)
	stirred := newSignal()
	defer background(ctx, func(ctx context.Context) { a.work.Run(ctx, stirred.raise) })()
	defer background(ctx, func(ctx context.Context) {
		if err := machine.WatchAddresses(ctx, stirred.raise); ctx.Err() == nil {
			a.log.Warn("changes of address will not be reported until the agent restarts", "error", err)
		}
	})()
	// A pause or a block is reported at once, also while this goroutine waits for something.
	defer background(ctx, func(ctx context.Context) {
		for problem := ""; a.changed.wait(ctx); {
			if a.tell(); a.look().Problem != problem {
				problem = a.look().Problem
				stirred.raise()
			}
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
			return nil, nil
		case <-a.link.turnedAway:
			if id := a.rejoin(ctx); id != nil {
				return id, nil
			}
		case <-a.link.handed:
		case <-a.sets.changed:
		case <-lookedUp:
		case <-stirred:
		case <-again:
		}
	}
}

// resumeWork does what the floor asks outside the table, which loading it left out.
func (a *agent) resumeWork(ctx context.Context) {
	if p := a.program(); p != nil {
		if err := a.work.Narrow(ctx, p); err != nil {
			a.log.Warn("a found firewall may have openings that the program does not", "error", err)
		}
		a.work.Open(ctx, p)
	}
	if p := a.floor.program(); p != nil {
		a.work.Deliver(p)
	}
}

// membersFor returns the live members, and false if the program names a group that has not arrived.
func (a *agent) membersFor(p *program.Program) (program.Members, bool) {
	members := withOwn(a.sets.snapshot(), a.lookups.keeper.Groups().ByName)
	return members, len(missing(p, members)) == 0
}

func (a *agent) put(ctx context.Context, p *program.Program, members program.Members) error {
	result, err := a.change(ctx, p, members)
	if err == nil {
		a.logInForce(p, result)
	}
	return err
}

// refresh brings the kernel, the disk and the report up to date with the live groups and the
// machine's addresses. It returns false if it should be tried again.
func (a *agent) refresh(ctx context.Context) bool {
	err := a.lookups.follow(ctx, a.sets.snapshot())
	if p := a.program(); p != nil {
		if members, ok := a.membersFor(p); ok {
			err = errors.Join(err, a.setMembers(members))
		}
	} else if p := a.floor.program(); p != nil {
		if members, ok := a.membersFor(p); ok {
			err = errors.Join(err, a.put(ctx, p, members))
		}
	}
	addrs, addrErr := netif.Addresses()
	warnings := []string{a.look().Problem, a.lookups.warning(), a.work.Warning()}
	if err = errors.Join(err, addrErr, a.sets.save(a.state)); err != nil {
		warnings = append(warnings, err.Error())
		a.log.Error("keeping the machine up to date", "error", err)
	}
	warning := strings.Join(slices.DeleteFunc(warnings, func(w string) bool { return w == "" }), "; ")
	a.link.update(func(r *api.Report) { r.Addresses, r.Survey, r.Warning = addrs, a.work.Survey(), warning })
	return err == nil
}
