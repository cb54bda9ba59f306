package found

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// The package works on the machine that it runs on, so the tests start this binary in a node and
// tell it what to call.
const callVariable = "SLUICE_TEST_CALL"

type call struct {
	Method   string
	Openings []program.Opening
}

type result struct {
	Error     string
	Preview   []string
	Firewalls []api.FoundFirewall
	Published []api.Published
}

func TestMain(m *testing.M) {
	var c call
	if json.Unmarshal([]byte(os.Getenv(callVariable)), &c) != nil || !lab.Isolated() {
		lab.Main(m.Run)
	}
	var (
		f   Firewalls
		r   result
		err error
	)
	switch ctx := context.Background(); c.Method {
	case "narrow":
		err = f.Narrow(ctx, c.Openings)
	case "open":
		err = f.Open(ctx, c.Openings)
	default:
		r.Preview = f.Preview(ctx, c.Openings)
	}
	if r.Firewalls, r.Published = f.Report(c.Openings), f.Published(); err != nil {
		r.Error = err.Error()
	}
	if json.NewEncoder(os.Stdout).Encode(r) != nil {
		os.Exit(1)
	}
}

// bench is a machine between clients and a stand-in for containers, in both families. The
// machine's own programs answer on 222 to 224. Ports 8080 and 9090 are translated to port 80.
type bench struct {
	t               *testing.T
	client, machine *lab.Node
	// wrapper is a command that calls are made under.
	wrapper string
}

const translation = `nft -f - <<'END'
table inet docker-bridges {
	chain prerouting {
		type nat hook prerouting priority dstnat
		tcp dport 8080 dnat ip to 172.17.0.2:80
		tcp dport 9090 dnat ip to 172.17.0.3:80
		tcp dport 8080 dnat ip6 to [fd17::2]:80
	}
}
END
`

func newBench(t *testing.T, setup string) *bench {
	t.Parallel()
	if !lab.CanBoot() {
		t.Skip("needs root")
	}
	l := lab.New()
	t.Cleanup(l.Close)
	b := &bench{t: t, client: l.Node("client"), machine: l.Node("machine").Forward().Boot().Answer(222, 223, 224)}
	containers := l.Node("containers").Answer(80)
	l.Link(b.client.Port("eth0", "10.1.0.10/8", "10.1.1.10/8", "10.2.0.10/8", "2001:db8:1::10/32", "2001:db8:2::10/32"),
		b.machine.Port("eth0", "10.4.0.10/8", "10.4.0.11/8", "2001:db8:4::10/32"))
	l.Link(b.machine.Port("docker0", "172.17.0.1/16", "fd17::1/64"), containers.Port("eth0", "172.17.0.2/16", "172.17.0.3/16", "fd17::2/64"))
	containers.Route("172.17.0.1").Route("fd17::1")
	if err := l.Err(); err != nil {
		t.Fatal(err)
	}
	b.sh(translation + setup)
	return b
}

func (b *bench) sh(script string) string {
	b.t.Helper()
	out, err := b.machine.Shell(b.t.Context(), script)
	if err != nil {
		b.t.Fatal(err)
	}
	return out
}

func (b *bench) try(method string, openings ...program.Opening) (r result) {
	b.t.Helper()
	request, _ := json.Marshal(call{method, openings})
	self, _ := os.Executable()
	out := b.sh(fmt.Sprintf("GORACE=atexit_sleep_ms=0 %s='%s' %s %s", callVariable, request, b.wrapper, self))
	if err := json.Unmarshal([]byte(out), &r); err != nil {
		b.t.Fatalf("%v: %s", err, out)
	}
	return r
}

func (b *bench) call(method string, openings ...program.Opening) result {
	b.t.Helper()
	r := b.try(method, openings...)
	if r.Error != "" {
		b.t.Fatalf("%s: %s", method, r.Error)
	}
	return r
}

// expect probes flows, each written SOURCE>DEST:PORT.
func (b *bench) expect(when, open, closed string) {
	b.t.Helper()
	passes := func(flow string) bool {
		from, to, _ := strings.Cut(flow, ">")
		_, err := b.client.Probe(from, to)
		return err == nil
	}
	for flow := range strings.FieldsSeq(open) {
		// The first tries may be spent on finding neighbours.
		if !slices.ContainsFunc(slices.Repeat([]string{flow}, 4), passes) {
			b.t.Errorf("%s: %s is closed", when, flow)
		}
	}
	flows := strings.Fields(closed)
	leaks := make(chan string)
	for _, flow := range flows {
		go func() { leaks <- map[bool]string{true: flow}[passes(flow)] }()
	}
	for range flows {
		if flow := <-leaks; flow != "" {
			b.t.Errorf("%s: %s is open", when, flow)
		}
	}
}

func opening(first, last uint16, sources ...string) program.Opening {
	return program.Opening{Module: "forge", Proto: packet.TCP, Ports: packet.Range{First: first, Last: last}, Sources: addrset.MustParse(sources...)}
}

func published(o program.Opening) program.Opening {
	o.Published = true
	return o
}

func bound(address string, o program.Opening) program.Opening {
	o.Address = netip.MustParseAddr(address)
	return o
}

func (r result) names() (names string) {
	for _, f := range r.Firewalls {
		names += " " + f.Name
	}
	return strings.TrimSpace(names)
}

func (r result) problems() (text string) {
	for _, f := range r.Firewalls {
		text += strings.Join(f.Problems, "\n")
	}
	return text
}
