package policy

import (
	"fmt"
	"net/netip"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

func (p *parser) readNAT(parts []node) {
	for _, o := range listed("this nat entry", parts) {
		kind := value(o.need("type", "masquerade"), oneOf("nat type", "masquerade", "snat", "forward", "redirect", "static", "netmap"))
		only := func(keys ...string) {
			o.what = "this " + kind + " entry"
			o.only(append(keys, "type", "devices", "family", "comment")...)
		}
		n := &NAT{Origin: origin(o, "nat"), Devices: p.scope(o.get("devices"))}
		switch kind {
		case "masquerade":
			only("source", "not_source", "egress", "dest", "not_dest", "service")
			p.readSourceNAT(o, n, packet.Masquerade)
		case "snat":
			only("source", "not_source", "egress", "dest", "not_dest", "service", "to")
			p.readSourceNAT(o, n, packet.SNAT)
		case "forward":
			only("source", "not_source", "service", "to", "address", "dest", "not_dest", "hairpin")
			p.readForward(o, n)
		case "redirect":
			only("source", "not_source", "service", "to_port", "dest", "not_dest")
			p.readRedirect(o, n)
		case "static", "netmap":
			only("internal", "external", "egress", "direction")
			p.readMapping(o, n, kind == "static")
		}
		p.NAT = append(p.NAT, n)
	}
}

func (p *parser) zoneNames(n node) []string {
	return values(n, func(name string) (string, error) {
		_, err := p.zone(name)
		return name, err
	})
}

func asHost(text string) (netip.Prefix, error) {
	addr, err := addrset.ParseAddr(text)
	return netip.PrefixFrom(addr, addr.BitLen()), err
}

// familyOf returns the family of an entry's address, and refuses a "family" key that says otherwise.
func familyOf(o *object, address netip.Prefix) packet.Family {
	family := packet.FamilyOf(address.Addr())
	if stated := o.get("family"); address.IsValid() && stated.present() && value(stated, asFamily) != family {
		stated.fail("%s is an %s address, so the entry is for that family only; remove family", address.Addr(), family)
	}
	return family
}

func sameFamily(n node, a, b netip.Prefix) {
	if a.IsValid() && b.IsValid() && a.Addr().Is4() != b.Addr().Is4() {
		n.fail("%s and %s are of different families, and NAT stays within one; write an entry for each", a.Addr(), b.Addr())
	}
}

func (p *parser) readSourceNAT(o *object, n *NAT, verb packet.Verb) {
	n.Lands = p.zoneNames(o.need("egress", "net"))
	t := &Translation{
		Source: p.end(o, "source", true), Dest: p.end(o, "dest", false), Traffic: p.traffic(o),
		Egress: n.Lands, Action: packet.Action{Verb: verb},
	}
	if verb == packet.SNAT {
		t.Action.To = value(o.need("to", "192.0.2.1"), asHost)
		t.Traffic.Family = familyOf(o, t.Action.To)
	} else if !o.get("family").present() {
		t.Traffic.Family = packet.IPv4
	}
	n.Out = []*Translation{t}
}

// inboundSource reads the source of an entry that translates arriving flows, which decides where it lands.
func (p *parser) inboundSource(o *object, n *NAT) End {
	source := End{Any: p.selectors(o.need("source", "net")), Not: p.selectors(o.get("not_source"))}
	for _, s := range source.Any {
		if n.Lands = append(n.Lands, s.Zone); s.Zone == FW {
			o.get("source").fail("only arriving traffic is translated, not the device's own; name a zone")
		}
	}
	return source
}

// portTraffic reads the traffic of an inbound entry. Only one that names its destination and keeps the port may take all of it.
func (p *parser) portTraffic(o *object, port uint16) packet.Traffic {
	if port != 0 || o.get("to_port").present() || !o.get("address").present() && !o.get("dest").present() {
		o.need("service", "tcp/443")
	}
	t := p.traffic(o)
	if s, found := portless(t.Services); found && port != 0 {
		o.get("service").fail("%s has no port to translate; remove it from this entry", s)
	}
	return t
}

func asTargetPort(text string) (uint16, error) {
	port, err := packet.ParsePort(text)
	if err != nil || port == 0 {
		err = fmt.Errorf("%q cannot be the new port; write one number from 1 to 65535", text)
	}
	return port, err
}

// asTarget reads 192.0.2.1, 192.0.2.1:80, 2001:db8::1 or [2001:db8::1]:80.
func asTarget(text string) (to packet.Action, err error) {
	host := text
	if strings.Count(text, ":") == 1 || strings.Contains(text, "]:") {
		colon := strings.LastIndex(text, ":")
		host = text[:colon]
		if to.Port, err = asTargetPort(text[colon+1:]); err != nil {
			return to, err
		}
	}
	to.Verb = packet.DNAT
	to.To, err = asHost(strings.Trim(host, "[]"))
	if addr := to.To.Addr(); err == nil && (addr.IsLoopback() || packet.LinkScoped.Contains(addr)) {
		err = fmt.Errorf("traffic from the network cannot be sent on to %s; name a routed address, or use redirect for a port of the device itself", addr)
	}
	return to, err
}

func (p *parser) readForward(o *object, n *NAT) {
	source := p.inboundSource(o, n)
	to := value(o.need("to", `"10.0.0.5:8443"`), asTarget)
	address := value(o.get("address"), asHost)
	sameFamily(o.get("address"), address, to.To)
	traffic := p.portTraffic(o, to.Port)
	traffic.Family = familyOf(o, to.To)
	public := zonesEnd([]string{FW})
	if address.IsValid() {
		public = at(All, address)
	}
	if o.get("dest").present() || o.get("not_dest").present() {
		public = p.end(o, "dest", false)
		for _, key := range []string{"address", "hairpin"} {
			if o.get(key).present() {
				o.get(key).fail("%s does not go with dest or not_dest; remove one of them", key)
				return
			}
		}
	}
	if hairpin := p.zoneNames(o.get("hairpin")); to.To.IsValid() {
		p.forward(n, source, public, traffic, to, hairpin)
	}
}

func (p *parser) readRedirect(o *object, n *NAT) {
	source := p.inboundSource(o, n)
	port := value(o.need("to_port", "3128"), asTargetPort)
	traffic := p.portTraffic(o, port)
	n.In = []*Translation{{
		Source: source, Dest: p.end(o, "dest", false), Traffic: traffic,
		Action: packet.Action{Verb: packet.Redirect, Port: port},
	}}
	n.permit(source, zonesEnd([]string{FW}), atPort(traffic, port))
}

func (p *parser) readMapping(o *object, n *NAT, single bool) {
	n.Lands = p.zoneNames(o.need("egress", "net"))
	side := func(text string) (netip.Prefix, error) {
		prefix, err := addrset.ParsePrefix(text)
		if err == nil && single && !prefix.IsSingleIP() {
			err = fmt.Errorf("a static entry maps one address, and %s is a network; use type: netmap", prefix)
		}
		return prefix, err
	}
	internal, external := value(o.need("internal", "10.0.0.5"), side), value(o.need("external", "192.0.2.5"), side)
	direction := value(o.get("direction"), oneOf("direction", "in", "out", "both"))
	if !internal.IsValid() || !external.IsValid() {
		return
	}
	familyOf(o, internal)
	sameFamily(o.get("external"), internal, external)
	if internal.Addr().Is4() == external.Addr().Is4() && internal.Bits() != external.Bits() {
		o.get("external").fail("%s and %s differ in size; give both the same prefix length", internal, external)
	}
	n.mapPrefix(internal, external)
	switch direction {
	case "in":
		n.Out = nil
	case "out":
		n.In = nil
	}
}
