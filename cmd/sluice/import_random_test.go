package main

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/txtar"
)

var randomImports = flag.Int("random-imports", 1, "how many random configurations of Shorewall to compare with the original")

func TestRandomImportsDoWhatShorewallDoes(t *testing.T) {
	for seed := range *randomImports {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			text := randomShorewall(rand.New(rand.NewPCG(uint64(seed), 0)))
			t.Log("\n" + text)
			compareImport(t, txtar.Parse([]byte(text)))
		})
	}
}

// randomShorewall returns a file for compareImport, with zones that overlap in every way.
func randomShorewall(rnd *rand.Rand) string {
	var out strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&out, format+"\n", args...) }
	file := func(name string) { line("-- /etc/shorewall/%s --", name) }
	pick := func(choices string) string { all := strings.Fields(choices); return all[rnd.IntN(len(all))] }

	line("run printf '%%s\\n' IMPLICIT_CONTINUE=%s EXPAND_POLICIES=%s ROUTE_FILTER=%s >> /etc/shorewall/shorewall.conf; shorewall start",
		pick("No No Yes"), strings.ReplaceAll(pick("Yes,OPTIMIZE=All Yes,OPTIMIZE=1 No,OPTIMIZE=0"), ",", " "), pick("No No Yes"))
	line("mute\nimport shorewall /etc/shorewall\nprobe tcp/22 tcp/80 udp/53 udp/67@68 icmp/echo-request")
	inner := strings.Fields("a b c")
	zones := "net loc dmz vpn a b c"
	file("zones")
	line("fw firewall")
	parent := map[string]string{"a": "net", "b": "loc", "c": "loc"}
	var late []string
	for _, z := range inner {
		if rnd.IntN(2) == 0 {
			line("%s", z)
		} else {
			late = append(late, z+":"+parent[z])
		}
	}
	line("net\nloc\ndmz\nvpn\n%s", strings.Join(late, "\n"))

	file("interfaces")
	byHosts := rnd.IntN(3) == 0
	line("?FORMAT 2\nnet eth0 %s", pick("- dhcp routeback"))
	line("%s eth1 %s", map[bool]string{true: "-", false: "loc"}[byHosts], pick("- dhcp routeback"))
	line("dmz eth2 %s", pick("- routeback nets=(192.168.2.0/28)"))
	line("%s", []string{"", "loc eth3", "vpn eth3 routeback", "- eth3 unmanaged"}[rnd.IntN(4)])
	line("%s", []string{"vpn ppp+", "vpn ppp+ routeback", "vpn ppp0", "vpn ppp0\nvpn ppp1"}[rnd.IntN(4)])
	file("hosts")
	if byHosts {
		line("loc eth1:192.168.1.0/24 %s", pick("- routeback"))
	}
	line("a eth0:%s", pick("203.0.113.0/24 203.0.113.0/24!203.0.113.9 192.168.1.0/24"))
	line("b eth1:%s %s", pick("192.168.1.0/25 192.168.1.10,192.168.5.10"), pick("- routeback"))
	line("c %s", pick("eth1:192.168.1.64/26 eth1:192.168.5.0/24 eth2:192.168.2.25"))

	file("policy")
	var pairs []string
	for range 2 + rnd.IntN(8) {
		from, to := pick(zones+" fw"), pick(zones+" fw")
		if pair := from + " " + to; pair != "fw fw" && !slices.Contains(pairs, pair) {
			pairs = append(pairs, pair)
			line("%s %s", pair, pick("ACCEPT ACCEPT DROP REJECT CONTINUE"))
		}
	}
	for _, i := range rnd.Perm(7)[:rnd.IntN(5)] {
		line("%s %s", []string{"a all", "all a", "b all", "fw all", "net all", "all fw", "loc all"}[i], pick(map[bool]string{true: "CONTINUE CONTINUE DROP", false: "ACCEPT DROP REJECT"}[i < 3]))
	}
	line("all all %s", pick("DROP REJECT REJECT ACCEPT"))

	end := func() string {
		return pick(zones+" fw all all any all+ all!net loc,dmz b,c+") + strings.TrimPrefix(pick("- - - - :192.168.1.0/25 :!192.168.1.10 :203.0.113.9,192.168.2.25 :192.168.0.0/16!192.168.1.70"), "-")
	}
	rule := func(actions string) {
		if from, to := end(), end(); !strings.HasPrefix(from, "fw") || !strings.HasPrefix(to, "fw") {
			line("%s %s %s %s", pick(actions), from, to, []string{"", "tcp", "tcp 22", "tcp !22", "tcp,udp 53,80", "icmp 8", "udp - 68"}[rnd.IntN(7)])
		}
	}
	file("blrules")
	for range rnd.IntN(4) {
		rule("DROP WHITELIST")
	}
	file("rules")
	for range 4 + rnd.IntN(10) {
		if rule("ACCEPT ACCEPT DROP REJECT"); rnd.IntN(4) == 0 {
			from := pick("net a loc b c vpn net,b") + strings.TrimPrefix(pick("- - :!203.0.113.9,192.168.1.10"), "-")
			line("%s %s", strings.Replace(strings.ReplaceAll(pick("DNAT/?/dmz:192.168.2.10 DNAT-/?/192.168.2.10 DNAT/?/dmz:192.168.2.11 NONAT/?/dmz:192.168.2.25"), "/", " "), "?", from, 1), pick("tcp,udp udp tcp")+" "+pick("22 53,80"))
		}
	}
	file("snat")
	for range rnd.IntN(4) {
		line("%s %s %s", pick("MASQUERADE SNAT(198.51.100.5) CONTINUE"), pick("192.168.0.0/16 192.168.1.10 10.8.0.0/16!10.8.1.2"), pick("eth0 eth2 eth0:203.0.113.9 eth0,ppp0"))
	}
	return out.String()
}
