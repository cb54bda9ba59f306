package nft

import "golang.org/x/sys/unix"

// LimitBatches has the socket take no more than one in a user namespace with a low net.core.wmem_max would.
func (k *Kernel) LimitBatches(bytes int) { k.socket.most = bytes }

// CountBytesRead adds up what is read from now on, other than in the background.
func (k *Kernel) CountBytesRead() *int {
	total := new(int)
	k.socket.receive = func(fd int, into []byte, flags int) (int, unix.Sockaddr, error) {
		n, from, err := unix.Recvfrom(fd, into, flags)
		*total += max(n, 0)
		return n, from, err
	}
	return total
}

// OverflowAfterNextBatch has the socket report an overflow once a batch has been committed.
func (k *Kernel) OverflowAfterNextBatch() {
	probe := &socket{fd: k.auditor.socket.fd, receive: unix.Recvfrom}
	before := k.generation
	k.socket.receive = func(fd int, into []byte, flags int) (int, unix.Sockaddr, error) {
		if now, _ := probe.generation(); now != before {
			k.socket.receive = unix.Recvfrom
			return 0, nil, unix.ENOBUFS
		}
		return unix.Recvfrom(fd, into, flags)
	}
}
