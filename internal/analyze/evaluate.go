package analyze

import (
	"net/netip"
	"slices"

	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// Evaluator decides single flows straight from the policy, one rule after another.
//
// It shares no logic with the compiler on purpose: tests hold the diagrams and the kernel to it.
type Evaluator struct {
	Policy  *policy.Policy
	Device  *policy.Device
	Members program.Members
	Server  []netip.AddrPort

	rules []*policy.Rule
}

const noMatch = "no rule or policy matches"

// Decision is what one stage does with a flow, and why.
type Decision struct {
	Action packet.Action
	// Origin is the entry that decided. If there is none, Reason says what did.
	Origin *policy.Origin
	Reason string
	Limit  *packet.Limit
	// Spared is what would be done with the flow if the device were not adopted, where that differs.
	Spared packet.Verb
	// Groups are the live groups whose membership could have changed the decision.
	Groups []string
}

// Zones returns the zones of one end of a flow, not counting their ancestors or "fw".
func (e *Evaluator) Zones(iface string, a netip.Addr) []*policy.Zone {
	owner := e.Policy.Owner(a)
	if iface == "" {
		if owner != nil && e.Device.MayBeIn(owner) {
			return []*policy.Zone{owner}
		}
		return nil
	}
	link := e.Device.Link(iface)
	catchAll := link.CatchAll()
	switch {
	case packet.LinkScoped.Contains(a) && len(link.Zones) > 0:
		return link.Zones
	case owner != nil && slices.Contains(e.Device.Home(owner), link):
		return []*policy.Zone{owner}
	case catchAll != nil && (owner == nil || len(catchAll.Subnets) == 0):
		return []*policy.Zone{catchAll}
	case owner == nil && link.Transit && e.Policy.DefaultZone != nil:
		return []*policy.Zone{e.Policy.DefaultZone}
	}
	return nil
}

// side is one end of the flow in question.
type side struct {
	addr netip.Addr
	// names has every name that covers the end. It is empty if the end is in no zone.
	names []string
}

func newSide(a netip.Addr, own bool, zones []*policy.Zone) side {
	s := side{addr: a}
	for _, z := range zones {
		s.names = append(s.names, z.Lineage()...)
	}
	if own {
		s.names = append(s.names, policy.FW)
	}
	if s.names != nil {
		s.names = append(s.names, policy.All)
	}
	return s
}

func (e *Evaluator) side(iface string, a netip.Addr) side {
	return newSide(a, iface == "", e.Zones(iface, a))
}

// meets reports whether an end meets a condition. If live groups could change that, it names them.
func (e *Evaluator) meets(s side, condition policy.End) (met bool, groups []string) {
	test := func(selectors []policy.Selector) (now, always bool, live []string) {
		for _, sel := range selectors {
			switch {
			case !slices.Contains(s.names, sel.Zone):
			case sel.Group != nil && sel.Group.Live():
				now, live = now || e.Members[sel.Group.Name].Contains(s.addr), append(live, sel.Group.Name)
			case sel.Group != nil && sel.Group.Addrs.Contains(s.addr), sel.Group == nil && (sel.Addrs.IsZero() || sel.Addrs.Contains(s.addr)):
				return true, true, nil
			}
		}
		return now, false, live
	}
	included, _, mayInclude := test(condition.Any)
	excluded, alwaysExcluded, mayExclude := test(condition.Not)
	if alwaysExcluded || !included && mayInclude == nil {
		return false, nil
	}
	return included && !excluded, append(mayInclude, mayExclude...)
}

// matches tests both ends, and notes in d the live groups that had a say.
func (e *Evaluator) matches(d *Decision, src, dst side, source, dest policy.End) bool {
	srcMet, srcGroups := e.meets(src, source)
	dstMet, dstGroups := e.meets(dst, dest)
	if (srcMet || srcGroups != nil) && (dstMet || dstGroups != nil) {
		d.Groups = slices.Compact(slices.Sorted(slices.Values(slices.Concat(d.Groups, srcGroups, dstGroups))))
	}
	return srcMet && dstMet
}

// Filter decides a flow as it is after DNAT. See program.Judge.Follow for how to give a container's.
func (e *Evaluator) Filter(f packet.Flow) Decision {
	d := e.enforcing(f)
	if e.Device.Adopted && d.Action.Refuses() && (f.Out != "" || !packet.AnyContains(e.Device.ModulePorts(), f.Header)) {
		d.Action, d.Limit, d.Spared = packet.Pass, nil, d.Action.Verb
	}
	return d
}

// enforcing is Filter for a device that is taken as enforcing.
func (e *Evaluator) enforcing(f packet.Flow) Decision {
	switch from, to := e.Device.IsBridge(f.In), e.Device.IsBridge(f.Out); {
	case from && (to || f.Out == "") || to && f.In == "":
		return Decision{Action: packet.Pass, Reason: "traffic among containers, and with their machine, is left to the runtime"}
	case to:
		return Decision{Action: packet.Deny, Reason: "only connections to a published port enter a container"}
	case from:
		f.In = ""
		d := e.enforcing(f)
		if d.Action.Refuses() {
			d.Action = packet.Deny
		}
		return d
	}
	if reason := e.builtin(f); reason != "" {
		return Decision{Action: packet.Pass, Reason: "built in: " + reason}
	}
	if f.In != "" && f.Out != "" && !e.Device.FiltersForwarded() {
		if e.Device.Forwards() {
			return Decision{Action: packet.Pass, Reason: "this router does not filter what it forwards, as it is in no fabric with enforce_on_routers"}
		}
		return Decision{Action: packet.Deny, Reason: "a host forwards nothing unless it sets forwarding"}
	}
	src, dst := e.side(f.In, f.Src), e.side(f.Out, f.Dst)
	switch {
	case src.names == nil:
		return Decision{Action: packet.Deny, Reason: "the source is in no zone on " + InterfaceName(f.In)}
	case dst.names == nil:
		return Decision{Action: packet.Deny, Reason: "the destination is in no zone on " + InterfaceName(f.Out)}
	}
	if e.rules == nil {
		e.rules = e.Policy.Filter()
	}
	d := Decision{Action: packet.Deny}
	for _, r := range e.rules {
		if r.Devices.Includes(e.Device) && r.Traffic.Matches(f.Header) && e.matches(&d, src, dst, r.Source, r.Dest) {
			d.Action, d.Origin, d.Limit = r.Action, &r.Origin, r.Limit
			return d
		}
	}
	d.Reason = noMatch
	return d
}

func (e *Evaluator) builtin(f packet.Flow) string {
	dir, iface, local := f.LocalEnd()
	switch {
	case f.In == "" && f.Out == "":
		return "loopback"
	case f.Proto == packet.TCP && slices.Contains(e.Server, netip.AddrPortFrom(f.Dst, f.DstPort)):
		return "connections to the server"
	case !local:
		return ""
	case packet.AnyContains(packet.LinkControl, f.Header):
		return "neighbour discovery and multicast membership"
	}
	for _, options := range e.Device.Interfaces {
		for _, a := range options.Allow {
			if options.Pattern.Matches(iface) && packet.AnyContains(a.Boxes(dir), f.Header) {
				return string(options.Pattern) + " allows " + string(a)
			}
		}
	}
	return ""
}

// DNAT decides how an arriving flow is translated. Of its Out, only whether it is empty matters.
func (e *Evaluator) DNAT(f packet.Flow) Decision {
	if f.In == "" || e.Device.IsBridge(f.In) {
		return Decision{Action: packet.Pass}
	}
	dst := e.side("", f.Dst)
	if f.Out != "" {
		dst = newSide(f.Dst, false, e.Policy.ZonesBeforeRouting(e.Device, e.Policy.Owner(f.Dst)))
	}
	return e.translate(f, dst, func(n *policy.NAT) []*policy.Translation { return n.In })
}

// SNAT decides how a leaving flow is translated.
func (e *Evaluator) SNAT(f packet.Flow) Decision {
	if f.Out == "" || e.Device.IsBridge(f.In) || e.Device.IsBridge(f.Out) {
		return Decision{Action: packet.Pass}
	}
	return e.translate(f, e.side(f.Out, f.Dst), func(n *policy.NAT) []*policy.Translation { return n.Out })
}

func (e *Evaluator) translate(f packet.Flow, dst side, stage func(*policy.NAT) []*policy.Translation) Decision {
	d, src := Decision{Action: packet.Pass}, e.side(f.In, f.Src)
	for _, n := range e.Policy.NAT {
		for _, t := range stage(n) {
			if e.Policy.LandsOn(n, e.Device) && t.Traffic.Matches(f.Header) && e.leavesFor(f, t.Egress) && e.matches(&d, src, dst, t.Source, t.Dest) {
				d.Action, d.Origin = t.Action, &n.Origin
				return d
			}
		}
	}
	return d
}

func (e *Evaluator) leavesFor(f packet.Flow, egress []string) bool {
	return egress == nil || slices.ContainsFunc(e.Zones(f.Out, f.Dst), func(z *policy.Zone) bool {
		return slices.Contains(e.Device.Link(f.Out).Zones, e.Device.Anchor(z)) &&
			slices.ContainsFunc(z.Lineage(), func(name string) bool { return slices.Contains(egress, name) })
	})
}

// Home returns the interface behind which an address belongs.
func (e *Evaluator) Home(a netip.Addr) string {
	zone := e.Policy.Owner(a)
	if zone == nil {
		zone = e.Policy.DefaultZone
	}
	if zone != nil {
		if links := e.Device.Home(zone); len(links) > 0 {
			return string(links[0].Pattern)
		}
	}
	// The policy does not say, so take the way to the outside.
	for _, outside := range []func(*policy.Link) bool{
		func(l *policy.Link) bool { return l.CatchAll() != nil && l.CatchAll() == e.Policy.DefaultZone },
		func(l *policy.Link) bool { return l.CatchAll() != nil && len(l.CatchAll().Subnets) == 0 },
		func(l *policy.Link) bool { return l.CatchAll() != nil },
		func(l *policy.Link) bool { return l.Transit },
	} {
		if i := slices.IndexFunc(e.Device.Links, outside); i >= 0 {
			return string(e.Device.Links[i].Pattern)
		}
	}
	return string(packet.AnyInterface)
}

// InterfaceName returns words for an interface of a flow.
func InterfaceName(iface string) string {
	if iface == string(packet.AnyInterface) {
		return "an unbound interface"
	}
	return iface
}
