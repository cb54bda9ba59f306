package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/live"
	"sluice/internal/packet"
)

// Class is the kind of a device.
type Class string

// The classes.
const (
	Firewall Class = "firewall"
	Router   Class = "router"
	Host     Class = "host"
)

// Device is one machine.
type Device struct {
	Named
	Class  Class
	Fabric *Fabric
	Labels map[string]string
	// Addresses are those that the machine is declared to have. Bounds also has the ranges that others may lie in.
	Addresses, Bounds addrset.Set
	// Links has the patterns of bindings and transit, most specific first.
	Links      []*Link
	Interfaces []Interface
	// Resolvers, if any, are where the device looks up the names of DNS groups for itself.
	Resolvers live.Resolvers
	// Forwarding says to turn the kernel's forwarding on.
	Forwarding bool
	// Adopted says that the device keeps the firewall it was found with.
	Adopted bool
	// Bridges are the patterns of the interfaces that lead to containers, unless a link's is more specific.
	Bridges   []packet.Pattern
	Workloads map[string]*Workload
	// Ephemeral is how long a template's machine may be silent before it retires. Zero is for ever.
	Ephemeral time.Duration
}

// IsBridge reports whether an interface leads to containers.
func (d *Device) IsBridge(name string) bool {
	link := d.Link(name)
	return slices.ContainsFunc(d.Bridges, func(bridge packet.Pattern) bool {
		return bridge.Matches(name) && (!slices.Contains(d.Links, link) || packet.BySpecificity(bridge, link.Pattern) < 0)
	})
}

// Link is what lies behind the interfaces that a pattern wins.
type Link struct {
	Pattern packet.Pattern
	Zones   []*Zone // In name order.
	Transit bool
}

// Interface holds the options of the interfaces that match a pattern.
type Interface struct {
	Pattern packet.Pattern
	Allow   []packet.Allowance
	// MSS caps the segment size that TCP connections agree on. PathMSS takes the cap from the route.
	MSS     uint16
	PathMSS bool
}

// Link returns what lies behind an interface. For one that the device does not know, that is nothing.
func (d *Device) Link(name string) *Link {
	for _, link := range d.Links {
		if link.Pattern.Matches(name) {
			return link
		}
	}
	return &Link{Pattern: packet.Pattern(name)}
}

// Binds reports whether the zone itself is bound to an interface.
func (d *Device) Binds(z *Zone) bool {
	return slices.ContainsFunc(d.Links, func(l *Link) bool { return slices.Contains(l.Zones, z) })
}

// Anchor returns the zone if it is bound, else its nearest bound ancestor, else nil.
func (d *Device) Anchor(z *Zone) *Zone {
	for z != nil && !d.Binds(z) {
		z = z.Parent
	}
	return z
}

// Home returns the links on which a zone belongs: where it is anchored, or else the transit ones.
func (d *Device) Home(z *Zone) []*Link {
	anchor := d.Anchor(z)
	return slices.DeleteFunc(slices.Clone(d.Links), func(l *Link) bool {
		if anchor == nil {
			return !l.Transit
		}
		return !slices.Contains(l.Zones, anchor)
	})
}

// CatchAll returns the link's one zone that has no subnets or is connected, or nil.
func (l *Link) CatchAll() *Zone {
	for _, z := range l.Zones {
		if z.catchesAll() {
			return z
		}
	}
	return nil
}

func (z *Zone) catchesAll() bool { return len(z.Subnets) == 0 || z.Connected }

// Forwards reports whether the device passes traffic between other machines at all.
func (d *Device) Forwards() bool { return d.Class != Host || d.Forwarding }

// FiltersForwarded reports whether rules decide what the device forwards.
func (d *Device) FiltersForwarded() bool {
	if d.Class == Router {
		return d.Fabric != nil && d.Fabric.EnforceOnRouters
	}
	return d.Forwards()
}

// MayBeIn reports whether the device's own end can be in a zone, besides FW. Only a host's can: in
// those that own its addresses, or in any if it declares none.
func (d *Device) MayBeIn(z *Zone) bool {
	return d.Class == Host && (d.Bounds.IsZero() || z.Owned.Overlaps(d.Bounds))
}

// Scope picks devices by name or by "label=value". Nil picks them all.
type Scope []string

// Includes reports whether the scope picks a device.
func (s Scope) Includes(d *Device) bool {
	return s == nil || slices.ContainsFunc(s, func(pick string) bool {
		if label, value, ok := strings.Cut(pick, "="); ok {
			return d.Labels[label] == value
		}
		return pick == d.Name
	})
}

// Device finds a device by name. Its error suggests the name that was probably meant.
func (p *Policy) Device(name string) (*Device, error) {
	if d, ok := p.Devices[name]; ok {
		return d, nil
	}
	if t := p.Match(name); t != nil {
		return nil, fmt.Errorf("the policy has no device %s of its own, and treats all machines of the template %s alike; name the template", name, t.Name)
	}
	return nil, Unknown("device", name, slices.Collect(maps.Keys(p.Devices)))
}
