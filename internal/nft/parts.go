package nft

import (
	"encoding/binary"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
)

// A transaction is one write, and in a user namespace a write has a limit. What does not fit is
// built where no packet can reach it, over several transactions, and the last switches over to it.

var errTooLarge = errors.New("raise net.core.wmem_max, or run outside a user namespace")

// within cuts a batch into several that each fit, or returns false if the part that takes effect does not.
//
// Only the first insists on a generation. Any change by others in between still shows in the next one that is read.
func (m *messages) within(room int) (batches []*messages, ok bool) {
	if len(m.data) <= room {
		return []*messages{m}, true
	}
	var unconditional, end messages
	unconditional.begin(0)
	end.end()
	size := func(at int) int { return int(binary.NativeEndian.Uint32(m.data[at:])) }
	begin := m.data[:size(0)]
	from := len(begin)
	for len(begin)+len(m.data)-from > room {
		to := from
		for to < m.harmless && len(begin)+to+size(to)-from+len(end.data) <= room {
			to += size(to)
		}
		if to == from {
			return nil, false
		}
		batches = append(batches, &messages{data: slices.Concat(begin, m.data[from:to], end.data), about: m.about})
		begin, from = unconditional.data, to
	}
	return append(batches, &messages{data: slices.Concat(begin, m.data[from:]), about: m.about}), true
}

// commitByDetour makes large changes to sets in use. It switches to copies that have the new contents, and
// then back to the real names. Packets see one change, at the first switch. If no such set changes, it returns otherwise.
func (k *Kernel) commitByDetour(t *transaction, otherwise error) error {
	spares := map[string]string{}
	for _, edit := range t.elements {
		if t.have.sets[edit.set] == nil || t.want.sets[edit.set] == nil {
			continue
		}
		spare := edit.set + ".next"
		for t.have.sets[spare] != nil || t.want.sets[spare] != nil { // A process may have died on its way back.
			spare += "_"
		}
		spares[edit.set] = spare
	}
	if len(spares) == 0 {
		return otherwise
	}
	detour := t.want.renaming(spares)
	if err := k.commit(difference(t.have, detour)); err != nil {
		return err
	}
	return k.commit(difference(detour, t.want))
}

// renaming returns the ruleset with other names for some sets.
func (r *Ruleset) renaming(names map[string]string) *Ruleset {
	next := &Ruleset{sets: maps.Clone(r.sets), chains: make(map[string]*chain, len(r.chains))}
	for from, to := range names {
		next.sets[to] = r.sets[from]
		delete(next.sets, from)
	}
	for name, c := range r.chains {
		rules := slices.Clone(c.rules)
		for i, r := range rules {
			stmts := slices.Clone(r.stmts)
			for j, s := range stmts {
				stmts[j] = s.renaming(names)
			}
			rules[i] = newRule(r.label, stmts...)
		}
		next.chains[name] = &chain{c.base, rules}
	}
	return next
}

// renaming relies on a look-up being the end of its statement.
func (s stmt) renaming(names map[string]string) stmt {
	last := len(s.exprs) - 1
	if lookup, ok := s.exprs[last].(*expr.Lookup); ok && names[lookup.SetName] != "" {
		renamed := *lookup
		renamed.SetName = names[lookup.SetName]
		s.text, s.exprs = strings.TrimSuffix(s.text, lookup.SetName)+renamed.SetName, append(slices.Clone(s.exprs[:last]), &renamed)
	}
	return s
}
