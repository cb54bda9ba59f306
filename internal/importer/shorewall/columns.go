package shorewall

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/importer"
)

// row is a line cut into columns. A column that is empty, or "-", is absent.
type row struct {
	line
	columns map[string]string
}

// rawMatches is the column for what follows ";;", which Shorewall hands to iptables unread.
const rawMatches = ";;"

var (
	braces = regexp.MustCompile(`^(\s*|.*[^&@%])\{(.*)\}$`)
	pair   = regexp.MustCompile(`^(\w+)(?:=>?|:)("(?:[^"\\]|\\.)*"|\S+?)(?:,?\s+|,?$)`)
)

// split reads both of Shorewall's syntaxes: columns by position, and then by name after ";" or in braces.
// names lists the columns in order, with "|" between the names of one.
func (l line) split(names string) (row, error) {
	r := row{l, map[string]string{}}
	order := strings.Fields(names)
	set := func(column, value string) {
		first, _, _ := strings.Cut(column, "|")
		if r.columns[first] = value; value == "-" || value == "" {
			delete(r.columns, first)
		}
	}
	text, raw, _ := strings.Cut(l.text, ";;")
	set(rawMatches, strings.TrimSpace(raw))
	text, pairs, _ := strings.Cut(strings.TrimSpace(text), ";")
	if m := braces.FindStringSubmatch(text); m != nil && pairs == "" {
		text, pairs = m[1], m[2]
	}
	fields := slices.DeleteFunc(splitOutside(text, " \t"), func(field string) bool { return field == "" })
	for i, field := range fields[:min(len(fields), len(order))] {
		set(order[i], field)
	}
	if len(fields) > len(order) {
		return r, fmt.Errorf("the line has %d columns, and the file only %d; remove the blanks within a column", len(fields), len(order))
	}
	for pairs = strings.TrimSpace(pairs); pairs != ""; {
		m := pair.FindStringSubmatch(pairs)
		if m == nil {
			return r, fmt.Errorf("%q is not a column and its value; write it like dport=22", pairs)
		}
		name, value := strings.ToLower(m[1]), m[2]
		if pairs = pairs[len(m[0]):]; len(value) > 1 && value[0] == '"' {
			value = strings.ReplaceAll(strings.TrimSuffix(value[1:], `"`), `\"`, `"`)
		}
		if i := slices.IndexFunc(order, func(column string) bool { return slices.Contains(strings.Split(column, "|"), name) }); i >= 0 {
			set(order[i], value)
		} else if name == "comment" {
			r.Comment = joinComments(r.Comment, value)
		} else {
			return r, fmt.Errorf("this file has no column %q; use one of %s", name, strings.Join(order, ", "))
		}
	}
	return r, nil
}

// splitOutside splits text at the separators that are not within parentheses or brackets.
func splitOutside(text, separators string) (parts []string) {
	depth, start := 0, 0
	for i := range len(text) {
		switch c := text[i]; {
		case c == '(' || c == '[':
			depth++
		case c == ')' || c == ']':
			depth--
		case depth <= 0 && strings.IndexByte(separators, c) >= 0:
			parts, start = append(parts, text[start:i]), i+1
		}
	}
	return append(parts, text[start:])
}

// items splits a list. An empty one has no items.
func items(text string) []string {
	if text == "" {
		return nil
	}
	return splitOutside(text, ",")
}

// unmatched names what each column that a policy has no counterpart for matches by.
var unmatched = [][2]string{
	{"user", "the local user"}, {"mark", "the packet's mark"}, {"connlimit", "the number of open connections"}, {"time", "the time"},
	{"headers", "extension headers"}, {"switch", "a switch"}, {"ipsec", "IPsec"}, {"probability", "chance"}, {rawMatches, "iptables' own options"},
}

func (r row) checkColumns() error {
	for _, column := range unmatched {
		if r.columns[column[0]] != "" {
			return importer.Unsupported("match by "+column[1], "write an entry that does without")
		}
	}
	return nil
}

// file describes one of the configuration's files.
type file struct {
	name string
	// columns has the names for each format. The last serves any later format too.
	columns []string
	read    func(row) error
	// effect is that of leaving a line out. The row may have no columns.
	effect func(row) importer.Effect
	// keep, if set, takes the comments of a line that gave no entry.
	keep func(importer.Origin)
}

func always(effect importer.Effect) func(row) importer.Effect {
	return func(row) importer.Effect { return effect }
}

func (c *config) readFile(f file) {
	path := c.find(f.name)
	if path == "" {
		return
	}
	c.scanner(func(l line) {
		origin := l.Origin
		if l.text != "" {
			r, err := l.split(f.columns[min(max(l.format, 1), len(f.columns))-1])
			if l.flaw != nil {
				err = l.flaw
			} else if err == nil {
				err = f.read(r)
			}
			if err == nil {
				return
			}
			origin = c.Omit(l.Origin, l.text, f.effect(r), err)
		}
		if f.keep != nil {
			f.keep(origin)
		}
	}).run(path)
}

var errRuntimeAddress = errors.New("an address that Shorewall looks up when it starts is not known here; write the address")
