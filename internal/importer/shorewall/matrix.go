package shorewall

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"sluice/internal/importer"
	"sluice/internal/packet"
)

// Shorewall sends a flow through the chain of each pair of zones that its ends are in, until one has a
// policy with a verdict. This file flattens that. Ends fall into classes that are in the same zones, so
// each pair of classes has one sequence of chains. A rule is then written once for each distance from
// the end of a sequence at which its chain occurs, farthest first.

// class is the ends on one link that are in the same zones.
type class struct {
	link  packet.Pattern
	where importer.Where
	zones []*zone
}

// cell is the flows from one class to another, by their indexes. Class zero is the firewall.
type cell [2]int

type matrix struct {
	*config
	classes []class
	// verdict is the policy that ends each cell's sequence.
	verdict map[cell]*policy
	// cells lists, for each distance, where each chain occurs.
	cells []map[chain][]cell
	// ruled marks the cells that have any chain.
	ruled map[cell]bool
}

// turnedBack is for what would leave by the interface that it came from.
func (c *config) turnedBack() *policy {
	origin := importer.Origin{Comment: "back out of the same interface, without routeback"}
	return &policy{Origin: origin, verb: c.disposition("SFILTER"), log: logs(c.setting("SFILTER_LOG_LEVEL", ""))}
}

func (c *config) classes() []class {
	classes := []class{{importer.Own, c.fw.where, []*zone{c.fw}}}
	all := links(c)
	for _, link := range all {
		whole := importer.On(link, c.all())
		for _, narrower := range all {
			if narrower != link && link.Matches(string(narrower)) {
				whole = whole.Minus(importer.On(narrower, c.all()))
			}
		}
		parts := []class{{link: link, where: whole}}
		for _, z := range c.zones {
			var finer []class
			for _, p := range parts {
				if !p.where.Overlaps(z.where) {
					finer = append(finer, p)
					continue
				}
				finer = append(finer, class{link, p.where.Intersect(z.where), append(slices.Clip(p.zones), z)})
				if p.where = p.where.Minus(z.where); !p.where.IsEmpty() {
					finer = append(finer, p)
				}
			}
			parts = finer
		}
		classes = append(classes, parts...)
	}
	return classes
}

func (c *config) matrix(turnedBack *policy) *matrix {
	m := &matrix{config: c, classes: c.classes(), verdict: map[cell]*policy{}, cells: []map[chain][]cell{{}}, ruled: map[cell]bool{}}
	resort := map[[2]bool]*policy{{true, false}: c.lastResort(true, false), {false, true}: c.lastResort(false, true), {}: c.lastResort(false, false)}
	// With one plain zone beside the firewall, Shorewall sends nothing that it forwards to any chain.
	forwards := len(c.zones) > 2 || slices.ContainsFunc(c.zones, func(z *zone) bool { return z.complex })
	for i, from := range m.classes {
		for j, to := range m.classes {
			at := cell{i, j}
			if at == (cell{}) {
				continue
			}
			sequence, verdict := c.sequence(from, to)
			if !forwards && i != 0 && j != 0 {
				sequence, verdict = nil, nil
			}
			// That drop is an interface's option, so with a blacklist it takes a chain to reach it.
			if (sequence != nil || !c.hasBlacklist && forwards) && slices.ContainsFunc(c.interfaces, func(in *iface) bool {
				return !in.turnsBack && in.link.Matches(string(from.link)) && in.link.Matches(string(to.link))
			}) {
				m.verdict[at] = turnedBack
				continue
			}
			if m.verdict[at], m.ruled[at] = verdict, sequence != nil; verdict == nil {
				m.verdict[at] = resort[[2]bool{j == 0, i == 0}]
			}
			slices.Reverse(sequence)
			for distance, ch := range sequence {
				if distance == len(m.cells) {
					m.cells = append(m.cells, map[chain][]cell{})
				}
				m.cells[distance][ch] = append(m.cells[distance][ch], at)
			}
		}
	}
	return m
}

// sequence returns the chains that flows go through, and the policy that ends them, if one does.
func (c *config) sequence(from, to class) (sequence []chain, verdict *policy) {
	for _, source := range from.zones {
		for _, dest := range to.zones {
			ch := chain{source, dest}
			p := c.policyOf[ch]
			if p.verb == none || source == dest && len(dest.interfaces) < 2 && !dest.routeback.Overlaps(to.where) {
				continue
			}
			if sequence = append(sequence, ch); p.verb != goOn {
				return sequence, p
			}
		}
	}
	return sequence, nil
}

// block is the cells from some classes to others.
type block [2][]int

func (b block) cells(yield func(cell) bool) {
	for _, i := range b[0] {
		for _, j := range b[1] {
			if (i != 0 || j != 0) && !yield(cell{i, j}) {
				return
			}
		}
	}
}

// cover returns few blocks that have all the wanted cells, and otherwise only spare ones. It tries the given blocks first.
func cover(wanted []cell, spare func(cell) bool, preferred ...block) []block {
	if len(wanted) == 0 {
		return nil
	}
	isWanted, rows, columns := map[cell]bool{}, map[int][]int{}, map[int]bool{}
	for _, at := range wanted {
		if !isWanted[at] {
			isWanted[at], rows[at[0]], columns[at[1]] = true, append(rows[at[0]], at[1]), true
		}
	}
	for _, b := range append(preferred, block{sortedKeys(rows), sortedKeys(columns)}) {
		covered, fits := 0, true
		for at := range b.cells {
			if isWanted[at] {
				covered++
			} else if fits = spare(at); !fits {
				break
			}
		}
		if fits && covered == len(isWanted) {
			return []block{b}
		}
	}
	var blocks []block
	alike := map[string]int{}
	for _, i := range sortedKeys(rows) {
		slices.Sort(rows[i])
		if n, ok := alike[fmt.Sprint(rows[i])]; ok {
			blocks[n][0] = append(blocks[n][0], i)
		} else {
			alike[fmt.Sprint(rows[i])], blocks = len(blocks), append(blocks, block{{i}, rows[i]})
		}
	}
	return blocks
}

func (m *matrix) flowsOf(b block) importer.Flows {
	var ends [2]importer.Where
	for side, classes := range b {
		for _, i := range classes {
			ends[side] = ends[side].Union(m.classes[i].where)
		}
	}
	return importer.Between(ends[0], ends[1])
}

// decide returns entries that give cells their verdicts, and no other cell any.
func (m *matrix) decide(cells map[cell]bool, order []*policy) (out []importer.Rule) {
	sorted := slices.SortedFunc(maps.Keys(cells), func(a, b cell) int { return slices.Compare(a[:], b[:]) })
	for _, p := range order {
		wanted := slices.DeleteFunc(slices.Clone(sorted), func(at cell) bool { return m.verdict[at] != p })
		for _, b := range cover(wanted, func(cell) bool { return false }) {
			origin := importer.Origin{Pos: p.Pos, Comment: cmp.Or(p.Comment, "no rule applies here")}
			out = append(out, importer.Rule{Origin: origin, Flows: m.flowsOf(b), Action: p.verb, Log: p.log})
		}
	}
	return out
}
