// Package terraformtest is a client that behaves as Terraform does with the tomswallapi provider.
package terraformtest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
)

// parallelism is Terraform's default.
const parallelism = 10

// Resource is the path under /api/v1 that an object is sent to, and its body. A path without a slash is a numbered collection.
type Resource struct{ Path, Body string }

func (r Resource) numbered() bool { return !strings.Contains(r.Path, "/") }

// Config has resources by their addresses in the configuration.
type Config map[string]Resource

// ParseConfig reads lines of the form "ADDRESS PATH BODY", where a named object needs no address.
// A later line replaces an earlier one.
func ParseConfig(text string) Config {
	c := Config{}
	for line := range strings.Lines(text) {
		if head, body, ok := strings.Cut(strings.TrimSpace(line), " {"); ok {
			words := strings.Fields(head)
			c[words[0]] = Resource{words[len(words)-1], "{" + body}
		}
	}
	return c
}

// instance is a resource in Terraform's state.
type instance struct {
	Resource
	location string
}

// Client keeps a state, and changes a server to match a configuration. It knows of no order among resources.
type Client struct {
	HTTP            *http.Client
	Endpoint, Token string
	Shuffle         *rand.Rand

	mu    sync.Mutex
	state map[string]instance
	ids   map[string]bool
}

// Refusal is an answer with a status of 400 or more.
type Refusal struct {
	Status int
	Body   string
}

func (r *Refusal) Error() string { return fmt.Sprintf("status %d: %s", r.Status, r.Body) }

// Do makes one request. Numbers in the answer keep their text.
func (c *Client) Do(ctx context.Context, method, path, body string) (map[string]any, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.Endpoint+"/api/v1/"+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	if c.Token != "" {
		request.Header.Set("Authorization", "Bearer "+c.Token)
	}
	if body != "" {
		request.Header.Set("Content-Type", "application/json")
	}
	response, err := c.HTTP.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	data, err := io.ReadAll(response.Body)
	switch {
	case err != nil:
		return nil, err
	case response.Request.Response != nil:
		return nil, fmt.Errorf("%s %s was redirected", method, path)
	case response.StatusCode >= http.StatusBadRequest:
		return nil, &Refusal{response.StatusCode, string(data)}
	case method == http.MethodDelete:
		return nil, nil
	}
	return decode(data)
}

func decode(data []byte) (object map[string]any, err error) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return object, decoder.Decode(&object)
}

func gone(err error) bool {
	refusal, ok := errors.AsType[*Refusal](err)
	return ok && refusal.Status == http.StatusNotFound
}

// echoes reports whether an answer is what was sent, but for the fields that the server gives.
func echoes(answer map[string]any, body string) bool {
	sent, err := decode([]byte(body))
	answer = maps.Clone(answer)
	for _, field := range []string{"id", "resolved", "resolved_at"} {
		delete(answer, field)
	}
	return err == nil && reflect.DeepEqual(answer, sent)
}

// Plan reads every object, and returns the addresses of those that an apply would change.
func (c *Client) Plan(ctx context.Context, config Config) (changes []string, err error) {
	for address, i := range c.state {
		answer, err := c.Do(ctx, http.MethodGet, i.location, "")
		switch wanted, kept := config[address]; {
		case gone(err):
			delete(c.state, address)
		case err != nil:
			return nil, err
		case !kept || !echoes(answer, wanted.Body):
			changes = append(changes, address)
		}
	}
	for address := range config {
		if _, exists := c.state[address]; !exists {
			changes = append(changes, address)
		}
	}
	slices.Sort(changes)
	return changes, nil
}

// Apply makes the planned changes in a random order, ten at a time. It goes on after a failure, and returns them all.
func (c *Client) Apply(ctx context.Context, config Config) error {
	changes, err := c.Plan(ctx, config)
	if err != nil {
		return err
	}
	if c.state == nil {
		c.state, c.ids = map[string]instance{}, map[string]bool{}
	}
	c.Shuffle.Shuffle(len(changes), func(i, j int) { changes[i], changes[j] = changes[j], changes[i] })
	var work errgroup.Group
	work.SetLimit(parallelism)
	failures := make([]error, len(changes))
	for i, address := range changes {
		work.Go(func() error {
			if err := c.change(ctx, address, config[address]); err != nil {
				failures[i] = fmt.Errorf("%s: %w", address, err)
			}
			return nil
		})
	}
	return errors.Join(append(failures, work.Wait())...)
}

// change creates, updates or deletes one resource. A numbered one is updated by making the new before deleting the old.
func (c *Client) change(ctx context.Context, address string, wanted Resource) error {
	c.mu.Lock()
	old, existed := c.state[address]
	c.mu.Unlock()
	next := instance{wanted, wanted.Path}
	if wanted.Path != "" {
		method := http.MethodPut
		if wanted.numbered() {
			method = http.MethodPost
		}
		answer, err := c.Do(ctx, method, wanted.Path, wanted.Body)
		if err != nil {
			return err
		}
		if !echoes(answer, wanted.Body) {
			return fmt.Errorf("inconsistent result after apply: %v", answer)
		}
		id, _ := answer["id"].(json.Number)
		c.mu.Lock()
		if wanted.numbered() {
			if next.location += "/" + id.String(); id == "" || id == "0" || c.ids[next.location] {
				err = fmt.Errorf("the id %q is missing or was given before", id)
			}
			c.ids[next.location] = true
		}
		c.state[address] = next
		c.mu.Unlock()
		if err != nil {
			return err
		}
	}
	if existed && old.location != next.location {
		if _, err := c.Do(ctx, http.MethodDelete, old.location, ""); err != nil && !gone(err) {
			return err
		}
	}
	if wanted.Path == "" {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.state, address)
	}
	return nil
}
