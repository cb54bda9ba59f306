package nft

import (
	"slices"

	"golang.org/x/sys/unix"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// path is one of the ways through a device.
type path struct {
	name           string
	hook           uint32
	srcOwn, dstOwn bool
	// contained says that a container stands in for the device's own end.
	contained bool
}

// What leaves a container is judged last of all, since only then has it the machine's address.
var paths = []path{
	{"input", unix.NF_INET_LOCAL_IN, false, true, false},
	{"forward", unix.NF_INET_FORWARD, false, false, false},
	{"output", unix.NF_INET_LOCAL_OUT, true, false, false},
	{"to-containers", unix.NF_INET_FORWARD, false, true, true},
	{"from-containers", unix.NF_INET_POST_ROUTING, true, false, true},
}

func pathsOf(builtins program.Builtins) []path {
	return slices.DeleteFunc(slices.Clone(paths), func(p path) bool { return p.contained && builtins.Bridges == nil })
}

// view tells apart the paths that cannot share a table's chains.
func (p path) view() string {
	if p.contained {
		return "-" + p.name
	}
	return ""
}

func onBridge(builtins program.Builtins, e end) (match [][]stmt) {
	for _, bridge := range builtins.Bridges {
		alternative := []stmt{e.on(bridge.Pattern)}
		for _, exception := range bridge.Except {
			alternative = append(alternative, e.named(exception, true))
		}
		match = append(match, alternative)
	}
	return match
}

// leaveBridges returns rules that take the flows with a container at one of some ends out of a base chain.
func leaveBridges(builtins program.Builtins, ends ...end) (rules []rule) {
	for _, e := range ends {
		rules = append(rules, each("containers", onBridge(builtins, e), accept.stmt())...)
	}
	return rules
}

// hooks is a family of base chains, one for each path.
type hooks struct {
	prefix           string
	priority, policy int32
	// unpublished is the fate of what goes to a container without a runtime having translated it.
	unpublished verdict
}

// hook adds a base chain that hands a path's new flows to some rules, less those that built-ins pass.
func (b *builder) hook(h hooks, p path, builtins program.Builtins, first, rules []rule) {
	at := base{"filter", p.hook, h.priority, h.policy}
	if p.hook == unix.NF_INET_POST_ROUTING {
		at.priority += snatPriority + gatePriority
	}
	first = append(first, newRule("", isKnown, accept.stmt()))
	far, _ := farEnd(p.srcOwn)
	passed := b.on(p).builtins(builtins, p)
	switch {
	case p.contained:
		near, _ := farEnd(p.dstOwn)
		if p.dstOwn {
			// An untracked packet has no status, and would not meet the second condition.
			passed = append([]rule{newRule("", isUntracked, h.unpublished.stmt()), newRule("not published", untranslated, count, h.unpublished.stmt())}, passed...)
		}
		judged := b.addChain(h.prefix+p.name+"-judged", base{}, append(passed, rules...)...)
		rules = slices.Concat(leaveBridges(builtins, far), each("", onBridge(builtins, near), judged.stmt()), []rule{newRule("", accept.stmt())})
	case p.srcOwn || p.dstOwn:
		rules = slices.Concat(leaveBridges(builtins, far), passed, rules)
	default:
		rules = slices.Concat(leaveBridges(builtins, source, dest), passed, rules)
	}
	b.addChain(h.prefix+p.name, at, append(first, rules...)...)
}

// builtins returns the rules that pass a path's new flows ahead of the filter and of its gates.
func (b *builder) builtins(builtins program.Builtins, path path) (rules []rule) {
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
