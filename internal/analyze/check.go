// Package analyze answers questions about policies: is this one sound, what does it do with a flow,
// and what changes from one to the next.
package analyze

import (
	"net/netip"

	"sluice/internal/compile"
	"sluice/internal/policy"
)

// Revision is a policy with each device's program.
type Revision struct {
	Files   []policy.File
	Policy  *policy.Policy
	Devices map[string]*compile.Compiled
	// Server is where agents reach the server, if there is one.
	Server []netip.AddrPort
}

// Load parses and compiles a policy without running its tests. Its error is a policy.Problems.
func Load(files []policy.File, server []netip.AddrPort) (*Revision, error) {
	p, err := policy.Parse(files)
	if err != nil {
		return nil, err
	}
	return &Revision{files, p, compile.New(p, server).Fleet(), server}, nil
}

// Check is the gate that a policy must pass before it is stored or applied: it is valid, and its tests hold.
// Its error is a policy.Problems.
func Check(files []policy.File, server []netip.AddrPort) (*Revision, error) {
	r, err := Load(files, server)
	if err != nil {
		return nil, err
	}
	if failures := r.runTests(); len(failures) > 0 {
		return nil, failures.Sorted()
	}
	return r, nil
}
