package demo

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"sluice/internal/lab"
)

// flow is a port of the servers that the laptop keeps trying.
type flow struct {
	port    int
	meaning string
	// open says what must be seen before the move, while core lags, and afterwards.
	open [3]bool
}

var openWords = map[bool]string{true: "open", false: "closed"}

var flows = []flow{
	{80, "both zones may", [3]bool{true, true, true}},
	{22, "only staff may", [3]bool{true, false, false}},
	{8080, "only guests may", [3]bool{false, false, true}},
	{5432, "neither may", [3]bool{false, false, false}},
}

func (s *stage) moveSubnet(ctx context.Context) error {
	s.say("\n1. A subnet moves while one firewall lags\n")
	s.say("The laptop's subnet goes from zone staff to zone guest. For staff, edge stops port 5432; for guests,")
	s.say("core does. If edge simply changed over before core, the database would be open to the laptop.")
	moved := strings.NewReplacer("[10.1.0.0/24, 10.1.1.0/24]", "[10.1.0.0/24]", "[10.2.0.0/24]", "[10.2.0.0/24, 10.1.1.0/24]").Replace(startingPolicy)
	if err := s.Write("policy.yaml", moved); err != nil {
		return err
	}
	var probers []*lab.Prober
	for _, f := range flows {
		prober := s.office.Keep(laptop, fmt.Sprintf("10.4.0.10:%d", f.port))
		defer prober.Stop()
		probers = append(probers, prober)
	}

	// Probes never pause. Even periods are the three steady states, and odd ones the changes between them.
	periods := [][]lab.Tally{lab.Take(probers...)}
	s.say("\nWe freeze core's agent, and apply the new policy.")
	s.agents[s.core].Signal(syscall.SIGSTOP)
	if err := s.show(ctx, "apply", "policy.yaml", "--yes", "--message", "The laptop is a guest"); err != nil {
		return err
	}
	if _, err := s.Await(ctx, lab.Only("core")); err != nil {
		return err
	}
	periods = append(periods, lab.Take(probers...))
	if err := s.show(ctx, "explain", "--live", "--device", "edge", "--from", laptop, "--to", "10.4.0.10", "--service", "tcp/5432"); err != nil {
		return err
	}
	periods = append(periods, lab.Take(probers...))

	s.say("\nWe let core catch up.")
	s.agents[s.core].Signal(syscall.SIGCONT)
	if _, err := s.Await(ctx, lab.Settled(2)); err != nil {
		return err
	}
	periods = append(periods, lab.Take(probers...), lab.Take(probers...))
	return errors.Join(s.show(ctx, "status"), s.tabulate(periods))
}

// tabulate prints what the probes saw, and fails if that is not what Sluice promises.
func (s *stage) tabulate(periods [][]lab.Tally) (err error) {
	const row = "  %-10s%-18s%-15s%-15s%-15s%s"
	s.say("\nReal connections from the laptop to the servers, as passed/tried:\n")
	s.say(row, "", "", "before", "core lagging", "after", "whole rollout")
	for i, f := range flows {
		var cells []any
		passed, tried := 0, 0
		for n, period := range periods {
			t := period[i]
			passed, tried = passed+t.Passed(), tried+t.Passed()+t.Failed
			before, after := f.open[n/2], f.open[(n+1)/2]
			if before == after && (before && t.Failed > 0 || !before && t.Passed() > 0) {
				err = fmt.Errorf("port %d did not behave as promised: %d probes passed and %d failed in one period", f.port, t.Passed(), t.Failed)
			}
			if n%2 == 0 {
				cells = append(cells, fmt.Sprintf("%-7s%d/%d", openWords[t.Passed() > 0], t.Passed(), t.Passed()+t.Failed))
			}
		}
		s.say(row, fmt.Sprintf("tcp/%d", f.port), f.meaning, cells[0], cells[1], cells[2], fmt.Sprintf("%d/%d", passed, tried))
	}
	return err
}

// asnTable gives AS64500 ten thousand ranges of benchmarking space, and one more.
func asnTable(more string) string {
	var table strings.Builder
	for i := range 10_000 {
		fmt.Fprintf(&table, "198.18.%[1]d.%[2]d,198.18.%[1]d.%[3]d,64500,Example CDN\n", i/64, i%64*4, i%64*4+1)
	}
	return table.String() + more + ",64500,Example CDN\n"
}

func (s *stage) refreshASN(ctx context.Context) error {
	s.say("\n2. An AS changes its prefixes\n")
	s.say("Guests may reach AS64500, which has 10,001 ranges. It gives up 203.0.113.0/25 and takes 203.0.113.128/25.")
	const left, joined = "203.0.113.10:443", "203.0.113.200:443"
	reaches := func(to string) bool {
		_, err := s.office.Probe(laptop, to)
		return err == nil
	}
	before := [2]bool{reaches(left), reaches(joined)}
	was, err := s.Status(ctx)
	if err != nil {
		return err
	}
	observer, err := s.edge.Observe()
	if err != nil {
		return err
	}

	if err := errors.Join(s.Write("asn.csv", asnTable("203.0.113.128,203.0.113.255")), s.show(ctx, "groups", "refresh", "cdn")); err != nil {
		return err
	}
	limit, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	if err := lab.Until(limit, func() bool { return reaches(joined) }); err != nil {
		return fmt.Errorf("waiting for the new range to be reachable: %w", err)
	}
	after := [2]bool{reaches(left), reaches(joined)}
	changes, observeErr := observer.Take()
	now, err := s.Status(ctx)
	if err = errors.Join(observeErr, err); err != nil {
		return err
	}

	s.say("")
	for i, to := range []string{left, joined} {
		s.say("  laptop -> %-19s was %s, is %s", to, openWords[before[i]], openWords[after[i]])
	}
	s.say("\nWhat edge's kernel announced: %d transaction, %d rule, %d chain and %d set operations;", changes.Transactions, changes.Rules, changes.Chains, changes.Sets)
	s.say("%d elements added and %d deleted (a range is two elements). The generation was %d, and is %d.", changes.ElementsAdded, changes.ElementsDeleted, was.Generation, now.Generation)
	if changes.Structural() != 0 || was.Generation != now.Generation || before != [2]bool{true, false} || after != [2]bool{false, true} {
		return errors.New("the refresh did not behave as promised")
	}
	return nil
}
