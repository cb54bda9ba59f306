package program

import (
	"net/netip"
	"slices"

	"sluice/internal/packet"
)

// shortlist finds the first of many cases that matches a header without trying them all. A change of
// program has every open connection judged, so that must not take the product of their numbers.
type shortlist struct {
	cases []Case
	// filed has the places of cases, in order. A case is under clues of which every header that it matches has one.
	filed map[clue][]int
	// masks are the kinds of clue by address that are in use.
	masks []mask
}

// clue is a prefix at one end, or a service. The zero clue is one that every header has.
type clue struct {
	prefix netip.Prefix
	ofDest bool
	proto  packet.Proto
	port   uint16
}

type mask struct {
	bits   int
	ofDest bool
}

// Shorter lists are walked, and a case with more clues of one kind is not filed by that kind.
const (
	worthFiling = 32
	mostClues   = 16
)

func newShortlist(cases []Case) *shortlist {
	s := &shortlist{cases: cases}
	if len(cases) < worthFiling {
		return s
	}
	s.filed = make(map[clue][]int, len(cases))
	var best, other []clue
	for i, c := range cases {
		// Of the ways to file a case, the best is that with the least company.
		best = append(best[:0], clue{})
		for kind, least := 0, len(cases); kind < 3 && least > 0; kind++ {
			if other = c.clues(other[:0], kind); len(other) == 0 || len(other) > mostClues {
				continue
			}
			company := 0
			for _, k := range other {
				company = max(company, len(s.filed[k]))
			}
			if company < least {
				best, other, least = other, best, company
			}
		}
		for _, k := range best {
			s.filed[k] = append(s.filed[k], i)
			if m := (mask{k.prefix.Bits(), k.ofDest}); k.prefix.IsValid() && !slices.Contains(s.masks, m) {
				s.masks = append(s.masks, m)
			}
		}
	}
	return s
}

// clues appends the case's destinations, sources or services, for kinds 0 to 2. It returns nothing if they cannot be listed.
func (c Case) clues(list []clue, kind int) []clue {
	if kind == 2 {
		for _, s := range c.Traffic.Services {
			if s.Ports.Last-s.Ports.First >= mostClues {
				return list[:0]
			}
			for port := int(s.Ports.First); port <= int(s.Ports.Last); port++ {
				list = append(list, clue{proto: s.Proto, port: uint16(port)})
			}
		}
		return list
	}
	for _, term := range [...]Narrowing{c.Dst, c.Src}[kind].Any {
		if term.Addrs.IsZero() || term.Addrs.Len() > mostClues {
			return list[:0]
		}
		for _, r := range term.Addrs.Ranges() {
			prefix, ok := r.Prefix()
			if !ok {
				return list[:0]
			}
			list = append(list, clue{prefix: prefix, ofDest: kind == 0})
		}
	}
	return list
}

// first returns the first case that matches, or nil. matches must be false for a case that the header does not meet.
func (s *shortlist) first(h packet.Header, matches func(Case) bool) *Case {
	found := len(s.cases)
	try := func(k clue) {
		for _, i := range s.filed[k] {
			if i >= found || matches(s.cases[i]) {
				found = min(i, found)
				return
			}
		}
	}
	if s.filed == nil {
		found = slices.IndexFunc(s.cases, matches)
	} else {
		try(clue{proto: h.Proto, port: h.DstPort})
		for _, m := range s.masks {
			addr := h.Src
			if m.ofDest {
				addr = h.Dst
			}
			if prefix, err := addr.Prefix(m.bits); err == nil {
				try(clue{prefix: prefix, ofDest: m.ofDest})
			}
		}
		try(clue{})
	}
	if found < 0 || found == len(s.cases) {
		return nil
	}
	return &s.cases[found]
}
