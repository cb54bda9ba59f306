// Package policy turns an operator's text into a typed, valid model, or into errors with positions.
package policy

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/live"
	"sluice/internal/packet"
)

// Policy is a valid policy: every name in it refers to something. Nothing changes it after Parse.
type Policy struct {
	Zones    map[string]*Zone
	Groups   map[string]*Group
	Services map[string]*Service
	Fabrics  map[string]*Fabric
	Modules  map[string]*Module
	Devices  map[string]*Device
	// Templates are the devices that stand for many machines, in name order.
	Templates []*Device
	// Stored are the revision's settings that are not in the text, in the order in which they were made.
	Stored []*Setting

	// The three lists of rules, each in the order in which it is tried.
	Management, Rules, Policies []*Rule

	// Openings are the rules that the workloads come to.
	Openings []*Rule

	NAT   []*NAT
	Tests []*Test

	// DefaultZone is nil if no zone is the default.
	DefaultZone *Zone
	// Unowned is every address outside all zones' subnets.
	Unowned addrset.Set
}

// The reserved zone names.
const (
	FW  = "fw"
	All = "all"
)

// Named is what every definition has.
type Named struct {
	Name string
	Pos  Pos
	// Used reports whether anything else in the policy refers to it.
	Used bool
}

// Zone is a part of the network that rules can name.
type Zone struct {
	Named
	Subnets   []netip.Prefix
	Parent    *Zone
	Connected bool
	// Owned is the addresses whose longest matching subnet is this zone's.
	Owned addrset.Set
}

// Lineage returns the names that cover the zone: its own, then its ancestors'.
func (z *Zone) Lineage() (names []string) {
	for ; z != nil; z = z.Parent {
		names = append(names, z.Name)
	}
	return names
}

// Owner returns the zone with the longest subnet that contains the address, or nil.
func (p *Policy) Owner(a netip.Addr) (owner *Zone) {
	longest := -1
	for _, z := range p.Zones {
		for _, subnet := range z.Subnets {
			if subnet.Contains(a) && subnet.Bits() > longest {
				owner, longest = z, subnet.Bits()
			}
		}
	}
	return owner
}

// Covered returns the zones that a name covers, in name order.
func (p *Policy) Covered(name string) []*Zone {
	return slices.DeleteFunc(Sorted(p.Zones), func(z *Zone) bool {
		return name != All && !slices.Contains(z.Lineage(), name)
	})
}

// Sorted returns a section's definitions in name order.
func Sorted[T any](section map[string]*T) []*T {
	out := make([]*T, 0, len(section))
	for _, name := range slices.Sorted(maps.Keys(section)) {
		out = append(out, section[name])
	}
	return out
}

// Group is a named set of addresses. The one behind a selector's DNS name is named "&" and that name,
// and the one that leads to a device's modules "@" and the device's.
type Group struct {
	Named
	Spec live.Spec
	// Addrs are the members of a static group.
	Addrs addrset.Set
}

// Live reports whether the group's addresses come from outside the policy.
func (g *Group) Live() bool { return g.Spec.Type != live.Static }

// LiveSpecs returns the definitions of the live groups.
func (p *Policy) LiveSpecs() map[string]live.Spec {
	specs := map[string]live.Spec{}
	for name, g := range p.Groups {
		if g.Live() {
			specs[name] = g.Spec
		}
	}
	return specs
}

// GroupMark returns a group's name as a selector writes it.
func GroupMark(name string) string {
	if strings.ContainsAny(name, "&@") {
		return name
	}
	return "+" + name
}

// Service is a named list of protocols and ports.
type Service struct {
	Named
	Members []packet.Service
}

// Fabric is a set of routers that are managed alike.
type Fabric struct {
	Named
	EnforceOnRouters bool
}

// Selector is a zone, FW or All, narrowed by at most one of a group and a range of addresses.
type Selector struct {
	Zone  string
	Group *Group
	Addrs addrset.Set
}

func (s Selector) String() string {
	switch {
	case s.Group != nil:
		return s.Zone + ":" + GroupMark(s.Group.Name)
	case !s.Addrs.IsZero():
		return s.Zone + ":" + s.Addrs.String()
	}
	return s.Zone
}

// End is a condition on one end of a flow: one of Any matches it and none of Not does.
type End struct{ Any, Not []Selector }

// Anywhere matches every end that is in some zone.
var Anywhere = End{Any: []Selector{{Zone: All}}}

// Origin is the entry of a policy that a verdict comes from.
type Origin struct {
	Pos
	// Section is the entry's section: management, rules, policies, nat or modules.
	Section string `json:"section"`
	Comment string `json:"comment,omitzero"`
	// What names an entry that its section does not describe well enough.
	What string `json:"-"`
}

// Rule is an entry of management, rules or policies.
type Rule struct {
	Origin
	Action       packet.Action
	Source, Dest End
	Traffic      packet.Traffic
	Devices      Scope
	Priority     int
	Log          bool
	Limit        *packet.Limit
}

// Test states what the policy must do with a set of flows.
type Test struct {
	Pos          Pos
	Source, Dest []Selector
	Traffic      packet.Traffic
	Allow        bool
	Devices      Scope
}
