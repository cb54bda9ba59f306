package lab

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"sluice/internal/api"
)

// Fleet runs the real sluice program in a lab's nodes: a server, its agents, and an operator's commands.
type Fleet struct {
	// Binary is the program, and Dir holds every process's state and log.
	Binary, Dir string
	// Control is the node of the server and the operator.
	Control *Node
}

// fleetPatience is how long anything may take that should be quick.
const fleetPatience = time.Minute

// Path returns a name in the fleet's directory.
func (f *Fleet) Path(name ...string) string {
	return filepath.Join(append([]string{f.Dir}, name...)...)
}

// Context returns the path of the server's admin.json.
func (f *Fleet) Context() string { return f.Path("server", "admin.json") }

// Write puts a file in the fleet's directory, in one step.
func (f *Fleet) Write(name, text string) error {
	if err := os.WriteFile(f.Path(name+".new"), []byte(text), 0o600); err != nil {
		return err
	}
	return os.Rename(f.Path(name+".new"), f.Path(name))
}

// Command returns a sluice command that runs in the fleet's directory and knows its server.
func (f *Fleet) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, f.Binary, args...)
	// A proxy of the machine's would not be reachable from in here.
	cmd.Dir, cmd.Env = f.Dir, append(os.Environ(), "SLUICE_CONTEXT="+f.Context(), "NO_PROXY=*", "no_proxy=*")
	return cmd
}

// Run runs a command on the control node, and returns its standard output.
func (f *Fleet) Run(ctx context.Context, args ...string) (string, error) {
	return f.RunOn(ctx, f.Control, args...)
}

// RunOn runs a command on a node. Its error has what the command wrote to standard error.
func (f *Fleet) RunOn(ctx context.Context, n *Node, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*fleetPatience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := f.Command(ctx, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := n.Run(cmd)
	if err != nil {
		err = fmt.Errorf("sluice %s: %w\n%s", args[0], err, &stderr)
	}
	return stdout.String(), err
}

// Spawn starts a command that keeps running, and adds its output to NAME.log.
func (f *Fleet) Spawn(ctx context.Context, n *Node, name string, args ...string) (*Process, error) {
	log, err := os.OpenFile(f.Path(name+".log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()
	cmd := f.Command(ctx, args...)
	cmd.Stdout, cmd.Stderr = log, log
	return n.Start(cmd)
}

// Log returns what a spawned command has written.
func (f *Fleet) Log(name string) string {
	text, _ := os.ReadFile(f.Path(name + ".log")) // No log is an empty one.
	return string(text)
}

// Serve starts the server, and waits until it answers.
func (f *Fleet) Serve(ctx context.Context, flags ...string) (*Process, error) {
	p, err := f.Spawn(ctx, f.Control, "server", append([]string{"serve", "--data", f.Path("server")}, flags...)...)
	if err == nil {
		_, err = f.Await(ctx, func(api.Status) bool { return true })
	}
	if err != nil {
		return nil, fmt.Errorf("starting the server: %w\n%s", err, f.Log("server"))
	}
	return p, nil
}

// Agent starts the agent of the device that a node is named after, and enrols it first if need be.
func (f *Fleet) Agent(ctx context.Context, n *Node, flags ...string) (*Process, error) {
	args := append([]string{"agent", "--state", f.Path(n.Name)}, flags...)
	if _, err := os.Stat(f.Path(n.Name, "identity.json")); err != nil {
		token, err := f.Run(ctx, "enroll", n.Name)
		if err != nil {
			return nil, err
		}
		args = append(args, "--join", strings.TrimSpace(token))
	}
	return f.Spawn(ctx, n, n.Name, args...)
}

// Status asks the server.
func (f *Fleet) Status(ctx context.Context) (status api.Status, err error) {
	out, err := f.Run(ctx, "status", "--json")
	if err == nil {
		err = json.Unmarshal([]byte(out), &status)
	}
	return status, err
}

// Await waits until the fleet's status meets a condition.
func (f *Fleet) Await(ctx context.Context, condition func(api.Status) bool) (status api.Status, err error) {
	limit, cancel := context.WithTimeout(ctx, fleetPatience)
	defer cancel()
	if Until(limit, func() bool {
		status, err = f.Status(ctx)
		return err == nil && condition(status)
	}) != nil && err == nil {
		err = fmt.Errorf("gave up waiting for the fleet, whose status is %+v", status)
	}
	return status, err
}

// Settled is the condition that the fleet has converged with the given number of devices online.
func Settled(devices int) func(api.Status) bool {
	return func(s api.Status) bool {
		online := 0
		for _, d := range s.Devices {
			if d.Online {
				online++
			}
		}
		return s.Converged && online == devices
	}
}

// Only is the condition that the rollout waits for one device and no other.
func Only(device string) func(api.Status) bool {
	return func(s api.Status) bool { return len(s.WaitingFor) == 1 && s.WaitingFor[0] == device }
}
