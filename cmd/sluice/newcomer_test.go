package main

import (
	"os"
	"strings"
	"testing"

	"sluice/internal/lab"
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
	status := func() string { return must(s.RunOn(t.Context(), s.servers, "status", "--local", "--state", "servers")) }
	s.says(status(), "adopted: only blocks")
	s.says(s.applyLocal(s.servers, enforcing), "must also pass nftables")
	if out := status(); strings.Contains(out, "adopted") {
		t.Errorf("the device enforces, but its status is:\n%s", out)
	}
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

func TestADemoThatNobodyReadsCleansUp(t *testing.T) {
	t.Parallel()
	temp := t.TempDir()
	cmd := (&lab.Fleet{Binary: binary}).Command(t.Context(), "demo")
	cmd.Env = append(cmd.Env, "TMPDIR="+temp, "SLUICE_LAB_OUTER=")
	var said strings.Builder
	cmd.Stderr = &said
	must(0, must(cmd.StdoutPipe()).Close())
	if err := cmd.Run(); err == nil || !strings.Contains(said.String(), "interrupted") {
		t.Errorf("it ended with %v, saying %q", err, &said)
	}
	if left := must(os.ReadDir(temp)); len(left) > 0 {
		t.Errorf("the demo left %v behind", left)
	}
}
