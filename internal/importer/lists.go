package importer

import "slices"

// gatherSources makes one rule of each long run of rules that differ only in their source, as a blacklist has.
// Its addresses then become a group.
func (t *Table) gatherSources() {
	plain := func(r Rule) bool { return r.Action != "" && r.Limit == nil && !r.Implied && !r.Named() }
	for start := t.SettledBy; start < len(t.Rules); {
		first, end := t.Rules[start], start+1
		for ; end < len(t.Rules) && plain(first); end++ {
			r := t.Rules[end]
			if !plain(r) || len(r.Remarks) > 0 || r.Comment != first.Comment || r.Action != first.Action || r.Log != first.Log ||
				!slices.Equal(r.Services, first.Services) || !slices.Equal(r.SrcPorts, first.SrcPorts) || !r.Dest.Equal(first.Dest.Where) {
				break
			}
		}
		if run := t.Rules[start:end]; len(run) > inlineRanges {
			first.Source.Where = sourcesOf(run)
			clear(run)
			run[0] = first
		}
		start = end
	}
}

func sourcesOf(rules []Rule) Where {
	if len(rules) == 1 {
		return rules[0].Source.Where
	}
	return sourcesOf(rules[:len(rules)/2]).Union(sourcesOf(rules[len(rules)/2:]))
}
