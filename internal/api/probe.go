package api

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"slices"
	"time"
)

// Every agent checks its contact with every program, and a TLS handshake for each would be most of the
// cost of a large rollout. So it knocks: it sends knockMark and a nonce in the clear, and the server
// answers with their hash together with its authority's certificate.
//
// That shows that a new connection works both ways and ends at this fleet's server, which is the
// question. It holds no secret. Someone on the path could answer in the server's place, but could as
// well pass a handshake on to it.
const (
	knockMark     = "sluice-knock-1\r\n\r\n"
	knockSize     = len(knockMark) + 16
	knockPatience = 5 * time.Second
)

func knockAnswer(knock, authority []byte) []byte {
	sum := sha256.Sum256(slices.Concat(knock, authority))
	return sum[:]
}

// Probe checks that a new connection reaches the server at one of its addresses. If a knock is not
// answered, as by an older server or through a balancer that expects TLS, a handshake decides.
func (c *Client) Probe(ctx context.Context, server string) error {
	conn, err := connect(ctx, server)
	if err == nil {
		if authority := c.authority.Load(); authority == nil {
			conn, err = handshake(ctx, conn, c.tls)
		} else if !knock(ctx, conn, *authority) {
			_ = conn.Close()
			conn, err = dial(ctx, server, c.tls)
		}
	}
	if err != nil {
		return fmt.Errorf("cannot reach the server at %s: %w", server, err)
	}
	_ = conn.Close() // The answer was the whole point.
	return nil
}

func knock(ctx context.Context, conn net.Conn, authority []byte) bool {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	sent, answer := []byte(knockMark + rand.Text())[:knockSize], make([]byte, sha256.Size)
	err := conn.SetDeadline(time.Now().Add(knockPatience))
	if err == nil {
		_, err = conn.Write(sent)
	}
	if err == nil {
		_, err = io.ReadFull(conn, answer)
	}
	return err == nil && bytes.Equal(answer, knockAnswer(sent, authority))
}

// AnswerKnocks returns a server's connection that, if it begins with a knock, answers that and
// then reads as closed. authority is the certificate in DER.
func AnswerKnocks(conn net.Conn, authority []byte) net.Conn {
	return &knockedConn{Conn: conn, authority: authority}
}

type knockedConn struct {
	net.Conn
	// authority is nil once the first byte has been seen.
	authority []byte
}

func (c *knockedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	authority := c.authority
	if authority == nil || n == 0 {
		return n, err
	}
	if c.authority = nil; p[0] != knockMark[0] { // No TLS record begins with that.
		return n, err
	}
	received := make([]byte, knockSize)
	if _, err := io.ReadFull(io.MultiReader(bytes.NewReader(p[:n]), c.Conn), received); err == nil && bytes.HasPrefix(received, []byte(knockMark)) {
		_, _ = c.Write(knockAnswer(received, authority)) // The client then tries a handshake.
	}
	return 0, io.EOF
}
