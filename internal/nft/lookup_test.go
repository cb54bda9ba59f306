package nft_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"sluice/internal/nft"
	"sluice/internal/packet"
	"sluice/internal/policytest"
	"sluice/internal/program"
)

// lower takes turns between the usual ruleset and one in which all that can be in a map is.
func lower(seed int, p *program.Program) *nft.Ruleset {
	if seed%2 == 1 {
		return nft.LowerEagerly(p)
	}
	return nft.Lower(p)
}

// Rules that overlap often have the same verdict, so only the counters show that it was the first which decided.
func TestTheFirstMatchCountsInLongLists(t *testing.T) {
	t.Parallel()
	rig, seen := newRig(newDevice(t)), map[string]int{}
	for seed := range *policies / 6 {
		r := policytest.Seed(seed)
		text := policytest.NewDraft(r, 1, 6).WithLists(r).Files()[0].Text
		p, members := load(t, strings.ReplaceAll(text, ", mode: adopted", "")).Devices["d0"].Program, policytest.Members(r)
		rig.check(rig.Remove())
		rig.apply(lower(seed, p).WithMembers(members))
		judge := program.NewJudge(p, members)
		// hits and kinds are by the rule that should have counted, and overlaps counts where a later narrow one matched too.
		hits, overlaps, kinds, rejected := map[string]int{}, map[string]int{}, map[string][]string{}, 0
		for range flowsPerPolicy {
			f, via := policytest.Flow(r), policytest.Pick(r, "eth0", "eth1", "wg0")
			if f.Out != "" {
				f.Out = via
			}
			passage := judge.Follow(f, route(via))
			want, ok := expect(f, passage)
			if !ok || p.Builtins.IsBridge(f.In) {
				continue
			}
			if got := rig.send(f, via); !agree(f, got, want) {
				t.Fatalf("seed %d, %+v:\nthe kernel gives  %+v\nthe program gives %+v\n%s", seed, f, got, want, text)
			}
			if want.Verdict == packet.Reject {
				rejected++
			}
			for stage, met := range [...]bool{f.In != "", !p.Builtins.Pass(passage.Judged), passage.Passes() && passage.Judged.Out != ""} {
				table, judged := p.Tables[stage], map[bool]packet.Flow{true: f, false: passage.Judged}[program.Stage(stage) == program.DNAT]
				_, first := judge.DecideBy(table, judged)
				if !met || first == nil {
					continue
				}
				hits[first.ID]++
				kinds[first.ID] = append(kinds[first.ID], fmt.Sprint(f.Family(), " ", first.Action.Verb))
				others := slices.DeleteFunc(slices.Clone(table.Rules), func(r *program.Rule) bool { return r.ID == first.ID })
				if _, second := judge.DecideBy(table.WithRules(others), judged); second != nil && second.Dest.Any[0].Narrowed() {
					overlaps[first.ID]++
				}
			}
		}

		for _, c := range must(rig.Counters()) {
			if hits[c.Counts] -= int(c.Packets); c.InMap() {
				for _, kind := range kinds[c.Counts] {
					seen[kind]++
				}
				seen["overlapping"] += overlaps[c.Counts]
				kinds[c.Counts], overlaps[c.Counts] = nil, 0
			}
		}
		for id, missing := range hits {
			if missing < 0 && p.Tables[program.SNAT].RuleIDs()[id] && rejected+missing >= 0 {
				rejected += missing // The answer to a rejected packet meets these rules too.
			} else if missing != 0 {
				t.Errorf("seed %d: the count of rule %s is off by %d", seed, id, -missing)
			}
		}
	}
	t.Log(seen)
	for _, family := range packet.Families {
		for _, verb := range verbs {
			if seen[fmt.Sprint(family, " ", verb)] == 0 {
				t.Errorf("no map gave an %s packet %s", family, verb)
			}
		}
	}
	if seen["overlapping"] < 20 {
		t.Error("too few packets matched a later rule as well")
	}
}

func hostRules(n int) (rules []string) {
	for i := range n {
		rules = append(rules, fmt.Sprintf(`{action: accept, source: lan, dest: "dmz:10.2.%d.%d", service: tcp/%d}`, i/250, i%250, 1000+i%50))
	}
	return rules
}

func lowerList(t *testing.T, rules []string) *nft.Ruleset {
	t.Helper()
	const head = "zones: {lan: {default: true}, dmz: {subnets: 10.2.0.0/16}}\ndevices: {d: {class: firewall, bindings: {lan: eth0, dmz: eth1}}}\nrules:\n  - "
	return nft.Lower(load(t, head+strings.Join(rules, "\n  - ")).Devices["d"].Program)
}

func TestEditsOfALongListStaySmall(t *testing.T) {
	t.Parallel()
	d, rules := newDevice(t), hostRules(1000)
	before := lowerList(t, rules)
	if short := lowerList(t, rules[:100]); before.Rules() != short.Rules() {
		t.Errorf("1000 rules make %d in the kernel, and 100 make %d", before.Rules(), short.Rules())
	}
	with := func(at int, rule string) []string { return slices.Insert(slices.Clone(rules), at, rule) }
	for name, c := range map[string]struct {
		rules []string
		want  nft.Operations
	}{
		"the first goes":  {rules[1:], nft.Operations{ElementsDeleted: 1}},
		"one more":        {with(500, `{action: drop, source: lan, dest: "dmz:10.2.9.9", service: tcp/1}`), nft.Operations{ElementsAdded: 1}},
		"one is shadowed": {with(0, strings.Replace(rules[7], "accept", "drop", 1)), nft.Operations{ElementsAdded: 1, ElementsDeleted: 1}},
		"another form":    {with(500, `{action: drop, source: lan, dest: "dmz:10.2.9.0/24"}`), nft.Operations{Rules: 1}},
		// The four later rules that it overlaps must come after it, and are too few for a map.
		"an overlap": {with(500, `{action: drop, source: lan, dest: "dmz:10.2.3.0/30"}`), nft.Operations{Rules: 5, ElementsDeleted: 4}},
	} {
		d.apply(before)
		if ops := d.apply(lowerList(t, c.rules)); ops != c.want {
			t.Errorf("%s: %v, want %v", name, ops, c.want)
		}
	}
}

func TestARunOfProtocolsIsOneRule(t *testing.T) {
	t.Parallel()
	var services []string
	for n := 60; n < 130; n++ {
		services = append(services, fmt.Sprint("proto/", n))
	}
	rule := func(services ...string) *nft.Ruleset {
		return lowerList(t, []string{"{action: accept, source: lan, dest: dmz, service: [" + strings.Join(services, ", ") + "]}"})
	}
	if many := rule(services...); many.Rules() != rule("gre").Rules() || !strings.Contains(many.Text(), "meta l4proto 60-129 counter accept") {
		t.Error(many.Text())
	}
}

func TestTamperingWithAMapOfRulesIsUndone(t *testing.T) {
	t.Parallel()
	for _, n := range []int{100, 3000} { // The larger one is only read in the background.
		d, rules := newDevice(t), lowerList(t, hostRules(n))
		d.apply(rules)
		want, name := d.listing(), rules.RuleMaps()[0]
		for _, tamper := range []string{
			"add element inet sluice %[1]s { 10.2.0.1 . 22 : accept }",
			"delete element inet sluice %[1]s { 10.2.0.1 . 1001 }; add element inet sluice %[1]s { 10.2.0.1 . 22 : accept }",
		} {
			d.nft(fmt.Sprintf(tamper, name))
			if drift := d.awaitDrift(); !strings.Contains(drift, name) {
				t.Errorf("%s was seen as %q", tamper, drift)
			}
			if ops := d.apply(rules); ops.ElementsDeleted != 1 || !slices.Equal(d.listing(), want) {
				t.Errorf("%s was not undone by %v", tamper, ops)
			}
		}
	}
}
