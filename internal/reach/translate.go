package reach

import (
	"net/netip"

	"go4.org/netipx"

	"sluice/internal/addrset"
	"sluice/internal/flowset"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// Translation is an action that a device applies to some flows.
type Translation struct {
	Action packet.Action
	Match  flowset.Set
	// Own is the device's addresses. None means unknown.
	Own addrset.Set
}

// Translations returns what a NAT table does on a device with the given addresses.
func (s *Space) Translations(t *program.Table, own addrset.Set) (out []Translation) {
	matched := s.Gained(leaveAll, t, nil, flowset.All)
	for _, action := range t.Actions() {
		if flows, ok := matched[action]; ok {
			out = append(out, Translation{action, s.At(flows, own), own})
		}
	}
	return out
}

// rewritten returns the address that an action replaces.
func rewritten(a packet.Action) flowset.Field {
	if a.Verb == packet.SNAT || a.Verb == packet.Masquerade {
		return flowset.Src
	}
	return flowset.Dst
}

// lost returns the fields whose old values leave no trace, and what they are afterwards.
func (s *Space) lost(t Translation) (fields []flowset.Field, become flowset.Set) {
	field := rewritten(t.Action)
	become = flowset.All
	switch {
	case t.Action.To.IsSingleIP():
		fields, become = append(fields, field), s.Addrs(field, addrset.OfPrefixes(t.Action.To))
	case t.Action.To.IsValid():
	case t.Own.IsZero():
		fields = append(fields, field)
	default:
		fields, become = append(fields, field), s.Addrs(field, t.Own)
	}
	if field == flowset.Src {
		fields = append(fields, flowset.SrcPort)
	}
	if t.Action.Port != 0 {
		fields, become = append(fields, flowset.DstPort), s.And(become, s.Numbers(flowset.DstPort, packet.One(t.Action.Port)))
	}
	return fields, become
}

// blocks returns the prefixes that a netmap lays over its target, or nil if the translation is no netmap.
func (s *Space) blocks(t Translation) (blocks []netip.Prefix) {
	if !t.Action.To.IsValid() || t.Action.To.IsSingleIP() {
		return nil
	}
	for _, r := range s.Addresses(t.Match, rewritten(t.Action)).Ranges() {
		for a := r.From(); r.Contains(a); {
			block := netip.PrefixFrom(a, t.Action.To.Bits()).Masked()
			blocks, a = append(blocks, block), netipx.PrefixLastIP(block).Next()
		}
	}
	return blocks
}

// Image returns what the translation makes of those of the flows that it matches.
func (s *Space) Image(t Translation, flows flowset.Set) flowset.Set {
	if flows = s.And(flows, t.Match); flows == flowset.Empty || t.Action == packet.Pass {
		return flows
	}
	if blocks := s.blocks(t); blocks != nil {
		mapped := flowset.Empty
		for _, block := range blocks {
			mapped = s.Or(mapped, s.Graft(flows, rewritten(t.Action), block, t.Action.To))
		}
		flows = mapped
	}
	fields, become := s.lost(t)
	return s.And(s.Forget(flows, fields...), become)
}

// Preimage returns the flows that the translation turns into one of the given ones.
func (s *Space) Preimage(t Translation, flows flowset.Set) flowset.Set {
	if t.Action == packet.Pass {
		return s.And(flows, t.Match)
	}
	fields, become := s.lost(t)
	flows = s.Forget(s.And(flows, become), fields...)
	if blocks := s.blocks(t); blocks != nil {
		mapped := flowset.Empty
		for _, block := range blocks {
			mapped = s.Or(mapped, s.Graft(flows, rewritten(t.Action), t.Action.To, block))
		}
		flows = mapped
	}
	return s.And(flows, t.Match)
}

// Widen adds to the flows what they become further along any path, and what they were further back.
// It never turns round: two clients are not related by sharing one masqueraded address.
func (s *Space) Widen(flows flowset.Set, translations []Translation) flowset.Set {
	follow := func(step func(Translation, flowset.Set) flowset.Set) flowset.Set {
		reached := flows
		for fresh := flows; fresh != flowset.Empty; {
			next := make([]flowset.Set, len(translations))
			for i, t := range translations {
				next[i] = step(t, fresh)
			}
			fresh = s.Minus(s.Or(next...), reached)
			reached = s.Or(reached, fresh)
		}
		return reached
	}
	return s.Or(follow(s.Image), follow(s.Preimage))
}

// Carried returns those of the flows that have an outcome at a NAT stage and that the program's filter permits.
func (s *Space) Carried(p *program.Program, stage program.Stage, outcome packet.Action, flows flowset.Set, own addrset.Set) flowset.Set {
	if stage == program.Filter || flows == flowset.Empty {
		return flows
	}
	t := Translation{packet.Pass, flows, own}
	if stage == program.DNAT {
		t.Action = outcome
	}
	return s.Preimage(t, s.At(s.Permitted(p, s.Image(t, flows)), own))
}
