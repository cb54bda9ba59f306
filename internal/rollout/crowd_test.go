package rollout

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// A denial moves from a template's machines to the firewall in front of them, and another the other way.
func TestCrowdSharesItsHoldsAndStillDoesNotLeak(t *testing.T) {
	const machines = crowd + 50
	name := func(i int) string { return fmt.Sprintf("web-%03d", i) }
	addr := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 4, byte(i / 100), byte(2*(i%100) + 1)}) }
	f, planner := &Fleet{Devices: map[string]Device{}}, NewPlanner(flowset.DefaultBudget)
	revise := func(onEdge, onWeb int) {
		r, err := analyze.Load([]policy.File{{Name: "p.yaml", Text: fmt.Sprintf(`
zones: {net: {default: true}, srv: {subnets: 10.4.0.0/16}}
devices:
  edge: {class: firewall, bindings: {net: eth0, srv: eth1}}
  web-*: {class: host, addresses: 10.4.0.0/16}
rules:
  - {action: accept, source: net, dest: srv, service: tcp/%d, devices: edge}
  - {action: accept, source: net, dest: srv, service: tcp/%d, devices: web-*}
`, onEdge, onWeb)}}, nil)
		if err != nil {
			t.Fatal(err)
		}
		goals := map[string]Goal{"edge": {Program: r.Devices["edge"].Program}}
		for i := range machines {
			goals[name(i)] = Goal{Program: r.Devices["web-*"].Program, Bounds: r.Policy.Devices["web-*"].Bounds}
		}
		f.Revise(f.Revision+1, goals, nil)
		f.Advance(planner)
	}
	confirm := func(names ...string) {
		for _, name := range names {
			latest, _ := f.Devices[name].Latest()
			f.Confirm(name, latest.Serial, latest.Program.Hash())
		}
		f.Advance(planner)
	}
	passes := func(device string, machine int, port uint16) bool {
		flow := packet.Flow{In: "eth0", Header: packet.Header{Proto: packet.TCP, Src: netip.MustParseAddr("192.0.2.1"), SrcPort: 1, Dst: addr(machine), DstPort: port}}
		if device == "edge" {
			flow.Out = "eth1"
		}
		return program.NewJudge(f.Devices[device].granted(), nil).Follow(flow, func(f packet.Flow, _ packet.Action) packet.Flow { return f }).Passes()
	}

	revise(1001, 1002)
	for _, device := range f.Names() {
		f.Enroll(device)
		f.Connect(device, 0, "")
	}
	for i := range machines {
		f.Locate(name(i), addrset.OfAddrs(addr(i)))
	}
	f.Advance(planner)
	confirm(f.Names()...)
	revise(1002, 1001)
	for i := range machines {
		if d := f.Devices[name(i)]; passes("edge", i, 1002) || passes(name(i), i, 1001) || !slices.Equal(d.HeldFor, []string{"edge"}) {
			t.Fatalf("%s has opened early, or waits for %v", name(i), d.HeldFor)
		}
	}
	if programs := len(f.Programs()); programs != 4 || len(f.HeldFor("edge")) != machines {
		t.Errorf("there are %d programs, and edge waits for %d machines", programs, len(f.HeldFor("edge")))
	}

	// Once few are left, a silent machine holds only its own flows.
	confirm(f.Names()[:machines]...)
	if last := machines - 1; passes("edge", last, 1002) || !passes("edge", 0, 1002) || !passes(name(0), 0, 1001) || !slices.Equal(f.HeldFor("edge"), []string{name(last)}) {
		t.Errorf("with one machine silent, edge waits for %v", f.HeldFor("edge"))
	}
}
