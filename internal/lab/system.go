package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// CanBoot reports whether Boot can work. It takes the real root, because in a user namespace
// the machine's own directories cannot be written to, even through an overlay.
func CanBoot() bool {
	ids, _ := os.ReadFile("/proc/self/uid_map") // Without it there is no telling.
	return os.Geteuid() == 0 && strings.Join(strings.Fields(string(ids)), " ") == "0 0 4294967295"
}

// Boot gives the node a system of its own, in which the packages that "make tools" unpacked stand
// at their usual paths. Every command that the node starts from then on runs in it.
//
// What those write to /usr, /etc, /var and /run stays in the node's memory. The temporary directory
// is shared with this process. All else is read-only: files, cgroups, and every sysctl but the
// node's own. No module can be loaded, and every process ends with the lab or with this process.
func (n *Node) Boot() *Node {
	n.lab.try("booting "+n.Name, func() error {
		packages, err := unpacked()
		if err != nil {
			return err
		}
		// On first use, package os forks a child to try the kernel out. That must not become the node's init.
		if self, err := os.FindProcess(os.Getpid()); err == nil {
			_ = self.Release()
		}
		system := make(chan func())
		go serveOnOwnThread(system)
		n.system = system
		n.lab.onClose(func() { close(system) })
		return n.inSystem(func() error {
			const namespaces = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC
			if err := errors.Join(netns.Set(n.ns), unix.Unshare(namespaces)); err != nil {
				return err
			}
			if err := mountSystem(packages); err != nil {
				return err
			}
			if err := n.startInit(); err != nil {
				return err
			}
			return confineKernel()
		})
	})
	return n
}

// unpacked returns the directory that scripts/tools.sh fills.
func unpacked() (string, error) {
	tools := os.Getenv("SLUICE_TOOLS")
	if tools == "" {
		cache, err := os.UserCacheDir()
		if err != nil {
			return "", err
		}
		tools = filepath.Join(cache, "sluice-tools")
	}
	dir := filepath.Join(tools, "system")
	if _, err := os.Stat(dir); err != nil {
		return "", fmt.Errorf(`%w; run "make tools"`, err)
	}
	return dir, nil
}

// serveOnOwnThread runs functions on a thread that ends with the channel, so they may change it for good.
func serveOnOwnThread(calls <-chan func()) {
	runtime.LockOSThread()
	if unix.Gettid() != os.Getpid() {
		for call := range calls {
			call()
		}
		return
	}
	// The first thread never ends, and /proc/self speaks of it. Holding it forces the use of another.
	done := make(chan struct{})
	go func() {
		serveOnOwnThread(calls)
		close(done)
	}()
	<-done
	runtime.UnlockOSThread()
}

// inSystem runs f where the node's files are seen, and the processes that it starts are the node's.
func (n *Node) inSystem(f func() error) error {
	if n.system == nil {
		return errors.New(n.Name + " has not been booted")
	}
	return callOn(n.system, f)
}

func mountSystem(packages string) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	shared, err := unix.OpenTree(unix.AT_FDCWD, os.TempDir(), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(shared) }()
	if err := readOnly("/"); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	// The machine's own /var is left out, since it holds the state of any Docker or firewall that runs there.
	for dir, lower := range map[string]string{"/usr": packages + "/usr:/usr", "/etc": packages + "/etc:/etc", "/var": packages + "/var"} {
		upper, work := "/run/.layers/upper"+dir, "/run/.layers/work"+dir
		if err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755)); err != nil {
			return err
		}
		if err := unix.Mount("overlay", dir, "overlay", 0, "lowerdir="+lower+",upperdir="+upper+",workdir="+work); err != nil {
			return fmt.Errorf("mounting an overlay on %s: %w", dir, err)
		}
	}
	// So are their settings.
	for _, dir := range []string{"/etc/ufw", "/etc/firewalld", "/etc/docker", "/etc/shorewall", "/etc/shorewall6"} {
		err = errors.Join(err, os.RemoveAll(dir), os.CopyFS(dir, os.DirFS(packages+dir)))
	}
	for _, dir := range []string{"/run/lock", "/run/home", "/var/log", "/var/tmp", os.TempDir()} {
		err = errors.Join(err, os.MkdirAll(dir, 0o755))
	}
	return errors.Join(err,
		os.Symlink("/run", "/var/run"), os.Symlink("/run/lock", "/var/lock"),
		os.RemoveAll("/usr/sbin/modprobe"), os.Symlink("/usr/bin/true", "/usr/sbin/modprobe"),
		unix.MoveMount(shared, "", unix.AT_FDCWD, os.TempDir(), unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS))
}

func readOnly(tree string) error {
	return unix.MountSetattr(unix.AT_FDCWD, tree, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}

// startInit starts the node's first process. It reaps orphans until its input closes, which also
// happens if this process dies, and then the kernel kills all the others.
func (n *Node) startInit() error {
	cmd := exec.Command("/bin/sh", "-c", "mount -n -t proc proc /proc && echo && cat; exit") //nolint:noctx // It ends with the lab.
	cmd.Env, cmd.SysProcAttr = []string{"PATH=" + systemPath}, &syscall.SysProcAttr{Setpgid: true}
	input, inErr := cmd.StdinPipe()
	output, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return err
	}
	n.lab.onClose(func() {
		_ = input.Close()
		_ = cmd.Wait()
	})
	if _, err := output.Read(make([]byte, 1)); err != nil {
		return fmt.Errorf("mounting /proc: %w", err)
	}
	return nil
}

// confineKernel leaves only the node's own network settings open to change.
func confineKernel() error {
	bind := func(from, to string) error { return unix.Mount(from, to, "", unix.MS_BIND|unix.MS_REC, "") }
	return errors.Join(
		bind("/proc/sys", "/proc/sys"), readOnly("/proc/sys"), bind("/proc/sys/net", "/proc/sys/net"),
		unix.MountSetattr(unix.AT_FDCWD, "/proc/sys/net", 0, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}),
		// A sysfs shows the interfaces of the namespace that mounted it.
		os.Mkdir("/run/.cgroup", 0o755), bind("/sys/fs/cgroup", "/run/.cgroup"),
		unix.Mount("sysfs", "/sys", "sysfs", unix.MS_RDONLY, ""),
		unix.Mount("/run/.cgroup", "/sys/fs/cgroup", "", unix.MS_MOVE, ""),
		unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_MODULE, 0, 0, 0))
}

const systemPath = "/usr/sbin:/usr/bin"

// startInSystem starts a command with the node's programs first on its PATH, and with nothing in
// its environment that could lead it to one of the machine's own daemons.
func (n *Node) startInSystem(cmd *exec.Cmd) error {
	var env []string
	for _, variable := range cmd.Environ() {
		if path, ok := strings.CutPrefix(variable, "PATH="); ok {
			env = append(env, "PATH="+systemPath+":"+path)
		} else if !strings.HasPrefix(variable, "DOCKER_") && !strings.HasPrefix(variable, "DBUS_") && !strings.HasPrefix(variable, "CONTAINERD_") {
			env = append(env, variable)
		}
	}
	cmd.Env = append(env, "HOME=/run/home", "DOCKER_HOST=unix:///run/docker.sock")
	cmd.SysProcAttr.Pdeathsig = 0 // Go takes a parent in another PID namespace for dead.
	return n.inSystem(cmd.Start)
}

// Shell runs a script in a booted node, and returns all that it printed. It stops at the first command that fails.
func (n *Node) Shell(ctx context.Context, script string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*fleetPatience)
	defer cancel()
	if n.system == nil {
		return "", errors.New(n.Name + " has not been booted")
	}
	var out bytes.Buffer
	cmd := exec.CommandContext(ctx, "/bin/sh", "-ec", script)
	cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.WaitDelay = &out, &out, "/", fleetPatience
	if err := n.Run(cmd); err != nil {
		return out.String(), fmt.Errorf("on %s, %s: %w\n%s", n.Name, script, err, &out)
	}
	return out.String(), nil
}

// WriteFile puts a file, and the directories above it, in a booted node.
func (n *Node) WriteFile(path, text string, mode os.FileMode) error {
	return n.inSystem(func() error {
		return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), mode))
	})
}
