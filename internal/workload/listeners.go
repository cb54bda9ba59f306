package workload

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/api"
	"sluice/internal/packet"
)

// proxies are the programs that hold a port on behalf of a container. The kernel cuts names at 15 bytes.
var proxies = []string{"docker-proxy", "dockerd", "rootlesskit", "rootlessport", "conmon", "podman", "slirp4netns", "pasta", "pasta.avx2"}

// sockets lists the machine's listening sockets.
type sockets struct {
	// owners has the program of each socket that the last listing saw, by inode. Finding one takes a walk through every process.
	owners map[string]string
}

type socket struct {
	api.Listener
	inode string
}

func (s *sockets) list() ([]api.Listener, error) {
	all, err := readSockets()
	if err != nil {
		err = fmt.Errorf("not every listening socket can be reported: %w; load the modules tcp_diag and udp_diag", err)
	}
	ephemeral := packet.Range{First: 32768, Last: 60999}
	if text, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range"); err == nil {
		_, _ = fmt.Sscan(string(text), &ephemeral.First, &ephemeral.Last) // The default stands otherwise.
	}
	owners, unknown := map[string]string{}, map[string]bool{}
	var listening []socket
	for _, one := range all {
		owner, seen := s.owners[one.inode]
		owners[one.inode] = owner
		// A client's UDP socket looks like a server's. One on a port that the kernel hands out counts once it has lasted.
		if !seen && s.owners != nil && one.Proto == packet.UDP && ephemeral.Contains(one.Port) {
			owners[one.inode] = pending
			continue
		}
		if listening = append(listening, one); !seen || owner == pending {
			owners[one.inode], unknown[one.inode] = "", true
		}
	}
	findOwners(unknown, owners)
	s.owners = owners

	var listeners []api.Listener
	for _, one := range listening {
		one.Program = owners[one.inode]
		one.Proxy = slices.Contains(proxies, one.Program)
		listeners = append(listeners, one.Listener)
	}
	slices.SortFunc(listeners, func(a, b api.Listener) int {
		return cmp.Or(cmp.Compare(a.Proto, b.Proto), cmp.Compare(a.Port, b.Port), a.Address.Compare(b.Address), cmp.Compare(a.Program, b.Program))
	})
	return slices.Compact(listeners), err
}

// pending stands for the owner of a socket that has not been looked for. No program has that name.
const pending = "\x00"

// readSockets asks the kernel for the sockets that wait, as sock_diag(7) describes. /proc/net/tcp would
// cost a walk through the whole table of connections.
func readSockets() (list []socket, failure error) {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	for proto, state := range map[packet.Proto]int{packet.TCP: unix.BPF_TCP_LISTEN, packet.UDP: unix.BPF_TCP_CLOSE} {
		for family, size := range map[byte]int{unix.AF_INET: 4, unix.AF_INET6: 16} {
			request := make([]byte, 56)
			request[0], request[1] = family, byte(proto)
			binary.NativeEndian.PutUint32(request[4:], 1<<state)
			replies, err := conn.Execute(netlink.Message{
				Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request | netlink.Dump}, Data: request,
			})
			failure = cmp.Or(failure, err)
			for _, reply := range replies {
				if m := reply.Data; len(m) >= 72 {
					addr, _ := netip.AddrFromSlice(m[8 : 8+size])
					list = append(list, socket{
						api.Listener{Proto: proto, Address: addr.Unmap(), Port: binary.BigEndian.Uint16(m[4:])},
						strconv.FormatUint(uint64(binary.NativeEndian.Uint32(m[68:])), 10),
					})
				}
			}
		}
	}
	return list, failure
}

// findOwners notes which program holds each of some sockets. Processes that end or are hidden are passed over.
func findOwners(inodes map[string]bool, owners map[string]string) {
	if len(inodes) == 0 {
		return
	}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		descriptors, _ := os.ReadDir(process + "/fd")
		for _, descriptor := range descriptors {
			target, _ := os.Readlink(process + "/fd/" + descriptor.Name())
			inode := strings.TrimSuffix(strings.TrimPrefix(target, "socket:["), "]")
			if !inodes[inode] {
				continue
			}
			name, _ := os.ReadFile(process + "/comm")
			owners[inode] = printable(string(name))
			// Init holds sockets on behalf of services, which are the better answer if they run.
			if process != "/proc/1" {
				if delete(inodes, inode); len(inodes) == 0 {
					return
				}
			}
		}
	}
}

// printable makes one harmless line of what another program wrote.
func printable(text string) string {
	return strings.Join(strings.FieldsFunc(strings.ToValidUTF8(text, "?"), func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }), " ")
}
