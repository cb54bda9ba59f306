package importer

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/seq"
)

// entry is an item of a list in the policy. One without keys is only its remarks.
type entry struct {
	remarks []string
	// keys are written "key: value". They leave out the family and the comment.
	keys    []string
	family  packet.Family
	comment string
	// apart keeps the entry from being joined with the other family's.
	apart    bool
	isPolicy bool
}

func (e *entry) set(key string, values ...string) {
	if len(values) > 0 {
		e.keys = append(e.keys, key+": "+list(values))
	}
}

func (w *writer) setEnd(e *entry, key string, end End, settled Where) {
	c := w.chooser(e.family, end, settled)
	c.noExclusion = e.isPolicy
	has, lacks := w.spellEnd(c.choose(), end.Names)
	e.set(key, has...)
	e.set("not_"+key, lacks...)
}

// matchable reports whether some flow of a device could be in the set.
func (w *writer) matchable(family packet.Family, f Flows, settled Where) bool {
	known := w.everything.extent.Minus(settled).Intersect(Everywhere(family.Part(addrset.All).Minus(mapped)))
	remote := known.Minus(On(Own, addrset.All))
	return !f.IsEmpty() && (f.Services == nil || ofFamily(family, f.Services) != nil) &&
		f.Source.Overlaps(known) && f.Dest.Overlaps(known) && (f.Source.Overlaps(remote) || f.Dest.Overlaps(remote))
}

func (w *writer) rule(family packet.Family, r Rule, settled Where, isPolicy bool) entry {
	e := entry{remarks: r.Remarks, family: family, comment: r.Comment, isPolicy: isPolicy}
	if r.Action == "" || !w.matchable(family, r.Flows, settled) {
		return e
	}
	e.set("action", string(r.Action))
	w.setEnd(&e, "source", r.Source, settled)
	w.setEnd(&e, "dest", r.Dest, settled)
	e.set("service", w.services(family, r.Flows)...)
	var ports []string
	for _, port := range r.SrcPorts {
		ports = append(ports, port.String())
	}
	e.set("source_port", ports...)
	if l := r.Limit; l != nil {
		per := ""
		if l.PerSource {
			per = ", per: source"
		}
		e.keys = append(e.keys, fmt.Sprintf("limit: {rate: %d/%s, burst: %d%s}", l.Count, packet.Periods[l.Period], l.Burst, per))
		e.apart = !l.PerSource // Each family had a count of its own.
	}
	if r.Log {
		e.set("log", "true")
	}
	return e
}

// zonesOf returns the zones of whole interfaces, or of the sources of arriving flows. Neither can be called "all".
func (w *writer) zonesOf(family packet.Family, end End) (has, lacks []string) {
	c, _ := w.chooser(family, end, nil).among(w.zones, nil) // The layout is made so that this succeeds.
	return w.spellEnd(c, end.Names)
}

func (w *writer) nat(t *Table, n NAT) entry {
	e := entry{remarks: n.Remarks, family: t.Family, comment: n.Comment, apart: true}
	nothing := e
	inbound := n.Type == Forward || n.Type == Redirect
	egress, _ := w.zonesOf(t.Family, End{Where: n.Egress})
	if n.Type == "" || !inbound && egress == nil || n.Type != Netmap && !w.matchable(t.Family, n.Flows, nil) {
		return nothing
	}
	if n.Type == Netmap {
		e.set("type", map[bool]string{true: "static", false: "netmap"}[n.To.IsSingleIP()])
		e.set("internal", addrset.OfPrefixes(n.To).String())
		e.set("external", addrset.OfPrefixes(n.External).String())
		e.set("egress", egress...)
		if n.Direction != "" {
			e.set("direction", n.Direction)
		}
		e.family = packet.BothFamilies
		return e
	}

	e.set("type", string(n.Type))
	if inbound {
		has, lacks := w.zonesOf(t.Family, n.Source)
		if has == nil {
			return nothing
		}
		e.set("source", has...)
		e.set("not_source", lacks...)
	} else {
		w.setEnd(&e, "source", n.Source, nil)
		e.set("egress", egress...)
	}
	switch dest := t.Family.Part(n.Dest.Addrs()); {
	case n.Type == Forward && n.Dest.At(packet.AnyInterface).IsZero() && dest.Equal(t.Family.Part(addrset.All)):
		// The device's own addresses are the default.
	case n.Type == Forward && n.Dest.Names == nil && dest.Equal(addrset.OfAddrs(dest.First())):
		e.set("address", dest.String())
	case n.Type == Forward || n.Dest.Names != nil || !n.Dest.Covers(Everywhere(t.Family.Part(addrset.All))):
		w.setAddresses(&e, n.Dest)
	}
	e.set("service", w.services(t.Family, n.Flows)...)
	switch {
	case n.Type == Redirect:
		e.set("to_port", fmt.Sprint(n.Port))
	case n.Port != 0:
		e.set("to", netip.AddrPortFrom(n.To.Addr(), n.Port).String())
	case n.Type != Masquerade:
		e.set("to", n.To.Addr().String())
	}
	if n.To.IsValid() || n.Type == Masquerade && t.Family == packet.IPv4 {
		e.family = packet.BothFamilies // It goes without saying.
	}
	return e
}

// setAddresses writes a destination by its addresses alone, as a translation cannot rely on its zone.
func (w *writer) setAddresses(e *entry, dest End) {
	all := &zone{name: policy.All, extent: Everywhere(addrset.All)}
	if dest.At(packet.AnyInterface).IsZero() {
		all = w.everything.children[len(w.zones)]
	}
	c, _ := w.chooser(e.family, dest, nil).within(all, nil)
	has, lacks := w.spellEnd(c, dest.Names)
	e.set("dest", has...)
	e.set("not_dest", lacks...)
}

// join returns the entries of two families as one list, in which those that are alike appear once.
// Each family's order is kept, and the two never match the same flow.
func join(v4, v6 []entry) (out []entry) {
	identities := func(entries []entry) (ids []string) {
		for i, e := range entries {
			id := strings.Join(e.keys, ", ")
			if e.keys == nil {
				id = strings.Join(e.remarks, "\n")
			} else if e.apart {
				id = fmt.Sprintf("%p", &entries[i])
			}
			ids = append(ids, id)
		}
		return ids
	}
	in4, in6 := seq.Common(identities(v4), identities(v6))
	for i := slices.Index(in4, true); i >= 0; i = slices.Index(in4, true) {
		j := slices.Index(in6, true)
		out = append(append(out, v4[:i]...), v6[:j]...)
		both, other := v4[i], v6[j]
		v4, in4, v6, in6 = v4[i+1:], in4[i+1:], v6[j+1:], in6[j+1:]
		both.family = packet.BothFamilies
		for _, remark := range other.remarks {
			if !slices.Contains(both.remarks, remark) {
				both.remarks = append(slices.Clip(both.remarks), remark)
			}
		}
		if other.comment != both.comment {
			both.comment = strings.Trim(both.comment+"; "+other.comment, "; ")
		}
		out = append(out, both)
	}
	return slices.Concat(out, v4, v6)
}
