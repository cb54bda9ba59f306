package flowset

import (
	"slices"
	"sort"
)

type operator int32

const (
	and operator = iota
	or
	minus
	// forget's second operand is a mask of fields, in which firstLive stands for all live groups.
	forget
)

type operation struct {
	op   operator
	a, b Set
}

// And returns the flows that are in every one of the sets.
func (s *Space) And(a Set, more ...Set) Set {
	for _, b := range more {
		a = s.apply(and, a, b)
	}
	return a
}

// Or returns the flows that are in any of the sets. It merges them as a balanced tree.
func (s *Space) Or(sets ...Set) Set {
	switch len(sets) {
	case 0:
		return Empty
	case 1:
		return sets[0]
	}
	half := len(sets) / 2
	return s.apply(or, s.Or(sets[:half]...), s.Or(sets[half:]...))
}

// Minus returns the flows of a that are not in b.
func (s *Space) Minus(a, b Set) Set { return s.apply(minus, a, b) }

// Overlap reports whether two sets share a flow.
func (s *Space) Overlap(a, b Set) bool { return s.And(a, b) != Empty }

// shortcut answers where no node needs looking at.
func shortcut(op operator, a, b Set) (Set, bool) {
	switch {
	case op == minus && (a == Empty || b == All || a == b), op == and && (a == Empty || b == Empty):
		return Empty, true
	case op == or && (a == All || b == All):
		return All, true
	case op != and && b == Empty, op == and && b == All, a == b:
		return a, true
	case op == or && a == Empty, op == and && a == All:
		return b, true
	}
	return Empty, false
}

func (s *Space) apply(op operator, a, b Set) Set {
	if result, ok := shortcut(op, a, b); ok {
		return result
	}
	if op != minus && a > b {
		a, b = b, a
	}
	if result, ok := s.memo[operation{op, a, b}]; ok {
		return result
	}

	field := min(s.nodes[a].field, s.nodes[b].field)
	left, right := s.split(a, field), s.split(b, field)
	base := len(s.stack)
	for from := (key{}); ; {
		s.push(base, from, s.apply(op, left[0].to, right[0].to))
		// Where one side alone gives the answer, skip the other's edges: a large set then costs a search.
		switch {
		case left[0].to == Empty && op != or:
			right = skip(right, left)
		case right[0].to == Empty && op == and:
			left = skip(left, right)
		}
		if len(left) == 1 && len(right) == 1 {
			break
		}
		if len(right) == 1 || len(left) > 1 && left[1].from.less(right[1].from) {
			from = left[1].from
		} else {
			from = right[1].from
		}
		if len(left) > 1 && left[1].from == from {
			left = left[1:]
		}
		if len(right) > 1 && right[1].from == from {
			right = right[1:]
		}
	}
	result := s.finish(base, field)
	s.spend(1)
	s.memo[operation{op, a, b}] = result
	return result
}

// skip drops the edges that end before other's first edge does.
func skip(edges, other []edge) []edge {
	if len(other) == 1 {
		return edges[len(edges)-1:]
	}
	return edges[sort.Search(len(edges), func(i int) bool { return !edges[i].from.less(other[1].from) })-1:]
}

// rewrite rebuilds a set from the bottom up. For a node on a field that pick chooses, replace gives
// the result from the node's rebuilt edges. Fields after last are left as they are.
func (s *Space) rewrite(a Set, last Field, pick func(Field) bool, replace func(Field, []edge) Set) Set {
	done := map[Set]Set{}
	var walk func(Set) Set
	walk = func(a Set) Set {
		n := s.nodes[a]
		if n.field == terminal || n.field > last {
			return a
		}
		result, ok := done[a]
		if ok {
			return result
		}
		edges := make([]edge, len(n.edges))
		for i, e := range n.edges {
			edges[i] = edge{e.from, walk(e.to)}
		}
		if pick(n.field) {
			result = replace(n.field, edges)
		} else {
			result = s.node(n.field, edges)
		}
		done[a] = result
		return result
	}
	return walk(a)
}

func (s *Space) node(field Field, edges []edge) Set {
	base := len(s.stack)
	for _, e := range edges {
		s.push(base, e.from, e.to)
	}
	return s.finish(base, field)
}

// Forget returns the flows that differ from one in the set only in the given fields.
func (s *Space) Forget(a Set, fields ...Field) Set {
	var mask Set
	for _, f := range fields {
		mask |= 1 << f
	}
	return s.forget(a, mask)
}

func (s *Space) forget(a, mask Set) Set {
	n := s.nodes[a]
	if n.field == terminal || mask>>min(n.field, firstLive) == 0 {
		return a
	}
	if isLive(n.field) {
		return All // A node is never empty, so some membership meets it.
	}
	result, ok := s.memo[operation{forget, a, mask}]
	if ok {
		return result
	}
	if mask&(1<<n.field) != 0 {
		sets := make([]Set, len(n.edges))
		for i, e := range n.edges {
			sets[i] = s.forget(e.to, mask)
		}
		slices.Sort(sets)
		result = s.Or(slices.Compact(sets)...)
	} else {
		base := len(s.stack)
		for _, e := range n.edges {
			s.push(base, e.from, s.forget(e.to, mask))
		}
		result = s.finish(base, n.field)
	}
	s.spend(1)
	s.memo[operation{forget, a, mask}] = result
	return result
}

func isLive(f Field) bool { return f >= firstLive }

// ForgetLive returns the flows that are in the set for some membership of the live groups.
func (s *Space) ForgetLive(a Set) Set {
	if len(s.groups) == 0 {
		return a
	}
	return s.Forget(a, firstLive)
}

// Assume returns the flows that are in the set when exactly the given memberships hold.
func (s *Space) Assume(a Set, holds func(Membership) bool) Set {
	return s.rewrite(a, terminal, isLive, func(f Field, edges []edge) Set {
		if holds(s.membership(f)) {
			return edges[1].to
		}
		return edges[0].to
	})
}

// Rule is one step of a first-match list: the flows that it matches, and whether it picks them.
type Rule struct {
	Match Set
	Picks bool
}

// FirstMatch returns the flows whose first matching rule picks them.
func (s *Space) FirstMatch(rules []Rule) Set {
	for len(rules) > 0 && !rules[len(rules)-1].Picks {
		rules = rules[:len(rules)-1]
	}
	picked, _ := s.firstMatch(rules, false)
	return picked
}

func (s *Space) firstMatch(rules []Rule, wantRefused bool) (picked, refused Set) {
	switch {
	case len(rules) == 0:
		return Empty, Empty
	case len(rules) == 1 && rules[0].Picks:
		return rules[0].Match, Empty
	case len(rules) == 1:
		return Empty, rules[0].Match
	}
	// refused may include flows that an earlier rule picked, which does no harm: they are in picked.
	picked, refused = s.firstMatch(rules[:len(rules)/2], true)
	laterPicked, laterRefused := s.firstMatch(rules[len(rules)/2:], wantRefused)
	picked = s.Or(picked, s.Minus(laterPicked, refused))
	if wantRefused {
		refused = s.Or(refused, laterRefused)
	}
	return picked, refused
}
