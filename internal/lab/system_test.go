package lab

import (
	"os"
	"path/filepath"
	"strings"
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
