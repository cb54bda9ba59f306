package workload

import (
	"bufio"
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

func (s *sockets) list() []api.Listener {
	all := slices.Concat(readSockets("tcp", packet.TCP), readSockets("tcp6", packet.TCP), readSockets("udp", packet.UDP), readSockets("udp6", packet.UDP))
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
	return slices.Compact(listeners)
}

// pending stands for the owner of a socket that has not been looked for. No program has that name.
const pending = "\x00"

// readSockets reads a file of /proc/net. A kernel without IPv6 lacks some.
func readSockets(name string, proto packet.Proto) (list []socket) {
	file, err := os.Open("/proc/net/" + name)
	if err != nil {
		return nil
	}
	defer func() { _ = file.Close() }()
	const listening, unconnected = "0A", "07"
	lines := bufio.NewScanner(file)
	for lines.Scan(); lines.Scan(); {
		f := strings.Fields(lines.Text())
		if len(f) < 10 || proto == packet.TCP && f[3] != listening {
			break // Listeners come first, and there may be a million connections after them.
		}
		if local := parseEndpoint(f[1]); local.Port() != 0 && (proto == packet.TCP || f[3] == unconnected) {
			list = append(list, socket{api.Listener{Proto: proto, Address: local.Addr().Unmap(), Port: local.Port()}, f[9]})
		}
	}
	return list
}

// parseEndpoint reads an address, as 32-bit words in hexadecimal, and a port.
func parseEndpoint(text string) netip.AddrPort {
	words, portText, _ := strings.Cut(text, ":")
	var raw []byte
	for ; len(words) >= 8; words = words[8:] {
		word, _ := strconv.ParseUint(words[:8], 16, 32)
		raw = binary.NativeEndian.AppendUint32(raw, uint32(word))
	}
	addr, _ := netip.AddrFromSlice(raw)
	port, _ := strconv.ParseUint(portText, 16, 16)
	return netip.AddrPortFrom(addr, uint16(port))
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
