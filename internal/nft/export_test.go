package nft

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"sluice/internal/program"
)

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

// LowerEagerly makes a map of every rule that can be in one, so that short policies test maps too.
func LowerEagerly(p *program.Program) *Ruleset {
	b := newBuilder()
	b.leastForMap = 1
	return b.lower(p)
}

// RuleMaps returns the names of the maps whose elements are rules.
func (r *Ruleset) RuleMaps() []string {
	return slices.DeleteFunc(sortedNames(r.sets), func(name string) bool { return !r.sets[name].ofRules })
}

// InMap reports whether the counter is an element's.
func (c Counter) InMap() bool { return strings.Count(c.Place, "/") > 1 }

// AfterEachBatch calls a function whenever the generation has moved, before the next batch is sent.
func (k *Kernel) AfterEachBatch(f func()) {
	probe := &socket{fd: k.auditor.socket.fd, receive: unix.Recvfrom}
	before, _ := probe.generation()
	k.socket.receive = func(fd int, into []byte, flags int) (int, unix.Sockaddr, error) {
		if now, _ := probe.generation(); now != before {
			before = now
			f()
		}
		return unix.Recvfrom(fd, into, flags)
	}
}

// AfterReceiving calls a function once, when the socket has been read some number of times.
func (k *Kernel) AfterReceiving(times int, f func()) {
	k.socket.receive = func(fd int, into []byte, flags int) (int, unix.Sockaddr, error) {
		if times--; times == -1 {
			f()
		}
		return unix.Recvfrom(fd, into, flags)
	}
}
