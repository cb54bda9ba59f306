// Package machine puts a program in force on this machine: its rules, its effect on open connections,
// and forwarding.
package machine

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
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
	members program.Members
	// rules are the running program's, before the overrides.
	rules     *nft.Ruleset
	overrides nft.Overrides
	// damage is drift that has been seen and not yet mended.
	damage string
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
	return m.kernel.Preview(nft.Lower(p).WithMembers(members).With(m.overrides))
}

// Run applies a program in one transaction, and then stops the connections that it does not permit.
func (m *Machine) Run(p *program.Program, members program.Members) (Result, error) {
	return m.run(p, nft.Lower(p).WithMembers(members), members)
}

func (m *Machine) run(p *program.Program, rules *nft.Ruleset, members program.Members) (r Result, err error) {
	hadTable, err := m.kernel.HasTable()
	if err != nil {
		return r, err
	}
	var found takeover
	if !hadTable {
		// Rules that have been taken away go back at once, without a look at the traffic first.
		m.judged = nil
		if found, err = m.beginTracking(m.running == nil); err != nil {
			return r, fmt.Errorf("taking over the open connections: %w", err)
		}
	}
	if r.Operations, err = m.kernel.Apply(rules.With(m.overrides)); err != nil {
		if !hadTable && m.running == nil {
			err = errors.Join(err, m.kernel.Remove())
		}
		return r, err
	}
	m.running, m.rules, m.members = p, rules, members

	if !hadTable {
		err = m.turnRound(members, found)
	}
	if err == nil && !m.overrides.Paused {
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

// Running returns the program that this process has put in force, or nil, and its live members.
func (m *Machine) Running() (*program.Program, program.Members) { return m.running, m.members }

// Counters reads the counters of the rules in force.
func (m *Machine) Counters() ([]nft.Counter, error) { return m.kernel.Counters() }

// SetMembers changes the members of live groups, by element operations only. It cuts no connection.
func (m *Machine) SetMembers(members program.Members) (nft.Operations, error) {
	if m.running == nil {
		return nft.Operations{}, nil
	}
	rules := m.rules.WithMembers(members)
	ops, err := m.kernel.Apply(rules.With(m.overrides))
	if err != nil {
		return ops, err
	}
	if m.rules, m.members = rules, members; m.hasCuts && !ops.IsZero() {
		_, err = m.review(members, true)
	}
	return ops, err
}

// Override changes what goes ahead of this and every later program. The end of a pause cuts what the pause let in.
func (m *Machine) Override(o nft.Overrides) (r Result, err error) {
	before := m.overrides
	m.overrides = o
	resumes := before.Paused && !o.Paused
	if resumes {
		m.judged = nil
	}
	switch {
	case m.running == nil:
	case resumes:
		r, err = m.run(m.running, m.rules, m.members)
	default:
		r.Operations, err = m.kernel.Apply(m.rules.With(o))
	}
	if err != nil {
		m.overrides = before
	}
	return r, err
}

// Repair undoes what other programs have done to the table, and cuts the connections that got in
// meanwhile. It says what that was, or nothing if the table is as it should be.
func (m *Machine) Repair() (damage string, r Result, err error) {
	if m.running == nil {
		return "", r, nil
	}
	drift, err := m.kernel.Drift()
	if m.damage = cmp.Or(m.damage, drift); err != nil || m.damage == "" {
		return m.damage, r, err
	}
	damage, m.judged = m.damage, nil
	if r, err = m.run(m.running, m.rules, m.members); err == nil {
		_, err = m.kernel.Drift() // What it saw on the way has been undone too.
		m.damage = ""
	}
	return damage, r, err
}

// Untouched is how a machine was before its first rules.
type Untouched struct {
	// NotForwarding lists the settings for forwarding that were off.
	NotForwarding []string `json:"not_forwarding,omitempty"`
}

// Untouched returns nil if the machine has rules.
func (m *Machine) Untouched() *Untouched {
	if !m.IsBare() {
		return nil
	}
	return &Untouched{notForwarding()}
}

// Withdraw removes the table. Forwarding goes back first, so that nothing is forwarded unfiltered that was not before.
func (m *Machine) Withdraw(to Untouched) error {
	off := notForwarding()
	for _, setting := range forwardingSettings {
		if slices.Contains(to.NotForwarding, setting) && !slices.Contains(off, setting) {
			if err := os.WriteFile(settingsDir+setting, []byte("0"), 0o600); err != nil {
				return err
			}
		}
	}
	m.running, m.judged, m.damage = nil, nil, ""
	return m.kernel.Remove()
}

const settingsDir = "/proc/sys/net/"

var forwardingSettings = []string{"ipv4/ip_forward", "ipv6/conf/all/forwarding"}

func notForwarding() []string {
	return slices.DeleteFunc(slices.Clone(forwardingSettings), func(setting string) bool {
		value, err := os.ReadFile(settingsDir + setting)
		return errors.Is(err, os.ErrNotExist) || strings.TrimSpace(string(value)) == "1"
	})
}

// enableForwarding writes only what is off, since writing resets other settings of every interface.
func enableForwarding() error {
	for _, setting := range notForwarding() {
		if err := os.WriteFile(settingsDir+setting, []byte("1"), 0o600); err != nil {
			return fmt.Errorf("the rules are in force, but turning forwarding on failed: %w; set it on the machine, or remove forwarding from the device", err)
		}
	}
	return nil
}
