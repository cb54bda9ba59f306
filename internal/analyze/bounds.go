package analyze

import (
	"cmp"
	"net/netip"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// bounds is a cheap cover of a case. It spares the diagram nearly all of a long list's pairs.
type bounds struct {
	firstService, lastService uint32
	src, dst                  [2]netip.Addr
}

func boundsOf(c program.Case, t *program.Table) bounds {
	b := bounds{lastService: 1 << 24, src: span(c.Src, t), dst: span(c.Dst, t)}
	for i, s := range c.Traffic.Services {
		first, last := uint32(s.Proto)<<16|uint32(s.Ports.First), uint32(s.Proto)<<16|uint32(s.Ports.Last)
		if i == 0 {
			b.firstService, b.lastService = first, last
		}
		b.firstService, b.lastService = min(b.firstService, first), max(b.lastService, last)
	}
	return b
}

// written returns the addresses of a narrowing that has one term which lists them, and otherwise all.
func written(n program.Narrowing, t *program.Table) addrset.Set {
	if len(n.Any) == 1 && !n.Any[0].Addrs.IsZero() {
		return n.Any[0].Addrs
	} else if len(n.Any) == 1 && !t.Static[n.Any[0].Static].IsZero() {
		return t.Static[n.Any[0].Static]
	}
	return addrset.All
}

func span(n program.Narrowing, t *program.Table) [2]netip.Addr {
	addrs := written(n, t)
	return [2]netip.Addr{addrs.First(), addrs.Ranges()[addrs.Len()-1].To()}
}

func (b *bounds) meets(o *bounds) bool {
	return b.firstService <= o.lastService && o.firstService <= b.lastService &&
		!b.dst[1].Less(o.dst[0]) && !o.dst[1].Less(b.dst[0]) && !b.src[1].Less(o.src[0]) && !o.src[1].Less(b.src[0])
}

func (b *bounds) widen(o *bounds) {
	b.firstService, b.lastService = min(b.firstService, o.firstService), max(b.lastService, o.lastService)
	for _, pair := range [][2]*[2]netip.Addr{{&b.src, &o.src}, {&b.dst, &o.dst}} {
		if pair[1][0].Less(pair[0][0]) {
			pair[0][0] = pair[1][0]
		}
		if pair[0][1].Less(pair[1][1]) {
			pair[0][1] = pair[1][1]
		}
	}
}

// surelyMatches reports whether a simple case has flows in a cell. For any other it says no.
func surelyMatches(c program.Case, t *program.Table, cell reach.Cell) bool {
	simple := func(n program.Narrowing) bool {
		return n.Not == nil && (n.Any == nil || len(n.Any) == 1 && (n.Any[0].Static == "" || !t.Static[n.Any[0].Static].IsZero()))
	}
	if !simple(c.Src) || !simple(c.Dst) || c.Traffic.Services != nil && !c.Traffic.Services[0].Proto.HasPorts() {
		return false
	}
	return slices.ContainsFunc(packet.Families[:], func(f packet.Family) bool {
		return c.Traffic.Family.Includes(f) && f.Part(written(c.Src, t)).Overlaps(cell.Src.Addrs()) && f.Part(written(c.Dst, t)).Overlaps(cell.Dst.Addrs())
	})
}

// boundsIndex finds the cases of a list that may overlap something, without trying each.
type boundsIndex struct {
	cases []bounds
	// sorted has the cases' places, with neighbours together. Each block covers blockSize of those.
	sorted []int
	blocks []bounds
}

const blockSize = 64

func newBoundsIndex(cases []program.Case, t *program.Table) *boundsIndex {
	ix := &boundsIndex{cases: make([]bounds, len(cases)), sorted: make([]int, len(cases))}
	for i, c := range cases {
		ix.cases[i], ix.sorted[i] = boundsOf(c, t), i
	}
	if len(cases) > blockSize {
		// The field that tells most cases apart gives the tightest blocks.
		most := 0
		for _, by := range []func(a, b int) int{
			func(a, b int) int { return cmp.Compare(ix.cases[a].firstService, ix.cases[b].firstService) },
			func(a, b int) int { return ix.cases[a].dst[0].Compare(ix.cases[b].dst[0]) },
			func(a, b int) int { return ix.cases[a].src[0].Compare(ix.cases[b].src[0]) },
		} {
			sorted, distinct := slices.SortedFunc(slices.Values(ix.sorted), by), 1
			for i := 1; i < len(sorted); i++ {
				distinct += max(by(sorted[i], sorted[i-1]), 0)
			}
			if distinct > most {
				ix.sorted, most = sorted, distinct
			}
		}
	}
	for block := range slices.Chunk(ix.sorted, blockSize) {
		cover := ix.cases[block[0]]
		for _, i := range block[1:] {
			cover.widen(&ix.cases[i])
		}
		ix.blocks = append(ix.blocks, cover)
	}
	return ix
}

// meeting returns, in order, the places of the cases whose bounds meet others.
func (ix *boundsIndex) meeting(b *bounds) (places []int) {
	for n := range ix.blocks {
		if !ix.blocks[n].meets(b) {
			continue
		}
		for _, i := range ix.sorted[n*blockSize : min((n+1)*blockSize, len(ix.sorted))] {
			if ix.cases[i].meets(b) {
				places = append(places, i)
			}
		}
	}
	slices.Sort(places)
	return places
}
