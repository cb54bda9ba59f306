package server

import (
	"cmp"
	"context"
	"path"
	"reflect"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"sluice/internal/api"
)

type body[T any] struct{ Body T }

type named struct {
	Name string `path:"name"`
}

// routes returns those that the issuer answers. doors says who may use each.
func (s *server) routes() *router {
	routes := &router{guard: s.guard}
	a := humago.New(routes, openAPI())
	s.tokenRoutes(a)
	s.workloadRoutes(a)
	s.deviceRoutes(a)
	s.blockRoutes(a)
	s.activityRoutes(a)
	s.viewRoutes(a)
	route(a, "POST /v1/plan", "Show what a policy would change", func(ctx context.Context, in *body[api.Proposal]) (api.Plan, error) {
		return s.plan(ctx, in.Body)
	})
	route(a, "POST /v1/apply", "Store a policy and roll it out", func(ctx context.Context, in *body[api.Proposal]) (api.Plan, error) {
		return s.apply(ctx, in.Body)
	})
	route(a, "GET /v1/status", "Show the fleet", func(context.Context, *struct{}) (api.Status, error) { return s.status(), nil })
	route(a, "GET /v1/progress", "List a rollout's steps", func(ctx context.Context, in *struct {
		Cursor int  `query:"cursor"`
		Wait   bool `query:"wait"`
	},
	) (api.Progress, error) {
		return s.progress(ctx, in.Cursor, in.Wait), nil
	})
	route(a, "GET /v1/history", "List what was done", func(ctx context.Context, _ *struct{}) (api.History, error) {
		events, err := s.store.History(ctx)
		return api.History{Events: events}, err
	})
	route(a, "GET /v1/policy", "Export a revision, by default the newest", func(ctx context.Context, in *struct {
		Revision int `query:"revision"`
	},
	) (api.Export, error) {
		return s.export(ctx, in.Revision)
	})
	route(a, "POST /v1/explain", "Say what devices do with a flow now", func(_ context.Context, in *body[api.Inquiry]) (api.Answers, error) {
		return s.explain(in.Body)
	})
	route(a, "POST /v1/devices/{name}/skip", "Stop waiting for a device", func(ctx context.Context, in *named) (api.Status, error) { return s.skip(ctx, in.Name) })
	route(a, "GET /v1/groups", "List the groups", func(context.Context, *struct{}) (api.Groups, error) { return s.listGroups(), nil })
	route(a, "GET /v1/groups/{name}", "Show a group", func(_ context.Context, in *named) (api.Group, error) { return s.showGroup(in.Name, true) })
	route(a, "POST /v1/groups/{name}/refresh", "Ask a group's source now", func(ctx context.Context, in *named) (api.Group, error) {
		return s.refreshGroup(ctx, in.Name)
	})
	route(a, "POST /v1/groups/{name}/accept", "Take a suspect result", func(ctx context.Context, in *named) (api.Group, error) {
		return s.acceptGroup(ctx, in.Name)
	})

	routes.HandleFunc("POST "+api.BackupRoute, s.backup)

	routes.HandleFunc("POST "+api.JoinRoute, exchange(s.join))
	routes.HandleFunc("POST "+api.ReportRoute, exchange(s.report))
	routes.HandleFunc("POST "+api.ActivityRoute, exchange(s.takeActivity))
	routes.HandleFunc("POST "+api.ProgramsRoute, feed(s.programFeed))
	routes.HandleFunc("POST "+api.SetsRoute, feed(s.setFeed))
	return routes
}

func openAPI() huma.Config {
	config := huma.DefaultConfig("Sluice", "1")
	// The documentation page loads scripts from elsewhere, and links to schemas would clutter every answer.
	config.DocsPath, config.SchemasPath, config.CreateHooks = "", "", nil
	config.Formats, config.Transformers = map[string]huma.Format{"application/json": operatorFormat, "json": operatorFormat}, []huma.Transformer{briefly}
	config.Components.Schemas = huma.NewMapRegistry("#/components/schemas/", func(t reflect.Type, hint string) string {
		for t.Kind() == reflect.Pointer {
			t = t.Elem()
		}
		return path.Base(t.PkgPath()) + "." + huma.DefaultSchemaNamer(t, hint)
	})
	config.Components.SecuritySchemes = map[string]*huma.SecurityScheme{"token": {Type: "http", Scheme: "bearer"}}
	config.Security = []map[string][]string{{"token": {}}}
	return config
}

func route[In, Out any](a huma.API, pattern, summary string, handle func(context.Context, *In) (Out, error)) {
	method, route, _ := strings.Cut(pattern, " ")
	operation := huma.Operation{
		OperationID: huma.GenerateOperationID(method, route, new(Out)), Method: method, Path: route, Summary: summary,
		MaxBodyBytes: cmp.Or(doors[pattern].maxBody, maxSmallBytes), BodyReadTimeout: -1,
	}
	huma.Register(a, operation, func(ctx context.Context, in *In) (*body[Out], error) {
		out, err := handle(ctx, in)
		if err != nil {
			return nil, refusalIn(ctx, err)
		}
		return &body[Out]{out}, nil
	})
}
