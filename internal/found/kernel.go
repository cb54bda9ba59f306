package found

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/packet"
)

// kernel is a cheap first look at netfilter, which says whether a closer one is needed.
type kernel struct {
	// generation rises with every change to nftables, whoever makes it.
	generation uint32
	// legacy has the rules of iptables-legacy, which has no such number.
	legacy    map[packet.Family]string
	legacyErr error
	err       error
}

// changeable matches what differs between two listings of the same rules.
var changeable = regexp.MustCompile(`(?m)^# (Generated|Completed) .*$| \[\d+:\d+\]$`)

func readKernel(ctx context.Context) *kernel {
	k := &kernel{legacy: map[packet.Family]string{}}
	for _, family := range packet.Families {
		// Running the program would bring its tables into being.
		if tables, _ := os.ReadFile("/proc/net/" + nftFamily(family) + "_tables_names"); len(tables) > 0 {
			text, err := backend{Legacy, family}.run(ctx, "", "-save")
			k.legacy[family], k.legacyErr = changeable.ReplaceAllString(text, ""), cmp.Or(k.legacyErr, err)
		}
	}
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if k.err = err; err != nil {
		return k
	}
	defer func() { _ = conn.Close() }()
	var replies []netlink.Message
	replies, k.err = conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETGEN, Flags: netlink.Request},
		Data:   make([]byte, 4),
	})
	for _, reply := range replies {
		attributes, _ := netlink.UnmarshalAttributes(reply.Data[4:])
		for _, a := range attributes {
			if a.Type == unix.NFTA_GEN_ID {
				k.generation = binary.BigEndian.Uint32(a.Data)
			}
		}
	}
	return k
}

func (k *kernel) stamp() string {
	return fmt.Sprint(k.generation, k.legacy, k.legacyErr, k.err)
}

// tableID names a table of nftables as nft does.
type tableID struct{ family, name string }

func (id tableID) String() string { return id.family + " " + id.name }

// covers reports whether the table sees packets of a family.
func (id tableID) covers(f packet.Family) bool {
	return id.family != "ip" && id.family != "ip6" || id.family == nftFamily(f)
}

func nftFamily(f packet.Family) string {
	if f == packet.IPv4 {
		return "ip"
	}
	return "ip6"
}

var familyNames = map[nftables.TableFamily]string{
	nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6", nftables.TableFamilyINet: "inet",
	nftables.TableFamilyBridge: "bridge", nftables.TableFamilyNetdev: "netdev",
}

// foreignTables returns the base chains of every table that is awake and is not Sluice's.
func (v *view) foreignTables() (map[tableID][]*nftables.Chain, error) {
	var conn nftables.Conn
	tables, err := conn.ListTables()
	awake := map[tableID][]*nftables.Chain{}
	for _, t := range tables {
		id := tableID{familyNames[t.Family], t.Name}
		// The library reads the flags in the machine's byte order, and the kernel sends them in the network's.
		flags := binary.BigEndian.Uint32(binary.NativeEndian.AppendUint32(nil, t.Flags))
		switch {
		case id.family == "" || flags&unix.NFT_TABLE_F_DORMANT != 0:
		case id == tableID{"inet", "sluice"}:
			v.ownTable = true
		default:
			awake[id] = nil
		}
	}
	if err != nil || len(awake) == 0 {
		return nil, err
	}
	chains, err := conn.ListChains()
	for _, c := range chains {
		id := tableID{familyNames[c.Table.Family], c.Table.Name}
		if _, ok := awake[id]; ok && c.Hooknum != nil {
			awake[id] = append(awake[id], c)
		}
	}
	return awake, err
}

// isIptables reports whether a base chain has a name that iptables would give it.
func isIptables(id tableID, c *nftables.Chain) bool {
	return (id.family == "ip" || id.family == "ip6") &&
		slices.Contains([]string{"filter", "nat", "mangle", "raw", "security"}, id.name) &&
		slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}, c.Name)
}

// readNetfilter reads iptables and nftables. It returns firewalld's rules in some form, if there are any.
func (v *view) readNetfilter(ctx context.Context, k *kernel) (firewalld string) {
	tables, err := v.foreignTables()
	if err = errors.Join(k.err, err); err != nil {
		v.blind = append(v.blind, problem{Nftables, fmt.Errorf("listing its tables: %w", err)})
	}
	if k.legacyErr != nil {
		v.blind = append(v.blind, problem{Legacy, k.legacyErr})
	}
	ids := slices.SortedFunc(maps.Keys(tables), func(a, b tableID) int { return strings.Compare(a.String(), b.String()) })
	// read has the tables that iptables has accounted for. It leaves out any that hold rules which only nft can say.
	read := map[tableID]bool{}
	for _, family := range packet.Families {
		firewalld += v.readIptables(backend{Legacy, family}, parseIptables(k.legacy[family], family))
		if !slices.ContainsFunc(ids, func(id tableID) bool {
			return id.family == nftFamily(family) && slices.ContainsFunc(tables[id], func(c *nftables.Chain) bool { return isIptables(id, c) })
		}) {
			continue
		}
		b := backend{Iptables, family}
		text, _ := b.run(ctx, "", "-save") // What it does not list is left to nft, which says so if it fails too.
		listing := parseIptables(text, family)
		for name := range listing.tables {
			read[tableID{nftFamily(family), name}] = true
		}
		firewalld += v.readIptables(b, listing)
	}
	for _, id := range ids {
		bases := slices.DeleteFunc(tables[id], func(c *nftables.Chain) bool { return read[id] && isIptables(id, c) })
		if len(bases) > 0 {
			firewalld += v.readNftables(ctx, id, bases)
		}
	}
	return firewalld
}
