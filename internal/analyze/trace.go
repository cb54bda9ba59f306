package analyze

import (
	"cmp"
	"net/netip"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

// Machine is a device of a running fleet. Several may share a template.
type Machine struct {
	Name   string
	Device *policy.Device
	Situation
}

// place is where on a flow's way a machine stands. A policy has no map of the network, so it follows
// from the machine's addresses, and from the zones that it binds.
type place int

const (
	atSource place = iota
	// nearSource binds the source's zone, between binds neither, and nearDest only the destination's.
	nearSource
	between
	nearDest
	atDest
	aside
)

// stop is a machine's answer, with what tells where it stands.
type stop struct {
	Explanation
	place              place
	fromBound, toBound bool
	// leaving is the header as it goes on.
	leaving packet.Header
}

// joins reports whether the machine binds the zones of both ends.
func (s stop) joins() bool { return s.fromBound && s.toBound }

// Trace follows a flow through a fleet from the addresses that its client used, and returns the
// answer of each machine that may judge it, in order. Each sees it as those before have translated it.
func (r *Revision) Trace(q Question, machines []Machine) (answers []Explanation, err error) {
	machines = slices.Clone(machines)
	entered, complete := false, false
	for {
		var next []stop
		for _, m := range machines {
			s, err := r.stopAt(m, q)
			switch {
			case err != nil:
				return nil, err
			case s.place == aside || next != nil && s.place > next[0].place:
			case next != nil && s.place == next[0].place:
				next = append(next, s)
			default:
				next = []stop{s}
			}
		}
		if next == nil {
			return answers, nil
		}

		// Of the machines at one place, those that are known to lead on are the way. Twins all see the same header.
		leads := func(s stop) bool { return s.joins() || len(s.Translations) > 0 }
		known, leaving := slices.ContainsFunc(next, leads), packet.Header{}
		for _, s := range next {
			machines = slices.DeleteFunc(machines, func(m Machine) bool { return m.Name == s.Device })
			forwards := s.place != atSource && s.place != atDest
			// Once the way is known without it, a machine may lie on it all the same. That only matters if it refuses.
			s.Perhaps = forwards && !s.joins() && (complete || s.place == between || known && !leads(s) || entered && s.place == nearSource)
			if !s.Perhaps || s.Verdict != packet.Accept {
				answers = append(answers, s.Explanation)
			}
			if !s.Perhaps && len(s.Translations) > 0 && !leaving.Src.IsValid() {
				leaving = s.leaving
			}
		}
		entered = entered || next[0].place == nearSource
		complete = complete || slices.ContainsFunc(next, stop.joins)
		if leaving.Src.IsValid() {
			if q.From, q.To = leaving.Src.String(), leaving.Dst.String(); leaving.Proto.HasPorts() {
				q.Service = leaving.Service().String()
			}
		}
	}
}

func (r *Revision) stopAt(m Machine, q Question) (s stop, err error) {
	own := m.Device.Addresses.Union(m.Addresses)
	from, _ := netip.ParseAddr(q.From) // Explain says what is wrong with these.
	to, _ := netip.ParseAddr(q.To)
	if from.IsValid() && to.IsValid() && !m.Device.Forwards() && !own.Contains(from) && !own.Contains(to) {
		return stop{place: aside}, nil
	}
	if s.Explanation, err = r.Explain(m.Device, q, m.Situation); err != nil {
		return s, err
	}
	s.Device, s.leaving = m.Name, s.left
	e := Evaluator{Policy: r.Policy, Device: m.Device}
	bound := func(iface string, a netip.Addr) bool {
		return iface != "" && slices.ContainsFunc(e.Zones(iface, a), func(z *policy.Zone) bool { return slices.Contains(m.Device.Link(iface).Zones, m.Device.Anchor(z)) })
	}
	f := s.Flow
	s.fromBound, s.toBound = bound(f.In, f.Src), bound(f.Out, f.Dst)
	_, wild := packet.Pattern(f.In).Prefix()
	turnsBack := s.fromBound && routedWithin(r.Policy, f.Src, f.Dst) || wild && !s.fromBound && m.Device.FiltersForwarded()
	switch {
	case f.In == "":
		s.place = atSource
	case f.Out == "":
		s.place = atDest
	case len(s.Translations) == 0 && f.In == f.Out && !turnsBack:
		s.place = aside
	case s.fromBound:
		s.place = nearSource
	case s.toBound:
		s.place = nearDest
	default:
		s.place = between
	}
	return s, nil
}

// routedWithin reports whether two addresses behind one interface need a router to reach each other.
func routedWithin(p *policy.Policy, src, dst netip.Addr) bool {
	owner := p.Owner(src)
	return owner != p.Owner(dst) || owner != nil && !slices.ContainsFunc(owner.Subnets, func(s netip.Prefix) bool { return s.Contains(src) && s.Contains(dst) })
}

// egressAddress guesses which of the device's addresses masquerades a flow: the one most like the destination's zone.
func (x explainer) egressAddress(f packet.Flow) netip.Addr {
	candidates := f.Family().Part(x.own)
	var home addrset.Set
	for _, z := range x.Device.Link(f.Out).Zones {
		if home = home.Union(z.Owned); len(z.Subnets) == 0 {
			home = home.Union(x.Policy.Unowned)
		}
	}
	var best netip.Addr
	for _, r := range candidates.Intersect(home).Ranges() {
		if !best.IsValid() || best.IsPrivate() != f.Dst.IsPrivate() && r.From().IsPrivate() == f.Dst.IsPrivate() {
			best = r.From()
		}
	}
	return cmp.Or(best, x.ownAddress(f.Family()))
}
