// Package analyze answers questions about policies: is this one sound, what does it do with a flow,
// and what changes from one to the next.
package analyze

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/compile"
	"sluice/internal/live"
	"sluice/internal/policy"
)

// Revision is a policy with each device's program.
type Revision struct {
	Files []policy.File
	// Stored is what the revision has besides its text.
	Stored  policy.Stored
	Policy  *policy.Policy
	Devices map[string]*compile.Compiled
	// Server is where agents reach the server, if there is one.
	Server []netip.AddrPort
}

// Load parses and compiles a policy without running its tests. Its error is a policy.Problems.
func Load(files []policy.File, server []netip.AddrPort) (*Revision, error) {
	return LoadWith(files, policy.Stored{}, server)
}

// LoadWith is Load for a revision that has stored settings.
func LoadWith(files []policy.File, stored policy.Stored, server []netip.AddrPort) (*Revision, error) {
	p, err := policy.ParseWith(files, stored)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(p.Stored, (*policy.Setting).Unusable) {
		stored.Had = nil // Only a degraded module has a use for it.
	}
	return &Revision{files, stored, p, compile.New(p, server).Fleet(), server}, nil
}

// Check is the gate that a policy must pass before it is stored or applied: it is valid, and its tests hold.
// Its error is a policy.Problems.
func Check(files []policy.File, server []netip.AddrPort) (*Revision, error) {
	return Revise(nil, files, nil, server)
}

// Unresolved returns the error that refuses a revision whose new live groups could not be resolved.
func (r *Revision) Unresolved(failed []live.Group) policy.Problems {
	var problems policy.Problems
	for _, g := range failed {
		remedy := "mend the source or the group"
		if g.Suspect != nil {
			remedy += fmt.Sprintf(", or take it as it is with --accept-group '%s'", g.Name)
		}
		problems = append(problems, policy.Problem{
			Pos: r.Policy.Groups[g.Name].Pos, Message: fmt.Sprintf("group %s cannot be resolved: %s", g.Name, g.Problem), Remedy: remedy,
		})
	}
	return problems.Sorted()
}
