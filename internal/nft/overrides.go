package nft

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// Overrides go ahead of whatever program runs. The kernel knows when each ends, so none depends on a process for that.
type Overrides struct {
	// Paused lets everything pass, until PausedUntil if that is set. Translation goes on.
	Paused      bool
	PausedUntil time.Time
	// Blocks is nil on a machine that takes none. Otherwise their rules are there, so that a block is only elements.
	Blocks *Blocks
}

// Block shuts addresses out until a time, or for good if that is zero.
type Block struct {
	Addrs addrset.Set
	Until time.Time
}

// Blocks is blocks as disjoint ranges. It is immutable.
type Blocks struct{ sets [len(packet.Families)]*set }

// NewBlocks gives each address the latest end of the blocks that cover it.
func NewBlocks(blocks []Block) *Blocks {
	end := func(b Block) int64 {
		if b.Until.IsZero() {
			return math.MaxInt64
		}
		return b.Until.UnixMilli()
	}
	blocks = slices.SortedFunc(slices.Values(blocks), func(a, b Block) int { return cmp.Compare(end(b), end(a)) })
	out := new(Blocks)
	for i, f := range packet.Families {
		out.sets[i] = &set{key: addrKey(f), flags: unix.NFT_SET_INTERVAL | unix.NFT_SET_TIMEOUT, contents: contents{elements: firstToCover(blocks, f)}}
	}
	return out
}

// firstToCover cuts a family's addresses at the bounds of all blocks, and gives each piece to the first block that covers it.
func firstToCover(blocks []Block, f packet.Family) (elements []element) {
	var starts []netip.Addr
	for _, b := range blocks {
		for _, r := range f.Part(b.Addrs).Ranges() {
			starts = append(starts, r.From(), cmp.Or(r.To().Next(), r.From()))
		}
	}
	slices.SortFunc(starts, netip.Addr.Compare)
	starts = slices.Compact(starts)

	// skip leads from a piece that is taken towards the next one that is not.
	pieces, skip := make([]*element, len(starts)), make([]int, len(starts)+1)
	var free func(int) int
	free = func(i int) int {
		if skip[i] == 0 {
			return i
		}
		skip[i] = free(skip[i])
		return skip[i]
	}
	for _, b := range blocks {
		for _, r := range f.Part(b.Addrs).Ranges() {
			i, _ := slices.BinarySearchFunc(starts, r.From(), netip.Addr.Compare)
			for i = free(i); i < len(starts) && r.Contains(starts[i]); i = free(i) {
				last := r.To()
				if i+1 < len(starts) {
					last = starts[i+1].Prev()
				}
				pieces[i], skip[i] = &element{first: addrBytes(starts[i]), last: addrBytes(last)}, i+1
				if !b.Until.IsZero() {
					pieces[i].until = b.Until.UnixMilli()
				}
			}
		}
	}
	for i, piece := range pieces {
		switch {
		case piece == nil:
		case i > 0 && pieces[i-1] != nil && pieces[i-1].until == piece.until:
			elements[len(elements)-1].last = piece.last
		default:
			elements = append(elements, *piece)
		}
	}
	return elements
}

// With returns the ruleset with overrides at the head of its base chains.
func (r *Ruleset) With(o Overrides) *Ruleset {
	next := &Ruleset{sets: maps.Clone(r.sets), chains: maps.Clone(r.chains)}
	prepend := func(name string, rules ...rule) {
		next.chains[name] = &chain{next.chains[name].base, slices.Concat(rules, next.chains[name].rules)}
	}
	if o.Blocks != nil {
		b := newBuilder()
		b.Ruleset = next
		for _, path := range pathsOf(program.Builtins{}) { // Containers' packets cross the forward chain too.
			prepend(path.name, b.blockRules(o.Blocks, path)...)
		}
	}
	if o.Paused {
		pass := newRule("paused", accept.stmt())
		if !o.PausedUntil.IsZero() {
			pass = newRule("paused", isBefore(o.PausedUntil), accept.stmt())
		}
		for name, c := range r.chains {
			if c.base.kind == "filter" && !strings.HasPrefix(name, "mss-") {
				prepend(name, pass)
			}
		}
	}
	return next
}

// blockRules look at every packet, so they stop open connections too. The machine's own end is never matched.
func (b *builder) blockRules(blocks *Blocks, path path) (rules []rule) {
	ends := []end{source, dest}
	if far, _ := farEnd(path.srcOwn); path.srcOwn || path.dstOwn {
		ends, rules = []end{far}, []rule{newRule("loopback is never blocked", far.loopback(), accept.stmt())}
		// No block sees ARP. Without its IPv6 counterpart, blocking a router's address would cut off all that lies behind it.
		discovery := icmpType(packet.ICMPv6).octets(packet.Range{First: 135, Last: 136})
		rules = append(rules, newRule("neighbours are always found", implied(isFamily(packet.IPv6)), implied(isProto(packet.ICMPv6)), discovery, accept.stmt()))
	}
	for i, f := range packet.Families {
		name := b.sharedSet(fmt.Sprintf("blocked_v%d", f), func() *set { return blocks.sets[i] })
		for _, e := range ends {
			rules = append(rules, newRule("blocked", implied(isFamily(f)), e.address(f).in(name, false), count, b.logged(Blocked).stmt()))
		}
	}
	return rules
}

// isBefore needs Linux 5.4.
func isBefore(t time.Time) stmt {
	const metaTime = 30
	return newStmt(fmt.Sprintf("meta time < %d", t.UnixNano()), meta(metaTime),
		&expr.Byteorder{SourceRegister: reg, DestRegister: reg, Op: expr.ByteorderHton, Len: 8, Size: 8},
		compare(expr.CmpOpLt, binary.BigEndian.AppendUint64(nil, uint64(t.UnixNano()))...))
}
