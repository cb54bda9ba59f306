package policy

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sluice/internal/module"
)

// composeSection holds, by the name of a Compose file, the ports of each of its services. The rest of
// such a file often has passwords, and so never leaves the operator's machine.
const composeSection = "compose_ports"

// readComposed takes the last entry for each file, since an exported policy has older ones.
func (p *parser) readComposed(parts []node) {
	for _, part := range parts {
		for _, e := range part.entries() {
			p.composed[e.name] = e.value
		}
	}
}

// HasComposePorts reports whether a file has the ports of Compose files, as Join leaves them in an exported policy.
func HasComposePorts(f File) bool { return strings.Contains(f.Text, "\n"+composeSection+":\n") }

// AttachCompose returns a policy's files, followed by the ports of the Compose files that its modules name.
//
// read finds a file by the path that another gives. If it finds none and the policy has that file's
// ports already, as an exported one does, those stand. Its error is a Problems.
func AttachCompose(files []File, read func(namedIn File, path string) (File, error)) ([]File, error) {
	p, named := &parser{composed: map[string]node{}}, map[string]node{}
	owner := map[string]File{}
	for _, f := range files {
		if !strings.Contains(f.Text, "compose") || tooMany([]File{f}) != nil {
			continue
		}
		roots, _ := f.documents() // Parse reports what is wrong with the policy itself.
		for _, root := range roots {
			doc := node{root, f.Name, &p.reader}.object("")
			p.readComposed([]node{doc.get(composeSection)})
			for _, m := range doc.get("modules").entries() {
				n := m.value.object("").get("compose")
				if path, ok := n.text(); ok {
					named[path], owner[path] = n, f
				}
			}
		}
	}

	var r reader
	var fresh strings.Builder
	for _, path := range slices.Sorted(maps.Keys(named)) {
		f, err := read(owner[path], path)
		if problems, ok := errors.AsType[Problems](err); ok {
			r.problems = append(r.problems, problems...)
			continue
		} else if err != nil {
			if !p.composed[path].present() {
				r.problems = append(r.problems, Problem{named[path].pos(), cause(err), "name a Compose file by its path from this one"})
			}
			continue
		}
		files = slices.DeleteFunc(slices.Clone(files), func(other File) bool { return other.Name == f.Name })
		var known Module
		known.publish(p.composed[path], func(c entry) node { return c.value })
		if containers := r.readCompose(f); fmt.Sprint(containers) != fmt.Sprint(known.Containers) {
			fmt.Fprintf(&fresh, "  %s:\n", quote(path))
			for _, c := range containers {
				fmt.Fprintf(&fresh, "    %s: %s\n", quote(c.Name), quote(module.Words(c.Publish)))
			}
		}
	}
	if len(r.problems) > 0 {
		return nil, r.problems.Sorted()
	}
	if fresh.Len() > 0 {
		files = append(slices.Clip(files), File{"(Compose files)", composeSection + ":\n" + fresh.String()})
	}
	return files, nil
}

// quote writes text so that YAML reads it back as it is.
func quote[T string | []string](v T) string {
	data, _ := json.Marshal(v) // Strings always marshal.
	return string(data)
}

// readCompose returns the services of a Compose file that publish ports.
func (r *reader) readCompose(f File) (containers []module.Container) {
	roots, problem := f.documents()
	if problem == nil && len(roots) != 1 {
		problem = &Problem{Pos{f.Name, 1, 1}, fmt.Sprintf("this Compose file has %d documents", len(roots)), `give it one, as "docker compose config" prints`}
	}
	if problem != nil {
		r.problems = append(r.problems, *problem)
		return nil
	}
	r.composing = true
	before, sockets := len(r.problems), module.Sockets[string]{}
	doc := node{roots[0], f.Name, r}.object("this Compose file")
	const flatten = `name the file that "docker compose config" prints, or list the ports under containers`
	doc.refuse("include", flatten)
	for _, def := range definitions("service", dottedName, []node{doc.need("services", "{app: {ports: [\"8080:80\"]}}")}) {
		service, c := def.value.object("service "+def.name), module.Container{Name: def.name}
		service.refuse("extends", flatten)
		for _, item := range service.get("ports").items() {
			for _, m := range readComposePort(item) {
				if earlier, taken := sockets.Take(m, c.Name); !taken {
					c.Publish = append(c.Publish, m)
				} else if earlier.Mapping != m || earlier.Owner != c.Name { // Compose ignores a repeat.
					item.fail("%s needs the same port of the machine as %s of service %s; give one of them another", m, earlier.Mapping, earlier.Owner)
					break
				}
			}
		}
		if mode := service.get("network_mode"); mode.present() && mode.Value == "host" && c.Publish != nil {
			mode.fail("service %s is on the machine's own network, where its ports are not mapped; describe it as a daemon, with listens alone", c.Name)
		} else if c.Publish != nil {
			containers = append(containers, c)
		}
	}
	if containers == nil && len(r.problems) == before {
		doc.fail("no service of this Compose file publishes a port; add ports to one, or remove the module")
	}
	return containers
}

// readComposePort reads an entry of ports, in the short form or the long one.
func readComposePort(n node) []module.Mapping {
	if !n.isMapping() {
		return value(n, module.ParseComposed)
	}
	before := len(n.r.problems)
	o := n.object("this port")
	o.fields = slices.DeleteFunc(o.fields, func(f entry) bool { return strings.HasPrefix(f.name, "x-") })
	o.only("target", "published", "host_ip", "protocol", "mode", "name", "app_protocol")
	spec := value(o.get("published"), asText) + ":" + value(o.need("target", "80"), asText)
	if address := strings.Trim(value(o.get("host_ip"), asText), "[]"); address != "" {
		spec = "[" + address + "]:" + spec
	}
	if proto := value(o.get("protocol"), asText); proto != "" {
		spec += "/" + proto
	}
	mappings, err := module.ParseComposed(strings.TrimPrefix(spec, ":"))
	if err != nil && len(n.r.problems) == before {
		n.fail("%v", err)
	}
	return mappings
}
