package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/api"
	"sluice/internal/program"
)

// errUndecided says that a program is in force, but that without the server there is no telling whether it may stay.
var errUndecided = errors.New("the server cannot be reached")

// doubt spaces out the moments for which an agent without contact goes back to its floor, to see if that helps.
type doubt struct {
	next time.Time
	rest time.Duration
}

func (d *doubt) putOff() {
	d.rest = min(max(2*d.rest, 10*time.Second), 10*time.Minute)
	d.next = time.Now().Add(d.rest)
}

// takeHandout moves to the latest program, if there is a new one. It returns false if it should be tried again.
func (a *agent) takeHandout(ctx context.Context) bool {
	if h, _ := a.link.latest(); h != nil && h != a.handout && h.Serial > a.floor.Serial {
		a.handout = h
		a.read(h)
	}
	t := &a.trial
	if !t.isOpen() {
		return true
	}
	members, ok := a.membersFor(t.program())
	if !ok {
		return true // The set feed will wake us.
	}
	err := a.take(ctx, t, members)
	if err != nil && !errors.Is(err, errUndecided) && ctx.Err() == nil {
		a.fail(t.Serial, err)
	}
	return err == nil || t.Refusal != ""
}

// read makes a handout the trial. One that this version cannot read changes nothing.
func (a *agent) read(h *api.Handout) {
	p, err := a.decoder.Decode(h.Program)
	switch {
	case err != nil:
		a.fail(h.Serial, err)
	case h.Serial != a.trial.Serial || p.Hash() != a.trial.Program.Hash():
		a.trial, a.doubt = trial{floor: floor{h.Serial, &storedProgram{p, h.Program}}, Untouched: a.trial.Untouched}, doubt{}
	}
}

func (a *agent) fail(serial uint64, err error) {
	a.link.update(func(r *api.Report) {
		if r.Failed != serial || r.Error != err.Error() {
			a.log.Error("the program was not taken", "serial", serial, "error", err)
		}
		r.Failed, r.Error = serial, err.Error()
	})
}

// remember lets an agent that is restarted go on where this one was. Without that it starts from its floor.
func (a *agent) remember() {
	if err := a.state.saveTrial(a.trial); err != nil {
		a.log.Warn("a restart would try this program afresh", "error", err)
	}
}

// take applies a program, makes sure that it has not cut the agent off, makes it the floor, and only then confirms it.
func (a *agent) take(ctx context.Context, t *trial, members program.Members) error {
	if a.floor.Program == nil && t.Untouched == nil {
		if t.Untouched = a.untouched(); t.Untouched != nil {
			a.remember()
		}
	}
	for {
		if a.program() != t.program() {
			if err := a.put(ctx, t.program(), members); err != nil {
				return err
			}
		}
		cause := a.link.reachable(ctx)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if cause == nil {
			break
		}
		if !a.floorHelps(ctx, cause) {
			if a.program() != t.program() {
				return cmp.Or(a.put(ctx, t.program(), members), errUndecided)
			}
			return errUndecided
		}
		// A program is only blamed if contact goes and comes back with it twice: once may be the network.
		if t.Strikes++; t.Strikes >= 2 {
			t.Refusal = fmt.Sprintf("it cut the agent off, so the one before is back in force: %s; mend the policy, or apply it again to retry",
				strings.ReplaceAll(cause.Error(), "\n", "; "))
		}
		if a.remember(); t.Refusal != "" {
			return errors.New(t.Refusal)
		}
	}

	err := a.sets.save(a.state)
	if err == nil {
		err = a.keep(t.floor)
	}
	if err != nil {
		return fmt.Errorf("it is in force, but would not survive a restart: %w", err)
	}
	a.floor, a.trial = t.floor, trial{}
	a.learnServers()
	a.tell()
	a.link.update(func(r *api.Report) {
		if r.Serial, r.Program = a.floor.Serial, a.floor.Program.Hash(); a.handout == nil || a.handout.Serial <= r.Serial {
			r.Failed, r.Error = 0, ""
		}
	})
	return nil
}

// floorHelps goes back to the floor, and reports whether that restores contact. If it does not, the
// server or the network is down, which undoes nothing; but the program may have a fault as well, so
// the question is asked again later.
func (a *agent) floorHelps(ctx context.Context, cause error) bool {
	if time.Now().Before(a.doubt.next) {
		return false
	}
	if a.doubt.rest == 0 {
		a.remember()
	}
	// A refusal is an answer: the way is open, and nothing listens at its end.
	if errors.Is(cause, unix.ECONNREFUSED) && a.doubt.rest == 0 {
		a.doubt.rest = time.Minute
	} else if a.fallBack(ctx) && a.link.reachable(ctx) == nil {
		return true
	}
	a.doubt.putOff()
	a.log.Warn("the program stays in force unconfirmed, as the server cannot be reached", "error", cause)
	return false
}

// fallBack returns to the floor, or to no rules if this is the machine's very first program.
func (a *agent) fallBack(ctx context.Context) bool {
	p := a.floor.program()
	if p == nil {
		return a.trial.Untouched != nil && a.retreat(ctx, *a.trial.Untouched) == nil
	}
	members, ok := a.membersFor(p)
	return ok && a.put(ctx, p, members) == nil
}
