// Package starter writes a first policy for a machine, from what is on it.
package starter

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/module"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

// Machine is what a starter policy is made from.
type Machine struct {
	// Name must be fit for a device.
	Name string
	// Links are the interfaces that have addresses, less loopback.
	Links   []Link
	Holders []module.Holder
	// SessionPort is the port of the SSH connection that the operator is on, or zero.
	SessionPort uint16
	Forwards    bool
	// Firewalls names the other firewalls that are active.
	Firewalls []string
	// Unsure says that the kernel could not be read, so that those are only presumed.
	Unsure bool
}

// Link is an interface with its addresses, each with the length of its subnet.
type Link struct {
	Name      string
	Addresses []netip.Prefix
}

// public are the ports that are meant for everyone wherever they are open.
var public = []string{"tcp/25", "tcp/80", "tcp/443", "udp/443", "tcp/465", "tcp/587", "tcp/993", "udp/1194", "udp/51820"}

// firstEphemeral is where Linux starts handing out ports to clients, whose UDP sockets look like a server's.
const firstEphemeral = 32768

type writer struct{ strings.Builder }

func (w *writer) line(format string, args ...any) { fmt.Fprintf(&w.Builder, format+"\n", args...) }

// Policy returns a commented policy under which the machine keeps SSH and what it serves.
func Policy(m Machine) string {
	m.Links = slices.DeleteFunc(slices.Clone(m.Links), func(l Link) bool { return policy.IsDefaultBridge(l.Name) })
	var w writer
	w.line("# A starter policy for %s, made from its interfaces and listening ports. Read it, then:", m.Name)
	w.line("#   sluice check FILE               validates it and runs its tests")
	w.line("#   sudo sluice apply FILE --local  puts it in force on this machine")
	w.line("# Whatever it does not accept is dropped. \"sluice schema\" prints a JSON Schema for your editor.")
	local := w.zones(m.Links)
	ssh := sshPorts(m)
	w.line("\n# The way in that no rule can close. Narrow it to your own addresses, like \"net:192.0.2.0/24\".")
	w.line("management: {source: all, service: [%s]}", strings.Join(ssh, ", "))
	w.device(m)
	w.rules(m.Holders, local, ssh)
	w.line("\npolicies:\n  # The machine and its containers may connect anywhere.\n  - {source: fw, dest: all, action: accept}")
	w.line("\n# These are checked on every change.\ntests:\n  - {source: net, dest: fw, service: [%s], devices: %q, expect: allow}", strings.Join(ssh, ", "), m.Name)
	return w.String()
}

// zones makes one of each link's private subnets, and returns their names.
func (w *writer) zones(links []Link) (names []string) {
	w.line("\nzones:\n  net: {default: true}  # every address that no other zone has")
	var taken []netip.Prefix
	for _, l := range links {
		var subnets []string
		for _, a := range l.Addresses {
			if a.Addr().IsPrivate() && !a.IsSingleIP() && !slices.Contains(taken, a.Masked()) {
				taken, subnets = append(taken, a.Masked()), append(subnets, fmt.Sprintf("%q", a.Masked()))
			}
		}
		if subnets == nil {
			continue
		}
		name := "lan"
		if names != nil {
			name = fmt.Sprint("lan", len(names)+1)
		}
		names = append(names, name)
		w.line("  %s: {subnets: [%s]}  # on %+q", name, strings.Join(subnets, ", "), l.Name)
	}
	return names
}

func service(h module.Holder) string { return packet.Service{Proto: h.Proto, Ports: h.Ports}.String() }

// sshPorts returns where SSH is known to be, or else its usual port. With socket activation, its listener is not sshd's.
func sshPorts(m Machine) (services []string) {
	for _, h := range m.Holders {
		isSSH := slices.Contains([]string{"sshd", "dropbear"}, h.Program) || h.Ports.Contains(22) && h.Inner == 0
		if isSSH && h.Proto == packet.TCP && !h.Address.IsLoopback() {
			services = append(services, service(h))
		}
	}
	if m.SessionPort != 0 || services == nil {
		services = append(services, fmt.Sprint("tcp/", cmp.Or(m.SessionPort, 22)))
	}
	return slices.Compact(slices.Sorted(slices.Values(services)))
}

func (w *writer) device(m Machine) {
	w.line("\ndevices:\n  %q:", m.Name)
	if m.Forwards && len(m.Links) > 1 {
		w.line("    # It forwards between its interfaces, and as a router passes all of that. To filter it too,")
		w.line("    # make it a firewall and bind each zone to its interface.\n    class: router")
	} else {
		w.line("    class: host")
	}
	if m.Firewalls != nil {
		found := strings.Join(m.Firewalls, " and ") + " is"
		if m.Unsure {
			found = "Another firewall may be"
		}
		w.line("    # %s active here. While the device is adopted, that keeps deciding, and this policy", found)
		w.line("    # is not enforced. Remove the next line to enforce it, before you turn the other off.\n    mode: adopted")
	}
	allow := []string{"dhcp-client"}
	for _, kind := range []struct {
		name  string
		ports []string
	}{{"dhcp-server", []string{"udp/67", "udp/547"}}, {"mdns", []string{"udp/5353"}}} {
		if slices.ContainsFunc(m.Holders, func(h module.Holder) bool { return slices.Contains(kind.ports, service(h)) }) {
			allow = append(allow, kind.name)
		}
	}
	w.line("    interfaces:\n      \"*\": {allow: [%s]}", strings.Join(allow, ", "))
}

func (w *writer) rules(holders []module.Holder, local, ssh []string) {
	w.line("\nrules:\n  - {action: accept, source: [%s], dest: fw, service: ping}", strings.Join(append([]string{"net"}, local...), ", "))
	seen := slices.Concat(ssh, []string{"udp/67", "udp/68", "udp/546", "udp/547", "udp/5353"})
	rules := map[bool][]string{}
	for _, h := range holders {
		if slices.Contains(seen, service(h)) || h.Address.IsLoopback() || h.Address.IsLinkLocalUnicast() {
			continue
		}
		isPublic := slices.Contains(public, service(h))
		mark, source := "", "["+strings.Join(local, ", ")+"]"
		switch {
		case isPublic:
			source = "all"
		case local == nil || h.Proto == packet.UDP && h.Ports.First >= firstEphemeral && h.Inner == 0:
			mark, source = "# ", "net"
		}
		comment := cmp.Or(h.Program, "an unknown program")
		if h.Inner != 0 {
			comment = "a container"
		}
		seen = append(seen, service(h))
		rules[isPublic] = append(rules[isPublic], fmt.Sprintf("  %s- {action: accept, source: %s, dest: fw, service: %s, comment: %+q}", mark, source, service(h), comment))
	}
	if rules[true] != nil {
		w.line("  # Ports that are usually meant for everyone.\n%s", strings.Join(rules[true], "\n"))
	}
	if rules[false] != nil {
		w.line("  # Other ports in use. They are open to the local networks at most, and closed where the rule is a comment.\n%s", strings.Join(rules[false], "\n"))
	}
}
