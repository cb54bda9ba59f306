package server

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/api"
	"sluice/internal/netif"
	"sluice/internal/packet"
	"sluice/internal/pki"
	"sluice/internal/store"
)

// reachability is where the server can be reached.
type reachability struct {
	// servers is what agents are told to dial, as host:port, best first.
	servers []string
	// addresses is what every device lets them through to.
	addresses []netip.AddrPort
	// shared says that there are several replicas.
	shared bool
}

// reachOf puts the replicas together. The addresses are the same whichever of them is asking, and so are the programs.
func reachOf(self store.Replica, replicas []store.Replica) (r reachability) {
	r.shared = len(replicas) > 1
	for _, replica := range append([]store.Replica{self}, replicas...) {
		for _, server := range replica.Servers {
			if !slices.Contains(r.servers, server) {
				r.servers = append(r.servers, server)
			}
		}
		r.addresses = append(r.addresses, replica.Addresses...)
	}
	r.addresses = slices.Compact(slices.SortedFunc(slices.Values(r.addresses), netip.AddrPort.Compare))
	return r
}

// context returns what a client needs in order to use a token.
func (r reachability) context(authority pki.Authority, token string) api.Context {
	c := api.Context{Server: "https://" + r.servers[0], CA: string(authority.Certificate), Token: token}
	if r.shared {
		for _, server := range r.servers[1:] {
			c.Servers = append(c.Servers, "https://"+server)
		}
	}
	return c
}

// findSelf works out where this replica can be reached.
func findSelf(ctx context.Context, listening net.Addr, advertise []string, peer string) (store.Replica, error) {
	r, err := findReachability(ctx, listening, advertise)
	if err != nil {
		return store.Replica{}, err
	}
	// What is advertised may be a balancer, which is of no use between replicas.
	direct, err := findReachability(ctx, listening, nil)
	if peer != "" {
		if host, port, err := net.SplitHostPort(peer); err != nil || host == "" || port == "" {
			return store.Replica{}, fmt.Errorf("--replica-address %s is not a host and a port; write one like 192.0.2.1:7443", peer)
		}
		direct.servers = []string{peer}
	}
	return store.Replica{Peer: direct.servers, Servers: r.servers, Addresses: r.addresses}, err
}

func findReachability(ctx context.Context, listening net.Addr, advertise []string) (r reachability, err error) {
	bound, err := netip.ParseAddrPort(listening.String())
	if err != nil {
		return r, err
	}
	add := func(addr netip.Addr, port uint16) {
		if !addr.IsLoopback() {
			r.addresses = append(r.addresses, netip.AddrPortFrom(addr.Unmap().WithZone(""), port))
		}
	}
	for _, name := range advertise {
		host, portText, err := net.SplitHostPort(name)
		if err != nil {
			host, portText = strings.Trim(name, "[]"), strconv.Itoa(int(bound.Port()))
		}
		port, err := packet.ParsePort(portText)
		if err != nil {
			return r, fmt.Errorf("--advertise %s: %w", name, err)
		}
		addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return r, fmt.Errorf("--advertise %s: %w; give an address, or a name that resolves here", name, err)
		}
		for _, addr := range addrs {
			add(addr, port)
		}
		r.servers = append(r.servers, net.JoinHostPort(host, portText))
	}
	// An agent whose rules do not let it resolve a name can still dial the addresses.
	advertised := slices.Clone(r.addresses)

	if add(bound.Addr(), bound.Port()); bound.Addr().IsUnspecified() {
		own, err := netif.Addresses()
		if err != nil {
			return r, err
		}
		r.addresses = slices.Clone(advertised)
		for _, run := range own.Ranges() {
			for addr := run.From(); run.Contains(addr); addr = addr.Next() {
				add(addr, bound.Port())
			}
		}
	}
	if advertise == nil {
		advertised = r.addresses
	}
	for _, addr := range advertised {
		if !slices.Contains(r.servers, addr.String()) {
			r.servers = append(r.servers, addr.String())
		}
	}
	if r.servers == nil && bound.Addr().IsUnspecified() {
		bound = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), bound.Port())
	}
	if r.servers == nil {
		r.servers = []string{bound.String()}
	}
	return r, nil
}

// hostsOf returns the names and addresses for the server's certificate, so that any HTTPS client can check it.
func hostsOf(servers []string) []string {
	hosts := []string{"localhost", "127.0.0.1", "::1"}
	for _, server := range servers {
		host, _, _ := net.SplitHostPort(server) // They were joined from the two.
		hosts = append(hosts, host)
	}
	return hosts
}
