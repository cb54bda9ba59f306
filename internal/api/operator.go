// Package api defines what clients and agents exchange with the server, and a client for it.
package api

import (
	"time"

	"sluice/internal/analyze"
	"sluice/internal/live"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/rollout"
)

// Error is the body of every refusal.
type Error struct {
	Status int    `json:"status"`
	Detail string `json:"detail"`
	// Problems are set if a policy was refused.
	Problems policy.Problems `json:"problems,omitempty"`
}

func (e *Error) Error() string { return e.Detail }

// GetStatus returns the HTTP status.
func (e *Error) GetStatus() int { return e.Status }

// Proposal is a policy to plan or to apply: files, an earlier revision to go back to, or the newest with other settings.
type Proposal struct {
	Files    []policy.File   `json:"files,omitempty"`
	Rollback int             `json:"rollback,omitempty"`
	Settings *SettingsChange `json:"settings,omitempty"`
	Message  string          `json:"message,omitempty" maxLength:"4096"`
	// IfRevision refuses the change unless that is still the newest revision.
	IfRevision *int `json:"if_revision,omitempty"`
	// AcceptGroups names new live groups to take even if their first result is suspect.
	AcceptGroups []string `json:"accept_groups,omitempty"`
}

// Plan is what a proposal changes, and how it is rolled out.
type Plan struct {
	// Base is the revision that the plan starts from, and Revision the one that it makes.
	// They are equal if the policy's text is unchanged.
	Base     int `json:"base_revision"`
	Revision int `json:"revision"`
	analyze.Diff
	Warnings policy.Problems `json:"warnings"`
	// Staged says that some openings wait for closings, and Coarse that more wait than must.
	Staged bool        `json:"staged"`
	Coarse bool        `json:"coarse"`
	Phases []PlanPhase `json:"phases"`
	Held   []Held      `json:"held"`
	// Offline names the devices that would hold up a phase and are not connected.
	Offline []string `json:"offline"`
	// Waived names the skipped devices, which nothing will wait for.
	Waived []string `json:"waived"`
	// Degraded are the stored settings that cannot be used, and Unset those that the revision no longer has.
	Degraded []analyze.Degradation `json:"degraded"`
	Unset    []policy.Setting      `json:"unset"`
	// Adoptions has what closes on each machine that goes from adopted to enforcing.
	Adoptions []Adoption `json:"adoptions"`
}

// PlanPhase is one generation of a rollout.
type PlanPhase struct {
	// Name is "apply" for a rollout of one phase, and otherwise "close" or "open".
	Name       string   `json:"name"`
	Generation int      `json:"generation"`
	Devices    []string `json:"devices"`
	WaitsFor   []string `json:"waits_for"`
}

// Held is an opening that is being held back, and who it is waiting for.
type Held struct {
	analyze.Change
	WaitingFor []string `json:"waiting_for"`
}

// Status is the state of the fleet.
type Status struct {
	Revision   int  `json:"revision"`
	Generation int  `json:"generation"`
	Converged  bool `json:"converged"`
	// WaitingFor names the devices that have a program to confirm.
	WaitingFor []string `json:"waiting_for"`
	// Waived names the skipped devices. The guarantee does not cover flows that cross them.
	Waived      []string              `json:"waived"`
	Moves       []analyze.Move        `json:"moves"`
	Held        []Held                `json:"held"`
	StaleGroups []Group               `json:"stale_groups"`
	Degraded    []analyze.Degradation `json:"degraded"`
	// Blocks counts the blocks that have not expired.
	Blocks  int            `json:"blocks"`
	Devices []DeviceStatus `json:"devices"`
}

// DeviceStatus is the state of one device.
type DeviceStatus struct {
	Name   string        `json:"name"`
	Phase  rollout.Phase `json:"phase"`
	Online bool          `json:"online"`
	// Revision, Generation and Program are what the device is confirmed to be running.
	Revision   int      `json:"revision"`
	Generation int      `json:"generation"`
	Program    string   `json:"program"`
	HeldFor    []string `json:"held_for"`
	// HeldForMore counts the devices that HeldFor has no room for.
	HeldForMore int  `json:"held_for_more,omitempty"`
	Coarse      bool `json:"coarse,omitempty"`
	Skipped     bool `json:"skipped,omitempty"`
	// Error says why the device is not taking its program, and Warning what else is wrong there.
	Error     string    `json:"error,omitempty"`
	Warning   string    `json:"warning,omitempty"`
	LastSeen  time.Time `json:"last_seen,omitzero"`
	Addresses []string  `json:"addresses"`
	Mode      Mode      `json:"mode,omitempty" enum:"adopted,enforcing"`
	// Degraded names the modules with an unusable setting.
	Degraded  []string        `json:"degraded_modules"`
	Firewalls []FoundFirewall `json:"found_firewalls"`
	Template  string          `json:"template,omitempty"`
	// Paused says that the device filters nothing. Pause has the times, if its agent has been heard in this term.
	Paused bool   `json:"paused"`
	Pause  *Pause `json:"pause,omitempty"`
	Drift  Drift  `json:"drift,omitzero"`
}

// Progress is what happened in the newest revision's rollout after some point.
type Progress struct {
	// Cursor is the point to ask from next time.
	Cursor     int      `json:"cursor"`
	Revision   int      `json:"revision"`
	Generation int      `json:"generation"`
	Converged  bool     `json:"converged"`
	WaitingFor []string `json:"waiting_for"`
	Offline    []string `json:"offline"`
	// Failed gives the reason for each awaited device that is not taking its program.
	Failed map[string]string `json:"failed,omitempty"`
	Steps  []Step            `json:"steps"`
}

// Step is some devices entering a phase.
type Step struct {
	Generation int           `json:"generation"`
	Phase      rollout.Phase `json:"phase"`
	Devices    []string      `json:"devices"`
}

// Action is something that the history records.
type Action string

// The actions.
const (
	Applied    Action = "apply"
	RolledBack Action = "rollback"
	Set        Action = "settings"
	Skipped    Action = "skip"
	Enrolled   Action = "enroll"
	Accepted   Action = "accept"
)

// Event is one line of the history.
type Event struct {
	Time       time.Time `json:"time"`
	Author     string    `json:"author"`
	Action     Action    `json:"action"`
	Revision   int       `json:"revision"`
	Generation int       `json:"generation"`
	// Subject is the device or the group that was acted on, or the revision gone back to.
	Subject string `json:"subject,omitempty"`
	Message string `json:"message,omitempty"`
}

// History is every event, oldest first.
type History struct {
	Events []Event `json:"history"`
}

// Export is the text of a revision.
type Export struct {
	Revision int           `json:"revision"`
	Files    []policy.File `json:"files"`
	// Settings are those that the revision has besides its text.
	Settings []policy.Setting `json:"settings"`
}

// Invitation asks for a join token.
type Invitation struct {
	TTL     time.Duration `json:"ttl" minimum:"1" doc:"In nanoseconds"`
	Replace bool          `json:"replace,omitempty"`
	Uses    int           `json:"uses,omitempty" minimum:"1" doc:"How many machines of a template can join; one if absent"`
}

// Token is a join token.
type Token struct {
	Device  string    `json:"device"`
	Token   string    `json:"token"`
	Expires time.Time `json:"expires"`
	Uses    int       `json:"uses"`
}

// Inquiry asks what one device, or every device that could see it, does with a flow right now.
type Inquiry struct {
	analyze.Question
	Device string `json:"device,omitempty"`
}

// Answers has one explanation for each device, in the order of the flow's way, and what they come to.
type Answers struct {
	Devices []analyze.Explanation `json:"devices"`
	// Verdict is that of the first device that surely refuses the flow, or accept.
	Verdict packet.Verb `json:"verdict"`
	Summary string      `json:"summary"`
}

// Group is the state of an address group.
type Group struct {
	Name       string    `json:"name"`
	Type       live.Type `json:"type"`
	Definition []string  `json:"definition"`
	Source     string    `json:"source"`
	Ranges     int       `json:"ranges"`
	IPv4Ranges int       `json:"ipv4_ranges"`
	IPv6Ranges int       `json:"ipv6_ranges"`
	Checksum   string    `json:"checksum"`
	Refreshed  time.Time `json:"refreshed,omitzero"`
	Next       time.Time `json:"next_refresh,omitzero"`
	// Stale says that the last refresh failed, for Reason, and that the members are from an earlier one.
	Stale  bool   `json:"stale"`
	Reason string `json:"reason,omitempty"`
	// SuspectRanges is the size of the result that is being held back, if there is one.
	SuspectRanges *int          `json:"suspect_ranges,omitempty"`
	Changes       []live.Change `json:"changes"`
	// Members are only given when one group is asked for.
	Members []string `json:"members,omitempty"`
}

// NewGroup describes a group, without its members.
func NewGroup(g live.Group) Group {
	out := Group{
		Name: g.Name, Type: g.Spec.Type, Source: g.Source, Checksum: g.Members.Checksum(),
		Ranges: g.Members.Len(), IPv4Ranges: g.Members.V4().Len(), IPv6Ranges: g.Members.V6().Len(),
		Refreshed: g.Refreshed, Next: g.Next, Stale: g.Problem != "", Reason: g.Problem, Changes: g.Changes,
	}
	for _, member := range g.Spec.Members {
		out.Definition = append(out.Definition, live.Redact(member))
	}
	if g.Suspect != nil {
		out.SuspectRanges = new(g.Suspect.Members.Len())
	}
	return out
}

// Groups is every group, in name order.
type Groups struct {
	Groups []Group `json:"groups"`
}
