package policy

import (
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
		d := &Device{Named: def.named(), Labels: map[string]string{}}
		p.Devices[d.Name] = d
		o := def.value.object("device " + d.Name)
		o.refuse("modules", "open the workload's ports with rules")
		o.refuse("container_bridges", "bind the bridges to a zone")
		o.refuse("ephemeral", "remove it")
		o.only("class", "bindings", "transit", "fabric", "labels", "addresses", "mode", "forwarding", "interfaces", "resolver")

		d.Class = value(o.need("class", "firewall"), oneOf("class", Firewall, Router, Host))
		d.Fabric = value(o.get("fabric"), func(name string) (*Fabric, error) { return lookUp("fabric", p.Fabrics, name) })
		d.Addresses = addrset.OfAddrs(values(o.get("addresses"), addrset.ParseAddr)...)
		d.Forwarding = value(o.get("forwarding"), asBool)
		d.Resolver = value(o.get("resolver"), ParseResolver)
		value(o.get("mode"), asMode)
		for _, label := range o.get("labels").entries() {
			if strings.Contains(label.name, "=") {
				label.key.fail("a label's name cannot contain \"=\"; write it as {name: value}")
			}
			d.Labels[label.name] = value(label.value, asText)
		}
		p.readLinks(d, o.get("bindings"), o.get("transit"))
		readInterfaces(d, o.get("interfaces"))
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

func asMode(text string) (string, error) {
	if strings.EqualFold(text, "adopted") {
		return "", unsupported(`the mode "adopted"`, "remove it to enforce the policy on this device")
	}
	return oneOf("mode", "enforcing")(text)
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
