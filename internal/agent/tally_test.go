package agent

import (
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/nft"
	"sluice/internal/packet"
	"sluice/internal/program"
)

func TestAScanDoesNotPushOutWhatIsReallyUsed(t *testing.T) {
	state, log := stateDir(t.TempDir()), slog.New(slog.DiscardHandler)
	flow := func(port, from uint16) packet.Flow {
		return packet.Flow{In: "eth0", Header: packet.Header{Proto: packet.TCP, Src: netip.IPv6Loopback(), SrcPort: from, Dst: netip.IPv6Loopback(), DstPort: port}}
	}
	adopted := lockdown()
	adopted.Tables[program.Filter].Adopted = true
	counts := newTally(state, log)
	counts.sample(flow(1, 1000))
	counts.sample(flow(1, 1001))
	for port := range uint16(maxWouldDrop + 100) {
		counts.sample(flow(port+2, 1000))
	}
	counts.add(adopted, []nft.Counter{{Counts: nft.WouldDropCounter, Place: "1/1", Packets: 5000}}, time.Now())
	if err := counts.save(state); err != nil {
		t.Fatal(err)
	}

	counts = newTally(state, log)
	counts.add(adopted, []nft.Counter{{Counts: nft.WouldDropCounter, Place: "1/1", Packets: 5001}}, time.Now())
	flows, total := counts.flows()
	if len(flows) != maxWouldDrop || total != 5001 || flows[0] != (api.CountedFlow{Flow: flow(1, 0), Packets: 2}) || flows[len(flows)-1].DstPort != maxWouldDrop+101 {
		t.Errorf("%d flows of %d packets, from %v to %v", len(flows), total, flows[0], flows[len(flows)-1])
	}
	counts.add(lockdown(), nil, time.Now())
	if flows, total := counts.flows(); flows != nil || total != 0 {
		t.Errorf("a device that enforces still has %d flows of %d packets", len(flows), total)
	}
}

func TestOnlyTheNewestPacketsWaitForTheServer(t *testing.T) {
	var l packetLog
	for port := range uint16(api.MaxLoggedPackets + 7) {
		l.add(api.LoggedPacket{DestPort: port})
	}
	if taken := l.take(); len(taken.Packets) != api.MaxLoggedPackets || taken.Lost != 7 || taken.Packets[0].DestPort != 7 || l.take().Packets != nil {
		t.Errorf("%d packets from %+v on, and %d lost", len(taken.Packets), taken.Packets[0], taken.Lost)
	}
}

func TestBlocksEndByTheServersClock(t *testing.T) {
	serverTime, addrs := time.Now().Add(-time.Hour), addrset.MustParse("192.0.2.1")
	list := newBlockList(api.Blocks{Now: serverTime, Entries: []api.BlockedAddrs{
		{Addrs: addrs, Until: serverTime.Add(10 * time.Minute)}, {Addrs: addrs, Until: serverTime.Add(-time.Minute)}, {Addrs: addrs},
	}})
	if live := list.live(); len(live) != 2 || time.Until(live[0].Until).Round(time.Minute) != 10*time.Minute || !live[1].Until.IsZero() {
		t.Errorf("with a clock that is an hour fast, the blocks are %+v", live)
	}
}

func TestBackoffGrowsToALimitWithJitter(t *testing.T) {
	seen := map[time.Duration]bool{}
	var b backoff
	for i := range 100 {
		wait := b.next()
		if seen[wait] = true; wait > 8*time.Second || i == 0 && wait > 200*time.Millisecond || i > 6 && wait < 4*time.Second {
			t.Fatalf("wait %d is %v", i, wait)
		}
	}
	if len(seen) < 90 {
		t.Errorf("only %d different waits in 100", len(seen))
	}
}
