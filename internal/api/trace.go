package api

import "sluice/internal/packet"

// Trace is the answers in the order of the flow's way, and what they come to.
type Trace struct {
	Answers
	// Verdict is that of the first device that surely refuses the flow, or accept.
	Verdict packet.Verb `json:"verdict"`
	Summary string      `json:"summary"`
}
