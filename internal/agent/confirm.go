package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"sluice/internal/disk"
	"sluice/internal/machine"
	"sluice/internal/workload"
)

// The reasons for which a local trial is undone.
const (
	notConfirmed = "it was not confirmed in time"
	restarted    = "the machine or its agent started again before it was confirmed"
	calledOff    = "it was called off"
)

// tidy undoes a local trial that has run out, or that a boot has taken out of the kernel. It returns the trial as it then is.
func (g *guard) tidy(ctx context.Context) (trial, error) {
	t, err := g.state.trial()
	switch {
	case err != nil:
		// Whatever was on trial may be in force, and cannot be confirmed any more.
		err = g.undo(ctx, t, "its record was damaged")
	case !t.awaitsConfirm():
		return t, nil
	case isOver(t.Deadline):
		err = g.undo(ctx, t, notConfirmed)
	case g.untouched() != nil:
		err = g.undo(ctx, t, restarted)
	default:
		return t, nil
	}
	if err != nil {
		return t, err
	}
	return g.state.trial()
}

// undoUnconfirmed is for a boot, and for an agent that starts.
func (g *guard) undoUnconfirmed(ctx context.Context) error {
	if t, _ := g.state.trial(); t.awaitsConfirm() { // A damaged one is replaced along with its rules.
		return g.undo(ctx, t, restarted)
	}
	return nil
}

// UndoUnconfirmed ends a trial that is under way.
func (l *Local) UndoUnconfirmed(ctx context.Context) error { return l.undoUnconfirmed(ctx) }

// CheckSettled refuses while an earlier change is on trial. Whoever waited at a prompt with the
// directory claimed would keep that from being undone.
func (l *Local) CheckSettled(ctx context.Context) error {
	if t, _ := l.state.trial(); !t.awaitsConfirm() {
		return nil
	}
	t, err := l.tidy(ctx)
	if err == nil && t.awaitsConfirm() {
		err = fmt.Errorf(`the last change is still on trial, for %v; keep it with "sluice confirm", or drop it with "sluice confirm --undo"`, time.Until(t.Deadline).Round(time.Second))
	}
	return err
}

// Try puts a change in force until a deadline, and for good only once Confirm is called. The floor
// stays as it is, so a boot undoes the change. startTimer must start a process that runs RunTimer.
func (l *Local) Try(ctx context.Context, c Change, deadline time.Time, startTimer func() error) (machine.Result, error) {
	t := trial{floor: newFloor(0, c.program), Untouched: l.untouched(), Deadline: deadline, Groups: c.groups, Hook: l.hook}
	if best := l.state.best(); t.Untouched == nil && (best.program == nil || best.as == RulesLockdown) && l.look().Pause == nil {
		return machine.Result{}, errors.New("nothing was changed: the rules in force are not in the state directory, so there would be no way back to them; apply with --confirm-within 0")
	}
	err := l.state.saveTrial(t)
	if err == nil {
		err = startTimer()
	}
	if err != nil {
		return machine.Result{}, errors.Join(fmt.Errorf("nothing was changed, as it could not have been undone: %w", err), disk.Remove(l.state.path(trialFile)))
	}
	result, err := l.change(ctx, c.program, c.members())
	if err != nil {
		err = errors.Join(err, l.undo(context.WithoutCancel(ctx), t, "it could not be applied"))
	}
	return result, err
}

// commandPatience is how long a command waits for another to be done with the directory.
const commandPatience = 30 * time.Second

// withGuard claims the directory for the time of one command.
func withGuard(dir string, log *slog.Logger, patience time.Duration, do func(*guard) error) error {
	g, err := openGuard(dir, "", log, patience)
	if err != nil {
		return err
	}
	return errors.Join(do(g), g.close())
}

// Confirm keeps the change that is on trial, or with undo drops it. It returns the change's program.
func Confirm(ctx context.Context, dir string, undo bool, log *slog.Logger) (hash string, err error) {
	nothing := func(t trial) error {
		if t.Refusal != "" && t.Serial == 0 {
			return fmt.Errorf("the last change has been undone, as %s; apply it again", t.Refusal)
		}
		return errors.New(`no change is waiting to be confirmed; only "apply --local --confirm-within" makes one`)
	}
	if t, err := stateDir(dir).trial(); err == nil && !t.awaitsConfirm() {
		return "", nothing(t)
	}
	err = withGuard(dir, log, commandPatience, func(g *guard) error {
		t, err := g.tidy(ctx)
		switch {
		case err != nil:
			return err
		case !t.awaitsConfirm():
			return nothing(t)
		}
		if hash = t.program().Hash(); undo {
			return g.undo(ctx, t, calledOff)
		}
		before, _ := LocalGroups(dir) // What is damaged is being replaced.
		g.work = workload.New(workload.Config{Dir: dir, Hook: t.Hook, Log: log})
		if err = g.state.replaceOwnGroups(before, t.Groups); err == nil {
			err = g.keep(t.floor)
		}
		if err != nil {
			return fmt.Errorf("the change could not be stored, and is still on trial: %w", err)
		}
		if err := g.work.RunHooks(ctx); err != nil {
			return fmt.Errorf("the change stays, but %w; apply it again to retry", err)
		}
		return nil
	})
	return hash, err
}

// RunTimer is for a machine without an agent. It undoes a trial and ends a pause when their time has
// come, and returns once neither is waiting. If the context ends it undoes the trial at once, as
// nobody would be left to.
func RunTimer(ctx context.Context, dir string, log *slog.Logger) error {
	state, lasting := stateDir(dir), context.WithoutCancel(ctx)
	for retry := new(backoff); ; {
		t, trialErr := state.trial()
		pause, _ := state.pause() // A damaged one counts as none.
		timed := pause != nil && !pause.Until.IsZero()
		var err error
		switch {
		case t.awaitsConfirm() && ctx.Err() != nil:
			return withGuard(dir, log, commandPatience, func(g *guard) error { return g.undoUnconfirmed(lasting) })
		case trialErr != nil || t.awaitsConfirm() && isOver(t.Deadline):
			err = withGuard(dir, log, 0, func(g *guard) error {
				_, err := g.tidy(lasting)
				return err
			})
		case timed && isOver(pause.Until):
			err = withGuard(dir, log, 0, func(g *guard) error {
				g.mu.Lock()
				defer g.mu.Unlock()
				return g.enforce(true)
			})
		case !t.awaitsConfirm() && !timed:
			return nil
		}
		wait := shortestRest
		if err != nil && !errors.Is(err, disk.ErrLocked) {
			wait = retry.next()
		}
		if ctx.Err() != nil {
			return err
		}
		select {
		case <-ctx.Done():
		case <-time.After(wait):
		}
	}
}
