package server

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"

	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/policy"
	"sluice/internal/resolve"
)

// policyGroups returns the newest revision's groups, the static ones too.
func (s *server) policyGroups() map[string]live.Group {
	groups := map[string]live.Group{}
	if revision := s.current.Load().revision; revision != nil {
		resolved := s.groups.Groups().ByName
		for name, g := range revision.Policy.Groups {
			if groups[name] = resolved[name]; !g.Live() {
				groups[name] = live.Group{Name: name, Spec: g.Spec, Members: g.Addrs, Source: g.Pos.Short()}
			}
		}
	}
	return groups
}

func (s *server) listGroups() (list api.Groups) {
	groups := s.policyGroups()
	for _, name := range slices.Sorted(maps.Keys(groups)) {
		list.Groups = append(list.Groups, api.NewGroup(groups[name]))
	}
	return list
}

func (s *server) findGroup(name string) (live.Group, error) {
	groups := s.policyGroups()
	g, ok := groups[name]
	if !ok {
		return g, refuse(http.StatusNotFound, "%v", policy.Unknown("group", name, slices.Collect(maps.Keys(groups))))
	}
	return g, nil
}

func (s *server) showGroup(name string, withMembers bool) (api.Group, error) {
	g, err := s.findGroup(name)
	out := api.NewGroup(g)
	if withMembers {
		out.Members = g.Members.Strings()
	}
	return out, err
}

func (s *server) refreshGroup(ctx context.Context, name string) (api.Group, error) {
	g, err := s.findGroup(name)
	if err == nil && g.Spec.Type == live.Static {
		err = refuse(http.StatusConflict, "group %s is static, so there is nothing to refresh; edit its members in the policy", name)
	}
	if err == nil && g.Spec.Type != live.Devices { // One of devices is always up to date.
		err = s.groups.Refresh(ctx, name)
	}
	if err != nil {
		return api.Group{}, err
	}
	return s.showGroup(name, false)
}

func (s *server) acceptGroup(ctx context.Context, name string) (api.Group, error) {
	_, err := s.findGroup(name)
	if err == nil {
		err = s.groups.Accept(name)
	}
	if errors.Is(err, resolve.ErrNothingHeld) {
		err = refuse(http.StatusConflict, `%v for group %s; see "sluice groups show %[2]s"`, err, name)
	}
	if err == nil {
		_, err = s.commit(ctx, func(d *draft) error {
			d.events = []api.Event{{Author: caller(ctx), Action: api.Accepted, Subject: name}}
			return nil
		})
	}
	if err != nil {
		return api.Group{}, err
	}
	return s.showGroup(name, false)
}
