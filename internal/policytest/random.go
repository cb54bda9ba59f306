// Package policytest makes seeded random policies and flows for tests.
//
// Everything is drawn from a few names, addresses and ports, so that rules overlap and flows hit them.
package policytest

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// Interfaces are the names that flows use. Policies bind them, or patterns that match them.
var Interfaces = []string{"eth0", "eth1", "eth2", "br-a", "br-lan", "wg0"}

var (
	zones   = []string{"a", "b", "c", "d"}
	subnets = []string{
		"10.0.0.0/16", "10.0.1.0/24", "10.0.1.128/25", "10.0.2.0/24", "10.1.0.0/24", "10.2.0.0/24",
		"2001:db8::/48", "2001:db8:0:1::/64", "2001:db8:1::/64", "2001:db8:2::/64",
	}
	hosts = map[packet.Family][]string{
		packet.IPv4: {"10.0.0.5", "10.0.1.5", "10.0.1.200", "10.0.2.5", "10.1.0.5", "10.1.0.6", "10.2.0.5", "192.0.2.5", "198.51.100.5", "198.51.100.6"},
		packet.IPv6: {"2001:db8::5", "2001:db8:0:1::5", "2001:db8:1::5", "2001:db8:1::6", "2001:db8:2::5", "2001:db8:ff::5", "2001:db8:ff::6"},
	}
	ranges = []string{
		"10.0.1.5", "10.1.0.5", "10.0.0.0/15", "10.0.1.0-10.0.2.5", "198.51.100.6", "192.0.2.0/24", "128.0.0.0/1", "0.0.0.0/0",
		"2001:db8:1::5", "2001:db8::/47", "2001:db8:ff::6-2001:db8:ff::9", "::/0",
	}
	services = []string{"tcp/22", "tcp/80", "tcp/80-443", "udp/53", "udp/80", "tcp", "web", "dns", "ping", "icmp", "gre", "proto/89"}
	ports    = []uint16{22, 53, 80, 81, 443, 8080}
)

const modules = `modules:
  app:
    containers: {web: {publish: ["8080:80", "443", "10.1.0.5:22:2222"]}}
    listens: [{port: 8080, source: [a, "net:+l0"]}, {port: 2222, source: "all:+s1"}]
  resolver:
    listens: {port: [53/udp, 53], source: [b, c]}
`

// Rand is a source of random choices.
type Rand struct{ *rand.Rand }

// Seed returns the source for a seed.
func Seed(seed int) Rand { return Rand{rand.New(rand.NewPCG(uint64(seed), 0x51c))} }

// Pick returns one of the choices.
func Pick[T any](r Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// OneIn is true once in n times.
func (r Rand) OneIn(n int) bool { return r.IntN(n) == 0 }

func (r Rand) list(most int, item func() string) string {
	items := make([]string, 1+r.IntN(most))
	for i := range items {
		items[i] = fmt.Sprintf("%q", item())
	}
	return "[" + strings.Join(items, ", ") + "]"
}

// maybe returns ", key: value" once in n times.
func (r Rand) maybe(n int, key, value string) string {
	if r.OneIn(n) {
		return ", " + key + ": " + value
	}
	return ""
}

// Draft is a valid policy in a form that is easy to edit.
type Draft struct {
	owners               map[string]string
	parents              map[string]string
	connected            bool
	groups               [2]string
	devices, workloads   []string
	rules, policies, nat []string
}

// DeviceName returns the name of the i-th device.
func DeviceName(i int) string { return []string{"d0", "d1", "d2", "d3"}[i] }

// OwnAddress returns the i-th device's address.
func OwnAddress(i int, f packet.Family) netip.Addr {
	return f.Part(ownAddresses[i]).First()
}

var ownAddresses = []addrset.Set{
	addrset.MustParse("192.0.2.1", "2001:db8:ff::1"), addrset.MustParse("10.0.2.1", "2001:db8::1"),
	addrset.MustParse("10.1.0.1", "2001:db8:1::1"), addrset.MustParse("10.2.0.1", "2001:db8:2::1"),
}

// NewDraft returns a policy for up to four devices.
func NewDraft(r Rand, devices, rules int) Draft {
	d := Draft{owners: map[string]string{}, parents: map[string]string{}, connected: r.OneIn(4), devices: make([]string, devices)}
	for i, subnet := range r.Perm(len(subnets)) {
		d.owners[subnets[subnet]] = zones[i%len(zones)]
	}
	for i, zone := range zones {
		if r.OneIn(4) {
			d.parents[zone] = Pick(r, append([]string{"vpn"}, zones[:i]...)...)
		}
	}
	for i := range d.groups {
		d.groups[i] = r.list(3, func() string { return Pick(r, ranges...) })
	}
	for i := range d.devices {
		d.devices[i] = d.device(r, i)
	}
	for range r.IntN(rules + 1) {
		d.rules = append(d.rules, d.rule(r))
	}
	for range 1 + r.IntN(3) {
		d.policies = append(d.policies, d.policy(r))
	}
	for range r.IntN(4) {
		d.nat = append(d.nat, d.translation(r))
	}
	return d.Redeploy(r)
}

func (d Draft) device(r Rand, i int) string {
	patterns := []string{"eth1", "eth2", "br-*", "br-lan", "eth*"}
	var bindings []string
	if !r.OneIn(4) {
		bindings = append(bindings, "net: "+Pick(r, "eth0", "eth0", `"*"`))
	}
	if r.OneIn(3) {
		bindings = append(bindings, `vpn: "wg*"`)
	}
	for _, zone := range zones {
		if r.OneIn(2) {
			bindings = append(bindings, zone+": "+r.list(2, func() string { return Pick(r, patterns...) }))
		}
	}
	class := Pick(r, "firewall", "firewall", "firewall", "router, fabric: on", "router, fabric: on", "router", "host", "host, forwarding: true")
	text := fmt.Sprintf("class: %s, bindings: {%s}, labels: {side: %s}", class, strings.Join(bindings, ", "), Pick(r, "x", "y"))
	if class == "firewall" && !r.OneIn(8) || r.OneIn(4) {
		text += ", transit: " + r.list(2, func() string { return Pick(r, patterns...) })
	}
	return text + r.maybe(2, "addresses", fmt.Sprintf(`["%s", "%s"]`, OwnAddress(i, packet.IPv4), OwnAddress(i, packet.IPv6))) +
		r.maybe(4, "interfaces", fmt.Sprintf(`{"%s": {allow: %s%s}}`, Pick(r, "eth1", "br-*", "*"), Pick(r, packet.Allowances...), r.maybe(2, "mss", Pick(r, "1400", "pmtu"))))
}

func (r Rand) workloads() string {
	return r.maybe(6, "mode", "adopted") + r.maybe(2, "modules", Pick(r, "app", "[app, resolver]", "{app: {ports: {8080: 81}}}",
		fmt.Sprintf("{app: {expose: {443: %q}}}", r.narrowed(r.zone())), "{resolver: {expose: {53/udp: none}}}"))
}

// Redeploy returns the policy with other modules and modes on every device.
func (d Draft) Redeploy(r Rand) Draft {
	d.workloads = make([]string, len(d.devices))
	for i := range d.workloads {
		d.workloads[i] = r.workloads()
	}
	return d
}

func (r Rand) zone() string { return Pick(r, "a", "b", "c", "d", "net", "net", "vpn") }

func (r Rand) narrowed(zone string) string {
	if r.OneIn(3) {
		return zone + ":" + Pick(r, "+s0", "+s1", "+l0", "+l1", Pick(r, ranges...), Pick(r, ranges...))
	}
	return zone
}

func (r Rand) selectors() string {
	return r.list(2, func() string { return r.narrowed(Pick(r, r.zone(), r.zone(), r.zone(), "all", "all", "fw")) })
}

func (r Rand) services() string { return r.list(3, func() string { return Pick(r, services...) }) }

func (d Draft) scope(r Rand) string {
	return r.maybe(2, "devices", Pick(r, DeviceName(r.IntN(len(d.devices))), DeviceName(r.IntN(len(d.devices))), "side=x"))
}

func (d Draft) rule(r Rand) string {
	traffic := r.maybe(2, "service", r.services())
	if r.OneIn(8) {
		traffic = r.maybe(2, "service", "web") + ", source_port: " + Pick(r, "53", "[22, 1024-65535]")
	}
	action := Pick(r, "accept", "accept", "accept", "drop", "reject")
	if action == "accept" {
		action += r.maybe(10, "limit", Pick(r, "{rate: 100000/sec, burst: 1000}", "{rate: 100000/sec, burst: 1000, per: source}"))
	}
	return fmt.Sprintf("action: %s, source: %s, dest: %s", action, r.selectors(), r.selectors()) + traffic + d.scope(r) +
		r.maybe(6, "not_source", r.selectors()) + r.maybe(6, "not_dest", r.selectors()) + r.maybe(8, "family", Pick(r, "ipv4", "ipv6")) +
		r.maybe(6, "priority", Pick(r, "-1", "1")) + r.maybe(10, "log", "true") + r.maybe(10, "comment", `"say \"$hi\" # \\ é"`)
}

func (d Draft) policy(r Rand) string {
	return fmt.Sprintf("source: %s, dest: %s, action: %s", Pick(r, r.zone(), "all", "all"), Pick(r, r.zone(), "all", "all"),
		Pick(r, "accept", "accept", "accept", "drop", "reject")) + r.maybe(4, "devices", DeviceName(r.IntN(len(d.devices))))
}

func (d Draft) translation(r Rand) string {
	family := Pick(r, packet.IPv4, packet.IPv4, packet.IPv6)
	host := func() string { return `"` + Pick(r, hosts[family]...) + `"` }
	egress, source, service := Pick(r, "net", "net", r.zone()), `"`+r.narrowed(Pick(r, "net", r.zone()))+`"`, Pick(r, "tcp/80", "web", "udp/53", "tcp/22-81")
	var text string
	switch r.IntN(8) {
	case 0, 1:
		text = fmt.Sprintf("masquerade, source: %s, egress: %s", r.selectors(), egress) + r.maybe(3, "family", Pick(r, "ipv6", "both")) + r.maybe(4, "not_source", r.selectors())
	case 2:
		text = fmt.Sprintf("snat, source: %s, egress: %s, to: %s", r.selectors(), egress, host()) + r.maybe(3, "dest", r.selectors()) + r.maybe(3, "service", r.services())
	case 3, 4:
		to := netip.AddrPortFrom(netip.MustParseAddr(Pick(r, hosts[family]...)), Pick(r, ports...))
		text = fmt.Sprintf("forward, source: %s, service: %s, to: %s", source, service, Pick(r, host(), `"`+to.String()+`"`)) + r.maybe(2, "address", host()) + r.maybe(3, "hairpin", r.zone())
	case 5:
		text = fmt.Sprintf("redirect, source: %s, service: %s, to_port: %d", source, service, Pick(r, ports...)) + r.maybe(2, "dest", r.selectors()) + r.maybe(3, "not_dest", r.selectors())
	case 6:
		text = fmt.Sprintf("static, internal: %s, external: %s, egress: %s", host(), host(), egress)
	default:
		blocks := map[packet.Family][]string{
			packet.IPv4: {"10.0.1.0/24", "10.1.0.0/24", "10.2.0.0/24", "198.51.100.0/24"}, packet.IPv6: {"2001:db8:1::/64", "2001:db8:2::/64", "2001:db8:ff::/64"},
		}[family]
		text = fmt.Sprintf("netmap, internal: %q, external: %q, egress: %s", Pick(r, blocks...), Pick(r, blocks...), egress)
	}
	return "type: " + text + d.scope(r)
}

// Move returns the policy with two subnets trading places, so that every zone keeps some.
func (d Draft) Move(r Rand) Draft {
	a, b := Pick(r, subnets...), Pick(r, subnets...)
	d.owners = maps.Clone(d.owners)
	d.owners[a], d.owners[b] = d.owners[b], d.owners[a]
	return d
}

// Edit returns the policy with one random change.
func (d Draft) Edit(r Rand) Draft {
	d.devices = slices.Clone(d.devices)
	edit := func(list []string, item func(Rand) string) []string {
		list = slices.Clone(list)
		i := r.IntN(len(list) + 1)
		switch {
		case i == len(list) || r.OneIn(3):
			return slices.Insert(list, i, item(r))
		case r.OneIn(3):
			list[0], list[i] = list[i], list[0]
		case r.OneIn(2):
			list[i] = item(r)
		default:
			return slices.Delete(list, i, i+1)
		}
		return list
	}
	switch r.IntN(13) {
	case 0, 1, 2:
		return d.Move(r)
	case 3:
		d.groups[r.IntN(len(d.groups))] = r.list(3, func() string { return Pick(r, ranges...) })
	case 4:
		i := r.IntN(len(d.devices))
		d.devices[i] = d.device(r, i)
	case 5:
		d.policies = edit(d.policies, d.policy)
	case 6, 7:
		d.nat = edit(d.nat, d.translation)
	case 12:
		return d.Redeploy(r)
	case 8, 9:
		// Every scoped entry passes to the next device, which moves denials along the path.
		var renames []string
		for i := range d.devices {
			renames = append(renames, "devices: "+DeviceName(i), "devices: "+DeviceName((i+1)%len(d.devices)))
		}
		d.rules = strings.FieldsFunc(strings.NewReplacer(renames...).Replace(strings.Join(d.rules, "\n")), func(c rune) bool { return c == '\n' })
	default:
		d.rules = edit(d.rules, d.rule)
	}
	return d
}

// Files returns the policy's text.
func (d Draft) Files() []policy.File {
	var out strings.Builder
	fmt.Fprintf(&out, "zones:\n  net: {default: true}\n  vpn: {}\n")
	for _, zone := range zones {
		owned := slices.DeleteFunc(slices.Clone(subnets), func(subnet string) bool { return d.owners[subnet] != zone })
		fmt.Fprintf(&out, "  %s: {subnets: [\"%s\"], connected: %t", zone, strings.Join(owned, `", "`), d.connected && zone == "d")
		if parent := d.parents[zone]; parent != "" {
			fmt.Fprintf(&out, ", parent: %s", parent)
		}
		out.WriteString("}\n")
	}
	fmt.Fprintf(&out, "groups:\n  s0: {type: static, members: %s}\n  s1: {type: static, members: %s}\n", d.groups[0], d.groups[1])
	out.WriteString("  l0: {type: asn, members: 64500}\n  l1: {type: asn, members: 64501}\n")
	out.WriteString("services: {web: [tcp/80, tcp/443, udp/443]}\nfabrics: {on: {enforce_on_routers: true}}\n")
	out.WriteString(modules)
	out.WriteString("management: {source: \"a:+s0\", service: ssh}\ndevices:\n")
	for i, device := range d.devices {
		fmt.Fprintf(&out, "  %s: {%s}\n", DeviceName(i), device+d.workloads[i])
	}
	for i, entries := range [][]string{d.rules, d.policies, d.nat} {
		out.WriteString([]string{"rules", "policies", "nat"}[i] + ":\n")
		for _, entry := range entries {
			fmt.Fprintf(&out, "  - {%s}\n", entry)
		}
	}
	return []policy.File{{Name: "random.yaml", Text: out.String()}}
}

// Members returns random members for the live groups.
func Members(r Rand) program.Members {
	members := program.Members{}
	for _, group := range []string{"l0", "l1"} {
		for range r.IntN(4) {
			members[group] = members[group].Union(addrset.MustParse(Pick(r, ranges...)))
		}
	}
	return members
}

// Header returns a header between two different addresses, none of them a device's own.
func Header(r Rand) packet.Header {
	family := Pick(r, packet.Families[:]...)
	order := r.Perm(len(hosts[family]))
	h := packet.Header{
		Src: netip.MustParseAddr(hosts[family][order[0]]), Dst: netip.MustParseAddr(hosts[family][order[1]]),
		Proto: Pick(r, packet.TCP, packet.TCP, packet.TCP, packet.UDP, packet.UDP, packet.ICMP, 47, packet.OSPF),
	}
	switch {
	case h.Proto == packet.UDP && r.OneIn(6):
		dhcp := map[packet.Family][]uint16{packet.IPv4: {67, 68}, packet.IPv6: {546, 547}}[family]
		h.SrcPort, h.DstPort = Pick(r, dhcp...), Pick(r, dhcp...)
	case h.Proto.HasPorts():
		h.SrcPort, h.DstPort = Pick[uint16](r, packet.EphemeralPort, packet.EphemeralPort, 53, 22), Pick(r, ports...)
	case h.Proto == packet.ICMP && family == packet.IPv4:
		h.DstPort = Pick[uint16](r, 8, 8, 13)
	case h.Proto == packet.ICMP:
		h.Proto, h.DstPort = packet.ICMPv6, 128
	}
	return h
}

// Flow returns a flow on any interfaces, with the device at one end half of the time.
func Flow(r Rand) packet.Flow {
	f := packet.Flow{Header: Header(r), In: Pick(r, Interfaces...), Out: Pick(r, Interfaces...)}
	switch r.IntN(4) {
	case 0:
		if f.In = ""; r.OneIn(6) {
			f.Dst = netip.MustParseAddr(map[packet.Family]string{packet.IPv4: "169.254.1.1", packet.IPv6: "fe80::99"}[f.Family()])
		}
	case 1:
		if f.Out = ""; r.OneIn(6) {
			f.Src = netip.MustParseAddr(map[packet.Family]string{packet.IPv4: "169.254.1.1", packet.IPv6: "fe80::99"}[f.Family()])
		}
	}
	return f
}

// WithoutNAT returns the policy with no translations.
func (d Draft) WithoutNAT() Draft {
	d.nat = nil
	return d
}
