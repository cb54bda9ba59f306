package nft_test

import (
	"net/netip"
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/nft"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// Binding br-lan in place of br-* leaves the other bridges to containers. The earlier rules still know br-lan by the pattern.
func TestAGateKnowsAnInterfaceByAPatternThatIsNowForContainers(t *testing.T) {
	compile := func(binding, services string) *program.Program {
		return must(analyze.Load([]policy.File{{Name: "p.yaml", Text: `
zones: {lan: {subnets: 10.1.0.0/24}}
devices: {d: {class: firewall, bindings: {lan: ` + binding + `}}}
rules: [{action: accept, source: lan, dest: fw, service: [` + services + `]}]`}}, nil)).Devices["d"].Program
	}
	gate := program.Gate{Stage: program.Filter, Outcome: packet.Pass, Guard: []packet.Box{packet.Everything(packet.IPv4)}, Was: compile("br-*", "ssh").Tables[program.Filter]}
	rig := newRig(newDevice(t))
	rig.apply(nft.Lower(compile("br-lan", "ssh, http").WithGates([]program.Gate{gate})))
	for port, want := range map[uint16]packet.Verb{22: packet.Accept, 80: packet.Drop} {
		h := packet.Header{Proto: packet.TCP, Src: netip.MustParseAddr("10.1.0.5"), SrcPort: 40000, Dst: netip.MustParseAddr("10.1.0.6"), DstPort: port}
		if got := rig.send(packet.Flow{Header: h, In: "br-lan"}, "br-lan"); got.Verdict != want {
			t.Errorf("port %d meets %s, not %s", port, got.Verdict, want)
		}
	}
}
