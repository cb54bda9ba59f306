package live

import (
	"time"

	"sluice/internal/addrset"
)

// Devices is the type of a group whose members are the addresses of the fleet's own machines. It has
// no source to ask: its Spec's members are devices' names and "label=value", and the server knows the rest.
const Devices Type = "devices"

// WithDevices returns the group as one of devices. No result is suspect, since a fleet may well shrink to nothing.
func (g Group) WithDevices(spec Spec, members addrset.Set, now time.Time) Group {
	if !now.After(g.Checked) {
		now = g.Checked.Add(time.Nanosecond) // Of two states of a group, the one checked later wins.
	}
	g.Spec, g.Source = spec, "the fleet's machines"
	g = g.take(Result{Members: members}, now)
	g.Next = time.Time{}
	return g
}
