package flowset_test

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policytest"
)

// Sets are built from the conditions below. The universe has a point in every region that they can
// tell apart, so a list of booleans over it is an exact twin of a set.
var (
	protoChoices = []packet.Ranges{nil, {packet.One(6)}, {packet.One(17)}}
	portChoices  = []packet.Ranges{nil, {packet.One(0)}, {{First: 0, Last: 80}}, {{First: 81, Last: 65535}}, {packet.One(65535), packet.One(0)}}
	addrChoices  = []addrset.Set{
		addrset.All, addrset.All, addrset.MustParse("10.0.0.0/24", "::/1"), addrset.MustParse("10.0.0.128/25", "8000::/1"),
		addrset.MustParse("255.255.255.255", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"),
	}
	hosts = [][]string{{"0.0.0.0", "10.0.0.127", "10.0.0.128", "255.255.255.255"}, {"::", "8000::", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"}}
	group = flowset.Membership{Group: "g", End: flowset.Dst}
)

type point struct {
	packet.Header
	member bool
}

var universe = func() (points []point) {
	for _, family := range hosts {
		for _, src := range family {
			for _, dst := range family {
				for _, proto := range []packet.Proto{6, 17, 132} {
					for _, port := range []uint16{0, 80, 81, 65535} {
						h := packet.Header{Proto: proto, DstPort: port, Src: netip.MustParseAddr(src), Dst: netip.MustParseAddr(dst)}
						points = append(points, point{h, false}, point{h, true})
					}
				}
			}
		}
	}
	return points
}()

func (p point) in(s *flowset.Space, set flowset.Set) bool {
	return s.Contains(set, p.Header, func(flowset.Membership) bool { return p.member })
}

type twin struct {
	set flowset.Set
	has []bool
}

func newTwin(set flowset.Set, has func(int, point) bool) twin {
	t := twin{set, make([]bool, len(universe))}
	for i, p := range universe {
		t.has[i] = has(i, p)
	}
	return t
}

func random(s *flowset.Space, r policytest.Rand, depth int) twin {
	if depth == 0 && r.OneIn(8) {
		return newTwin(s.Member(group), func(_ int, p point) bool { return p.member })
	}
	if depth == 0 {
		f := policytest.Pick(r, packet.IPv4, packet.IPv4, packet.IPv6)
		box := packet.Box{
			Family: f, Protos: policytest.Pick(r, protoChoices...), DstPorts: policytest.Pick(r, portChoices...),
			Src: f.Part(policytest.Pick(r, addrChoices...)), Dst: f.Part(policytest.Pick(r, addrChoices...)),
		}
		return newTwin(s.Boxes(box), func(_ int, p point) bool { return box.Contains(p.Header) })
	}
	a, b := random(s, r, depth-1), random(s, r, depth-1)
	switch r.IntN(4) {
	case 0:
		return newTwin(s.And(a.set, b.set), func(i int, _ point) bool { return a.has[i] && b.has[i] })
	case 1:
		return newTwin(s.Minus(a.set, b.set), func(i int, _ point) bool { return a.has[i] && !b.has[i] })
	}
	return newTwin(s.Or(a.set, b.set), func(i int, _ point) bool { return a.has[i] || b.has[i] })
}

func agree(t *testing.T, s *flowset.Space, what string, want twin) {
	t.Helper()
	for i, p := range universe {
		if got := p.in(s, want.set); got != want.has[i] {
			t.Fatalf("%s: contains %v is %t", what, p, got)
		}
	}
}

func forSeeds(t *testing.T, test func(*flowset.Space, policytest.Rand, twin)) {
	seed := 0
	defer func() {
		if t.Failed() {
			t.Logf("seed %d", seed)
		}
	}()
	for ; seed < 100; seed++ {
		s, r := flowset.NewSpace(flowset.DefaultBudget), policytest.Seed(seed)
		test(s, r, random(s, r, 3))
	}
}

func TestAlgebra(t *testing.T) {
	forSeeds(t, func(s *flowset.Space, r policytest.Rand, a twin) {
		agree(t, s, "And, Or and Minus", a)
		b := random(s, r, 2)
		if (a.set == flowset.Empty) == slices.Contains(a.has, true) || s.Or(s.Minus(a.set, b.set), s.And(b.set, a.set)) != a.set {
			t.Fatal("equal sets are different nodes")
		}
	})
}

func TestForget(t *testing.T) {
	forSeeds(t, func(s *flowset.Space, _ policytest.Rand, a twin) {
		for _, c := range []struct {
			name  string
			set   flowset.Set
			blank func(*point)
		}{
			{"Forget(DstPort)", s.Forget(a.set, flowset.DstPort), func(p *point) { p.DstPort = 0 }},
			{"Forget(Proto, Dst)", s.Forget(a.set, flowset.Proto, flowset.Dst), func(p *point) { p.Proto, p.Dst = 0, netip.Addr{} }},
			{"ForgetLive", s.ForgetLive(a.set), func(p *point) { p.member = false }},
		} {
			seen := map[point]bool{}
			for i, p := range universe {
				c.blank(&p)
				seen[p] = seen[p] || a.has[i]
			}
			agree(t, s, c.name, newTwin(c.set, func(_ int, p point) bool { c.blank(&p); return seen[p] }))
		}
		if s.Minus(a.set, s.Hull(a.set)) != flowset.Empty {
			t.Fatal("the hull does not cover the set")
		}
	})
}

func TestGraft(t *testing.T) {
	from := netip.MustParsePrefix("10.0.0.0/24")
	forSeeds(t, func(s *flowset.Space, r policytest.Rand, a twin) {
		to := netip.MustParsePrefix(policytest.Pick(r, "0.0.0.0/24", "192.0.2.0/24", "255.255.255.0/24"))
		moved := s.Graft(a.set, flowset.Src, from, to)
		for i, p := range universe {
			if from.Contains(p.Src) {
				if p.Src = packet.Graft(to, p.Src); p.in(s, moved) != a.has[i] {
					t.Fatalf("after the move to %s, contains %v is %t", to, p, !a.has[i])
				}
			}
		}
		if s.Graft(moved, flowset.Src, to, from) != s.And(a.set, s.Addrs(flowset.Src, addrset.OfPrefixes(from))) ||
			s.Minus(moved, s.Addrs(flowset.Src, addrset.OfPrefixes(to))) != flowset.Empty {
			t.Fatalf("the move to %s adds flows", to)
		}
	})
}

func TestPiecesPartitionTheSet(t *testing.T) {
	forSeeds(t, func(s *flowset.Space, _ policytest.Rand, a twin) {
		pieces, all := s.Pieces(a.set, 10_000)
		union := flowset.Empty
		for _, p := range pieces {
			set := s.And(s.Boxes(p.Box), p.Live)
			if set == flowset.Empty || s.Overlap(union, set) {
				t.Fatalf("piece %v is empty or overlaps another", p)
			}
			union = s.Or(union, set)
		}
		if !all || union != a.set {
			t.Fatal("the pieces do not add up to the set")
		}
		if n := len(pieces) - 1; n > 0 {
			if some, all := s.Pieces(a.set, n); all || len(some) != n {
				t.Fatalf("a limit of %d gives %d pieces, and all is %t", n, len(some), all)
			}
		}
	})
}

func TestFirstMatch(t *testing.T) {
	forSeeds(t, func(s *flowset.Space, r policytest.Rand, _ twin) {
		var rules []flowset.Rule
		var twins []twin
		for i := range r.IntN(9) {
			twins = append(twins, random(s, r, 1))
			rules = append(rules, flowset.Rule{Match: twins[i].set, Picks: r.OneIn(2)})
		}
		agree(t, s, "FirstMatch", newTwin(s.FirstMatch(rules), func(i int, _ point) bool {
			first := slices.IndexFunc(twins, func(m twin) bool { return m.has[i] })
			return first >= 0 && rules[first].Picks
		}))
	})
}

func TestExampleIsInTheSet(t *testing.T) {
	forSeeds(t, func(s *flowset.Space, _ policytest.Rand, a twin) {
		// Other protocols have no ports, so no packet shows a condition on theirs.
		set := s.And(a.set, s.Numbers(flowset.Proto, packet.One(6), packet.One(17), packet.One(132)))
		if set == flowset.Empty {
			return
		}
		h, facts := s.Example(set)
		if p := (point{h, slices.Contains(facts, flowset.Fact{Membership: group, Holds: true})}); !p.in(s, set) {
			t.Fatalf("the example %v is outside the set", p)
		}
	})
}

func TestBudget(t *testing.T) {
	for budget, want := range map[int]error{20: flowset.ErrBudget, 100_000: nil} {
		s := flowset.NewSpace(budget)
		if err := s.Try(func() { random(s, policytest.Seed(1), 4) }); !errors.Is(err, want) {
			t.Errorf("budget %d: got %v, want %v", budget, err, want)
		}
	}
}

func TestTryPassesOtherPanicsOn(t *testing.T) {
	defer func() {
		if got := recover(); got != "bug" {
			t.Errorf("recovered %v", got)
		}
	}()
	_ = flowset.NewSpace(1).Try(func() { panic("bug") })
}
