package shorewall

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/importer"
	"sluice/internal/packet"
)

// The two policies that give no verdict.
const (
	// goOn tries the chain of the next zones that the ends are in.
	goOn packet.Verb = "continue"
	// none is for zones between which Shorewall makes no chain.
	none packet.Verb = "none"
)

// policy is a line of the policy file, or one that Shorewall implies. One without a verb only keeps comments.
type policy struct {
	importer.Origin
	verb         packet.Verb
	log          bool
	source, dest side
	// ends are the columns as written. They decide whether it is the policy for ends in no zone.
	ends [2]string
	// provisional marks an implied one, which a line that names both zones replaces.
	provisional bool
}

func (c *config) readPolicies() {
	for _, from := range c.zones {
		one := side{zones: []*zone{from}}
		within := &policy{Origin: importer.Origin{Comment: "within a zone"}, verb: packet.Accept, source: one, dest: one, provisional: true}
		c.policies, c.policyOf[chain{from, from}] = append(c.policies, within), within
		for _, to := range c.zones {
			switch {
			case from == to:
			case (from.local || to.local) && from != c.fw && to != c.fw:
				c.policyOf[chain{from, to}] = &policy{verb: none}
			case c.enabled("IMPLICIT_CONTINUE") && (from.parents != nil || to.parents != nil):
				c.policyOf[chain{from, to}] = &policy{verb: goOn, provisional: true}
			}
		}
	}
	for _, verb := range []string{"ACCEPT", "DROP", "REJECT"} {
		c.checkPolicyActions(c.settings[verb+"_DEFAULT"].at, verb, c.setting(verb+"_DEFAULT", ""))
	}
	c.readFile(file{
		name: "policy", columns: []string{"source dest policy loglevel rate|limit connlimit"}, read: c.readPolicy,
		effect: func(r row) importer.Effect { return effectOf(r.columns["policy"]) },
		keep:   func(o importer.Origin) { c.policies = append(c.policies, &policy{Origin: o}) },
	})
	for _, from := range c.zones {
		for _, to := range c.zones {
			if c.policyOf[chain{from, to}] == nil {
				c.policyOf[chain{from, to}] = unwritten
				if from.omitted == nil && to.omitted == nil {
					c.Report(importer.Pos{File: c.find("policy")}, importer.Note, "some zones have no policy between them, so their traffic is dropped; end the file with: all all REJECT")
				}
			}
		}
	}
}

// unwritten is what a policy does with flows that no entry matches.
var unwritten = &policy{verb: packet.Drop}

// quieting matches the standard actions that only keep noise out of the log when they come before a refusal,
// or accept what Sluice accepts anyway.
var quieting = regexp.MustCompile(`^((Broadcast|Multicast)(\(DROP\))?|drop(Bcasts?|Mcast|NotSyn|Invalid)|(A_)?(Drop|Reject|AllowICMPs)|Drop(DNSrep|UPnP))(:.*)?$`)

func (c *config) checkPolicyActions(at importer.Pos, verb, actions string) {
	for _, name := range items(strings.TrimPrefix(actions, "+")) {
		if !strings.EqualFold(name, "none") && name != "audit" && (verb == "ACCEPT" || verb == "CONTINUE" || !quieting.MatchString(name)) {
			effect := importer.Permission
			if verb == "ACCEPT" || verb == "CONTINUE" {
				effect = importer.Denial
			}
			c.Report(at, effect, "the action %s is not run before the policy %s; write what it does at the end of the rules", name, verb)
		}
	}
}

func (c *config) readPolicy(r row) (err error) {
	p := &policy{Origin: r.Origin, log: logs(r.columns["loglevel"]), ends: [2]string{r.columns["source"], r.columns["dest"]}}
	for i, s := range []*side{&p.source, &p.dest} {
		if strings.EqualFold(p.ends[i], "all") {
			p.ends[i] = "all"
		}
		if *s, err = c.side(p.ends[i]); err != nil {
			return err
		}
		if s.narrowing != "" {
			return fmt.Errorf("a policy is between whole zones, and %s is not one; write a rule", p.ends[i])
		}
	}
	name, actions, _ := strings.Cut(r.columns["policy"], ":")
	switch name, _, _ = strings.Cut(name, "("); name {
	case "ACCEPT", "DROP", "REJECT", "CONTINUE", "NONE":
		p.verb = packet.Verb(strings.ToLower(name))
	case "BLACKLIST":
		p.verb = packet.Drop
		c.Report(r.Pos, importer.Denial, "the flows are dropped, but %v", importer.Unsupported("add their sources to a blacklist", `use "sluice block"`))
	case "QUEUE", "NFQUEUE":
		p.verb = packet.Drop
		c.Report(r.Pos, importer.Permission, "the flows are dropped, as %v", importer.Unsupported("ask a program", "write rules for what it would accept"))
	default:
		return fmt.Errorf("%q is not a policy; write ACCEPT, DROP, REJECT, CONTINUE or NONE", name)
	}
	c.checkPolicyActions(r.Pos, name, actions)
	if r.columns["rate"]+r.columns["connlimit"] != "" {
		c.Report(r.Pos, importer.Denial, "%v", importer.Unsupported("limit all connections between two zones", "put a limit on the rules that accept them"))
	}

	byAll := allZones.MatchString(p.ends[0]) || allZones.MatchString(p.ends[1])
	if allZones.MatchString(p.ends[0]) && strings.Contains(p.ends[1], "!") {
		p.dest.zones = c.zones
		c.Report(r.Pos, importer.Note, "Shorewall ignores an exclusion in DEST when SOURCE is all, and so does the import; check that this is what you meant")
	}
	for _, ch := range chains(p.source, p.dest) {
		if old := c.policyOf[ch]; old == nil || old.provisional && (!byAll || ch.from == ch.to) {
			c.policyOf[ch] = p
		}
	}
	if !byAll && c.policyOf[chain{c.fw, c.fw}] == p && p.verb != packet.Accept {
		c.Report(r.Pos, importer.Denial, "%v", importer.ErrLoopback)
	}
	c.policies = append(c.policies, p)
	return nil
}

func logs(level string) bool {
	return level != "" && !strings.HasPrefix(strings.ToLower(level), "none")
}

// lastResort returns the policy for flows that no chain decides: to the firewall, from it, or through it.
func (c *config) lastResort(toOwn, fromOwn bool) *policy {
	is := func(end string, own bool) bool {
		if own {
			return slices.Contains(items(end), c.fw.name)
		}
		// With EXPAND_POLICIES, "all+" names a chain that Shorewall never looks at again.
		return end == "all" || strings.Contains(end, "!") || end == "all+" && !c.enabled("EXPAND_POLICIES")
	}
	find := func(fromOwn, toOwn bool) *policy {
		for _, p := range c.policies {
			if is(p.ends[0], fromOwn) && is(p.ends[1], toOwn) {
				return p
			}
		}
		return nil
	}
	switch p := cmp.Or(find(fromOwn, toOwn), find(false, false)); {
	case p == nil && !toOwn:
		return rejected
	case p == nil || p.verb == goOn || p.verb == none:
		return unwritten
	default:
		return p
	}
}

var rejected = &policy{Origin: importer.Origin{Comment: "what no policy covers"}, verb: packet.Reject, log: true}
