// Package flowset computes exactly with sets of flows, as interval decision diagrams.
//
// A node splits one field into ranges. Fields come in a fixed order (family, protocol, destination
// port, source port, source, destination), which keeps rule lists about ten times smaller than
// putting addresses first. Below them come the live groups, whose members are unknown: "the source
// is in G" is a yes-or-no field of its own. Equal sets are the same node, so they compare with ==.
//
// Interfaces and zones stay out of the diagrams; package reach deals with them.
package flowset

import (
	"errors"
	"math/bits"
	"slices"
)

// Set is a set of flows. It only has meaning within the Space that made it.
type Set int32

// The two sets that every Space has.
const (
	Empty Set = 0
	All   Set = 1
)

// Field is one dimension of a flow.
type Field int32

// The header's fields, in the diagram's order.
const (
	Family Field = iota
	Proto
	DstPort
	SrcPort
	Src
	Dst
	firstLive
	terminal Field = 1 << 30
)

// key is a value of any field. IPv4 addresses sit in the top bits, so both families' ranges end alike.
type key struct{ hi, lo uint64 }

func (a key) less(b key) bool { return a.hi < b.hi || a.hi == b.hi && a.lo < b.lo }

// edge leads the values from its own start up to the next edge's. A node's first edge starts at zero.
type edge struct {
	from key
	to   Set
}

type node struct {
	field Field
	// next chains the nodes that have the same hash.
	next  Set
	edges []edge
}

// Space owns the nodes of related sets. Nothing in it is ever freed, so use one for one job.
// It is not safe for concurrent use.
type Space struct {
	nodes  []node
	byHash map[uint64]Set
	memo   map[operation]Set
	groups []string
	// stack holds the edges of the nodes under construction.
	stack  []edge
	budget int
}

// DefaultBudget is the work that one plan may take. It comes to about a gigabyte.
const DefaultBudget = 30_000_000

// ErrBudget says that an exact answer would take more than the Space's budget.
var ErrBudget = errors.New("the exact answer is too costly to compute")

// NewSpace returns a Space that may grow to a budget, which counts edges and remembered results.
func NewSpace(budget int) *Space {
	return &Space{
		nodes:  []node{Empty: {field: terminal}, All: {field: terminal}},
		byHash: map[uint64]Set{}, memo: map[operation]Set{}, budget: budget,
	}
}

// Try runs f, which is where the Space must be used. Once the budget is used up it stops f and
// returns ErrBudget, and the Space is of no further use.
func (s *Space) Try(f func()) (err error) {
	defer func() {
		if r := recover(); r != nil {
			if _, over := r.(overBudget); !over {
				panic(r)
			}
			err = ErrBudget
		}
	}()
	f()
	return nil
}

type overBudget struct{}

func (s *Space) spend(n int) {
	if s.budget -= n; s.budget < 0 {
		panic(overBudget{})
	}
}

// push adds an edge to the node that starts at base, unless it continues the one before.
func (s *Space) push(base int, from key, to Set) {
	if n := len(s.stack); n > base && s.stack[n-1].from == from {
		s.stack = s.stack[:n-1]
	}
	if n := len(s.stack); n == base || s.stack[n-1].to != to {
		s.stack = append(s.stack, edge{from, to})
	}
}

// finish pops the edges from base on, and returns the one node that has them.
func (s *Space) finish(base int, field Field) Set {
	edges := s.stack[base:]
	s.stack = s.stack[:base]
	if len(edges) == 1 {
		return edges[0].to
	}
	hash := uint64(field)
	for _, e := range edges {
		hash = mix(mix(hash^e.from.hi)^e.from.lo) + uint64(e.to)
	}
	for id := s.byHash[hash]; id != Empty; id = s.nodes[id].next {
		if s.nodes[id].field == field && slices.Equal(s.nodes[id].edges, edges) {
			return id
		}
	}
	s.spend(len(edges) + 2)
	id := Set(len(s.nodes))
	s.nodes = append(s.nodes, node{field, s.byHash[hash], slices.Clone(edges)})
	s.byHash[hash] = id
	return id
}

func mix(n uint64) uint64 {
	hi, lo := bits.Mul64(n^0x2d358dccaa6c78a5, 0x9e3779b97f4a7c15)
	return hi ^ lo
}

// split returns a set's edges on a field that does not come after the set's own.
func (s *Space) split(a Set, field Field) []edge {
	if s.nodes[a].field == field {
		return s.nodes[a].edges
	}
	return []edge{{to: a}}
}
