package rollout

import (
	"encoding/binary"
	"slices"

	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// pending knows which flows the fleet has yet to close, and who has.
type pending struct {
	*Planner
	// closing is each device's own part, already widened through NAT.
	closing map[string]flowset.Set
	// closers groups the devices by their part.
	closers map[flowset.Set][]string
	// behind names those that have a part.
	behind []string
	// once is what at least one device is closing, and twice what at least two are.
	once, twice flowset.Set
	moves       []pendingMove
	// parts has the keys of closers, and lists the names for each choice of them and of the moves.
	parts []flowset.Set
	lists map[string][]string
}

type pendingMove struct {
	flows    flowset.Set
	awaiting []string
}

func newPending(s *Planner, f *Fleet, crowded bool) *pending {
	p := &pending{Planner: s, closing: map[string]flowset.Set{}, closers: map[flowset.Set][]string{}, lists: map[string][]string{}}
	translations := p.translations(f)
	widened := map[flowset.Set]flowset.Set{flowset.Empty: flowset.Empty}
	for _, name := range f.Names() {
		d := f.Devices[name]
		if !d.counts() || !d.behind() {
			continue
		}
		own := p.closingOf(d.blurredIf(crowded))
		if _, ok := widened[own]; !ok {
			widened[own] = s.Widen(own, translations)
		}
		closing := widened[own]
		if closing != flowset.Empty {
			p.behind = append(p.behind, name)
		}
		if p.closers[closing] == nil {
			p.parts = append(p.parts, closing)
		}
		p.closing[name], p.closers[closing] = closing, append(p.closers[closing], name)
		p.once, p.twice = s.Or(p.once, closing), s.Or(p.twice, s.And(p.once, closing))
	}
	for _, m := range f.Moves {
		p.moves = append(p.moves, pendingMove{s.Or(s.Addrs(flowset.Src, m.Subnets), s.Addrs(flowset.Dst, m.Subnets)), s.awaiting(f, m)})
	}
	return p
}

// mayRun returns every program that a device may be running.
func mayRun(d Device) (programs []*program.Program) {
	for _, h := range d.Handed {
		programs = append(programs, h.Program)
	}
	if (d.Confirmed == 0 || d.Paused) && d.Target != nil {
		unfiltered := &program.Program{Tables: d.Target.Tables}
		unfiltered.Tables[program.Filter] = &program.Table{Default: packet.Pass}
		if d.Target.Tables[program.Filter].Forwarded == packet.Deny {
			unfiltered.Tables[program.Filter].Forwarded = packet.Deny // A host is on nobody else's path.
		}
		programs = append(programs, unfiltered)
		for _, h := range d.Handed {
			if d.Paused { // A pause keeps whichever translations the machine has.
				translating := &program.Program{Tables: h.Program.Tables}
				translating.Tables[program.Filter] = unfiltered.Tables[program.Filter]
				programs = append(programs, translating)
			}
		}
	}
	return programs
}

// closingOf returns the flows that a device may be carrying and that its target refuses or translates otherwise.
func (p *pending) closingOf(d Device) flowset.Set {
	var sets []flowset.Set
	own := d.own()
	for _, running := range mayRun(d) {
		sets = append(sets, remember(p.closings, [3]string{running.Hash(), d.Target.Hash(), own.String()}, func() flowset.Set {
			closing := p.withdrawing(d, running)
			for _, stage := range program.Stages {
				for outcome, flows := range p.Gained(d.Target.Tables[stage], running.Tables[stage], reach.GatesOf(running, stage), flowset.All) {
					closing = p.Or(closing, p.Carried(running, stage, outcome, p.At(flows, own), own))
				}
			}
			return closing
		}))
	}
	return p.Or(sets...)
}

// translations returns every NAT that is or will be in force on an enrolled device.
func (p *pending) translations(f *Fleet) (all []reach.Translation) {
	for _, name := range f.Names() {
		d := f.Devices[name]
		if !d.Enrolled {
			continue
		}
		seen := map[string]bool{}
		for _, running := range append(mayRun(d), d.Target) {
			for _, stage := range []program.Stage{program.DNAT, program.SNAT} {
				if running != nil && len(running.Tables[stage].Rules) > 0 && !seen[running.Tables[stage].Hash()] {
					seen[running.Tables[stage].Hash()] = true
					all = append(all, remember(p.nats, [2]string{running.Tables[stage].Hash(), d.own().String()}, func() []reach.Translation {
						return p.Translations(running.Tables[stage], d.own())
					})...)
				}
			}
		}
	}
	return all
}

// of returns the flows that one device must not open yet.
func (p *pending) of(name string) flowset.Set {
	flows := p.Or(p.twice, p.Minus(p.once, p.closing[name]))
	for _, m := range p.moves {
		flows = p.Or(flows, m.flows)
	}
	return flows
}

// blockers names the devices whose confirmation some held flows wait for, the holder perhaps among them.
// Holders that wait for the same devices share a list, or a fleet's lists would grow with its square.
func (p *pending) blockers(holder string, held flowset.Set) []string {
	var lists [][]string
	var key []byte
	pick := func(i int, names []string) { lists, key = append(lists, names), binary.AppendUvarint(key, uint64(i)) }
	if p.Overlap(held, p.Or(p.twice, p.Minus(p.once, p.closing[holder]))) {
		if len(p.parts) > crowd { // They are too many to try for every holder, so all are named.
			pick(0, p.behind)
		} else {
			for i, part := range p.parts {
				if p.Overlap(part, held) {
					pick(i, p.closers[part])
				}
			}
		}
	}
	closers := len(lists)
	for i, m := range p.moves {
		if p.Overlap(m.flows, held) {
			pick(len(p.parts)+i, m.awaiting)
		}
	}
	names := remember(p.lists, string(key), func() []string { return slices.Compact(slices.Sorted(slices.Values(slices.Concat(lists...)))) })
	inMove := slices.ContainsFunc(lists[closers:], func(list []string) bool { _, found := slices.BinarySearch(list, holder); return found })
	if i, found := slices.BinarySearch(names, holder); found && !inMove && len(names) <= crowd {
		return slices.Concat(names[:i], names[i+1:])
	}
	return names
}
