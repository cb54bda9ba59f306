package lab

import (
	"context"
	"fmt"
)

// daemon starts a command in the background of a booted node, and waits until another one succeeds.
func (n *Node) daemon(ctx context.Context, name, command, ready string) error {
	_, err := n.Shell(ctx, fmt.Sprintf(`%[2]s >/var/log/%[1]s.out 2>&1 &
		echo $! >/run/%[1]s.lab
		until { %[3]s; } >/dev/null 2>&1; do
			kill -0 $! || { cat /var/log/%[1]s.out; exit 1; }
			sleep 0.1
		done`, name, command, ready))
	return err
}

// Image is the one image that StartDocker provides. It holds busybox.
const Image = "lab/busybox"

// runtimeWithoutCgroups is runc, told to carry on where it cannot make cgroups. It only does so
// for a container that asks for no particular one.
const runtimeWithoutCgroups = `#!/bin/sh
for argument; do
	[ "$previous" != --bundle ] || sed -i 's/"cgroupsPath":"[^"]*"/"cgroupsPath":""/' "$argument/config.json"
	previous=$argument
done
exec runc --rootless=true "$@"
`

// StartDocker starts a Docker daemon in a booted node, with more flags if any are given.
func (n *Node) StartDocker(ctx context.Context, flags string) error {
	if err := n.WriteFile("/usr/bin/runc-lab", runtimeWithoutCgroups, 0o755); err != nil {
		return err
	}
	const dockerd = "dockerd --storage-driver vfs --data-root /run/docker-data --add-runtime lab=/usr/bin/runc-lab --default-runtime lab "
	if err := n.daemon(ctx, "dockerd", dockerd+flags, "test -S /run/docker.sock && docker version"); err != nil {
		return err
	}
	_, err := n.Shell(ctx, `mkdir -p /run/image/bin; cd /run/image; cp /usr/bin/busybox bin
		for applet in sh nc echo sleep; do ln -sf busybox bin/$applet; done
		tar -c . | docker import - `+Image)
	return err
}

// bus is a system bus on which root may do anything. The stock one needs an account of its own.
const bus = `<busconfig>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

// StartFirewalld starts firewalld in a booted node, and a system bus if none runs there.
func (n *Node) StartFirewalld(ctx context.Context) error {
	if err := n.WriteFile("/run/dbus/lab.conf", bus, 0o644); err != nil {
		return err
	}
	if _, err := n.Shell(ctx, "test -S /run/dbus/system_bus_socket || dbus-daemon --config-file /run/dbus/lab.conf --fork"); err != nil {
		return err
	}
	return n.daemon(ctx, "firewalld", "firewalld --nofork --nopid", `dbus-send --system --print-reply --dest=org.fedoraproject.FirewallD1 \
		/org/fedoraproject/FirewallD1 org.freedesktop.DBus.Properties.Get string:org.fedoraproject.FirewallD1 string:state | grep RUNNING`)
}

// StopDaemon ends "dockerd" or "firewalld" in an orderly way, and waits for that.
func (n *Node) StopDaemon(ctx context.Context, name string) error {
	_, err := n.Shell(ctx, `pid=$(cat /run/`+name+`.lab); kill $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done`)
	return err
}
