package demo

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"sluice/internal/lab"
)

const (
	gitAddress = "10.4.1.10"
	// forge is the rest of the policy, once git1 has joined.
	forge = `---
modules:
  forge:
    containers:
      app: {publish: ["3000", "2222:22"]}
    listens:
      - {port: 3000, source: guest}
      - {port: 2222, source: guest, why: the machine's own sshd holds 22}
devices:
  git1: {class: host, mode: adopted, addresses: ` + gitAddress + `, modules: forge}
`
)

func (s *stage) movePort(ctx context.Context) error {
	s.say("\n3. A port moves on one machine that is in use\n")
	s.say(`git1 is adopted, and runs a module that publishes "3000" and "2222:22". It replaces a service that`)
	s.say("clients know on port 222. Plain listeners stand in for the container and for sshd.")
	policy, err := os.ReadFile(s.Path("policy.yaml"))
	if err = errors.Join(err, s.Write("policy.yaml", string(policy)+forge)); err != nil {
		return err
	}
	if _, err := s.Run(ctx, "apply", "policy.yaml", "--yes", "--message", "Adopt git1"); err != nil {
		return err
	}
	if s.agents[s.git], err = s.Agent(ctx, s.git); err != nil {
		return err
	}
	if _, err := s.Await(ctx, lab.Settled(3)); err != nil {
		return fmt.Errorf("%w\n%s", err, s.Log("git1"))
	}
	ports := []int{3000, 2222, 222}
	reached := func() (open [3]bool) {
		for i, port := range ports {
			_, err := s.office.Probe(laptop, fmt.Sprintf("%s:%d", gitAddress, port))
			open[i] = err == nil
		}
		return open
	}
	s.git.Answer(3000, 2222)
	before := reached()

	s.say("\nA mistake is refused when it is made, and nothing is stored:")
	for _, mistake := range []string{"2200=222", "2222=3000"} {
		if err := s.showRefusal(ctx, "settings", "set", "git1", "forge", "ports", mistake); err != nil {
			return err
		}
	}
	s.say("\nThe move, named by the container's side of the mapping:")
	if err := errors.Join(s.show(ctx, "settings", "set", "git1", "forge", "ports", "22=222", "--wait"), s.show(ctx, "modules", "show", "git1", "--compose", "forge")); err != nil {
		return err
	}
	s.git.Answer(222)
	after := reached()
	s.say("")
	for i, port := range ports {
		s.say("  laptop -> %-15s was %s, is %s", fmt.Sprintf("%s:%d", gitAddress, port), openWords[before[i]], openWords[after[i]])
	}
	if before != [...]bool{true, true, false} || after != [...]bool{true, false, true} {
		return errors.New("the move did not behave as promised")
	}
	return nil
}

// showRefusal is show for a command that must be refused.
func (s *stage) showRefusal(ctx context.Context, args ...string) error {
	_, err := s.Run(ctx, args...)
	if err == nil {
		return fmt.Errorf("sluice %s was not refused", strings.Join(args, " "))
	}
	_, said, _ := strings.Cut(err.Error(), "\n")
	s.echo(args, said)
	return nil
}
