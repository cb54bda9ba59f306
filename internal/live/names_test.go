package live

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"
)

func answer(ttl int, addrs string) Answer {
	a := Answer{Addrs: map[netip.Addr]time.Duration{}}
	for text := range strings.FieldsSeq(addrs) {
		a.Addrs[netip.MustParseAddr(text)] = time.Duration(ttl) * time.Second
	}
	return a
}

func says(ttl int, addrs string) map[string]Answer { return map[string]Answer{"a": answer(ttl, addrs)} }

func TestAddressLastsItsTTLPlusGrace(t *testing.T) {
	const week = 7 * 24 * 3600
	for _, c := range []struct{ ttl, grace, lasts int }{{60, 0, 120}, {0, 0, 10}, {3600, 0, 3900}, {60, 7, 67}, {1<<31 - 1, 0, week + 300}} {
		g := group(DNS, "a")
		g.Spec.Grace = time.Duration(c.grace) * time.Second
		first := g.WithAnswers(says(c.ttl, "192.0.2.1"), at(0))
		g = first.WithAnswers(says(60, "192.0.2.3"), at(c.lasts-6))
		expect(t, g, "192.0.2.1 192.0.2.3", "")
		if g.Next != at(c.lasts) {
			t.Errorf("%+v: the next refresh is at %v, not at the expiry", c, g.Next)
		}
		expect(t, g.WithAnswers(says(60, "192.0.2.3"), g.Next), "192.0.2.3", "")
		if len(first.Leases["a"]) != 1 {
			t.Error("an earlier copy of the group was changed")
		}
	}
}

func TestRefreshIsAheadOfTheTTLWithinBounds(t *testing.T) {
	for ttl, want := range map[int]int{0: 5, 5: 5, 60: 45, 86400: 3600} {
		if g := group(DNS, "a").WithAnswers(says(ttl, "192.0.2.1"), at(0)); g.Next != at(want) {
			t.Errorf("TTL %d: next after %v, want %ds", ttl, g.Next.Sub(at(0)), want)
		}
	}
}

func TestCapDropsTheAddressesNearestToExpiry(t *testing.T) {
	g := group(DNS, "a")
	for i := range MaxAddrs/256 + 1 {
		addrs := ""
		for j := range 256 {
			addrs += fmt.Sprintf("10.0.%d.%d ", i, j)
		}
		g = g.WithAnswers(says(3600, addrs), at(i))
	}
	expect(t, g, "10.0.1.0-10.0.4.255", "")
	// A current answer stays, however short its TTL.
	expect(t, g.WithAnswers(says(0, "192.0.2.1"), at(9)), "10.0.1.0-10.0.1.254 10.0.2.0-10.0.4.255 192.0.2.1", "")
}

func TestFailureTakesNothingAway(t *testing.T) {
	g := group(DNS, "a").WithAnswers(says(60, "192.0.2.1 2001:db8::1"), at(0))
	down := g.WithAnswers(map[string]Answer{"a": {FailedV4: "timeout", FailedV6: "timeout"}}, at(9999))
	expect(t, down, "192.0.2.1 2001:db8::1", "a: timeout")
	if down.Refreshed != at(0) || down.Suspect != nil {
		t.Errorf("refreshed at %v, suspect %v", down.Refreshed, down.Suspect)
	}
	half := answer(60, "192.0.2.3")
	half.FailedV6 = "SERVFAIL"
	expect(t, g.WithAnswers(map[string]Answer{"a": half}, at(9999)), "192.0.2.3 2001:db8::1", "SERVFAIL")
	expect(t, g.WithAnswers(says(60, "192.0.2.3"), at(9999)), "192.0.2.3", "")
}

func TestVanishedNameIsHeldWhileOthersMoveOn(t *testing.T) {
	g := group(DNS, "a", "b").WithAnswers(map[string]Answer{"a": answer(60, "192.0.2.1"), "b": answer(60, "192.0.2.5")}, at(0))
	later := map[string]Answer{"a": {Missing: true}, "b": answer(3600, "192.0.2.7")}
	g = g.WithAnswers(later, at(999))
	expect(t, g, "192.0.2.1 192.0.2.7", "a does not exist (NXDOMAIN)")
	g, _ = g.Accept(at(1000))
	g = g.WithAnswers(later, at(1001))
	if expect(t, g, "192.0.2.7", ""); g.Next != at(1061) {
		t.Errorf("the empty name is next asked for at %v", g.Next)
	}
}

func TestNewGroupNeedsEveryName(t *testing.T) {
	g := group(DNS, "a", "b").WithAnswers(says(60, "192.0.2.1"), at(0))
	expect(t, g, "192.0.2.1", "b has no address")
	if accepted, _ := g.Accept(at(1)); g.Complete() || !accepted.Complete() {
		t.Errorf("complete is %v, then %v", g.Complete(), accepted.Complete())
	}
}
