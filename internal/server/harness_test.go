package server

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/live"
	"sluice/internal/pki"
	"sluice/internal/policy"
	"sluice/internal/resolve"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// running is a server in this process, on loopback. Its agents are only voices: no kernel is involved.
type running struct {
	t       *testing.T
	dir     string
	admin   api.Context
	address string
	tls     *tls.Config
	log     lockedBuffer
	stop    func()
}

type lockedBuffer struct {
	mu sync.Mutex
	bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.Buffer.Write(p)
}

const twoHosts = `
zones:
  net: {default: true}
  ops: {subnets: 192.0.2.0/28}
  lan: {subnets: 10.1.0.0/16}
groups:
  web: {type: devices, members: role=web}
  admins: {type: static, members: 198.51.100.8/30}
management: {source: [ops, "net:+admins"], service: ssh}
devices:
  db: {class: host, addresses: 10.1.0.2}
  web-main: {class: host, addresses: 10.1.0.3}
  web-*: {class: host, addresses: 10.1.1.0/24, labels: {role: web}, ephemeral: 1s}
  web-eu-*: {class: host}
rules:
  - {action: accept, source: "lan:+web", dest: fw, service: tcp/5432, devices: db}
  - {action: accept, source: net, dest: fw, service: https, devices: role=web}
`

func start(t *testing.T, c Config) *running {
	t.Helper()
	if c.Dir == "" {
		c.Dir = t.TempDir()
	}
	r, ready, done := &running{t: t, dir: c.Dir}, make(chan struct{}), make(chan error, 1)
	c.Listen, c.Log, c.Ready = "127.0.0.1:0", slog.New(slog.NewTextHandler(&r.log, &slog.HandlerOptions{Level: slog.LevelDebug})), func() { close(ready) }
	c.Sources = resolve.Config{ASNSource: "none.csv", Resolvers: live.Resolvers{netip.MustParseAddrPort("127.0.0.1:1")}, FeedDir: c.Sources.FeedDir, CacheDir: filepath.Join(c.Dir, "downloads")}
	ctx, cancel := context.WithCancel(context.Background())
	go func() { done <- Run(ctx, c) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	select {
	case <-ready:
	case err := <-done:
		cancel()
		t.Fatal(err)
	}
	t.Cleanup(r.stop)
	must(0, json.Unmarshal(must(os.ReadFile(filepath.Join(c.Dir, contextFile))), &r.admin))
	r.address, r.tls = strings.TrimPrefix(r.admin.Server, "https://"), must(pki.ClientConfig(r.admin.CA))
	return r
}

// serving starts a server that has the policy twoHosts.
func serving(t *testing.T) *running {
	t.Parallel()
	r := start(t, Config{})
	r.apply(twoHosts)
	return r
}

func (r *running) client(token string) *api.Client {
	c := api.NewClient([]string{r.address}, r.tls, token)
	r.t.Cleanup(c.Close)
	return c
}

func try[Out, In any](r *running, token, pattern string, in In) (Out, error) {
	method, route, _ := strings.Cut(pattern, " ")
	c := r.client(token)
	defer c.Close()
	return api.Call[Out](r.t.Context(), c, method, route, in)
}

// do makes a request as the admin, which must succeed.
func do[Out, In any](r *running, pattern string, in In) Out {
	r.t.Helper()
	out, err := try[Out](r, r.admin.Token, pattern, in)
	if err != nil {
		r.t.Fatalf("%s: %v %+v", pattern, err, refusal(err).Problems)
	}
	return out
}

func get[Out any](r *running, route string) Out {
	r.t.Helper()
	return do[Out](r, "GET "+route, 0)
}

func refused[In any](r *running, token, pattern string, in In, status int, saying string) {
	r.t.Helper()
	if _, err := try[json.RawMessage](r, token, pattern, in); err == nil || refusal(err).Status != status || !strings.Contains(err.Error(), saying) {
		r.t.Errorf("%s: got %#v, and not %d with %q", pattern, err, status, saying)
	}
}

func (r *running) apply(text string) api.Plan {
	r.t.Helper()
	return do[api.Plan](r, "POST /v1/apply", api.Proposal{Files: []policy.File{{Name: "policy.yaml", Text: text}}})
}

func (r *running) token(name string, role api.Role, ttl time.Duration) string {
	return do[api.NewToken](r, "POST /v1/tokens", api.TokenRequest{Name: name, Role: role, TTL: ttl}).Token
}

// invite returns a join token's secret.
func (r *running) invite(device string, uses int) string {
	r.t.Helper()
	return must(api.ParseJoinToken(do[api.Token](r, "POST /v1/devices/"+device+"/enroll", api.Invitation{TTL: time.Hour, Uses: uses}).Token)).Secret
}

// enrol returns an agent's credential.
func (r *running) enrol(device string) string {
	r.t.Helper()
	join := api.Join{Secret: r.invite(device, 1), Credential: pki.NewSecret()}
	do[api.Joined](r, "POST "+api.JoinRoute, join)
	return join.Credential
}

// follow opens a feed, and returns its messages and a way to hang up.
func follow[Message, In any](r *running, credential, route string, in In) (<-chan Message, func()) {
	r.t.Helper()
	ctx, cancel := context.WithCancel(r.t.Context())
	body, err := api.Open(ctx, r.client(credential), http.MethodPost, route, in)
	if err != nil {
		r.t.Fatal(err)
	}
	messages := make(chan Message, 100)
	go func() {
		defer close(messages)
		defer func() { _ = body.Close() }()
		for decoder := json.NewDecoder(body); ; {
			var m Message
			if decoder.Decode(&m) != nil {
				return
			}
			messages <- m
		}
	}()
	return messages, cancel
}

// next returns the first message that fits.
func next[Message any](t *testing.T, messages <-chan Message, fits func(Message) bool) Message {
	t.Helper()
	for deadline := time.After(time.Minute); ; {
		select {
		case m, open := <-messages:
			if !open {
				t.Fatal("the feed has ended")
			} else if fits == nil || fits(m) {
				return m
			}
		case <-deadline:
			t.Fatal("no such message came")
		}
	}
}

// voice is an agent that has confirmed its first program.
type voice struct {
	credential string
	report     api.Report
	programs   <-chan api.Handout
	hangUp     func()
}

func (r *running) connect(credential string, addrs ...string) *voice {
	r.t.Helper()
	v := &voice{credential: credential, report: api.Report{Addresses: addrset.MustParse(addrs...)}}
	v.programs, v.hangUp = follow[api.Handout](r, credential, api.ProgramsRoute, v.report)
	r.confirm(v)
	return v
}

func (r *running) confirm(v *voice) {
	r.t.Helper()
	h := next(r.t, v.programs, nil)
	var envelope struct{ Hash string }
	must(0, json.Unmarshal(h.Program, &envelope))
	v.report.Serial, v.report.Program = h.Serial, envelope.Hash
	r.tell(v)
}

func (r *running) tell(v *voice) {
	must(try[api.Nothing](r, v.credential, "POST "+api.ReportRoute, v.report))
}

func (r *running) until(what string, condition func() bool) {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	if lab.Until(ctx, condition) != nil {
		r.t.Fatalf("gave up waiting until %s", what)
	}
}

// text returns the body of an answer that is not JSON.
func (r *running) text(method, route string) []byte {
	body := must(api.Open(r.t.Context(), r.client(r.admin.Token), method, route, api.Nothing{}))
	defer func() { _ = body.Close() }()
	return must(io.ReadAll(body))
}
