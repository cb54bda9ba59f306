package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/live"
	"sluice/internal/program"
	"sluice/internal/resolve"
	"sluice/internal/rollout"
	"sluice/internal/store"
)

// source is the server's end of a feed.
type source[Message any] struct {
	// next returns a message or, if there is none now, up to two channels of which one is closed when there may be.
	next func() (m *Message, changed [2]<-chan struct{}, err error)
	// close, if set, is called when the feed ends, or could not be opened.
	close func()
}

// errSuperseded ends a feed whose agent has opened another, or has been replaced or retired.
var errSuperseded = errors.New("superseded")

// The limits on what a report can make the server keep, and work with at every change.
const (
	maxReportText     = 4096
	maxReportedRanges = 4096
)

func (d *draft) hear(name string, report api.Report) {
	if report.Addresses.Len() > maxReportedRanges {
		// Holds allow for addresses that are unknown, but not for a list that is cut short.
		report.Addresses = addrset.Set{}
		report.Warning = fmt.Sprintf("it reports more than %d ranges of addresses, so none of them count; %s", maxReportedRanges, report.Warning)
	}
	report.Error, report.Warning, report.Drift.What = clip(report.Error, maxReportText), clip(report.Warning, maxReportText), clip(report.Drift.What, maxReportText)
	c := d.contacts[name]
	c.seen, c.report = time.Now().UTC(), report
	d.contacts[name] = c
	d.fleet.Locate(name, report.Addresses)
	d.fleet.Pause(name, report.Pause != nil)
}

// stands reports whether an agent's device has been neither replaced nor retired since its credential was checked.
func stands(agent store.Credential, fleet *rollout.Fleet, contacts map[string]contact) bool {
	return fleet.Devices[agent.Name].Enrolled && cmp.Or(contacts[agent.Name].credential, agent.Hash) == agent.Hash
}

// submitFor is submit for an agent whose credential still stands.
func (s *server) submitFor(ctx context.Context, apply func(*draft)) error {
	return s.submit(ctx, ifStanding(credential(ctx), apply))
}

func ifStanding(agent store.Credential, apply func(*draft)) func(*draft) {
	return func(d *draft) {
		if stands(agent, d.fleet, d.contacts) {
			apply(d)
		}
	}
}

// report takes a confirmation or a failure.
func (s *server) report(ctx context.Context, report api.Report) (api.Nothing, error) {
	name := caller(ctx)
	apply := ifStanding(credential(ctx), func(d *draft) {
		d.hear(name, report)
		d.fleet.Confirm(name, report.Serial, report.Program)
		// Across a restore, an agent can finish taking a program whose serial has since been used again.
		device := d.fleet.Devices[name]
		if latest, ok := device.Latest(); ok && device.Online && report.Serial >= latest.Serial && report.Serial != device.Confirmed {
			d.fleet.Connect(name, report.Serial, report.Program)
			d.advance = true
		}
	})
	// Thousands of waiting requests would take a tenth of the server's memory. If the term ends before
	// the report is stored, the agent connects again, and repeats it then.
	if s.storming() {
		return api.Nothing{}, s.enqueue(ctx, event{apply: apply, from: name})
	}
	return api.Nothing{}, s.submit(ctx, apply)
}

// programFeed keeps a device online, and sends it each program that it is handed. If several were
// handed while one was being sent, only the last follows.
func (s *server) programFeed(ctx context.Context, hello api.Report) (feed source[api.Handout], err error) {
	name, session, sent := caller(ctx), s.sessions.Add(1), hello.Serial
	feed.close = func() {
		// The request is over by now, but the fleet has to hear of that, unless the server is stopping.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer cancel()
		_ = s.submit(ctx, func(d *draft) { // At worst the device is handed programs that it does not fetch.
			if c := d.contacts[name]; c.session == session {
				c.seen = time.Now().UTC()
				d.contacts[name] = c
				d.fleet.Disconnect(name)
			}
		})
	}
	feed.next = func() (m *api.Handout, changed [2]<-chan struct{}, err error) {
		changed[0] = s.bells.next(name)
		st := s.current.Load()
		if st.contacts[name].session != session {
			return nil, changed, errSuperseded
		}
		if h, ok := st.fleet.Devices[name].Latest(); ok && h.Serial > sent {
			sent, m = h.Serial, &api.Handout{Serial: h.Serial, Revision: h.Revision, Generation: h.Generation, Program: s.encoded.of(h.Program)}
		}
		return m, changed, nil
	}
	return feed, s.submitFor(ctx, func(d *draft) {
		d.contacts[name], d.advance = contact{session: session, credential: credential(ctx).Hash}, true
		d.hear(name, hello)
		d.fleet.Connect(name, hello.Serial, hello.Program)
	})
}

// encodings spares the devices that share a program having it encoded for each of them.
type encodings struct {
	mu     sync.Mutex
	recent map[string]func() []byte
}

const keptEncodings = 16

func (e *encodings) of(p *program.Program) []byte {
	e.mu.Lock()
	encode := e.recent[p.Hash()]
	if encode == nil {
		if encode = sync.OnceValue(p.Encode); e.recent == nil || len(e.recent) == keptEncodings {
			e.recent = map[string]func() []byte{}
		}
		e.recent[p.Hash()] = encode
	}
	e.mu.Unlock()
	return encode()
}

// setFeed sends a device the changes to the live groups that its programs name. Whatever changed
// while it was sending goes out as one message.
func (s *server) setFeed(ctx context.Context, holdings api.Holdings) (feed source[api.SetUpdates], err error) {
	name, session := caller(ctx), s.current.Load().contacts[caller(ctx)].session
	sets, blocks := setFeed{sent: map[string]sentSet{}}, blockFeed{server: s.serverAddrs()}
	for group, checksum := range holdings.Checksums {
		sets.sent[group] = sentSet{Version: resolve.Version{Checksum: checksum}}
	}
	if held := holdings.Blocks; slices.Contains(s.current.Load().ledger.Unheard, name) {
		err = s.submitFor(ctx, func(d *draft) { d.takeBack(name, held) })
	}
	feed.next = func() (m *api.SetUpdates, changed [2]<-chan struct{}, err error) {
		changed[0] = s.bells.next(name)
		st, groups := s.current.Load(), s.groups.Groups()
		if st.contacts[name].session != session || !stands(credential(ctx), st.fleet, st.contacts) {
			return nil, changed, errSuperseded
		}
		// Blocks go first and alone, so that they do not wait for a large group.
		if update := blocks.update(st, name); update != nil {
			m = &api.SetUpdates{Blocks: update}
		} else if updates := sets.updates(st, name, groups); updates != nil {
			m = &api.SetUpdates{Groups: updates}
		} else if sets.needed != nil {
			changed[1] = groups.Superseded
		}
		return m, changed, nil
	}
	return feed, err
}

type setFeed struct {
	sent map[string]sentSet
	// needed are the groups that the programs in handed name.
	handed []rollout.Handout
	needed []string
}

type sentSet struct {
	resolve.Version
	local *api.Lookup
	// known is false while only the agent's word for its checksum is there.
	known bool
}

func (f *setFeed) updates(st *state, device string, groups *resolve.Groups) (updates []api.SetUpdate) {
	handed := st.fleet.Devices[device].Handed
	if len(handed) == 0 {
		return nil // The device runs something unknown, and keeps what it has for that.
	}
	if !slices.Equal(handed, f.handed) {
		f.handed, f.needed = handed, nil
		for _, h := range handed {
			f.needed = append(f.needed, h.Program.LiveGroups()...)
		}
		f.needed = slices.Compact(slices.Sorted(slices.Values(f.needed)))
	}
	for _, name := range slices.Sorted(maps.Keys(f.sent)) {
		if _, needed := slices.BinarySearch(f.needed, name); !needed {
			updates = append(updates, api.SetUpdate{Name: name, Drop: true})
			delete(f.sent, name)
		}
	}
	for _, name := range f.needed {
		versions := groups.Versions(name)
		if len(versions) == 0 {
			continue
		}
		// Members from a backup may be older than the device's own, which stand until the source has answered again.
		if was, held := f.sent[name]; held && !was.known && was.Checksum != "" && groups.ByName[name].Refreshed.Before(st.ledger.Restored) {
			continue
		}
		now := sentSet{Version: versions[0], known: true}
		if d, spec := match(st.revision, device), groups.ByName[name].Spec; d != nil && d.Resolvers != nil && spec.Type == live.DNS {
			now.local = &api.Lookup{Resolvers: d.Resolvers, Spec: spec}
		}
		if was := f.sent[name]; !was.known || was.Checksum != now.Checksum || !reflect.DeepEqual(was.local, now.local) {
			updates, f.sent[name] = append(updates, update(name, was, now, versions)), now
		}
	}
	return updates
}

// update is a delta if the agent's members are known and that is shorter, and otherwise a snapshot.
func update(name string, was, now sentSet, versions []resolve.Version) api.SetUpdate {
	u := api.SetUpdate{Name: name, Added: now.Members, Checksum: now.Checksum, Local: now.local}
	if i := slices.IndexFunc(versions, func(v resolve.Version) bool { return v.Checksum == was.Checksum }); i >= 0 {
		was.Version, was.known = versions[i], true
	}
	if removed, added := was.Members.Diff(now.Members); was.known && removed.Len()+added.Len() <= now.Members.Len() {
		u.Base, u.Removed, u.Added = was.Checksum, removed, added
	}
	return u
}
