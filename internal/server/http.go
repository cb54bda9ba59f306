package server

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"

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
	if errors.Is(err, store.ErrDeposed) {
		return &api.Error{Status: http.StatusServiceUnavailable, Detail: store.ErrDeposed.Error() + ", so nothing was done; try again"}
	}
	return &api.Error{Status: http.StatusInternalServerError, Detail: err.Error()}
}

// refusalIn is refusal for a request that may have failed only because the term ended under it.
// Status 503 always means that nothing was done, so that a client can try another replica.
func refusalIn(ctx context.Context, err error) *api.Error {
	if errors.Is(context.Cause(ctx), store.ErrDeposed) && !errors.Is(err, store.ErrUnsure) {
		err = store.ErrDeposed
	}
	return refusal(err)
}

func answer[T any](w http.ResponseWriter, status int, v T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v) // The client is gone.
}

func fail(w http.ResponseWriter, err error) {
	status := refusal(err).Status
	if status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	answer(w, status, refusal(err))
}

func read[In any](r *http.Request) (in In, err error) {
	data, err := io.ReadAll(r.Body)
	if err == nil {
		err = decode(data, &in, maxAgentValues)
	}
	if large, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return in, tooLarge(large.Limit)
	}
	if err != nil {
		return in, refuse(http.StatusBadRequest, "the request cannot be read: %v", err)
	}
	return in, nil
}

// exchange serves one of the agent's requests. Unlike operators' routes these ignore fields that they
// do not know, so that agents can be upgraded before the server.
func exchange[In, Out any](handle func(context.Context, In) (Out, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var out Out
		in, err := read[In](r)
		if err == nil {
			out, err = handle(r.Context(), in)
		}
		if err != nil {
			fail(w, refusalIn(r.Context(), err))
			return
		}
		answer(w, http.StatusOK, out)
	}
}

// writeLine writes a handout's program as it is. The encoder would check and copy all of it again for each device.
func writeLine(w io.Writer, message any) error {
	h, ok := message.(*api.Handout)
	if !ok {
		return json.NewEncoder(w).Encode(message)
	}
	outline := *h
	outline.Program = nil
	line, err := json.Marshal(outline)
	before, after, _ := bytes.Cut(line, []byte(`"program":null`))
	if err == nil {
		_, err = (&net.Buffers{slices.Concat(before, []byte(`"program":`)), h.Program, append(after, '\n')}).WriteTo(w)
	}
	return err
}

// feed serves a stream of JSON lines. A fleet's feeds spend their lives waiting here, so the work is
// kept in functions that have returned by then, and the stacks can shrink.
func feed[In, Message any](open func(context.Context, In) (source[Message], error)) http.HandlerFunc {
	begin := func(w http.ResponseWriter, r *http.Request) (from source[Message], err error) {
		in, err := read[In](r)
		if err == nil {
			from, err = open(r.Context(), in)
		}
		if err != nil {
			fail(w, refusalIn(r.Context(), err))
			return from, err
		}
		w.Header().Set("Content-Type", "application/jsonl")
		return from, http.NewResponseController(w).Flush()
	}
	return func(w http.ResponseWriter, r *http.Request) {
		from, err := begin(w, r)
		if from.close != nil {
			defer from.close()
		}
		for err == nil {
			var m *Message
			var changed [2]<-chan struct{}
			if m, changed, err = from.next(); m != nil {
				err = errors.Join(writeLine(w, m), http.NewResponseController(w).Flush())
			} else if err == nil {
				select {
				case <-changed[0]:
				case <-changed[1]:
				case <-r.Context().Done():
					return
				}
			}
		}
	}
}
