package terraform

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/policy"
	"sluice/internal/terraformtest"
)

// fakeFleet has the real gate, and keeps in memory what a server stores.
type fakeFleet struct {
	sync.Mutex
	revisions [][]policy.File
	groups    map[string]live.Group
	record    []byte
	// sourceDown fails every look-up, and diskFull every Save.
	sourceDown, diskFull bool
	// slow, if not nil, hears from a look-up of the group "slow", which then waits to hear back.
	slow chan struct{}
}

func (f *fakeFleet) change(change func()) {
	f.Lock()
	defer f.Unlock()
	change()
}

func (f *fakeFleet) Newest() (int, []policy.File) {
	f.Lock()
	defer f.Unlock()
	if len(f.revisions) == 0 {
		return 0, nil
	}
	return len(f.revisions), f.revisions[len(f.revisions)-1]
}

func (f *fakeFleet) Check(_ context.Context, files []policy.File) (*policy.Policy, error) {
	r, err := analyze.Check(files, nil)
	if err != nil {
		return nil, err
	}
	return r.Policy, nil
}

func (f *fakeFleet) Resolve(_ context.Context, specs map[string]live.Spec) (groups map[string]live.Group, failed []live.Group) {
	if _, asked := specs["slow"]; asked {
		f.slow <- struct{}{}
		<-f.slow
	}
	f.Lock()
	defer f.Unlock()
	groups = map[string]live.Group{}
	for name, spec := range specs {
		g, known := f.groups[name]
		if !known || !g.Spec.SameMembers(spec) {
			if g = (live.Group{Name: name, Spec: spec, Members: addrset.MustParse("203.0.113.0-203.0.113.2")}); f.sourceDown {
				failed = append(failed, live.Group{Name: name, Problem: "the source is down"})
			}
		}
		groups[name] = g
	}
	return groups, failed
}

func (f *fakeFleet) Group(name string) (live.Group, bool) {
	f.Lock()
	defer f.Unlock()
	g, ok := f.groups[name]
	return g, ok
}

func (f *fakeFleet) Save(_ context.Context, record []byte) error {
	f.Lock()
	defer f.Unlock()
	if f.diskFull {
		return errors.New("the disk is full")
	}
	f.record = record
	return nil
}

func (f *fakeFleet) Publish(_ context.Context, p Publication) error {
	f.change(func() { f.revisions, f.groups = append(f.revisions, p.Files), p.Groups })
	return nil
}

// bench is an adapter on a fake fleet, and a client of it.
type bench struct {
	*terraformtest.Client
	t       testing.TB
	fleet   *fakeFleet
	adapter *Adapter
	stop    func()
}

const never = time.Hour

// Tests publish by hand unless they say otherwise. A patient write outwaits a loaded machine.
var (
	patient   = Timing{Quiet: never, MaxDelay: never, Patience: 30 * time.Second}
	impatient = Timing{Quiet: never, MaxDelay: never, Patience: time.Millisecond}
)

func newBench(t testing.TB, timing Timing) *bench {
	b := &bench{t: t, fleet: &fakeFleet{}, Client: &terraformtest.Client{Shuffle: rand.New(rand.NewPCG(1, 1))}}
	b.start(timing)
	t.Cleanup(func() { b.stop() })
	return b
}

// start opens an adapter on what the fleet has stored, as a server does that starts or takes over.
func (b *bench) start(timing Timing) {
	if b.stop != nil {
		b.stop()
	}
	a, err := Open(b.fleet, b.fleet.record, timing, slog.New(slog.DiscardHandler))
	b.check(err)
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status, body, err := a.Answer(r, "tester")
		if err != nil {
			if status = http.StatusInternalServerError; errors.As(err, new(*api.Error)) {
				refusal, _ := errors.AsType[*api.Error](err)
				status = refusal.Status
			}
			http.Error(w, err.Error(), status)
			return
		}
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(body)
	}))
	ctx, cancel := context.WithCancel(b.t.Context())
	var running sync.WaitGroup
	running.Go(func() { a.Run(ctx) })
	b.adapter, b.HTTP, b.Endpoint = a, web.Client(), web.URL
	b.stop = func() {
		cancel()
		running.Wait()
		web.CloseClientConnections()
		web.Close()
	}
}

func (b *bench) check(err error) {
	b.t.Helper()
	if err != nil {
		b.t.Fatal(err)
	}
}

// send makes the requests of a text, each "METHOD PATH BODY" on a line, in order. It returns the first refusal.
func (b *bench) send(requests string) error {
	for line := range strings.Lines(strings.TrimSpace(requests)) {
		parts := append(strings.SplitN(strings.TrimSpace(line), " ", 3), "")
		if _, err := b.Do(b.t.Context(), parts[0], parts[1], parts[2]); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) refused(err error, saying ...string) {
	b.t.Helper()
	for _, part := range saying {
		if err == nil || !strings.Contains(err.Error(), part) {
			b.t.Errorf("got %v, want a refusal with %q", err, part)
		}
	}
}

// publish ends the quiet, and returns the newest revision.
func (b *bench) publish() *analyze.Revision {
	b.t.Helper()
	b.check(b.adapter.publish(b.t.Context()))
	_, files := b.fleet.Newest()
	r, err := analyze.Check(files, nil)
	b.check(err)
	return r
}

// apply does what the server does for "sluice apply".
func (b *bench) apply(text string) error {
	files, err := b.adapter.Complete([]policy.File{{Name: "own.yaml", Text: text}})
	if err != nil {
		return err
	}
	if _, err = b.fleet.Check(b.t.Context(), files); err != nil {
		return b.adapter.Blame(err)
	}
	defer b.adapter.Hold()()
	if err := b.adapter.Admit(b.t.Context(), files); err != nil {
		return err
	}
	b.fleet.change(func() { b.fleet.revisions = append(b.fleet.revisions, files) })
	return nil
}

func (b *bench) until(condition func() bool) {
	b.t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			b.t.Fatal("gave up waiting")
		}
	}
}

// expect checks flows, each "DEVICE FROM[@IN] TO[@OUT] SERVICE[<SOURCE PORT] VERDICT [TRANSLATION]" on a line.
func (b *bench) expect(flows string) {
	b.t.Helper()
	r := b.publish()
	for line := range strings.Lines(strings.TrimSpace(flows)) {
		f := strings.Fields(line)
		var q analyze.Question
		var sourcePort string
		q.From, q.In, _ = strings.Cut(f[1], "@")
		q.To, q.Out, _ = strings.Cut(f[2], "@")
		if q.Service, sourcePort, _ = strings.Cut(f[3], "<"); sourcePort != "" {
			b.check(json.Unmarshal([]byte(sourcePort), &q.SourcePort))
		}
		answer, err := r.Explain(r.Policy.Devices[f[0]], q, analyze.Situation{Members: members(b.fleet.groups)})
		b.check(err)
		got := string(answer.Verdict)
		for _, translation := range answer.Translations {
			got += " " + translation.Action
		}
		if got != strings.Join(f[4:], " ") {
			b.t.Errorf("%s\n\tgot %s (%s) with\n%s", strings.TrimSpace(line), got, answer.Reason, policy.Join(r.Files))
		}
	}
}

func members(groups map[string]live.Group) map[string]addrset.Set {
	sets := map[string]addrset.Set{}
	for name, g := range groups {
		sets[name] = g.Members
	}
	return sets
}
