package terraform

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/policy"
)

// write is a request to store an object, or with a nil one to delete it.
type write struct {
	key    key
	object *object
	author string

	arrived time.Time
	// abandoned is closed when the client has gone. The write is then dropped, since the client would never learn its id.
	abandoned <-chan struct{}
	done      chan error

	// faults are why it could not be stored alone on top of the state tried.
	tried  *state
	faults []fault
}

// submit returns once a write is durable or refused.
func (a *Adapter) submit(ctx context.Context, w *write) error {
	if w.object != nil {
		_, faults := translate(objects{w.key: *w.object}, true)
		if faults = slices.DeleteFunc(faults, func(f fault) bool { return !f.final }); len(faults) > 0 {
			return refusal(http.StatusUnprocessableEntity, w.subject(), faults)
		}
	}
	w.arrived, w.abandoned, w.done = time.Now(), ctx.Done(), make(chan error, 1)
	select {
	case a.arrivals <- w:
	case <-ctx.Done():
		return errStopped
	}
	select {
	case err := <-w.done:
		return err
	case <-ctx.Done():
		return errStopped
	}
}

var errStopped = refuse(http.StatusServiceUnavailable, "the server stopped before it could answer; apply again")

// subject is the key of the object that is being sent. A deleted one is nobody's subject.
func (w *write) subject() key {
	if w.object == nil {
		return key{}
	}
	return w.key
}

func (w *write) giveUp() {
	if w.object != nil {
		e := refusal(http.StatusConflict, w.key, w.faults)
		e.Detail = "no other write came to make this one valid: " + e.Detail
		w.done <- e
		return
	}
	// The faults' own remedies are for a name that was mistyped.
	causes := slices.Clone(w.faults)
	for i, f := range causes {
		causes[i].text, _, _ = strings.Cut(f.text, "; ")
	}
	w.done <- refuse(http.StatusConflict, "%s is still needed, and without it %s; change or remove that first, in an apply of its own if need be",
		w.key, refusal(0, key{}, causes).Detail)
}

// refusal puts faults into words. Terraform names the subject itself, whose id means nothing before it is stored.
func refusal(status int, subject key, faults []fault) *api.Error {
	const shown = 10
	var lines []string
	for _, f := range faults {
		text := f.text
		if f.at != subject && f.at != (key{}) {
			text = f.at.String() + ": " + text
		}
		if !slices.Contains(lines, text) && len(lines) < shown {
			lines = append(lines, text)
		}
	}
	return &api.Error{Status: status, Detail: strings.Join(lines, ". ")}
}

// settle stores all of the writes that it can, and returns those that must wait.
func (a *Adapter) settle(ctx context.Context, waiting []*write) []*write {
	a.turn.Lock()
	defer a.turn.Unlock()
	for {
		waiting = slices.DeleteFunc(waiting, func(w *write) bool {
			select {
			case <-w.abandoned:
				return true
			default:
				return false
			}
		})
		untried := slices.DeleteFunc(slices.Clone(waiting), func(w *write) bool { return w.tried == a.current.Load() })
		if len(untried) == 0 {
			return waiting
		}
		answered := a.together(ctx, waiting)
		for i := 0; answered == nil && i < len(untried); i++ {
			w := untried[i]
			w.tried = a.current.Load()
			if w.faults = a.try(ctx, untried[i:i+1]); w.faults == nil {
				answered = untried[i : i+1]
			}
		}
		waiting = slices.DeleteFunc(waiting, func(w *write) bool { return slices.Contains(answered, w) })
	}
}

// together stores several writes as one, leaving out those that are to blame. That takes one pass
// through the gate for all, and serves writes that await each other, like two zones that swap subnets.
func (a *Adapter) together(ctx context.Context, writes []*write) []*write {
	for len(writes) > 1 {
		faults := a.try(ctx, writes)
		if faults == nil {
			return writes
		}
		rest := slices.DeleteFunc(slices.Clone(writes), func(w *write) bool { return slices.ContainsFunc(faults, w.causes) })
		if len(rest) == len(writes) {
			break
		}
		writes = rest
	}
	return nil
}

// causes guesses whether a write is to blame for a fault. A wrong guess only has it tried alone.
func (w *write) causes(f fault) bool {
	return f.at == w.key || slices.Contains(f.others, w.key) || w.object == nil && strings.Contains(f.text, strconv.Quote(w.key.Name))
}

// try stores some writes and answers them, or else returns why they must wait.
func (a *Adapter) try(ctx context.Context, writes []*write) []fault {
	s := a.current.Load()
	next := &state{objects: s.with(writes), lastID: a.lastID.Load(), author: writes[len(writes)-1].author}
	text, faults := translate(next.objects, false)
	if faults != nil {
		return faults
	}
	_, newest := a.fleet.Newest()
	own, _ := split(newest)
	p, err := a.fleet.Check(ctx, join(own, text.file))
	if problems, ok := errors.AsType[policy.Problems](err); ok {
		return text.faults(problems)
	}
	if err == nil {
		var failed []live.Group
		var asked []string
		switch next.groups, failed, asked = a.lookups.gather(ctx, p.LiveSpecs(), s.groups); {
		case failed != nil && len(writes) > 1:
			return text.unresolved(p, failed)
		case failed != nil:
			for _, g := range failed {
				delete(a.lookups.results, g.Name) // The next write of it asks again.
			}
			err = refusal(http.StatusUnprocessableEntity, writes[0].subject(), text.unresolved(p, failed))
		case asked != nil:
			return []fault{{text: "the source of group " + asked[0] + " has not answered; apply again"}}
		default:
			err = a.save(ctx, next)
		}
	}
	for _, w := range writes {
		w.done <- err
	}
	return nil
}

func (a *Adapter) save(ctx context.Context, next *state) error {
	data, err := next.encode()
	if err == nil {
		err = a.fleet.Save(ctx, data)
	}
	if err == nil {
		a.current.Store(next)
	}
	return err
}

// faults gives the gate's problems to the objects whose lines they are in.
func (t translated) faults(problems policy.Problems) (faults []fault) {
	for _, p := range problems {
		f := fault{text: p.String()}
		if p.File == fileName {
			f = fault{at: t.origins[p.Line], text: p.Message + "; " + p.Remedy}
		}
		if strings.Contains(p.Message, "already the default") {
			f.text += `, or set the variable ` + defaultVariable + ` to "none"`
		}
		faults = append(faults, f)
	}
	return faults
}

func (t translated) unresolved(p *policy.Policy, failed []live.Group) []fault {
	var problems policy.Problems
	for _, g := range failed {
		problems = append(problems, policy.Problem{
			Pos: p.Groups[g.Name].Pos, Message: "group " + g.Name + " cannot be resolved: " + g.Problem, Remedy: "mend the source or the group",
		})
	}
	return t.faults(problems)
}
