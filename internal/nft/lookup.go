package nft

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// worthAMap is how many rules of one shape become a map.
const worthAMap = 16

// An end with more prefixes, or a protocol with more ports, is matched as usual and stays out of the key.
const (
	mostPrefixes = 32
	mostPorts    = 8
)

// list returns the rules of a chain that takes the first of some cases that matches. See layers.go.
func (t *tableBuilder) list(chain string, cases []program.Case) (rules []rule) {
	standing := func(c program.Case) []rule { return each(c.Comment, t.matchCase(t.table, c), t.finish(c)...) }
	if len(cases) < t.leastForMap {
		for _, c := range cases {
			rules = append(rules, standing(c)...)
		}
		return rules
	}
	s := splitter{tableBuilder: t, shapes: map[shape]*shape{}, conditions: map[*shape][][]stmt{}}
	entries := make([][]entry, len(cases))
	for i, c := range cases {
		entries[i] = s.split(c, i)
	}
	earlier := map[*shape]int{}
	for _, l := range layOut(entries, t.leastForMap) {
		if l.shape == nil {
			rules = append(rules, standing(cases[l.entries[0].rule])...)
			continue
		}
		earlier[l.shape]++
		name := fmt.Sprintf("%s/%s.%d", chain, digest(fmt.Sprint(*l.shape), 12), earlier[l.shape])
		key, keyType := t.keyOf(l.shape)
		name = t.sharedSet(name, func() *set { return t.ruleMap(keyType, l, cases) })
		rules = append(rules, each("", s.conditions[l.shape], key.dispatch(name))...)
	}
	return rules
}

// splitter takes cases apart into entries.
type splitter struct {
	*tableBuilder
	shapes map[shape]*shape
	// conditions are what a packet must meet for a shape's map to be asked.
	conditions map[*shape][][]stmt
}

// split returns entries that together match exactly what a case does.
func (s splitter) split(c program.Case, place int) (entries []entry) {
	for _, f := range packet.Families {
		srcs, srcRest := keyPrefixes(c.Src, f)
		dsts, dstRest := keyPrefixes(c.Dst, f)
		if len(srcs) == 0 || len(dsts) == 0 {
			continue
		}
		for _, box := range boxesOf(c.Traffic, f) {
			proto, ports, byPort := keyPorts(box)
			conditions := func() [][]stmt {
				var traffic [][]stmt
				if p := packet.Proto(proto); byPort {
					traffic = just(append([]stmt{isProto(p)}, s.matchPorts(source.port(p), box.SrcPorts)...)...)
				} else {
					traffic = s.matchTraffic(box)
				}
				return product(just(isFamily(f)), s.matchNarrowing(s.table, source, f, srcRest), s.matchNarrowing(s.table, s.to, f, dstRest), traffic)
			}
			rest := ""
			if !byPort || box.SrcPorts != nil || len(srcRest.Any)+len(srcRest.Not)+len(dstRest.Any)+len(dstRest.Not) > 0 {
				for _, alternative := range conditions() {
					rest += rule{stmts: alternative}.body() + "\n"
				}
				if rest == "" {
					continue // It matches nothing.
				}
			}
			for _, src := range srcs {
				for _, dst := range dsts {
					shape := s.intern(shape{f, proto, src.Bits(), dst.Bits(), byPort, rest}, conditions)
					for _, port := range ports {
						entries = append(entries, entry{shape, src, dst, port, place})
					}
				}
			}
		}
	}
	return entries
}

func (s splitter) intern(of shape, conditions func() [][]stmt) *shape {
	known := s.shapes[of]
	if known == nil {
		known = new(of)
		s.shapes[of], s.conditions[known] = known, conditions()
	}
	return known
}

var wholeFamily = map[packet.Family][]netip.Prefix{packet.IPv4: {netip.MustParsePrefix("0.0.0.0/0")}, packet.IPv6: {netip.MustParsePrefix("::/0")}}

// keyPrefixes divides the condition on an end into prefixes for a key, and the rest. Groups are never
// in a key, so that no rule and no map depends on their members.
func keyPrefixes(n program.Narrowing, f packet.Family) (prefixes []netip.Prefix, rest program.Narrowing) {
	if n.Any == nil {
		return wholeFamily[f], n
	}
	var addrs addrset.Set
	for _, term := range n.Any {
		if term.Static != "" || term.Live != "" || addrs.Len() > mostPrefixes {
			return wholeFamily[f], n
		}
		addrs = addrs.Union(f.Part(term.Addrs))
	}
	for _, r := range addrs.Ranges() {
		if prefixes = r.AppendPrefixes(prefixes); len(prefixes) > mostPrefixes {
			return wholeFamily[f], n
		}
	}
	return prefixes, program.Narrowing{Not: n.Not}
}

// keyPorts returns the protocol of a rule's box, and its ports: one by one if they can be in a key, and otherwise a range around them.
func keyPorts(box packet.Box) (proto int, ports packet.Ranges, byPort bool) {
	if len(box.Protos) != 1 || box.Protos[0].First != box.Protos[0].Last {
		return anyProto, packet.Ranges{packet.AnyPort}, false
	}
	proto = int(box.Protos[0].First)
	if !packet.Proto(proto).HasPorts() || box.DstPorts == nil {
		return proto, packet.Ranges{packet.AnyPort}, false
	}
	for _, r := range box.DstPorts {
		for port := int(r.First); port <= int(r.Last); port++ {
			if ports = append(ports, packet.One(uint16(port))); len(ports) > mostPorts {
				return proto, packet.Ranges{{First: box.DstPorts[0].First, Last: box.DstPorts[len(box.DstPorts)-1].Last}}, false
			}
		}
	}
	return proto, ports, true
}

// keyOf returns the parts of a packet that make a shape's key.
func (t *tableBuilder) keyOf(s *shape) (key fields, of keyType) {
	var types []keyType
	add := func(f field, bits int, typ keyType) {
		register := registerAt(concatenation(types).padded())
		key.loads = append(key.loads, f.into(register))
		if size := int(typ.size); bits < 8*size {
			mask, _ := netip.AddrFromSlice(net.CIDRMask(bits, 8*size))
			f.name += " & " + mask.StringExpanded()
			key.loads = append(key.loads, &expr.Bitwise{SourceRegister: register, DestRegister: register, Len: typ.size, Mask: mask.AsSlice(), Xor: make([]byte, size)})
		}
		key.names, types = append(key.names, f.name), append(types, typ)
	}
	if s.srcBits > 0 {
		add(source.address(s.family), s.srcBits, addrKey(s.family))
	}
	if s.dstBits > 0 {
		add(t.to.address(s.family), s.dstBits, addrKey(s.family))
	}
	if s.byPort {
		add(t.to.port(packet.Proto(s.proto)), 16, portKey)
	}
	return key, concatenation(types)
}

// fields are parts of a packet that lie in consecutive registers.
type fields struct {
	names []string
	loads []expr.Any
}

func (f fields) dispatch(mapName string) stmt {
	lookup := &expr.Lookup{SourceRegister: reg, SetName: mapName, IsDestRegSet: true}
	return newStmt(strings.Join(f.names, " . ")+" vmap @"+mapName, append(slices.Clip(f.loads), lookup)...)
}

// registerAt names the register that starts some bytes into the first. Of its two numbers, it gives the one that the kernel reports.
func registerAt(offset uint32) uint32 {
	const wide, narrow = 16, 4
	if offset%wide == 0 {
		return reg + offset/wide
	}
	return unix.NFT_REG32_00 + offset/narrow
}

func (f field) into(register uint32) expr.Any {
	if ct, ok := f.load.(*expr.Ct); ok {
		return &expr.Ct{Register: register, Key: ct.Key}
	}
	payload, _ := f.load.(*expr.Payload) // Addresses and ports come from nowhere else.
	return &expr.Payload{DestRegister: register, Base: payload.Base, Offset: payload.Offset, Len: payload.Len}
}

// ruleMap returns a layer's map. Each element has a counter of its own, and its rule's ID at the end of its comment.
func (t *tableBuilder) ruleMap(key keyType, l *layer, cases []program.Case) *set {
	s := &set{key: key, flags: unix.NFT_SET_MAP, ofRules: true, counts: t.counts}
	s.elements = make([]element, len(l.entries))
	var tuple []byte
	for i, e := range l.entries {
		tuple = tuple[:0]
		for _, prefix := range [...]netip.Prefix{e.src, e.dst} {
			if prefix.Bits() > 0 {
				tuple, _ = prefix.Addr().AppendBinary(tuple) // It cannot fail.
			}
		}
		if l.shape.byPort {
			tuple = append(tuple, byte(e.ports.First>>8), byte(e.ports.First), 0, 0)
		}
		c := cases[e.rule]
		s.elements[i] = element{
			tuple: string(tuple[:key.size]), verdict: t.decide(c, packet.Proto(l.shape.proto)),
			comment: rule{label: plain(c.Comment, labelBytes), key: c.ID}.comment(),
		}
	}
	slices.SortFunc(s.elements, byFirst)
	return s
}
