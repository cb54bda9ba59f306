package live

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"sluice/internal/addrset"
)

const (
	// MinInterval is the floor on how often a name is asked for, whatever its TTL.
	MinInterval = 5 * time.Second
	// MaxAddrs caps the addresses that one name accumulates. Those nearest to expiry go first.
	MaxAddrs = 1024

	minGrace, maxGrace = 10 * time.Second, 5 * time.Minute
	// maxTTL is the longest that common resolvers cache, so that one absurd TTL cannot keep an address for years.
	maxTTL = 7 * 24 * time.Hour
	// emptyInterval is how often a name that was accepted as having no address is asked for.
	emptyInterval = time.Minute
)

// Leases says until when each of a name's addresses is kept.
type Leases map[netip.Addr]time.Time

// Answer is what a resolver said about one name.
type Answer struct {
	// Addrs has each address with its TTL, the lowest along its chain of aliases.
	Addrs map[netip.Addr]time.Duration
	// FailedV4 and FailedV6 say why a query failed. A failure says nothing about that family's addresses.
	FailedV4, FailedV6 string
	// Missing says that the name does not exist.
	Missing bool
}

func (a Answer) failed(addr netip.Addr) bool {
	return addr.Is4() && a.FailedV4 != "" || addr.Is6() && a.FailedV6 != ""
}

// grace is how long an address outlives its TTL, for clients that keep an answer a little too long.
func (s Spec) grace(ttl time.Duration) time.Duration {
	return cmp.Or(s.Grace, min(max(ttl, minGrace), maxGrace))
}

// WithAnswers returns the group after a resolver was asked for every name.
//
// An address goes only when its time is up and a good answer lacks it. So a name that stays is never
// missed, and a resolver that fails takes nothing away.
func (g Group) WithAnswers(answers map[string]Answer, now time.Time) Group {
	kept, doubted := map[string]Leases{}, map[string]bool{}
	var problems []string
	wait, answered := g.Spec.Period(), false
	for _, name := range g.Spec.Members {
		a, leases := answers[name], Leases{}
		maps.Copy(leases, g.Leases[name])
		kept[name] = leases
		switch _, known := g.Leases[name]; {
		case a.FailedV4 != "" || a.FailedV6 != "":
			problems = append(problems, name+": "+cmp.Or(a.FailedV4, a.FailedV6))
			if len(a.Addrs) == 0 {
				continue
			}
		case len(a.Addrs) == 0 && (len(leases) > 0 || !known):
			problems = append(problems, name+map[bool]string{true: " does not exist (NXDOMAIN)", false: " has no address"}[a.Missing])
			doubted[name] = true
			continue
		}
		answered = true
		wait = min(wait, leases.renew(a, g.Spec, now))
	}

	before := g
	maps.DeleteFunc(kept, func(name string, leases Leases) bool { return len(leases) == 0 && !knows(before, name) })
	if answered {
		g = g.take(leased(kept), now)
		g.Next = now.Add(max(wait, min(MinInterval, g.Spec.Period())))
	}
	if problems == nil {
		return g
	}
	next := g.Next
	g.Failures = before.Failures
	if g = g.Fail(strings.Join(problems, "; "), now); answered && next.Before(g.Next) {
		g.Next = next
	}
	if len(doubted) > 0 {
		accepted := maps.Clone(kept)
		for name := range doubted {
			accepted[name] = Leases{}
		}
		suspect := leased(accepted)
		g.Suspect = &suspect
	}
	return g
}

func knows(g Group, name string) bool {
	_, known := g.Leases[name]
	return known
}

// Complete reports whether every member has had a good result.
func (g Group) Complete() bool {
	return !g.Refreshed.IsZero() && (g.Spec.Type != DNS || len(g.Leases) == len(g.Spec.Members))
}

// renew takes in an answer, and returns how soon the name should be asked for again.
func (l Leases) renew(a Answer, spec Spec, now time.Time) time.Duration {
	wait := spec.Period()
	if len(a.Addrs) == 0 {
		wait = min(wait, emptyInterval)
	}
	for addr, ttl := range a.Addrs {
		ttl = min(ttl, maxTTL)
		if until := now.Add(ttl + spec.grace(ttl)); until.After(l[addr]) {
			l[addr] = until
		}
		wait = min(wait, ttl*3/4)
	}
	for addr, until := range l {
		switch _, current := a.Addrs[addr]; {
		case current || a.failed(addr):
		case until.After(now):
			wait = min(wait, until.Sub(now))
		default:
			delete(l, addr)
		}
	}
	if len(l) > MaxAddrs {
		rank := func(addr netip.Addr) int {
			_, current := a.Addrs[addr]
			return map[bool]int{true: 0, false: 1}[current]
		}
		for _, addr := range slices.SortedFunc(maps.Keys(l), func(x, y netip.Addr) int {
			return cmp.Or(rank(x)-rank(y), l[y].Compare(l[x]), x.Compare(y))
		})[MaxAddrs:] {
			delete(l, addr)
		}
	}
	return wait
}

func leased(leases map[string]Leases) Result {
	var addrs []netip.Addr
	for _, l := range leases {
		addrs = slices.AppendSeq(addrs, maps.Keys(l))
	}
	return Result{Members: addrset.OfAddrs(addrs...), Leases: leases}
}
