package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"sluice/internal/analyze"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/schema"
	"sluice/internal/starter"
)

func (s *session) schema() *cobra.Command {
	return s.command("schema", "Print a JSON Schema of the policy, for editors", "sluice schema > policy.schema", 0, 0,
		func(context.Context, []string) error { return s.printJSON(schema.Policy()) })
}

func (s *session) initPolicy() *cobra.Command {
	var device string
	cmd := s.command("init [FILE]", "Write a starter policy from this machine's interfaces and listening ports", "sudo sluice init\n  sudo sluice init - --device web1", 0, 1,
		func(ctx context.Context, args []string) error {
			m, err := lookAround(ctx, device)
			if err != nil {
				return err
			}
			out := struct {
				File   string `json:"file"`
				Device string `json:"device"`
				Policy string `json:"policy"`
			}{append(args, "policy.yaml")[0], m.Name, starter.Policy(m)}
			if _, err := analyze.Check([]policy.File{{Name: out.File, Text: out.Policy}}, nil); err != nil {
				return err
			}
			if os.Geteuid() != 0 {
				s.notef("warning: only root can see which programs hold the ports, what containers publish, and other firewalls; run it with sudo for those")
			}
			if out.File == "-" {
				return report(s, out, func() { _, _ = io.WriteString(s.stdout, out.Policy) }) // A closed pipe ends the process by itself.
			}
			if err := writeNew(out.File, out.Policy); err != nil {
				return err
			}
			return report(s, out, func() {
				s.printf("Wrote %s for this machine, as %s. Nothing is in force yet. Read it, then: sudo sluice apply %[1]s --local", out.File, out.Device)
			})
		})
	cmd.Flags().StringVar(&device, "device", "", "the device's `name` (default the host name)")
	return cmd
}

func writeNew(path, text string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s exists, and is left as it is; name another file, or - to print the policy", path)
	} else if err != nil {
		return fmt.Errorf("%w; name a file that can be made, or - to print the policy", err)
	}
	_, err = f.WriteString(text)
	return errors.Join(err, f.Close())
}

// lookAround only reads the machine.
func lookAround(ctx context.Context, name string) (m starter.Machine, err error) {
	if m.Name = name; name == "" {
		m.Name, _ = os.Hostname() // None is refused below.
	}
	if !policy.IsDeviceName(m.Name) {
		return m, usage("%q cannot name a device; give one of letters, digits, dots and hyphens with --device", m.Name)
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return m, fmt.Errorf("listing this machine's interfaces: %w", err)
	}
	for _, i := range interfaces {
		link := starter.Link{Name: i.Name}
		addrs, _ := i.Addrs() // It went away meanwhile.
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
				link.Addresses = append(link.Addresses, prefix)
			}
		}
		if link.Addresses != nil && i.Flags&net.FlagLoopback == 0 {
			m.Links = append(m.Links, link)
		}
	}
	for _, setting := range []string{"ipv4/ip_forward", "ipv6/conf/all/forwarding"} {
		value, _ := os.ReadFile("/proc/sys/net/" + setting) // Without the family, nothing of it is forwarded.
		m.Forwards = m.Forwards || strings.TrimSpace(string(value)) == "1"
	}
	if session := strings.Fields(os.Getenv("SSH_CONNECTION")); len(session) == 4 {
		m.SessionPort, _ = packet.ParsePort(session[3]) // Zero is for none.
	}
	return withSurvey(ctx, m)
}
