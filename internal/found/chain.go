package found

import (
	"slices"
	"strings"

	"sluice/internal/packet"
)

// table is a table of iptables or nftables, reduced to where it can refuse a new connection.
type table map[string]*chain

type chain struct {
	policyDrop bool
	steps      []step
}

// step is one rule of a chain.
type step struct {
	// denies says that the rule can drop or reject, or leaves that to something that cannot be read.
	denies bool
	// leaves says that a packet may not come back to the next rule: it is a return or a goto.
	leaves bool
	jumps  []string
	// ban says that it is about single sources or refuses a named set of them, as fail2ban's rules do, or
	// is about invalid packets. An opening has no business overriding that.
	ban bool
	// always says that it has no conditions.
	always bool
	// proto and ports are zero unless it names them.
	proto packet.Proto
	ports packet.Ranges
	// handle is nftables' name for the rule.
	handle string
	ours   *tagged
}

// scope says which steps a question is about.
type scope struct {
	// bans count as denials.
	bans bool
	// except lists the prefixes of chains that are someone else's business.
	except []string
}

func hasAnyPrefix(name string, prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// reaches reports whether a step, or one that it leads to, meets a condition.
func (t table) reaches(s step, in scope, meets func(step) bool) bool {
	seen := map[string]bool{}
	var visit func(step) bool
	visit = func(s step) bool {
		if s.ban && !in.bans {
			return false
		}
		return meets(s) || slices.ContainsFunc(s.jumps, func(name string) bool {
			if seen[name] || t[name] == nil || hasAnyPrefix(name, in.except) {
				return false
			}
			seen[name] = true
			return slices.ContainsFunc(t[name].steps, visit)
		})
	}
	return visit(s)
}

func isDenial(s step) bool { return s.denies }

// denies reports whether a rule of the chain can refuse. Its policy is not counted.
func (t table) denies(name string, in scope) bool {
	return t[name] != nil && slices.ContainsFunc(t[name].steps, func(s step) bool { return t.reaches(s, in, isDenial) })
}

// leadsTo reports whether a chain can jump to one whose name has one of the prefixes.
func (t table) leadsTo(name string, prefixes ...string) bool {
	return t.reaches(step{jumps: []string{name}}, scope{}, func(s step) bool {
		return slices.ContainsFunc(s.jumps, func(to string) bool { return hasAnyPrefix(to, prefixes) })
	})
}

// openings returns a chain's tagged rules, and the index of the step that they must stand ahead of.
func (t table) openings(name string, in scope) (have []tagged, front int) {
	steps := t[name].steps
	if front = slices.IndexFunc(steps, func(s step) bool { return s.leaves || t.reaches(s, in, isDenial) }); front < 0 {
		front = len(steps)
	}
	for i, s := range steps {
		if s.ours != nil {
			have = append(have, tagged{s.ours.rule, s.ours.ref, i > front})
		}
	}
	return have, front
}

// threatens reports whether a chain refuses by default, or has a denial that names a rule's port.
func (t table) threatens(name string, in scope, r rule) bool {
	namesPort := func(s step) bool {
		return (s.proto == 0 || s.proto == r.proto) &&
			slices.ContainsFunc(s.ports, func(p packet.Range) bool { return p.First <= r.ports.Last && r.ports.First <= p.Last }) &&
			t.reaches(s, in, isDenial)
	}
	c := t[name]
	return c != nil && (c.policyDrop || slices.ContainsFunc(c.steps, func(s step) bool { return s.denies && s.always || t.reaches(s, in, namesPort) }))
}
