package ufw

import (
	"cmp"
	"errors"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

func (r *ruleset) table(policies [len(hooks)]importer.Rule) (*importer.Table, error) {
	all := r.family.Part(addrset.All)
	remote, own := importer.On(packet.AnyInterface, all), importer.On(importer.Own, all)
	t := &importer.Table{Family: r.family}
	for i, flows := range [...]importer.Flows{importer.Between(remote, own), importer.Between(own, remote), importer.Between(remote, remote)} {
		outcomes, err := r.walk("filter", hooks[i], flows)
		if err != nil {
			return nil, err
		}
		f := &filter{ruleset: r, policy: policies[i], unlogged: map[importer.Pos]bool{}}
		f.policy.Flows = flows
		for _, o := range outcomes {
			f.add(o)
		}
		t.Rules = append(t.Rules, f.finish()...)
		t.Policies = append(t.Policies, f.policy)
	}
	r.reportUnreached()
	r.ReportSpills(t, func(rule importer.Rule) bool { return !rule.Limit.PerSource })
	var err error
	t.NAT, err = r.translations(importer.Between(remote, importer.Everywhere(all)), importer.Between(importer.Everywhere(all), remote))
	return t, err
}

// filter turns the outcomes of one hook into rules.
type filter struct {
	*ruleset
	policy importer.Rule
	rules  []verdict
	// repliesPass says that a rule for established connections has come by.
	repliesPass bool
	// logged and window are outcomes that belong to the next verdict: a line for the log, and the refusal of sources that try too often.
	logged, window *outcome
	// unlogged are the operator's own lines for the log that no verdict has taken.
	unlogged map[importer.Pos]bool
}

type verdict struct {
	importer.Rule
	from outcome
}

func (f *filter) add(o outcome) {
	verb, decides := verdicts[o.target]
	established := slices.Contains(o.states, "ESTABLISHED")
	switch {
	case o.target == "LOG" || o.target == "NFLOG":
		if slices.Contains(o.states, "NEW") && o.options["--update"] == "" {
			f.logged = &o
		}
		if !strings.HasPrefix(filepath.Base(o.File), "user") {
			f.unlogged[o.Pos] = true
		}
		return
	case !decides:
		o.flaw = importer.Unsupported("do what the target "+strconv.Quote(o.target)+" does", "write a rule that accepts or refuses")
	case o.options["--rt-type"] == "0" && verb != packet.Accept:
		f.Report(importer.Pos{File: o.File}, importer.Note, "Sluice does not look for routing headers of type 0; the kernel discards those that are addressed to it")
		return
	case verb == packet.Accept && opensNothing(o.Flows):
		return
	case established && verb != packet.Accept && !f.repliesPass && o.Line > 0 && o.flaw == nil && o.options["--syn"] == "":
		f.Report(o.Pos, importer.Denial, "the rule refuses only new connections, as %v", importer.ErrEstablished)
	}
	if f.repliesPass = f.repliesPass || established && verb == packet.Accept && o.Covers(f.policy.Flows); decides && !slices.Contains(o.states, "NEW") {
		if verb == packet.Accept && slices.Contains(o.states, "INVALID") {
			f.Report(o.Pos, importer.Permission, "Sluice drops invalid packets; remove the rule")
		}
		return
	}
	if o.options["--hl-eq"]+o.options["--rt-type"] != "" {
		o.flaw = cmp.Or(o.flaw, importer.Unsupported("match by hop limit or routing header", "write a rule that does without"))
	}
	if o.options["--update"] != "" && verb != packet.Accept && o.flaw == nil {
		f.dropWindow()
		f.window = &o
		return
	}

	v := verdict{importer.Rule{Origin: o.Origin, Flows: o.Flows, Action: verb}, o}
	if v.Comment = o.options["--comment"]; o.entry != nil {
		v.Comment, v.ServiceName = o.entry.comment, o.entry.profile
	}
	if v.Log = f.logged != nil && f.logged.Covers(o.Flows) && o.Covers(f.logged.Flows); v.Log {
		delete(f.unlogged, f.logged.Pos)
	}
	v.from.flaw = cmp.Or(o.flaw, f.limit(&v))
	if o.entry != nil || v.Log && o.Line > 0 {
		f.logged = nil
	}
	if last := len(f.rules) - 1; last < 0 || !f.rules[last].goesWith(v) || !f.rules[last].Absorb(v.Flows) {
		f.rules = append(f.rules, v)
	}
}

// goesWith reports whether two verdicts were one to their author.
func (v verdict) goesWith(next verdict) bool {
	a, b := v.from.entry, next.from.entry
	return a != nil && b != nil && (a == b || *a == *b && a.profile != "") && v.from.flaw == nil && next.from.flaw == nil &&
		v.Action == next.Action && v.Log == next.Log && reflect.DeepEqual(v.Limit, next.Limit)
}

// limit gives a verdict its own rate, or that of the refusal before it.
func (f *filter) limit(v *verdict) (err error) {
	options := v.from.options
	if w := f.window; w != nil && v.Action == packet.Accept && w.Covers(v.Flows) && v.Covers(w.Flows) && options["--limit"] == "" {
		hits, _ := strconv.Atoi(w.options["--hitcount"]) // Window refuses what is no number.
		seconds, _ := strconv.Atoi(w.options["--seconds"])
		var difference string
		if v.Limit, difference, err = importer.Window(hits-1, seconds); err == nil {
			f.Report(v.Pos, importer.Wider, "%s", difference)
		}
		f.window = nil
		return err
	}
	f.dropWindow()
	switch {
	case options["--update"] != "":
		return errRecent
	case options["--limit"] == "":
		return nil
	case v.Action != packet.Accept:
		return importer.Unsupported("limit anything but an accept", "remove the limit")
	}
	v.Limit, err = importer.ParseRate(options["--limit"], options["--limit-burst"])
	return err
}

var errRecent = errors.New(`a list of recent sources is imported only as in "ufw limit"; write a rule with a limit`)

func (f *filter) dropWindow() {
	if f.window != nil {
		f.Report(f.window.Pos, importer.Denial, "%v", errRecent)
		f.window = nil
	}
}

// finish returns the rules, less those at the end that ufw has only to keep noise out of its log.
func (f *filter) finish() (rules []importer.Rule) {
	f.dropWindow()
	if f.policy.Log = f.logged != nil && f.logged.Covers(f.policy.Flows); f.policy.Log {
		delete(f.unlogged, f.logged.Pos)
	}
	for at := range f.unlogged {
		f.Report(at, importer.Feature, "%v", importer.ErrLogOnly)
	}
	for len(f.rules) > 0 {
		last := f.rules[len(f.rules)-1]
		if last.from.entry != nil || last.Action != f.policy.Action || last.Limit != nil || last.Log && last.Line > 0 {
			break
		}
		f.rules = f.rules[:len(f.rules)-1]
	}
	for _, v := range f.rules {
		if v.from.flaw != nil {
			v.Rule = importer.Rule{Origin: f.Omit(v.Origin, v.from.text, importer.EffectOf(v.Action), v.from.flaw)}
		} else if v.from.doubt != nil {
			f.Report(v.Pos, importer.EffectOf(v.Action), "%v", v.from.doubt)
		}
		rules = append(rules, v.Rule)
	}
	return rules
}
