package flowset

import (
	"net/netip"
	"slices"
	"sort"

	"go4.org/netipx"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// Contains reports whether a header is in the set when exactly the given memberships hold.
func (s *Space) Contains(a Set, h packet.Header, holds func(Membership) bool) bool {
	values := [...]key{
		Proto: number(int(h.Proto)), DstPort: number(int(h.DstPort)), SrcPort: number(int(h.SrcPort)),
		Src: addrKey(h.Src), Dst: addrKey(h.Dst),
	}
	if h.Family() == packet.IPv6 {
		values[Family] = number(1)
	}
	for n := s.nodes[a]; n.field != terminal; n = s.nodes[a] {
		var v key
		if !isLive(n.field) {
			v = values[n.field]
		} else if holds(s.membership(n.field)) {
			v = number(1)
		}
		a = n.edges[sort.Search(len(n.edges), func(i int) bool { return v.less(n.edges[i].from) })-1].to
	}
	return a == All
}

// Piece is a box, and what else its flows must meet: a condition on live groups only.
type Piece struct {
	packet.Box
	Live Set
}

// Pieces cuts a set into disjoint pieces. If there are more than limit, it returns the first ones and false.
func (s *Space) Pieces(a Set, limit int) (pieces []Piece, all bool) {
	var walk func(a Set, box packet.Box) bool
	walk = func(a Set, box packet.Box) bool {
		n := s.nodes[a]
		switch {
		case a == Empty:
			return true
		case isLive(n.field):
			pieces = append(pieces, Piece{box, a})
			return len(pieces) <= limit
		}
		var order []Set
		spans := map[Set][]int{}
		for i, e := range n.edges {
			if spans[e.to] = append(spans[e.to], i); len(spans[e.to]) == 1 && e.to != Empty {
				order = append(order, e.to)
			}
		}
		return !slices.ContainsFunc(order, func(to Set) bool { return !walk(to, narrow(box, n, spans[to])) })
	}
	byFamily := s.split(a, Family)
	if walk(byFamily[0].to, packet.Everything(packet.IPv4)) && walk(byFamily[len(byFamily)-1].to, packet.Everything(packet.IPv6)) {
		return pieces, true
	}
	return pieces[:limit], false
}

// narrow confines a box to the values of some of a node's edges.
func narrow(box packet.Box, n node, chosen []int) packet.Box {
	if n.field == Src || n.field == Dst {
		ranges := make([]addrset.Range, len(chosen))
		for j, i := range chosen {
			last := box.Family.Part(addrset.All).Ranges()[0].To()
			if i+1 < len(n.edges) {
				last = n.edges[i+1].from.addr(box.Family).Prev()
			}
			ranges[j] = netipx.IPRangeFrom(n.edges[i].from.addr(box.Family), last)
		}
		*map[Field]*addrset.Set{Src: &box.Src, Dst: &box.Dst}[n.field] = addrset.New(ranges...)
		return box
	}
	ranges := make(packet.Ranges, len(chosen))
	for j, i := range chosen {
		ranges[j] = packet.Range{First: uint16(n.edges[i].from.lo), Last: highest(n.field)}
		if i+1 < len(n.edges) {
			ranges[j].Last = uint16(n.edges[i+1].from.lo - 1)
		}
	}
	*map[Field]*packet.Ranges{Proto: &box.Protos, DstPort: &box.DstPorts, SrcPort: &box.SrcPorts}[n.field] = ranges
	return box
}

// Only returns the flows that agree with one of the set's in family and in the given fields.
func (s *Space) Only(a Set, fields ...Field) Set {
	mask := Set(1<<(firstLive+1)-1) &^ (1 << Family)
	for _, f := range fields {
		mask &^= 1 << f
	}
	return s.forget(a, mask)
}

// Hull returns the smallest box in each family that covers the set.
func (s *Space) Hull(a Set) Set {
	return s.And(s.Only(a, Proto), s.Only(a, DstPort), s.Only(a, SrcPort), s.Only(a, Src), s.Only(a, Dst))
}

// Addresses returns the addresses that the set's flows have as their Src or Dst.
func (s *Space) Addresses(a Set, field Field) (addrs addrset.Set) {
	pieces, _ := s.Pieces(s.Only(a, field), len(packet.Families))
	for _, p := range pieces {
		addrs = addrs.Union(map[Field]addrset.Set{Src: p.Src, Dst: p.Dst}[field])
	}
	return addrs
}

// Fact is a membership, and whether it holds.
type Fact struct {
	Membership
	Holds bool
}

// Facts returns one way to meet a condition on live groups, with as few memberships as it readily finds.
func (s *Space) Facts(live Set) (facts []Fact) {
	for n := s.nodes[live]; n.field != terminal; n = s.nodes[live] {
		holds := n.edges[0].to == Empty
		facts, live = append(facts, Fact{s.membership(n.field), holds}), n.edges[0].to
		if holds {
			live = n.edges[1].to
		}
	}
	return facts
}

// Groups returns the memberships that a condition on live groups depends on.
func (s *Space) Groups(live Set) (out []Membership) {
	s.rewrite(live, terminal, isLive, func(f Field, _ []edge) Set {
		if m := s.membership(f); !slices.Contains(out, m) {
			out = append(out, m)
		}
		return Empty
	})
	return out
}

// Example returns a flow of a set that is not empty, and the facts about live groups that it needs.
// Given the choice, it picks a flow that looks like everyday traffic.
func (s *Space) Example(a Set) (packet.Header, []Fact) {
	prefer := func(choices ...Set) {
		for _, c := range choices {
			if narrower := s.And(a, c); narrower != Empty {
				a = narrower
				return
			}
		}
	}
	prefer(s.Traffic(packet.Traffic{Family: packet.IPv4}))
	for _, end := range []Field{Src, Dst} {
		prefer(s.Addrs(end, documentation[end]), s.Minus(All, s.Addrs(end, unusual)))
	}
	prefer(s.Numbers(Proto, packet.One(uint16(packet.TCP))), s.Numbers(Proto, packet.One(uint16(packet.UDP))))
	prefer(s.Numbers(DstPort, packet.One(443)), s.Numbers(DstPort, packet.Range{First: 1, Last: highest(DstPort)}))
	prefer(s.Numbers(SrcPort, packet.One(packet.EphemeralPort)))

	pieces, _ := s.Pieces(a, 1)
	p := pieces[0]
	first := func(ranges packet.Ranges) uint16 { return append(ranges, packet.AnyPort)[0].First }
	h := packet.Header{Proto: packet.Proto(first(p.Protos)), Src: someHost(p.Src), Dst: someHost(p.Dst)}
	if h.Src == h.Dst && p.Dst.Contains(h.Dst.Next()) {
		h.Dst = h.Dst.Next()
	}
	switch {
	case h.Proto.HasPorts():
		h.DstPort, h.SrcPort = first(p.DstPorts), first(p.SrcPorts)
	case h.Proto.IsICMP() && first(p.DstPorts) <= highest(Proto):
		h.DstPort = first(p.DstPorts)
		if echo := map[packet.Proto]uint16{packet.ICMP: 8, packet.ICMPv6: 128}[h.Proto]; p.DstPorts.Admits(echo) {
			h.DstPort = echo
		}
	}
	return h, s.Facts(p.Live)
}

var (
	documentation = map[Field]addrset.Set{
		Src: addrset.MustParse("198.51.100.1", "2001:db8:ffff::1"), Dst: addrset.MustParse("203.0.113.1", "2001:db8:ffff::2"),
	}
	// Placeholders are the addresses that Example picks where any will do.
	Placeholders = documentation[Src].Union(documentation[Dst])
	unusual      = packet.LinkScoped.Union(addrset.MustParse("0.0.0.0/8", "127.0.0.0/8", "::/8"))
)

// someHost avoids a network's own address where the set has more.
func someHost(addrs addrset.Set) netip.Addr {
	first := addrs.First()
	if bytes := first.AsSlice(); bytes[len(bytes)-1] == 0 && addrs.Contains(first.Next()) {
		return first.Next()
	}
	return first
}
