package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// Service is how an agent of either kind shows what it does.
type Service struct {
	// Metrics, if set, is where monitors are answered.
	Metrics net.Listener
	// LogRate is how many packets a second may go to the agent's own log.
	LogRate uint
}

// serve does what every process that stays does: it repairs drift, and answers commands, monitors and
// systemd. The rules must be loaded by now.
func (g *guard) serve(ctx context.Context, c Service, status func() liveStatus) (stop func()) {
	stops := []func(){background(ctx, func(ctx context.Context) { g.watch(ctx, watchdog()) })}
	if answer, err := g.listen(ctx, status); err != nil {
		g.log.Warn("commands on this machine, such as pause, will only work once the agent is stopped", "error", err)
	} else {
		stops = append(stops, background(ctx, answer))
	}
	stops = append(stops, g.readPackets(ctx, c.LogRate))
	if c.Metrics != nil {
		stops = append(stops, background(ctx, func(ctx context.Context) {
			server := &http.Server{Handler: monitor(status), ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, MaxHeaderBytes: 16 << 10}
			context.AfterFunc(ctx, func() { _ = server.Close() })
			if err := server.Serve(c.Metrics); !errors.Is(err, http.ErrServerClosed) {
				g.log.Error("serving metrics", "error", err)
			}
		}))
	}
	if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
		g.log.Warn("telling systemd that the rules are loaded", "error", err)
	}
	return func() {
		for _, stop := range slices.Backward(stops) {
			stop()
		}
	}
}

// watchdog returns what keeps systemd from restarting the agent, if the unit sets WatchdogSec.
func watchdog() func() {
	period, _ := daemon.SdWatchdogEnabled(false) // One that cannot be read is none.
	var last time.Time
	return func() {
		if period > 0 && time.Since(last) > period/4 {
			last = time.Now()
			_, _ = daemon.SdNotify(false, daemon.SdNotifyWatchdog) // If it is not heard, that is what a watchdog is for.
		}
	}
}

// trouble says why the machine is not filtering as it should, or nothing.
func (s liveStatus) trouble() string {
	switch {
	case s.Rules != RulesInForce:
		return "rules: " + string(s.Rules)
	case s.Pause != nil:
		return "paused"
	}
	return s.Problem
}

// monitor serves the routes for monitoring. They say nothing of the policy.
func monitor(status func() liveStatus) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{Namespace: "sluice_agent"}))
	gauge := func(name, help string, value func(liveStatus) float64) {
		registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "sluice_agent_" + name, Help: help}, func() float64 { return value(status()) }))
	}
	flag := func(name, help string, is func(liveStatus) bool) {
		gauge(name, "1 if "+help, func(s liveStatus) float64 { return map[bool]float64{true: 1}[is(s)] })
	}
	flag("rules_in_force", "the whole program is in the kernel.", func(s liveStatus) bool { return s.Rules == RulesInForce && s.Problem == "" })
	flag("paused", "the machine is paused.", func(s liveStatus) bool { return s.Pause != nil })
	flag("program_failed", "the latest program was not taken.", func(s liveStatus) bool { return s.Failure != "" })
	flag("warning", `"sluice status --local" has a warning, such as a stale group.`, func(s liveStatus) bool { return s.Warning != "" })
	if status().Enrolled {
		flag("connected", "the agent has contact with its server.", func(s liveStatus) bool { return s.Connected })
	}
	gauge("blocks", "Blocks in force.", func(s liveStatus) float64 { return float64(s.Blocked) })
	gauge("apply_seconds", "How long it took to put the last program in force.", func(s liveStatus) float64 { return s.ApplyTime.Seconds() })
	registry.MustRegister(prometheus.NewCounterFunc(prometheus.CounterOpts{Name: "sluice_agent_drift_repairs_total", Help: "Changes by other programs that were undone."},
		func() float64 { return float64(status().Drift.Repairs) }))

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 8}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if trouble := status().trouble(); trouble != "" {
			http.Error(w, trouble, http.StatusServiceUnavailable)
		} else {
			_, _ = fmt.Fprintln(w, "ok")
		}
	})
	return mux
}
