package cli

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	"sluice/internal/analyze"
	"sluice/internal/policy"
)

func (s *session) check() *cobra.Command {
	return s.command("check POLICY", "Validate a policy, run its tests, and warn of what does nothing", "sluice check policy.yaml", 1, 1,
		func(_ context.Context, args []string) error {
			r, err := s.checked(args[0])
			if err != nil {
				return err
			}
			out := struct {
				OK       bool            `json:"ok"`
				Errors   policy.Problems `json:"errors"`
				Warnings policy.Problems `json:"warnings"`
				Devices  int             `json:"devices"`
				Tests    int             `json:"tests"`
			}{true, nil, while(s, "Looking for rules that do nothing", r.Warnings), len(r.Devices), len(r.Policy.Tests)}
			return report(s, out, func() {
				s.warn(out.Warnings)
				s.paint(good, "ok: %s, %s, %s, %s passed, %s", plural(len(r.Policy.Zones), "zone"), plural(out.Devices, "device"),
					plural(len(r.Policy.Rules), "rule"), plural(out.Tests, "test"), plural(len(out.Warnings), "warning"))
			})
		})
}

func (s *session) diff() *cobra.Command {
	var r review
	cmd := s.command("diff OLD NEW", "Show the flows that open and close between two policies", "sluice export | sluice diff - policy.yaml", 2, 2,
		func(_ context.Context, args []string) error {
			return reviewed(s, r, func() (analyze.Diff, error) {
				before, err := s.load(args[0])
				if err != nil {
					return analyze.Diff{}, err
				}
				after, err := s.load(args[1])
				if err != nil {
					return analyze.Diff{}, err
				}
				return while(s, "Comparing", func() analyze.Diff { return analyze.Compare(before, after) }), nil
			}, func(d analyze.Diff) analyze.Diff { return d }, s.printDiff)
		})
	r.flags(cmd)
	return cmd
}

func (s *session) render() *cobra.Command {
	var device string
	cmd := s.command("render POLICY --device D", `Print a device's ruleset as text that "nft -f" loads`, "sluice render policy.yaml --device edge", 1, 1,
		func(_ context.Context, args []string) error {
			r, err := s.load(args[0])
			if err != nil {
				return err
			}
			d, err := pickDevice(r, device)
			if err != nil {
				return err
			}
			p := r.Devices[d.Name].Program
			text, err := rulesetText(p)
			if err != nil {
				return err
			}
			out := struct {
				Device      string   `json:"device"`
				Program     string   `json:"program"`
				EmptyGroups []string `json:"empty_live_groups"`
				Ruleset     string   `json:"ruleset"`
			}{d.Name, p.Hash(), p.LiveGroups(), text}
			return report(s, out, func() {
				if len(out.EmptyGroups) > 0 {
					s.printf("# The sets of these live groups are empty here, and match nothing: %s", analyze.Few(out.EmptyGroups, len(out.EmptyGroups)))
				}
				_, _ = io.WriteString(s.stdout, out.Ruleset) // A closed pipe ends the process by itself.
			})
		})
	cmd.Flags().StringVar(&device, "device", "", "the device's `name`")
	return cmd
}
