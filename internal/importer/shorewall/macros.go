package shorewall

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

// maxNesting is how deep Shorewall lets macros call each other.
const maxNesting = 10

var errNesting = fmt.Errorf("macros and actions nest more than %d deep; check whether one calls itself", maxNesting)

// call is what a row inherits from the macros and actions that it is within.
type call struct {
	depth int
	// name is the outermost macro's, and parameter what PARAM stands for.
	name, parameter string
	// level is a log level that overrides the row's own.
	level string
	limit *packet.Limit
	// dests, if not empty, narrow the destination.
	dests addrset.Set
	// Within an action, outer is the flows that entered it. Unless it is inline, skipped is those that have left.
	outer   []step
	skipped *[]importer.Flows
}

// action is one of the operator's own.
type action struct {
	inline       bool
	proto, dport string
}

func (c *config) readActions() {
	c.readFile(file{name: "actions", columns: []string{"action options"}, effect: always(importer.Feature), read: func(r row) error {
		name, _, _ := strings.Cut(r.columns["action"], ":")
		options := parseOptions(r.columns["options"])
		if options["state"] != "" {
			return importer.Unsupported("tie an action to a connection state", "write its rules in that state's section")
		}
		if options["builtin"] == "" {
			c.actions[name] = action{options["inline"] != "", options["proto"], options["dport"]}
		}
		return nil
	}})
}

var fileName = regexp.MustCompile(`^[A-Za-z0-9][\w.-]*$`)

// namesakes are the standard macros that mean the same as a built-in service, which serves if they are not installed.
var namesakes = map[string][2]string{
	"BGP": {"tcp", "179"}, "DNS": {"udp,tcp", "53"}, "HTTP": {"tcp", "80"}, "HTTPS": {"tcp", "443"}, "IMAP": {"tcp", "143"}, "IMAPS": {"tcp", "993"},
	"LDAP": {"tcp", "389"}, "LDAPS": {"tcp", "636"}, "MySQL": {"tcp", "3306"}, "NTP": {"udp", "123"}, "OpenVPN": {"udp", "1194"}, "Ping": {"icmp", "echo-request"},
	"POP3": {"tcp", "110"}, "POP3S": {"tcp", "995"}, "PostgreSQL": {"tcp", "5432"}, "Rsync": {"tcp", "873"}, "SMTP": {"tcp", "25"}, "SMTPS": {"tcp", "465"},
	"SSH": {"tcp", "22"}, "Submission": {"tcp", "587"}, "Telnet": {"tcp", "23"}, "Web": {"tcp", "80,443"},
}

func (l *ruleLine) macro(r row, t target, from call) error {
	if !fileName.MatchString(t.name) {
		return fmt.Errorf("%q is not an action; write one such as ACCEPT", t.name)
	}
	if t.parameter != "" && t.parameter != "PARAM" {
		from.parameter = t.parameter
	}
	if r.columns["proto"]+r.columns["dport"] == "" {
		from.name = cmp.Or(from.name, t.name)
	}
	path := l.find("macro." + t.name)
	if path != "" {
		l.body(path, r, t, from, nil)
		return nil
	}
	if l.find("action."+t.name) != "" {
		return importer.Unsupported("do what the action "+t.name+" does", "write a rule that accepts or refuses")
	}
	if service, ok := namesakes[t.name]; ok && from.parameter != "" {
		l.Report(importer.Pos{File: l.dir}, importer.Note, "Shorewall's macros are not installed, so those named after a service stand for its usual ports; name their place with --share")
		body := row{r.line, map[string]string{"action": "PARAM", "proto": service[0], "dport": service[1]}}
		return l.rule(merge(body, r, t, from), from)
	}
	return fmt.Errorf("there is no action or macro %s in %s; install Shorewall's macros, or name their place with --share", t.name, strings.Join(l.search, ", "))
}

func (l *ruleLine) action(r row, t target, from call) (err error) {
	a, path := l.actions[t.name], l.find("action."+t.name)
	if path == "" || !fileName.MatchString(t.name) {
		return fmt.Errorf("the file action.%s is missing; copy it into %s", t.name, l.dir)
	}
	if from.depth++; from.depth > maxNesting {
		return errNesting
	}
	if !a.inline {
		if r.columns["rate"] != "" {
			return importer.Unsupported("limit a whole action", "put the rate on its rules")
		}
		r = r.with("proto", cmp.Or(r.columns["proto"], a.proto)).with("dport", cmp.Or(r.columns["dport"], a.dport))
		if from.outer, err = l.match(r, from); from.outer == nil {
			return err
		}
		skipped := slices.Clone(*cmp.Or(from.skipped, new([]importer.Flows)))
		from.skipped, r.columns = &skipped, nil
	} else if from.outer == nil {
		// Unlike a macro, it stays in the chain that calls it, so DEST and SOURCE can swap addresses but not zones.
		zones := row{r.line, map[string]string{"action": r.columns["action"]}}
		for _, column := range []string{"source", "dest"} {
			names, narrowing, _ := strings.Cut(r.columns[column], ":")
			zones.columns[column], r = names, r.with(column, narrowing)
		}
		if from.outer, err = l.match(zones, from); from.outer == nil {
			return err
		}
	}
	l.body(path, r, t, from, append([]string{}, items(t.parameter)...))
	return nil
}

// body carries out the lines of a macro, or with arguments those of an action. Each may be left out by itself.
func (l *ruleLine) body(path string, caller row, t target, from call, arguments []string) {
	if strings.Contains(t.level, "!") {
		from.level = cmp.Or(from.level, t.level)
	}
	var s *scanner
	s = l.scanner(func(text line) {
		if text.text == "" {
			return
		}
		r, err := text.split(ruleColumns)
		switch name := r.columns["action"]; {
		case text.flaw != nil || err != nil:
			err = cmp.Or(text.flaw, err)
		case (name == "DEFAULT" || name == "DEFAULTS") && arguments == nil:
			from.parameter = cmp.Or(from.parameter, r.columns["source"])
		case name == "DEFAULTS":
			for i, value := range items(r.columns["source"]) {
				if i == len(s.arguments) {
					s.arguments = append(s.arguments, value)
				} else if s.arguments[i] == "" || s.arguments[i] == "-" {
					s.arguments[i] = value
				}
			}
		default:
			r = merge(r, caller, t, from)
			err = l.rule(r, from)
		}
		if err != nil {
			l.Report(l.Pos, effectOf(r.columns["action"]), "%s: %v", text.Pos, err)
		}
	})
	s.arguments = arguments
	s.run(path)
}

// merge fills a row of a body from the row that calls it.
func merge(body, caller row, t target, from call) row {
	r := body.with("source", mergeEnd(body.columns["source"], caller, "source")).with("dest", mergeEnd(body.columns["dest"], caller, "dest"))
	for column, value := range caller.columns {
		if column != "action" && column != "source" && column != "dest" && value != "" {
			r.columns[column] = value
		}
	}
	parts := splitOutside(body.columns["action"], ":")
	if parts[0] == "PARAM" && from.parameter != "" {
		parts[0] = from.parameter
	}
	if len(parts) == 1 && t.level != "" {
		parts = append(parts, t.level)
	}
	r.columns["action"], r.Comment = strings.Join(parts, ":"), caller.Comment
	return r
}

func mergeEnd(text string, caller row, column string) string {
	for _, named := range []string{"source", "dest"} {
		if rest, ok := strings.CutPrefix(text, strings.ToUpper(named)); ok {
			text, column = strings.TrimPrefix(rest, ":"), named
			break
		}
	}
	switch given := caller.columns[column]; {
	case text == "" || given == "":
		return text + given
	case strings.Contains(given, ".") || strings.ContainsAny(given[:1], "+!~["):
		return text + ":" + given
	default:
		return given + ":" + text
	}
}
