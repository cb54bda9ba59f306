package server

import (
	"cmp"
	"context"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
	"sluice/internal/rollout"
)

const (
	maxBlocks = 10_000
	// blockPatience is how long an answer waits for the devices that are online to say that they have heard.
	blockPatience = 3 * time.Second
)

// block is the stored form of an api.Block.
type block struct {
	Addrs   addrset.Set  `json:"addrs"`
	Devices policy.Scope `json:"devices,omitempty"`
	Since   time.Time    `json:"since"`
	Until   time.Time    `json:"until,omitzero"`
	Author  string       `json:"author"`
	Message string       `json:"message,omitempty"`
}

func (s *server) blockRoutes(a huma.API) {
	route(a, "GET /v1/blocks", "List the blocks", func(context.Context, *struct{}) (api.BlockList, error) {
		st := s.current.Load()
		return api.BlockList{Blocks: st.describeBlocks(st.ledger.blocks())}, nil
	})
	route(a, "POST /v1/block", "Shut addresses out now", func(ctx context.Context, in *body[api.BlockRequest]) (api.BlockList, error) {
		return s.block(ctx, in.Body)
	})
	route(a, "POST /v1/unblock", "Lift blocks", func(ctx context.Context, in *body[api.BlockRequest]) (api.Lifted, error) {
		return s.unblock(ctx, in.Body)
	})
}

// blocks returns a new list of those that have not expired. Agents end a block by themselves, so nothing is sent then.
func (l *ledger) blocks() []block {
	return slices.DeleteFunc(slices.Clone(l.Blocks), func(b block) bool { return !b.Until.IsZero() && time.Now().After(b.Until) })
}

// touchBlocks returns the time of a change to the blocks, which is later than the last whatever the clocks do.
func (l *ledger) touchBlocks() time.Time {
	l.BlocksChanged = time.Unix(0, max(time.Now().UnixNano(), unixNano(l.BlocksChanged)+1)).UTC()
	return l.BlocksChanged
}

func unixNano(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixNano()
}

// parseBlocks returns one block for each address, with only its addresses and devices filled in.
func parseBlocks(request api.BlockRequest) (blocks []block, err error) {
	if len(request.Addresses) > maxBlocks {
		return nil, errTooManyBlocks
	}
	seen, devices := map[addrset.Range]bool{}, slices.Compact(slices.Sorted(slices.Values(request.Devices)))
	for _, text := range request.Addresses {
		r, err := addrset.ParseRange(text)
		if err != nil {
			return nil, refuse(http.StatusUnprocessableEntity, "%v", err)
		}
		if !seen[r] {
			seen[r], blocks = true, append(blocks, block{Addrs: addrset.New(r), Devices: devices})
		}
	}
	return blocks, nil
}

var errTooManyBlocks = refuse(http.StatusUnprocessableEntity, "there can be at most %d blocks; keep long lists in a feed group, with a rule that drops it", maxBlocks)

func (s *server) block(ctx context.Context, request api.BlockRequest) (api.BlockList, error) {
	blocks, err := parseBlocks(request)
	if err != nil {
		return api.BlockList{}, err
	}
	_, err = s.commit(ctx, func(d *draft) error {
		if err := checkScope(d.revision, d.fleet, request.Devices); err != nil {
			return err
		}
		kept, since, replaced := s.untouchable(d.revision), d.ledger.touchBlocks(), map[addrset.Range]bool{}
		for i := range blocks {
			b := &blocks[i]
			for _, k := range kept {
				if common := b.Addrs.Intersect(k.addrs); !common.IsZero() {
					return refuse(http.StatusUnprocessableEntity, "%s cannot be blocked, since %s is %s; nothing was blocked", b.Addrs, analyze.Few(common.Strings(), 1), k.what)
				}
			}
			if b.Since, b.Author, b.Message = since, caller(ctx), request.Message; request.For > 0 {
				b.Until = since.Add(request.For)
			}
			replaced[b.Addrs.Ranges()[0]] = true
		}
		d.ledger.Blocks = append(slices.DeleteFunc(d.ledger.blocks(), func(old block) bool {
			return replaced[old.Addrs.Ranges()[0]] && slices.Equal(old.Devices, blocks[0].Devices)
		}), blocks...)
		if len(d.ledger.Blocks) > maxBlocks {
			return errTooManyBlocks
		}
		d.events = []api.Event{{Author: caller(ctx), Action: api.Blocked, Subject: blockSubject(blocks), Message: request.Message}}
		return nil
	})
	if err != nil {
		return api.BlockList{}, err
	}
	return api.BlockList{Blocks: s.awaitBlocks(ctx, blocks[0].Since, blocks[0].Devices).describeBlocks(blocks)}, nil
}

func blockSubject(blocks []block) string {
	var addrs []string
	for _, b := range blocks {
		addrs = append(addrs, b.Addrs.String())
	}
	subject := analyze.Few(addrs, 20)
	if blocks[0].Devices != nil {
		subject += " on " + analyze.Few(blocks[0].Devices, 20)
	}
	return subject
}

func checkScope(r *analyze.Revision, fleet *rollout.Fleet, scope policy.Scope) error {
	if r == nil {
		return errNoPolicy
	}
	for _, pick := range scope {
		_, value, isLabel := strings.Cut(pick, "=")
		switch {
		case fleet.Devices[pick].Enrolled:
		case !isLabel:
			if _, err := findDevice(r, pick); err != nil {
				return err
			}
		case value == "" || !slices.ContainsFunc(policy.Sorted(r.Policy.Devices), policy.Scope{pick}.Includes):
			return refuse(http.StatusNotFound, "no device has the label %q; give names, or label=value as the policy has it", pick)
		}
	}
	return nil
}

// reserved is addresses that cannot be blocked, and what they are.
type reserved struct {
	addrs addrset.Set
	what  string
}

func (s *server) serverAddrs() addrset.Set {
	var addrs []netip.Addr
	for _, a := range s.reach.addresses {
		addrs = append(addrs, a.Addr())
	}
	return addrset.OfAddrs(addrs...)
}

// untouchable returns what operators and agents depend on. Management from a zone that has no
// subnets is from anywhere, and so names nobody to protect.
func (s *server) untouchable(r *analyze.Revision) []reserved {
	all := []reserved{{s.serverAddrs(), "the server's address"}, {addrset.MustParse("127.0.0.0/8", "::1"), "a loopback address"}}
	members := s.groups.Groups().Members()
	for _, m := range r.Policy.Management {
		for _, from := range m.Source.Any {
			addrs := from.Addrs
			switch {
			case from.Group != nil:
				addrs = from.Group.Addrs.Union(members[from.Group.Name])
			case addrs.IsZero() && r.Policy.Zones[from.Zone] != nil:
				for _, zone := range r.Policy.Covered(from.Zone) {
					addrs = addrs.Union(addrset.OfPrefixes(zone.Subnets...))
				}
			}
			all = append(all, reserved{addrs, "a source of management (" + m.Short() + "), and would have to be taken out of that first"})
		}
	}
	return all
}

func (s *server) unblock(ctx context.Context, request api.BlockRequest) (api.Lifted, error) {
	asked, err := parseBlocks(request)
	if err != nil {
		return api.Lifted{}, err
	}
	var lifted, remaining []block
	t, err := s.commit(ctx, func(d *draft) error {
		blocks := d.ledger.blocks()
		for _, a := range asked {
			matches := func(b block) bool {
				return b.Addrs.Equal(a.Addrs) && (a.Devices == nil || slices.Equal(a.Devices, b.Devices))
			}
			if !slices.ContainsFunc(blocks, matches) {
				return notBlocked(a, blocks)
			}
			blocks = slices.DeleteFunc(blocks, func(b block) bool {
				if matches(b) {
					lifted = append(lifted, b)
				}
				return matches(b)
			})
		}
		remaining = slices.DeleteFunc(slices.Clone(blocks), func(b block) bool {
			return !slices.ContainsFunc(asked, func(a block) bool { return a.Addrs.Overlaps(b.Addrs) })
		})
		d.ledger.Blocks = blocks
		d.ledger.touchBlocks()
		d.events = []api.Event{{Author: caller(ctx), Action: api.Unblocked, Subject: blockSubject(asked), Message: request.Message}}
		return nil
	})
	if err != nil {
		return api.Lifted{}, err
	}
	changed := t.after.ledger.BlocksChanged
	st := s.awaitBlocks(ctx, changed, asked[0].Devices)
	return api.Lifted{Lifted: st.describeBlocks(lifted), Remaining: st.describeBlocks(remaining), WaitingFor: st.unaware(changed, asked[0].Devices)}, nil
}

func notBlocked(asked block, blocks []block) error {
	if i := slices.IndexFunc(blocks, func(b block) bool { return b.Addrs.Overlaps(asked.Addrs) }); i >= 0 {
		return refuse(http.StatusNotFound, "there is no block of just %s, but there is one of %s; a block is lifted whole", blockSubject([]block{asked}), blockSubject(blocks[i:i+1]))
	}
	return refuse(http.StatusNotFound, `%s is not blocked; see "sluice blocks"`, asked.Addrs)
}

// picks reports whether a scope has a device, by its own name or its template's. It may have left the policy.
func (st *state) picks(scope policy.Scope, name string) bool {
	return slices.Contains(scope, name) || scope.Includes(cmp.Or(match(st.revision, name), &policy.Device{Named: policy.Named{Name: name}}))
}

// unaware names the enrolled devices in a scope that are not known to enforce the blocks as they were at some time.
func (st *state) unaware(changed time.Time, scope policy.Scope) (names []string) {
	for name, d := range st.fleet.Devices {
		stamp, _, _ := strings.Cut(st.contacts[name].report.Blocks, ".")
		heard, _ := strconv.ParseInt(stamp, 10, 64) // Anything else is from before all changes.
		if d.Enrolled && (heard < unixNano(changed) || d.Paused) && st.picks(scope, name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// awaitBlocks returns the state once every device that is online has heard of a change, or has had its time to.
func (s *server) awaitBlocks(ctx context.Context, changed time.Time, scope policy.Scope) *state {
	ctx, cancel := context.WithTimeout(ctx, blockPatience)
	defer cancel()
	for {
		st := s.current.Load()
		expected := func(name string) bool { return st.fleet.Devices[name].Online && !st.fleet.Devices[name].Paused }
		if ctx.Err() != nil || !slices.ContainsFunc(st.unaware(changed, scope), expected) {
			return st
		}
		select {
		case <-st.superseded:
		case <-ctx.Done():
		}
	}
}

func (st *state) describeBlocks(blocks []block) (out []api.Block) {
	var waiting []string
	for i, b := range blocks {
		if i == 0 || !b.Since.Equal(blocks[i-1].Since) || !slices.Equal(b.Devices, blocks[i-1].Devices) {
			waiting = st.unaware(b.Since, b.Devices)
		}
		out = append(out, api.Block{Address: b.Addrs.String(), Devices: b.Devices, Since: b.Since, Until: b.Until, Author: b.Author, Message: b.Message, WaitingFor: waiting})
	}
	return out
}
