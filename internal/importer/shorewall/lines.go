package shorewall

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/importer"
)

// line is one entry of a file, with its continuations joined and its variables expanded.
// The comments at the end of a file come as a line without text.
type line struct {
	importer.Origin
	text    string
	format  int
	section string
	// flaw says why the line cannot be understood.
	flaw error
}

// maxDepth is how deep Shorewall lets includes nest.
const maxDepth = 20

func (c *config) load(path string) ([]string, error) {
	if lines, ok := c.cache[path]; ok {
		return lines, nil
	}
	lines, err := c.files.Lines(path)
	if err == nil {
		c.cache[path] = lines
	}
	return lines, err
}

// rebase takes a path in the installed configuration to mean the directory that is being read, and
// one such as the other family's to mean its neighbour.
func (c *config) rebase(path string) string {
	if rest, ok := strings.CutPrefix(filepath.Clean(path)+"/", "/etc/"+c.product()+"/"); ok {
		return filepath.Join(c.dir, rest)
	}
	if rest, ok := strings.CutPrefix(filepath.Clean(path), "/etc/shorewall"); ok {
		return filepath.Join(c.dir, "..", "shorewall"+rest)
	}
	if !filepath.IsAbs(path) {
		return filepath.Join(c.dir, path)
	}
	return path
}

// find returns the path of a file, or nothing if there is none.
func (c *config) find(name string) string {
	candidates := []string{c.rebase(name), name}
	if !filepath.IsAbs(name) {
		candidates = nil
		for _, dir := range c.search {
			candidates = append(candidates, filepath.Join(dir, name))
		}
	}
	if i := slices.IndexFunc(candidates, c.exists); i >= 0 {
		return candidates[i]
	}
	return ""
}

// open returns the lines of a file, and charges them to the budget. They are none if reading must end.
func (c *config) open(path string, depth int) []string {
	lines, err := c.load(path)
	switch c.budget -= len(lines); {
	case err != nil:
		c.fatal = cmp.Or(c.fatal, err)
	case depth > maxDepth:
		c.fatal = cmp.Or(c.fatal, fmt.Errorf("%s: includes nest more than %d deep; check whether the file includes itself", path, maxDepth))
	case c.budget < 0:
		c.fatal = cmp.Or(c.fatal, fmt.Errorf("%s: includes and macros come to more than %d lines; check whether they repeat each other", path, maxLines))
	}
	if c.fatal != nil {
		return nil
	}
	return lines
}

// scanner reads a file and those that it includes.
type scanner struct {
	*config
	yield func(line)
	// arguments are those of the action whose body this is.
	arguments        []string
	format           int
	section, comment string
	remarks          remarks
}

// condition is an open ?IF.
type condition struct {
	at importer.Pos
	// active says that lines are being read, and done that no later branch will be.
	active, done bool
}

var (
	directive   = regexp.MustCompile(`(?i)^\s*\?\s*(if|elsif|else|endif|set|reset|format|comment|section|error|warning!?|info!?|require)\b\s*(.*)$`)
	oldStyle    = regexp.MustCompile(`^\s*(FORMAT|COMMENT|SECTION)\b\s*(.*)$`)
	include     = regexp.MustCompile(`^\s*\??INCLUDE\s+(\S+)$`)
	script      = regexp.MustCompile(`^\s*(?:(?i:\??(begin\s+)(?:perl|shell)|\??perl|\?shell)|SHELL)\b`)
	endOfScript = regexp.MustCompile(`(?i)^\s*\??end(\s+(perl|shell))?\s*;?\s*$`)

	commentAfterBackslash = regexp.MustCompile(`\\\s*#`)
)

func (s *scanner) scan(path string, depth int) {
	lines := s.open(path, depth)
	var conditions []condition
	var pending strings.Builder
	var start importer.Pos
	for i := 0; i < len(lines) && s.fatal == nil; i++ {
		raw, at := lines[i], importer.Pos{File: path, Line: i + 1}
		if raw == "" && pending.Len() == 0 {
			s.remarks.endBlock()
			continue
		}
		active := len(conditions) == 0 || conditions[len(conditions)-1].active
		m := directive.FindStringSubmatch(raw)
		if m == nil && pending.Len() == 0 {
			m = oldStyle.FindStringSubmatch(raw)
		}
		if m != nil {
			conditions = s.direct(at, strings.ToUpper(m[1]), m[2], conditions)
			continue
		}
		if !active {
			continue
		}
		if text := pending.String(); text == "" {
			start = at
		} else if strings.HasSuffix(text, ",") || strings.HasSuffix(text, ":") {
			raw = strings.TrimLeft(raw, " \t")
		}
		if code, comment, _ := strings.Cut(raw, "#"); commentAfterBackslash.MatchString(raw) {
			raw = strings.TrimRight(code, " \t")
			s.remarks.add("#" + comment)
		}
		// A comment that ends in a backslash swallows the next line too.
		if part, goesOn := strings.CutSuffix(raw, `\`); goesOn && i+1 < len(lines) {
			pending.WriteString(part)
			continue
		}
		text := pending.String() + raw
		pending.Reset()
		if m := script.FindStringSubmatch(text); m != nil {
			for m[1] != "" && i+1 < len(lines) && !endOfScript.MatchString(lines[i]) {
				i++
			}
			s.refuse(start, text, errors.New("embedded shell and Perl are never run; write out the lines that this makes"))
			continue
		}
		s.entry(start, text, depth)
	}
	if len(conditions) > 0 {
		s.fail(conditions[0].at, "this ?IF has no ?ENDIF; add one")
	}
}

func (s *scanner) fail(at importer.Pos, message string) {
	s.fatal = cmp.Or(s.fatal, fmt.Errorf("%s: %s", at, message))
}

func (s *scanner) refuse(at importer.Pos, text string, flaw error) {
	s.yield(line{Origin: importer.Origin{Pos: at, Remarks: s.remarks.take()}, text: strings.TrimSpace(text), flaw: flaw})
}

func (s *scanner) entry(at importer.Pos, text string, depth int) {
	code, comment, _ := strings.Cut(text, "#")
	if code = strings.TrimSpace(code); code == "" {
		s.remarks.add(text)
		return
	}
	expanded, flaw := s.expand(code)
	if flaw != nil {
		s.refuse(at, code, flaw)
		return
	}
	if m := include.FindStringSubmatch(expanded); m != nil {
		if path := s.find(m[1]); path == "" {
			s.refuse(at, code, fmt.Errorf("the included file %s is missing; copy it into %s", m[1], s.dir))
		} else {
			format, comment := s.format, s.comment
			s.scan(path, depth+1)
			s.format, s.comment = format, comment
		}
		return
	}
	if expanded = strings.TrimSpace(expanded); expanded != "" {
		origin := importer.Origin{Pos: at, Remarks: s.remarks.take(), Comment: joinComments(s.comment, importer.Remark(comment))}
		s.yield(line{Origin: origin, text: expanded, format: s.format, section: s.section})
	}
}

func joinComments(a, b string) string {
	if a == "" || b == "" || a == b {
		return cmp.Or(a, b)
	}
	return a + "; " + b
}

// direct carries out a directive, and returns the conditions that are then open.
func (s *scanner) direct(at importer.Pos, keyword, rest string, open []condition) []condition {
	code, _, _ := strings.Cut(rest, "#")
	code = strings.TrimSpace(code)
	active := len(open) == 0 || open[len(open)-1].active
	switch keyword {
	case "IF":
		open = append(open, condition{at: at, done: !active})
		fallthrough
	case "ELSIF", "ELSE", "ENDIF":
		if len(open) == 0 {
			s.fail(at, "this ?"+keyword+" has no ?IF; remove it")
			return nil
		}
		top := &open[len(open)-1]
		if keyword == "ENDIF" {
			return open[:len(open)-1]
		}
		if top.active = !top.done; top.active && keyword != "ELSE" {
			value, err := s.evaluate(code)
			if top.active = err == nil && truth(value); err != nil {
				top.done = true
				s.refuse(at, "?"+keyword+" "+code, fmt.Errorf("all the lines up to the ?ENDIF are left out, as %w", err))
			}
		}
		top.done = top.done || top.active
	default:
		if active {
			s.state(at, keyword, code, rest)
		}
	}
	return open
}

func (s *scanner) state(at importer.Pos, keyword, code, rest string) {
	switch keyword {
	case "FORMAT":
		if s.format, _ = strconv.Atoi(code); s.format < 1 || s.format > 3 {
			s.fail(at, fmt.Sprintf("%q is not a format; write 1 or 2", code))
		}
	case "SECTION":
		if s.section = code; !slices.Contains(sections, code) {
			s.fail(at, fmt.Sprintf("%q is not a section; write one of %s", code, strings.Join(sections, ", ")))
		}
	case "COMMENT":
		s.comment = strings.TrimSpace(rest)
	case "SET", "RESET":
		name := strings.Fields(code + " -")[0]
		value, err := s.evaluate(strings.TrimPrefix(code, name))
		if name = strings.Trim(name, "${}"); strings.HasPrefix(name, "@") {
			s.refuse(at, "?"+keyword+" "+code, errors.New("an action's own variables cannot be set; write the rules out"))
		} else if s.variables[name] = (variable{value, at, err}); keyword == "RESET" {
			delete(s.variables, name)
		}
	case "ERROR":
		s.refuse(at, "?ERROR "+code, fmt.Errorf("the configuration stops here with the error %s; mend that first", code))
	}
}

// remarks collects the comments above an entry, without the headings and notices of Shorewall's templates.
type remarks struct {
	lines []string
	// block is where the current run of comment lines starts.
	block                  int
	inNotice, afterHeading bool
}

var (
	notice  = regexp.MustCompile(`(?i)man shorewall|^Shorewall6? (--|version)|^LAST LINE`)
	heading = regexp.MustCompile(`^(ACTION|ZONE|SOURCE|TYPE|INTERFACE|EXTERNAL|TARGET)\S*\s+[A-Z]{4}[^a-z]*$`)
)

func (r *remarks) add(raw string) {
	switch text := importer.Remark(raw); {
	case !strings.Contains(raw, "#") || strings.Contains(raw, "########"):
		r.endBlock()
	case notice.MatchString(text):
		r.lines, r.inNotice = r.lines[:r.block], true
	case heading.MatchString(text):
		r.inNotice, r.afterHeading = false, true
	case r.afterHeading && strings.Contains(raw, "\t\t") && text == strings.ToUpper(text):
	case text != "" && !r.inNotice:
		r.lines, r.afterHeading = append(r.lines, text), false
	}
}

func (r *remarks) endBlock() { r.block, r.inNotice, r.afterHeading = len(r.lines), false, false }

func (r *remarks) take() []string {
	lines := r.lines
	*r = remarks{}
	return lines
}

func (c *config) scanner(yield func(line)) *scanner {
	return &scanner{config: c, yield: yield, format: 1, section: "NEW"}
}

func (s *scanner) run(path string) {
	if s.scan(path, 0); len(s.remarks.lines) > 0 {
		s.yield(line{Origin: importer.Origin{Remarks: s.remarks.take()}})
	}
}
