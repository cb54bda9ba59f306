// Package ufw reads the configuration of ufw.
//
// It reads what ufw hands to iptables-restore, and not the commands that led to it. So rules that were added
// to before.rules by hand count like any others, and a profile has the ports that are in force.
package ufw

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"

	"sluice/internal/importer"
	"sluice/internal/packet"
)

type setting struct {
	importer.Pos
	value string
}

var assignment = regexp.MustCompile(`^\s*(?:export\s+)?([\w./]+)\s*=\s*["']?([^"'#]*)`)

func readSettings(files importer.Files, path string) (map[string]setting, error) {
	lines, err := files.Lines(path)
	settings := map[string]setting{}
	for i, line := range lines {
		if m := assignment.FindStringSubmatch(line); m != nil {
			settings[m[1]] = setting{importer.Pos{File: path, Line: i + 1}, strings.TrimSpace(m[2])}
		}
	}
	return settings, err
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Read reads a directory such as /etc/ufw. defaults is the file with the default policies, or empty for its usual place.
func Read(files importer.Files, dir, defaults string) (*importer.Draft, error) {
	if _, err := files(filepath.Join(dir, "user.rules")); errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s has no file named user.rules; name ufw's directory, such as /etc/ufw", dir)
	}
	defaults = cmp.Or(defaults, filepath.Join(dir, "../default/ufw"))
	settings, err := readSettings(files, defaults)
	if err != nil {
		return nil, fmt.Errorf("ufw's default policies cannot be read: %w; name the copy of /etc/default/ufw with --defaults", err)
	}
	var policies [len(hooks)]importer.Rule
	for i, hook := range hooks {
		name := "DEFAULT_" + hook + "_POLICY"
		s := settings[name]
		verb, ok := verdicts[s.value]
		if !ok {
			return nil, fmt.Errorf("%s: %s is %q; set it to ACCEPT, DROP or REJECT", cmp.Or(s.Pos, importer.Pos{File: defaults}), name, s.value)
		}
		policies[i] = importer.Rule{Origin: importer.Origin{Pos: s.Pos}, Action: verb}
	}

	d := &importer.Draft{
		Dir: dir, Title: "the ufw configuration in " + dir, Zones: []importer.Zone{{Name: "net", Link: packet.AnyInterface}}, MSS: map[packet.Pattern]string{},
	}
	families := packet.Families[:]
	if ipv6 := settings["IPV6"]; ipv6.value != "yes" && ipv6.value != "YES" {
		families = families[:1]
		d.Report(cmp.Or(ipv6.Pos, importer.Pos{File: defaults}), importer.Note, "IPv6 is off, so the policy refuses it too, but for neighbour discovery")
	}
	numbers := importer.NewNumbers(files)
	for _, family := range families {
		r := &ruleset{Draft: d, family: family, numbers: numbers, chains: map[chainName][]rule{}, budget: maxSteps}
		if err := r.load(files, dir, policies); err != nil {
			return nil, err
		}
		t, err := r.table(policies)
		if err != nil {
			return nil, err
		}
		d.Tables = append(d.Tables, t)
	}
	return d, readMachine(d, files, dir)
}

// skeleton matches the lines of the scripts that come with ufw, which do nothing.
var skeleton = regexp.MustCompile(`^\s*(#.*|set -e|case "\$1" in|[\w*|-]+\)|;;|esac|echo "[^"` + "`" + `(]*"|exit \d)?\s*$`)

// readMachine reads what ufw does beside loading rules.
func readMachine(d *importer.Draft, files importer.Files, dir string) error {
	conf, err := readSettings(files, filepath.Join(dir, "ufw.conf"))
	if enabled, ok := conf["ENABLED"]; ok && !strings.EqualFold(enabled.value, "yes") {
		d.Report(enabled.Pos, importer.Note, "ufw is not enabled, so the policy is what it would do and not what the machine does now")
	}
	if level := conf["LOGLEVEL"]; level.value == "medium" || level.value == "high" || level.value == "full" {
		d.Report(level.Pos, importer.Note, "only the entries with log: true are logged, not every new connection")
	}

	path := filepath.Join(dir, "sysctl.conf")
	kernel, err2 := readSettings(files, path)
	for _, name := range []string{"net/ipv4/ip_forward", "net/ipv4/conf/all/forwarding", "net/ipv6/conf/all/forwarding"} {
		if s := cmp.Or(kernel[name], kernel[strings.ReplaceAll(name, "/", ".")]); s.value == "1" {
			d.TurnOnForwarding(s.Pos)
		}
	}
	if len(kernel) > 0 {
		d.Report(importer.Pos{File: path}, importer.Note, "Sluice leaves the kernel's settings alone; copy this file into /etc/sysctl.d to keep them")
	}

	err = cmp.Or(unlessMissing(err), unlessMissing(err2))
	for _, name := range []string{"before.init", "after.init"} {
		path := filepath.Join(dir, name)
		lines, unread := files.Lines(path)
		err = cmp.Or(err, unlessMissing(unread))
		for i, line := range lines {
			if !skeleton.MatchString(line) {
				d.Report(importer.Pos{File: path, Line: i + 1}, importer.Denial, "scripts are never run, and this one may add rules; write those in the policy")
				break
			}
		}
	}
	return err
}
