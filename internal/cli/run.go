//go:build linux

package cli

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"sluice/internal/agent"
	"sluice/internal/demo"
	"sluice/internal/packet"
	"sluice/internal/workload"
)

func (s *session) agent() *cobra.Command {
	var here local
	var c agent.Config
	var metrics string
	var cmd *cobra.Command
	cmd = s.command("agent", "Keep this machine's firewall as the server, or a policy file, says",
		"sudo sluice agent --join sluice1.eyJz...\n  sudo sluice agent --join-file /etc/sluice/token --name web-7\n  sudo sluice agent --policy policy.yaml --device web1", 0, 0,
		func(ctx context.Context, _ []string) (err error) {
			if here.policy != "" {
				err = refuseFlags(cmd, "does not go with --policy: a machine follows a server or a file", "join", "join-file", "name", "server")
			} else {
				err = refuseFlags(cmd, "needs --policy: an enrolled machine is told that by the server", "device", "asn-source", "resolver", "contact", "accept-group")
			}
			if err == nil && c.Join != "" {
				err = refuseFlags(cmd, "does not go with --join: give the token once", "join-file")
			}
			for i := 0; err == nil && i < len(c.Servers); i++ {
				c.Servers[i], err = serverAddress(c.Servers[i])
			}
			if err != nil {
				return err
			}
			c.Dir, c.Log = here.state, s.logger()
			if c.Hook, err = workload.FindHook(here.hook); err == nil && metrics != "" {
				if c.Metrics, err = new(net.ListenConfig).Listen(ctx, "tcp", metrics); err != nil {
					err = fmt.Errorf("--metrics: %w; give a free address like 127.0.0.1:7444", err)
				}
			}
			if err != nil {
				// Not even this may leave the machine open after a boot.
				_, loadErr := agent.Load(ctx, c.Dir, c.Log)
				return errors.Join(err, loadErr)
			}
			if here.policy != "" {
				return s.runStandalone(ctx, here, c.Service)
			}
			return unanswered(agent.Run(ctx, c))
		})
	here.flags(cmd)
	f := cmd.Flags()
	f.StringVar(&c.Join, "join", "", "a `token` from \"sluice enroll\"; needed once")
	f.StringVar(&c.JoinFile, "join-file", "", "a `file` that holds the token, which keeps it off the command line")
	f.StringVar(&c.Name, "name", "", "the `name` to join by, with a token for a template (default the host name)")
	f.StringSliceVar(&c.Servers, "server", nil, "another `address` of the server, to try first and to remember")
	f.StringVar(&metrics, "metrics", "", "serve /metrics, /healthz and /readyz over plain HTTP at this `address`")
	f.UintVar(&c.LogRate, "log-rate", 10, "write at most this `number` of logged and denied packets a second to the agent's log")
	f.StringVar(&here.policy, "policy", "", "follow this `policy` and no server; SIGHUP reads it again")
	f.StringArrayVar(&here.accept, "accept-group", nil, "take this live `group` even if its result is suspect")
	return cmd
}

// serverAddress reads a name or an address, with a port or without, or the URL that admin.json has.
func serverAddress(text string) (string, error) {
	bare := strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(text), "https://"), "/")
	host, port, err := net.SplitHostPort(bare)
	if err != nil {
		host, port = strings.Trim(bare, "[]"), "7443"
	}
	_, notAddress := netip.ParseAddr(host)
	if number, err := packet.ParsePort(port); err != nil || number == 0 || notAddress != nil && !hostName.MatchString(host) {
		return "", usage("--server: %q is not an address; write one like 192.0.2.1:7443 or sluice.example.org", text)
	}
	return net.JoinHostPort(host, port), nil
}

var hostName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*$`)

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
