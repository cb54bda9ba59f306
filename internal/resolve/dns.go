package resolve

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"

	"sluice/internal/live"
)

const (
	queryTimeout = 2 * time.Second
	maxAliases   = 16
)

// resolvers returns the one that was chosen, or else the system's.
func resolvers(chosen live.Resolvers) ([]string, error) {
	if chosen != nil {
		return chosen.Strings(), nil
	}
	config, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	if err != nil || len(config.Servers) == 0 {
		return nil, errors.New("/etc/resolv.conf names no resolver; give one with --resolver")
	}
	for i, server := range config.Servers {
		config.Servers[i] = net.JoinHostPort(server, config.Port)
	}
	return config.Servers, nil
}

// lookUp asks for both families of a name at once, and says which resolver answered.
func lookUp(ctx context.Context, servers []string, name string) (live.Answer, string) {
	var v4, v6 reply
	var both sync.WaitGroup
	both.Go(func() { v4 = follow(ctx, servers, name, dns.TypeA) })
	both.Go(func() { v6 = follow(ctx, servers, name, dns.TypeAAAA) })
	both.Wait()
	maps.Copy(v4.addrs, v6.addrs)
	return live.Answer{Addrs: v4.addrs, FailedV4: v4.failure, FailedV6: v6.failure, Missing: v4.missing && v6.missing}, v4.server
}

type reply struct {
	addrs           map[netip.Addr]time.Duration
	missing         bool
	failure, server string
}

// follow collects the addresses at the end of a name's chain of aliases. Other records in a reply are not believed.
func follow(ctx context.Context, servers []string, name string, kind uint16) reply {
	r := reply{addrs: map[netip.Addr]time.Duration{}}
	target, ttl, aliases := dns.Fqdn(name), uint32(1<<31-1), 0
	for {
		msg, server, err := ask(ctx, servers, target, kind)
		if r.server = server; err != nil {
			r.failure = fmt.Sprintf("the %s query to %s failed: %v", dns.TypeToString[kind], server, err)
			return r
		}
		asked := target
		for i := 0; i < len(msg.Answer); i++ {
			if alias, ok := msg.Answer[i].(*dns.CNAME); ok && strings.EqualFold(alias.Hdr.Name, target) {
				if aliases++; aliases > maxAliases {
					r.failure = fmt.Sprintf("it has a loop of aliases, or more than %d", maxAliases)
					return r
				}
				target, ttl, i = alias.Target, min(ttl, alias.Hdr.Ttl), -1
			}
		}
		for _, record := range msg.Answer {
			if h := record.Header(); h.Rrtype == kind && strings.EqualFold(h.Name, target) {
				if addr, err := netip.ParseAddr(dns.Field(record, 1)); err == nil {
					r.addrs[addr.Unmap()] = time.Duration(min(ttl, h.Ttl)) * time.Second
				}
			}
		}
		// A server that does not recurse stops at an alias, which leaves the rest to us.
		if r.missing = msg.Rcode == dns.RcodeNameError; len(r.addrs) > 0 || r.missing || target == asked {
			return r
		}
	}
}

// ask tries each server, twice over, until one gives an answer or says that there is no such name.
func ask(ctx context.Context, servers []string, name string, kind uint16) (msg *dns.Msg, server string, err error) {
	const safeSize = 1232 // Fits any IPv6 path without fragments.
	for i := range 2 * len(servers) {
		server = servers[i%len(servers)]
		query := new(dns.Msg).SetQuestion(name, kind).SetEdns0(safeSize, false)
		msg, _, err = (&dns.Client{Timeout: queryTimeout}).ExchangeContext(ctx, query, server)
		if msg != nil && msg.Truncated {
			msg, _, err = (&dns.Client{Net: "tcp", Timeout: queryTimeout}).ExchangeContext(ctx, query, server)
		}
		if err == nil && msg.Rcode != dns.RcodeSuccess && msg.Rcode != dns.RcodeNameError {
			err = errors.New(dns.RcodeToString[msg.Rcode])
		}
		if err == nil {
			break
		}
	}
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		err = failure.Err // The rest names a port that differs every time.
	}
	return msg, server, err
}
