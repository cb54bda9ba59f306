package lab

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"
)

// Observer listens to the kernel's own announcements of changes to a node's nftables.
// It shares nothing with the code that makes the changes.
type Observer struct{ fd int }

// Changes counts announcements. The kernel announces each bound of a range as an element.
type Changes struct {
	Transactions, Tables, Chains, Sets, Rules, ElementsAdded, ElementsDeleted int
}

// Structural counts everything but elements.
func (c Changes) Structural() int { return c.Tables + c.Chains + c.Sets + c.Rules }

// Observe starts listening, until the lab closes.
func (n *Node) Observe() (*Observer, error) {
	o := &Observer{}
	err := n.Do(func() (err error) {
		o.fd, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
		return err
	})
	if err != nil {
		return nil, err
	}
	n.lab.onClose(func() { _ = unix.Close(o.fd) })
	const buffer = 64 << 20
	if unix.SetsockoptInt(o.fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, buffer) != nil {
		err = unix.SetsockoptInt(o.fd, unix.SOL_SOCKET, unix.SO_RCVBUF, buffer)
	}
	return o, errors.Join(err, unix.Bind(o.fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)}))
}

// Take returns the changes that were committed since the last Take.
func (o *Observer) Take() (c Changes, err error) {
	counters := map[uint16]*int{
		unix.NFT_MSG_NEWGEN:   &c.Transactions,
		unix.NFT_MSG_NEWTABLE: &c.Tables, unix.NFT_MSG_DELTABLE: &c.Tables,
		unix.NFT_MSG_NEWCHAIN: &c.Chains, unix.NFT_MSG_DELCHAIN: &c.Chains,
		unix.NFT_MSG_NEWSET: &c.Sets, unix.NFT_MSG_DELSET: &c.Sets,
		unix.NFT_MSG_NEWRULE: &c.Rules, unix.NFT_MSG_DELRULE: &c.Rules,
		unix.NFT_MSG_NEWSETELEM: &c.ElementsAdded, unix.NFT_MSG_DELSETELEM: &c.ElementsDeleted,
	}
	buf := make([]byte, 64<<10)
	for {
		n, _, err := unix.Recvfrom(o.fd, buf, unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EAGAIN) {
			return c, nil
		}
		if err != nil {
			return c, fmt.Errorf("observing the kernel: %w", err)
		}
		messages, err := syscall.ParseNetlinkMessage(buf[:n])
		if err != nil {
			return c, err
		}
		for _, m := range messages {
			counter := counters[m.Header.Type&0xff]
			if counter == nil {
				return c, fmt.Errorf("the kernel announced a change of unknown kind %d", m.Header.Type&0xff)
			}
			*counter++
		}
	}
}
