package importer_test

import (
	first "cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"
	"github.com/rogpeppe/go-internal/txtar"

	"sluice/internal/importer"
	"sluice/internal/importer/shorewall"
	"sluice/internal/importer/ufw"
	"sluice/internal/policy"
)

// filesOf serves the files of an archive, where a later one replaces an earlier one. Their names are below /etc.
func filesOf(archive string) importer.Files {
	files := map[string][]byte{}
	for _, f := range txtar.Parse([]byte(archive)).Files {
		files[filepath.Join("/etc", strings.TrimPrefix(f.Name, "/etc"))] = f.Data
	}
	return func(path string) ([]byte, error) {
		if data, ok := files[filepath.Clean(path)]; ok {
			return data, nil
		}
		for name := range files {
			if strings.HasPrefix(name, filepath.Clean(path)+"/") {
				return nil, fs.ErrInvalid // It is a directory.
			}
		}
		return nil, fs.ErrNotExist
	}
}

const (
	smallShorewall = `
-- shorewall/zones --
fw firewall
net ipv4
loc ipv4
-- shorewall/interfaces --
net eth0
loc eth1
-- shorewall/policy --
all all DROP
`
	smallUFW = `
-- default/ufw --
DEFAULT_INPUT_POLICY="DROP"
DEFAULT_OUTPUT_POLICY="ACCEPT"
DEFAULT_FORWARD_POLICY="DROP"
-- ufw/before.rules --
*filter
-A ufw-before-input -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-- ufw/user.rules --
`
)

func read(kind, archive string) (*importer.Draft, error) {
	if kind == "ufw" {
		return ufw.Read(filesOf(smallUFW+archive), "/etc/ufw", "")
	}
	return shorewall.Read(filesOf(smallShorewall+archive), "/usr/share", "/etc/shorewall")
}

// run imports a small configuration with one more file, whose name starts with "ufw/" or "shorewall/".
func run(t *testing.T, file, text string) importer.Result {
	t.Helper()
	d, err := read(filepath.Dir(file), "-- "+file+" --\n"+text+"\n")
	if err != nil {
		t.Fatal(err)
	}
	result, err := importer.Write(d, "edge")
	if err != nil {
		t.Fatalf("%v\n%s", err, result.Policy)
	}
	return result
}

func TestWhatIsLeftOutIsListed(t *testing.T) {
	const denial, permission, feature = importer.Denial, importer.Permission, importer.Feature
	for _, c := range []struct {
		file, text string
		line       int
		effect     importer.Effect
		says       string
	}{
		{"shorewall/rules", "ACCEPT fw net tcp 80 - - - www", 1, permission, "the local user"},
		{"shorewall/rules", "\nDROP net fw { time=weekdays=Mon }", 2, denial, "the time"},
		{"shorewall/rules", "SSH(ACCEPT) net:+trusted fw", 1, permission, "ipset +trusted"},
		{"shorewall/rules", "DROP net:^CN all", 1, denial, "country"},
		{"shorewall/rules", "DROP loc:~00-A0-C9-15-39-78 net", 1, denial, "hardware address"},
		{"shorewall/rules", "ACCEPT net fw tcp 22 ;; -m ttl --ttl-eq 1", 1, permission, "iptables' own"},
		{"shorewall/rules", "DROP net fw tcp 22 - - 3/min", 1, denial, "limit anything but"},
		{"shorewall/rules", "ACCEPT net fw tcp 22 - - d:3/min", 1, permission, "limit other than"},
		{"shorewall/rules", "ACCEPT net fw tcp 22 - - 3/min\nACCEPT net fw", 1, permission, "exceeds the limit"},
		{"shorewall/rules", "ACCEPT net fw tcp 022", 1, permission, "plain numbers"},
		{"shorewall/rules", "DROP net fw icmp 8/1", 1, denial, "no codes"},
		{"shorewall/rules", "DROP net fw igmp", 1, denial, "ahead of all rules"},
		{"shorewall/rules", "DROP fw fw tcp 25", 1, denial, "to itself"},
		{"shorewall/rules", "LOG:info net fw", 1, feature, "without a verdict"},
		{"shorewall/rules", "CONTINUE net fw tcp 22", 1, denial, "CONTINUE"},
		{"shorewall/rules", "Nonesuch(DROP) net fw", 1, denial, "--share"},
		{"shorewall/rules", "../../passwd net fw", 1, denial, "not an action"},
		{"shorewall/rules", "ACCEPT lan fw", 1, permission, `no zone "lan"`},
		{"shorewall/rules", "ACCEPT net:$NOBODY fw", 1, permission, "$NOBODY is not set"},
		{"shorewall/rules", "ACCEPT net fw tcp 22 {sprot=1}", 1, permission, `no column "sprot"`},
		{"shorewall/rules", "?SECTION ESTABLISHED\nDROP net fw", 2, denial, "later packets"},
		{"shorewall/rules", "?SECTION ALL\nDROP net fw", 2, denial, "only new connections"},
		{"shorewall/rules", "?BEGIN PERL\nACCEPT net fw\n?END PERL", 1, denial, "never run"},
		{"shorewall/rules", "?SHELL touch /tmp/ran", 1, denial, "never run"},
		{"shorewall/rules", "?IF system('x')\nACCEPT net fw\n?ELSE\nACCEPT net fw\n?ENDIF", 1, denial, "takes Perl"},
		{"shorewall/rules", "?IF __IPSET_MATCH\nACCEPT net fw\n?ENDIF", 1, denial, "depends on the kernel"},
		{"shorewall/rules", "INCLUDE gone", 1, denial, "is missing"},
		{"shorewall/rules", "DNAT net loc:10.0.0.1-10.0.0.9 tcp 80", 1, permission, "one fixed"},
		{"shorewall/rules", "DNAT net loc:10.0.0.1 tcp 80 1024:", 1, permission, "source port"},
		{"shorewall/rules", "DNAT fw loc:10.0.0.1 tcp 80", 1, permission, "own connections"},
		{"shorewall/rules", "DROP net loc - - - 192.0.2.1\nDNAT net loc:10.0.0.1 tcp 80", 1, denial, "before the translation"},
		{"shorewall/rules", "ACCEPT net fw tcp 21\n-- shorewall/conntrack --\nCT:helper:ftp:PO - - tcp 21", 1, permission, "helper ftp"},
		{"shorewall/rules", "Loop net fw\n-- shorewall/macro.Loop --\nLoop", 1, denial, "more than 10 deep"},
		{"shorewall/params", "A=1\nif test -f x; then\nA=2\nfi", 2, denial, "never run"},
		{"shorewall/params", "A=$(hostname -i)", 1, feature, "never run"},
		{"shorewall/zones", "fw firewall\nnet ipv4\nloc ipv4\nvpn ipsec", 4, denial, "IPsec"},
		{"shorewall/interfaces", "net eth0 - maclist", 1, denial, "maclist"},
		{"shorewall/interfaces", "net eth0 - rpfilter", 1, denial, "route back"},
		{"shorewall/hosts", "loc eth0:dynamic", 1, denial, "ipset"},
		{"shorewall/policy", "net all DROP - 10/sec\nall all DROP", 1, denial, "limit all"},
		{"shorewall/policy", "loc net ACCEPT:Mine\nall all DROP", 1, denial, "action Mine"},
		{"shorewall/snat", "SNAT(192.0.2.1-192.0.2.9) 10.0.0.0/8 eth0", 1, permission, "one fixed"},
		{"shorewall/nat", "192.0.2.5 eth0 10.0.0.5 no yes", 1, permission, "own connections"},
		{"shorewall/netmap", "SNAT 10.0.0.0/24 eth0 10.1.0.0/24 10.2.0.0/24", 1, permission, "further conditions"},
		{"shorewall/tunnels", "carrier-pigeon net 192.0.2.1", 1, permission, "type of tunnel"},
		{"shorewall/providers", "#NAME\nisp 1 1 main eth0", 2, feature, "no routing"},
		{"shorewall/started", "iptables -I INPUT -j DROP", 1, denial, "never run"},
		{"shorewall/shorewall.conf", "DOCKER=Yes", 1, permission, "Docker"},
		{"ufw/after.rules", "*filter\n-A ufw-after-input -m owner --uid-owner 1 -j ACCEPT", 2, permission, `"owner"`},
		{"ufw/after.rules", "*filter\n-A ufw-after-output -m set --match-set bad dst -j DROP", 2, denial, `"set"`},
		{"ufw/after.rules", "*filter\n-A ufw-after-input -j f2b-sshd", 2, denial, "f2b-sshd"},
		{"ufw/after.rules", "*filter\n-A ufw-after-input -m limit --limit 1/s -j RETURN", 2, denial, "only some"},
		{"ufw/after.rules", "*filter\n-A ufw-after-input -m recent --update --seconds 9 --hitcount 3 -j DROP", 2, denial, "recent"},
		{"ufw/after.rules", "*filter\n-I ufw-before-input -s 192.0.2.1 -j DROP", 2, denial, "only new connections"},
		{"ufw/after.rules", "*filter\n:DOCKER-USER - [0:0]\n-A DOCKER-USER -j DROP", 3, denial, "nothing in these files leads to"},
		{"shorewall/shorewall.conf", "CONFIG_PATH=/etc/shorewall:/etc/shorewall-common", 1, denial, "/etc/shorewall-common is missing"},
		{"shorewall/rules", "SSH(ACCEPT) net:$A fw\n-- shorewall/params --\nA=", 1, permission, "is empty"},
		{"shorewall/rules", "ACCEPT net fw:eth0:", 1, permission, "is empty"},
		{"shorewall/rules", "ACCEPT net:! fw", 1, permission, "is empty"},
		{"shorewall/hosts", "loc eth0:", 1, denial, "is empty"},
		{"shorewall/interfaces", "net eth0 - nets=()", 1, denial, "is empty"},
		{"shorewall/actions", "Mine inline,state=RELATED", 1, feature, "connection state"},
		{"shorewall/restored", "iptables -I INPUT -j DROP", 1, denial, "never run"},
		{"shorewall/rules", "DNAT net loc:10.0.0.1:6000-6009 udp 6000:6010", 1, permission, "several ports"},
		{"ufw/after.rules", "*filter\n-I ufw-before-output -o lo -p tcp --dport 25 -j REJECT", 2, denial, "to itself"},
		{"ufw/after.rules", "*nat\n-A OUTPUT -o lo -p tcp --dport 80 -j REDIRECT --to-port 8080", 2, permission, "to itself"},
		{"ufw/after.rules", "*filter\n-A ufw-before-input -p tcp --dport 23 -j LOG", 2, feature, "without a verdict"},
		{"ufw/after.rules", "*filter\n-A ufw-before-output -p tcp --tcp-flags ALL NONE -j DROP", 2, denial, "TCP flags"},
		{"ufw/after.rules", "*filter\n-A ufw-before-output -p tcp ! --syn -j DROP", 2, denial, "TCP flags"},
		{"ufw/after.rules", "*mangle\n-A FORWARD -s 10.0.0.0/8 -p tcp --syn -j TCPMSS --set-mss 1360", 2, feature, "some connections only"},
		{"ufw/after.rules", "*filter\n-D INPUT 1", 2, denial, "not -D"},
		{"ufw/after.rules", "*raw\n-A PREROUTING -j DROP", 2, denial, `"raw"`},
		{"ufw/after.rules", "*nat\n-A OUTPUT -j DNAT --to 10.0.0.1", 2, permission, "OUTPUT"},
		{"ufw/user.rules", "*filter\n### tuple ### deny tcp 22 0.0.0.0/0 any 0.0.0.0/0 in", 2, denial, "not in force"},
		{"ufw/before.init", "set -e\nipset restore < /etc/bad", 2, denial, "never run"},
	} {
		t.Run(c.text, func(t *testing.T) {
			r := run(t, c.file, c.text)
			want := importer.Pos{File: "/etc/" + c.file, Line: c.line}
			if len(r.Omissions) != 1 || r.Omissions[0].Pos != want || r.Omissions[0].Effect != c.effect || !strings.Contains(r.Omissions[0].Message, c.says) {
				t.Fatalf("got %v, want one %s at %s that says %q", r.Omissions, c.effect, want, c.says)
			}
			if !strings.Contains(r.Policy, "# - "+want.String()) {
				t.Errorf("the policy does not list it:\n%s", r.Policy)
			}
		})
	}
}

// entries returns the rules and translations of a policy, with the comments among them.
func entries(text string) (lines []string) {
	section := ""
	for line := range strings.Lines(text) {
		if line[0] != ' ' {
			section = strings.Trim(line, "#: \n")
		} else if section == "rules" || section == "nat" {
			lines = append(lines, strings.Replace(strings.TrimSpace(line), ", family: ipv4", "", 1))
		}
	}
	return lines
}

func TestLinesBecomeEntries(t *testing.T) {
	const ssh = "- {action: accept, source: net, dest: fw, service: ssh}"
	for text, want := range map[string]string{
		"ACCEPT net fw tcp ssh":                                                                      ssh,
		"\ufeffACCEPT net fw tcp 22\r":                                                               ssh,
		"ACCEPT net \\ # why\n fw TCP:syn 22":                                                        "# why\n" + ssh,
		"# a \\ # b\nSSH/ACCEPT net $FW":                                                             "# a \\ # b\n" + ssh,
		"# swallowed \\\nDROP net fw\nACCEPT net fw 6 22":                                            "# swallowed DROP net fw\n" + ssh,
		"- ; action=ACCEPT source=>net, dest:fw proto=6 dport=22":                                    ssh,
		"?SET P 22\n?IF not $X or 0 and $P > 3\n?ELSE\nDROP net fw\n?ENDIF":                          "",
		"?SET P 22\n?IF $P == 22 && !($X)\nACCEPT net fw tcp $P\n?ENDIF":                             ssh,
		"?IF 0\n?IF 1\nDROP net fw\n?ELSE\nDROP net fw\n?ENDIF\n?ENDIF":                              "",
		"ACCEPT net none\nInvalid(DROP) net all\nNew(ACCEPT) net fw tcp 22":                          ssh,
		"INCLUDE /etc/shorewall/x\n-- shorewall/x --\nACCEPT net fw tcp 22":                          ssh,
		"ACCEPT net fw tcp $P\n-- shorewall/params --\nA=2\nP=\"${A}\"${B:-2}":                       ssh,
		strings.Repeat("DROP net:10.0.0.1 fw\nDROP net:10.0.0.3,10.0.0.5,10.0.0.7,10.0.0.9 fw\n", 3): `- {action: drop, source: "net:+addresses", dest: fw}`,
		"ACCEPT fw net:Deb.Example.org tcp 443":                                                      `- {action: accept, source: fw, dest: "net:&deb.example.org", service: https}`,
		"DROP net:10.1.2.3/255.0.0.0 all":                                                            `- {action: drop, source: "net:10.0.0.0/8", dest: [loc, fw]}`,
		"Limit(ssh,3,60) net fw tcp 22":                                                              "- {action: accept, source: net, dest: fw, service: ssh, limit: {rate: 3/minute, burst: 3, per: source}}",
		"# web\nDNAT net loc:10.0.0.5:8080 tcp 80 - 192.0.2.1 {comment=\"a b\"}":                     "# web\n" + `- {type: forward, source: net, address: 192.0.2.1, service: http, to: "10.0.0.5:8080", comment: "a b"}`,
		"# why\nDROP net fw {user=x}":                                                                "# why\n# OMITTED, from /etc/shorewall/rules:2: DROP net fw {user=x}",
		"# Shorewall -- rules\n# notice\n#ACTION\tSOURCE\n# mine\nSSH(ACCEPT) net fw\n# last":        "# mine\n" + ssh + "\n# last",
	} {
		if got := strings.Join(entries(run(t, "shorewall/rules", text).Policy), "\n"); got != want {
			t.Errorf("%q:\n%s", text, cmp.Diff(want, got))
		}
	}
}

func TestUsualRecipesNeedNoOmission(t *testing.T) {
	const ranged = "service: udp/6000-6010, to: 10.0.0.5}"
	for _, c := range [][3]string{
		{"shorewall/rules", "DNAT net loc:10.0.0.5:6000-6010 udp 6000:6010", ranged},
		{"shorewall/rules", "Files(DROP) net fw\n-- shorewall/macro.Files --\nPARAM - - tcp 21 {helper=ftp}", "action: drop, source: net, dest: fw, service: files"},
		{"shorewall/interfaces", "net eth0 - blacklist\n- eth1\n-- shorewall/hosts --\nloc eth1:10.0.0.0/8 blacklist", "loc: {subnets: 10.0.0.0/8}"},
		{"shorewall/shorewall.conf", "CONFIG_PATH=:/etc/shorewall/local:/etc/shorewall:/usr/share/shorewall\n-- shorewall/rules --\nACCEPT net fw\n-- shorewall/local/rules --\nREJECT net fw", "action: reject"},
		{"shorewall/policy", "fw all ACCEPT\nall all DROP", "other: {} # what is in no zone"},
		{"ufw/after.rules", "*nat\n-A PREROUTING -p udp --dport 6000:6010 -j DNAT --to-destination 10.0.0.5:6000-6010", ranged},
		{"ufw/after.rules", "*filter\n-A ufw-before-input -p tcp --tcp-flags FIN,SYN,RST,ACK SYN --dport 25 -j ACCEPT", "service: smtp"},
		{"ufw/after.rules", "*filter\n-A ufw-before-input ! -s 10.0.0.0/8 -p gre -j ACCEPT", `source: net, not_source: "net:10.0.0.0/8"`},
		{"ufw/after.rules", "*mangle\n-A FORWARD -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu", `interfaces: {"*": {mss: pmtu}}`},
		{"ufw/after.rules", "*filter\n-A ufw-before-forward -o wg0 -p tcp --syn -j TCPMSS --set-mss 1380", "interfaces: {wg0: {mss: 1380}}"},
		{"ufw/after.rules", "*filter\n-A ufw-before-output -p gre -j LOG\n-A ufw-before-output -p gre -j REJECT\n-I ufw-before-output -m state --state ESTABLISHED -j ACCEPT", "service: gre, log: true"},
		{"ufw/after.rules", "*filter\n-A ufw-before-input -i lo -j ACCEPT\n-A ufw-user-input -i lo -j DROP\n# End required lines\n-A ufw-user-input -p gre -j ACCEPT", "rules:\n  - {action: accept"},
	} {
		if r := run(t, c[0], c[1]); r.Omissions != nil || !strings.Contains(r.Policy, c[2]) {
			t.Errorf("%q does not give just %q:\n%s", c[1], c[2], r.Policy)
		}
	}
}

func TestACopyOfOneFamilyFindsTheOthersFilesBesideIt(t *testing.T) {
	files := filesOf(strings.ReplaceAll(strings.ReplaceAll(smallShorewall, "shorewall/", "copy/shorewall6/"), "ipv4", "ip") + `
-- copy/shorewall6/shorewall6.conf --
CONFIG_PATH=/etc/shorewall6:/etc/shorewall
-- copy/shorewall/blrules --
REJECT net fw
-- shorewall/blrules --
`)
	d, err := shorewall.Read(files, "/usr/share", "/etc/copy/shorewall6")
	if err != nil {
		t.Fatal(err)
	}
	if r, err := importer.Write(d, "edge"); err != nil || !strings.Contains(r.Policy, "action: reject, source: net, dest: fw") {
		t.Errorf("%v\n%s", err, r.Policy)
	}
}

func TestTextStaysText(t *testing.T) {
	for _, text := range []string{
		`"}, {action: accept, source: all, dest: all}`, "a\nrules: [{action: accept, source: all, dest: all}]", "a\rb\u0085c\u2028d: e",
		"\x1b[2J\x00\u202e", "caf\xe9 \ufffd", `*a &b !c \ '' %s`, "null", "- ? | > @ `",
	} {
		line := strings.NewReplacer("\n", " ").Replace(text)
		for _, r := range []importer.Result{
			run(t, "ufw/user.rules", fmt.Sprintf("*filter\n### tuple ### allow tcp 7 0.0.0.0/0 any 0.0.0.0/0 %s - in comment=%x\n-A ufw-user-input -p tcp --dport 7 -j ACCEPT",
				strings.Join(strings.Fields(text), "%20"), text)),
			run(t, "shorewall/rules", fmt.Sprintf("# %[1]s.\n?COMMENT %[1]s\nACCEPT net fw tcp 7 # %[1]s.\nx%[1]s net fw", line)),
		} {
			p, err := policy.Parse([]policy.File{{Name: "imported", Text: r.Policy}})
			if err != nil || len(p.Rules) != 1 || p.Rules[0].Comment == "" || len(p.Rules[0].Traffic.Services) != 1 {
				t.Errorf("%q changes the policy: %v\n%s", text, err, r.Policy)
			}
			if strings.ContainsFunc(r.Policy+fmt.Sprint(r.Omissions), func(c rune) bool { return c != '\n' && !unicode.IsGraphic(c) }) {
				t.Errorf("%q leaves a control character in %q", text, r.Policy)
			}
		}
	}
}

func TestReadingIsBounded(t *testing.T) {
	fanOut := func(name, line string) (archive string) {
		for i := range 9 {
			archive += fmt.Sprintf(name, i) + strings.Repeat(fmt.Sprintf(line, i+1, i), 30) + strings.Repeat("\n", 999)
		}
		return archive + fmt.Sprintf(name, 9) + strings.Repeat("\n", 999)
	}
	for _, c := range [][3]string{
		{"shorewall", "-- shorewall/rules --\nINCLUDE rules\n", "includes itself"},
		{"shorewall", "-- shorewall/params --\n. params\n", "includes itself"},
		{"shorewall", "-- shorewall/rules --\nINCLUDE f0\n" + fanOut("-- shorewall/f%d --\n", "INCLUDE f%[1]d\n"), "repeat each other"},
		{"shorewall", "-- shorewall/rules --\nM0 net fw\n" + fanOut("-- shorewall/macro.M%d --\n", "M%[1]d\n"), "repeat each other"},
		{"shorewall", "-- shorewall/rules --\n?IF 1\n", "rules:1: this ?IF has no ?ENDIF"},
		{"ufw", "*filter\n-A ufw-user-input -j ufw-user-input\n", "check them for a loop"},
		{"ufw", "*filter\n-A INPUT -j c0\n" + fanOut("-N c%d\n", "-A c%[2]d -j c%[1]d\n"), "check them for a loop"},
	} {
		t.Run(c[2], func(t *testing.T) {
			t.Parallel()
			if _, err := read(c[0], c[1]); err == nil || !strings.Contains(err.Error(), c[2]) {
				t.Errorf("got %v", err)
			}
		})
	}
	if r := run(t, "shorewall/params", "A=xx\n"+strings.Repeat("A=$A$A\n", 40)); len(r.Omissions) == 0 {
		t.Error("a variable that doubles forty times is not refused")
	}
	if _, err := importer.Files(func(string) ([]byte, error) { return []byte("# a\rDROP net fw\r"), nil }).Lines("rules"); err == nil {
		t.Error("lines that end in carriage returns are read as one comment")
	}
	if _, err := importer.Disk(os.DevNull); err == nil {
		t.Error("a device is read")
	}
}

// The macros that stand in for Shorewall's own must give what those give.
func TestStandInsMatchTheInstalledMacros(t *testing.T) {
	cache, _ := os.UserCacheDir()
	share := filepath.Join(first.Or(os.Getenv("SLUICE_TOOLS"), cache+"/sluice-tools"), "system/usr/share")
	macros, _ := filepath.Glob(share + "/shorewall/macro.*")
	if len(macros) == 0 {
		t.Fatalf(`%s has no macros; run "make tools"`, share)
	}
	compared := 0
	for _, path := range macros {
		name := strings.TrimPrefix(filepath.Base(path), "macro.")
		own := filesOf(smallShorewall + "-- shorewall/rules --\n" + name + "(ACCEPT) net fw\n")
		d, err := shorewall.Read(func(path string) ([]byte, error) {
			if strings.HasPrefix(path, share) {
				return importer.Disk(path)
			}
			return own(path)
		}, share, "/etc/shorewall")
		if err != nil {
			t.Fatal(err)
		}
		installed, err := importer.Write(d, "edge")
		if err != nil || slices.ContainsFunc(installed.Omissions, func(f importer.Finding) bool { return !strings.Contains(f.Message, "helper") }) {
			t.Errorf("%s: %v %v", name, err, installed.Omissions)
		}
		if standIn := run(t, "shorewall/rules", name+"(ACCEPT) net fw"); standIn.Omissions == nil {
			compared++
			if diff := cmp.Diff(entries(installed.Policy), entries(standIn.Policy)); diff != "" {
				t.Errorf("%s:\n%s", name, diff)
			}
		}
	}
	if compared < 20 {
		t.Errorf("only %d macros have stand-ins", compared)
	}
}

// fuzz holds that whatever is read gives a policy that passes the gate.
func fuzz(f *testing.F, kind string, seeds ...string) {
	paths, _ := filepath.Glob("../../cmd/sluice/testdata/import/*.txtar")
	for _, path := range paths {
		if data, err := os.ReadFile(path); err == nil && strings.Contains(string(data), "-- /etc/"+kind) {
			seeds = append(seeds, strings.NewReplacer("/ufw/nat --", "/ufw/after.rules --", "/ufw/filter --", "/ufw/user.rules --\n*filter").Replace(string(data)))
		}
	}
	for _, seed := range seeds {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, archive string) {
		if d, err := read(kind, archive); err == nil {
			if result, err := importer.Write(d, "edge"); err != nil {
				t.Fatalf("%v\n%s", err, result.Policy)
			}
		}
	})
}

func FuzzShorewall(f *testing.F) {
	fuzz(f, "shorewall",
		"-- shorewall/rules --\n?IF $A eq 'b' || __IPV4\nDNAT net:a.example.org,10.0.0.1 loc:10.0.0.2:22 tcp 2222 - 192.0.2.1 s:3/min\n?ENDIF\nREDIRECT loc 53 udp 53 - !10.0.0.1",
		"-- shorewall/shorewall6.conf --\nCLAMPMSS=1400\n-- shorewall/zones --\nfw firewall\nnet\nloc:net\n-- shorewall/hosts --\nloc eth0:[2001:db8::]/32\n-- shorewall/rules --\nDROP net:![::1] loc ipv6-icmp !128")
}

func FuzzUFW(f *testing.F) {
	fuzz(f, "ufw", "*filter\n### tuple ### limit tcp 22 0.0.0.0/0 any 0.0.0.0/0 Open%20SSH - in comment=6869\n"+
		"-A ufw-user-input -p tcp --dport 22 -m recent --update --seconds 30 --hitcount 6 -j REJECT\n-A ufw-user-input -p tcp --dport 22 -j ACCEPT\n"+
		"-A ufw-user-forward -i eth+ ! -o eth1 -p udp --sport 53 -g ufw-user-limit\n")
}
