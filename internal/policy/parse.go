package policy

import (
	"maps"
	"regexp"
	"slices"
	"strings"
)

// parser builds a Policy section by section, in an order in which names are defined before they are used.
type parser struct {
	*Policy
	reader
	// composed has the ports of each Compose file.
	composed map[string]node
	// broken are the modules whose mappings could not all be read.
	broken map[*Module]bool
	// deviceGroups has the members of the groups that name devices, which are defined later.
	deviceGroups map[*Group]node
}

// Parse merges the files in the order given. Its error is a Problems that lists everything wrong.
func Parse(files []File) (*Policy, error) { return ParseWith(files, Stored{}) }

// ParseWith is Parse for a revision that has stored settings.
func ParseWith(files []File, stored Stored) (*Policy, error) {
	p := &parser{composed: map[string]node{}, broken: map[*Module]bool{}, deviceGroups: map[*Group]node{}, Policy: &Policy{
		Zones: map[string]*Zone{}, Groups: map[string]*Group{}, Services: map[string]*Service{},
		Fabrics: map[string]*Fabric{}, Modules: map[string]*Module{}, Devices: map[string]*Device{},
	}}
	sections := []struct {
		key  string
		read func([]node)
	}{
		{"zones", p.readZones}, {"groups", p.readGroups}, {"services", p.readServices}, {"fabrics", p.readFabrics},
		{composeSection, p.readComposed}, {"modules", p.readModules},
		{"devices", p.readDevices}, {"management", p.readManagement}, {"rules", p.readRules},
		{"policies", p.readPolicies}, {"nat", p.readNAT}, {"tests", p.readTests},
	}
	var keys []string
	for _, s := range sections {
		keys = append(keys, s.key)
	}

	docs, readable := p.documents(files, keys)
	if !readable {
		// Names from the broken file would show up as unknown everywhere else.
		return nil, p.problems.Sorted()
	}
	for _, s := range sections {
		var parts []node
		for _, doc := range docs {
			parts = append(parts, doc.get(s.key))
		}
		s.read(parts)
	}
	if p.settle(stored); len(p.problems) > 0 {
		return nil, p.problems.Sorted()
	}
	p.deriveOpenings()
	return p.Policy, nil
}

func (p *parser) documents(files []File, keys []string) (docs []*object, readable bool) {
	readable = true
	empty := true
	if problem := tooMany(files); problem != nil {
		p.problems = append(p.problems, *problem)
		return nil, false
	}
	for _, f := range files {
		roots, problem := f.documents()
		if problem != nil {
			p.problems, readable = append(p.problems, *problem), false
		}
		for _, root := range roots {
			doc := node{root, f.Name, &p.reader}.object("the policy")
			empty = empty && len(doc.fields) == 0 && !doc.faulty
			docs = append(docs, doc.only(keys...))
		}
	}
	if empty && readable {
		pos := Pos{"policy", 1, 1}
		if len(files) > 0 {
			pos.File = files[0].Name
		}
		p.problems = append(p.problems, Problem{pos, "the policy is empty", "define at least zones and devices"})
	}
	return docs, readable
}

// Names reach rulesets and file names, so they are kept to characters that mean nothing there.
var (
	plainName  = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$`)
	dottedName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,252}$`)
)

// definitions returns the entries of a section of names, from all files, without duplicates.
func definitions(kind string, valid *regexp.Regexp, parts []node) (out []entry) {
	seen := map[string]node{}
	for _, part := range parts {
		for _, e := range part.entries() {
			if first, ok := seen[e.name]; ok {
				e.key.fail("%s %q is already defined at %s; rename or remove one of the two", kind, e.name, first.pos())
				continue
			}
			if kind == "device" && strings.Count(e.name, "*") > 1 {
				e.key.fail("the template %q has more than one *; keep one", e.name)
			} else if !valid.MatchString(e.name) && (kind != "device" || !IsTemplateName(e.name)) {
				allowed := "63 letters, digits"
				if valid == dottedName {
					allowed = "253 letters, digits, dots"
				}
				e.key.fail("%q cannot name a %s; use up to %s, hyphens and underscores, starting with a letter or digit", e.name, kind, allowed)
			}
			seen[e.name] = e.key
			out = append(out, e)
		}
	}
	return out
}

func (e entry) named() Named { return Named{Name: e.name, Pos: e.key.pos()} }

// listed returns the entries of a section that is a list, from all files.
func listed(what string, parts []node) (out []*object) {
	for _, part := range parts {
		for _, item := range part.items() {
			if item != part || !item.isNull() {
				out = append(out, item.object(what))
			}
		}
	}
	return out
}

func (n *Named) markUsed() { n.Used = true }

// lookUp finds a definition and marks it as used. Extra names are only offered as suggestions.
func lookUp[T interface{ markUsed() }](kind string, section map[string]T, name string, extra ...string) (T, error) {
	found, ok := section[name]
	if !ok {
		return found, Unknown(kind, name, slices.AppendSeq(extra, maps.Keys(section)))
	}
	found.markUsed()
	return found, nil
}
