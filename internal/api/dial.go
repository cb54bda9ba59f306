package api

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"
)

const (
	// dialTimeout is how long an address has to itself, and how long it may take to accept a connection.
	dialTimeout = 3 * time.Second
	// handshakeTimeout is longer, since a server that has accepted is probably only busy. A fleet that
	// gave up on it and tried again would keep it busy for good, with handshakes that nobody waits for.
	handshakeTimeout = 20 * time.Second
)

func dial(ctx context.Context, server string, config *tls.Config) (net.Conn, error) {
	raw, err := (&net.Dialer{Timeout: dialTimeout, KeepAlive: -1}).DialContext(ctx, "tcp", server)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, err
	}
	return conn, nil
}

// dialError says that none of the addresses answered.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

// Dial opens a new connection to the server. Each address is tried once the one before has failed or had its time.
func (c *Client) Dial(ctx context.Context) (net.Conn, error) {
	c.mu.Lock()
	servers := c.servers
	c.mu.Unlock()
	type result struct {
		server string
		conn   net.Conn
		err    error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results, returned := make(chan result), make(chan struct{})
	defer close(returned)
	var errs []error
	for started := 0; len(errs) < len(servers); {
		var overdue <-chan time.Time
		if started < len(servers) {
			go func(server string) {
				conn, err := dial(ctx, server, c.tls)
				select {
				case results <- result{server, conn, err}:
				case <-returned:
					if err == nil {
						_ = conn.Close()
					}
				}
			}(servers[started])
			started, overdue = started+1, time.After(dialTimeout)
		}
		select {
		case <-overdue:
		case r := <-results:
			if r.err == nil {
				c.prefer(r.server)
				return r.conn, nil
			}
			errs = append(errs, r.err)
		}
	}
	return nil, dialError{fmt.Errorf("cannot reach the server at %s: %w", strings.Join(servers, " or "), errors.Join(errs...))}
}

func (c *Client) prefer(server string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(c.servers, server)
	c.servers = slices.Concat(c.servers[i:], c.servers[:i])
}

// Probe checks that a new connection reaches the server. A whole fleet does this at every rollout, so
// it is as cheap as proof allows: it resumes a session if it can, and its key protects nothing.
func Probe(ctx context.Context, server string, config *tls.Config) error {
	config = config.Clone()
	config.CurvePreferences = []tls.CurveID{tls.CurveP256}
	conn, err := dial(ctx, server, config)
	if err != nil {
		return fmt.Errorf("cannot reach the server at %s: %w", server, err)
	}
	_ = conn.Close() // The handshake was the whole point.
	return nil
}
