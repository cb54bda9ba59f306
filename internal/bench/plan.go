package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"time"

	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/standin"
)

// planning compares a fleet with one that has only the firewalls.
func planning(t *trial) {
	large := campus{rules: t.size, zones: max(t.size/50, 2*zonesPerFirewall), devices: max(t.size/10, 2)}
	small := large
	small.devices = large.firewalls()
	manyTimes, peak := t.plans(large)
	fewTimes, _ := t.plans(small)
	for i, change := range planned {
		t.atMost(change, manyTimes[i].median(), 1, seconds)
		t.atMost(fmt.Sprintf("%s, against %d devices", change, small.devices), manyTimes[i].over(fewTimes[i]), 3, times)
	}
	t.atMost("peak memory of server and command", peak, 512e6, mebibytes)
}

var planned = [...]string{"an edit", "a subnet move"}

// plans returns the times for each kind of change, and the highest use of memory.
func (t *trial) plans(c campus) (took [len(planned)]samples, peak float64) {
	f := t.fleet(t.lab.Here())
	edited, moved := c, c
	edited.edited, moved.moved = true, true
	files := [len(planned)]string{"edited.yaml", "moved.yaml"}
	for name, text := range map[string]string{listFile: "192.0.2.0/24\n", policyFile: c.policy(), files[0]: edited.policy(), files[1]: moved.policy()} {
		t.check(f.Write(name, text))
	}
	server := t.serve(f, "127.0.0.1:7443")
	defer server.Kill()
	t.sluice(f, "apply", policyFile, "--yes")
	names := make([]string, c.devices)
	for i := range names {
		names[i] = c.deviceName(i)
	}
	var admin api.Context
	text, err := os.ReadFile(f.Context())
	t.check(err)
	t.check(json.Unmarshal(text, &admin))
	stop, err := standin.Follow(t.ctx, admin, names)
	t.check(err)
	defer stop()
	_, err = f.Await(t.ctx, lab.Settled(c.devices))
	t.check(err)

	for i, change := range planned {
		var memory samples
		for range t.runs {
			t.check(server.ResetPeak())
			out, wall, own := t.watched(f, "plan", files[i], "--json")
			took[i], memory = append(took[i], wall), append(memory, float64(t.usage(server).Peak+own))

			var plan api.Plan
			t.check(json.Unmarshal(out, &plan))
			t.insist(len(plan.Opened) > 0 && len(plan.Closed) > 0 && len(plan.Phases) > 0, "the plan of %s does not open and close flows", change)
			t.insist(i == 0 || plan.Staged && len(plan.Moves) == 1, "the plan of %s holds nothing back", change)
			if plan.Coarse && len(memory) == 1 {
				t.line("  The plan of %s holds more than it must.", change)
			}
		}
		label := fmt.Sprintf("%s, %d devices", change, c.devices)
		t.show(label, took[i], seconds)
		t.show(label+", peak memory", memory, mebibytes)
		peak = max(peak, slices.Max(memory))
	}
	return took, peak
}

// watched runs a command of the operator's, and returns its output, its time and its peak memory.
// That is sampled, since what the kernel reports at the end includes this process's, from before the exec.
func (t *trial) watched(f *lab.Fleet, args ...string) (out []byte, took float64, peak int64) {
	var stdout, stderr bytes.Buffer
	cmd := f.Command(t.ctx, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	start := time.Now()
	p, err := f.Control.Start(cmd)
	t.check(err)
	ended := make(chan error, 1)
	go func() { ended <- p.Wait() }()
	for {
		select {
		case err := <-ended:
			t.insist(err == nil, "sluice %s: %v\n%s", args[0], err, &stderr)
			return stdout.Bytes(), time.Since(start).Seconds(), peak
		case <-time.After(20 * time.Millisecond):
			u, _ := p.Usage() // It may have just ended.
			peak = max(peak, u.Peak)
		}
	}
}
