package rollout

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/compile"
	"sluice/internal/packet"
	"sluice/internal/policytest"
	"sluice/internal/program"
)

var (
	scenarios = flag.Int("scenarios", 40, "how many random scenarios the simulation tries")
	schedules = flag.Int("schedules", 50, "how many schedules it plays on each")
	firstSeed = flag.Int("seed", 0, "the first scenario's seed")
)

// The guarantees, as the errors that report their breach.
var (
	errLeak      = errors.New("a leak")
	errOutage    = errors.New("an outage")
	errSlowClose = errors.New("a closing waits")
	errOverheld  = errors.New("a needless hold")
	errStuck     = errors.New("no convergence")
)

// agent is a model of an agent and of the network between it and the server.
type agent struct {
	floor, running Handout
	// newest is the last handout that it took. It may have fallen back from it.
	newest Handout
	// inbox and confirmations are on their way.
	inbox, confirmations []Handout
}

// world is one schedule in progress.
type world struct {
	*scenario
	rnd policytest.Rand
	// advance is Fleet.Advance, or a faulty stand-in.
	advance func(*world)
	// coarse leaves no budget for exact holds.
	coarse        bool
	fleet, stored *Fleet
	agents        []agent
	// history is the revisions applied, and settled the place in it where the fleet last converged.
	history []int
	settled int
	// moved is the subnets moved since then.
	moved addrset.Set
	held  int
}

func (w *world) newest() int { return w.history[len(w.history)-1] }

// exact is Fleet.Advance, but it computes the holds of each distinct state only once for a scenario.
func exact(w *world) { w.fleet.advance(w.planner, w.holdsOf) }

func (w *world) holdsOf(f *Fleet) map[string]hold {
	var key strings.Builder
	planner := w.planner
	if w.coarse {
		planner = NewPlanner(0)
		key.WriteString("coarse")
	}
	for _, name := range f.Names() {
		d := f.Devices[name]
		key.WriteString(" " + d.Target.Hash() + strconv.FormatBool(d.Confirmed == 0) + strconv.FormatBool(d.Enrolled))
		for _, h := range d.Handed {
			key.WriteString(h.Program.Hash())
		}
	}
	for _, m := range f.Moves {
		fmt.Fprint(&key, m.Subnets, w.planner.awaiting(f, m))
	}
	holds, ok := w.holds[key.String()]
	if !ok {
		holds = planner.holds(f)
		w.holds[key.String()] = holds
	}
	return holds
}

// issue is one batch of the server's: recompute, store, and only then hand out.
func (w *world) issue() {
	w.advance(w)
	for i := range w.agents {
		name := policytest.DeviceName(i)
		if latest, ok := w.fleet.Devices[name].Latest(); ok && latest.Serial > w.stored.Devices[name].Serial {
			w.agents[i].inbox = append(w.agents[i].inbox, latest)
		}
	}
	w.stored = w.fleet.Clone()
}

func (w *world) revise(revision int) {
	goals := map[string]Goal{}
	for name, c := range w.revisions[revision].Devices {
		goals[name] = Goal{Program: c.Program}
	}
	var moves []compile.Move
	if w.history != nil {
		moves = compile.Moves(w.revisions[w.newest()].Policy, w.revisions[revision].Policy)
	}
	for _, m := range moves {
		w.moved = w.moved.Union(m.Subnets)
	}
	w.history = append(w.history, revision)
	w.fleet.Revise(len(w.history), goals, moves)
	w.issue()
}

func (w *world) connect(i int) {
	a, name, hash := &w.agents[i], policytest.DeviceName(i), ""
	if a.floor.Program != nil {
		hash = a.floor.Program.Hash()
	}
	w.fleet.Connect(name, a.floor.Serial, hash)
	w.fleet.Locate(name, ownAddresses(i))
	w.issue()
	if latest, ok := w.fleet.Devices[name].Latest(); ok {
		a.inbox = append(a.inbox, latest)
	}
}

func (a *agent) take(n int) {
	if h := a.inbox[n]; h.Serial >= a.newest.Serial {
		a.newest, a.running = h, h
	}
	a.inbox = a.inbox[n+1:]
}

func (a *agent) commit() {
	a.floor, a.confirmations = a.running, append(a.confirmations, a.running)
}

func (w *world) confirm(i, n int) {
	a := &w.agents[i]
	w.fleet.Confirm(policytest.DeviceName(i), a.confirmations[n].Serial, a.confirmations[n].Program.Hash())
	a.confirmations = slices.Delete(a.confirmations, n, n+1)
}

func (w *world) randomEvent() {
	i := w.rnd.IntN(w.devices)
	a := &w.agents[i]
	switch n := w.rnd.IntN(100); {
	case n < 7 && len(w.history) < 5:
		w.revise(w.rnd.IntN(len(w.revisions))) // Often a rollback.
	case n < 35 && len(a.inbox) > 0:
		a.take(w.rnd.IntN(len(a.inbox)))
	case n < 55 && a.running.Serial > a.floor.Serial:
		a.commit()
	case n < 75 && len(a.confirmations) > 0:
		if w.confirm(i, w.rnd.IntN(len(a.confirmations))); !w.rnd.OneIn(3) {
			w.issue()
		}
	case n >= 75 && n < 79:
		a.confirmations = nil
	case n >= 79 && n < 82 && a.floor.Program != nil:
		a.running = a.floor
	case n == 82:
		a.floor = Handout{} // Its disk is lost, but its kernel is not.
		w.connect(i)
	case n >= 83 && n < 86:
		w.fleet.Disconnect(policytest.DeviceName(i))
	case n >= 86 && n < 94:
		w.connect(i)
	case n >= 94 && n < 96:
		w.fleet = w.stored.Clone()
		for _, name := range w.fleet.Names() {
			w.fleet.Disconnect(name)
		}
	case n >= 96:
		w.issue()
	}
}

// settle lets everything work, one device at a time, until the fleet has converged.
func (w *world) settle(check func() error) error {
	for round := 0; round == 0 || !w.fleet.Converged(); round++ {
		if round > w.devices+2 {
			return errStuck
		}
		for i := range w.agents {
			w.connect(i)
			a := &w.agents[i]
			a.take(len(a.inbox) - 1)
			if err := check(); err != nil {
				return err
			}
			a.commit()
			w.confirm(i, len(a.confirmations)-1)
			w.issue()
		}
	}
	for i, a := range w.agents {
		if a.running.Program.Hash() != w.revisions[w.newest()].Devices[policytest.DeviceName(i)].Program.Hash() {
			return errStuck
		}
	}
	w.settled, w.moved = len(w.history)-1, addrset.Set{}
	return nil
}

func (s *scenario) play(seed int, advance func(*world)) (held int, err error) {
	w := &world{scenario: s, rnd: policytest.Seed(seed), advance: advance, agents: make([]agent, s.devices)}
	w.fleet, w.stored = &Fleet{Devices: map[string]Device{}}, &Fleet{}
	w.revise(w.rnd.IntN(len(s.revisions)))
	for _, name := range w.fleet.Names() {
		w.fleet.Enroll(name)
	}
	if err := w.settle(func() error { return nil }); err != nil {
		return 0, err
	}
	w.coarse = w.rnd.OneIn(10)
	w.revise((w.newest() + 1 + w.rnd.IntN(2)) % len(s.revisions))
	for range 40 {
		w.randomEvent()
		if err := w.check(); err != nil {
			return w.held, err
		}
	}
	err = w.settle(w.check)
	return w.held, err
}

// once runs a check unless it has passed for the same facts before.
func (w *world) once(facts string, check func() error) error {
	if w.checked[facts] {
		return nil
	}
	err := check()
	w.checked[facts] = err == nil
	return err
}

func (w *world) check() error {
	running, facts := make([]*program.Program, w.devices), ""
	for i, a := range w.agents {
		running[i], facts = a.running.Program, facts+a.running.Program.Hash()
	}
	traces := remember(w.traces, facts, func() (traces [][]*step) {
		for _, p := range w.probes {
			traces = append(traces, w.trace(p, running))
		}
		return traces
	})
	recent := slices.Compact(slices.Sorted(slices.Values(w.history[w.settled:])))
	errs := []error{w.once(fmt.Sprint(recent, facts), func() error { return checkRunning(traces, recent) })}

	facts = fmt.Sprint(w.newest(), w.moved.Checksum(), len(w.stored.Moves) > 0)
	for i := range w.agents {
		d := w.stored.Devices[policytest.DeviceName(i)]
		if facts += " " + d.Next.Hash(); d.Online {
			facts += "online"
		}
		facts += strconv.FormatBool(d.Confirmed == 0)
		for _, h := range d.Handed {
			facts += h.Program.Hash()
		}
	}
	return errors.Join(append(errs, w.once(facts, func() error { return w.checkIssued(traces) }))...)
}

// checkRunning checks "no leak" and "no outage" on what the devices run.
func checkRunning(traces [][]*step, recent []int) error {
	for _, steps := range traces {
		if !slices.ContainsFunc(recent, func(revision int) bool {
			return !slices.ContainsFunc(steps, func(s *step) bool {
				return s.passage.Passes() && !alike(s.passage, s.intended[revision])
			})
		}) {
			return fmt.Errorf("%w: none of the revisions %v permits all of:\n%v", errLeak, recent, steps)
		}
		for _, s := range steps {
			first := s.intended[recent[0]]
			changed := slices.ContainsFunc(recent, func(revision int) bool { return !alike(first, s.intended[revision]) })
			if first.Passes() && !changed && !alike(first, s.passage) {
				return fmt.Errorf("%w: %+v", errOutage, s)
			}
		}
	}
	return nil
}

// checkIssued checks "closing never waits" and "holds only what it must" on what the server has issued.
func (w *world) checkIssued(traces [][]*step) error {
	for _, steps := range traces {
		for _, s := range steps {
			d := w.stored.Devices[policytest.DeviceName(s.hop.device)]
			intended, next := s.intended[w.newest()], w.does(d.Next, s.hop, s.header).passage
			if s.found {
				next = admits(d.Next, s.header)
			}
			if next.Passes() && !alike(next, intended) || d.Online && d.granted().Hash() != d.Next.Hash() {
				return fmt.Errorf("%w: %+v", errSlowClose, s)
			}
			if intended.Passes() && !next.Passes() {
				if w.held++; !w.hasNAT && !d.Coarse && !s.found && !w.mustHold(s.hop.device, s.header) {
					return fmt.Errorf("%w: %+v", errOverheld, s)
				}
			}
		}
	}
	return nil
}

// mustHold reports whether a move is under way for a header, or another device has yet to close it.
func (w *world) mustHold(holder int, h packet.Header) bool {
	if len(w.stored.Moves) > 0 && (w.moved.Contains(h.Src) || w.moved.Contains(h.Dst)) {
		return true
	}
	for other := range w.devices {
		if other != holder && w.stored.Devices[policytest.DeviceName(other)].Confirmed == 0 {
			return true
		}
		for _, handed := range w.stored.Devices[policytest.DeviceName(other)].Handed {
			facts := fmt.Sprint("closes", other, handed.Program.Hash(), w.newest(), h, h.SrcPort)
			if _, known := w.checked[facts]; !known && other != holder {
				w.checked[facts] = w.closes(other, handed.Program, w.newest(), h)
			}
			if other != holder && w.checked[facts] {
				return true
			}
		}
	}
	return false
}

func TestGuaranteesHoldUnderAnySchedule(t *testing.T) {
	var next, played, held atomic.Int64
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for n := int(next.Add(1)) - 1; n < *scenarios && !t.Failed(); n = int(next.Add(1)) - 1 {
				s := newScenario(*firstSeed+n, policytest.Draft.Edit)
				for schedule := range *schedules {
					holds, err := s.play((*firstSeed+n)<<16+schedule, exact)
					if played.Add(1); err != nil {
						t.Errorf("-seed %d, schedule %d: %v", *firstSeed+n, schedule, err)
						for i, r := range s.revisions {
							t.Logf("revision %d:\n%s", i, r.Files[0].Text)
						}
						return
					}
					held.Add(int64(holds))
				}
			}
		})
	}
	workers.Wait()
	if t.Logf("%d schedules on %d scenarios; %d held flows seen", played.Load(), *scenarios, held.Load()); held.Load() == 0 {
		t.Error("nothing was ever held, so the simulation shows nothing")
	}
}

func noHold(w *world) { w.fleet.advance(w.planner, func(*Fleet) map[string]hold { return nil }) }

// oneEarly lifts the holds when one confirmation is still missing.
func oneEarly(w *world) {
	hopeful := w.fleet.Clone()
	if waiting := hopeful.WaitingFor(); len(waiting) == 1 {
		if latest, ok := hopeful.Devices[waiting[0]].Latest(); ok {
			hopeful.Confirm(waiting[0], latest.Serial, latest.Program.Hash())
		}
	}
	hopeful.Moves = slices.DeleteFunc(slices.Clone(hopeful.Moves), func(m Move) bool { return w.planner.awaiting(hopeful, m) == nil })
	w.fleet.advance(w.planner, func(*Fleet) map[string]hold { return w.holdsOf(hopeful) })
}

// openingsAtOnce holds what tables open, but not what found firewalls do.
func openingsAtOnce(w *world) {
	w.fleet.advance(w.planner, func(f *Fleet) map[string]hold {
		holds := maps.Clone(w.holdsOf(f))
		for name, h := range holds {
			if h.program != nil {
				holds[name] = hold{program: f.Devices[name].Target.WithGates(h.program.Gates)}
			}
		}
		return holds
	})
}

// bothZones stages a move the obvious way: until every device has heard of it, the subnet is in its
// old zone and its new one.
func bothZones(w *world) {
	exact(w)
	if len(w.fleet.Moves) == 0 || len(w.history) != 2 {
		return
	}
	for name, d := range w.fleet.Devices {
		was, now := w.revisions[w.history[0]].Devices[name].Zones, w.revisions[w.history[1]].Devices[name].Zones
		both := program.Classifier{Own: now.Source.Own}
		for _, link := range now.Source.Links {
			var classes []program.Class
			for _, class := range link.Classes {
				for _, old := range was.Source.On(string(link.Pattern)) {
					if shared := class.Addrs.Intersect(old.Addrs).Intersect(w.moved); !shared.IsZero() {
						classes = append(classes, program.Class{Zones: slices.Concat(class.Zones, old.Zones), Addrs: shared})
						class.Addrs = class.Addrs.Minus(shared)
					}
				}
				classes = append(classes, class)
			}
			both.Links = append(both.Links, program.Link{Pattern: link.Pattern, Classes: classes})
		}
		faulty := &program.Program{Builtins: d.Target.Builtins, Tables: d.Target.Tables}
		faulty.Tables[program.Filter] = d.Target.Tables[program.Filter].WithRules(d.Target.Tables[program.Filter].Rules)
		faulty.Tables[program.Filter].Source, faulty.Tables[program.Filter].Dest = both, both
		if latest, _ := d.Latest(); latest.Serial > w.stored.Devices[name].Serial {
			d.Handed[len(d.Handed)-1].Program, d.Next = faulty, faulty
			w.fleet.Devices[name] = d
		}
	}
}

func TestSimulationCatchesSeededFaults(t *testing.T) {
	for _, c := range []struct {
		name  string
		fault func(*world)
		edit  func(policytest.Draft, policytest.Rand) policytest.Draft
	}{
		{"no hold", noHold, policytest.Draft.Edit},
		{"one confirmation early", oneEarly, policytest.Draft.Edit},
		{"openings not held", openingsAtOnce, policytest.Draft.Redeploy},
		{"subnet in both zones", bothZones, policytest.Draft.Move},
	} {
		t.Run(c.name, func(t *testing.T) {
			for seed := range 400 {
				s := newScenario(2*seed+1, c.edit)
				for schedule := range 10 {
					if _, err := s.play(seed<<16+schedule, c.fault); errors.Is(err, errLeak) {
						t.Logf("caught in scenario %d", 2*seed+1)
						return
					}
				}
			}
			t.Error("the fault caused no leak that the simulation could see")
		})
	}
}
