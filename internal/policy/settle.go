package policy

import (
	"fmt"
	"slices"
	"strings"

	"sluice/internal/module"
)

// settle works out every workload's ports from its module, the policy's settings and the stored ones.
// A mistake in the text refuses the policy. One in a stored setting only makes that setting unusable.
func (p *parser) settle(stored Stored) {
	order := map[*Setting]int{}
	for i, s := range stored.Settings {
		order[&s], p.Stored = i+1, append(p.Stored, &s)
		w, err := p.Workload(s.Device, s.Module)
		if err != nil {
			s.Problem = cause(err)
			continue
		}
		switch now, err := w.Mappings.Resolve(s.Mapping.String()); {
		case err != nil:
			s.Problem = fmt.Sprintf("the module no longer has that mapping, but %s", strings.Join(module.Words(w.Mappings), ", "))
		case s.Kind == Ports && len(w.Containers) == 0:
			s.Problem = cause(module.ErrDaemon)
		default:
			s.Mapping = now[0]
		}
		w.Settings = append(w.Settings, &s)
	}
	had := map[SettingKey]Opened{}
	for _, o := range stored.Had {
		had[SettingKey{Device: o.Device, Module: o.Module, Mapping: o.Mapping}] = o
	}

	for _, d := range Sorted(p.Devices) {
		workloads := Sorted(d.Workloads)
		for _, w := range workloads {
			p.compose(w)
		}
		p.separate(workloads, order)
		for _, w := range workloads {
			if !w.Degraded() {
				continue
			}
			for i := range w.Ports {
				p.confine(&w.Ports[i], had[SettingKey{Device: d.Name, Module: w.Name, Mapping: w.Ports[i].Declared}], w.At)
			}
		}
	}
}

// compose applies a workload's settings. The stored ones come last, and so win.
func (p *parser) compose(w *Workload) {
	place := make(map[module.Mapping]*Port, len(w.Mappings))
	w.Ports = make([]Port, len(w.Mappings))
	for i, m := range w.Mappings {
		w.Ports[i], place[m] = Port{Declared: m, Effective: m, Grants: w.listens[m]}, &w.Ports[i]
	}
	origins := map[Pos]*Origin{}
	for _, s := range w.Settings {
		port, at := place[s.Mapping], w.At
		if s.Pos != nil {
			at = *s.Pos
		}
		switch {
		case port == nil:
		case s.Kind == Ports && s.Unusable():
			port.Withheld = len(w.Containers) > 0
		case s.Kind == Ports:
			port.Effective, port.Move = s.moved(), s
		case !s.Unusable():
			sources, err := p.exposed(s, at)
			if err != nil {
				s.Problem = cause(err)
			}
			if origins[at] == nil {
				origins[at] = &Origin{Pos: at, Section: modulesSection, What: "the expose setting of module " + w.Name}
				if s.Pos == nil {
					origins[at].What = "a stored expose setting of module " + w.Name
				}
			}
			port.Grants = []Grant{{origins[at], sources}}
		}
	}
}

// separate finds the ports of one device that collide, and blames the move that was made last.
func (p *parser) separate(workloads []*Workload, order map[*Setting]int) {
	type claim struct {
		*Workload
		port *Port
	}
	var claims []claim
	for _, w := range workloads {
		for i := range w.Ports {
			if !w.Ports[i].Withheld {
				claims = append(claims, claim{w, &w.Ports[i]})
			}
		}
	}
	rank := func(c claim) int {
		if c.port.Move == nil {
			return -1
		}
		return order[c.port.Move]
	}
	slices.SortStableFunc(claims, func(a, b claim) int { return rank(a) - rank(b) })

	sockets, reported := module.Sockets[claim]{}, map[Pos]bool{}
	for _, c := range claims {
		earlier, taken := sockets.Take(c.port.Effective, c)
		if !taken {
			continue
		}
		other := earlier.Owner
		why := fmt.Sprintf("%s is taken by %s of module %s", earlier.Service(), earlier.Mapping, other.Name)
		problem := Problem{c.At, fmt.Sprintf("modules %s and %s both need %s on %s", other.Name, c.Name, earlier.Service(), c.Device.Name), "move one of the two with ports"}
		switch move := c.port.Move; {
		case move != nil && move.Pos == nil:
			move.Problem, c.port.Withheld = why, true
			continue
		case move != nil:
			problem = Problem{*move.Pos, fmt.Sprintf("%s is refused: %s", move, why), "choose a port that is free there"}
		}
		if !reported[problem.Pos] {
			reported[problem.Pos], p.problems = true, append(p.problems, problem)
		}
	}
}

// confine leaves a degraded module's port open only to those who could reach it before and still may.
func (p *parser) confine(port *Port, had Opened, at Pos) {
	var before []Selector
	if !port.Withheld && had.Port == port.Effective.Machine {
		before, _ = p.exposed(&Setting{Sources: had.Sources}, at) // What is gone is not kept.
	}
	grants := port.Grants
	port.Grants = nil
	for _, g := range grants {
		kept := Grant{Origin: g.Origin}
		for _, now := range g.Sources {
			for _, was := range before {
				if p.includes(was, now) {
					kept.Sources = append(kept.Sources, now)
				} else if p.includes(now, was) {
					kept.Sources = append(kept.Sources, was)
				}
			}
		}
		port.Grants = append(port.Grants, kept)
	}
}

// includes reports whether one selector surely matches all that another does.
func (p *Policy) includes(wide, narrow Selector) bool {
	inZone := wide.Zone == All || narrow.Zone != All && slices.Contains(p.Zones[narrow.Zone].Lineage(), wide.Zone)
	return inZone && (wide.Group == nil && wide.Addrs.IsZero() || wide.Group != nil && wide.Group == narrow.Group || !narrow.Addrs.IsZero() && wide.Addrs.Covers(narrow.Addrs))
}
