package analyze

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/compile"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// Extent says how much may pass from one zone to another.
type Extent string

// The extents.
const (
	PassesNothing Extent = "nothing"
	PassesSome    Extent = "some"
	PassesAll     Extent = "all"
	// Unjudged is for zones whose flows no device sees, and TooCostly for those past the budget.
	Unjudged  Extent = "unjudged"
	TooCostly Extent = "too-costly"
	// Pending is for a pair that has yet to be asked about.
	Pending Extent = "pending"
)

// Passage is what may pass from one zone to another. It is judged like a test: by the devices that
// bind either zone and the hosts at either end, all taken as enforcing, and for any members of live groups.
type Passage struct {
	Extent Extent `json:"extent" enum:"nothing,some,all,unjudged,too-costly,pending"`
	// Services has all that some flow may use. Narrowed says that not all of them pass between all addresses.
	Services string `json:"services,omitempty"`
	Narrowed bool   `json:"narrowed,omitempty"`
}

// Decider is an entry of the policy that decides some of the flows between two zones.
type Decider struct {
	// Origin is nil for what no entry matches.
	*policy.Origin
	Verdict packet.Verb `json:"verdict"`
	// Services are those that are left for the entry to decide there.
	Services string `json:"services"`
	// On has the devices and templates on which it does, and those that run the same program.
	On []string `json:"-"`
}

// Matrix answers for pairs of zones, of which either may be "fw". It is not safe for concurrent use.
type Matrix struct {
	revision *Revision
	scope    policy.Scope
	// kinds has one device for all that are alike, with the addresses of them all. So the work does not grow with the fleet.
	kinds []*policy.Device
	alike map[*policy.Device][]string
	space *reach.Space
}

// Matrix returns the matrix of one device, or of the fleet if that is nil.
func (r *Revision) Matrix(only *policy.Device) *Matrix {
	m, devices := &Matrix{revision: r, alike: map[*policy.Device][]string{}}, policy.Sorted(r.Policy.Devices)
	if only != nil {
		m.scope, devices = policy.Scope{only.Name}, []*policy.Device{only}
	}
	for _, group := range r.kindsOf(devices) {
		all := *group[0]
		var bounds []addrset.Set
		for _, d := range group {
			bounds, m.alike[&all] = append(bounds, d.Bounds), append(m.alike[&all], d.Name)
		}
		if len(group) > 1 { // One's own addresses are a neighbour's to the others.
			all.Addresses, all.Bounds = addrset.Set{}, all.Bounds.Union(bounds...)
		}
		m.kinds = append(m.kinds, &all)
	}
	return m
}

// kindsOf gathers the devices that differ only in their names and addresses.
func (r *Revision) kindsOf(devices []*policy.Device) (kinds [][]*policy.Device) {
	type kind struct {
		compiled  *compile.Compiled
		class     policy.Class
		unbounded bool
	}
	index := map[kind]int{}
	for _, d := range devices {
		k := kind{r.Devices[d.Name], d.Class, d.Bounds.IsZero()}
		if _, ok := index[k]; !ok {
			index[k], kinds = len(kinds), append(kinds, nil)
		}
		kinds[index[k]] = append(kinds[index[k]], d)
	}
	return kinds
}

// between calls f with the ways in which devices see a pair's flows, and reports whether that stayed within the budget.
func (m *Matrix) between(source, dest string, f func(paths, []crossing)) bool {
	fresh := m.space == nil
	if fresh {
		m.space = reach.NewSpace(flowset.DefaultBudget)
	}
	t := tester{paths: paths{m.space, m.revision, m.kinds}}
	end := func(zone string, field flowset.Field) part {
		parts := t.parts([]policy.Selector{{Zone: zone}}, field)
		return parts[slices.IndexFunc(parts, func(p part) bool { return p.zone == m.revision.Policy.Zones[zone] })]
	}
	err := m.space.Try(func() {
		src, dst := end(source, flowset.Src), end(dest, flowset.Dst)
		flows := t.Minus(t.Real(t.And(src.flows, dst.flows)), t.Boxes(packet.LinkControl...))
		if flows == flowset.Empty || source == policy.FW && dest == policy.FW {
			f(t.paths, nil)
		} else {
			f(t.paths, t.crossings(src.zone, dst.zone, flows, m.scope))
		}
	})
	if err == nil {
		return true
	}
	m.space = nil
	return !fresh && m.between(source, dest, f) // Earlier pairs may have spent the budget.
}

// Passage says what may pass between two zones of the policy.
func (m *Matrix) Passage(source, dest string) (out Passage) {
	if !m.between(source, dest, func(p paths, crossings []crossing) {
		var seen, refused, passing flowset.Set
		for _, c := range crossings {
			here := p.refuses(c)
			seen, refused, passing = p.Or(seen, c.sees), p.Or(refused, here), p.Or(passing, p.Minus(c.sees, here))
		}
		// Each device's "fw" is a different place, so none can refuse for another.
		if source != policy.FW && dest != policy.FW {
			passing = p.Minus(seen, refused)
		}
		switch {
		case seen == flowset.Empty:
			out = Passage{Extent: Unjudged}
		case passing == flowset.Empty:
			out = Passage{Extent: PassesNothing}
		case refused == flowset.Empty:
			out = Passage{Extent: PassesAll}
		default:
			out = Passage{PassesSome, p.servicesOf(passing), p.Overlap(refused, p.anyAddress(passing))}
		}
	}) {
		return Passage{Extent: TooCostly}
	}
	return out
}

func (p paths) anyAddress(flows flowset.Set) flowset.Set {
	return p.Forget(p.ForgetLive(flows), flowset.Src, flowset.Dst)
}

// servicesOf names the services that some of the flows use.
func (p paths) servicesOf(flows flowset.Set) string {
	c := comparer{Space: p.Space, services: slices.Concat(policy.Sorted(p.Policy.Services), policy.BuiltinServices())}
	words := func(family packet.Family) string {
		everything := p.Boxes(packet.Everything(family))
		services := p.And(p.anyAddress(flows), everything)
		if services == flowset.Empty {
			return ""
		}
		// What IP itself needs was left out of the question, and is no exception to "any service".
		if p.Overlap(services, p.Numbers(flowset.Proto, packet.One(unassigned))) {
			services = p.Or(services, p.And(everything, p.anyAddress(p.Boxes(packet.LinkControl...))))
		}
		return c.serviceWords(family, services)
	}
	v4, v6 := words(packet.IPv4), words(packet.IPv6)
	if v4 == v6 || v4 == "" || v6 == "" {
		return cmp.Or(v4, v6)
	}
	return v4 + "; over IPv6 " + v6
}

// Deciders returns the first so many of the entries that decide between two zones, in the order in
// which they are tried, and how many more there are. It returns none if that is too costly.
func (m *Matrix) Deciders(source, dest string, limit int) (out []Decider, omitted int) {
	type entry struct {
		pos     policy.Pos
		verdict packet.Verb
	}
	if !m.between(source, dest, func(p paths, crossings []crossing) {
		flows, found, on := map[entry]flowset.Set{}, map[entry]*policy.Origin{}, map[entry]map[*policy.Device]bool{}
		for _, c := range crossings {
			p.decisions(c, func(origin *policy.Origin, verdict packet.Verb, decided flowset.Set) {
				e := entry{verdict: verdict}
				if origin != nil {
					e.pos = origin.Pos
				}
				if on[e] == nil {
					on[e] = map[*policy.Device]bool{}
				}
				flows[e], found[e], on[e][c.device] = p.Or(flows[e], p.anyAddress(decided)), origin, true
			})
		}
		turn := map[policy.Pos]int{}
		for i, rule := range slices.Backward(p.Policy.Filter()) {
			turn[rule.Pos] = i - math.MaxInt // What no entry matches comes last, at zero.
		}
		entries := slices.SortedFunc(maps.Keys(found), func(a, b entry) int {
			return cmp.Or(cmp.Compare(turn[a.pos], turn[b.pos]), cmp.Compare(a.verdict, b.verdict))
		})
		out, omitted = nil, max(len(entries)-limit, 0)
		for _, e := range entries[:len(entries)-omitted] {
			d := Decider{Origin: found[e], Verdict: e.verdict, Services: p.servicesOf(flows[e])}
			for kind := range on[e] {
				d.On = append(d.On, m.alike[kind]...)
			}
			slices.Sort(d.On)
			out = append(out, d)
		}
	}) {
		return nil, 0
	}
	return out, omitted
}

// decisions yields each part of a crossing's flows with the entry that decides it, which is nil if none does.
func (p paths) decisions(c crossing, yield func(*policy.Origin, packet.Verb, flowset.Set)) {
	compiled := p.Devices[c.device.Name]
	t, first := compiled.Enforcing, comparer{Space: p.Space}
	for _, in := range c.in {
		for _, out := range c.out {
			left := c.sees
			decide := func(src, dst *program.Class, flows flowset.Set) {
				list := p.List(t, in, src, out, dst)
				for step, decided := range first.firstMatches(list, flows) {
					var origin *policy.Origin
					if step.Case >= 0 {
						origin = compiled.Origins[program.Filter][list.Cases[step.Case].Index]
					}
					yield(origin, step.Action.Verb, decided)
				}
				left = p.Minus(left, flows)
			}
			for _, src := range t.Source.On(in) {
				for _, dst := range t.Dest.On(out) {
					if flows := p.And(c.sees, p.Between(src.Addrs, dst.Addrs)); flows != flowset.Empty {
						decide(&src, &dst, flows)
					}
				}
			}
			decide(nil, nil, left)
		}
	}
}
