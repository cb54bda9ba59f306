package packet

import (
	"slices"

	"sluice/internal/addrset"
)

// Box is the set of headers of one family in which every field meets its own condition.
type Box struct {
	Family   Family      `json:"family"`
	Protos   Ranges      `json:"protocols,omitzero"`
	DstPorts Ranges      `json:"dest_ports,omitzero"`
	SrcPorts Ranges      `json:"source_ports,omitzero"`
	Src      addrset.Set `json:"source"`
	Dst      addrset.Set `json:"dest"`
}

// Everything returns the box of all headers of one family.
func Everything(f Family) Box {
	all := f.Part(addrset.All)
	return Box{Family: f, Src: all, Dst: all}
}

// Contains reports whether a header is in the box.
func (b Box) Contains(h Header) bool {
	return b.Protos.Admits(uint16(h.Proto)) && b.DstPorts.Admits(h.DstPort) && b.SrcPorts.Admits(h.SrcPort) &&
		b.Src.Contains(h.Src) && b.Dst.Contains(h.Dst)
}

// Traffic is the part of a condition that does not depend on addresses. The zero value matches everything.
type Traffic struct {
	Family   Family    `json:"family,omitzero"`
	Services []Service `json:"services,omitzero"`
	// SrcPorts, if set, also confines the condition to protocols that have ports.
	SrcPorts Ranges `json:"source_ports,omitzero"`
}

// IsZero reports whether the condition matches everything.
func (t Traffic) IsZero() bool {
	return t.Family == BothFamilies && t.Services == nil && t.SrcPorts == nil
}

// Matches reports whether a header meets the condition.
func (t Traffic) Matches(h Header) bool {
	return t.Family.Includes(h.Family()) &&
		(t.SrcPorts == nil || h.Proto.HasPorts() && t.SrcPorts.Admits(h.SrcPort)) &&
		(t.Services == nil || slices.ContainsFunc(t.Services, func(s Service) bool { return s.Matches(h) }))
}

// Boxes returns the condition within one family as disjoint boxes, one for each protocol.
func (t Traffic) Boxes(f Family) []Box {
	if !t.Family.Includes(f) {
		return nil
	}
	services := t.Services
	if services == nil {
		if t.SrcPorts == nil {
			return []Box{Everything(f)}
		}
		services = []Service{{TCP, AnyPort}, {UDP, AnyPort}, {SCTP, AnyPort}}
	}
	var boxes []Box
	for _, s := range services {
		if !s.Proto.Family().Includes(f) || t.SrcPorts != nil && !s.Proto.HasPorts() {
			continue
		}
		proto := One(uint16(s.Proto))
		i := slices.IndexFunc(boxes, func(b Box) bool { return b.Protos[0] == proto })
		if i < 0 {
			i, boxes = len(boxes), append(boxes, Everything(f))
			boxes[i].Protos, boxes[i].SrcPorts = Ranges{proto}, t.SrcPorts.Merged()
		}
		boxes[i].DstPorts = append(boxes[i].DstPorts, s.Ports)
	}
	for i := range boxes {
		boxes[i].DstPorts = boxes[i].DstPorts.Merged()
	}
	return boxes
}
