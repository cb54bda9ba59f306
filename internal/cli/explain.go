package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/packet"
)

func (s *session) explain() *cobra.Command {
	var q api.Inquiry
	var live bool
	cmd := s.command("explain {POLICY --device D | --live} --from ADDR --to ADDR --service S", "Say what a device does with a flow, and which line decides",
		"sluice explain policy.yaml --device edge --from 10.1.0.5 --to 10.4.0.10 --service tcp/22\n  sluice explain --live --from 203.0.113.7 --to 198.51.100.1 --service https", 0, 1,
		func(ctx context.Context, args []string) error {
			switch {
			case live && len(args) == 1:
				return usage("--live asks the server about its own policy; leave out --live or %s", args[0])
			case !live && len(args) == 0:
				return usage("no policy is named; name its file, or add --live to ask the server")
			case live:
				return s.explainLive(ctx, q)
			}
			r, err := s.load(args[0])
			if err != nil {
				return err
			}
			d, err := pickDevice(r, q.Device)
			if err != nil {
				return err
			}
			e, err := r.Explain(d, q.Question, analyze.Situation{})
			if err != nil {
				return err
			}
			return report(s, e, func() { s.printExplanation(e) })
		})
	f := cmd.Flags()
	f.BoolVar(&live, "live", false, "ask the server, with holds and live members as they are now")
	f.StringVar(&q.Device, "device", "", "the device's `name`; with --live, by default all that the flow concerns")
	f.StringVar(&q.From, "from", "", "the source `address`, or fw for the device itself")
	f.StringVar(&q.To, "to", "", "the destination `address`, or fw for the device itself")
	f.StringVar(&q.Service, "service", "", "a `service` such as tcp/22, ssh or ping")
	f.Uint16Var(&q.SourcePort, "source-port", 0, "the source `port` (default 49152)")
	f.StringVar(&q.In, "in", "", "the `interface` it arrives on (default where the source belongs)")
	f.StringVar(&q.Out, "out", "", "the `interface` it leaves by (default where the destination belongs)")
	cobra.CheckErr(errors.Join(cmd.MarkFlagRequired("from"), cmd.MarkFlagRequired("to"), cmd.MarkFlagRequired("service")))
	return cmd
}

func (s *session) explainLive(ctx context.Context, q api.Inquiry) error {
	answers, err := post[api.Answers](ctx, s, "/v1/explain", q)
	if err != nil {
		return err
	}
	return report(s, answers, func() {
		if len(answers.Devices) == 0 {
			s.printf("No device is known to see this flow. Name one with --device.")
		}
		for _, e := range answers.Devices {
			s.printExplanation(e)
		}
		if len(answers.Devices) > 1 {
			s.paint(verdictTone(answers.Verdict), "%s", answers.Summary)
		}
	})
}

func verdictTone(v packet.Verb) tone {
	if v == packet.Accept {
		return good
	}
	return bad
}

func (s *session) printExplanation(e analyze.Explanation) {
	reason := e.Reason
	if e.Origin != nil && e.Comment != "" {
		reason += " (" + oneLine(e.Comment) + ")"
	}
	s.paint(verdictTone(e.Verdict), "%s on %s: %s", e.Verdict, e.Device, reason)

	end := func(zones []string, iface string) string {
		text := cmp.Or(strings.Join(zones, " and "), "no zone")
		if iface != "" {
			text += " on " + analyze.InterfaceName(iface)
		}
		return text
	}
	detail := func(label, text string) {
		if text != "" {
			s.printf("  %-9s%s", label, text)
		}
	}
	detail("flow", analyze.ExampleWords(e.Flow))
	detail("from", end(e.SourceZones, e.Flow.In))
	detail("to", end(e.DestZones, e.Flow.Out))
	for _, t := range e.Translations {
		detail("nat", fmt.Sprintf("%s, by the entry at %s", t.Action, t.Short()))
	}
	detail("limit", e.Limit)
	if e.Membership != nil {
		detail("groups", "as of now, "+names(e.Membership))
	} else if len(e.LiveGroups) > 0 {
		detail("groups", fmt.Sprintf("the answer depends on %s, taken as empty", names(e.LiveGroups)))
	}
	detail("found", e.FoundFirewall)
	detail("held for", names(e.HeldFor))
	detail("but", e.Caveat)
	if e.Perhaps {
		detail("but", "the flow may well take a way that does not cross it")
	}
}
