package ufw

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

var (
	hooks    = [...]string{"INPUT", "OUTPUT", "FORWARD"}
	verdicts = map[string]packet.Verb{"ACCEPT": packet.Accept, "DROP": packet.Drop, "REJECT": packet.Reject}
)

type chainName struct{ table, name string }

// rule is a line for iptables, not yet understood.
type rule struct {
	importer.Origin
	text  string
	words []string
	// entry is the rule of ufw's own that it is a part of, if any.
	entry *entry
}

// entry is a rule as "ufw status" shows it.
type entry struct{ comment, profile string }

// ruleset is the chains of one family.
type ruleset struct {
	*importer.Draft
	family  packet.Family
	numbers *importer.Numbers
	chains  map[chainName][]rule
	// budget is the rules that may still be visited. It bounds chains that call each other many times.
	budget int
}

const maxSteps = 300_000

// load builds the chains as ufw's start script does.
func (r *ruleset) load(files importer.Files, dir string, policies [len(hooks)]importer.Rule) error {
	six := map[packet.Family]string{packet.IPv6: "6"}[r.family]
	own := func(stage, hook string) string { return "ufw" + six + "-" + stage + "-" + strings.ToLower(hook) }
	add := func(chain, text string) {
		name := chainName{"filter", chain}
		r.chains[name] = append(r.chains[name], rule{words: strings.Fields(text)})
	}
	for _, name := range []string{"logging-deny", "logging-allow", "user-limit", "user-limit-accept"} {
		r.chains[chainName{"filter", "ufw" + six + "-" + name}] = nil
	}
	for i, hook := range hooks {
		for _, stage := range []string{"before-logging", "before", "after", "after-logging", "reject", "track"} {
			add(hook, "-j "+own(stage, hook))
			r.chains[chainName{"filter", own(stage, hook)}] = nil
		}
		r.chains[chainName{"filter", own("user", hook)}], r.chains[chainName{"filter", own("user-logging", hook)}] = nil, nil
		add(own("skip-to-policy", hook), "-j "+strings.ToUpper(string(policies[i].Action)))
		switch policies[i].Action {
		case packet.Reject:
			add(own("reject", hook), "-j REJECT")
		case packet.Accept:
			add(own("track", hook), "-p tcp -j ACCEPT")
			add(own("track", hook), "-p udp -j ACCEPT")
		default:
		}
	}
	for _, name := range []string{"before", "after", "user"} {
		path := filepath.Join(dir, name+six+".rules")
		lines, err := files.Lines(path)
		if errors.Is(err, fs.ErrNotExist) {
			r.Report(importer.Pos{File: path}, importer.Note, "this file is missing, so the policy has none of its rules; copy all of /etc/ufw")
		} else if err != nil {
			return err
		}
		r.restore(path, lines)
	}
	for _, hook := range hooks {
		add(own("before", hook), "-j "+own("user", hook))
	}
	return nil
}

// stockAside matches what the comments in ufw's own files say about those files, which means nothing in a policy.
var stockAside = regexp.MustCompile(`^End required lines$| \(be sure the MULTICAST line above$|^is uncommented\)$`)

// restore reads a file as iptables-restore --noflush does.
func (r *ruleset) restore(path string, lines []string) {
	var table string
	var remarks []string
	var current *entry
	var unused *importer.Finding
	for i, text := range append(lines, "###") {
		at := importer.Pos{File: path, Line: i + 1}
		text = strings.TrimSpace(text)
		if unused != nil && strings.HasPrefix(text, "###") {
			r.Report(unused.Pos, unused.Effect, `no line for iptables follows this rule, so it is not in force; add it again with ufw`)
			unused = nil
		}
		words := splitWords(text)
		switch tuple, isTuple := strings.CutPrefix(text, "### tuple ###"); {
		case isTuple:
			current, unused, remarks = readEntry(tuple), &importer.Finding{Pos: at, Effect: importer.Permission}, nil
			if action, _, _ := strings.Cut(strings.TrimSpace(tuple), " "); strings.Contains(action, "deny") || strings.Contains(action, "reject") {
				unused.Effect = importer.Denial
			}
		case strings.HasPrefix(text, "###"):
			current, remarks = nil, nil
		case strings.HasPrefix(text, "#"):
			if remark := stockAside.ReplaceAllString(importer.Remark(text), ""); remark != "" {
				remarks = append(remarks, remark)
			}
		case len(words) == 0 || text == "COMMIT":
		case text[0] == '*':
			table, remarks = text[1:], nil
		case text[0] == ':':
			// Declaring a chain empties it, unless it is built in.
			if name := words[0][1:]; name != strings.ToUpper(name) || r.chains[chainName{table, name}] == nil {
				r.chains[chainName{table, name}] = nil
			}
			if len(words) > 1 && words[1] == "DROP" && table != "filter" {
				r.Report(at, importer.Denial, "%v", importer.Unsupported("drop in the "+table+" table", "write rules"))
			}
			remarks = nil
		default:
			line := rule{Origin: importer.Origin{Pos: at, Remarks: remarks}, text: text, entry: current}
			if err := r.command(table, words, line); err != nil {
				r.Report(at, importer.Denial, "%v", err)
			}
			remarks, unused = nil, nil
		}
	}
}

func (r *ruleset) command(table string, words []string, line rule) error {
	if words[0] == "-F" || words[0] == "--flush" {
		for name := range r.chains {
			if name.table == table && (len(words) == 1 || words[1] == name.name) {
				r.chains[name] = nil
			}
		}
		return nil
	}
	if len(words) < 2 {
		return fmt.Errorf("%q is not a line for iptables-restore; remove it", line.text)
	}
	name := chainName{table, words[1]}
	place := len(r.chains[name])
	line.words = words[2:]
	switch words[0] {
	case "-N", "--new-chain":
		r.chains[name] = nil
		return nil
	case "-A", "--append":
	case "-I", "--insert":
		n, err := strconv.Atoi(append(line.words[:len(line.words):len(line.words)], "")[0])
		if err == nil {
			line.words = line.words[1:]
		}
		place = min(max(n, 1)-1, place)
	default:
		return fmt.Errorf("only -A, -I, -N and -F are imported, not %s; write the rules that result", words[0])
	}
	if slices.Contains(line.words, "TCPMSS") {
		r.clamp(line)
		return nil
	}
	if table != "filter" && table != "nat" {
		return importer.Unsupported("have rules in the table "+strconv.Quote(table), "keep them in an nftables table of your own")
	}
	r.chains[name] = slices.Insert(r.chains[name], place, line)
	return nil
}

// clamp carries over a rule that caps the segment size of all TCP on an interface, or on all of them.
func (r *ruleset) clamp(line rule) {
	m, all := r.parse(line.words, ""), r.family.Part(addrset.All)
	link, whole := packet.AnyInterface, m.flaw == nil && m.target == "TCPMSS" && m.SrcPorts == nil && slices.Equal(m.Services, importer.Ports(packet.TCP, nil))
	for _, end := range []importer.Where{m.Source.Where, m.Dest.Where} {
		links := end.Links()
		if i := slices.IndexFunc(links, func(l packet.Pattern) bool { return end.Equal(importer.On(l, all)) }); i >= 0 {
			link = links[i]
		} else if !end.Equal(importer.Everywhere(all)) {
			whole = false
		}
	}
	switch size := m.options["--set-mss"]; {
	case !whole:
		r.Report(line.Pos, importer.Feature, "%v", importer.Unsupported("set mss for some connections only", "set it on the interface"))
	case size == "":
		r.MSS[link] = "pmtu"
	default:
		r.SetMSS(line.Pos, link, size)
	}
}

var word = regexp.MustCompile(`"((?:[^"\\]|\\.)*)"|\S+`)

func splitWords(text string) (words []string) {
	for _, m := range word.FindAllStringSubmatch(text, -1) {
		if len(m[0]) == len(m[1])+2 && m[0][0] == '"' {
			m[0] = strings.NewReplacer(`\"`, `"`, `\\`, `\`).Replace(m[1])
		}
		words = append(words, m[0])
	}
	return words
}

// readEntry reads ufw's own record of a rule: action, protocol, port and address twice, two profiles if it has any, and the direction.
func readEntry(tuple string) *entry {
	tuple, encoded, _ := strings.Cut(tuple, " comment=")
	comment, _ := hex.DecodeString(strings.TrimSpace(encoded)) // Whatever part of it can be read is kept.
	e := &entry{comment: string(comment)}
	if fields := strings.Fields(tuple); len(fields) >= 8 && fields[6] != "-" {
		e.profile = strings.ReplaceAll(fields[6], "%20", " ")
	}
	return e
}
