package shorewall

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

// step is a rule in some chains. Its ends say only what narrows the chains' zones. If its Action is goOn,
// its flows skip the later steps of its list.
type step struct {
	importer.Rule
	chains []chain
	// original, if not empty, is the destinations before translation that it matches.
	original addrset.Set
}

const ruleColumns = "action source dest proto dport sport origdest rate user mark connlimit time headers switch helper"

var sections = []string{"ALL", "ESTABLISHED", "RELATED", "INVALID", "UNTRACKED", "NEW"}

// target is an ACTION column, such as SSH(ACCEPT):info.
type target struct {
	name, parameter string
	// level is the log level, and anything after it.
	level string
}

func parseTarget(text string) target {
	parts := splitOutside(text, ":")
	name, parameter, found := strings.Cut(parts[0], "(")
	if !found {
		name, parameter, _ = strings.Cut(name, "/")
	}
	return target{name, strings.TrimSuffix(parameter, ")"), strings.Join(parts[1:], ":")}
}

// basic returns the name without the marks for auditing and against optimisation.
func (t target) basic() string { return strings.TrimSuffix(strings.TrimPrefix(t.name, "A_"), "!") }

// effectOf returns the effect of leaving out a line with this ACTION.
func effectOf(text string) importer.Effect {
	t := parseTarget(text)
	switch t.basic() {
	case "ACCEPT", "WHITELIST", "DNAT", "DNAT-", "REDIRECT", "REDIRECT-", "HELPER", "Limit", "allowInvalid", "allowBcast", "allowMcast", "allowinUPnP", "forwardUPnP":
		return importer.Permission
	case "LOG", "NFLOG", "ULOG", "COUNT", "AUDIT", "MARK", "CONNMARK":
		return importer.Feature
	}
	if slices.Contains([]string{"ACCEPT", "DNAT", "REDIRECT"}, parseTarget(t.parameter).basic()) {
		return importer.Permission
	}
	return importer.Denial
}

// ruleLine gathers what one line of rules or blrules comes to.
type ruleLine struct {
	*config
	line
	inBlacklist bool
	steps       []step
	inbound     []inbound
}

func (c *config) readRules() {
	for _, list := range []struct {
		name  string
		steps *[]step
	}{{"blrules", &c.blacklist}, {"rules", &c.rules}} {
		keep := func(o importer.Origin) { *list.steps = append(*list.steps, step{Rule: importer.Rule{Origin: o}}) }
		c.readFile(file{
			name: list.name, columns: []string{ruleColumns}, keep: keep,
			effect: func(r row) importer.Effect { return effectOf(r.columns["action"]) },
			read: func(r row) error {
				l := &ruleLine{config: c, line: r.line, inBlacklist: list.name == "blrules"}
				c.hasBlacklist = c.hasBlacklist || l.inBlacklist
				if err := l.read(r); err != nil {
					return err
				}
				// Its comments go with its translation, if it has one.
				if len(l.inbound) > 0 {
					l.inbound[0].Remarks = r.Remarks
				} else if len(l.steps) > 0 {
					l.steps[0].Remarks = r.Remarks
				} else {
					keep(importer.Origin{Remarks: l.idle(r)})
				}
				*list.steps, c.inbound = append(*list.steps, l.steps...), append(c.inbound, l.inbound...)
				return nil
			},
		})
	}
	if states := c.settings["BLACKLIST"]; len(c.blacklist) > 0 && (strings.Contains(states.text, "ALL") || strings.Contains(states.text, "ESTABLISHED")) {
		c.Report(states.at, importer.Denial, "blrules refuse only new connections, as %v", importer.ErrEstablished)
	}
}

// idle returns the comments of a line that needs no entry, with the reason if they would puzzle without it.
func (l *ruleLine) idle(r row) []string {
	if len(r.Remarks) == 0 {
		return nil
	}
	return append(slices.Clip(r.Remarks), "(no entry for: "+r.text+")")
}

var (
	grouped = regexp.MustCompile(`^(.+?):\((.+)\)$`)
	// bareColon matches a zone or an interface with nothing after its colon. An IPv6 address may end in two.
	bareColon = regexp.MustCompile(`[^:]:(\(\))?$`)
	nobody    = regexp.MustCompile(`(?i)^none(:.*)?$`)
)

// alternatives splits a column such as net:(eth0:192.0.2.1),loc:(eth1).
func alternatives(text string) []string {
	if !strings.Contains(text, ":(") {
		return []string{text}
	}
	parts := items(text)
	for i, part := range parts {
		parts[i] = grouped.ReplaceAllString(part, "$1:$2")
	}
	return parts
}

func (l *ruleLine) read(r row) error {
	for _, source := range alternatives(r.columns["source"]) {
		for _, dest := range alternatives(r.columns["dest"]) {
			if nobody.MatchString(source) || nobody.MatchString(dest) {
				continue
			}
			if bareColon.MatchString(source) || bareColon.MatchString(dest) {
				return errNoAddresses
			}
			if err := l.rule(r.with("source", source).with("dest", dest), call{}); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r row) with(column, value string) row {
	r.columns = maps.Clone(r.columns)
	r.columns[column] = value
	return r
}

// rule carries out a row of the file itself, of a macro or of an action.
func (l *ruleLine) rule(r row, from call) error {
	t := parseTarget(r.columns["action"])
	if l.budget -= 10; l.fatal != nil {
		return l.fatal
	}
	if r.columns["helper"] != "" && t.name != "HELPER" {
		if t.basic() != "DROP" && t.basic() != "REJECT" {
			l.missHelper(l.Pos, r.columns["helper"])
		}
		r = r.with("helper", "")
	}
	if _, own := l.actions[t.name]; own {
		return l.action(r, t, from)
	}
	switch name := t.basic(); name {
	case "ACCEPT", "DROP", "REJECT":
		if verb := packet.Verb(strings.ToLower(name)); verb != packet.Accept || !l.inBlacklist {
			return l.filter(r, t, from, verb)
		}
		return l.filter(r, t, from, goOn)
	case "WHITELIST", "CONTINUE":
		return l.filter(r, t, from, goOn)
	case "BLACKLIST", "blacklog":
		if !l.inBlacklist {
			return importer.Unsupported("add sources to a blacklist", `write DROP, and use "sluice block"`)
		}
		t.level = l.setting("BLACKLIST_LOG_LEVEL", "")
		return l.filter(r, t, from, l.disposition("BLACKLIST"))
	case "DNAT", "DNAT-", "REDIRECT", "REDIRECT-", "NONAT", "ACCEPT+":
		return l.translate(r, t, from)
	case "LOG", "NFLOG", "ULOG", "COUNT", "AUDIT":
		return importer.ErrLogOnly
	case "HELPER":
		return errHelper
	case "MARK", "CONNMARK", "ADD", "DEL", "QUEUE", "NFQUEUE", "TARPIT", "INLINE", "IPTABLES", "IP6TABLES":
		return importer.Unsupported("do what "+name+" does", "write a rule that accepts or refuses")
	}
	return l.standard(r, t, from)
}

// standard carries out the standard actions that have a counterpart, and otherwise looks for a macro.
func (l *ruleLine) standard(r row, t target, from call) error {
	as := func(otherwise string) row {
		name, _, _ := strings.Cut(t.parameter, ",")
		return r.with("action", strings.TrimSuffix(cmp.Or(name, otherwise)+":"+t.level, ":"))
	}
	if from.depth++; from.depth > maxNesting {
		return errNesting
	}
	switch t.name {
	case "dropInvalid", "Invalid", "Established", "Related":
		state := strings.ToUpper(strings.TrimPrefix(t.name, "drop"))
		return builtIn(state, parseTarget(as(map[bool]string{true: "DROP", false: "ACCEPT"}[state == "INVALID"]).columns["action"]).basic())
	case "New":
		return l.rule(as("ACCEPT"), from)
	case "AllowICMPs", "A_AllowICMPs":
		return builtIn("RELATED", cmp.Or(t.parameter, "ACCEPT"))
	case "DropDNSrep":
		return l.rule(as("DROP").with("proto", "udp").with("sport", "53"), from)
	case "Multicast", "dropMcast", "allowMcast", "Broadcast", "dropBcast", "dropBcasts", "allowBcast":
		r = as(map[bool]string{true: "ACCEPT", false: "DROP"}[strings.HasPrefix(t.name, "allow")])
		if from.dests = importer.Multicast; !strings.Contains(t.name, "M") {
			from.dests = importer.Broadcast
			l.Report(l.Pos, effectOf(r.columns["action"]), "only 255.255.255.255 is known to be a broadcast address; add those of the machine's subnets to the rule")
		}
		return l.rule(r, from)
	case "Limit":
		return l.window(r, t, from)
	}
	return l.macro(r, t, from)
}

// builtIn says why an action on the packets in some state is not what Sluice does with them anyway, if it is not.
func builtIn(state, action string) error {
	switch {
	case state == "INVALID" && (action == "DROP" || action == "REJECT"), (state == "ESTABLISHED" || state == "RELATED") && action == "ACCEPT":
		return nil
	case state == "INVALID" || state == "UNTRACKED":
		return importer.Unsupported("have rules for "+strings.ToLower(state)+" packets", "remove the line: Sluice tracks every connection, and drops what is invalid")
	}
	return importer.ErrEstablished
}

// window carries out Limit(name,count,seconds).
func (l *ruleLine) window(r row, t target, from call) (err error) {
	_, tag, _ := strings.Cut(t.level, ":")
	arguments := append(items(cmp.Or(t.parameter, tag)), "", "", "")
	count, _ := strconv.Atoi(arguments[1]) // Window refuses zero.
	seconds, _ := strconv.Atoi(arguments[2])
	var difference string
	if from.limit, difference, err = importer.Window(count, seconds); err != nil {
		return err
	}
	l.Report(l.Pos, importer.Wider, "%s", difference)
	return l.rule(r.with("action", "ACCEPT"), from)
}

// match returns a step without a verdict for each set of flows that a row matches.
func (l *ruleLine) match(r row, from call) (steps []step, err error) {
	outer, source, dest := from.outer, side{narrowing: r.columns["source"]}, side{narrowing: r.columns["dest"]}
	if outer == nil {
		if source, err = l.side(r.columns["source"]); err != nil {
			return nil, err
		}
		if dest, err = l.side(r.columns["dest"]); err != nil {
			return nil, err
		}
		if !source.wild && !dest.wild && source.zones[0] == l.fw && dest.zones[0] == l.fw && effectOf(r.columns["action"]) != importer.Permission {
			return nil, importer.ErrLoopback
		}
		outer = []step{{Rule: importer.Rule{Flows: importer.Between(l.anywhere(), l.anywhere())}, chains: l.optimized(r, source, dest)}}
	}
	flows, err := l.flows(r, source.narrowing, dest.narrowing)
	if err != nil {
		return nil, err
	}
	var original addrset.Set
	if text := r.columns["origdest"]; text != "" && text != "all" {
		if original, err = l.fixedAddresses(text); err != nil || original.IsZero() {
			return nil, err
		}
	}
	for _, s := range outer {
		for _, f := range flows {
			if s.Named() && f.Named() || !s.original.IsZero() && !original.IsZero() {
				return nil, errors.New("both the rule and its action have DNS names, or an original destination; write the rules out")
			}
			if !from.dests.IsZero() {
				f.Dest.Where = f.Dest.Intersect(importer.Everywhere(from.dests))
			}
			if f = f.Intersect(s.Flows); !f.IsEmpty() {
				f.ServiceName = from.name
				steps = append(steps, step{importer.Rule{Origin: importer.Origin{Pos: l.Pos, Comment: r.Comment}, Flows: f}, s.chains, original.Union(s.original)})
			}
		}
	}
	return steps, nil
}

// optimized returns a row's chains. With level 1 and without level 4, Shorewall leaves a rule for several zones out where it repeats the policy.
func (l *ruleLine) optimized(r row, source, dest side) []chain {
	t := parseTarget(r.columns["action"])
	source.within = source.within && !dest.listed // A list in DEST has the last word on that.
	return slices.DeleteFunc(chains(source, dest), func(ch chain) bool {
		p := l.policyOf[ch]
		return l.optimization()&5 == 1 && (source.wild || dest.wild) && !l.inBlacklist && l.section == "NEW" && strings.EqualFold(t.name, string(p.verb)) && (!p.log || logs(t.level))
	})
}

func (l *ruleLine) filter(r row, t target, from call, verb packet.Verb) error {
	if l.section != "NEW" && l.section != "ALL" {
		return builtIn(l.section, t.basic())
	}
	if verb == packet.Accept && importer.IsErrorCode(r.columns["dport"]) {
		return nil
	}
	steps, err := l.match(r, from)
	if err != nil {
		return err
	}
	limit := from.limit
	if text := r.columns["rate"]; text != "" {
		if limit, err = parseLimit(text); verb != packet.Accept {
			return importer.Unsupported("limit anything but an accept", "remove the rate")
		} else if err != nil {
			return err
		}
	}
	if l.section == "ALL" && verb != packet.Accept {
		l.Report(l.Pos, importer.Denial, "the rule refuses only new connections, as %v", importer.ErrEstablished)
	}
	if verb == goOn {
		return l.exempt(steps, from)
	}
	for _, s := range steps {
		pieces, err := s.Except(*cmp.Or(from.skipped, new([]importer.Flows)))
		if err != nil {
			return err
		}
		for _, s.Flows = range pieces {
			s.Action, s.Log, s.Limit = verb, logs(cmp.Or(from.level, t.level)), limit
			l.add(s)
		}
	}
	return nil
}

// add appends a step, as part of the one before it if it differs only in its services.
func (l *ruleLine) add(s step) {
	for _, service := range s.Services {
		if name := l.helpers[service]; name != "" && s.Action == packet.Accept {
			l.missHelper(l.Pos, name)
		}
	}
	for i := len(l.steps) - 1; i >= 0 && l.steps[i].Action == s.Action && l.steps[i].Log == s.Log && l.steps[i].Limit == nil && s.Limit == nil; i-- {
		last := &l.steps[i]
		if slices.Equal(last.chains, s.chains) && last.original.Equal(s.original) && last.Implied == s.Implied && last.Absorb(s.Flows) {
			return
		}
	}
	l.steps = append(l.steps, s)
}

// exempt carries out CONTINUE and WHITELIST.
func (l *ruleLine) exempt(steps []step, from call) error {
	for _, s := range steps {
		switch {
		case s.Named() || !s.original.IsZero():
			return errors.New("an exception needs plain addresses; write them")
		case from.skipped != nil:
			*from.skipped = append(*from.skipped, s.Flows)
		case !l.inBlacklist && slices.ContainsFunc(s.chains, func(ch chain) bool { return l.policyOf[ch].verb != goOn }):
			return fmt.Errorf("CONTINUE is imported only between zones whose policy is CONTINUE; write the verdict that these flows get")
		default:
			s.Action = goOn
			l.steps = append(l.steps, s)
		}
	}
	return nil
}
