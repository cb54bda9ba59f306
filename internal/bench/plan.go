package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"syscall"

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
			var out, complaints bytes.Buffer
			cmd := f.Command(t.ctx, "plan", files[i], "--json")
			cmd.Stdout, cmd.Stderr = &out, &complaints
			t.check(server.ResetPeak())
			took[i] = append(took[i], t.timed(func() error {
				if err := f.Control.Run(cmd); err != nil {
					return fmt.Errorf("sluice plan: %w\n%s", err, &complaints)
				}
				return nil
			}))
			own, _ := cmd.ProcessState.SysUsage().(*syscall.Rusage)
			memory = append(memory, float64(t.usage(server).Peak+int64(own.Maxrss)<<10))

			var plan api.Plan
			t.check(json.Unmarshal(out.Bytes(), &plan))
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
