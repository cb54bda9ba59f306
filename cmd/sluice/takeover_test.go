package main

import (
	"net"
	"syscall"
	"testing"
	"time"
)

// Most machines may send anywhere, so any connection to them would be permitted if it were taken the other way round.
func TestADeniedConnectionIsNotTakenForItsReverse(t *testing.T) {
	const policy = zones + firewalls + "policies: [{source: [fw, srv], dest: all, action: accept}]\n"
	s := newGuardedSite(t)
	forwarded := s.connect(s.office, bad, s.servers, "10.4.0.10:1001")
	// By their ports the machine might have opened these, but it listens on its own.
	intrude := func(from, to string) (st stream) {
		listener := must(s.edge.Listen(to))
		dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from), Port: 2000}}
		s.check(s.office.Do(func() (err error) { st.client, err = dialer.DialContext(t.Context(), "tcp", to); return err }))
		st.server = must(listener.Accept())
		t.Cleanup(func() { _, _ = st.client.Close(), st.server.Close() })
		return st
	}
	streams := map[string]stream{"before the first rules": intrude(bad, "10.1.0.1:61001")}
	s.nft(s.edge, "add table inet other; add chain inet other c { type filter hook forward priority 0; }; add rule inet other c ct state new counter")
	if !carries(forwarded.client, forwarded.server, 20*time.Second) {
		t.Fatal("the forwarded connection does not work to begin with")
	}
	s.standAlone(policy)
	if !forwarded.silent() {
		t.Error("a forwarded connection goes on")
	}

	s.agents["edge"].Signal(syscall.SIGSTOP)
	s.nft(s.edge, "flush ruleset")
	streams["before a repair"] = intrude("2001:db8:1::10", "[2001:db8:1::1]:61002")
	s.agents["edge"].Signal(syscall.SIGCONT)
	s.edgeLogs("drift repaired")
	for name, st := range streams {
		if !st.silent() {
			t.Errorf("a connection from %s goes on", name)
		}
	}
}

// While a router passes everything, nothing shows that it has picked a connection up from the server's side.
func TestEnforcingKeepsAPermittedConnectionThatIsOlderThanAdoption(t *testing.T) {
	policy := func(mode string) string {
		return zones + "devices: {edge: {class: firewall, mode: " + mode + ", bindings: {staff: eth1}, transit: eth2}}\n" +
			"rules: [{action: accept, source: staff, dest: srv, service: tcp/1001}]\n"
	}
	s := newSite(t)
	permitted, denied := s.connect(s.office, "", s.servers, "[2001:db8:4::10]:1001"), s.connect(s.office, "", s.servers, "10.4.0.10:1002")
	s.applyLocal(s.edge, policy("adopted"), ownSources...)
	if !permitted.alive() || !denied.alive() {
		t.Fatal("adoption has disturbed a connection")
	}
	s.applyLocal(s.edge, policy("enforcing"), ownSources...)
	if !denied.silent() {
		t.Error("the denied connection goes on")
	}
	if !permitted.alive() {
		t.Error("the permitted connection was cut")
	}
}

// Only the rules before, with their groups, show that a connection did not come in as a member who has since left.
func TestALocalChangeCutsWhatAnEarlierOneLetIn(t *testing.T) {
	const onlyGood = zones + firewalls + `
groups: {good: {type: asn, members: 64501}, bad: {type: asn, members: 64500}}
rules:
  - {action: accept, source: "staff:+good", dest: fw}
`
	const both = onlyGood + `  - {action: accept, source: "staff:+bad", dest: fw}`
	s := newSite(t)
	s.check(s.Write("asn.csv", bad+","+bad+",64500,Bad\n"+good+","+good+",64501,Good\n"))
	s.applyLocal(s.edge, both, ownSources...)
	permitted, revoked := s.connect(s.office, good, s.edge, "10.1.0.1:1001"), s.connect(s.office, bad, s.edge, "10.1.0.1:1001")
	if s.applyLocal(s.edge, onlyGood, ownSources...); !revoked.silent() {
		t.Error("a connection has outlasted the rule for its group")
	}

	s.try(both, "1h")
	revoked = s.connect(s.office, bad, s.edge, "10.1.0.1:1001")
	if s.onEdge("confirm", "--undo"); !revoked.silent() {
		t.Error("a connection has outlasted the change that let it in")
	}
	if !permitted.alive() {
		t.Error("a permitted connection was cut")
	}
}
