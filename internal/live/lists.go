package live

import (
	"fmt"
	"math"
	"net/netip"
	"time"

	"sluice/internal/addrset"
)

// List is what a source has for one member of an asn or feed group.
type List struct {
	Addrs addrset.Set
	// Published orders the versions of a source that numbers them. It is zero otherwise.
	Published int64
}

// Part is the measure of a List.
type Part struct {
	Ranges int `json:"ranges"`
	// Share is how much of the IPv4 and of the IPv6 address space it covers, from 0 to 1.
	Share     [2]float64 `json:"share"`
	Published int64      `json:"published,omitempty"`
}

func measure(l List) Part {
	p := Part{Ranges: l.Addrs.Len(), Published: l.Published}
	for _, r := range l.Addrs.Ranges() {
		if size := distance(r.From(), r.To()) + 1; r.From().Is4() {
			p.Share[0] += math.Ldexp(size, -32)
		} else {
			p.Share[1] += math.Ldexp(size, -128)
		}
	}
	return p
}

func distance(from, to netip.Addr) (d float64) {
	a, b := from.As16(), to.As16()
	for i := range a {
		d = d*256 + float64(b[i]) - float64(a[i])
	}
	return d
}

// A list with fewer ranges than this may change in any proportion.
const sizeable = 10

// vast is a share that no honest source jumps to: a quarter of IPv4, or of IPv6's global unicast space.
var vast = [2]float64{1.0 / 4, 1.0 / 32}

// suspicion says what is odd about a member's new list, or nothing. covered says that the group loses no address.
func suspicion(was, now Part, covered bool) string {
	for i, family := range []string{"IPv4", "IPv6"} {
		if now.Share[i] >= vast[i] && now.Share[i] > 2*was.Share[i] {
			return fmt.Sprintf("suddenly covers %.0f%% of all %s addresses", 100*now.Share[i], family)
		}
	}
	switch {
	case now.Published != 0 && now.Published < was.Published:
		return "gave an older version than last time"
	case was.Ranges > 0 && now.Ranges == 0:
		return "is suddenly empty"
	case was.Ranges < sizeable || covered:
		return ""
	case 2*now.Ranges < was.Ranges:
		return fmt.Sprintf("shrank from %d ranges to %d", was.Ranges, now.Ranges)
	case 4*now.Share[0] < was.Share[0]:
		return "lost more than three quarters of its IPv4 addresses"
	}
	return ""
}

// WithLists returns the group after its sources gave a list for every member.
// A result that looks like a broken source is held back, and the members stay.
func (g Group) WithLists(lists map[string]List, now time.Time) Group {
	result := Result{Parts: map[string]Part{}}
	var sets []addrset.Set
	for _, member := range g.Spec.Members {
		result.Parts[member], sets = measure(lists[member]), append(sets, lists[member].Addrs)
	}
	if result.Members = sets[0]; len(sets) > 1 {
		result.Members = sets[0].Union(sets[1:]...)
	}
	problem, covered := "", result.Members.Covers(g.Members)
	for i, member := range g.Spec.Members {
		was, known := g.Parts[member]
		if odd := suspicion(was, result.Parts[member], covered); known && odd != "" {
			problem = Redact(member) + " " + odd
		} else if !known && (sets[i].Covers(addrset.AllV4) || sets[i].Covers(addrset.AllV6)) {
			problem = Redact(member) + " lists every address of a family"
		}
	}
	if result.Members.IsZero() && g.Refreshed.IsZero() {
		problem = "the source lists no address for it"
	}
	if problem == "" {
		return g.take(result, now)
	}
	g = g.Fail(problem, now)
	g.Suspect = &result
	return g
}
