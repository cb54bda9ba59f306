package program

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// Stored programs are known by hashes of JSON. A plan hashes every table of a fleet, so the large
// parts are written here by hand, to the very bytes that Digest would take.

func digestOf(text []byte) string {
	sum := sha256.Sum256(append(text, '\n'))
	return hex.EncodeToString(sum[:16])
}

func appendString(text []byte, s string) []byte {
	if strings.ContainsFunc(s, func(r rune) bool {
		return r < ' ' || r > '~' || r == '"' || r == '\\' || r == '<' || r == '>' || r == '&'
	}) {
		quoted, _ := json.Marshal(s) // Strings always marshal.
		return append(text, quoted...)
	}
	return append(append(append(text, '"'), s...), '"')
}

func appendList[T any](text []byte, items []T, item func([]byte, T) []byte) []byte {
	text = append(text, '[')
	for i, v := range items {
		if i > 0 {
			text = append(text, ',')
		}
		text = item(text, v)
	}
	return append(text, ']')
}

func appendClass(text []byte, c Class) []byte {
	if text = append(text, '{'); c.Zones != nil {
		text = append(appendList(append(text, `"zones":`...), c.Zones, appendString), ',')
	}
	return append(appendAddrs(text, c.Addrs), '}')
}

func appendAddrs(text []byte, addrs addrset.Set) []byte {
	text = append(text, `"addrs":"`...)
	for i, r := range addrs.Ranges() {
		if i > 0 {
			text = append(text, ' ')
		}
		text = addrset.AppendFormat(text, r)
	}
	return append(text, '"')
}

func appendLink(text []byte, l Link) []byte {
	if text = appendString(append(text, `{"pattern":`...), string(l.Pattern)); l.Classes != nil {
		text = appendList(append(text, `,"classes":`...), l.Classes, appendClass)
	}
	if l.Bridge {
		text = append(text, `,"bridge":true`...)
	}
	return append(text, '}')
}

// Digest is Digest(c).
func (c Classifier) Digest() string {
	text := append(make([]byte, 0, 4096), '{')
	if c.Own != nil {
		text = appendList(append(text, `"own":`...), c.Own, appendClass)
	}
	if c.Own != nil && c.Links != nil {
		text = append(text, ',')
	}
	if c.Links != nil {
		text = appendList(append(text, `"links":`...), c.Links, appendLink)
	}
	return digestOf(append(text, '}'))
}

// digestParts is Digest of some texts followed by the rules' IDs.
func digestParts(parts []string, rules []*Rule) string {
	text := appendList(make([]byte, 0, 256+20*len(rules)), parts, appendString)
	text = text[:len(text)-1]
	for _, r := range rules {
		text = append(append(append(text, `,"`...), r.ID...), '"')
	}
	return digestOf(append(text, ']'))
}

func appendRange(text []byte, r packet.Range) []byte {
	text = strconv.AppendUint(append(text, `{"first":`...), uint64(r.First), 10)
	return append(strconv.AppendUint(append(text, `,"last":`...), uint64(r.Last), 10), '}')
}

func appendTerm(text []byte, t Term) []byte {
	if text = appendString(append(text, `{"zone":`...), t.Zone); t.Static != "" {
		text = appendString(append(text, `,"static":`...), t.Static)
	}
	if t.Live != "" {
		text = appendString(append(text, `,"live":`...), t.Live)
	}
	if !t.Addrs.IsZero() {
		text = appendAddrs(append(text, ','), t.Addrs)
	}
	return append(text, '}')
}

// digest is Digest of the rule without its ID.
func (r *Rule) digest() string { return digestOf(r.appendAs(make([]byte, 0, 384), "")) }

// appendAs appends the rule's JSON with some ID. What few rules have is left to the library.
func (r *Rule) appendAs(text []byte, id string) []byte {
	usual := func(e End) bool { return e.Any != nil && e.Not == nil && e.Via == nil }
	if !usual(r.Source) || !usual(r.Dest) || r.Traffic.Family != 0 || r.Traffic.SrcPorts != nil || r.Action != (packet.Action{Verb: r.Action.Verb}) || r.Limit != nil {
		renamed := *r
		renamed.ID = id
		whole, _ := json.Marshal(renamed) // A rule is plain data.
		return append(text, whole...)
	}
	text = appendList(append(appendString(append(text, `{"id":`...), id), `,"source":{"any":`...), r.Source.Any, appendTerm)
	text = append(appendList(append(text, `},"dest":{"any":`...), r.Dest.Any, appendTerm), '}')
	if r.Traffic.Services != nil {
		text = append(appendList(append(text, `,"traffic":{"services":`...), r.Traffic.Services, func(text []byte, s packet.Service) []byte {
			return append(appendRange(append(appendString(append(text, `{"protocol":`...), s.Proto.String()), `,"ports":`...), s.Ports), '}')
		}), '}')
	}
	if text = append(appendString(append(text, `,"action":{"verb":`...), string(r.Action.Verb)), '}'); r.Log {
		text = append(text, `,"log":true`...)
	}
	if r.Comment != "" {
		text = appendString(append(text, `,"comment":`...), r.Comment)
	}
	return append(text, '}')
}
