package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

func (p *parser) readFabrics(parts []node) {
	for _, def := range definitions("fabric", plainName, parts) {
		o := def.value.object("fabric " + def.name).only("enforce_on_routers")
		p.Fabrics[def.name] = &Fabric{Named: def.named(), EnforceOnRouters: value(o.get("enforce_on_routers"), asBool)}
	}
}

func (p *parser) readDevices(parts []node) {
	for _, def := range definitions("device", dottedName, parts) {
		d := &Device{Named: def.named(), Labels: map[string]string{}, Workloads: map[string]*Workload{}}
		p.Devices[d.Name] = d
		o := def.value.object("device " + d.Name)
		o.only("class", "bindings", "transit", "fabric", "labels", "addresses", "mode", "forwarding", "interfaces", "resolver",
			"modules", "container_bridges", "ephemeral")

		d.Class = value(o.need("class", "firewall"), oneOf("class", Firewall, Router, Host))
		d.Fabric = value(o.get("fabric"), func(name string) (*Fabric, error) { return lookUp("fabric", p.Fabrics, name) })
		readAddresses(d, o.get("addresses"))
		d.Forwarding = value(o.get("forwarding"), asBool)
		d.Resolvers = values(o.get("resolver"), ParseResolver)
		d.Adopted = value(o.get("mode"), oneOf("mode", "enforcing", "adopted")) == "adopted"
		if d.Ephemeral = value(o.get("ephemeral"), asDuration); d.Ephemeral != 0 && !d.IsTemplate() {
			o.get("ephemeral").fail("only the machines of a template retire by themselves; remove it, or give the device a name like %s-*", d.Name)
		}
		for _, label := range o.get("labels").entries() {
			if strings.Contains(label.name, "=") {
				label.key.fail("a label's name cannot contain \"=\"; write it as {name: value}")
			}
			d.Labels[label.name] = value(label.value, asText)
		}
		p.readLinks(d, o.get("bindings"), o.get("transit"))
		readBridges(d, o.get("container_bridges"), o.get("transit").present())
		readInterfaces(d, o.get("interfaces"))
		p.readWorkloads(d, o.get("modules"))
	}
	p.Templates = slices.DeleteFunc(Sorted(p.Devices), func(d *Device) bool { return !d.IsTemplate() })
	p.readDeviceGroups()
}

// readAddresses takes a single address as the machine's, unless the device stands for many machines.
func readAddresses(d *Device, n node) {
	ranges := values(n, addrset.ParseRange)
	d.Bounds = addrset.New(ranges...)
	d.Addresses = addrset.New(slices.DeleteFunc(ranges, func(r addrset.Range) bool { return d.IsTemplate() || r.From() != r.To() })...)
}

var defaultBridges = []packet.Pattern{"docker0", "podman*", "br-*"}

// IsDefaultBridge reports whether an interface has a name that container runtimes give their bridges.
func IsDefaultBridge(name string) bool { return (&Device{Bridges: defaultBridges}).IsBridge(name) }

func readBridges(d *Device, n node, listsTransit bool) {
	if !n.present() {
		// The transit that a router or a host has by default was not asked for, and so takes nothing away.
		d.Bridges = slices.DeleteFunc(slices.Clone(defaultBridges), func(bridge packet.Pattern) bool {
			link := d.Link(string(bridge))
			return len(link.Zones) > 0 || link.Transit && listsTransit
		})
	} else if n.isNull() || len(n.items()) > 0 { // An empty list says that there are none.
		d.Bridges = slices.Compact(slices.Sorted(slices.Values(values(n, func(text string) (packet.Pattern, error) {
			pattern, err := asPattern(text)
			if pattern == packet.AnyInterface {
				err = errors.New("* would leave no interface for the network; name the bridges, like docker0 or br-*")
			} else if err == nil && slices.ContainsFunc(d.Links, func(l *Link) bool { return l.Pattern == pattern }) {
				err = fmt.Errorf("%s is bound to a zone or listed as transit; keep it there or here", pattern)
			}
			return pattern, err
		}))))
	}
}

// ParseResolver reads the address of a DNS resolver, with or without a port.
func ParseResolver(text string) (netip.AddrPort, error) {
	if addr, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		return netip.AddrPortFrom(addr, 53), nil
	}
	resolver, err := netip.ParseAddrPort(text)
	if err != nil {
		err = fmt.Errorf("%q is not a resolver's address; write one like 192.0.2.53, 192.0.2.53:5353 or [2001:db8::53]:53", text)
	}
	return resolver, err
}

var patternSyntax = regexp.MustCompile(`^([A-Za-z0-9_.@=-][A-Za-z0-9_.@+=-]{0,14})?\*?$`)

func asPattern(text string) (packet.Pattern, error) {
	switch {
	case !patternSyntax.MatchString(text):
		return "", fmt.Errorf("%q is not an interface name; write up to 15 letters, digits, dots, hyphens and underscores, with * at the end to match several", text)
	case strings.HasSuffix(text, "+"):
		return "", fmt.Errorf("the wildcard in an interface name is *; write %q", strings.TrimSuffix(text, "+")+"*")
	case text == "lo":
		return "", fmt.Errorf("traffic on %s always passes; remove it", text)
	}
	return packet.Pattern(text), nil
}

func (p *parser) readLinks(d *Device, bindings, transit node) {
	link := func(pattern packet.Pattern) *Link {
		i := slices.IndexFunc(d.Links, func(l *Link) bool { return l.Pattern == pattern })
		if i < 0 {
			i, d.Links = len(d.Links), append(d.Links, &Link{Pattern: pattern})
		}
		return d.Links[i]
	}
	for _, binding := range bindings.entries() {
		z := value(binding.key, p.zone)
		for _, pattern := range values(binding.value, asPattern) {
			switch l := link(pattern); {
			case z == nil || slices.Contains(l.Zones, z):
			case z.catchesAll() && l.CatchAll() != nil:
				binding.key.fail("zones %s and %s would both take the addresses on %s that no zone owns; bind at most one zone that has no subnets or is connected",
					l.CatchAll().Name, z.Name, pattern)
			default:
				l.Zones = append(l.Zones, z)
				slices.SortFunc(l.Zones, func(a, b *Zone) int { return strings.Compare(a.Name, b.Name) })
			}
		}
	}

	// An empty list is meaningful here: it gives a router or a host no transit interface.
	if transit.present() && (transit.isNull() || len(transit.items()) > 0) {
		for _, pattern := range values(transit, asPattern) {
			link(pattern).Transit = true
		}
	}
	if !transit.present() && d.Class != Firewall {
		rest := link(packet.AnyInterface)
		rest.Transit = len(rest.Zones) == 0
	}
	slices.SortFunc(d.Links, func(a, b *Link) int { return packet.BySpecificity(a.Pattern, b.Pattern) })
}

func readInterfaces(d *Device, n node) {
	for _, e := range n.entries() {
		o := e.value.object("interface "+e.name).only("allow", "mss")
		iface := Interface{Pattern: value(e.key, asPattern), Allow: values(o.get("allow"), oneOf("allowance", packet.Allowances...))}
		iface.MSS = value(o.get("mss"), func(text string) (uint16, error) {
			if iface.PathMSS = strings.EqualFold(text, "pmtu"); iface.PathMSS {
				return 0, nil
			}
			mss, err := strconv.ParseUint(text, 10, 16)
			if err != nil || mss < 500 {
				return 0, fmt.Errorf("%q is not a segment size; write a number from 500 to 65535, or pmtu to follow the route", text)
			}
			return uint16(mss), nil
		})
		d.Interfaces = append(d.Interfaces, iface)
	}
	slices.SortFunc(d.Interfaces, func(a, b Interface) int { return packet.BySpecificity(a.Pattern, b.Pattern) })
}

func (p *parser) scope(n node) Scope {
	return values(n, func(text string) (string, error) {
		if label, val, isLabel := strings.Cut(text, "="); isLabel {
			label, val = strings.TrimSpace(label), strings.TrimSpace(val)
			if label == "" || val == "" {
				return "", fmt.Errorf("%q lacks a label or a value; write it like role=web", text)
			}
			return label + "=" + val, nil
		}
		_, err := p.Device(text)
		return text, err
	})
}

// IsDeviceName reports whether a device could have the name.
func IsDeviceName(name string) bool { return dottedName.MatchString(name) }
