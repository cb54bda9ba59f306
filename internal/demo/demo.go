// Package demo shows a real server, real agents and real packets in private network namespaces.
package demo

import (
	"context"
	_ "embed" // For the policy.
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"sluice/internal/lab"
)

//go:embed policy.yaml
var startingPolicy string

const (
	serverAddress = "10.9.0.10:7443"
	laptop        = "10.1.1.10"
	picture       = `    internet ──eth0 [edge] eth2────eth0 [core] eth1── servers 10.4.0.10
                     eth1                eth2  eth3── git1 10.4.1.10
               laptop 10.1.1.10      sluice server`
)

// Run plays the demo, and returns its exit status. It first runs itself again in a private namespace.
func Run(ctx context.Context, out io.Writer, keep bool) (int, error) {
	if lab.Isolated() {
		return 0, play(ctx, out, keep)
	}
	if !keep {
		return lab.Rerun()
	}
	// All that is on the machine's own network: two loopback ports, by which commands and a browser reach the kept server.
	var doors [2]*os.File
	for i := range doors {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
		if err != nil {
			return 0, err
		}
		doors[i], err = listener.(*net.TCPListener).File()
		if err = errors.Join(err, listener.Close()); err != nil {
			return 0, err
		}
	}
	return lab.Rerun(doors[:]...)
}

// stage is the demo's fleet, and where it tells its story.
type stage struct {
	*lab.Fleet
	out                                        io.Writer
	stop                                       context.CancelFunc
	edge, core, office, servers, internet, git *lab.Node
	agents                                     map[*lab.Node]*lab.Process
}

func play(ctx context.Context, out io.Writer, keep bool) (err error) {
	// A reader that goes away, with its pipe or its terminal, must end the demo without skipping the cleaning up.
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP)
	defer stop()
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // Sockets raise it too, so only a failed write counts.
	s := &stage{Fleet: &lab.Fleet{}, out: out, stop: stop, agents: map[*lab.Node]*lab.Process{}}
	if s.Binary, err = os.Executable(); err != nil {
		return err
	}
	if s.Dir, err = os.MkdirTemp("", "sluice-demo-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(s.Dir)) }()
	network := lab.New()
	defer network.Close()
	if err := s.build(network); err != nil {
		return err
	}

	for _, act := range []func(context.Context) error{s.start, s.moveSubnet, s.refreshASN, s.movePort} {
		if err := act(ctx); ctx.Err() != nil {
			return errors.New("interrupted")
		} else if err != nil {
			return err
		}
	}
	if keep {
		return s.linger(ctx)
	}
	s.say("\nDone. Nothing of this is left on your machine. To play with such a fleet, run the demo with --keep.")
	return nil
}

func (s *stage) build(l *lab.Lab) error {
	s.edge, s.core, s.Control = l.Node("edge").Forward(), l.Node("core").Forward(), l.Node("control")
	s.office, s.servers, s.internet = l.Node("laptop"), l.Node("servers"), l.Node("internet")
	l.Link(s.edge.Port("eth0", "198.51.100.1/24"), s.internet.Port("eth0", "198.51.100.2/24", "203.0.113.10/32", "203.0.113.200/32"))
	l.Link(s.edge.Port("eth1", "10.1.1.1/24"), s.office.Port("eth0", laptop+"/24"))
	l.Link(s.edge.Port("eth2", "10.0.0.1/30"), s.core.Port("eth0", "10.0.0.2/30"))
	l.Link(s.core.Port("eth1", "10.4.0.1/24"), s.servers.Port("eth0", "10.4.0.10/24"))
	s.git = l.Node("git1")
	l.Link(s.core.Port("eth3", "10.4.1.1/24"), s.git.Port("eth0", gitAddress+"/24"))
	s.git.Route("10.4.1.1").Answer(22)
	l.Link(s.core.Port("eth2", "10.9.0.1/24"), s.Control.Port("eth0", "10.9.0.10/24"))
	s.edge.Route("198.51.100.2").Route("10.0.0.2", "10.4.0.0/23", "10.9.0.0/24")
	s.core.Route("10.0.0.1")
	s.office.Route("10.1.1.1")
	s.Control.Route("10.9.0.1")
	s.servers.Route("10.4.0.1").Answer(22, 80, 5432, 8080)
	s.internet.Answer(443)
	return l.Err()
}

func (s *stage) say(format string, args ...any) {
	if _, err := fmt.Fprintf(s.out, format+"\n", args...); err != nil {
		s.stop()
	}
}

// show runs a command as the operator, and prints it with its output.
func (s *stage) show(ctx context.Context, args ...string) error {
	out, err := s.Run(ctx, args...)
	s.echo(args, out)
	return err
}

func (s *stage) echo(args []string, out string) {
	words := slices.Clone(args)
	for i, word := range words {
		if strings.Contains(word, " ") {
			words[i] = strconv.Quote(word)
		}
	}
	s.say("\n  $ sluice %s", strings.Join(words, " "))
	for line := range strings.Lines(out) {
		s.say("%s", strings.TrimRight("  "+line, " \n"))
	}
}

func (s *stage) start(ctx context.Context) error {
	s.say("Two firewalls, a server and some hosts, each in a private network namespace:\n\n%s", picture)
	if err := errors.Join(s.Write("policy.yaml", startingPolicy), s.Write("asn.csv", asnTable("203.0.113.0,203.0.113.127"))); err != nil {
		return err
	}
	if _, err := s.Serve(ctx, "--listen", serverAddress, "--asn-source", "asn.csv", "--resolver", "127.0.0.1"); err != nil {
		return err
	}
	_, err := s.Run(ctx, "apply", "policy.yaml", "--yes", "--message", "Two firewalls and four zones")
	for _, n := range []*lab.Node{s.edge, s.core} {
		if err == nil {
			s.agents[n], err = s.Agent(ctx, n)
		}
	}
	if err != nil {
		return err
	}
	if _, err := s.Await(ctx, lab.Settled(2)); err != nil {
		return fmt.Errorf("%w\n%s%s", err, s.Log("edge"), s.Log("core"))
	}
	return s.show(ctx, "status")
}
