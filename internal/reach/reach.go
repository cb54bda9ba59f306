// Package reach computes which flows a program's tables give which outcome, and how two tables differ.
//
// One diagram for a whole device would be far too large. So a table is cut into cells, one for each
// pair of classes, and only the rules that differ within a cell are turned into diagrams.
package reach

import (
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
	"sluice/internal/seq"
)

// Space is a flowset.Space that also knows tables.
type Space struct {
	*flowset.Space
	views  map[string]*view
	caseID map[string]int
	// matches holds each case's diagram by its id, or unbuilt.
	matches []flowset.Set
	gains   map[gainKey]map[packet.Action]Flows
	// cuts holds the source and destination ends of each list of tables.
	cuts map[string][2][]*End
}

const unbuilt flowset.Set = -1

// NewSpace returns a Space with a budget: see flowset.NewSpace.
func NewSpace(budget int) *Space {
	return &Space{
		Space: flowset.NewSpace(budget), views: map[string]*view{}, caseID: map[string]int{},
		gains: map[gainKey]map[packet.Action]Flows{}, cuts: map[string][2][]*End{},
	}
}

// Compute runs f with a Space of its own. Its error is flowset.ErrBudget.
func Compute(f func(*Space)) error {
	s := NewSpace(flowset.DefaultBudget)
	return s.Try(func() { f(s) })
}

// view is what the Space remembers about one table.
type view struct {
	*program.Index
	// ruleKeys are equal for rules that match the same flows and do the same, in any table.
	ruleKeys []string
	static   map[staticKey]flowset.Set
}

type staticKey struct {
	group string
	field flowset.Field
}

func (s *Space) view(t *program.Table) *view {
	v, ok := s.views[t.Hash()]
	if ok {
		return v
	}
	sums := map[string]string{}
	for name, members := range t.Static {
		sums[name] = members.Checksum()
	}
	v = &view{program.NewIndex(t), make([]string, len(t.Rules)), map[staticKey]flowset.Set{}}
	for i, r := range t.Rules {
		v.ruleKeys[i] = r.ID
		for term := range r.Terms() {
			v.ruleKeys[i] += sums[term.Static]
		}
	}
	s.views[t.Hash()] = v
	return v
}

// List is the first-match list of one cell of one table.
type List struct {
	// allowed is accepted ahead of the cases.
	allowed flowset.Set
	Cases   []program.Case
	// Default is the action for flows that no case matches.
	Default packet.Action
	view    *view
	// IDs are equal for cases that match the same flows and do the same, in any list of the Space.
	IDs []int
}

// List returns the list between two classes on two interfaces. A nil class is an end in no zone.
func (s *Space) List(t *program.Table, in string, src *program.Class, out string, dst *program.Class) List {
	l := List{Default: t.Default, view: s.view(t), allowed: s.Boxes(t.Allowed(in, out)...)}
	if t.Adopted && out != "" {
		l.allowed = flowset.All
	} else if t.Adopted {
		l.allowed = s.Or(l.allowed, s.Minus(flowset.All, s.Boxes(t.Enforced...)))
	}
	if in != "" && out != "" && t.Forwarded.Verb != "" {
		l.Default = t.Forwarded
		return l
	}
	if src != nil && dst != nil {
		l.Cases = l.view.Cases(*src, *dst)
	}
	l.IDs = make([]int, len(l.Cases))
	for i, c := range l.Cases {
		key := c.Key() + l.view.ruleKeys[c.Index][len(c.ID):]
		id, ok := s.caseID[key]
		if !ok {
			id, s.matches = len(s.matches), append(s.matches, unbuilt)
			s.caseID[key] = id
		}
		l.IDs[i] = id
	}
	return l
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
	key := staticKey{t.Static, field}
	if _, ok := v.static[key]; !ok {
		v.static[key] = s.Addrs(field, v.Table.Static[t.Static])
	}
	return v.static[key]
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
	for i, c := range l.Cases {
		if match := s.And(s.Match(l, i), scope); match != flowset.Empty {
			if steps = append(steps, Step{i, c.Action, match}); match == scope {
				return steps
			}
		}
	}
	return append(steps, Step{DefaultStep, l.Default, scope})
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
	types := packet.Range{Last: 255}
	icmp := s.Traffic(packet.Traffic{Services: []packet.Service{{Proto: packet.ICMP, Ports: types}, {Proto: packet.ICMPv6, Ports: types}}})
	return s.Minus(a, s.Minus(s.Numbers(flowset.Proto, packet.One(uint16(packet.ICMP)), packet.One(uint16(packet.ICMPv6))), icmp))
}
