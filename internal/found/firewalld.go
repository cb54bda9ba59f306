package found

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/packet"
)

// richRule writes an opening for firewalld. Its rules take no comment, so the tag is the prefix of
// a log that hardly ever speaks. The priority puts it ahead of a zone's denials, and leaves room for the operator's.
func richRule(r rule) string {
	text := fmt.Sprintf(`rule priority="-32000" family="ipv%d"`, r.family())
	if r.source.Bits() > 0 {
		text += fmt.Sprintf(` source address="%s"`, r.source)
	}
	if r.dest.IsValid() {
		text += fmt.Sprintf(` destination address="%s"`, r.dest)
	}
	return text + fmt.Sprintf(` port port="%s" protocol="%s" log prefix="%s" level="debug" limit value="1/h" accept`, r.ports, r.proto, r.tag())
}

var richField = regexp.MustCompile(`(family|source address|destination address|port port|protocol|prefix)="([^"]*)"`)

func parseRichRule(text string) (t tagged, ours bool) {
	fields := map[string]string{}
	for _, m := range richField.FindAllStringSubmatch(text, -1) {
		fields[m[1]] = m[2]
	}
	family := packet.IPv4
	if fields["family"] == "ipv6" {
		family = packet.IPv6
	}
	module, ours := strings.CutPrefix(fields["prefix"], tagPrefix)
	return tagged{ref: text, rule: rule{module, flows{
		proto: parseProto(fields["protocol"]), ports: parsePorts(fields["port port"]),
		dest: parseHost(fields["destination address"]), source: parsePrefix(fields["source address"], family),
	}}}, ours && strings.HasSuffix(text, " accept")
}

// zone is a zone or a policy, as firewall-cmd lists it.
type zone struct {
	name     string
	active   bool
	settings map[string]string
	rich     []string
}

func listZones(ctx context.Context, args ...string) (zones []zone, err error) {
	text, err := run(ctx, "", "firewall-cmd", args...)
	for line := range strings.Lines(text) {
		switch trimmed := strings.TrimSpace(line); {
		case trimmed == "":
		case line[0] != ' ' && line[0] != '\t':
			name, state, _ := strings.Cut(trimmed, " ")
			zones = append(zones, zone{name: name, active: strings.Contains(state, "active"), settings: map[string]string{}})
		case len(zones) == 0:
		case strings.HasPrefix(trimmed, "rule "):
			zones[len(zones)-1].rich = append(zones[len(zones)-1].rich, trimmed)
		default:
			key, value, _ := strings.Cut(trimmed, ":")
			zones[len(zones)-1].settings[key] = strings.TrimSpace(value)
		}
	}
	return zones, err
}

func (z zone) refusesByTarget() bool {
	return z.settings["target"] == "DROP" || strings.Contains(z.settings["target"], "REJECT")
}

var richDenial = regexp.MustCompile(` (drop|reject)( |$)`)

func (z zone) refusesByRule() bool { return slices.ContainsFunc(z.rich, richDenial.MatchString) }

// isBanList reports whether all that a zone does is to shut out single addresses or sets of them.
func (z zone) isBanList() bool {
	return z.refusesByTarget() && z.settings["interfaces"] == "" && !slices.ContainsFunc(strings.Fields(z.settings["sources"]), func(source string) bool {
		return !parseHost(source).IsValid() && !strings.HasPrefix(source, "ipset:")
	})
}

func (z zone) place(inUse, permanent bool) place {
	refuses := inUse && (z.settings["target"] != "ACCEPT" || z.refusesByRule())
	p := place{firewall: Firewalld, name: "zone " + z.name, stored: permanent, needs: func(r rule) bool { return refuses && !r.translated }}
	where := []string{"--zone=" + z.name}
	if permanent {
		p.name, where = "permanent "+p.name, append(where, "--permanent")
	}
	for _, text := range z.rich {
		if t, ours := parseRichRule(text); ours {
			p.have = append(p.have, t)
		}
	}
	p.change = func(ctx context.Context, add []rule, remove []tagged) error {
		var adding, removing []string
		for _, r := range add {
			adding = append(adding, "--add-rich-rule="+richRule(r))
		}
		for _, t := range remove {
			removing = append(removing, "--remove-rich-rule="+t.ref)
		}
		for _, args := range [][]string{adding, removing} {
			if args != nil {
				if _, err := run(ctx, "", "firewall-cmd", slices.Concat(where, args)...); err != nil {
					return err
				}
			}
		}
		return nil
	}
	return p
}

// zoneCache keeps firewalld's answers for as long as its rules stay the same. Each takes a third of a second.
type zoneCache struct {
	stamp     string
	places    []place
	obstacles []obstacle
	err       error
}

// savedOpenings returns those of firewalld's saved zones that have tagged rules. Sluice saves none,
// since that would rewrite the operator's files, but "firewall-cmd --runtime-to-permanent" does.
func savedOpenings() (texts string) {
	paths, _ := filepath.Glob("/etc/firewalld/zones/*.xml") // The pattern is sound.
	for _, path := range paths {
		if text, _ := os.ReadFile(path); strings.Contains(string(text), tagPrefix) {
			texts += string(text)
		}
	}
	return texts
}

// readFirewalld adds firewalld to the view, given the rules that it has in the kernel.
func (v *view) readFirewalld(ctx context.Context, rules string, cache *zoneCache) {
	if rules == "" {
		return
	}
	v.active[Firewalld] = true
	if saved := savedOpenings(); cache.stamp != rules+saved {
		*cache = zoneCache{stamp: rules + saved}
		cache.err = cache.ask(ctx, saved != "")
	}
	if cache.err != nil {
		v.blind = append(v.blind, problem{Firewalld, cache.err})
	}
	v.places, v.obstacles = append(v.places, cache.places...), append(v.obstacles, cache.obstacles...)
}

func (c *zoneCache) ask(ctx context.Context, saved bool) error {
	zones, err := listZones(ctx, "--list-all-zones")
	if err != nil {
		return err
	}
	fallback, err := run(ctx, "", "firewall-cmd", "--get-default-zone")
	if err != nil {
		return err
	}
	for _, z := range zones {
		c.places = append(c.places, z.place(z.name == strings.TrimSpace(fallback) || z.active && !z.isBanList(), false))
	}
	if saved {
		if zones, err = listZones(ctx, "--permanent", "--list-all-zones"); err != nil {
			return err
		}
		for _, z := range zones {
			c.places = append(c.places, z.place(false, true))
		}
	}
	// Only the operator's own policies refuse anything, and those are always kept here.
	if own, _ := filepath.Glob("/etc/firewalld/policies/*.xml"); own == nil {
		return nil
	}
	policies, err := listZones(ctx, "--list-all-policies")
	for _, p := range policies {
		if p.active && strings.HasPrefix(p.settings["priority"], "-") && p.settings["egress-zones"] == "HOST" && (p.refusesByTarget() || p.refusesByRule()) {
			c.obstacles = append(c.obstacles, obstacle{Firewalld, "policy " + p.name, func(r rule) bool { return !r.translated }})
		}
	}
	return err
}
