package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/policy"
)

func (s *session) groups() *cobra.Command {
	var isLocal, members bool
	var state string
	list := s.command("list", "List the groups", "sluice groups list", 0, 0, func(ctx context.Context, _ []string) (err error) {
		var list api.Groups
		if isLocal {
			list, err = localGroups(state)
		} else {
			list, err = get[api.Groups](ctx, s, "/v1/groups")
			err = orLocal(err)
		}
		if err != nil {
			return err
		}
		return report(s, list, func() { s.printGroups(list.Groups) })
	})
	show := s.command("show GROUP", "Show a group's source, age, next refresh and recent changes", "sluice groups show cdn", 1, 1,
		func(ctx context.Context, args []string) (err error) {
			var g api.Group
			if isLocal {
				g, err = localGroup(state, args[0])
			} else {
				g, err = get[api.Group](ctx, s, "/v1/groups/"+segment(args[0]))
				err = orLocal(err)
			}
			if err != nil {
				return err
			}
			return report(s, g, func() {
				if !members {
					s.printGroup(g)
					return
				}
				for _, member := range g.Members {
					s.printf("%s", member)
				}
			})
		})
	show.Flags().BoolVar(&members, "members", false, "print only the members, one on each line")
	for _, cmd := range []*cobra.Command{list, show} {
		cmd.Flags().BoolVar(&isLocal, "local", false, "read the groups that this machine resolves itself, with no server")
		cmd.Flags().StringVar(&state, "state", defaultStateDir, "with --local, the `directory` of this machine's state")
	}

	act := func(verb, short string) *cobra.Command {
		return s.command(verb+" GROUP", short, "sluice groups "+verb+" cdn", 1, 1, func(ctx context.Context, args []string) error {
			g, err := post[api.Group](ctx, s, "/v1/groups/"+segment(args[0])+"/"+verb, api.Nothing{})
			if err == nil {
				err = report(s, g, func() { s.printGroup(g) })
			}
			if err == nil && g.Stale {
				err = fmt.Errorf("group %s keeps its last members: %s; %s", g.Name, oneLine(g.Reason), staleRemedy(g))
			}
			return err
		})
	}
	accept := act("accept", "Take the suspect result that is being held back")
	accept.Flags().BoolP("yes", "y", false, "has no effect, as this does not ask")
	return group("groups", "Look at address groups and refresh them", list, show, act("refresh", "Ask a group's source now, and return with the result"), accept)
}

func localGroups(state string) (list api.Groups, err error) {
	groups, err := storedGroups(state)
	for _, name := range slices.Sorted(maps.Keys(groups)) {
		list.Groups = append(list.Groups, api.NewGroup(groups[name]))
	}
	return list, err
}

func localGroup(state, name string) (api.Group, error) {
	groups, err := storedGroups(state)
	g, ok := groups[name]
	if !ok {
		return api.Group{}, cmp.Or(err, policy.Unknown("group", name, slices.Collect(maps.Keys(groups))))
	}
	out := api.NewGroup(g)
	out.Members = g.Members.Strings()
	return out, nil
}

func staleRemedy(g api.Group) string {
	if g.SuspectRanges != nil {
		return fmt.Sprintf(`if the new result (%s) is right, take it with "sluice groups accept '%s'"`, plural(*g.SuspectRanges, "range"), g.Name)
	}
	return "mend its source, which is tried again " + relative(g.Next)
}

func (s *session) printGroups(groups []api.Group) {
	rows := [][]string{{"GROUP", "TYPE", "IPV4", "IPV6", "REFRESHED", "STATE"}}
	for _, g := range groups {
		refreshed, state := relative(g.Refreshed), "ok"
		if g.Type == live.Static {
			refreshed = "-"
		}
		if g.Stale {
			state = "stale: " + g.Reason
		}
		rows = append(rows, []string{g.Name, string(g.Type), strconv.Itoa(g.IPv4Ranges), strconv.Itoa(g.IPv6Ranges), refreshed, state})
	}
	s.table(rows)
}

func (s *session) printGroup(g api.Group) {
	rows := [][]string{
		{"group", g.Name},
		{"type", string(g.Type) + " " + names(g.Definition)},
		{"source", g.Source},
		{"ranges", fmt.Sprintf("%d IPv4, %d IPv6", g.IPv4Ranges, g.IPv6Ranges)},
	}
	if len(g.Members) > 0 {
		rows = append(rows, []string{"members", names(g.Members)})
	}
	if g.Type != live.Static {
		rows = append(rows, []string{"refreshed", relative(g.Refreshed)}, []string{"next refresh", relative(g.Next)})
	}
	if g.Stale {
		rows = append(rows, []string{"stale", g.Reason}, []string{"remedy", staleRemedy(g)})
	}
	for _, c := range g.Changes {
		rows = append(rows, []string{"changed", fmt.Sprintf("%s: %d added, %d removed", relative(c.At), c.Added, c.Removed)})
	}
	s.table(rows)
}
