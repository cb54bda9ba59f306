package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestMain(m *testing.M) { Main(m.Run) }

func booted(t *testing.T) *Node {
	if !CanBoot() {
		t.Skip("needs root")
	}
	l := New()
	t.Cleanup(l.Close)
	n := l.Node("box").Boot()
	if err := l.Err(); err != nil {
		t.Fatal(err)
	}
	return n
}

func TestBootedNodeKeepsItsChangesToItself(t *testing.T) {
	n, shared := booted(t), filepath.Join(t.TempDir(), "file")
	out, err := n.Shell(t.Context(), `
		for dir in /usr /etc /var /run; do touch $dir/sluice-lab-mark; done
		echo 1 >/proc/sys/net/ipv4/ip_forward
		echo seen >`+shared+`
		for path in / /proc/sys/kernel/keys/root_maxkeys /proc/sys/vm/swappiness /sys/fs/cgroup /sys/fs/cgroup/*/; do
			test ! -w $path || echo "writable: $path"
		done
		test $((0x$(sed -n 's/^CapBnd:\t//p' /proc/self/status) >> 16 & 1)) = 0 || echo "may load modules"
		cat /proc/1/comm; command -v ufw`)
	if want := "sh\n/usr/sbin/ufw\n"; err != nil || out != want {
		t.Errorf("got %q, %v; want %q", out, err, want)
	}
	for dir := range strings.FieldsSeq("/usr /etc /var /run") {
		if _, err := os.Stat(dir + "/sluice-lab-mark"); err == nil {
			t.Errorf("a write to %s reached the machine", dir)
		}
	}
	if text, _ := os.ReadFile(shared); string(text) != "seen\n" {
		t.Errorf("the temporary directory is not shared")
	}
}

// A booted node's thread ends with its lab, and the kernel signals the children of a thread that ends.
func TestProcessesOutliveOtherThreads(t *testing.T) {
	l := New()
	t.Cleanup(l.Close)
	n, cmd := l.Node("box"), exec.CommandContext(t.Context(), "cat")
	in, _ := cmd.StdinPipe() // Neither has been set.
	var p *Process
	var thread int
	started, calls := make(chan error), make(chan func())
	go serveOnOwnThread(calls)
	calls <- func() {
		var err error
		p, err = n.Start(cmd)
		thread = syscall.Gettid()
		started <- err
	}
	if err := errors.Join(l.Err(), <-started); err != nil {
		t.Fatal(err)
	}
	close(calls)
	ended := Until(t.Context(), func() bool { _, err := os.Stat(fmt.Sprint("/proc/self/task/", thread)); return err != nil })
	if err := errors.Join(ended, in.Close(), p.Wait()); err != nil {
		t.Error(err)
	}
}
