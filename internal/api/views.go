package api

import (
	"slices"
	"time"

	"sluice/internal/analyze"
	"sluice/internal/policy"
	"sluice/internal/rollout"
)

// The answers in this file are for showing on a screen. Their size does not grow with the fleet.

// ConsoleHeader must be on every request that rests on a session's cookie. No other site can make a browser send it.
const ConsoleHeader = "Sluice-Console"

// SessionCookie names the console's cookie. Browsers take one with this prefix only from the host itself.
const SessionCookie = "__Host-sluice"

// Some is the first few names of a list, and how long that is.
type Some struct {
	Names []string `json:"names"`
	Total int      `json:"total"`
}

// SomeOf cuts a list short.
func SomeOf(names []string) Some { return Some{slices.Clone(names[:min(len(names), 8)]), len(names)} }

// Standing says how much attention a device needs.
type Standing string

// The standings.
const (
	InTrouble  Standing = "trouble"
	Changing   Standing = "changing"
	Unenrolled Standing = "unenrolled"
	Healthy    Standing = "healthy"
)

// Standings lists them in the order in which devices are shown.
var Standings = []Standing{InTrouble, Changing, Unenrolled, Healthy}

// FleetPage is some of the devices that match a search, those in trouble first.
type FleetPage struct {
	// Counts has the matches of each standing, and Matching those of the one that was asked for.
	Counts   map[Standing]int `json:"counts"`
	Matching int              `json:"matching"`
	Offset   int              `json:"offset"`
	Devices  []FleetDevice    `json:"devices"`
}

// FleetDevice is a device's status, with what the policy says of it. Its HeldFor is cut short.
type FleetDevice struct {
	DeviceStatus
	Class    policy.Class      `json:"class,omitempty"`
	Labels   map[string]string `json:"labels"`
	Standing Standing          `json:"standing" enum:"trouble,changing,unenrolled,healthy"`
	// Troubles has a word or two for each thing that is wrong, the worst first.
	Troubles []string `json:"troubles"`
	// Awaited says that a rollout is waiting for the device.
	Awaited bool `json:"awaited"`
}

// Stage is how far the fleet as a whole is in a rollout.
type Stage string

// The stages. A rollout that holds nothing back has only StageApply.
const (
	StageApply   Stage = "apply"
	StageClose   Stage = "close"
	StageConfirm Stage = "confirm"
	StageOpen    Stage = "open"
	StageDone    Stage = "done"
)

// Rollout is the newest revision's way into the fleet.
type Rollout struct {
	Revision   int   `json:"revision"`
	Generation int   `json:"generation"`
	Stage      Stage `json:"stage" enum:"apply,close,confirm,open,done"`
	// Staged says that openings wait, or have waited, for closings. Coarse says that more wait than Held lists.
	Staged bool `json:"staged"`
	Coarse bool `json:"coarse"`
	// Since is when the fleet ceased to be converged.
	Since  time.Time             `json:"since,omitzero"`
	Phases map[rollout.Phase]int `json:"phases"`
	// Awaited has the first of the devices that are waited for, the stuck ones first.
	Awaited      []AwaitedDevice `json:"awaited"`
	AwaitedTotal int             `json:"awaited_total"`
	Held         Flows           `json:"held"`
	Moves        []analyze.Move  `json:"moves"`
	Waived       Some            `json:"waived"`
	// Steps has the latest steps, oldest first.
	Steps []BriefStep `json:"steps"`
	// Troubled and StaleGroups count what needs attention whatever the rollout does.
	Troubled    int `json:"troubled_devices"`
	StaleGroups int `json:"stale_groups"`
}

// AwaitedDevice is a device that has a program to confirm, or whose pause holds flows back.
type AwaitedDevice struct {
	Name   string        `json:"name"`
	Phase  rollout.Phase `json:"phase"`
	Online bool          `json:"online"`
	Paused bool          `json:"paused"`
	Since  time.Time     `json:"since,omitzero"`
	Error  string        `json:"error,omitempty"`
}

// BriefStep is a Step with few names.
type BriefStep struct {
	Generation int           `json:"generation"`
	Phase      rollout.Phase `json:"phase"`
	Devices    Some          `json:"devices"`
}

// Flows is the first of a list of changes, and how long that is.
type Flows struct {
	Flows []BriefChange `json:"flows"`
	Total int           `json:"total"`
}

// BriefChange is a change whose lists of devices are cut short.
type BriefChange struct {
	analyze.Change
	DevicesTotal int  `json:"devices_total"`
	WaitingFor   Some `json:"waiting_for,omitzero"`
}

// RevisionChanges is what a revision changed from the one before.
type RevisionChanges struct {
	Revision   int            `json:"revision"`
	Opened     Flows          `json:"opened"`
	Closed     Flows          `json:"closed"`
	Translated Flows          `json:"translated"`
	Moves      []analyze.Move `json:"moves"`
	Changed    Some           `json:"changed_devices"`
	Added      Some           `json:"added_devices"`
	Removed    Some           `json:"removed_devices"`
	Groups     Some           `json:"changed_live_groups"`
	Bridges    Some           `json:"changed_bridges"`
	// Incomplete says that the flows were too costly to list.
	Incomplete bool `json:"incomplete,omitempty"`
}

// NumberedEvent is an event with its place in the history.
type NumberedEvent struct {
	Position int `json:"position"`
	Event
}

// Events is a page of the history, newest first.
type Events struct {
	Events []NumberedEvent `json:"events"`
	// More says that there are events before the last of these.
	More bool `json:"more"`
}

// Matrix says what may pass between zones.
type Matrix struct {
	Revision int `json:"revision"`
	// Zones ends in fw. Omitted counts those that match too, but for which there was no room.
	Zones   []string `json:"zones"`
	Omitted int      `json:"omitted"`
	// Rows has a row for each source and, in it, a cell for each destination.
	Rows [][]analyze.Passage `json:"rows"`
	// Pending counts the cells that there was no time for. Asking again fills in more of them.
	Pending int `json:"pending"`
}

// MatrixCell is one pair of zones, with the entries that decide about it.
type MatrixCell struct {
	Revision int `json:"revision"`
	analyze.Passage
	Entries []CellEntry `json:"entries"`
	// Omitted counts the entries for which there was no room.
	Omitted int `json:"omitted"`
}

// CellEntry is an entry of the policy that decides some of a cell's flows.
type CellEntry struct {
	analyze.Decider
	Devices Some `json:"devices"`
	// Hits counts all that the entry has decided, between any zones. It is absent until a device has reported on it.
	Hits *Hits `json:"hits,omitempty"`
}

// Map is the zones, and the devices that lead to them or lie in them.
type Map struct {
	Zones   []MapZone    `json:"zones"`
	Devices []MapDevices `json:"devices"`
	// These count what there was no room for.
	OmittedZones   int `json:"omitted_zones"`
	OmittedDevices int `json:"omitted_devices"`
}

// MapZone is a zone on a Map.
type MapZone struct {
	Name    string `json:"name"`
	Parent  string `json:"parent,omitempty"`
	Default bool   `json:"default,omitempty"`
	Subnets Some   `json:"subnets"`
}

// MapDevices is the devices that stand in one place.
type MapDevices struct {
	analyze.Place
	// Declared has the policy's devices and templates, and Machines counts the machines behind them.
	Declared Some `json:"declared"`
	Machines int  `json:"machines"`
	Troubled int  `json:"troubled"`
}
