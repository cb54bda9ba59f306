package api

import (
	"bufio"
	"bytes"
	"cmp"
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
	"sync"
	"sync/atomic"
	"time"

	"sluice/internal/pki"
)

// Context tells a client where the server is and who it is to it. The server writes one as admin.json.
type Context struct {
	Server string `json:"server"`
	// Servers are other replicas, to try if Server cannot answer.
	Servers []string `json:"servers,omitempty"`
	CA      string   `json:"ca"`
	Token   string   `json:"token"`
}

// Client returns a client for the context.
func (c Context) Client() (*Client, error) {
	var servers []string
	for _, server := range append([]string{c.Server}, c.Servers...) {
		u, err := url.Parse(server)
		if err != nil || u.Scheme != "https" || u.Hostname() == "" {
			return nil, errors.New(`its "server", or one of its "servers", is not a URL like https://192.0.2.1:7443`)
		}
		servers = append(servers, net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "443")))
	}
	config, err := pki.ClientConfig(c.CA)
	if err != nil {
		return nil, err
	}
	return NewClient(servers, config, c.Token), nil
}

// Keepalive has both ends notice a dead connection within half a minute, with no traffic of their own.
// Neither compresses headers, since a table for each of a fleet's connections costs more than it saves.
var Keepalive = http.HTTP2Config{SendPingTimeout: 15 * time.Second, PingTimeout: 10 * time.Second, MaxEncoderHeaderTableSize: 1}

// Client talks to a server that may have several addresses. It is safe for concurrent use.
type Client struct {
	tls   *tls.Config
	token string
	// authority is the certificate, in DER, that the last connection was verified by.
	authority atomic.Pointer[[]byte]

	mu sync.Mutex
	// servers has the one that last worked first.
	servers []string
	// pool has the connections to that one.
	pool *http.Transport
}

// NewClient returns a client that presents a token to the first of the servers that proves itself.
func NewClient(servers []string, config *tls.Config, token string) *Client {
	c := &Client{tls: config.Clone(), token: token, servers: servers}
	c.tls.NextProtos = []string{"h2", "http/1.1"}
	c.pool = c.newPool()
	return c
}

func (c *Client) newPool() *http.Transport {
	return &http.Transport{
		DialTLSContext:    func(ctx context.Context, _, _ string) (net.Conn, error) { return c.Dial(ctx) },
		ForceAttemptHTTP2: true, HTTP2: &Keepalive, IdleConnTimeout: time.Minute,
	}
}

// moveOn sends later requests to the next address, unless another request that failed in the pool has seen to that.
func (c *Client) moveOn(failed *http.Transport) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if failed.CloseIdleConnections(); c.pool == failed {
		c.pool, c.servers = c.newPool(), slices.Concat(c.servers[1:], c.servers[:1])
	}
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
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pool.CloseIdleConnections()
}

// Nothing is the body of a request or an answer that has none.
type Nothing struct{}

// Open makes a request, and returns the body of the answer. A refusal comes back as an *Error.
// If a replica has done nothing about it, or it is only a question, the next address is tried.
func Open[In any](ctx context.Context, c *Client, method, route string, in In) (io.ReadCloser, error) {
	var body bytes.Buffer
	if method != http.MethodGet && method != http.MethodDelete {
		if err := json.NewEncoder(&body).Encode(in); err != nil {
			return nil, err
		}
	}
	for tries := 1; ; tries++ {
		c.mu.Lock()
		pool, addresses := c.pool, len(c.servers)
		c.mu.Unlock()
		answer, err := c.send(ctx, pool, method, route, body.Bytes())
		refusal, refused := errors.AsType[*Error](err)
		_, undialled := errors.AsType[dialError](err)
		again := refused && refusal.Status == http.StatusServiceUnavailable || err != nil && !refused && !undialled && method == http.MethodGet
		if !again || ctx.Err() != nil {
			return answer, err
		}
		// A lone server gets a second try, since it may be between two terms.
		if c.moveOn(pool); tries >= max(addresses, 2) {
			return nil, err
		}
	}
}

func (c *Client) send(ctx context.Context, pool *http.Transport, method, route string, body []byte) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, method, "https://"+pki.ServerName+route, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+c.token)
	req.Header.Set("Content-Type", "application/json")
	resp, err := pool.RoundTrip(req)
	if err != nil {
		return nil, err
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
	body, err := Open(ctx, c, method, route, in)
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
	body, err := Open(ctx, c, http.MethodPost, route, in)
	if err != nil {
		return err
	}
	defer func() { _ = body.Close() }()
	opened()
	for lines := bufio.NewReader(body); ; {
		var m Message
		line, err := lines.ReadBytes('\n')
		if err == nil && len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		if err == nil {
			err = decodeLine(line, &m)
		}
		if err != nil {
			return fmt.Errorf("the feed broke off: %w", err)
		}
		if err := each(m); err != nil {
			return err
		}
	}
}
