package agent

import (
	"context"
	"errors"

	"sluice/internal/disk"
	"sluice/internal/machine"
	"sluice/internal/program"
)

// change moves the machine to a program: its table, and the openings in found firewalls around that.
func (g *guard) change(ctx context.Context, p *program.Program, members program.Members) (result machine.Result, err error) {
	if err = g.work.Narrow(ctx, p); err == nil {
		result, err = g.run(p, members)
	}
	if inForce := g.program(); inForce != nil {
		g.work.Open(ctx, inForce)
	}
	return result, err
}

// retreat takes a machine's very first program out again.
func (g *guard) retreat(ctx context.Context, to machine.Untouched) error {
	if err := g.work.Narrow(ctx, nil); err != nil {
		return err
	}
	return g.withdraw(to)
}

// keep makes the program in force the floor, which ends its trial.
func (g *guard) keep(f floor) error {
	if err := g.state.saveFloor(f); err != nil {
		return err
	}
	g.work.Deliver(f.program())
	return disk.Remove(g.state.path(trialFile))
}

// undo ends a trial of "apply --local", and goes back to what was in force before it. Someone may be
// locked out until then, so a found firewall that fails does not stop it.
func (g *guard) undo(ctx context.Context, t trial, why string) (err error) {
	best := g.state.best()
	best.members = withEarlier(best.members, t.Groups)
	if best.program != nil && g.untouched() != nil {
		err = g.restore(best, true) // After a boot, the rules wait for no other program.
	}
	narrowErr := g.work.Narrow(ctx, best.program)
	if best.program == nil && t.Untouched != nil {
		err = g.withdraw(*t.Untouched)
	} else if err == nil {
		err = g.restore(best, true)
	}
	if err != nil {
		return errors.Join(err, narrowErr)
	}
	if g.work.Open(ctx, best.program); narrowErr != nil {
		why += "; some of its openings in a found firewall may be left: " + narrowErr.Error()
	}
	// The trial is on the disk until now, so that whoever comes after a crash undoes it again.
	g.log.Warn("the last change was undone", "why", why)
	if g.state.saveTrial(trial{Refusal: why}) != nil {
		return disk.Remove(g.state.path(trialFile))
	}
	return nil
}
