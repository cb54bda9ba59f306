package nft

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// A match is a list of alternatives, each a list of statements that must all hold. No alternatives match nothing.

func (b *builder) matchCase(t *program.Table, c program.Case) [][]stmt {
	return b.perFamily(func(f packet.Family) (addrs, traffic [][]stmt) {
		for _, box := range boxesOf(c.Traffic, f) {
			traffic = append(traffic, b.matchTraffic(box)...)
		}
		if traffic == nil {
			return nil, nil
		}
		return product(b.matchNarrowing(t, source, f, c.Src), b.matchNarrowing(t, b.to, f, c.Dst)), traffic
	})
}

// boxesOf is the traffic's boxes, with the protocols that it takes whole in one, so that a run of them is one rule.
func boxesOf(t packet.Traffic, f packet.Family) []packet.Box {
	boxes := t.Boxes(f)
	if len(boxes) < 2 {
		return boxes
	}
	whole := packet.Everything(f)
	boxes = slices.DeleteFunc(boxes, func(box packet.Box) bool {
		isWhole := box.DstPorts == nil && box.SrcPorts == nil
		if isWhole {
			whole.Protos = append(whole.Protos, box.Protos...)
		}
		return isWhole
	})
	if whole.Protos == nil {
		return boxes
	}
	whole.Protos = whole.Protos.Merged()
	return append(boxes, whole)
}

func (b *builder) matchBoxes(boxes []packet.Box) (match [][]stmt) {
	for _, box := range boxes {
		match = append(match, b.perFamily(func(f packet.Family) (addrs, traffic [][]stmt) {
			if f != box.Family {
				return nil, nil
			}
			return product(b.matchAddrs(source, f, box.Src, false), b.matchAddrs(b.to, f, box.Dst, false)), b.matchTraffic(box)
		})...)
	}
	return match
}

// perFamily joins what is asked of each family. What both ask alike, with no address, needs one rule only.
func (b *builder) perFamily(of func(packet.Family) (addrs, traffic [][]stmt)) (match [][]stmt) {
	type alternative struct {
		family         packet.Family
		addrs, traffic []stmt
	}
	var all []alternative
	unaddressed := map[string]int{}
	for _, f := range packet.Families {
		addrs, traffic := of(f)
		for _, a := range addrs {
			for _, t := range traffic {
				if all = append(all, alternative{f, a, t}); len(a) == 0 {
					unaddressed[rule{stmts: t}.body()] |= 1 << f
				}
			}
		}
	}
	for _, a := range all {
		switch {
		case len(a.addrs) > 0:
			match = append(match, slices.Concat([]stmt{b.to.needs(isFamily(a.family))}, a.addrs, a.traffic))
		case unaddressed[rule{stmts: a.traffic}.body()] == 1<<a.family:
			match = append(match, slices.Concat([]stmt{isFamily(a.family)}, a.traffic))
		case a.family == packet.IPv4:
			match = append(match, a.traffic)
		}
	}
	return match
}

// matchTraffic matches a box's protocols and ports.
func (b *builder) matchTraffic(box packet.Box) (match [][]stmt) {
	if box.Protos == nil && box.DstPorts == nil && box.SrcPorts == nil {
		return just()
	}
	// Protocols without ports count as having port zero. Those that need no more than their number stay in ranges.
	var whole packet.Ranges
	for n := range uint16(256) {
		switch p := packet.Proto(n); {
		case !box.Protos.Admits(n):
		case box.DstPorts == nil && box.SrcPorts == nil:
			whole = append(whole, packet.One(n))
		case p.HasPorts():
			match = append(match, slices.Concat([]stmt{b.to.needs(isProto(p))}, b.matchPorts(source.port(p), box.SrcPorts), b.matchPorts(b.to.port(p), box.DstPorts)))
		case !box.SrcPorts.Admits(0):
		case p.IsICMP() && box.DstPorts != nil:
			for _, types := range box.DstPorts {
				if types.Last = min(types.Last, 255); types.First <= types.Last && p.Family() == box.Family {
					match = append(match, []stmt{implied(isProto(p)), icmpType(p).octets(types)})
				}
			}
		case box.DstPorts.Admits(0):
			whole = append(whole, packet.One(n))
		}
	}
	for _, protos := range whole.Merged() {
		match = append(match, []stmt{l4proto.octets(protos)})
	}
	return match
}

func (b *builder) matchPorts(f field, ports packet.Ranges) []stmt {
	switch len(ports) {
	case 0:
		return nil
	case 1:
		return []stmt{f.ports(ports[0])}
	}
	words := make([]string, len(ports))
	for i, r := range ports {
		words[i] = r.String()
	}
	name := strings.Join(words, "_")
	if len(name) > 48 {
		name = digest(name, keyDigits)
	}
	return []stmt{f.in(b.sharedSet("ports_"+name, func() *set {
		s := &set{key: portKey, flags: unix.NFT_SET_INTERVAL}
		s.elements = make([]element, len(ports))
		for i, r := range ports {
			copy(s.elements[i].first[:], be16(r.First))
			copy(s.elements[i].last[:], be16(r.Last))
		}
		return s
	}), false)}
}

// matchAddrs matches addresses that are written out.
func (b *builder) matchAddrs(e end, f packet.Family, addrs addrset.Set, negated bool) [][]stmt {
	addrs = f.Part(addrs)
	switch everything := addrs.Equal(f.Part(addrset.All)); {
	case everything && negated, addrs.IsZero() && !negated:
		return nil
	case everything, addrs.IsZero():
		return just()
	case addrs.Len() == 1:
		return just(e.address(f).within(addrs.Ranges()[0], negated))
	}
	return just(e.address(f).in(b.sharedSet("addrs_"+addrs.Checksum()[:keyDigits], func() *set { return addrSet(f, addrs) }), negated))
}

func (b *builder) matchNarrowing(t *program.Table, e end, f packet.Family, n program.Narrowing) [][]stmt {
	term := func(term program.Term, negated bool) [][]stmt {
		if term.Static == "" && term.Live == "" {
			return b.matchAddrs(e, f, term.Addrs, negated)
		}
		return just(e.address(f).in(b.groupSet(t, term, f), negated))
	}
	match := just()
	if n.Any != nil {
		match = nil
		for _, included := range n.Any {
			match = append(match, term(included, false)...)
		}
	}
	for _, excluded := range n.Not {
		match = product(match, term(excluded, true))
	}
	return match
}

// groupSet returns the set of a group's members in one family. It exists even if it is empty, so
// that no rule depends on who the members are.
func (b *builder) groupSet(t *program.Table, term program.Term, f packet.Family) string {
	name, identity := "group_"+term.Live+term.Static, "live"
	if term.Static != "" {
		identity = b.checksum(t, term.Static)
	}
	// The tables in force are lowered first. A gate that needs a group as it once was gets a set of its own.
	if b.groups[name] == "" {
		b.groups[name] = identity
	} else if b.groups[name] != identity {
		name = "was_" + identity + "_" + name
	}
	return b.sharedSet(fmt.Sprintf("%s_v%d", name, f), func() *set {
		s := addrSet(f, t.Static[term.Static])
		s.live = term.Live
		return s
	})
}

func (b *builder) checksum(t *program.Table, group string) string {
	key := t.Hash() + " " + group
	if b.groups[key] == "" {
		b.groups[key] = t.Static[group].Checksum()[:keyDigits]
	}
	return b.groups[key]
}
