package machine

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/ti-mo/conntrack"

	"sluice/internal/nft"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// connection is a conntrack entry, as headers in the direction of its first packet.
type connection struct {
	conntrack.Flow
	// arrived is the first packet as it came, judged is it after DNAT, and left is it after SNAT too.
	arrived, judged, left packet.Header
	// bridge is the interface of the container that opened it, if one did.
	bridge string
}

func newConnection(f conntrack.Flow) connection {
	orig, reply := f.TupleOrig, f.TupleReply
	c := connection{Flow: f, arrived: packet.Header{Proto: packet.Proto(orig.Proto.Protocol), Src: orig.IP.SourceAddress, Dst: orig.IP.DestinationAddress}}
	if c.arrived.Proto.HasPorts() {
		c.arrived.SrcPort, c.arrived.DstPort = orig.Proto.SourcePort, orig.Proto.DestinationPort
	} else if c.arrived.Proto.IsICMP() {
		c.arrived.DstPort = uint16(orig.Proto.ICMPType)
	}
	c.judged = c.arrived
	if c.judged.Dst = reply.IP.SourceAddress; c.judged.Proto.HasPorts() {
		c.judged.DstPort = reply.Proto.SourcePort
	}
	c.left = c.judged
	c.left.Src = reply.IP.DestinationAddress
	return c
}

// asTheMachines returns a container's connection as the filter sees it: with the machine in the
// container's place. It returns false for one that is left to the runtime.
func (c connection) asTheMachines(routes *routes, builtins program.Builtins) (connection, bool) {
	bridgeOf := func(a netip.Addr) string {
		if names := routes.candidates(a); len(names) == 1 && builtins.IsBridge(names[0]) {
			return names[0]
		}
		return ""
	}
	from, to := bridgeOf(c.arrived.Src), bridgeOf(c.judged.Dst)
	switch {
	case from != "" && (to != "" || routes.isOwn(c.judged.Dst)), to != "" && routes.isOwn(c.arrived.Src):
		return c, false
	case from != "":
		c.judged.Src, c.bridge = c.left.Src, from
		c.arrived, c.left = c.judged, c.judged
	case to != "" && c.judged.Dst != c.arrived.Dst:
		c.judged, c.left = c.arrived, c.arrived
	}
	return c, true
}

func (c connection) isCut() bool { return c.Mark&nft.CutMark != 0 }

// isOver reports whether a TCP connection has ended. A new one on the same ports is judged afresh.
func (c connection) isOver() bool {
	const timeWait, closed = 7, 8
	return c.ProtoInfo.TCP != nil && (c.ProtoInfo.TCP.State == timeWait || c.ProtoInfo.TCP.State == closed)
}

func reversed(h packet.Header) packet.Header {
	return packet.Header{Proto: h.Proto, Src: h.Dst, SrcPort: h.DstPort, Dst: h.Src, DstPort: h.SrcPort}
}

// key is enough of the entry to name it to the kernel.
func (c connection) key() conntrack.Flow {
	return conntrack.Flow{TupleOrig: c.TupleOrig, TupleReply: c.TupleReply, Zone: c.Zone}
}

// fate is what is to become of a connection.
type fate int

const (
	keep fate = iota
	// cut marks the entry, and the ruleset drops its packets both ways. Deleting it would not do:
	// the far end's next packet would make a new one, if the reverse direction is permitted.
	cut
	// forget deletes the entry, so that the next packet is judged and translated afresh.
	forget
	// turn enters it the other way round. Under rules that passed both directions, nothing showed that
	// it had been picked up from the server's side.
	turn
)

// review checks every open connection against the running program, and returns how many it cut.
// With releaseOnly, it only lets cut connections go on that are permitted again.
func (m *Machine) review(members program.Members, releaseOnly bool) (int, error) {
	entries, err := m.tracker.Dump(nil)
	if err != nil {
		return 0, err
	}
	routes, err := openRoutes()
	if err != nil {
		return 0, err
	}
	defer routes.handle.Close()

	r := reviewer{routes: routes, now: program.NewJudge(m.running, members)}
	if m.judged != nil {
		r.before, r.oldRules = program.NewJudge(m.judged, members), m.judged.Tables[program.Filter].RuleIDs()
	}
	cuts := 0
	m.hasCuts = false
	for _, entry := range entries {
		c, filtered := newConnection(entry).asTheMachines(routes, m.running.Builtins)
		// An agent's connection is never cut, whatever its translation and from whichever side it was picked up.
		isAgents := m.running.Builtins.ToServer(c.judged) || m.running.Builtins.ToServer(reversed(c.arrived))
		// A connection that a helper expected, such as FTP's data, was never judged by itself.
		if isAgents || !filtered && !c.isCut() || c.Status.Expected() || c.isOver() || releaseOnly && !c.isCut() {
			continue
		}
		switch fate := r.fate(c); {
		case fate == forget:
			err = m.tracker.Delete(c.key())
		case fate == turn:
			err = m.turn(c)
		case fate == cut && !c.isCut():
			marked := c.key()
			marked.Mark = c.Mark | nft.CutMark
			err = m.tracker.Update(marked)
			cuts, m.hasCuts = cuts+1, true
		case fate == cut:
			m.hasCuts = true
		}
		if err = ignoreGone(err); err != nil {
			return cuts, err
		}
	}
	return cuts, nil
}

type reviewer struct {
	routes *routes
	// before is nil if no program was in force.
	before, now *program.Judge
	oldRules    map[string]bool
}

// passage returns what a program does with a connection's first packet, by a way that it permits if there is one.
func (r reviewer) passage(j *program.Judge, c connection, h packet.Header) (p program.Passage) {
	for _, f := range r.routes.flows(h) {
		f.In = cmp.Or(c.bridge, f.In)
		p = j.Follow(f, func(f packet.Flow, action packet.Action) packet.Flow {
			if f.Header = action.Rewrite(f.Header, c.judged.Dst); action.Verb == packet.Redirect {
				f.Out = ""
			} else {
				f.Out = r.routes.candidates(f.Dst)[0]
			}
			return f
		})
		if p.Passes() {
			break
		}
	}
	return p
}

func (r reviewer) fate(c connection) fate {
	follow := func(h packet.Header) (before, now program.Passage) {
		before = program.Passage{DNAT: packet.Pass, Verdict: packet.Pass, SNAT: packet.Pass}
		if r.before != nil {
			before = r.passage(r.before, c, h)
		}
		return before, r.passage(r.now, c, h)
	}
	before, now := follow(c.arrived)
	isTCP := c.arrived.Proto == packet.TCP
	// A stream that was open before the first program cannot be translated anew, but it need not end either.
	settled := r.before == nil && isTCP
	stale := !settled && !r.fits(c, now) && (c.isCut() || before.DNAT != now.DNAT || before.SNAT != now.SNAT)
	if !stale && now.Judged.Header != c.judged {
		before, now = follow(c.judged) // Another program translated it, and the filter saw the result.
	}

	switch {
	case !c.isCut() && r.seemsBackwards(c) && r.passesOnlyReversed(c):
		return turn
	case !now.Passes() && (c.isCut() || before.Passes() || now.Held || !r.mayHavePassed(c)):
		return cut
	case stale && isTCP && c.Status.SeenReply():
		return cut
	case stale, c.isCut():
		return forget
	}
	return keep
}

// fits reports whether a connection is translated as the passage would translate it.
func (r reviewer) fits(c connection, p program.Passage) bool {
	return p.DNAT.Rewrite(c.arrived, c.judged.Dst) == c.judged && p.SNAT.Rewrite(c.judged, c.left.Src) == c.left &&
		(p.DNAT.Verb != packet.Redirect || r.routes.isOwn(c.judged.Dst)) &&
		(p.SNAT.Verb != packet.Masquerade || r.routes.isOwn(c.left.Src))
}

// mayHavePassed is asked of a connection that the previous program seems to refuse as well. It got in
// somehow: by a member that has since left a live group, or by an interface that routes do not lead to.
// Neither is a change of policy, so it goes on as long as the new program could have let it in too.
func (r reviewer) mayHavePassed(c connection) bool {
	isNew := func(rule *program.Rule) bool { return !r.oldRules[rule.ID] }
	return slices.ContainsFunc(r.routes.flows(c.judged), func(f packet.Flow) bool {
		if f.In == "" || c.bridge != "" {
			f.In = ""
			return r.now.MayAccept(f, isNew)
		}
		return slices.ContainsFunc(r.routes.every, func(in string) bool {
			f.In = in
			return r.now.MayAccept(f, isNew)
		})
	})
}
