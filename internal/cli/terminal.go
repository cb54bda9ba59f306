package cli

import (
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/term"
)

// tone is how a line is shown on a terminal, as an SGR parameter.
type tone string

const (
	plain   tone = ""
	heading tone = "1"
	bad     tone = "31"
	good    tone = "32"
	notable tone = "33"
)

// isTerminal reports whether a person is watching something that understands escape sequences.
func isTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb"
}

// line writes a line. The colour is added last, so it is the only escape that can reach the terminal.
func (t tone) line(w io.Writer, format string, args ...any) {
	text := printable(fmt.Sprintf(format, args...))
	if t != plain && os.Getenv("NO_COLOR") == "" && isTerminal(w) {
		text = "\x1b[" + string(t) + "m" + text + "\x1b[0m"
	}
	_, _ = io.WriteString(w, text+"\n") // A closed pipe ends the process by itself.
}

// paint is printf in a tone.
func (s *session) paint(t tone, format string, args ...any) { t.line(s.stdout, format, args...) }

// working shows on a terminal that something is still going on, once it has taken a while. Nothing may be printed until done is called.
func (s *session) working(what string) (done func()) {
	if !isTerminal(s.stderr) {
		return func() {}
	}
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		const wipe = "\r\x1b[K"
		ticker := time.NewTicker(time.Second)
		defer ticker.Stop()
		for seconds := 1; ; seconds++ {
			select {
			case <-ticker.C:
				_, _ = fmt.Fprintf(s.stderr, "%s%s... %ds", wipe, what, seconds)
			case <-stop:
				if seconds > 1 {
					_, _ = io.WriteString(s.stderr, wipe)
				}
				return
			}
		}
	}()
	return func() {
		close(stop)
		<-stopped
	}
}

// while returns the result of some work, and shows progress until then.
func while[T any](s *session, what string, work func() T) T {
	defer s.working(what)()
	return work()
}
