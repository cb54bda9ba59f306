package program

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"strings"

	"sluice/internal/addrset"
)

// Stored programs are known by hashes of JSON. A plan hashes every table of a fleet, so the two large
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
	text = append(text, `"addrs":"`...)
	for i, r := range c.Addrs.Ranges() {
		if i > 0 {
			text = append(text, ' ')
		}
		text = addrset.AppendFormat(text, r)
	}
	return append(text, `"}`...)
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
