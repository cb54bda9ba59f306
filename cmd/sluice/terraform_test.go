package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/terraformtest"
)

// terraform returns a client on the control node that trusts the server's ca.pem, as SSL_CERT_FILE makes the provider do.
func (s *site) terraform(address, name, role string) *terraformtest.Client {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(s.Path("server", "ca.pem"))))
	transport := &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, to string) (net.Conn, error) { return s.Control.Dial(ctx, "10.9.0.10", to) },
	}
	return &terraformtest.Client{
		HTTP: &http.Client{Transport: transport}, Endpoint: "https://" + address + "/", Shuffle: rand.New(rand.NewPCG(1, 2)),
		Token: strings.TrimSpace(s.run("tokens", "create", name, "--role", role)),
	}
}

// converge applies a configuration, after which a plan must find nothing to do.
func (s *site) converge(c *terraformtest.Client, text string) {
	s.t.Helper()
	config := terraformtest.ParseConfig(text)
	s.check(c.Apply(s.t.Context(), config))
	if changes, err := c.Plan(s.t.Context(), config); err != nil || changes != nil {
		s.t.Fatalf("a second plan would change %v, error %v", changes, err)
	}
}

func (s *site) untilExported(text string) {
	s.t.Helper()
	s.until("the newest revision has "+text, func() bool {
		out, _ := s.Run(s.t.Context(), "export")
		return strings.Contains(out, text)
	})
}

// Fewer than ten objects of any stage need another, so ten writes at a time never all wait.
const (
	terraformSite = `
	zones/net {"name":"net","type":"ip","subnets":null}
	zones/staff {"name":"staff","type":"ip","subnets":["10.1.0.0/24","10.1.1.0/24"]}
	zones/guest {"name":"guest","type":"ip","subnets":["10.2.0.0/24"]}
	zones/srv {"name":"srv","type":"ip","subnets":["10.4.0.0/24"]}
	devices/edge {"name":"edge","class":"firewall"}
	devices/core {"name":"core","class":"firewall"}
	address-groups/cdn {"name":"cdn","type":"asn","members":["64500"],"refresh":"6h"}
	portgroups/web {"name":"web","proto":"tcp","ports":["80"]}
	rest policies {"priority":100,"source":"all","dest":"all","action":"reject"}
	devices/edge/bindings/net {"device":"edge","zone":"net","interfaces":["eth0"]}
	devices/edge/bindings/staff {"device":"edge","zone":"staff","interfaces":["eth1"]}
	devices/edge/bindings/guest {"device":"edge","zone":"guest","interfaces":["eth1"]}
	servers hosts {"device":"core","zone":"srv","interface":"eth1","exclusions":["10.4.0.11"]}
	both rules {"priority":0,"action":"accept","source":["staff","guest"],"dest":["srv","net:+asn_cdn"],"portgroup":"web"}
	old rules {"priority":0,"action":"accept","source":["staff"],"dest":["srv"],"proto":"tcp","ports":["22"]}
	new rules {"priority":0,"action":"accept","source":["guest"],"dest":["srv"],"proto":"tcp","ports":["8080"]}
	hide snat {"action":"masquerade","source":"staff","egress":"net"}`
	terraformMoved = terraformSite + `
	zones/staff {"name":"staff","type":"ip","subnets":["10.1.0.0/24"]}
	zones/guest {"name":"guest","type":"ip","subnets":["10.2.0.0/24","10.1.1.0/24"]}`
	terraformEdited = terraformMoved + `
	old rules {"priority":0,"action":"accept","source":["staff"],"dest":["srv"],"proto":"tcp","ports":["22","8080"]}
	spare blrules {"priority":1,"action":"whitelist","source":"staff:10.1.0.11","proto":"tcp","dport":["22"]}
	ban blrules {"priority":2,"action":"reject","source":"10.1.0.11"}
	mail nat {"device":"edge","external":"198.51.100.25","internal":"10.2.0.10","interface":"eth0"}
	remap netmap {"type":"dnat","from_net":"192.0.2.0/24","to_net":"10.4.0.0/24","anchor":"edge:staff"}`
)

func TestTerraformDrivesAFleet(t *testing.T) {
	s := newSite(t)
	s.servers.Answer(22, 80, 8080)
	s.internet.Route(public, "198.51.100.25/32")
	s.internet.Answer(80)
	s.check(s.Write("asn.csv", "203.0.113.10,203.0.113.10,64500,Example\n"))
	s.serve()
	c := s.terraform(serverAddress, "ci", "apply")

	// The server dies in the quiet, and the source with it.
	s.converge(c, terraformSite)
	s.server.Kill()
	s.check(os.Remove(s.Path("asn.csv")))
	s.serve()
	s.converge(c, terraformSite)
	for _, part := range []string{"# snat", "tcp/8080", "tcp/22", "+cdn", "# policy", "srv--part1", "guest: [eth1], net: [eth0], staff: [eth1]"} {
		s.untilExported(part)
	}
	s.agent(s.edge, s.core)
	before := s.await(lab.Settled(2))
	s.says(s.open(s.office, "10.1.0.10", "203.0.113.10:80"), public)
	s.closed(s.office, "10.1.0.10", "203.0.113.20:80")
	s.open(s.office, "10.1.1.10", "10.4.0.10:22")
	s.closed(s.office, "10.1.1.10", "10.4.0.11:22")

	w := &watch{s: s}
	for name, port := range map[string]int{"both": 80, "old": 22, "new": 8080} {
		w.add(name, s.office, "10.1.1.10", fmt.Sprint("10.4.0.10:", port))
	}
	w.expect("before", "both old", "new")
	s.agents["core"].Signal(syscall.SIGSTOP)
	s.converge(c, terraformMoved)
	held := s.await(lab.Only("core"))
	if held.Revision != before.Revision+1 || len(held.Moves) != 1 || held.Moves[0].From != "staff" || held.Moves[0].To != "guest" || len(held.Held) == 0 {
		t.Errorf("the two calls are not one staged move: %+v", held)
	}
	w.expect("while closing", "both", "new")
	w.expect("while core lags", "both", "new old")
	s.agents["core"].Signal(syscall.SIGCONT)
	if after := s.await(lab.Settled(2)); after.Revision != held.Revision || after.Generation != before.Generation+2 {
		t.Errorf("the move ended at revision %d, generation %d", after.Revision, after.Generation)
	}
	w.expect("while opening", "both", "old")
	w.expect("after", "both new", "old")

	// An operator's files go beside Terraform's, and neither an apply nor a rollback takes that away.
	const own = "management: {source: staff, service: ssh}\n"
	s.apply(own)
	s.converge(c, terraformEdited)
	for _, part := range []string{"# nat", "# netmap", "not_source", "[tcp/22, tcp/8080]"} {
		s.untilExported(part)
	}
	s.await(lab.Settled(2))
	s.open(s.office, "10.1.0.10", "192.0.2.10:8080")
	s.open(s.office, "10.1.0.11", "10.4.0.10:22")
	s.closed(s.office, "10.1.0.11", "10.4.0.10:80")
	s.says(s.open(s.office, "10.2.0.10", "203.0.113.10:80"), "198.51.100.25")
	s.says(s.apply(s.run("export")), "No flow opens or closes")
	s.says(s.run("rollback", fmt.Sprint(held.Revision), "--json"), "Terraform's objects were different")
	s.apply(own)
	s.converge(c, terraformEdited)
	if events := ask[api.History](s, "history").Events; !slices.ContainsFunc(events, func(e api.Event) bool { return e.Author == "ci" && e.Revision == held.Revision }) {
		t.Errorf("the history does not give the move to Terraform's token: %+v", events)
	}

	// The operator's management entry needs one zone, which a destroy must therefore leave.
	s.converge(c, terraformSite[:strings.Index(terraformSite, "devices/edge/bindings")])
	_, err := c.Do(t.Context(), http.MethodDelete, "zones/staff", "")
	s.says(fmt.Sprint(err), "status 409", `policy.yaml:1`)
	s.apply("zones: {ops: {subnets: 10.9.0.0/24}}\n")
	s.converge(c, "")
	s.until("only the operator's file is left", func() bool { return s.run("export") == "zones: {ops: {subnets: 10.9.0.0/24}}\n" })
}

func TestTerraformWritesOutlastTheReplicaThatTookThem(t *testing.T) {
	s := newSite(t)
	dir := must(os.MkdirTemp("", "pg"))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	db, err := lab.NewPostgres(t.Context(), dir)
	s.check(err)
	s.check(db.Start(t.Context()))
	t.Cleanup(db.Kill)

	const standby = "10.9.0.10:7444"
	s.serve("--db", db.URL("postgres"))
	_, err = s.Spawn(t.Context(), s.Control, "standby", "serve", "--data", "standby", "--listen", standby, "--db", db.URL("postgres"),
		"--asn-source", "asn.csv", "--resolver", "127.0.0.1")
	s.check(err)
	s.until("the standby is ready", func() bool {
		_, err := s.Run(t.Context(), "status", "--context", s.Path("standby", "admin.json"))
		return err == nil
	})
	writer, reader, stranger := s.terraform(standby, "ci", "apply"), s.terraform(standby, "viewer", "read"), s.terraform(standby, "gone", "apply")
	stranger.Token = ""

	const config = `
		zones/lan {"name":"lan","type":"ip","subnets":["10.1.0.0/24"]}
		out rules {"priority":0,"action":"accept","source":["lan"],"dest":["all"]}`
	s.converge(writer, config)
	s.server.Kill()
	s.until("the standby has published", func() bool {
		out, _ := s.Run(t.Context(), "export", "--context", s.Path("standby", "admin.json"))
		return strings.Contains(out, "# rule 1")
	})
	s.converge(writer, config+"\n"+`in rules {"priority":0,"action":"drop","source":["all"],"dest":["lan"]}`)

	_, err = reader.Do(t.Context(), http.MethodGet, "rules/2", "")
	s.check(err)
	_, err = reader.Do(t.Context(), http.MethodDelete, "rules/2", "")
	s.says(fmt.Sprint(err), "status 403")
	_, err = stranger.Do(t.Context(), http.MethodGet, "rules/9", "")
	s.says(fmt.Sprint(err), "status 401")
}
