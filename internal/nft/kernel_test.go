package nft_test

import (
	"fmt"
	"regexp"
	"runtime"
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

// inUse returns the IPv4 set that the rules drop by, as its name and the number of its ranges. It returns no name if there are no rules.
func (d *device) inUse() (name string, ranges int) {
	listing := d.nft("list table inet sluice")
	if found := regexp.MustCompile(`ip saddr @(\S+)`).FindStringSubmatch(listing); found != nil && strings.Contains(listing, "hook input") {
		_, elements, _ := strings.Cut(listing, "set "+found[1]+" {")
		elements, _, _ = strings.Cut(elements, "}")
		return found[1], strings.Count(elements, ".0/25")
	}
	return "", 0
}

func TestLargeSetsLoadAndChangeThroughASmallSocket(t *testing.T) {
	t.Parallel()
	d := newDevice(t)
	d.LimitBatches(64 << 10)
	rules := nft.Lower(load(t, withGroup).Devices["d"].Program)
	was := 0
	for _, n := range []int{4000, 10, 3000} {
		batches := 0
		d.AfterEachBatch(func() {
			batches++
			if _, ranges := d.inUse(); ranges != was && ranges != n {
				t.Errorf("on the way from %d ranges to %d, packets met %d", was, n, ranges)
			}
		})
		d.apply(rules.WithMembers(program.Members{"g": manyRanges(n)}))
		if name, ranges := d.inUse(); name != "group_g_v4" || ranges != n || batches < 2 || strings.Contains(d.nft("list table inet sluice"), ".next") {
			t.Errorf("after %d batches, %s has %d of %d ranges, or a copy is left", batches, name, ranges, n)
		}
		if was = n; must(d.Drift()) != "" {
			t.Error("its own batches were taken for drift")
		}
	}
}

func TestAProcessThatDiesBetweenBatchesLeavesNothingInTheWay(t *testing.T) {
	t.Parallel()
	rules := nft.Lower(load(t, withGroup).Devices["d"].Program)
	few, many := rules.WithMembers(program.Members{"g": manyRanges(10)}), rules.WithMembers(program.Members{"g": manyRanges(4000)})
	for last := 1; last <= 5; last++ {
		d := newDevice(t)
		d.apply(few)
		d.LimitBatches(64 << 10)
		batches, died := 0, make(chan struct{})
		d.AfterEachBatch(func() {
			if batches++; batches == last {
				runtime.Goexit()
			}
		})
		go func() {
			defer close(died)
			t.Error("it outlived batch", last, must(d.Apply(many)))
		}()
		<-died
		d.reopen()
		d.LimitBatches(64 << 10)
		d.apply(many)
		if name, ranges := d.inUse(); name != "group_g_v4" || ranges != 4000 || strings.Contains(d.nft("list table inet sluice"), ".next") {
			t.Errorf("after a death at batch %d, %s has %d ranges, or a copy is left", last, name, ranges)
		}
	}
}

func TestASetTooLargeToReadIsReplaced(t *testing.T) {
	t.Parallel()
	d := newDevice(t)
	rules := nft.Lower(load(t, withGroup).Devices["d"].Program)
	d.apply(rules.WithMembers(program.Members{"g": addrset.MustParse("192.0.2.1")}))
	d.reopen()
	if ops := d.apply(rules.WithMembers(program.Members{"g": manyRanges(150_000)})); ops.ElementsAdded != 150_000 {
		t.Errorf("it took %v", ops)
	}
	d.reopen()
	bytes := d.CountBytesRead()
	if ops := must(d.Preview(rules.WithMembers(program.Members{"g": manyRanges(150_000)}))); ops.Sets+ops.Rules != 0 || *bytes > 200_000 {
		t.Errorf("a new process read %d bytes, and would do %v", *bytes, ops)
	}
}

// BenchmarkOneMember gives the least that a change of one member can cost, which is nearly all the kernel's.
func BenchmarkOneMember(b *testing.B) {
	for _, ranges := range []int{10_000, 100_000, 1_000_000} {
		b.Run(fmt.Sprint(ranges), func(b *testing.B) {
			d, rules, members := newDevice(b), nft.Lower(load(b, withGroup).Devices["d"].Program), manyRanges(ranges)
			now, next := rules.WithMembers(program.Members{"g": members}), rules.WithMembers(program.Members{"g": members.Union(addrset.MustParse("192.0.2.1"))})
			d.apply(now)
			for b.Loop() {
				now, next = next, now
				d.apply(now)
			}
		})
	}
}

func TestThousandsOfRulesThatFormNoMap(t *testing.T) {
	t.Parallel()
	d := newDevice(t)
	d.LimitBatches(64 << 10)
	with := func(first int) *nft.Ruleset {
		var policy strings.Builder
		policy.WriteString(withGroup)
		for i := range 1000 {
			fmt.Fprintf(&policy, "  - {action: accept, source: net, dest: fw, service: tcp/%d-%d}\n", first+20*i, first+20*i+10)
		}
		return nft.Lower(load(t, policy.String()).Devices["d"].Program)
	}
	rules := with(1)
	d.apply(rules)
	want := strings.Join(d.listing(), "\n")
	if n := strings.Count(want, " comment "); n != rules.Rules() || n < 1000 {
		t.Errorf("%d of %d rules read back", n, rules.Rules())
	}

	// A chain that packets reach is never changed by halves.
	if _, err := d.Apply(with(2)); err == nil || !strings.Contains(err.Error(), "net.core.wmem_max") || strings.Join(d.listing(), "\n") != want {
		t.Errorf("a change too large for one transaction gave %v, or changed the rules", err)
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
