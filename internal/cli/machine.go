//go:build linux

package cli

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/agent"
	"sluice/internal/nft"
)

// machineCommands act on this machine, and need no server.
func (s *session) machineCommands() []*cobra.Command {
	return []*cobra.Command{s.confirmChange(), s.pause(), s.resume(), s.loadRules(), s.uninstall(), s.timer()}
}

// machineCommand returns a command without arguments that takes --state.
func (s *session) machineCommand(use, short, example string, run func(ctx context.Context, state string) error) *cobra.Command {
	var state string
	cmd := s.command(use, short, example, 0, 0, func(ctx context.Context, _ []string) error { return run(ctx, state) })
	stateFlag(cmd, &state)
	return cmd
}

// troubleLogger is for commands that say for themselves what went well.
func (s *session) troubleLogger() *slog.Logger {
	return slog.New(slog.NewTextHandler(s.stderr, &slog.HandlerOptions{Level: slog.LevelError}))
}

// inState completes a command for the user to run.
func inState(command, state string) string {
	switch {
	case state == defaultStateDir:
		return command
	case strings.ContainsAny(state, " \t\n'\"\\$`*?;&|<>()"):
		state = "'" + strings.ReplaceAll(state, "'", `'\''`) + "'"
	}
	return command + " --state " + state
}

func (s *session) confirmChange() *cobra.Command {
	var undo bool
	cmd := s.machineCommand("confirm", `Keep the change that "apply --local" has on trial`, "sudo sluice confirm", func(ctx context.Context, state string) (err error) {
		out := struct {
			Program   string `json:"program"`
			Confirmed bool   `json:"confirmed"`
		}{Confirmed: !undo}
		if out.Program, err = agent.Confirm(ctx, state, undo, s.troubleLogger()); err != nil {
			return err
		}
		return report(s, out, func() {
			s.printf("%s", map[bool]string{false: "Confirmed: the change stays.", true: "Undone: the rules are as they were before the change."}[undo])
		})
	})
	cmd.Flags().BoolVar(&undo, "undo", false, "undo the change now instead")
	return cmd
}

// timer is the process that startTimer leaves behind.
func (s *session) timer() *cobra.Command {
	cmd := s.machineCommand("timer", "Undo an unconfirmed change, or end a pause, when its time has come", "sluice timer", func(ctx context.Context, state string) error {
		signal.Ignore(syscall.SIGHUP)
		return agent.RunTimer(ctx, state, s.logger())
	})
	cmd.Hidden = true
	return cmd
}

// startTimer starts a process that outlives this one, its terminal and its session.
func startTimer(state string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if state, err = filepath.Abs(state); err != nil {
		return err
	}
	cmd := exec.Command(self, "timer", "--state", state) //nolint:noctx // It must outlive this process.
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	return cmd.Process.Release()
}

func (s *session) pause() *cobra.Command {
	var length time.Duration
	var cmd *cobra.Command
	cmd = s.machineCommand("pause", "Stop filtering on this machine, and keep its NAT", "sudo sluice pause --for 30m", func(ctx context.Context, state string) error {
		if length == 0 && cmd.Flags().Changed("for") {
			return usage("--for must be more than 0; leave it out to pause until \"sluice resume\"")
		}
		hasAgent, err := agent.Pause(ctx, state, length, s.troubleLogger())
		if err != nil {
			return err
		}
		out := struct {
			Paused bool      `json:"paused"`
			Until  time.Time `json:"until,omitzero"`
		}{Paused: true}
		if length > 0 {
			out.Until = time.Now().Add(length).UTC()
		}
		if length > 0 && !hasAgent {
			if err := startTimer(state); err != nil {
				s.notef("warning: the pause will end on time, but the connections that it let in will go on until \"sluice resume\": %v", err)
			}
		}
		return report(s, out, func() {
			if length > 0 {
				s.printf("Paused: this machine filters nothing for %v. To end that sooner, run: %s", length, inState("sluice resume", state))
			} else {
				s.printf("Paused: this machine filters nothing, also after a reboot. To end that, run: %s", inState("sluice resume", state))
			}
		})
	})
	durationVar(cmd.Flags(), &length, "for", 0, "filter again after this `time`")
	cmd.Flags().BoolP("yes", "y", false, "do not ask (it never does)")
	cmd.Flags().Lookup("yes").Hidden = true
	return cmd
}

func (s *session) resume() *cobra.Command {
	return s.machineCommand("resume", "End a pause, and cut the connections that only it let in", "sudo sluice resume", func(ctx context.Context, state string) error {
		if err := agent.Resume(ctx, state, s.troubleLogger()); err != nil {
			return err
		}
		return report(s, struct {
			Paused bool `json:"paused"`
		}{}, func() { s.printf("This machine's rules apply: it is not paused now.") })
	})
}

var rulesWords = map[agent.Rules]string{
	agent.RulesInForce:  "in force",
	agent.RulesAbsent:   "none",
	agent.RulesReduced:  "in force without some live groups, whose members are lost",
	agent.RulesLockdown: `closed to all but the server, as the stored program is lost; apply a policy again, or run "sluice pause"`,
	agent.RulesUnknown:  "not those that are stored here",
}

func (s *session) loadRules() *cobra.Command {
	return s.machineCommand("load", "Load this machine's last rules from disk, with no network, and exit", "sudo sluice load", func(ctx context.Context, state string) (err error) {
		var out struct {
			Rules agent.Rules `json:"rules"`
		}
		if out.Rules, err = agent.Load(ctx, state, s.logger()); err != nil {
			return err
		}
		return report(s, out, func() {
			if out.Rules == agent.RulesAbsent {
				s.printf("Nothing to load: no program has been applied to this machine.")
			} else {
				s.printf("Rules: %s.", rulesWords[out.Rules])
			}
		})
	})
}

func (s *session) uninstall() *cobra.Command {
	var dryRun, yes bool
	cmd := s.machineCommand("uninstall", "Remove Sluice's table, its openings in other firewalls and its state from this machine",
		"sudo sluice uninstall --dry-run", func(ctx context.Context, state string) error {
			list := func(heading string, r agent.Removal) {
				if s.printf("%s", heading); r.Table {
					s.printf("  table inet %s", nft.TableName)
				}
				for _, item := range append(r.Openings, r.Files...) {
					s.printf("  %s", oneLine(item))
				}
			}
			removal, err := agent.Uninstall(ctx, state, dryRun, func(r agent.Removal) error {
				if yes {
					return nil
				}
				s.aside(func() { list("This removes:", r) })
				return s.confirm(ctx, "Sluice will no longer filter or translate anything here. Remove?")
			}, s.troubleLogger())
			if err != nil {
				return err
			}
			return report(s, struct {
				agent.Removal
				DryRun bool `json:"dry_run"`
			}{removal, dryRun}, func() {
				switch {
				case removal.IsZero():
					s.printf("Nothing to remove.")
				case dryRun:
					list("Would remove:", removal)
				case yes:
					list("Removed:", removal)
				default:
					s.printf("Removed.")
				}
			})
		})
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only list what would be removed")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return cmd
}

// withLocalStatus gives "status" its --local form.
func (s *session) withLocalStatus(cmd *cobra.Command) *cobra.Command {
	var isLocal bool
	var state string
	cmd.Flags().BoolVar(&isLocal, "local", false, "show this machine, with no server")
	stateFlag(cmd, &state)
	cmd.Example += "\n  sudo sluice status --local"
	fleet := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if !isLocal {
			if err := refuseFlags(cmd, "needs --local", "state"); err != nil {
				return err
			}
			return orLocal(fleet(cmd, args))
		}
		s.started = true
		status, err := agent.Look(cmd.Context(), state)
		if err != nil {
			return err
		}
		return report(s, status, func() { s.printLocalStatus(status, state) })
	}
	return cmd
}

func (s *session) printLocalStatus(status agent.Status, state string) {
	var rows [][]string
	row := func(name, format string, args ...any) {
		rows = append(rows, []string{name, fmt.Sprintf(format, args...)})
	}
	row("Rules", "%s", rulesWords[status.Rules])
	if status.Adopted {
		row("Mode", "adopted: only blocks and modules' ports are enforced")
	}
	switch {
	case status.Paused && status.Pause.Until.IsZero():
		row("Paused", "%s: nothing is filtered until %q", relative(status.Pause.Since), inState("sluice resume", state))
	case status.Paused:
		row("Paused", "%s: nothing is filtered; ends %s", relative(status.Pause.Since), relative(status.Pause.Until))
	}
	if !status.ConfirmBy.IsZero() {
		row("On trial", "due to be undone %s, unless you run %q", relative(status.ConfirmBy), inState("sluice confirm", state))
	}
	if status.Program != "" {
		row("Program", "%s", status.Program)
	}
	row("Agent", "%s", map[bool]string{true: "running", false: "not running"}[status.Agent])
	if status.Device != "" {
		row("Device", "%s", status.Device)
		row("Server", "%s: %s", names(status.Servers), map[bool]string{true: "connected", false: "no contact"}[status.Connected])
	}
	if status.Drift.Repairs > 0 {
		row("Drift", "%s, the last %s: %s", plural(status.Drift.Repairs, "repair"), relative(status.Drift.Last), status.Drift.What)
	}
	for _, f := range status.Firewalls {
		row("Found firewall", "%s, with %s of Sluice's", f.Name, plural(f.Openings, "opening"))
	}
	const listed = 10
	for _, b := range status.Blocks[:min(len(status.Blocks), listed)] {
		if b.Until.IsZero() {
			row("Blocked", "%s", names(b.Addrs.Strings()))
		} else {
			row("Blocked", "%s, ends %s", names(b.Addrs.Strings()), relative(b.Until))
		}
	}
	if more := len(status.Blocks) - listed; more > 0 {
		row("Blocked", "and %d more", more)
	}
	for _, problem := range status.Problems {
		row("Warning", "%s", problem)
	}
	s.table(rows)
}
