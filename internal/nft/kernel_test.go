package nft_test

import (
	"fmt"
	"strings"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/nft"
	"sluice/internal/program"
)

const withGroup = `
zones: {net: {default: true}}
groups: {g: {type: asn, members: 64500}}
devices: {d: {class: host}}
rules:
  - {action: drop, source: "net:+g", dest: fw}
`

func manyRanges(n int) addrset.Set {
	texts := make([]string, n)
	for i := range texts {
		texts[i] = fmt.Sprintf("%d.%d.%d.0/25", 10+i>>16, i/256%256, i%256)
	}
	return addrset.MustParse(texts...)
}

func TestNewSetsLoadThroughASmallSocket(t *testing.T) {
	d := newDevice(t)
	d.LimitBatches(64 << 10)
	rules := nft.Lower(load(t, withGroup).Devices["d"].Program)
	d.apply(rules.WithMembers(program.Members{"g": manyRanges(20_000)}))
	want := strings.Join(d.listing(), "\n")
	if n := strings.Count(want, ".0/25"); n != 20_000 {
		t.Errorf("%d of 20000 ranges read back", n)
	}

	// A set that rules refer to is never changed by halves.
	_, err := d.Apply(rules.WithMembers(program.Members{"g": manyRanges(10)}))
	if err == nil || !strings.Contains(err.Error(), "net.core.wmem_max") || strings.Join(d.listing(), "\n") != want {
		t.Errorf("a change too large for one transaction gave %v, or changed the rules", err)
	}
}

func TestThousandsOfRulesInOneTransaction(t *testing.T) {
	d := newDevice(t)
	var policy strings.Builder
	policy.WriteString(withGroup)
	for i := range 5000 {
		fmt.Fprintf(&policy, "  - {action: accept, source: net, dest: fw, service: tcp/%d}\n", i+1)
	}
	rules := nft.Lower(load(t, policy.String()).Devices["d"].Program)
	if _, err := d.Apply(rules); err != nil && strings.Contains(err.Error(), "wmem_max") {
		t.Skip("this user namespace's sockets are too small:", err)
	}
	if n := strings.Count(d.nft("list table inet sluice"), " comment "); n != rules.Rules() || n < 5000 {
		t.Errorf("%d of %d rules read back", n, rules.Rules())
	}
}

func TestRangesAtTheEdgesOfTheAddressSpace(t *testing.T) {
	d := newDevice(t)
	rules := nft.Lower(load(t, withGroup).Devices["d"].Program)
	d.nft(rules.WithMembers(program.Members{"g": addrset.MustParse("10.0.0.0/8")}).Text()) // nft adds a marker of its own at zero.
	for _, members := range []string{"0.0.0.0/1 ::/1", "0.0.0.0/0 ::/0", "0.0.0.0 128.0.0.0/1 8000::/1", "255.255.255.255", ""} {
		want := addrset.MustParse(members)
		d.reopen()
		d.apply(rules.WithMembers(program.Members{"g": want}))
		var texts []string
		for _, family := range []string{"v4", "v6"} {
			_, elements, _ := strings.Cut(d.nft("list set inet sluice group_g_"+family), "elements =")
			texts = append(texts, strings.NewReplacer("{", "", "}", "", ",", "").Replace(elements))
		}
		if got := addrset.MustParse(texts...); !got.Equal(want) {
			t.Errorf("the kernel has {%v}, want {%v}", got, want)
		}
	}
}
