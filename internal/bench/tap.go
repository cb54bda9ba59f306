package bench

import (
	"encoding/binary"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/lab"
)

// tap holds the frames that have crossed a link, with the kernel's time for each.
type tap struct {
	*trial
	fd int
}

func (t *trial) tap(n *lab.Node, iface string) tap {
	link, err := n.Links.LinkByName(iface)
	t.check(err)
	fd := -1
	t.check(n.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		return err
	}))
	everything := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	t.check(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TIMESTAMPNS_NEW, 1))
	t.check(unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everything, Ifindex: link.Attrs().Index}))
	return tap{t, fd}
}

// delivery closes the tap. It returns when the largest frame before some time arrived, which is the
// server's message, and the bytes of all frames in both directions up to that time.
func (t tap) delivery(before time.Time) (arrived time.Time, bytes int) {
	defer func() { _ = unix.Close(t.fd) }()
	control := make([]byte, unix.CmsgSpace(16))
	for largest := 0; ; {
		size, _, _, from, err := unix.Recvmsg(t.fd, make([]byte, 1), control, unix.MSG_DONTWAIT|unix.MSG_TRUNC)
		if errors.Is(err, unix.EAGAIN) {
			t.insist(largest > 0, "nothing came from the server")
			return arrived, bytes
		}
		t.check(err)
		stamp := control[unix.CmsgLen(0):]
		at := time.Unix(int64(binary.NativeEndian.Uint64(stamp)), int64(binary.NativeEndian.Uint64(stamp[8:])))
		if at.After(before) {
			continue
		}
		bytes += size
		if link, ok := from.(*unix.SockaddrLinklayer); ok && link.Pkttype != unix.PACKET_OUTGOING && size > largest {
			arrived, largest = at, size
		}
	}
}
