package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"math"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// socket is a netlink socket to nftables. The kernel handles a request within the call that sends
// it, so nothing here ever waits.
type socket struct {
	fd int
	// most bounds the size of a batch.
	most int
	// The kernel sizes each part of a dump by the reader's buffer, and small parts make large dumps crawl.
	buf [64 << 10]byte
	// closing ends a dump that another goroutine is reading.
	closing atomic.Bool
	// receive is the system call, which tests watch and disturb.
	receive func(fd int, into []byte, flags int) (int, unix.Sockaddr, error)
}

func openSocket() (*socket, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, fmt.Errorf("this kernel offers no nftables (%w); load the nf_tables module", err)
	}
	if err := unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return &socket{fd: fd, most: math.MaxInt32, receive: unix.Recvfrom}, nil
}

// room asks for a send buffer that takes a batch of the given size, and returns the size that it got.
// Only root outside a user namespace can go beyond net.core.wmem_max.
func (s *socket) room(size int) (int, error) {
	const overhead = 32
	if unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size+4096) != nil {
		if err := unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size+4096); err != nil {
			return 0, err
		}
	}
	got, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	return min(got-overhead, s.most), err
}

// exchange sends messages and passes on the body of each reply. It returns the first refusal.
// No acknowledgements are asked for: enough of them overflow the socket after a batch has committed.
func (s *socket) exchange(m *messages, reply func(attributes)) (refusal error) {
	if err := unix.Sendto(s.fd, m.data, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	overflowed := false
	for !s.closing.Load() {
		n, _, err := s.receive(s.fd, s.buf[:], unix.MSG_DONTWAIT)
		switch {
		case errors.Is(err, unix.EAGAIN) && overflowed && refusal == nil:
			return unix.ENOBUFS
		case errors.Is(err, unix.EAGAIN):
			return refusal
		case errors.Is(err, unix.ENOBUFS):
			overflowed = true
			continue
		case err != nil:
			return err
		}
		replies, err := syscall.ParseNetlinkMessage(s.buf[:n])
		if err != nil {
			return err
		}
		for _, r := range replies {
			if r.Header.Type != unix.NLMSG_ERROR && r.Header.Type != unix.NLMSG_DONE {
				reply(attributes(r.Data[4:]))
			} else if code := -int32(binary.NativeEndian.Uint32(r.Data)); code > 0 && refusal == nil {
				refusal = fmt.Errorf("%s: %w", m.about[min(int(r.Header.Seq), len(m.about)-1)](), unix.Errno(code))
			}
		}
	}
	return unix.ECANCELED
}

// attributes is a run of netlink attributes. Asking it for one that it lacks yields a zero value.
type attributes []byte

func (a attributes) all() iter.Seq2[uint16, attributes] {
	return func(yield func(uint16, attributes) bool) {
		for rest := a; len(rest) >= unix.SizeofNlAttr; {
			size, kind := int(binary.NativeEndian.Uint16(rest)), binary.NativeEndian.Uint16(rest[2:])
			if size < unix.SizeofNlAttr || size > len(rest) || !yield(kind&^(unix.NLA_F_NESTED|unix.NLA_F_NET_BYTEORDER), rest[unix.SizeofNlAttr:size]) {
				return
			}
			rest = rest[min((size+3)&^3, len(rest)):]
		}
	}
}

func (a attributes) get(kind uint16) attributes {
	for k, value := range a.all() {
		if k == kind {
			return value
		}
	}
	return nil
}

func (a attributes) text(kind uint16) string { return strings.TrimRight(string(a.get(kind)), "\x00") }

func (a attributes) number(kind uint16) (n uint64) {
	for _, b := range a.get(kind) {
		n = n<<8 | uint64(b)
	}
	return n
}
