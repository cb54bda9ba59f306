package program

import (
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/module"
	"sluice/internal/packet"
)

// Mappings returns all that the program's modules publish.
func (p *Program) Mappings() (mappings []module.Mapping) {
	for _, m := range p.Workloads.Modules {
		for _, c := range m.Containers {
			mappings = append(mappings, c.Publish...)
		}
	}
	return mappings
}

// Vacated returns those of some earlier mappings whose machine port, on some of its addresses, the program gives to no module.
func (p *Program) Vacated(earlier []module.Mapping) []module.Mapping {
	given := map[packet.Service]addrset.Set{}
	for _, m := range p.Mappings() {
		given[m.Service()] = given[m.Service()].Union(module.Bound(m.Address))
	}
	return slices.DeleteFunc(slices.Clone(earlier), func(m module.Mapping) bool {
		daemons := func(o Opening) bool { return !o.Published && o.Proto == m.Proto && o.Ports.Contains(m.Machine) }
		return given[m.Service()].Covers(module.Bound(m.Address)) || m.Address.IsLoopback() || slices.ContainsFunc(p.Workloads.Openings, daemons)
	})
}

// Closing returns the program with some machine ports closed like a module's that has no opening. They are for containers
// that have yet to leave a port which the policy no longer knows as theirs, and which policies or adoption would let clients into.
func (p *Program) Closing(mappings []module.Mapping) *Program {
	filter := p.Tables[Filter]
	if len(mappings) == 0 {
		return p
	}
	var rules []*Rule
	enforced := slices.Clone(filter.Enforced)
	for _, group := range module.ByAddress(mappings) {
		rules = append(rules, Rule{
			Source: End{Any: []Term{{Zone: AnyZone}}}, Dest: End{Any: []Term{{Zone: OwnZone, Addrs: module.Bound(group[0].Address)}}},
			Traffic: packet.Traffic{Services: module.Services(group)}, Action: packet.Deny, Comment: "a container has yet to leave this port",
		}.Seal())
		enforced = append(enforced, module.Boxes(group)...)
	}
	// The drops for modules' ports are the last rules to name services, as policies cannot.
	at := len(filter.Rules)
	for at > 0 && filter.Rules[at-1].Traffic.Services == nil {
		at--
	}
	next := p.copy()
	if next.Tables[Filter] = filter.WithRules(slices.Concat(filter.Rules[:at], rules, filter.Rules[at:])); filter.Adopted {
		next.Tables[Filter].Enforced = enforced
	}
	return next
}
