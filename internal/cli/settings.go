package cli

import (
	"context"
	"math"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
)

func (s *session) settings() *cobra.Command {
	return group("settings", "Move a module's ports on one device, or change who may reach them", s.settingsSet(), s.settingsUnset(), s.settingsList())
}

// settingsCommand returns a command whose arguments, after the device and the module, complete a change.
func (s *session) settingsCommand(use, short, example string, least int, complete func(c *api.SettingsChange, args []string) error) *cobra.Command {
	var sub submission
	var dryRun bool
	cmd := s.command(use, short, example, least, math.MaxInt, func(ctx context.Context, args []string) (err error) {
		sub.Settings = &api.SettingsChange{Device: args[0], Module: args[1]}
		if len(args) > 2 {
			if sub.Settings.Kind, err = policy.ParseSettingKind(args[2]); err != nil {
				return usageError{err}
			}
		}
		if err := complete(sub.Settings, args[min(len(args), 3):]); err != nil {
			return err
		}
		if dryRun {
			return s.showPlan(ctx, review{format: "text"}, func() (api.Proposal, error) { return sub.Proposal, nil })
		}
		sub.yes = sub.yes || !s.onTerminal() // The command line says all that it does.
		return s.submit(ctx, sub)
	})
	sub.flags(cmd)
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "show the plan, and store nothing")
	return cmd
}

func (s *session) settingsSet() *cobra.Command {
	return s.settingsCommand("set DEVICE MODULE {ports|expose} PORT=VALUE...", "Check settings, store them as a new revision, and roll that out",
		"sluice settings set git1 forge ports 2222=222\n  sluice settings set git1 forge expose 2222=staff,guest 3000=none", 4,
		func(c *api.SettingsChange, args []string) error {
			for _, arg := range args {
				reference, value, ok := strings.Cut(arg, "=")
				values := strings.FieldsFunc(value, func(r rune) bool { return r == ',' || r == ' ' })
				if !ok || len(values) == 0 {
					return usage("%q has no value; write it like %s", arg, map[policy.SettingKind]string{policy.Ports: "2222=222", policy.Expose: "2222=staff,guest or 2222=none"}[c.Kind])
				}
				c.Set = append(c.Set, analyze.Assignment{Reference: strings.TrimSpace(reference), Values: values})
			}
			return nil
		})
}

func (s *session) settingsUnset() *cobra.Command {
	return s.settingsCommand("unset DEVICE MODULE [{ports|expose} [PORT...]]", "Remove stored settings", "sluice settings unset git1 forge ports 2222", 2,
		func(c *api.SettingsChange, args []string) error {
			c.Unset, c.References = true, args
			return nil
		})
}

func (s *session) settingsList() *cobra.Command {
	return s.command("list [DEVICE]", "List the settings, stored and in the policy", "sluice settings list git1", 0, 1,
		func(ctx context.Context, args []string) error {
			list, err := get[api.Settings](ctx, s, "/v1/settings")
			if err != nil {
				return err
			}
			if len(args) == 1 {
				list.Settings = slices.DeleteFunc(list.Settings, func(setting policy.Setting) bool { return setting.Device != args[0] })
				if len(list.Settings) == 0 {
					// This refuses a mistyped name. Settings may outlive their device, so it is not asked first.
					if _, err := get[api.Modules](ctx, s, deviceRoute(args[0], "modules")); err != nil {
						return err
					}
				}
			}
			return report(s, list, func() { s.printSettings(list.Settings) })
		})
}

func (s *session) printSettings(settings []policy.Setting) {
	if len(settings) == 0 {
		s.printf(`No settings. Make one with "sluice settings set".`)
		return
	}
	stored := map[policy.SettingKey]bool{}
	for _, setting := range settings {
		stored[setting.SettingKey] = stored[setting.SettingKey] || setting.Pos == nil
	}
	rows := [][]string{{"DEVICE", "MODULE", "SETTING", "MAPPING", "VALUE", "FROM", "NOTES"}}
	for _, setting := range settings {
		from, note := "stored", ""
		if setting.Pos != nil {
			from = setting.Pos.Short()
		}
		if setting.Unusable() {
			note = "unusable: " + setting.Problem
		} else if setting.Pos != nil && stored[setting.SettingKey] {
			note = "overridden until the next apply"
		}
		rows = append(rows, []string{setting.Device, setting.Module, string(setting.Kind), setting.Mapping.String(), setting.Value(), from, note})
	}
	s.table(rows)
}

func (s *session) printDegraded(degraded []analyze.Degradation) {
	for _, d := range degraded[:min(len(degraded), maxChanges)] {
		s.paint(bad, "Degraded: %s is unusable: %s.", &d.Setting, oneLine(d.Problem))
		s.printf("  The module gains no opening there until it is mended: %s", d.Mend)
	}
	s.printRest(len(degraded))
}
