package api

import (
	"time"

	"sluice/internal/policy"
)

// The actions on blocks that the history records.
const (
	Blocked   Action = "block"
	Unblocked Action = "unblock"
)

// BlockRequest shuts addresses out, or lets them back in.
type BlockRequest struct {
	Addresses []string `json:"addresses" minItems:"1" doc:"Addresses, prefixes or ranges"`
	// Devices has names or label=value. Without it, a block is for every device, and unblocking lifts every block of the addresses.
	Devices []string      `json:"devices,omitempty"`
	For     time.Duration `json:"for,omitempty" minimum:"0" doc:"In nanoseconds. Without it, a block lasts until it is lifted"`
	Message string        `json:"message,omitempty" maxLength:"256"`
}

// Block is an address, a prefix or a range that is shut out.
type Block struct {
	Address string `json:"address"`
	// Devices is empty for all.
	Devices []string  `json:"devices"`
	Since   time.Time `json:"since"`
	Until   time.Time `json:"until,omitzero"`
	Author  string    `json:"author"`
	Message string    `json:"message,omitempty"`
	// WaitingFor names the enrolled devices that have not said that it is in force.
	WaitingFor []string `json:"waiting_for"`
}

// BlockList is the blocks that were asked about.
type BlockList struct {
	Blocks []Block `json:"blocks"`
}

// Lifted is the answer to unblocking.
type Lifted struct {
	Lifted []Block `json:"lifted"`
	// Remaining has the blocks that still cover some of the addresses.
	Remaining []Block `json:"remaining"`
	// WaitingFor names the enrolled devices that have not said that they heard.
	WaitingFor []string `json:"waiting_for"`
}

// LogEntry is a packet that a device logged.
type LogEntry struct {
	Device string `json:"device"`
	LoggedPacket
	// Origin is the entry of the policy that decided, if the newest revision has it.
	Origin *policy.Origin `json:"origin,omitempty"`
	// Lost counts the device's packets just before this one that did not reach the log.
	Lost int `json:"lost,omitempty"`
}

// Log is some of the fleet's logged packets, in the order in which they reached the server.
type Log struct {
	// Cursor is the point to ask from next time.
	Cursor  int64      `json:"cursor"`
	Packets []LogEntry `json:"packets"`
}

// RuleHits is what one entry of the policy decided, on all the devices that were asked about.
type RuleHits struct {
	policy.Origin
	// Since is the latest of the times at which the devices began to count.
	Hits
	// Devices counts the devices that have the entry and have reported on it.
	Devices int `json:"devices"`
}

// FleetCounters has the hits of each entry of the policy, in the policy's order.
type FleetCounters struct {
	Rules        []RuleHits `json:"rules"`
	NeverMatched []RuleHits `json:"never_matched"`
	// Silent names the enrolled devices that have reported no counters, and so are left out.
	Silent []string `json:"silent"`
}
