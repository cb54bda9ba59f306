package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/rollout"
)

func (s *session) plan() *cobra.Command {
	var r review
	cmd := s.command("plan POLICY", "Show what a policy would change in the fleet, and in which phases",
		"sluice plan policy.yaml\n  sluice plan policy.yaml --format markdown --exit-code > comment.md", 1, 1,
		func(ctx context.Context, args []string) error {
			return s.showPlan(ctx, r, func() (p api.Proposal, err error) {
				p.Files, err = s.readPolicy(args[0])
				return p, err
			})
		})
	r.flags(cmd)
	return cmd
}

func (s *session) showPlan(ctx context.Context, r review, propose func() (api.Proposal, error)) error {
	return reviewed(s, r, func() (api.Plan, error) {
		p, err := propose()
		if err != nil {
			return api.Plan{}, err
		}
		return post[api.Plan](ctx, s, "/v1/plan", p)
	}, func(p api.Plan) analyze.Diff { return p.Diff }, s.printPlan)
}

// submission is what apply and rollback have in common.
type submission struct {
	api.Proposal
	yes, wait  bool
	timeout    time.Duration
	ifRevision int
}

func (sub *submission) flags(cmd *cobra.Command) {
	f := cmd.Flags()
	f.BoolVarP(&sub.yes, "yes", "y", false, "do not ask")
	f.BoolVar(&sub.wait, "wait", false, "follow the rollout until the fleet has converged")
	durationVar(f, &sub.timeout, "timeout", 0, "with --wait, fail after this `time`; the rollout goes on")
	f.StringVarP(&sub.Message, "message", "m", "", "a `note` for the history")
	f.IntVar(&sub.ifRevision, "if-revision", -1, "refuse unless this `revision` is still the newest")
	f.Lookup("if-revision").DefValue = "0"
	f.StringArrayVar(&sub.AcceptGroups, "accept-group", nil, "take this live `group` even if its result is suspect")
}

func (s *session) apply() *cobra.Command {
	var sub submission
	var here local
	var isLocal bool
	var cmd *cobra.Command
	cmd = s.command("apply POLICY", "Store a policy and roll it out, or with --local apply it to this machine",
		"sluice apply policy.yaml --wait\n  sudo sluice apply policy.yaml --local --device web1", 1, 1,
		func(ctx context.Context, args []string) (err error) {
			if isLocal {
				if err := refuseFlags(cmd, "does not go with --local", "timeout", "message", "if-revision"); err != nil {
					return err
				}
				here.policy, here.accept = args[0], sub.AcceptGroups
				return s.applyLocal(ctx, here, sub.yes)
			}
			if err := refuseFlags(cmd, "needs --local: without it, the policy goes to the whole fleet", "device", "state", "confirm-within", "hook", "asn-source", "resolver", "contact"); err != nil {
				return err
			}
			if sub.Files, err = s.readPolicy(args[0]); err != nil {
				return err
			}
			return orLocal(s.submit(ctx, sub))
		})
	sub.flags(cmd)
	here.flags(cmd)
	here.trialFlags(cmd)
	cmd.Flags().BoolVar(&isLocal, "local", false, "apply to this machine, with no server")
	return cmd
}

func refuseFlags(cmd *cobra.Command, why string, flags ...string) error {
	for _, flag := range flags {
		if cmd.Flags().Changed(flag) {
			return usage("--%s %s", flag, why)
		}
	}
	return nil
}

func (s *session) rollback() *cobra.Command {
	var sub submission
	cmd := s.command("rollback REVISION", "Roll an earlier revision out again, as a new one", "sluice rollback 3 --wait", 1, 1,
		func(ctx context.Context, args []string) (err error) {
			if sub.Rollback, err = parseRevision(args[0]); err != nil {
				return err
			}
			sub.yes = sub.yes || !s.onTerminal() // It was agreed to once, and a script that rolls back is in a hurry.
			return s.submit(ctx, sub)
		})
	sub.flags(cmd)
	return cmd
}

func (s *session) submit(ctx context.Context, sub submission) error {
	if sub.ifRevision >= 0 {
		sub.IfRevision = &sub.ifRevision
	}
	if !sub.yes {
		plan, err := post[api.Plan](ctx, s, "/v1/plan", sub.Proposal)
		if err != nil {
			return err
		}
		s.aside(func() { s.printPlan(plan) })
		if plan.Revision != plan.Base || len(plan.Phases) > 0 {
			if err := s.confirm(ctx, "Apply?"); err != nil {
				return err
			}
		}
		if sub.IfRevision == nil {
			sub.IfRevision = &plan.Base // What is applied must be what was shown.
		}
	}

	var out struct {
		api.Plan
		// Generation and Converged are as they were when the command ended.
		Generation int  `json:"generation,omitempty"`
		Converged  bool `json:"converged"`
	}
	var err error
	if out.Plan, err = post[api.Plan](ctx, s, "/v1/apply", sub.Proposal); err != nil {
		return err
	}
	s.aside(func() {
		if sub.yes && !s.json {
			s.printPlan(out.Plan)
		}
		if out.Revision != out.Base {
			s.printf("Stored as revision %d.", out.Revision)
		}
		var last api.Progress
		if sub.wait {
			last, err = s.follow(ctx, out.Revision, sub.timeout)
		} else if s.json {
			last, err = get[api.Progress](ctx, s, "/v1/progress")
		}
		out.Generation, out.Converged = last.Generation, last.Converged
	})
	return errors.Join(err, report(s, out, func() {}))
}

var phaseWords = map[rollout.Phase]string{
	rollout.Applying: "applying", rollout.Closing: "closing", rollout.Holding: "confirmed, holding",
	rollout.Opening: "opening", rollout.Converged: "converged",
}

// follow prints a rollout's steps until the fleet has converged or a device has failed.
func (s *session) follow(ctx context.Context, revision int, timeout time.Duration) (last api.Progress, err error) {
	client, err := s.client()
	if err != nil {
		return last, err
	}
	defer client.Close()
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	for said := ""; !last.Converged; {
		p, err := api.Get[api.Progress](ctx, client, "/v1/progress?wait=true&cursor="+strconv.Itoa(last.Cursor))
		if ctx.Err() != nil {
			return last, fmt.Errorf(`stopped waiting for %s; the rollout goes on, see "sluice status"`, names(last.WaitingFor))
		}
		if err != nil {
			return last, fmt.Errorf(`%w; revision %d is stored, see "sluice status"`, err, revision)
		}
		if last = p; p.Revision != revision {
			s.printf("Revision %d has taken its place; following that.", p.Revision)
			revision = p.Revision
		}
		for _, step := range p.Steps {
			s.printf("  generation %d  %-18s  %s", step.Generation, phaseWords[step.Phase], names(step.Devices))
		}
		if len(p.Failed) > 0 {
			var reasons []string
			for _, name := range slices.Sorted(maps.Keys(p.Failed)) {
				reasons = append(reasons, fmt.Sprintf("%s did not take its program: %s", name, oneLine(p.Failed[name])))
			}
			return last, errors.New(strings.Join(reasons[:min(len(reasons), maxChanges)], "\n"))
		}
		if waiting := waitingWords(p.WaitingFor, p.Offline); len(p.Steps) == 0 && !p.Converged && waiting != said {
			said = waiting
			s.printf("  waiting for %s", waiting)
		}
	}
	s.paint(good, "Converged at revision %d, generation %d.", last.Revision, last.Generation)
	return last, nil
}

func waitingWords(waiting, offline []string) string {
	words := slices.Clone(waiting)
	for i, name := range words {
		if _, is := slices.BinarySearch(offline, name); is {
			words[i] += " (offline)"
		}
	}
	return names(words)
}
