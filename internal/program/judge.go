package program

import (
	"net/netip"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// Members gives the addresses of live groups by name. A group that it lacks is empty.
type Members map[string]addrset.Set

// Judge works out what a program does with single flows. It is not safe for concurrent use.
type Judge struct {
	program *Program
	members Members
	indexes map[*Table]*Index
	cases   map[pair]*shortlist
}

type pair struct {
	table    *Table
	src, dst *Class
}

// NewJudge returns a judge for a program with the given live members.
func NewJudge(p *Program, members Members) *Judge {
	return &Judge{p, members, map[*Table]*Index{}, map[pair]*shortlist{}}
}

// Passage is what a device does with one arriving flow.
type Passage struct {
	// Judged is the flow after DNAT, as the filter sees it.
	Judged              packet.Flow
	DNAT, Verdict, SNAT packet.Action
	// Held says that a gate gave the verdict.
	Held bool
}

// Passes reports whether the flow gets through.
func (p Passage) Passes() bool { return p.Verdict == packet.Pass }

// Follow takes a flow through all stages. Its Out is where it would go untranslated; route gives the
// flow that the filter sees once a DNAT action has been applied.
//
// A flow that a runtime translates into a container is to be given as one to the device, as the client
// asked for it. One that leaves a container is to be given with the source address that it leaves with.
func (j *Judge) Follow(arriving packet.Flow, route func(packet.Flow, packet.Action) packet.Flow) Passage {
	p := Passage{Judged: arriving, DNAT: packet.Pass, SNAT: packet.Pass}
	isBridge := j.program.Builtins.IsBridge
	contained := isBridge(arriving.In)
	if contained {
		arriving.In, p.Judged.In = "", ""
	}
	if arriving.In != "" {
		if p.DNAT = j.Decide(j.program.Tables[DNAT], arriving); p.DNAT != packet.Pass {
			p.Judged = route(arriving, p.DNAT)
		}
	}
	entering := isBridge(p.Judged.Out)
	if entering && (arriving.In == "" || p.DNAT != packet.Pass) {
		p.Judged, entering = packet.Flow{Header: arriving.Header, In: arriving.In}, false
	}
	translated := p.Judged.Out != "" && !contained && !entering
	if translated {
		p.SNAT = j.Decide(j.program.Tables[SNAT], p.Judged)
	}
	builtin := j.program.Builtins.Pass(p.Judged)
	switch filter := j.program.Tables[Filter]; {
	case entering && !filter.Adopted:
		p.Verdict = packet.Deny
	case entering, builtin:
		p.Verdict = packet.Pass
	default:
		p.Verdict = j.Decide(filter, p.Judged)
	}

	hold := func(stage Stage, f packet.Flow, outcome packet.Action) {
		if stop := j.gate(stage, f, outcome); p.Passes() && stop.Refuses() {
			p.Verdict, p.Held = stop, true
		}
	}
	if arriving.In != "" && !j.program.Builtins.ToServer(arriving.Header) {
		hold(DNAT, arriving, p.DNAT)
	}
	if !builtin && !entering {
		hold(Filter, p.Judged, packet.Pass)
		if translated {
			hold(SNAT, p.Judged, p.SNAT)
		}
	}
	if contained && p.Verdict.Refuses() {
		p.Verdict = packet.Deny // It is judged on its way out, where the kernel can no longer answer it.
	}
	return p
}

// gate returns how the stage's gates stop a flow that has the given outcome, or Pass.
func (j *Judge) gate(stage Stage, f packet.Flow, outcome packet.Action) packet.Action {
	for _, g := range j.program.Gates {
		if g.Stage != stage || g.Outcome != outcome || !packet.AnyContains(g.Guard, f.Header) {
			continue
		}
		if was := j.Decide(g.Was, f); was.Refuses() {
			return was
		} else if was != outcome {
			return packet.Deny
		}
	}
	return packet.Pass
}

// ToServer reports whether a header opens a connection to the server.
func (b Builtins) ToServer(h packet.Header) bool {
	return h.Proto == packet.TCP && slices.Contains(b.Server, netip.AddrPortFrom(h.Dst, h.DstPort))
}

// Pass reports whether a flow passes ahead of the filter.
func (b Builtins) Pass(f packet.Flow) bool {
	if f.In == "" && f.Out == "" || b.ToServer(f.Header) {
		return true
	}
	_, _, local := f.LocalEnd()
	return local && packet.AnyContains(packet.LinkControl, f.Header)
}

// Decide returns the action that one table gives a flow.
func (j *Judge) Decide(t *Table, f packet.Flow) packet.Action {
	action, _ := j.DecideBy(t, f)
	return action
}

// DecideBy is Decide with the rule that gives the action, or nil if none does.
func (j *Judge) DecideBy(t *Table, f packet.Flow) (packet.Action, *Rule) {
	return j.firstMatch(t, f, func(_ Case, _ bool, group string, a netip.Addr) bool { return j.members[group].Contains(a) })
}

// MayAccept reports whether the filter accepts a flow when every live group is taken in its favour.
// A refusing rule for which isNew is true goes by the real members all the same.
func (j *Judge) MayAccept(f packet.Flow, isNew func(*Rule) bool) bool {
	favour := func(c Case, excluding bool, group string, a netip.Addr) bool {
		if c.Action.Refuses() && isNew(c.Rule) {
			return j.members[group].Contains(a)
		}
		return c.Action.Refuses() == excluding
	}
	action, _ := j.firstMatch(j.program.Tables[Filter], f, favour)
	return action == packet.Pass
}

func (j *Judge) firstMatch(t *Table, f packet.Flow, isMember func(c Case, excluding bool, group string, a netip.Addr) bool) (packet.Action, *Rule) {
	if t.Spares(f) {
		return packet.Pass, nil
	}
	if t.Forwarded.Verb != "" && f.In != "" && f.Out != "" {
		return t.Forwarded, nil
	}
	if packet.AnyContains(t.Allowed(f.In, f.Out), f.Header) {
		return packet.Pass, nil
	}
	first := j.between(t, f).first(f.Header, func(c Case) bool {
		within := func(terms []Term, excluding bool, a netip.Addr) bool {
			return slices.ContainsFunc(terms, func(term Term) bool {
				return term.Addrs.Contains(a) || t.Static[term.Static].Contains(a) || term.Live != "" && isMember(c, excluding, term.Live, a)
			})
		}
		admits := func(n Narrowing, a netip.Addr) bool {
			return (n.Any == nil || within(n.Any, false, a)) && !within(n.Not, true, a)
		}
		return c.Traffic.Matches(f.Header) && admits(c.Src, f.Src) && admits(c.Dst, f.Dst)
	})
	if first == nil {
		return t.Default, nil
	}
	return first.Action, first.Rule
}

func (j *Judge) between(t *Table, f packet.Flow) *shortlist {
	key := pair{t, t.Source.Classify(f.In, f.Src), t.Dest.Classify(f.Out, f.Dst)}
	if key.src == nil || key.dst == nil {
		return new(shortlist)
	}
	cases, ok := j.cases[key]
	if !ok {
		if j.indexes[t] == nil {
			j.indexes[t] = NewIndex(t)
		}
		cases = newShortlist(j.indexes[t].Cases(*key.src, *key.dst))
		j.cases[key] = cases
	}
	return cases
}
