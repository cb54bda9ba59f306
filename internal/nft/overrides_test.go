package nft

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"go4.org/netipx"

	"sluice/internal/addrset"
)

func TestEachAddressIsBlockedUntilItsLastBlockEnds(t *testing.T) {
	const never = 99
	addr := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{255, 255, 255, byte(240 + n)}) }
	for seed := range uint64(500) {
		rnd := rand.New(rand.NewPCG(seed, 0))
		var blocks []Block
		var want, got [16]int64
		for range rnd.IntN(6) {
			a, b, until := rnd.IntN(16), rnd.IntN(16), []int64{1, 2, 3, never}[rnd.IntN(4)]
			block := Block{Addrs: addrset.New(netipx.IPRangeFrom(addr(min(a, b)), addr(max(a, b))))}
			if until != never {
				block.Until = time.UnixMilli(until)
			}
			blocks = append(blocks, block)
			for n := min(a, b); n <= max(a, b); n++ {
				want[n] = max(want[n], until)
			}
		}
		elements := NewBlocks(blocks).sets[0].elements
		for _, e := range elements {
			for n := int(e.first[3]) - 240; n <= int(e.last[3])-240; n++ {
				got[n] += map[bool]int64{true: never, false: e.until}[e.until == 0]
			}
		}
		if got != want || !slices.IsSortedFunc(elements, byFirst) {
			t.Fatalf("seed %d: the ends are %v, want %v", seed, got, want)
		}
	}
}

func BenchmarkTenThousandBlocks(b *testing.B) {
	blocks := make([]Block, 10_000)
	for i := range blocks {
		blocks[i] = Block{addrset.OfAddrs(netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 1})), time.UnixMilli(int64(i + 1))}
	}
	for b.Loop() {
		NewBlocks(blocks)
	}
}
