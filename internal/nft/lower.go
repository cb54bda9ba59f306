package nft

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/packet"
	"sluice/internal/program"
)

// Priorities of the base chains. Gates on DNAT see a flow just before it is translated; the other
// gates see it once the filter has accepted it.
const (
	manglePriority   = -150
	dnatGatePriority = -110
	dnatPriority     = -100
	filterPriority   = 0
	gatePriority     = 10
	trialPriority    = 30
	snatPriority     = 100
)

const (
	policyDrop   = 0
	policyAccept = 1
)

// Lower returns the ruleset that runs a program. Its live groups are empty: see WithMembers.
func Lower(p *program.Program) *Ruleset { return newBuilder().lower(p) }

func (b *builder) lower(p *program.Program) *Ruleset {
	b.bridges = p.Builtins.Bridges
	b.lowerFilter(p)
	b.lowerTrial(p)
	b.lowerNAT(p)
	b.lowerGates(p)
	b.lowerMSS(p.Builtins.Clamps)
	return b.Ruleset
}

// Tracking returns a ruleset that filters nothing, but has the kernel track connections.
func Tracking() *Ruleset {
	b := newBuilder()
	b.addChain("tracking", base{"filter", unix.NF_INET_FORWARD, filterPriority, policyAccept}, newRule("", isKnown, accept.stmt()))
	return b.Ruleset
}

func (b *builder) newTable(name string, t *program.Table, plainly func(packet.Action) verdict) *tableBuilder {
	return &tableBuilder{
		builder: b, name: name, table: t, index: program.NewIndex(t), plainly: plainly,
		finish: func(c program.Case) []stmt { return []stmt{plainly(c.Action).stmt()} },
		decide: func(c program.Case, _ packet.Proto) verdict { return plainly(c.Action) },
		pairs:  map[[2]string]verdict{}, froms: map[string]verdict{},
	}
}

func (b *builder) lowerFilter(p *program.Program) {
	filter := p.Tables[program.Filter]
	route := b.router("filter", filter)
	h, invalid := hooks{"", filterPriority, policyDrop, accept}, []rule(nil)
	if !filter.Adopted {
		h.unpublished, invalid = b.logged(Dropped), []rule{newRule("invalid", isInvalid, count, b.logged(Invalid).stmt())}
	}
	for _, path := range pathsOf(p.Builtins) {
		var first []rule
		if !path.contained {
			first = []rule{newRule("cut by a change of policy", isCut, count, b.logged(Cut).stmt())}
		}
		switch way := route(path); {
		case way != accept || path.contained && path.dstOwn && !filter.Adopted:
			b.hook(h, path, p.Builtins, first, append(invalid, newRule("", way.stmt())))
		case !path.contained:
			b.addChain(path.name, base{"filter", path.hook, filterPriority, policyDrop}, append(first, newRule("not filtered", accept.stmt()))...)
		}
	}
}

// lowerTrial has an adopted device count what enforcing would stop. Its chains come after the found
// firewall's, so that they only see what really passes.
func (b *builder) lowerTrial(p *program.Program) {
	filter := p.Tables[program.Filter]
	if !filter.Adopted {
		return
	}
	trial := *b
	trial.manner = notAtAll
	route, wouldDrop := trial.router("would", filter.Enforcing()), trial.filterVerdict(packet.Deny)
	for _, path := range pathsOf(p.Builtins) {
		view, way := trial.on(path), route(path)
		if way == accept && !path.contained {
			continue
		}
		rules := []rule{newRule("invalid", isInvalid, count, accept.stmt())}
		if path.dstOwn {
			rules = append(rules, each("judged already", view.matchBoxes(filter.Enforced), accept.stmt())...)
		}
		b.hook(hooks{"would-", trialPriority, policyAccept, wouldDrop}, path, p.Builtins, nil, append(rules, newRule("", way.stmt())))
	}
}

// router returns the way into a filter table for each path.
func (b *builder) router(name string, table *program.Table) func(path) verdict {
	tables := map[string]*tableBuilder{}
	return func(p path) verdict {
		if view := b.on(p); tables[p.view()] == nil {
			t := view.newTable(name+p.view(), table, view.filterVerdict)
			t.finish = func(c program.Case) []stmt { return []stmt{countAs(c.ID), view.ruleVerdict(c.Rule).stmt()} }
			t.decide = func(c program.Case, _ packet.Proto) verdict { return view.ruleVerdict(c.Rule) }
			t.counts, tables[p.view()] = true, t
		}
		return tables[p.view()].route(p.srcOwn, p.dstOwn)
	}
}

func (b *builder) filterVerdict(a packet.Action) verdict {
	switch {
	case !a.Refuses():
		return accept
	case b.manner == notAtAll:
		return b.sharedChain("would-drop", func() []rule {
			return []rule{WouldDrop.rule(), newRule("enforcing would stop this", countAs(WouldDropCounter), accept.stmt())}
		})
	case a.Verb == packet.Reject && b.manner == outright:
		return b.sharedChain("refuse", func() []rule {
			return []rule{
				Rejected.rule(),
				// It may belong to a permitted connection that was open before tracking began, and a reset would end that.
				newRule("no answer to a stray segment", lacksSYN, drop.stmt()),
				newRule("", isProto(packet.TCP), resetTCP),
				newRule("", unreachable),
			}
		})
	default:
		return b.logged(Dropped)
	}
}

// logLimit keeps a flood from filling the kernel's log.
var logLimit = packet.Limit{Count: 10, Period: time.Second, Burst: 20}

// limitedSources is how many sources a limit keeps track of at once, in each family.
const limitedSources = 65535

// ruleVerdict gives a rule that logs or limits a chain of its own, so that all its copies share one bucket.
func (b *builder) ruleVerdict(r *program.Rule) verdict {
	if !r.Log && r.Limit == nil {
		return b.filterVerdict(r.Action)
	}
	name := "rule/" + r.ID
	if b.manner == notAtAll || r.Action.Verb == packet.Reject {
		name += string(b.manner)
	}
	return b.sharedChain(name, func() (rules []rule) {
		end := b.filterVerdict(r.Action)
		if r.Log && end == accept {
			end = b.logged(Accepted)
		}
		if r.Log {
			prefix := plain(fmt.Sprintf("sluice %s %s", r.Action, r.Comment), 100) + ": "
			rules = append(rules, newRule("", underLimit(logLimit), logAs(prefix), count))
		}
		switch {
		case r.Limit == nil:
			return append(rules, newRule("", end.stmt()))
		case !r.Limit.PerSource:
			rules = append(rules, newRule("", underLimit(*r.Limit), end.stmt()))
		default:
			for _, f := range packet.Families {
				sources := b.sharedSet(fmt.Sprintf("limit_%s_v%d", r.ID, f), func() *set {
					return &set{key: addrKey(f), flags: unix.NFT_SET_EVAL | unix.NFT_SET_TIMEOUT}
				})
				rules = append(rules, newRule("", implied(isFamily(f)), sourceUnderLimit(f, sources, *r.Limit), end.stmt()))
			}
		}
		if b.manner == notAtAll {
			return append(rules, newRule("over the limit", count, b.filterVerdict(packet.Deny).stmt()))
		}
		return append(rules, newRule("over the limit", count, b.logged(OverLimit).stmt()))
	})
}

func (b *builder) lowerNAT(p *program.Program) {
	table := func(stage program.Stage) *tableBuilder {
		t := b.newTable(stage.String(), p.Tables[stage], func(packet.Action) verdict { return accept })
		t.finish = func(c program.Case) []stmt { return []stmt{countAs(c.ID), translate(c.Action)} }
		t.decide, t.counts = b.translation, true
		return t
	}
	if t := table(program.DNAT); len(t.table.Rules) > 0 {
		b.addChain("prerouting", base{"nat", unix.NF_INET_PRE_ROUTING, dnatPriority, policyAccept}, append(leaveBridges(p.Builtins, source),
			newRule("", source.loopback(), accept.stmt()),
			newRule("", addressedToOwn(true), t.route(false, true).stmt()),
			newRule("", t.route(false, false).stmt()))...)
	}
	if t := table(program.SNAT); len(t.table.Rules) > 0 {
		b.addChain("postrouting", base{"nat", unix.NF_INET_POST_ROUTING, snatPriority, policyAccept}, append(leaveBridges(p.Builtins, source, dest),
			newRule("", dest.loopback(), accept.stmt()),
			newRule("", sentByOwn, t.route(true, false).stmt()),
			newRule("", t.route(false, false).stmt()))...)
	}
}

// translation returns the way to a chain that translates as a case does, since a map can only give verdicts.
func (b *builder) translation(c program.Case, proto packet.Proto) verdict {
	var known []stmt // The map has settled these, but nft wants them in the same rule.
	if c.Action.To.IsValid() {
		known = append(known, isFamily(packet.FamilyOf(c.Action.To.Addr())))
	}
	if c.Action.Port != 0 {
		known = append(known, isProto(proto))
	}
	only := newRule("", append(known, translate(c.Action))...)
	return b.sharedChain("translate/"+only.key, func() []rule { return []rule{only} })
}

func (b *builder) lowerMSS(clamps []program.Clamp) {
	var leaving, arriving []rule
	for _, iface := range clamps {
		for _, e := range []end{source, dest} {
			leaving = append(leaving, newRule("", e.on(iface.Pattern), hasSYN, clampMSS(iface.MSS)))
		}
		if iface.MSS != 0 { // The device's own TCP follows the route already.
			arriving = append(arriving, newRule("", source.on(iface.Pattern), hasSYN, clampMSS(iface.MSS)))
		}
	}
	if leaving != nil {
		b.addChain("mss-leaving", base{"filter", unix.NF_INET_POST_ROUTING, manglePriority, policyAccept}, leaving...)
	}
	if arriving != nil {
		b.addChain("mss-arriving", base{"filter", unix.NF_INET_LOCAL_IN, manglePriority, policyAccept}, arriving...)
	}
}
