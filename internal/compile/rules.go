package compile

import (
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// entry is a rule, ready for every device that it applies to.
type entry struct {
	rule   *program.Rule
	origin *policy.Origin
	// scope is zero for all devices.
	scope int
	ends  [2]entryEnd
}

// entryEnd has the numbers of the zones that one end of a rule can match, and of all that it names.
type entryEnd struct {
	any, named []int
	neverOwn   bool
}

func (c *Compiler) zoneID(name string) int {
	id, ok := c.zoneIDs[name]
	if !ok {
		id = len(c.zoneIDs)
		c.zoneIDs[name] = id
	}
	return id
}

func (c *Compiler) add(stage program.Stage, origin *policy.Origin, scope policy.Scope, r program.Rule) {
	e := entry{rule: r.Seal(), origin: origin, scope: c.scopeID(scope)}
	for i, end := range []program.End{r.Source, r.Dest} {
		into := &e.ends[i]
		for _, t := range end.Any {
			into.named = append(into.named, c.zoneID(t.Zone))
		}
		into.any = into.named
		for _, t := range end.Not {
			into.named, into.neverOwn = append(into.named, c.zoneID(t.Zone)), into.neverOwn || t.Zone == program.OwnZone && !t.Narrowed()
		}
		for _, via := range end.Via {
			into.named = append(into.named, c.zoneID(via))
		}
	}
	c.stages[stage] = append(c.stages[stage], e)
}

// scopes numbers the distinct scopes from one, and finds those of a device by its name and labels.
type scopes struct {
	byText map[string]int
	byPick map[string][]int
}

func (s scopes) scopeID(scope policy.Scope) int {
	text := strings.Join(scope, "\n")
	if scope != nil && s.byText[text] == 0 {
		id := len(s.byText) + 1
		s.byText[text] = id
		for _, pick := range scope {
			s.byPick[pick] = append(s.byPick[pick], id)
		}
	}
	return s.byText[text]
}

func (s scopes) scopesOf(d *policy.Device) []int {
	ids := slices.Clone(s.byPick[d.Name])
	for label, value := range d.Labels {
		ids = append(ids, s.byPick[label+"="+value]...)
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// The ends of a flow at which a device can see a zone.
const (
	atOwn byte = 1 << iota
	atLink
)

// reach returns, for each zone that rules name, where a classifier can give it.
func (c *Compiler) reach(classifier program.Classifier) []byte {
	reach := make([]byte, len(c.zoneIDs))
	note := func(classes []program.Class, at byte) {
		if len(classes) == 0 {
			return
		}
		ids, ok := c.reaches[&classes[0]]
		if !ok {
			for _, class := range append([]program.Class{{Zones: []string{program.AnyZone}}}, classes...) {
				for _, zone := range class.Zones {
					if id, named := c.zoneIDs[zone]; named {
						ids = append(ids, id)
					}
				}
			}
			c.reaches[&classes[0]] = ids
		}
		for _, id := range ids {
			reach[id] |= at
		}
	}
	note(classifier.Own, atOwn)
	for _, l := range classifier.Links {
		note(l.Classes, atLink)
	}
	return reach
}

func (e *entryEnd) meets(reach []byte) (at byte) {
	for _, id := range e.any {
		at |= reach[id]
	}
	if e.neverOwn {
		at &^= atOwn
	}
	return at
}

// ruleList is some of a stage's entries.
type ruleList struct {
	rules   []*program.Rule
	origins []*policy.Origin
	static  map[string]addrset.Set
	// named has a byte for each zone, which is not zero if a rule names it at that end.
	named [2]string
}

// table fills a frame with the rules that can match on a device.
func (c *Compiler) table(stage program.Stage, scopes []int, frame *program.Table) (*program.Table, []*policy.Origin) {
	t := &program.Table{Forwarded: frame.Forwarded, Allow: frame.Allow, Default: frame.Default}
	entries := c.stages[stage]
	if len(entries) == 0 {
		return t, nil
	}
	applies := make([]bool, len(c.byText)+1)
	for _, id := range append(scopes, 0) {
		applies[id] = true
	}
	src, dst, forwards := c.reach(frame.Source), c.reach(frame.Dest), frame.Forwarded.Verb == ""
	picked := make([]byte, len(entries)/8+2)
	picked[len(picked)-1] = byte(stage)
	for i := range entries {
		if e := &entries[i]; applies[e.scope] {
			from, to := e.ends[0].meets(src), e.ends[1].meets(dst)
			if from&atOwn != 0 && to&atLink != 0 || from&atLink != 0 && (to&atOwn != 0 || to&atLink != 0 && forwards) {
				picked[i/8] |= 1 << (i % 8)
			}
		}
	}
	list := c.lists[string(picked)]
	if list == nil {
		list = c.list(entries, picked)
		c.lists[string(picked)] = list
	}
	if t.Rules, t.Static = list.rules, list.static; list.rules != nil {
		t.Source, t.Dest = c.coarsen(frame.Source, list.named[0]), c.coarsen(frame.Dest, list.named[1])
	}
	return t, list.origins
}

func (c *Compiler) list(entries []entry, picked []byte) *ruleList {
	l, named := new(ruleList), [2][]byte{make([]byte, len(c.zoneIDs)), make([]byte, len(c.zoneIDs))}
	for i := range entries {
		if e := &entries[i]; picked[i/8]&(1<<(i%8)) != 0 {
			l.rules, l.origins = append(l.rules, e.rule), append(l.origins, e.origin)
			for end := range named {
				for _, id := range e.ends[end].named {
					named[end][id] = 1
				}
			}
		}
	}
	l.rules, l.origins = slices.Clip(l.rules), slices.Clip(l.origins)
	l.static, l.named = (&program.Table{Static: c.static}).WithRules(l.rules).Static, [2]string{string(named[0]), string(named[1])}
	return l
}
