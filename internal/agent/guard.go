package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"sluice/internal/api"
	"sluice/internal/machine"
	"sluice/internal/program"
	"sluice/internal/workload"
)

// guard has the state directory and the kernel, and keeps in force what it was last given. It is safe
// for concurrent use, and never waits for a network or another program while it holds its mutex. So
// repairs, blocks and pauses go on whatever its owner is busy with.
type guard struct {
	log   *slog.Logger
	state stateDir
	lock  io.Closer
	// work runs other programs, and but for Closing and ClosingVersion is never called with the mutex held.
	work *workload.Keeper
	// changed is raised when the standing may have changed.
	changed signal
	// inKernel is for reading logged packets, which must not wait for the mutex.
	inKernel atomic.Pointer[loaded]
	packets  packetLog

	mu      sync.Mutex
	machine *machine.Machine
	// servers pass whatever a program says.
	servers []netip.AddrPort
	// running is the program in force as it was given. It is nil if there is none, or only a makeshift.
	running *program.Program
	// closing is the version of the vacated ports that were closed along with it.
	closing int
	// pause and blocks are what should be in force, and settled says that they are, and are stored.
	pause   *api.Pause
	blocks  *blockList
	settled bool
	// storedBlocks are those on the disk.
	storedBlocks *blockList
	standing     standing
}

// standing is what is in force, as opposed to what should be.
type standing struct {
	Rules Rules      `json:"rules"`
	Pause *api.Pause `json:"pause,omitempty"`
	// Blocks is their version, and Blocked their number.
	Blocks    string        `json:"blocks,omitempty"`
	Blocked   int           `json:"blocked,omitempty"`
	Drift     api.Drift     `json:"drift"`
	ApplyTime time.Duration `json:"apply_time"`
	// Problem is why the last round could not put something right.
	Problem string `json:"problem,omitempty"`
}

// lockPatience is how long a process waits for another to be done with the directory.
const lockPatience = 2 * time.Second

func newGuard(dir, hook string, log *slog.Logger) *guard {
	work := workload.New(workload.Config{Dir: dir, Hook: hook, Log: log})
	return &guard{log: log, state: stateDir(dir), work: work, changed: newSignal(), standing: standing{Rules: RulesUnknown}}
}

func openGuard(dir, hook string, log *slog.Logger, patience time.Duration) (g *guard, err error) {
	g = newGuard(dir, hook, log)
	if g.lock, err = g.state.lock(patience); err != nil {
		return nil, err
	}
	if err := g.open(); err != nil {
		return nil, errors.Join(err, g.lock.Close())
	}
	return g, nil
}

// open reads the overrides and connects to the kernel. It changes neither.
func (g *guard) open() (err error) {
	last, _ := g.state.floor() // Damage is reported when the floor is restored.
	if t, _ := g.state.trial(); t.awaitsConfirm() {
		last = t.floor // That is what has judged the open connections.
	}
	if g.machine, err = machine.Open(last.program()); err != nil {
		return err
	}
	var pauseErr, blocksErr error
	g.pause, pauseErr = g.state.pause()
	g.blocks, blocksErr = loadEither[blockList](g.state, blocksFile)
	if err := errors.Join(pauseErr, blocksErr); err != nil {
		g.log.Warn("some state is damaged", "error", err)
	} else {
		g.storedBlocks = g.blocks
	}
	if id, _ := g.state.identity(); id != nil {
		g.servers = literal(id.Servers)
		g.takeBlocks()
	}
	g.standing.Pause = g.pause
	_, err = g.machine.Override(g.overrides())
	return err
}

// close leaves the rules in force.
func (g *guard) close() error { return errors.Join(g.machine.Close(), g.lock.Close()) }

// literal picks the addresses that rules can name.
func literal(servers []string) (addrs []netip.AddrPort) {
	for _, server := range servers {
		if addr, err := netip.ParseAddrPort(server); err == nil && !addr.Addr().IsLoopback() {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// follow has later programs pass a server's addresses, and make room for its blocks.
func (g *guard) follow(servers []string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.servers, g.settled = literal(servers), false
	g.takeBlocks()
}

func (g *guard) look() standing {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.standing
}

func (g *guard) program() *program.Program {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.running
}

func (g *guard) untouched() *machine.Untouched {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.machine.Untouched()
}

func (g *guard) run(p *program.Program, members program.Members) (machine.Result, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.put(p, members, RulesInForce)
}

// completed adds to a program what only the machine knows.
func (g *guard) completed(p *program.Program) *program.Program {
	return g.work.Closing(p).WithServer(g.servers)
}

func (g *guard) put(p *program.Program, members program.Members, as Rules) (machine.Result, error) {
	defer g.changed.raise()
	g.note(g.settle())
	start, closing := time.Now(), g.work.ClosingVersion()
	whole := g.completed(p)
	result, err := g.machine.Run(whole, members)
	if inKernel, _ := g.machine.Running(); inKernel == whole {
		g.running = nil // Even if something failed after the rules went in.
		g.publish()
	}
	if err != nil {
		return result, err
	}
	g.closing = closing
	if g.standing.Rules, g.standing.ApplyTime = as, time.Since(start); as == RulesInForce {
		g.running = p
	}
	g.settled = false // Only now may there be rules for the overrides to go ahead of.
	g.note(g.settle())
	return result, nil
}

func (g *guard) publish() {
	if p, members := g.machine.Running(); p != nil {
		g.inKernel.Store(&loaded{p, members})
	}
}

func (g *guard) setMembers(members program.Members) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	ops, err := g.machine.SetMembers(members)
	if !ops.IsZero() {
		g.publish()
		g.log.Info("sets updated", "kernel", ops.String())
	}
	return err
}

func (g *guard) withdraw(to machine.Untouched) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.running, g.standing.Rules = nil, RulesAbsent
	return g.machine.Withdraw(to)
}

// The time between rounds grows with their cost, which is only more than a system call while some table is changing.
const (
	shortestRest = 250 * time.Millisecond
	longestRest  = time.Second
)

// watch repairs drift and ends what has run out, until the context ends. It calls alive after each round.
func (g *guard) watch(ctx context.Context, alive func()) {
	for memory := new(tidier); ; memory.look() {
		start := time.Now()
		g.round()
		alive()
		select {
		case <-ctx.Done():
			return
		case <-time.After(min(max(3*time.Since(start), shortestRest), longestRest)):
		}
	}
}

func (g *guard) round() {
	g.mu.Lock()
	defer g.mu.Unlock()
	before := g.standing
	err := errors.Join(g.settle(), g.repair(), g.reopenVacated())
	if g.note(err); err == nil {
		g.standing.Problem = ""
	}
	if g.standing != before {
		g.changed.raise()
	}
}

// reopenVacated stops closing the ports that containers have now left.
func (g *guard) reopenVacated() error {
	p := g.running
	if p == nil || g.closing == g.work.ClosingVersion() {
		return nil
	}
	_, members := g.machine.Running()
	_, err := g.put(p, members, RulesInForce)
	return err
}

func (g *guard) note(err error) {
	if err != nil && err.Error() != g.standing.Problem {
		g.standing.Problem = err.Error()
		g.log.Error("keeping the rules in force", "error", err)
	}
}

func (g *guard) repair() error {
	if running, _ := g.machine.Running(); running == nil {
		// The rules are an earlier process's, and there is nothing to compare them with. They can still go.
		if g.standing.Rules == RulesAbsent || !g.machine.IsBare() {
			return nil
		}
		err := g.restoreLocked(g.state.best(), false)
		if err == nil && g.standing.Rules != RulesAbsent {
			g.repaired("the table was deleted", machine.Result{})
		}
		return err
	}
	damage, result, err := g.machine.Repair()
	switch {
	case err != nil && damage != "":
		return fmt.Errorf("another program has changed the table (%s), and it cannot be repaired: %w", damage, err)
	case damage != "":
		g.repaired(damage, result)
	}
	return err
}

func (g *guard) repaired(damage string, result machine.Result) {
	g.standing.Drift = api.Drift{Repairs: g.standing.Drift.Repairs + 1, Last: time.Now().UTC(), What: damage}
	g.log.Warn("drift repaired", "what", damage, "connections_cut", result.Cut)
}

func (g *guard) logInForce(p *program.Program, result machine.Result) {
	g.log.Info("program in force", "program", p.Hash(), "kernel", result.Operations.String(), "connections_cut", result.Cut)
}
