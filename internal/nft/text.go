package nft

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

var hookNames = map[uint32]string{
	unix.NF_INET_PRE_ROUTING: "prerouting", unix.NF_INET_LOCAL_IN: "input", unix.NF_INET_FORWARD: "forward",
	unix.NF_INET_LOCAL_OUT: "output", unix.NF_INET_POST_ROUTING: "postrouting",
}

// Text returns the ruleset as a file for "nft -f", which replaces the table in one step.
func (r *Ruleset) Text() string {
	var out strings.Builder
	fmt.Fprintf(&out, "table inet %[1]s\ndelete table inet %[1]s\n\ntable inet %[1]s {\n", TableName)
	var blocks []string
	for _, name := range sortedNames(r.sets) {
		blocks = append(blocks, r.sets[name].text(name))
	}
	for _, name := range r.chainsForReading() {
		blocks = append(blocks, r.chains[name].text(name))
	}
	out.WriteString(strings.Join(blocks, "\n") + "}\n")
	return out.String()
}

// chainsForReading puts the base chains first, in the order in which a packet meets them.
func (r *Ruleset) chainsForReading() []string {
	rank := func(name string) int {
		if b := r.chains[name].base; b.kind != "" {
			return int(b.hook)*1000 + int(b.priority)
		}
		return 1 << 20
	}
	names := sortedNames(r.chains)
	slices.SortStableFunc(names, func(a, b string) int { return rank(a) - rank(b) })
	return names
}

func (c *chain) text(name string) string {
	var out strings.Builder
	fmt.Fprintf(&out, "\tchain %s {\n", name)
	if b := c.base; b.kind != "" {
		fmt.Fprintf(&out, "\t\ttype %s hook %s priority %d; policy %s;\n", b.kind, hookNames[b.hook], b.priority, [...]string{policyDrop: "drop", policyAccept: "accept"}[b.policy])
	}
	for _, r := range c.rules {
		fmt.Fprintf(&out, "\t\t%s comment \"%s\"\n", r.body(), r.comment())
	}
	return out.String() + "\t}\n"
}

func (s *set) text(name string) string {
	var out strings.Builder
	if s.is(unix.NFT_SET_MAP) {
		fmt.Fprintf(&out, "\tmap %s {\n\t\ttype %s : verdict\n", name, s.key.name)
	} else {
		fmt.Fprintf(&out, "\tset %s {\n\t\ttype %s\n", name, s.key.name)
	}
	switch {
	case s.is(unix.NFT_SET_INTERVAL):
		out.WriteString("\t\tflags interval\n")
	case s.counts:
		out.WriteString("\t\tcounter\n")
	case s.is(unix.NFT_SET_EVAL):
		fmt.Fprintf(&out, "\t\tsize %d\n\t\tflags dynamic,timeout\n", limitedSources)
	}
	if s.len() > 0 {
		out.WriteString("\t\telements = {\n")
		for i := range s.len() {
			out.WriteString("\t\t\t" + s.at(i).text(s.key) + ",\n")
		}
		out.WriteString("\t\t}\n")
	}
	return out.String() + "\t}\n"
}

func (e element) text(key keyType) (text string) {
	switch {
	case e.tuple != "":
		var parts []string
		rest := e.tuple
		for _, part := range keyParts(key.id) {
			var one element
			copy(one.first[:], rest[:part.size])
			one.last, rest = one.first, rest[min(int(part.padded()), len(rest)):]
			parts = append(parts, one.text(part))
		}
		text = strings.Join(parts, " . ") + ` comment "` + e.comment + `"`
	case key == ifnameKey:
		text = `"` + string(bytes.TrimRight(e.first[:], "\x00")) + `"`
	case key == portKey:
		text = packet.Range{First: binary.BigEndian.Uint16(e.first[:]), Last: binary.BigEndian.Uint16(e.last[:])}.String()
	default:
		text = addrset.Format(e.addrs(key))
	}
	if e.verdict.word != "" {
		text += " : " + e.verdict.String()
	}
	return text
}
