package live

import (
	"fmt"
	"testing"
	"time"

	"sluice/internal/addrset"
)

// blocks returns n prefixes that do not touch.
func blocks(n int) (text string) {
	for i := range n {
		text += fmt.Sprintf("10.%d.%d.0/25 ", i/256, i%256)
	}
	return text
}

func one(text string) map[string]List { return map[string]List{"a": {Addrs: addrset.MustParse(text)}} }

func TestSuspectListsAreHeldUntilAccepted(t *testing.T) {
	for name, c := range map[string]struct{ was, now, problem string }{
		"growth":                {blocks(50), blocks(500), ""},
		"half":                  {blocks(500), blocks(250), ""},
		"aggregation":           {blocks(500), "10.0.0.0/15", ""},
		"a small list shrinks":  {blocks(9), blocks(1), ""},
		"vast already":          {"0.0.0.0/2", "0.0.0.0/2 192.0.2.1", ""},
		"collapse":              {blocks(500), blocks(50), "a shrank from 500 ranges to 50"},
		"empty":                 {blocks(1), "", "is suddenly empty"},
		"a large block is lost": {blocks(20) + "172.16.0.0/12", blocks(20), "three quarters"},
		"IPv4 /0":               {blocks(500), "0.0.0.0/0", "100% of all IPv4"},
		"IPv6 /0":               {blocks(1), blocks(1) + "::/0", "100% of all IPv6"},
		"IPv6 global unicast":   {blocks(1), "2000::/3", "of all IPv6"},
	} {
		t.Run(name, func(t *testing.T) {
			g := group(Feed, "a").WithLists(one(c.was), at(0))
			for i := range 2 { // Repeating a result does not make it true.
				if g = g.WithLists(one(c.now), at(1+i)); c.problem != "" {
					expect(t, g, c.was, c.problem)
				}
			}
			g, held := g.Accept(at(3))
			if held != (c.problem != "") {
				t.Errorf("held is %v", held)
			}
			expect(t, g, c.now, "")
			expect(t, g.WithLists(one(c.now), at(4)), c.now, "")
		})
	}
}

func TestFirstListMayBeNeitherEmptyNorEverything(t *testing.T) {
	for list, problem := range map[string]string{"": "no address", "0.0.0.0/1 128.0.0.0/1": "every address", "::/0": "every address"} {
		g := group(Feed, "a").WithLists(one(list), at(0))
		expect(t, g, "", problem)
		if accepted, _ := g.Accept(at(1)); g.Complete() || !accepted.Complete() {
			t.Errorf("%q: complete is %v, then %v", list, g.Complete(), accepted.Complete())
		}
	}
}

func TestRecoveryDropsTheSuspect(t *testing.T) {
	g := group(ASN, "a").WithLists(one(blocks(500)), at(0)).WithLists(one(""), at(1)).WithLists(one(blocks(499)), at(2))
	expect(t, g, blocks(499), "")
	if g.Suspect != nil || g.Failures != 0 || g.Next != at(2).Add(24*time.Hour) {
		t.Errorf("suspect %v, %d failures, next at %v", g.Suspect, g.Failures, g.Next)
	}
}

func TestEachMemberIsJudgedByItself(t *testing.T) {
	with := func(g Group, a, b string) Group {
		return g.WithLists(map[string]List{"a": one(a)["a"], "b": one(b)["a"]}, at(0))
	}
	g := with(group(Feed, "a", "b"), blocks(500), "192.0.2.1")
	expect(t, with(g, blocks(500), ""), blocks(500)+"192.0.2.1", "b is suddenly empty")
	expect(t, with(g, "10.0.0.0/15", "192.0.2.1"), "10.0.0.0/15 192.0.2.1", "")
}

func TestOlderVersionIsHeld(t *testing.T) {
	version := func(n int64, text string) map[string]List { return map[string]List{"a": {addrset.MustParse(text), n}} }
	g := group(Feed, "a").WithLists(version(20, "192.0.2.1"), at(0)).WithLists(version(10, "192.0.2.2"), at(1))
	expect(t, g, "192.0.2.1", "older version")
	g, _ = g.Accept(at(2))
	expect(t, g.WithLists(version(11, "192.0.2.3"), at(3)), "192.0.2.3", "")
}
