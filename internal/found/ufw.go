package found

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	"sluice/internal/packet"
)

// ufwFiles hold the rules that were given to ufw. Reading them is far cheaper than asking it.
var ufwFiles = map[packet.Family]string{packet.IPv4: "/etc/ufw/user.rules", packet.IPv6: "/etc/ufw/user6.rules"}

func ufwStamp() (stamp string) {
	for _, family := range packet.Families {
		if info, err := os.Stat(ufwFiles[family]); err == nil {
			stamp += fmt.Sprint(info.ModTime().UnixNano(), info.Size())
		}
	}
	return stamp
}

// ufwCanSay reports whether ufw has words for a rule. Its routed rules match the container's port, not the client's.
func ufwCanSay(r rule) bool { return !r.translated && (r.proto == packet.TCP || r.proto == packet.UDP) }

// ufw keeps one rule for any given match, whatever its action and comment, and overwrites it without
// asking. Where the plain match is taken, Sluice says the same in other words, by naming every source port.
var ufwSourcePorts = []string{"any", "1:65535"}

// ufwMatch is what makes two rules the same to ufw.
type ufwMatch struct {
	flows
	sourcePorts string
}

// parseUFW returns the tagged rules in one of ufw's files, and the matches of all its incoming rules.
func parseUFW(text string, family packet.Family) (have []tagged, taken []ufwMatch) {
	buried := false
	for line := range strings.Lines(text) {
		// ACTION PROTOCOL PORT DEST SOURCE-PORT SOURCE [APPLICATION APPLICATION] DIRECTION [comment=HEX]
		tuple, ok := strings.CutPrefix(line, "### tuple ### ")
		tuple, encoded, _ := strings.Cut(tuple, " comment=")
		f := strings.Fields(tuple)
		if !ok || len(f) < 7 || strings.HasPrefix(f[0], "route:") || !strings.HasPrefix(f[len(f)-1], "in") {
			continue
		}
		match := ufwMatch{flows{proto: parseProto(f[1]), ports: parsePorts(f[2]), dest: parseHost(f[3]), source: parsePrefix(f[5], family)}, f[4]}
		taken = append(taken, match)
		comment, _ := hex.DecodeString(strings.TrimSpace(encoded))
		module, ours := strings.CutPrefix(string(comment), tagPrefix)
		switch {
		case ours && f[0] == "allow" && f[6] == "in":
			have = append(have, tagged{rule{module, match.flows}, match.sourcePorts, buried})
		case !strings.HasPrefix(f[0], "allow") && !match.source.IsSingleIP():
			buried = true
		}
	}
	return have, taken
}

func ufwArgs(verb string, r rule, sourcePorts string) []string {
	dest := netip.PrefixFrom(unspecified(r.family()), 0).String()
	if r.dest.IsValid() {
		dest = r.dest.String()
	}
	args := []string{verb, "allow", "in", "proto", r.proto.String(), "from", r.source.String()}
	if sourcePorts != "any" {
		args = append(args, "port", sourcePorts)
	}
	return append(args, "to", dest, "port", colonPorts(r.ports), "comment", r.tag())
}

// inMachinesNetwork reports whether the machine's files are about this network namespace. An agent in
// another, such as the demo's, would otherwise take a running ufw for a disabled one and empty it of openings.
func inMachinesNetwork() bool {
	own, _ := os.Readlink("/proc/self/ns/net")
	machines, err := os.Readlink("/proc/1/ns/net")
	return err == nil && own == machines
}

func (v *view) readUFW() {
	for _, family := range packet.Families {
		active := slices.Contains(v.ufwFamilies, family)
		if !active && !inMachinesNetwork() {
			continue
		}
		text, err := os.ReadFile(ufwFiles[family])
		if err != nil {
			if active || !errors.Is(err, fs.ErrNotExist) {
				v.blind = append(v.blind, problem{UFW, err})
			}
			continue
		}
		// The files outlive the package, and are harmless without it.
		if _, err := locate("ufw"); err != nil && !active {
			continue
		}
		have, taken := parseUFW(string(text), family)
		v.places = append(v.places, place{
			firewall: UFW, name: ufwFiles[family], stored: !active, have: have,
			needs: func(r rule) bool { return r.family() == family && ufwCanSay(r) },
			change: func(ctx context.Context, add []rule, remove []tagged) error {
				return changeUFW(ctx, taken, add, remove)
			},
		})
	}
}

func changeUFW(ctx context.Context, taken []ufwMatch, add []rule, remove []tagged) (failure error) {
	drop := func(t tagged) error {
		_, err := run(ctx, "", "ufw", ufwArgs("delete", t.rule, t.ref)...)
		return err
	}
	for _, r := range add {
		free := slices.IndexFunc(ufwSourcePorts, func(ports string) bool { return !slices.Contains(taken, ufwMatch{r.flows, ports}) })
		own := slices.IndexFunc(remove, func(t tagged) bool { return t.flows == r.flows })
		var err error
		switch {
		case free >= 0:
			_, err = run(ctx, "", "ufw", ufwArgs("prepend", r, ufwSourcePorts[free])...)
		case own >= 0:
			// One wording is the operator's and the other is the rule to be replaced, so there is a moment's gap.
			if err = drop(remove[own]); err == nil {
				_, err = run(ctx, "", "ufw", ufwArgs("prepend", r, remove[own].ref)...)
			}
			remove = slices.Delete(slices.Clone(remove), own, own+1)
		default:
			err = fmt.Errorf("opening %s would overwrite a rule of yours; delete that one", r)
		}
		failure = cmp.Or(failure, err)
	}
	if failure != nil {
		return failure
	}
	for _, t := range remove {
		failure = cmp.Or(failure, drop(t))
	}
	return failure
}
