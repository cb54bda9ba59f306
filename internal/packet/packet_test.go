package packet_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"sluice/internal/packet"
	"sluice/internal/policytest"
)

func TestParseService(t *testing.T) {
	for text, want := range map[string]string{
		"TCP/443": "[tcp/443]", "tcp/022": "[tcp/22]", "udp/6000-6010": "[udp/6000-6010]", "tcp/0-65535": "[tcp]",
		"gre": "[gre]", "proto/89": "[ospf]", "proto/200": "[proto/200]", "icmp": "[icmp icmpv6]", "icmp/8": "[icmp/echo-request]",
		"icmp/echo-request": "[icmp/echo-request icmpv6/echo-request]", "icmp/packet-too-big": "[icmpv6/packet-too-big]",
	} {
		if got, err := packet.ParseService(text); err != nil || fmt.Sprint(got) != want {
			t.Errorf("%s: got %v, %v; want %s", text, got, err, want)
		}
	}
	for text, remedy := range map[string]string{
		"53/udp": "write udp/53", "tcp/90-80": "write 80-90", "tcp/65536": "up to 65535", "tcp/": "write a number",
		"gre/1": "write gre alone", "proto/256": "0 to 255", "icmp/echo": "echo-request", "tpc/1": "write tcp, udp",
	} {
		if _, err := packet.ParseService(text); err == nil || !strings.Contains(err.Error(), remedy) {
			t.Errorf("%s: got %v, want an error with %q", text, err, remedy)
		}
	}
}

func TestMergedAndComplement(t *testing.T) {
	ports := []uint16{0, 1, 2, 3, 4, 65533, 65534, 65535}
	for seed := range 500 {
		r := policytest.Seed(seed)
		var ranges packet.Ranges
		for range 1 + r.IntN(4) {
			a, b := policytest.Pick(r, ports...), policytest.Pick(r, ports...)
			ranges = append(ranges, packet.Range{First: min(a, b), Last: max(a, b)})
		}
		merged := ranges.Merged()
		rest := merged.Complement(packet.TCP)
		for _, port := range append(ports, 1000) {
			if want := ranges.Admits(port); merged.Admits(port) != want || (rest != nil && rest.Admits(port)) == want {
				t.Fatalf("%v merges to %v and leaves %v, which is wrong for %d", ranges, merged, rest, port)
			}
		}
	}
}

func TestTrafficEqualsItsBoxes(t *testing.T) {
	for seed := range 500 {
		r := policytest.Seed(seed)
		traffic := packet.Traffic{
			Family:   policytest.Pick(r, packet.BothFamilies, packet.IPv4, packet.IPv6),
			SrcPorts: policytest.Pick(r, nil, nil, packet.Ranges{packet.One(53)}),
		}
		for range r.IntN(4) {
			services, _ := packet.ParseService(policytest.Pick(r, "tcp/22", "tcp/80-443", "tcp", "udp/53", "icmp", "icmp/echo-request", "gre"))
			traffic.Services = append(traffic.Services, services...)
		}
		for range 20 {
			if h := policytest.Header(r); traffic.Matches(h) != packet.AnyContains(traffic.Boxes(h.Family()), h) {
				t.Fatalf("%v and its boxes disagree on %v", traffic, h)
			}
		}
	}
}

func TestGraftKeepsHostBits(t *testing.T) {
	for _, c := range [][3]string{
		{"192.0.2.64/26", "10.0.0.133", "192.0.2.69"}, {"192.0.2.1/32", "10.0.0.5", "192.0.2.1"}, {"2001:db8::/48", "fd00:1:2:3::4", "2001:db8:0:3::4"},
	} {
		if got := packet.Graft(netip.MustParsePrefix(c[0]), netip.MustParseAddr(c[1])); got.String() != c[2] {
			t.Errorf("%s onto %s: got %s, want %s", c[0], c[1], got, c[2])
		}
	}
}

func TestBySpecificity(t *testing.T) {
	got := slices.SortedFunc(slices.Values([]packet.Pattern{"*", "br*", "br", "br-lan*", "eth0"}), packet.BySpecificity)
	if want := []packet.Pattern{"br", "eth0", "br-lan*", "br*", "*"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
