package nft

import (
	"bytes"
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/addrset"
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

// Attributes that package unix has no names for. Only recent kernels give setCount, the number of a set's elements.
const (
	tableHandle        = 4
	elementExpressions = 11
	setHandle          = 16
	setExpression      = 17
	setCount           = 20
)

// unreadable is the number of ranges from which filling a set afresh is far quicker than reading it, as that takes quadratic time.
const unreadable = 150_000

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
			found := &set{key: concatenation(keyParts(uint32(a.number(unix.NFTA_SET_KEY_TYPE)))), flags: uint32(a.number(unix.NFTA_SET_FLAGS))}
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
		} else if found.tangled = wanted.isOfAddrs() && wanted.len() >= unreadable; !found.tangled && found.key == wanted.key {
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
	key    [16]byte
	starts int
	// detail has its verdict and its end in time. It is nil in a set of addresses, which may have millions.
	detail *element
}

func (s *socket) eachElement(set string, each func(attributes)) error {
	return s.dump(unix.NFT_MSG_GETSETELEM, set, func(a attributes) {
		for _, e := range a.get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).all() {
			each(e)
		}
	})
}

func elementKey(e attributes) []byte { return e.get(unix.NFTA_SET_ELEM_KEY).get(unix.NFTA_DATA_VALUE) }

func elementComment(e attributes) string {
	comment := e.text(unix.NFTA_SET_ELEM_USERDATA)
	return comment[min(len(comment), 2):]
}

func elementDetail(e attributes) (detail element) {
	if e.get(unix.NFTA_SET_ELEM_EXPIRATION) != nil {
		until, _ := time.Parse(deadlineLayout, elementComment(e)) // Any other time makes it differ.
		detail.until = until.UnixMilli()
	}
	if v := e.get(unix.NFTA_SET_ELEM_DATA).get(unix.NFTA_DATA_VERDICT); v != nil {
		detail.verdict.chain = v.text(unix.NFTA_VERDICT_CHAIN)
		for word, code := range verdictCodes {
			if int32(code) == int32(v.number(unix.NFTA_VERDICT_CODE)) {
				detail.verdict.word = word
			}
		}
	}
	return detail
}

func (s *socket) readElements(name string, into, want *set) error {
	if want.ofRules {
		return s.readRuleMap(name, into)
	}
	var bounds []bound
	err := s.eachElement(name, func(e attributes) {
		b := bound{starts: 1 - int(e.number(unix.NFTA_SET_ELEM_FLAGS)&unix.NFT_SET_ELEM_INTERVAL_END)}
		into.tangled = into.tangled || copy(b.key[:], elementKey(e)) == 0 // A catch-all element has no key.
		if !into.isOfAddrs() {
			b.detail = new(elementDetail(e))
		}
		bounds = append(bounds, b)
	})
	slices.SortFunc(bounds, func(a, b bound) int { return cmp.Or(bytes.Compare(a.key[:], b.key[:]), a.starts-b.starts) })

	// nft itself marks the gap below the first range with an end at zero, which is in the way only of a range from zero.
	if len(bounds) > 0 && bounds[0].key == [16]byte{} && bounds[0].starts == 0 {
		bounds = bounds[1:]
		into.tangled = into.tangled || want.len() > 0 && want.at(0).first == [16]byte{}
	}
	var ranges []addrset.Range
	for ; len(bounds) > 0; bounds = bounds[1:] {
		var e element
		if bounds[0].detail != nil {
			e = *bounds[0].detail
		}
		e.first, into.tangled = bounds[0].key, into.tangled || bounds[0].starts == 0
		switch {
		case !into.is(unix.NFT_SET_INTERVAL):
			e.last = e.first
		case len(bounds) == 1:
			e.last, _ = step([16]byte{}, into.key, -1)
		default:
			bounds = bounds[1:]
			e.last, _ = step(bounds[0].key, into.key, -1)
			into.tangled = into.tangled || bounds[0].starts == 1
		}
		if !into.isOfAddrs() {
			into.elements = append(into.elements, e)
		} else if r := e.addrs(into.key); r.IsValid() {
			ranges = append(ranges, r)
		} else {
			into.tangled = true
		}
	}
	into.addrs = addrset.New(ranges...)
	into.tangled = into.tangled || into.addrs.Len() != len(ranges) // Some of them touch.
	return err
}

func (s *socket) readRuleMap(name string, into *set) error {
	into.ofRules = true
	err := s.eachElement(name, func(e attributes) {
		found := elementDetail(e)
		found.tuple, found.comment = string(elementKey(e)), elementComment(e)
		// Any statement but a counter could keep the element from matching.
		kind := e.get(unix.NFTA_SET_ELEM_EXPR).text(unix.NFTA_EXPR_NAME)
		into.tangled = into.tangled || found.tuple == "" || kind != "" && kind != "counter" || e.get(elementExpressions) != nil
		into.elements = append(into.elements, found)
	})
	slices.SortFunc(into.elements, byFirst)
	into.elements = slices.Compact(into.elements) // A hash table that is growing may show an element twice.
	return err
}
