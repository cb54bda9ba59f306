//go:build linux

package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"sluice/internal/agent"
	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/machine"
	"sluice/internal/nft"
	"sluice/internal/policy"
	"sluice/internal/resolve"
	"sluice/internal/workload"
)

// defaultTrial is how long someone at a terminal has to find that they can still get in.
const defaultTrial = time.Minute

func (l local) open(log *slog.Logger) (*agent.Local, error) {
	hook, err := workload.FindHook(l.hook)
	if err != nil {
		return nil, err
	}
	return agent.OpenLocal(l.state, hook, log)
}

// localPolicy is a policy that has passed the gate, and the device of it that this machine is.
type localPolicy struct {
	revision *analyze.Revision
	device   *policy.Device
	sources  resolve.Config
}

func (s *session) readLocal(l local) (p localPolicy, err error) {
	if p.sources, err = l.config(); err != nil {
		return p, err
	}
	if p.revision, err = s.checked(l.policy); err != nil {
		return p, err
	}
	if p.device, err = pickDevice(p.revision, l.device); err != nil {
		return p, err
	}
	if p.sources.FeedDir = filepath.Dir(p.revision.Files[0].Name); p.sources.Resolvers == nil {
		p.sources.Resolvers = p.device.Resolvers
	}
	return p, nil
}

// prepare resolves the policy's groups. It changes nothing on the machine.
func (p localPolicy) prepare(ctx context.Context, here *agent.Local, refresh bool, accept []string) (agent.Change, error) {
	change := here.Prepare(ctx, p.revision.Devices[p.device.Name].Program, p.revision.Policy.LiveSpecs(), p.sources, refresh, accept)
	if change.Failed != nil {
		return change, p.revision.Unresolved(change.Failed)
	}
	return change, nil
}

func (s *session) applyLocal(ctx context.Context, l local, yes bool) (err error) {
	p, err := s.readLocal(l)
	if err != nil {
		return err
	}
	here, err := l.open(s.logger())
	if err != nil {
		return err
	}
	release := sync.OnceValue(here.Close)
	defer func() { _ = release() }() // On the way to success, its error is taken below.
	if err := here.CheckSettled(ctx); err != nil {
		return err
	}
	survey := here.Survey(ctx)
	refusals, collisions := analyze.Occupied(nil, p.revision, p.device.Name, survey.Holders(), func(*policy.Setting) bool { return true })
	if refusals != nil {
		return refusals
	}
	change, err := p.prepare(ctx, here, true, l.accept)
	if err != nil {
		return err
	}
	out := struct {
		Device  string `json:"device"`
		Program string `json:"program"`
		Changed bool   `json:"changed"`
		machine.Result
		// Workloads is what was to be done outside the table, and Warning what of it failed.
		Workloads []string `json:"workloads"`
		Warning   string   `json:"warning,omitempty"`
		// ConfirmBy is when the change will be undone.
		ConfirmBy time.Time       `json:"confirm_by,omitzero"`
		Paused    bool            `json:"paused,omitempty"`
		Adopted   bool            `json:"adopted,omitempty"`
		Warnings  policy.Problems `json:"warnings"`
	}{Device: p.device.Name, Adopted: p.device.Adopted, Program: p.revision.Devices[p.device.Name].Program.Hash(), Warnings: append(p.revision.Warnings(), collisions...)}
	for _, g := range change.Stale {
		warning := policy.Problem{Pos: p.revision.Policy.Groups[g.Name].Pos, Message: fmt.Sprintf("group %s keeps its last members: %s", g.Name, g.Problem), Remedy: "mend its source"}
		if g.Suspect != nil {
			warning.Remedy += fmt.Sprintf(", or take the result with --accept-group '%s'", g.Name)
		}
		out.Warnings = append(out.Warnings, warning)
	}
	s.warn(out.Warnings)

	if !l.given("confirm-within") && s.onTerminal() {
		l.within = defaultTrial
	}
	var ops nft.Operations
	out.Workloads = here.PreviewWorkloads(ctx, change)
	if !yes || l.within > 0 {
		if ops, err = here.Preview(change); err != nil {
			return err
		}
	}
	changes := !ops.IsZero() || len(out.Workloads) > 0
	if !yes && changes {
		s.notef("This makes this machine %s: %v.", out.Device, ops)
		for _, step := range out.Workloads {
			s.notef("  %s", oneLine(step))
		}
		if err := s.confirm(ctx, "Apply?"); err != nil {
			return err
		}
	}
	if l.within > 0 && changes {
		out.ConfirmBy = time.Now().Add(l.within).UTC()
		out.Result, err = here.Try(ctx, change, out.ConfirmBy, func() error { return startTimer(l.state) })
	} else if out.Result, err = here.Apply(ctx, change); err == nil {
		here.RunHooks(ctx)
	}
	// The directory is let go before anything is printed: the terminal may be cut off, and the timer needs it.
	out.Changed, out.Paused, out.Warning = !out.Operations.IsZero() || len(out.Workloads) > 0, here.Paused(), here.Warning()
	if err = errors.Join(err, release()); err != nil {
		return err
	}
	return report(s, out, func() {
		if out.Changed {
			s.printf("Applied to this machine as %s: %v; %s cut.", out.Device, out.Operations, plural(out.Cut, "open connection"))
		} else {
			s.printf("No change: this machine already runs the program of %s.", out.Device)
		}
		if words := besideWords(out.Adopted, survey.Firewalls); words != "" {
			s.paint(notable, "%s", words)
		}
		if out.Warning != "" {
			s.notef("warning: %s", oneLine(out.Warning))
		}
		if !out.ConfirmBy.IsZero() {
			s.printf("It is undone in %v, or by a reboot. To keep it, log in again and run: %s", l.within, inState("sluice confirm", l.state))
		}
		if out.Paused {
			s.printf("This machine is paused, and filters nothing until: %s", inState("sluice resume", l.state))
		}
	})
}

// besideWords says who decides on a machine, unless that is the policy alone.
func besideWords(adopted bool, found []api.FoundFirewall) string {
	var others []string
	for _, f := range found {
		others = append(others, f.Name)
	}
	switch {
	case adopted && others == nil:
		return `The device is adopted and no other firewall is active, so only modules' ports are guarded. To enforce the policy, remove "mode: adopted".`
	case adopted:
		return fmt.Sprintf(`The device is adopted, so %s still decides. Remove "mode: adopted" and apply again before you turn that off.`, names(others))
	case others != nil:
		return fmt.Sprintf("A flow must also pass %s, until you turn that off.", names(others))
	}
	return ""
}

// runStandalone applies a policy and keeps its groups fresh. SIGHUP has it read the policy again.
func (s *session) runStandalone(ctx context.Context, l local, service agent.Service) (err error) {
	log := s.logger()
	reload := make(chan os.Signal, 1)
	signal.Notify(reload, syscall.SIGHUP)
	defer signal.Stop(reload)
	here, err := l.open(log)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, here.Close()) }()

	apply := func(accept []string) error {
		p, err := s.readLocal(l)
		if err != nil {
			return err
		}
		// Groups that are known start from their last members, so that booting never waits for a source.
		change, err := p.prepare(ctx, here, false, accept)
		if err != nil {
			return err
		}
		result, err := here.Apply(ctx, change)
		if err == nil {
			log.Info("program in force", "device", p.device.Name, "kernel", result.Operations.String(), "connections_cut", result.Cut)
		}
		return err
	}
	if err := here.UndoUnconfirmed(ctx); err != nil {
		return err
	}
	if err := apply(l.accept); err != nil {
		// A mistake in the file must not leave the machine open after a boot.
		return errors.Join(err, here.Restore())
	}
	defer here.Serve(ctx, service)()
	for here.KeepFresh(ctx, reload); ctx.Err() == nil; here.KeepFresh(ctx, reload) {
		if err := apply(nil); err != nil {
			log.Error("the policy was not applied", "error", err)
		}
	}
	return nil
}
