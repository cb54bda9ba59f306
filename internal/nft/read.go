package nft

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// generation returns the number that the kernel raises with every change to any table.
func (s *socket) generation() (generation uint32, err error) {
	var m messages
	m.raw(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0, unix.AF_UNSPEC, 0, func() string { return "reading the ruleset" }, func() {})
	err = s.exchange(&m, func(a attributes) { generation = uint32(a.number(unix.NFTA_GEN_ID)) })
	return generation, err
}

// dump lists one kind of thing in the table. Attribute 2, if given, narrows rules to a chain and elements to a set.
func (s *socket) dump(kind uint16, within string, each func(attributes)) error {
	var m messages
	m.add(kind, unix.NLM_F_DUMP, "reading the table", within, func() {
		if within != "" {
			m.text(unix.NFTA_RULE_CHAIN, within)
		}
	})
	return s.exchange(&m, func(a attributes) {
		if a.text(unix.NFTA_TABLE_NAME) == TableName {
			each(a)
		}
	})
}

// tableFlags returns the table's flags, and whether there is a table.
func (s *socket) tableFlags() (flags uint64, exists bool, err error) {
	err = s.dump(unix.NFT_MSG_GETTABLE, "", func(a attributes) { flags, exists = a.number(unix.NFTA_TABLE_FLAGS), true })
	return flags, exists, err
}

// setCount is the attribute in which recent kernels say how many elements a set has.
const setCount = 20

// read returns what the kernel has of the table, or nil if there is none. Only the rules and sets that
// one of two rulesets has are looked into, and of those not the sets that trusted can stand in for.
func (s *socket) read(was, want *Ruleset, trusted func(name string, count uint64) *set) (*Ruleset, error) {
	flags, exists, err := s.tableFlags()
	if err != nil || !exists {
		return nil, err
	}
	r, counts, ours := newRuleset(), map[string]uint64{}, map[string]rule{}
	for _, ruleset := range []*Ruleset{was, want} {
		for _, c := range ruleset.chains {
			for _, rule := range c.rules {
				ours[rule.key] = rule
			}
		}
	}
	r.dormant = flags&unix.NFT_TABLE_F_DORMANT != 0
	err = errors.Join(
		s.dump(unix.NFT_MSG_GETCHAIN, "", func(a attributes) {
			hook := a.get(unix.NFTA_CHAIN_HOOK)
			r.chains[a.text(unix.NFTA_CHAIN_NAME)] = &chain{base: base{
				a.text(unix.NFTA_CHAIN_TYPE), uint32(hook.number(unix.NFTA_HOOK_HOOKNUM)),
				int32(hook.number(unix.NFTA_HOOK_PRIORITY)), int32(a.number(unix.NFTA_CHAIN_POLICY)),
			}}
		}),
		s.dump(unix.NFT_MSG_GETRULE, "", func(a attributes) {
			if c := r.chains[a.text(unix.NFTA_RULE_CHAIN)]; c != nil {
				key := keyOf(a.text(unix.NFTA_RULE_USERDATA))
				if claimed, ok := ours[key]; ok && !claimed.isDumpedAs(a.get(unix.NFTA_RULE_EXPRESSIONS)) {
					key = ""
				}
				c.rules = append(c.rules, rule{key: key})
			}
		}),
		s.dump(unix.NFT_MSG_GETSET, "", func(a attributes) {
			found := &set{flags: uint32(a.number(unix.NFTA_SET_FLAGS))}
			for _, key := range []keyType{ipv4Key, ipv6Key, portKey, ifnameKey} {
				if uint64(key.id) == a.number(unix.NFTA_SET_KEY_TYPE) {
					found.key = key
				}
			}
			// An anonymous set goes with the foreign rule that it is part of.
			if !found.is(unix.NFT_SET_ANONYMOUS) {
				name := a.text(unix.NFTA_SET_NAME)
				r.sets[name], counts[name] = found, uncounted
				if a.get(setCount) != nil {
					counts[name] = a.number(setCount)
				}
			}
		}),
	)
	for name, found := range r.sets {
		wanted := cmp.Or(want.sets[name], was.sets[name])
		if err != nil || wanted == nil || found.is(unix.NFT_SET_EVAL) {
			continue
		}
		if same := trusted(name, counts[name]); same != nil && same.key == found.key && same.flags == found.flags {
			r.sets[name] = same
		} else {
			err = s.readElements(name, found, wanted)
		}
	}
	return r, err
}

// keyOf finds a rule's key at the end of its comment. A foreign rule has none, and so matches no rule of ours.
func keyOf(comment string) string { return comment[strings.LastIndexByte(comment, '#')+1:] }

func (s *socket) handles(chain string) (handles []uint64, err error) {
	err = s.dump(unix.NFT_MSG_GETRULE, chain, func(a attributes) { handles = append(handles, a.number(unix.NFTA_RULE_HANDLE)) })
	return handles, err
}

// bound is an element as the kernel has it: the start of a range, or the key after its end.
type bound struct {
	element
	starts int
}

func (s *socket) readElements(name string, into, want *set) error {
	var bounds []bound
	err := s.dump(unix.NFT_MSG_GETSETELEM, name, func(a attributes) {
		for _, e := range a.get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).all() {
			b := bound{starts: 1 - int(e.number(unix.NFTA_SET_ELEM_FLAGS)&unix.NFT_SET_ELEM_INTERVAL_END)}
			key := e.get(unix.NFTA_SET_ELEM_KEY).get(unix.NFTA_DATA_VALUE)
			into.tangled = into.tangled || copy(b.first[:], key) == 0 // A catch-all element has no key.
			if comment := e.text(unix.NFTA_SET_ELEM_USERDATA); e.get(unix.NFTA_SET_ELEM_EXPIRATION) != nil {
				until, _ := time.Parse(deadlineLayout, comment[min(len(comment), 2):]) // Any other time makes it differ.
				b.until = until.UnixMilli()
			}
			if v := e.get(unix.NFTA_SET_ELEM_DATA).get(unix.NFTA_DATA_VERDICT); v != nil {
				b.verdict.chain = v.text(unix.NFTA_VERDICT_CHAIN)
				for word, code := range verdictCodes {
					if int32(code) == int32(v.number(unix.NFTA_VERDICT_CODE)) {
						b.verdict.word = word
					}
				}
			}
			bounds = append(bounds, b)
		}
	})
	slices.SortFunc(bounds, func(a, b bound) int { return cmp.Or(byFirst(a.element, b.element), a.starts-b.starts) })

	// nft itself marks the gap below the first range with an end at zero, which is in the way only of a range from zero.
	if len(bounds) > 0 && bounds[0] == (bound{}) {
		bounds = bounds[1:]
		into.tangled = into.tangled || len(want.elements) > 0 && want.elements[0].first == [16]byte{}
	}
	for ; len(bounds) > 0; bounds = bounds[1:] {
		e := bounds[0].element
		into.tangled = into.tangled || bounds[0].starts == 0
		switch {
		case !into.is(unix.NFT_SET_INTERVAL):
			e.last = e.first
		case len(bounds) == 1:
			e.last, _ = step([16]byte{}, into.key, -1)
		default:
			bounds = bounds[1:]
			e.last, _ = step(bounds[0].first, into.key, -1)
			into.tangled = into.tangled || bounds[0].starts == 1
		}
		into.elements = append(into.elements, e)
	}
	return err
}
