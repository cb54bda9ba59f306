package cli

import (
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/live"
	"sluice/internal/policy"
	"sluice/internal/resolve"
)

const defaultStateDir = "/var/lib/sluice"

// sources are the flags that say where live groups come from.
type sources struct {
	resolve.Config
	resolver string
}

func (src *sources) flags(cmd *cobra.Command) {
	f := cmd.Flags()
	f.StringVar(&src.ASNSource, "asn-source", "", "`URL or file` of a table for asn groups (default RIPEstat)")
	f.StringVar(&src.resolver, "resolver", "", "`address` of the resolver for dns groups (default the system's)")
	f.StringVar(&src.Contact, "contact", "", "an e-mail `address` for the User-Agent of downloads, which bgp.tools requires")
}

func (src sources) config() (c resolve.Config, err error) {
	if c = src.Config; src.resolver != "" {
		resolver, err := policy.ParseResolver(src.resolver)
		if err != nil {
			return c, usage("--resolver: %v", err)
		}
		c.Resolvers = live.Resolvers{resolver}
	}
	return c, err
}

// local is a policy that is applied to this machine with no server.
type local struct {
	sources
	policy, device, state, hook string
	accept                      []string
	// within is the time in which a change has to be confirmed, or zero.
	within time.Duration
	// given reports whether a flag is on the command line.
	given func(flag string) bool
}

func (l *local) flags(cmd *cobra.Command) {
	l.sources.flags(cmd)
	cmd.Flags().StringVar(&l.device, "device", "", "which of the policy's devices this machine is, by `name`")
	cmd.Flags().StringVar(&l.hook, "hook", "", "run this `program`, with a module and its Compose override as arguments, when that changes")
	stateFlag(cmd, &l.state)
	l.given = cmd.Flags().Changed
}

func stateFlag(cmd *cobra.Command, dir *string) {
	cmd.Flags().StringVar(dir, "state", defaultStateDir, "the `directory` of this machine's state")
}

// trialFlags are for "apply" alone.
func (l *local) trialFlags(cmd *cobra.Command) {
	durationVar(cmd.Flags(), &l.within, "confirm-within", 0, "with --local, undo the change unless \"sluice confirm\" is run in this `time`; 0 for never (default 60s on a terminal)")
}
