package shorewall

import (
	"cmp"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/importer"
	"sluice/internal/packet"
)

func (c *config) setting(name, otherwise string) string {
	return cmp.Or(c.settings[name].text, otherwise)
}

func (c *config) enabled(name string) bool {
	return slices.Contains([]string{"yes", "on", "1"}, strings.ToLower(c.setting(name, "")))
}

// optimization returns the bits of OPTIMIZE.
func (c *config) optimization() int {
	level, _ := strconv.Atoi(c.setting("OPTIMIZE", "0")) // "None" is zero too.
	if strings.EqualFold(c.setting("OPTIMIZE", ""), "all") {
		return 31
	}
	return level
}

var decisive = regexp.MustCompile(`_(DISPOSITION|DEFAULT)$|^(IMPLICIT_CONTINUE|BLACKLIST|CONFIG_PATH|OPTIMIZE|ROUTE_FILTER|IP_FORWARDING|EXPAND_POLICIES)$`)

func (c *config) readSettings() {
	path := filepath.Join(c.dir, c.product()+".conf")
	c.settings["AUTOHELPERS"], c.settings["LOG_LEVEL"] = variable{text: "Yes"}, variable{text: "info"}
	if !c.exists(path) {
		c.Report(importer.Pos{File: path}, importer.Note, "this file is missing, so the usual settings are assumed and forwarding is left as it is")
		return
	}
	(&shell{config: c, into: c.settings}).read(path, 0)
	for _, name := range slices.Sorted(maps.Keys(c.settings)) {
		if v := c.settings[name]; v.unknown != nil && decisive.MatchString(name) {
			c.Report(v.at, importer.Denial, "the value of %s is not known, so its default is assumed; write a plain value", name)
		}
	}
	c.readSearchPath()

	if c.setting("IP_FORWARDING", "") == "" || c.enabled("IP_FORWARDING") {
		c.TurnOnForwarding(cmp.Or(c.settings["IP_FORWARDING"].at, importer.Pos{File: path}))
	}
	if clamp := c.settings["CLAMPMSS"]; c.enabled("CLAMPMSS") {
		c.MSS[packet.AnyInterface] = "pmtu"
	} else if clamp.text != "" && !strings.EqualFold(clamp.text, "no") {
		c.SetMSS(clamp.at, packet.AnyInterface, clamp.text)
	}
	for _, s := range []struct {
		name    string
		applies bool
		effect  importer.Effect
		message string
	}{
		{"DOCKER", c.enabled("DOCKER"), importer.Permission, "Docker's own rules are not carried over; remove container_bridges, and describe the containers as modules"},
		{"REJECT_ACTION", c.setting("REJECT_ACTION", "") != "", importer.Feature, "the action is not run; reject answers with a reset or an ICMP error"},
		{"RELATED_DISPOSITION", !strings.HasSuffix(c.setting("RELATED_DISPOSITION", "ACCEPT"), "ACCEPT"), importer.Denial, "Sluice passes the ICMP errors about permitted connections"},
		{"UNTRACKED_DISPOSITION", strings.HasSuffix(c.setting("UNTRACKED_DISPOSITION", ""), "ACCEPT"), importer.Permission, "Sluice tracks every connection; write rules for these"},
		{"NULL_ROUTE_RFC1918", !strings.EqualFold(c.setting("NULL_ROUTE_RFC1918", "no"), "no"), importer.Denial, "Sluice adds no routes; add them with the machine's own network settings"},
		{"ROUTE_FILTER", c.enabled("ROUTE_FILTER"), importer.Note, "this is a setting of the kernel, which Sluice leaves alone; keep it with sysctl net.ipv4.conf.all.rp_filter=1"},
		{"ADD_SNAT_ALIASES", c.enabled("ADD_SNAT_ALIASES"), importer.Note, "Sluice adds no addresses; add those of snat entries to the interfaces yourself"},
		{"LOGALLNEW", c.setting("LOGALLNEW", "") != "", importer.Note, "only the entries with log: true are logged"},
	} {
		if s.applies {
			c.Report(c.settings[s.name].at, s.effect, "%s=%s: %s", s.name, c.settings[s.name].text, s.message)
		}
	}
}

// readSearchPath puts the operator's directories ahead of the standard ones, in the order of CONFIG_PATH.
func (c *config) readSearchPath() {
	var own []string
	standard := c.search[1:]
	for dir := range strings.SplitSeq(c.setting("CONFIG_PATH", ""), ":") {
		switch clean := filepath.Clean(dir); {
		case dir == "" || slices.Contains(standard, clean) || clean == "/usr/share/shorewall" || clean == "/usr/share/shorewall6":
		case c.rebase(dir) == c.dir:
			own = append(own, c.dir)
		case c.find(dir) != "":
			own = append(own, c.find(dir))
		default:
			c.Report(c.settings["CONFIG_PATH"].at, importer.Denial, "the directory %s is missing, so any files in it are left out; copy it to %s, or take it out of CONFIG_PATH", dir, c.rebase(dir))
		}
	}
	if !slices.Contains(own, c.dir) {
		own = slices.Insert(own, 0, c.dir)
	}
	c.search = append(own, standard...)
}

// others are the files that a policy has no counterpart for.
var others = []struct {
	names   string
	effect  importer.Effect
	message string
}{
	{"blacklist", importer.Denial, `this file is of an old version; convert it to blrules with "shorewall update"`},
	{"maclist arprules", importer.Denial, "a policy cannot match by hardware address; write rules by IP address"},
	{"mangle tcrules", importer.Denial, "a policy cannot mark or alter packets; keep that in an nftables table of your own"},
	{"init initdone start started refresh refreshed restored compile postcompile", importer.Denial, "scripts are never run, and this one may add rules; write those in the policy"},
	{"providers routes rtrules route_rules", importer.Feature, "Sluice does no routing; move it to the machine's own network settings"},
	{"proxyarp proxyndp", importer.Feature, "Sluice answers no ARP or neighbour requests; move that to the machine's own network settings"},
	{"tcdevices tcclasses tcfilters tcinterfaces tcpri", importer.Feature, "Sluice does no traffic shaping; set it up with tc"},
	{"accounting ecn tos secmarks notrack", importer.Feature, "a policy has no counterpart for this file; keep it in an nftables table of your own"},
	{"stoppedrules routestopped stop stopped clear", importer.Note, "this file is for a stopped firewall, and Sluice's rules stay in force when it stops; name the operators' way in as management"},
}

var idleScript = regexp.MustCompile(`^\s*(#.*|\?FORMAT\s+\d|return 0|1;|true)?\s*$`)

// readOthers lists each of the other files that has anything in it, at its first entry.
func (c *config) readOthers() {
	for _, group := range others {
		for name := range strings.FieldsSeq(group.names) {
			path := c.find(name)
			if path == "" {
				continue
			}
			if i := slices.IndexFunc(c.open(path, 0), func(text string) bool { return !idleScript.MatchString(text) }); i >= 0 {
				c.Report(importer.Pos{File: path, Line: i + 1}, group.effect, "the whole file is left out: %s", group.message)
			}
		}
	}
}

var errHelper = importer.Unsupported("follow a protocol to the further connections that it opens", "accept their ports with a rule")

func (c *config) missHelper(at importer.Pos, name string) {
	effect := importer.Permission
	if slices.Contains([]string{"snmp", "netbios-ns", "irc"}, name) {
		effect = importer.Note // These work without one, but for answers to broadcasts and direct transfers.
	}
	c.Report(at, effect, "the helper %s is not set up, as %v", name, errHelper)
}

// readConntrack finds the services that have helpers, to report them at the rules that accept those.
func (c *config) readConntrack() {
	c.readFile(file{
		name: "conntrack", columns: []string{"action source dest proto dport sport user switch"},
		effect: func(r row) importer.Effect {
			if strings.Contains(strings.ToUpper(r.columns["action"]), "NOTRACK") {
				return importer.Feature
			}
			return importer.Denial
		},
		read: func(r row) error {
			helper, ok := strings.CutPrefix(r.columns["action"], "CT:helper:")
			if !ok {
				return importer.Unsupported("act before connection tracking", "write a rule")
			}
			traffic, err := c.traffic(r)
			for _, f := range traffic {
				for _, service := range f.Services {
					c.helpers[service], _, _ = strings.Cut(helper, ":")
				}
			}
			c.Report(importer.Pos{File: r.File}, importer.Note, "Sluice has no helpers, so protocols such as active FTP work only where the policy accepts their further connections too")
			return err
		},
	})
}
