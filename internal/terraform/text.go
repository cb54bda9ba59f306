package terraform

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// entry is a YAML mapping that keeps its order. Its values are strings, lists of them, entries, bools and numbers.
type entry []pair

type pair struct {
	key   string
	value any
}

// String writes the entry on one line, so that a line of the file stands for one object. Empty values are left out.
func (e entry) String() string {
	var parts []string
	for _, p := range e {
		var text string
		switch v := p.value.(type) {
		case string:
			if v != "" {
				text = scalar(v)
			}
		case []string:
			if v != nil {
				items := make([]string, len(v))
				for i, item := range v {
					items[i] = scalar(item)
				}
				text = "[" + strings.Join(items, ", ") + "]"
			}
		case entry:
			if v != nil {
				text = v.String()
			}
		case bool:
			if v {
				text = "true"
			}
		case int64:
			if v != 0 {
				text = strconv.FormatInt(v, 10)
			}
		default:
			panic(fmt.Sprintf("an entry holds a %T", v))
		}
		if text != "" {
			parts = append(parts, scalar(p.key)+": "+text)
		}
	}
	return "{" + strings.Join(parts, ", ") + "}"
}

var plain = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_./-]*$`)

// scalar writes any text as one value. Every escape that Go writes is one of YAML's too.
func scalar(text string) string {
	if plain.MatchString(text) && !strings.EqualFold(text, "null") {
		return text
	}
	return strings.ReplaceAll(strconv.Quote(text), "\ufffd", `\ufffd`)
}
