package server

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"sluice/internal/api"
)

func TestHeldOpeningsAreListedOnlyBesideAFoundFirewall(t *testing.T) {
	t.Parallel()
	const fleet = `
zones: {staff: {subnets: [%s]}, guest: {subnets: [%s]}, srv: {subnets: 10.4.0.0/24}}
modules: {wiki: {listens: {port: 80, source: staff}}}
devices:
  edge: {class: firewall, bindings: {staff: eth1, guest: eth1, srv: eth2}}
  bare: {class: host, addresses: 10.4.0.1, modules: wiki}
  beside: {class: host, addresses: 10.4.0.2, modules: wiki}
rules: {action: accept, source: guest, dest: srv, devices: edge}
`
	r := start(t, Config{})
	r.apply(fmt.Sprintf(fleet, "10.1.0.0/24", "10.2.0.0/24, 10.3.0.0/24"))
	r.connect(r.enrol("edge"))
	r.connect(r.enrol("bare"))
	beside := r.connect(r.enrol("beside"))
	beside.report.Survey.Firewalls = []api.FoundFirewall{{Name: "ufw"}}
	r.tell(beside)

	var got []string
	for _, h := range r.apply(fmt.Sprintf(fleet, "10.1.0.0/24, 10.3.0.0/24", "10.2.0.0/24")).Held {
		if strings.Contains(h.Service, "found firewall") {
			got = slices.Concat(got, h.Devices, h.Source)
		}
	}
	if want := []string{"beside", "10.3.0.0/24"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
