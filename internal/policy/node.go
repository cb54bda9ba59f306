package policy

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

// maxAliased bounds how many values aliases may add, so that a small file cannot stand for a huge one.
const maxAliased = 4_000_000

// reader collects the problems of one policy, so that they are all reported together.
type reader struct {
	problems Problems
	aliased  int
	// composing says that a Compose file is being read, where tags are for merging it with others.
	composing bool
}

// node is a value in the text. The zero node is an absent one: reading it yields zero values and no problems.
//
// Messages given to fail have the form "cause; remedy".
type node struct {
	*yaml.Node
	file string
	r    *reader
}

func (n node) present() bool { return n.Node != nil }

func (n node) pos() Pos { return Pos{n.file, n.Line, n.Column} }

func (n node) fail(format string, args ...any) {
	n.r.problems = append(n.r.problems, NewProblem(n.pos(), fmt.Sprintf(format, args...)))
}

// child follows an alias, if it is one.
func (n node) child(y *yaml.Node) node {
	c := node{y, n.file, n.r}
	if y.Kind == yaml.AliasNode {
		if n.r.aliased > maxAliased {
			return node{}
		}
		if n.r.aliased += weight(y.Alias); n.r.aliased > maxAliased {
			c.fail("aliases expand to more than %d values; use a group or a service for what is shared", maxAliased)
			return node{}
		}
		c.Node = y.Alias
	}
	if n.r.composing && c.Tag == "!override" {
		return c
	} else if n.r.composing && c.Tag == "!reset" {
		return node{}
	}
	if c.Style&yaml.TaggedStyle != 0 && !strings.HasPrefix(c.Tag, "!!") || c.Tag == "!" {
		c.fail("YAML reads %q as a tag, which a policy has no use for; to exclude something, use not_source or not_dest", c.Tag)
		return node{}
	}
	return c
}

func weight(y *yaml.Node) int {
	total := 1
	for _, c := range y.Content {
		total += weight(c)
	}
	return total
}

func (n node) isNull() bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

func (n node) isMapping() bool { return n.Kind == yaml.MappingNode }

// text returns a scalar as it was typed, whatever type YAML would give it.
func (n node) text() (string, bool) {
	switch {
	case !n.present():
	case n.Kind == yaml.SequenceNode:
		n.fail("a list is not allowed here; write one value")
	case n.Kind != yaml.ScalarNode:
		n.fail("a plain value belongs here, but the colon makes this a mapping; remove the space after the colon, or put the value in quotes")
	case strings.TrimSpace(n.Value) == "":
		n.fail("the value is empty; write one, or remove the key")
	default:
		return strings.TrimSpace(n.Value), true
	}
	return "", false
}

// items returns a list's values. A single value is a list of one.
func (n node) items() (items []node) {
	switch {
	case !n.present() || n.isNull() && n.Value == "":
		return nil
	case n.Kind != yaml.SequenceNode:
		return []node{n}
	}
	for _, y := range n.Content {
		if c := n.child(y); c.present() {
			items = append(items, c)
		}
	}
	return items
}

// value parses a scalar. It returns the zero value if the node is absent or wrong.
func value[T any](n node, parse func(string) (T, error)) (out T) {
	if text, ok := n.text(); ok {
		v, err := parse(text)
		if err != nil {
			n.fail("%v", err)
			return out
		}
		out = v
	}
	return out
}

// values parses a list that must not be empty if it is there: an empty match would read as "any".
func values[T any](n node, parse func(string) (T, error)) (out []T) {
	items := n.items()
	if n.present() && len(items) == 0 {
		n.fail("this list is empty; add a value, or remove the key")
	}
	for _, item := range items {
		before := len(n.r.problems)
		if v := value(item, parse); len(n.r.problems) == before {
			out = append(out, v)
		}
	}
	return out
}

type entry struct {
	name       string
	key, value node
}

// entries returns a mapping's entries in order, followed by those that it merges in with "<<".
func (n node) entries() []entry { return n.mergedEntries(0) }

func (n node) mergedEntries(depth int) (out []entry) {
	switch {
	case !n.present() || n.isNull():
		return nil
	case n.Kind != yaml.MappingNode:
		n.fail("keys and values belong here; write them as {key: value}, with a space after each colon")
		return nil
	case depth > 16:
		n.fail("this mapping merges itself; remove the << key")
		return nil
	}
	seen := map[string]node{}
	var merged []entry
	for i := 0; i < len(n.Content); i += 2 {
		key, val := n.child(n.Content[i]), n.child(n.Content[i+1])
		name, ok := key.text()
		switch first, repeated := seen[name]; {
		case !ok:
		case key.ShortTag() == "!!merge":
			for _, base := range val.items() {
				merged = append(merged, base.mergedEntries(depth+1)...)
			}
		case repeated:
			key.fail("%q is already set at %s; keep one of the two", name, first.pos())
		default:
			seen[name] = key
			out = append(out, entry{name, key, val})
		}
	}
	for _, e := range merged {
		if _, overridden := seen[e.name]; !overridden {
			seen[e.name] = e.key
			out = append(out, e)
		}
	}
	return out
}

// object is a mapping whose keys are known.
type object struct {
	node
	what   string
	fields []entry
	// faulty is set once a key was refused: a missing one is then most likely the same mistake.
	faulty bool
}

func (n node) object(what string) *object {
	o := &object{node: n, what: what, fields: n.entries()}
	o.faulty = !n.present() || n.Kind != yaml.MappingNode && !n.isNull()
	return o
}

// only refuses every key but the listed ones.
func (o *object) only(keys ...string) *object {
	for _, f := range o.fields {
		if slices.Contains(keys, f.name) {
			continue
		}
		o.faulty = true
		if o.Style&yaml.FlowStyle != 0 && f.value.present() && f.value.isNull() {
			f.key.fail("%q stands alone in %s; if it belongs to the value before the comma, put that value in [brackets] or quotes", f.name, o.what)
		} else {
			f.key.fail("%s has an %v", o.what, Unknown("key", f.name, keys))
		}
	}
	return o
}

// refuse names a key that Sluice knows of but cannot enforce.
func (o *object) refuse(key, remedy string) {
	o.fields = slices.DeleteFunc(o.fields, func(f entry) bool {
		if f.name == key {
			f.key.fail("%q is not supported; %s", key, remedy)
		}
		return f.name == key
	})
}

func (o *object) get(key string) node {
	for _, f := range o.fields {
		if f.name == key {
			return f.value
		}
	}
	return node{}
}

// need is get for a key that must be there. The example shows a value for it.
func (o *object) need(key, example string) node {
	n := o.get(key)
	if !o.faulty && !slices.ContainsFunc(o.fields, func(f entry) bool { return f.name == key }) {
		o.fail("%s has no %q; add it, like %s: %s", o.what, key, key, example)
	}
	return n
}

func asText(text string) (string, error) { return text, nil }

func asBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither true nor false; write one of the two", text)
}

// oneOf parses a keyword, in any case.
func oneOf[T ~string](kind string, choices ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		names := make([]string, len(choices))
		for i, choice := range choices {
			if names[i] = string(choice); strings.EqualFold(text, names[i]) {
				return choice, nil
			}
		}
		return "", Unknown(kind, text, names)
	}
}
