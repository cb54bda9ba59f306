package agent

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/nft"
	"sluice/internal/program"
)

// blockList is the blocks as the server sent them. It is immutable.
type blockList struct {
	Version string             `json:"version"`
	Entries []api.BlockedAddrs `json:"entries"`
	// Skew is how far this machine's clock was ahead of the server's.
	Skew time.Duration `json:"skew,omitempty"`
}

func isOver(until time.Time) bool { return !until.IsZero() && !time.Now().Before(until) }

// live returns the blocks that have not run out, with their ends by this machine's clock.
func (l *blockList) live() (entries []api.BlockedAddrs) {
	if l == nil {
		return nil
	}
	for _, b := range l.Entries {
		if !b.Until.IsZero() {
			b.Until = b.Until.Add(l.Skew)
		}
		if !isOver(b.Until) {
			entries = append(entries, b)
		}
	}
	return entries
}

// takeBlocks gives the machine the rules for blocks, even while there are none.
func (g *guard) takeBlocks() {
	if g.blocks == nil {
		g.blocks = new(blockList)
		g.storedBlocks = g.blocks
	}
}

func (g *guard) overrides() (o nft.Overrides) {
	if g.pause != nil {
		o.Paused, o.PausedUntil = true, g.pause.Until
	}
	if g.blocks == nil {
		return o
	}
	// Whoever could shut the server out could never be told to let it in again.
	var servers addrset.Set
	for _, server := range g.servers {
		servers = servers.Union(addrset.OfAddrs(server.Addr()))
	}
	var blocks []nft.Block
	for _, b := range g.blocks.live() {
		blocks = append(blocks, nft.Block{Addrs: b.Addrs.Minus(servers), Until: b.Until})
	}
	o.Blocks = nft.NewBlocks(blocks)
	return o
}

// settle brings the kernel and the disk into line with the pause and the blocks as they are at this moment.
func (g *guard) settle() (err error) {
	if g.pause != nil && isOver(g.pause.Until) {
		g.pause, g.settled, err = nil, false, disk.Remove(g.state.path(pauseFile))
	}
	blocked := len(g.blocks.live())
	if g.settled && blocked == g.standing.Blocked {
		return err
	}
	g.settled = false
	result, overrideErr := g.machine.Override(g.overrides())
	if overrideErr != nil {
		return errors.Join(err, overrideErr)
	}
	running, _ := g.machine.Running()
	if running == nil {
		g.settled, g.standing.Blocked = true, blocked
		return err
	}
	if g.standing.Pause != nil && g.pause == nil {
		g.log.Info("filtering again", "connections_cut", result.Cut)
	} else if blocked != g.standing.Blocked {
		g.log.Info("blocks in force", "count", blocked)
	}
	g.standing.Pause, g.standing.Blocked = g.pause, blocked
	if g.blocks != g.storedBlocks {
		if saveErr := saveTwice(g.state, blocksFile, g.blocks); saveErr != nil {
			return errors.Join(err, fmt.Errorf("the blocks are in force, but would not survive a restart: %w", saveErr))
		}
	}
	if g.storedBlocks, g.settled = g.blocks, true; g.blocks != nil {
		g.standing.Blocks = g.blocks.Version
	}
	return err
}

func newBlockList(sent api.Blocks) *blockList {
	// Less than this is more likely the time that the message took.
	const leastSkew = 2 * time.Second
	list := &blockList{Version: sent.Version, Entries: sent.Entries}
	if skew := time.Since(sent.Now); !sent.Now.IsZero() && skew.Abs() >= leastSkew {
		list.Skew = skew.Round(time.Second)
	}
	return list
}

// setBlocks takes the server's list. What fails is tried again in each round.
func (g *guard) setBlocks(sent api.Blocks) {
	list := newBlockList(sent)
	g.mu.Lock()
	defer g.mu.Unlock()
	defer g.changed.raise()
	if program.Digest(g.blocks) != program.Digest(list) {
		g.blocks, g.settled = list, false
		g.note(g.settle())
	}
}

func (g *guard) heldBlocks() []api.BlockedAddrs {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.blocks.Entries
}

// startPause stores the pause first: one that a restart would silently end is not what was asked for.
func (g *guard) startPause(length time.Duration) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	defer g.changed.raise()
	now := time.Now().UTC()
	pause := &api.Pause{Since: cmp.Or(g.pause, &api.Pause{Since: now}).Since}
	if length > 0 {
		pause.Until = now.Add(length)
	}
	if err := disk.Save(g.state.path(pauseFile), stateFormat, pause); err != nil {
		return fmt.Errorf("the machine is not paused, as that cannot be stored: %w; make room, and try again", err)
	}
	before := g.pause
	g.pause, g.settled = pause, false
	if err := g.enforce(true); g.standing.Pause != pause {
		g.pause, g.settled = before, false
		if before == nil {
			return errors.Join(err, disk.Remove(g.state.path(pauseFile)))
		}
		return errors.Join(err, disk.Save(g.state.path(pauseFile), stateFormat, before))
	}
	g.log.Warn("paused: nothing is filtered", "until", pause.Until)
	return nil
}

func (g *guard) endPause() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	defer g.changed.raise()
	if err := disk.Remove(g.state.path(pauseFile)); err != nil {
		return err
	}
	g.pause, g.settled = nil, false
	return g.enforce(g.standing.Pause != nil)
}

// enforce puts the overrides in force now, for which there have to be rules that this process knows.
func (g *guard) enforce(replace bool) error {
	if running, _ := g.machine.Running(); running == nil {
		if err := g.restoreLocked(g.state.current(), replace); err != nil {
			return err
		}
	}
	if g.standing.Rules == RulesAbsent {
		g.standing.Pause = g.pause
	}
	return g.settle()
}
