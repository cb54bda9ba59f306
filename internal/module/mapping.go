// Package module describes the ports of workloads: mappings, references to them, and what a device's
// settings make of them. It knows nothing of zones: who may connect is text to it.
package module

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/docker/go-connections/nat"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// Mapping leads one port of the machine to one port of a container. A daemon's has the same on both sides.
type Mapping struct {
	// Address is the one address of the machine that is bound. The zero value stands for all, of both families.
	Address        netip.Addr
	Machine, Inner uint16
	Proto          packet.Proto
}

// String writes the whole mapping as Docker reads it.
func (m Mapping) String() string { return run{m, 1}.String() }

// MarshalText writes the whole mapping.
func (m Mapping) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads one mapping.
func (m *Mapping) UnmarshalText(text []byte) error {
	all, err := ParsePublish(string(text))
	if err == nil && len(all) != 1 {
		err = fmt.Errorf("%q is several mappings; write one", text)
	}
	if err == nil {
		*m = all[0]
	}
	return err
}

// Service returns what clients ask the machine for.
func (m Mapping) Service() packet.Service {
	return packet.Service{Proto: m.Proto, Ports: packet.One(m.Machine)}
}

// Bound returns the addresses that a socket bound to an address answers on. The zero address stands for all.
func Bound(address netip.Addr) addrset.Set {
	switch {
	case !address.IsValid():
		return addrset.All
	case address.IsUnspecified():
		return packet.FamilyOf(address).Part(addrset.All)
	}
	return addrset.OfAddrs(address)
}

// Collides reports whether both mappings need the same socket of the machine.
func (m Mapping) Collides(o Mapping) bool {
	return m.Proto == o.Proto && m.Machine == o.Machine && Bound(m.Address).Overlaps(Bound(o.Address))
}

// Follows reports whether the mapping continues a range that ends with another.
func (m Mapping) Follows(o Mapping) bool {
	o.Machine, o.Inner = o.Machine+1, o.Inner+1
	return m == o
}

// ParsePublish reads Docker's port syntax, with a lone port as the same on both sides. A range gives a mapping for each port.
func ParsePublish(text string) ([]Mapping, error) {
	if !strings.Contains(text, ":") {
		ports, _, _ := strings.Cut(text, "/")
		return parseDocker(text, ports+":"+text)
	}
	return parseDocker(text, text)
}

// ParseComposed reads the syntax as Compose means it, where a lone port leaves the machine's side to the runtime.
func ParseComposed(text string) ([]Mapping, error) { return parseDocker(text, text) }

func parseDocker(typed, spec string) (mappings []Mapping, err error) {
	if strings.Contains(typed, "$") {
		return nil, fmt.Errorf("%q depends on a variable, which may differ on each machine; write the number, and move it on single devices with ports", typed)
	}
	pairs, err := nat.ParsePortSpec(spec)
	if err != nil {
		return nil, fmt.Errorf(`%q is not a port mapping (%s); write one like "3000:3000", "127.0.0.1:8080:80", "53:53/udp" or "8000-8002:80-82"`, typed, strings.ReplaceAll(err.Error(), "; ", ", "))
	}
	for _, pair := range pairs {
		m := Mapping{Inner: uint16(pair.Port.Int())}
		if m.Machine, err = packet.ParsePort(pair.Binding.HostPort); err != nil || m.Machine == 0 {
			return nil, fmt.Errorf(`%q leaves the machine's port for the runtime to pick, so no opening can be made for it; name one, like "%d:%d"`, typed, max(m.Inner, 1), max(m.Inner, 1))
		}
		if m.Inner == 0 {
			return nil, fmt.Errorf("%q leads to port 0; name the container's port", typed)
		}
		if pair.Binding.HostIP != "" {
			m.Address, err = addrset.ParseAddr(pair.Binding.HostIP)
		}
		if err = errors.Join(err, m.Proto.UnmarshalText([]byte(pair.Port.Proto()))); err != nil {
			return nil, err
		}
		mappings = append(mappings, m)
	}
	return mappings, nil
}

// run is some mappings whose ports follow one another on both sides.
type run struct {
	Mapping
	length int
}

func (r run) String() string {
	side := func(first uint16) string {
		return packet.Range{First: first, Last: first + uint16(r.length-1)}.String()
	}
	text := side(r.Machine) + ":" + side(r.Inner) + "/" + r.Proto.String()
	switch {
	case r.Address.Is6():
		return "[" + r.Address.String() + "]:" + text
	case r.Address.Is4():
		return r.Address.String() + ":" + text
	}
	return text
}

// Words writes mappings in order, with those that follow one another as a range.
func Words(mappings []Mapping) []string {
	var runs []run
	for i, m := range mappings {
		if i > 0 && m.Follows(mappings[i-1]) {
			runs[len(runs)-1].length++
		} else {
			runs = append(runs, run{m, 1})
		}
	}
	words := make([]string, len(runs))
	for i, r := range runs {
		words[i] = r.String()
	}
	return words
}

// Container is a service of a Compose project, and what it publishes.
type Container struct {
	Name    string    `json:"name"`
	Publish []Mapping `json:"publish"`
}

// Override returns a Compose file that replaces the containers' ports. Without the tag, Compose would
// add them to those of the project's own file.
func Override(containers []Container) string {
	var out strings.Builder
	out.WriteString("# Written by Sluice: edits are lost. It needs Compose 2.24.4 or later.\nservices:\n")
	for _, c := range containers {
		out.WriteString("  " + strconv.Quote(c.Name) + ":\n    ports: !override")
		if len(c.Publish) == 0 {
			out.WriteString(" []")
		}
		out.WriteString("\n")
		for _, mapping := range Words(c.Publish) {
			out.WriteString("      - " + strconv.Quote(mapping) + "\n")
		}
	}
	return out.String()
}
