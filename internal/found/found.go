// Package found works with the firewalls that were on a machine before Sluice.
//
// An accept in one nftables table cannot undo a drop in another, so a module's openings also go
// into each of those, tagged as Sluice's. The tag is the only record: what is there is always read
// from the firewall itself, and no rule without the tag is ever changed.
package found

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sluice/internal/api"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// Kind is a firewall's name.
type Kind string

// The firewalls that Sluice knows.
const (
	UFW       Kind = "ufw"
	Firewalld Kind = "firewalld"
	Iptables  Kind = "iptables"
	Legacy    Kind = "iptables-legacy"
	Nftables  Kind = "nftables"
)

// Firewalls is this machine's other firewalls. The zero value is ready. It is not safe for concurrent use.
type Firewalls struct {
	view view
	// stamp is the state of the machine in which view was read. It is empty if view must be read again.
	stamp string
	zones zoneCache
	// failures are those of the last attempt to change anything.
	failures []problem
}

// view is what one look at the machine showed.
type view struct {
	active    map[Kind]bool
	places    []place
	obstacles []obstacle
	published []api.Published
	// ufwFamilies are those in which ufw's rules are in force.
	ufwFamilies []packet.Family
	ownTable    bool
	// blind says what could not be read.
	blind []problem
}

type problem struct {
	firewall Kind
	err      error
}

func joined(problems []problem) (err error) {
	for _, p := range problems {
		err = errors.Join(err, fmt.Errorf("%s: %w", p.firewall, p.err))
	}
	return err
}

// ErrUnreadable marks a failure to find out what a firewall holds.
var ErrUnreadable = errors.New("a found firewall cannot be read")

// Look reads the firewalls again if they have changed, and reports whether it did. While nothing
// changes it starts no program, unless the machine uses iptables-legacy.
func (f *Firewalls) Look(ctx context.Context) bool {
	k := readKernel(ctx)
	stamp := k.stamp() + ufwStamp()
	if stamp == f.stamp {
		return false
	}
	f.stamp, f.view = stamp, view{active: map[Kind]bool{}}
	v := &f.view
	firewalld := v.readNetfilter(ctx, k)
	v.readUFW()
	v.readFirewalld(ctx, firewalld, &f.zones)
	if ctx.Err() != nil {
		f.stamp = ""
	}
	return true
}

// Narrow withdraws every opening that is not wanted, and opens nothing. A flow that is open and
// still wanted is not interrupted. If all that went wrong is that a firewall could not be read,
// the error is ErrUnreadable.
func (f *Firewalls) Narrow(ctx context.Context, openings []program.Opening) error {
	wanted := rulesFor(openings)
	f.reach(ctx, wanted, narrowed)
	for _, p := range f.view.places {
		if left := p.unwanted(wanted); len(left) > 0 {
			return errors.Join(fmt.Errorf("%s still accepts %s; mend that firewall, or delete the rule from it", p, left[0].rule), joined(f.failures))
		}
	}
	if len(f.view.blind) > 0 {
		return fmt.Errorf("%w: %w", ErrUnreadable, joined(f.view.blind))
	}
	return nil
}

// Open makes each firewall's tagged rules equal the openings, as far as it can.
func (f *Firewalls) Open(ctx context.Context, openings []program.Opening) error {
	wanted := rulesFor(openings)
	f.reach(ctx, wanted, exact)
	if len(wanted) == 0 {
		return joined(f.failures)
	}
	return joined(slices.Concat(f.failures, f.view.blind))
}

func (f *Firewalls) reach(ctx context.Context, wanted []rule, g goal) {
	if len(f.view.blind)+len(f.failures) > 0 {
		f.stamp, f.zones = "", zoneCache{}
	}
	f.Look(ctx)
	planned := func(p place) ([]rule, []tagged) { return p.plan(wanted, g) }
	// A second round mends what went wrong because a firewall was changing under the first.
	for range 2 {
		if f.failures = f.apply(ctx, planned); f.failures != nil {
			break
		}
	}
	// A failure to add must not keep anything open.
	f.failures = append(f.failures, f.apply(ctx, func(p place) ([]rule, []tagged) { return nil, p.unwanted(wanted) })...)
	for _, p := range f.view.places {
		add, remove := planned(p)
		if len(add)+len(remove) > 0 && !slices.ContainsFunc(f.failures, func(failure problem) bool { return failure.firewall == p.firewall }) {
			f.failures = append(f.failures, problem{p.firewall, fmt.Errorf("it was told to %s, but %s does not show that", describe(add, remove)[0], p.name)})
		}
	}
}

// apply changes every place, and looks at the result.
func (f *Firewalls) apply(ctx context.Context, planned func(place) ([]rule, []tagged)) (failures []problem) {
	for _, p := range f.view.places {
		if add, remove := planned(p); len(add)+len(remove) > 0 {
			if f.stamp = ""; p.firewall == Firewalld {
				f.zones = zoneCache{}
			}
			if err := p.change(ctx, add, remove); err != nil {
				failures = append(failures, problem{p.firewall, err})
			}
		}
	}
	if f.stamp == "" {
		f.Look(ctx)
	}
	return failures
}

func describe(add []rule, remove []tagged) (lines []string) {
	for _, t := range remove {
		lines = append(lines, "withdraw "+t.String())
	}
	for _, r := range add {
		lines = append(lines, "open "+r.String())
	}
	return lines
}

// Preview returns what Open would change, and what would stand in the way. It changes nothing.
func (f *Firewalls) Preview(ctx context.Context, openings []program.Opening) (lines []string) {
	f.Look(ctx)
	wanted := rulesFor(openings)
	for _, p := range f.view.places {
		for _, line := range describe(p.plan(wanted, exact)) {
			lines = append(lines, fmt.Sprintf("%s: %s", p, line))
		}
	}
	for _, p := range f.problems(wanted) {
		lines = append(lines, fmt.Sprintf("%s: %s", p.firewall, p.err))
	}
	return lines
}

// problems returns the reasons why wanted flows may be refused although all openings are made.
func (f *Firewalls) problems(wanted []rule) (problems []problem) {
	for _, o := range f.view.obstacles {
		var ports []string
		for _, r := range wanted {
			if port := fmt.Sprintf("%s/%s of %s", r.proto, r.ports, r.module); o.stops(r) && !slices.Contains(ports, port) {
				ports = append(ports, port)
			}
		}
		if ports != nil {
			problems = append(problems, problem{o.firewall, fmt.Errorf("%s may refuse %s, and Sluice adds no rules there; permit that in it yourself", o.name, strings.Join(ports, ", "))})
		}
	}
	return append(problems, f.view.blind...)
}

// Report describes the firewalls as they were at the last look, given the openings that are wanted.
func (f *Firewalls) Report(openings []program.Opening) (reports []api.FoundFirewall) {
	problems := append(f.problems(rulesFor(openings)), f.failures...)
	kinds := slices.Collect(maps.Keys(f.view.active))
	for _, p := range problems {
		kinds = append(kinds, p.firewall)
	}
	slices.Sort(kinds)
	for _, kind := range slices.Compact(kinds) {
		report := api.FoundFirewall{Name: string(kind)}
		for _, p := range f.view.places {
			if p.firewall == kind && !p.stored {
				report.Openings += len(p.have)
			}
		}
		for _, p := range problems {
			if text := p.err.Error(); p.firewall == kind && !slices.Contains(report.Problems, text) {
				report.Problems = append(report.Problems, text)
			}
		}
		reports = append(reports, report)
	}
	return reports
}

// HasOwnTable reports whether the last look showed Sluice's own table.
func (f *Firewalls) HasOwnTable() bool { return f.view.ownTable }

// HoldsOpenings reports whether the last look showed any tagged rule.
func (f *Firewalls) HoldsOpenings() bool {
	return slices.ContainsFunc(f.view.places, func(p place) bool { return len(p.have) > 0 })
}

// Published returns the ports that other programs translated at the last look.
func (f *Firewalls) Published() []api.Published {
	return slices.Compact(slices.SortedFunc(slices.Values(f.view.published), func(a, b api.Published) int {
		return cmp.Or(cmp.Compare(a.Proto, b.Proto), cmp.Compare(a.Ports.First, b.Ports.First), a.Address.Compare(b.Address), a.To.Compare(b.To))
	}))
}
