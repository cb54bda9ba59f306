package api

import (
	"slices"
	"time"
)

// Role says what a credential may do.
type Role string

// The roles. Each of the first three can do all that the one before it can.
const (
	ReadRole  Role = "read"
	ApplyRole Role = "apply"
	AdminRole Role = "admin"
	// AgentRole reaches one device's own program, sets and reports, and JoinRole only enrols.
	AgentRole Role = "agent"
	JoinRole  Role = "join"
)

// OperatorRoles lists the roles that operators can have, weakest first.
var OperatorRoles = []Role{ReadRole, ApplyRole, AdminRole}

// IsOperator reports whether the role is one of OperatorRoles.
func (r Role) IsOperator() bool { return slices.Contains(OperatorRoles, r) }

// Covers reports whether the role can do what another is needed for.
func (r Role) Covers(need Role) bool {
	return r == need || need.IsOperator() && slices.Index(OperatorRoles, r) > slices.Index(OperatorRoles, need)
}

// The actions on access that the history records.
const (
	TokenCreated Action = "create-token"
	TokenRevoked Action = "revoke-token"
	Invited      Action = "invite"
	BackedUp     Action = "backup"
	Restored     Action = "restore"
)

// TokenRequest asks for an operator's token.
type TokenRequest struct {
	Name string        `json:"name" maxLength:"64"`
	Role Role          `json:"role" enum:"read,apply,admin"`
	TTL  time.Duration `json:"ttl,omitempty" minimum:"0" doc:"In nanoseconds. Without it, the token does not expire"`
}

// TokenInfo describes an operator's token or a join token, without its secret.
type TokenInfo struct {
	Name    string    `json:"name"`
	Role    Role      `json:"role"`
	Created time.Time `json:"created,omitzero"`
	Expires time.Time `json:"expires,omitzero"`
	// Device and UsesLeft are set for a join token.
	Device   string `json:"device,omitempty"`
	UsesLeft int    `json:"uses_left,omitempty"`
}

// NewToken is the one answer that holds a token's secret. It can be used as a context as it is.
type NewToken struct {
	TokenInfo
	Context
}

// Tokens is the operators' tokens, and then the join tokens that can still be used.
type Tokens struct {
	Tokens []TokenInfo `json:"tokens"`
}

// BackupRoute answers with the file that "serve --restore" takes.
const BackupRoute = "/v1/backup"
