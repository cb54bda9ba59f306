package terraform

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/live"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

// first is the priority of what must come ahead of every rule.
const first int64 = math.MinInt32

func (t *translation) writeGroups() {
	for g := range each[addressGroup](t) {
		groupType, refresh := t.keyword("type", g.Type, string(live.Static), string(live.DNS), string(live.ASN)), t.text(g.Refresh)
		// An empty list is written out: a static group may have no members.
		members := append([]string{}, t.list("members", g.Members)...)
		switch live.Type(groupType) {
		case live.Static:
			if refresh != "" {
				t.invalid("refresh", "a static group is never refreshed; remove it")
			}
		case live.DNS:
			if strings.EqualFold(refresh, "honor_ttl") {
				refresh = ""
			}
		default:
		}
		t.vetName("name", "groups", g.Name, entry{{"type", "static"}, {"members", []string{}}})
		t.vet("members", entry{{"groups", entry{{"g", entry{{"type", groupType}, {"members", members}}}}}})
		t.vet("refresh", entry{{"groups", entry{{"g", entry{{"type", "asn"}, {"members", "1"}, {"refresh", refresh}}}}}})
		t.define("groups", g.Name, entry{{"type", groupType}, {"members", members}, {"refresh", refresh}})
	}
}

// zoneName reads a zone's name where "all" and the device itself will do too.
func (t *translation) zoneName(field, name string) string {
	switch {
	case t.net.own[name]:
		return policy.FW
	case name != policy.All && name != policy.FW && name != "":
		t.vetName(field, "zones", name, entry{})
	}
	return name
}

// selectors reads "zone", or "zone:" and a list of addresses, groups and DNS names with commas between.
func (t *translation) selectors(field, text string) (out []string) {
	name, narrowings, narrowed := strings.Cut(text, ":")
	if isNarrowing(text) {
		t.invalid(field, `%q needs a zone in front; write "ZONE:%s", or "all:%[2]s" for any zone`, text, text)
		return nil
	}
	if name == "" && narrowed {
		t.invalid(field, "%q has no zone before the colon; name one", text)
	}
	if name = t.zoneName(field, name); !narrowed {
		return []string{name}
	}
	for narrowing := range strings.SplitSeq(narrowings, ",") {
		out = append(out, name+":"+t.narrowing(field, strings.TrimSpace(narrowing)))
	}
	return out
}

func isNarrowing(text string) bool {
	head, _, _ := strings.Cut(text, ",")
	_, notAddress := addrset.ParseRange(head)
	return notAddress == nil || strings.HasPrefix(text, "+") || strings.HasPrefix(text, "&")
}

func (t *translation) narrowing(field, text string) string {
	// No group's name has a dot, which tells a DNS name from a group that has yet to be written.
	if !strings.HasPrefix(text, "+") && (!strings.HasPrefix(text, "&") || strings.Contains(text, ".")) {
		t.vet(field, entry{{"rules", entry{{"action", "drop"}, {"source", "all"}, {"dest", "all:" + text}}}})
		return text
	}
	name := text[1:]
	t.vetName(field, "groups", name, entry{{"type", "static"}, {"members", []string{}}})
	if short, prefixed := strings.CutPrefix(name, "asn_"); prefixed && !t.has(groupKind, name) {
		if g, ok := t.objects[key{Kind: groupKind, Name: short}].value.(*addressGroup); ok && strings.EqualFold(t.text(g.Type), string(live.ASN)) {
			name = short
		}
	}
	return "+" + name
}

// services reads a protocol and its ports. Nil is any traffic.
func (t *translation) services(sentProto, portsField string, sentPorts []string) (services []string) {
	proto, ports := strings.ToLower(t.text(sentProto)), t.list(portsField, sentPorts)
	if proto == "" || proto == policy.All {
		if ports != nil {
			t.invalid(portsField, "ports need a protocol; set proto")
		}
		return nil
	}
	if number, err := strconv.ParseUint(proto, 10, 8); err == nil {
		if proto = packet.Proto(number).String(); packet.Proto(number) == packet.ICMP && ports == nil {
			proto = "proto/1" // The name would cover ICMPv6 too.
		}
	} else if proto == "ipv6-icmp" {
		proto = "icmpv6"
	}
	if _, ok := parsed(t, "proto", proto, packet.ParseService); !ok || ports == nil {
		return []string{proto}
	}
	for _, port := range ports {
		services = append(services, proto+"/"+portRange(port))
		parsed(t, portsField, services[len(services)-1], packet.ParseService)
	}
	return services
}

// portRange takes Shorewall's way to write a range too, in which one end may be left out.
func portRange(text string) string {
	if low, high, isRange := strings.Cut(text, ":"); isRange && text != ":" {
		return cmp.Or(low, "0") + "-" + cmp.Or(high, "65535")
	}
	return text
}

// logs reads a log level. Sluice's log has no levels, so each of them turns it on.
func (t *translation) logs(field, sent string) bool {
	if t.text(sent) == "" {
		return false
	}
	levels := strings.Fields("none debug info notice warn warning err error crit alert emerg panic 0 1 2 3 4 5 6 7")
	return t.keyword(field, sent, levels...) != "none"
}

// comment returns free text as one line.
func comment(sent string) string { return strings.Join(strings.Fields(sent), " ") }

func (t *translation) writeRules() {
	// A portgroup is written into the rules that use it. As a service it could replace a built-in name in the operator's files.
	portgroups := map[string][]string{}
	for g := range each[portgroup](t) {
		proto := t.required("proto", g.Proto)
		portgroups[g.Name] = t.services(g.Proto, "ports", g.Ports)
		if whole, err := packet.ParseService(proto); len(g.Ports) == 0 && err == nil && whole[0].Proto.HasPorts() {
			t.invalid("ports", `the list is empty, which would match every port; add one, or write "0-65535"`)
		}
	}
	for r := range each[rule](t) {
		e := entry{{"action", t.keyword("action", r.Action, "drop", "accept", "reject")}}
		for _, end := range []struct {
			field string
			sent  []string
		}{{"source", r.Source}, {"dest", r.Dest}} {
			var selectors []string
			for _, element := range end.sent {
				selectors = append(selectors, t.selectors(end.field, t.required(end.field, element))...)
			}
			if e = append(e, pair{end.field, selectors}); len(end.sent) == 0 {
				t.invalid(end.field, `the list is empty; name a zone, or "all"`)
			}
		}
		var services []string
		if name := t.text(r.Portgroup); name == "" {
			services = t.services(r.Proto, "ports", r.Ports)
		} else if t.needs(portgroupKind, name) {
			services = portgroups[name]
		}
		if r.Priority <= first || r.Priority > math.MaxInt32 {
			t.invalid("priority", "%d is out of range; use a number from %d to %d", r.Priority, first+1, math.MaxInt32)
		}
		t.add("rules", append(e, entry{{"service", services}, {"priority", r.Priority}, {"log", t.logs("log", r.Log)}, {"comment", comment(r.Comment)}}...))
	}
}

// writeIPv6Zones keeps IPv4 out of the ip6 zones that have no subnets to do that.
func (t *translation) writeIPv6Zones() {
	for z := range each[zone](t) {
		if s := t.net.zones[z.Name]; s != nil && s.ipv6 && s.open {
			for _, ends := range [][2]string{{z.Name, policy.All}, {policy.All, z.Name}} {
				t.add("rules", entry{{"action", "drop"}, {"source", ends[0]}, {"dest", ends[1]}, {"family", "ipv4"}, {"priority", first}})
			}
		}
	}
}

// verdict is a policy object once it has been read.
type verdict struct {
	source, dest, action string
	log                  bool
}

func (t *translation) writePolicies() {
	var list []prioritised[verdict]
	for p := range each[zonePolicy](t) {
		list = append(list, prioritised[verdict]{t.at, p.Priority, verdict{
			t.zoneName("source", t.required("source", p.Source)), t.zoneName("dest", t.required("dest", p.Dest)),
			t.keyword("action", p.Action, "drop", "accept", "reject", "continue", "none"), t.logs("log", p.Log),
		}})
		if v := list[len(list)-1].value; v.action == "continue" && v.log {
			t.invalid("log", "logging a policy that continues is not supported by Sluice; log the policy that decides")
		}
	}
	byPriority(list)
	for i, p := range list {
		t.at = p.key
		if p.value.action != "continue" {
			t.addPolicy(p.value)
			continue
		}
		for _, name := range []string{p.value.source, p.value.dest} {
			if name != policy.All && name != policy.FW {
				t.needs(zoneKind, name) // It may put no line in the file for the gate to judge.
			}
		}
		t.continueTo(p.value, list[i+1:])
	}
}

func (t *translation) addPolicy(v verdict) {
	if v.action == "none" {
		v.action = "drop" // It says that there is no such traffic, so a later accept must not let any through.
	}
	t.add("policies", entry{{"source", v.source}, {"dest", v.dest}, {"action", v.action}, {"log", v.log}})
}

// continueTo hands a pair on to the policies of its parent zone. The parent's rules cover it in any
// case, and so would its policies, unless a later one names the child itself.
func (t *translation) continueTo(c verdict, later []prioritised[verdict]) {
	n := &t.net
	forChild := func(p prioritised[verdict]) bool {
		if len(n.lineage(c.dest)) > 1 {
			return p.value.dest == c.dest
		}
		return len(n.lineage(c.source)) > 1 && p.value.source == c.source
	}
	if !slices.ContainsFunc(later, forChild) {
		return
	}
	narrower := func(a, b string) string {
		switch {
		case n.within(a, b):
			return a
		case n.within(b, a):
			return b
		}
		return ""
	}
	for _, p := range later {
		v := p.value
		if v.source, v.dest = narrower(c.source, v.source), narrower(c.dest, v.dest); v.source == "" || v.dest == "" || forChild(p) {
			continue
		}
		if v.action == "continue" {
			continue
		}
		if t.addPolicy(v); v.source == c.source && v.dest == c.dest {
			return
		}
	}
	c.action = "drop"
	t.addPolicy(c)
}
