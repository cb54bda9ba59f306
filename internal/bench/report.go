package bench

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// samples are measurements of one thing. There are none of a peer that took no part.
type samples []float64

// median is zero for no samples.
func (s samples) median() float64 {
	if len(s) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[len(s)/2] + sorted[(len(s)-1)/2]) / 2
}

// over is the ratio of the medians, or zero if either is missing.
func (s samples) over(other samples) float64 {
	if other.median() == 0 {
		return 0
	}
	return s.median() / other.median()
}

// unit writes a measurement.
type unit func(float64) string

func seconds(s float64) string {
	if s < 1 {
		return fmt.Sprintf("%.3g ms", min(s*1000, 999))
	}
	return fmt.Sprintf("%.3g s", s)
}

func mebibytes(bytes float64) string { return fmt.Sprintf("%.1f MiB", bytes/(1<<20)) }
func octets(bytes float64) string    { return fmt.Sprintf("%.0f B", bytes) }
func perSecond(n float64) string     { return fmt.Sprintf("%.0f/s", n) }
func percent(share float64) string   { return fmt.Sprintf("%.2f%%", 100*share) }
func times(ratio float64) string     { return fmt.Sprintf("%.2fx", ratio) }

// report prints results as they come.
type report struct {
	to io.Writer
	// judging is set while a row runs at the size that its targets are for.
	judging     bool
	met, missed int
}

func (r *report) line(format string, args ...any) { _, _ = fmt.Fprintf(r.to, format+"\n", args...) }

func summary(label string, s samples, u unit) string {
	return fmt.Sprintf("  %-42s %11s  (%s to %s, n=%d)", label, u(s.median()), u(slices.Min(s)), u(slices.Max(s)), len(s))
}

// show prints the median and the spread.
func (r *report) show(label string, s samples, u unit) { r.line("%s", summary(label, s, u)) }

// beside shows a peer's samples, and their ratio to Sluice's.
func (r *report) beside(ours samples, label string, s samples, u unit) {
	if len(s) > 0 {
		r.line("%s  %.3gx Sluice's", summary(label, s, u), s.over(ours))
	}
}

// atLeast and atMost judge a figure against its target. A figure of zero was not measured.
func (r *report) atLeast(what string, got, target float64, u unit) {
	r.judge(what, got, got >= target, u(got)+", at least "+u(target))
}

func (r *report) atMost(what string, got, target float64, u unit) {
	r.judge(what, got, got <= target, u(got)+", at most "+u(target))
}

func (r *report) judge(what string, got float64, met bool, figures string) {
	switch {
	case !r.judging:
	case got == 0:
		r.line("  NOT JUDGED  %s: it was not measured", what)
	case met:
		r.met++
		r.line("  met     %s: %s", what, figures)
	default:
		r.missed++
		r.line("  MISSED  %s: %s", what, figures)
	}
}

// describeMachine prints what the figures depend on, and fails if a contender cannot run.
func describeMachine(t *trial) {
	var name unix.Utsname
	var system unix.Sysinfo_t
	t.check(unix.Uname(&name))
	t.check(unix.Sysinfo(&system))
	cpus, _ := os.ReadFile("/proc/cpuinfo") // Not every architecture names its model there.
	_, model, _ := strings.Cut(string(cpus), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	t.line("Machine: %d cores (%s), %.1f GiB, Linux %s, load %.1f", runtime.NumCPU(), model, float64(system.Totalram)*float64(system.Unit)/(1<<30),
		unix.ByteSliceToString(name.Release[:]), float64(system.Loads[0])/(1<<unix.SI_LOAD_SHIFT))
	t.line("%s", strings.TrimSpace(t.sluice(t.fleet(t.lab.Node("versions")), "version")))
	for _, p := range t.taking(nftByRule, shorewall, firewalld) {
		out, err := t.boot(t.lab.Node(p.name)).Shell(t.ctx, p.version)
		t.check(err)
		t.line("%s %s", p.name, strings.TrimSpace(out))
	}
}
