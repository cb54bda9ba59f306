package nft

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"
	"unicode"

	"sluice/internal/program"
)

// builder assembles a ruleset. Names depend only on what a thing is for, never on where it comes in
// the policy, so that an edit leaves everything else in the kernel as it is.
type builder struct {
	*Ruleset
	// groups records what each group's name in the kernel stands for.
	groups map[string]string
	// to is where rules find a flow's destination, and manner what they do with a flow that they refuse.
	to      end
	manner  manner
	bridges []program.Bridge
	// leastForMap is how many rules of one shape become a map.
	leastForMap int
}

// manner is how a refusal is carried out.
type manner string

const (
	outright manner = ""
	// silently is for the postrouting hook, where the kernel cannot reject.
	silently manner = "-silently"
	// notAtAll is for an adopted device, which only counts what it would refuse.
	notAtAll manner = "-would"
)

func newBuilder() *builder {
	return &builder{Ruleset: newRuleset(), groups: map[string]string{}, to: dest, leastForMap: worthAMap}
}

// on returns a builder of the same ruleset whose rules suit a path.
func (b *builder) on(p path) *builder {
	view := *b
	switch {
	case p.contained && p.dstOwn:
		view.to = asked
	case p.contained && b.manner == outright:
		view.manner = silently
	}
	return &view
}

func digest(text string, digits int) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])[:digits]
}

// A comment is a label and a key, and nft takes 128 bytes of it.
const (
	keyDigits  = 16
	labelBytes = 100
)

func newRule(label string, stmts ...stmt) rule {
	r := rule{label: plain(label, labelBytes), stmts: stmts}
	r.key = digest(r.body()+"\n"+r.label, keyDigits)
	return r
}

func (r rule) body() string {
	var words []string
	for _, s := range r.stmts {
		if s.text != "" {
			words = append(words, s.text)
		}
	}
	return strings.Join(words, " ")
}

func (r rule) comment() string { return strings.TrimSpace(r.label + " #" + r.key) }

// plain makes an operator's text safe between nft's quotes, which have no escapes, and cuts it to a number of bytes.
func plain(text string, limit int) string {
	var out strings.Builder
	for _, r := range text {
		if r == '"' {
			r = '\''
		} else if r == '\\' || r == '$' || !unicode.IsPrint(r) {
			r = ' '
		}
		if out.Len()+len(string(r)) > limit {
			break
		}
		out.WriteRune(r)
	}
	return strings.TrimSpace(out.String())
}

// identifier fits a name into what nft and the kernel accept, with room for a suffix.
func identifier(name string) string {
	const limit = 200
	safe := strings.Map(func(r rune) rune {
		if r < unicode.MaxASCII && (unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("/._-", r)) {
			return r
		}
		return '_'
	}, name)
	if safe == name && len(name) <= limit {
		return name
	}
	return safe[:min(len(safe), limit-9)] + "." + digest(name, 8)
}

// addChain adds a chain, less any rule that repeats an earlier one, and returns the way to it.
func (b *builder) addChain(name string, hook base, rules ...rule) verdict {
	name = identifier(name)
	if b.chains[name] != nil {
		panic("nft: two chains are named " + name)
	}
	seen := make(map[string]bool, len(rules))
	b.chains[name] = &chain{hook, slices.DeleteFunc(rules, func(r rule) bool {
		repeated := seen[r.key]
		seen[r.key] = true
		return repeated
	})}
	return goTo(name)
}

// sharedChain is addChain for a chain whose name says all about its rules.
func (b *builder) sharedChain(name string, rules func() []rule) verdict {
	if b.chains[identifier(name)] != nil {
		return goTo(identifier(name))
	}
	return b.addChain(name, base{}, rules()...)
}

// sharedSet adds a set if there is none of that name yet, and returns the name.
func (b *builder) sharedSet(name string, build func() *set) string {
	if name = identifier(name); b.sets[name] == nil {
		b.sets[name] = build()
	}
	return name
}

// each returns one rule for each alternative, all with the same ending.
func each(label string, alternatives [][]stmt, then ...stmt) []rule {
	rules := make([]rule, len(alternatives))
	for i, match := range alternatives {
		rules[i] = newRule(label, slices.Concat(match, then)...)
	}
	return rules
}

// product returns every way to take one alternative from each list.
func product(lists ...[][]stmt) [][]stmt {
	out := [][]stmt{nil}
	for _, alternatives := range lists {
		var next [][]stmt
		for _, start := range out {
			for _, alternative := range alternatives {
				next = append(next, slices.Concat(start, alternative))
			}
		}
		out = next
	}
	return out
}

func just(stmts ...stmt) [][]stmt { return [][]stmt{stmts} }
