package rollout

import (
	"fmt"
	"slices"
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/flowset"
	"sluice/internal/policy"
)

// pair is a firewall and a host behind it, both enrolled and online.
type pair struct {
	*Fleet
	t *testing.T
}

func newPair(t *testing.T, opened string) pair {
	p := pair{&Fleet{Devices: map[string]Device{}}, t}
	p.revise(opened)
	for _, name := range p.Names() {
		p.Enroll(name)
		p.Connect(name, 0, "")
	}
	p.confirm()
	p.confirm("edge", "web")
	return p
}

// revise has edge alone open a port of one address.
func (p pair) revise(opened string) {
	r, err := analyze.Load([]policy.File{{Name: "p.yaml", Text: fmt.Sprintf(`
zones: {net: {default: true}, srv: {subnets: 10.4.0.0/24}}
management: {source: srv, service: ssh}
devices:
  edge: {class: firewall, bindings: {net: eth0, srv: eth1}}
  web: {class: host, addresses: 10.4.0.10}
rules: [{action: accept, source: net, dest: "srv:%s", service: https, devices: edge}]
`, opened)}}, nil)
	if err != nil {
		p.t.Fatal(err)
	}
	goals := map[string]Goal{}
	for name, d := range r.Policy.Devices {
		goals[name] = Goal{r.Devices[name].Program, d.Addresses, d.Bounds}
	}
	p.Revise(p.Revision+1, goals, nil)
	p.confirm()
}

func (p pair) confirm(names ...string) {
	for _, name := range names {
		latest, _ := p.Devices[name].Latest()
		p.Confirm(name, latest.Serial, latest.Program.Hash())
	}
	p.Advance(NewPlanner(flowset.DefaultBudget))
}

func TestAPausedDeviceIsWaitedForAndCanBeSkipped(t *testing.T) {
	p := newPair(t, "10.4.0.12")
	p.Pause("web", true)
	if p.confirm(); len(p.WaitingFor()) > 0 {
		t.Errorf("with nothing held, the fleet waits for %v", p.WaitingFor())
	}
	p.revise("10.4.0.10")
	if p.confirm("edge", "web"); p.Converged() || !slices.Equal(p.WaitingFor(), []string{"web"}) {
		t.Errorf("the fleet waits for %v", p.WaitingFor())
	}
	// Each of its reports confirms its program again.
	p.Skip("web")
	if p.confirm("web"); p.Holding() || !slices.Equal(p.Waived(), []string{"web"}) {
		t.Errorf("after the skip, edge waits for %v and the waived are %v", p.HeldFor("edge"), p.Waived())
	}
	p.Pause("web", false)
	if p.confirm("edge", "web"); !p.Converged() || len(p.Waived()) > 0 {
		t.Errorf("after the pause, the fleet waits for %v and the waived are %v", p.WaitingFor(), p.Waived())
	}
}
