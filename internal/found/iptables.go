package found

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/api"
	"sluice/internal/packet"
)

// backend is one of the four sets of tables that programs named iptables keep.
type backend struct {
	kind   Kind
	family packet.Family
}

func (b backend) String() string { return nftFamily(b.family) + "tables" }

// run runs the back end's program with a suffix such as "-save".
func (b backend) run(ctx context.Context, input, suffix string, args ...string) (string, error) {
	name := b.String() + "-nft" + suffix
	if b.kind == Legacy {
		name = b.String() + "-legacy" + suffix
	}
	// A system that has only one back end may have only the plain names.
	if _, err := locate(name); err != nil {
		if version, err := run(ctx, "", b.String(), "--version"); err == nil && strings.Contains(version, "nf_tables") == (b.kind == Iptables) {
			name = b.String() + suffix
		}
	}
	return run(ctx, input, name, args...)
}

// runtimeChains maps the prefixes of the chains that container runtimes keep to their names.
var runtimeChains = map[string]string{"DOCKER": "docker", "NETAVARK": "podman", "CNI-": "cni", "KUBE-": "cni", "LIBVIRT_": ""}

// dockerUser is the one chain of Docker's that is the operator's to fill.
const dockerUser = "DOCKER-USER"

// listing is what iptables-save printed.
type listing struct {
	tables    map[string]table
	published []api.Published
	// filter is the filter table's rules as text.
	filter string
}

var word = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)

// options returns the options of a rule, each with its first value. A negated one is named "!-s".
func options(words []string) map[string]string {
	found := map[string]string{}
	for i, w := range words {
		if !strings.HasPrefix(w, "-") {
			continue
		}
		if i > 0 && words[i-1] == "!" {
			w = "!" + w
		}
		if found[w] = ""; i+1 < len(words) {
			found[w] = strings.Trim(words[i+1], `"`)
		}
	}
	return found
}

func parseIptables(text string, family packet.Family) listing {
	l := listing{tables: map[string]table{}}
	var name string
	var filter strings.Builder
	for line := range strings.Lines(text) {
		switch words := word.FindAllString(line, -1); {
		case len(words) == 1 && line[0] == '*':
			name = words[0][1:]
			l.tables[name] = table{}
		case len(words) < 2 || name == "":
		case line[0] == ':':
			l.tables[name][words[0][1:]] = &chain{policyDrop: words[1] == "DROP"}
		case words[0] == "-A" && l.tables[name][words[1]] != nil:
			c, o := l.tables[name][words[1]], options(words[2:])
			c.steps = append(c.steps, iptablesStep(o, strings.TrimSpace(line[len("-A"):]), family))
			if name == "filter" {
				filter.WriteString(line)
			}
			if o["-j"] == "DNAT" && words[1] != "OUTPUT" {
				l.published = append(l.published, iptablesPublished(words[1], o, family)...)
			}
		}
	}
	l.filter = filter.String()
	return l
}

func destPorts(o map[string]string) (ports packet.Ranges) {
	for text := range strings.SplitSeq(cmp.Or(o["--dport"], o["--dports"]), ",") {
		if r := parsePorts(text); r.Last != 0 {
			ports = append(ports, r)
		}
	}
	return ports
}

func iptablesStep(o map[string]string, spec string, family packet.Family) step {
	target := cmp.Or(o["-j"], o["-g"])
	s := step{
		denies: slices.Contains([]string{"DROP", "REJECT", "TARPIT", "QUEUE", "NFQUEUE"}, target),
		leaves: target == "RETURN" || o["-g"] != "",
		jumps:  []string{target},
		always: !slices.ContainsFunc(slices.Collect(maps.Keys(o)), func(option string) bool {
			return !slices.Contains([]string{"-j", "-m", "--comment", "--reject-with"}, option)
		}),
		proto: parseProto(o["-p"]), ports: destPorts(o),
	}
	s.ban = parseHost(o["-s"]).IsValid() || cmp.Or(o["--ctstate"], o["--state"]) == "INVALID" ||
		s.denies && o["--match-set"] != "" && strings.Contains(spec, "--match-set "+o["--match-set"]+" src ")
	if module, ok := strings.CutPrefix(o["--comment"], tagPrefix); ok && target == "ACCEPT" {
		s.ours = &tagged{ref: spec, rule: rule{module, flows{
			translated: o["--ctstate"] == "DNAT", proto: s.proto,
			ports:  parsePorts(cmp.Or(o["--ctorigdstport"], o["--dport"])),
			dest:   parseHost(cmp.Or(o["--ctorigdst"], o["-d"])),
			source: parsePrefix(cmp.Or(o["--ctorigsrc"], o["-s"]), family),
		}}}
	}
	return s
}

func iptablesPublished(chain string, o map[string]string, family packet.Family) (list []api.Published) {
	// A range of ports or addresses to choose from is shown by its first.
	target, _, _ := strings.Cut(o["--to-destination"], "-")
	to, err := netip.ParseAddrPort(target)
	if err != nil {
		to = netip.AddrPortFrom(parseHost(strings.Trim(target, "[]")), 0)
	}
	p := api.Published{Proto: parseProto(o["-p"]), Address: cmp.Or(parseHost(o["-d"]), unspecified(family)), To: to}
	for prefix, runtime := range runtimeChains {
		if strings.HasPrefix(chain, prefix) {
			p.Runtime = runtime
		}
	}
	for _, p.Ports = range destPorts(o) {
		list = append(list, p)
	}
	return list
}

// iptablesSpec writes a rule. A translated packet already bears the container's port, so it is
// matched on what conntrack recorded of the client's first packet. That covers the replies too.
func iptablesSpec(r rule) string {
	source, dest, match := "-s", "-d", "--dport"
	spec := "-p " + r.proto.String()
	if r.translated {
		source, dest, match = "--ctorigsrc", "--ctorigdst", "--ctorigdstport"
		spec += " -m conntrack --ctstate DNAT"
	}
	if r.source.Bits() > 0 {
		// With "/32", conntrack's match is stored in a form that its own listing then fails to delete.
		spec += fmt.Sprintf(" %s %s", source, strings.TrimSuffix(r.source.String(), fmt.Sprintf("/%d", r.source.Addr().BitLen())))
	}
	if r.dest.IsValid() {
		spec += fmt.Sprintf(" %s %s", dest, r.dest)
	}
	return fmt.Sprintf("%s %s %s -m comment --comment %q -j ACCEPT", spec, match, colonPorts(r.ports), r.tag())
}

// readIptables adds one back end's tables to the view. If they are firewalld's, it returns their rules.
func (v *view) readIptables(b backend, l listing) (firewalld string) {
	v.published = append(v.published, l.published...)
	runtimes := slices.Collect(maps.Keys(runtimeChains))
	filter := l.tables["filter"]
	// owner is the program, if any, that wrote the chains.
	owner, theirs := b.kind, []string(nil)
	switch {
	case filter.leadsTo("INPUT", "INPUT_ZONES"):
		owner, firewalld = Firewalld, l.filter
	case filter.leadsTo("INPUT", "ufw-user-input", "ufw6-user-input"):
		owner, theirs = UFW, []string{"ufw-", "ufw6-"}
		v.active[UFW] = true
		v.ufwFamilies = append(v.ufwFamilies, b.family)
		for _, name := range []string{"ufw-before-input", "ufw6-before-input"} {
			v.obstacles = append(v.obstacles, obstacle{UFW, "chain " + name + ", from /etc/ufw/before*.rules,", func(r rule) bool {
				return r.family() == b.family && !r.translated && filter.threatens(name, scope{except: theirs}, r)
			}})
		}
	}

	for _, name := range []string{"INPUT", "FORWARD", dockerUser} {
		if filter[name] == nil {
			continue
		}
		// Docker sets the forward policy to drop, and accepts for itself what it publishes.
		byPolicy := filter[name].policyDrop && (name == "INPUT" || !filter.leadsTo(name, runtimes...))
		all, others := scope{except: runtimes}, scope{except: slices.Concat(runtimes, theirs)}
		refuses := owner != Firewalld && (byPolicy || filter.denies(name, all))
		byOthers := owner != Firewalld && (byPolicy && owner != UFW || filter.denies(name, others))
		if byOthers || owner != Firewalld && filter.denies(name, scope{true, others.except}) {
			v.active[b.kind] = true
		}
		p := place{firewall: owner, name: b.String() + " chain " + name, needs: func(r rule) bool {
			// What ufw can say is said through ufw, unless something else refuses it too.
			return refuses && r.family() == b.family && r.translated == (name != "INPUT") && (byOthers || !ufwCanSay(r))
		}}
		if byOthers {
			p.firewall = b.kind
		}
		var front int
		p.have, front = filter.openings(name, all)
		p.change = func(ctx context.Context, add []rule, remove []tagged) error {
			script, at := "*filter\n", front+1
			for _, t := range remove {
				if script += "-D " + t.ref + "\n"; !t.buried {
					at--
				}
			}
			for i, r := range add {
				script += fmt.Sprintf("-I %s %d %s\n", name, at+i, iptablesSpec(r))
			}
			_, err := b.run(ctx, script+"COMMIT\n", "-restore", "--noflush", "--wait")
			return err
		}
		v.places = append(v.places, p)
	}

	for _, name := range []string{"raw", "mangle", "security"} {
		for _, hook := range []string{"PREROUTING", "INPUT", "FORWARD"} {
			t, in := l.tables[name], scope{except: runtimes}
			if t[hook] != nil && (t[hook].policyDrop || t.denies(hook, in)) {
				v.obstacles = append(v.obstacles, obstacle{b.kind, fmt.Sprintf("%s chain %s of table %s", b, hook, name), func(r rule) bool {
					return r.family() == b.family && crosses(r, strings.ToLower(hook)) && t.threatens(hook, in, r)
				}})
			}
		}
	}
	return firewalld
}

// crosses reports whether the first packets of a rule's flows pass a hook.
func crosses(r rule, hook string) bool {
	return hook == "prerouting" || hook == "ingress" || hook == "input" && !r.translated || hook == "forward" && r.translated
}
