package shorewall

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/packet"
)

// The expressions of ?IF and ?SET are Perl. This file works out the plain ones: values, comparisons and logic.

var token = regexp.MustCompile(`^\s*(&&|\|\||[=!<>]=|[!()<>]|'[^'\\]*'|"[^"\\@]*"|[$@]\{\w+\}|[$@]?\w+)`)

// operators are the binary ones, from the weakest to the strongest. "not" binds between the second and the third.
var operators = [][]string{{"or"}, {"and"}, {"||"}, {"&&"}, {"eq", "ne", "==", "!="}, {"<", ">", "<=", ">="}}

const (
	notLevel  = 2
	maxTokens = 200
)

type expression struct {
	*scanner
	tokens []string
	err    error
}

func truth(value string) bool { return value != "" && value != "0" }

func boolean(b bool) string {
	if b {
		return "1"
	}
	return ""
}

func (s *scanner) evaluate(text string) (string, error) {
	e := &expression{scanner: s}
	rest := strings.TrimSpace(text)
	for m := token.FindStringSubmatch(rest); m != nil && len(e.tokens) < maxTokens; m = token.FindStringSubmatch(rest) {
		e.tokens, rest = append(e.tokens, m[1]), rest[len(m[0]):]
	}
	value := e.binary(0)
	if rest != "" || len(e.tokens) > 0 {
		e.tooHard()
	}
	return value, e.err
}

func (e *expression) tooHard() {
	e.err = cmp.Or(e.err, fmt.Errorf("the expression takes Perl to work out; use only variables, comparisons, !, && and ||"))
}

func (e *expression) next() string {
	if len(e.tokens) == 0 {
		return ""
	}
	first := e.tokens[0]
	e.tokens = e.tokens[1:]
	return first
}

func (e *expression) at(tokens ...string) bool {
	return len(e.tokens) > 0 && slices.Contains(tokens, e.tokens[0])
}

func (e *expression) binary(level int) string {
	if level == len(operators) {
		return e.operand()
	}
	if level == notLevel && e.at("not") {
		e.next()
		return boolean(!truth(e.binary(level)))
	}
	left := e.binary(level + 1)
	for e.at(operators[level]...) {
		operator := e.next()
		left = e.apply(operator, left, e.binary(level+1))
	}
	return left
}

func (e *expression) apply(operator, left, right string) string {
	switch operator {
	case "or", "||", "and", "&&":
		if truth(left) == (operator == "or" || operator == "||") {
			return left
		}
		return right
	case "eq", "ne":
		return boolean((left == right) == (operator == "eq"))
	}
	a, errA := strconv.Atoi(cmp.Or(left, "0"))
	b, errB := strconv.Atoi(cmp.Or(right, "0"))
	if errA != nil || errB != nil {
		e.tooHard()
	}
	return boolean(map[string]bool{"==": a == b, "!=": a != b, "<": a < b, ">": a > b, "<=": a <= b, ">=": a >= b}[operator])
}

var (
	number = regexp.MustCompile(`^(0|[1-9]\d*)$`)
	// usualCapability matches what every current kernel has, and the standard macros ask about.
	usualCapability = regexp.MustCompile(`^__(\w+_HELPER|CT_TARGET|ADDRTYPE|CONNTRACK_MATCH|NAT_ENABLED|MULTIPORT|COMMENTS)$`)
)

func (e *expression) operand() string {
	t := e.next()
	switch {
	case t == "!":
		return boolean(!truth(e.operand()))
	case t == "(":
		value := e.binary(0)
		if e.next() != ")" {
			e.tooHard()
		}
		return value
	case t == "passed":
		value := e.operand()
		return boolean(value != "" && value != "-")
	case t == "__IPV4" || t == "__IPV6":
		return boolean((t == "__IPV6") == (e.family == packet.IPv6))
	case usualCapability.MatchString(t):
		return "1"
	case strings.HasPrefix(t, "__"):
		e.err = cmp.Or(e.err, fmt.Errorf("%s depends on the kernel that Shorewall runs on; keep only the branch that applies", t))
	case strings.HasPrefix(t, "$") || strings.HasPrefix(t, "@") && argument.MatchString(t):
		value, _, err := e.lookUp(strings.Trim(t, "$@{}"))
		e.err = cmp.Or(e.err, err)
		return value
	case strings.HasPrefix(t, `"`) || strings.HasPrefix(t, "'"):
		value, err := e.expand(t[1 : len(t)-1])
		e.err = cmp.Or(e.err, err)
		return value
	case number.MatchString(t):
		return t
	default:
		e.tooHard()
	}
	return ""
}
