package found

import (
	"fmt"
	"math/big"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"sluice/internal/packet"
	"sluice/internal/program"
)

func plainIptables(backend string) string {
	return fmt.Sprintf(`for t in iptables-%[1]s ip6tables-%[1]s; do
		$t -N refuse; $t -A refuse -j REJECT
		$t -A INPUT -p icmpv6 -j ACCEPT
		$t -A INPUT -j refuse
		$t -P FORWARD DROP
	done`, backend)
}

const nativeNftables = `nft -f - <<'END'
table inet mine {
	chain input {
		type filter hook input priority 0; policy drop
		ct state vmap { invalid : drop, established : accept }
		meta l4proto ipv6-icmp accept
	}
	chain forward { type filter hook forward priority 0; policy drop; }
}
table ip second {
	set inside { type ipv4_addr; flags interval; elements = { 10.0.0.0/8 }; }
	chain gate { type filter hook input priority 10; ip saddr @inside jump refuse; }
	chain refuse { tcp dport 1-1024 reject; }
}
END`

const savedRules = "{ iptables-nft-save; ip6tables-nft-save; iptables-legacy-save; ip6tables-legacy-save; } | grep -v '^#' | sed 's/ \\[.*\\]$//'"

func TestOpeningsComeAndGo(t *testing.T) {
	for _, c := range []struct{ name, setup, dump string }{
		{"iptables", plainIptables("nft"), savedRules},
		{"iptables-legacy", plainIptables("legacy"), savedRules},
		{"nftables", nativeNftables, "nft list ruleset"},
		{"ufw", "ufw deny 200:300/tcp; ufw --force enable", "cat /etc/ufw/user*.rules; " + savedRules},
		{"firewalld", "", "nft list table inet firewalld; ls -R /etc/firewalld"},
	} {
		t.Run(c.name, func(t *testing.T) {
			b := newBench(t, c.setup)
			if c.name == "firewalld" {
				if err := b.machine.StartFirewalld(t.Context()); err != nil {
					t.Fatal(err)
				}
				b.sh("firewall-cmd --add-rich-rule 'rule port port=200-300 protocol=tcp reject'")
			}
			before := b.sh(c.dump)
			const staff, staff6 = "10.1.0.0/24", "2001:db8:1::/48"
			wanted := []program.Opening{
				opening(222, 222, staff, staff6), bound("10.4.0.11", opening(223, 224, "0.0.0.0/0")), published(opening(8080, 8080, "10.1.0.10", staff6)),
			}
			// Open reads back what it has made, and fails if that is not what was wanted.
			for _, proto := range []packet.Proto{packet.UDP, packet.SCTP} {
				o := published(bound("2001:db8:4::10", opening(53, 54, "2001:db8:1::1")))
				o.Proto = proto
				wanted = append(wanted, o)
			}
			open := "10.1.0.10>10.4.0.10:222 2001:db8:1::10>[2001:db8:4::10]:222 10.2.0.10>10.4.0.11:224 "
			closed := "10.2.0.10>10.4.0.10:222 2001:db8:2::10>[2001:db8:4::10]:222 10.1.0.10>10.4.0.10:223 "
			translated := "10.1.0.10>10.4.0.10:8080 2001:db8:1::10>[2001:db8:4::10]:8080 "
			// firewalld passes whatever was translated, so there it is all up to Sluice's own table.
			if c.name != "firewalld" {
				open += translated
				closed += "10.1.0.10>10.4.0.10:9090 10.2.0.10>10.4.0.10:8080 2001:db8:2::10>[2001:db8:4::10]:8080 "
			}

			if r := b.call("preview", wanted...); r.names() != c.name || !strings.Contains(strings.Join(r.Preview, "\n"), "open tcp/222 from 10.1.0.0/24 for forge") {
				t.Errorf("the preview is %+v", r)
			}
			b.expect("as found", "", open+closed)
			if r := b.call("open", wanted...); r.names() != c.name || r.problems() != "" || r.Firewalls[0].Openings == 0 {
				t.Errorf("the report is %+v", r.Firewalls)
			}
			b.expect("opened", open+translated, closed)
			if r := b.call("preview", wanted...); r.Preview != nil {
				t.Errorf("once opened, the preview is %q", r.Preview)
			}
			if c.name == "nftables" {
				b.sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved")
			}

			b.call("narrow", opening(222, 223, "10.1.0.0/25", "10.1.1.0/24"))
			b.expect("narrowed", "10.1.0.10>10.4.0.10:222 10.1.0.10>10.4.0.11:223",
				"10.1.1.10>10.4.0.10:222 10.1.0.10>10.4.0.10:223 10.2.0.10>10.4.0.11:223 10.1.0.10>10.4.0.11:224 2001:db8:1::10>[2001:db8:4::10]:222")
			b.call("narrow")
			b.expect("withdrawn", "", open)
			if diff := cmp.Diff(before, b.sh(c.dump)); diff != "" {
				t.Errorf("the firewall is not as it was found:\n%s", diff)
			}
		})
	}
}

func TestFirewalldsSavedCopiesAreWithdrawnAndItsPoliciesNamed(t *testing.T) {
	b := newBench(t, `sed -i 's/^FirewallBackend=.*/FirewallBackend=iptables/' /etc/firewalld/firewalld.conf; cd /etc/firewalld
		echo '<zone target="DROP"><source address="10.1.1.10"/></zone>' >zones/drop.xml
		echo '<zone><source address="10.2.0.0/16"/></zone>' >zones/guests.xml
		echo '<policy target="CONTINUE" priority="-5"><ingress-zone name="ANY"/><egress-zone name="HOST"/>
			<rule><port port="25" protocol="tcp"/><drop/></rule></policy>' >policies/strict.xml`)
	if err := b.machine.StartFirewalld(t.Context()); err != nil {
		t.Fatal(err)
	}
	if r := b.call("open", opening(222, 222, "10.0.0.0/8")); r.names() != "firewalld" || !strings.Contains(r.problems(), "policy strict may refuse tcp/222") {
		t.Errorf("the report is %+v", r.Firewalls)
	}
	b.expect("opened", "10.1.0.10>10.4.0.10:222 10.2.0.10>10.4.0.10:222", "10.1.1.10>10.4.0.10:222")
	b.sh("firewall-cmd --runtime-to-permanent; grep -q sluice: /etc/firewalld/zones/guests.xml")
	b.call("narrow")
	b.sh("! grep sluice: /etc/firewalld/zones/*.xml")
	b.expect("withdrawn", "", "10.1.0.10>10.4.0.10:222 10.2.0.10>10.4.0.10:222")
}

func TestUFWKeepsTheOperatorsIdenticalRules(t *testing.T) {
	b := newBench(t, "ufw allow from 10.1.0.0/24 to any port 222 proto tcp comment mine; ufw deny from 10.1.0.0/24 to any port 223 proto tcp; ufw --force enable")
	before := b.sh("ufw status")
	wanted := []program.Opening{opening(222, 222, "10.1.0.0/24"), opening(223, 223, "10.1.0.0/24"), opening(224, 224, "10.1.0.0/24")}
	b.call("open", wanted...)
	b.expect("opened", "10.1.0.10>10.4.0.10:222 10.1.0.10>10.4.0.10:223 10.1.0.10>10.4.0.10:224", "")

	// An agent in another network namespace, as in the demo, sees the same files.
	b.wrapper = "unshare --net"
	b.call("narrow")
	b.wrapper = ""
	b.sh("grep -q 'dport 224' /etc/ufw/user.rules")

	// An opening that a disabled ufw remembers would come back with it.
	b.sh("ufw disable")
	if r := b.call("open", wanted[2]); r.names() != "" {
		t.Errorf("active: %s", r.names())
	}
	b.sh("ufw --force enable")
	b.expect("enabled again", "10.1.0.10>10.4.0.10:222 10.1.0.10>10.4.0.10:224", "10.1.0.10>10.4.0.10:223")
	b.call("narrow")
	if diff := cmp.Diff(before, b.sh("ufw status")); diff != "" {
		t.Error(diff)
	}
}

func TestOpeningsStayAheadOfDenialsAndBehindBans(t *testing.T) {
	for name, c := range map[string]struct{ setup, deny, ban string }{
		"iptables": {plainIptables("nft"), "iptables -I INPUT -p tcp -j DROP", "iptables -N f2b; iptables -A f2b -s 10.1.1.10 -j REJECT; iptables -I INPUT -j f2b"},
		"nftables": {nativeNftables, "nft insert rule inet mine input tcp dport 222 drop", "nft insert rule inet mine input ip saddr 10.1.1.10 drop"},
		"ufw":      {"ufw --force enable", "ufw prepend deny from 10.0.0.0/8", "ufw prepend deny from 10.1.1.10"},
	} {
		t.Run(name, func(t *testing.T) {
			b, wanted := newBench(t, c.setup), opening(222, 222, "10.1.0.0/16")
			count := b.call("open", wanted).Firewalls[0].Openings
			b.sh(c.deny)
			b.expect("buried", "", "10.1.0.10>10.4.0.10:222")
			b.call("open", wanted)
			b.sh(c.ban)
			if r := b.call("open", wanted); r.Firewalls[0].Openings != count {
				t.Errorf("%d openings became %+v", count, r.Firewalls)
			}
			b.expect("restored", "10.1.0.10>10.4.0.10:222", "10.1.1.10>10.4.0.10:222")
		})
	}
}

func TestDockersChainsAreNoFirewallUntilTheOperatorFillsOne(t *testing.T) {
	b := newBench(t, `iptables-restore <<'END'
*filter
:FORWARD DROP
:DOCKER -
:DOCKER-USER -
-A FORWARD -j DOCKER-USER
-A FORWARD -o docker0 -j DOCKER
-A FORWARD -i docker0 -j ACCEPT
-A DOCKER -p tcp --dport 80 -j ACCEPT
-A DOCKER -j DROP
-A DOCKER-USER -j RETURN
COMMIT
*nat
:DOCKER -
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A DOCKER -d 10.4.0.11 ! -i docker0 -p udp --dport 53 -j DNAT --to-destination 172.17.0.4:5353
COMMIT
END`)
	wanted, before := published(opening(8080, 8080, "10.1.0.0/24")), b.sh("iptables -S")
	r := b.call("open", wanted)
	if r.names() != "" || b.sh("iptables -S") != before {
		t.Errorf("Docker was taken for a firewall: %+v", r.Firewalls)
	}
	const want = "[{tcp 0.0.0.0 8080 172.17.0.2:80 docker} {tcp :: 8080 [fd17::2]:80 docker} {tcp 0.0.0.0 9090 172.17.0.3:80 docker} {udp 10.4.0.11 53 172.17.0.4:5353 docker}]"
	if got := fmt.Sprint(r.Published); got != want {
		t.Errorf("published: %s", got)
	}

	b.sh("iptables -I DOCKER-USER -i eth0 -j DROP")
	if r := b.call("open", wanted); r.names() != "iptables" || r.Firewalls[0].Openings != 1 {
		t.Errorf("the report is %+v", r.Firewalls)
	}
	b.expect("opened", "10.1.0.10>10.4.0.10:8080", "10.1.0.10>10.4.0.10:9090")
}

func TestWhatWouldStillDropIsNamed(t *testing.T) {
	b := newBench(t, `nft -f - <<'END'
table inet early { chain scrub { type filter hook prerouting priority -300; policy drop; }; }
table inet spoof { chain check { type filter hook prerouting priority -300; fib saddr . iif oif missing drop; }; }
table inet asleep { flags dormant; chain input { type filter hook input priority 0; policy drop; }; }
END
		iptables -t raw -A PREROUTING -p tcp -m multiport --dports 25,222 -j DROP
		sed -i 's/^COMMIT/-A ufw-before-input -p tcp --dport 223 -j DROP\n&/' /etc/ufw/before.rules; ufw --force enable`)
	got := b.call("open", opening(222, 222, "10.1.0.0/24"), opening(223, 223, "10.1.0.0/24")).problems()
	for _, want := range []string{
		"chain scrub of table inet early may refuse tcp/222 of forge, tcp/223 of forge,",
		"iptables chain PREROUTING of table raw may refuse tcp/222 of forge, and",
		"chain ufw-before-input, from /etc/ufw/before*.rules, may refuse tcp/223 of forge, and",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("%q is missing from:\n%s", want, got)
		}
	}
	if strings.Contains(got, "spoof") || strings.Contains(got, "asleep") {
		t.Errorf("harmless chains are named:\n%s", got)
	}
}

func TestFailuresAreReportedAndKeepNothingOpen(t *testing.T) {
	b := newBench(t, plainIptables("nft"))
	b.call("open", opening(222, 224, "10.1.0.0/16"))
	b.sh(`rm /usr/sbin/iptables-nft-restore; printf '#!/bin/sh\necho out of order >&2; exit 1' >/usr/sbin/iptables-nft-restore; chmod +x /usr/sbin/iptables-nft-restore`)
	if r := b.try("narrow"); !strings.Contains(r.Error, "iptables (iptables chain INPUT) still accepts tcp/222-224 from 10.1.0.0/16") || !strings.Contains(r.problems(), "out of order") {
		t.Errorf("a failed withdrawal gave %+v", r)
	}

	// Now it can delete, and not insert.
	b.sh(`printf '#!/bin/sh\nrules=$(cat); case $rules in *-I*) exit 1; esac; echo "$rules" | iptables-restore "$@"' >/usr/sbin/iptables-nft-restore`)
	b.call("narrow", opening(222, 222, "10.1.0.0/16"))
	b.expect("narrowed", "", "10.1.0.10>10.4.0.10:223")
	if r := b.try("open", opening(222, 222, "10.1.0.0/16")); r.Error == "" || r.problems() == "" {
		t.Errorf("a failed addition gave %+v", r)
	}

	// Without iptables, its tables are named and left alone.
	before := b.sh("rm /usr/sbin/iptables*; nft list ruleset")
	b.sh("nft add chain ip filter INPUT '{ policy drop; }'")
	if r := b.call("open", opening(222, 222, "10.1.0.0/16")); !strings.Contains(r.problems(), "chain INPUT of table ip filter") || strings.Contains(before+b.sh("nft list ruleset"), tagPrefix) {
		t.Errorf("without iptables: %+v", r)
	}
}

func TestManySourcesAreWidenedToOnePrefix(t *testing.T) {
	var sources []string
	for i := range mostSources + 1 {
		sources = append(sources, fmt.Sprintf("10.1.%d.7", 16+i))
	}
	got := fmt.Sprint(rulesFor([]program.Opening{opening(22, 22, append(sources, "2001:db8::1-2001:db8::2")...)}))
	if want := "[tcp/22 from 10.1.16.0/20 for forge tcp/22 from 2001:db8::1/128 for forge tcp/22 from 2001:db8::2/128 for forge]"; got != want {
		t.Errorf("got %s", got)
	}
}

func TestPlansNeitherLeakNorInterrupt(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	some := func() (openings []program.Opening) {
		for range random.IntN(4) {
			port, host := uint16(1+random.IntN(3)), random.IntN(6)
			o := opening(port, port+uint16(random.IntN(2)), fmt.Sprintf("10.0.0.%d-10.0.0.%d", host, host+random.IntN(3)))
			if o.Published = random.IntN(2) == 0; random.IntN(3) == 0 {
				o = bound(fmt.Sprintf("10.4.0.%d", random.IntN(2)), o)
			}
			openings = append(openings, o)
		}
		return openings
	}
	// accepted has a bit for each flow of a small world.
	accepted := func(rules []rule) (bits big.Int) {
		for i := range 2 * 2 * 4 * 8 {
			dest, source := netip.AddrFrom4([4]byte{10, 4, 0, byte(i >> 1 & 1)}), netip.AddrFrom4([4]byte{10, 0, 0, byte(i >> 4)})
			if slices.ContainsFunc(rules, func(r rule) bool {
				return r.translated == (i&1 == 1) && (!r.dest.IsValid() || r.dest == dest) && r.ports.Contains(uint16(1+i>>2&3)) && r.source.Contains(source)
			}) {
				bits.SetBit(&bits, i, 1)
			}
		}
		return bits
	}
	follow := func(have, wanted []rule, g goal) []rule {
		p := place{needs: func(rule) bool { return true }}
		for _, r := range have {
			p.have = append(p.have, tagged{rule: r})
		}
		add, remove := p.plan(wanted, g)
		return append(slices.DeleteFunc(slices.Clone(have), func(r rule) bool { return slices.Contains(remove, tagged{rule: r}) }), add...)
	}
	for range 500 {
		old, next := rulesFor(some()), rulesFor(some())
		between := follow(old, next, narrowed)
		was, want, mid, end := accepted(old), accepted(next), accepted(between), accepted(follow(between, next, exact))
		if mid.Cmp(new(big.Int).And(&was, &want)) != 0 || end.Cmp(&want) != 0 {
			t.Fatalf("from %v to %v goes by %v", old, next, between)
		}
	}
}

func FuzzListingsAreReadWithoutPanic(f *testing.F) {
	f.Add("*filter\n:INPUT DROP [0:0]\n-A INPUT -p tcp ! -s 10.0.0.0/8 --dport 1:2 -m comment --comment \"sluice:a\" -j ACCEPT\n-A INPUT -j INPUT\n")
	f.Add("### tuple ### allow tcp 222 0.0.0.0/0 any 0.0.0.0/0 in comment=736c756963653a666f726765\n")
	f.Fuzz(func(_ *testing.T, text string) {
		v := view{active: map[Kind]bool{}}
		v.readIptables(backend{Iptables, packet.IPv4}, parseIptables(text, packet.IPv4))
		for _, p := range v.places {
			describe(p.plan(rulesFor([]program.Opening{opening(1, 1, "10.0.0.0/8")}), narrowed))
		}
		parseUFW(text, packet.IPv4)
		parseRichRule(text)
	})
}
