package server

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// A slow client holds no lock, only its own connection and buffers, and these limits bound both.
const (
	maxHeaderBytes = 32 << 10
	// stallTime is how long a client may keep a request or an answer standing still.
	stallTime = 30 * time.Second
	// minBytesPerSecond is the slowest that a body may arrive after that.
	minBytesPerSecond = 16 << 10
	// maxConnections is for one source, which may be a whole fleet behind NAT.
	maxConnections = 32768
)

type bodyKey struct{}

// patiently puts deadlines on the client's side of each request, and none on the handler's.
func patiently(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		body := &patientBody{ReadCloser: r.Body, control: control, start: time.Now()}
		r = r.WithContext(context.WithValue(r.Context(), bodyKey{}, body))
		if r.ContentLength != 0 {
			r.Body = body
			body.extend()
		}
		next.ServeHTTP(patientWriter{w, control}, r)
		body.finish()
		_ = control.SetWriteDeadline(time.Now().Add(stallTime)) // For what is still buffered.
	})
}

type patientBody struct {
	io.ReadCloser
	control *http.ResponseController
	start   time.Time
	read    atomic.Int64

	// A relay's transport may still be reading when the handler returns, and the controller is then off limits.
	mu       sync.Mutex
	finished bool
}

func (b *patientBody) extend() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.finished {
		_ = b.control.SetReadDeadline(b.start.Add(stallTime + time.Duration(b.read.Load())*time.Second/minBytesPerSecond)) // Both protocols can.
	}
}

func (b *patientBody) finish() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.finished = true
}

func (b *patientBody) untouched() bool { return b.read.Load() == 0 }

func (b *patientBody) Read(p []byte) (int, error) {
	b.extend()
	n, err := b.ReadCloser.Read(p)
	if b.read.Add(int64(n)); errors.Is(err, io.EOF) {
		b.finish() // The server has lifted the deadline, or no longer heeds it.
	}
	return n, err
}

type patientWriter struct {
	http.ResponseWriter
	control *http.ResponseController
}

func (w patientWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w patientWriter) timed(f func() error) error {
	return errors.Join(w.control.SetWriteDeadline(time.Now().Add(stallTime)), f(), w.control.SetWriteDeadline(time.Time{}))
}

func (w patientWriter) FlushError() error { return w.timed(w.control.Flush) }

func (w patientWriter) Write(p []byte) (written int, err error) {
	for chunk := range slices.Chunk(p, minBytesPerSecond*int(stallTime/time.Second)) {
		if err = w.timed(func() error {
			n, err := w.ResponseWriter.Write(chunk)
			written += n
			return err
		}); err != nil {
			break
		}
	}
	return written, err
}

func remoteAddr(hostPort string) netip.Addr {
	addr, _ := netip.ParseAddrPort(hostPort) // The listener is TCP.
	return addr.Addr().Unmap().WithZone("")
}

// sourceOf returns what one party can be taken to have: an IPv4 address, or an IPv6 subnet.
func sourceOf(addr netip.Addr) netip.Prefix {
	prefix, _ := addr.Prefix(min(addr.BitLen(), 64)) // The length fits.
	return prefix
}

// countingListener hangs up on a source that has too many connections, so that it cannot use up the descriptors.
type countingListener struct {
	net.Listener
	limit int
	mu    sync.Mutex
	open  map[netip.Prefix]int
}

func limitConnections(l net.Listener) *countingListener {
	files := syscall.Rlimit{Cur: 2 * maxConnections}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // The guess will do.
	return &countingListener{Listener: l, limit: int(min(files.Cur/10*9, maxConnections)), open: map[netip.Prefix]int{}}
}

func (l *countingListener) count(source netip.Prefix, change int) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.open[source] + change
	if l.open[source] = n; n == 0 {
		delete(l.open, source)
	}
	return n
}

func (l *countingListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		source := sourceOf(remoteAddr(conn.RemoteAddr().String()))
		counted := countedConn{conn, sync.OnceFunc(func() { l.count(source, -1) })}
		if l.count(source, 1) <= l.limit {
			return counted, nil
		}
		_ = counted.Close()
	}
}

type countedConn struct {
	net.Conn
	release func()
}

func (c countedConn) Close() error {
	c.release()
	return c.Conn.Close()
}
