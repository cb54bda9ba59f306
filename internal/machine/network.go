package machine

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/packet"
)

// WatchAddresses calls changed whenever an address comes or goes, until the context ends.
func WatchAddresses(ctx context.Context, changed func()) error {
	updates := make(chan netlink.AddrUpdate)
	if err := netlink.AddrSubscribe(updates, ctx.Done()); err != nil {
		return fmt.Errorf("watching this machine's addresses: %w", err)
	}
	for range updates {
		changed()
	}
	return ctx.Err()
}

// routes says which interface an address lies behind. Conntrack does not record interfaces, so this
// stands in for those by which a connection's first packet came and went.
type routes struct {
	handle *netlink.Handle
	names  map[int]string
	every  []string
	known  map[netip.Addr][]string
}

func openRoutes() (*routes, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	r := &routes{names: map[int]string{}, known: map[netip.Addr][]string{}}
	for _, i := range interfaces {
		if r.names[i.Index] = i.Name; i.Flags&net.FlagLoopback == 0 {
			r.every = append(r.every, i.Name)
		}
	}
	if r.every == nil {
		r.every = []string{string(packet.AnyInterface)}
	}
	r.handle, err = netlink.NewHandle(unix.NETLINK_ROUTE)
	return r, err
}

// own is the one "interface" of the machine's own addresses.
var own = []string{""}

// candidates returns the interfaces that an address may lie behind: all of them, if routes do not say.
func (r *routes) candidates(a netip.Addr) []string {
	if names, ok := r.known[a]; ok {
		return names
	}
	names := r.every
	switch found, err := r.handle.RouteGet(a.AsSlice()); {
	case a.IsUnspecified() || a.IsMulticast() || err == nil && len(found) > 0 && found[0].Type == unix.RTN_BROADCAST:
		names = append([]string{""}, r.every...)
	case err != nil || len(found) == 0:
	case found[0].Type == unix.RTN_LOCAL:
		names = own
	case a.IsLinkLocalUnicast():
		names = append([]string{""}, r.every...)
	default:
		names = []string{r.names[found[0].LinkIndex]}
	}
	r.known[a] = names
	return names
}

func (r *routes) isOwn(a netip.Addr) bool {
	names := r.candidates(a)
	return len(names) == 1 && names[0] == ""
}

// flows returns each way in which a header may have crossed the machine.
func (r *routes) flows(h packet.Header) (flows []packet.Flow) {
	if r.isOwn(h.Src) && r.isOwn(h.Dst) {
		return []packet.Flow{{Header: h}}
	}
	for _, in := range r.candidates(h.Src) {
		for _, out := range r.candidates(h.Dst) {
			if in != "" || out != "" {
				flows = append(flows, packet.Flow{Header: h, In: in, Out: out})
			}
		}
	}
	return flows
}

// ignoreGone drops the error for a connection that ended while it was being looked at.
func ignoreGone(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}
