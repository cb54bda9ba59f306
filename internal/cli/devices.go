package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
)

func (s *session) enroll() *cobra.Command {
	var request api.Invitation
	cmd := s.command("enroll DEVICE", "Print a token with which a machine, or many of a template, join the fleet",
		`ssh edge sudo sluice agent --join "$(sluice enroll edge)"`+"\n  sluice enroll 'web-*' --uses 100 --ttl 7d > join-token", 1, 1,
		func(ctx context.Context, args []string) error {
			switch {
			case !policy.IsDeviceName(args[0]) && !policy.IsTemplateName(args[0]):
				return usage("%q cannot name a device; give its name as the policy has it", args[0])
			case request.TTL <= 0:
				return usage("--ttl must be above zero")
			case request.Uses <= 0:
				return usage("--uses must be above zero")
			}
			token, err := post[api.Token](ctx, s, "/v1/devices/"+segment(args[0])+"/enroll", request)
			if err != nil {
				return err
			}
			return report(s, token, func() {
				if s.printf("%s", token.Token); isTerminal(s.stdout) {
					s.notef("It expires %s. On the machine, run: sudo sluice agent --join TOKEN", relative(token.Expires))
				}
			})
		})
	durationVar(cmd.Flags(), &request.TTL, "ttl", 24*time.Hour, "how long the token can be used")
	cmd.Flags().IntVar(&request.Uses, "uses", 1, "how many machines of a template can join with it")
	cmd.Flags().BoolVar(&request.Replace, "replace", false, "let a machine take the place of the one that is enrolled under its name")
	return cmd
}

func (s *session) devices() *cobra.Command {
	list := s.command("list", "List the machines, with their templates, labels and addresses", "sluice devices list", 0, 0,
		func(ctx context.Context, _ []string) error {
			list, err := get[api.Devices](ctx, s, "/v1/devices")
			if err != nil {
				return err
			}
			return report(s, list, func() { s.printDevices(list) })
		})
	var yes bool
	retire := s.command("retire DEVICE", "Take a machine out of the fleet: its agent is shut out, and nothing waits for it", "sluice devices retire web-17", 1, 1,
		func(ctx context.Context, args []string) error {
			if !yes && s.onTerminal() {
				if err := s.confirm(ctx, fmt.Sprintf("If %s is still running, it keeps its last rules and gets no more changes. Retire it?", printable(args[0]))); err != nil {
					return err
				}
			}
			retired, err := post[api.Device](ctx, s, "/v1/devices/"+segment(args[0])+"/retire", api.Nothing{})
			if err != nil {
				return err
			}
			return report(s, retired, func() {
				if s.printf("Retired %s.", retired.Name); retired.Online {
					s.printf(`It was online, and keeps its last rules until "sluice uninstall" is run there.`)
					if retired.Template != "" {
						s.printf(`While its agent has a join token with uses left, it joins again; stop the agent, or see "sluice tokens list".`)
					}
				}
			})
		})
	retire.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return group("devices", "List and retire the fleet's machines", list, retire)
}

func (s *session) printDevices(list api.Devices) {
	rows := [][]string{{"DEVICE", "TEMPLATE", "CLASS", "CONTACT", "ADDRESSES", "LABELS"}}
	for _, d := range list.Devices {
		contact := "offline"
		switch {
		case !d.Enrolled:
			contact = "not enrolled"
		case d.Online:
			contact = "online"
		case !d.Retires.IsZero():
			contact += ", retires " + relative(d.Retires)
		case !d.LastSeen.IsZero():
			contact += ", seen " + relative(d.LastSeen)
		}
		addresses := analyze.Few(d.Addresses, 3)
		if len(d.Addresses) == 0 && len(d.OutOfBounds) > 0 {
			addresses = "(" + analyze.Few(d.OutOfBounds, 3) + ")"
		}
		var labels []string
		for _, label := range slices.Sorted(maps.Keys(d.Labels)) {
			labels = append(labels, label+"="+d.Labels[label])
		}
		rows = append(rows, []string{d.Name, cmp.Or(d.Template, "-"), cmp.Or(string(d.Class), "-"), contact, cmp.Or(addresses, "-"), strings.Join(labels, ",")})
	}
	s.table(rows)
	for _, t := range list.Templates {
		s.printf("Template %s has %s.", t.Name, plural(t.Machines, "machine"))
	}
}
