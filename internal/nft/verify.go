package nft

import (
	"bytes"
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"
)

// isDumpedAs reports whether expressions from the kernel are the rule's own. Its key does not prove
// that: whoever edits a listing and loads it again keeps the comments.
func (r rule) isDumpedAs(dumped attributes) bool {
	var m messages
	m.expressions(r.stmts)
	return slices.EqualFunc(attributes(m.data).values(), dumped.values(), sameExpression)
}

func sameExpression(sent, got attributes) bool {
	name := sent.text(unix.NFTA_EXPR_NAME)
	if name != got.text(unix.NFTA_EXPR_NAME) {
		return false
	}
	sent, got = sent.get(unix.NFTA_EXPR_DATA), got.get(unix.NFTA_EXPR_DATA)
	if option, ok := options[name]; ok && sent.number(option) != got.number(option) {
		return false
	}
	switch name {
	case "counter":
		return true
	case "nat":
		const implied = unix.NF_NAT_RANGE_MAP_IPS | unix.NF_NAT_RANGE_PROTO_SPECIFIED // The kernel adds these by itself.
		return sent.number(unix.NFTA_NAT_FLAGS)|implied == got.number(unix.NFTA_NAT_FLAGS)|implied && sent.agreesWith(got, unix.NFTA_NAT_FLAGS)
	case "dynset":
		return sameExpression(sent.get(unix.NFTA_DYNSET_EXPR), got.get(unix.NFTA_DYNSET_EXPR)) && sent.agreesWith(got, unix.NFTA_DYNSET_EXPR)
	}
	return sent.agreesWith(got)
}

// options are the attributes that change what an expression does by being there at all.
var options = map[string]uint16{"lookup": unix.NFTA_LOOKUP_FLAGS, "limit": unix.NFTA_LIMIT_FLAGS, "nat": unix.NFTA_NAT_REG_PROTO_MIN}

func (a attributes) values() (values []attributes) {
	for _, value := range a.all() {
		values = append(values, value)
	}
	return values
}

// agreesWith compares the attributes that both have, since kernels differ in which defaults they dump.
func (a attributes) agreesWith(dumped attributes, except ...uint16) bool {
	offset := 0
	for kind, sent := range a.all() {
		nested := binary.NativeEndian.Uint16(a[offset+2:])&unix.NLA_F_NESTED != 0
		offset += (unix.SizeofNlAttr + len(sent) + 3) &^ 3
		if got := dumped.get(kind); got != nil && !slices.Contains(except, kind) && !bytes.Equal(sent, got) && (!nested || !sent.agreesWith(got)) {
			return false
		}
	}
	return true
}
