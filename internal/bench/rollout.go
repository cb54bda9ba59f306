package bench

import (
	"os"

	"golang.org/x/sys/unix"

	"sluice/internal/standin"
)

// rollOut runs the agents in this process, so they share the machine's cores with the server.
func rollOut(t *trial) {
	const spareFiles = 500
	var files unix.Rlimit
	t.check(unix.Getrlimit(unix.RLIMIT_NOFILE, &files))
	agents := min(t.size, int(min(files.Max, 1<<30))-spareFiles)
	if agents < t.size {
		t.line("  The limit of %d open files allows only %d agents.", files.Max, agents)
	}
	var enrol, rollout, serverCPU, agentsCPU, reconnect, peak samples
	for range max(t.runs/3, 1) { // One takes over a minute.
		dir, err := os.MkdirTemp(t.dir, "fleet-")
		t.check(err)
		r, err := standin.Measure(t.ctx, t.binary, dir, agents)
		t.check(err)
		t.insist(r.Generations == 2 && r.Programs >= 2*agents, "the rollout took %d generations, and handed out %d programs", r.Generations, r.Programs)
		enrol, rollout, reconnect = append(enrol, r.Enrol.Wall.Seconds()), append(rollout, r.Rollout.Wall.Seconds()), append(reconnect, r.Reconnect.Wall.Seconds())
		serverCPU, agentsCPU = append(serverCPU, r.Rollout.ServerCPU.Seconds()), append(agentsCPU, r.Rollout.AgentsCPU.Seconds())
		peak = append(peak, float64(r.ServerPeak))
	}
	t.show("enrolling them all", enrol, seconds)
	t.show("the rollout, from apply until converged", rollout, seconds)
	t.show("the server's CPU time in it", serverCPU, seconds)
	t.show("the agents' CPU time in it", agentsCPU, seconds)
	t.show("all back after the server is killed", reconnect, seconds)
	t.show("the server's peak memory", peak, mebibytes)
	t.atMost("the rollout", rollout.median(), 5, seconds)
	t.atMost("the server's peak memory", peak.median(), 1<<30, mebibytes)
}
