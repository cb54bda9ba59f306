package terraform

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"sluice/internal/compile"
	"sluice/internal/policy"
	"sluice/internal/terraformtest"
)

// Every supported resource, in spellings that a server might be tempted to tidy. Nine of them need
// another, so a client with ten writes under way always has room for the one that they wait for.
const created = `
	fabrics/core {"name":"core","enforce_on_routers":false}
	zones/net {"name":"net","type":"ip","subnets":null}
	zones/lan {"name":"lan","type":"ip","subnets":["2001:0DB8:1::/64","10.1.0.0/24","10.1.0.0/24"]}
	zones/dmz {"name":"dmz","type":"ip","subnets":["10.2.0.0/24"]}
	address-groups/cdn {"name":"cdn","type":"asn","members":["64501","64500"],"refresh":"6h","description":"<b>"}
	portgroups/web {"name":"web","proto":"TCP","ports":["443","080"]}
	vars/WAN {"key":"WAN","value":"eth0"}
	devices/edge {"name":"edge","class":"firewall","fabric":"core","resolver":["192.0.2.53","192.0.2.54"],"settings":{"log_level":"info"}}
	devices/edge/bindings/net {"device":"edge","zone":"net","interfaces":["$WAN"]}
	web rules {"priority":0,"action":"Accept","source":["lan"],"dest":["net:+asn_cdn"],"portgroup":"web"}
	out policies {"priority":10,"source":"dmz","dest":"net","action":"accept","log":"info"}
	desks hosts {"device":"edge","zone":"lan","interface":"eth1","addresses":["10.1.0.0/25"]}
	hide snat {"action":"masquerade","source":"lan","egress":"net","probability":1.0}
	mail nat {"device":"edge","external":"192.0.2.25","internal":"10.1.0.25"}
	remap netmap {"type":"dnat","from_net":"198.51.100.0/28","to_net":"10.2.0.0/28","anchor":"edge:net"}
	ban blrules {"priority":0,"action":"drop","source":"net:198.51.100.77"}
	rest policies {"priority":100,"source":"all","dest":"all","action":"drop"}`

// The zones swap their subnets, and everything that can change in place does.
const updated = created + `
	zones/net {"name":"net","type":"ip","subnets":[]}
	zones/lan {"name":"lan","type":"ip","subnets":["10.2.0.0/24","10.1.0.0/25"]}
	zones/dmz {"name":"dmz","type":"ip","subnets":["10.1.0.128/25","2001:db8:1::/64"]}
	address-groups/cdn {"name":"cdn","type":"asn","members":["64500"]}
	devices/edge {"name":"edge","class":"firewall"}
	web rules {"priority":1,"action":"accept","source":["lan"],"dest":["net"],"portgroup":"web"}
	out policies {"priority":10,"source":"dmz","dest":"net","action":"reject"}
	mail nat {"device":"edge","external":"192.0.2.25","internal":"10.1.0.26"}`

func (b *bench) converged(config terraformtest.Config) {
	b.t.Helper()
	if changes, err := b.Plan(b.t.Context(), config); err != nil || changes != nil {
		b.t.Fatalf("a second plan would change %v, error %v", changes, err)
	}
}

func TestCreateUpdateAndDestroyInAnyOrder(t *testing.T) {
	t.Parallel()
	for seed := range uint64(8) {
		b := newBench(t, patient)
		b.Shuffle = rand.New(rand.NewPCG(seed, 3))
		b.Endpoint += strings.Repeat("/", int(seed%2))
		for i, flows := range []string{"edge 10.1.0.5@eth1 203.0.113.1 tcp/80 accept masquerade", "edge 10.1.0.200@eth7 203.0.113.1 tcp/80 reject"} {
			config := terraformtest.ParseConfig([]string{created, updated}[i])
			b.check(b.Apply(t.Context(), config))
			b.converged(config)
			b.expect(flows)
		}
		// Ten objects are needed by others, so a destroy could fill up with writes that wait. It is run again then, as a user would.
		b.start(Timing{Quiet: never, MaxDelay: never, Patience: 20 * time.Millisecond})
		for runs := 1; b.Apply(t.Context(), nil) != nil; runs++ {
			if b.publish(); runs == 6 {
				t.Fatal(b.Apply(t.Context(), nil))
			}
		}
		if r := b.publish(); !slices.Equal(r.Files, []policy.File{emptyFile}) || len(b.adapter.current.Load().objects) > 0 {
			t.Fatalf("a destroy left:\n%s", policy.Join(r.Files))
		}
	}
}

func TestAWriteThatWaitsInVainIsRefusedByName(t *testing.T) {
	t.Parallel()
	b := newBench(t, impatient)
	b.check(b.send(site + `
		POST rules {"action":"accept","source":["far"],"dest":["lan"]}
		PUT zones/wide {"name":"wide","subnets":["10.8.0.0/24"]}
		PUT devices/edge/bindings/wide {"device":"edge","zone":"wide","interfaces":["eth5","eth6"]}`))
	stored := b.fleet.record
	for request, saying := range map[string]string{
		`POST rules {"action":"accept","source":["lann"],"dest":["net"]}`:                           `unknown zone "lann"; did you mean "lan"?`,
		`POST rules {"action":"accept","source":["lan:+g"],"dest":["net"]}`:                         `unknown group "g"`,
		`POST rules {"action":"accept","source":["lan"],"dest":["net"],"portgroup":"ssh"}`:          `no portgroup "ssh"`,
		`POST rules {"action":"accept","source":["lan:$A"],"dest":["net"]}`:                         `no var "A"`,
		`POST blrules {"action":"whitelist","source":"eth0"}`:                                       `unknown zone "eth0"`,
		`POST policies {"action":"continue","source":"x","dest":"net"}`:                             `no zone "x"`,
		`POST hosts {"device":"edge","zone":"net","interface":"e","addresses":["10.1.0.5"]}`:        "10.1.0.5/32 belongs to zone lan",
		`POST hosts {"device":"edge","zone":"lan","interface":"e","addresses":["10.2.0.5"]}`:        "none of 10.2.0.5 is in zone lan",
		`POST hosts {"device":"edge","zone":"net","interface":"e","exclusions":["10.9.0.5"]}`:       "in the whole fleet",
		`POST nat {"device":"edge","external":"10.8.0.9","internal":"10.1.0.9","interface":"eth5"}`: "zone wide is behind more than eth5",
		`POST netmap {"type":"snat","from_net":"::/8","to_net":"::/8","anchor":"edge:far"}`:         "zone far is not bound on edge",
		`PUT zones/a {"name":"a","subnets":["10.2.0.0/24"]}`:                                        "10.2.0.0/24 is a subnet of both a and dmz",
		`PUT zones/a {"name":"a","subnets":["10.7.0.0/24"],"parent":"lan"}`:                         "10.7.0.0/24 is not inside its parent lan",
		`DELETE zones/far`:    `zone "far" is still needed, and without it rule 1: unknown zone "far"; change or remove that first`,
		`DELETE devices/edge`: `binding "edge:dmz": Terraform has no device "edge"`,
	} {
		b.refused(b.send(request), "status 409", saying)
	}
	if !slices.Equal(stored, b.fleet.record) {
		t.Errorf("something was stored: %s", b.fleet.record)
	}
}

func TestAWaitingWriteBlocksNothingAndGoesWithItsClient(t *testing.T) {
	t.Parallel()
	b := newBench(t, patient)
	b.check(b.send(site))
	ctx, leave := context.WithCancel(t.Context())
	o, err := decode(ruleKind, fields{"action": []byte(`"accept"`), "source": []byte(`["late"]`), "dest": []byte(`["all"]`)})
	b.check(err)
	stuck := &write{key: key{Kind: ruleKind, ID: 1}, object: &o, arrived: time.Now(), abandoned: ctx.Done(), done: make(chan error, 1)}
	b.adapter.arrivals <- stuck

	var swap errgroup.Group
	swap.Go(func() error { return b.send(`PUT zones/dmz {"name":"dmz","subnets":["10.3.0.0/24"]}`) })
	swap.Go(func() error { return b.send(`PUT zones/far {"name":"far","subnets":["10.2.0.0/24"]}`) })
	b.check(swap.Wait())
	leave()
	b.check(b.send(`PUT zones/late {"name":"late"}`))
	if r := b.publish(); len(r.Policy.Rules) > 0 {
		t.Error("a rule was stored that no client knows of")
	}
}

func TestASlowSourceHoldsUpOnlyWhatNeedsIt(t *testing.T) {
	t.Parallel()
	b := newBench(t, impatient)
	b.fleet.slow = make(chan struct{})
	var needy errgroup.Group
	needy.Go(func() error {
		return b.send(`PUT address-groups/slow {"name":"slow","type":"asn","members":["64500"]}`)
	})
	<-b.fleet.slow
	needy.Go(func() error { return b.send(`POST rules {"action":"drop","source":["all:+slow"],"dest":["all"]}`) })
	b.check(b.send(site))
	b.publish()
	b.check(b.apply("management: {source: lan, service: ssh}"))
	b.fleet.slow <- struct{}{}
	b.check(needy.Wait())
	if r := b.publish(); len(r.Policy.Rules) != 1 {
		t.Errorf("the rule is missing from:\n%s", policy.Join(r.Files))
	}
}

func TestAMoveInTwoCallsIsOneRevision(t *testing.T) {
	t.Parallel()
	b := newBench(t, patient)
	b.check(b.send(site))
	before := b.publish()
	b.check(b.send(`PUT zones/lan {"name":"lan","subnets":["2001:db8:1::/64"]}`))
	// An operator's revision in between does not take half of the move along.
	b.check(b.apply("management: {source: lan, service: ssh}"))
	if _, files := b.fleet.Newest(); files[1] != before.Files[0] {
		t.Errorf("half of the move went out:\n%s", files[1].Text)
	}
	b.check(b.send(`PUT zones/dmz {"name":"dmz","subnets":["10.1.0.0/24","10.2.0.0/24"]}`))
	if moves := compile.Moves(before.Policy, b.publish().Policy); fmt.Sprint(moves) != "[{10.1.0.0/24 lan dmz}]" || len(b.fleet.revisions) != 3 {
		t.Errorf("got the moves %v in %d revisions", moves, len(b.fleet.revisions))
	}
}

func TestEndlessWritesArePublishedAnyway(t *testing.T) {
	t.Parallel()
	b := newBench(t, Timing{Quiet: never, MaxDelay: 50 * time.Millisecond})
	b.until(func() bool {
		b.check(b.send(`PUT zones/a {"name":"a"}`))
		revision, _ := b.fleet.Newest()
		return revision == 1
	})
}

func TestWhatWasAcknowledgedOutlastsTheServerAndItsSources(t *testing.T) {
	t.Parallel()
	b := newBench(t, patient)
	config := terraformtest.ParseConfig(created)
	b.check(b.Apply(t.Context(), config))
	last, err := b.Do(t.Context(), http.MethodPost, "policies", `{"source":"all","dest":"all","action":"drop"}`)
	b.check(err)
	b.check(b.send(fmt.Sprint("DELETE policies/", last["id"])))

	b.fleet.change(func() { b.fleet.sourceDown = true })
	b.start(Timing{Quiet: time.Millisecond})
	b.converged(config)
	b.until(func() bool { revision, _ := b.fleet.Newest(); return revision == 1 })
	b.expect("edge 10.1.0.5@eth1 203.0.113.1 tcp/80 accept masquerade")
	if group, err := b.Do(t.Context(), http.MethodGet, "address-groups/cdn", ""); fmt.Sprint(group["resolved"]) != "[203.0.113.0/31 203.0.113.2/32]" {
		t.Errorf("got %v, %v", group, err)
	}
	if next, err := b.Do(t.Context(), http.MethodPost, "policies", `{"source":"all","dest":"all","action":"drop"}`); fmt.Sprint(last["id"], " ", next["id"]) != "9 10" {
		t.Errorf("after the id %v came %v, %v", last["id"], next["id"], err)
	}

	b.refused(b.send(`PUT address-groups/new {"name":"new","type":"dns","members":["a.example.org"]}`), "status 422", "group new cannot be resolved: the source is down")
	b.fleet.change(func() { b.fleet.diskFull = true })
	b.refused(b.send(`PUT zones/new {"name":"new"}`), "status 500")
	b.refused(b.send(`GET zones/new`), "status 404")
}

func TestTheStoredFormat(t *testing.T) {
	t.Parallel()
	const stored = `{"version":1,"last_id":7,"author":"ci","objects":[{"kind":"policy","id":7,"fields":{"action":"drop","dest":"all","source":"a"}},{"kind":"zone","name":"a","fields":{"name":"a"}}]}`
	s, err := decodeState([]byte(stored))
	if err != nil {
		t.Fatal(err)
	}
	if again, _ := s.encode(); string(again) != stored {
		t.Errorf("it is written again as %s", again)
	}
	if _, err := decodeState([]byte(`{"version":2}`)); err == nil {
		t.Error("a later version was read")
	}
}

func TestMixingWithAnOperatorDiscardsNothing(t *testing.T) {
	t.Parallel()
	const own = "zones: {ops: {subnets: 10.9.0.0/24}}\nmanagement: {source: ops, service: ssh}\n"
	b := newBench(t, impatient)
	b.check(b.apply(own))
	b.check(b.send(site + `
		PUT portgroups/ssh {"name":"ssh","proto":"tcp","ports":["2222"]}
		POST rules {"action":"accept","source":["ops"],"dest":["lan"]}`))
	const both = "edge 10.9.0.5@eth9 fw tcp/22 accept\nedge 10.9.0.5@eth9 10.1.0.5 tcp/1 accept"

	const withoutOps = "management: {source: all, service: ssh}"
	b.refused(b.apply(withoutOps), `Terraform's rule 1: unknown zone "ops"`)
	b.expect(both)
	b.refused(b.apply(withoutOps), `Terraform's rule 1: unknown zone "ops"`)
	b.refused(b.apply("# nothing\n"), "the policy is empty")
	b.refused(b.apply(own+"devices: {edge: {class: host}}"), `Terraform's device "edge": device "edge" is already defined at own.yaml:3`)
	b.refused(b.send(`PUT zones/ops {"name":"ops"}`), "already defined at own.yaml:1")
	b.refused(b.send(`GET zones/ops`), "status 404")

	b.check(b.apply(own + "tests: [{source: net, dest: dmz, expect: deny}]\n"))
	b.refused(b.send(`POST rules {"action":"accept","source":["net"],"dest":["dmz"]}`), "status 409", "own.yaml:3")

	exported := policy.Join(b.publish().Files)
	b.check(b.apply(strings.ReplaceAll(exported, "\n", "\r\n")))
	b.expect(both)
	b.refused(b.apply(strings.Replace(exported, "action: accept", "action: drop", 1)), "own.yaml:6:1: this part belongs to Terraform")
	b.check(b.send("DELETE rules/1"))
	b.expect("edge 10.9.0.5@eth9 10.1.0.5 tcp/1 drop")
	b.refused(b.apply(exported), "this part belongs to Terraform")

	files, warnings, err := b.adapter.Restore(1, b.fleet.revisions[0])
	if b.check(err); len(warnings) != 1 || !slices.Equal(files, []policy.File{b.fleet.revisions[0][0], b.publish().Files[1]}) {
		t.Errorf("a rollback gives %v with the warnings %v", files, warnings)
	}
	_, _, err = b.adapter.Restore(4, b.fleet.revisions[3])
	b.refused(err, "revision 4 differs from the newest only in Terraform's objects")

	// On a server without Terraform, an export is an ordinary policy, which a first write there leaves whole.
	other := newBench(t, impatient)
	other.check(other.apply(exported))
	other.check(other.send(`PUT zones/new {"name":"new"}`))
	other.expect(both)
}

// BenchmarkCreate sends 1,000 rules ten at a time, each through the gate, to a fleet without a disk.
func BenchmarkCreate(b *testing.B) {
	config := terraformtest.Config{}
	for i := range 1000 {
		config[fmt.Sprint(i)] = terraformtest.Resource{Path: "rules", Body: fmt.Sprintf(`{"action":"accept","source":["lan"],"dest":["dmz"],"proto":"tcp","ports":["%d"]}`, 2*i)}
	}
	for b.Loop() {
		fleet := newBench(b, patient)
		fleet.check(fleet.send(site))
		fleet.check(fleet.Apply(b.Context(), config))
	}
}
