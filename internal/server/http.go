package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"sluice/internal/api"
	"sluice/internal/policy"
	"sluice/internal/store"
)

func refuse(status int, format string, args ...any) error {
	return &api.Error{Status: status, Detail: fmt.Sprintf(format, args...)}
}

var errNoPolicy = refuse(http.StatusConflict, `no policy has been applied yet; start with "sluice apply POLICY"`)

// refusal returns any error in the form that clients get.
func refusal(err error) *api.Error {
	if e, ok := errors.AsType[*api.Error](err); ok {
		return e
	}
	if problems, ok := errors.AsType[policy.Problems](err); ok {
		return &api.Error{Status: http.StatusUnprocessableEntity, Detail: "the policy is refused", Problems: problems}
	}
	return &api.Error{Status: http.StatusInternalServerError, Detail: err.Error()}
}

func answer[T any](w http.ResponseWriter, status int, v T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v) // The client is gone.
}

func fail(w http.ResponseWriter, err error) { answer(w, refusal(err).Status, refusal(err)) }

type callerKey struct{}

// caller returns the name of the operator or the device that made a request.
func caller(ctx context.Context) string {
	name, _ := ctx.Value(callerKey{}).(string)
	return name
}

// require lets only requests with a credential of one kind through.
func (s *server) require(kind store.Kind, next http.Handler) http.Handler {
	remedy := map[store.Kind]string{
		store.Admin: "use the admin.json that this server wrote",
		store.Agent: `enrol this machine again, with a token from "sluice enroll DEVICE --replace"`,
	}[kind]
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name, err := s.store.Holder(r.Context(), kind, strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
		if errors.Is(err, store.ErrNotFound) {
			err = refuse(http.StatusUnauthorized, "the server does not accept this token; %s", remedy)
		}
		if err != nil {
			fail(w, err)
			return
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callerKey{}, name)))
	})
}

// Agents' requests are small, and one route takes them from anyone.
const (
	maxAgentBytes = 1 << 20
	agentPatience = time.Minute
)

func read[In any](w http.ResponseWriter, r *http.Request) (in In, err error) {
	control := http.NewResponseController(w)
	if err = control.SetReadDeadline(time.Now().Add(agentPatience)); err == nil {
		err = json.NewDecoder(http.MaxBytesReader(w, r.Body, maxAgentBytes)).Decode(&in)
	}
	if err != nil {
		return in, refuse(http.StatusBadRequest, "the request cannot be read: %v", err)
	}
	return in, control.SetReadDeadline(time.Time{})
}

// exchange serves one of the agent's requests. Unlike operators' routes these ignore fields that they
// do not know, so that agents can be upgraded before the server.
func exchange[In, Out any](handle func(context.Context, In) (Out, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var out Out
		in, err := read[In](w, r)
		if err == nil {
			out, err = handle(r.Context(), in)
		}
		if err != nil {
			fail(w, err)
			return
		}
		answer(w, http.StatusOK, out)
	})
}

// feed serves a stream of JSON lines.
func feed[In, Message any](serve func(context.Context, In, stream[Message]) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		control, opened := http.NewResponseController(w), false
		in, err := read[In](w, r)
		if err == nil {
			err = serve(r.Context(), in, stream[Message]{
				open: func() error {
					opened = true
					w.Header().Set("Content-Type", "application/jsonl")
					return control.Flush()
				},
				send: func(m Message) error { return errors.Join(json.NewEncoder(w).Encode(m), control.Flush()) },
			})
		}
		if err != nil && !opened {
			fail(w, err)
		}
	})
}
