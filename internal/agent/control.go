package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/disk"
)

// request is what a command on the machine asks of its agent. The zero request only asks how things stand.
type request struct {
	Pause  bool          `json:"pause,omitempty"`
	For    time.Duration `json:"for,omitempty"`
	Resume bool          `json:"resume,omitempty"`
}

type answer struct {
	Error  string     `json:"error,omitempty"`
	Status liveStatus `json:"status"`
}

// liveStatus is what only a running agent knows.
type liveStatus struct {
	standing
	Enrolled  bool   `json:"enrolled"`
	Connected bool   `json:"connected"`
	Warning   string `json:"warning,omitempty"`
	// Failure is why the latest program was not taken.
	Failure string `json:"failure,omitempty"`
	// TurnedAway is why the server does not accept the agent.
	TurnedAway string `json:"turned_away,omitempty"`
}

func (g *guard) do(r request) error {
	switch {
	case r.Pause:
		return g.startPause(r.For)
	case r.Resume:
		return g.endPause()
	}
	return nil
}

// atSocket calls f with a name for the socket that is short enough, however long the directory's is.
func (s stateDir) atSocket(f func(address string) error) error {
	dir, err := os.Open(string(s))
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	return f(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), socketFile))
}

// listen opens the socket for commands, and returns the work of answering them.
func (g *guard) listen(ctx context.Context, status func() liveStatus) (serve func(context.Context), err error) {
	var listener net.Listener
	path := g.state.path(socketFile)
	err = g.state.atSocket(func(address string) (err error) {
		_ = os.Remove(path) // One that a crash left behind.
		listener, err = new(net.ListenConfig).Listen(ctx, "unix", address)
		return err
	})
	if err != nil {
		return nil, err
	}
	listener.(*net.UnixListener).SetUnlinkOnClose(false)
	return func(ctx context.Context) {
		var answering sync.WaitGroup
		defer answering.Wait()
		defer func() { _ = os.Remove(path) }()
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		for retry := new(backoff); ctx.Err() == nil; {
			if conn, err := listener.Accept(); err == nil {
				answering.Go(func() { g.answer(conn.(*net.UnixConn), status) })
			} else {
				retry.wait(ctx)
			}
		}
	}, nil
}

func (g *guard) answer(conn *net.UnixConn, status func() liveStatus) {
	defer func() { _ = conn.Close() }()
	var r request
	_ = conn.SetReadDeadline(time.Now().Add(5 * time.Second)) // Sockets have deadlines.
	if !isOwners(conn) || json.NewDecoder(io.LimitReader(conn, 4096)).Decode(&r) != nil {
		return
	}
	var a answer
	if err := g.do(r); err != nil {
		a.Error = err.Error()
	}
	a.Status = status()
	_ = json.NewEncoder(conn).Encode(a) // The command reports an answer that does not come.
}

// isOwners reports whether the peer is root or this process's user, whatever the modes of the files are.
func isOwners(conn *net.UnixConn) (ok bool) {
	raw, err := conn.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		ok = err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid())
	}) == nil && ok
}

// ask returns nil if no agent is listening.
func (s stateDir) ask(ctx context.Context, r request) (*liveStatus, error) {
	var conn net.Conn
	err := s.atSocket(func(address string) (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", address)
		return err
	})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ECONNREFUSED) {
		return nil, nil
	}
	var a answer
	if err == nil {
		defer func() { _ = conn.Close() }()
		ctx, cancel := context.WithTimeout(ctx, commandPatience)
		defer cancel()
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		if err = json.NewEncoder(conn).Encode(r); err == nil {
			err = json.NewDecoder(conn).Decode(&a)
		}
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("the agent does not answer (%w); run this as root, or stop the agent and try again", err)
	case a.Error != "":
		return nil, errors.New(a.Error)
	}
	return &a.Status, nil
}

// delegate sends a request to the agent, and returns its status. If there is none, it calls do and returns nil.
func delegate(ctx context.Context, dir string, r request, log *slog.Logger, do func(*guard) error) (*liveStatus, error) {
	for start := time.Now(); ; {
		if status, err := stateDir(dir).ask(ctx, r); err != nil || status != nil {
			return status, err
		}
		// Another command may have the directory, or an agent that is about to listen.
		if err := withGuard(dir, log, shortestRest, do); !errors.Is(err, disk.ErrLocked) || time.Since(start) > commandPatience || ctx.Err() != nil {
			return nil, err
		}
	}
}

// command has the agent do something, or does it here. It reports whether there is an agent.
func command(ctx context.Context, dir string, r request, log *slog.Logger) (hasAgent bool, err error) {
	if used, err := stateDir(dir).wasUsed(); err != nil {
		return false, err
	} else if !used {
		return false, fmt.Errorf("no program has been applied to this machine (%s holds none); if its state is elsewhere, add --state", dir)
	}
	status, err := delegate(ctx, dir, r, log, func(g *guard) error {
		if t, _ := g.state.trial(); t.awaitsConfirm() {
			if _, err := g.tidy(ctx); err != nil {
				return err
			}
		}
		return g.do(r)
	})
	return status != nil, err
}

// Pause stops filtering for a time, or until Resume if that is zero. It reports whether an agent is
// there to cut what came in meanwhile once the time is up.
func Pause(ctx context.Context, dir string, length time.Duration, log *slog.Logger) (hasAgent bool, err error) {
	return command(ctx, dir, request{Pause: true, For: length}, log)
}

// Resume ends a pause, and cuts the connections that only the pause let in.
func Resume(ctx context.Context, dir string, log *slog.Logger) error {
	_, err := command(ctx, dir, request{Resume: true}, log)
	return err
}

// Load puts in force what the disk has, and needs no network. It returns how the rules then stand.
func Load(ctx context.Context, dir string, log *slog.Logger) (rules Rules, err error) {
	if used, err := stateDir(dir).wasUsed(); err != nil || !used {
		return RulesAbsent, err
	}
	status, err := delegate(ctx, dir, request{}, log, func(g *guard) error {
		err := g.start(ctx)
		rules = g.look().Rules
		return err
	})
	if status != nil {
		rules = status.Rules // The agent has seen to it.
	}
	return rules, err
}

// start is the first thing after a boot.
func (g *guard) start(ctx context.Context) error {
	if err := g.undoUnconfirmed(ctx); err != nil || g.look().Rules != RulesUnknown {
		return err
	}
	return g.restore(g.state.best(), false)
}
