package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"sluice/internal/packet"
)

// LogGroup is the NFLOG group to which the rules send packets. It has one reader at most.
const LogGroup = 7443

// Fate is why a packet is logged. The kernel says no more than this, so that one rule can log for
// all others: the reader works the rest out from the program.
type Fate string

// The fates.
const (
	Accepted  Fate = "logged"
	Dropped   Fate = "dropped"
	Rejected  Fate = "rejected"
	OverLimit Fate = "dropped/limit"
	Invalid   Fate = "dropped/invalid"
	Cut       Fate = "dropped/cut"
	Blocked   Fate = "dropped/block"
	WouldDrop Fate = "would-drop"
)

// rule has a limit for each fate, so that a flood of one kind hides no other.
func (f Fate) rule() rule {
	limit := packet.Limit{Count: 10, Period: time.Second, Burst: 20}
	if f == Accepted || f == Dropped || f == Rejected || f == WouldDrop {
		limit.Count, limit.Burst = 100, 200
	}
	return newRule("", underLimit(limit), newStmt(fmt.Sprintf("log prefix %q group %d", f, LogGroup),
		&expr.Log{Key: 1<<unix.NFTA_LOG_PREFIX | 1<<unix.NFTA_LOG_GROUP, Data: []byte(f), Group: LogGroup}))
}

// logged returns the way to a chain that logs a packet and then drops or accepts it.
func (b *builder) logged(f Fate) verdict {
	end := drop
	if f == Accepted {
		end = accept
	}
	return b.sharedChain(string(f), func() []rule { return []rule{f.rule(), newRule("", end.stmt())} })
}

// Logged is one packet from the log.
type Logged struct {
	Fate Fate
	// Header is the packet as the rules saw it, and Asked its connection's first before any translation.
	Header, Asked packet.Header
	// In and Out are indexes of interfaces, or zero for none.
	In, Out int
	// Unrouted says that the packet was stopped before its way out was known.
	Unrouted bool
}

// Log reads logged packets, in the network namespace in which it was opened.
type Log struct {
	file *os.File
	buf  []byte
}

// The parts of linux/netfilter/nfnetlink_log.h that are used here.
const (
	logPacket, logConfig = 0, 1

	configCommand, configMode, configDelay, configFlags = 1, 2, 4, 6
	commandBind, modeCopyPacket, flagConntrack          = 1, 2, 4

	loggedHook, loggedIn, loggedOut, loggedPayload, loggedPrefix, loggedConntrack = 1, 4, 5, 9, 10, 18
)

// OpenLog becomes the reader of LogGroup.
func OpenLog() (*Log, error) {
	s, err := openSocket()
	if err != nil {
		return nil, err
	}
	configure := func(attrs func(*messages)) error {
		var m messages
		m.raw(unix.NFNL_SUBSYS_ULOG<<8|logConfig, 0, unix.AF_UNSPEC, LogGroup, func() string { return fmt.Sprintf("reading NFLOG group %d", LogGroup) }, func() { attrs(&m) })
		return s.exchange(&m, func(attributes) {})
	}
	const headerBytes, centiseconds = 256, 10
	err = configure(func(m *messages) {
		m.bytes(configCommand, []byte{commandBind})
		m.bytes(configMode, append(binary.BigEndian.AppendUint32(nil, headerBytes), modeCopyPacket, 0))
		m.number(configDelay, centiseconds)
	})
	if err == nil {
		// A kernel that is built without this leaves Asked the same as Header.
		_ = configure(func(m *messages) { m.bytes(configFlags, be16(flagConntrack)) })
		err = unix.SetNonblock(s.fd, true)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(s.fd))
	}
	return &Log{os.NewFile(uintptr(s.fd), "nflog"), make([]byte, len(s.buf))}, nil
}

// Close ends a Read that is waiting.
func (l *Log) Close() error { return l.file.Close() }

// Read waits for some packets. The error ENOBUFS says that some were lost, and reading can go on.
func (l *Log) Read() ([]Logged, error) {
	n, err := l.file.Read(l.buf)
	if err != nil {
		return nil, err
	}
	messages, err := syscall.ParseNetlinkMessage(l.buf[:n])
	var packets []Logged
	for _, m := range messages {
		if m.Header.Type == unix.NFNL_SUBSYS_ULOG<<8|logPacket && len(m.Data) > 4 {
			if p, ok := parseLogged(m.Data[4:]); ok {
				packets = append(packets, p)
			}
		}
	}
	return packets, err
}

func parseLogged(a attributes) (p Logged, ok bool) {
	p = Logged{Fate: Fate(a.text(loggedPrefix)), In: int(a.number(loggedIn)), Out: int(a.number(loggedOut))}
	hook := a.get(loggedHook)
	p.Unrouted = len(hook) > 2 && hook[2] == unix.NF_INET_PRE_ROUTING
	p.Header, ok = parseHeader(a.get(loggedPayload))
	p.Asked = p.Header

	const original, addresses, ports, destV4, destV6, destPort = 1, 1, 2, 2, 4, 3
	tuple := a.get(loggedConntrack).get(original)
	for _, kind := range []uint16{destV4, destV6} {
		if dest, found := netip.AddrFromSlice(tuple.get(addresses).get(kind)); found && dest.BitLen() == p.Header.Dst.BitLen() {
			if p.Asked.Dst = dest; p.Header.Proto.HasPorts() {
				p.Asked.DstPort = uint16(tuple.get(ports).number(destPort))
			}
		}
	}
	return p, ok
}

// parseHeader reads the start of an IP packet, which anyone may have sent. Ports that are not there are zero.
func parseHeader(data []byte) (h packet.Header, ok bool) {
	const v4Length, v6Length = 20, 40
	after := func(n int) []byte { return data[min(n, len(data)):] }
	switch {
	case len(data) >= v4Length && data[0]>>4 == 4:
		h = packet.Header{Proto: packet.Proto(data[9]), Src: netip.AddrFrom4([4]byte(data[12:])), Dst: netip.AddrFrom4([4]byte(data[16:]))}
		if laterFragment := binary.BigEndian.Uint16(data[6:])&0x1fff != 0; laterFragment {
			return h, true
		}
		data = after(max(4*int(data[0]&0xf), v4Length))
	case len(data) >= v6Length && data[0]>>4 == 6:
		h = packet.Header{Proto: packet.Proto(data[6]), Src: netip.AddrFrom16([16]byte(data[8:])), Dst: netip.AddrFrom16([16]byte(data[24:]))}
		// The extension headers of RFC 8200 that come before a transport header.
		for data = after(v6Length); len(data) >= 8; {
			length := 8 + 8*int(data[1])
			if h.Proto == unix.IPPROTO_FRAGMENT {
				if length = 8; binary.BigEndian.Uint16(data[2:])>>3 != 0 {
					length = len(data)
				}
			} else if h.Proto != unix.IPPROTO_HOPOPTS && h.Proto != unix.IPPROTO_ROUTING && h.Proto != unix.IPPROTO_DSTOPTS {
				break
			}
			h.Proto, data = packet.Proto(data[0]), after(length)
		}
	default:
		return h, false
	}
	if h.Proto.HasPorts() && len(data) >= 4 {
		h.SrcPort, h.DstPort = binary.BigEndian.Uint16(data), binary.BigEndian.Uint16(data[2:])
	} else if h.Proto.IsICMP() && len(data) > 0 {
		h.DstPort = uint16(data[0])
	}
	return h, true
}
