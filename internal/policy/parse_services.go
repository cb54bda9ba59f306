package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"sluice/internal/packet"
)

// builtinServices are the names that every policy has. A policy's own definition of one takes its place.
var builtinServices = map[string]string{
	"bgp": "tcp/179", "dns": "udp/53 tcp/53", "dot": "tcp/853", "http": "tcp/80", "https": "tcp/443",
	"http3": "udp/443", "imap": "tcp/143", "imaps": "tcp/993", "ipsec": "udp/500 udp/4500 esp",
	"kerberos": "tcp/88 udp/88", "ldap": "tcp/389", "ldaps": "tcp/636", "mysql": "tcp/3306", "nfs": "tcp/2049",
	"ntp": "udp/123", "openvpn": "udp/1194", "ping": "icmp/echo-request", "pop3": "tcp/110", "pop3s": "tcp/995",
	"postgres": "tcp/5432", "postgresql": "tcp/5432", "rdp": "tcp/3389", "redis": "tcp/6379", "rsync": "tcp/873",
	"smb": "tcp/445", "smtp": "tcp/25", "smtps": "tcp/465", "snmp": "udp/161", "ssh": "tcp/22",
	"submission": "tcp/587", "syslog": "udp/514", "telnet": "tcp/23", "wireguard": "udp/51820",
}

// BuiltinServices returns the services that need no definition, in name order.
func BuiltinServices() (out []*Service) {
	for _, name := range slices.Sorted(maps.Keys(builtinServices)) {
		members, _ := builtinService(name)
		out = append(out, &Service{Named: Named{Name: name}, Members: members})
	}
	return out
}

func builtinService(name string) (members []packet.Service, ok bool) {
	definition, ok := builtinServices[strings.ToLower(name)]
	for field := range strings.FieldsSeq(definition) {
		parsed, err := packet.ParseService(field)
		if err != nil {
			panic(err)
		}
		members = append(members, parsed...)
	}
	return members, ok
}

func (p *parser) readServices(parts []node) {
	// Definitions are added together at the end, so that none can depend on the order of the others.
	defined := map[string]*Service{}
	defs := definitions("service", plainName, parts)
	for _, def := range defs {
		if _, err := packet.ParseService(def.name); err == nil {
			def.key.fail("%q is the name of a protocol; choose another name for the service", def.name)
		}
		members := values(def.value, func(text string) ([]packet.Service, error) {
			if text != def.name && slices.ContainsFunc(defs, func(e entry) bool { return e.name == text }) {
				return nil, fmt.Errorf("a service cannot include the service %q; list its ports here, or name both in the rule", text)
			}
			return p.Service(text)
		})
		defined[def.name] = &Service{Named: def.named(), Members: slices.Concat(members...)}
	}
	p.Services = defined
}

// Service resolves a name, or a form such as tcp/443.
func (p *Policy) Service(text string) ([]packet.Service, error) {
	if s, ok := p.Services[text]; ok {
		return s.Members, nil
	}
	if members, ok := builtinService(text); ok {
		return members, nil
	}
	members, err := packet.ParseService(text)
	if _, notPorts := packet.ParsePorts(text); err == nil || notPorts == nil || strings.Contains(text, "/") {
		return members, err
	}
	if strings.ContainsAny(text, ", :") {
		return nil, fmt.Errorf("%q is not one service; write a list like [tcp/80, tcp/443]", text)
	}
	return nil, Unknown("service", text, slices.AppendSeq(slices.Collect(maps.Keys(p.Services)), maps.Keys(builtinServices)))
}

func (p *parser) services(n node) []packet.Service {
	return slices.Concat(values(n, func(text string) ([]packet.Service, error) {
		if s, ok := p.Services[text]; ok {
			s.markUsed()
		}
		return p.Service(text)
	})...)
}
