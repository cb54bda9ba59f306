package cli

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"golang.org/x/term"

	"sluice/internal/analyze"
	"sluice/internal/policy"
)

// printable keeps text from policies, agents and feeds from steering the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r != '\n' && r != '\t' && !unicode.IsGraphic(r) {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

// oneLine keeps such text from passing for lines or columns of ours, too.
func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// printf writes a line of the report, and notef one beside it.
func (s *session) printf(format string, args ...any) { plain.line(s.stdout, format, args...) }
func (s *session) notef(format string, args ...any)  { plain.line(s.stderr, format, args...) }

func (s *session) warn(warnings policy.Problems) {
	for _, w := range warnings {
		notable.line(s.stderr, "%s: warning: %s; %s", w.Pos, w.Message, w.Remedy)
	}
}

// table writes aligned columns.
func (s *session) table(rows [][]string) {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for _, cell := range row {
			_, _ = io.WriteString(w, oneLine(cell)+"\t") // It writes to memory.
		}
		_, _ = io.WriteString(w, "\n")
	}
	_ = w.Flush()
	t := heading
	for row := range strings.Lines(text.String()) {
		s.paint(t, "%s", strings.TrimRight(row, " \n"))
		t = plain
	}
}

// report prints a value as JSON if that was asked for, and otherwise calls text.
func report[T any](s *session, v T, text func()) error {
	if !s.json {
		text()
		return nil
	}
	fillLists(reflect.ValueOf(&v))
	return s.printJSON(v)
}

func (s *session) printJSON(v any) error {
	s.reported = true
	encoder := json.NewEncoder(s.stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(v)
}

// fillLists makes nil slices empty, so that a list is never null in JSON.
func fillLists(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer:
		fillLists(v.Elem())
	case reflect.Struct:
		for i := range v.NumField() {
			if v.Field(i).CanSet() {
				fillLists(v.Field(i))
			}
		}
	case reflect.Slice:
		if v.IsNil() {
			v.Set(reflect.MakeSlice(v.Type(), 0, 0))
		}
		for i := range v.Len() {
			fillLists(v.Index(i))
		}
	default:
	}
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// names lists a few, and counts the rest.
func names(all []string) string { return analyze.Few(all, 8) }

// relative says how far a time is from now.
func relative(t time.Time) string {
	if t.IsZero() {
		return "never"
	}
	d, format := time.Since(t), "%d%s ago"
	if d < 0 {
		d, format = -d, "in %d%s"
	}
	switch {
	case d < 100*time.Second:
		return fmt.Sprintf(format, d.Round(time.Second)/time.Second, "s")
	case d < 100*time.Minute:
		return fmt.Sprintf(format, d.Round(time.Minute)/time.Minute, "m")
	case d < 48*time.Hour:
		return fmt.Sprintf(format, d.Round(time.Hour)/time.Hour, "h")
	}
	return fmt.Sprintf(format, d.Round(day)/day, "d")
}

func (s *session) onTerminal() bool { return term.IsTerminal(int(s.stdin.Fd())) }

// confirm asks before acting. With nobody to ask, it refuses.
func (s *session) confirm(ctx context.Context, question string) error {
	if !s.onTerminal() {
		return errors.New("nothing was changed, as there is no terminal to ask on; add --yes to go ahead")
	}
	_, _ = fmt.Fprintf(s.stderr, "%s [y/N] ", question)
	answered := make(chan string, 1)
	go func() {
		answer, _ := bufio.NewReader(s.stdin).ReadString('\n') // No answer is a no.
		answered <- strings.ToLower(strings.TrimSpace(answer))
	}()
	select {
	case answer := <-answered:
		if answer == "y" || answer == "yes" {
			return nil
		}
	case <-ctx.Done():
	}
	return errors.New("nothing was changed")
}

// aside runs f with the report going to standard error if standard output is kept for JSON.
func (s *session) aside(f func()) {
	if stdout := s.stdout; s.json {
		s.stdout = s.stderr
		defer func() { s.stdout = stdout }()
	}
	f()
}
