package importer

import (
	"cmp"
	"slices"
	"strings"

	"sluice/internal/packet"
	"sluice/internal/policy"
)

// inlineServices is the most services that are written out in an entry. More get a name.
const inlineServices = 8

type namedService struct {
	wish, name string
	members    []string
}

var builtinServices = policy.BuiltinServices()

// ofFamily leaves out the other family's ICMP, and repeats.
func ofFamily(family packet.Family, services []packet.Service) (out []packet.Service) {
	seen := map[packet.Service]bool{}
	for _, s := range services {
		if s.Proto.Family().Includes(family) && !seen[s] {
			out, seen[s] = append(out, s), true
		}
	}
	return out
}

// spellServices writes services for an entry of one family, with built-in names where they fit.
func spellServices(family packet.Family, services []packet.Service) (texts []string) {
	var single []packet.Service
	for _, s := range services {
		// A policy has no ranges of ICMP types.
		for ; s.Proto.IsICMP() && s.Ports != packet.AnyPort && s.Ports.First < s.Ports.Last; s.Ports.First++ {
			single = append(single, packet.Service{Proto: s.Proto, Ports: packet.One(s.Ports.First)})
		}
		single = append(single, s)
	}
	rest := ofFamily(family, single)
	for len(rest) > 0 {
		text, covered := rest[0].String(), rest[:1:1]
		if rest[0].Proto.IsICMP() && rest[0].Ports == packet.AnyPort {
			text = packet.ICMP.String()
		}
		named := false
		for _, builtin := range builtinServices {
			members := ofFamily(family, builtin.Members)
			fits := slices.Contains(members, rest[0]) && !slices.ContainsFunc(members, func(m packet.Service) bool { return !slices.Contains(rest, m) })
			if fits && !named {
				text, covered, named = builtin.Name, members, true
			}
		}
		texts = append(texts, text)
		covered = slices.Clone(covered)
		rest = slices.DeleteFunc(rest, func(s packet.Service) bool { return slices.Contains(covered, s) })
	}
	return texts
}

// services returns the value of an entry's service key, and defines the name that it needs.
func (w *writer) services(family packet.Family, f Flows) []string {
	members, wish := spellServices(family, f.Services), strings.ToLower(f.ServiceName)
	if len(members) > inlineServices {
		if rest := spellServices(family, f.Services.Complement()); len(rest) < len(members) {
			wish = "all-but-" + strings.Join(rest, "-")
		}
		wish = cmp.Or(wish, "ports")
	}
	if wish == "" || len(members) == 0 || len(members) == 1 && !strings.Contains(members[0], "/") {
		return members
	}
	i := slices.IndexFunc(w.named, func(s namedService) bool { return s.wish == wish && slices.Equal(s.members, members) })
	if i < 0 && len(members) == 1 && w.serviceNames[wish] {
		return members
	}
	if i < 0 {
		name := w.serviceNames.claim(wish)
		if _, err := new(policy.Policy).Service(name); err == nil {
			name = w.serviceNames.claim(name + "-ports") // It would hide a protocol or a built-in name.
		}
		i, w.named = len(w.named), append(w.named, namedService{wish, name, members})
	}
	return []string{w.named[i].name}
}
