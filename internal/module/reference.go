package module

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"sluice/internal/packet"
)

// Mappings is all that one module publishes or listens on.
type Mappings []Mapping

// Resolve returns the mappings that a port reference names: by either side's number or as a whole,
// and for TCP unless it says otherwise. Each port of the reference must fit exactly one.
func (all Mappings) Resolve(reference string) (found []Mapping, err error) {
	asked, err := ParsePublish(reference)
	if err != nil {
		return nil, fmt.Errorf("%q is not a port reference; %s", reference, all.candidates("name one of"))
	}
	byPort := map[uint16]Mappings{}
	for _, m := range all {
		if byPort[m.Machine] = append(byPort[m.Machine], m); m.Inner != m.Machine {
			byPort[m.Inner] = append(byPort[m.Inner], m)
		}
	}
	whole := strings.Contains(reference, ":")
	for _, a := range asked {
		fits := slices.DeleteFunc(slices.Clone(byPort[a.Machine]), func(m Mapping) bool {
			return m.Proto != a.Proto || whole && (m.Machine != a.Machine || m.Inner != a.Inner || a.Address.IsValid() && a.Address != m.Address)
		})
		name := a.Service().String()
		if whole {
			name = a.String()
		}
		switch len(fits) {
		case 0:
			return nil, fmt.Errorf("%s fits no mapping of the module; %s", name, all.candidates("name one of"))
		case 1:
			found = append(found, fits[0])
		default:
			return nil, fmt.Errorf("%s fits %d mappings of the module; %s", name, len(fits), fits.candidates("write one of them whole:"))
		}
	}
	return found, nil
}

func (all Mappings) candidates(lead string) string {
	if len(all) == 0 {
		return "publish a port first"
	}
	return lead + " " + strings.Join(Words(all), ", ")
}

// ParseTarget reads the machine ports that some mappings move to: one for each, with or without their protocol.
func ParseTarget(text string, moved []Mapping) ([]uint16, error) {
	number, proto, hasProto := strings.Cut(text, "/")
	ports, err := packet.ParsePorts(number)
	switch count := int(ports.Last-ports.First) + 1; {
	case err != nil || ports.First == 0:
		return nil, fmt.Errorf("%q is not a port to move to; write a number from 1 to 65535", text)
	case hasProto && !strings.EqualFold(proto, moved[0].Proto.String()):
		return nil, fmt.Errorf("a move keeps the protocol, which is %s; write %s alone", moved[0].Proto, number)
	case count != len(moved):
		return nil, fmt.Errorf("%d ports cannot take the place of %d; move one port to one port, or a range to one as long", count, len(moved))
	}
	targets := make([]uint16, len(moved))
	for i := range targets {
		targets[i] = ports.First + uint16(i)
	}
	return targets, nil
}

// ErrDaemon refuses to move a port that no runtime maps.
var ErrDaemon = errors.New("the module has no containers, so Sluice cannot move its ports; change the daemon's own configuration and the module's listens")

// Services returns what clients ask for to reach some mappings, with neighbouring ports joined.
func Services(mappings []Mapping) (services []packet.Service) {
	for _, proto := range []packet.Proto{packet.TCP, packet.UDP, packet.SCTP} {
		var ports packet.Ranges
		for _, m := range mappings {
			if m.Proto == proto {
				ports = append(ports, packet.One(m.Machine))
			}
		}
		for _, r := range ports.Merged() {
			services = append(services, packet.Service{Proto: proto, Ports: r})
		}
	}
	return services
}

// ByAddress groups mappings by the address that they are bound to.
func ByAddress(mappings []Mapping) (groups [][]Mapping) {
	for _, m := range mappings {
		i := slices.IndexFunc(groups, func(group []Mapping) bool { return group[0].Address == m.Address })
		if i < 0 {
			i, groups = len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], m)
	}
	return groups
}

// Boxes returns the flows for the machine ports of some mappings, whoever sends them.
func Boxes(mappings []Mapping) (boxes []packet.Box) {
	for _, group := range ByAddress(mappings) {
		for _, f := range packet.Families {
			for _, box := range (packet.Traffic{Services: Services(group)}).Boxes(f) {
				if box.Dst = f.Part(Bound(group[0].Address)); !box.Dst.IsZero() {
					boxes = append(boxes, box)
				}
			}
		}
	}
	return boxes
}

// Sockets finds the mappings that need the same socket of one machine.
type Sockets[Owner any] map[packet.Service][]Claim[Owner]

// Claim is a mapping and whose it is.
type Claim[Owner any] struct {
	Mapping
	Owner Owner
}

// Take records a mapping, unless it collides with an earlier one, which it then returns.
func (s Sockets[Owner]) Take(m Mapping, owner Owner) (earlier Claim[Owner], taken bool) {
	for _, c := range s[m.Service()] {
		if c.Collides(m) {
			return c, true
		}
	}
	s[m.Service()] = append(s[m.Service()], Claim[Owner]{m, owner})
	return earlier, false
}
