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
	// sorted has the cases' places, with neighbours together.
	sorted []int
	// levels starts with the bounds of those. Each bound of a later level covers blockSize of the level before.
	levels [][]bounds
}

const blockSize = 16

func newBoundsIndex(cases []program.Case, t *program.Table) *boundsIndex {
	ix := &boundsIndex{cases: make([]bounds, len(cases)), sorted: make([]int, len(cases))}
	for i, c := range cases {
		ix.cases[i], ix.sorted[i] = boundsOf(c, t), i
	}
	if len(cases) > 4*blockSize {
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
	level := make([]bounds, len(cases))
	for n, i := range ix.sorted {
		level[n] = ix.cases[i]
	}
	for ix.levels = [][]bounds{level}; len(level) > blockSize; ix.levels = append(ix.levels, level) {
		level = covers(level)
	}
	return ix
}

func covers(level []bounds) (out []bounds) {
	for block := range slices.Chunk(level, blockSize) {
		cover := block[0]
		for i := range block {
			cover.widen(&block[i])
		}
		out = append(out, cover)
	}
	return out
}

// meeting returns, in order, the places of the cases whose bounds meet others.
func (ix *boundsIndex) meeting(b *bounds) []int {
	if len(ix.cases) == 0 {
		return nil
	}
	places := ix.search(nil, b, len(ix.levels)-1, 0)
	slices.Sort(places)
	return places
}

func (ix *boundsIndex) search(places []int, b *bounds, depth, block int) []int {
	level := ix.levels[depth]
	for n := block * blockSize; n < min((block+1)*blockSize, len(level)); n++ {
		switch {
		case !level[n].meets(b):
		case depth == 0:
			places = append(places, ix.sorted[n])
		default:
			places = ix.search(places, b, depth-1, n)
		}
	}
	return places
}
