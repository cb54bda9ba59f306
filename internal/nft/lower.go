package nft

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/addrset"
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
	snatPriority     = 100
)

const (
	policyDrop   = 0
	policyAccept = 1
)

// path is one of the three ways through a device.
type path struct {
	name           string
	hook           uint32
	srcOwn, dstOwn bool
}

var paths = []path{
	{"input", unix.NF_INET_LOCAL_IN, false, true},
	{"forward", unix.NF_INET_FORWARD, false, false},
	{"output", unix.NF_INET_LOCAL_OUT, true, false},
}

// Lower returns the ruleset that runs a program. Its live groups are empty: see WithMembers.
func Lower(p *program.Program) *Ruleset {
	b := &builder{newRuleset(), map[string]string{}}
	b.lowerFilter(p)
	b.lowerNAT(p)
	b.lowerGates(p)
	b.lowerMSS(p.Builtins.Clamps)
	return b.Ruleset
}

// Tracking returns a ruleset that filters nothing, but has the kernel track connections.
func Tracking() *Ruleset {
	b := &builder{Ruleset: newRuleset()}
	b.addChain("tracking", base{"filter", unix.NF_INET_FORWARD, filterPriority, policyAccept}, newRule("", isKnown, accept.stmt()))
	return b.Ruleset
}

func (b *builder) newTable(name string, t *program.Table, plainly func(packet.Action) verdict) *tableBuilder {
	return &tableBuilder{
		builder: b, name: name, table: t, index: program.NewIndex(t), plainly: plainly,
		finish: func(c program.Case) []stmt { return []stmt{plainly(c.Action).stmt()} },
		pairs:  map[[2]string]verdict{}, froms: map[string]verdict{},
	}
}

func (b *builder) lowerFilter(p *program.Program) {
	t := b.newTable("filter", p.Tables[program.Filter], b.filterVerdict)
	t.finish = func(c program.Case) []stmt { return []stmt{count, b.ruleVerdict(c.Rule).stmt()} }
	for _, path := range paths {
		rules := []rule{newRule("cut by a change of policy", isCut, count, drop.stmt())}
		if route := t.route(path.srcOwn, path.dstOwn); route == accept {
			rules = append(rules, newRule("not filtered", accept.stmt()))
		} else {
			rules = append(rules, b.builtins(p.Builtins, path)...)
			rules = append(rules, newRule("invalid", isInvalid, count, drop.stmt()), newRule("", route.stmt()))
		}
		b.addChain(path.name, base{"filter", path.hook, filterPriority, policyDrop}, rules...)
	}
}

// builtins returns the rules that pass traffic ahead of the filter and of its gates.
func (b *builder) builtins(builtins program.Builtins, path path) []rule {
	rules := []rule{newRule("", isKnown, accept.stmt())}
	if path.srcOwn || path.dstOwn {
		far, _ := farEnd(path.srcOwn)
		rules = append(rules, newRule("", far.loopback(), accept.stmt()))
		rules = append(rules, each("link control", b.matchBoxes(packet.LinkControl), accept.stmt())...)
	}
	rules = append(rules, b.toServer(builtins)...)
	if !path.srcOwn && !path.dstOwn {
		// An agent's connection may be older than this device's tracking, and on it the server speaks first.
		boxes := serverBoxes(builtins)
		for i := range boxes {
			box := &boxes[i]
			box.Src, box.SrcPorts, box.Dst, box.DstPorts = box.Dst, box.DstPorts, box.Src, nil
		}
		rules = append(rules, each("from the server", b.matchBoxes(boxes), lacksSYN, accept.stmt())...)
	}
	return rules
}

// farEnd returns the end that is not the device's own, of a flow that has one of each.
func farEnd(srcOwn bool) (end, packet.Direction) {
	if srcOwn {
		return dest, packet.Outbound
	}
	return source, packet.Inbound
}

func (b *builder) toServer(builtins program.Builtins) []rule {
	return each("to the server", b.matchBoxes(serverBoxes(builtins)), accept.stmt())
}

func serverBoxes(builtins program.Builtins) (boxes []packet.Box) {
	for _, server := range builtins.Server {
		box := packet.Everything(packet.FamilyOf(server.Addr()))
		box.Protos, box.DstPorts = packet.Ranges{packet.One(uint16(packet.TCP))}, packet.Ranges{packet.One(server.Port())}
		box.Dst = addrset.OfAddrs(server.Addr())
		boxes = append(boxes, box)
	}
	return boxes
}

func (b *builder) filterVerdict(a packet.Action) verdict {
	switch a.Verb {
	case packet.Accept:
		return accept
	case packet.Reject:
		return b.sharedChain("refuse", func() []rule {
			return []rule{
				// It may belong to a permitted connection that was open before tracking began, and a reset would end that.
				newRule("no answer to a stray segment", lacksSYN, drop.stmt()),
				newRule("", isProto(packet.TCP), resetTCP),
				newRule("", unreachable),
			}
		})
	default:
		return drop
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
	return b.sharedChain("rule/"+r.ID, func() (rules []rule) {
		if r.Log {
			prefix := plain(fmt.Sprintf("sluice %s %s", r.Action, r.Comment), 100) + ": "
			rules = append(rules, newRule("", underLimit(logLimit), logAs(prefix), count))
		}
		switch {
		case r.Limit == nil:
			return append(rules, newRule("", b.filterVerdict(r.Action).stmt()))
		case !r.Limit.PerSource:
			rules = append(rules, newRule("", underLimit(*r.Limit), accept.stmt()))
		default:
			for _, f := range packet.Families {
				sources := b.sharedSet(fmt.Sprintf("limit_%s_v%d", r.ID, f), func() *set {
					return &set{key: addrKey(f), flags: unix.NFT_SET_EVAL | unix.NFT_SET_TIMEOUT}
				})
				rules = append(rules, newRule("", implied(isFamily(f)), sourceUnderLimit(f, sources, *r.Limit), accept.stmt()))
			}
		}
		return append(rules, newRule("over the limit", count, drop.stmt()))
	})
}

func (b *builder) lowerNAT(p *program.Program) {
	table := func(stage program.Stage) *tableBuilder {
		t := b.newTable(stage.String(), p.Tables[stage], func(packet.Action) verdict { return accept })
		t.finish = func(c program.Case) []stmt { return []stmt{count, translate(c.Action)} }
		return t
	}
	if t := table(program.DNAT); len(t.table.Rules) > 0 {
		b.addChain("prerouting", base{"nat", unix.NF_INET_PRE_ROUTING, dnatPriority, policyAccept},
			newRule("", source.loopback(), accept.stmt()),
			newRule("", addressedToOwn(true), t.route(false, true).stmt()),
			newRule("", t.route(false, false).stmt()))
	}
	if t := table(program.SNAT); len(t.table.Rules) > 0 {
		b.addChain("postrouting", base{"nat", unix.NF_INET_POST_ROUTING, snatPriority, policyAccept},
			newRule("", dest.loopback(), accept.stmt()),
			newRule("", sentByOwn, t.route(true, false).stmt()),
			newRule("", t.route(false, false).stmt()))
	}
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
