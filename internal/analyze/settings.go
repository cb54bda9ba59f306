package analyze

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/policy"
)

// Succeed is the gate for a policy that is to follow a revision, which may be nil. The stored settings
// carry over, less those that the text now sets itself. One that the text makes unusable, or that makes
// a test fail, degrades its module and refuses nothing. Its error is a policy.Problems.
func Succeed(current *Revision, files []policy.File, server []netip.AddrPort) (*Revision, error) {
	if current == nil || len(current.Policy.Stored) == 0 {
		return Check(files, server)
	}
	// A text that only parses along with the settings cannot set any of their keys.
	settings := current.Settings()
	if p, err := policy.Parse(files); err == nil {
		settings = slices.DeleteFunc(settings, func(s policy.Setting) bool { return inText(p, s.SettingKey) != nil })
	}
	return Revise(current, files, settings, server)
}

// inText returns the setting that the policy's own text has for a key, or nil.
func inText(p *policy.Policy, key policy.SettingKey) *policy.Setting {
	if w, err := p.Workload(key.Device, key.Module); err == nil {
		if i := slices.IndexFunc(w.Settings, func(s *policy.Setting) bool { return s.Pos != nil && s.SettingKey == key }); i >= 0 {
			return w.Settings[i]
		}
	}
	return nil
}

// Settings returns a copy of the stored settings.
func (r *Revision) Settings() []policy.Setting {
	settings := make([]policy.Setting, len(r.Policy.Stored))
	for i, s := range r.Policy.Stored {
		settings[i] = *s
	}
	return settings
}

// Revise is the gate for given files and settings. A degraded module is confined to what it has open in current.
func Revise(current *Revision, files []policy.File, settings []policy.Setting, server []netip.AddrPort) (*Revision, error) {
	var had []policy.Opened
	settings = slices.Clone(settings)
	for i := range settings {
		settings[i].Problem = "" // Each revision judges them afresh.
	}
	if current != nil {
		had = current.Policy.Opened(settings)
	}
	load := func(settings []policy.Setting) (*Revision, error) {
		return LoadWith(files, policy.Stored{Settings: settings, Had: had}, server)
	}
	r, err := load(settings)
	if err != nil {
		return nil, err
	}
	failures := r.runTests(nil)
	if failures == nil {
		return r, nil
	}

	// The failures may be the work of stored settings. Those are found by halving: few of many are to blame.
	failing := func(settings []policy.Setting, only policy.Problems) policy.Problems {
		trial, err := load(settings)
		if err != nil {
			return failures
		}
		return trial.runTests(only)
	}
	if len(settings) == 0 || failing(nil, failures) != nil {
		return nil, failures.Sorted()
	}
	var admitted []policy.Setting
	var admit func(some []policy.Setting)
	admit = func(some []policy.Setting) {
		switch failed := failing(slices.Concat(admitted, some), failures); {
		case failed == nil:
			admitted = append(admitted, some...)
		case len(some) == 1:
			some[0].Problem = fmt.Sprintf("with it, the test at %s fails, as %s", failed[0].Short(), failed[0].Message)
		default:
			admit(some[:len(some)/2])
			admit(some[len(some)/2:])
		}
	}
	admit(settings)
	if others := failing(admitted, nil); others != nil {
		return nil, others.Sorted()
	}
	return load(settings)
}

// Assignment is "reference=value" as an operator typed it.
type Assignment struct {
	Reference string   `json:"reference" example:"2222"`
	Values    []string `json:"values,omitempty" doc:"The new port, or the sources"`
}

// Set returns the revision with some settings made. Unlike a later revision, it refuses what cannot be used.
func (r *Revision) Set(w *policy.Workload, kind policy.SettingKind, assignments []Assignment) (*Revision, error) {
	settings, typed := r.Settings(), map[policy.SettingKey]Assignment{}
	for _, a := range assignments {
		made, err := w.Assign(kind, a.Reference, a.Values)
		if err == nil && kind == policy.Expose {
			err = r.Policy.CheckSources(made[0].Sources)
		}
		for _, s := range made {
			if _, twice := typed[s.SettingKey]; twice && err == nil {
				err = fmt.Errorf("%s is set twice; keep one of the two", s.Mapping)
			}
			typed[s.SettingKey] = a
		}
		if err != nil {
			return nil, policy.Refuse(w, kind, a.Reference, a.Values, err)
		}
		for _, s := range made {
			// One that stays as it is keeps its place in the order, so that repeating a command changes nothing.
			if i := slices.IndexFunc(settings, func(old policy.Setting) bool { return old.SettingKey == s.SettingKey }); i < 0 {
				settings = append(settings, s)
			} else if settings[i].Value() != s.Value() {
				settings = append(slices.Delete(settings, i, i+1), s)
			}
		}
	}
	next, err := Revise(r, r.Files, settings, r.Server)
	if err != nil {
		return nil, err
	}
	for _, s := range next.Policy.Stored {
		if a, ok := typed[s.SettingKey]; ok && s.Unusable() {
			return nil, policy.Refuse(w, kind, a.Reference, a.Values, fmt.Errorf("%s; choose another value", s.Problem))
		}
	}
	return next, r.noneBroken(next)
}

// Unset returns the revision without some stored settings of a module on a device: all of them, all of
// one kind, or those that references name. It also serves where the policy no longer has the module.
func (r *Revision) Unset(device, name string, kind policy.SettingKind, references []string) (*Revision, error) {
	about := func(s policy.Setting) bool {
		return s.Device == device && s.Module == name && (kind == "" || s.Kind == kind)
	}
	settings := r.Settings()
	mine := slices.DeleteFunc(slices.Clone(settings), func(s policy.Setting) bool { return !about(s) })
	gone, err := r.Policy.Select(device, name, mine, references)
	if err != nil {
		return nil, err
	}
	next, err := Revise(r, r.Files, slices.DeleteFunc(settings, func(s policy.Setting) bool { return about(s) && slices.Contains(gone, s.Mapping) }), r.Server)
	if err != nil {
		return nil, err
	}
	return next, r.noneBroken(next)
}

// noneBroken refuses a change of settings that would make another one unusable.
func (r *Revision) noneBroken(next *Revision) error {
	for _, s := range next.Policy.Stored {
		if s.Unusable() && slices.ContainsFunc(r.Policy.Stored, func(old *policy.Setting) bool { return old.SettingKey == s.SettingKey && !old.Unusable() }) {
			return fmt.Errorf("this would make %s unusable: %s; change that one first", s, s.Problem)
		}
	}
	return nil
}

// Degradation is a stored setting that cannot be used.
type Degradation struct {
	policy.Setting
	// Mend is a command that removes it.
	Mend string `json:"mend"`
}

// Degradations returns those of the settings that are unusable.
func Degradations(settings []*policy.Setting) (out []Degradation) {
	for _, s := range settings {
		if s.Unusable() {
			out = append(out, Degradation{*s, s.Unset()})
		}
	}
	return out
}

// Same reports whether two revisions have the same text and settings.
func (r *Revision) Same(o *Revision) bool {
	return slices.EqualFunc(r.Files, o.Files, func(a, b policy.File) bool { return a.Text == b.Text }) &&
		slices.EqualFunc(r.Policy.Stored, o.Policy.Stored, func(a, b *policy.Setting) bool { return a.String() == b.String() && a.Problem == b.Problem })
}
