package agent

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"sluice/internal/api"
	"sluice/internal/program"
	"sluice/internal/workload"
)

// Status is how a machine stands, as far as can be told without a server.
type Status struct {
	// Device and Servers are set if the machine is enrolled.
	Device  string   `json:"device,omitempty"`
	Servers []string `json:"servers"`
	// Agent says that one is running, and Connected that it has contact with its server.
	Agent     bool  `json:"agent"`
	Connected bool  `json:"connected"`
	Rules     Rules `json:"rules"`
	// Adopted says that the rules leave all but blocks and modules' ports to the machine's other firewalls.
	Adopted bool `json:"adopted"`
	// Program is the hash of the floor.
	Program string     `json:"program,omitempty"`
	Paused  bool       `json:"paused"`
	Pause   *api.Pause `json:"pause,omitempty"`
	// ConfirmBy is when a change that is on trial will be undone.
	ConfirmBy time.Time          `json:"confirm_by,omitzero"`
	Blocks    []api.BlockedAddrs `json:"blocks"`
	Drift     api.Drift          `json:"drift"`
	// Firewalls are the others that are active on the machine.
	Firewalls []api.FoundFirewall `json:"firewalls"`
	Problems  []string            `json:"problems"`
}

// Look returns the machine's status, and changes nothing.
func Look(ctx context.Context, dir string) (s Status, err error) {
	state := stateDir(dir)
	if _, err := state.wasUsed(); err != nil {
		return s, err
	}
	note := func(problem string) {
		if problem != "" {
			s.Problems = append(s.Problems, problem)
		}
	}
	id, idErr := state.identity()
	t, trialErr := state.trial()
	pause, pauseErr := state.pause()
	blocks, blocksErr := loadEither[blockList](state, blocksFile)
	best := state.best()
	if p := state.current().program; p != nil {
		s.Adopted = p.Tables[program.Filter].Adopted
	}
	if id != nil {
		s.Device, s.Servers = id.Device, id.Servers
	}
	if last, _ := state.floor(); last.Program != nil { // Damage is in best.
		s.Program = last.Program.Hash()
		for _, server := range last.Program.Builtins.Server { // The agent learns of later replicas from these.
			if id != nil && !slices.Contains(s.Servers, server.String()) {
				s.Servers = append(s.Servers, server.String())
			}
		}
	}
	if s.Blocks = blocks.live(); pause != nil && !isOver(pause.Until) {
		s.Paused, s.Pause = true, pause
	}
	if t.awaitsConfirm() {
		s.ConfirmBy = t.Deadline
	} else if t.Refusal != "" && t.Serial == 0 {
		note("the last change was undone, as " + t.Refusal)
	}

	s.Firewalls = workload.New(workload.Config{Dir: dir, Log: slog.New(slog.DiscardHandler)}).Look(ctx).Firewalls

	live, askErr := state.ask(ctx, request{})
	if s.Agent = live != nil || askErr != nil; live != nil {
		s.Connected, s.Rules, s.Drift = live.Connected, live.Rules, live.Drift
		note(live.Problem)
		note(live.Warning)
		note(live.Failure)
		note(live.TurnedAway)
	} else if s.Rules, err = state.compare(); err != nil {
		return s, err
	}
	if damage := errors.Join(idErr, trialErr, pauseErr, blocksErr, best.damage, askErr); damage != nil {
		note(damage.Error())
	}
	return s, nil
}

// compare says whether the kernel has what the disk describes.
func (s stateDir) compare() (rules Rules, err error) {
	g := newGuard(string(s), "", slog.New(slog.DiscardHandler))
	if err := g.open(); err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, g.machine.Close()) }()
	current := s.current()
	switch {
	case g.machine.IsBare():
		return RulesAbsent, nil
	case current.program == nil:
		return RulesUnknown, nil
	}
	if ops, err := g.machine.Preview(g.completed(current.program), current.members); err != nil || !ops.IsZero() {
		return RulesUnknown, err
	}
	return current.as, nil
}
