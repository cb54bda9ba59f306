package terraform

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"sluice/internal/packet"
	"sluice/internal/policy"
)

// A whitelist entry accepts nothing: it exempts flows from the entries after it, and the rules then
// judge them. A policy has no such action, so each later entry is written less what was exempted.

// match is a set of flows that one rule can express.
type match struct {
	source, dest       []string
	notSource, notDest []string
	// services and sourcePorts are nil for any.
	services    []packet.Service
	sourcePorts []packet.Range
}

// maxMatches bounds the rules for one entry. Each exemption that names several things multiplies them.
const maxMatches = 256

var everywhere = []string{policy.All}

// listing is a blrule object once it has been read.
type listing struct {
	match
	action, comment string
	log             bool
}

func (t *translation) writeBlacklist() {
	var list []prioritised[listing]
	for b := range each[blrule](t) {
		list = append(list, prioritised[listing]{t.at, b.Priority, t.readListing(b)})
	}
	byPriority(list)
	var exempt []prioritised[listing]
	written := map[key]bool{}
	for _, l := range list {
		if t.at = l.key; l.value.action == "whitelist" {
			exempt = append(exempt, l)
			continue
		}
		matches := []match{l.value.match}
		for _, e := range exempt {
			var rest []match
			for _, m := range matches {
				rest = append(rest, m.minus(e.value.match)...)
			}
			if matches = rest; len(matches) > maxMatches {
				t.conflict([]key{e.key}, "the whitelist entries ahead of it would split it into more than %d rules; join some through an address group", maxMatches)
				return
			}
		}
		for _, m := range matches {
			t.add("rules", m.rule(l.value))
			written[l.key] = true
		}
		for _, e := range exempt {
			written[e.key] = written[e.key] || excluded(matches, e.value.match)
		}
	}
	// An entry that has left no trace still has its names judged by the gate, which also warns that it is idle.
	for _, l := range list {
		if t.at, l.value.action = l.key, "drop"; !written[l.key] {
			t.add("rules", append(l.value.rule(l.value), pair{"devices", noDevice}))
		}
	}
}

func (t *translation) readListing(b *blrule) listing {
	l := listing{action: t.keyword("action", b.Action, "drop", "reject", "whitelist"), comment: comment(b.Comment), log: t.logs("log", b.Log)}
	if l.action == "whitelist" && l.log {
		t.invalid("log", "logging a whitelist entry is not supported by Sluice; log the rule that accepts the flow")
	}
	end := func(field, sent string) []string {
		text := cmp.Or(t.text(sent), policy.All)
		if text == policy.All && sent != "" && t.text(sent) == "" {
			t.invalid(field, `%q is empty, which would match everything; write "all" if that is meant`, sent)
		}
		if isNarrowing(text) {
			text = policy.All + ":" + text
		}
		return t.selectors(field, text)
	}
	l.source, l.dest = end("source", b.Source), end("dest", b.Dest)
	for _, text := range t.services(b.Proto, "dport", b.Dport) {
		services, _ := packet.ParseService(text) // Its faults have been noted.
		l.services = append(l.services, services...)
	}
	for _, text := range t.list("sport", b.Sport) {
		ports, _ := parsed(t, "sport", portRange(text), packet.ParsePorts)
		l.sourcePorts = append(l.sourcePorts, ports)
	}
	if l.sourcePorts != nil && (l.services == nil || !l.services[0].Proto.HasPorts()) {
		t.invalid("sport", "source ports need a protocol that has them; set proto to tcp, udp or sctp")
	}
	return l
}

// minus returns the flows of m that differ from those of an exemption in at least one respect.
func (m match) minus(e match) (out []match) {
	shared, others := m.services, []packet.Service(nil)
	if e.services != nil {
		others = servicesMinus(m.services, e.services)
		if shared = servicesMinus(m.services, others); shared == nil {
			return []match{m}
		}
	}
	if others != nil {
		rest := m
		rest.services = others
		out = append(out, rest)
	}
	m.services = shared
	if rest := m; !slices.Equal(e.source, everywhere) {
		rest.notSource = slices.Concat(m.notSource, e.source)
		out = append(out, rest)
	}
	if rest := m; !slices.Equal(e.dest, everywhere) {
		rest.notDest = slices.Concat(m.notDest, e.dest)
		out = append(out, rest)
	}
	if rest := m; e.sourcePorts != nil {
		if m.sourcePorts == nil {
			m.sourcePorts = []packet.Range{packet.AnyPort}
		}
		if rest.sourcePorts = rangesMinus(m.sourcePorts, e.sourcePorts); rest.sourcePorts != nil {
			out = append(out, rest)
		}
	}
	return out
}

// excluded reports whether some matches between them name both ends of an exemption.
func excluded(matches []match, e match) bool {
	var all match
	for _, m := range matches {
		all.notSource, all.notDest = append(all.notSource, m.notSource...), append(all.notDest, m.notDest...)
	}
	named := func(not, end []string) bool {
		return slices.Equal(end, everywhere) || !slices.ContainsFunc(end, func(s string) bool { return !slices.Contains(not, s) })
	}
	return named(all.notSource, e.source) && named(all.notDest, e.dest)
}

func rangesMinus(ranges, cuts []packet.Range) []packet.Range {
	for _, c := range cuts {
		var rest []packet.Range
		for _, r := range ranges {
			if r.First < c.First {
				rest = append(rest, packet.Range{First: r.First, Last: min(r.Last, c.First-1)})
			}
			if r.Last > c.Last {
				rest = append(rest, packet.Range{First: max(r.First, c.Last+1), Last: r.Last})
			}
		}
		ranges = rest
	}
	return ranges
}

// servicesMinus takes nil services for any traffic, and returns nil for none.
func servicesMinus(services, cuts []packet.Service) (out []packet.Service) {
	if services == nil {
		for proto := range math.MaxUint8 + 1 {
			services = append(services, packet.Service{Proto: packet.Proto(proto), Ports: packet.AnyPort})
		}
	}
	for _, s := range services {
		ranges := []packet.Range{s.Ports}
		for _, c := range cuts {
			if c.Proto == s.Proto {
				ranges = rangesMinus(ranges, []packet.Range{c.Ports})
			}
		}
		for _, r := range ranges {
			if !s.Proto.IsICMP() || r.First <= math.MaxUint8 {
				out = append(out, packet.Service{Proto: s.Proto, Ports: r})
			}
		}
	}
	return out
}

func (m match) rule(l listing) entry {
	var services, sourcePorts []string
	for _, s := range m.services {
		switch {
		case s.Proto == packet.ICMP && s.Ports == packet.AnyPort:
			services = append(services, "proto/1") // The name would cover ICMPv6 too.
		case s.Proto.IsICMP() && s.Ports != packet.AnyPort:
			for icmpType := s.Ports.First; icmpType <= min(s.Ports.Last, math.MaxUint8); icmpType++ {
				services = append(services, fmt.Sprintf("%s/%d", s.Proto, icmpType))
			}
		default:
			services = append(services, s.String())
		}
	}
	for _, r := range m.sourcePorts {
		sourcePorts = append(sourcePorts, r.String())
	}
	return entry{
		{"action", l.action}, {"source", m.source}, {"not_source", m.notSource}, {"dest", m.dest}, {"not_dest", m.notDest},
		{"service", services}, {"source_port", sourcePorts}, {"priority", first}, {"log", l.log}, {"comment", l.comment},
	}
}
