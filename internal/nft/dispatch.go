package nft

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"sluice/internal/packet"
	"sluice/internal/program"
)

// tableBuilder lowers one table: maps lead from interface and address to the chain of a pair of classes.
type tableBuilder struct {
	*builder
	name  string
	table *program.Table
	index *program.Index
	// finish gives the end of a rule, and plainly the verdict for an action that needs no more than one.
	finish  func(program.Case) []stmt
	plainly func(packet.Action) verdict
	// decide gives the verdict that stands for finish in a map, where the element counts if counts is set.
	decide func(program.Case, packet.Proto) verdict
	counts bool

	pairs map[[2]string]verdict
	froms map[string]verdict
	// zoned comes back only for a destination that is in some zone.
	zoned verdict
}

// anyClass is the class of ends that only "all" covers. Every other class has at least its rules.
var anyClass = program.Class{}

// route returns the way into the table for flows whose ends are or are not the device's own.
func (t *tableBuilder) route(srcOwn, dstOwn bool) verdict {
	switch {
	case !t.table.Adopted:
		return t.enforce(srcOwn, dstOwn)
	case !dstOwn || t.table.Enforced == nil:
		return t.plainly(packet.Pass)
	}
	rules := each("a module's port", t.matchBoxes(t.table.Enforced), t.enforce(srcOwn, dstOwn).stmt())
	return t.addChain(t.name+"-adopted", base{}, append(rules, newRule("", t.plainly(packet.Pass).stmt()))...)
}

func (t *tableBuilder) enforce(srcOwn, dstOwn bool) verdict {
	if !srcOwn && !dstOwn && t.table.Forwarded.Verb != "" {
		return t.plainly(t.table.Forwarded)
	}
	name := t.name + "-" + map[[2]bool]string{{false, true}: "in", {false, false}: "through", {true, false}: "out"}[[2]bool{srcOwn, dstOwn}]
	fallback := t.plainly(t.table.Default)
	from := func(src program.Class) verdict { return t.from(src, dstOwn) }
	start := t.dispatch(name, source, t.table.Source, srcOwn, from, fallback)
	var first []rule
	if far, dir := farEnd(srcOwn); srcOwn || dstOwn {
		for _, a := range t.table.Allow {
			first = append(first, each(string(a.Kind), product(just(far.on(a.Pattern)), t.matchBoxes(a.Kind.Boxes(dir))), t.plainly(packet.Pass).stmt())...)
		}
	}
	if start != fallback && !dstOwn && t.sparse() {
		if t.zoned == (verdict{}) {
			t.zoned = t.dispatch(t.name+"-zoned", dest, t.table.Dest, false, func(program.Class) verdict { return back }, fallback)
		}
		if t.zoned != back {
			first = append(first, newRule("the destination must be in a zone", t.zoned.call().stmt()))
		}
	}
	if first == nil {
		return start
	}
	return t.addChain(name+"/start", base{}, append(first, newRule("", start.stmt()))...)
}

// sparse reports whether a source's maps may list only the destinations that it has rules of its own
// for. That takes a check beforehand that the destination has a zone at all, which cannot return twice.
func (t *tableBuilder) sparse() bool { return t.plainly(t.table.Default) != back }

// from returns the way on for flows from one class.
func (t *tableBuilder) from(src program.Class, dstOwn bool) verdict {
	name := t.name + map[bool]string{true: "-in-from/", false: "-from/"}[dstOwn] + src.Name()
	v, known := t.froms[name]
	if known {
		return v
	}
	classes := t.table.Dest.Own
	if !dstOwn {
		classes = []program.Class{anyClass}
		for _, link := range t.table.Dest.Links {
			classes = append(classes, link.Classes...)
		}
	}
	to := func(dst program.Class) verdict { return t.pair(src, dst) }
	fallback := t.plainly(t.table.Default)
	if t.sparse() && !dstOwn && slices.ContainsFunc(classes[1:], func(dst program.Class) bool { return to(dst) == to(anyClass) }) {
		fallback = to(anyClass)
	}
	if len(src.Zones) > 0 && !slices.ContainsFunc(classes, func(dst program.Class) bool { return to(dst) != t.pair(anyClass, dst) }) {
		v = t.from(anyClass, dstOwn)
	} else {
		v = t.dispatch(name, t.to, t.table.Dest, dstOwn, to, fallback)
	}
	t.froms[name] = v
	return v
}

// dispatch returns a verdict that sends each class of one end to its target, and everything else to the fallback.
func (t *tableBuilder) dispatch(name string, e end, c program.Classifier, own bool, target func(program.Class) verdict, fallback verdict) verdict {
	if own {
		return t.byAddress(name, e, c.Own, target, fallback)
	}
	// Going from the least specific pattern up, a link is only listed if it would otherwise go wrong.
	var exact []element
	var wild []rule
	var wider []program.Link
	targets := map[packet.Pattern]verdict{}
	for _, link := range slices.Backward(c.Links) {
		// A gate's table may have bound the pattern, and then needs it for the bridge's exceptions.
		if link.Bridge && slices.ContainsFunc(t.bridges, func(b program.Bridge) bool { return b.Pattern == link.Pattern }) {
			continue // Its flows never come here.
		}
		prefix, isWild := link.Pattern.Prefix()
		otherwise := fallback
		if i := slices.IndexFunc(wider, func(l program.Link) bool { return l.Pattern.Matches(string(link.Pattern)) }); i >= 0 {
			otherwise = targets[wider[i].Pattern]
		}
		where := map[bool]string{false: "/on/", true: "/like/"}[isWild] + prefix
		if link.Pattern == packet.AnyInterface {
			where = "/elsewhere"
		}
		v := t.byAddress(name+where, e, link.Classes, target, fallback)
		if targets[link.Pattern] = v; isWild {
			wider = slices.Insert(wider, 0, link)
		}
		switch {
		case v == otherwise || link.Pattern == packet.AnyInterface:
		case isWild:
			wild = slices.Insert(wild, 0, newRule("", e.on(link.Pattern), v.stmt()))
		default:
			el := element{verdict: v}
			copy(el.first[:], prefix)
			el.last = el.first
			exact = append(exact, el)
		}
	}
	if v, ok := targets[packet.AnyInterface]; ok {
		fallback = v
	}
	if exact != nil {
		slices.SortFunc(exact, byFirst)
		byName := t.sharedSet(name+"/interfaces", func() *set { return &set{key: ifnameKey, flags: unix.NFT_SET_MAP, contents: contents{elements: exact}} })
		wild = slices.Insert(wild, 0, newRule("", e.iface().dispatch(byName)))
	}
	if wild == nil {
		return fallback
	}
	return t.addChain(name, base{}, append(wild, newRule("", fallback.stmt()))...)
}

func (t *tableBuilder) byAddress(name string, e end, classes []program.Class, target func(program.Class) verdict, fallback verdict) verdict {
	var rules []rule
	var maps [len(packet.Families)][]element
	uniform := true
	for i, f := range packet.Families {
		for _, class := range classes {
			if addrs := f.Part(class.Addrs); !addrs.IsZero() && target(class) != fallback {
				maps[i] = append(maps[i], addrElements(addrs, target(class))...)
			}
		}
		maps[i] = joinAdjacent(maps[i], addrKey(f))
		whole := len(maps[i]) == 1 && maps[i][0].addrs(addrKey(f)).From().IsUnspecified() && !maps[i][0].addrs(addrKey(f)).To().Next().IsValid()
		uniform = uniform && whole && maps[i][0].verdict == maps[0][0].verdict
	}
	switch {
	case uniform:
		return maps[0][0].verdict
	case maps[0] == nil && maps[1] == nil:
		return fallback
	}
	for i, f := range packet.Families {
		byAddr := t.sharedSet(fmt.Sprintf("%s/v%d", name, f), func() *set {
			return &set{key: addrKey(f), flags: unix.NFT_SET_MAP | unix.NFT_SET_INTERVAL, contents: contents{elements: maps[i]}}
		})
		rules = append(rules, newRule("", e.needs(isFamily(f)), e.address(f).dispatch(byAddr)))
	}
	return t.addChain(name, base{}, append(rules, newRule("", fallback.stmt()))...)
}

// joinAdjacent sorts a map's elements, and merges neighbours that have the same verdict.
func joinAdjacent(elements []element, key keyType) (out []element) {
	slices.SortFunc(elements, byFirst)
	for _, e := range elements {
		if n := len(out) - 1; n >= 0 && out[n].verdict == e.verdict && out[n].addrs(key).To().Next() == e.addrs(key).From() {
			out[n].last = e.last
		} else {
			out = append(out, e)
		}
	}
	return out
}

// pair returns the way to the rules between two classes.
//
// The rules that a pair shares with a more general one at the end of its list, such as the policies
// for "all", stay in that pair's chain. So they exist once, however many zones there are.
func (t *tableBuilder) pair(src, dst program.Class) verdict {
	key := [2]string{src.Name(), dst.Name()}
	v, known := t.pairs[key]
	if known {
		return v
	}
	cases := t.index.Cases(src, dst)
	own, rest := len(cases), [2]program.Class{}
	for _, general := range [][2]program.Class{{anyClass, anyClass}, {src, anyClass}, {anyClass, dst}} {
		if [2]string{general[0].Name(), general[1].Name()} != key {
			if n := ownCases(cases, t.index.Cases(general[0], general[1])); n < own {
				own, rest = n, general
			}
		}
	}
	if v = t.plainly(t.table.Default); own < len(cases) {
		v = t.pair(rest[0], rest[1])
	}
	if own > 0 {
		name := t.name + "/" + key[0] + "/" + key[1]
		rules := t.list(name, cases[:own])
		if !cases[own-1].Unconditional() {
			rules = append(rules, newRule("", v.stmt()))
		}
		v = t.addChain(name, base{}, rules...)
	}
	t.pairs[key] = v
	return v
}

// ownCases returns how many of a list's cases must be tried before going on with another list.
// The other list may begin with cases that have been tried already, since they will fail again.
func ownCases(cases, other []program.Case) int {
	same := func(a, b program.Case) bool { return a.Index == b.Index && a.Key() == b.Key() }
	n, m := len(cases), len(other)
	for n > 0 && m > 0 && same(cases[n-1], other[m-1]) {
		n, m = n-1, m-1
	}
	tried := 0
	for _, c := range cases[:n] {
		if tried < m && same(c, other[tried]) {
			tried++
		}
	}
	if tried < m {
		return len(cases)
	}
	return n
}
