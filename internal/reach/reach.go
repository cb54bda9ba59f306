// Package reach computes which flows a program's tables give which outcome, and how two tables differ.
//
// One diagram for a whole device would be far too large. So a table is cut into cells, one for each
// pair of classes, and only the rules that differ within a cell are turned into diagrams.
package reach

import (
	"encoding/binary"
	"maps"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
	"sluice/internal/seq"
)

// Space is a flowset.Space that also knows tables.
//
// A fleet's tables share most of their rules and classes. So what is worked out is remembered by
// those parts, never by the table, and a part that is shared is known by its address in memory.
type Space struct {
	*flowset.Space
	views    map[viewKey]*view
	byTable  map[*program.Table]*view
	edits    map[[2]*view]*edit
	ruleKeys map[string]int32
	caseIDs  map[caseKey]int32
	// matches holds each case's diagram by its id, or unbuilt.
	matches   []flowset.Set
	found     []program.Case
	listGains map[listChange][]gain
	unreal    flowset.Set
	gains     map[gainKey]map[packet.Action]Flows

	classNames  map[string]int32
	classLists  map[*program.Class]int32
	spans       map[*program.Class][]span
	cutting     cutting
	cuts        map[string]cut
	projections map[projection]addrset.Set
	selections  map[selection][]*End
	checksums   map[*addrset.Range]string
	static      map[staticKey]flowset.Set
}

const unbuilt flowset.Set = -1

// NewSpace returns a Space with a budget: see flowset.NewSpace.
func NewSpace(budget int) *Space {
	return &Space{
		Space: flowset.NewSpace(budget), views: map[viewKey]*view{}, byTable: map[*program.Table]*view{}, edits: map[[2]*view]*edit{},
		ruleKeys: map[string]int32{}, caseIDs: map[caseKey]int32{}, listGains: map[listChange][]gain{}, gains: map[gainKey]map[packet.Action]Flows{},
		classNames: map[string]int32{}, classLists: map[*program.Class]int32{}, spans: map[*program.Class][]span{}, cuts: map[string]cut{},
		projections: map[projection]addrset.Set{}, selections: map[selection][]*End{}, checksums: map[*addrset.Range]string{}, static: map[staticKey]flowset.Set{},
	}
}

// Compute runs f with a Space of its own. Its error is flowset.ErrBudget.
func Compute(f func(*Space)) error {
	s := NewSpace(flowset.DefaultBudget)
	return s.Try(func() { f(s) })
}

// view is what the Space remembers about one list of rules.
type view struct {
	*program.Index
	// keys are equal for rules that match the same flows and do the same, in any table.
	keys []int32
	sums map[string]string
	// lists are by their classes, and distinct by their content. Most pairs of classes have the same few cases.
	lists    map[[2]className]*cases
	distinct map[string]*cases
	ids      map[string]bool
}

type viewKey struct {
	first  **program.Rule
	length int
	static string
}

type staticKey struct {
	checksum string
	field    flowset.Field
}

type caseKey struct {
	rule      int32
	narrowing string
}

type cases struct {
	Cases []program.Case
	// IDs are equal for cases that match the same flows and do the same, in any list of the Space.
	IDs []int32
}

func (s *Space) view(t *program.Table) *view {
	if v := s.byTable[t]; v != nil {
		return v
	}
	key, sums := viewKey{length: len(t.Rules)}, map[string]string{}
	if len(t.Rules) > 0 {
		key.first = &t.Rules[0]
	}
	for _, name := range slices.Sorted(maps.Keys(t.Static)) {
		sums[name] = s.checksum(t.Static[name])
		key.static += sums[name]
	}
	v := s.views[key]
	if v == nil {
		v = &view{program.NewIndex(t), make([]int32, len(t.Rules)), sums, map[[2]className]*cases{}, map[string]*cases{}, nil}
		for i, r := range t.Rules {
			text := r.ID
			if len(sums) > 0 {
				for term := range r.Terms() {
					text += sums[term.Static]
				}
			}
			v.keys[i] = intern(s.ruleKeys, text)
		}
		s.views[key] = v
	}
	s.byTable[t] = v
	return v
}

// HasRule reports whether a table has a rule with the same ID.
func (s *Space) HasRule(t *program.Table, r *program.Rule) bool {
	v := s.view(t)
	if v.ids == nil {
		v.ids = t.RuleIDs()
	}
	return v.ids[r.ID]
}

// checksum is for the members of a static group, which all tables of a revision share.
func (s *Space) checksum(members addrset.Set) string {
	if members.IsZero() {
		return members.Checksum()
	}
	first := &members.Ranges()[0]
	if s.checksums[first] == "" {
		s.checksums[first] = members.Checksum()
	}
	return s.checksums[first]
}

var noCases = new(cases)

// List is the first-match list of one cell of one table. Lists that are equal by == decide alike.
type List struct {
	// allowed is accepted ahead of the cases.
	allowed flowset.Set
	*cases
	// Default is the action for flows that no case matches.
	Default packet.Action
	view    *view
}

// List returns the list between two classes on two interfaces. A nil class is an end in no zone.
func (s *Space) List(t *program.Table, in string, src *program.Class, out string, dst *program.Class) List {
	return s.list(t, s.view(t), in, out, [2]*program.Class{src, dst}, [2]className{s.nameOf(src), s.nameOf(dst)})
}

func (s *Space) list(t *program.Table, v *view, in, out string, classes [2]*program.Class, names [2]className) List {
	l := List{Default: t.Default, view: v, cases: noCases}
	if t.Allow != nil {
		l.allowed = s.Boxes(t.Allowed(in, out)...)
	}
	if t.Adopted && out != "" {
		l.allowed = flowset.All
	} else if t.Adopted {
		l.allowed = s.Or(l.allowed, s.Minus(flowset.All, s.Boxes(t.Enforced...)))
	}
	if in != "" && out != "" && t.Forwarded.Verb != "" {
		l.Default = t.Forwarded
		return l
	}
	if classes[0] != nil && classes[1] != nil {
		if l.cases = v.lists[names]; l.cases == nil {
			l.cases = s.between(v, classes[0], classes[1])
			v.lists[names] = l.cases
		}
	}
	return l
}

func (s *Space) between(v *view, src, dst *program.Class) *cases {
	s.found = v.AppendCases(s.found[:0], *src, *dst)
	key := make([]byte, 0, 64)
	for _, c := range s.found {
		key = append(append(binary.LittleEndian.AppendUint32(key, uint32(c.Index)), c.NarrowingKey()...), 0)
	}
	list := v.distinct[string(key)]
	if list == nil {
		list = &cases{slices.Clone(s.found), make([]int32, len(s.found))}
		for i, c := range list.Cases {
			if list.IDs[i] = intern(s.caseIDs, caseKey{v.keys[c.Index], c.NarrowingKey()}); int(list.IDs[i]) == len(s.matches) {
				s.matches = append(s.matches, unbuilt)
			}
		}
		v.distinct[string(key)] = list
	}
	return list
}

// Match returns the flows that a list's case matches, whatever comes before it.
func (s *Space) Match(l List, i int) flowset.Set {
	if id := l.IDs[i]; s.matches[id] == unbuilt {
		c := l.Cases[i]
		s.matches[id] = s.And(s.narrowing(l.view, c.Src, flowset.Src), s.narrowing(l.view, c.Dst, flowset.Dst), s.Traffic(c.Traffic))
	}
	return s.matches[l.IDs[i]]
}

func (s *Space) narrowing(v *view, n program.Narrowing, field flowset.Field) flowset.Set {
	union := func(terms []program.Term) flowset.Set {
		sets := make([]flowset.Set, len(terms))
		for i, t := range terms {
			sets[i] = s.term(v, t, field)
		}
		return s.Or(sets...)
	}
	if n.Any == nil {
		return s.Minus(flowset.All, union(n.Not))
	}
	return s.Minus(union(n.Any), union(n.Not))
}

func (s *Space) term(v *view, t program.Term, field flowset.Field) flowset.Set {
	switch {
	case t.Live != "":
		return s.Member(flowset.Membership{Group: t.Live, End: field})
	case t.Static == "":
		return s.Addrs(field, t.Addrs)
	}
	key := staticKey{v.sums[t.Static], field}
	if _, ok := s.static[key]; !ok {
		s.static[key] = s.Addrs(field, v.Table.Static[t.Static])
	}
	return s.static[key]
}

// Outcome is what matters of an action when tables are compared: drop and reject both just refuse.
func Outcome(a packet.Action) packet.Action {
	if a.Refuses() {
		return packet.Deny
	}
	return a
}

// The steps that are no case of a list.
const (
	DefaultStep = -1
	AllowedStep = -2
)

// Step is a part of a list, cut down to a scope.
type Step struct {
	// Case is a place in the list, DefaultStep or AllowedStep.
	Case   int
	Action packet.Action
	Match  flowset.Set
}

// Steps returns the part of a list that can match within a scope.
func (s *Space) Steps(l List, scope flowset.Set) (steps []Step) {
	if allowed := s.And(l.allowed, scope); allowed != flowset.Empty {
		if steps = append(steps, Step{AllowedStep, packet.Pass, allowed}); allowed == scope {
			return steps
		}
	}
	misses := s.screen(l, scope)
	for i, c := range l.Cases {
		if misses(c) {
			continue
		}
		if match := s.And(s.Match(l, i), scope); match != flowset.Empty {
			if steps = append(steps, Step{i, c.Action, match}); match == scope {
				return steps
			}
		}
	}
	return append(steps, Step{DefaultStep, l.Default, scope})
}

// screen returns a test for cases that surely miss a scope, so that a long list needs few of its diagrams.
func (s *Space) screen(l List, scope flowset.Set) func(program.Case) bool {
	const short = 16
	if len(l.Cases) <= short || scope == flowset.All {
		return func(program.Case) bool { return false }
	}
	var ports packet.Ranges
	pieces, _ := s.Pieces(s.Only(scope, flowset.DstPort), len(packet.Families))
	for _, p := range pieces {
		if ports = append(ports, p.DstPorts...); p.DstPorts == nil {
			ports = append(ports, packet.AnyPort)
		}
	}
	asked := func(service packet.Service) bool {
		return slices.ContainsFunc(ports, func(r packet.Range) bool { return r.First <= service.Ports.Last && service.Ports.First <= r.Last })
	}
	misses := func(n program.Narrowing, addrs addrset.Set) bool {
		return n.Any != nil && !slices.ContainsFunc(n.Any, func(t program.Term) bool { return t.Addrs.IsZero() || t.Addrs.Overlaps(addrs) })
	}
	from, to := s.addresses(scope, flowset.Src), s.addresses(scope, flowset.Dst)
	return func(c program.Case) bool {
		return misses(c.Dst, to) || misses(c.Src, from) || c.Traffic.Services != nil && !slices.ContainsFunc(c.Traffic.Services, asked)
	}
}

// Given returns the flows to which the steps give an outcome.
func (s *Space) Given(steps []Step, outcome packet.Action) flowset.Set {
	rules := make([]flowset.Rule, len(steps))
	for i, step := range steps {
		rules[i] = flowset.Rule{Match: step.Match, Picks: Outcome(step.Action) == outcome}
	}
	return s.FirstMatch(rules)
}

// Gives returns the flows of a scope to which a list gives an outcome.
func (s *Space) Gives(l List, outcome packet.Action, scope flowset.Set) flowset.Set {
	return s.Given(s.Steps(l, scope), outcome)
}

// Differ returns flows outside which two lists surely agree: those of the cases that they do not share.
func (s *Space) Differ(a, b List) flowset.Set {
	if Outcome(a.Default) != Outcome(b.Default) {
		return flowset.All
	}
	if a.allowed == b.allowed && slices.Equal(a.IDs, b.IDs) {
		return flowset.Empty
	}
	sets := []flowset.Set{s.Minus(a.allowed, b.allowed), s.Minus(b.allowed, a.allowed)}
	inA, inB := seq.Common(a.IDs, b.IDs)
	for i, shared := range inA {
		if !shared {
			sets = append(sets, s.Match(a, i))
		}
	}
	for i, shared := range inB {
		if !shared {
			sets = append(sets, s.Match(b, i))
		}
	}
	return s.Or(sets...)
}

// Between returns the flows from some addresses to others.
func (s *Space) Between(src, dst addrset.Set) flowset.Set {
	return s.And(s.Addrs(flowset.Src, src), s.Addrs(flowset.Dst, dst))
}

// Real returns the part of a set that packets can have: each ICMP in its own family, with 8-bit types.
func (s *Space) Real(a flowset.Set) flowset.Set {
	if s.unreal == flowset.Empty {
		types := packet.Range{Last: 255}
		icmp := s.Traffic(packet.Traffic{Services: []packet.Service{{Proto: packet.ICMP, Ports: types}, {Proto: packet.ICMPv6, Ports: types}}})
		s.unreal = s.Minus(s.Numbers(flowset.Proto, packet.One(uint16(packet.ICMP)), packet.One(uint16(packet.ICMPv6))), icmp)
	}
	return s.Minus(a, s.unreal)
}
