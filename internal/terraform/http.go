package terraform

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"sluice/internal/api"
	"sluice/internal/live"
)

// MaxObjectBytes leaves room for a static group of some 200,000 members.
const MaxObjectBytes = 4 << 20

func refuse(status int, format string, args ...any) error {
	return &api.Error{Status: status, Detail: fmt.Sprintf(format, args...)}
}

// segments returns what follows /api/v1 in a request's path. The provider doubles a slash if its
// endpoint ends in one, and would follow a redirect with a GET.
func segments(r *http.Request) (parts []string, ours bool) {
	rest, ours := strings.CutPrefix(strings.TrimLeft(r.URL.EscapedPath(), "/"), "api/v1/")
	for part := range strings.SplitSeq(rest, "/") {
		part, _ = url.PathUnescape(part) // EscapedPath is always valid.
		parts = append(parts, part)
	}
	return parts, ours
}

// Serves reports whether a request is for the Terraform API.
func Serves(r *http.Request) bool {
	_, ours := segments(r)
	return ours
}

// route returns the object that a path names. Its id is zero for a numbered collection itself.
// The provider takes 404 to mean that an object is gone, so a path that is not understood gets another status.
func route(parts []string) (key, error) {
	if slices.Contains(unsupported, parts[0]) {
		return key{}, refuse(http.StatusNotImplemented, "the resource %q is not supported by Sluice, which stores only what it enforces; remove it from the configuration", parts[0])
	}
	if len(parts) == 4 && parts[0] == resources[deviceKind].collection && parts[2] == resources[bindingKind].collection && !strings.Contains(parts[1], ":") {
		return key{Kind: bindingKind, Name: parts[1] + ":" + parts[3]}, nil
	}
	for k, r := range resources {
		switch {
		case r.collection != parts[0] || k == bindingKind:
		case r.keyFields != nil && len(parts) == 2 && parts[1] != "":
			return key{Kind: k, Name: parts[1]}, nil
		case r.keyFields == nil && len(parts) == 1:
			return key{Kind: k}, nil
		case r.keyFields == nil && len(parts) == 2:
			if id, err := strconv.ParseInt(parts[1], 10, 64); err == nil && id > 0 {
				return key{Kind: k, ID: id}, nil
			}
		}
	}
	return key{}, refuse(http.StatusBadRequest, "%q is not a path of the Terraform API; use COLLECTION/NAME or COLLECTION/ID", strings.Join(parts, "/"))
}

// Answer carries out a request whose author has been allowed to make it. A nil body goes with status 204.
func (a *Adapter) Answer(r *http.Request, author string) (status int, body map[string]json.RawMessage, err error) {
	parts, _ := segments(r)
	k, err := route(parts)
	if err != nil {
		return 0, nil, err
	}
	methods := []string{http.MethodGet, http.MethodPut, http.MethodDelete}
	if k.ID != 0 {
		methods = []string{http.MethodGet, http.MethodDelete}
	} else if k.Name == "" {
		methods = []string{http.MethodPost}
	}
	if !slices.Contains(methods, r.Method) {
		return 0, nil, refuse(http.StatusMethodNotAllowed, "this path does not take %s; use %s", r.Method, strings.Join(methods, " or "))
	}
	if r.Method == http.MethodPut || r.Method == http.MethodPost {
		return a.store(r.Context(), k, r.Body, author)
	}
	o, exists := a.current.Load().objects[k]
	switch {
	case !exists:
		return 0, nil, refuse(http.StatusNotFound, "Terraform has no %s; create it first", k)
	case r.Method == http.MethodGet:
		return http.StatusOK, a.echo(k, o), nil
	}
	return http.StatusNoContent, nil, a.submit(r.Context(), &write{key: k, author: author})
}

func (a *Adapter) store(ctx context.Context, k key, body io.ReadCloser, author string) (int, fields, error) {
	o, err := read(k, body)
	if err != nil {
		return 0, nil, err
	}
	status := http.StatusOK
	if k.Name == "" {
		status, k.ID = http.StatusCreated, a.lastID.Add(1)
	}
	if err := a.submit(ctx, &write{key: k, object: &o, author: author}); err != nil {
		return 0, nil, err
	}
	return status, a.echo(k, o), nil
}

func read(k key, body io.ReadCloser) (object, error) {
	data, err := io.ReadAll(http.MaxBytesReader(nil, body, MaxObjectBytes))
	if _, large := errors.AsType[*http.MaxBytesError](err); large {
		return object{}, refuse(http.StatusRequestEntityTooLarge, "the object is larger than %d MiB; split it", MaxObjectBytes>>20)
	}
	var sent fields
	if err != nil || json.Unmarshal(data, &sent) != nil || sent == nil {
		return object{}, refuse(http.StatusBadRequest, "the body is not one JSON object; send the %s as one", k.Kind)
	}
	if k.Kind == groupKind {
		delete(sent, "resolved")
		delete(sent, "resolved_at")
	}
	o, err := decode(k.Kind, sent)
	if err != nil {
		return o, refuse(http.StatusUnprocessableEntity, "%v", err)
	}
	var named []string
	for _, field := range resources[k.Kind].keyFields {
		var name string
		_ = json.Unmarshal(sent[field], &name) // An absent one stays empty.
		named = append(named, name)
	}
	if name := strings.Join(named, ":"); name != k.Name {
		return o, refuse(http.StatusUnprocessableEntity, "the path names %q and the body %q; make %s agree with the path", k.Name, name, strings.Join(resources[k.Kind].keyFields, " and "))
	}
	return o, nil
}

// echo returns an object as it was sent, with the few fields that are the server's to give.
func (a *Adapter) echo(k key, o object) fields {
	out := maps.Clone(o.fields)
	if k.ID != 0 {
		out["id"] = strconv.AppendInt(nil, k.ID, 10)
	}
	if sent, ok := o.value.(*addressGroup); ok && strings.EqualFold(sent.Type, string(live.ASN)) {
		g, known := a.fleet.Group(k.Name)
		if pending, ok := a.current.Load().groups[k.Name]; ok && !fleetHas(a.fleet, k.Name, pending.Spec) {
			g, known = pending, true
		}
		if known {
			// Strings always encode.
			out["resolved"], _ = json.Marshal(append([]string{}, prefixTexts(g.Members)...))
			out["resolved_at"], _ = json.Marshal(g.Refreshed.UTC().Format(time.RFC3339))
		}
	}
	return out
}
