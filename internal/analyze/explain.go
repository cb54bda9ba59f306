package analyze

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// Question is a flow in the operator's words.
type Question struct {
	From       string `json:"from" doc:"An address, or fw for the device itself"`
	To         string `json:"to" doc:"An address, or fw for the device itself"`
	Service    string `json:"service" example:"tcp/22"`
	SourcePort uint16 `json:"source_port,omitempty"`
	In         string `json:"in,omitempty"`
	Out        string `json:"out,omitempty"`
}

// Explanation is one device's answer to a Question.
type Explanation struct {
	Verdict packet.Verb `json:"verdict"`
	Device  string      `json:"device"`
	// Origin is the entry that gave the verdict, if one did.
	*policy.Origin
	Reason string `json:"reason"`
	// Flow is what was judged, after DNAT.
	Flow        packet.Flow `json:"flow"`
	SourceZones []string    `json:"source_zones"`
	DestZones   []string    `json:"dest_zones"`
	// LiveGroups are those whose membership could change the answer.
	LiveGroups   []string     `json:"live_groups"`
	Limit        string       `json:"limit,omitempty"`
	Translations []Translated `json:"translations"`
	// HeldFor names the devices that a hold on the flow is waiting for.
	HeldFor []string `json:"held_for,omitempty"`
	// Caveat says why the real device may be doing something else.
	Caveat string `json:"caveat,omitempty"`
	// Membership says of each of LiveGroups which end is in it now.
	Membership []string `json:"membership,omitempty"`
	// FoundFirewall says what is known of another firewall on the machine, which the flow must pass too.
	FoundFirewall string `json:"found_firewall,omitempty"`
	// Undecided says that such a firewall's own rules have the last word.
	Undecided bool `json:"undecided,omitempty"`
	// Perhaps says that the flow may well take a way that does not cross the device.
	Perhaps bool `json:"perhaps_on_the_way,omitempty"`

	// left is the header after both translations.
	left packet.Header
}

// Translated is a translation that applies to a flow.
type Translated struct {
	policy.Origin
	Action string `json:"action"`
}

// Situation is what only a running fleet knows about a device. The zero value knows nothing.
type Situation struct {
	Members   program.Members
	Addresses addrset.Set
	// Running is the program with its holds, and HeldFor what those wait for.
	Running *program.Program
	HeldFor []string
	Blocked addrset.Set
	Paused  bool
	// Firewalls names the others that are active on the machine.
	Firewalls []string
}

// Explain says what a device does with a flow.
func (r *Revision) Explain(d *policy.Device, q Question, now Situation) (Explanation, error) {
	x := explainer{
		Evaluator: &Evaluator{Policy: r.Policy, Device: d, Members: now.Members, Server: r.Server},
		question:  q, now: now, own: d.Addresses.Union(now.Addresses), target: r.Devices[d.Name].Program,
	}
	flow, err := x.ends()
	if err != nil {
		return Explanation{}, err
	}
	headers, err := x.headers(flow.Header)
	if err != nil {
		return Explanation{}, err
	}
	var first Explanation
	for i, h := range headers {
		flow.Header = h
		if answer := x.explain(flow); i == 0 {
			first = answer
		} else if answer.Verdict != first.Verdict {
			return Explanation{}, fmt.Errorf("%s has no single answer: %s gives %s and %s gives %s; ask about one of them",
				q.Service, headers[0].Service(), first.Verdict, h.Service(), answer.Verdict)
		}
	}
	return first, nil
}

type explainer struct {
	*Evaluator
	question Question
	now      Situation
	own      addrset.Set
	target   *program.Program
}

// ends reads the question's addresses, and fills in the interfaces.
func (x explainer) ends() (f packet.Flow, err error) {
	q := x.question
	family := packet.IPv4
	for _, end := range []struct {
		flag, text string
		into       *netip.Addr
	}{{"from", q.From, &f.Src}, {"to", q.To, &f.Dst}} {
		if end.text == policy.FW {
			continue
		}
		if *end.into, err = addrset.ParseAddr(end.text); err != nil {
			return f, fmt.Errorf("--%s: %w, or fw for the device itself", end.flag, err)
		}
		family = packet.FamilyOf(*end.into)
	}
	if f.Src.IsValid() && packet.FamilyOf(f.Src) != family {
		return f, errors.New("--from and --to are of different families; give two IPv4 or two IPv6 addresses")
	}
	if q.From == policy.FW && q.In != "" || q.To == policy.FW && q.Out != "" {
		return f, errors.New("the device's own end has no interface; leave out --in with --from fw, and --out with --to fw")
	}

	f.In, f.Out = x.route(f.Src, q.In), x.route(f.Dst, q.Out)
	if !x.Device.Forwards() && x.own.IsZero() && f.In != "" && q.Out == "" {
		f.Out = "" // The host's address is not known, but nothing else would reach it.
	}
	f.Src, f.Dst = cmp.Or(f.Src, x.ownAddress(family)), cmp.Or(f.Dst, x.ownAddress(family))
	return f, nil
}

// route returns the interface of an end, or none if the end is the device's own.
func (x explainer) route(a netip.Addr, given string) string {
	switch {
	case given != "":
		return given
	case !a.IsValid() || x.own.Contains(a):
		return ""
	}
	return x.Home(a)
}

func (x explainer) ownAddress(family packet.Family) netip.Addr {
	for _, known := range []addrset.Set{x.Device.Addresses, x.own} {
		if addrs := family.Part(known); !addrs.IsZero() {
			return addrs.First()
		}
	}
	return family.Part(addrset.All).First()
}

// headers returns one header for each protocol and port of the question's service.
func (x explainer) headers(h packet.Header) (headers []packet.Header, err error) {
	services, err := x.Policy.Service(x.question.Service)
	if err != nil {
		return nil, fmt.Errorf("--service: %w", err)
	}
	for _, s := range services {
		h.Proto, h.DstPort, h.SrcPort = s.Proto, s.Ports.First, 0
		switch {
		case !s.Proto.Family().Includes(h.Family()):
			continue
		case s.Proto.IsICMP() && s.Ports == packet.AnyPort:
			h.DstPort = map[packet.Proto]uint16{packet.ICMP: 8, packet.ICMPv6: 128}[s.Proto]
		case s.Proto.HasPorts() && s.Ports.First != s.Ports.Last:
			return nil, fmt.Errorf("--service: %s is more than one port; name one, like %s/%d", s, s.Proto, max(s.Ports.First, 1))
		case s.Proto.HasPorts():
			h.SrcPort = cmp.Or(x.question.SourcePort, packet.EphemeralPort)
		}
		headers = append(headers, h)
	}
	if headers == nil {
		return nil, fmt.Errorf("--service: %s does not run over %s; change the service or the addresses", x.question.Service, h.Family())
	}
	return headers, nil
}

func (x explainer) afterDNAT(f packet.Flow, action packet.Action) packet.Flow {
	f.Header = action.Rewrite(f.Header, x.ownAddress(f.Family()))
	if f.Out = ""; action.Verb != packet.Redirect {
		f.Out = x.route(f.Dst, x.question.Out)
	}
	return f
}

func (x explainer) explain(arriving packet.Flow) Explanation {
	f := arriving
	dnat := x.DNAT(f)
	if dnat.Action != packet.Pass {
		f = x.afterDNAT(f, dnat.Action)
	}
	verdict, snat := x.Filter(f), x.SNAT(f)
	if f.IsICMPError() {
		verdict = Decision{Action: packet.Pass, Reason: "built in: an ICMP error passes if it is about a permitted connection"}
	}
	switch {
	case x.now.Paused:
		verdict = Decision{Action: packet.Pass, Reason: fmt.Sprintf("the machine is paused, and filters nothing; otherwise it would %s the flow (%s)", verdict.Action, verdict.why())}
	case x.now.Blocked.Contains(f.Src) || x.now.Blocked.Contains(f.Dst):
		blocked := map[bool]netip.Addr{true: f.Src, false: f.Dst}[x.now.Blocked.Contains(f.Src)]
		verdict = Decision{Action: packet.Deny, Reason: fmt.Sprintf(`%s is blocked; see "sluice blocks"`, blocked)}
	case verdict.Action.Refuses():
		snat = Decision{Action: packet.Pass}
	}

	out := Explanation{
		Verdict: verdict.Action.Verb, Device: x.Device.Name, Origin: verdict.Origin, Reason: verdict.why(), Flow: f,
		SourceZones: x.zoneNames(f.In, f.Src), DestZones: x.zoneNames(f.Out, f.Dst),
		LiveGroups: slices.Compact(slices.Sorted(slices.Values(slices.Concat(dnat.Groups, verdict.Groups, snat.Groups)))),
	}
	out.left = snat.Action.Rewrite(f.Header, x.egressAddress(f))
	for _, group := range out.LiveGroups {
		if x.Members != nil {
			out.Membership = append(out.Membership, membership(group, x.Members[group], f.Header))
		}
	}
	if verdict.Limit != nil {
		out.Limit = verdict.Limit.String()
	}
	for _, d := range []Decision{dnat, snat} {
		if d.Origin != nil {
			out.Translations = append(out.Translations, Translated{*d.Origin, d.Action.String()})
		}
	}
	if x.now.Running != nil && !verdict.Action.Refuses() && !x.now.Paused {
		if p := program.NewJudge(x.now.Running, x.Members).Follow(arriving, x.afterDNAT); p.Held {
			out.Verdict, out.HeldFor = p.Verdict.Verb, x.now.HeldFor
			out.Reason = "held by the rollout; once that is over, accepted by " + out.Reason
		}
	}
	if x.now.Firewalls != nil && out.Verdict == packet.Accept {
		x.askFound(&out)
	}
	return out
}

func membership(group string, members addrset.Set, h packet.Header) string {
	for _, a := range []netip.Addr{h.Src, h.Dst} {
		if members.Contains(a) {
			return fmt.Sprintf("%s is in %s", a, group)
		}
	}
	return "neither address is in " + group
}

// askFound adds what Sluice has opened for the flow in the machine's other firewalls. It cannot read their own rules.
func (x explainer) askFound(out *Explanation) {
	opening := func(p *program.Program) (string, bool) {
		for _, o := range p.Workloads.Openings {
			if out.Flow.Out == "" && packet.AnyContains(o.Boxes(), out.Flow.Header) {
				return o.Module, true
			}
		}
		return "", false
	}
	found := strings.Join(x.now.Firewalls, " and ")
	name, wanted := opening(x.target)
	switch _, given := opening(cmp.Or(x.now.Running, x.target)); {
	case given:
		out.FoundFirewall = fmt.Sprintf("%s is active, and has an opening for it from module %s", found, name)
	case wanted:
		out.FoundFirewall, out.HeldFor = fmt.Sprintf("%s is active, and the rollout still holds the opening of module %s back from it", found, name), x.now.HeldFor
		out.Undecided = true
	default:
		out.FoundFirewall, out.Undecided = found+" is active, and its own rules decide: Sluice opens nothing there for this flow", true
	}
}

func (x explainer) zoneNames(iface string, a netip.Addr) (names []string) {
	if iface == "" {
		names = append(names, policy.FW)
	}
	for _, z := range x.Zones(iface, a) {
		names = append(names, z.Name)
	}
	return names
}

func (d Decision) why() string {
	why := d.Reason
	if d.Origin != nil {
		why = cite(d.Origin)
	}
	if d.Spared != "" {
		return fmt.Sprintf("the device is adopted, so its own firewall decides; enforcing would %s the flow (%s)", d.Spared, why)
	}
	return why
}

// cite names an entry and its place.
func cite(o *policy.Origin) string {
	kind := map[string]string{"rules": "the rule", "policies": "the policy", "nat": "the nat entry", "management": "management"}[o.Section]
	return cmp.Or(o.What, kind) + " at " + o.Short()
}
