package analyze

import (
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
	"sluice/internal/reach"
)

// crossing is one way in which a device sees the flows between two zones.
// A policy has no map of the network, so this is as near as analysis comes to a path.
type crossing struct {
	device *policy.Device
	// in and out are the interfaces on which the zones belong. An empty name is the device itself.
	in, out []string
	sees    flowset.Set
}

// paths works out crossings and what they permit.
type paths struct {
	*reach.Space
	*Revision
	devices []*policy.Device
}

func newPaths(s *reach.Space, r *Revision) paths { return paths{s, r, policy.Sorted(r.Policy.Devices)} }

// crossings returns how the devices see flows from one zone to another; nil stands for "fw". If no
// devices are named, they are those that filter and bind either zone, and the hosts at either end.
func (p paths) crossings(src, dst *policy.Zone, flows flowset.Set, named policy.Scope) (out []crossing) {
	srcAddrs, dstAddrs := p.Addresses(flows, flowset.Src), p.Addresses(flows, flowset.Dst)
	itself := []string{""}
	for _, d := range p.devices {
		if !named.Includes(d) {
			continue
		}
		add := func(in, to []string, sees flowset.Set) {
			if sees != flowset.Empty {
				out = append(out, crossing{d, in, to, sees})
			}
		}
		at := func(end flowset.Field) flowset.Set {
			if d.Bounds.IsZero() {
				return flows
			}
			return p.And(flows, p.Addrs(end, d.Bounds))
		}
		near := named != nil || d.Anchor(src) != nil || d.Anchor(dst) != nil
		isHost := d.Class == policy.Host
		switch {
		case src == nil && (near || isHost):
			add(itself, homes(d, dst), at(flowset.Src))
		case dst == nil && (near || isHost):
			add(homes(d, src), itself, at(flowset.Dst))
		case src != nil && dst != nil:
			if d.Forwards() && (named != nil || near && d.FiltersForwarded()) {
				add(homes(d, src), homes(d, dst), p.Minus(flows, p.Or(p.Addrs(flowset.Src, d.Addresses), p.Addrs(flowset.Dst, d.Addresses))))
			}
			if isHost && d.Bounds.Overlaps(srcAddrs) {
				add(itself, homes(d, dst), p.Minus(at(flowset.Src), p.Addrs(flowset.Dst, d.Addresses)))
			}
			if isHost && d.Bounds.Overlaps(dstAddrs) {
				add(homes(d, src), itself, p.Minus(at(flowset.Dst), p.Addrs(flowset.Src, d.Addresses)))
			}
		}
	}
	return out
}

// homes returns the interfaces on which a zone belongs. With none, one that leads nowhere stands in.
func homes(d *policy.Device, z *policy.Zone) (names []string) {
	for _, link := range d.Home(z) {
		names = append(names, string(link.Pattern))
	}
	if names == nil {
		return []string{string(packet.AnyInterface)}
	}
	return names
}

// permits returns the flows of a crossing that the device accepts between two of its interfaces.
func (p paths) permits(c crossing, in, out string) flowset.Set {
	t := p.Devices[c.device.Name].Enforcing
	// This much passes even between ends in no zone.
	sets := []flowset.Set{p.Gives(p.List(t, in, nil, out, nil), packet.Pass, c.sees)}
	meeting := func(classes []program.Class, addrs addrset.Set) []program.Class {
		return slices.DeleteFunc(slices.Clone(classes), func(class program.Class) bool { return !class.Addrs.Overlaps(addrs) })
	}
	dsts := meeting(t.Dest.On(out), p.Addresses(c.sees, flowset.Dst))
	for _, src := range meeting(t.Source.On(in), p.Addresses(c.sees, flowset.Src)) {
		for _, dst := range dsts {
			sets = append(sets, p.Gives(p.List(t, in, &src, out, &dst), packet.Pass, p.And(c.sees, p.Between(src.Addrs, dst.Addrs))))
		}
	}
	return p.Or(sets...)
}

// refuses returns the flows of a crossing that the device refuses on all of its interfaces.
func (p paths) refuses(c crossing) flowset.Set {
	refused := c.sees
	for _, in := range c.in {
		for _, out := range c.out {
			refused = p.Minus(refused, p.permits(c, in, out))
		}
	}
	return refused
}
