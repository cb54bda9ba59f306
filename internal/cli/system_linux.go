package cli

import (
	"context"
	"os"

	"sluice/internal/agent"
	"sluice/internal/live"
	"sluice/internal/nft"
	"sluice/internal/program"
	"sluice/internal/starter"
	"sluice/internal/workload"
)

// These are the steps of otherwise portable commands that need Linux.

func rulesetText(p *program.Program) (string, error) { return nft.Lower(p).Text(), nil }

func storedGroups(state string) (map[string]live.Group, error) { return agent.LocalGroups(state) }

// withSurvey adds the machine's other firewalls, and what holds its ports.
func withSurvey(ctx context.Context, m starter.Machine) (starter.Machine, error) {
	survey := workload.New(workload.Config{}).Look(ctx)
	for _, f := range survey.Firewalls {
		m.Firewalls = append(m.Firewalls, f.Name)
	}
	m.Unsure = os.Geteuid() != 0
	m.Holders = survey.Holders()
	return m, nil
}
