// Package workload does what a program's modules ask of a machine outside Sluice's own table:
// openings in found firewalls, Compose overrides, and the hook. It also surveys what else uses the machine's ports.
package workload

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/found"
	"sluice/internal/module"
	"sluice/internal/program"
)

// Config comes from the machine, and never from a server.
type Config struct {
	// Dir is the agent's state directory.
	Dir string
	// Hook is what FindHook returned.
	Hook string
	Log  *slog.Logger
}

// Keeper keeps a machine's workloads as a program wants them. It is safe for concurrent use.
type Keeper struct {
	config    Config
	overrides overrides
	history   *history
	hookLimit time.Duration
	delivered chan struct{}

	// busy is held while the firewalls are worked on, which can take seconds.
	busy      sync.Mutex
	firewalls found.Firewalls
	sockets   sockets
	// latest is the program that Narrow or Open was last given.
	latest *program.Program
	wanted []program.Opening
	// opened says that Open has been called, so that wanted means something.
	opened bool
	// moved says that the firewalls may have changed since the openings were last made.
	moved bool
	retry retry

	mu      sync.Mutex
	modules []program.Module
	// known says that Deliver has been called, so that modules means something.
	known  bool
	survey api.Survey
	// warnings are by what they are about.
	warnings map[string]string
	changed  func()
}

// New returns a keeper that has done nothing yet.
func New(c Config) *Keeper {
	if dir, err := filepath.Abs(c.Dir); err == nil {
		c.Dir = dir // A hook is free to change its directory.
	}
	return &Keeper{
		config: c, overrides: overrides(filepath.Join(c.Dir, "compose")), history: newHistory(c.Dir), hookLimit: hookPatience,
		delivered: make(chan struct{}, 1), warnings: map[string]string{}, changed: func() {},
	}
}

func workloadsOf(p *program.Program) program.Workloads {
	if p == nil {
		return program.Workloads{}
	}
	return p.Workloads
}

// Narrow withdraws from the found firewalls whatever a program does not want. It comes before the
// table changes, because an opening may be wider than its sources and only the old table makes up
// for that. If it fails, the table must stay as it is. A nil program wants nothing.
func (k *Keeper) Narrow(ctx context.Context, p *program.Program) error {
	k.busy.Lock()
	defer k.busy.Unlock()
	next := workloadsOf(p).Openings
	k.wanted, k.moved = within(k.wanted, next), true
	err := k.firewalls.Narrow(ctx, next)
	k.latest = p
	k.review(p, k.publish())
	// A firewall that cannot be read stops nothing, unless it may hold what must now go.
	made := k.made()
	if errors.Is(err, found.ErrUnreadable) && covers(next, made) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("withdrawing openings: %w", err)
	}
	if !covers(next, made) {
		_ = k.record(within(made, next)) // A record that says too much errs on the safe side.
	}
	return nil
}

func within(openings, others []program.Opening) (parts []program.Opening) {
	for _, o := range openings {
		if covers(others, []program.Opening{o}) {
			parts = append(parts, o)
		} else {
			parts = append(parts, o.Within(others)...)
		}
	}
	return parts
}

// covers reports whether each of some openings is part of one of the others.
func covers(others, openings []program.Opening) bool {
	return !slices.ContainsFunc(openings, func(o program.Opening) bool {
		return !slices.ContainsFunc(o.Within(others), func(part program.Opening) bool {
			return part.Ports == o.Ports && part.Address == o.Address && part.Sources.Equal(o.Sources)
		})
	})
}

const recordFormat = 1

func (k *Keeper) recordPath() string { return filepath.Join(k.config.Dir, "openings.json") }

// made returns the openings that may have been put in a found firewall. The record only matters
// while a firewall cannot be read: otherwise the tags say what is there.
func (k *Keeper) made() (openings []program.Opening) {
	if disk.Load(k.recordPath(), recordFormat, &openings) != nil {
		return nil
	}
	return openings
}

func (k *Keeper) record(openings []program.Opening) error {
	if len(openings) == 0 {
		return os.RemoveAll(k.recordPath())
	}
	return disk.Save(k.recordPath(), recordFormat, openings)
}

// Open gives the found firewalls the openings of the program in force. What fails is a warning, and Run tries it again.
func (k *Keeper) Open(ctx context.Context, p *program.Program) {
	k.busy.Lock()
	defer k.busy.Unlock()
	k.latest, k.wanted, k.opened, k.retry = p, workloadsOf(p).Openings, true, retry{}
	k.open(ctx)
	k.publish()
}

func (k *Keeper) open(ctx context.Context) {
	err := k.firewalls.Open(ctx, k.wanted)
	k.moved = false
	if k.firewalls.HoldsOpenings() && !covers(k.made(), k.wanted) {
		err = errors.Join(err, k.record(k.wanted))
	}
	if ctx.Err() != nil {
		return
	}
	if k.retry.after(err); err != nil {
		err = fmt.Errorf("not every opening is in the found firewalls: %w", err)
	}
	k.warn("openings", err)
}

// Deliver writes the Compose overrides of a program that is there to stay. Run or RunHooks then runs the hook.
func (k *Keeper) Deliver(p *program.Program) {
	modules := workloadsOf(p).Modules
	k.remember(modules) // No container may be told of a port before that is noted.
	k.mu.Lock()
	same := k.known && reflect.DeepEqual(modules, k.modules)
	k.modules, k.known = modules, true
	k.mu.Unlock()
	if !same {
		_, _ = k.writeOverrides() // It warns, and RunHooks tries again.
		select {
		case k.delivered <- struct{}{}:
		default:
		}
	}
}

// writeOverrides returns the modules that it wrote the files of.
func (k *Keeper) writeOverrides() ([]program.Module, error) {
	k.mu.Lock()
	modules, err := k.modules, error(nil)
	if k.known {
		err = k.overrides.write(modules)
	}
	k.mu.Unlock()
	k.warn("overrides", err)
	return modules, err
}

// RunHooks runs the hook for each module whose override it has not yet succeeded with. Failures are also warnings.
func (k *Keeper) RunHooks(ctx context.Context) error {
	modules, unwritten := k.writeOverrides()
	var failures error
	for _, m := range modules {
		if k.config.Hook == "" || ctx.Err() != nil || !k.overrides.due(m) || !holds(k.overrides.file(m.Name), module.Override(m.Containers)) {
			continue
		}
		if err := k.overrides.runHook(ctx, k.config.Hook, k.hookLimit, m); err != nil {
			failures = errors.Join(failures, fmt.Errorf("the hook %s failed for module %s, whose containers may still have their old ports: %w", k.config.Hook, m.Name, err))
		} else {
			k.config.Log.Info("hook ran", "module", m.Name)
		}
	}
	if ctx.Err() == nil {
		k.warn("hooks", failures)
	}
	return errors.Join(unwritten, failures)
}

// period is how often the machine is looked at.
const period = time.Second

// Run restores openings, runs hooks and keeps the survey current, until the context ends. It calls
// changed whenever Survey or Warning has.
func (k *Keeper) Run(ctx context.Context, changed func()) {
	k.mu.Lock()
	k.changed = changed
	k.mu.Unlock()
	changed()
	// A slow hook must not keep openings from being restored.
	var hooks sync.WaitGroup
	defer hooks.Wait()
	hooks.Go(func() {
		for r := (retry{}); ctx.Err() == nil; {
			var again <-chan time.Time
			if r.after(k.RunHooks(ctx)); r.wait > 0 {
				again = time.After(r.wait)
			}
			select {
			case <-ctx.Done():
			case <-again:
			case <-k.delivered:
				r = retry{}
			}
		}
	})
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for ctx.Err() == nil {
		k.tend(ctx)
		select {
		case <-ctx.Done():
		case <-ticker.C:
		}
	}
}

func (k *Keeper) tend(ctx context.Context) {
	k.busy.Lock()
	defer k.busy.Unlock()
	k.moved = k.firewalls.Look(ctx) || k.moved
	// After a failure only the clock counts, since the attempt itself may have changed the firewall.
	// While Sluice's table is gone, as after "nft flush ruleset", nothing makes up for a wide opening.
	if k.opened && (k.firewalls.HasOwnTable() || k.wanted == nil) && (k.moved && k.retry.wait == 0 || k.retry.isDue()) {
		k.open(ctx)
	}
	if ctx.Err() == nil {
		k.review(k.latest, k.publish())
	}
}

// Look surveys the machine now, and changes nothing on it.
func (k *Keeper) Look(ctx context.Context) api.Survey {
	k.busy.Lock()
	defer k.busy.Unlock()
	k.moved = k.firewalls.Look(ctx) || k.moved
	k.publish()
	return k.Survey()
}

// Preview returns what taking a program would change, a line each.
func (k *Keeper) Preview(ctx context.Context, p *program.Program) []string {
	k.busy.Lock()
	defer k.busy.Unlock()
	w := workloadsOf(p)
	lines := k.firewalls.Preview(ctx, w.Openings)
	k.moved = true
	for _, m := range w.Modules {
		if file := k.overrides.file(m.Name); !holds(file, module.Override(m.Containers)) {
			lines = append(lines, "write "+file)
		}
		if k.config.Hook != "" && k.overrides.due(m) {
			lines = append(lines, "run "+k.config.Hook+" for "+m.Name)
		}
	}
	return lines
}

// publish returns the whole of the survey.
func (k *Keeper) publish() api.Survey {
	listeners, err := k.sockets.list()
	k.warn("sockets", err)
	whole := api.Survey{Firewalls: k.firewalls.Report(k.wanted), Listeners: listeners, Published: k.firewalls.Published()}
	survey := shortened(whole)
	k.mu.Lock()
	same, changed := reflect.DeepEqual(survey, k.survey), k.changed
	k.survey = survey
	k.mu.Unlock()
	if !same {
		changed()
	}
	return whole
}

// mostPorts bounds each list of a survey. A report that the server refused for its size would confirm nothing.
const mostPorts = 1000

// shortened leaves out proxies first, since no setting can collide with one, and then the highest ports.
func shortened(s api.Survey) api.Survey {
	all := len(s.Listeners) + len(s.Published)
	if len(s.Listeners) > mostPorts {
		s.Listeners = slices.DeleteFunc(slices.Clone(s.Listeners), func(l api.Listener) bool { return l.Proxy })
	}
	s.Listeners, s.Published = s.Listeners[:min(len(s.Listeners), mostPorts)], s.Published[:min(len(s.Published), mostPorts)]
	s.Omitted = all - len(s.Listeners) - len(s.Published)
	return s
}

func (k *Keeper) warn(about string, err error) {
	var text string
	if err != nil {
		text = printable(strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	k.mu.Lock()
	same, changed := k.warnings[about] == text, k.changed
	k.warnings[about] = text
	k.mu.Unlock()
	if same {
		return
	}
	if changed(); err != nil {
		k.config.Log.Warn(text)
	}
}

// Survey returns the latest survey. The caller must not change it.
func (k *Keeper) Survey() api.Survey {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.survey
}

// Warning says what has failed and is being tried again. It is empty if all is well.
func (k *Keeper) Warning() string {
	k.mu.Lock()
	defer k.mu.Unlock()
	texts := slices.Compact(slices.Sorted(maps.Values(k.warnings)))
	return strings.TrimPrefix(strings.Join(texts, "; "), "; ")
}

// retry spaces out attempts at something that fails. The zero value has nothing to try again.
type retry struct {
	wait time.Duration
	due  time.Time
}

func (r *retry) after(err error) {
	if r.wait = min(max(2*r.wait, period), time.Minute); err == nil {
		r.wait = 0
	}
	r.due = time.Now().Add(r.wait)
}

func (r *retry) isDue() bool { return r.wait > 0 && !time.Now().Before(r.due) }
