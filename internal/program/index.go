package program

import (
	"math/bits"
	"slices"
	"strconv"
)

// Case is a rule as it stands between two known classes, where only addresses and traffic are left to test.
type Case struct {
	*Rule
	// Index is the rule's place in its table.
	Index    int
	Src, Dst Narrowing
}

// Narrowing is what an End asks of an address in a known class. Nil Any admits every address.
type Narrowing struct {
	Any, Not []Term
	// key tells this narrowing from the others of the same End.
	key string
}

// Key is equal for two cases if they come from equal rules and have the same narrowings.
func (c Case) Key() string { return c.ID + c.NarrowingKey() }

// NarrowingKey tells the case from the others of the same rule.
func (c Case) NarrowingKey() string {
	if c.Dst.key == "" {
		return c.Src.key
	}
	return c.Src.key + "/" + c.Dst.key
}

// Unconditional reports whether the case matches every flow between its classes.
func (c Case) Unconditional() bool {
	return c.Traffic.IsZero() && c.Src.Any == nil && c.Src.Not == nil && c.Dst.Any == nil && c.Dst.Not == nil
}

// Within returns what is left of the condition for a class, and false if nothing in the class can match.
func (e End) Within(c Class) (n Narrowing, ok bool) {
	if e.Via != nil && !slices.ContainsFunc(e.Via, func(zone string) bool { return slices.Contains(c.Zones, zone) }) {
		return n, false
	}
	for i, t := range e.Any {
		if !t.Covers(c) {
			continue
		}
		if ok = true; !t.Narrowed() {
			n = Narrowing{}
			break
		}
		if len(e.Any) == 1 {
			n.Any, n.key = e.Any[:1:1], "+0"
			break
		}
		n.Any, n.key = append(n.Any, t), n.key+"+"+strconv.Itoa(i)
	}
	for i, t := range e.Not {
		if !t.Covers(c) {
			continue
		}
		if !t.Narrowed() {
			return n, false
		}
		n.Not, n.key = append(n.Not, t), n.key+"-"+strconv.Itoa(i)
	}
	return n, ok
}

// ruleSet has one bit for each of a table's rules.
type ruleSet []uint64

// Index finds the rules that apply between two classes without going through them all.
// It is not safe for concurrent use.
type Index struct {
	Table    *Table
	src, dst side
}

type side struct {
	end    func(*Rule) End
	byZone map[string][]int
	// qualified are the rules that may fail to match a class although they name one of its zones.
	qualified ruleSet
	byClass   map[string]ruleSet
}

// NewIndex indexes a table.
func NewIndex(t *Table) *Index {
	build := func(end func(*Rule) End) side {
		s := side{end, map[string][]int{}, make(ruleSet, (len(t.Rules)+63)/64), map[string]ruleSet{}}
		for i, r := range t.Rules {
			e := end(r)
			for j := range e.Any {
				s.byZone[e.Any[j].Zone] = append(s.byZone[e.Any[j].Zone], i)
			}
			if e.Not != nil || e.Via != nil {
				s.qualified[i/64] |= 1 << (i % 64)
			}
		}
		return s
	}
	return &Index{t, build(func(r *Rule) End { return r.Source }), build(func(r *Rule) End { return r.Dest })}
}

func (s side) rules(t *Table, c Class) ruleSet {
	name := c.Name()
	set, ok := s.byClass[name]
	if !ok {
		set = make(ruleSet, (len(t.Rules)+63)/64)
		for _, zone := range append([]string{AnyZone}, c.Zones...) {
			for _, i := range s.byZone[zone] {
				bit := uint64(1) << (i % 64)
				if s.qualified[i/64]&bit != 0 {
					if _, ok := s.end(t.Rules[i]).Within(c); !ok {
						continue
					}
				}
				set[i/64] |= bit
			}
		}
		s.byClass[name] = set
	}
	return set
}

// Cases returns the rules between two classes in order, up to the first that is unconditional.
func (ix *Index) Cases(src, dst Class) []Case { return ix.AppendCases(nil, src, dst) }

// AppendCases is Cases, into a buffer.
func (ix *Index) AppendCases(cases []Case, src, dst Class) []Case {
	from, to := ix.src.rules(ix.Table, src), ix.dst.rules(ix.Table, dst)
	most := 0
	for w := range from {
		most += bits.OnesCount64(from[w] & to[w])
	}
	cases = slices.Grow(cases, most)
	for w := range from {
		for word := from[w] & to[w]; word != 0; word &= word - 1 {
			c := Case{Index: w*64 + bits.TrailingZeros64(word)}
			c.Rule = ix.Table.Rules[c.Index]
			c.Src, _ = c.Source.Within(src)
			c.Dst, _ = c.Dest.Within(dst)
			if cases = append(cases, c); c.Unconditional() {
				return cases
			}
		}
	}
	return cases
}
