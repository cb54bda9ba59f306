package analyze

import (
	"fmt"
	"slices"

	"sluice/internal/live"
	"sluice/internal/packet"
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
	for _, m := range r.Policy.Modules {
		unused("module", m.Named)
	}
	for _, f := range r.Policy.Fabrics {
		unused("fabric", f.Named)
	}

	for _, rule := range slices.Concat(r.Policy.Rules, r.Policy.Policies) {
		// Missing an address is safe where the name is needed for a flow to pass, and not where it stops one.
		stopping := slices.Concat(rule.Source.Not, rule.Dest.Not)
		if rule.Action.Refuses() {
			stopping = slices.Concat(rule.Source.Any, rule.Dest.Any)
		}
		for _, s := range stopping {
			if s.Group != nil && s.Group.Spec.Type == live.DNS {
				warn(rule.Pos, "refuse by default and accept by name, or use a feed", "refusing by the DNS names of %s is unreliable, since a client may get other addresses for them", s.Group.Name)
			}
		}
	}
	filtersOnTheWay := slices.ContainsFunc(policy.Sorted(r.Policy.Devices), (*policy.Device).FiltersForwarded)
	for _, d := range r.Policy.Devices {
		if len(r.Devices[d.Name].Program.Workloads.Openings) > 0 && d.Class == policy.Host && d.Bounds.IsZero() && filtersOnTheWay {
			warn(d.Pos, "give it addresses", "%s has no addresses, so its modules' ports are opened on the machine only, and on no device on the way", d.Name)
		}
		for _, resolver := range d.Resolvers {
			e, err := r.Explain(d, Question{From: policy.FW, To: resolver.Addr().String(), Service: fmt.Sprintf("udp/%d", resolver.Port())}, Situation{})
			if err == nil && e.Verdict != packet.Accept && !resolver.Addr().IsLoopback() {
				warn(d.Pos, "accept dns from fw to it", "%s may not reach its own resolver %s (%s)", d.Name, resolver.Addr(), e.Reason)
			}
		}
	}

	err := reach.Compute(func(s *reach.Space) { out = append(out, idleEntries(s, r)...) })
	if err != nil {
		warn(top, "the policy is enforced all the same", "looking for shadowed and redundant rules was too costly")
	}
	return out.Sorted()
}
