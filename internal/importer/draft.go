// Package importer writes another firewall's configuration as a policy.
//
// A reader, in a package below this one, says what the original does as a Draft: lists of plain sets
// of flows, by interface and address. This package finds the zones, selectors and names that say
// exactly the same. Readers never write policy text, and run nothing that they read.
package importer

import (
	"fmt"
	"net/netip"
	"strconv"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// Pos is a line of the original. Line is zero for a whole file.
type Pos struct {
	File string `json:"file"`
	Line int    `json:"line"`
}

func (p Pos) String() string {
	if p.Line == 0 {
		return p.File
	}
	return fmt.Sprintf("%s:%d", p.File, p.Line)
}

// Origin is where an entry comes from, and what its author said about it.
type Origin struct {
	Pos
	// Remarks are the comment lines above it. Comment is the one that belongs to the entry itself.
	Remarks []string
	Comment string
}

// Rule is a verdict on some flows. One without an Action only keeps its Remarks in place.
type Rule struct {
	Origin
	Flows
	Action packet.Verb
	Log    bool
	Limit  *packet.Limit
	// Implied marks what a forward or redirect permits by itself. It is written only where its place matters.
	Implied bool
}

// NATType is a type of entry in a policy's nat section.
type NATType string

// The types. A Netmap of one address is written as static.
const (
	Masquerade NATType = "masquerade"
	SNAT       NATType = "snat"
	Forward    NATType = "forward"
	Redirect   NATType = "redirect"
	Netmap     NATType = "netmap"
)

// NAT is a translation. One without a Type only keeps its Remarks in place.
type NAT struct {
	Origin
	Type NATType
	// Flows are as they are before the translation. Their Dest is the same addresses everywhere.
	Flows
	// Egress is whole interfaces, for all but Forward and Redirect.
	Egress Where
	// To is the new address, or the internal side of a Netmap.
	To, External netip.Prefix
	Port         uint16
	// Direction is "in" or "out" for a Netmap that works one way only.
	Direction string
	// Target is where the flows of a Forward or Redirect end up.
	Target Where
}

// Table is what the original does with one family. The first match in each list wins, and the rest is dropped.
type Table struct {
	Family          packet.Family
	Rules, Policies []Rule
	NAT             []NAT
	// Settled are ends that the rules marked by SettledBy and those before them decide for good, so
	// that later entries may cover them or not, whichever is shorter.
	Settled   Where
	SettledBy int
}

// Zone is the part of a zone that is behind one interface pattern. Parts with one name become one zone.
type Zone struct {
	Origin
	Name string
	Link packet.Pattern
	// Subnets overlap no other zone's. A link has at most one zone without them.
	Subnets addrset.Set
	// Spare says that the zone is not the author's, and is left out if nothing is accepted there.
	Spare bool
}

// Group is a name that the original has for some addresses. It is written if it is of use.
type Group struct {
	Origin
	Name  string
	Addrs addrset.Set
}

// Draft is all that a reader found.
type Draft struct {
	// Title says what was read, as in "the ufw configuration in /etc/ufw". Findings about all of it are placed at Dir.
	Title, Dir string
	Zones      []Zone
	Groups     []Group
	Tables     []*Table
	Forwarding bool
	// MSS is a segment size, or "pmtu", by interface.
	MSS      map[packet.Pattern]string
	Findings []Finding
}

// Effect says how the policy differs from the original.
type Effect string

// The first three are omissions, which the operator must accept. The others are differences in how
// Sluice does what it was told, or concern the machine and not its rules.
const (
	Denial     Effect = "denial"     // The policy may pass what the original refuses.
	Permission Effect = "permission" // The policy may refuse, or not translate, what the original passes.
	Feature    Effect = "feature"    // Something else that the original does is not done.
	Wider      Effect = "wider"      // The entry is there, and passes somewhat more.
	Note       Effect = "note"
)

// Omits reports whether something was left out.
func (e Effect) Omits() bool { return e == Denial || e == Permission || e == Feature }

// EffectOf returns the effect of leaving out an entry. One that is not known to accept may refuse.
func EffectOf(action packet.Verb) Effect {
	if action == packet.Accept {
		return Permission
	}
	return Denial
}

// Finding is one way in which the policy differs from the original.
type Finding struct {
	Pos
	Effect  Effect `json:"effect"`
	Message string `json:"message"`
}

func (f Finding) String() string {
	label := map[Effect]string{
		Denial:     "OMITTED DENIAL, THE POLICY MAY PERMIT MORE",
		Permission: "omitted permission", Feature: "omitted", Wider: "warning, permits more", Note: "note",
	}[f.Effect]
	return plainText(fmt.Sprintf("%s: %s: %s", f.Pos, label, f.Message))
}

// Report adds a finding.
func (d *Draft) Report(at Pos, effect Effect, format string, args ...any) {
	d.Findings = append(d.Findings, Finding{at, effect, fmt.Sprintf(format, args...)})
}

// Omit reports a line as left out, and returns what keeps it in view where it would have been.
func (d *Draft) Omit(o Origin, text string, effect Effect, cause error) Origin {
	d.Report(o.Pos, effect, "%v", cause)
	o.Remarks = append(o.Remarks[:len(o.Remarks):len(o.Remarks)], fmt.Sprintf("OMITTED, from %s: %s", o.Pos, text))
	return o
}

// TurnOnForwarding records that the original makes the machine a router for one family.
func (d *Draft) TurnOnForwarding(at Pos) {
	if !d.Forwarding {
		d.Forwarding = true
		d.Report(at, Note, "forwarding: true turns on the forwarding of IPv4 and IPv6 alike, and a machine that forwards IPv6 ignores "+
			"router advertisements unless accept_ra is 2; remove the key to leave forwarding to sysctl")
	}
}

// SetMSS caps the size of TCP segments on some interfaces.
func (d *Draft) SetMSS(at Pos, link packet.Pattern, size string) {
	if mss, err := strconv.ParseUint(size, 10, 16); err != nil || mss < 500 {
		d.Report(at, Feature, "%q is not a segment size; write a number from 500 to 65535", size)
	} else {
		d.MSS[link] = strconv.FormatUint(mss, 10)
	}
}

// Unsupported returns the cause of an omission: what Sluice cannot do, and what to do about it.
func Unsupported(what, remedy string) error {
	return fmt.Errorf("a policy cannot %s; %s", what, remedy)
}

// The causes of leaving out what both firewalls can do.
var (
	ErrEstablished = Unsupported("judge the later packets of a permitted connection", `refuse both directions with rules, or use "sluice block"`)
	ErrLoopback    = Unsupported("filter or translate the firewall's traffic to itself", "have the service listen elsewhere")
	ErrLogOnly     = Unsupported("log or count without a verdict", "set log: true on the entry that decides")
)
