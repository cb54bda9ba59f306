package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Pos is a place in a policy's text. Lines and columns count from 1.
type Pos struct {
	File   string `json:"file"`
	Line   int    `json:"line"`
	Column int    `json:"column"`
}

func (p Pos) String() string { return fmt.Sprintf("%s:%d:%d", p.File, p.Line, p.Column) }

// Short leaves out the column.
func (p Pos) Short() string { return fmt.Sprintf("%s:%d", p.File, p.Line) }

// Problem is an error or a warning: its place, its cause and what to do about it.
type Problem struct {
	Pos
	Message string `json:"message"`
	Remedy  string `json:"remedy"`
}

func (p Problem) String() string { return fmt.Sprintf("%s: %s; %s", p.Pos, p.Message, p.Remedy) }

// NewProblem places a message of the form "cause; remedy".
func NewProblem(pos Pos, text string) Problem {
	at := strings.LastIndex(text, "; ")
	if at < 0 {
		return Problem{pos, text, ""}
	}
	return Problem{pos, text[:at], text[at+2:]}
}

// cause returns an error's message without its remedy.
func cause(err error) string { return NewProblem(Pos{}, err.Error()).Message }

// Problems is the error that refuses a policy.
type Problems []Problem

func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.String()
	}
	return strings.Join(lines, "\n")
}

// Sorted returns the problems in the order of the text, each once.
func (ps Problems) Sorted() Problems {
	return slices.Compact(slices.SortedFunc(slices.Values(ps), func(a, b Problem) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line), cmp.Compare(a.Column, b.Column), cmp.Compare(a.Message, b.Message))
	}))
}

// Unknown describes a name that is not among the known ones, and suggests the closest.
func Unknown(kind, name string, known []string) error {
	const listed = 16
	known = slices.Compact(slices.Sorted(slices.Values(known)))
	best, bestDistance := "", min(len(name)/2+1, 3)
	for _, candidate := range known {
		if len(name) > 2*len(candidate)+2 {
			continue
		}
		if d := distance(strings.ToLower(name), strings.ToLower(candidate)); d < bestDistance {
			best, bestDistance = candidate, d
		}
	}
	switch {
	case best != "":
		return fmt.Errorf("unknown %s %q; did you mean %q?", kind, name, best)
	case len(known) == 0:
		return fmt.Errorf("unknown %s %q; define it first, as there is none yet", kind, name)
	case len(known) > listed:
		known = append(known[:listed], "...")
	}
	return fmt.Errorf("unknown %s %q; use one of %s", kind, name, strings.Join(known, ", "))
}

// synonyms maps the words of other firewalls to Sluice's.
var synonyms = map[string]string{
	"allow": "accept", "permit": "accept", "pass": "accept", "deny": "drop", "block": "drop", "accept": "allow", "drop": "deny", "reject": "deny",
	"any": "all", "src": "source", "from": "source", "dst": "dest", "destination": "dest",
	"port": "service", "ports": "service", "dport": "service", "proto": "service", "protocol": "service", "sport": "source_port",
	"dnat": "forward", "masq": "masquerade",
}

// distance counts the slips between what was typed and a candidate. Two swapped neighbours are one slip.
func distance(typed, candidate string) int {
	if synonyms[typed] == candidate {
		return 0
	}
	for i := 1; i < len(typed) && len(typed) == len(candidate); i++ {
		if typed[i] != typed[i-1] && typed[:i-1]+typed[i:i+1]+typed[i-1:i]+typed[i+1:] == candidate {
			return 1
		}
	}
	return levenshtein.ComputeDistance(typed, candidate)
}
