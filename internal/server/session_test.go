package server

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"sluice/internal/api"
	"sluice/internal/pki"
	"sluice/internal/store"
)

// browse makes a request with headers, given as names and values in turn. It returns the answer and its body.
func (r *running) browse(pattern string, headers ...string) (answer http.Header, status int, text string) {
	r.t.Helper()
	method, route, _ := strings.Cut(pattern, " ")
	req := must(http.NewRequestWithContext(r.t.Context(), method, "https://"+r.address+route, strings.NewReader("{}")))
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	transport := &http.Transport{TLSClientConfig: r.tls.Clone(), DisableKeepAlives: true}
	resp, err := transport.RoundTrip(req)
	must(0, err)
	defer func() { _ = resp.Body.Close() }()
	return resp.Header, resp.StatusCode, string(must(io.ReadAll(resp.Body)))
}

func (r *running) signIn(token string) *http.Cookie {
	r.t.Helper()
	header, _, _ := r.browse("POST /v1/session", "Authorization", "Bearer "+token)
	return must(http.ParseSetCookie(header.Get("Set-Cookie")))
}

// expect makes a request as the console does.
func (r *running) expect(session *http.Cookie, pattern string, want int, headers ...string) {
	r.t.Helper()
	headers = append([]string{"Cookie", session.Name + "=" + session.Value, api.ConsoleHeader, "1", "Sec-Fetch-Site", "same-origin"}, headers...)
	if _, status, text := r.browse(pattern, headers...); status != want {
		r.t.Errorf("%s %q answers %d and not %d: %s", pattern, headers[6:], status, want, text)
	}
}

func TestASessionHasItsTokensRoleAtMost(t *testing.T) {
	r := serving(t)
	admin := r.signIn(r.admin.Token)
	if !admin.HttpOnly || !admin.Secure || admin.SameSite != http.SameSiteStrictMode || admin.Path != "/" || admin.Domain != "" || admin.Value == r.admin.Token {
		t.Errorf("the cookie is %v", admin)
	}
	others := []*http.Cookie{r.signIn(r.token("reader", api.ReadRole, 0)), r.signIn(r.token("applier", api.ApplyRole, 0))}
	for pattern, d := range doors {
		route := strings.ReplaceAll(pattern, "{name}", "nothing")
		if d.need == "" || d.need == api.ReadRole {
			continue
		}
		for _, session := range others {
			r.expect(session, route, http.StatusForbidden)
		}
		_, status, _ := r.browse(route, "Cookie", admin.Name+"="+admin.Value, api.ConsoleHeader, "1")
		if offered := strings.Contains("apply block unblock skip accept", route[strings.LastIndex(route, "/")+1:]); offered == (status == http.StatusForbidden) {
			t.Errorf("%s answers %d to an admin's session", pattern, status)
		}
	}
	r.expect(admin, "PUT /api/v1/zones/x", http.StatusForbidden)
	r.expect(others[0], "GET /v1/fleet", http.StatusOK)
	r.expect(admin, "POST /v1/session", http.StatusUnauthorized)
	refused(r, admin.Value, "GET /v1/status", 0, http.StatusUnauthorized, "does not accept")
	r.expect(&http.Cookie{Name: admin.Name, Value: r.admin.Token}, "GET /v1/status", http.StatusUnauthorized)
}

func TestASessionIsOnlyForTheConsolesOwnRequests(t *testing.T) {
	r := serving(t)
	session := r.signIn(r.admin.Token)
	for _, pattern := range []string{"GET /v1/status", "POST /v1/block", "DELETE /v1/session"} {
		r.expect(session, pattern, http.StatusForbidden, api.ConsoleHeader, "")
		r.expect(session, pattern, http.StatusForbidden, "Sec-Fetch-Site", "cross-site")
		r.expect(session, pattern, http.StatusForbidden, "Sec-Fetch-Site", "same-site")
	}
	if header, _, _ := r.browse("OPTIONS /v1/block", "Origin", "https://example.org"); header.Get("Access-Control-Allow-Origin") != "" {
		t.Errorf("a preflight is answered with %v", header)
	}
	header, status, _ := r.browse("GET /")
	if policy := header.Get("Content-Security-Policy"); status != http.StatusOK || !strings.Contains(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
		t.Errorf("the console answers %d with %v", status, header)
	}
}

func TestASessionOutlastsARestartAndNotItsToken(t *testing.T) {
	r := serving(t)
	token := r.token("ada", api.AdminRole, 0)
	kept, left, lapsed := r.signIn(token), r.signIn(token), &http.Cookie{Name: api.SessionCookie, Value: pki.NewSecret()}
	timed := r.token("timed", api.ReadRole, time.Hour)
	expired := r.signIn(timed)
	r.expect(left, "DELETE /v1/session", http.StatusOK)
	r.expect(expired, "GET /v1/session", http.StatusOK)
	r.stop()

	db := must(store.Open(t.Context(), r.dir+"/sluice.db"))
	must(0, db.Write(t.Context(), func(tx *store.Tx) {
		tx.Grant(store.Credential{Hash: pki.Hash(timed), Name: "timed", Role: api.ReadRole, Expires: time.Now().Add(-time.Second)})
		tx.StartSession(pki.Hash(lapsed.Value), store.Credential{Hash: pki.Hash(token)}, time.Now().Add(-time.Second))
	}))
	must(0, db.Close())

	r = start(t, Config{Dir: r.dir})
	r.expect(kept, "GET /v1/status", http.StatusOK)
	for _, session := range []*http.Cookie{left, lapsed, expired} {
		r.expect(session, "GET /v1/status", http.StatusUnauthorized)
	}
	do[api.TokenInfo](r, "DELETE /v1/tokens/ada", 0)
	r.token("ada", api.AdminRole, 0)
	r.expect(kept, "GET /v1/status", http.StatusUnauthorized)
}
