package analyze_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/policytest"
	"sluice/internal/program"
)

const seeds = 100

func named(text string) []policy.File { return []policy.File{{Name: "p.yaml", Text: text}} }

func load(t *testing.T, text string) *analyze.Revision {
	t.Helper()
	r, err := analyze.Load(named(text), nil)
	if err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	return r
}

func evaluator(r *analyze.Revision, device string, members program.Members) *analyze.Evaluator {
	return &analyze.Evaluator{Policy: r.Policy, Device: r.Policy.Devices[device], Members: members}
}

// given returns the live members that an example's words ask for.
func given(words string, h packet.Header) program.Members {
	members := program.Members{}
	for _, group := range []string{"l0", "l1"} {
		for end, addr := range map[string]netip.Addr{"source": h.Src, "destination": h.Dst} {
			if strings.Contains(words, "its "+end+" in "+group) {
				members[group] = members[group].Union(addrset.OfAddrs(addr))
			}
		}
	}
	return members
}

// flowAt returns a random flow whose own end, if it has one, is at an address that the device can have.
func flowAt(r policytest.Rand, device int) packet.Flow {
	f := policytest.Flow(r)
	if f.In == "" {
		f.Src = policytest.OwnAddress(device, f.Family())
	} else if f.Out == "" {
		f.Dst = policytest.OwnAddress(device, f.Family())
	}
	return f
}

func TestDiffAgreesWithTheEvaluator(t *testing.T) {
	examples := 0
	for seed := range seeds {
		r := policytest.Seed(seed)
		draft := policytest.NewDraft(r, 2, 6)
		was, now := draft.Files()[0].Text, draft.Edit(r).Files()[0].Text
		before, after := load(t, was), load(t, now)
		diff := analyze.Compare(before, after)
		fail := func(format string, args ...any) {
			t.Fatalf("seed %d: %s\n%s\n%s", seed, fmt.Sprintf(format, args...), was, now)
		}

		// An interface that becomes a bridge, or stops being one, is reported as that and not by its flows.
		onBridge := func(device string, f packet.Flow) bool {
			a, b := before.Policy.Devices[device], after.Policy.Devices[device]
			changed := a.IsBridge(f.In) != b.IsBridge(f.In) || a.IsBridge(f.Out) != b.IsBridge(f.Out)
			if changed && !slices.Contains(diff.Bridges, device) {
				fail("the bridges of %s change, but the diff does not say so", device)
			}
			return changed || a.IsBridge(f.In) || a.IsBridge(f.Out)
		}

		for opens, changes := range map[bool][]analyze.Change{true: diff.Opened, false: diff.Closed} {
			for _, c := range changes {
				if onBridge(c.Devices[0], c.Example) {
					continue
				}
				examples++
				members := given(c.Given, c.Example.Header)
				old, verdict := evaluator(before, c.Devices[0], members).Filter(c.Example), evaluator(after, c.Devices[0], members).Filter(c.Example)
				if old.Action.Refuses() != opens || verdict.Action.Refuses() == opens || c.Line == 0 {
					fail("the example of %+v goes from %s to %s", c, old.Action, verdict.Action)
				}
			}
		}
		for _, c := range diff.Translated {
			members := given(c.Given, c.Example.Header)
			a, b := evaluator(before, c.Devices[0], members), evaluator(after, c.Devices[0], members)
			if !onBridge(c.Devices[0], c.Example) && a.DNAT(c.Example).Action == b.DNAT(c.Example).Action && a.SNAT(c.Example).Action == b.SNAT(c.Example).Action {
				fail("the example of %+v is translated as before", c)
			}
		}

		for i := range 2 {
			name, members := policytest.DeviceName(i), policytest.Members(r)
			a, b := evaluator(before, name, members), evaluator(after, name, members)
			for range 200 {
				f := flowAt(r, i)
				refused, changes := b.Filter(f).Action.Refuses(), diff.Opened
				if refused {
					changes = diff.Closed
				}
				if !onBridge(name, f) && a.Filter(f).Action.Refuses() != refused && !slices.ContainsFunc(changes, func(c analyze.Change) bool { return slices.Contains(c.Devices, name) }) {
					fail("%#v changes on %s, but the diff does not say so", f, name)
				}
			}
		}
	}
	if examples < seeds {
		t.Errorf("only %d examples were checked", examples)
	}
}

func TestRemovingAnIdleEntryChangesNoFlow(t *testing.T) {
	kinds := map[string]int{"is shadowed": 0, "is redundant": 0, "no device can match": 0}
	for seed := range seeds / 2 {
		text := policytest.NewDraft(policytest.Seed(seed), 2, 8).Files()[0].Text
		before := load(t, text)
		for _, w := range before.Warnings() {
			for kind := range kinds {
				lines := strings.Split(text, "\n")
				if !strings.Contains(w.Message, kind) || !strings.HasPrefix(lines[w.Line-1], "  - ") {
					continue
				}
				kinds[kind]++
				diff := analyze.Compare(before, load(t, strings.Join(slices.Delete(lines, w.Line-1, w.Line), "\n")))
				if changes := slices.Concat(diff.Opened, diff.Closed, diff.Translated); len(changes) > 0 {
					t.Fatalf("seed %d: %s\nbut its removal changes %+v\n%s", seed, w, changes[0], text)
				}
			}
		}
	}
	for kind, count := range kinds {
		if count == 0 {
			t.Errorf("no warning said %q", kind)
		}
	}
}

// A test of one flow on one device has the verdict that the evaluator gives on the interfaces of its zones.
func TestPolicyTestsAgreeWithTheEvaluator(t *testing.T) {
	passed := map[string]int{}
	for seed := range 2 * seeds {
		r := policytest.Seed(seed)
		// A test takes every device as enforcing.
		text, h := strings.ReplaceAll(policytest.NewDraft(r, 1, 8).Files()[0].Text, ", mode: adopted", ""), policytest.Header(r)
		revision := load(t, text)
		p, d := revision.Policy, revision.Policy.Devices["d0"]
		src, dst := p.Owner(h.Src), p.Owner(h.Dst)
		if src == nil || dst == nil || !d.Forwards() || len(d.Home(src))*len(d.Home(dst)) == 0 {
			continue
		}
		holds := map[string]bool{"allow": true, "deny": true}
		for facts := range 16 {
			members := program.Members{}
			for bit, addr := range []netip.Addr{h.Src, h.Dst, h.Src, h.Dst} {
				if group := fmt.Sprint("l", bit/2); facts>>bit&1 == 1 {
					members[group] = members[group].Union(addrset.OfAddrs(addr))
				}
			}
			for _, in := range d.Home(src) {
				for _, out := range d.Home(dst) {
					// A test covers every source port. These are the ones that random rules tell apart.
					for _, h.SrcPort = range []uint16{1, 22, 53, 1024} {
						refused := evaluator(revision, "d0", members).Filter(packet.Flow{Header: h, In: string(in.Pattern), Out: string(out.Pattern)}).Action.Refuses()
						holds["deny"], holds["allow"] = holds["deny"] && refused, holds["allow"] && (facts != 0 || !refused)
					}
				}
			}
		}
		service := h.Service().String()
		if h.Proto.IsICMP() {
			service = fmt.Sprintf("%s/%d", h.Proto, h.DstPort)
		}
		for expect, want := range holds {
			test := fmt.Sprintf("tests: {source: '%s:%s', dest: '%s:%s', service: %s, devices: d0, expect: %s}\n", src.Name, h.Src, dst.Name, h.Dst, service, expect)
			_, err := analyze.Check(named(text+test), nil)
			if (err == nil) != want || err != nil && !strings.Contains(err.Error(), "this test expects "+expect) {
				t.Fatalf("seed %d: the evaluator says %t, and the test %v\n%s", seed, want, err, text+test)
			}
			if want {
				passed[expect]++
			}
		}
	}
	if passed["allow"] < 5 || passed["deny"] < 5 {
		t.Errorf("too few tests passed: %v", passed)
	}
}

func TestARuleThatOverrulesManyIsOneChange(t *testing.T) {
	head, rules := "zones: {net: {default: true}, srv: {subnets: 10.4.0.0/24}}\ngroups: {bad: {type: asn, members: 64500}}\n"+
		"devices: {edge: {class: firewall, bindings: {net: eth0, srv: eth1}}}\nrules:\n", ""
	for port := range 200 {
		rules += fmt.Sprintf("  - {action: accept, source: net, dest: 'srv:10.4.0.%d', service: tcp/%d}\n", port, 1000+port)
	}
	open, blocked := load(t, head+rules), load(t, head+"  - {action: drop, source: 'net:+bad', dest: all}\n"+rules)
	for _, changes := range [][]analyze.Change{analyze.Compare(open, blocked).Closed, analyze.Compare(blocked, open).Opened} {
		if len(changes) != 1 || changes[0].Line != 5 || fmt.Sprint(changes[0].Source, changes[0].Service) != "[net:+bad]any service, as far as other entries permit it" {
			t.Fatalf("the changes are %+v", changes)
		}
		example, members := changes[0].Example, program.Members{"bad": addrset.OfAddrs(changes[0].Example.Src)}
		if evaluator(open, "edge", members).Filter(example).Action.Refuses() || !evaluator(blocked, "edge", members).Filter(example).Action.Refuses() {
			t.Errorf("%v is no example", example)
		}
	}
}

// Long lists are screened before any diagram is built, which the short ones of random policies never are.
func TestLongListsGiveTheSameChangesAndWarnings(t *testing.T) {
	r := policytest.Seed(1)
	rule := func() string {
		first := 1 + r.IntN(60)
		return fmt.Sprintf("  - {action: %s, source: net, dest: 'srv:10.4.0.%d-10.4.0.%d', service: tcp/%d}\n", policytest.Pick(r, "accept", "drop"), first, first+r.IntN(3), 1+r.IntN(4))
	}
	head, rules := "zones: {net: {default: true}, srv: {subnets: 10.4.0.0/24}}\ndevices: {edge: {class: firewall, bindings: {net: eth0, srv: eth1}}}\nrules:\n", make([]string, 150)
	for i := range rules {
		rules[i] = rule()
	}
	verdicts := func(revision *analyze.Revision) (accepted []bool) {
		e := evaluator(revision, "edge", nil)
		for n := range 64 * 4 {
			h := packet.Header{Proto: packet.TCP, Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.AddrFrom4([4]byte{10, 4, 0, byte(n / 4)}), DstPort: uint16(1 + n%4)}
			accepted = append(accepted, !e.Filter(packet.Flow{Header: h, In: "eth0", Out: "eth1"}).Action.Refuses())
		}
		return accepted
	}
	before := load(t, head+strings.Join(rules, ""))
	was, warnings := verdicts(before), before.Warnings()
	for i, text := range rules {
		after := load(t, head+strings.Join(slices.Delete(slices.Clone(rules), i, i+1), ""))
		diff, same := analyze.Compare(before, after), slices.Equal(was, verdicts(after))
		warned := slices.ContainsFunc(warnings, func(w policy.Problem) bool { return w.Line == i+4 })
		if same != (len(diff.Opened)+len(diff.Closed) == 0) || warned && !same {
			t.Fatalf("without %s the verdicts are the same: %t; warned: %t; the diff is %+v", text, same, warned, diff)
		}
	}
	if len(warnings) < 20 {
		t.Errorf("only %d warnings", len(warnings))
	}
}
