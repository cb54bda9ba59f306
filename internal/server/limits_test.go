package server

import (
	"bufio"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"sluice/internal/api"
	"sluice/internal/pki"
	"sluice/internal/store"
)

// begin sends the head of a request, and none of the body that it announces.
func (r *running) begin(token, pattern string, length int) *bufio.Reader {
	conn := must((&tls.Dialer{Config: r.tls}).DialContext(r.t.Context(), "tcp", r.address))
	r.t.Cleanup(func() { _ = conn.Close() })
	must(fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\nExpect: 100-continue\r\n\r\n", pattern, token, length))
	return bufio.NewReader(conn)
}

func statusOf(answer *bufio.Reader) string { return strings.Fields(must(answer.ReadString('\n')))[1] }

func TestLargeBodiesAreRefusedUnread(t *testing.T) {
	r := serving(t)
	agent := r.enrol("db")
	for _, c := range []struct {
		token, pattern string
		length         int
		status         string
	}{
		{r.admin.Token, "POST /v1/apply", maxPolicyBytes, "100"},
		{r.admin.Token, "POST /v1/apply", maxPolicyBytes + 1, "413"},
		{r.admin.Token, "POST /v1/block", maxSmallBytes + 1, "413"},
		{agent, "POST " + api.ReportRoute, maxSmallBytes + 1, "413"},
		{"", "POST " + api.JoinRoute, maxStrangerBytes + 1, "413"},
		{"", "POST /v1/apply", maxPolicyBytes, "401"},
	} {
		if status := statusOf(r.begin(c.token, c.pattern, c.length)); status != c.status {
			t.Errorf("%s with %d bytes answers %s", c.pattern, c.length, status)
		}
	}

	empties := json.RawMessage(`{"files": [` + strings.Repeat("{},", maxAgentValues/2) + `{}]}`)
	refused(r, r.admin.Token, "POST /v1/plan", empties, http.StatusBadRequest, "more than 100000 values")
	refused(r, agent, "POST "+api.ActivityRoute, empties, http.StatusBadRequest, "more than 1000000 values")
	refused(r, r.admin.Token, "POST /v1/plan", map[string]int{"fils": 1}, http.StatusUnprocessableEntity, "body.fils")

	// A body that does not say how long it is, and never ends.
	transport := &http.Transport{TLSClientConfig: r.tls, ForceAttemptHTTP2: true}
	defer transport.CloseIdleConnections()
	for route, token := range map[string]string{api.ReportRoute: agent, "/v1/block": r.admin.Token} {
		req := must(http.NewRequestWithContext(t.Context(), http.MethodPost, r.admin.Server+route, io.LimitReader(spaces{}, 1<<30)))
		req.Header.Set("Authorization", "Bearer "+token)
		resp := must(transport.RoundTrip(req)) //nolint:bodyclose // It is, below.
		if _ = resp.Body.Close(); resp.StatusCode != http.StatusRequestEntityTooLarge {
			t.Errorf("%s answers an endless body with %s", route, resp.Status)
		}
	}
}

type spaces struct{}

func (spaces) Read(p []byte) (int, error) { return copy(p, strings.Repeat(" ", len(p))), nil }

func TestStalledClientsHoldUpNobodyElse(t *testing.T) {
	r := serving(t)
	slow := r.token("slow", api.ApplyRole, 0)
	for _, want := range []string{"100", "100", "429"} {
		if status := statusOf(r.begin(slow, "POST /v1/apply", maxPolicyBytes)); status != want {
			t.Errorf("a stalled policy got %s, not %s", status, want)
		}
	}
	for range 20 {
		statusOf(r.begin("", "POST "+api.JoinRoute, 100))
	}
	// This agent reads neither of its feeds, while more is sent on them than any buffer holds.
	deaf := r.client(r.enrol("web-main"))
	for _, route := range []string{api.ProgramsRoute, api.SetsRoute} {
		feed := must(api.Open(t.Context(), deaf, http.MethodPost, route, api.Nothing{}))
		defer func() { _ = feed.Close() }()
	}
	var many []string
	for i := range maxBlocks - 1 {
		many = append(many, fmt.Sprintf("2001:db8:%x:1111:2222:3333:4444:1-2001:db8:%[1]x:1111:2222:3333:4444:5", i))
	}
	quickly := func(pattern string) { // The client leaves before the server has given up on hearing from the agent.
		request := string(must(json.Marshal(api.BlockRequest{Addresses: many, Devices: []string{"web-main"}})))
		conn := must((&tls.Dialer{Config: r.tls}).DialContext(t.Context(), "tcp", r.address))
		defer func() { _ = conn.Close() }()
		before := len(get[api.History](r, "/v1/history").Events)
		must(fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s", pattern, r.admin.Token, len(request), request))
		r.until("the change is made", func() bool { return len(get[api.History](r, "/v1/history").Events) > before })
	}
	for range 5 {
		quickly("POST /v1/block")
	}
	db := r.connect(r.enrol("db"))
	r.apply(strings.Replace(twoHosts, "tcp/5432", "tcp/5432, source_port: 1", 1))
	r.confirm(db)
}

// pipeListener has one connection, on which time is the test's own.
type pipeListener struct {
	net.Listener
	conns chan net.Conn
}

func (l pipeListener) Close() error   { return nil }
func (l pipeListener) Addr() net.Addr { return &net.TCPAddr{} }

func (l pipeListener) Accept() (net.Conn, error) {
	if conn, ok := <-l.conns; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func TestDeadlinesAreOnTheClientAndNotOnTheHandler(t *testing.T) {
	for name, c := range map[string]struct {
		request string
		reads   bool
		fails   bool
	}{
		"a body that stalls":         {"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n1", true, true},
		"an answer that is not read": {"GET / HTTP/1.1\r\nHost: x\r\n\r\n", false, true},
		"a feed that is quiet":       {"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\n1", true, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			client, conn := net.Pipe()
			listener, result := pipeListener{conns: make(chan net.Conn, 1)}, make(chan error)
			listener.conns <- conn
			close(listener.conns)
			web := &http.Server{Handler: patiently(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, err := io.ReadAll(r.Body)
				for i := 0; i < 2 && err == nil; i++ {
					time.Sleep(time.Hour)
					if err = r.Context().Err(); err == nil {
						_, err = w.Write(make([]byte, 1<<16))
					}
				}
				result <- err
			}))}
			_ = web.Serve(listener)
			must(io.WriteString(client, c.request))
			if c.reads {
				go func() { _, _ = io.Copy(io.Discard, client) }()
			}
			if err := <-result; (err != nil) != c.fails {
				t.Errorf("%s ends with %v", name, err)
			}
			_ = client.Close()
			time.Sleep(time.Minute)
		})
	}
}

func TestRatesAreForEachCredentialAndEachSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &replica{}
		g := newGuard(nil, pki.Authority{}, newMetrics(r))
		for range requestBurst {
			must(g.reserve(store.Credential{Hash: "busy"}, 0))()
		}
		if _, err := g.reserve(store.Credential{Hash: "busy"}, 0); err == nil {
			t.Error("a credential has no rate")
		}
		for range maxRequestsAtOnce {
			must(g.reserve(store.Credential{Hash: pki.Hash("known")}, 0))
		}
		if _, err := g.reserve(store.Credential{Hash: pki.Hash("known")}, 0); err == nil {
			t.Error("a credential can have any number of requests at once")
		}

		guess := func(from, token, relay string) int {
			w, req := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", nil)
			req.RemoteAddr, req.Header = from, http.Header{"Authorization": {"Bearer " + token}, relayHeader: {relay}}
			g.serve(door{api.JoinRole, 1}, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) }), w, req)
			return w.Code
		}
		for range failureBurst {
			guess("[2001:db8::1]:1", "", "")
		}
		for _, c := range []struct {
			from, token, relay string
			heard              bool
		}{
			{"[2001:db8::2]:1", "", "", false},
			{"[2001:db8::2]:1", "", "forged 192.0.2.1", false},
			{"192.0.2.1:1", "", g.relayKey + " 2001:db8::3", false},
			{"[2001:db8::1]:1", "known", "", true},
			{"192.0.2.1:1", "", "", true},
		} {
			if status := guess(c.from, c.token, c.relay); (status != http.StatusTooManyRequests) != c.heard {
				t.Errorf("%+v got %d", c, status)
			}
		}
		time.Sleep(time.Second)
		if must(g.reserve(store.Credential{Hash: "busy"}, 0)); guess("[2001:db8::1]:1", "", "") == http.StatusTooManyRequests {
			t.Error("a source is never heard again")
		}
	})
}

func TestOneSourceHasOnlySoManyConnections(t *testing.T) {
	l := limitConnections(must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")))
	defer func() { _ = l.Close() }()
	l.limit = 1
	dial := func(from string) net.Conn {
		conn := must((&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}).DialContext(t.Context(), "tcp", l.Addr().String()))
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	first, _, other := dial("127.0.0.2"), dial("127.0.0.2"), dial("127.0.0.3")
	accepts := func(want net.Conn) {
		conn := must(l.Accept())
		if t.Cleanup(func() { _ = conn.Close() }); conn.RemoteAddr().String() != want.LocalAddr().String() {
			t.Errorf("accepted %s, not %s", conn.RemoteAddr(), want.LocalAddr())
		}
	}
	accepts(first)
	accepts(other)
}
