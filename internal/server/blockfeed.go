package server

import (
	"fmt"
	"slices"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// blocksOn returns what is shut out of a device. Its own addresses are left out, or it could not be
// told of an unblock, and so are the server's, even from a block that is older than they are.
func (st *state) blocksOn(name string, server addrset.Set) (entries []api.BlockedAddrs) {
	spared := st.fleet.Devices[name].Reported.Union(server)
	for _, b := range st.ledger.blocks() {
		if addrs := b.Addrs.Minus(spared); !addrs.IsZero() && st.picks(b.Devices, name) {
			entries = append(entries, api.BlockedAddrs{Addrs: addrs, Since: b.Since, Until: b.Until})
		}
	}
	return entries
}

// blockFeed is the part of a set feed that keeps a device's blocks up to date.
type blockFeed struct {
	server addrset.Set
	// sent is the last version sent, and the rest is what it was made from.
	sent     string
	changed  time.Time
	revision *analyze.Revision
	own      addrset.Set
}

// update returns a device's blocks if they have changed.
func (f *blockFeed) update(st *state, name string) *api.Blocks {
	own := st.fleet.Devices[name].Reported
	if f.sent != "" && f.changed.Equal(st.ledger.BlocksChanged) && f.revision == st.revision && f.own.Equal(own) {
		return nil
	}
	f.changed, f.revision, f.own = st.ledger.BlocksChanged, st.revision, own
	blocks := &api.Blocks{Now: time.Now().UTC(), Entries: st.blocksOn(name, f.server)}
	if blocks.Version = fmt.Sprintf("%d.%.8s", unixNano(f.changed), program.Digest(blocks.Entries)); blocks.Version == f.sent {
		return nil
	}
	f.sent = blocks.Version
	return blocks
}

// takeBack keeps the blocks that a device was given after the backup that the server was restored
// from. They are for that device only: no agent gets a say about another's.
func (d *draft) takeBack(name string, held []api.BlockedAddrs) {
	if !slices.Contains(d.ledger.Unheard, name) {
		return
	}
	d.ledger.Unheard = slices.DeleteFunc(slices.Clone(d.ledger.Unheard), func(other string) bool { return other == name })
	blocks, found := d.ledger.blocks(), false
	for _, h := range held {
		if !h.Since.After(d.ledger.BlocksBackedUp) {
			continue
		}
		for _, r := range h.Addrs.Ranges() {
			lost := block{Addrs: addrset.New(r), Devices: policy.Scope{name}, Since: d.ledger.Restored, Until: h.Until, Author: serverName, Message: "found on the device after a restore"}
			if i := slices.IndexFunc(blocks, func(b block) bool {
				return b.Since.Equal(lost.Since) && b.Until.Equal(lost.Until) && b.Addrs.Equal(lost.Addrs)
			}); i >= 0 {
				blocks[i].Devices = slices.Compact(slices.Sorted(slices.Values(slices.Concat(blocks[i].Devices, lost.Devices))))
			} else if len(blocks) < maxBlocks {
				blocks = append(blocks, lost)
			}
			found = true
		}
	}
	if found {
		d.ledger.Blocks = blocks
		d.ledger.touchBlocks()
	}
}
