// Package live defines the groups whose members come from outside the policy, and decides what to
// make of each new result from their sources. It does no I/O and has no clock.
package live

import (
	"maps"
	"net/url"
	"reflect"
	"slices"
	"time"

	"sluice/internal/addrset"
)

// Type says where a group's members come from.
type Type string

// The group types. All but Static are live.
const (
	Static Type = "static"
	DNS    Type = "dns"
	ASN    Type = "asn"
	Feed   Type = "feed"
)

// Spec is the definition of a live group.
type Spec struct {
	Type Type `json:"type"`
	// Members are DNS names, AS numbers as "AS64500", or URLs and files. They are sorted.
	Members []string `json:"members"`
	// Filter keeps the entries of a feed that match it, and Except takes away the addresses of those that match it.
	Filter Filter `json:"filter,omitempty"`
	Except Filter `json:"except,omitempty"`
	// Refresh and Grace are zero for their defaults.
	Refresh time.Duration `json:"refresh,omitempty"`
	Grace   time.Duration `json:"grace,omitempty"`
}

// Filter matches the entries that have, for every attribute named, one of the values listed.
type Filter map[string][]string

// Attributes are those that some feed format gives its entries.
var Attributes = []string{"family", "service", "region", "network_border_group", "network", "rir"}

// SameMembers reports whether two definitions ask for the same addresses, if not on the same schedule.
func (s Spec) SameMembers(o Spec) bool {
	s.Refresh, s.Grace = o.Refresh, o.Grace
	return reflect.DeepEqual(s, o)
}

// Period returns the longest time between two refreshes.
func (s Spec) Period() time.Duration {
	switch {
	case s.Refresh != 0:
		return s.Refresh
	case s.Type == ASN:
		return 24 * time.Hour
	}
	return time.Hour
}

// Redact returns a URL without the parts that often hold a key.
func Redact(location string) string {
	u, err := url.Parse(location)
	if err != nil || u.Host == "" {
		return location
	}
	u.User = nil
	if u.RawQuery != "" {
		u.RawQuery = "..."
	}
	return u.String()
}

// Group is a live group as it stands. Methods return a changed copy, and never write into what they share with it.
type Group struct {
	Name    string      `json:"name"`
	Spec    Spec        `json:"spec"`
	Members addrset.Set `json:"members"`
	// Source says where the members came from: a URL, a file or a resolver.
	Source string `json:"source,omitempty"`

	// Refreshed is when the members were last confirmed by their source: zero if never.
	Refreshed time.Time `json:"refreshed,omitzero"`
	// Checked is when the source was last asked, and Next when it will be again.
	Checked time.Time `json:"checked,omitzero"`
	Next    time.Time `json:"next,omitzero"`
	// Problem says why the group is stale. It is empty if the last refresh went well.
	Problem  string `json:"problem,omitempty"`
	Failures int    `json:"failures,omitempty"`
	// Suspect is a result that is being held back until an operator accepts it.
	Suspect *Result `json:"suspect,omitempty"`

	// Parts and Leases are what the next result is compared with, by member.
	Parts   map[string]Part   `json:"parts,omitempty"`
	Leases  map[string]Leases `json:"leases,omitempty"`
	Changes []Change          `json:"changes,omitempty"`
}

// Change counts the ranges that one refresh added and removed.
type Change struct {
	At      time.Time `json:"at"`
	Added   int       `json:"added"`
	Removed int       `json:"removed"`
	// Ranges is the group's size afterwards. Changes from before that was recorded lack it.
	Ranges *int `json:"ranges,omitempty"`
}

// Result is what a group would become.
type Result struct {
	Members addrset.Set       `json:"members"`
	Parts   map[string]Part   `json:"parts,omitempty"`
	Leases  map[string]Leases `json:"leases,omitempty"`
}

const rememberedChanges = 10

// Redefined returns the group under a definition with other members, yet to be resolved.
// The members that stay keep their leases, and what their next lists are compared with.
func (g Group) Redefined(spec Spec) Group {
	next := Group{Name: g.Name, Spec: spec, Members: g.Members, Changes: g.Changes}
	if g.Spec.Members = spec.Members; g.Spec.SameMembers(spec) {
		next.Parts, next.Leases = only(g.Parts, spec.Members), only(g.Leases, spec.Members)
	}
	return next
}

func only[V any](byMember map[string]V, members []string) map[string]V {
	byMember = maps.Clone(byMember)
	maps.DeleteFunc(byMember, func(member string, _ V) bool { return !slices.Contains(members, member) })
	return byMember
}

// take makes a result the group's members.
func (g Group) take(r Result, now time.Time) Group {
	if removed, added := g.Members.Diff(r.Members); !removed.IsZero() || !added.IsZero() {
		g.Changes = append([]Change{{now, added.Len(), removed.Len(), new(r.Members.Len())}}, g.Changes[:min(len(g.Changes), rememberedChanges-1)]...)
	}
	g.Members, g.Parts, g.Leases = r.Members, r.Parts, r.Leases
	g.Refreshed, g.Checked, g.Next = now, now, now.Add(g.Spec.Period())
	g.Problem, g.Failures, g.Suspect = "", 0, nil
	return g
}

// Fail keeps the members, and schedules the next try with back-off.
func (g Group) Fail(problem string, now time.Time) Group {
	first := time.Minute
	if g.Spec.Type == DNS {
		first = MinInterval
	}
	g.Problem, g.Suspect, g.Checked = problem, nil, now
	g.Next = now.Add(min(first<<min(g.Failures, 6), g.Spec.Period()))
	g.Failures++
	return g
}

// Accept takes the result that was held back, if there is one.
func (g Group) Accept(now time.Time) (Group, bool) {
	if g.Suspect == nil {
		return g, false
	}
	next := g.Next
	g = g.take(*g.Suspect, now)
	g.Next = next
	return g, true
}
