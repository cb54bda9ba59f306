package lab

import (
	"os/exec"
	"sync"
	"syscall"
)

var lastingThread = sync.OnceValue(func() chan<- func() {
	calls := make(chan func())
	go serveOnOwnThread(calls)
	return calls
})

// Lastingly runs start on a thread that lives as long as this process. A command with a Pdeathsig must be
// started so: the kernel sends that signal when the starting thread ends, as any that a booted node takes will.
func Lastingly(start func() error) error { return callOn(lastingThread(), start) }

func callOn(thread chan<- func(), f func() error) error {
	done := make(chan error)
	thread <- func() { done <- f() }
	return <-done
}

// Process is a program that runs in a node until it ends or the lab closes.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error
}

// Start starts a command in the node.
func (n *Node) Start(cmd *exec.Cmd) (*Process, error) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	var err error
	if n.system != nil {
		err = n.startInSystem(cmd)
	} else {
		err = Lastingly(func() error { return n.Do(cmd.Start) })
	}
	if err != nil {
		return nil, err
	}
	p := &Process{cmd: cmd, done: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	n.lab.onClose(p.Kill)
	return p, nil
}

// Run runs a command in the node to its end.
func (n *Node) Run(cmd *exec.Cmd) error {
	p, err := n.Start(cmd)
	if err != nil {
		return err
	}
	return p.Wait()
}

// Wait returns how the process ended.
func (p *Process) Wait() error {
	<-p.done
	return p.err
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) }

// ID returns the process ID.
func (p *Process) ID() int { return p.cmd.Process.Pid }

// Kill ends the process and waits for that.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.done
}
