package api

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"sluice/internal/pki"
)

// Context tells a client where the server is and who it is to it. The server writes one as admin.json.
type Context struct {
	Server string `json:"server"`
	CA     string `json:"ca"`
	Token  string `json:"token"`
}

// Client returns a client for the context.
func (c Context) Client() (*Client, error) {
	u, err := url.Parse(c.Server)
	if err != nil || u.Scheme != "https" || u.Hostname() == "" {
		return nil, errors.New(`its "server" is not a URL like https://192.0.2.1:7443`)
	}
	if u.Port() == "" {
		u.Host = net.JoinHostPort(u.Hostname(), "443")
	}
	config, err := pki.ClientConfig(c.CA)
	if err != nil {
		return nil, err
	}
	return NewClient([]string{u.Host}, config, c.Token), nil
}

// Keepalive has both ends notice a dead connection within half a minute, with no traffic of their own.
var Keepalive = http.HTTP2Config{SendPingTimeout: 15 * time.Second, PingTimeout: 10 * time.Second}

const dialTimeout = 3 * time.Second

// Client talks to a server that may have several addresses. It is safe for concurrent use.
type Client struct {
	http  *http.Client
	tls   *tls.Config
	token string

	mu sync.Mutex
	// servers has the one that last worked first.
	servers []string
}

// NewClient returns a client that presents a token to the first of the servers that proves itself.
func NewClient(servers []string, config *tls.Config, token string) *Client {
	c := &Client{tls: config.Clone(), token: token, servers: servers}
	c.tls.NextProtos = []string{"h2", "http/1.1"}
	c.http = &http.Client{Transport: &http.Transport{
		DialTLSContext:    func(ctx context.Context, _, _ string) (net.Conn, error) { return c.Dial(ctx) },
		ForceAttemptHTTP2: true, HTTP2: &Keepalive,
	}}
	return c
}

// Learn adds addresses to try, as host:port. Like the others, they have to prove that they are the server.
func (c *Client) Learn(servers ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, server := range servers {
		if !slices.Contains(c.servers, server) {
			c.servers = append(slices.Clip(c.servers), server)
		}
	}
}

// Close drops the connections that are not in use.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// Dial opens a new connection to the server.
func (c *Client) Dial(ctx context.Context) (net.Conn, error) {
	c.mu.Lock()
	servers := c.servers
	c.mu.Unlock()
	var errs []error
	for i, server := range servers {
		conn, err := (&tls.Dialer{NetDialer: &net.Dialer{Timeout: dialTimeout}, Config: c.tls}).DialContext(ctx, "tcp", server)
		if err == nil {
			c.mu.Lock()
			c.servers = slices.Concat(servers[i:], servers[:i])
			c.mu.Unlock()
			return conn, nil
		}
		errs = append(errs, err)
	}
	return nil, fmt.Errorf("cannot reach the server at %s: %w", strings.Join(servers, " or "), errors.Join(errs...))
}

// Nothing is the body of a request or an answer that has none.
type Nothing struct{}

func send[In any](ctx context.Context, c *Client, method, route string, in In) (io.ReadCloser, error) {
	var body bytes.Buffer
	if method != http.MethodGet {
		if err := json.NewEncoder(&body).Encode(in); err != nil {
			return nil, err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, "https://"+pki.ServerName+route, &body)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+c.token)
	req.Header.Set("Content-Type", "application/json")
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, errors.Unwrap(err) // The wrapper only adds a URL that is not the real address.
	}
	if resp.StatusCode < http.StatusMultipleChoices {
		return resp.Body, nil
	}
	refusal := &Error{Status: resp.StatusCode, Detail: "the server answered " + resp.Status}
	_ = json.NewDecoder(io.LimitReader(resp.Body, 16<<20)).Decode(refusal) // The status alone will do.
	_ = resp.Body.Close()
	return nil, refusal
}

// Call makes one request. A refusal comes back as an *Error.
func Call[Out, In any](ctx context.Context, c *Client, method, route string, in In) (out Out, err error) {
	body, err := send(ctx, c, method, route, in)
	if err != nil {
		return out, err
	}
	defer func() { _ = body.Close() }()
	err = json.NewDecoder(body).Decode(&out)
	return out, err
}

// Get is Call for a request without a body.
func Get[Out any](ctx context.Context, c *Client, route string) (Out, error) {
	return Call[Out](ctx, c, http.MethodGet, route, Nothing{})
}

// Follow opens a feed, calls opened, and passes on each message until the feed breaks or each returns an error.
func Follow[Message, In any](ctx context.Context, c *Client, route string, in In, opened func(), each func(Message) error) error {
	body, err := send(ctx, c, http.MethodPost, route, in)
	if err != nil {
		return err
	}
	defer func() { _ = body.Close() }()
	opened()
	for decoder := json.NewDecoder(body); ; {
		var m Message
		if err := decoder.Decode(&m); err != nil {
			return fmt.Errorf("the feed broke off: %w", err)
		}
		if err := each(m); err != nil {
			return err
		}
	}
}
