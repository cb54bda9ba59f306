package server

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
)

const (
	maxMatrixZones = 24
	maxMapZones    = 60
	maxCellEntries = 200
	// matrixPatience is how long one request works on a matrix. The next goes on from there.
	matrixPatience = 2 * time.Second
	maxStudied     = 64
)

// study answers the questions about revisions that take analysis. It works on one at a time, so that
// readers cannot take more than one processor from rollouts, and remembers its answers, since a revision never changes.
type study struct {
	*server
	// turn is held by whoever uses answers.
	turn    chan struct{}
	answers map[string]any
}

func newStudy(s *server) *study { return &study{s, make(chan struct{}, 1), map[string]any{}} }

func (s *study) takeTurn(ctx context.Context) error {
	select {
	case s.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *study) endTurn() { <-s.turn }

func studied[T any](ctx context.Context, s *study, question string, work func() (T, error)) (answer T, err error) {
	if err := s.takeTurn(ctx); err != nil {
		return answer, err
	}
	defer s.endTurn()
	if known, ok := s.answers[question].(T); ok {
		return known, nil
	}
	if answer, err = work(); err == nil {
		if len(s.answers) >= maxStudied {
			clear(s.answers)
		}
		s.answers[question] = answer
	}
	return answer, err
}

type matrixQuery struct {
	Device string `query:"device" doc:"Without it, the whole fleet"`
	Zones  string `query:"zones" maxLength:"1024" doc:"Words, one of which is part of each zone's name"`
}

type cellQuery struct {
	Device string `query:"device"`
	Source string `query:"source" required:"true"`
	Dest   string `query:"dest" required:"true"`
}

func (s *study) routes(a huma.API) {
	route(a, "GET /v1/matrix", "Show what may pass between zones", s.matrix)
	route(a, "GET /v1/matrix/cell", "List the entries that decide between two zones", s.cell)
	route(a, "GET /v1/map", "Show where zones and devices stand", s.drawing)
	route(a, "GET /v1/revisions/{number}", "Show what a revision opened and closed", func(ctx context.Context, in *struct {
		Number int `path:"number"`
	},
	) (api.RevisionChanges, error) {
		return s.changes(ctx, in.Number)
	})
}

// judge returns the device that a question is about, or nil for the fleet.
func (st *state) judge(name string) (*policy.Device, error) {
	if name == "" && st.revision != nil {
		return nil, nil
	}
	return findDevice(st.revision, name)
}

// zonesLike returns the zones that have one of some words in their names, or all if there are no words.
func zonesLike(p *policy.Policy, search string) []*policy.Zone {
	words := strings.Fields(strings.ToLower(strings.ReplaceAll(search, ",", " ")))
	zones := slices.DeleteFunc(policy.Sorted(p.Zones), func(z *policy.Zone) bool {
		return len(words) > 0 && !slices.ContainsFunc(words, func(word string) bool { return strings.Contains(strings.ToLower(z.Name), word) })
	})
	// A zone follows its parent.
	family := func(z *policy.Zone) []string {
		names := z.Lineage()
		slices.Reverse(names)
		return names
	}
	slices.SortFunc(zones, func(a, b *policy.Zone) int { return slices.Compare(family(a), family(b)) })
	return zones
}

func (s *study) matrix(ctx context.Context, q *matrixQuery) (api.Matrix, error) {
	st := s.current.Load()
	only, err := st.judge(q.Device)
	if err != nil {
		return api.Matrix{}, err
	}
	work, err := studied(ctx, s, fmt.Sprintf("matrix %d %q", st.fleet.Revision, *q), func() (*matrixWork, error) {
		zones := zonesLike(st.revision.Policy, q.Zones)
		w := &matrixWork{Matrix: api.Matrix{Revision: st.fleet.Revision, Omitted: max(len(zones)-maxMatrixZones, 0)}}
		for _, z := range firstOf(zones, maxMatrixZones) {
			w.Zones = append(w.Zones, z.Name)
		}
		w.Zones = append(w.Zones, policy.FW)
		return w, nil
	})
	if err == nil {
		err = s.takeTurn(ctx)
	}
	if err != nil {
		return api.Matrix{}, err
	}
	defer s.endTurn()
	out, size := work.Matrix, len(work.Zones)
	if len(work.cells) < size*size {
		m := st.revision.Matrix(only)
		for start := time.Now(); len(work.cells) < size*size && time.Since(start) < matrixPatience; {
			work.cells = append(work.cells, m.Passage(work.Zones[len(work.cells)/size], work.Zones[len(work.cells)%size]))
		}
	}
	out.Pending = size*size - len(work.cells)
	out.Rows = slices.Collect(slices.Chunk(slices.Concat(work.cells, slices.Repeat([]analyze.Passage{{Extent: analyze.Pending}}, out.Pending)), size))
	return out, nil
}

// matrixWork is a matrix without its rows, and the cells so far, row by row. Those are for whoever has the turn.
type matrixWork struct {
	api.Matrix
	cells []analyze.Passage
}

func (s *study) cell(ctx context.Context, q *cellQuery) (out api.MatrixCell, err error) {
	st := s.current.Load()
	only, err := st.judge(q.Device)
	if err != nil {
		return out, err
	}
	for _, zone := range []string{q.Source, q.Dest} {
		if zones := st.revision.Policy.Zones; zones[zone] == nil && zone != policy.FW {
			return out, refuse(http.StatusNotFound, "%v", policy.Unknown("zone", zone, slices.Collect(maps.Keys(zones))))
		}
	}
	out, err = studied(ctx, s, fmt.Sprintf("cell %d %q", st.fleet.Revision, *q), func() (api.MatrixCell, error) {
		m := st.revision.Matrix(only)
		cell := api.MatrixCell{Revision: st.fleet.Revision, Passage: m.Passage(q.Source, q.Dest)}
		var deciders []analyze.Decider
		deciders, cell.Omitted = m.Deciders(q.Source, q.Dest, maxCellEntries)
		for _, d := range deciders {
			entry := api.CellEntry{Decider: d, Devices: api.SomeOf(d.On)}
			entry.On = nil // It would be remembered whole.
			cell.Entries = append(cell.Entries, entry)
		}
		return cell, nil
	})
	if err != nil {
		return out, err
	}
	counters, err := s.counters(q.Device)
	if s.current.Load().revision != st.revision {
		return out, nil // The counters may be for other lines.
	}
	hits := map[policy.Pos]*api.Hits{}
	for _, rule := range counters.Rules {
		hits[rule.Pos] = &rule.Hits
	}
	out.Entries = slices.Clone(out.Entries)
	for i, e := range out.Entries {
		if e.Origin != nil {
			out.Entries[i].Hits = hits[e.Pos]
		}
	}
	return out, err
}

func (s *study) drawing(ctx context.Context, q *struct {
	Zones string `query:"zones" maxLength:"1024" doc:"Words, one of which is part of each zone's name"`
},
) (out api.Map, err error) {
	st := s.current.Load()
	if st.revision == nil {
		return out, errNoPolicy
	}
	places, err := studied(ctx, s, fmt.Sprint("places ", st.fleet.Revision), func() ([]analyze.Placed, error) { return st.revision.Places(), nil })
	zones, shown := zonesLike(st.revision.Policy, q.Zones), map[string]bool{}
	for _, z := range firstOf(zones, maxMapZones) {
		var subnets []string
		for _, subnet := range z.Subnets {
			subnets = append(subnets, subnet.String())
		}
		zone := api.MapZone{Name: z.Name, Default: z == st.revision.Policy.DefaultZone, Subnets: api.SomeOf(subnets)}
		if z.Parent != nil {
			zone.Parent = z.Parent.Name
		}
		out.Zones, shown[z.Name] = append(out.Zones, zone), true
	}
	out.OmittedZones = len(zones) - len(out.Zones)

	machines, troubled := map[string]int{}, map[string]int{}
	for name := range st.fleet.Devices {
		if d := st.revision.Policy.Match(name); d != nil {
			if machines[d.Name]++; st.troubles(name) != nil {
				troubled[d.Name]++
			}
		}
	}
	for _, placed := range places {
		devices := api.MapDevices{Place: placed.Place, Declared: api.SomeOf(placed.Names)}
		for _, name := range placed.Names {
			devices.Machines, devices.Troubled = devices.Machines+machines[name], devices.Troubled+troubled[name]
		}
		devices.Bindings = slices.DeleteFunc(slices.Clone(placed.Bindings), func(b analyze.Binding) bool { return !shown[b.Zone] })
		devices.Within = slices.DeleteFunc(slices.Clone(placed.Within), func(zone string) bool { return !shown[zone] })
		elsewhere := len(devices.Bindings)+len(devices.Within) == 0 && len(placed.Bindings)+len(placed.Within) > 0
		if elsewhere || len(out.Devices) == 2*maxMapZones {
			out.OmittedDevices += len(placed.Names)
		} else {
			out.Devices = append(out.Devices, devices)
		}
	}
	return out, err
}

func (s *study) changes(ctx context.Context, number int) (api.RevisionChanges, error) {
	if newest := s.current.Load().fleet.Revision; newest == 0 {
		return api.RevisionChanges{}, errNoPolicy
	} else if number < 1 || number > newest {
		return api.RevisionChanges{}, refuse(http.StatusNotFound, "there is no revision %d; choose one from 1 to %d", number, newest)
	}
	return studied(ctx, s, fmt.Sprint("changes ", number), func() (out api.RevisionChanges, err error) {
		var before *analyze.Revision
		after, err := s.loadRevision(ctx, number)
		if err == nil && number > 1 {
			before, err = s.loadRevision(ctx, number-1)
		}
		if err != nil {
			return out, err
		}
		diff := analyze.Compare(before, after)
		return api.RevisionChanges{
			Revision: number, Opened: briefFlows(diff.Opened), Closed: briefFlows(diff.Closed), Translated: briefFlows(diff.Translated),
			Moves: firstOf(diff.Moves, maxShown), Changed: api.SomeOf(diff.Changed), Added: api.SomeOf(diff.Added), Removed: api.SomeOf(diff.Removed),
			Groups: api.SomeOf(diff.Groups), Bridges: api.SomeOf(diff.Bridges), Incomplete: diff.Incomplete,
		}, nil
	})
}

func briefFlows(changes []analyze.Change) api.Flows {
	flows := api.Flows{Total: len(changes)}
	for _, c := range firstOf(changes, maxShown) {
		flows.Flows = append(flows.Flows, briefChange(c))
	}
	return flows
}
