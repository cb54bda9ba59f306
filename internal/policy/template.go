package policy

import (
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/live"
)

// IsTemplate reports whether the device stands for any number of machines, whose names fit its own.
func (d *Device) IsTemplate() bool { return strings.Contains(d.Name, "*") }

// IsTemplateName reports whether a template could have the name.
func IsTemplateName(name string) bool {
	return strings.Contains(name, "*") && IsDeviceName(strings.Replace(name, "*", "x", 1))
}

// Fits reports whether a machine's name fits a template's. The star stands for at least one character.
func Fits(name, template string) bool {
	prefix, suffix, wild := strings.Cut(template, "*")
	return wild && IsDeviceName(name) && len(name) >= len(template) && strings.HasPrefix(name, prefix) && strings.HasSuffix(name, suffix)
}

// Match returns the device that a machine of some name is: the one of that name, or else the longest
// template that it fits, and of those the first by name. It is nil if there is none.
func (p *Policy) Match(name string) (best *Device) {
	if d := p.Devices[name]; d != nil {
		return d
	}
	for _, t := range p.Templates {
		if Fits(name, t.Name) && (best == nil || len(t.Name) > len(best.Name)) {
			best = t
		}
	}
	return best
}

// DeviceGroups returns the members of every group of devices, given the addresses that each enrolled
// machine reports. Declared addresses always count, and reported ones within their device's bounds.
func (p *Policy) DeviceGroups(reported map[string]addrset.Set) map[string]addrset.Set {
	addrs := map[*Device][]addrset.Set{}
	for name, set := range reported {
		if d := p.Match(name); d != nil {
			addrs[d] = append(addrs[d], set.Intersect(d.Bounds))
		}
	}
	members := map[string]addrset.Set{}
	for name, g := range p.Groups {
		if g.Spec.Type != live.Devices {
			continue
		}
		var sets []addrset.Set
		for _, d := range p.Devices {
			if Scope(g.Spec.Members).Includes(d) {
				sets = append(append(sets, d.Addresses), addrs[d]...)
			}
		}
		members[name] = addrset.Set{}.Union(sets...)
	}
	return members
}

// groupOf returns the live group of one device's addresses, for a device that does not declare them all.
func (p *parser) groupOf(d *Device) *Group {
	name := "@" + d.Name
	if p.Groups[name] == nil {
		p.Groups[name] = &Group{Named: Named{name, d.Pos, true}, Spec: live.Spec{Type: live.Devices, Members: []string{d.Name}}}
	}
	return p.Groups[name]
}

// readDeviceGroups reads the members of the groups of devices, now that those are known.
func (p *parser) readDeviceGroups() {
	for g, members := range p.deviceGroups {
		g.Spec.Members = sortedSet(p.scope(members))
		for _, d := range Sorted(p.Devices) {
			if g.Spec.Members != nil && Scope(g.Spec.Members).Includes(d) && d.Bounds.IsZero() {
				members.fail("%s is in group %s but has no addresses, so none that it reports would count; give it addresses, or the subnet that they lie in", d.Name, g.Name)
				break
			}
		}
	}
}
