package cli

import (
	"errors"
	"io"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"sluice/internal/analyze"
	"sluice/internal/policy"
)

// exitOpens is the status of a change that opens something, for those who ask for it.
const exitOpens = 3

// review is how plan and diff report to a pull request.
type review struct {
	format   string
	exitCode bool
}

func (r *review) flags(cmd *cobra.Command) {
	cmd.Flags().StringVar(&r.format, "format", "text", "the report's `format`: text, markdown or json")
	cmd.Flags().BoolVar(&r.exitCode, "exit-code", false, "exit with status 3 if the change opens anything")
}

// reviewed works out a change and reports it. text prints it, and diffOf picks its flows.
func reviewed[T any](s *session, r review, find func() (T, error), diffOf func(T) analyze.Diff, text func(T)) error {
	switch {
	case r.format == "json":
		s.json = true
	case r.format != "text" && r.format != "markdown":
		return usageError{policy.Unknown("format", r.format, []string{"text", "markdown", "json"})}
	case r.format == "markdown" && s.json:
		return usage("--json does not go with --format markdown")
	}
	change, err := find()
	switch {
	case r.format == "markdown" && err != nil:
		s.markdown("Sluice: this change is refused", func() { s.printf("%v", refusalText(err)) })
	case r.format == "markdown":
		title := map[bool]string{true: "Sluice: this change **opens** something", false: "Sluice: this change opens nothing"}[diffOf(change).Opens]
		s.markdown(title, func() { text(change) })
	case err == nil:
		err = report(s, change, func() { text(change) })
	}
	if err == nil && r.exitCode && diffOf(change).Opens {
		return exitError(exitOpens)
	}
	return err
}

func refusalText(err error) error {
	if problems := problemsOf(err); problems != nil {
		return problems
	}
	return errors.New(oneLine(err.Error()))
}

var (
	markedLine = regexp.MustCompile(`(?m)^  ([-+]) `)
	backticks  = regexp.MustCompile("`+")
)

// maxMarkdown keeps a report within what the common forges take as one comment.
const maxMarkdown = 60_000

// markdown prints a title, and below it all that print says. That goes in a code block whose fence is
// longer than any in the text, so nothing from a policy is ever markup.
func (s *session) markdown(title string, body func()) {
	var said strings.Builder
	stdout, stderr := s.stdout, s.stderr
	s.stdout, s.stderr = &said, &said
	body()
	s.stdout, s.stderr = stdout, stderr

	text, fence := markedLine.ReplaceAllString(said.String(), "$1   "), "```"
	if len(text) > maxMarkdown {
		text = text[:strings.LastIndex(text[:maxMarkdown], "\n")+1] + "... the rest is too long for a comment\n"
	}
	for _, run := range backticks.FindAllString(text, -1) {
		if len(run) >= len(fence) {
			fence = run + "`"
		}
	}
	_, _ = io.WriteString(s.stdout, "### "+title+"\n\n"+fence+"diff\n"+text+fence+"\n") // A closed pipe ends the process by itself.
}
