package module_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"sluice/internal/module"
	"sluice/internal/packet"
)

// outcome writes mappings as words, or an error after "!".
func outcome(mappings []module.Mapping, err error) string {
	if err != nil {
		return "!" + err.Error()
	}
	return strings.Join(module.Words(mappings), " ")
}

func expect(t *testing.T, input, got, want string) {
	t.Helper()
	if part, refused := strings.CutPrefix(want, "!"); refused && (!strings.HasPrefix(got, "!") || !strings.Contains(got, part)) || !refused && got != want {
		t.Errorf("%s gives %s, want %s", input, got, want)
	}
}

var syntax = map[string]string{
	"3000": "3000:3000/tcp", "53/udp": "53:53/udp", "6000-6002": "6000-6002:6000-6002/tcp", "022": "22:22/tcp",
	"2222:22": "2222:22/tcp", "53:53/UDP": "53:53/udp", "9:9/sctp": "9:9/sctp", "8000-8002:80-82": "8000-8002:80-82/tcp",
	"127.0.0.1:8080:80": "127.0.0.1:8080:80/tcp", "[::1]:80:80": "[::1]:80:80/tcp", "::1:80:80": "[::1]:80:80/tcp", "0.0.0.0:80:80": "0.0.0.0:80:80/tcp",
	"8000-8002:80-81": "!is not a port mapping", "8000-8002:80": "!for the runtime to pick", "127.0.0.1::80": "!for the runtime to pick",
	"0:80": "!for the runtime to pick", "80:0": "!port 0", "70000": "!is not a port mapping", "80:80/icmp": "!is not a port mapping",
	"${PORT}:80": "!depends on a variable", "host:80:80": "!is not a port mapping", "[::ffff:1.2.3.4]:80:80": "!IPv4-mapped", "": "!is not a port mapping",
}

func TestDockersSyntax(t *testing.T) {
	for text, want := range syntax {
		expect(t, text, outcome(module.ParsePublish(text)), want)
	}
	expect(t, "3000 in a Compose file", outcome(module.ParseComposed("3000")), "!for the runtime to pick")
}

func FuzzMappings(f *testing.F) {
	for text := range syntax {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		mappings, err := module.ParsePublish(text)
		if err != nil {
			return
		}
		// What is stored and what goes into an override must mean the same again.
		if again, err := module.Mappings(mappings).Resolve(module.Words(mappings)[0]); err != nil || !slices.Equal(again, mappings) {
			t.Fatalf("%q comes back as %v, %v", text, again, err)
		}
	})
}

func parse(texts ...string) (all module.Mappings) {
	for _, text := range texts {
		mappings, err := module.ParsePublish(text)
		if err != nil {
			panic(err)
		}
		all = append(all, mappings...)
	}
	return all
}

func TestAReferenceFitsExactlyOneMapping(t *testing.T) {
	all := parse("3000", "2222:22", "53:53/udp", "8080:80", "9090:80", "443:8443", "8443:443", "10.0.0.1:25:25", "10.0.0.2:25:25", "7000-7002:70-72")
	for reference, want := range map[string]string{
		"3000": "3000:3000/tcp", "2222": "2222:22/tcp", "22": "2222:22/tcp", "2222:22": "2222:22/tcp", "2222:22/tcp": "2222:22/tcp", "53/udp": "53:53/udp",
		"8080": "8080:80/tcp", "443:8443": "443:8443/tcp", "10.0.0.2:25:25": "10.0.0.2:25:25/tcp", "71": "7001:71/tcp", "7000-7002": "7000-7002:70-72/tcp",
		"80":    "!fits 2 mappings of the module; write one of them whole: 8080:80/tcp, 9090:80/tcp",
		"443":   "!443:8443/tcp, 8443:443/tcp",
		"25":    "!10.0.0.1:25:25/tcp, 10.0.0.2:25:25/tcp",
		"53":    "!tcp/53 fits no mapping of the module; name one of 3000:3000/tcp, 2222:22/tcp, 53:53/udp",
		"22:22": "!fits no mapping", "7000-7003": "!tcp/7003 fits no mapping", "ssh": "!not a port reference; name one of 3000:3000/tcp",
	} {
		expect(t, reference, outcome(all.Resolve(reference)), want)
	}
}

func TestWhatCollides(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"80:80", "80:81"}: true, {"80:80", "80:80/udp"}: false, {"80:80", "81:80"}: false, {"80:80", "[::1]:80:80"}: true,
		{"0.0.0.0:80:80", "[::]:80:80"}: false, {"0.0.0.0:80:80", "10.0.0.1:80:80"}: true, {"10.0.0.2:80:80", "10.0.0.1:80:80"}: false,
	} {
		if got := parse(pair[0])[0].Collides(parse(pair[1])[0]); got != want {
			t.Errorf("%v: %t", pair, got)
		}
	}
	holders := []module.Holder{
		{Proto: packet.TCP, Ports: packet.One(22), Program: "sshd"},
		{Proto: packet.TCP, Address: netip.MustParseAddr("127.0.0.53"), Ports: packet.One(53), Program: "resolved"},
		{Proto: packet.TCP, Ports: packet.Range{First: 220, Last: 222}, Program: "docker", Inner: 20},
	}
	for text, want := range map[string]string{"22:22": "sshd", "22:22/udp": "", "53": "resolved", "10.0.0.1:53:53": "", "222:22": "", "222:80": "another container"} {
		if h, held := module.HolderOf(parse(text)[0], holders); held != (want != "") || !strings.HasPrefix(fmt.Sprint(h), want) {
			t.Errorf("%s is held by %v: %t", text, h, held)
		}
	}
}
