package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Listen opens a TCP port in the node until the lab closes.
func (n *Node) Listen(address string) (l net.Listener, err error) {
	err = n.Do(func() error {
		l, err = new(net.ListenConfig).Listen(context.Background(), "tcp", address)
		return err
	})
	if err == nil {
		n.lab.onClose(func() { _ = l.Close() })
	}
	return l, err
}

// ListenUDP opens a UDP port in the node until the lab closes.
func (n *Node) ListenUDP(address string) (conn *net.UDPConn, err error) {
	err = n.Do(func() error {
		conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address)))
		return err
	})
	if err == nil {
		n.lab.onClose(func() { _ = conn.Close() })
	}
	return conn, err
}

// Answer has the node tell everyone who connects to these TCP ports its name and the address that they came from.
func (n *Node) Answer(ports ...int) *Node {
	for _, port := range ports {
		n.lab.try("listening on "+n.Name, func() error {
			l, err := n.Listen(fmt.Sprintf(":%d", port))
			if err != nil {
				return err
			}
			go func() {
				for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
					peer, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
					_, _ = fmt.Fprintf(conn, "%s saw %s", n.Name, peer) // The prober sees any failure.
					_ = conn.Close()
				}
			}()
			return nil
		})
	}
	return n
}

// Dial connects from the node to an address and port. from is the node's address to use, or empty for any.
func (n *Node) Dial(ctx context.Context, from, to string) (conn net.Conn, err error) {
	var dialer net.Dialer
	if from != "" {
		dialer.LocalAddr = &net.TCPAddr{IP: net.ParseIP(from)}
	}
	err = n.Do(func() error {
		conn, err = dialer.DialContext(ctx, "tcp", to)
		return err
	})
	return conn, err
}

// Relay joins a connection from elsewhere to a new one from the node, until either ends.
func (n *Node) Relay(ctx context.Context, outside net.Conn, to string) {
	defer func() { _ = outside.Close() }()
	inside, err := n.Dial(ctx, "", to)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(inside, outside) // Either end may hang up.
		_ = inside.Close()
	}()
	_, _ = io.Copy(outside, inside)
}

// patience is how long a probe waits for its first packet to be answered. It is below TCP's first retransmission.
const patience = 700 * time.Millisecond

var errUnanswered = errors.New("the first packet was not answered")

// Probe opens one connection to a port that Answer serves, and returns the answer. from is the
// node's address to use, or empty for any.
//
// It passes only if its very first packet does, so it is a sample of one moment. That is asked of
// the kernel and not of a clock, so a busy machine cannot make it fail.
func (n *Node) Probe(from, to string) (string, error) {
	target, err := netip.ParseAddrPort(to)
	if err != nil {
		return "", err
	}
	var fd int
	if err := n.Do(func() (err error) {
		fd, err = unix.Socket(map[bool]int{true: unix.AF_INET, false: unix.AF_INET6}[target.Addr().Is4()], unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	}); err != nil {
		return "", err
	}
	socket := os.NewFile(uintptr(fd), "probe")
	defer func() { _ = socket.Close() }()
	if from != "" {
		if err := unix.Bind(fd, sockaddr(netip.AddrPortFrom(netip.MustParseAddr(from), 0))); err != nil {
			return "", err
		}
	}
	if err := unix.Connect(fd, sockaddr(target)); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return "", err
	}

	_ = socket.SetReadDeadline(time.Now().Add(patience)) // Sockets have deadlines.
	answer, err := io.ReadAll(socket)
	info, infoErr := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	switch {
	case infoErr != nil:
		return "", infoErr
	case info.State == unix.BPF_TCP_SYN_SENT || info.Total_retrans > 0:
		return "", errUnanswered
	case errors.Is(err, os.ErrDeadlineExceeded):
		_ = socket.SetReadDeadline(time.Now().Add(5 * time.Second))
		var rest []byte
		rest, err = io.ReadAll(socket)
		answer = append(answer, rest...)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = nil // It got through, and was cut or is being served slowly.
	}
	return string(answer), err
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

// Tally counts probes.
type Tally struct {
	Failed int
	// Answers counts those that passed, by what they were told.
	Answers map[string]int
}

// Passed counts the probes that were answered.
func (t Tally) Passed() (n int) {
	for _, count := range t.Answers {
		n += count
	}
	return n
}

// Prober probes one port again and again, each time with a new connection.
type Prober struct {
	mu      sync.Mutex
	current *period
	started *sync.Cond
	stopped bool
	// Stop ends the probing early.
	Stop func()
}

type period struct {
	Tally
	started int
	flying  sync.WaitGroup
}

// Keep starts probing, until the lab closes or ten minutes have passed.
func (n *Node) Keep(from, to string) *Prober {
	p := &Prober{current: &period{Tally: Tally{Answers: map[string]int{}}}}
	p.started = sync.NewCond(&p.mu)
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	p.Stop = cancel
	done := make(chan struct{})
	n.lab.onClose(func() {
		cancel()
		<-done
	})
	go func() {
		defer close(done)
		var all sync.WaitGroup
		defer all.Wait()
		ticker := time.NewTicker(25 * time.Millisecond)
		defer ticker.Stop()
		// A bound on probes in flight keeps a slow machine from being buried in them.
		slots := make(chan struct{}, 16)
		for stopped := false; !stopped; <-ticker.C {
			slots <- struct{}{}
			p.mu.Lock()
			stopped = ctx.Err() != nil
			if p.stopped = stopped; !stopped {
				now := p.current
				now.started++
				now.flying.Add(1)
				all.Go(func() {
					p.probe(ctx, now, n, from, to)
					<-slots
				})
			}
			p.started.Broadcast()
			p.mu.Unlock()
		}
	}()
	return p
}

func (p *Prober) probe(ctx context.Context, in *period, n *Node, from, to string) {
	defer in.flying.Done()
	answer, err := n.Probe(from, to)
	p.mu.Lock()
	defer p.mu.Unlock()
	if err = errors.Join(err, ctx.Err()); err != nil {
		in.Failed++
	} else {
		in.Answers[answer]++
	}
}

// Take returns the outcome of the probes sent since the last Take, once there are at least ten and all have ended.
func (p *Prober) Take() Tally {
	p.mu.Lock()
	for p.current.started < 10 && !p.stopped {
		p.started.Wait()
	}
	ended := p.current
	p.current = &period{Tally: Tally{Answers: map[string]int{}}}
	p.mu.Unlock()
	ended.flying.Wait()
	return ended.Tally
}

// Take takes from several probers at the same moment.
func Take(probers ...*Prober) []Tally {
	tallies := make([]Tally, len(probers))
	var all sync.WaitGroup
	for i, p := range probers {
		all.Go(func() { tallies[i] = p.Take() })
	}
	all.Wait()
	return tallies
}

// Until waits for a condition, and gives up when the context ends.
func Until(ctx context.Context, condition func() bool) error {
	// A condition often starts a process, so the pauses grow: asking must not slow down what is waited for.
	for pause := 10 * time.Millisecond; !condition(); pause = min(pause*3/2, 200*time.Millisecond) {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
	return nil
}
