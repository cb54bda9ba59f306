package main

import (
	"strings"
	"testing"

	"sluice/internal/bench"
)

// No time is judged here: the rows only have to run, and to notice work that was not done.
func TestTheBenchmarkChecksTheWork(t *testing.T) {
	t.Parallel()
	run := func(program, rows string) (int, string) {
		var out strings.Builder
		return bench.Main(t.Context(), []string{"-binary", program, "-rows", rows, "-peers", "none", "-runs", "1", "-scale", "0.005"}, &out, &out), out.String()
	}
	if status, out := run(binary, "packets,member,edit"); status != 0 || !strings.Contains(out, "apply --wait") {
		t.Errorf("status %d:\n%s", status, out)
	}
	if status, out := run("/bin/true", "rules"); status != 1 || !strings.Contains(out, "should be false") {
		t.Errorf("a program that does nothing got status %d:\n%s", status, out)
	}
}
