package module

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/packet"
)

// Holder is something that has ports of a machine: a program's socket, or a mapping of a container runtime.
type Holder struct {
	Proto packet.Proto
	// Address is as a mapping's.
	Address netip.Addr
	Ports   packet.Range
	// Program names the program or the runtime, if that is known.
	Program string
	// Inner is where a runtime leads the first of the ports. It is zero for a program.
	Inner uint16
}

func (h Holder) String() string {
	if h.Inner != 0 {
		return fmt.Sprintf("another container (its port %d)", h.Inner)
	}
	return cmp.Or(h.Program, "another program")
}

// HolderOf returns what stands in a mapping's way. A container with that very mapping does not: nothing
// tells it from the module's own, which an operator may have moved already.
func HolderOf(m Mapping, holders []Holder) (Holder, bool) {
	i := slices.IndexFunc(holders, func(h Holder) bool {
		return h.Proto == m.Proto && h.Ports.Contains(m.Machine) && Bound(h.Address).Overlaps(Bound(m.Address)) &&
			(h.Inner == 0 || h.Inner+(m.Machine-h.Ports.First) != m.Inner)
	})
	if i < 0 {
		return Holder{}, false
	}
	return holders[i], true
}
