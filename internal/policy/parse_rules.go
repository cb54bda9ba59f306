package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/text/unicode/norm"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// selectors reads a list of selectors.
func (p *parser) selectors(n node) []Selector {
	return values(n, func(text string) (Selector, error) { return p.selector(text, n.pos()) })
}

func (p *parser) selector(text string, at Pos) (Selector, error) {
	zone, narrowing, narrowed := strings.Cut(text, ":")
	s := Selector{Zone: strings.TrimSpace(zone)}
	if s.Zone != FW && s.Zone != All {
		if _, err := lookUp("zone", p.Zones, s.Zone, FW, All); err != nil {
			group := strings.TrimPrefix(text, "+")
			if _, notAddress := addrset.ParseRange(text); notAddress == nil {
				err = fmt.Errorf("an address needs its zone before it; write \"ZONE:%s\", or \"all:%s\" for any zone", text, text)
			} else if p.Groups[group] != nil {
				err = fmt.Errorf("a group needs its zone before it; write \"ZONE:+%s\", or \"all:+%s\" for any zone", group, group)
			}
			return s, err
		}
	}
	var err error
	switch narrowing = strings.TrimSpace(narrowing); {
	case !narrowed:
	case strings.HasPrefix(narrowing, "+"):
		s.Group, err = lookUp("group", p.Groups, narrowing[1:])
	case strings.HasPrefix(narrowing, "&"):
		s.Group, err = p.nameGroup(narrowing[1:], at)
	case p.Groups[narrowing] != nil:
		err = fmt.Errorf("a group is marked with +; write \"%s:+%s\"", s.Zone, narrowing)
	case dnsName.MatchString(narrowing) && strings.Contains(narrowing, "."):
		err = fmt.Errorf("a DNS name is marked with &; write \"%s:&%s\"", s.Zone, narrowing)
	default:
		var r addrset.Range
		if r, err = addrset.ParseRange(narrowing); err == nil {
			s.Addrs = addrset.New(r)
		}
	}
	return s, err
}

// end reads "source" or "dest" with its exclusions. Exclusions alone start from everywhere.
func (p *parser) end(o *object, key string, required bool) End {
	end := End{Any: Anywhere.Any, Not: p.selectors(o.get("not_" + key))}
	if o.get(key).present() || required && !o.get("not_"+key).present() {
		end.Any = p.selectors(o.need(key, All))
	}
	return end
}

func asFamily(text string) (packet.Family, error) {
	switch strings.ToLower(text) {
	case "ipv4", "4":
		return packet.IPv4, nil
	case "ipv6", "6":
		return packet.IPv6, nil
	case "both":
		return packet.BothFamilies, nil
	}
	return 0, Unknown("family", text, []string{"ipv4", "ipv6", "both"})
}

func (p *parser) traffic(o *object) packet.Traffic {
	t := packet.Traffic{
		Family:   value(o.get("family"), asFamily),
		Services: p.services(o.get("service")),
		SrcPorts: values(o.get("source_port"), packet.ParsePorts),
	}
	if s, found := portless(t.Services); found && t.SrcPorts != nil {
		o.get("source_port").fail("%s has no source port; give it a rule of its own", s)
	}
	return t
}

func portless(services []packet.Service) (packet.Service, bool) {
	for _, s := range services {
		if !s.Proto.HasPorts() {
			return s, true
		}
	}
	return packet.Service{}, false
}

func origin(o *object, section string) Origin {
	return Origin{Pos: o.pos(), Section: section, Comment: remark(o.get("comment"))}
}

// remark reads free text, which may be empty.
func remark(n node) string {
	if !n.present() || n.isNull() || n.Value == "" && len(n.Content) == 0 {
		return ""
	}
	return norm.NFC.String(value(n, asText))
}

func (p *parser) rule(o *object, section string) *Rule {
	return &Rule{
		Origin:  origin(o, section),
		Action:  packet.Action{Verb: value(o.need("action", "accept"), oneOf("action", packet.Accept, packet.Drop, packet.Reject))},
		Source:  p.end(o, "source", true),
		Dest:    p.end(o, "dest", true),
		Traffic: p.traffic(o),
		Devices: p.scope(o.get("devices")),
		Log:     value(o.get("log"), asBool),
	}
}

func (p *parser) readManagement(parts []node) {
	for _, o := range listed("management", parts) {
		o.only("source", "service", "comment").need("service", "ssh")
		p.Management = append(p.Management, &Rule{
			Origin: origin(o, "management"), Action: packet.Pass, Traffic: p.traffic(o),
			Source: p.end(o, "source", true), Dest: zonesEnd([]string{FW}),
		})
	}
}

const maxRules = 100_000

func (p *parser) readRules(parts []node) {
	for i, o := range listed("this rule", parts) {
		if i == maxRules {
			o.fail("the policy has more than %d rules; put addresses that share a rule into a group", maxRules)
			return
		}
		o.only("action", "source", "dest", "not_source", "not_dest", "service", "source_port", "family",
			"devices", "priority", "log", "comment", "limit")
		r := p.rule(o, "rules")
		r.Priority = value(o.get("priority"), func(text string) (int, error) {
			n, err := strconv.ParseInt(text, 10, 32)
			if err != nil {
				err = fmt.Errorf("%q is not a priority; write a whole number, where lower comes first and the default is 0", text)
			}
			return int(n), err
		})
		if limit := o.get("limit"); limit.present() {
			if r.Limit = readLimit(limit); r.Action.Refuses() {
				limit.fail("a limit bounds what a rule accepts; remove it, or make the action accept")
			}
		}
		p.Rules = append(p.Rules, r)
	}
	slices.SortStableFunc(p.Rules, func(a, b *Rule) int { return cmp.Compare(a.Priority, b.Priority) })
}

const (
	defaultBurst = 5
	// maxBurst keeps a day's worth of nanoseconds times the burst within the kernel's 64 bits.
	maxBurst = 100_000
)

func readLimit(n node) *packet.Limit {
	o := n.object("limit").only("rate", "burst", "per")
	limit := value(o.need("rate", "3/min"), asRate)
	limit.Burst = cmp.Or(value(o.get("burst"), func(text string) (uint32, error) {
		burst, err := strconv.ParseUint(text, 10, 32)
		if err != nil || burst == 0 || burst > maxBurst {
			return 0, fmt.Errorf("%q is not a burst; write a number from 1 to %d", text, maxBurst)
		}
		return uint32(burst), nil
	}), defaultBurst)
	limit.PerSource = value(o.get("per"), oneOf("value for per", "source", "rule")) == "source"
	return &limit
}

func asRate(text string) (packet.Limit, error) {
	countText, unit, _ := strings.Cut(strings.ToLower(text), "/")
	count, err := strconv.ParseUint(strings.TrimSpace(countText), 10, 24)
	period := map[string]time.Duration{
		"s": time.Second, "sec": time.Second, "second": time.Second, "m": time.Minute, "min": time.Minute, "minute": time.Minute,
		"h": time.Hour, "hour": time.Hour, "d": 24 * time.Hour, "day": 24 * time.Hour,
	}[strings.TrimSpace(unit)]
	if err != nil || count == 0 || period == 0 {
		return packet.Limit{}, fmt.Errorf("%q is not a rate; write a count above zero and a unit, like 10/sec, 3/min, 100/hour or 5/day", text)
	}
	return packet.Limit{Count: uint32(count), Period: period}, nil
}

func (p *parser) readPolicies(parts []node) {
	for _, o := range listed("this policy", parts) {
		p.Policies = append(p.Policies, p.rule(o.only("source", "dest", "action", "family", "devices", "log", "comment"), "policies"))
	}
}

func (p *parser) readTests(parts []node) {
	for _, o := range listed("this test", parts) {
		o.only("source", "dest", "service", "family", "expect", "devices", "comment")
		p.Tests = append(p.Tests, &Test{
			Pos:     o.pos(),
			Source:  p.end(o, "source", true).Any,
			Dest:    p.end(o, "dest", true).Any,
			Traffic: p.traffic(o),
			Allow:   value(o.need("expect", "deny"), oneOf("expectation", "allow", "deny")) == "allow",
			Devices: p.scope(o.get("devices")),
		})
	}
}
