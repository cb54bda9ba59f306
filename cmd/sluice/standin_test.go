package main

import (
	"flag"
	"testing"

	"sluice/internal/standin"
)

var standIns = flag.Int("stand-ins", 40, "how many stand-in agents a subnet move is rolled out to")

func TestRolloutToStandInAgents(t *testing.T) {
	t.Parallel()
	r, err := standin.Measure(t.Context(), binary, t.TempDir(), *standIns)
	if t.Logf("%+v", r); err != nil || r.Generations != 2 || r.Programs != 2**standIns {
		t.Errorf("the move did not take two programs on each agent, or: %v", err)
	}
}
