package terraform

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/policy"
)

const (
	// fileName is the name of Terraform's file in a revision. No file on disk that "apply" finds in a directory has it.
	fileName = "terraform-api"
	// header is its first line, by which it is known again inside an export.
	header = "# Written by the Terraform API. Change these objects through Terraform."
)

// fault is a reason to refuse a set of objects.
type fault struct {
	// text has the form "cause; remedy".
	text string
	// at is the object that has the fault, and others are those that a write could change to mend it.
	at     key
	others []key
	// final says that no other write can mend it.
	final bool
}

// translation turns objects into policy text. Where an object has a fault the text is not to be used.
type translation struct {
	objects objects
	order   []key
	// alone is set while one object is judged without the rest. Its parts then go through the policy's parser one by one.
	alone bool

	// at is the object being read, and unsure says that it names a variable that is not there.
	at     key
	unsure bool
	faults []fault

	sections map[string][]line
	net      network
}

// line is one line of a section, and the object that it came from.
type line struct {
	text string
	from key
}

// translated is the result of a translation.
type translated struct {
	file policy.File
	// origins has the object of each line.
	origins map[int]key
}

func translate(all objects, alone bool) (translated, []fault) {
	t := &translation{objects: all, order: all.keys(), alone: alone, sections: map[string][]line{}}
	for v := range each[variable](t) {
		if !variableName.MatchString(v.Key) {
			t.invalid("key", "%q cannot name a variable; use letters, digits and underscores, and do not start with a digit", v.Key)
		}
	}
	t.readZones()
	t.readDevices()
	t.readHosts()
	t.writeNetwork()
	t.writeGroups()
	t.writeIPv6Zones()
	t.writeBlacklist()
	t.writeRules()
	t.writePolicies()
	t.writeNAT()

	lines, origins := []string{header}, map[int]key{}
	for _, section := range []string{"zones", "groups", "fabrics", "devices", "rules", "policies", "nat"} {
		if t.sections[section] != nil {
			lines = append(lines, section+":")
		}
		for _, l := range t.sections[section] {
			lines = append(lines, "  "+l.text+originMark+l.from.String())
			origins[len(lines)] = l.from
		}
	}
	if len(lines) == 1 {
		return translated{file: emptyFile}, t.faults
	}
	return translated{policy.File{Name: fileName, Text: strings.Join(lines, "\n") + "\n"}, origins}, t.faults
}

// noDevice is a label that no device has. The gate judges an entry with that scope, and warns that it is idle.
const noDevice = "terraform=idle"

// originMark starts the comment that names a line's object.
const originMark = " # "

// emptyFile is what no objects translate to. It has a section, since the gate refuses a policy without any.
var emptyFile = policy.File{Name: fileName, Text: header + "\nzones: {}\n"}

// each yields the objects of one shape in the order of their names or ids, and makes each the one being read.
func each[T any](t *translation) iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for _, k := range t.order {
			if value, ok := t.objects[k].value.(*T); ok {
				if t.at, t.unsure = k, false; !yield(value) {
					return
				}
			}
		}
	}
}

func (t *translation) has(k kind, name string) bool {
	_, ok := t.objects[key{Kind: k, Name: name}]
	return ok
}

// define adds to a section of names.
func (t *translation) define(section, name string, e entry) {
	t.sections[section] = append(t.sections[section], line{scalar(name) + ": " + e.String(), t.at})
}

// add adds to a section that is a list.
func (t *translation) add(section string, e entry) {
	t.sections[section] = append(t.sections[section], line{"- " + e.String(), t.at})
}

// invalid notes a fault that lies in one field of the object itself.
func (t *translation) invalid(field, format string, args ...any) {
	if !t.unsure {
		t.faults = append(t.faults, fault{at: t.at, text: field + ": " + fmt.Sprintf(format, args...), final: true})
	}
}

// conflict notes a fault that a write of another object may mend.
func (t *translation) conflict(others []key, format string, args ...any) {
	t.faults = append(t.faults, fault{at: t.at, others: others, text: fmt.Sprintf(format, args...)})
}

// needs reports whether an object is there, and notes it if not.
func (t *translation) needs(k kind, name string) bool {
	if !t.has(k, name) && name != "" {
		t.conflict([]key{{Kind: k, Name: name}}, "Terraform has no %s %q; create it, and refer to its resource so that it comes first", k, name)
	}
	return t.has(k, name)
}

// vet has the policy's parser judge a piece of the object, in a policy that is sound but for that piece.
func (t *translation) vet(field string, small entry) {
	if !t.alone {
		return
	}
	_, err := policy.Parse([]policy.File{{Name: fileName, Text: small.String()}})
	problems, _ := errors.AsType[policy.Problems](err)
	for _, p := range problems {
		t.invalid(field, "%s; %s", p.Message, p.Remedy)
	}
}

// vetName has the parser judge a name for a section.
func (t *translation) vetName(field, section, name string, definition entry) {
	if name != strings.TrimSpace(name) {
		t.invalid(field, "%q has a space at one end; remove it", name)
	}
	t.vet(field, entry{{section, entry{{name, definition}}}})
}

var (
	variableName = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	reference    = regexp.MustCompile(`\$(\{[A-Za-z_]\w*\}|[A-Za-z_]\w*)`)
)

// text returns a field with its variables replaced. A variable's own value is taken as it stands.
func (t *translation) text(sent string) string {
	if strings.Contains(sent, "$") {
		sent = reference.ReplaceAllStringFunc(sent, func(ref string) string {
			name := strings.Trim(ref, "${}")
			if name == "FW" && !t.has(varKind, name) {
				return policy.FW
			}
			if !t.needs(varKind, name) {
				t.unsure = true
				return ref
			}
			return t.objects[key{Kind: varKind, Name: name}].value.(*variable).Value
		})
	}
	return strings.TrimSpace(sent)
}

// required is text for a field that must not be empty.
func (t *translation) required(field, sent string) string {
	text := t.text(sent)
	if text == "" {
		t.invalid(field, "the value is empty; set one")
	}
	return text
}

// list returns a list's values. One element may hold several with commas between, as a variable often does.
func (t *translation) list(field string, sent []string) (values []string) {
	for _, element := range sent {
		for value := range strings.SplitSeq(t.text(element), ",") {
			if value = strings.TrimSpace(value); value == "" {
				t.invalid(field, "%q has an empty value; remove it", element)
			} else {
				values = append(values, value)
			}
		}
	}
	return values
}

// keyword reads one of some words, in any case. The first is assumed if it is none of them.
func (t *translation) keyword(field, sent string, choices ...string) string {
	word := strings.ToLower(t.required(field, sent))
	if slices.Contains(choices, word) {
		return word
	}
	if word != "" {
		t.invalid(field, "%q is not supported by Sluice; use one of %s", sent, strings.Join(choices, ", "))
	}
	return choices[0]
}

// parsed reads a value, and notes why it cannot.
func parsed[T any](t *translation, field, text string, parse func(string) (T, error)) (T, bool) {
	value, err := parse(text)
	if err != nil && text != "" {
		t.invalid(field, "%v", err)
	}
	return value, err == nil
}

// prioritised is an object of a kind that has a priority, once it has been read.
type prioritised[T any] struct {
	key      key
	priority int64
	value    T
}

// byPriority sorts objects that are in the order of their ids.
func byPriority[T any](list []prioritised[T]) {
	slices.SortStableFunc(list, func(a, b prioritised[T]) int { return cmp.Compare(a.priority, b.priority) })
}
