package server

import (
	"context"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"sluice/internal/api"
	"sluice/internal/pki"
)

const (
	readers  = "read apply admin"
	appliers = "apply admin"
	admins   = "admin"
	agents   = "agent"
	everyone = "none wrong expired revoked retired join agent read apply admin"
)

// admitted says which kinds of credential each route lets in. It is written out apart from doors, so
// that opening a route takes a decision in both.
var admitted = map[string]string{
	"GET /healthz": everyone, "GET /readyz": everyone, "GET /metrics": readers,
	"GET /openapi.json": readers, "GET /openapi.yaml": readers, "GET /openapi-3.0.json": readers, "GET /openapi-3.0.yaml": readers,

	"GET /{$}": everyone, "GET /assets/{file...}": everyone, "POST /v1/session": readers, "GET /v1/session": readers, "DELETE /v1/session": readers,
	"GET /v1/fleet": readers, "GET /v1/rollout": readers, "GET /v1/events": readers, "GET /v1/matrix": readers,
	"GET /v1/matrix/cell": readers, "GET /v1/map": readers, "GET /v1/revisions/{number}": readers,

	"GET /v1/status": readers, "GET /v1/progress": readers, "GET /v1/history": readers, "GET /v1/policy": readers,
	"POST /v1/plan": readers, "POST /v1/explain": readers, "POST /v1/apply": appliers,
	"GET /v1/groups": readers, "GET /v1/groups/{name}": readers, "POST /v1/groups/{name}/refresh": appliers, "POST /v1/groups/{name}/accept": appliers,
	"GET /v1/blocks": readers, "POST /v1/block": appliers, "POST /v1/unblock": appliers,
	"GET /v1/settings": readers, "GET /v1/devices/{name}/modules": readers, "GET /v1/devices/{name}/adoption": readers,
	"GET /v1/log": readers, "GET /v1/counters": readers,
	"GET /v1/devices": readers, "POST /v1/devices/{name}/skip": appliers, "POST /v1/devices/{name}/enroll": admins, "POST /v1/devices/{name}/retire": admins,
	"GET /v1/tokens": admins, "POST /v1/tokens": admins, "DELETE /v1/tokens/{name}": admins, "POST /v1/backup": admins,

	"POST /v1/agent/join":     "join",
	"POST /v1/agent/programs": agents, "POST /v1/agent/sets": agents, "POST /v1/agent/report": agents, "POST /v1/agent/activity": agents,
}

// The Terraform API is behind one door for reading, and one for everything else.
var admittedByTerraform = map[string]string{
	"GET /api/v1/zones/x": readers, "GET //api/v1/zones/x": readers,
	"PUT /api/v1/zones/x": appliers, "POST /api/v1/rules": appliers, "DELETE //api/v1/zones/x": appliers, "PATCH /api/v1/zones/x": appliers,
}

func TestEveryRouteHasADecision(t *testing.T) {
	r := &replica{}
	r.metrics = newMetrics(r)
	routes := slices.Concat(new(server).routes().patterns, r.routes().patterns)
	for _, pattern := range routes {
		if _, listed := doors[pattern]; !listed || admitted[pattern] == "" {
			t.Errorf("%s must be in doors, and in this test's table", pattern)
		}
	}
	for _, pattern := range slices.Concat(slices.Collect(maps.Keys(doors)), slices.Collect(maps.Keys(admitted))) {
		if !slices.Contains(routes, pattern) {
			t.Errorf("%s is not a route", pattern)
		}
	}
}

func TestEveryRouteAgainstEveryCredential(t *testing.T) {
	r := serving(t)
	secrets := map[string]string{
		"none": "", "wrong": pki.NewSecret(), "join": r.invite("web-*", 1), "agent": r.enrol("db"), "retired": r.enrol("web-main"),
		"expired": r.token("expired", api.AdminRole, time.Nanosecond), "revoked": r.token("revoked", api.AdminRole, 0),
		"read": r.token("reader", api.ReadRole, time.Hour), "apply": r.token("applier", api.ApplyRole, 0), "admin": r.token("boss", api.AdminRole, 0),
	}
	must(try[api.Status](r, secrets["revoked"], "GET /v1/status", 0))
	do[api.TokenInfo](r, "DELETE /v1/tokens/revoked", 0)
	do[api.Device](r, "POST /v1/devices/web-main/retire", api.Nothing{})

	routes := maps.Clone(admitted)
	maps.Copy(routes, admittedByTerraform)
	for kind, secret := range secrets {
		client := r.client(secret)
		for pattern, kinds := range routes {
			method, route, _ := strings.Cut(regexp.MustCompile(`\{.*?\}`).ReplaceAllString(strings.TrimSuffix(pattern, "{$}"), "nothing"), " ")
			body := map[string]string{}
			if route == api.JoinRoute {
				body = map[string]string{"secret": secret, "credential": pki.NewSecret()}
			}
			ctx, cancel := context.WithCancel(t.Context())
			answer, err := api.Open(ctx, client, method, route, body)
			status := http.StatusOK
			if err != nil {
				status = refusal(err).Status
			} else {
				_ = answer.Close()
			}
			cancel()
			shutOut := status == http.StatusUnauthorized || status == http.StatusForbidden
			if shutOut == slices.Contains(strings.Fields(kinds), kind) || status >= http.StatusTooManyRequests {
				t.Errorf("%s answers %d to the credential %q: %v", pattern, status, kind, err)
			}
		}
	}
	refused(r, "", "GET /v1/nothing", 0, http.StatusUnauthorized, "has no token")
	refused(r, secrets["read"], "GET /v1/nothing", 0, http.StatusNotFound, "")
	refused(r, secrets["read"], "POST /v1/apply", 0, http.StatusForbidden, "has the role read, and this needs apply")
	refused(r, secrets["expired"], "GET /v1/status", 0, http.StatusUnauthorized, "expired at")
}
