package server

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/compile"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// Each device has its own share of the log, so that a noisy one pushes out nobody else's packets.
const (
	maxLogged          = 100_000
	maxLoggedPerDevice = 2000
	minLoggedPerDevice = 20
	// logPatience is how long a request for more of the log waits for some.
	logPatience = 20 * time.Second
)

// activity is what the devices' rules have seen. It decides nothing, and so is neither stored nor committed.
type activity struct {
	mu      sync.Mutex
	devices map[string]*deviceActivity
	// cursor numbers the packets. It starts from the clock, so that a reader's cursor outlasts a term.
	cursor int64
	// grown is closed when there are more packets.
	grown chan struct{}
	// origins has, for the programs of one revision, the entry behind each rule's ID.
	origins  map[*compile.Compiled]map[string]*policy.Origin
	revision *analyze.Revision
}

type deviceActivity struct {
	log []logged
	// counters is nil until the device has reported some. It is replaced, and never written into.
	counters map[string]api.Hits
}

type logged struct {
	cursor int64
	*api.LogEntry
}

func newActivity() *activity {
	return &activity{devices: map[string]*deviceActivity{}, cursor: time.Now().UnixMicro(), grown: make(chan struct{})}
}

type logQuery struct {
	Device string `query:"device"`
	Denied bool   `query:"denied"`
	Cursor int64  `query:"cursor"`
	Limit  int    `query:"limit" default:"100" minimum:"0" maximum:"10000" doc:"The newest so many or, with a cursor, the oldest after it"`
	Wait   bool   `query:"wait"`
}

func (s *server) activityRoutes(a huma.API) {
	route(a, "GET /v1/log", "List logged and denied packets", func(ctx context.Context, q *logQuery) (api.Log, error) { return s.readLog(ctx, *q) })
	route(a, "GET /v1/counters", "Count each rule's hits", func(_ context.Context, in *struct {
		Device string `query:"device"`
	},
	) (api.FleetCounters, error) {
		return s.counters(in.Device)
	})
}

// takeActivity keeps no more of what an agent sends than its own program accounts for.
func (s *server) takeActivity(ctx context.Context, sent api.Activity) (api.Nothing, error) {
	st, name, a := s.current.Load(), caller(ctx), s.activity
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.devices) > len(st.fleet.Devices) {
		maps.DeleteFunc(a.devices, func(name string, _ *deviceActivity) bool { return !st.fleet.Devices[name].Enrolled })
	}
	d := cmp.Or(a.devices[name], &deviceActivity{})
	a.devices[name] = d
	origins := a.originsOf(st, name)
	if sent.Counters != nil {
		d.counters = map[string]api.Hits{}
		for id, hits := range sent.Counters.Rules {
			if origins[id] != nil {
				d.counters[id] = hits
			}
		}
	}
	for i, p := range sent.Packets[:min(len(sent.Packets), api.MaxLoggedPackets)] {
		entry := &api.LogEntry{Device: name, LoggedPacket: bounded(p), Origin: origins[p.Rule]}
		if i == 0 {
			entry.Lost = sent.Lost
		}
		// The agent knows only the zones that its rules name.
		if c := st.compiled(name); c != nil && st.fleet.Devices[name].Current() {
			entry.SourceZones, entry.DestZones = zonesOf(c.Zones.Source.Classify(p.In, p.Source)), zonesOf(c.Zones.Dest.Classify(p.Out, p.Dest))
		}
		a.cursor++
		d.log = append(d.log, logged{a.cursor, entry})
	}
	if excess := len(d.log) - min(max(maxLogged/len(a.devices), minLoggedPerDevice), maxLoggedPerDevice); excess > 0 {
		d.log = slices.Delete(d.log, 0, excess)
	}
	if len(sent.Packets) > 0 {
		close(a.grown)
		a.grown = make(chan struct{})
	}
	return api.Nothing{}, nil
}

func zonesOf(c *program.Class) []string {
	if c == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(c.Zones), func(zone string) bool { return strings.HasPrefix(zone, program.Via("")) })
}

// clip cuts text that an agent sent down to a size that the server is willing to keep.
func clip[T ~string](text T, size int) T {
	if len(text) <= size {
		return text
	}
	return T(strings.ToValidUTF8(strings.Clone(string(text[:size])), "") + "...")
}

func bounded(p api.LoggedPacket) api.LoggedPacket {
	const name, zones = 64, 8
	p.Verdict, p.Cause, p.Rule, p.Comment = clip(p.Verdict, name), clip(p.Cause, name), clip(p.Rule, name), clip(p.Comment, 256)
	p.In, p.Out, p.Source, p.Dest = clip(p.In, name), clip(p.Out, name), p.Source.WithZone(""), p.Dest.WithZone("")
	for _, list := range []*[]string{&p.SourceZones, &p.DestZones} {
		*list = slices.Clone((*list)[:min(len(*list), zones)])
		for i, zone := range *list {
			(*list)[i] = clip(zone, name)
		}
	}
	return p
}

// originsOf maps the IDs of a device's rules to the policy. Of rules that are alike, only the first can match.
func (a *activity) originsOf(st *state, name string) map[string]*policy.Origin {
	c := st.compiled(name)
	if a.revision != st.revision {
		a.revision, a.origins = st.revision, map[*compile.Compiled]map[string]*policy.Origin{}
	}
	if c != nil && a.origins[c] == nil {
		origins := map[string]*policy.Origin{}
		for stage, table := range c.Program.Tables {
			for i, rule := range table.Rules {
				origins[rule.ID] = cmp.Or(origins[rule.ID], c.Origins[stage][i])
			}
		}
		a.origins[c] = origins
	}
	return a.origins[c]
}

// asked returns the enrolled devices that a name picks: all for none, and its members for a template.
func (st *state) asked(name string) ([]string, error) {
	var scope policy.Scope
	if name != "" {
		scope = policy.Scope{name}
		if err := checkScope(st.revision, st.fleet, scope); err != nil {
			return nil, err
		}
		if !strings.ContainsAny(name, "=*") && !st.fleet.Devices[name].Enrolled {
			return nil, refuse(http.StatusNotFound, `no machine is enrolled as %s; see "sluice devices list"`, name)
		}
	}
	return slices.DeleteFunc(st.fleet.Names(), func(name string) bool { return !st.fleet.Devices[name].Enrolled || !st.picks(scope, name) }), nil
}

func (s *server) readLog(ctx context.Context, q logQuery) (api.Log, error) {
	ctx, cancel := context.WithTimeout(ctx, logPatience)
	defer cancel()
	for {
		names, err := s.current.Load().asked(q.Device)
		if err != nil {
			return api.Log{}, err
		}
		log, grown := s.activity.read(names, q)
		if !q.Wait || len(log.Packets) > 0 || ctx.Err() != nil {
			return log, nil
		}
		select {
		case <-grown:
			sleep(ctx, 50*time.Millisecond) // A large fleet logs all the time.
		case <-ctx.Done():
		}
	}
}

func (a *activity) read(names []string, q logQuery) (api.Log, <-chan struct{}) {
	a.mu.Lock()
	log, grown := api.Log{Cursor: a.cursor}, a.grown
	if q.Cursor > a.cursor {
		q.Cursor = 1 // It is from a replica whose clock is ahead.
	}
	var found []logged
	for _, name := range names {
		if d := a.devices[name]; d != nil {
			from, _ := slices.BinarySearchFunc(d.log, q.Cursor+1, func(l logged, cursor int64) int { return cmp.Compare(l.cursor, cursor) })
			found = append(found, d.log[from:]...)
		}
	}
	a.mu.Unlock()

	found = slices.DeleteFunc(found, func(l logged) bool { return q.Denied && l.Verdict == packet.Accept && !l.WouldDrop })
	slices.SortFunc(found, func(a, b logged) int { return cmp.Compare(a.cursor, b.cursor) })
	if excess := len(found) - q.Limit; excess > 0 && q.Cursor == 0 {
		found = found[excess:]
	} else if excess > 0 {
		found, log.Cursor = found[:q.Limit], found[q.Limit].cursor-1
	}
	for _, l := range found {
		log.Packets = append(log.Packets, *l.LogEntry)
	}
	return log, grown
}

func (a *activity) countersOf(name string) map[string]api.Hits {
	a.mu.Lock()
	defer a.mu.Unlock()
	return cmp.Or(a.devices[name], &deviceActivity{}).counters
}

func (s *server) counters(device string) (out api.FleetCounters, err error) {
	st := s.current.Load()
	if st.revision == nil {
		return out, errNoPolicy
	}
	names, err := st.asked(device)
	byEntry := map[policy.Pos]*api.RuleHits{}
	for _, name := range names {
		if c, counters := st.compiled(name), s.activity.countersOf(name); c == nil || counters == nil {
			out.Silent = append(out.Silent, name)
		} else {
			addHits(byEntry, c, counters)
		}
	}
	for _, hits := range byEntry {
		out.Rules = append(out.Rules, *hits)
	}
	slices.SortFunc(out.Rules, func(a, b api.RuleHits) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line), cmp.Compare(a.Column, b.Column))
	})
	out.NeverMatched = slices.DeleteFunc(slices.Clone(out.Rules), func(r api.RuleHits) bool { return r.Packets > 0 })
	return out, err
}

// addHits adds one device's counters to the entries of the policy.
func addHits(byEntry map[policy.Pos]*api.RuleHits, c *compile.Compiled, counters map[string]api.Hits) {
	stageOf, counted := map[policy.Pos]program.Stage{}, map[string]bool{}
	later := func(a, b time.Time) time.Time { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }
	for _, stage := range program.Stages {
		for i, rule := range c.Program.Tables[stage].Rules {
			origin := c.Origins[stage][i]
			hits, reported := counters[rule.ID]
			if origin == nil || !reported {
				continue
			}
			first, seen := stageOf[origin.Pos]
			if seen && stage == program.Filter && first == program.DNAT {
				continue // A forward's flow has been counted where it was translated.
			}
			sum := cmp.Or(byEntry[origin.Pos], &api.RuleHits{Origin: *origin})
			if byEntry[origin.Pos] = sum; !seen {
				stageOf[origin.Pos] = stage
				sum.Devices++
			}
			if sum.Since = later(sum.Since, hits.Since); !counted[rule.ID] {
				sum.Packets, sum.Bytes, sum.Last = sum.Packets+hits.Packets, sum.Bytes+hits.Bytes, later(sum.Last, hits.Last)
			}
			counted[rule.ID] = true
		}
	}
}
