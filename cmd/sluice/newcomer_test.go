package main

import (
	"strings"
	"testing"
)

// Someone who takes "applied" for "enforced" turns the old firewall off, and is left with none.
func TestALocalApplySaysWhoDecides(t *testing.T) {
	s := newSite(t)
	const enforcing = "zones: {net: {default: true}}\nmanagement: {source: net, service: ssh}\ndevices: {servers: {class: host}}\n"
	adopted := strings.Replace(enforcing, "host", "host, mode: adopted", 1)

	if out := s.applyLocal(s.servers, enforcing); strings.Count(out, "\n") != 1 {
		t.Errorf("the policy alone decides, but it says:\n%s", out)
	}
	s.says(s.applyLocal(s.servers, adopted), "adopted and no other firewall is active")
	s.nft(s.servers, "add table inet old; add chain inet old input { type filter hook input priority 0; policy drop; }")
	s.says(s.applyLocal(s.servers, adopted), "adopted, so nftables still decides")
	s.says(s.applyLocal(s.servers, adopted, "--json"), `"adopted": true`)
	s.says(s.applyLocal(s.servers, enforcing), "must also pass nftables")
}

func TestAServerThatIsDownComesWithARemedy(t *testing.T) {
	s := newSite(t)
	s.serve()
	s.apply(zones + firewalls)
	s.refused(s.Control, []string{"log", "egde"}, `did you mean "edge"`)
	s.server.Kill()
	for _, command := range []string{"status", "log"} {
		s.refused(s.Control, []string{command}, "cannot reach the server at "+serverAddress, `check that "sluice serve" runs there`)
	}
}
