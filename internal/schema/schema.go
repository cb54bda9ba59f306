// Package schema describes a policy's keys as a JSON Schema, for editors. It is looser than the
// policy's own reader, which alone knows whether names refer to something.
package schema

import (
	"strings"

	"github.com/google/jsonschema-go/jsonschema"

	"sluice/internal/packet"
	"sluice/internal/policy"
)

type schema = jsonschema.Schema

// key is one property. A name that ends in "!" is required.
type key struct {
	name, about string
	value       *schema
}

func object(keys ...key) *schema {
	s := &schema{Types: []string{"object", "null"}, Properties: map[string]*schema{}, AdditionalProperties: &schema{Not: &schema{}}}
	for _, k := range keys {
		name, required := strings.CutSuffix(k.name, "!")
		if required {
			s.Required = append(s.Required, name)
		}
		s.Properties[name] = k.value.CloneSchemas()
		s.Properties[name].Description = k.about
	}
	return s
}

// text is any scalar, since a policy reads each as it was typed.
func text(examples ...any) *schema {
	return &schema{Types: []string{"string", "number", "boolean"}, Examples: examples}
}

// word is one of some keywords, in any case.
func word[T ~string](choices ...T) *schema {
	offered, patterns := &schema{}, make([]string, len(choices))
	for i, choice := range choices {
		offered.Enum = append(offered.Enum, string(choice))
		for _, r := range string(choice) {
			if upper := strings.ToUpper(string(r)); upper != string(r) {
				patterns[i] += "[" + string(r) + upper + "]"
			} else {
				patterns[i] += string(r)
			}
		}
	}
	return &schema{AnyOf: []*schema{offered, {Type: "string", Pattern: "^(" + strings.Join(patterns, "|") + ")$"}}}
}

func flag() *schema {
	return &schema{AnyOf: []*schema{{Type: "boolean"}, word("true", "false", "yes", "no", "on", "off")}}
}

// list is some items, or one by itself.
func list(item *schema) *schema {
	return &schema{AnyOf: []*schema{item, {Type: "array", Items: item.CloneSchemas()}}}
}

func named(value *schema) *schema {
	return &schema{Types: []string{"object", "null"}, AdditionalProperties: value}
}

// Policy returns the schema of one file of a policy.
func Policy() *jsonschema.Schema {
	var builtin []any
	for _, s := range policy.BuiltinServices() {
		builtin = append(builtin, s.Name)
	}
	var (
		selectors  = list(text("all", "fw"))
		services   = list(text(append(builtin, "tcp/443", "udp/6000-6010")...))
		interfaces = list(text("eth0", "br-*"))
		remark     = &schema{Types: []string{"string", "number", "boolean", "null"}}

		source    = key{"source", `Zones, fw or all, which may be narrowed: "lan:10.1.0.0/28", "net:+group", "net:&name".`, selectors}
		dest      = key{"dest", "Selectors, as for source.", selectors}
		notSource = key{"not_source", "Selectors to leave out.", selectors}
		notDest   = key{"not_dest", "Selectors to leave out.", selectors}
		service   = key{"service", "Names, or forms such as tcp/443, icmp/echo-request and proto/89.", services}
		family    = key{"family", "Confines the entry to one IP version.", &schema{AnyOf: []*schema{word("ipv4", "ipv6", "both", "4", "6"), {Enum: []any{4, 6}}}}}
		devices   = key{"devices", "Names, or label=value. By default every device.", list(text())}
		comment   = key{"comment", "Shown by explain, in the ruleset and in the log.", remark}
		action    = key{"action!", "drop is silent, and reject tells the sender.", word(packet.Accept, packet.Drop, packet.Reject)}
		log       = key{"log", "Log the flows that match.", flag()}
		required  = func(k key) key { return key{k.name + "!", k.about, k.value} }
	)
	root := object(
		key{"zones", "The parts of the network, by name.", named(object(
			key{"subnets", "Prefixes. The longest that contains an address decides its zone.", list(text("10.1.0.0/24"))},
			key{"parent", "Whatever names the parent covers this zone too.", text()},
			key{"connected", "On the zone's interfaces, addresses that no zone owns are in it too.", flag()},
			key{"default", "The zone of addresses that no zone owns, on transit interfaces.", flag()},
		))},
		key{"groups", "Sets of addresses, by name.", named(object(
			key{"type!", "Where the members come from.", word("static", "dns", "asn", "feed", "devices")},
			key{"members!", "Addresses, DNS names, AS numbers, URLs or files, or devices and label=value.", list(remark)},
			key{"refresh", "How often to ask the source.", text("1h")},
			key{"grace", "How long a DNS answer outlasts its TTL.", text("5m")},
			key{"filter", "Keeps a feed's entries that have these attributes.", named(list(text()))},
			key{"except", "Takes away a feed's entries that have these attributes.", named(list(text()))},
		))},
		key{"services", "Lists of protocols and ports, by name.", named(services)},
		key{"management", "The operators' way in to every device, which no rule can close.", list(object(source, required(service), comment))},
		key{"fabrics", "Sets of routers, by name.", named(object(key{"enforce_on_routers", "Whether its routers filter what they forward.", flag()}))},
		key{"modules", "Workloads and their ports, by name.", named(object(
			key{"containers", "What each container publishes.", named(object(key{"publish!", "Mappings in Docker's syntax.", list(text("3000", "2222:22", "53:53/udp"))}))},
			key{"compose", "A Compose file to read the mappings from.", text("compose.yaml")},
			key{"listens", "Who may reach which port.", list(object(
				key{"port!", "Either side's number, or the whole mapping.", list(text())}, required(source), key{"why", "A remark.", remark},
			))},
		))},
		key{"compose_ports", "The ports of Compose files, as export writes them.", named(named(list(text())))},
		key{"devices", "The machines, by name. A name with * is a template for many.", named(object(
			key{"class!", "A firewall filters what it forwards, a router passes it, and a host forwards nothing.", word(policy.Firewall, policy.Router, policy.Host)},
			key{"bindings", "For each zone, the interfaces that it is behind.", named(interfaces)},
			key{"transit", "The interfaces that lead to the rest of the fleet.", interfaces},
			key{"fabric", "A name from fabrics.", text()},
			key{"labels", "Names and values to pick the device by.", named(text())},
			key{"addresses", "The device's own addresses, or ranges that they lie in.", list(text())},
			key{"mode", "An adopted device keeps the firewall that it was found with.", word("enforcing", "adopted")},
			key{"forwarding", "Turn the kernel's forwarding on.", flag()},
			key{"interfaces", "Options for each interface.", named(object(
				key{"allow", "A link's own protocols, which pass ahead of the rules.", list(word(packet.Allowances...))},
				key{"mss", "A cap on the TCP segment size.", text(1400, "pmtu")},
			))},
			key{"resolver", "DNS servers at which the device resolves DNS groups for itself.", list(text())},
			key{"modules", "The modules that it runs: names, or names with settings.", &schema{AnyOf: []*schema{list(text()), named(object(
				key{"ports", "Moves a mapping's machine side, as in {2222: 222}.", named(text())},
				key{"expose", "Replaces who may reach a port. none is nobody.", named(selectors.CloneSchemas())},
			))}}},
			key{"container_bridges", "The interfaces that lead to containers. By default docker0, br-* and podman*.", interfaces},
			key{"ephemeral", "How long a template's machine may be silent before it retires.", text("15m")},
		))},
		key{"rules", "What is accepted and refused. The first match wins.", list(object(
			action, source, dest, notSource, notDest, service, family, devices, log, comment,
			key{"source_port", "Ports or ranges.", list(text())},
			key{"priority", "Lower numbers come first.", text(0)},
			key{"limit", "Bounds how fast an accepting rule admits new connections.", object(
				key{"rate!", "A count and a unit.", text("3/min")}, key{"burst", "By default 5.", text(5)}, key{"per", "What one count is kept for.", word("rule", "source")},
			)},
		))},
		key{"policies", "The defaults between zones. The first match wins.", list(object(action, required(source), required(dest), family, devices, log, comment))},
		key{"nat", "Translations. The first match wins.", list(object(
			key{"type!", "Which keys go with it depends on this.", word("masquerade", "snat", "forward", "redirect", "static", "netmap")},
			source, notSource, dest, notDest, service, family, devices, comment,
			key{"egress", "The zones that translated traffic leaves for.", list(text())},
			key{"to", "The new address, for forward with a port if need be.", text("10.4.0.20:8443")},
			key{"address", "The address that clients ask for. By default any of the device's own.", text()},
			key{"hairpin", "Inside zones that may use the forward too.", list(text())},
			key{"to_port", "The device's port that a redirect leads to.", text()},
			key{"internal", "An address or a prefix.", text()}, key{"external", "What it is to the outside.", text()},
			key{"direction", "Which way a static or netmap entry translates.", word("both", "in", "out")},
		))},
		key{"tests", "What must stay true. A failing test refuses the policy.", list(object(
			required(source), required(dest), service, family, devices, comment, key{"expect!", "For every flow that the test describes.", word("allow", "deny")},
		))},
	)
	root.Schema, root.Title = "http://json-schema.org/draft-07/schema#", "A Sluice policy"
	return root
}
