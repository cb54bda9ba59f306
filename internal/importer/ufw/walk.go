package ufw

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/importer"
)

// outcome is some flows that reach a rule whose target is no chain.
type outcome struct {
	// rule is the one to name: the outermost on the way that has a line and matches less than everything.
	rule
	match
}

// walker flattens the chains below one hook into outcomes, in order.
type walker struct {
	*ruleset
	table, hook string
	outcomes    []outcome
	// loopbackPasses says that a rule has accepted all of that interface.
	loopbackPasses bool
	err            error
}

const (
	maxDepth = 16
	// callCost is charged for entering a chain, since that is what multiplies.
	callCost = 20
)

func (r *ruleset) walk(table, hook string, flows importer.Flows) ([]outcome, error) {
	w := &walker{ruleset: r, table: table, hook: hook}
	w.chain(hook, []importer.Flows{flows}, outcome{match: match{states: allStates}}, 0)
	return w.outcomes, w.err
}

// chain follows flows through a chain. from has the conditions, other than on flows, of the rules that led there.
func (w *walker) chain(name string, flows []importer.Flows, from outcome, depth int) {
	for _, line := range w.chains[chainName{w.table, name}] {
		if w.budget -= len(flows); w.budget < 0 || depth > maxDepth {
			w.err = cmp.Or(w.err, fmt.Errorf("%s: chains call each other more than %d deep, or too often; check them for a loop", line.Pos, maxDepth))
		}
		if w.err != nil {
			return
		}
		here := outcome{line, w.parse(line.words, w.hook)}
		condition := here.Flows
		here.inherit(from)
		if here.loopback {
			w.onLoopback(here)
		}
		var matched []importer.Flows
		for _, f := range flows {
			if f = f.Intersect(condition); !f.IsEmpty() {
				matched = append(matched, f)
			}
		}
		if matched == nil || here.target == "" || len(here.states) == 0 {
			continue
		}
		if _, isChain := w.chains[chainName{w.table, here.target}]; isChain {
			if len(line.words) == 2 {
				here.rule = from.rule // It only joins two chains.
			}
			w.budget -= callCost
			w.chain(here.target, matched, here, depth+1)
		} else if here.target != "RETURN" {
			for _, here.Flows = range matched {
				w.outcomes = append(w.outcomes, here)
			}
		}
		if (here.target == "RETURN" || here.leaves) && slices.Contains(here.states, "NEW") {
			flows = w.without(flows, condition, here)
		}
	}
}

// onLoopback reports a rule that does anything to the machine's traffic to itself, all of which Sluice passes.
func (w *walker) onLoopback(o outcome) {
	switch {
	case o.target == "ACCEPT":
		w.loopbackPasses = w.loopbackPasses || len(o.words) == len([]string{"-i", "lo", "-j", "ACCEPT"})
	case w.loopbackPasses || o.target == "RETURN" || w.hook == "FORWARD" || w.hook == "PREROUTING":
	case w.table == "nat":
		w.Report(o.Pos, importer.Permission, "%v", importer.ErrLoopback)
	default:
		w.Report(o.Pos, importer.Denial, "%v", importer.ErrLoopback)
	}
}

func (o *outcome) inherit(from outcome) {
	o.flaw, o.doubt = cmp.Or(from.flaw, o.flaw), cmp.Or(from.doubt, o.doubt)
	o.states = slices.DeleteFunc(slices.Clone(o.states), func(s string) bool { return !slices.Contains(from.states, s) })
	for option, value := range from.options {
		o.options[option] = cmp.Or(o.options[option], value)
	}
	// A rule that takes whatever reaches it says less than the one that sent flows to it.
	if from.Line > 0 && (o.Line == 0 || from.entry != nil || len(o.words) <= 2) {
		o.rule = from.rule
	}
}

// without returns the flows that stay in a chain after a rule that returns from it.
func (w *walker) without(flows []importer.Flows, returned importer.Flows, at outcome) (rest []importer.Flows) {
	err := at.flaw
	if at.options["--limit"]+at.options["--update"]+at.options["--hl-eq"]+at.options["--rt-type"] != "" {
		err = errors.New("only some of the flows that match return from the chain, and a policy cannot tell which; write rules that accept or refuse")
	}
	for _, f := range flows {
		rest = append(rest, f.Minus(returned)...)
	}
	if len(rest) > importer.MaxPieces {
		err = importer.ErrSplintered
	}
	if err != nil {
		w.Report(at.Pos, importer.Denial, "%v", err)
		return flows
	}
	return rest
}

// reportUnreached reports the chains that only another program, such as Docker, can send packets to.
func (r *ruleset) reportUnreached() {
	named := map[chainName]bool{}
	for name, rules := range r.chains {
		for _, line := range rules {
			for _, word := range line.words {
				named[chainName{name.table, word}] = true
			}
		}
	}
	for name, rules := range r.chains {
		builtIn := slices.Contains(hooks[:], name.name) || name.table == "nat" && strings.HasSuffix(name.name, "ROUTING")
		if !builtIn && !named[name] && len(rules) > 0 && !ownChain.MatchString(name.name) {
			r.Report(rules[0].Pos, importer.Denial, "nothing in these files leads to the chain %s, so it is left out; write what it is meant to refuse as rules", name.name)
		}
	}
}

// ownChain matches those of ufw's chains that are there whether or not a rule uses them.
var ownChain = regexp.MustCompile(`^ufw6?-(logging-|skip-to-policy-|user-l|not-local)`)
