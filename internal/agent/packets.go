package agent

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"sluice/internal/api"
	"sluice/internal/nft"
	"sluice/internal/packet"
	"sluice/internal/program"
)

// loaded is what the kernel runs.
type loaded struct {
	program *program.Program
	members program.Members
}

// packetLog keeps the newest logged packets for the server. It is safe for concurrent use.
type packetLog struct {
	// tally is nil on a machine without a server. It is set before any packet is read.
	tally *tally

	mu      sync.Mutex
	waiting api.Activity
}

func (l *packetLog) add(p api.LoggedPacket) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.waiting.Packets) == api.MaxLoggedPackets {
		l.waiting.Packets, l.waiting.Lost = l.waiting.Packets[1:], l.waiting.Lost+1
	}
	l.waiting.Packets = append(l.waiting.Packets, p)
}

func (l *packetLog) lose(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting.Lost += n
}

func (l *packetLog) take() (taken api.Activity) {
	l.mu.Lock()
	defer l.mu.Unlock()
	taken, l.waiting = l.waiting, api.Activity{}
	return taken
}

// readPackets passes on what the rules log, and writes perSecond of it to the agent's own log.
func (g *guard) readPackets(ctx context.Context, perSecond uint) (stop func()) {
	source, err := nft.OpenLog()
	if err != nil {
		g.log.Warn("packets will not be logged until the agent restarts; stop the program that reads the group, or load nfnetlink_log", "error", err)
		return func() {}
	}
	return background(ctx, func(ctx context.Context) {
		context.AfterFunc(ctx, func() { _ = source.Close() })
		room, skipped := rate.NewLimiter(rate.Limit(perSecond), 5*int(min(perSecond, 1000))), 0
		var r *reader
		var names interfaceNames
		for {
			packets, err := source.Read()
			if errors.Is(err, unix.ENOBUFS) {
				g.packets.lose(1) // The kernel does not say how many.
			} else if errors.Is(err, os.ErrClosed) {
				return
			} else if err != nil {
				g.log.Error("packets will not be logged until the agent restarts", "error", err)
				return
			}
			now := g.inKernel.Load()
			if now == nil {
				continue
			} else if r == nil || r.loaded != now {
				r = newReader(now)
			}
			for _, logged := range packets {
				p, flow, ok := r.describe(logged, names.of(logged.In), names.of(logged.Out))
				if !ok {
					continue
				}
				if g.packets.add(p); p.WouldDrop && g.packets.tally != nil {
					g.packets.tally.sample(flow)
				}
				if skipped++; room.Allow() {
					g.log.Info("packet", attributesOf(p, flow, skipped-1)...)
					skipped = 0
				}
			}
		}
	})
}

func attributesOf(p api.LoggedPacket, f packet.Flow, skipped int) (attrs []any) {
	verdict := string(p.Verdict)
	if p.WouldDrop {
		verdict = string(nft.WouldDrop)
	}
	for _, pair := range [][2]string{
		{"verdict", verdict}, {"cause", string(p.Cause)}, {"source", f.Src.String()}, {"dest", f.Dst.String()}, {"service", f.Service().String()},
		{"in", f.In}, {"out", f.Out}, {"source_zones", strings.Join(p.SourceZones, ",")}, {"dest_zones", strings.Join(p.DestZones, ",")},
		{"rule", p.Rule}, {"comment", p.Comment},
	} {
		if pair[1] != "" {
			attrs = append(attrs, pair[0], pair[1])
		}
	}
	if f.SrcPort != 0 {
		attrs = append(attrs, "source_port", f.SrcPort)
	}
	if skipped > 0 {
		attrs = append(attrs, "skipped_before", skipped)
	}
	return attrs
}

// interfaceNames lists the interfaces at most once a second, however many packets come.
type interfaceNames struct {
	byIndex map[int]string
	listed  time.Time
}

func (n *interfaceNames) of(index int) string {
	if index == 0 {
		return ""
	}
	if age := time.Since(n.listed); age > time.Minute || n.byIndex[index] == "" && age > time.Second {
		all, _ := net.Interfaces() // Without them, packets are still logged.
		n.byIndex, n.listed = map[int]string{}, time.Now()
		for _, i := range all {
			n.byIndex[i.Index] = i.Name
		}
	}
	return cmp.Or(n.byIndex[index], "?")
}

// reader judges logged packets again, to find their zones and their rule.
type reader struct {
	*loaded
	judge *program.Judge
	// filter is the table as it would be enforced.
	filter *program.Table
}

func newReader(l *loaded) *reader {
	return &reader{l, program.NewJudge(l.program, l.members), l.program.Tables[program.Filter].Enforcing()}
}

var fates = map[nft.Fate]struct {
	verdict packet.Verb
	// cause is empty where the filter has to be asked.
	cause api.Cause
}{
	nft.Accepted: {packet.Accept, ""}, nft.Dropped: {packet.Drop, ""}, nft.Rejected: {packet.Reject, ""}, nft.WouldDrop: {packet.Accept, ""},
	nft.OverLimit: {packet.Drop, api.ByLimit}, nft.Invalid: {packet.Drop, api.ByInvalid}, nft.Cut: {packet.Drop, api.ByCut}, nft.Blocked: {packet.Drop, api.ByBlock},
}

// describe also returns the flow that the filter saw. It returns false for a packet that another program sent to the group.
func (r *reader) describe(l nft.Logged, in, out string) (p api.LoggedPacket, f packet.Flow, ok bool) {
	fate, ok := fates[l.Fate]
	f, isBridge := packet.Flow{Header: l.Header, In: in, Out: out}, r.program.Builtins.IsBridge
	unpublished := isBridge(out) && l.Asked == l.Header
	if isBridge(in) {
		f.In = ""
	} else if isBridge(out) && !unpublished && fate.cause != api.ByCut && fate.cause != api.ByBlock {
		f.Header, f.Out = l.Asked, ""
	}
	from, to := r.filter.Source.Classify(f.In, f.Src), r.filter.Dest.Classify(f.Out, f.Dst)
	p = api.LoggedPacket{
		Time: time.Now().UTC(), Verdict: fate.verdict, Cause: fate.cause, WouldDrop: l.Fate == nft.WouldDrop,
		In: f.In, Out: f.Out, Protocol: f.Proto, Source: f.Src, Dest: f.Dst, SourcePort: f.SrcPort, DestPort: f.DstPort,
		SourceZones: zonesOf(from), DestZones: zonesOf(to),
	}
	if p.Cause != "" && p.Cause != api.ByLimit {
		return p, f, ok
	}

	action, rule := r.judge.DecideBy(r.filter, f)
	passes := action == packet.Pass
	switch {
	case l.Unrouted, passes && (l.Fate == nft.Dropped || l.Fate == nft.Rejected) && !unpublished && len(r.program.Gates) > 0:
		p.Cause = api.ByHold
	case unpublished:
		p.Cause = api.ByDefault
	case rule != nil && passes && (p.WouldDrop || l.Fate == nft.OverLimit) && rule.Limit != nil:
		p.Cause, p.Rule, p.Comment = api.ByLimit, rule.ID, rule.Comment
	case l.Fate == nft.OverLimit:
	// If the two disagree, the program or a group has changed since the packet came, and the rule is not known.
	case rule != nil && passes == (l.Fate == nft.Accepted):
		p.Cause, p.Rule, p.Comment = api.ByRule, rule.ID, rule.Comment
	case from == nil || to == nil:
		p.Cause = api.ByNoZone
	case rule == nil && !passes && l.Fate != nft.Accepted:
		p.Cause = api.ByDefault
	default:
		p.Cause = api.ByRule
	}
	return p, f, ok
}

func zonesOf(c *program.Class) []string {
	if c == nil {
		return nil
	}
	zones := slices.DeleteFunc(slices.Clone(c.Zones), func(zone string) bool { return strings.HasPrefix(zone, program.Via("")) })
	if len(zones) == 0 {
		return []string{program.AnyZone}
	}
	return zones
}
