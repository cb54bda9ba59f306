package api

import (
	"time"

	"sluice/internal/policy"
	"sluice/internal/rollout"
)

// Retired is the action of taking a machine out of the fleet.
const Retired Action = "retire"

// Devices is the fleet's machines, and the templates that some of them are of.
type Devices struct {
	Devices   []Device   `json:"devices"`
	Templates []Template `json:"templates"`
}

// Device is a device that the policy names, or an enrolled machine.
type Device struct {
	Name     string            `json:"name"`
	Template string            `json:"template,omitempty"`
	Class    policy.Class      `json:"class,omitempty"`
	Labels   map[string]string `json:"labels"`
	Phase    rollout.Phase     `json:"phase"`
	Enrolled bool              `json:"enrolled"`
	Online   bool              `json:"online"`
	LastSeen time.Time         `json:"last_seen,omitzero"`
	// Retires is when an ephemeral machine that is offline will retire.
	Retires time.Time `json:"retires,omitzero"`
	// Addresses are those that count in groups of devices, and OutOfBounds the others that the machine reports.
	Addresses   []string `json:"addresses"`
	OutOfBounds []string `json:"out_of_bounds"`
}

// Template is a device of the policy that stands for many machines.
type Template struct {
	Name      string        `json:"name"`
	Machines  int           `json:"machines"`
	Ephemeral time.Duration `json:"ephemeral,omitempty" doc:"In nanoseconds"`
}
