package flowset

import (
	"encoding/binary"
	"math"
	"net/netip"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

func addrKey(a netip.Addr) key {
	var b [16]byte
	copy(b[:], a.AsSlice())
	return key{binary.BigEndian.Uint64(b[:8]), binary.BigEndian.Uint64(b[8:])}
}

func (a key) addr(f packet.Family) netip.Addr {
	var b [16]byte
	binary.BigEndian.PutUint64(b[:8], a.hi)
	binary.BigEndian.PutUint64(b[8:], a.lo)
	if f == packet.IPv4 {
		return netip.AddrFrom4([4]byte(b[:4]))
	}
	return netip.AddrFrom16(b)
}

func number(n int) key { return key{lo: uint64(n)} }

// highest returns the last value of a numeric field.
func highest(f Field) uint16 {
	if f == Proto {
		return math.MaxUint8
	}
	return math.MaxUint16
}

// families joins what holds for IPv4 and what holds for IPv6.
func (s *Space) families(of func(packet.Family) Set) Set {
	return s.node(Family, []edge{{number(0), of(packet.IPv4)}, {number(1), of(packet.IPv6)}})
}

func (s *Space) numbers(field Field, ranges packet.Ranges, then Set) Set {
	if ranges == nil {
		return then
	}
	base := len(s.stack)
	s.push(base, key{}, Empty)
	for _, r := range ranges.Merged() {
		s.push(base, number(int(r.First)), then)
		if r.Last < highest(field) {
			s.push(base, number(int(r.Last)+1), Empty)
		}
	}
	if ranges.Merged() == nil {
		s.push(base, key{}, then)
	}
	return s.finish(base, field)
}

// addresses takes addresses of one family.
func (s *Space) addresses(field Field, addrs addrset.Set, then Set) Set {
	base := len(s.stack)
	s.push(base, key{}, Empty)
	for _, r := range addrs.Ranges() {
		s.push(base, addrKey(r.From()), then)
		if next := r.To().Next(); next.IsValid() {
			s.push(base, addrKey(next), Empty)
		}
	}
	return s.finish(base, field)
}

// Addrs returns the flows whose Src or Dst is one of the addresses.
func (s *Space) Addrs(field Field, addrs addrset.Set) Set {
	return s.families(func(f packet.Family) Set { return s.addresses(field, f.Part(addrs), All) })
}

// Numbers returns the flows whose Proto, DstPort or SrcPort is in the ranges.
func (s *Space) Numbers(field Field, ranges ...packet.Range) Set {
	return s.numbers(field, ranges, All)
}

// Boxes returns the flows in any of the boxes.
func (s *Space) Boxes(boxes ...packet.Box) Set {
	sets := make([]Set, len(boxes))
	for i, b := range boxes {
		sets[i] = s.families(func(f packet.Family) Set {
			if f != b.Family {
				return Empty
			}
			addrs := s.addresses(Src, b.Src, s.addresses(Dst, b.Dst, All))
			return s.numbers(Proto, b.Protos, s.numbers(DstPort, b.DstPorts, s.numbers(SrcPort, b.SrcPorts, addrs)))
		})
	}
	return s.Or(sets...)
}

// Traffic returns the flows that meet a condition.
func (s *Space) Traffic(t packet.Traffic) Set {
	return s.Boxes(append(t.Boxes(packet.IPv4), t.Boxes(packet.IPv6)...)...)
}

// Membership is the fact that one end of a flow, Src or Dst, is in a live group.
type Membership struct {
	Group string
	End   Field
}

// Member returns the flows for which a membership holds.
func (s *Space) Member(m Membership) Set {
	i := slices.Index(s.groups, m.Group)
	if i < 0 {
		i, s.groups = len(s.groups), append(s.groups, m.Group)
	}
	return s.node(firstLive+Field(2*i)+m.End-Src, []edge{{number(0), Empty}, {number(1), All}})
}

func (s *Space) membership(f Field) Membership {
	return Membership{s.groups[(f-firstLive)/2], Src + (f-firstLive)%2}
}

// Graft returns the flows of a whose Src or Dst is in one prefix, moved to another of the same length.
func (s *Space) Graft(a Set, field Field, from, to netip.Prefix) Set {
	family := packet.FamilyOf(from.Addr())
	a = s.And(a, s.Addrs(field, addrset.OfPrefixes(from)))
	if from.Bits() == 0 {
		return a
	}
	return s.rewrite(a, field, func(f Field) bool { return f == field }, func(_ Field, edges []edge) Set {
		moved := []edge{{to: Empty}}
		for _, e := range edges {
			if start := e.from.addr(family); from.Contains(start) {
				moved = append(moved, edge{addrKey(packet.Graft(to, start)), e.to})
			}
		}
		if end := addrset.OfPrefixes(to).Ranges()[0].To().Next(); end.IsValid() {
			moved = append(moved, edge{addrKey(end), Empty})
		}
		return s.node(field, moved)
	})
}
