package standin

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"math/rand/v2"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"sluice/internal/api"
	"sluice/internal/pki"
)

// agent says all that a real one says, on a connection of its own, but has no kernel and no disk.
type agent struct {
	server string
	tls    *tls.Config
	client *api.Client
	tally  *tally

	mu     sync.Mutex
	report api.Report
}

// join leaves the agent with no connection, as a real one is.
func (a *agent) join(ctx context.Context, token api.JoinToken, name string) error {
	request := api.Join{Secret: token.Secret, Credential: pki.NewSecret(), Name: name}
	client := api.NewClient([]string{a.server}, pki.PinnedConfig(token.Pin), "")
	defer client.Close()
	joined, err := api.Call[api.Joined](ctx, client, http.MethodPost, api.JoinRoute, request)
	if err == nil {
		a.tls, err = pki.ClientConfig(joined.CA)
	}
	if err == nil {
		a.client = api.NewClient([]string{a.server}, a.tls, request.Credential)
	}
	return err
}

// run stays connected until the context ends, backing off as a real agent does.
func (a *agent) run(ctx context.Context) {
	for failures := 0; ctx.Err() == nil; failures++ {
		if a.session(ctx) {
			failures = 0
		}
		a.client.Close()
		ceiling := min(200*time.Millisecond<<min(failures, 6), 8*time.Second)
		select {
		case <-time.After(ceiling/2 + rand.N(ceiling/2)):
		case <-ctx.Done():
		}
	}
}

func (a *agent) session(ctx context.Context) (opened bool) {
	work, ctx := errgroup.WithContext(ctx)
	sets := func() error {
		return api.Follow(ctx, a.client, api.SetsRoute, api.Holdings{}, func() {}, func(m api.SetUpdates) error {
			if m.Blocks == nil {
				return nil
			}
			return a.tell(ctx, func(r *api.Report) { r.Blocks = m.Blocks.Version })
		})
	}
	counters := func() error {
		_, err := api.Call[api.Nothing](ctx, a.client, http.MethodPost, api.ActivityRoute, api.Activity{Counters: &api.Counters{}})
		return err
	}
	work.Go(func() error {
		return api.Follow(ctx, a.client, api.ProgramsRoute, a.report, func() {
			opened = true
			a.tally.online.Add(1)
			work.Go(sets)
			work.Go(counters)
		}, func(h api.Handout) error { return a.take(ctx, h) })
	})
	if _ = work.Wait(); opened { // Any failure is met by connecting again.
		a.tally.online.Add(-1)
	}
	return opened
}

func (a *agent) take(ctx context.Context, h api.Handout) error {
	var program struct{ Hash string }
	if err := json.Unmarshal(h.Program, &program); err != nil {
		return err
	}
	if err := api.Probe(ctx, a.server, a.tls); err != nil {
		return err
	}
	a.tally.programs.Add(1)
	return a.tell(ctx, func(r *api.Report) { r.Serial, r.Program = h.Serial, program.Hash })
}

func (a *agent) tell(ctx context.Context, change func(*api.Report)) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	before := a.report
	if change(&a.report); before.Equal(a.report) {
		return nil
	}
	_, err := api.Call[api.Nothing](ctx, a.client, http.MethodPost, api.ReportRoute, a.report)
	return err
}
