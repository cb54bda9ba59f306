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

func connect(ctx context.Context, server string) (net.Conn, error) {
	return (&net.Dialer{Timeout: dialTimeout, KeepAlive: -1}).DialContext(ctx, "tcp", server)
}

func dial(ctx context.Context, server string, config *tls.Config) (*tls.Conn, error) {
	raw, err := connect(ctx, server)
	if err != nil {
		return nil, err
	}
	return handshake(ctx, raw, config)
}

func handshake(ctx context.Context, raw net.Conn, config *tls.Config) (*tls.Conn, error) {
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
		conn   *tls.Conn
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
				if chains := r.conn.ConnectionState().VerifiedChains; len(chains) > 0 {
					c.authority.Store(new(chains[0][len(chains[0])-1].Raw))
				}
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
