package analyze

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/module"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/reach"
)

// Sighting is a kind of flow that passed an adopted machine, and how many first packets it had.
type Sighting struct {
	packet.Flow
	Packets uint64 `json:"packets"`
}

// Adoption is what enforcing a policy would close on a machine that is in use.
type Adoption struct {
	// Ports are those that something holds, and that some zone could no longer reach.
	Ports []ClosingPort `json:"ports"`
	// Traffic is what was seen passing and would be refused, the most frequent first.
	Traffic []ClosingTraffic `json:"traffic"`
	// Rules are entries for the policy's rules that would keep it. Those that need a decision are comments.
	Rules []string `json:"suggested_rules"`
}

// ClosingPort is a listening socket or a published port.
type ClosingPort struct {
	Service   string `json:"service"`
	Program   string `json:"program"`
	Published bool   `json:"published"`
	// OpenTo are the zones that could still reach it, from all of their addresses or from some.
	OpenTo       []string `json:"open_to"`
	PartlyOpenTo []string `json:"partly_open_to"`
	ClosedTo     []string `json:"closed_to"`
}

// ClosingTraffic is the flows from one zone to another for one service.
type ClosingTraffic struct {
	Source  string      `json:"source"`
	Dest    string      `json:"dest"`
	Service string      `json:"service"`
	Packets uint64      `json:"packets"`
	Example packet.Flow `json:"example"`
	Reason  string      `json:"reason"`

	// mendable says that one more rule would let it pass.
	mendable bool
}

// Adoption says what a device would close if it enforced this revision, given what its machine reports.
func (r *Revision) Adoption(d *policy.Device, now Situation, holders []module.Holder, seen []Sighting) (a Adoption, err error) {
	a.Traffic = r.closingTraffic(d, now, seen)
	if err := reach.Compute(func(s *reach.Space) {
		a.Ports = closingPorts(newPaths(s, r), d, d.Addresses.Union(now.Addresses), holders)
	}); err != nil {
		return a, fmt.Errorf("it is too costly to find who could reach the ports of %s; ask about single flows with explain", d.Name)
	}

	programs := map[string]string{}
	for _, p := range a.Ports {
		programs[p.Service] = p.Program
	}
	rule := func(source, dest, service, comment string) string {
		text := fmt.Sprintf("- {action: accept, source: %s, dest: %s, service: %s, devices: %q", source, dest, service, d.Name)
		if comment != "" {
			text += fmt.Sprintf(", comment: %q", comment)
		}
		return text + "}"
	}
	kept := map[string]bool{}
	for _, t := range a.Traffic {
		comment := ""
		if t.Dest == policy.FW {
			comment, kept[t.Service] = programs[t.Service], true
		}
		if t.mendable {
			a.Rules = append(a.Rules, rule(t.Source, t.Dest, t.Service, comment))
		}
	}
	for _, p := range a.Ports {
		if !kept[p.Service] && len(p.OpenTo)+len(p.PartlyOpenTo) == 0 {
			a.Rules = append(a.Rules, "# "+rule("ZONE", policy.FW, p.Service, p.Program))
		}
	}
	return a, nil
}

func (r *Revision) closingTraffic(d *policy.Device, now Situation, seen []Sighting) (traffic []ClosingTraffic) {
	e := &Evaluator{Policy: r.Policy, Device: d, Members: now.Members, Server: r.Server}
	zone := func(iface string, zones []*policy.Zone) string {
		switch {
		case iface == "":
			return policy.FW
		case zones == nil:
			return noZone
		}
		return zones[0].Name
	}
	index := map[ClosingTraffic]int{}
	for _, s := range seen {
		if s.Proto.HasPorts() {
			s.SrcPort = packet.EphemeralPort
		}
		decision := e.enforcing(s.Flow)
		if !decision.Action.Refuses() {
			continue
		}
		t := ClosingTraffic{Source: zone(s.In, e.Zones(s.In, s.Src)), Dest: zone(s.Out, e.Zones(s.Out, s.Dst)), Service: s.Service().String(), Reason: decision.why()}
		// A rule that refuses a flow is meant to.
		t.mendable = decision.Reason == noMatch || decision.Origin != nil && decision.Origin.Section == "policies"
		if _, ok := index[t]; !ok {
			index[t], traffic = len(traffic), append(traffic, t)
			traffic[index[t]].Example = s.Flow
		}
		traffic[index[t]].Packets += s.Packets
	}
	slices.SortFunc(traffic, func(a, b ClosingTraffic) int {
		return cmp.Or(cmp.Compare(b.Packets, a.Packets), cmp.Compare(a.Service, b.Service), cmp.Compare(a.Source, b.Source), cmp.Compare(a.Dest, b.Dest))
	})
	return traffic
}

func closingPorts(p paths, d *policy.Device, own addrset.Set, holders []module.Holder) (ports []ClosingPort) {
	if own.IsZero() {
		own = addrset.All.Minus(unroutable)
	}
	// The same port is often held once for each family.
	held := map[packet.Service]flowset.Set{}
	var first []module.Holder
	for _, h := range holders {
		service := packet.Service{Proto: h.Proto, Ports: h.Ports}
		if _, ok := held[service]; !ok {
			first = append(first, h)
		}
		held[service] = p.Or(held[service], p.Addrs(flowset.Dst, module.Bound(h.Address).Intersect(own)))
	}
	// Modules' ports are enforced already, and the server's is always open.
	settled := p.Boxes(d.ModulePorts()...)
	for _, server := range p.Server {
		service := packet.Traffic{Services: []packet.Service{{Proto: packet.TCP, Ports: packet.One(server.Port())}}}
		if own.Contains(server.Addr()) {
			settled = p.Or(settled, p.Traffic(service))
		}
	}

	t := tester{paths: p}
	sources := t.parts([]policy.Selector{{Zone: policy.All}}, flowset.Src)
	for _, h := range first {
		service := packet.Service{Proto: h.Proto, Ports: h.Ports}
		flows := p.Minus(p.And(held[service], p.Traffic(packet.Traffic{Services: []packet.Service{service}}), p.Numbers(flowset.SrcPort, packet.One(packet.EphemeralPort))), settled)
		port := ClosingPort{Service: service.String(), Program: h.Program, Published: h.Inner != 0}
		for _, source := range sources {
			c := crossing{device: d, out: []string{""}, sees: p.And(flows, source.flows)}
			if source.zone == nil || len(d.Home(source.zone)) == 0 || c.sees == flowset.Empty {
				continue
			}
			c.in = homes(d, source.zone)
			switch p.refuses(c) {
			case flowset.Empty:
				port.OpenTo = append(port.OpenTo, source.zone.Name)
			case c.sees:
				port.ClosedTo = append(port.ClosedTo, source.zone.Name)
			default:
				port.PartlyOpenTo = append(port.PartlyOpenTo, source.zone.Name)
			}
		}
		if len(port.ClosedTo)+len(port.PartlyOpenTo) > 0 {
			ports = append(ports, port)
		}
	}
	return ports
}

// Reach says in words who could still reach the port.
func (p ClosingPort) Reach() string {
	words := slices.Clone(p.OpenTo)
	for _, zone := range p.PartlyOpenTo {
		words = append(words, "part of "+zone)
	}
	return cmp.Or(strings.Join(words, ", "), "nobody")
}
