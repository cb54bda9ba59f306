package cli

import (
	"context"

	"github.com/spf13/cobra"

	"sluice/internal/agent"
	"sluice/internal/demo"
)

func (s *session) agent() *cobra.Command {
	var here local
	var join string
	var cmd *cobra.Command
	cmd = s.command("agent", "Keep this machine's firewall as the server, or a policy file, says",
		"sudo sluice agent --join sluice1.eyJz...\n  sudo sluice agent --policy policy.yaml --device web1", 0, 0,
		func(ctx context.Context, _ []string) error {
			if here.policy != "" {
				if err := refuseFlags(cmd, "does not go with --policy: a machine follows a server or a file", "join"); err != nil {
					return err
				}
				return s.runStandalone(ctx, here)
			}
			if err := refuseFlags(cmd, "needs --policy: an enrolled machine is told that by the server", "device", "asn-source", "resolver", "contact", "accept-group"); err != nil {
				return err
			}
			return agent.Run(ctx, agent.Config{Dir: here.state, Join: join, Log: s.logger()})
		})
	here.flags(cmd)
	cmd.Flags().StringVar(&join, "join", "", "a `token` from \"sluice enroll\"; needed once")
	cmd.Flags().StringVar(&here.policy, "policy", "", "follow this `policy` and no server; SIGHUP reads it again")
	cmd.Flags().StringArrayVar(&here.accept, "accept-group", nil, "take this live `group` even if its result is suspect")
	return cmd
}

func (s *session) demo() *cobra.Command {
	var keep bool
	cmd := s.command("demo", "Show a real server, agents and packets in private network namespaces", "sluice demo --keep", 0, 0,
		func(ctx context.Context, _ []string) error {
			if s.json {
				return usage("the demo is for reading, and has no JSON form")
			}
			status, err := demo.Run(ctx, s.stdout, keep)
			if err == nil && status != exitDone {
				return exitError(status)
			}
			return err
		})
	cmd.Flags().BoolVar(&keep, "keep", false, "leave the fleet running to play with, until interrupted")
	return cmd
}
