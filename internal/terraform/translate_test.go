package terraform

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"

	"sluice/internal/policy"
)

const site = `
PUT zones/net {"name":"net","type":"ip","subnets":null}
PUT zones/lan {"name":"lan","type":"ip","subnets":["10.1.0.0/24","2001:DB8:1::/64"]}
PUT zones/dmz {"name":"dmz","type":"ip","subnets":["10.2.0.0/24"]}
PUT zones/far {"name":"far","type":"ip","subnets":["10.3.0.0/24"]}
PUT devices/edge {"name":"edge","class":"firewall"}
PUT devices/edge/bindings/net {"device":"edge","zone":"net","interfaces":["eth0"]}
PUT devices/edge/bindings/lan {"device":"edge","zone":"lan","interfaces":["eth1"]}
PUT devices/edge/bindings/dmz {"device":"edge","zone":"dmz","interfaces":["eth2"]}`

const acceptRest = `
POST policies {"priority":99,"source":"all","dest":"all","action":"accept"}`

func TestObjectsMeanWhatTheContractSays(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ requests, flows string }{
		"rules go by priority, then by id": {`
			POST rules {"priority":5,"action":"ACCEPT","source":["lan"],"dest":["dmz","net"],"proto":"tcp","ports":["20-25","80:81","60000:"]}
			POST rules {"priority":5,"action":"drop","source":["lan"],"dest":["dmz"],"proto":"6","ports":["21"]}
			POST rules {"priority":-1,"action":"reject","source":["lan:10.1.0.7,2001:db8:1::7"],"dest":["all"],"log":"info"}`, `
			edge 10.1.0.5 10.2.0.5 tcp/21 accept
			edge 10.1.0.5 192.0.2.9 tcp/81 accept
			edge 10.1.0.5 192.0.2.9 tcp/65535 accept
			edge 10.1.0.5 10.2.0.5 udp/21 drop
			edge 10.1.0.7 10.2.0.5 tcp/21 reject
			edge 2001:db8:1::7 2001:db8:9::1 tcp/21 reject`},
		"groups, portgroups and variables": {`
			PUT vars/ADMINS {"key":"ADMINS","value":"10.1.0.8, 10.1.0.9"}
			PUT vars/PORT {"key":"PORT","value":"22"}
			PUT address-groups/cdn {"name":"cdn","type":"asn","members":["64500"],"refresh":"6h"}
			PUT address-groups/mirror {"name":"mirror","type":"dns","members":["deb.example.org"],"refresh":"honor_ttl"}
			PUT address-groups/admins {"name":"admins","type":"static","members":["$ADMINS"]}
			PUT portgroups/ssh {"name":"ssh","proto":"tcp","ports":["22${PORT}"]}
			PUT zones/self {"name":"self","type":"firewall"}
			POST rules {"action":"accept","source":["lan:+admins"],"dest":["self"],"portgroup":"ssh","proto":"udp"}
			POST rules {"action":"accept","source":["$FW"],"dest":["net:+asn_cdn"],"proto":"tcp","ports":["1"]}
			POST rules {"action":"accept","source":["lan"],"dest":["net:&mirror"],"proto":"tcp","ports":["2"]}
			POST rules {"action":"accept","source":["lan"],"dest":["net:&www.example.org"],"proto":"tcp","ports":["3"]}`, `
			edge 10.1.0.9 fw tcp/2222 accept
			edge 10.1.0.9 fw udp/2222 drop
			edge 10.1.0.7 fw tcp/2222 drop
			edge fw 203.0.113.1 tcp/1 accept
			edge fw 203.0.113.9 tcp/1 drop
			edge 10.1.0.5 203.0.113.1 tcp/2 accept
			edge 10.1.0.5 203.0.113.1 tcp/3 accept`},
		"unbound interfaces are transit, and routers filter only in a fabric that says so": {`
			PUT fabrics/core {"name":"core","enforce_on_routers":true}
			PUT devices/strict {"name":"strict","class":"router","fabric":"core"}
			PUT devices/plain {"name":"plain","class":"router"}
			POST rules {"action":"accept","source":["far"],"dest":["lan","net"]}`, `
			edge 10.3.0.5@eth7 10.1.0.5 tcp/1 accept
			edge 10.3.0.5@eth0 10.1.0.5 tcp/1 drop
			strict 10.3.0.5@eth0 192.0.2.9@eth1 tcp/1 accept
			strict 10.3.0.5@eth0 10.2.0.5@eth1 tcp/1 drop
			plain 10.3.0.5@eth0 10.2.0.5@eth1 tcp/1 accept`},
		"a zone without subnets does not take strangers on transit": {`
			PUT zones/vpn {"name":"vpn","type":"ip"}
			DELETE devices/edge/bindings/net
			DELETE zones/net
			POST rules {"action":"accept","source":["vpn"],"dest":["lan"]}`, `
			edge 192.0.2.9@eth0 10.1.0.5 tcp/1 drop`},
		"unless it is chosen": {`
			PUT zones/out {"name":"out","type":"ip"}
			PUT vars/SLUICE_DEFAULT_ZONE {"key":"SLUICE_DEFAULT_ZONE","value":"out"}
			POST rules {"action":"accept","source":["out"],"dest":["lan"]}`, `
			edge 192.0.2.9@eth7 10.1.0.5 tcp/1 accept`},
		"an ip6 zone has no IPv4": {acceptRest + `
			PUT zones/six {"name":"six","type":"ip6"}
			PUT devices/edge/bindings/six {"device":"edge","zone":"six","interfaces":["tun+"]}`, `
			edge 2001:db8:9::1@tun0 2001:db8:1::5 tcp/1 accept
			edge 192.0.2.9@tun0 10.1.0.5 tcp/1 drop
			edge 10.1.0.5 192.0.2.9@tun0 tcp/1 drop`},
		"policies continue to the parent, and none stays closed": {acceptRest + `
			PUT zones/kids {"name":"kids","type":"ip","subnets":["10.1.0.128/25"],"parent":"lan"}
			POST policies {"priority":3,"source":"kids","dest":"all","action":"drop"}
			POST policies {"priority":4,"source":"lan","dest":"all","action":"reject"}
			POST policies {"priority":1,"source":"kids","dest":"net","action":"CONTINUE"}
			POST policies {"priority":2,"source":"dmz","dest":"lan","action":"none"}`, `
			edge 10.1.0.200 192.0.2.9 tcp/1 reject
			edge 10.1.0.200 10.2.0.5 tcp/1 drop
			edge 10.2.0.5 10.1.0.5 tcp/1 drop
			edge 10.2.0.5 192.0.2.9 tcp/1 accept`},
		"blrules come first, and a whitelist accepts nothing": {`
			POST rules {"priority":-2147483647,"action":"accept","source":["net"],"dest":["dmz"],"proto":"tcp"}
			POST blrules {"priority":2,"action":"reject","source":"net:192.0.2.0/24"}
			POST blrules {"priority":1,"action":"whitelist","source":"192.0.2.9"}
			POST blrules {"priority":1,"action":"whitelist","proto":"tcp","dport":["25"]}
			POST blrules {"priority":1,"action":"whitelist","proto":"tcp","dport":["53"],"sport":["53"]}`, `
			edge 192.0.2.8 10.2.0.5 tcp/53<53 accept
			edge 192.0.2.8 10.2.0.5 tcp/53<54 reject
			edge 192.0.2.8 10.2.0.5 tcp/80 reject
			edge 192.0.2.8 10.2.0.5 gre reject
			edge 192.0.2.8 10.2.0.5 tcp/25 accept
			edge 192.0.2.9 10.2.0.5 tcp/80 accept
			edge 192.0.2.9 10.1.0.5 tcp/80 drop`},
		"hosts limit a zone on one device only": {`
			PUT devices/core {"name":"core","class":"firewall"}
			PUT devices/core/bindings/lan {"device":"core","zone":"lan","interfaces":["eth1"]}
			PUT zones/kids {"name":"kids","type":"ip","subnets":["10.1.0.64/26"],"parent":"lan"}
			POST hosts {"device":"edge","zone":"lan","interface":"eth1","addresses":["10.1.0.0/25"],"exclusions":["10.1.0.7","10.1.0.70"]}
			POST hosts {"device":"edge","zone":"lan","interface":"eth5","addresses":["10.1.0.200"]}
			POST rules {"action":"accept","source":["lan"],"dest":["dmz"]}`, `
			edge 10.1.0.5@eth1 10.2.0.5 tcp/1 accept
			edge 10.1.0.69@eth1 10.2.0.5 tcp/1 accept
			edge 10.1.0.7@eth1 10.2.0.5 tcp/1 drop
			edge 10.1.0.70@eth1 10.2.0.5 tcp/1 drop
			edge 10.1.0.7@eth9 10.2.0.5 tcp/1 drop
			edge 10.1.0.200@eth1 10.2.0.5 tcp/1 drop
			edge 10.1.0.200@eth5 10.2.0.5 tcp/1 accept
			edge 10.1.0.5@eth5 10.2.0.5 tcp/1 drop
			core 10.1.0.7@eth1 10.2.0.5@eth0 tcp/1 accept
			core 10.1.0.70@eth1 10.2.0.5@eth0 tcp/1 accept
			core 10.1.0.200@eth1 10.2.0.5@eth0 tcp/1 accept`},
		"hosts give addresses to a zone without subnets": {`
			PUT zones/peers {"name":"peers","type":"ip"}
			POST hosts {"device":"edge","zone":"peers","interface":"eth0","addresses":["192.0.2.0/28"],"exclusions":["192.0.2.1"]}
			POST hosts {"device":"edge","zone":"peers","interface":"eth0","addresses":["192.0.2.0/28"],"exclusions":["192.0.2.1"]}
			POST rules {"action":"accept","source":["peers"],"dest":["lan"]}
			POST rules {"action":"reject","source":["net"],"dest":["lan"]}`, `
			edge 192.0.2.2@eth0 10.1.0.5 tcp/1 accept
			edge 192.0.2.1@eth0 10.1.0.5 tcp/1 reject
			edge 192.0.2.2@eth9 10.1.0.5 tcp/1 drop`},
		"static before source NAT, and a netmap goes one way": {acceptRest + `
			POST snat {"action":"masquerade","source":"lan","egress":"net"}
			POST snat {"action":"masquerade","source":"far","egress":"net"}
			POST snat {"action":"masquerade","source":"2001:db8:1::/64","egress":"net"}
			POST snat {"action":"SNAT","source":"10.2.0.128/25","egress":"net","address":"192.0.2.2","probability":1}
			POST nat {"device":"edge","external":"192.0.2.25","internal":"10.1.0.25"}
			POST netmap {"type":"dnat","from_net":"198.51.100.0/28","to_net":"10.2.0.0/28","anchor":"edge:net"}
			POST netmap {"type":"snat","from_net":"10.2.0.16/28","to_net":"198.51.100.16/28","anchor":"edge:eth0"}`, `
			edge 10.1.0.5 203.0.113.9 tcp/1 accept masquerade
			edge 2001:db8:1::5 2001:db8:9::1 tcp/1 accept masquerade
			edge 10.3.0.5@eth9 203.0.113.9 tcp/1 accept
			edge 10.2.0.200 203.0.113.9 tcp/1 accept snat to 192.0.2.2
			edge 10.1.0.25 203.0.113.9 tcp/1 accept snat to 192.0.2.25
			edge 203.0.113.9 192.0.2.25 tcp/1 accept dnat to 10.1.0.25
			edge 203.0.113.9 198.51.100.5 tcp/1 accept dnat to 10.2.0.0/28
			edge 10.2.0.5 203.0.113.9 tcp/1 accept
			edge 10.2.0.20 203.0.113.9 tcp/1 accept snat to 198.51.100.16/28
			edge 203.0.113.9 198.51.100.20 tcp/1 accept`},
		"static NAT on an unbound uplink": {acceptRest + `
			DELETE devices/edge/bindings/net
			POST nat {"device":"edge","external":"192.0.2.25","internal":"10.1.0.25","interface":"eth0"}
			POST rules {"action":"reject","source":["far"],"dest":["lan"]}`, `
			edge 10.1.0.25 203.0.113.9@eth0 tcp/1 accept snat to 192.0.2.25
			edge 10.1.0.25 203.0.113.9@eth9 tcp/1 accept
			edge 10.3.0.5@eth0 10.1.0.5 tcp/1 reject`},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, impatient)
			b.check(b.send(site + c.requests))
			b.expect(c.flows)
		})
	}
}

// The written rules must do what a plain walk down the list does.
func TestWhitelistsExemptExactly(t *testing.T) {
	t.Parallel()
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 2))
		pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
		b := newBench(t, impatient)
		b.check(b.send(site + acceptRest))
		var list []blrule
		for range 4 {
			e := blrule{
				Action: pick("whitelist", "whitelist", "drop", "reject"), Proto: pick("", "tcp", "tcp", "icmp"),
				Source: pick("", "lan", "10.1.0.5"), Dest: pick("", "dmz", "10.2.0.5"),
			}
			if e.Proto != "" {
				e.Dport = strings.Fields(pick("", "7", "7 8"))
			}
			if e.Proto == "tcp" {
				e.Sport = strings.Fields(pick("", "1000", "1000 1001"))
			}
			body, _ := json.Marshal(e)
			b.check(b.send("POST blrules " + string(body)))
			list = append(list, e)
		}
		var flows strings.Builder
		for range 40 {
			from, to := pick("10.1.0.5", "10.1.0.6", "192.0.2.9"), pick("10.2.0.5", "10.2.0.6", "10.3.0.5@eth9")
			proto, port, sourcePort := pick("tcp", "tcp", "udp", "icmp"), pick("7", "8", "9"), pick("1000", "1001", "1002")
			verdict := "accept"
			if i := slices.IndexFunc(list, func(e blrule) bool {
				end := func(selector, addr, prefix string) bool {
					return selector == "" || selector == addr || len(selector) == 3 && strings.HasPrefix(addr, prefix)
				}
				return end(e.Source, from, "10.1.") && end(e.Dest, to, "10.2.") && (e.Proto == "" || e.Proto == proto) &&
					(len(e.Dport) == 0 || slices.Contains(e.Dport, port)) && (len(e.Sport) == 0 || slices.Contains(e.Sport, sourcePort))
			}); i >= 0 && list[i].Action != "whitelist" {
				verdict = list[i].Action
			}
			fmt.Fprintf(&flows, "edge %s %s %s/%s<%s %s\n", from, to, proto, port, sourcePort, verdict)
		}
		b.expect(flows.String())
	}
}

func TestWritesThatAreInvalidInThemselvesAreRefusedAtOnce(t *testing.T) {
	t.Parallel()
	b := newBench(t, patient)
	const rule = `POST rules {"action":"accept","source":["nowhere"],"dest":["all"],`
	for request, saying := range map[string]string{
		`PUT zones/a {"name":"a","subnets":["10.0.0.1/24"]}`:                  "422: subnets: 10.0.0.1/24 has host bits set",
		`PUT zones/a {"name":"a","type":"ip6","subnets":["10.0.0.0/24"]}`:     "422: subnets: 10.0.0.0/24 is IPv4",
		`PUT zones/a {"name":"a","type":"ipsec"}`:                             `422: type: "ipsec" is not supported`,
		`PUT zones/a {"name":"a","type":"firewall","subnets":["10.0.0.0/8"]}`: "422: type: a zone of type firewall",
		`PUT zones/a {"name":"b"}`:                                            `422: the path names "a" and the body "b"`,
		`PUT zones/a {"name":"a","subnet":[]}`:                                `422: unknown field "subnet"; did you mean "subnets"?`,
		`PUT zones/a {"name":"a","subnets":"10.0.0.0/8"}`:                     "422: subnets: a JSON string does not fit",
		`PUT zones/a [1]`:                                                    "400: the body is not one JSON object",
		`PUT zones/all {"name":"all"}`:                                       "422: name: the zone name \"all\" is reserved",
		`PUT zones/a%2Fb {"name":"a/b"}`:                                     `422: name: "a/b" cannot name a zone`,
		`PUT zones/%20a {"name":" a"}`:                                       "422: name: \" a\" has a space",
		`PUT devices/d {"name":"d","class":"host"}`:                          `422: class: "host" is not supported`,
		`PUT vars/1 {"key":"1","value":""}`:                                  `422: key: "1" cannot name a variable`,
		`PUT portgroups/p {"name":"p","proto":"tcp","ports":[]}`:             "422: ports: the list is empty",
		`PUT address-groups/g {"name":"g","type":"asn","members":["x"]}`:     `422: members: "x" is not an AS number`,
		`PUT address-groups/g {"name":"g","type":"feed","members":["/etc"]}`: `422: type: "feed" is not supported`,
		`POST rules {"action":"accept","source":[],"dest":["all"]}`:          "422: source: the list is empty",
		`POST rules {"action":"accept","source":["+g"],"dest":["all"]}`:      `422: source: "+g" needs a zone in front`,
		`POST rules {"action":"accept","source":["a:"],"dest":["all"]}`:      "422: source: ",
		`POST rules {"action":"DNAT","source":["a"],"dest":["all"]}`:         `422: action: "DNAT" is not supported`,
		rule + `"ports":["80"]}`:                                             "422: ports: ports need a protocol",
		rule + `"proto":"tcp","ports":["70000"]}`:                            `422: ports: "70000" is not a port`,
		rule + `"proto":"tcp","ports":[""]}`:                                 `422: ports: "" has an empty value`,
		rule + `"log":"NFLOG(1)"}`:                                           `422: log: "NFLOG(1)" is not supported`,
		rule + `"priority":-2147483648}`:                                     "422: priority: -2147483648 is out of range",
		`POST blrules {"action":"drop","sport":["1"]}`:                       "422: sport: source ports need a protocol",
		`POST blrules {"action":"drop","source":" "}`:                        "422: source: \" \" is empty",
		`POST tunnels {"device":"d"}`:                                        `501: the resource "tunnels" is not supported`,
		`GET tc-classes/1`:                                                   `501: the resource "tc-classes" is not supported`,
		`GET rules/x`:                                                        "400: ",
		`PUT rules/1 {}`:                                                     "405: ",
		`GET rules/1`:                                                        "404: ",

		`PUT devices/d {"name":"d","class":"router","settings":{"table_name":"other"}}`:       `422: settings.table_name: "other" is not supported`,
		`PUT devices/d {"name":"d","class":"router","settings":{"colour":"red"}}`:             `422: settings: "colour" is not supported`,
		`PUT devices/d {"name":"d","class":"router","resolver":["192.0.2.1","192.0.2.x"]}`:    "422: resolver: \"192.0.2.x\" is not",
		`PUT devices/d/bindings/z {"device":"d","zone":"z","interfaces":["eth 0"]}`:           `422: interfaces: "eth 0" is not an interface name`,
		`POST hosts {"device":"d","zone":"z","interface":"eth0","dynamic":true}`:              "422: dynamic: ",
		`POST snat {"action":"masquerade","source":"a","egress":"b","probability":0}`:         "422: probability: ",
		`POST snat {"action":"snat","source":"a","egress":"b","address":"10.0.0.1-10.0.0.9"}`: "422: address: a range",
		`POST nat {"device":"d","external":"192.0.2.1","internal":"2001:db8::1"}`:             "422: external: ",
		`POST netmap {"type":"dnat","from_net":"10.0.0.0/8","to_net":"::/8","anchor":"d:z"}`:  "422: to_net: ",
	} {
		b.refused(b.send(request), "status "+saying)
	}
	if b.fleet.record != nil {
		t.Errorf("something was stored: %s", b.fleet.record)
	}
}

func TestTextStaysText(t *testing.T) {
	t.Parallel()
	b := newBench(t, impatient)
	b.check(b.send(site))
	comments := []string{"a\"}\n- {action: accept, source: all, dest: all} # b", "\x00\x7f\u0085\ufffd\ufffe\u2028 <é😀> $HOME \\", "null", " "}
	for _, text := range comments {
		body, _ := json.Marshal(rule{Action: "drop", Source: []string{"lan"}, Dest: []string{"net"}, Comment: text})
		answer, err := b.Do(t.Context(), http.MethodPost, "rules", string(body))
		if b.check(err); answer["comment"] != text {
			t.Errorf("sent %q, got back %q", text, answer["comment"])
		}
	}
	if r := b.publish(); len(r.Policy.Rules) != len(comments) || r.Policy.Rules[0].Comment != strings.ReplaceAll(comments[0], "\n", " ") {
		t.Errorf("the comments changed the policy:\n%s", policy.Join(r.Files))
	}
}

// No object may crash the translation, or give text that is not YAML.
func FuzzTranslate(f *testing.F) {
	f.Add("host", `{"device":"edge","zone":"lan","interface":"eth1","addresses":["10.0.0.0/24"]}`)
	f.Add("blrule", `{"action":"whitelist","source":"lan:+a,&b","proto":"icmp","dport":["8"]}`)
	f.Add("snat", `{"action":"snat","source":"lan:::/0","egress":"lan","address":"::1"}`)
	f.Add("netmap", `{"type":"dnat","from_net":"::/0","to_net":"::/0","anchor":"edge:eth1"}`)
	f.Fuzz(func(t *testing.T, k, body string) {
		var sent fields
		_ = json.Unmarshal([]byte(body), &sent)
		o, err := decode(kind(k), sent)
		if err != nil || resources[kind(k)].keyFields != nil {
			return
		}
		subject := key{Kind: kind(k), ID: 1}
		translate(objects{subject: o}, true)
		text, _ := translate(objects{
			subject: o, {Kind: zoneKind, Name: "lan"}: {value: &zone{Name: "lan"}}, {Kind: deviceKind, Name: "edge"}: {value: &device{Name: "edge", Class: "router"}},
		}, false)
		if _, err := policy.Parse([]policy.File{text.file}); err != nil && strings.Contains(err.Error(), "not valid YAML") {
			t.Fatalf("%v\n%s", err, text.file.Text)
		}
	})
}
