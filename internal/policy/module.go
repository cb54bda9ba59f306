package policy

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/module"
)

// Module is a workload as the policy declares it.
type Module struct {
	Named
	// Containers is empty for a daemon, whose mappings are the ports that it listens on.
	Containers []module.Container
	Mappings   module.Mappings
	listens    map[module.Mapping][]Grant
}

// Grant is an entry that lets some sources reach a port.
type Grant struct {
	*Origin
	Sources []Selector
}

// Workload is a module on one device, with that device's settings applied.
type Workload struct {
	*Module
	Device *Device
	// At is where the device names the module.
	At Pos
	// Ports has one entry for each of the module's mappings.
	Ports []Port
	// Settings are those in force, and those that cannot be. The module is degraded if there are any of the latter.
	Settings []*Setting
}

// Port is one mapping on one device.
type Port struct {
	Declared, Effective module.Mapping
	// Withheld says that the mapping's move is unusable. It is then published nowhere, since the
	// declared port is the one that the operator moved it away from.
	Withheld bool
	Grants   []Grant
	// Move is the setting that moves it, if one does.
	Move *Setting
}

// Sources returns who may reach the port, as the policy writes them.
func (p Port) Sources() (sources []string) {
	for _, g := range p.Grants {
		for _, s := range g.Sources {
			if !slices.Contains(sources, s.String()) {
				sources = append(sources, s.String())
			}
		}
	}
	return sources
}

// Degraded reports whether one of the workload's settings is unusable.
func (w *Workload) Degraded() bool { return slices.ContainsFunc(w.Settings, (*Setting).Unusable) }

// Published returns the mappings that the machine is to have.
func (w *Workload) Published() (mappings []module.Mapping) {
	for _, p := range w.Ports {
		if !p.Withheld {
			mappings = append(mappings, p.Effective)
		}
	}
	return mappings
}

// Composed returns the containers with the mappings that they have on this device.
func (w *Workload) Composed() (containers []module.Container) {
	ports := w.Ports // They are in the containers' order.
	for _, c := range w.Containers {
		composed := module.Container{Name: c.Name, Publish: (&Workload{Ports: ports[:len(c.Publish)]}).Published()}
		containers, ports = append(containers, composed), ports[len(c.Publish):]
	}
	return containers
}

// Guarded returns the machine ports that are closed to all but the workload's grants. Besides its
// own, those are the ones that a container may not have left yet.
func (w *Workload) Guarded() (mappings []module.Mapping) {
	for _, p := range w.Ports {
		if mappings = append(mappings, p.Declared); p.Effective != p.Declared {
			mappings = append(mappings, p.Effective)
		}
	}
	for _, s := range w.Settings {
		if s.Unusable() && s.Kind == Ports {
			mappings = append(mappings, s.moved())
		}
	}
	return slices.DeleteFunc(mappings, func(m module.Mapping) bool { return m.Address.IsLoopback() })
}

// SettingKind says what a setting changes.
type SettingKind string

// The kinds of setting.
const (
	Ports  SettingKind = "ports"
	Expose SettingKind = "expose"
)

// ParseSettingKind reads a kind's name.
func ParseSettingKind(text string) (SettingKind, error) { return oneOf("setting", Ports, Expose)(text) }

// Nobody is the value of an expose setting that closes a port.
const Nobody = "none"

// SettingKey is what a setting is about. A later setting replaces one with the same key.
type SettingKey struct {
	Device string      `json:"device"`
	Module string      `json:"module"`
	Kind   SettingKind `json:"kind" enum:"ports,expose"`
	// Mapping is as the module declares it.
	Mapping module.Mapping `json:"mapping"`
}

// Setting changes one mapping on one device.
type Setting struct {
	SettingKey
	// Port is where ports moves the mapping to, and Sources whom expose lets in.
	Port    uint16   `json:"port,omitempty"`
	Sources []string `json:"sources,omitempty"`
	// Problem says why the setting is unusable. Only a stored one can be.
	Problem string `json:"problem,omitempty"`
	// Pos is its place in the policy, or nil for a stored setting.
	Pos *Pos `json:"place,omitempty"`
}

// Unusable reports whether the setting is not in force.
func (s *Setting) Unusable() bool { return s.Problem != "" }

func (s *Setting) moved() module.Mapping {
	m := s.Mapping
	m.Machine = s.Port
	return m
}

// Value returns the right-hand side as the settings command takes it.
func (s *Setting) Value() string {
	switch {
	case s.Kind == Ports:
		return strconv.Itoa(int(s.Port))
	case len(s.Sources) == 0:
		return Nobody
	}
	return strings.Join(s.Sources, ",")
}

func (s *Setting) String() string {
	return fmt.Sprintf("the setting %s %s=%s of module %s on %s", s.Kind, s.Mapping, s.Value(), s.Module, s.Device)
}

// Unset returns the command that removes a stored setting.
func (k SettingKey) Unset() string {
	words := []string{k.Device, k.Module, string(k.Kind), k.Mapping.String()}
	for i, word := range words {
		if strings.ContainsAny(word, "*[") {
			words[i] = "'" + word + "'"
		}
	}
	return "sluice settings unset " + strings.Join(words, " ")
}

// Stored is the part of a revision that is not in the policy's text.
type Stored struct {
	// Settings are in the order in which they were made. Of two that collide, the later is unusable.
	Settings []Setting `json:"settings,omitempty"`
	// Had is what the modules that have settings had open in the revision before. A degraded one gains nothing over that.
	Had []Opened `json:"had,omitempty"`
}

// Opened is who could reach one mapping of one device, and at which port.
type Opened struct {
	Device  string         `json:"device"`
	Module  string         `json:"module"`
	Mapping module.Mapping `json:"mapping"`
	Port    uint16         `json:"port"`
	Sources []string       `json:"sources"`
}

// Opened returns what is open of the workloads that some settings are about.
func (p *Policy) Opened(settings []Setting) (opened []Opened) {
	seen := map[*Workload]bool{nil: true}
	for _, s := range settings {
		if w := p.workload(s.Device, s.Module); !seen[w] {
			seen[w] = true
			for _, port := range w.Ports {
				if sources := port.Sources(); sources != nil {
					opened = append(opened, Opened{s.Device, s.Module, port.Declared, port.Effective.Machine, sources})
				}
			}
		}
	}
	return opened
}

func (p *Policy) workload(device, name string) *Workload {
	if d := p.Devices[device]; d != nil {
		return d.Workloads[name]
	}
	return nil
}

// Workload finds a module on a device.
func (p *Policy) Workload(device, name string) (*Workload, error) {
	d, err := p.Device(device)
	if err != nil {
		return nil, err
	}
	if w := d.Workloads[name]; w != nil {
		return w, nil
	}
	if p.Modules[name] != nil {
		return nil, fmt.Errorf("%s does not run module %s; add it to the device's modules in the policy", device, name)
	}
	return nil, Unknown("module", name, slices.Collect(maps.Keys(p.Modules)))
}

// Assign returns the settings that "reference=value" stands for. Only a port's value is checked here.
func (w *Workload) Assign(kind SettingKind, reference string, values []string) ([]Setting, error) {
	mappings, err := w.Mappings.Resolve(reference)
	if err != nil {
		return nil, err
	}
	var ports []uint16
	switch {
	case kind == Ports && len(w.Containers) == 0:
		return nil, module.ErrDaemon
	case kind == Ports:
		if ports, err = module.ParseTarget(strings.Join(values, ","), mappings); err != nil {
			return nil, err
		}
	case len(values) == 1 && strings.EqualFold(values[0], Nobody):
		values = nil
	case len(values) == 0:
		return nil, fmt.Errorf("nobody is named; name a zone, or write %s to close the port", Nobody)
	}
	settings := make([]Setting, len(mappings))
	for i, m := range mappings {
		if settings[i].SettingKey = (SettingKey{w.Device.Name, w.Name, kind, m}); kind == Ports {
			settings[i].Port = ports[i]
		} else {
			settings[i].Sources = values
		}
	}
	return settings, nil
}

// Select returns the mappings of those of a workload's stored settings that references name, or of all
// if there are no references. The module need not have the mappings any more.
func (p *Policy) Select(device, name string, stored []Setting, references []string) (selected []module.Mapping, err error) {
	var set module.Mappings
	for _, s := range stored {
		if !slices.Contains(set, s.Mapping) {
			set = append(set, s.Mapping)
		}
	}
	if set == nil {
		w, err := p.Workload(device, name)
		if err != nil {
			return nil, err
		}
		if i := slices.IndexFunc(w.Settings, func(s *Setting) bool { return s.Pos != nil }); i >= 0 {
			return nil, fmt.Errorf("module %s on %s has no such stored setting; those in the policy, as at %s, are changed there", name, device, w.Settings[i].Pos)
		}
		return nil, fmt.Errorf(`module %s on %s has no such stored setting; see "sluice settings list"`, name, device)
	}
	for _, reference := range references {
		found, err := set.Resolve(reference)
		if err != nil {
			return nil, fmt.Errorf("%s names no single stored setting of module %s on %s; name one of %s", reference, name, device, strings.Join(module.Words(set), ", "))
		}
		selected = append(selected, found...)
	}
	if references == nil {
		return set, nil
	}
	return selected, nil
}
