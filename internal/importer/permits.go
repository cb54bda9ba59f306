package importer

import (
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// Translated returns the flows of a Forward or Redirect as the rules see them.
func (n NAT) Translated() Flows {
	f := n.Flows
	f.Dest = End{Where: n.Target}
	if n.Port != 0 {
		f.Services, f.ServiceName = Services{}, ""
		for _, s := range n.Services {
			if s.Ports = packet.One(n.Port); !slices.Contains(f.Services, s) {
				f.Services = append(f.Services, s)
			}
		}
	}
	return f
}

// Entries returns a translation, less some flows that are exempt from it, as entries that a policy can have.
// Where the source is translated, it takes the interfaces from the destination.
func (n NAT) Entries(exempt []Flows) (out []NAT, err error) {
	pieces, err := n.Except(exempt)
	for _, n.Flows = range pieces {
		switch {
		case n.SrcPorts != nil:
			return nil, Unsupported("translate by source port", "write a nat entry without it")
		case n.Port != 0 && (n.Services == nil || slices.ContainsFunc(n.Services, func(s packet.Service) bool { return !s.Proto.HasPorts() })):
			return nil, Unsupported("give a new port to a protocol without ports", "name TCP or UDP")
		case n.Type == Redirect && n.Port == 0:
			return nil, Unsupported("redirect without a new port", "write a redirect entry for each port")
		case n.Type == Forward || n.Type == Redirect:
			if !n.Dest.Equal(Everywhere(n.Dest.Addrs())) && !n.Dest.Equal(On(Own, n.Dest.Addrs())) {
				return nil, Unsupported("translate by where the destination is", "write its addresses")
			}
			out = append(out, n)
		default:
			out = append(out, n.byEgress()...)
		}
		n.Remarks = nil
	}
	return out, err
}

// byEgress returns an entry for each set of interfaces on which a translation has the same destinations.
func (n NAT) byEgress() (out []NAT) {
	dest := n.Dest.Where
	var seen []addrset.Set
	for _, link := range dest.Links() {
		addrs := dest[link]
		if addrs.IsZero() || slices.ContainsFunc(seen, addrs.Equal) {
			continue
		}
		seen, n.Egress, n.Dest.Where = append(seen, addrs), Where{}, Everywhere(addrs)
		for other, theirs := range dest {
			if n.Egress[other] = (addrset.Set{}); theirs.Equal(addrs) {
				n.Egress[other] = addrset.All
			}
		}
		out, n.Remarks = append(out, n), nil
	}
	return out
}

// settlePermits allows for forwards and redirects permitting their flows, after the rules and before the policies.
// What the original permits at the same point needs no rule, and what it leaves to a refusing policy needs one.
func (t *Table) settlePermits() {
	var permits []Flows
	var refusals []Rule
	for _, n := range t.NAT {
		if n.Type != Forward && n.Type != Redirect {
			continue
		}
		permits = append(permits, n.Translated())
		for _, f := range t.undecided(n.Translated()) {
			deciding := firstToCover(append(slices.Clip(t.Policies), Rule{Flows: Between(Everywhere(addrset.All), Everywhere(addrset.All)), Action: packet.Drop}), f)
			if !slices.ContainsFunc(deciding, Rule.restrains) {
				continue
			}
			for _, p := range deciding {
				p.Origin, p.Flows = Origin{Pos: n.Pos, Comment: "a translation that permits nothing by itself"}, f.Intersect(p.Flows)
				refusals = append(refusals, p)
			}
		}
	}
	t.Rules = append(t.Rules, refusals...)
	for i, r := range t.Rules {
		if r.Implied && !r.Log && r.Limit == nil && slices.ContainsFunc(permits, func(p Flows) bool { return p.Covers(r.Flows) }) &&
			!slices.ContainsFunc(t.Rules[i+1:], func(later Rule) bool { return later.restrains() && later.Overlaps(r.Flows) }) {
			t.Rules[i] = Rule{Origin: Origin{Remarks: r.Remarks}}
		}
	}
}

func (r Rule) restrains() bool {
	return r.Action != "" && (r.Action != packet.Accept || r.Limit != nil)
}

// undecided returns at least those of the flows that no rule matches.
func (t *Table) undecided(f Flows) []Flows {
	pieces := []Flows{f}
	for _, r := range t.Rules {
		if r.Action == "" || !r.Overlaps(f) {
			continue
		}
		var rest []Flows
		for _, piece := range pieces {
			// Cutting out every rule would be exact too, and much longer.
			known := !r.Named() || r.Implied && slices.Equal(r.Source.Names, piece.Source.Names)
			if known && (r.Implied && len(pieces) < MaxPieces || r.Source.Covers(piece.Source.Where) && len(piece.Minus(r.Flows)) <= 1) {
				rest = append(rest, piece.Minus(r.Flows)...)
			} else {
				rest = append(rest, piece)
			}
		}
		pieces = rest
	}
	return pieces
}

// firstToCover returns the rules that may match some of the flows, up to the first that matches them all.
func firstToCover(rules []Rule, f Flows) (out []Rule) {
	for _, r := range rules {
		if r.Action != "" && r.Overlaps(f) {
			if out = append(out, r); r.Covers(f) {
				break
			}
		}
	}
	return out
}

// ReportSpills reports the limits whose excess went on to later entries in the original. Sluice drops it.
func (d *Draft) ReportSpills(t *Table, spills func(Rule) bool) {
	for i, r := range t.Rules {
		if r.Limit == nil || !spills(r) {
			continue
		}
		if slices.ContainsFunc(firstToCover(slices.Concat(t.Rules[i+1:], t.Policies), r.Flows), func(later Rule) bool { return later.Action == packet.Accept }) {
			d.Report(r.Pos, Permission, "what exceeds the limit is dropped, where it went on to a later entry that accepts it; remove the limit if that is meant")
		} else {
			d.Report(r.Pos, Note, "what exceeds the limit is dropped at once, and does not go on to the later entries")
		}
	}
}

// reportBuiltIns reports what a device passes ahead of all rules, and each rule that is aimed at that.
func (d *Draft) reportBuiltIns() {
	const what = "Sluice passes neighbour discovery and multicast membership to and from the machine ahead of all rules, in both families"
	d.Report(Pos{File: d.Dir}, Note, what)
	control := Services{}
	for _, box := range packet.LinkControl {
		control = append(control, Ports(packet.Proto(box.Protos[0].First), box.DstPorts)...)
	}
	for _, t := range d.Tables {
		for _, r := range t.Rules {
			aimed := r.Services != nil && len(r.Services) <= inlineServices && ofFamily(t.Family, r.Services.Intersect(control)) != nil
			if aimed && r.Action != "" && r.Action != packet.Accept && !r.Source.At(Own).Union(r.Dest.At(Own)).IsZero() {
				d.Report(r.Pos, Denial, "%s; refuse them in an nftables table of your own", what)
			}
		}
	}
}
