package server

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/rollout"
)

// metrics has what a replica counts as it goes. What describes the fleet is read from the state at each scrape.
type metrics struct {
	registry                *prometheus.Registry
	requests                *prometheus.CounterVec
	commits, rollouts       prometheus.Histogram
	failedCommits, termsRun prometheus.Counter
}

func newMetrics(r *replica) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), scrape{r})
	with := promauto.With(registry)
	return &metrics{
		registry: registry,
		requests: with.NewCounterVec(prometheus.CounterOpts{Name: "sluice_requests_total", Help: "Requests answered, by HTTP status."}, []string{"code"}),
		commits: with.NewHistogram(prometheus.HistogramOpts{
			Name: "sluice_commit_duration_seconds", Help: "Time to work out and store a change.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}),
		rollouts: with.NewHistogram(prometheus.HistogramOpts{
			Name: "sluice_rollout_duration_seconds", Help: "Time from the fleet ceasing to be converged until it is again.", Buckets: prometheus.ExponentialBuckets(0.05, 3, 10),
		}),
		failedCommits: with.NewCounter(prometheus.CounterOpts{Name: "sluice_commit_failures_total", Help: "Changes that could not be stored."}),
		termsRun:      with.NewCounter(prometheus.CounterOpts{Name: "sluice_terms_total", Help: "Times that this replica became the issuer."}),
	}
}

func (m *metrics) answered(status int) { m.requests.WithLabelValues(strconv.Itoa(status)).Inc() }

func (m *metrics) committed(t transition, took time.Duration) {
	m.commits.Observe(took.Seconds())
	if since := t.before.unsettled; !since.IsZero() && t.after.unsettled.IsZero() {
		m.rollouts.Observe(time.Since(since).Seconds())
	}
}

// health is the answer of /healthz and /readyz.
type health struct {
	OK     bool `json:"ok"`
	Issuer bool `json:"issuer"`
}

func (r *replica) issuing() *server {
	if d := r.duty.Load(); d != nil {
		return d.server
	}
	return nil
}

// routes returns those that a replica answers for itself.
func (r *replica) routes() *router {
	own := &router{guard: r.guard}
	r.consoleRoutes(own)
	own.HandleFunc("GET /metrics", promhttp.HandlerFor(r.metrics.registry, promhttp.HandlerOpts{}).ServeHTTP)
	own.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, http.StatusOK, health{true, r.issuing() != nil})
	})
	own.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if r.ready() {
			answer(w, http.StatusOK, health{true, r.issuing() != nil})
		} else {
			fail(w, errNoIssuer)
		}
	})
	return own
}

// scrape is a collector whose series come and go with devices and groups, and so it describes none.
type scrape struct{ *replica }

func (scrape) Describe(chan<- *prometheus.Desc) {}

func (r scrape) Collect(out chan<- prometheus.Metric) {
	gauge(out, "issuer", "Whether this replica issues programs. Only that one describes the fleet.", truth(r.issuing() != nil))
	gauge(out, "ready", "Whether this replica can serve agents and clients.", truth(r.ready()))
	if r.certificate != nil {
		gauge(out, "certificate_expiry_timestamp_seconds", "When the certificate of --tls-cert expires.", timestamp(r.certificate.Current().Leaf.NotAfter))
	}
	if s := r.issuing(); s != nil {
		st := s.current.Load()
		collectFleet(out, st)
		collectDevices(out, st)
		collectGroups(out, s.groups.Groups().ByName)
	}
}

func collectFleet(out chan<- prometheus.Metric, st *state) {
	gauge(out, "revision", "The newest revision.", float64(st.fleet.Revision))
	gauge(out, "generation", "The times that rules or zones were issued.", float64(st.fleet.Generation))
	gauge(out, "converged", "Whether every device has confirmed the newest revision.", truth(st.fleet.Converged()))
	gauge(out, "convergence_lag_seconds", "How long the fleet has not been converged.", age(st.unsettled))
	gauge(out, "blocks", "The blocks that have not expired.", float64(len(st.ledger.blocks())))
	oldest, inPhase := 0.0, map[rollout.Phase]int{}
	for name, phase := range st.phases {
		oldest = max(oldest, age(st.waits[name].holding))
		inPhase[phase]++
	}
	gauge(out, "hold_age_seconds", "The longest that any device has been holding openings back.", oldest)
	for _, phase := range []rollout.Phase{rollout.Unenrolled, rollout.Unmanaged, rollout.Applying, rollout.Closing, rollout.Holding, rollout.Opening, rollout.Converged} {
		each("devices", "Devices, by phase.", "phase", prometheus.GaugeValue, out)(string(phase), float64(inPhase[phase]))
	}
}

func collectDevices(out chan<- prometheus.Metric, st *state) {
	for _, m := range []struct {
		name, help string
		kind       prometheus.ValueType
		value      func(string, rollout.Device, api.Report) float64
	}{
		{"online", "Whether the agent is connected.", prometheus.GaugeValue, func(_ string, d rollout.Device, _ api.Report) float64 { return truth(d.Online) }},
		{"skipped", "Whether the guarantee is waived for the device.", prometheus.GaugeValue, func(_ string, d rollout.Device, _ api.Report) float64 { return truth(d.Skipped) }},
		{"paused", "Whether the device has stopped filtering.", prometheus.GaugeValue, func(_ string, d rollout.Device, _ api.Report) float64 { return truth(d.Paused) }},
		{"failed", "Whether the device is not taking its program.", prometheus.GaugeValue, func(name string, _ rollout.Device, _ api.Report) float64 { return truth(st.failure(name) != "") }},
		{"lag_seconds", "How long the device has had a program to confirm.", prometheus.GaugeValue, func(name string, _ rollout.Device, _ api.Report) float64 { return age(st.waits[name].behind) }},
		{"apply_seconds", "How long the device took over its last program.", prometheus.GaugeValue, func(_ string, _ rollout.Device, r api.Report) float64 { return r.ApplyTime.Seconds() }},
		{"drift_repairs_total", "Changes by other programs that the agent has undone.", prometheus.CounterValue, func(_ string, _ rollout.Device, r api.Report) float64 { return float64(r.Drift.Repairs) }},
	} {
		emit := each("device_"+m.name, m.help, "device", m.kind, out)
		for name, d := range st.fleet.Devices {
			if d.Enrolled {
				emit(name, m.value(name, d, st.contacts[name].report))
			}
		}
	}
}

func collectGroups(out chan<- prometheus.Metric, groups map[string]live.Group) {
	stale := each("group_stale", "Whether the group's last refresh failed.", "group", prometheus.GaugeValue, out)
	ranges := each("group_ranges", "The ranges that the group's members make up.", "group", prometheus.GaugeValue, out)
	refreshed := each("group_refreshed_timestamp_seconds", "When the group's source last confirmed its members.", "group", prometheus.GaugeValue, out)
	for name, g := range groups {
		stale(name, truth(g.Problem != ""))
		ranges(name, float64(g.Members.Len()))
		refreshed(name, timestamp(g.Refreshed))
	}
}

func gauge(out chan<- prometheus.Metric, name, help string, value float64) {
	out <- prometheus.MustNewConstMetric(prometheus.NewDesc("sluice_"+name, help, nil, nil), prometheus.GaugeValue, value)
}

// each returns a function that emits one series of a metric with one label.
func each(name, help, label string, kind prometheus.ValueType, out chan<- prometheus.Metric) func(string, float64) {
	desc := prometheus.NewDesc("sluice_"+name, help, []string{label}, nil)
	return func(of string, value float64) { out <- prometheus.MustNewConstMetric(desc, kind, value, of) }
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

func age(since time.Time) float64 {
	if since.IsZero() {
		return 0
	}
	return time.Since(since).Seconds()
}

func timestamp(t time.Time) float64 { return float64(max(t.Unix(), 0)) }
