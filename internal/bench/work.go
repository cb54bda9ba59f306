package bench

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
)

// work is a firewall for a site, which each contender is given in its own language.
// It is either a list of rules, or a list of sources to drop with everything else accepted.
type work struct {
	rules    []hostRule
	prefixes []netip.Prefix
}

// hostRule accepts one port of one host in the dmz from the lan.
type hostRule struct {
	proto string
	to    netip.AddrPort
}

func ipv4(n uint32) netip.Addr {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, n)))
}

// manyRules returns rules for as many hosts, with ports at random. Every other one is for UDP, and so is the last.
func manyRules(n int) (w work) {
	random := rand.New(rand.NewPCG(1, 1))
	for i := range n {
		host := ipv4(10<<24 | 128<<16 | uint32(i/250<<8|i%250+1))
		w.rules = append(w.rules, hostRule{[]string{"tcp", "udp"}[(n-i)%2], netip.AddrPortFrom(host, uint16(1024+random.IntN(30_000)))})
	}
	return w
}

// manyPrefixes returns prefixes of mixed lengths that do not touch, in no order.
func manyPrefixes(n int) (w work) {
	random := rand.New(rand.NewPCG(2, 2))
	for _, i := range random.Perm(n) {
		w.prefixes = append(w.prefixes, netip.PrefixFrom(ipv4(11<<24+uint32(i)<<9), 24+random.IntN(9)))
	}
	return w
}

// probes returns a flow that the work passes, and one much like it that the work stops.
func (w work) probes() (passing, stopped flow) {
	if w.rules == nil {
		to := netip.MustParseAddrPort("10.128.0.1:53")
		return flow{clientAddr, to}, flow{w.prefixes[len(w.prefixes)-1].Addr(), to}
	}
	last := w.rules[len(w.rules)-1].to
	return flow{clientAddr, last}, flow{clientAddr, netip.AddrPortFrom(last.Addr(), last.Port()+1)}
}

// lines writes a line for each item.
func lines[T any](items []T, line func(T) string) string {
	var out strings.Builder
	for _, item := range items {
		out.WriteString(line(item) + "\n")
	}
	return out.String()
}

const (
	policyFile = "policy.yaml"
	listFile   = "list.txt"
)

// sluiceFiles returns the work as a policy for the device "router".
func (w work) sluiceFiles() map[string]string {
	const head = `zones:
  lan: {default: true}
  dmz: {subnets: [` + dmz + `]}
management: {source: "lan:10.1.0.0/24", service: ssh}
devices:
  router: {class: firewall, bindings: {lan: eth0, dmz: eth1}}
`
	if w.rules == nil {
		return map[string]string{listFile: lines(w.prefixes, netip.Prefix.String), policyFile: head + `groups:
  listed: {type: feed, members: ` + listFile + `}
rules:
  - {action: drop, source: "lan:+listed", dest: dmz}
policies:
  - {source: lan, dest: dmz, action: accept}
`}
	}
	return map[string]string{policyFile: head + "rules:\n" + lines(w.rules, func(r hostRule) string {
		return fmt.Sprintf(`  - {action: accept, source: lan, dest: "dmz:%s", service: %s/%d}`, r.to.Addr(), r.proto, r.to.Port())
	})}
}
