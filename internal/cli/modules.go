package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
)

func deviceRoute(name, what string) string { return "/v1/devices/" + url.PathEscape(name) + "/" + what }

func (s *session) modules() *cobra.Command {
	var compose, file string
	show := s.command("show DEVICE", "Show a device's modules: their mappings, and who may reach them",
		"sluice modules show git1\n  sluice modules show git1 --compose forge > compose.override.yaml", 1, 1,
		func(ctx context.Context, args []string) error {
			modules, err := s.findModules(ctx, file, args[0])
			if err != nil {
				return err
			}
			if compose != "" {
				return s.printOverride(modules, compose)
			}
			return report(s, modules, func() { s.printModules(modules) })
		})
	show.Flags().StringVar(&compose, "compose", "", "print the Compose override of this `module`")
	show.Flags().StringVar(&file, "policy", "", "read this `policy`, and ask no server")
	return group("modules", "Look at workloads", show)
}

func (s *session) findModules(ctx context.Context, file, device string) (api.Modules, error) {
	if file == "" {
		return get[api.Modules](ctx, s, deviceRoute(device, "modules"))
	}
	r, err := s.load(file)
	if err != nil {
		return api.Modules{}, err
	}
	d, err := pickDevice(r, device)
	if err != nil {
		return api.Modules{}, err
	}
	return api.NewModules(d), nil
}

func (s *session) printOverride(modules api.Modules, name string) error {
	var known []string
	for _, m := range modules.Modules {
		known = append(known, m.Name)
	}
	i := slices.Index(known, name)
	if i < 0 {
		return fmt.Errorf("%s has an %w", modules.Device, policy.Unknown("module", name, known))
	}
	m := modules.Modules[i]
	if m.Compose == "" {
		return fmt.Errorf("module %s has no containers, and so no Compose override; name another", name)
	}
	return report(s, m, func() {
		for _, d := range m.Unusable {
			s.notef("warning: %s is unusable: %s; %s", &d.Setting, oneLine(d.Problem), d.Mend)
		}
		_, _ = io.WriteString(s.stdout, printable(m.Compose)) // A closed pipe ends the process by itself.
	})
}

func reachWords(e *analyze.Exposure) string { return cmp.Or(names(e.Sources), "nobody") }

func (s *session) printModules(modules api.Modules) {
	if len(modules.Modules) == 0 {
		s.printf("%s runs no module. Name some under its modules in the policy.", modules.Device)
		return
	}
	rows := [][]string{{"MODULE", "STATE", "DECLARED", "PUBLISHED", "OPEN TO"}}
	var unusable []analyze.Degradation
	for _, m := range modules.Modules {
		for _, e := range m.Ports {
			published := cmp.Or(e.Publish, "withheld")
			if m.Compose == "" {
				published = "by a daemon"
			}
			rows = append(rows, []string{m.Name, string(m.State), e.Declared, published, reachWords(&e)})
		}
		unusable = append(unusable, m.Unusable...)
	}
	s.table(rows)
	s.printDegraded(unusable)
}

func (s *session) printPorts(changes []analyze.PortChange) {
	if len(changes) > 0 {
		s.paint(heading, "Ports of modules:")
	}
	words := func(e *analyze.Exposure) string {
		if e.Publish == "" {
			return e.Declared + " withheld"
		}
		return e.Publish + " open to " + reachWords(e)
	}
	for _, c := range changes[:min(len(changes), maxChanges)] {
		switch where := c.Module + " on " + names(c.Devices); {
		case c.Before == nil:
			s.paint(good, "  + %s: %s", where, words(c.After))
		case c.After == nil:
			s.paint(bad, "  - %s: %s", where, words(c.Before))
		default:
			s.paint(notable, "  ~ %s: %s, was %s", where, words(c.After), words(c.Before))
		}
	}
	s.printRest(len(changes))
}

func (s *session) adoption() *cobra.Command {
	return s.command("adoption DEVICE", "Show what enforcing would close on an adopted machine, and suggest rules", "sluice adoption git1", 1, 1,
		func(ctx context.Context, args []string) error {
			a, err := get[api.Adoption](ctx, s, deviceRoute(args[0], "adoption"))
			if err != nil {
				return err
			}
			return report(s, a, func() {
				s.printf("%s is %s.", a.Device, a.Mode)
				s.printAdoption(a)
			})
		})
}

func (s *session) printAdoption(a api.Adoption) {
	if !a.Reported {
		s.printf("%s has not reported, so what enforcing would close there is not known. Start its agent.", a.Device)
		return
	}
	for _, f := range a.Firewalls {
		s.printf("Found on %s: %s, with %s of Sluice's.", a.Device, oneLine(f.Name), plural(f.Openings, "opening"))
		for _, problem := range f.Problems {
			s.printf("  %s", oneLine(problem))
		}
	}
	if a.Omitted > 0 {
		s.printf("%s has %d more sockets and published ports than it reports.", a.Device, a.Omitted)
	}
	if len(a.Ports)+len(a.Traffic) == 0 {
		s.printf("Enforcing closes no port that is in use on %s, and none of the traffic seen there.", a.Device)
	}
	if len(a.Ports) > 0 {
		s.printf("\nPorts in use on %s that enforcing closes:", a.Device)
		rows := [][]string{{"PORT", "HELD BY", "STAYS OPEN TO", "CLOSED TO"}}
		for _, p := range a.Ports[:min(len(a.Ports), maxChanges)] {
			holder := cmp.Or(p.Program, "?")
			if p.Published {
				holder = "a container (" + holder + ")"
			}
			rows = append(rows, []string{p.Service, holder, p.Reach(), names(p.ClosedTo)})
		}
		s.table(rows)
		s.printRest(len(a.Ports))
	}
	if len(a.Traffic) > 0 {
		s.printf("\nTraffic on %s that enforcing refuses, of %s counted:", a.Device, plural(int(a.Counted), "packet"))
		rows := [][]string{{"PACKETS", "FROM", "TO", "SERVICE", "FOR EXAMPLE", "BECAUSE OF"}}
		for _, t := range a.Traffic[:min(len(a.Traffic), maxChanges)] {
			rows = append(rows, []string{strconv.FormatUint(t.Packets, 10), t.Source, t.Dest, t.Service, t.Example.Src.String() + " -> " + t.Example.Dst.String(), t.Reason})
		}
		s.table(rows)
		s.printRest(len(a.Traffic))
	}
	if len(a.Rules) > 0 {
		s.printf("\nRules that keep it open. Where no traffic was seen, choose the ZONE or leave the port closed:")
		for _, rule := range a.Rules[:min(len(a.Rules), maxChanges)] {
			s.printf("  %s", rule)
		}
		s.printRest(len(a.Rules))
	}
}
