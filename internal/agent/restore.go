package agent

import (
	"errors"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/program"
	"sluice/internal/resolve"
)

// Rules says what is in the kernel.
type Rules string

// The states of the rules.
const (
	RulesInForce Rules = "in-force"
	RulesAbsent  Rules = "absent"
	// RulesReduced is the floor without some groups, whose members are lost. It refuses whatever they might.
	RulesReduced Rules = "reduced"
	// RulesLockdown stands in for a floor that is lost.
	RulesLockdown Rules = "lockdown"
	// RulesUnknown is a table that is not what the stored state describes.
	RulesUnknown Rules = "unknown"
)

// stored is the best that the disk has to put in force.
type stored struct {
	// program is nil on a machine that has never had one.
	program *program.Program
	members program.Members
	as      Rules
	// lost names the groups that a reduced program does without.
	lost []string
	// damage is what could not be read, also if it was not needed.
	damage error
}

// current is best, but for a local trial that is under way.
func (s stateDir) current() stored {
	if t, _ := s.trial(); t.awaitsConfirm() {
		return stored{program: t.program(), members: (&resolve.Groups{ByName: t.Groups}).Members(), as: RulesInForce}
	}
	return s.best()
}

func (s stateDir) best() stored {
	last, floorErr := s.floor()
	members, groupsErr := s.members()
	best := stored{program: last.program(), members: members, as: RulesInForce, damage: errors.Join(floorErr, groupsErr)}
	switch {
	case best.program == nil && floorErr != nil:
		best.program, best.as = lockdown(), RulesLockdown
	case best.program == nil:
		best.as = RulesAbsent
	case len(missing(best.program, members)) > 0:
		best.lost = missing(best.program, members)
		best.program, best.as = best.program.Lacking(best.lost), RulesReduced
	}
	return best
}

// missing returns the groups that a program names and that have not arrived. Taking one for empty
// would open whatever it is there to keep out.
func missing(p *program.Program, members program.Members) []string {
	return slices.DeleteFunc(p.LiveGroups(), func(name string) bool {
		_, ok := members[name]
		return ok
	})
}

// lockdown passes only what is built in, such as the way to the server, and DHCP.
func lockdown() *program.Program {
	all := []program.Class{{Addrs: addrset.All}}
	anywhere := program.Classifier{Own: all, Links: []program.Link{{Pattern: packet.AnyInterface, Classes: all}}}
	p := new(program.Program)
	for stage := range p.Tables {
		p.Tables[stage] = &program.Table{Source: anywhere, Dest: anywhere, Default: packet.Pass}
	}
	filter := p.Tables[program.Filter]
	filter.Default, filter.Allow = packet.Deny, []program.Allow{{Pattern: packet.AnyInterface, Kind: "dhcp-client"}}
	return p
}

// restore puts in force what the disk has, with no network. If that is only a makeshift, other rules
// in the kernel are likely to be better, and are left there unless replace is set.
func (g *guard) restore(best stored, replace bool) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.restoreLocked(best, replace)
}

func (g *guard) restoreLocked(best stored, replace bool) error {
	bare := g.machine.IsBare()
	if best.damage != nil {
		g.log.Warn("some state is damaged", "error", best.damage)
	}
	switch {
	case best.program == nil && bare:
		g.standing.Rules = RulesAbsent
		return nil
	case best.program == nil && replace:
		return errors.New("the rules in the kernel do not come from " + string(g.state) + "; name the directory that they do come from with --state")
	case best.program == nil:
		return nil
	case best.as != RulesInForce && !bare && !replace:
		if ops, err := g.machine.Preview(g.completed(best.program), best.members); err != nil || !ops.IsZero() {
			return err
		}
	}
	result, err := g.put(best.program, best.members, best.as)
	switch {
	case err != nil:
		return err
	case best.as == RulesLockdown:
		g.log.Error(`the stored program is lost, so the machine is closed to all but its server; apply a policy again, or open it with "sluice pause"`)
	case best.as == RulesReduced:
		g.log.Warn("the members of some groups are lost, so the last program is in force without them", "without_groups", best.lost)
	default:
		g.logInForce(best.program, result)
	}
	return nil
}
