package policytest

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/packet"
)

// WithLists returns the policy with some hundreds of narrow rules and translations among its own.
// They have few forms and overlap a great deal, like long lists that are written by a program.
func (d Draft) WithLists(r Rand) Draft {
	// Each of these draws one end, or the service, of a rule of some form.
	end := func() func(packet.Family) string {
		form, group := r.IntN(8), Pick(r, "+s0", "+l0")
		return func(f packet.Family) string {
			host := func() netip.Addr { return netip.MustParseAddr(Pick(r, hosts[f]...)) }
			switch form {
			case 0, 1:
				return "all"
			case 2:
				return `"all:` + group + `"`
			case 3:
				return fmt.Sprintf(`"all:%s"`, netip.PrefixFrom(host(), map[packet.Family]int{packet.IPv4: 23, packet.IPv6: 49}[f]).Masked())
			case 4:
				return r.list(2, func() string { return "all:" + host().String() })
			}
			return fmt.Sprintf(`"all:%s"`, host())
		}
	}
	port := func() string { return fmt.Sprintf("%s/%d", Pick(r, "tcp", "udp"), Pick(r, ports...)) }
	service := func() func() string {
		return Pick(r, port, port, port, func() string { return r.list(3, port) }, func() string { return Pick(r, "tcp/80-81", "tcp/22-443", "ping", "gre") })
	}
	var forms []func(packet.Family) string
	for range 1 + r.IntN(3) {
		source, dest, service := end(), end(), service()
		rest := r.maybe(6, "source_port", "1024-65535") + r.maybe(6, "not_source", `"all:+l1"`)
		if rest != "" {
			service = port
		}
		forms = append(forms, func(f packet.Family) string {
			action := Pick(r, "accept", "accept", "drop", "reject", "accept, log: true", "accept, limit: {rate: 100000/sec, burst: 1000}")
			return fmt.Sprintf("action: %s, source: %s, dest: %s, service: %s, comment: \"no. %d\"", action, source(f), dest(f), service(), r.Uint32()) + rest
		})
	}
	var rules []string
	for range 250 {
		rules = append(rules, Pick(r, forms...)(Pick(r, packet.Families[:]...)))
	}
	for _, own := range d.rules {
		rules = slices.Insert(rules, r.IntN(len(rules)), own)
	}

	var nat []string
	for range 160 {
		f := Pick(r, packet.Families[:]...)
		host := func() string { return Pick(r, hosts[f]...) }
		to := netip.AddrPortFrom(netip.MustParseAddr(host()), Pick(r, ports...))
		nat = append(nat, "type: "+Pick(r,
			fmt.Sprintf("forward, source: net, service: %s, address: %q, to: %q", port(), host(), Pick(r, to.String(), to.Addr().String())),
			fmt.Sprintf(`redirect, source: net, service: %s, dest: "all:%s", to_port: %d`, port(), host(), to.Port()),
			fmt.Sprintf(`snat, source: "all:%s", egress: net, service: %s, to: %q`, host(), port(), host()),
			fmt.Sprintf(`masquerade, source: "all:%s", egress: net, service: %s, family: %s`, host(), port(), fmt.Sprintf("ipv%d", f))))
	}
	d.rules, d.nat = rules, append(nat, d.nat...)
	// Everything is in some zone there, so that most flows meet the lists.
	d.devices = slices.Clone(d.devices)
	d.devices[0] = `class: firewall, labels: {side: x}, bindings: {net: "eth*", vpn: "wg*"}, transit: [br-lan]`
	return d
}
