// Package nft turns a program into an nftables ruleset, prints it, and brings the kernel to it.
//
// Everything lives in one table, "inet sluice". Only kernel.go, read.go and socket.go do I/O.
package nft

import (
	"bytes"
	"maps"
	"net/netip"
	"slices"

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

type set struct {
	key   keyType
	flags uint32
	// elements are sorted and disjoint. Those of a set that rules fill are not tracked.
	elements []element

	// live is the group whose members belong here, and members what they were last taken to be.
	live    string
	members addrset.Set
	// tangled marks a set read from the kernel whose elements do not pair up into ranges.
	tangled bool
}

func (s *set) is(flag uint32) bool { return s.flags&flag != 0 }

// element is a range of keys, left-aligned, with a verdict if it is in a map.
type element struct {
	first, last [16]byte
	verdict     verdict
	// until is when the element ends, in Unix milliseconds, or zero for never.
	until int64
}

func byFirst(a, b element) int { return bytes.Compare(a.first[:], b.first[:]) }

func addrElements(addrs addrset.Set, v verdict) []element {
	elements := make([]element, addrs.Len())
	for i, r := range addrs.Ranges() {
		elements[i] = element{first: addrBytes(r.From()), last: addrBytes(r.To()), verdict: v}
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
	return &set{key: addrKey(f), flags: unix.NFT_SET_INTERVAL, elements: addrElements(f.Part(addrs), verdict{})}
}

// WithMembers returns the ruleset with the live groups' sets filled. Rules and chains are shared.
func (r *Ruleset) WithMembers(members program.Members) *Ruleset {
	next := &Ruleset{sets: maps.Clone(r.sets), chains: r.chains}
	for name, s := range r.sets {
		family := map[keyType]packet.Family{ipv4Key: packet.IPv4, ipv6Key: packet.IPv6}[s.key]
		if addrs := family.Part(members[s.live]); s.live != "" && !addrs.Equal(s.members) {
			next.sets[name] = addrSet(family, addrs)
			next.sets[name].live, next.sets[name].members = s.live, addrs
		}
	}
	return next
}

func sortedNames[T any](m map[string]T) []string { return slices.Sorted(maps.Keys(m)) }
