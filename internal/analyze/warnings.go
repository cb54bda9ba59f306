package analyze

import (
	"fmt"

	"sluice/internal/policy"
	"sluice/internal/reach"
)

// Warnings lists what is valid but probably not meant.
func (r *Revision) Warnings() policy.Problems {
	top := policy.Pos{File: r.Files[0].Name, Line: 1, Column: 1}
	var out policy.Problems
	warn := func(pos policy.Pos, remedy, format string, args ...any) {
		out = append(out, policy.Problem{Pos: pos, Message: fmt.Sprintf(format, args...), Remedy: remedy})
	}

	if len(r.Policy.Management) == 0 {
		warn(top, `add one like management: {source: "all:192.0.2.10", service: ssh}`,
			"the policy has no management section, so a mistake in a rule can lock operators out")
	}
	unused := func(kind string, n policy.Named) {
		if !n.Used {
			warn(n.Pos, "use it or remove it", "%s %s is unused", kind, n.Name)
		}
	}
	for _, z := range r.Policy.Zones {
		if z.Parent == nil && z != r.Policy.DefaultZone {
			unused("zone", z.Named)
		}
	}
	for _, g := range r.Policy.Groups {
		unused("group", g.Named)
	}
	for _, s := range r.Policy.Services {
		unused("service", s.Named)
	}
	for _, f := range r.Policy.Fabrics {
		unused("fabric", f.Named)
	}

	err := reach.Compute(func(s *reach.Space) { out = append(out, idleEntries(s, r)...) })
	if err != nil {
		warn(top, "the policy is enforced all the same", "looking for shadowed and redundant rules was too costly")
	}
	return out.Sorted()
}
