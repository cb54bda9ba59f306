package cli

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/api"
	"sluice/internal/policy"
	"sluice/internal/rollout"
)

func (s *session) status() *cobra.Command {
	var all bool
	cmd := s.command("status", "Show the fleet: who runs what, what is held, and for whom", "sluice status", 0, 0,
		func(ctx context.Context, _ []string) error {
			status, err := get[api.Status](ctx, s, "/v1/status")
			if err != nil {
				return err
			}
			return report(s, status, func() { s.printStatus(status, all) })
		})
	cmd.Flags().BoolVar(&all, "all", false, "list every device, however many there are")
	return cmd
}

func deviceNotes(d api.DeviceStatus) string {
	var notes []string
	for _, note := range []struct {
		applies bool
		text    string
	}{
		{d.Error != "", "error: " + d.Error},
		{d.Paused, pauseWords(d.Pause)},
		{len(d.Degraded) > 0, "degraded: " + names(d.Degraded)},
		{d.Skipped, "skipped"},
		{d.Mode == api.Adopted, "adopted"},
		{len(d.HeldFor) > 0, "holds openings for " + names(append(slices.Clip(d.HeldFor), make([]string, d.HeldForMore)...))}, // Only the first few are shown.,
		{d.Coarse, "holds more than it must"},
		{d.Phase == rollout.Unmanaged, "not in the policy"},
		{d.Warning != "", d.Warning},
		{d.Drift.Repairs > 0, fmt.Sprintf("%s of drift, the last %s: %s", plural(d.Drift.Repairs, "repair"), relative(d.Drift.Last), d.Drift.What)},
	} {
		if note.applies {
			notes = append(notes, note.text)
		}
	}
	for _, f := range d.Firewalls {
		notes = append(append(notes, f.Name+" is active"), f.Problems...)
	}
	return strings.Join(notes, "; ")
}

func pauseWords(p *api.Pause) string {
	if p == nil || p.Until.IsZero() {
		return "paused"
	}
	return "paused, resumes " + relative(p.Until)
}

func (s *session) printStatus(st api.Status, all bool) {
	switch {
	case st.Revision == 0:
		s.printf(`No policy yet. Start with "sluice apply POLICY".`)
	case st.Converged:
		s.paint(good, "Revision %d, generation %d: converged.", st.Revision, st.Generation)
	default:
		s.paint(notable, "Revision %d, generation %d: waiting for %s.", st.Revision, st.Generation, names(st.WaitingFor))
	}
	var paused []string
	for _, d := range st.Devices {
		if d.Paused {
			paused = append(paused, d.Name)
		}
	}
	if paused != nil {
		s.paint(bad, "Paused, and filtering nothing: %s.", names(paused))
	}
	if st.Blocks > 0 {
		s.printf(`%s in force; see "sluice blocks".`, plural(st.Blocks, "block"))
	}
	s.printWaived(st.Waived)
	s.printMoves(st.Moves)
	s.printHeld(st.Held)
	s.printDegraded(st.Degraded)
	for _, g := range st.StaleGroups {
		s.printf("Group %s is stale, with members from %s: %s", g.Name, relative(g.Refreshed), oneLine(g.Reason))
	}
	if len(st.Devices) == 0 {
		return
	}

	// In a long list, trouble comes first.
	devices := slices.Clone(st.Devices)
	if rank := func(d api.DeviceStatus) int {
		return slices.Index([]bool{d.Error != "" || d.Paused, slices.Contains(st.WaitingFor, d.Name), len(d.Degraded) > 0 || d.Warning != "", deviceNotes(d) != "", !d.Online && d.Phase != rollout.Unenrolled, d.Online, true}, true)
	}; len(devices) > maxChanges && !all {
		ranks := map[string]int{}
		for _, d := range devices {
			ranks[d.Name] = rank(d)
		}
		slices.SortStableFunc(devices, func(a, b api.DeviceStatus) int { return ranks[a.Name] - ranks[b.Name] })
		devices = devices[:maxChanges]
	}
	rows := [][]string{{"DEVICE", "PHASE", "GENERATION", "CONTACT", "NOTES"}}
	for _, d := range devices {
		generation, contact := "-", "-"
		if d.Program != "" {
			generation = strconv.Itoa(d.Generation)
		}
		switch {
		case d.Online:
			contact = "online"
		case !d.LastSeen.IsZero():
			contact = "offline, seen " + relative(d.LastSeen)
		case d.Phase != rollout.Unenrolled:
			contact = "offline"
		}
		rows = append(rows, []string{d.Name, string(d.Phase), generation, contact, deviceNotes(d)})
	}
	s.printf("")
	s.table(rows)
	if len(devices) < len(st.Devices) {
		s.printf("... and %d more; --all lists them", len(st.Devices)-len(devices))
	}
}

func (s *session) history() *cobra.Command {
	return s.command("history", "List the revisions, and what else was done to the fleet", "sluice history", 0, 0,
		func(ctx context.Context, _ []string) error {
			history, err := get[api.History](ctx, s, "/v1/history")
			if err != nil {
				return err
			}
			return report(s, history, func() {
				rows := [][]string{{"REVISION", "GENERATION", "TIME", "BY", "ACTION", "MESSAGE"}}
				for _, e := range history.Events {
					rows = append(rows, []string{
						strconv.Itoa(e.Revision), strconv.Itoa(e.Generation), e.Time.UTC().Format(time.RFC3339), e.Author, string(e.Action) + " " + e.Subject, e.Message,
					})
				}
				s.table(rows)
			})
		})
}

func (s *session) export() *cobra.Command {
	return s.command("export [REVISION]", "Print a revision's text, by default the newest", "sluice export > policy.yaml", 0, 1,
		func(ctx context.Context, args []string) error {
			revision := 0
			if len(args) == 1 {
				var err error
				if revision, err = parseRevision(args[0]); err != nil {
					return err
				}
			}
			export, err := get[api.Export](ctx, s, "/v1/policy?revision="+strconv.Itoa(revision))
			if err != nil {
				return err
			}
			return report(s, export, func() {
				_, _ = io.WriteString(s.stdout, policy.Join(export.Files)) // A closed pipe ends the process by itself.
				if len(export.Settings) > 0 {
					s.notef("The revision also has %s, which --json shows.", plural(len(export.Settings), "stored setting"))
				}
			})
		})
}

func parseRevision(text string) (int, error) {
	revision, err := strconv.Atoi(text)
	if err != nil || revision < 1 {
		return 0, usage(`%q is not a revision; give a number that "sluice history" lists`, text)
	}
	return revision, nil
}

func (s *session) rollout() *cobra.Command {
	var yes bool
	skip := s.command("skip DEVICE", "Stop waiting for a device, and waive the guarantee for it until it next connects", "sluice rollout skip core", 1, 1,
		func(ctx context.Context, args []string) error {
			if !yes && s.onTerminal() {
				question := fmt.Sprintf("If %s is still passing traffic, flows that both the old and the new policy deny may get through. Skip it?", printable(args[0]))
				if err := s.confirm(ctx, question); err != nil {
					return err
				}
			}
			status, err := post[api.Status](ctx, s, "/v1/devices/"+segment(args[0])+"/skip", api.Nothing{})
			if err != nil {
				return err
			}
			return report(s, status, func() { s.printStatus(status, false) })
		})
	skip.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return group("rollout", "Steer a rollout that is under way", skip)
}
