package resolve

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/live"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// config names no source outside the test, so that nothing falls back on a default.
func config(t *testing.T) Config {
	dir := t.TempDir()
	return Config{ASNSource: filepath.Join(dir, "list"), Resolvers: live.Resolvers{netip.MustParseAddrPort("127.0.0.1:0")}, FeedDir: dir, CacheDir: t.TempDir()}
}

func group(kind live.Type, members ...string) live.Group {
	return live.Group{Name: members[0], Spec: live.Spec{Type: kind, Members: members}}
}

func refresh(t *testing.T, r *Resolver, g live.Group) live.Group {
	return r.Refresh(t.Context(), []live.Group{g})[0]
}

// load refreshes a group from a file named "list", which is the ASN source too.
func load(t *testing.T, g live.Group, content string) live.Group {
	c := config(t)
	must(t, os.WriteFile(c.ASNSource, []byte(content), 0o600))
	return refresh(t, New(c), g)
}

// expect checks a group's members, and that its problem has the given words, or with "" that it has none.
func expect(t *testing.T, g live.Group, members, problem string) {
	t.Helper()
	if !g.Members.Equal(addrset.MustParse(members)) {
		t.Errorf("members are %.200s, want %.200q", g.Members, members)
	}
	if !strings.Contains(g.Problem, problem) || problem == "" && g.Problem != "" {
		t.Errorf("problem is %q, want %q", g.Problem, problem)
	}
}

// blocks returns n lines of prefixes that do not touch.
func blocks(n int) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, "10.%d.%d.0/25\n", i/256, i%256)
	}
	return b.String()
}

func zipped(text string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = io.WriteString(w, text) // A buffer cannot fail.
	_ = w.Close()
	return b.String()
}

// publisher is an HTTP server on loopback whose answer can be changed.
type publisher struct {
	*httptest.Server
	mu      sync.Mutex
	handler http.HandlerFunc
	seen    []*http.Request
}

func publish(t *testing.T, h http.HandlerFunc) *publisher {
	p := &publisher{handler: h}
	p.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		p.mu.Lock()
		h := p.handler
		p.seen = append(p.seen, r)
		p.mu.Unlock()
		h(w, r)
	}))
	t.Cleanup(p.Close)
	return p
}

func (p *publisher) set(h http.HandlerFunc) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.handler = h
}

func (p *publisher) requests() []*http.Request {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.seen)
}

func (p *publisher) expectRequests(t *testing.T, n int) {
	t.Helper()
	if got := len(p.requests()); got != n {
		t.Fatalf("the publisher had %d requests, want %d", got, n)
	}
}

// respond answers with a status, a body, and headers as pairs of name and value.
func respond(status int, body string, headers ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for pair := range slices.Chunk(headers, 2) {
			w.Header().Set(pair[0], pair[1])
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body) // The client may hang up.
	}
}

func serve(body string, headers ...string) http.HandlerFunc {
	return respond(http.StatusOK, body, headers...)
}

// gated announces each request, and serves it once the gate is closed.
func gated(body string) (h http.HandlerFunc, arrived, gate chan struct{}) {
	arrived, gate = make(chan struct{}, 100), make(chan struct{})
	return func(w http.ResponseWriter, r *http.Request) {
		arrived <- struct{}{}
		select {
		case <-gate:
			serve(body)(w, r)
		case <-r.Context().Done():
		}
	}, arrived, gate
}
