package nft

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"sluice/internal/packet"
	"sluice/internal/program"
)

// lowerGates adds base chains of their own for the holds, so that lifting one touches no other rule.
func (b *builder) lowerGates(p *program.Program) {
	var arriving []rule
	byPath := map[path][]rule{}
	tables := map[string]*tableBuilder{}
	routes := map[string]verdict{}

	for _, g := range p.Gates {
		// hold returns the rules that send the guard's flows on one path through the gate.
		hold := func(path path, condition ...stmt) []rule {
			b := b.on(path)
			route := func(name string, t *program.Table, plainly func(packet.Action) verdict) verdict {
				if tables[name] == nil {
					tables[name] = b.newTable(name, t, plainly)
				}
				if _, ok := routes[name+path.name]; !ok {
					routes[name+path.name] = tables[name].route(path.srcOwn, path.dstOwn)
				}
				return routes[name+path.name]
			}
			name := fmt.Sprintf("was-%s-%s", g.Stage, digest(g.Was.Hash()+g.Outcome.String(), 12)) + path.view()
			way := route(name, g.Was, func(was packet.Action) verdict {
				switch {
				case was == g.Outcome:
					return back
				case was.Refuses():
					return b.filterVerdict(was)
				}
				return b.logged(Dropped)
			})
			if was := way; was != back && g.Now != nil {
				way = route("now-"+digest(name+g.Now.Hash()+path.name, 12), g.Now, func(now packet.Action) verdict {
					if now == g.Outcome {
						return was
					}
					return back
				})
			}
			if way == back {
				return nil
			}
			return each("held by the rollout", product(just(condition...), b.matchBoxes(g.Guard)), count, way.call().stmt())
		}

		for _, path := range pathsOf(p.Builtins) {
			switch {
			case g.Stage != program.Filter && path.contained:
			case g.Stage == program.DNAT && !path.srcOwn:
				arriving = append(arriving, hold(path, addressedToOwn(path.dstOwn))...)
			case g.Stage == program.Filter, g.Stage == program.SNAT && !path.dstOwn:
				byPath[path] = append(byPath[path], hold(path)...)
			}
		}
	}

	if arriving != nil {
		exempt := slices.Concat([]rule{newRule("", isKnown, accept.stmt()), newRule("", source.loopback(), accept.stmt())}, leaveBridges(p.Builtins, source), b.toServer(p.Builtins))
		b.addChain("hold-prerouting", base{"filter", unix.NF_INET_PRE_ROUTING, dnatGatePriority, policyAccept}, append(exempt, arriving...)...)
	}
	for _, path := range paths {
		if len(byPath[path]) > 0 {
			b.hook(hooks{"hold-", gatePriority, policyAccept, accept}, path, p.Builtins, nil, byPath[path])
		}
	}
}
