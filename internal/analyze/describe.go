package analyze

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// maxPieces bounds how finely one shift is described. Past it, the words cover more and say so.
const maxPieces = 64

const noZone = "no zone"

// slab is the part of a shift that has one condition on addresses, in one family.
type slab struct {
	family   packet.Family
	src, dst addrset.Set
	live     flowset.Set
	flows    flowset.Set
	service  string
}

func (c *comparer) slabs(flows flowset.Set) (slabs []slab) {
	if known, ok := c.slabbed[flows]; ok {
		return known
	}
	prefix := ""
	pieces, all := c.Pieces(flows, maxPieces)
	if !all {
		prefix = "part of "
		pieces, _ = c.Pieces(c.Hull(flows), maxPieces)
	}
	var boxes [][]packet.Box
	for _, p := range pieces {
		i := slices.IndexFunc(slabs, func(s slab) bool { return s.live == p.Live && s.src.Equal(p.Src) && s.dst.Equal(p.Dst) })
		if i < 0 {
			i, slabs, boxes = len(slabs), append(slabs, slab{family: p.Family, src: p.Src, dst: p.Dst, live: p.Live}), append(boxes, nil)
		}
		boxes[i] = append(boxes[i], p.Box)
	}
	for i := range slabs {
		s := &slabs[i]
		s.flows = c.And(flows, c.Boxes(boxes[i]...), s.live)
		services := c.Forget(c.Boxes(boxes[i]...), flowset.Src, flowset.Dst)
		if c.serviceTexts[services] == "" {
			c.serviceTexts[services] = c.serviceWords(s.family, services)
		}
		s.service = prefix + c.serviceTexts[services]
	}
	c.slabbed[flows] = slices.DeleteFunc(slabs, func(s slab) bool { return c.Real(s.flows) == flowset.Empty })
	return c.slabbed[flows]
}

// phrase is one source, one destination and one service.
type phrase struct {
	source, dest, service string
	pos                   policy.Pos
	cause                 string
}

type sighting struct {
	family packet.Family
	// dual says that the ends have addresses of both families, so that keeping to one is worth a word.
	dual bool
	// An example comes from the flows between src and dst in this cell. natural says that they are at home there.
	cell     reach.Cell
	flows    flowset.Set
	src, dst addrset.Set
	natural  bool
	// stray says that every one of the flows has a stray end.
	stray bool
}

// describe puts a shift on one device into words.
func (c *comparer) describe(s *shift, d *policy.Device) []Change {
	personal := slices.ContainsFunc(s.cells, func(cell reach.Cell) bool { return !cell.Forwarded() }) && !d.Addresses.IsZero()
	if s.described != nil && !personal {
		return s.described
	}
	seen := map[phrase]*sighting{}
	slabs := c.slabs(s.flows)
	for _, slab := range slabs {
		srcs, dsts := map[*reach.End]endWords{}, map[*reach.End]endWords{}
		for _, cell := range s.cells {
			src, dst := c.endWords(srcs, s, slab, cell.Src, flowset.Src, d), c.endWords(dsts, s, slab, cell.Dst, flowset.Dst, d)
			if src.addrs.IsZero() || dst.addrs.IsZero() {
				continue
			}
			p := phrase{source: src.text, dest: dst.text, service: slab.service}
			p.pos, p.cause = c.cause(s, cell, d)
			at := seen[p]
			if at == nil {
				at = &sighting{family: slab.family, dual: src.dual && dst.dual, stray: true}
				seen[p] = at
			} else if at.family != slab.family {
				at.family = packet.BothFamilies
			}
			at.stray = at.stray && (src.stray || dst.stray)
			if natural := src.natural && dst.natural; at.flows == flowset.Empty || natural && !at.natural {
				at.cell, at.natural, at.flows, at.src, at.dst = cell, natural, slab.flows, src.addrs, dst.addrs
			}
		}
	}
	shown := map[string]bool{}
	for p, at := range seen {
		shown[p.cause] = shown[p.cause] || !at.stray
	}
	maps.DeleteFunc(seen, func(p phrase, at *sighting) bool { return at.stray && shown[p.cause] })
	changes := c.mergePhrases(s, seen)
	// A cause that points at the device itself is not the same for its twins.
	if !personal && !slices.ContainsFunc(changes, func(change Change) bool { return change.Pos == d.Pos }) {
		s.described = changes
	}
	return changes
}

// mergePhrases joins the destinations of each source, and then the sources that have the same destinations.
func (c *comparer) mergePhrases(s *shift, seen map[phrase]*sighting) (changes []Change) {
	type row struct {
		dests []string
		first *sighting
		stray bool
	}
	byText := func(a, b phrase) int {
		return cmp.Or(cmp.Compare(a.source, b.source), cmp.Compare(a.dest, b.dest), cmp.Compare(a.service, b.service), cmp.Compare(a.cause, b.cause))
	}
	rows := map[phrase]*row{}
	for _, p := range slices.SortedFunc(maps.Keys(seen), byText) {
		at, dest := seen[p], p.dest
		if at.dual && at.family != packet.BothFamilies {
			p.service += fmt.Sprintf(" (%s)", at.family)
		}
		if p.dest = ""; rows[p] == nil {
			rows[p] = &row{first: at, stray: true}
		}
		rows[p].dests, rows[p].stray = append(rows[p].dests, dest), rows[p].stray && at.stray
	}

	index := map[phrase]int{}
	for _, p := range slices.SortedFunc(maps.Keys(rows), byText) {
		r, source := rows[p], p.source
		p.source, p.dest = "", strings.Join(r.dests, "\n")
		if i, ok := index[p]; ok {
			changes[i].Source, changes[i].stray = append(changes[i].Source, source), changes[i].stray && r.stray
			continue
		}
		index[p] = len(changes)
		changes = append(changes, Change{
			Source: []string{source}, Dest: r.dests, Service: p.service, Before: outcomeWords(s.before, s.after), After: outcomeWords(s.after, s.before),
			Pos: p.pos, Cause: p.cause, stray: r.stray, seen: r.first,
		})
	}
	return changes
}

// illustrate gives a change its example. That is left until the many that read the same have been merged.
func (c *comparer) illustrate(change *Change) {
	if at := change.seen; at != nil {
		h, facts := c.Example(c.Real(c.And(at.flows, c.Between(at.src, at.dst))))
		change.Example = packet.Flow{Header: h, In: at.cell.Src.Interface(h.Src), Out: at.cell.Dst.Interface(h.Dst)}
		change.Given, change.seen = strings.TrimSpace(factWords(facts)), nil
	}
}

func outcomeWords(a, other packet.Action) string {
	if a == packet.Pass && !other.Refuses() {
		return "untranslated"
	}
	return a.String()
}

// endWords describes one end of a slab within a cell.
type endWords struct {
	text  string
	addrs addrset.Set
	// dual says that the text stands for addresses of both families.
	dual bool
	// natural says that some of the addresses belong to the end's zone, and are not merely forged there.
	natural bool
	// stray says that the addresses only come along with those that the operator has in mind: they are
	// a zone's link-scoped ones, or the device's own other than those that it declares.
	stray bool
}

func (c *comparer) endWords(cache map[*reach.End]endWords, s *shift, slab slab, end *reach.End, field flowset.Field, d *policy.Device) endWords {
	w, ok := cache[end]
	if ok {
		return w
	}
	asked, terms := slab.src, s.terms(field)
	if field == flowset.Dst {
		asked = slab.dst
	}
	whole := slab.family.Part(end.Addrs())
	w.addrs = asked.Intersect(whole)
	if w.addrs.IsZero() {
		cache[end] = w
		return w
	}

	zone, was := c.zoneWords(end, newZones, terms), c.zoneWords(end, oldZones, terms)
	home := c.homeAddrs(end)
	w.natural = home.Overlaps(w.addrs) && (!end.Own || w.addrs.Equal(whole))
	moved := zone != was || c.before == c.after && program.NameOf(end.Classes[oldTable]) != program.NameOf(end.Classes[newTable]) && !end.Addrs().Covers(home)
	note := ""
	switch {
	case zone == was:
	case zone == noZone:
		zone, note = was, " (leaves this interface)"
	case was == noZone:
		note = " (new on this interface)"
	default:
		note = " (was " + was + ")"
	}
	declared := slab.family.Part(d.Addresses)
	w.stray = end.Own && !declared.IsZero() && !w.addrs.Overlaps(declared) || !end.Own && packet.LinkScoped.Covers(whole) && w.addrs.Equal(whole)
	switch {
	case end.Own && !declared.IsZero() && w.addrs.Covers(declared) && whole.Minus(w.addrs).Len() < w.addrs.Len():
		w.text, w.dual = zone, !d.Addresses.V4().IsZero() && !d.Addresses.V6().IsZero() // It leaves out other machines only.
	case c.before == c.after && !moved && w.addrs.Equal(slab.family.Part(home)):
		w.text = zone // A hold on all of a zone's own addresses.
	case c.before == c.after && end.Own && declared.IsZero() && w.addrs.Len() > 2 && !w.addrs.Equal(whole):
		w.text = zone + " (at some addresses)" // They are what other devices are closing, and may not be the device's at all.
	case !w.addrs.Equal(whole):
		w.text = c.narrowedWords(zone, w.addrs, whole, terms)
	case moved && end.Addrs().Len() <= listed:
		w.text = zone + ":" + addrWords(end.Addrs())
	default:
		w.text, w.dual = zone, !home.V4().IsZero() && !home.V6().IsZero()
	}
	w.text += c.liveWords(slab.live, field, strings.Contains(w.text, ":")) + note

	if end.Own && !d.Addresses.IsZero() && (w.addrs.Overlaps(d.Addresses) || !w.addrs.Equal(whole) || zone != policy.FW) {
		w.addrs = w.addrs.Intersect(d.Addresses)
		w.natural = true
	} else if w.natural {
		w.addrs = w.addrs.Intersect(home)
	}
	cache[end] = w
	return w
}

// terms returns what the deciding rules ask of one end.
func (s *shift) terms(field flowset.Field) (terms []program.Term) {
	for _, rule := range []*program.Rule{s.nowRule, s.wasRule} {
		if rule != nil {
			end := map[flowset.Field]program.End{flowset.Src: rule.Source, flowset.Dst: rule.Dest}[field]
			terms = slices.Concat(terms, end.Any, end.Not)
		}
	}
	return terms
}

// homeAddrs returns the addresses that an end's zones are meant to have.
func (c *comparer) homeAddrs(end *reach.End) addrset.Set {
	leaves := c.leaves(end.Classes[newZones], c.after.Policy)
	if len(leaves) != 1 {
		return end.Addrs()
	}
	if z := c.after.Policy.Zones[leaves[0]]; len(z.Subnets) > 0 && z.Owned.Overlaps(end.Addrs()) {
		return z.Owned
	}
	return c.after.Policy.Unowned.Minus(unroutable)
}

// realZones returns a class's zones without the pseudo-zones.
func realZones(class *program.Class) []string {
	if class == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(class.Zones), func(z string) bool { return z == program.OwnZone || strings.HasPrefix(z, program.Via("")) })
}

// leaves returns a class's zones without their ancestors.
func (c *comparer) leaves(class *program.Class, p *policy.Policy) []string {
	zones := realZones(class)
	return slices.DeleteFunc(slices.Clone(zones), func(name string) bool {
		return slices.ContainsFunc(zones, func(other string) bool { return other != name && slices.Contains(p.Zones[other].Lineage(), name) })
	})
}

func (c *comparer) zoneWords(end *reach.End, table int, terms []program.Term) string {
	leaves := c.leaves(end.Classes[table], map[int]*Revision{oldZones: c.before, newZones: c.after}[table].Policy)
	namesZone := slices.ContainsFunc(terms, func(t program.Term) bool { return t.Zone != program.OwnZone && t.Zone != program.AnyZone })
	switch {
	case end.Own && (len(leaves) == 0 || !namesZone):
		return policy.FW
	case len(leaves) == 0:
		return noZone
	case len(leaves) > 1 && packet.LinkScoped.Covers(end.Addrs()):
		return "link-local " + strings.Join(leaves, "/")
	}
	return strings.Join(leaves, "/")
}
