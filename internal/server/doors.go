package server

import "sluice/internal/api"

// The limits on a request's body.
const (
	maxPolicyBytes = 64 << 20
	// maxAgentBytes has room for the counters of 100,000 rules, or for all the blocks that there can be.
	maxAgentBytes = 16 << 20
	maxSmallBytes = 1 << 20
	// maxStrangerBytes is for whoever has yet to show a credential.
	maxStrangerBytes = 4 << 10
)

var (
	forAnyone   = door{"", maxStrangerBytes}
	forReaders  = door{api.ReadRole, maxSmallBytes}
	forAppliers = door{api.ApplyRole, maxSmallBytes}
	forAdmins   = door{api.AdminRole, maxSmallBytes}
	forAgents   = door{api.AgentRole, maxSmallBytes}
)

// doors says who may use each route.
var doors = map[string]door{
	"GET /healthz": forAnyone,
	"GET /readyz":  forAnyone,
	"GET /metrics": forReaders,

	"GET /{$}":                   forAnyone,
	"GET /assets/{file...}":      forAnyone,
	"POST /v1/session":           forReaders,
	"GET /v1/session":            forReaders,
	"DELETE /v1/session":         forReaders,
	"GET /v1/fleet":              forReaders,
	"GET /v1/rollout":            forReaders,
	"GET /v1/events":             forReaders,
	"GET /v1/matrix":             forReaders,
	"GET /v1/matrix/cell":        forReaders,
	"GET /v1/map":                forReaders,
	"GET /v1/revisions/{number}": forReaders,

	"GET /openapi.json":               forReaders,
	"GET /openapi.yaml":               forReaders,
	"GET /openapi-3.0.json":           forReaders,
	"GET /openapi-3.0.yaml":           forReaders,
	"GET /v1/status":                  forReaders,
	"GET /v1/progress":                forReaders,
	"GET /v1/history":                 forReaders,
	"GET /v1/policy":                  forReaders,
	"GET /v1/groups":                  forReaders,
	"GET /v1/groups/{name}":           forReaders,
	"GET /v1/devices":                 forReaders,
	"GET /v1/blocks":                  forReaders,
	"GET /v1/log":                     forReaders,
	"GET /v1/counters":                forReaders,
	"GET /v1/settings":                forReaders,
	"GET /v1/devices/{name}/modules":  forReaders,
	"GET /v1/devices/{name}/adoption": forReaders,
	"POST /v1/explain":                forReaders,
	// A plan stores nothing and fetches nothing, so a pull request's job needs no more than this.
	"POST /v1/plan": {api.ReadRole, maxPolicyBytes},

	"POST /v1/apply":                 {api.ApplyRole, maxPolicyBytes},
	"POST /v1/block":                 forAppliers,
	"POST /v1/unblock":               forAppliers,
	"POST /v1/devices/{name}/skip":   forAppliers,
	"POST /v1/groups/{name}/refresh": forAppliers,
	"POST /v1/groups/{name}/accept":  forAppliers,

	"POST /v1/devices/{name}/enroll": forAdmins,
	"POST /v1/devices/{name}/retire": forAdmins,
	"GET /v1/tokens":                 forAdmins,
	"POST /v1/tokens":                forAdmins,
	"DELETE /v1/tokens/{name}":       forAdmins,
	"POST " + api.BackupRoute:        forAdmins,

	"POST " + api.JoinRoute:     {api.JoinRole, maxStrangerBytes},
	"POST " + api.ProgramsRoute: forAgents,
	"POST " + api.SetsRoute:     {api.AgentRole, maxAgentBytes},
	"POST " + api.ReportRoute:   forAgents,
	"POST " + api.ActivityRoute: {api.AgentRole, maxAgentBytes},
}
