package cli

import (
	"fmt"
	"strings"

	"sluice/internal/analyze"
	"sluice/internal/api"
)

// maxChanges is how many changes of one kind are printed. --json has them all.
const maxChanges = 40

func flowWords(c analyze.Change) string {
	return fmt.Sprintf("%s -> %s: %s", names(c.Source), names(c.Dest), c.Service)
}

func (s *session) printMoves(moves []analyze.Move) {
	for _, m := range moves {
		s.printf("Subnet move: %s from zone %s to zone %s", names(m.Subnets), m.From, m.To)
	}
}

func (s *session) printDiff(d analyze.Diff) {
	s.printMoves(d.Moves)
	for _, kind := range []struct {
		title, mark string
		tone        tone
		changes     []analyze.Change
	}{{"Opens", "+", good, d.Opened}, {"Closes", "-", bad, d.Closed}, {"Translates differently", "~", notable, d.Translated}} {
		if len(kind.changes) > 0 {
			s.paint(heading, "%s:", kind.title)
		}
		for _, c := range kind.changes[:min(len(kind.changes), maxChanges)] {
			s.paint(kind.tone, "  %s %s", kind.mark, flowWords(c))
			if kind.mark == "~" {
				s.printf("      was %s, is %s", c.Before, c.After)
			}
			s.printf("      on %s, because of %s", names(c.Devices), c.Cause)
			s.printf("      for example %s", strings.TrimSpace(analyze.ExampleWords(c.Example)+" "+c.Given))
		}
		s.printRest(len(kind.changes))
	}
	s.printPorts(d.Ports)
	switch {
	case d.Incomplete:
		s.printf("The flows that open and close were too costly to list.")
	case len(d.Opened)+len(d.Closed)+len(d.Translated) == 0 && len(d.Added)+len(d.Groups)+len(d.Ports)+len(d.Bridges) == 0:
		s.printf("No flow opens or closes.")
	}
	for _, list := range []struct {
		title string
		names []string
	}{
		{"Live groups with other members", d.Groups}, {"New devices", d.Added},
		{"Devices with other container bridges, which are open to the machine itself and are not staged", d.Bridges},
		{"Devices that leave the policy", d.Removed}, {"Devices whose program changes", d.Changed},
	} {
		if len(list.names) > 0 {
			s.printf("%s: %s", list.title, names(list.names))
		}
	}
}

func (s *session) printRest(total int) {
	if total > maxChanges {
		s.printf("  ... and %d more; --json lists them all", total-maxChanges)
	}
}

func (s *session) printHeld(held []api.Held) {
	if len(held) > 0 {
		s.paint(heading, "Held:")
	}
	for _, h := range held[:min(len(held), maxChanges)] {
		s.paint(notable, "  = %s", flowWords(h.Change))
		s.printf("      on %s, waiting for %s", names(h.Devices), names(h.WaitingFor))
	}
	s.printRest(len(held))
}

func (s *session) printPlan(p api.Plan) {
	s.warn(p.Warnings)
	if p.Revision == p.Base {
		s.printf("No change: this is revision %d.", p.Base)
	} else {
		s.printDiff(p.Diff)
	}
	for _, setting := range p.Unset[:min(len(p.Unset), maxChanges)] {
		s.printf("No longer stored: %s", &setting)
	}
	s.printRest(len(p.Unset))
	s.printDegraded(p.Degraded)
	for _, a := range p.Adoptions[:min(len(p.Adoptions), maxChanges)] {
		s.printf("%s goes from adopted to enforcing.", a.Device)
		s.printAdoption(a)
	}
	s.printRest(len(p.Adoptions))
	switch {
	case p.Staged:
		closing, opening := p.Phases[0], p.Phases[1]
		s.printf("Staged rollout, in two generations:")
		s.printf("  generation %d closes, on %s", closing.Generation, names(closing.Devices))
		s.printf("  generation %d opens, on %s, once confirmed by %s", opening.Generation, names(opening.Devices), names(opening.WaitsFor))
		s.printHeld(p.Held)
	case len(p.Phases) > 0 && len(p.Phases[0].Devices) > 0:
		s.printf("Rollout in one step, as nothing needs holding: generation %d, on %s", p.Phases[0].Generation, names(p.Phases[0].Devices))
	case p.Revision != p.Base:
		s.printf("No enrolled device has anything to change.")
	}
	if p.Coarse {
		s.printf("The exact hold is past its budget, so more openings wait than must. Nothing that is open now is affected.")
	}
	s.printWaived(p.Waived)
	if len(p.Offline) > 0 {
		s.printf("Offline, and so holding up the rollout: %s", names(p.Offline))
	}
}

func (s *session) printWaived(devices []string) {
	if len(devices) > 0 {
		s.paint(notable, "The guarantee is waived for flows that cross %s, skipped until next connected.", names(devices))
	}
}
