// Package netif reads the network interfaces of this machine, on any system.
package netif

import (
	"fmt"
	"net"
	"net/netip"

	"sluice/internal/addrset"
)

// Addresses returns the machine's addresses that other machines can route to.
func Addresses() (addrset.Set, error) {
	all, err := net.InterfaceAddrs()
	if err != nil {
		return addrset.Set{}, fmt.Errorf("listing this machine's addresses: %w", err)
	}
	var addrs []netip.Addr
	for _, a := range all {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && !prefix.Addr().IsLoopback() && !prefix.Addr().IsLinkLocalUnicast() {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrset.OfAddrs(addrs...), nil
}
