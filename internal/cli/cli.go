// Package cli is the sluice command: flags in, text or JSON out.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"

	"github.com/spf13/cobra"

	"sluice/internal/api"
	"sluice/internal/policy"
)

// The exit statuses.
const (
	exitDone    = 0
	exitRefused = 1
	exitUsage   = 2
)

// session is one run of the command.
type session struct {
	stdin          *os.File
	stdout, stderr io.Writer

	json        bool
	contextFile string
	// started tells a command's own failure from one in reading the command line.
	started bool
	// reported says that a JSON document has been printed, so that a failure must not add another.
	reported bool
}

// usageError is a command line that cannot be meant.
type usageError struct{ error }

func usage(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// exitError ends the command with a status, after all has been said.
type exitError int

func (e exitError) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

// Run runs a command line, and returns its exit status.
func Run(ctx context.Context, args []string, stdin *os.File, stdout, stderr io.Writer) int {
	s := &session{stdin: stdin, stdout: stdout, stderr: stderr}
	root := s.root()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitDone
	}
	if status, ok := errors.AsType[exitError](err); ok {
		return int(status)
	}
	if _, ok := errors.AsType[usageError](err); ok || !s.started {
		s.notef("sluice: %v\nSee \"%s --help\".", err, cmd.CommandPath())
		return exitUsage
	}
	s.fail(err)
	return exitRefused
}

func (s *session) root() *cobra.Command {
	root := group("sluice", "A firewall for a fleet of Linux machines")
	root.Long = "Sluice compiles one policy for every machine of a fleet, and rolls changes out so that nothing\n" +
		"passes on the way that both the old and the new policy deny.\n\nExit status: 0 done, 1 refused or failed, 2 wrong usage."
	root.Version = thisBuild().Version
	root.SilenceErrors, root.SilenceUsage = true, true
	root.PersistentFlags().BoolVar(&s.json, "json", false, "print JSON")
	root.PersistentFlags().StringVar(&s.contextFile, "context", "", "`file` that names the server, such as its admin.json (default $SLUICE_CONTEXT)")
	for _, g := range []struct {
		title    string
		commands []*cobra.Command
	}{
		{"Policies:", []*cobra.Command{s.initPolicy(), s.check(), s.explain(), s.diff(), s.render(), s.importPolicy(), s.schema()}},
		{"The fleet:", []*cobra.Command{s.plan(), s.apply(), s.withLocalStatus(s.status()), s.history(), s.rollback(), s.export(), s.enroll(), s.devices(), s.groups(), s.settings(), s.modules(), s.adoption(), s.rollout()}},
		{"Incidents:", []*cobra.Command{s.log(), s.counters(), s.block(), s.unblock(), s.blocks()}},
		{"This machine:", s.machineCommands()},
		{"Running:", []*cobra.Command{s.serve(), s.tokens(), s.backup(), s.agent(), s.demo(), s.version()}},
	} {
		root.AddGroup(&cobra.Group{ID: g.title, Title: g.title})
		for _, cmd := range g.commands {
			cmd.GroupID = g.title
			root.AddCommand(cmd)
		}
	}
	return root
}

// group returns a command that only holds others.
func group(use, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cobra.ArbitraryArgs, RunE: func(cmd *cobra.Command, args []string) error {
		var names []string
		for _, sub := range cmd.Commands() {
			names = append(names, sub.Name())
		}
		if len(args) > 0 {
			return policy.Unknown("command", args[0], names)
		}
		cmd.SetOut(cmd.ErrOrStderr())
		return errors.Join(cmd.Help(), exitError(exitUsage))
	}}
	cmd.AddCommand(commands...)
	return cmd
}

// command returns a command that takes from least to most arguments.
func (s *session) command(use, short, example string, least, most int, run func(ctx context.Context, args []string) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Example: "  " + example,
		Args: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) < least:
				return usage("too few arguments; write %s", cmd.UseLine())
			case len(args) > most:
				return usage("too many arguments; write %s", cmd.UseLine())
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			s.started = true
			return run(cmd.Context(), args)
		},
	}
}

// failure is the JSON form of any refusal.
type failure struct {
	OK     bool            `json:"ok"`
	Error  string          `json:"error"`
	Errors policy.Problems `json:"errors"`
}

// problemsOf returns what is wrong with a policy, if that is what an error is about.
func problemsOf(err error) policy.Problems {
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		return refusal.Problems
	}
	problems, _ := errors.AsType[policy.Problems](err)
	return problems
}

func (s *session) fail(err error) {
	f := failure{Error: err.Error(), Errors: problemsOf(err)}
	for _, p := range f.Errors {
		s.notef("%s", p)
	}
	if f.Errors != nil {
		f.Error = "the policy is refused: " + plural(len(f.Errors), "error")
	}
	bad.line(s.stderr, "sluice: %s", f.Error)
	if s.json && !s.reported {
		_ = report(s, f, nil) // It has been said on standard error too.
	}
}

func (s *session) logger() *slog.Logger {
	if s.json {
		return slog.New(slog.NewJSONHandler(s.stderr, nil))
	}
	return slog.New(slog.NewTextHandler(s.stderr, nil))
}
