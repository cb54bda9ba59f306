package analyze

import (
	"fmt"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// listed is how many addresses or ports are spelt out before the rest are only counted.
const listed = 6

// Few joins words, and counts those past the limit.
func Few(words []string, limit int) string {
	if len(words) > limit {
		return fmt.Sprintf("%s and %d more", strings.Join(words[:limit], ", "), len(words)-limit)
	}
	return strings.Join(words, ", ")
}

func addrWords(addrs addrset.Set) string {
	var words []string
	for _, r := range addrs.Ranges()[:min(addrs.Len(), listed)] {
		words = append(words, addrset.Format(r))
	}
	if addrs.Len() > listed {
		words = append(words, fmt.Sprintf("(%d more)", addrs.Len()-listed))
	}
	return strings.Join(words, ",")
}

// narrowedWords describes part of a zone, by a group that the rules name if one fits.
func (c *comparer) narrowedWords(zone string, addrs, whole addrset.Set, terms []program.Term) string {
	rest := whole.Minus(addrs)
	for _, t := range terms {
		for _, g := range c.groups {
			switch {
			case g.Name != t.Static:
			case g.Addrs.Intersect(whole).Equal(addrs) && t.Zone == policy.All:
				return policy.All + ":+" + g.Name
			case g.Addrs.Intersect(whole).Equal(addrs):
				return zone + ":+" + g.Name
			case g.Addrs.Intersect(whole).Equal(rest):
				return zone + " except +" + g.Name
			}
		}
	}
	// What is left out is often the work of a rule that has no say in this change.
	for _, g := range c.groups {
		if g.Addrs.Contains(rest.First()) && g.Addrs.Intersect(whole).Equal(rest) {
			return zone + " except +" + g.Name
		}
	}
	if rest.Len() < addrs.Len() {
		return zone + " except " + addrWords(rest)
	}
	// A rule for an address in any zone is about its owner, not about each link where it could be forged.
	if slices.ContainsFunc(terms, func(t program.Term) bool { return t.Zone == policy.All && t.Addrs.Covers(addrs) }) {
		if owner := c.after.Policy.Owner(addrs.First()); owner != nil && owner.Owned.Covers(addrs) {
			zone = owner.Name
		}
	}
	return zone + ":" + addrWords(addrs)
}

// liveWords describes what a condition on live groups asks of one end.
func (c *comparer) liveWords(live flowset.Set, end flowset.Field, narrowed bool) string {
	var inside, outside, other []string
	inAnyOther := flowset.Empty
	for _, m := range c.Groups(live) {
		switch {
		case m.End != end:
		case c.Minus(live, c.Member(m)) == flowset.Empty:
			inside = append(inside, policy.GroupMark(m.Group))
		case !c.Overlap(live, c.Member(m)):
			outside = append(outside, policy.GroupMark(m.Group))
		default:
			other, inAnyOther = append(other, policy.GroupMark(m.Group)), c.Or(inAnyOther, c.Member(m))
		}
	}
	if slices.Sort(other); other != nil && live == inAnyOther {
		inside, other = []string{strings.Join(other, " or ")}, nil
	}
	var text string
	for _, part := range []struct {
		lead   string
		groups []string
	}{{map[bool]string{false: ":", true: " in "}[narrowed], inside}, {" except ", outside}, {" depending on ", other}} {
		if slices.Sort(part.groups); part.groups != nil {
			text += part.lead + strings.Join(part.groups, " and ")
		}
	}
	return text
}

// ExampleWords returns an example packet as text. The device's own end is "fw" if any address will do for it.
func ExampleWords(f packet.Flow) string {
	src, dst := f.Src.String(), f.Dst.String()
	if f.In == "" && (f.Src.IsUnspecified() || flowset.Placeholders.Contains(f.Src)) {
		src = policy.FW
	}
	if f.Out == "" && (f.Dst.IsUnspecified() || flowset.Placeholders.Contains(f.Dst)) {
		dst = policy.FW
	}
	return f.Between(src, dst)
}

func factWords(facts []flowset.Fact) string {
	var words []string
	for _, f := range facts {
		if f.Holds {
			words = append(words, fmt.Sprintf("its %s in %s", map[flowset.Field]string{flowset.Src: "source", flowset.Dst: "destination"}[f.End], f.Group))
		}
	}
	if words == nil {
		return ""
	}
	return " with " + strings.Join(words, " and ")
}

// serviceWords describes a set of one family that puts no condition on addresses.
func (c *comparer) serviceWords(family packet.Family, flows flowset.Set) string {
	everything := c.Real(c.Boxes(packet.Everything(family)))
	flows = c.Real(flows)
	rest := c.Minus(everything, flows)
	switch {
	case rest == flowset.Empty:
		return "any service"
	case c.Overlap(flows, c.Numbers(flowset.Proto, packet.One(unassigned))):
		return "any service except " + c.listServices(everything, rest)
	}
	return c.listServices(everything, flows)
}

// unassigned is a protocol that a set only has by having nearly all.
const unassigned = 252

func (c *comparer) listServices(everything, flows flowset.Set) string {
	// The policy's own names come first, and those that stand for most before the rest.
	var words []string
	left := flows
	for _, s := range slices.SortedStableFunc(slices.Values(c.services), func(a, b *policy.Service) int { return len(b.Members) - len(a.Members) }) {
		members := c.And(everything, c.Traffic(packet.Traffic{Services: s.Members}))
		if members == flowset.Empty || c.Minus(members, left) != flowset.Empty || !c.standsApart(s, flows) {
			continue
		}
		word := s.Name
		if len(s.Members) == 1 {
			word = fmt.Sprintf("%s (%s)", s.Name, s.Members[0])
		}
		words, left = append(words, word), c.Minus(left, members)
	}
	pieces, all := c.Pieces(left, maxPieces)
	for _, p := range pieces {
		words = append(words, boxWords(p.Box)...)
	}
	if !all {
		words = append(words, "others")
	}
	return Few(words, 2*listed)
}

// standsApart reports whether a service is more than a few ports out of a longer run.
func (c *comparer) standsApart(s *policy.Service, flows flowset.Set) bool {
	return len(s.Members) > 1 && s.Pos.Line > 0 && c.Forget(flows, flowset.DstPort) != flows || !slices.ContainsFunc(s.Members, func(m packet.Service) bool {
		beside := []packet.Service{{Proto: m.Proto, Ports: packet.One(m.Ports.First - 1)}, {Proto: m.Proto, Ports: packet.One(m.Ports.Last + 1)}}
		return m.Ports != packet.AnyPort && c.Overlap(flows, c.Traffic(packet.Traffic{Services: beside}))
	})
}

func boxWords(b packet.Box) (words []string) {
	from := ""
	if b.SrcPorts != nil {
		from = " from port " + rangeWords(b.SrcPorts)
	}
	for _, protos := range b.Protos {
		if protos.Last-protos.First > 1 {
			words = append(words, "proto/"+protos.String())
			continue
		}
		for n := protos.First; n <= protos.Last; n++ {
			proto := packet.Proto(n)
			switch excluded := b.DstPorts.Complement(proto); {
			case len(excluded) == 0:
				words = append(words, proto.String()+from)
			case len(excluded) < len(b.DstPorts):
				words = append(words, fmt.Sprintf("%s but not %s%s", proto, rangeWords(excluded), from))
			default:
				for _, ports := range b.DstPorts {
					words = append(words, packet.Service{Proto: proto, Ports: ports}.String()+from)
				}
			}
		}
	}
	return words
}

func rangeWords(ranges packet.Ranges) string {
	words := make([]string, len(ranges))
	for i, r := range ranges {
		words[i] = r.String()
	}
	return strings.Join(words, ",")
}
