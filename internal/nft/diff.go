package nft

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/seq"
)

// Operations counts what a transaction does. An element is one range of addresses or ports, or one map entry.
type Operations struct {
	Tables          int `json:"tables"`
	Chains          int `json:"chains"`
	Sets            int `json:"sets"`
	Rules           int `json:"rules"`
	ElementsAdded   int `json:"elements_added"`
	ElementsDeleted int `json:"elements_deleted"`
}

// IsZero reports whether the transaction does nothing.
func (o Operations) IsZero() bool { return o == Operations{} }

func (o Operations) String() string {
	return fmt.Sprintf("%d rule, %d chain and %d set operations; %d elements added, %d deleted", o.Rules, o.Chains, o.Sets, o.ElementsAdded, o.ElementsDeleted)
}

// transaction is the difference between two rulesets.
type transaction struct {
	// have is what the operations build on: nothing, if the table is new or has to be replaced.
	have, want             *Ruleset
	deleteTable, makeTable bool

	newSets, deadSets     []string
	newChains, deadChains []string
	elements              []elementEdit
	rules                 []ruleEdit
}

type elementEdit struct {
	set     string
	flush   bool
	deleted contents
	added   contents
}

type ruleEdit struct {
	chain string
	// deleted are places in the chain as it is.
	deleted []int
	added   []insertion
}

type insertion struct {
	rule
	// before is the place of the rule that it goes in front of, or -1 for the end.
	before int
}

// difference returns the transaction that turns have into want. A nil have is a kernel without the table.
func difference(have, want *Ruleset) *transaction {
	t := &transaction{have: have, want: want}
	if have == nil || !compatible(have, want) {
		t.deleteTable, t.makeTable, t.have = have != nil, true, newRuleset()
	}
	for _, name := range sortedNames(want.sets) {
		old, now := t.have.sets[name], want.sets[name]
		if old == nil {
			t.newSets, old = append(t.newSets, name), &set{}
		}
		if old != now && !now.is(unix.NFT_SET_EVAL) {
			t.editElements(name, old, now.contents)
		}
	}
	for _, name := range sortedNames(t.have.sets) {
		if old := t.have.sets[name]; want.sets[name] == nil {
			t.deadSets = append(t.deadSets, name)
			if old.is(unix.NFT_SET_MAP) {
				// Before Linux 6.4, a deleted map keeps the chains that it names in use until the commit.
				t.elements = append(t.elements, elementEdit{set: name, flush: true})
			}
		}
	}
	for _, name := range sortedNames(want.chains) {
		old, now := t.have.chains[name], want.chains[name]
		if old == nil {
			t.newChains, old = append(t.newChains, name), &chain{}
		}
		if old != now {
			t.editRules(name, old.rules, now.rules)
		}
	}
	t.deadChains = slices.DeleteFunc(sortedNames(t.have.chains), func(name string) bool { return want.chains[name] != nil })
	return t
}

// compatible reports whether everything that both have is of the same kind. Only tampering makes it otherwise.
func compatible(have, want *Ruleset) bool {
	for name, s := range want.sets {
		if old := have.sets[name]; old != nil && (old.key != s.key || old.flags != s.flags) {
			return false
		}
	}
	for name, c := range want.chains {
		if old := have.chains[name]; old != nil && old.base != c.base {
			return false
		}
	}
	return !have.dormant
}

// editElements leaves alone every range that stays, so that no lookup can miss it.
func (t *transaction) editElements(name string, old *set, want contents) {
	edit := elementEdit{set: name, flush: old.tangled, added: want}
	if !old.tangled && old.len() > 0 {
		edit.deleted.addrs, edit.added.addrs = old.addrs.Diff(want.addrs)
		edit.deleted.elements, edit.added.elements = diffElements(old.elements, want.elements)
	}
	if edit.flush || edit.deleted.len()+edit.added.len() > 0 {
		t.elements = append(t.elements, edit)
	}
}

func diffElements(have, want []element) (deleted, added []element) {
	for len(have) > 0 && len(want) > 0 {
		switch {
		case have[0] == want[0]:
			have, want = have[1:], want[1:]
		case byFirst(have[0], want[0]) < 0:
			deleted, have = append(deleted, have[0]), have[1:]
		default:
			added, want = append(added, want[0]), want[1:]
		}
	}
	return append(deleted, have...), append(added, want...)
}

// editRules keeps as many rules as it can, and with them their handles and counters.
func (t *transaction) editRules(name string, have, want []rule) {
	keys := func(rules []rule) []string {
		out := make([]string, len(rules))
		for i, r := range rules {
			out[i] = r.key
		}
		return out
	}
	stays, present := seq.Common(keys(have), keys(want))
	edit := ruleEdit{chain: name}
	var kept []int
	for i := range have {
		if stays[i] {
			kept = append(kept, i)
		} else {
			edit.deleted = append(edit.deleted, i)
		}
	}
	kept = append(kept, -1)
	for i, r := range want {
		if present[i] {
			kept = kept[1:]
		} else {
			edit.added = append(edit.added, insertion{r, kept[0]})
		}
	}
	if len(edit.deleted)+len(edit.added) > 0 {
		t.rules = append(t.rules, edit)
	}
}

// damage describes what must have been done to a table for it to need the transaction.
func (t *transaction) damage(now time.Time) string {
	switch {
	case t.deleteTable:
		return "the table was switched off, or a hook or a type in it was changed"
	case t.makeTable:
		return "the table was deleted"
	}
	chains, sets := slices.Concat(t.newChains, t.deadChains), slices.Concat(t.newSets, t.deadSets)
	for _, edit := range t.rules {
		chains = append(chains, edit.chain)
	}
	for _, edit := range t.elements {
		// The kernel itself changes a set in which something has run out.
		if s := t.want.sets[edit.set]; s == nil || !slices.ContainsFunc(s.elements, func(e element) bool { return e.until != 0 && e.until < now.UnixMilli() }) {
			sets = append(sets, edit.set)
		}
	}
	var places []string
	for i, names := range [][]string{chains, sets} {
		for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
			places = append(places, [...]string{"chain ", "set "}[i]+plain(name, 80))
		}
	}
	const named = 3
	if len(places) > named {
		places = append(places[:named], fmt.Sprintf("%d more", len(places)-named))
	}
	if places == nil {
		return ""
	}
	return "changes to " + strings.Join(places, ", ")
}

func (t *transaction) operations() Operations {
	o := Operations{Chains: len(t.newChains) + len(t.deadChains), Sets: len(t.newSets) + len(t.deadSets)}
	if t.makeTable {
		o.Tables++
	}
	for _, edit := range t.rules {
		o.Rules += len(edit.deleted) + len(edit.added)
	}
	for _, name := range t.deadChains {
		o.Rules += len(t.have.chains[name].rules)
	}
	for _, edit := range t.elements {
		o.ElementsAdded, o.ElementsDeleted = o.ElementsAdded+edit.added.len(), o.ElementsDeleted+edit.deleted.len()
		if edit.flush {
			o.ElementsDeleted += max(t.have.sets[edit.set].len(), 1)
		}
	}
	return o
}
