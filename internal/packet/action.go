package packet

import (
	"fmt"
	"net/netip"
	"time"
)

// Verb says what becomes of a flow.
type Verb string

// The verbs. In a translation table, Accept means "leave as it is".
const (
	Accept     Verb = "accept"
	Drop       Verb = "drop"
	Reject     Verb = "reject"
	DNAT       Verb = "dnat"       // The destination becomes To, and the port Port if set.
	Redirect   Verb = "redirect"   // The destination becomes the device, and the port Port.
	SNAT       Verb = "snat"       // The source becomes To.
	Masquerade Verb = "masquerade" // The source becomes the address of the outgoing interface.
)

// Action is a verb with its operands. Two flows have the same translation if their actions are equal.
type Action struct {
	Verb Verb `json:"verb"`
	// To replaces as many leading bits of the address as it has: all of them, except in a netmap.
	To   netip.Prefix `json:"to,omitzero"`
	Port uint16       `json:"port,omitzero"`
}

// Pass and Deny are the plain actions.
var (
	Pass = Action{Verb: Accept}
	Deny = Action{Verb: Drop}
)

// Refuses reports whether the action stops a flow.
func (a Action) Refuses() bool { return a.Verb == Drop || a.Verb == Reject }

// Rewrite returns the translated header. own is the address that Redirect and Masquerade use.
// The kernel may also change the source port, to keep connections apart.
func (a Action) Rewrite(h Header, own netip.Addr) Header {
	switch a.Verb {
	case DNAT:
		h.Dst = Graft(a.To, h.Dst)
	case Redirect:
		h.Dst = own
	case SNAT:
		h.Src = Graft(a.To, h.Src)
	case Masquerade:
		h.Src = own
	case Accept, Drop, Reject:
	}
	if a.Port != 0 {
		h.DstPort = a.Port
	}
	return h
}

// Graft returns addr with its leading bits replaced by the prefix.
func Graft(prefix netip.Prefix, addr netip.Addr) netip.Addr {
	out, low := prefix.Addr().AsSlice(), addr.AsSlice()
	for i := range out {
		kept := min(max(prefix.Bits()-8*i, 0), 8)
		out[i] |= low[i] & (0xff >> kept)
	}
	grafted, _ := netip.AddrFromSlice(out)
	return grafted
}

func (a Action) String() string {
	switch {
	case a.Verb == Redirect:
		return fmt.Sprintf("redirect to port %d", a.Port)
	case a.Port != 0:
		return fmt.Sprintf("%s to %s", a.Verb, netip.AddrPortFrom(a.To.Addr(), a.Port))
	case a.To.IsSingleIP():
		return fmt.Sprintf("%s to %s", a.Verb, a.To.Addr())
	case a.To.IsValid():
		return fmt.Sprintf("%s to %s", a.Verb, a.To)
	}
	return string(a.Verb)
}

// Limit bounds how fast an accepting rule admits new connections. The excess is dropped.
type Limit struct {
	Count     uint32        `json:"count"`
	Period    time.Duration `json:"period"`
	Burst     uint32        `json:"burst"`
	PerSource bool          `json:"per_source,omitzero"`
}

// Periods names the units that a rate can have.
var Periods = map[time.Duration]string{time.Second: "second", time.Minute: "minute", time.Hour: "hour", 24 * time.Hour: "day"}

func (l Limit) String() string {
	text := fmt.Sprintf("%d/%s, burst %d", l.Count, Periods[l.Period], l.Burst)
	if l.PerSource {
		text += ", per source"
	}
	return text
}
