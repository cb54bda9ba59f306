package api

import (
	"net/netip"
	"strings"

	"sluice/internal/analyze"
	"sluice/internal/module"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

// SettingsChange sets or unsets settings of one module on one device, all in one revision.
type SettingsChange struct {
	Device string `json:"device"`
	Module string `json:"module"`
	// Kind may be left out to unset both kinds.
	Kind policy.SettingKind   `json:"kind,omitempty" enum:"ports,expose"`
	Set  []analyze.Assignment `json:"set,omitempty"`
	// Unset removes the stored settings that References name, or all if there are none.
	Unset      bool     `json:"unset,omitempty"`
	References []string `json:"references,omitempty"`
}

// String writes the change as the settings command takes it.
func (c SettingsChange) String() string {
	words := []string{"set", c.Device, c.Module, string(c.Kind)}
	if c.Unset {
		words[0] = "unset"
	}
	for _, a := range c.Set {
		words = append(words, a.Reference+"="+strings.Join(a.Values, ","))
	}
	return strings.TrimSpace(strings.Join(append(words, c.References...), " "))
}

// Settings are those of the newest revision. One with a place stands in the policy.
type Settings struct {
	Settings []policy.Setting `json:"settings"`
}

// Modules are the workloads of one device.
type Modules struct {
	Device  string   `json:"device"`
	Modules []Module `json:"modules"`
}

// ModuleState says whether all of a module's settings are in force.
type ModuleState string

// The states.
const (
	ModuleOK       ModuleState = "ok"
	ModuleDegraded ModuleState = "degraded"
)

// Module is a workload with its device's settings applied.
type Module struct {
	Name  string      `json:"name"`
	State ModuleState `json:"state"`
	// Publish is the mappings that the machine is to have. A daemon has none.
	Publish  []string              `json:"publish"`
	Ports    []analyze.Exposure    `json:"ports"`
	Settings []policy.Setting      `json:"settings"`
	Unusable []analyze.Degradation `json:"unusable"`
	// Compose is the override file that the agent writes.
	Compose string `json:"compose,omitempty"`
}

// NewModules describes a device's workloads.
func NewModules(d *policy.Device) Modules {
	out := Modules{Device: d.Name}
	for _, w := range policy.Sorted(d.Workloads) {
		m := Module{Name: w.Name, State: ModuleOK, Ports: analyze.Exposures(w), Unusable: analyze.Degradations(w.Settings)}
		if len(w.Containers) > 0 {
			m.Publish, m.Compose = module.Words(w.Published()), module.Override(w.Composed())
		}
		for _, s := range w.Settings {
			m.Settings = append(m.Settings, *s)
		}
		if w.Degraded() {
			m.State = ModuleDegraded
		}
		out.Modules = append(out.Modules, m)
	}
	return out
}

// Mode says whether a device keeps the firewall that it was found with.
type Mode string

// The modes.
const (
	Adopted   Mode = "adopted"
	Enforcing Mode = "enforcing"
)

// ModeOf returns a device's mode, as the policy writes it.
func ModeOf(d *policy.Device) Mode {
	if d.Adopted {
		return Adopted
	}
	return Enforcing
}

// Adoption is what enforcing would close on one machine.
type Adoption struct {
	Device string `json:"device"`
	Mode   Mode   `json:"mode"`
	// Reported is false if the machine has not been heard from since the server started, so that nothing is known.
	Reported  bool            `json:"reported"`
	Firewalls []FoundFirewall `json:"found_firewalls"`
	// Counted is every packet that enforcing would have refused, also those too many to tell apart.
	Counted uint64 `json:"would_drop"`
	// Omitted counts the sockets and published ports that the machine's report had no room for.
	Omitted int `json:"omitted,omitempty"`
	analyze.Adoption
}

// Holders returns what has ports of the machine. A runtime's proxy only stands for its mapping.
func (s Survey) Holders() (holders []module.Holder) {
	for _, p := range s.Published {
		if p.Runtime != "" {
			inner := p.To.Port()
			if inner == 0 {
				inner = p.Ports.First
			}
			holders = append(holders, module.Holder{Proto: p.Proto, Address: p.Address, Ports: p.Ports, Program: p.Runtime, Inner: inner})
		}
	}
	for _, l := range s.Listeners {
		if l.Address == netip.IPv6Unspecified() {
			l.Address = netip.Addr{}
		}
		if !l.Proxy {
			holders = append(holders, module.Holder{Proto: l.Proto, Address: l.Address, Ports: packet.One(l.Port), Program: l.Program})
		}
	}
	return holders
}
