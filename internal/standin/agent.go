package standin

import (
	"context"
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
	for failures := 0; err != nil && failures < 8 && backOff(ctx, failures); failures++ {
		joined, err = api.Call[api.Joined](ctx, client, http.MethodPost, api.JoinRoute, request)
	}
	if err != nil {
		return err
	}
	config, err := pki.ClientConfig(joined.CA)
	if err == nil {
		a.client = api.NewClient([]string{a.server}, config, request.Credential)
	}
	return err
}

// run stays connected until the context ends.
func (a *agent) run(ctx context.Context) {
	for failures := 0; ctx.Err() == nil; failures++ {
		if a.session(ctx) {
			failures = 0
		}
		a.client.Close()
		backOff(ctx, failures)
	}
}

// backOff waits as long as a real agent does, and returns false if the context ended first.
func backOff(ctx context.Context, failures int) bool {
	ceiling := min(200*time.Millisecond<<min(failures, 6), 8*time.Second)
	select {
	case <-time.After(ceiling/2 + rand.N(ceiling/2)):
		return true
	case <-ctx.Done():
		return false
	}
}

// Follow enrols devices with the server of a context, and has each confirm whatever it is handed until stop is called.
func Follow(ctx context.Context, admin api.Context, names []string) (stop func(), err error) {
	client, err := admin.Client()
	if err != nil {
		return nil, err
	}
	defer client.Close()
	var fleet sync.WaitGroup
	ctx, cancel := context.WithCancel(ctx)
	stop = func() {
		cancel()
		fleet.Wait()
	}
	for _, name := range names {
		token, err := invite(ctx, client, name, 1)
		a := &agent{tally: new(tally)}
		if err == nil {
			a.server = token.Servers[0]
			err = a.join(ctx, token, name)
		}
		if err != nil {
			stop()
			return nil, err
		}
		fleet.Go(func() { a.run(ctx) })
	}
	return stop, nil
}

func invite(ctx context.Context, admin *api.Client, name string, uses int) (api.JoinToken, error) {
	made, err := api.Call[api.Token](ctx, admin, http.MethodPost, "/v1/devices/"+name+"/enroll", api.Invitation{TTL: time.Hour, Uses: uses})
	if err != nil {
		return api.JoinToken{}, err
	}
	return api.ParseJoinToken(made.Token)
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

// probing keeps the checks of contact within the descriptors that one process has left.
var probing = make(chan struct{}, 1000)

func (a *agent) take(ctx context.Context, h api.Handout) error {
	var program struct{ Hash string }
	if err := json.Unmarshal(h.Program, &program); err != nil {
		return err
	}
	probing <- struct{}{}
	// A real agent tries twice, and takes the program anyway if going back does not help.
	if a.client.Probe(ctx, a.server) != nil {
		a.tally.failedProbes.Add(1)
		_ = a.client.Probe(ctx, a.server)
	}
	<-probing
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
