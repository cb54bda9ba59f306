package bench

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"net/http"
	"os"
	"strings"
	"sync"

	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/pki"
)

// standIns enrols devices, and has each confirm whatever it is handed until the returned function is called.
func (t *trial) standIns(f *lab.Fleet, names []string) (stop func()) {
	var admin api.Context
	text, err := os.ReadFile(f.Context())
	t.check(err)
	t.check(json.Unmarshal(text, &admin))
	config, err := pki.ClientConfig(admin.CA)
	t.check(err)
	ctx, cancel := context.WithCancel(t.ctx)
	var running sync.WaitGroup
	for _, name := range names {
		token, err := api.ParseJoinToken(strings.TrimSpace(t.sluice(f, "enroll", name)))
		t.check(err)
		credential := rand.Text() + rand.Text()
		client := api.NewClient(token.Servers, config, credential)
		_, err = api.Call[api.Joined](ctx, client, http.MethodPost, api.JoinRoute, api.Join{Secret: token.Secret, Credential: credential})
		t.check(err)
		running.Go(func() {
			_ = api.Follow(ctx, client, api.ProgramsRoute, api.Report{}, func() {}, func(h api.Handout) error {
				var p struct{ Hash string }
				_ = json.Unmarshal(h.Program, &p)
				_, err := api.Call[api.Nothing](ctx, client, http.MethodPost, api.ReportRoute, api.Report{Serial: h.Serial, Program: p.Hash})
				return err
			})
		})
	}
	return func() {
		cancel()
		running.Wait()
	}
}
