// Package machine puts a program in force on this machine: its rules, its effect on open connections,
// and forwarding.
package machine

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/ti-mo/conntrack"

	"sluice/internal/nft"
	"sluice/internal/program"
)

// Machine is the network namespace of this process. It is not safe for concurrent use.
type Machine struct {
	kernel  *nft.Kernel
	tracker *conntrack.Conn

	// judged is the program that open connections were last checked against, or nil.
	judged *program.Program
	// running is the program whose rules are in the kernel, as far as this process knows.
	running *program.Program
	rules   *nft.Ruleset
	// foundBare says that there was no table before this process made one.
	foundBare bool
	// hasCuts says that some connection may be marked as cut.
	hasCuts bool
}

// Result is what a change did.
type Result struct {
	Operations nft.Operations `json:"operations"`
	// Cut counts the open connections that were stopped.
	Cut int `json:"connections_cut"`
}

// Open connects to the kernel. previous is the program that was last in force here, if one is known.
func Open(previous *program.Program) (*Machine, error) {
	kernel, err := nft.Open()
	if err != nil {
		return nil, err
	}
	tracker, err := conntrack.Dial(nil)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("connecting to conntrack: %w", err), kernel.Close())
	}
	return &Machine{kernel: kernel, tracker: tracker, judged: previous}, nil
}

// Close leaves the rules in force.
func (m *Machine) Close() error { return errors.Join(m.kernel.Close(), m.tracker.Close()) }

// IsBare reports whether the kernel is known to have no table.
func (m *Machine) IsBare() bool {
	exists, err := m.kernel.HasTable()
	return err == nil && !exists
}

// Preview returns what Run would do to the ruleset.
func (m *Machine) Preview(p *program.Program, members program.Members) (nft.Operations, error) {
	return m.kernel.Preview(nft.Lower(p).WithMembers(members))
}

// Run applies a program in one transaction, and then stops the connections that it does not permit.
func (m *Machine) Run(p *program.Program, members program.Members) (r Result, err error) {
	hadTable, err := m.kernel.HasTable()
	if err != nil {
		return r, err
	}
	rules := nft.Lower(p).WithMembers(members)
	watched := false
	if !hadTable {
		m.judged, m.foundBare = nil, true
		if watched, err = m.beginTracking(); err != nil {
			return r, fmt.Errorf("taking over the open connections: %w", err)
		}
	}
	if r.Operations, err = m.kernel.Apply(rules); err != nil {
		if !hadTable {
			err = errors.Join(err, m.kernel.Remove())
		}
		return r, err
	}
	m.running, m.rules = p, rules

	if !hadTable {
		err = m.turnRound(members, watched)
	}
	if err == nil {
		r.Cut, err = m.review(members, false)
	}
	if err != nil {
		return r, fmt.Errorf("the rules are in force, but checking the open connections failed: %w", err)
	}
	m.judged = p
	if p.Builtins.Forwarding {
		return r, enableForwarding() // Only now, so that nothing is forwarded unfiltered.
	}
	return r, nil
}

// SetMembers changes the members of live groups, by element operations only. It cuts no connection.
func (m *Machine) SetMembers(members program.Members) (nft.Operations, error) {
	if m.running == nil {
		return nft.Operations{}, nil
	}
	rules := m.rules.WithMembers(members)
	ops, err := m.kernel.Apply(rules)
	if err != nil {
		return ops, err
	}
	if m.rules = rules; m.hasCuts && !ops.IsZero() {
		_, err = m.review(members, true)
	}
	return ops, err
}

// Withdraw removes the table, but only if this process made it on a machine that had none.
// It reports whether the machine is back to that.
func (m *Machine) Withdraw() bool {
	if !m.foundBare || m.kernel.Remove() != nil {
		return false
	}
	m.running, m.judged = nil, nil
	return true
}

func enableForwarding() error {
	for _, setting := range []string{"ipv4/ip_forward", "ipv6/conf/all/forwarding"} {
		path := "/proc/sys/net/" + setting
		// Writing resets other settings of every interface, so it is only done if needed.
		value, err := os.ReadFile(path)
		if errors.Is(err, os.ErrNotExist) || strings.TrimSpace(string(value)) == "1" {
			continue
		}
		if err := os.WriteFile(path, []byte("1"), 0o600); err != nil {
			return fmt.Errorf("the rules are in force, but turning forwarding on failed: %w; set it on the machine, or remove forwarding from the device", err)
		}
	}
	return nil
}
