// Package compile turns a policy into the program of each device.
package compile

import (
	"cmp"
	"net/netip"
	"slices"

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
type Compiler struct {
	policy *policy.Policy
	server []netip.AddrPort
	zones  []*policy.Zone
	static map[string]addrset.Set
	stages [len(program.Stages)][]entry
	// scoped lists the entries that apply to some devices only.
	scoped []*entry
	shared map[string]*Compiled
}

// entry is a rule, ready for every device that it applies to.
type entry struct {
	rule    *program.Rule
	origin  *policy.Origin
	applies func(*policy.Device) bool // Nil for all devices.
}

// New prepares a policy. server is where agents reach the server, if there is one.
func New(p *policy.Policy, server []netip.AddrPort) *Compiler {
	c := &Compiler{policy: p, server: server, zones: policy.Sorted(p.Zones), static: map[string]addrset.Set{}, shared: map[string]*Compiled{}}
	for name, g := range p.Groups {
		c.static[name] = g.Addrs
	}
	for _, r := range p.Filter() {
		e := entry{origin: &r.Origin, rule: program.Rule{
			Source: end(r.Source), Dest: end(r.Dest), Traffic: r.Traffic,
			Action: r.Action, Log: r.Log, Limit: r.Limit, Comment: cmp.Or(r.Comment, r.What),
		}.Seal()}
		if r.Devices != nil {
			e.applies = r.Devices.Includes
		}
		c.stages[program.Filter] = append(c.stages[program.Filter], e)
	}
	for _, n := range p.NAT {
		c.addTranslations(program.DNAT, n, n.In)
		c.addTranslations(program.SNAT, n, n.Out)
	}
	for _, entries := range c.stages {
		for i := range entries {
			if entries[i].applies != nil {
				c.scoped = append(c.scoped, &entries[i])
			}
		}
	}
	return c
}

func (c *Compiler) addTranslations(stage program.Stage, n *policy.NAT, translations []*policy.Translation) {
	for _, t := range translations {
		r := program.Rule{Source: end(t.Source), Dest: end(t.Dest), Traffic: t.Traffic, Action: t.Action, Comment: n.Comment}
		for _, zone := range t.Egress {
			r.Dest.Via = append(r.Dest.Via, program.Via(zone))
		}
		lands := func(d *policy.Device) bool { return c.policy.LandsOn(n, d) }
		c.stages[stage] = append(c.stages[stage], entry{r.Seal(), &n.Origin, lands})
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
	key := c.likeness(d, workloads, enforced)
	if compiled, ok := c.shared[key]; ok {
		return compiled
	}
	out := &Compiled{Program: &program.Program{Builtins: program.Builtins{Server: c.server, Forwarding: d.Forwarding, Bridges: bridges(d)}, Workloads: workloads}}
	routed := c.classifier(d)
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
		out.Program.Tables[stage], out.Origins[stage] = c.table(d, frame, c.stages[stage])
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
func (c *Compiler) likeness(d *policy.Device, workloads program.Workloads, enforced []packet.Box) string {
	var key struct {
		Kind       [4]bool
		Bridges    []packet.Pattern
		Workloads  program.Workloads
		Enforced   []packet.Box
		Links      [][]string
		Own        []string
		Interfaces []policy.Interface
		Entries    []int
	}
	key.Kind, key.Interfaces = [...]bool{d.Forwards(), d.FiltersForwarded(), d.Forwarding, d.Adopted}, d.Interfaces
	key.Bridges, key.Workloads, key.Enforced = d.Bridges, workloads, enforced
	for _, l := range d.Links {
		link := append(lineages(l.Zones), "on "+string(l.Pattern))
		for _, z := range l.Zones {
			link = append(link, "binds "+z.Name)
		}
		if l.Transit {
			link = append(link, "is transit")
		}
		key.Links = append(key.Links, link)
	}
	for _, z := range c.policy.OwnZones(d) {
		key.Own = append(key.Own, z.Name)
	}
	for i, e := range c.scoped {
		if e.applies(d) {
			key.Entries = append(key.Entries, i)
		}
	}
	return program.Digest(key)
}

// table fills a frame with the rules that can match on the device.
func (c *Compiler) table(d *policy.Device, frame *program.Table, entries []entry) (*program.Table, []*policy.Origin) {
	src, dst := reachOf(frame.Source), reachOf(frame.Dest)
	var rules []*program.Rule
	var origins []*policy.Origin
	for _, e := range entries {
		if e.applies != nil && !e.applies(d) {
			continue
		}
		fromOwn, fromLink := src.meets(e.rule.Source)
		toOwn, toLink := dst.meets(e.rule.Dest)
		if fromOwn && toLink || fromLink && toOwn || fromLink && toLink && frame.Forwarded.Verb == "" {
			rules, origins = append(rules, e.rule), append(origins, e.origin)
		}
	}

	t := &program.Table{Forwarded: frame.Forwarded, Allow: frame.Allow, Default: frame.Default, Static: c.static}
	if len(rules) > 0 {
		t.Source = coarsen(frame.Source, rules, func(r *program.Rule) program.End { return r.Source })
		t.Dest = coarsen(frame.Dest, rules, func(r *program.Rule) program.End { return r.Dest })
	}
	return t.WithRules(rules), origins
}

// reach records which zones a classifier can give to the device's own end and to other ends.
type reach struct{ own, link map[string]bool }

func reachOf(c program.Classifier) reach {
	r := reach{map[string]bool{}, map[string]bool{}}
	note := func(into map[string]bool, classes []program.Class) {
		for _, class := range classes {
			into[program.AnyZone] = true
			for _, zone := range class.Zones {
				into[zone] = true
			}
		}
	}
	note(r.own, c.Own)
	for _, l := range c.Links {
		note(r.link, l.Classes)
	}
	return r
}

func (r reach) meets(e program.End) (own, link bool) {
	neverOwn := slices.ContainsFunc(e.Not, func(t program.Term) bool { return t.Zone == program.OwnZone && !t.Narrowed() })
	return !neverOwn && slices.ContainsFunc(e.Any, func(t program.Term) bool { return r.own[t.Zone] }),
		slices.ContainsFunc(e.Any, func(t program.Term) bool { return r.link[t.Zone] })
}
