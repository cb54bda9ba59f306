package nft

import (
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// messages is a run of netlink messages under construction.
//
// The nftables library's own batches wrap an attribute's 16-bit length on large sets, silently, so
// only its expressions are used.
type messages struct {
	data []byte
	// about describes each message, by its sequence number, for when the kernel refuses one.
	about []func() string
	// harmless is how much of the data changes no packet's fate, and so may be committed ahead of the rest.
	harmless int
}

func (m *messages) raw(kind, flags uint16, family byte, resource uint16, about func() string, attrs func()) {
	start := len(m.data)
	m.data = append(m.data, make([]byte, unix.NLMSG_HDRLEN)...)
	m.data = binary.BigEndian.AppendUint16(append(m.data, family, unix.NFNETLINK_V0), resource)
	attrs()
	header := m.data[start:]
	binary.NativeEndian.PutUint32(header, uint32(len(header)))
	binary.NativeEndian.PutUint16(header[4:], kind)
	binary.NativeEndian.PutUint16(header[6:], unix.NLM_F_REQUEST|flags)
	binary.NativeEndian.PutUint32(header[8:], uint32(len(m.about)))
	m.about = append(m.about, about)
}

// add appends a message about the table. In every kind of message, attribute 1 names the table.
func (m *messages) add(kind, flags uint16, what, name string, attrs func()) {
	m.raw(unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags, unix.NFPROTO_INET, 0, func() string { return what + " " + name }, func() {
		m.text(unix.NFTA_TABLE_NAME, TableName)
		attrs()
	})
}

// begin starts a batch that the kernel refuses unless the ruleset is still at the given generation.
func (m *messages) begin(generation uint32) {
	m.raw(unix.NFNL_MSG_BATCH_BEGIN, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES, func() string { return "the transaction" }, func() {
		m.number(unix.NFNL_BATCH_GENID, generation)
	})
}

func (m *messages) end() {
	m.raw(unix.NFNL_MSG_BATCH_END, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES, func() string { return "the transaction" }, func() {})
}

func (m *messages) attr(kind uint16, fill func()) {
	start := len(m.data)
	m.data = append(m.data, 0, 0, 0, 0)
	fill()
	size := len(m.data) - start
	if size > 0xffff {
		panic("nft: an attribute outgrew its 16-bit length")
	}
	binary.NativeEndian.PutUint16(m.data[start:], uint16(size))
	binary.NativeEndian.PutUint16(m.data[start+2:], kind)
	m.data = append(m.data, make([]byte, -size&3)...)
}

func (m *messages) nest(kind uint16, fill func()) { m.attr(kind|unix.NLA_F_NESTED, fill) }

func (m *messages) bytes(kind uint16, b []byte) {
	m.attr(kind, func() { m.data = append(m.data, b...) })
}

func (m *messages) text(kind uint16, s string) {
	m.attr(kind, func() { m.data = append(append(m.data, s...), 0) })
}

func (m *messages) number(kind uint16, n uint32) {
	m.attr(kind, func() { m.data = binary.BigEndian.AppendUint32(m.data, n) })
}

func (m *messages) handle(kind uint16, n uint64) {
	m.attr(kind, func() { m.data = binary.BigEndian.AppendUint64(m.data, n) })
}

// userData encodes one of nft's notes to itself: a comment on a rule, or the byte order of a set's keys.
func userData(value []byte) []byte { return append([]byte{0, byte(len(value))}, value...) }

// encode appends a transaction, in an order in which nothing is deleted while in use or used before it exists.
// handles returns the handles of a chain's rules as it is now.
func (m *messages) encode(t *transaction, handles func(chain string) ([]uint64, error)) error {
	if t.deleteTable {
		m.add(unix.NFT_MSG_DELTABLE, 0, "deleting table", TableName, func() {})
	}
	if t.makeTable {
		m.add(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, "table", TableName, func() { m.number(unix.NFTA_TABLE_FLAGS, 0) })
	}
	// First comes all that no packet can reach yet, and then what switches over to it.
	for _, unreachable := range []bool{true, false} {
		isLoose := func(chain string) bool { return t.have.chains[chain] == nil && t.want.chains[chain].base.kind == "" }
		for _, name := range t.newChains {
			if isLoose(name) == unreachable {
				m.newChain(name, t.want.chains[name].base)
			}
		}
		for _, name := range t.newSets {
			if unreachable {
				m.newSet(name, t.want.sets[name])
			}
		}
		for _, edit := range t.elements {
			if (t.have.sets[edit.set] == nil) == unreachable {
				m.editElements(edit, t.want.sets[edit.set])
			}
		}
		for _, edit := range t.rules {
			if isLoose(edit.chain) != unreachable {
				continue
			}
			if err := m.editRules(edit, t.have.chains[edit.chain] != nil, handles); err != nil {
				return err
			}
		}
		if unreachable && !t.deleteTable {
			m.harmless = len(m.data)
		}
	}
	for _, name := range t.deadChains {
		m.add(unix.NFT_MSG_DELRULE, 0, "emptying chain", name, func() { m.text(unix.NFTA_RULE_CHAIN, name) })
	}
	for _, name := range t.deadSets {
		m.add(unix.NFT_MSG_DELSET, 0, "deleting set", name, func() { m.text(unix.NFTA_SET_NAME, name) })
	}
	for _, name := range t.deadChains {
		m.add(unix.NFT_MSG_DELCHAIN, 0, "deleting chain", name, func() { m.text(unix.NFTA_CHAIN_NAME, name) })
	}
	return nil
}

func (m *messages) newChain(name string, b base) {
	m.add(unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, "chain", name, func() {
		m.text(unix.NFTA_CHAIN_NAME, name)
		if b.kind == "" {
			return
		}
		m.nest(unix.NFTA_CHAIN_HOOK, func() {
			m.number(unix.NFTA_HOOK_HOOKNUM, b.hook)
			m.number(unix.NFTA_HOOK_PRIORITY, uint32(b.priority))
		})
		m.number(unix.NFTA_CHAIN_POLICY, uint32(b.policy))
		m.text(unix.NFTA_CHAIN_TYPE, b.kind)
	})
}

func (m *messages) newSet(name string, s *set) {
	const hostOrder, networkOrder = 1, 2
	m.add(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, "set", name, func() {
		m.text(unix.NFTA_SET_NAME, name)
		m.number(unix.NFTA_SET_FLAGS, s.flags)
		m.number(unix.NFTA_SET_KEY_TYPE, s.key.id)
		m.number(unix.NFTA_SET_KEY_LEN, s.key.size)
		m.number(unix.NFTA_SET_ID, uint32(len(m.about)))
		if s.is(unix.NFT_SET_MAP) {
			m.number(unix.NFTA_SET_DATA_TYPE, unix.NFT_DATA_VERDICT)
		}
		if s.counts {
			// Before Linux 5.7 this is passed over, and the map decides without counting.
			m.nest(setExpression, func() { m.text(unix.NFTA_EXPR_NAME, "counter") })
		}
		if s.is(unix.NFT_SET_EVAL) {
			m.nest(unix.NFTA_SET_DESC, func() { m.number(unix.NFTA_SET_DESC_SIZE, limitedSources) })
		}
		m.bytes(unix.NFTA_SET_USERDATA, userData(native(map[bool]uint32{true: hostOrder, false: networkOrder}[s.key == ifnameKey])))
	})
}

// editElements deletes first, since a range that grows, shrinks, splits or merges cannot be added beside its old self.
func (m *messages) editElements(edit elementEdit, s *set) {
	if edit.flush {
		m.add(unix.NFT_MSG_DELSETELEM, 0, "emptying set", edit.set, func() { m.text(unix.NFTA_SET_ELEM_LIST_SET, edit.set) })
	}
	m.elements(unix.NFT_MSG_DELSETELEM, edit.set, s, edit.deleted)
	m.elements(unix.NFT_MSG_NEWSETELEM, edit.set, s, edit.added)
}

// elementBytes keeps a message's list of elements within an attribute's 16-bit length.
const elementBytes = 60_000

func (m *messages) elements(kind uint16, name string, s *set, elements contents) {
	flags := uint16(0)
	if kind == unix.NFT_MSG_NEWSETELEM {
		flags = unix.NLM_F_CREATE
	}
	const typicalBytes = 42
	m.data = slices.Grow(m.data, typicalBytes*elements.len())
	for next := 0; next < elements.len(); {
		m.add(kind, flags, "elements of set", name, func() {
			m.text(unix.NFTA_SET_ELEM_LIST_SET, name)
			m.nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS, func() {
				for start := len(m.data); next < elements.len() && len(m.data)-start < elementBytes; next++ {
					m.element(s, elements.at(next), kind == unix.NFT_MSG_NEWSETELEM)
				}
			})
		})
	}
}

// element appends a range as its first key, directly followed by the key after its last. A range
// that reaches the top has no such key.
func (m *messages) element(s *set, e element, isNew bool) {
	key := func(k []byte) {
		m.nest(unix.NFTA_SET_ELEM_KEY, func() { m.bytes(unix.NFTA_DATA_VALUE, k[:s.key.size]) })
	}
	m.nest(unix.NFTA_LIST_ELEM, func() {
		if s.ofRules {
			key([]byte(e.tuple))
		} else {
			key(e.first[:])
		}
		if isNew && e.comment != "" {
			m.bytes(unix.NFTA_SET_ELEM_USERDATA, userData(append([]byte(e.comment), 0)))
		}
		if isNew && e.until != 0 {
			m.deadline(time.UnixMilli(e.until))
		}
		if !isNew || !s.is(unix.NFT_SET_MAP) {
			return
		}
		m.nest(unix.NFTA_SET_ELEM_DATA, func() {
			m.nest(unix.NFTA_DATA_VERDICT, func() {
				m.number(unix.NFTA_VERDICT_CODE, uint32(verdictCodes[e.verdict.word]))
				if e.verdict.chain != "" {
					m.text(unix.NFTA_VERDICT_CHAIN, e.verdict.chain)
				}
			})
		})
	})
	if !s.is(unix.NFT_SET_INTERVAL) {
		return
	}
	if after, ok := step(e.last, s.key, +1); ok {
		m.nest(unix.NFTA_LIST_ELEM, func() {
			key(after[:])
			m.number(unix.NFTA_SET_ELEM_FLAGS, unix.NFT_SET_ELEM_INTERVAL_END)
		})
	}
}

// deadline has the kernel end an element a little after its time, in case no agent is there to do
// it. The time itself goes in the comment, from where it reads back exactly.
func (m *messages) deadline(until time.Time) {
	const slack = time.Second
	m.handle(unix.NFTA_SET_ELEM_TIMEOUT, uint64((max(time.Until(until), 0) + slack).Milliseconds()))
	m.bytes(unix.NFTA_SET_ELEM_USERDATA, userData(append([]byte(until.UTC().Format(deadlineLayout)), 0)))
}

const deadlineLayout = "until " + time.RFC3339Nano

// step returns the next or the previous key, and false if it wrapped around.
func step(k [16]byte, key keyType, by int) ([16]byte, bool) {
	for i := int(key.size) - 1; i >= 0; i-- {
		sum := int(k[i]) + by
		if k[i] = byte(sum); sum == int(k[i]) {
			return k, true
		}
	}
	return k, false
}

func (m *messages) editRules(edit ruleEdit, exists bool, handlesOf func(string) ([]uint64, error)) (err error) {
	var handles []uint64
	if exists {
		if handles, err = handlesOf(edit.chain); err != nil {
			return err
		}
	}
	for _, i := range edit.deleted {
		m.add(unix.NFT_MSG_DELRULE, 0, "deleting a rule of chain", edit.chain, func() {
			m.text(unix.NFTA_RULE_CHAIN, edit.chain)
			m.handle(unix.NFTA_RULE_HANDLE, handles[i])
		})
	}
	for _, r := range edit.added {
		flags := uint16(unix.NLM_F_CREATE)
		if r.before < 0 {
			flags |= unix.NLM_F_APPEND
		}
		m.add(unix.NFT_MSG_NEWRULE, flags, "", "", func() {
			m.text(unix.NFTA_RULE_CHAIN, edit.chain)
			if r.before >= 0 {
				m.handle(unix.NFTA_RULE_POSITION, handles[r.before])
			}
			m.nest(unix.NFTA_RULE_EXPRESSIONS, func() { m.expressions(r.stmts) })
			m.bytes(unix.NFTA_RULE_USERDATA, userData(append([]byte(r.comment()), 0)))
		})
		m.about[len(m.about)-1] = func() string { return fmt.Sprintf("the rule %q in chain %s", r.body(), edit.chain) }
	}
	return nil
}

func (m *messages) expressions(stmts []stmt) {
	for _, s := range stmts {
		for _, e := range s.exprs {
			if ct, ok := e.(*expr.Ct); ok && slices.Contains([]expr.CtKey{unix.NFT_CT_DST_IP, unix.NFT_CT_DST_IP6, unix.NFT_CT_PROTO_DST}, ct.Key) {
				m.original(ct)
				continue
			}
			data, err := expr.Marshal(unix.NFPROTO_INET, e)
			if err != nil {
				panic(fmt.Sprintf("nft: %s: %v", s.text, err)) // Only an attribute of 64 KiB fails, and names are far shorter.
			}
			m.bytes(unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED, data)
		}
	}
}

// original encodes a load from a connection's original direction. The library leaves the direction
// out for some keys, and gives it four bytes for the others where the kernel wants one.
func (m *messages) original(ct *expr.Ct) {
	m.nest(unix.NFTA_LIST_ELEM, func() {
		m.text(unix.NFTA_EXPR_NAME, "ct")
		m.nest(unix.NFTA_EXPR_DATA, func() {
			m.number(unix.NFTA_CT_KEY, uint32(ct.Key))
			m.number(unix.NFTA_CT_DREG, ct.Register)
			m.bytes(unix.NFTA_CT_DIRECTION, []byte{0})
		})
	})
}
