package cli

import (
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/addrset"
	"sluice/internal/api"
)

const manyArguments = 1 << 20

func blockFlags(cmd *cobra.Command, request *api.BlockRequest, devices string) {
	cmd.Flags().StringSliceVar(&request.Devices, "devices", nil, devices)
	cmd.Flags().StringVarP(&request.Message, "message", "m", "", "a `note` for the history")
}

func checkBlock(cmd *cobra.Command, request api.BlockRequest) error {
	// An empty variable in a script must not turn a block for a few devices into one for all.
	if cmd.Flags().Changed("devices") && len(request.Devices) == 0 {
		return usage("--devices is empty; name some, or leave it out for all")
	}
	for _, text := range request.Addresses {
		if _, err := addrset.ParseRange(text); err != nil {
			return usage("%v", err)
		}
	}
	return nil
}

func (s *session) block() *cobra.Command {
	var request api.BlockRequest
	var cmd *cobra.Command
	cmd = s.command("block ADDRESS...", "Shut addresses or prefixes out of the fleet now, and cut their connections",
		"sluice block 203.0.113.7 --for 1h\n  sluice block 2001:db8:bad::/48 --for 7d --devices edge,role=web -m 'ticket 4711'", 1, manyArguments,
		func(ctx context.Context, args []string) error {
			request.Addresses = args
			if cmd.Flags().Changed("for") && request.For == 0 {
				return usage("--for must be above zero; leave it out for a block that lasts until it is lifted")
			}
			if err := checkBlock(cmd, request); err != nil {
				return err
			}
			made, err := post[api.BlockList](ctx, s, "/v1/block", request)
			if err != nil {
				return err
			}
			return report(s, made, func() {
				for _, b := range made.Blocks {
					s.printf("Blocked %s.", blockWords(b))
				}
				if waiting := made.Blocks[0].WaitingFor; len(waiting) > 0 {
					s.printf(`Not in force yet on %s; see "sluice blocks".`, names(waiting))
				}
			})
		})
	blockFlags(cmd, &request, "only on these `devices`, by name or label=value")
	durationVar(cmd.Flags(), &request.For, "for", 0, "how long it lasts (default until it is lifted)")
	return cmd
}

func blockWords(b api.Block) string {
	where, until := "every device", "it is lifted"
	if len(b.Devices) > 0 {
		where = names(b.Devices)
	}
	if !b.Until.IsZero() {
		until = b.Until.UTC().Format(time.RFC3339)
	}
	return b.Address + " on " + where + " until " + until
}

func (s *session) unblock() *cobra.Command {
	var request api.BlockRequest
	var cmd *cobra.Command
	cmd = s.command("unblock ADDRESS...", "Lift blocks", "sluice unblock 203.0.113.7", 1, manyArguments,
		func(ctx context.Context, args []string) error {
			request.Addresses = args
			if err := checkBlock(cmd, request); err != nil {
				return err
			}
			done, err := post[api.Lifted](ctx, s, "/v1/unblock", request)
			if err != nil {
				return err
			}
			return report(s, done, func() {
				for _, b := range done.Lifted {
					s.printf("Unblocked %s.", b.Address)
				}
				for _, b := range done.Remaining {
					s.printf("Still blocked: %s.", blockWords(b))
				}
				if len(done.WaitingFor) > 0 {
					s.printf("Not heard yet by %s.", names(done.WaitingFor))
				}
			})
		})
	blockFlags(cmd, &request, "only the block that was made for just these `devices`")
	return cmd
}

func (s *session) blocks() *cobra.Command {
	return s.command("blocks", "List the addresses that are shut out", "sluice blocks", 0, 0, func(ctx context.Context, _ []string) error {
		list, err := get[api.BlockList](ctx, s, "/v1/blocks")
		if err != nil {
			return err
		}
		return report(s, list, func() {
			if len(list.Blocks) == 0 {
				s.printf("Nothing is blocked.")
				return
			}
			rows := [][]string{{"ADDRESS", "DEVICES", "ENDS", "BY", "NOTES"}}
			for _, b := range list.Blocks {
				where, notes := "all", b.Message
				if len(b.Devices) > 0 {
					where = names(b.Devices)
				}
				if len(b.WaitingFor) > 0 {
					notes = strings.TrimSuffix("not confirmed by "+names(b.WaitingFor)+"; "+notes, "; ")
				}
				rows = append(rows, []string{b.Address, where, relative(b.Until), b.Author, notes})
			}
			s.table(rows)
		})
	})
}
