package api

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/netip"
	"reflect"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/live"
)

// The agent's routes. The version in them rises if an older agent could no longer follow.
const (
	JoinRoute     = "/v1/agent/join"
	ProgramsRoute = "/v1/agent/programs"
	SetsRoute     = "/v1/agent/sets"
	ReportRoute   = "/v1/agent/report"
)

// JoinToken is all that a machine needs in order to find the server, trust it and enrol.
type JoinToken struct {
	// Servers are the server's addresses, as host:port.
	Servers []string `json:"servers"`
	Pin     string   `json:"pin"`
	Secret  string   `json:"secret"`
}

const joinPrefix = "sluice1."

func (t JoinToken) String() string {
	data, _ := json.Marshal(t) // Strings always marshal.
	return joinPrefix + base64.RawURLEncoding.EncodeToString(data)
}

// ParseJoinToken reads what String wrote, also if a terminal or an e-mail broke it into lines.
func ParseJoinToken(text string) (t JoinToken, err error) {
	encoded, ok := strings.CutPrefix(strings.Join(strings.Fields(text), ""), joinPrefix)
	data, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ok || err != nil || json.Unmarshal(data, &t) != nil || len(t.Servers) == 0 || t.Pin == "" {
		return t, errors.New(`this is not a whole join token; copy all of what "sluice enroll DEVICE" prints`)
	}
	return t, nil
}

// Join trades a join token's secret for enrolment. The agent picks its own credential, so that it
// can repeat a request whose answer was lost.
type Join struct {
	Secret     string `json:"secret"`
	Credential string `json:"credential"`
}

// Joined is the answer to Join.
type Joined struct {
	Device string `json:"device"`
	CA     string `json:"ca"`
}

// Report is an agent's whole state. It opens the program feed, and is sent again whenever it changes.
type Report struct {
	// Serial and Program name the floor: the program that the agent will never go back from.
	Serial    uint64      `json:"serial"`
	Program   string      `json:"program"`
	Addresses addrset.Set `json:"addresses"`
	// Failed is the serial of a program that the agent could not take, and Error why.
	Failed  uint64 `json:"failed,omitempty"`
	Error   string `json:"error,omitempty"`
	Warning string `json:"warning,omitempty"`
}

// Handout is one message of the program feed.
type Handout struct {
	Serial     uint64          `json:"serial"`
	Revision   int             `json:"revision"`
	Generation int             `json:"generation"`
	Program    json.RawMessage `json:"program"`
}

// Holdings opens the set feed with the checksum of each group that the agent has.
type Holdings struct {
	Checksums map[string]string `json:"checksums"`
}

// SetUpdates is one message of the set feed: all that has changed since the last.
type SetUpdates struct {
	Groups []SetUpdate `json:"groups"`
}

// SetUpdate changes one group.
type SetUpdate struct {
	Name string `json:"name"`
	// Drop says that the device no longer needs the group.
	Drop bool `json:"drop,omitempty"`
	// Base is the checksum of the members that the update builds on. A snapshot has none.
	Base     string      `json:"base,omitempty"`
	Removed  addrset.Set `json:"removed,omitzero"`
	Added    addrset.Set `json:"added,omitzero"`
	Checksum string      `json:"checksum,omitempty"`
	// Local, if set, has the device resolve the group for itself.
	Local *Lookup `json:"local,omitempty"`
}

// Lookup is how a device resolves a DNS group.
type Lookup struct {
	Resolver netip.AddrPort `json:"resolver"`
	Spec     live.Spec      `json:"spec"`
}

// Apply returns the members after the update, and false if they do not come out as the server has them.
func (u SetUpdate) Apply(members addrset.Set) (addrset.Set, bool) {
	switch {
	case u.Base == "":
		members = u.Added
	case !u.Removed.IsZero() || !u.Added.IsZero():
		members = members.Minus(u.Removed).Union(u.Added)
	}
	return members, members.Checksum() == u.Checksum
}

// Equal reports whether two reports say the same.
func (r Report) Equal(o Report) bool { return reflect.DeepEqual(r, o) }
