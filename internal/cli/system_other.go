//go:build !linux

package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"sluice/internal/live"
	"sluice/internal/program"
	"sluice/internal/starter"
)

// Off Linux there is the server and its clients. Whatever needs nftables is refused by name.

func needsLinux(what string) error {
	return fmt.Errorf("%s works only on Linux; run it on the machine that Sluice is to filter", what)
}

func (s *session) linuxCommand(name string) *cobra.Command {
	return &cobra.Command{Use: name, Short: "Only on Linux", DisableFlagParsing: true, RunE: func(*cobra.Command, []string) error {
		s.started = true
		return needsLinux(name)
	}}
}

func (s *session) agent() *cobra.Command { return s.linuxCommand("agent") }

func (s *session) demo() *cobra.Command { return s.linuxCommand("demo") }

func (s *session) machineCommands() (commands []*cobra.Command) {
	for _, name := range []string{"confirm", "pause", "resume", "load", "uninstall"} {
		commands = append(commands, s.linuxCommand(name))
	}
	return commands
}

func (s *session) withLocalStatus(cmd *cobra.Command) *cobra.Command {
	isLocal := cmd.Flags().Bool("local", false, "only on Linux")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if s.started = *isLocal; *isLocal {
			return needsLinux("status --local")
		}
		return nil
	}
	return cmd
}

func (s *session) applyLocal(context.Context, local, bool) error { return needsLinux("apply --local") }

func rulesetText(*program.Program) (string, error) { return "", needsLinux("render") }

func storedGroups(string) (map[string]live.Group, error) { return nil, needsLinux("groups --local") }

func withSurvey(_ context.Context, m starter.Machine) (starter.Machine, error) {
	return m, needsLinux("init")
}
