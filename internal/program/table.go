package program

import (
	"iter"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// Table decides one stage: it puts each end of a flow in a class, and takes the first rule that matches.
type Table struct {
	Source Classifier `json:"source"`
	Dest   Classifier `json:"dest"`
	// Forwarded, if set, is the action for every flow that neither starts nor ends on the device.
	Forwarded packet.Action `json:"forwarded,omitzero"`
	// Allow is accepted ahead of the rules, whatever the zones.
	Allow []Allow `json:"allow,omitzero"`
	Rules []*Rule `json:"rules,omitzero"`
	// Default is the action where no rule matches, or an end is in no class.
	Default packet.Action `json:"default"`
	// Static holds the members of the static groups that the rules name.
	Static map[string]addrset.Set `json:"static,omitzero"`
	// Adopted confines all of the above to the flows to the device that are in Enforced. Every other flow passes.
	Adopted  bool         `json:"adopted,omitzero"`
	Enforced []packet.Box `json:"enforced,omitzero"`

	once        sync.Once
	hash, shape string
}

// Allow passes one kind of traffic between the device and every interface that matches a pattern.
type Allow struct {
	Pattern packet.Pattern   `json:"pattern"`
	Kind    packet.Allowance `json:"kind"`
}

// Allowances returns the kinds of traffic that pass on an interface.
func (t *Table) Allowances(iface string) (kinds []packet.Allowance) {
	for _, a := range t.Allow {
		if a.Pattern.Matches(iface) {
			kinds = append(kinds, a.Kind)
		}
	}
	return kinds
}

// Spares reports whether a flow passes only because the device is adopted, or would pass anyway.
func (t *Table) Spares(f packet.Flow) bool {
	return t.Adopted && (f.Out != "" || !packet.AnyContains(t.Enforced, f.Header))
}

// Enforcing returns the table as it would be if the device were not adopted.
func (t *Table) Enforcing() *Table {
	if !t.Adopted {
		return t
	}
	next := t.WithRules(t.Rules)
	next.Adopted, next.Enforced = false, nil
	return next
}

// Allowed returns what passes ahead of the rules between two interfaces.
func (t *Table) Allowed(in, out string) (boxes []packet.Box) {
	dir, iface, _ := packet.Flow{In: in, Out: out}.LocalEnd()
	for _, kind := range t.Allowances(iface) {
		boxes = append(boxes, kind.Boxes(dir)...)
	}
	return boxes
}

// Classifier sorts one end of flows into classes.
type Classifier struct {
	// Own is for the device's own end.
	Own []Class `json:"own,omitzero"`
	// Links is for the other ends, most specific pattern first.
	Links []Link `json:"links,omitzero"`
}

// Link has the classes behind the interfaces that a pattern wins. Their addresses are disjoint.
type Link struct {
	Pattern packet.Pattern `json:"pattern"`
	Classes []Class        `json:"classes,omitzero"`
	// Bridge says that containers are behind it. It then has no classes, as its flows count as the device's own.
	Bridge bool `json:"bridge,omitzero"`
}

// Class is a set of addresses that rules cannot tell apart by zone.
type Class struct {
	// Zones are those of the class's zones and their ancestors that the table's rules name, sorted.
	Zones []string    `json:"zones,omitzero"`
	Addrs addrset.Set `json:"addrs"`
}

// The zones that no policy defines.
const (
	// AnyZone matches every class.
	AnyZone = "all"
	// OwnZone is among the zones of the device's own end.
	OwnZone = "fw"
)

// Via is the pseudo-zone of the ends that are in a zone and are reached by an interface bound to it.
func Via(zone string) string { return "via/" + zone }

// Name tells the class from others that have other zones.
func (c Class) Name() string {
	if len(c.Zones) == 0 {
		return AnyZone
	}
	return strings.Join(c.Zones, ".")
}

// NameOf returns a class's name, or nothing for an end that is in no class.
func NameOf(c *Class) string {
	if c == nil {
		return ""
	}
	return c.Name()
}

// On returns the classes behind an interface. The empty name is the device itself.
func (c Classifier) On(iface string) []Class {
	if iface == "" {
		return c.Own
	}
	return c.Link(iface).Classes
}

// Link returns the link that wins an interface, or the zero one.
func (c Classifier) Link(iface string) Link {
	for _, link := range c.Links {
		if link.Pattern.Matches(iface) {
			return link
		}
	}
	return Link{}
}

// Classify returns an end's class, or nil if it is in no zone.
func (c Classifier) Classify(iface string, a netip.Addr) *Class {
	classes := c.On(iface)
	for i := range classes {
		if classes[i].Addrs.Contains(a) {
			return &classes[i]
		}
	}
	return nil
}

// Rule gives an action to the flows that it matches.
type Rule struct {
	// ID is a digest of the other fields. Seal sets it.
	ID      string         `json:"id"`
	Source  End            `json:"source"`
	Dest    End            `json:"dest"`
	Traffic packet.Traffic `json:"traffic,omitzero"`
	Action  packet.Action  `json:"action"`
	Log     bool           `json:"log,omitzero"`
	Limit   *packet.Limit  `json:"limit,omitzero"`
	Comment string         `json:"comment,omitzero"`
}

// Seal returns the finished rule.
func (r Rule) Seal() *Rule {
	r.ID = r.digest()[:16]
	return &r
}

// End is a condition on one end: one of Any matches it, none of Not does, and it has one of Via's zones if there are any.
type End struct {
	Any []Term   `json:"any"`
	Not []Term   `json:"not,omitzero"`
	Via []string `json:"via,omitzero"`
}

// Term matches the ends in a zone, narrowed by at most one of a static group, a live group and addresses.
type Term struct {
	Zone   string      `json:"zone"`
	Static string      `json:"static,omitzero"`
	Live   string      `json:"live,omitzero"`
	Addrs  addrset.Set `json:"addrs,omitzero"`
}

// Narrowed reports whether the term matches only some addresses of its zone.
func (t Term) Narrowed() bool { return t.Static != "" || t.Live != "" || !t.Addrs.IsZero() }

// Covers reports whether the term's zone covers a class.
func (t Term) Covers(c Class) bool { return t.Zone == AnyZone || slices.Contains(c.Zones, t.Zone) }

// Terms yields the terms of both ends.
func (r *Rule) Terms() iter.Seq[Term] { return terms([]*Rule{r}) }

func terms(rules []*Rule) iter.Seq[Term] {
	return func(yield func(Term) bool) {
		for _, r := range rules {
			for _, list := range [...][]Term{r.Source.Any, r.Source.Not, r.Dest.Any, r.Dest.Not} {
				for _, t := range list {
					if !yield(t) {
						return
					}
				}
			}
		}
	}
}

// WithRules returns the table with other rules, and only the static groups that they name.
func (t *Table) WithRules(rules []*Rule) *Table {
	next := &Table{Source: t.Source, Dest: t.Dest, Forwarded: t.Forwarded, Allow: t.Allow, Rules: rules, Default: t.Default, Adopted: t.Adopted, Enforced: t.Enforced}
	for term := range terms(rules) {
		if term.Static != "" {
			if next.Static == nil {
				next.Static = map[string]addrset.Set{}
			}
			next.Static[term.Static] = t.Static[term.Static]
		}
	}
	return next
}

// RuleIDs returns the set of the rules' IDs.
func (t *Table) RuleIDs() map[string]bool {
	ids := make(map[string]bool, len(t.Rules))
	for _, r := range t.Rules {
		ids[r.ID] = true
	}
	return ids
}

// Actions returns each action that the table can give once, the default first.
func (t *Table) Actions() []packet.Action {
	actions, seen := []packet.Action{t.Default}, map[packet.Action]bool{t.Default: true}
	for _, r := range t.Rules {
		if !seen[r.Action] {
			actions, seen[r.Action] = append(actions, r.Action), true
		}
	}
	return actions
}

// Hash identifies the table's content.
func (t *Table) Hash() string {
	t.once.Do(t.digest)
	return t.hash
}

func (t *Table) shapeHash() string {
	t.once.Do(t.digest)
	return t.shape
}

func (t *Table) digest() {
	parts := []string{t.Source.Digest(), t.Dest.Digest(), t.Forwarded.String(), Digest(t.Allow), t.Default.String()}
	if t.Adopted {
		parts = append(parts, "adopted", Digest(t.Enforced))
	}
	t.shape = digestParts(parts, t.Rules)
	members := map[string]string{}
	for name, set := range t.Static {
		members[name] = set.Checksum()
	}
	t.hash = Digest([]string{t.shape, Digest(members)})
}

// complete reports whether a decoded table has all its parts, and rules that match their IDs.
func (t *Table) complete() bool {
	return t != nil && !slices.ContainsFunc(t.Rules, func(r *Rule) bool { return r == nil || r.digest()[:16] != r.ID })
}
