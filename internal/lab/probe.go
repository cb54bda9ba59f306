package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"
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

// patience is how long a probe waits. It is below TCP's first retransmission, so that a probe is one
// packet at one moment: a refused one cannot slip through later, and a lost one is not made good.
const patience = 800 * time.Millisecond

// Probe opens one connection to a port that Answer serves, and returns the answer.
func (n *Node) Probe(from, to string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := n.Dial(ctx, from, to)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return "", err
	}
	answer, err := io.ReadAll(conn)
	return string(answer), err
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
	done := make(chan struct{})
	n.lab.onClose(func() {
		cancel()
		<-done
	})
	go func() {
		defer close(done)
		var all sync.WaitGroup
		defer all.Wait()
		ticker := time.NewTicker(10 * time.Millisecond)
		defer ticker.Stop()
		for stopped := false; !stopped; <-ticker.C {
			p.mu.Lock()
			stopped = ctx.Err() != nil
			if p.stopped = stopped; !stopped {
				now := p.current
				now.started++
				now.flying.Add(1)
				all.Go(func() { p.probe(ctx, now, n, from, to) })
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
	ticker := time.NewTicker(10 * time.Millisecond)
	defer ticker.Stop()
	for !condition() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
		}
	}
	return nil
}
