// Package nft turns a program into an nftables ruleset, prints it, and brings the kernel to it.
//
// Everything lives in one table, "inet sluice". Only kernel.go, read.go and socket.go do I/O.
package nft

import (
	"bytes"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// TableName is the name of Sluice's table in the inet family.
const TableName = "sluice"

// CutMark is the bit of the conntrack mark that says a connection has been cut.
const CutMark = 0x40000000

// Ruleset is the contents of the table. It is immutable once built.
type Ruleset struct {
	sets   map[string]*set
	chains map[string]*chain
	// dormant marks a table read from the kernel that someone has switched off.
	dormant bool
}

func newRuleset() *Ruleset { return &Ruleset{sets: map[string]*set{}, chains: map[string]*chain{}} }

// Rules counts the rules.
func (r *Ruleset) Rules() (n int) {
	for _, c := range r.chains {
		n += len(c.rules)
	}
	return n
}

type chain struct {
	// base is zero for a chain that is only reached from others.
	base  base
	rules []rule
}

type base struct {
	kind     string
	hook     uint32
	priority int32
	policy   int32
}

// rule is identified by its key, a digest of its text that is kept in its comment.
// Rules read from the kernel have nothing else, and no key either if they are not what it claims.
type rule struct {
	key   string
	label string
	stmts []stmt
}

// keyType is what a set holds. The numbers are nft's own, which it needs in order to print the set.
type keyType struct {
	id, size uint32
	name     string
}

var (
	ipv4Key   = keyType{7, 4, "ipv4_addr"}
	ipv6Key   = keyType{8, 16, "ipv6_addr"}
	portKey   = keyType{13, 2, "inet_service"}
	ifnameKey = keyType{41, 16, "ifname"}
)

func addrKey(f packet.Family) keyType {
	if f == packet.IPv4 {
		return ipv4Key
	}
	return ipv6Key
}

// partBits is how much of a concatenation's id each part takes.
const partBits = 6

// concatenation returns the type of keys that have several parts, each padded to four bytes.
func concatenation(parts []keyType) (key keyType) {
	if len(parts) == 1 {
		return parts[0]
	}
	names := make([]string, len(parts))
	for i, part := range parts {
		key.id, key.size, names[i] = key.id<<partBits|part.id, key.size+part.padded(), part.name
	}
	key.name = strings.Join(names, " . ")
	return key
}

func (k keyType) padded() uint32 { return (k.size + 3) &^ 3 }

// keyParts takes a type's id apart. It returns nothing for a type that Sluice never uses.
func keyParts(id uint32) (parts []keyType) {
	known := []keyType{ipv4Key, ipv6Key, portKey, ifnameKey}
	for ; id != 0; id >>= partBits {
		i := slices.IndexFunc(known, func(k keyType) bool { return k.id == id&(1<<partBits-1) })
		if i < 0 {
			return nil
		}
		parts = slices.Insert(parts, 0, known[i])
	}
	return parts
}

type set struct {
	key   keyType
	flags uint32
	// The contents of a set that rules fill are not tracked.
	contents

	// live is the group whose members belong here.
	live string
	// ofRules marks a map whose elements stand for rules, and counts says that each has a counter.
	ofRules, counts bool
	// tangled marks a set in the kernel that has to be filled afresh: its elements are not ones that
	// Sluice could have put there, or are too many to read.
	tangled bool
}

func (s *set) is(flag uint32) bool { return s.flags&flag != 0 }

// isOfAddrs reports whether the set holds addresses and no more than that.
func (s *set) isOfAddrs() bool {
	return s.flags == unix.NFT_SET_INTERVAL && (s.key == ipv4Key || s.key == ipv6Key)
}

// contents are sorted and disjoint elements. A set of addresses has them as addrs, which it shares
// with its group, and every other set has them as elements.
type contents struct {
	addrs    addrset.Set
	elements []element
}

func (c contents) len() int { return c.addrs.Len() + len(c.elements) }

func (c contents) at(i int) element {
	if c.elements != nil {
		return c.elements[i]
	}
	r := c.addrs.Ranges()[i]
	return element{first: addrBytes(r.From()), last: addrBytes(r.To())}
}

func (c contents) equal(o contents) bool {
	return c.addrs.Equal(o.addrs) && slices.Equal(c.elements, o.elements)
}

// element is a range of keys, left-aligned, with a verdict if it is in a map.
type element struct {
	first, last [16]byte
	// tuple is the key of an element in a map of rules, which has a comment too, and no range.
	tuple, comment string
	verdict        verdict
	// until is when the element ends, in Unix milliseconds, or zero for never.
	until int64
}

func byFirst(a, b element) int {
	if a.tuple != b.tuple {
		return strings.Compare(a.tuple, b.tuple)
	}
	return bytes.Compare(a.first[:], b.first[:])
}

func addrElements(addrs addrset.Set, v verdict) []element {
	elements := make([]element, addrs.Len())
	for i := range elements {
		elements[i] = contents{addrs: addrs}.at(i)
		elements[i].verdict = v
	}
	return elements
}

func addrBytes(a netip.Addr) (b [16]byte) {
	if a.Is6() {
		return a.As16()
	}
	v4 := a.As4()
	copy(b[:], v4[:])
	return b
}

func (e element) addrs(key keyType) addrset.Range {
	from, _ := netip.AddrFromSlice(e.first[:key.size])
	to, _ := netip.AddrFromSlice(e.last[:key.size])
	return netipx.IPRangeFrom(from, to)
}

func addrSet(f packet.Family, addrs addrset.Set) *set {
	return &set{key: addrKey(f), flags: unix.NFT_SET_INTERVAL, contents: contents{addrs: f.Part(addrs)}}
}

// WithMembers returns the ruleset with the live groups' sets filled. Rules and chains are shared.
func (r *Ruleset) WithMembers(members program.Members) *Ruleset {
	next := &Ruleset{sets: maps.Clone(r.sets), chains: r.chains}
	for name, s := range r.sets {
		if s.live == "" {
			continue
		}
		family := map[keyType]packet.Family{ipv4Key: packet.IPv4, ipv6Key: packet.IPv6}[s.key]
		if addrs := family.Part(members[s.live]); !addrs.Equal(s.addrs) {
			next.sets[name] = addrSet(family, addrs)
			next.sets[name].live = s.live
		}
	}
	return next
}

func sortedNames[T any](m map[string]T) []string { return slices.Sorted(maps.Keys(m)) }
