// Package compile turns a policy into the program of each device.
package compile

import (
	"cmp"
	"fmt"
	"net/netip"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// Compiled is a device's program, with what ties it back to the policy.
// Devices that differ only in name share one.
type Compiled struct {
	Program *program.Program
	// Origins has, for each stage, the entry behind each of the table's rules.
	Origins [len(program.Stages)][]*policy.Origin
	// Enforcing is the program's filter as it would be if the device were not adopted.
	Enforcing *program.Table
	// Zones classifies like the filter, but by every zone, not only those that rules name. It has no rules.
	Zones *program.Table
	// ZonesOnArrival does the same for the DNAT stage.
	ZonesOnArrival *program.Table
}

// Compiler compiles the devices of one policy. It is not safe for concurrent use.
//
// Devices share whatever they have alike: whole programs, lists of rules, and the classes behind a
// link. That saves memory, and lets analysis do its work once for each.
type Compiler struct {
	policy *policy.Policy
	server []netip.AddrPort
	zones  []*policy.Zone
	static map[string]addrset.Set
	stages [len(program.Stages)][]entry
	// zoneIDs numbers the zones that rules name.
	zoneIDs map[string]int
	scopes

	shared      map[string]*Compiled
	lists       map[string]*ruleList
	classLists  map[string][]program.Class
	coarsenings map[coarsening][]program.Class
	reaches     map[*program.Class][]int
}

// New prepares a policy. server is where agents reach the server, if there is one.
func New(p *policy.Policy, server []netip.AddrPort) *Compiler {
	c := &Compiler{
		policy: p, server: server, zones: policy.Sorted(p.Zones), static: map[string]addrset.Set{}, zoneIDs: map[string]int{},
		scopes: scopes{byText: map[string]int{}, byPick: map[string][]int{}}, shared: map[string]*Compiled{}, lists: map[string]*ruleList{},
		classLists: map[string][]program.Class{}, coarsenings: map[coarsening][]program.Class{}, reaches: map[*program.Class][]int{},
	}
	for name, g := range p.Groups {
		c.static[name] = g.Addrs
	}
	for _, r := range p.Filter() {
		c.add(program.Filter, &r.Origin, r.Devices, program.Rule{
			Source: end(r.Source), Dest: end(r.Dest), Traffic: r.Traffic,
			Action: r.Action, Log: r.Log, Limit: r.Limit, Comment: cmp.Or(r.Comment, r.What),
		})
	}
	for _, n := range p.NAT {
		if landed := p.Landed(n); landed != nil {
			c.addTranslations(program.DNAT, n, landed, n.In)
			c.addTranslations(program.SNAT, n, landed, n.Out)
		}
	}
	return c
}

func (c *Compiler) addTranslations(stage program.Stage, n *policy.NAT, landed policy.Scope, translations []*policy.Translation) {
	for _, t := range translations {
		r := program.Rule{Source: end(t.Source), Dest: end(t.Dest), Traffic: t.Traffic, Action: t.Action, Comment: n.Comment}
		for _, zone := range t.Egress {
			r.Dest.Via = append(r.Dest.Via, program.Via(zone))
		}
		c.add(stage, &n.Origin, landed, r)
	}
}

func end(e policy.End) program.End { return program.End{Any: terms(e.Any), Not: terms(e.Not)} }

// terms converts selectors, merging the addresses written for one zone into one term.
func terms(selectors []policy.Selector) (terms []program.Term) {
	addrs := map[string][]addrset.Set{}
	for _, s := range selectors {
		t := program.Term{Zone: s.Zone, Addrs: s.Addrs}
		switch {
		case s.Group != nil && s.Group.Live():
			t.Live = s.Group.Name
		case s.Group != nil:
			t.Static = s.Group.Name
		case !s.Addrs.IsZero():
			if addrs[s.Zone] = append(addrs[s.Zone], s.Addrs); len(addrs[s.Zone]) > 1 {
				continue
			}
		}
		terms = append(terms, t)
	}
	for i, t := range terms {
		if !t.Addrs.IsZero() && len(addrs[t.Zone]) > 1 {
			terms[i].Addrs = t.Addrs.Union(addrs[t.Zone]...)
		}
	}
	return terms
}

// Fleet compiles every device.
func (c *Compiler) Fleet() map[string]*Compiled {
	fleet := make(map[string]*Compiled, len(c.policy.Devices))
	for name, d := range c.policy.Devices {
		fleet[name] = c.Device(d)
	}
	return fleet
}

// Device compiles one device.
func (c *Compiler) Device(d *policy.Device) *Compiled {
	workloads, enforced := c.workloads(d), []packet.Box(nil)
	if d.Adopted {
		enforced = d.ModulePorts()
	}
	own, scopes := c.ownZones(d), c.scopesOf(d)
	key := c.likeness(d, own, scopes, workloads, enforced)
	if compiled, ok := c.shared[key]; ok {
		return compiled
	}
	out := &Compiled{Program: &program.Program{Builtins: program.Builtins{Server: c.server, Forwarding: d.Forwarding, Bridges: bridges(d)}, Workloads: workloads}}
	routed := c.classifier(d, own)
	out.Zones = &program.Table{Source: routed, Dest: routed, Default: packet.Deny}
	for _, i := range d.Interfaces {
		if i.MSS != 0 || i.PathMSS {
			out.Program.Builtins.Clamps = append(out.Program.Builtins.Clamps, program.Clamp{Pattern: i.Pattern, MSS: i.MSS})
		}
		for _, kind := range i.Allow {
			out.Zones.Allow = append(out.Zones.Allow, program.Allow{Pattern: i.Pattern, Kind: kind})
		}
	}
	switch {
	case !d.Forwards():
		out.Zones.Forwarded = packet.Deny
	case !d.FiltersForwarded():
		out.Zones.Forwarded = packet.Pass
	}
	out.ZonesOnArrival = &program.Table{Source: program.Classifier{Links: routed.Links}, Dest: c.beforeRouting(routed, d), Default: packet.Pass}
	frames := [...]*program.Table{
		program.DNAT:   out.ZonesOnArrival,
		program.Filter: out.Zones,
		program.SNAT:   {Source: routed, Dest: program.Classifier{Links: routed.Links}, Default: packet.Pass},
	}
	for stage, frame := range frames {
		out.Program.Tables[stage], out.Origins[stage] = c.table(program.Stage(stage), scopes, frame)
	}
	out.Enforcing = out.Program.Tables[program.Filter]
	if d.Adopted {
		adopted := out.Enforcing.WithRules(out.Enforcing.Rules)
		adopted.Adopted, adopted.Enforced, out.Program.Tables[program.Filter] = true, enforced, adopted
	}
	c.shared[key] = out
	return out
}

// likeness is equal for devices that compile to the same thing.
func (c *Compiler) likeness(d *policy.Device, own []*policy.Zone, scopes []int, workloads program.Workloads, enforced []packet.Box) string {
	key := fmt.Append(nil, d.Forwards(), d.FiltersForwarded(), d.Forwarding, d.Adopted, d.Interfaces, d.Bridges, scopes, zoneNames(own))
	for _, l := range d.Links {
		key = fmt.Append(key, l.Pattern, zoneNames(l.Zones), l.Transit)
	}
	if len(d.Workloads) > 0 {
		key = fmt.Append(key, program.Digest(workloads), program.Digest(enforced))
	}
	return string(key)
}
