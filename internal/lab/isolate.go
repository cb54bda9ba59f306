// Package lab builds networks of namespaces for the demo and the tests, and sends real packets through them.
//
// Namespaces have no names and are held only by this process and its children, so nothing outlives them.
package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
)

// outerNamespace is the variable in which Rerun names the network namespace that it left.
const outerNamespace = "SLUICE_LAB_OUTER"

func currentNamespace() string {
	name, _ := os.Readlink("/proc/self/ns/net") // Without /proc, nothing counts as isolated.
	return name
}

// Isolated reports whether this process was started by Rerun, and so is away from the machine's own network.
func Isolated() bool {
	outer := os.Getenv(outerNamespace)
	return strings.HasPrefix(outer, "net:") && outer != currentNamespace()
}

// Rerun runs this program again in a network namespace of its own, and returns its exit status.
// Unless this is root, that takes a user namespace too. The files become descriptors 3 and up.
func Rerun(files ...*os.File) (int, error) {
	self, err := os.Executable()
	if err != nil {
		return 1, err
	}
	start := func(asUser bool) (*exec.Cmd, error) {
		cmd := exec.Command(self, os.Args[1:]...) //nolint:noctx // It ends by itself, or by a forwarded signal.
		cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = os.Stdin, os.Stdout, os.Stderr, files
		cmd.Env = append(os.Environ(), outerNamespace+"="+currentNamespace())
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGTERM}
		if asUser {
			cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
			cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
			cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
		}
		return cmd, cmd.Start()
	}

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	defer signal.Stop(signals)
	cmd, err := start(os.Geteuid() != 0)
	if err != nil && os.Geteuid() == 0 {
		cmd, err = start(true) // Root in a container may lack the right to make namespaces directly.
	}
	if err != nil {
		return 1, fmt.Errorf("making a private network namespace: %w; run as root, or allow unprivileged user namespaces", err)
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // It may have ended already.
		}
	}()
	if exit, ok := errors.AsType[*exec.ExitError](cmd.Wait()); ok {
		return max(exit.ExitCode(), 1), nil
	}
	return 0, nil
}

// Main runs a package's tests away from the machine's own network, with only a loopback interface.
func Main(run func() int) {
	code, err := 1, error(nil)
	if !Isolated() {
		code, err = Rerun()
	} else if err = netlink.LinkSetUp(loopback); err == nil {
		code = run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
	os.Exit(code)
}

var loopback = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
