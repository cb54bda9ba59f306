package program

import (
	"net/netip"
	"reflect"
	"regexp"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/module"
	"sluice/internal/packet"
)

// Workloads is what a program asks of the machine outside Sluice's own table.
type Workloads struct {
	// Modules are those that have containers, in name order.
	Modules []Module `json:"modules,omitzero"`
	// Openings are for the firewalls that were found on the machine.
	Openings []Opening `json:"openings,omitzero"`
	// Held says that a rollout is keeping some openings back.
	Held bool `json:"held,omitzero"`
}

// Module is the mappings that a module's containers must have on this machine.
type Module struct {
	Name       string             `json:"name"`
	Containers []module.Container `json:"containers,omitzero"`
	Degraded   bool               `json:"-"`
}

// Opening lets clients through a found firewall, to the machine ports that they ask for.
// It may cover more sources than the filter, which has the last word.
type Opening struct {
	Module string       `json:"module"`
	Proto  packet.Proto `json:"protocol"`
	Ports  packet.Range `json:"ports"`
	// Address is the one address of the machine that is opened. The zero value stands for all.
	Address netip.Addr `json:"address,omitzero"`
	// Sources is never empty, and has only Address's family if that is set.
	Sources addrset.Set `json:"sources"`
	// Published says that a container is behind the ports, and not a daemon.
	Published bool `json:"published,omitzero"`
}

// Equal reports whether two openings are the same.
func (o Opening) Equal(other Opening) bool { return reflect.DeepEqual(o, other) }

// Boxes returns the flows that the opening admits.
func (o Opening) Boxes() (boxes []packet.Box) {
	for _, f := range packet.Families {
		if sources := f.Part(o.Sources); !sources.IsZero() {
			boxes = append(boxes, packet.Box{
				Family: f, Protos: packet.Ranges{packet.One(uint16(o.Proto))}, DstPorts: packet.Ranges{o.Ports},
				Src: sources, Dst: f.Part(module.Bound(o.Address)),
			})
		}
	}
	return boxes
}

// Within returns the parts of the opening that others admit too.
func (o Opening) Within(others []Opening) (parts []Opening) {
	for _, other := range others {
		part := o
		part.Ports = packet.Range{First: max(o.Ports.First, other.Ports.First), Last: min(o.Ports.Last, other.Ports.Last)}
		if part.Sources = o.Sources.Intersect(other.Sources); other.Address.IsValid() {
			part.Address = other.Address
		}
		if o.Proto == other.Proto && part.Ports.First <= part.Ports.Last && !part.Sources.IsZero() && (!o.Address.IsValid() || o.Address == part.Address) {
			parts = append(parts, part)
		}
	}
	return parts
}

// IsZero reports whether nothing is asked.
func (w Workloads) IsZero() bool { return len(w.Modules)+len(w.Openings) == 0 && !w.Held }

// shape leaves out the sources, which may be the members of a static group.
func (w Workloads) shape() Workloads {
	w.Openings = slices.Clone(w.Openings)
	for i := range w.Openings {
		w.Openings[i].Sources = addrset.Set{}
	}
	return w
}

// Names of modules and containers become file names, tags and arguments on the machine. An agent
// checks them for itself, whatever its server has checked.
var workloadName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,252}$`)

func (w Workloads) complete() bool {
	for _, m := range w.Modules {
		if !workloadName.MatchString(m.Name) || slices.ContainsFunc(m.Containers, func(c module.Container) bool { return !workloadName.MatchString(c.Name) }) {
			return false
		}
	}
	return !slices.ContainsFunc(w.Openings, func(o Opening) bool {
		return !workloadName.MatchString(o.Module) || !o.Proto.HasPorts() || o.Sources.IsZero() || o.Address.Zone() != ""
	})
}

// Bridge is the interfaces that lead to containers: those that match a pattern and none of its exceptions.
type Bridge struct {
	Pattern packet.Pattern   `json:"pattern"`
	Except  []packet.Pattern `json:"except,omitzero"`
}

// IsBridge reports whether an interface leads to containers.
func (b Builtins) IsBridge(iface string) bool {
	matches := func(p packet.Pattern) bool { return p.Matches(iface) }
	return slices.ContainsFunc(b.Bridges, func(bridge Bridge) bool {
		return matches(bridge.Pattern) && !slices.ContainsFunc(bridge.Except, matches)
	})
}
