package program

import (
	"encoding/json"
	"strings"
)

// Decoder reads one program after another, and only parses the rules that the last did not have.
// The zero value is ready. It is not safe for concurrent use.
type Decoder struct {
	// rules has the last program's, by their encoded form.
	rules map[string]*Rule
}

// Decode gives what the function of that name gives.
func (d *Decoder) Decode(data []byte) (*Program, error) {
	if p := d.reusing(string(data)); p != nil {
		return p, nil
	}
	return Decode(data) // It takes any spelling, and says what is wrong.
}

// reusing cuts the rules out of the text, parses the rest, and puts them back. It returns nil unless
// that gives a sound program, so a wrong cut can do no harm.
func (d *Decoder) reusing(text string) *Program {
	var outline []byte
	var rules []*Rule
	known := make(map[string]*Rule, len(d.rules))
	for {
		// Only a rule starts so, and in a string the quotes would be escaped.
		start := strings.Index(text, `{"id":"`)
		if start < 0 {
			break
		}
		end := start + ObjectLength(text[start:])
		rule := d.rules[text[start:end]]
		if rule == nil && json.Unmarshal([]byte(text[start:end]), &rule) != nil {
			return nil
		}
		known[text[start:end]], rules = rule, append(rules, rule)
		outline, text = append(append(outline, text[:start]...), "null"...), text[end:]
	}
	var e envelope[*Program]
	if json.Unmarshal(append(outline, text...), &e) != nil || e.Format < 1 || e.Format > Format || e.Program == nil {
		return nil
	}
	p := e.Program
	for _, place := range p.tables() {
		if t := *place; t != nil {
			rules = rules[copy(t.Rules, rules):]
		}
	}
	if len(rules) > 0 || !p.complete() || p.Hash() != e.Hash {
		return nil
	}
	d.rules = known
	return p
}

// ObjectLength returns the length of the JSON object that a text starts with, or of the text if that
// does not end. It checks nothing, and is ten times as quick as package json.
func ObjectLength[Text string | []byte](text Text) int {
	depth, quoted := 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			quoted = !quoted
		case c == '\\':
			i++
		case quoted:
		case c == '{':
			depth++
		case c == '}':
			if depth--; depth == 0 {
				return i + 1
			}
		}
	}
	return len(text)
}
