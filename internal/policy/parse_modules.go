package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"sluice/internal/module"
)

// modulesSection is the section of the origins of openings, and of the drops behind them.
const modulesSection = "modules"

func (p *parser) readModules(parts []node) {
	for _, def := range definitions("module", plainName, parts) {
		m := &Module{Named: def.named(), listens: map[module.Mapping][]Grant{}}
		p.Modules[m.Name] = m
		o := def.value.object("module "+m.Name).only("containers", "compose", "listens")
		before := len(p.problems)
		switch containers, compose := o.get("containers"), o.get("compose"); {
		case containers.present() && compose.present():
			compose.fail("module %s has both containers and compose; keep the one that says what it publishes", m.Name)
		case containers.present():
			m.publish(containers, func(c entry) node {
				return c.value.object("container "+c.name).only("publish").need("publish", `["8080:80"]`)
			})
		case compose.present():
			if path, ok := compose.text(); ok && !p.composed[path].present() {
				compose.fail("the ports of %s did not come with the policy; use the sluice command, which reads the file, or list them under containers", path)
			} else {
				m.publish(p.composed[path], func(c entry) node { return c.value })
			}
		default:
			o.need("listens", "[{port: 53/udp, source: all}]")
		}
		// References to a mapping that was refused would all look wrong too.
		if p.broken[m] = len(p.problems) > before || o.faulty; !p.broken[m] {
			p.readListens(m, o.get("listens"))
		}
	}
}

// publish reads a mapping from containers' names to their ports.
func (m *Module) publish(containers node, portsOf func(entry) node) {
	sockets := module.Sockets[string]{}
	defs := definitions("container", dottedName, []node{containers})
	if containers.present() && len(defs) == 0 {
		containers.fail("module %s has no container that publishes a port; add one, or describe a daemon with listens alone", m.Name)
	}
	for _, def := range defs {
		c := module.Container{Name: def.name}
		values(portsOf(def), func(text string) (bool, error) {
			mappings, err := module.ParsePublish(text)
			for _, mapping := range mappings {
				if earlier, taken := sockets.Take(mapping, c.Name); taken {
					return false, fmt.Errorf("%s needs the same port of the machine as %s of container %s; give one of them another", mapping, earlier.Mapping, earlier.Owner)
				}
				c.Publish = append(c.Publish, mapping)
			}
			return true, err
		})
		m.Containers, m.Mappings = append(m.Containers, c), append(m.Mappings, c.Publish...)
	}
}

func (p *parser) readListens(m *Module, list node) {
	for _, o := range listed("this entry of listens", []node{list}) {
		o.only("port", "source", "why")
		grant := Grant{Origin: &Origin{Pos: o.pos(), Section: modulesSection, Comment: remark(o.get("why")), What: "the opening of module " + m.Name}}
		if source := o.need("source", "staff"); !isNobody(source) {
			grant.Sources = values(source, func(text string) (Selector, error) { return p.client(text, source.pos()) })
		}
		values(o.need("port", "443"), func(reference string) (bool, error) {
			if len(m.Containers) == 0 {
				if err := m.listenAsDaemon(reference); err != nil {
					return false, err
				}
			}
			mappings, err := m.Mappings.Resolve(reference)
			for _, mapping := range mappings {
				if grant.Sources != nil && mapping.Address.IsLoopback() {
					return false, errLoopback(mapping)
				}
				m.listens[mapping] = append(m.listens[mapping], grant)
			}
			return true, err
		})
	}
}

func errLoopback(m module.Mapping) error {
	return fmt.Errorf("%s is bound to loopback, where no other machine can reach it; publish it without the address, or open it to nobody", m)
}

func isNobody(n node) bool {
	items := n.items()
	return len(items) == 1 && strings.EqualFold(strings.TrimSpace(items[0].Value), Nobody)
}

func (m *Module) listenAsDaemon(reference string) error {
	mappings, err := module.ParsePublish(reference)
	if err != nil || strings.Contains(reference, ":") {
		return fmt.Errorf("%q is not a port of a daemon; write one like 53, 53/udp or 6000-6010, or give the module containers", reference)
	}
	for _, mapping := range mappings {
		if m.listens[mapping] == nil {
			m.Mappings = append(m.Mappings, mapping)
		}
	}
	return nil
}

// client reads a selector for who may reach a module.
func (p *parser) client(text string, at Pos) (Selector, error) {
	if strings.EqualFold(text, Nobody) {
		return Selector{}, fmt.Errorf("%s cannot stand beside other sources; write it alone", Nobody)
	}
	s, err := p.selector(text, at)
	if err == nil && s.Zone == FW {
		err = errors.New("a machine always reaches its own ports, and fw would stand for every device on the way; name a zone")
	}
	return s, err
}

// readWorkloads reads a device's modules: their names, or a mapping from them to settings.
func (p *parser) readWorkloads(d *Device, n node) {
	var named []entry
	if n.present() && n.isMapping() {
		named = n.entries()
	} else {
		for _, item := range n.items() {
			if name, ok := item.text(); ok {
				named = append(named, entry{name: name, key: item})
			}
		}
	}
	for _, e := range named {
		m := value(e.key, func(name string) (*Module, error) { return lookUp("module", p.Modules, name) })
		if m == nil || p.broken[m] {
			continue
		}
		if d.Workloads[m.Name] != nil {
			e.key.fail("%s already runs module %s; name it once", d.Name, m.Name)
			continue
		}
		w := &Workload{Module: m, Device: d, At: e.key.pos()}
		d.Workloads[m.Name] = w
		o := e.value.object("module "+m.Name+" of "+d.Name).only(string(Ports), string(Expose))
		for _, kind := range []SettingKind{Ports, Expose} {
			for _, assignment := range o.get(string(kind)).entries() {
				p.readSetting(w, kind, assignment)
			}
		}
	}
}

func (p *parser) readSetting(w *Workload, kind SettingKind, e entry) {
	before := len(p.problems)
	typed := values(e.value, asText)
	if len(p.problems) > before {
		return
	}
	settings, err := w.Assign(kind, e.name, typed)
	for _, s := range settings {
		if i := slices.IndexFunc(w.Settings, func(other *Setting) bool { return other.SettingKey == s.SettingKey }); i >= 0 {
			err = fmt.Errorf("%s is already set at %s; keep one of the two", s.Mapping, w.Settings[i].Pos)
		} else if _, err = p.exposed(&s, e.key.pos()); err == nil {
			s.Pos = new(e.key.pos())
			w.Settings = append(w.Settings, &s)
		}
		if err != nil {
			break
		}
	}
	if err != nil {
		e.key.fail("%v", Refuse(w, kind, e.name, typed, err))
	}
}

// Refuse returns the error for a setting as it was typed.
func Refuse(w *Workload, kind SettingKind, reference string, values []string, cause error) error {
	return fmt.Errorf("the setting %s %s=%s of module %s on %s is refused: %w", kind, reference, strings.Join(values, ","), w.Name, w.Device.Name, cause)
}

// CheckSources says what is wrong with the sources of a setting that is about to be made.
func (p *Policy) CheckSources(sources []string) error {
	// Reading a selector marks what it names and may add a group, so it gets copies.
	scratch := &parser{Policy: &Policy{Zones: copies(p.Zones), Groups: copies(p.Groups)}}
	_, err := scratch.exposed(&Setting{Sources: sources}, Pos{})
	return err
}

func copies[T any](section map[string]*T) map[string]*T {
	out := make(map[string]*T, len(section))
	for name, v := range section {
		out[name] = new(*v)
	}
	return out
}

// exposed returns the sources of a setting that still mean something, and what is wrong with the first that does not.
func (p *parser) exposed(s *Setting, at Pos) (sources []Selector, err error) {
	if len(s.Sources) > 0 && s.Mapping.Address.IsLoopback() {
		return nil, errLoopback(s.Mapping)
	}
	for _, text := range s.Sources {
		if selector, wrong := p.client(text, at); wrong == nil {
			sources = append(sources, selector)
		} else if err == nil {
			err = wrong
		}
	}
	return sources, err
}
