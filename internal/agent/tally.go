package agent

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/nft"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// maxWouldDrop bounds the flows that are kept of what an adopted device would drop.
const maxWouldDrop = 2000

// tally adds up the kernel's counters, which start again whenever a rule is replaced. It is safe for concurrent use.
type tally struct {
	mu sync.Mutex
	// counters is replaced whole, and only if it has changed.
	counters *api.Counters
	// seen is each counter in the kernel as it was last added.
	seen map[string][2]uint64
	// counted is the program that they were last added for.
	counted        *program.Program
	wouldDrop      map[packet.Flow]sampled
	wouldDropTotal uint64
	samples        uint64
	unsaved        bool
}

type sampled struct {
	packets uint64
	// last orders flows by their latest packet.
	last uint64
}

type storedTally struct {
	Rules map[string]api.Hits `json:"rules"`
	// Seen only holds during the same Boot.
	Boot           string               `json:"boot"`
	Seen           map[string][2]uint64 `json:"seen"`
	WouldDrop      []api.CountedFlow    `json:"would_drop,omitempty"`
	WouldDropTotal uint64               `json:"would_drop_total,omitempty"`
}

func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, a counter that has gone down still shows a boot.
	return strings.TrimSpace(string(id))
}

func newTally(state stateDir, log *slog.Logger) *tally {
	var stored storedTally
	if err := load(state, countersFile, &stored); err != nil {
		log.Warn("counting starts again", "error", err)
		stored = storedTally{}
	}
	t := &tally{wouldDrop: map[packet.Flow]sampled{}, wouldDropTotal: stored.WouldDropTotal}
	if stored.Rules != nil {
		t.counters = &api.Counters{Rules: stored.Rules}
	}
	if stored.Boot == bootID() {
		t.seen = stored.Seen
	}
	for _, f := range stored.WouldDrop[:min(len(stored.WouldDrop), maxWouldDrop)] {
		t.wouldDrop[f.Flow] = sampled{packets: f.Packets}
	}
	return t
}

func (t *tally) save(state stateDir) error {
	flows, total := t.flows()
	t.mu.Lock()
	stored, unsaved := storedTally{Boot: bootID(), Seen: t.seen, WouldDrop: flows, WouldDropTotal: total}, t.unsaved
	if t.unsaved = false; t.counters != nil {
		stored.Rules = t.counters.Rules
	}
	t.mu.Unlock()
	if !unsaved {
		return nil
	}
	return disk.Save(state.path(countersFile), stateFormat, stored)
}

// latest returns nil until there has been a program.
func (t *tally) latest() *api.Counters {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.counters
}

// add takes in the counters of the program in force.
func (t *tally) add(p *program.Program, counters []nft.Counter, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	moved := func(c nft.Counter) bool { return t.seen[c.Place] != [2]uint64{c.Packets, c.Bytes} }
	if p == t.counted && len(counters) == len(t.seen) && !slices.ContainsFunc(counters, moved) {
		return
	}
	t.counted = p
	before, rules := cmp.Or(t.counters, new(api.Counters)).Rules, map[string]api.Hits{}
	for _, table := range p.Tables {
		for _, r := range table.Rules {
			rules[r.ID] = cmp.Or(before[r.ID], api.Hits{Since: now})
		}
	}
	seen := make(map[string][2]uint64, len(counters))
	for _, c := range counters {
		was := t.seen[c.Place]
		if seen[c.Place] = [2]uint64{c.Packets, c.Bytes}; c.Packets < was[0] || c.Bytes < was[1] {
			was = [2]uint64{} // Someone has reset it.
		}
		if hits, ok := rules[c.Counts]; ok && c.Packets > was[0] {
			rules[c.Counts] = api.Hits{Packets: hits.Packets + c.Packets - was[0], Bytes: hits.Bytes + c.Bytes - was[1], Since: hits.Since, Last: now}
		} else if c.Counts == nft.WouldDropCounter {
			t.wouldDropTotal += c.Packets - was[0]
		}
	}
	if t.counters == nil || !maps.Equal(rules, before) {
		t.counters, t.unsaved = &api.Counters{Rules: rules}, true
	}
	if t.seen = seen; !p.Tables[program.Filter].Adopted && len(t.wouldDrop)+int(min(t.wouldDropTotal, 1)) > 0 {
		t.wouldDrop, t.wouldDropTotal, t.unsaved = map[packet.Flow]sampled{}, 0, true
	}
}

// sample counts a packet that enforcing would stop. Room is made at the cost of the rarest flow, so
// that a scan does not push out what the machine is really used for.
func (t *tally) sample(f packet.Flow) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f.SrcPort = 0
	known, ok := t.wouldDrop[f]
	if !ok && len(t.wouldDrop) >= maxWouldDrop {
		var rarest packet.Flow
		var least *sampled
		for other, s := range t.wouldDrop {
			if least == nil || cmp.Or(cmp.Compare(s.packets, least.packets), cmp.Compare(s.last, least.last)) < 0 {
				rarest, least = other, &s
			}
		}
		delete(t.wouldDrop, rarest)
	}
	t.samples++
	t.wouldDrop[f], t.unsaved = sampled{known.packets + 1, t.samples}, true
}

func (t *tally) flows() (flows []api.CountedFlow, total uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for f, s := range t.wouldDrop {
		flows = append(flows, api.CountedFlow{Flow: f, Packets: s.packets})
	}
	slices.SortFunc(flows, func(a, b api.CountedFlow) int {
		return cmp.Or(cmp.Compare(b.Packets, a.Packets), a.Src.Compare(b.Src), a.Dst.Compare(b.Dst),
			cmp.Compare(a.Proto, b.Proto), cmp.Compare(a.DstPort, b.DstPort), cmp.Compare(a.In, b.In), cmp.Compare(a.Out, b.Out))
	})
	return flows, t.wouldDropTotal
}

func (g *guard) readCounters() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.running == nil {
		return nil
	}
	counters, err := g.machine.Counters()
	if err == nil {
		g.packets.tally.add(g.running, counters, time.Now().UTC().Truncate(time.Second))
	}
	return err
}

func (a *agent) tellWouldDrop() int {
	flows, total := a.packets.tally.flows()
	a.shown.Load().update(func(r *api.Report) { r.WouldDrop, r.WouldDropTotal = flows, total })
	return len(flows)
}

// count keeps the tally until the context ends. It looks less often the more there is to read and to send.
func (a *agent) count(ctx context.Context) {
	const saveEvery, perFlow = 5 * time.Minute, 5 * time.Millisecond
	for saved := time.Now(); ; {
		start := time.Now()
		err := a.readCounters()
		rest := min(time.Second+20*time.Since(start), 10*time.Second) + time.Duration(a.tellWouldDrop())*perFlow
		if ctx.Err() != nil || time.Since(saved) > saveEvery {
			saved, err = time.Now(), errors.Join(err, a.packets.tally.save(a.state))
		}
		if err != nil {
			a.log.Warn("counting the rules' hits", "error", err)
		}
		if ctx.Err() != nil {
			return
		}
		select {
		case <-ctx.Done():
		case <-time.After(rest):
		}
	}
}
