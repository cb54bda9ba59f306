package policy

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/module"
	"sluice/internal/packet"
)

// Opening is some ports of a workload that are bound to one address, and who may reach them.
type Opening struct {
	Grant
	Address  netip.Addr
	Services []packet.Service
}

// Openings returns the workload's grants, each with the ports that it is for.
func (w *Workload) Openings() (openings []Opening) {
	type key struct {
		origin  *Origin
		sources string
		address netip.Addr
	}
	index, mappings := map[key]int{}, [][]module.Mapping{}
	for _, port := range w.Ports {
		for _, g := range port.Grants {
			if len(g.Sources) == 0 {
				continue
			}
			k := key{g.Origin, fmt.Sprint(g.Sources), port.Effective.Address}
			if _, ok := index[k]; !ok {
				index[k], openings, mappings = len(openings), append(openings, Opening{Grant: g, Address: k.address}), append(mappings, nil)
			}
			mappings[index[k]] = append(mappings[index[k]], port.Effective)
		}
	}
	for i := range openings {
		openings[i].Services = module.Services(mappings[i])
	}
	return openings
}

// ModulePorts returns the flows to the device that are for its modules, whoever sends them.
func (d *Device) ModulePorts() (boxes []packet.Box) {
	for _, w := range Sorted(d.Workloads) {
		boxes = append(boxes, module.Boxes(w.Guarded())...)
	}
	return boxes
}

func ownEnd(address netip.Addr) End {
	own := Selector{Zone: FW}
	if address.IsValid() {
		own.Addrs = module.Bound(address)
	}
	return End{Any: []Selector{own}}
}

// ruleList gathers rules, and makes one of those that differ only in their device or destination.
// So devices that run a module alike share a program, and a firewall needs one rule for them all.
type ruleList struct {
	rules []*Rule
	index map[string]*Rule
}

func (l *ruleList) rule(origin *Origin, action packet.Action, o Opening, family packet.Family, dest End) *Rule {
	key := fmt.Sprint(*origin, o.Sources, o.Services, o.Address, family)
	if l.index == nil {
		l.index = map[string]*Rule{}
	}
	if l.index[key] == nil {
		l.index[key] = &Rule{Origin: *origin, Action: action, Source: End{Any: o.Sources}, Dest: dest, Traffic: packet.Traffic{Family: family, Services: o.Services}}
		l.rules = append(l.rules, l.index[key])
	}
	return l.index[key]
}

// deriveOpenings spells the workloads out as rules: the openings on each machine and on the way to
// it, and then the drops for all other flows to its ports.
func (p *parser) deriveOpenings() {
	var own, onTheWay, drops ruleList
	for _, d := range Sorted(p.Devices) {
		for _, w := range Sorted(d.Workloads) {
			for _, o := range w.Openings() {
				r := own.rule(o.Origin, packet.Pass, o, packet.BothFamilies, ownEnd(o.Address))
				r.Devices = append(r.Devices, d.Name)

				if to, family, ok := p.wayTo(d, o.Address); ok {
					// Every device's own end may have any address, so it has to be left out by name.
					r = onTheWay.rule(o.Origin, packet.Pass, o, family, End{Not: []Selector{{Zone: FW}}})
					r.Dest.Any = append(r.Dest.Any, to)
				}
			}
			for _, group := range module.ByAddress(w.Guarded()) {
				c := Opening{Grant{Sources: Anywhere.Any}, group[0].Address, module.Services(group)}
				r := drops.rule(&Origin{Pos: w.Pos, Section: modulesSection, What: "the lack of an opening in module " + w.Name}, packet.Deny, c, packet.BothFamilies, ownEnd(c.Address))
				r.Devices = append(r.Devices, d.Name)
			}
		}
	}
	p.Openings = slices.Concat(own.rules, onTheWay.rules, drops.rules)
}

// wayTo returns how other devices know the flows to a port of a device that is bound to an address.
func (p *parser) wayTo(d *Device, address netip.Addr) (to Selector, family packet.Family, ok bool) {
	to = Selector{Zone: All, Addrs: d.Bounds.Intersect(module.Bound(address))}
	if to.Addrs.IsZero() || d.Addresses.Covers(to.Addrs) || address.IsValid() && !address.IsUnspecified() {
		return to, family, !to.Addrs.IsZero()
	}
	if address.IsValid() {
		family = packet.FamilyOf(address)
	}
	return Selector{Zone: All, Group: p.groupOf(d)}, family, true
}
