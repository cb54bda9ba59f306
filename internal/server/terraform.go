package server

import (
	"context"
	"errors"
	"net/http"

	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/policy"
	"sluice/internal/store"
	"sluice/internal/terraform"
)

// terraformDocument names the stored record of Terraform's objects.
const terraformDocument = "terraform"

func (s *server) openTerraform(ctx context.Context) error {
	saved, err := s.store.Document(ctx, terraformDocument)
	if errors.Is(err, store.ErrNotFound) {
		saved, err = nil, nil
	}
	if err == nil {
		s.terraform, err = terraform.Open(terraformFleet{s}, saved, terraform.Timing{}, s.log)
	}
	return err
}

// withTerraform serves the Terraform API ahead of other routes, since a ServeMux would redirect some of its requests.
func (s *server) withTerraform(others http.Handler) http.Handler {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch status, object, err := s.terraform.Answer(r, caller(r.Context())); {
		case err != nil:
			fail(w, refusalIn(r.Context(), err))
		case object == nil:
			w.WriteHeader(status)
		default:
			answer(w, status, object)
		}
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case !terraform.Serves(r):
			others.ServeHTTP(w, r)
		case r.Method == http.MethodGet:
			s.guard.serve(door{api.ReadRole, maxSmallBytes}, handler, w, r)
		default:
			s.guard.serve(door{api.ApplyRole, terraform.MaxObjectBytes}, handler, w, r)
		}
	})
}

// checkBeside is check for an operator, whose proposal leaves Terraform's objects as they are.
func (s *server) checkBeside(ctx context.Context, sent api.Proposal) (next candidate, err error) {
	for {
		base, p := s.current.Load().revision, sent
		var warnings policy.Problems
		switch {
		case p.Settings != nil:
		case p.Rollback != 0:
			var old api.Export
			if old, err = s.export(ctx, p.Rollback); err == nil {
				p.Files, warnings, err = s.terraform.Restore(p.Rollback, old.Files)
			}
		default:
			p.Files, err = s.terraform.Complete(p.Files)
		}
		if err != nil {
			return next, err
		}
		// If a revision came between, the files may hold an older one of Terraform's.
		if next, err = s.check(ctx, p); next.base == base {
			next.warnings = append(warnings, next.warnings...)
			return next, s.terraform.Blame(err)
		}
	}
}

// adoptBeside is adopt for an operator, whose revision must not stand in the way of writes that Terraform has been promised.
func (s *server) adoptBeside(ctx context.Context, p api.Proposal, next candidate, groups map[string]live.Group) (transition, error) {
	defer s.terraform.Hold()()
	if p.Settings != nil {
		// Admit knows only the stored settings. If this publishes anything, the setting is checked again on top of it.
		if err := s.terraform.Flush(ctx); err != nil {
			s.log.Error("Terraform's writes could not be published ahead of a setting", "error", err)
		}
	} else if err := s.terraform.Admit(ctx, next.Files); err != nil {
		return transition{}, err
	}
	return s.adopt(ctx, p, next, groups)
}

// terraformFleet is the server as the Terraform API sees it.
type terraformFleet struct{ *server }

func (f terraformFleet) Newest() (int, []policy.File) {
	if st := f.current.Load(); st.revision != nil {
		return st.fleet.Revision, st.revision.Files
	}
	return 0, nil
}

func (f terraformFleet) Check(ctx context.Context, files []policy.File) (*policy.Policy, error) {
	next, err := f.check(ctx, api.Proposal{Files: files})
	if err != nil {
		return nil, err
	}
	return next.Policy, nil
}

func (f terraformFleet) Resolve(ctx context.Context, specs map[string]live.Spec) (map[string]live.Group, []live.Group) {
	return f.groups.Prepare(ctx, specs, false, nil)
}

func (f terraformFleet) Group(name string) (live.Group, bool) {
	g, ok := f.groups.Groups().ByName[name]
	return g, ok
}

func (f terraformFleet) Save(ctx context.Context, record []byte) error {
	_, err := f.commit(ctx, func(d *draft) error {
		d.writes = append(d.writes, func(tx *store.Tx) { tx.PutDocument(terraformDocument, record) })
		return nil
	})
	return err
}

func (f terraformFleet) Publish(ctx context.Context, p terraform.Publication) error {
	proposal := api.Proposal{Files: p.Files, IfRevision: &p.Base, Message: "Terraform"}
	next, err := f.check(ctx, proposal)
	if next.vouched = false; err == nil {
		_, err = f.adopt(context.WithValue(ctx, callerKey{}, store.Credential{Name: p.Author}), proposal, next, p.Groups)
	}
	return err
}
