package analyze

import (
	"fmt"
	"slices"
	"strings"

	"sluice/internal/packet"
	"sluice/internal/policy"
)

// edits has the entries that only one of two policies has, by their place in it.
type edits struct{ added, removed map[policy.Pos]*entry }

// entry is a rule, a policy, management or a translation, in a form that compares across revisions.
type entry struct {
	*policy.Origin
	aspects  aspects
	services []packet.Service
	// other is what the entry was edited from or into: one that differs in a single aspect.
	other *entry
}

// aspects are an entry's section, source, destination, traffic, action and devices.
type aspects [6]string

func entries(p *policy.Policy) (out []*entry) {
	for _, r := range slices.Concat(p.Management, p.Rules, p.Policies) {
		out = append(out, &entry{Origin: &r.Origin, services: r.Traffic.Services, aspects: aspects{
			r.Section, endKey(r.Source), endKey(r.Dest), fmt.Sprint(r.Traffic), r.Action.String(), fmt.Sprint(r.Devices),
		}})
	}
	for _, n := range p.NAT {
		first, sources := slices.Concat(n.In, n.Out)[0], fmt.Sprint(n.Lands)
		for _, t := range slices.Concat(n.In, n.Out) {
			sources += endKey(t.Source)
		}
		out = append(out, &entry{Origin: &n.Origin, services: first.Traffic.Services, aspects: aspects{
			n.Section, sources, endKey(first.Dest), fmt.Sprint(first.Traffic), first.Action.String(), fmt.Sprint(n.Devices),
		}})
	}
	return out
}

func endKey(end policy.End) string {
	var key strings.Builder
	for _, selectors := range [][]policy.Selector{end.Any, end.Not} {
		for _, s := range selectors {
			key.WriteString(s.Zone + ":" + strings.Join(s.Addrs.Strings(), ","))
			if s.Group != nil {
				key.WriteString("+" + s.Group.Name)
			}
			key.WriteByte(' ')
		}
		key.WriteByte('!')
	}
	return key.String()
}

// only returns the entries of a that b does not have.
func only(a, b []*entry) []*entry {
	inB := make(map[aspects]bool, len(b))
	for _, e := range b {
		inB[e.aspects] = true
	}
	return slices.DeleteFunc(slices.Clone(a), func(e *entry) bool { return inB[e.aspects] })
}

func findEdits(before, after *policy.Policy) *edits {
	was, now := entries(before), entries(after)
	added, removed := only(now, was), only(was, now)
	for aspect := 1; aspect < len(aspects{}); aspect++ {
		rest := func(e *entry) aspects {
			a := e.aspects
			a[aspect] = ""
			return a
		}
		unpaired := map[aspects][]*entry{}
		for _, e := range added {
			if e.other == nil {
				unpaired[rest(e)] = append(unpaired[rest(e)], e)
			}
		}
		for _, e := range removed {
			if alike := unpaired[rest(e)]; e.other == nil && len(alike) > 0 {
				e.other, alike[0].other, unpaired[rest(e)] = alike[0], e, alike[1:]
			}
		}
	}
	byPos := func(list []*entry) map[policy.Pos]*entry {
		out := make(map[policy.Pos]*entry, len(list))
		for _, e := range list {
			out[e.Pos] = e
		}
		return out
	}
	return &edits{byPos(added), byPos(removed)}
}
