package workload

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/module"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// history is, for each module, the mappings that its containers may have. A container keeps a port
// until it is recreated, which may be long after the policy has forgotten that the port was its own.
// It is safe for concurrent use, and waits for nothing but the disk.
type history struct {
	path string

	mu sync.Mutex
	// byModule is nil until it has been read.
	byModule map[string][]module.Mapping
	version  int
	unsaved  error
}

const historyFormat = 1

func newHistory(dir string) *history { return &history{path: filepath.Join(dir, "mappings.json")} }

func (h *history) load() {
	if h.byModule != nil {
		return
	}
	if err := disk.Load(h.path, historyFormat, &h.byModule); err != nil && !errors.Is(err, fs.ErrNotExist) {
		h.byModule, h.unsaved = nil, err
	}
	if h.byModule == nil {
		h.byModule = map[string][]module.Mapping{}
	}
}

// edit changes the history, and stores it. If that fails, this process still goes by the change.
func (h *history) edit(change func(map[string][]module.Mapping)) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.load()
	next := maps.Clone(h.byModule)
	change(next)
	maps.DeleteFunc(next, func(_ string, mappings []module.Mapping) bool { return len(mappings) == 0 })
	switch {
	case !maps.EqualFunc(next, h.byModule, slices.Equal):
		h.byModule = next
		h.version++
	case h.unsaved == nil:
		return nil
	}
	if len(next) == 0 {
		h.unsaved = os.RemoveAll(h.path)
	} else {
		h.unsaved = disk.Save(h.path, historyFormat, next)
	}
	if h.unsaved != nil {
		return fmt.Errorf("a port that a container has yet to leave would be open after a restart: %w", h.unsaved)
	}
	return nil
}

// Closing returns what to put in the kernel for a program: with the ports closed that its modules'
// containers may have yet to leave. It starts no program, and may be called at boot.
func (k *Keeper) Closing(p *program.Program) *program.Program {
	h := k.history
	h.mu.Lock()
	defer h.mu.Unlock()
	h.load()
	var earlier []module.Mapping
	for _, m := range p.Workloads.Modules {
		earlier = append(earlier, h.byModule[m.Name]...)
	}
	return p.Closing(p.Vacated(earlier))
}

// ClosingVersion changes whenever the result of Closing may have.
func (k *Keeper) ClosingVersion() int {
	k.history.mu.Lock()
	defer k.history.mu.Unlock()
	return k.history.version
}

// use is who has a machine port, as far as a mapping is concerned.
type use int

const (
	unused use = iota
	byContainer
	byAnother
	// byUnknown is a program that cannot be named, and so may be a proxy.
	byUnknown
)

// ports is a survey, indexed by protocol and machine port.
type ports struct {
	published []api.Published
	listeners map[packet.Service][]api.Listener
}

func portsOf(s api.Survey) ports {
	p := ports{s.Published, map[packet.Service][]api.Listener{}}
	for _, l := range s.Listeners {
		service := packet.Service{Proto: l.Proto, Ports: packet.One(l.Port)}
		p.listeners[service] = append(p.listeners[service], l)
	}
	return p
}

// use passes over what is bound just as one of the successors is, which have the same port on fewer addresses.
func (p ports) use(m module.Mapping, successors []module.Mapping) use {
	u, bound := unused, module.Bound(m.Address)
	succeeded := func(a netip.Addr) bool {
		return slices.ContainsFunc(successors, func(s module.Mapping) bool { return s.Address == a && s.Collides(m) })
	}
	for _, one := range p.published {
		if one.Proto != m.Proto || !one.Ports.Contains(m.Machine) || !bound.Overlaps(module.Bound(one.Address)) || succeeded(one.Address) {
			continue
		}
		if one.To.Port() == m.Inner || one.To.Port() == 0 || one.Ports.First != one.Ports.Last {
			return byContainer
		}
		u = byAnother
	}
	if u != unused {
		return u
	}
	for _, l := range p.listeners[m.Service()] {
		switch {
		case l.Address.IsLoopback() || !l.Address.IsUnspecified() && !bound.Contains(l.Address) || succeeded(l.Address):
		case l.Proxy:
			return byContainer
		case l.Program == "":
			return byUnknown
		default:
			u = byAnother
		}
	}
	return u
}

// review forgets the earlier mappings that containers have left, and warns of those that they have not.
//
// That nothing uses a port does not show the former: the container may be restarting, or the machine
// booting. So it also takes another user of the port, the module on all of its new ports, or a hook's success.
func (k *Keeper) review(p *program.Program, survey api.Survey) {
	inUse := portsOf(survey)
	var lingering error
	err := k.history.edit(func(byModule map[string][]module.Mapping) {
		for _, m := range workloadsOf(p).Modules {
			now := mappingsOf(m)
			recreated := sync.OnceValue(func() bool {
				return k.config.Hook != "" && !k.overrides.due(m) || now != nil && !slices.ContainsFunc(now, func(one module.Mapping) bool {
					u := inUse.use(one, nil)
					return u == unused || u == byAnother
				})
			})
			left := map[module.Mapping]bool{}
			var staying []string
			successors := p.Mappings()
			for _, old := range p.Vacated(byModule[m.Name]) {
				if u := inUse.use(old, successors); u == byContainer {
					staying = append(staying, old.Service().String())
				} else {
					left[old] = u == byAnother || recreated()
				}
			}
			byModule[m.Name] = slices.DeleteFunc(slices.Clone(byModule[m.Name]), func(old module.Mapping) bool { return left[old] })
			if staying != nil {
				lingering = errors.Join(lingering, fmt.Errorf("a container of module %s has yet to leave %s; recreate it with %s",
					m.Name, strings.Join(staying[:min(len(staying), 5)], ", "), k.overrides.file(m.Name)))
			}
		}
	})
	k.warn("vacating", errors.Join(err, lingering))
}

func mappingsOf(m program.Module) (mappings []module.Mapping) {
	for _, c := range m.Containers {
		mappings = append(mappings, c.Publish...)
	}
	return mappings
}

// remember adds the mappings that modules are about to be given, and drops the modules that have left the machine.
func (k *Keeper) remember(modules []program.Module) {
	_ = k.history.edit(func(byModule map[string][]module.Mapping) { // review stores it again if need be, and warns.
		before := maps.Clone(byModule)
		clear(byModule)
		for _, m := range modules {
			seen := map[module.Mapping]bool{}
			for _, one := range slices.Concat(before[m.Name], mappingsOf(m)) {
				if !seen[one] {
					seen[one], byModule[m.Name] = true, append(byModule[m.Name], one)
				}
			}
		}
	})
}
