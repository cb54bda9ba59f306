package compile

import (
	"sluice/internal/addrset"
	"sluice/internal/policy"
)

// Move is a set of addresses that one zone owned and another now does.
type Move struct {
	Subnets addrset.Set `json:"subnets"`
	From    string      `json:"from"`
	To      string      `json:"to"`
}

// Moves finds the subnets that moved between two zones with subnets. A zone that was only renamed moves nothing.
func Moves(before, after *policy.Policy) (moves []Move) {
	gainers := policy.Sorted(after.Zones)
	for _, from := range policy.Sorted(before.Zones) {
		kept := after.Zones[from.Name]
		if kept != nil && kept.Owned.Covers(from.Owned) {
			continue
		}
		for _, to := range gainers {
			renamed := kept == nil && before.Zones[to.Name] == nil && to.Owned.Equal(from.Owned)
			if moved := from.Owned.Intersect(to.Owned); to != kept && !renamed && !moved.IsZero() {
				moves = append(moves, Move{moved, from.Name, to.Name})
			}
		}
	}
	return moves
}
