// Package shorewall reads configurations of Shorewall and Shorewall6.
//
// It follows what Shorewall 5.2's compiler does, also where the manual says less. It runs no shell and no Perl.
package shorewall

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

// config is one directory, as far as it has been read.
type config struct {
	*importer.Draft
	files   importer.Files
	numbers *importer.Numbers
	dir     string
	family  packet.Family
	// search is where files are looked for, in order.
	search []string
	cache  map[string][]string
	// budget is the lines that may still be read. It bounds includes and macros that multiply.
	budget int
	// fatal ends the reading.
	fatal error

	variables map[string]variable
	settings  map[string]variable

	fw *zone
	// zones are in the order in which Shorewall tries them.
	zones      []*zone
	interfaces []*iface
	policies   []*policy
	policyOf   map[chain]*policy
	actions    map[string]action
	helpers    map[packet.Service]string

	options []option
	// hasBlacklist says that blrules has any line, which moves the options into the zones' chains.
	hasBlacklist       bool
	blacklist, rules   []step
	inbound            []inbound
	early, static, out []importer.NAT
}

const maxLines = 500_000

// Read reads one directory, or one for each family. share holds the directory "shorewall" with the standard
// macros. If it is empty they are looked for above the directory, as in a copy of a machine, and then in /usr/share.
func Read(files importer.Files, share string, dirs ...string) (*importer.Draft, error) {
	d := &importer.Draft{Dir: dirs[0], Title: "the Shorewall configuration in " + strings.Join(dirs, " and "), MSS: map[packet.Pattern]string{}}
	numbers := importer.NewNumbers(files)
	var configs []*config
	for _, dir := range dirs {
		c := &config{
			Draft: d, files: files, numbers: numbers, dir: filepath.Clean(dir), budget: maxLines, cache: map[string][]string{},
			variables: map[string]variable{}, settings: map[string]variable{}, policyOf: map[chain]*policy{}, actions: map[string]action{},
			helpers: map[packet.Service]string{},
		}
		if err := c.read(share); err != nil {
			return nil, err
		}
		if len(configs) > 0 && configs[0].family == c.family {
			return nil, fmt.Errorf("%s and %s are both for %s; name one directory of Shorewall and one of Shorewall6", configs[0].dir, dir, c.family)
		}
		configs = append(configs, c)
	}
	slices.SortFunc(configs, func(a, b *config) int { return cmp.Compare(a.family, b.family) })
	d.Zones = layout(configs)
	for _, c := range configs {
		d.Tables = append(d.Tables, c.table())
	}
	if c := configs[0]; len(configs) == 1 {
		other := map[packet.Family]string{packet.IPv4: "IPv6; name the Shorewall6", packet.IPv6: "IPv4; name the Shorewall"}[c.family]
		d.Report(importer.Pos{File: c.dir}, importer.Note, "this configuration is for %s, so the policy refuses all %s directory as well to import both", c.family, other)
	}
	return d, nil
}

func (c *config) read(share string) error {
	for _, name := range []string{"zones", "policy"} {
		if _, err := c.load(filepath.Join(c.dir, name)); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%s has no file named %s; name a Shorewall directory, such as /etc/shorewall", c.dir, name)
		}
	}
	c.family = c.findFamily()
	share = cmp.Or(share, c.findShare())
	c.variables["CONFDIR"], c.variables["SHAREDIR"] = variable{text: "/etc"}, variable{text: share}
	c.search = []string{c.dir, filepath.Join(share, c.product()), filepath.Join(share, "shorewall")}
	for _, stage := range []func(){
		c.readParams, c.readSettings, c.readZones, c.readInterfaces, c.readHosts, c.readActions, c.readPolicies,
		c.readConntrack, c.readRules, c.readTunnels, c.readSourceNAT, c.readStaticNAT, c.readNetmap, c.readOthers,
	} {
		if stage(); c.fatal != nil {
			return c.fatal
		}
	}
	return nil
}

func (c *config) product() string {
	if c.family == packet.IPv6 {
		return "shorewall6"
	}
	return "shorewall"
}

func (c *config) exists(path string) bool {
	_, err := c.load(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// findFamily goes by the settings file, or else by the zones' types and the directory's name.
func (c *config) findFamily() packet.Family {
	has4, has6 := c.exists(filepath.Join(c.dir, "shorewall.conf")), c.exists(filepath.Join(c.dir, "shorewall6.conf"))
	if has4 == has6 {
		lines, _ := c.load(filepath.Join(c.dir, "zones")) // Reading the zones reports any failure.
		has6 = strings.HasSuffix(c.dir, "shorewall6") || slices.ContainsFunc(lines, func(line string) bool {
			code, _, _ := strings.Cut(line, "#")
			return slices.Contains(strings.Fields(strings.ToLower(code)), "ipv6")
		})
	}
	if has6 {
		return packet.IPv6
	}
	return packet.IPv4
}

func (c *config) findShare() string {
	dir, _ := filepath.Abs(c.dir) // Without a working directory, there is still /usr/share.
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if share := filepath.Join(dir, "usr/share"); c.exists(filepath.Join(share, "shorewall/actions.std")) {
			return share
		}
	}
	return "/usr/share"
}

// all returns every address of the configuration's family.
func (c *config) all() addrset.Set { return c.family.Part(addrset.All) }

func (c *config) anywhere() importer.Where { return importer.Everywhere(c.all()) }
