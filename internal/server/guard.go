package server

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"sluice/internal/api"
	"sluice/internal/pki"
	"sluice/internal/store"
)

// The limits on one credential, which leave every other unaffected.
const (
	requestsPerSecond = 500
	requestBurst      = 5000
	maxRequestsAtOnce = 256
	maxBytesAtOnce    = 2 * maxPolicyBytes
)

// The limits on the failures of one source. Beyond them it is only heard with a credential that has worked before.
const (
	failuresPerSecond = 10
	failureBurst      = 1000
	// maxRemembered bounds both tables. Forgetting only ever errs on the side of letting someone in.
	maxRemembered = 100_000
)

// door says who may use a route, and how much they may send.
type door struct {
	// need is empty for anyone. JoinRole is checked by the handler, since that secret comes in the body.
	need    api.Role
	maxBody int64
}

// guard checks credentials and limits. It asks the database about an operator every time, so a revoked token stops at once on every replica.
type guard struct {
	store    *store.Store
	metrics  *metrics
	relayKey string
	// lookups leaves connections to the database for the lease and for commits, when a whole fleet connects at once.
	lookups *semaphore.Weighted
	// vouches reports whether the issuer knows that an agent's credential still stands, with no need to ask the database.
	vouches func(store.Credential) bool

	mu        sync.Mutex
	known     map[string]*allowance
	strangers map[netip.Prefix]*rate.Limiter
}

// allowance is what one credential is using.
type allowance struct {
	credential      store.Credential
	rate            *rate.Limiter
	requests, bytes int64
}

func newGuard(s *store.Store, authority pki.Authority, m *metrics) *guard {
	return &guard{
		store: s, metrics: m, lookups: semaphore.NewWeighted(store.MaxConnections / 2), relayKey: pki.Hash("relay " + string(authority.Key)),
		known: map[string]*allowance{}, strangers: map[netip.Prefix]*rate.Limiter{},
	}
}

type callerKey struct{}

func credential(ctx context.Context) store.Credential {
	c, _ := ctx.Value(callerKey{}).(store.Credential)
	return c
}

// caller returns the name of the operator or the device that made a request.
func caller(ctx context.Context) string { return credential(ctx).Name }

// relayedFor returns the client's address if another replica vouches for it.
func (g *guard) relayedFor(r *http.Request) (netip.Addr, bool) {
	key, client, _ := strings.Cut(r.Header.Get(relayHeader), " ")
	addr, err := netip.ParseAddr(client)
	return addr, err == nil && subtle.ConstantTimeCompare([]byte(key), []byte(g.relayKey)) == 1
}

// serve passes a request on if the door lets it through.
func (g *guard) serve(d door, next http.Handler, w http.ResponseWriter, r *http.Request) {
	addr, relayed := g.relayedFor(r)
	if !relayed {
		addr = remoteAddr(r.RemoteAddr)
	}
	answered := &statusWriter{ResponseWriter: w, status: http.StatusOK}
	defer func() {
		if g.metrics.answered(answered.status); answered.status == http.StatusUnauthorized {
			g.noteFailure(sourceOf(addr))
		}
	}()
	c, err := g.identify(r, d.need, sourceOf(addr))
	if err == nil && r.ContentLength > d.maxBody {
		err = tooLarge(d.maxBody)
	}
	if err == nil && c.Hash != "" {
		size := r.ContentLength
		if size < 0 {
			size = d.maxBody
		}
		var release func()
		if release, err = g.reserve(c, size); err == nil {
			defer release()
		}
	}
	if err != nil {
		fail(answered, err)
		return
	}
	r = r.WithContext(context.WithValue(r.Context(), callerKey{}, c))
	r.Body = http.MaxBytesReader(nil, r.Body, d.maxBody)
	next.ServeHTTP(answered, r)
}

// errNoDatabase does not tell a stranger where the database is.
var errNoDatabase = refuse(http.StatusServiceUnavailable, "the server cannot reach its database, so nothing was done; see its log")

func tooLarge(limit int64) error {
	return refuse(http.StatusRequestEntityTooLarge, "the request is larger than the %d KiB that this route takes; send less", limit>>10)
}

func (g *guard) identify(r *http.Request, need api.Role, source netip.Prefix) (c store.Credential, err error) {
	if need == "" {
		return c, nil
	}
	scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		secret = ""
	}
	session := sessionOf(r)
	hash := pki.Hash(cmp.Or(session, strings.TrimSpace(secret)))
	if !g.willHear(hash, source) {
		return c, refuse(http.StatusTooManyRequests, "too many requests from %s have had a wrong token; mend that, and try again in a moment", source)
	}
	if session != "" {
		return g.admitSession(r, need, hash)
	}
	if need == api.JoinRole {
		return c, nil
	}

	if c = g.lastKnown(hash); c.Role == api.AgentRole && need == api.AgentRole && g.vouches(c) {
		return c, nil
	}
	ctx, cancel := context.WithTimeout(r.Context(), handoverPatience)
	defer cancel()
	remedy := `use the admin.json that this server wrote, or a token from "sluice tokens create"`
	if strings.TrimSpace(secret) == "" {
		return c, refuse(http.StatusUnauthorized, `the request has no token; send "Authorization: Bearer TOKEN", and %s`, remedy)
	}
	if need == api.AgentRole {
		remedy = `enrol this machine again, with a token from "sluice enroll DEVICE --replace"`
	}
	if err = g.lookups.Acquire(ctx, 1); err == nil {
		c, err = g.store.Credential(ctx, hash)
		g.lookups.Release(1)
	}
	switch {
	case errors.Is(err, store.ErrNotFound), err == nil && c.Role.IsOperator() != need.IsOperator():
		g.forget(hash, err != nil)
		return c, refuse(http.StatusUnauthorized, "the server does not accept this token; %s", remedy)
	case err != nil:
		return c, errNoDatabase
	case !c.Expires.IsZero() && time.Now().After(c.Expires):
		g.forget(hash, true)
		return c, refuse(http.StatusUnauthorized, "the token %s expired at %s; %s", c.Name, c.Expires.Format(time.RFC3339), remedy)
	case !c.Role.Covers(need):
		return c, refuse(http.StatusForbidden, `the token %s has the role %s, and this needs %s; make one with "sluice tokens create NAME --role %[3]s"`, c.Name, c.Role, need)
	}
	return c, nil
}

func (g *guard) willHear(hash string, source netip.Prefix) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	failures := g.strangers[source]
	return g.known[hash] != nil || failures == nil || failures.Tokens() >= 1
}

func (g *guard) lastKnown(hash string) store.Credential {
	g.mu.Lock()
	defer g.mu.Unlock()
	if a := g.known[hash]; a != nil {
		return a.credential
	}
	return store.Credential{}
}

func (g *guard) forget(hash string, void bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if void {
		delete(g.known, hash)
	}
}

func remembered[K comparable, V any](table map[K]*V, key K, fresh func() *V) *V {
	if table[key] == nil {
		if len(table) >= maxRemembered {
			clear(table)
		}
		table[key] = fresh()
	}
	return table[key]
}

func (g *guard) noteFailure(source netip.Prefix) {
	g.mu.Lock()
	defer g.mu.Unlock()
	remembered(g.strangers, source, func() *rate.Limiter { return rate.NewLimiter(failuresPerSecond, failureBurst) }).Allow()
}

// reserve counts a request against its credential, until release is called.
func (g *guard) reserve(c store.Credential, size int64) (release func(), err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	a := remembered(g.known, c.Hash, func() *allowance { return &allowance{rate: rate.NewLimiter(requestsPerSecond, requestBurst)} })
	a.credential = c
	switch {
	case a.requests >= maxRequestsAtOnce || a.bytes+size > maxBytesAtOnce:
		return nil, refuse(http.StatusTooManyRequests, "this token may have %d requests and %d MiB under way at once; wait for some to end", maxRequestsAtOnce, maxBytesAtOnce>>20)
	case !a.rate.Allow():
		return nil, refuse(http.StatusTooManyRequests, "this token may make %d requests a second; slow down", requestsPerSecond)
	}
	a.requests, a.bytes = a.requests+1, a.bytes+size
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		a.requests, a.bytes = a.requests-1, a.bytes-size
	}, nil
}

type statusWriter struct {
	http.ResponseWriter
	status int
}

func (w *statusWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *statusWriter) WriteHeader(status int) {
	w.status = status
	w.ResponseWriter.WriteHeader(status)
}

// router is a set of routes, each behind the door that doors gives it.
type router struct {
	guard *guard
	mux   http.ServeMux
	// patterns lists the routes, for the test that every one has been given a door on purpose.
	patterns []string
}

// HandleFunc adds a route. One that doors does not list is for admins only.
func (t *router) HandleFunc(pattern string, handler func(http.ResponseWriter, *http.Request)) {
	d := cmp.Or(doors[pattern], door{api.AdminRole, maxSmallBytes})
	t.patterns = append(t.patterns, pattern)
	t.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) { t.guard.serve(d, http.HandlerFunc(handler), w, r) })
}

func (t *router) has(r *http.Request) bool {
	_, pattern := t.mux.Handler(r)
	return pattern != ""
}

// ServeHTTP tells only operators that a route is not there.
func (t *router) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if t.has(r) {
		t.mux.ServeHTTP(w, r)
	} else {
		t.guard.serve(door{api.ReadRole, maxSmallBytes}, &t.mux, w, r)
	}
}
