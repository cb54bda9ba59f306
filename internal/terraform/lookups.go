package terraform

import (
	"context"

	"sluice/internal/live"
)

// lookups resolves the live groups that waiting writes bring, in the background: a source may take
// minutes, and must hold up neither other writes nor an operator. Only Run's goroutine uses it.
type lookups struct {
	fleet    Fleet
	finished chan lookup
	underWay map[string]bool
	results  map[string]lookup
}

type lookup struct {
	group  live.Group
	failed bool
}

func newLookups(fleet Fleet) *lookups {
	return &lookups{fleet, make(chan lookup), map[string]bool{}, map[string]lookup{}}
}

func (l *lookups) start(ctx context.Context, name string, spec live.Spec) {
	if l.underWay[name] {
		return
	}
	l.underWay[name] = true
	go func() {
		groups, failed := l.fleet.Resolve(ctx, map[string]live.Spec{name: spec})
		result := lookup{groups[name], failed != nil}
		if result.failed {
			result.group.Problem = failed[0].Problem
		}
		select {
		case l.finished <- result:
		case <-ctx.Done():
		}
	}()
}

func (l *lookups) take(result lookup) {
	l.results[result.group.Name] = result
	delete(l.underWay, result.group.Name)
}

// gather sorts the groups that the fleet lacks into those that are resolved, those that could not
// be, and those that it has now asked for.
func (l *lookups) gather(ctx context.Context, specs map[string]live.Spec, stored map[string]live.Group) (resolved map[string]live.Group, failed []live.Group, asked []string) {
	resolved = map[string]live.Group{}
	for name, spec := range specs {
		result := l.results[name]
		switch {
		case fleetHas(l.fleet, name, spec):
		case stored[name].Spec.SameMembers(spec):
			resolved[name] = stored[name]
		case !result.group.Spec.SameMembers(spec):
			l.start(ctx, name, spec)
			asked = append(asked, name)
		case result.failed:
			failed = append(failed, result.group)
		default:
			resolved[name] = result.group
		}
	}
	return resolved, failed, asked
}

func fleetHas(fleet Fleet, name string, spec live.Spec) bool {
	known, ok := fleet.Group(name)
	return ok && known.Spec.SameMembers(spec)
}
