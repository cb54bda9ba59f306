package importer

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"sluice/internal/packet"
)

// End is a condition on one end of a flow.
type End struct {
	Where
	// Names, if there are any, narrow the end to the addresses of these DNS names.
	Names []string
}

// Services is a set of protocols and ports. Nil is all of them.
type Services []packet.Service

// Flows is the flows that meet four conditions.
type Flows struct {
	Source, Dest End
	Services     Services
	// SrcPorts is nil for any. If it is not, all the services have ports.
	SrcPorts packet.Ranges
	// ServiceName is what the original calls the services, if anything.
	ServiceName string
}

// Between returns all flows from some ends to others.
func Between(source, dest Where) Flows {
	return Flows{Source: End{Where: source}, Dest: End{Where: dest}}
}

// Ports returns some ports or ICMP types of a protocol, or all of it if they are nil.
func Ports(proto packet.Proto, ports packet.Ranges) Services {
	if ports == nil {
		return Services{{Proto: proto, Ports: packet.AnyPort}}
	}
	out := Services{}
	for _, r := range ports {
		out = append(out, packet.Service{Proto: proto, Ports: r})
	}
	return out
}

func overlap(a, b packet.Range) (packet.Range, bool) {
	r := packet.Range{First: max(a.First, b.First), Last: min(a.Last, b.Last)}
	return r, r.First <= r.Last
}

// Intersect returns the services in both sets.
func (s Services) Intersect(o Services) Services {
	if s == nil {
		return o
	}
	if o == nil {
		return s
	}
	out := Services{}
	for _, a := range s {
		for _, b := range o {
			if r, ok := overlap(a.Ports, b.Ports); ok && a.Proto == b.Proto {
				out = append(out, packet.Service{Proto: a.Proto, Ports: r})
			}
		}
	}
	return out
}

// Complement returns all other services.
func (s Services) Complement() Services {
	out := Services{}
	if s == nil {
		return out
	}
	ports := map[packet.Proto]packet.Ranges{}
	for _, service := range s {
		ports[service.Proto] = append(ports[service.Proto], service.Ports)
	}
	for n := range math.MaxUint8 + 1 {
		proto := packet.Proto(n)
		if ports[proto] == nil {
			out = append(out, Ports(proto, nil)...)
		} else if rest := ports[proto].Merged().Complement(proto); rest != nil {
			out = append(out, Ports(proto, rest)...)
		}
	}
	return out
}

// Within reports whether the services have no ports outside a range. A translation to that range then keeps their ports.
func (s Services) Within(ports packet.Range) bool {
	return s != nil && !slices.ContainsFunc(s, func(one packet.Service) bool {
		return !one.Proto.HasPorts() || !ports.Contains(one.Ports.First) || !ports.Contains(one.Ports.Last)
	})
}

// OtherPorts returns the ports that some leave out, which may be none but is never nil.
func OtherPorts(proto packet.Proto, ports packet.Ranges) packet.Ranges {
	return append(packet.Ranges{}, ports.Merged().Complement(proto)...)
}

func intersectPorts(a, b packet.Ranges) packet.Ranges {
	if a == nil {
		return b
	}
	out := packet.Ranges{}
	for _, s := range Ports(packet.TCP, a).Intersect(Ports(packet.TCP, b)) {
		out = append(out, s.Ports)
	}
	return out
}

// IsEmpty reports whether no flow meets the conditions.
func (f Flows) IsEmpty() bool {
	return f.Services != nil && len(f.Services) == 0 || f.SrcPorts != nil && len(f.SrcPorts) == 0 || f.Source.IsEmpty() || f.Dest.IsEmpty()
}

// Named reports whether an end depends on DNS names.
func (f Flows) Named() bool { return f.Source.Names != nil || f.Dest.Names != nil }

// Intersect returns the flows in both sets. At each end, only one of them may have names.
func (f Flows) Intersect(o Flows) Flows {
	both := func(a, b End) End { return End{a.Intersect(b.Where), slices.Concat(a.Names, b.Names)} }
	out := Flows{both(f.Source, o.Source), both(f.Dest, o.Dest), f.Services.Intersect(o.Services), intersectPorts(f.SrcPorts, o.SrcPorts), ""}
	if slices.Equal(out.Services, f.Services) || slices.Equal(out.Services, o.Services) && f.Services == nil {
		out.ServiceName = cmp.Or(f.ServiceName, o.ServiceName)
	}
	return out
}

// Overlaps reports whether the sets may share a flow.
func (f Flows) Overlaps(o Flows) bool {
	services, ports := f.Services.Intersect(o.Services), intersectPorts(f.SrcPorts, o.SrcPorts)
	return (services == nil || len(services) > 0) && (ports == nil || len(ports) > 0) && f.Source.Overlaps(o.Source.Where) && f.Dest.Overlaps(o.Dest.Where)
}

// Covers reports whether every flow of o is sure to be in the set.
func (f Flows) Covers(o Flows) bool { return !f.Named() && f.Overlaps(o) && len(o.Minus(f)) == 0 }

// Minus returns the flows that are not in o, which has no names, as sets that share none.
func (f Flows) Minus(o Flows) []Flows {
	if !f.Overlaps(o) {
		return []Flows{f}
	}
	otherSource := f
	otherSource.Source.Where, f.Source.Where = f.Source.Minus(o.Source.Where), f.Source.Intersect(o.Source.Where)
	otherDest := f
	otherDest.Dest.Where, f.Dest.Where = f.Dest.Minus(o.Dest.Where), f.Dest.Intersect(o.Dest.Where)
	f.ServiceName = ""
	otherService := f
	otherService.Services, f.Services = f.Services.Intersect(o.Services.Complement()), f.Services.Intersect(o.Services)
	f.SrcPorts = intersectPorts(f.SrcPorts, OtherPorts(packet.TCP, o.SrcPorts))
	return slices.DeleteFunc([]Flows{otherSource, otherDest, otherService, f}, Flows.IsEmpty)
}

// MaxPieces bounds the entries that exceptions may cut one entry into.
const MaxPieces = 64

// ErrSplintered says that a set cannot be written in a reasonable number of entries.
var ErrSplintered = errors.New("the exceptions before it cut this entry into too many pieces; write it as rules that accept and refuse in order")

// Except returns the flows that are in none of the exceptions.
func (f Flows) Except(exceptions []Flows) ([]Flows, error) {
	pieces := []Flows{f}
	for _, exception := range exceptions {
		var rest []Flows
		for _, piece := range pieces {
			rest = append(rest, piece.Minus(exception)...)
		}
		if pieces = rest; len(pieces) > MaxPieces {
			return nil, ErrSplintered
		}
	}
	return pieces, nil
}

// Absorb adds o's services to the set, if that gives just the flows of both.
func (f *Flows) Absorb(o Flows) bool {
	same := func(a, b End) bool { return a.Equal(b.Where) && slices.Equal(a.Names, b.Names) }
	if f.Services == nil || o.Services == nil || !slices.Equal(f.SrcPorts, o.SrcPorts) || !same(f.Source, o.Source) || !same(f.Dest, o.Dest) {
		return false
	}
	f.Services = slices.Concat(f.Services, o.Services)
	return true
}
