package api

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"sluice/internal/pki"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func listen(t *testing.T, serve func(net.Conn)) string {
	l := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			go func() {
				serve(conn)
				_ = conn.Close()
			}()
		}
	}()
	return l.Addr().String()
}

func TestProbeIsAnsweredOnlyByTheServer(t *testing.T) {
	ours, other := must(pki.NewAuthority()), must(pki.NewAuthority())
	var hellos atomic.Int64
	server := func(a pki.Authority, knows bool) string {
		config := must(a.ServerConfig(nil, nil))
		config.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			hellos.Add(1)
			return nil, nil
		}
		return listen(t, func(conn net.Conn) {
			if knows {
				conn = AnswerKnocks(conn, a.DER())
			}
			_, _ = io.Copy(io.Discard, tls.Server(conn, config))
		})
	}
	current := server(ours, true)
	c := NewClient([]string{current}, must(pki.ClientConfig(string(ours.Certificate))), "")
	if err := c.Probe(t.Context(), current); err != nil {
		t.Errorf("before the first contact: %v", err)
	}
	_ = must(c.Dial(t.Context())).Close()
	if before := hellos.Load(); c.Probe(t.Context(), current) != nil || hellos.Load() != before {
		t.Error("a knock fails, or takes a handshake")
	}
	if err := c.Probe(t.Context(), server(ours, false)); err != nil {
		t.Errorf("with a server that knows no knocks: %v", err)
	}
	for name, address := range map[string]string{
		"another fleet's server": server(other, true),
		"an echo":                listen(t, func(conn net.Conn) { _, _ = io.Copy(conn, conn) }),
		"one that hangs up":      listen(t, func(net.Conn) {}),
	} {
		if c.Probe(t.Context(), address) == nil {
			t.Errorf("%s passes for the server", name)
		}
	}
}

type scriptedConn struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (c *scriptedConn) Read(p []byte) (int, error)  { return c.in.Read(p) }
func (c *scriptedConn) Write(p []byte) (int, error) { return c.out.Write(p) }

func FuzzKnock(f *testing.F) {
	for _, seed := range []string{knockMark + "0123456789abcdef", knockMark, "\x16\x03\x01 hello", "s", ""} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, sent []byte) {
		conn := &scriptedConn{in: bytes.NewReader(sent)}
		passed := must(io.ReadAll(AnswerKnocks(conn, []byte("authority"))))
		isKnock := bytes.HasPrefix(sent, []byte(knockMark)) && len(sent) >= knockSize
		if isKnock != (conn.out.Len() > 0) || !bytes.HasPrefix(sent, []byte("s")) && !bytes.Equal(passed, sent) {
			t.Errorf("%q is answered with %q, and passed on as %q", sent, conn.out.Bytes(), passed)
		}
	})
}
