package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/txtar"

	"sluice/internal/analyze"
	"sluice/internal/importer"
	"sluice/internal/lab"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

var allImports = flag.Bool("all-imports", false, "compare every imported configuration with the original, and not just those that CI has time for")

// Each file in testdata/import is a firewall. Its files go into the original's machine. Above them are these lines:
//
//	run COMMAND      sets the original up
//	import ARGS      are those of sluice import
//	probe SERVICE... are tried between all hosts; "udp/53@123" has a source port
//	omits PLACE      is a file and line that must be listed. Without any, nothing may be.
//	wider PATTERN    matches flows that only Sluice passes. There must be some, and a warning.
//	burst SERVICE N  passes N times in a row from the outside to the firewall, and then no more
//	mute             says that the original may refuse its own answers, so that a reject looks like a drop
//	slow             leaves it to -all-imports
func TestImportsDoWhatTheOriginalDoes(t *testing.T) {
	for _, path := range must(filepath.Glob("testdata/import/*.txtar")) {
		t.Run(strings.TrimSuffix(filepath.Base(path), ".txtar"), func(t *testing.T) { compareImport(t, must(txtar.ParseFile(path))) })
	}
}

// hosts are the ends that flows are tried between. Those marked with < only send, and those with > only receive.
var hosts = strings.Fields(`
	fw=198.51.100.1 fw=192.168.1.1 >fw=198.51.100.5 >fw=255.255.255.255 >fw=224.0.0.1
	eth0=198.51.100.2 eth0=203.0.113.9 eth0=203.0.113.130 >eth0=198.51.100.25 >eth0=10.99.0.10 <eth0=192.168.1.10
	eth1=192.168.1.10 eth1=192.168.1.70 eth1=192.168.1.200 eth1=192.168.5.10 <eth1=169.254.1.1 <eth1=192.168.2.10
	eth2=192.168.2.10 eth2=192.168.2.25 eth3=192.168.3.10 ppp0=10.8.0.2 ppp1=10.8.1.2
	fw=2001:db8:ff::1 >fw=ff02::1 eth0=2001:db8:ff::2 eth0=2001:db8:bad::9 <eth0=2001:db8:1::10 <eth0=fe80::2
	eth1=2001:db8:1::10 eth1=2001:db8:1::70 <eth1=fe80::2 eth2=2001:db8:2::10 eth3=2001:db8:3::10 ppp0=2001:db8:8::2`)

const firstProbePort = 20000

func probes(services []string) (flows []packet.Flow) {
	end := func(host string) (string, netip.Addr) {
		link, addr, _ := strings.Cut(strings.TrimLeft(host, "<>"), "=")
		return strings.TrimPrefix(link, "fw"), netip.MustParseAddr(addr)
	}
	for _, from := range hosts {
		for _, to := range hosts {
			var f packet.Flow
			f.In, f.Src = end(from)
			f.Out, f.Dst = end(to)
			if from[0] == '>' || to[0] == '<' || f.Src.Is4() != f.Dst.Is4() || f.Src == f.Dst || f.In+f.Out == "" || f.Src.Is6() && f.Src.IsLinkLocalUnicast() && f.Out != "" {
				continue
			}
			for _, text := range services {
				service, port, _ := strings.Cut(text, "@")
				source, _ := strconv.Atoi(port) // Without one, each flow has its own.
				for _, s := range must(packet.ParseService(service)) {
					if f.Proto, f.DstPort, f.SrcPort = s.Proto, s.Ports.First, uint16(source); source == 0 {
						f.SrcPort = uint16(firstProbePort + len(flows))
					}
					if s.Proto.Family().Includes(f.Family()) {
						flows = append(flows, f)
					}
				}
			}
		}
	}
	return flows
}

func compareImport(t *testing.T, archive *txtar.Archive) {
	says := map[string][]string{}
	for line := range strings.Lines(string(archive.Comment)) {
		key, rest, _ := strings.Cut(strings.TrimSpace(line), " ")
		says[key] = append(says[key], rest)
	}
	if says["slow"] != nil && !*allImports {
		t.Skip("needs -all-imports")
	}
	if !lab.CanBoot() {
		t.Skip("needs root")
	}
	t.Parallel()
	l := lab.New()
	t.Cleanup(l.Close)
	original, imported := newTwin(t, l, "original"), newTwin(t, l, "firewall")
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	shell := func(script string) string {
		t.Helper()
		out, err := original.firewall.Shell(t.Context(), script)
		check(err)
		return out
	}
	original.firewall.Boot()
	check(l.Err())
	for _, f := range archive.Files {
		check(original.firewall.WriteFile(f.Name, string(f.Data), 0o644))
	}
	for _, command := range says["run"] {
		shell(command)
	}

	var result importer.Result
	check(json.Unmarshal([]byte(shell(binary+" import "+says["import"][0]+" --json --accept-omissions 2>/run/said || { cat /run/said; false; }")), &result))
	t.Log("\n" + result.Policy)
	var omitted []string
	for _, f := range result.Omissions {
		omitted = append(omitted, fmt.Sprintf("%s:%d", filepath.Base(f.File), f.Line))
	}
	if slices.Sort(omitted); !slices.Equal(slices.Compact(omitted), slices.Sorted(slices.Values(says["omits"]))) {
		t.Fatalf("the omissions are %v, want those at %v", result.Omissions, says["omits"])
	}
	fleet := &lab.Fleet{Binary: binary, Dir: t.TempDir()}
	check(fleet.Write("policy.yaml", result.Policy))
	_, err := fleet.RunOn(t.Context(), imported.firewall, "apply", "policy.yaml", "--local", "--device", "firewall", "--state", "state", "--yes")
	check(err)
	// The kernel's own settings are no part of a policy, and the import says so.
	for _, w := range []*twin{original, imported} {
		w.firewall.Forward().Set("ipv4/conf/all/rp_filter", "0")
		// No flow may be taken for the answer to an earlier one.
		for _, kind := range []string{"udp", "gre", "generic"} {
			w.firewall.Set("netfilter/nf_conntrack_"+kind+"_timeout", "0")
		}
		for _, link := range twinLinks {
			w.firewall.Set("ipv4/conf/"+link[0]+"/rp_filter", "0").Set("ipv6/conf/"+link[0]+"/forwarding", "1")
		}
	}
	check(l.Err())

	revision := must(analyze.Load([]policy.File{{Name: "policy.yaml", Text: result.Policy}}, nil))
	judge := &analyze.Evaluator{Policy: revision.Policy, Device: revision.Policy.Devices["firewall"]}
	zoneless := func(link string, addr netip.Addr) bool { return link != "" && judge.Zones(link, addr) == nil }
	// A family that the import was not given is open in the original, and must be shut.
	closed := func(f packet.Flow) bool {
		return slices.ContainsFunc(result.Notes, func(n importer.Finding) bool { return strings.Contains(n.Message, "refuses all "+f.Family().String()) })
	}
	wider := regexp.MustCompile("^(" + strings.Join(says["wider"], "|") + ")$")
	tally := map[string]int{}
	flows := probes(strings.Fields(strings.Join(says["probe"], " ")))
	for i, f := range flows {
		want, got := original.send(f, i, 0), imported.send(f, i, 0)
		if closed(f) {
			want = "drop"
		}
		name := fmt.Sprintf("%s %s", f.In, f.Between(f.Src.String(), f.Dst.String()))
		name, _, _ = strings.Cut(name, " from port")
		switch {
		case want == "reject" && got == "drop" && (zoneless(f.In, f.Src) || zoneless(f.Out, f.Dst)):
			tally["dropped for want of a zone"]++
			continue
		case want == "drop" && got == "reject" && (says["mute"] != nil || slices.Contains(hosts, "<"+f.In+"="+f.Src.String())):
			tally["refused, and the original's answer lost"]++
			continue
		case wider.MatchString(name) && !strings.HasPrefix(want, "accept") && strings.HasPrefix(got, "accept"):
			tally["wider"]++
			continue
		case want != got && tally["different"] < 10:
			// The kernel nearly always deals with a packet before the call that sends it returns. A busy one may not.
			// Another source port keeps what the first try left in conntrack out of it.
			for try := 1; want != got && try <= 2; try++ {
				if f.SrcPort >= firstProbePort {
					f.SrcPort += 15000
				}
				if again := original.send(f, try<<17+i, time.Second/4); !closed(f) {
					want = again
				}
				got = imported.send(f, try<<17+i, time.Second/4)
			}
		}
		if want != got {
			if tally["different"]++; tally["different"] <= 10 {
				t.Errorf("%s (source port %d, to %s)\n  original: %s\n  imported: %s", name, f.SrcPort, f.Out, want, got)
			}
			continue
		}
		verdict, _, _ := strings.Cut(got, ":")
		if tally[verdict]++; verdict == "accept" && f.Out != "" && !strings.Contains(got+" ", fmt.Sprintf("%s -> %s ", f.Src, f.Dst)) {
			tally["of which translated"]++
		}
	}
	if t.Failed() {
		t.Log("\n" + shell("iptables-save; ip6tables-save"))
	}
	t.Logf("%d flows: %v", len(flows), tally)
	warned := slices.ContainsFunc(result.Notes, func(f importer.Finding) bool { return f.Effect == importer.Wider })
	if tally["accept"] == 0 || tally["drop"] == 0 || tally["wider"] > 0 && !warned || says["wider"] != nil && tally["wider"] == 0 {
		t.Errorf("the comparison shows too little, or a flow passes without a warning: %v", tally)
	}

	for i, line := range says["burst"] {
		service, count, _ := strings.Cut(line, " ")
		s := must(packet.ParseService(service))[0]
		f := packet.Flow{In: "eth0", Header: packet.Header{Proto: s.Proto, Src: netip.AddrFrom4([4]byte{203, 0, 113, byte(50 + i)}), Dst: netip.MustParseAddr("198.51.100.1"), DstPort: s.Ports.First}}
		for _, w := range []*twin{original, imported} {
			passed := 0
			for n := range 12 {
				if f.SrcPort = uint16(10000 + n); strings.HasPrefix(w.send(f, len(flows)+n, 5*time.Millisecond), "accept") {
					passed++
				}
			}
			if strconv.Itoa(passed) != count {
				t.Errorf("%s lets %d of 12 connections to %s pass, want %s", w.firewall.Name, passed, service, count)
			}
		}
	}
}
