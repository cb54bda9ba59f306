package cli

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"sluice/internal/importer"
	"sluice/internal/importer/shorewall"
	"sluice/internal/importer/ufw"
	"sluice/internal/policy"
)

func (s *session) importPolicy() *cobra.Command {
	var share, defaults string
	fromShorewall := s.importFrom("shorewall DIR [DIR6]", "Print a policy that does what Shorewall, Shorewall6 or both do",
		"sluice import shorewall /etc/shorewall /etc/shorewall6 --device edge > policy.yaml", 1, 2,
		func(dirs []string) (*importer.Draft, error) { return shorewall.Read(importer.Disk, share, dirs...) })
	fromShorewall.Flags().StringVar(&share, "share", "", "the `directory` that has shorewall/macro.* (default usr/share above DIR, or /usr/share)")
	fromUFW := s.importFrom("ufw [DIR]", "Print a policy that does what ufw does", "sluice import ufw --device web > policy.yaml", 0, 1,
		func(dirs []string) (*importer.Draft, error) {
			return ufw.Read(importer.Disk, append(dirs, "/etc/ufw")[0], defaults)
		})
	fromUFW.Flags().StringVar(&defaults, "defaults", "", "the `file` with ufw's default policies (default DIR/../default/ufw)")
	return group("import", "Turn another firewall's configuration into a policy", fromShorewall, fromUFW)
}

func (s *session) importFrom(use, short, example string, least, most int, read func(args []string) (*importer.Draft, error)) *cobra.Command {
	var device string
	var accept bool
	cmd := s.command(use, short, example, least, most, func(_ context.Context, args []string) error {
		if !policy.IsDeviceName(device) {
			return usage("%q cannot name a device; use letters, digits, dots, hyphens and underscores", device)
		}
		draft, err := read(args)
		if err != nil {
			return err
		}
		result, err := importer.Write(draft, device)
		if err != nil {
			return err
		}
		return s.reportImport(result, accept)
	})
	cmd.Flags().StringVar(&device, "device", "firewall", "the device's `name` in the policy")
	cmd.Flags().BoolVar(&accept, "accept-omissions", false, "print the policy even if it leaves out lines that it cannot express")
	return cmd
}

func (s *session) reportImport(result importer.Result, accept bool) error {
	// The gravest come last, where a terminal leaves them in view.
	for _, f := range slices.Concat(result.Notes, result.Omissions) {
		if f.Effect != importer.Denial {
			s.notef("%s", f)
		}
	}
	denials := 0
	for _, f := range result.Omissions {
		if f.Effect == importer.Denial {
			denials++
			s.notef("%s", f)
		}
	}
	summary := plural(len(result.Omissions), "omission")
	if denials > 0 {
		summary += fmt.Sprintf(", of which %d MAY LET THROUGH WHAT THE ORIGINAL REFUSES", denials)
	}
	out := struct {
		OK    bool   `json:"ok"`
		Error string `json:"error,omitempty"`
		importer.Result
	}{OK: accept || len(result.Omissions) == 0, Result: result}
	if !out.OK {
		out.Policy, out.Error = "", "the import has "+summary+"; change those lines, or add --accept-omissions to print the policy without them"
	}
	err := report(s, out, func() {
		_, _ = io.WriteString(s.stdout, out.Policy) // A closed pipe ends the process by itself.
	})
	switch {
	case err != nil:
		return err
	case !out.OK:
		return fmt.Errorf("%s", out.Error)
	case len(result.Omissions) > 0:
		s.notef("sluice: the policy is printed with %s", summary)
	}
	return nil
}
