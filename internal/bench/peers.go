package bench

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"time"

	"sluice/internal/lab"
)

// peer is another way to run a firewall. It runs unchanged, in a booted node.
type peer struct {
	// name is the program's, and label says how it is used.
	name, label string
	files       func(work) map[string]string
	// version, load and reload are shell commands.
	version, load, reload string
}

func nftPeer(label string, body func(work) (sets, rules string)) peer {
	const load = "nft -f /etc/nftables.conf"
	return peer{name: "nft", label: label, version: "nft --version", load: load, reload: load, files: func(w work) map[string]string {
		sets, rules := body(w)
		return map[string]string{"/etc/nftables.conf": "flush ruleset\ntable inet filter {\n" + sets + "chain lan-dmz {\n" + rules + `}
chain forward {
	type filter hook forward priority 0; policy drop
	ct state established,related accept
	ct state invalid drop
	iifname "eth0" oifname "eth1" jump lan-dmz
}
}
`}
	}}
}

var (
	nftByRule = nftPeer("nft -f, a rule for each", func(w work) (sets, rules string) {
		return "", lines(w.rules, func(r hostRule) string {
			return fmt.Sprintf("ip daddr %s %s dport %d counter accept", r.to.Addr(), r.proto, r.to.Port())
		})
	})

	nftBySet = nftPeer("nft -f, one set", func(w work) (sets, rules string) {
		if w.rules == nil {
			elements := lines(w.prefixes, func(p netip.Prefix) string { return p.String() + "," })
			return "set listed { type ipv4_addr; flags interval; elements = {\n" + elements + "}\n}\n", "ip saddr @listed counter drop\naccept\n"
		}
		elements := lines(w.rules, func(r hostRule) string { return fmt.Sprintf("%s . %s . %d,", r.to.Addr(), r.proto, r.to.Port()) })
		return "set open { type ipv4_addr . inet_proto . inet_service; counter; elements = {\n" + elements + "}\n}\n", "ip daddr . meta l4proto . th dport @open accept\n"
	})

	shorewall = peer{
		name: "shorewall", label: "Shorewall", version: "shorewall version", load: "touch /var/log/messages; shorewall start", reload: "shorewall reload",
		files: func(w work) map[string]string {
			return map[string]string{
				"/etc/shorewall/zones":      "fw firewall\nlan ipv4\ndmz ipv4\n",
				"/etc/shorewall/interfaces": "?FORMAT 2\nlan eth0\ndmz eth1\n",
				"/etc/shorewall/policy":     "all all DROP\n",
				"/etc/shorewall/rules": "?SECTION NEW\n" + lines(w.rules, func(r hostRule) string {
					return fmt.Sprintf("ACCEPT lan dmz:%s %s %d", r.to.Addr(), r.proto, r.to.Port())
				}),
			}
		},
	}

	// firewalld has no load of its own here, since the lab starts its daemon.
	firewalld = peer{
		name: "firewalld", label: "firewalld", version: `python3 -c 'from firewall import config; print(config.VERSION)'`, reload: "firewall-cmd --reload",
		files: func(w work) map[string]string {
			files, target := map[string]string{
				"/etc/firewalld/zones/lan.xml": `<zone target="DROP"><interface name="eth0"/></zone>`,
				"/etc/firewalld/zones/dmz.xml": `<zone target="DROP"><interface name="eth1"/></zone>`,
			}, "DROP"
			rules := lines(w.rules, func(r hostRule) string {
				return fmt.Sprintf(`<rule family="ipv4"><destination address="%s"/><port port="%d" protocol="%s"/><accept/></rule>`, r.to.Addr(), r.to.Port(), r.proto)
			})
			if w.rules == nil {
				rules, target = `<rule><source ipset="listed"/><drop/></rule>`, "ACCEPT"
				files["/etc/firewalld/ipsets/listed.xml"] = `<ipset type="hash:net"><option name="maxelem" value="4000000"/>` +
					lines(w.prefixes, func(p netip.Prefix) string { return "<entry>" + p.String() + "</entry>" }) + "</ipset>"
			}
			files["/etc/firewalld/policies/lan-dmz.xml"] = `<policy target="` + target + `"><ingress-zone name="lan"/><egress-zone name="dmz"/>` + rules + "</policy>"
			return files
		},
	}
)

// taking returns those of some peers that take part.
func (t *trial) taking(peers ...peer) []peer {
	return slices.DeleteFunc(peers, func(p peer) bool { return !slices.Contains(t.peers, p.name) })
}

func (t *trial) boot(n *lab.Node) *lab.Node {
	t.insist(lab.CanBoot(), "the peers need the real root; run as root, or with -peers none")
	n.Boot()
	t.check(nil)
	return n
}

// peerSite is a site whose router a peer runs.
type peerSite struct {
	*site
	peer
}

func (t *trial) newPeerSite(p peer) peerSite {
	s := t.newSite()
	t.boot(s.router)
	return peerSite{s, p}
}

// run gives the peer its files, and times a command. If that outlasts the patience, it says so and returns false.
func (s peerSite) run(w work, command string) (took float64, ok bool) {
	for path, text := range s.files(w) {
		s.check(s.router.WriteFile(path, text, 0o644))
	}
	ctx, cancel := context.WithTimeout(s.ctx, s.patience)
	defer cancel()
	start, err := time.Now(), error(nil)
	if command == "" {
		err = s.router.StartFirewalld(ctx)
	} else {
		var out strings.Builder
		cmd := exec.CommandContext(ctx, "/bin/sh", "-ec", command)
		cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.WaitDelay = &out, &out, "/", time.Second
		if err = s.router.Run(cmd); err != nil {
			err = fmt.Errorf("%s: %w\n%s", command, err, &out)
		}
	}
	took = time.Since(start).Seconds()
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		s.line("  %-42s not done after %v", s.label, s.patience)
		s.close()
		return 0, false
	}
	s.check(err)
	s.verify(s.label, w)
	return took, true
}

// repeat takes samples of a peer: as many as there are runs up to three, but no new one once the patience is half used up.
func (t *trial) repeat(sample func(i int) (float64, bool)) (all samples) {
	for start := time.Now(); len(all) < min(t.runs, 3) && time.Since(start) < t.patience/2; {
		s, ok := sample(len(all))
		if !ok {
			break
		}
		all = append(all, s)
	}
	return all
}
