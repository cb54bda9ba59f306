package api

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/live"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// The agent's routes. The version in them rises if an older agent could no longer follow.
const (
	JoinRoute     = "/v1/agent/join"
	ProgramsRoute = "/v1/agent/programs"
	SetsRoute     = "/v1/agent/sets"
	ReportRoute   = "/v1/agent/report"
	ActivityRoute = "/v1/agent/activity"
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
	// Name is the name that the machine asks for. Without it, a token for a template goes by Hostname.
	Name     string `json:"name,omitempty"`
	Hostname string `json:"hostname,omitempty"`
	// Unasked says that an agent which was turned away is joining again by itself.
	Unasked bool `json:"unasked,omitempty"`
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
	// Pause is set while the machine filters nothing, whatever program it has confirmed. It is only
	// cleared once the rules are back and the connections that they refuse are cut.
	Pause  *Pause `json:"pause,omitempty"`
	Drift  Drift  `json:"drift,omitzero"`
	Survey Survey `json:"survey,omitzero"`
	// WouldDrop has flows that passed an adopted device and that enforcing would stop, most frequent
	// first. It is a sample; WouldDropTotal counts every such packet.
	WouldDrop      []CountedFlow `json:"would_drop,omitempty"`
	WouldDropTotal uint64        `json:"would_drop_total,omitempty"`
	// ApplyTime is how long it took to put the last program in force.
	ApplyTime time.Duration `json:"apply_time,omitempty"`
	// Blocks is the version of the blocks that are in the kernel.
	Blocks string `json:"blocks,omitempty"`
}

// CountedFlow is a flow from any source port. One into a container is as the client asked for it.
type CountedFlow = analyze.Sighting

// Pause is a time in which a machine does not filter. Without Until, it lasts until it is ended.
type Pause struct {
	Since time.Time `json:"since"`
	Until time.Time `json:"until,omitzero"`
}

// Drift counts the changes by other programs that an agent has undone since it started, and describes the last.
type Drift struct {
	Repairs int       `json:"repairs"`
	Last    time.Time `json:"last,omitzero"`
	What    string    `json:"what,omitempty"`
}

// Activity is what a machine's rules have seen. An agent sends at most two a second, and none twice.
type Activity struct {
	// Packets has at most MaxLoggedPackets, oldest first, and Lost counts those for which there was no room.
	Packets []LoggedPacket `json:"packets,omitempty"`
	Lost    int            `json:"lost,omitempty"`
	// Counters, if set, replaces the last. It is sent on every connect, and then when it has changed.
	Counters *Counters `json:"counters,omitempty"`
}

// MaxLoggedPackets bounds the packets that an agent keeps for the server.
const MaxLoggedPackets = 500

// Cause is what decided about a logged packet.
type Cause string

// The causes.
const (
	ByRule Cause = "rule"
	// ByDefault is a flow that no rule matches, and ByNoZone one with an end in no zone.
	ByDefault Cause = "default"
	ByNoZone  Cause = "no-zone"
	ByLimit   Cause = "limit"
	ByHold    Cause = "hold"
	ByBlock   Cause = "block"
	// ByCut is a packet of a connection that was cut, and ByInvalid one that fits no connection.
	ByCut     Cause = "cut"
	ByInvalid Cause = "invalid"
)

// LoggedPacket is a packet that was denied, or that matched a rule with "log".
type LoggedPacket struct {
	Time time.Time `json:"time"`
	// Verdict is accept, drop or reject.
	Verdict packet.Verb `json:"verdict"`
	Cause   Cause       `json:"cause"`
	// WouldDrop says that the packet passed only because the device is adopted. Cause and Rule are what would have stopped it.
	WouldDrop bool `json:"would_drop,omitempty"`
	// Rule is the ID of the program's rule that decided, if one did.
	Rule    string `json:"rule,omitempty"`
	Comment string `json:"comment,omitempty"`
	// In and Out are empty at the machine's own end.
	In       string       `json:"in,omitempty"`
	Out      string       `json:"out,omitempty"`
	Protocol packet.Proto `json:"protocol"`
	Source   netip.Addr   `json:"source"`
	Dest     netip.Addr   `json:"dest"`
	// For ICMP, DestPort is the type.
	SourcePort uint16 `json:"source_port,omitempty"`
	DestPort   uint16 `json:"dest_port,omitempty"`
	// The zones are those of each end that the device's rules name: "all" if they name none of them,
	// and empty if the end is in no zone.
	SourceZones []string `json:"source_zones,omitempty"`
	DestZones   []string `json:"dest_zones,omitempty"`
}

// Counters has the hits of every filter and NAT rule of the running program, by the rule's ID.
// They outlast changes of program and restarts.
type Counters struct {
	Rules map[string]Hits `json:"rules"`
}

// Hits counts the packets that a rule decided. Of a permitted connection, that is the first only.
type Hits struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
	// Since is when the machine first ran the rule, and Last about when it last matched.
	Since time.Time `json:"since"`
	Last  time.Time `json:"last,omitzero"`
}

// Handout is one message of the program feed.
type Handout struct {
	Serial     uint64          `json:"serial"`
	Revision   int             `json:"revision"`
	Generation int             `json:"generation"`
	Program    json.RawMessage `json:"program"`
}

// decodeLine passes over a handout's program, which is most of the line and is checked when it is decoded.
func decodeLine[Message any](line []byte, into *Message) error {
	const key = `"program":`
	h, isHandout := any(into).(*Handout)
	start := bytes.Index(line, []byte(key+"{")) + len(key)
	if !isHandout || start < len(key) {
		return json.Unmarshal(line, into)
	}
	end := start + program.ObjectLength(line[start:])
	err := json.Unmarshal(slices.Concat(line[:start], []byte("null"), line[end:]), h)
	h.Program = line[start:end]
	return err
}

// Holdings opens the set feed with the checksum of each group that the agent has.
type Holdings struct {
	Checksums map[string]string `json:"checksums"`
	// Blocks are as the server last sent them, so that one that was restored can take back those it lost.
	Blocks []BlockedAddrs `json:"blocks,omitempty"`
}

// SetUpdates is one message of the set feed: all that has changed since the last.
type SetUpdates struct {
	Groups []SetUpdate `json:"groups"`
	// Blocks, if set, replaces the device's blocks.
	Blocks *Blocks `json:"blocks,omitempty"`
}

// Blocks is all that is shut out of one device. Entries may overlap.
type Blocks struct {
	// Version is any text that changes with the entries. The agent reports it once they are in force.
	Version string `json:"version"`
	// Now is the server's time, by which an agent whose clock is wrong still ends each block on time.
	Now     time.Time      `json:"now"`
	Entries []BlockedAddrs `json:"entries"`
}

// BlockedAddrs is shut out until a time, or for good if that is zero.
type BlockedAddrs struct {
	Addrs addrset.Set `json:"addrs"`
	Since time.Time   `json:"since,omitzero"`
	Until time.Time   `json:"until,omitzero"`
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
	Resolvers live.Resolvers `json:"resolver"`
	Spec      live.Spec      `json:"spec"`
}

// Apply returns the members after the update, and false if they do not come out as the server has them.
func (u SetUpdate) Apply(members addrset.Set) (addrset.Set, bool) {
	switch {
	case u.Base == "":
		members = u.Added
	case !u.Removed.IsZero() || !u.Added.IsZero():
		members = members.Patch(u.Removed, u.Added)
	}
	return members, members.Checksum() == u.Checksum
}

// Equal reports whether two reports say the same.
func (r Report) Equal(o Report) bool { return reflect.DeepEqual(r, o) }
