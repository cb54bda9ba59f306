// Package resolve fetches the members of live groups from DNS, ASN tables and feeds, and keeps them fresh.
package resolve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"sluice/internal/addrset"
	"sluice/internal/live"
)

// RIPEstat is the default source for ASN groups.
const RIPEstat = "https://stat.ripe.net/data/announced-prefixes/data.json"

// Config says where members come from.
type Config struct {
	// ASNSource is a URL or a file: a table, or an announced-prefixes service such as RIPEstat's.
	ASNSource string
	// Resolvers is nil for the system's.
	Resolvers live.Resolvers
	// FeedDir is where a feed's file is looked for. Confined keeps feeds from naming files outside it.
	FeedDir  string
	Confined bool
	// CacheDir keeps downloads.
	CacheDir string
	// Fleet says that the caller fills in the groups of devices. Without it they cannot be resolved.
	Fleet bool
	// Contact tells publishers whom to write to.
	Contact string
}

// Resolver fetches members. It is safe for concurrent use.
type Resolver struct {
	Config
	downloads *downloader
	limits    limits
}

// New returns a resolver.
func New(c Config) *Resolver {
	agent := "sluice/1 (fleet firewall)"
	if c.Contact != "" {
		agent = "sluice/1 (fleet firewall; " + c.Contact + ")"
	}
	c.ASNSource = cmp.Or(c.ASNSource, RIPEstat)
	return &Resolver{c, newDownloader(c.CacheDir, agent), sourceLimits}
}

// location returns the URL or file that has a member's addresses.
func (r *Resolver) location(kind live.Type, member string) string {
	if kind == live.Feed {
		return member
	}
	u, err := url.Parse(r.ASNSource)
	if err != nil || u.Host == "" || !strings.Contains(u.Path, "announced-prefixes") {
		return r.ASNSource
	}
	query := u.Query()
	query.Set("resource", member)
	query.Set("sourceapp", "sluice")
	u.RawQuery = query.Encode()
	return u.String()
}

// share reports whether one download serves both groups.
func (r *Resolver) share(a, b live.Spec) bool {
	return a.Type == b.Type && a.Type != live.DNS && slices.ContainsFunc(a.Members, func(x string) bool {
		return slices.ContainsFunc(b.Members, func(y string) bool { return r.location(a.Type, x) == r.location(b.Type, y) })
	})
}

// source is one URL or file, and the members that are read from it in one pass.
type source struct {
	kind     live.Type
	location string
	takers   []*taker

	err       error
	notBefore time.Time
	published int64
}

// taker collects one member of one group.
type taker struct {
	spec           live.Spec
	asn            uint32
	kept, excepted []addrset.Range
	err            error
}

// Refresh returns the groups as they are after asking their sources. Each source is read once.
func (r *Resolver) Refresh(ctx context.Context, groups []live.Group) []live.Group {
	sources := map[[2]string]*source{}
	sourceOf := func(kind live.Type, member string) *source {
		key := [2]string{string(kind), r.location(kind, member)}
		if sources[key] == nil {
			sources[key] = &source{kind: kind, location: key[1]}
		}
		return sources[key]
	}
	groups = slices.Clone(groups)
	takers := make([][]*taker, len(groups))

	var work errgroup.Group
	work.SetLimit(4)
	for i, g := range groups {
		if g.Spec.Type == live.Devices {
			groups[i] = g.Fail("it is a group of devices, and only a server knows their addresses", time.Now())
			continue
		}
		if g.Spec.Type == live.DNS {
			work.Go(func() error {
				groups[i] = r.refreshNames(ctx, g)
				return nil
			})
			continue
		}
		for _, member := range g.Spec.Members {
			asn, _ := strconv.ParseUint(strings.TrimPrefix(member, "AS"), 10, 32) // Zero for a feed.
			t, s := &taker{spec: g.Spec, asn: uint32(asn)}, sourceOf(g.Spec.Type, member)
			takers[i], s.takers = append(takers[i], t), append(s.takers, t)
		}
	}
	for s := range maps.Values(sources) {
		work.Go(func() error {
			r.read(ctx, s)
			return nil
		})
	}
	_ = work.Wait() // Failures are kept with their groups.

	for i := range groups {
		if takers[i] != nil {
			groups[i] = r.conclude(groups[i], takers[i], sourceOf)
		}
	}
	return groups
}

func (r *Resolver) conclude(g live.Group, takers []*taker, sourceOf func(live.Type, string) *source) live.Group {
	lists := map[string]live.List{}
	var failure error
	var notBefore time.Time
	var names []string
	for i, member := range g.Spec.Members {
		s, t := sourceOf(g.Spec.Type, member), takers[i]
		names = append(names, live.Redact(s.location))
		if s.notBefore.After(notBefore) {
			notBefore = s.notBefore
		}
		if err := cmp.Or(s.err, t.err); err != nil {
			failure = fmt.Errorf("%s: %w", live.Redact(s.location), err)
			continue
		}
		lists[member] = live.List{Addrs: addrset.New(t.kept...).Minus(addrset.New(t.excepted...)), Published: s.published}
	}
	if g.Source = strings.Join(slices.Compact(names), ", "); failure != nil {
		g = g.Fail(failure.Error(), time.Now())
	} else {
		g = g.WithLists(lists, time.Now())
	}
	if notBefore.After(g.Next) {
		g.Next = notBefore
	}
	return g
}

func (r *Resolver) read(ctx context.Context, s *source) {
	byASN := map[uint32][]*taker{}
	p := &parser{limits: r.limits, emit: func(e entry) {
		takers := s.takers
		if s.kind == live.ASN {
			takers = byASN[e.asn]
		}
		for _, t := range takers {
			t.take(e)
		}
	}}
	if s.kind == live.ASN {
		for _, t := range s.takers {
			byASN[t.asn] = append(byASN[t.asn], t)
		}
		p.wants = func(asn uint32) bool { return byASN[asn] != nil }
	}

	switch u, err := url.Parse(s.location); {
	case err == nil && (u.Scheme == "http" || u.Scheme == "https"):
		s.notBefore, s.err = r.downloads.fetch(ctx, u, p.parse)
	case s.kind == live.ASN:
		s.err = readFile(strings.TrimPrefix(s.location, "file://"), p.parse)
	default:
		s.err = r.readFeedFile(s.location, p.parse)
	}
	s.published = p.published
}

func (r *Resolver) readFeedFile(name string, read func(io.Reader) error) error {
	if !filepath.IsAbs(name) {
		name = filepath.Join(r.FeedDir, name)
	}
	if !r.Confined {
		return readFile(name, read)
	}
	inside, err := filepath.Rel(r.FeedDir, name)
	if err != nil || !filepath.IsLocal(inside) {
		return fmt.Errorf("the server reads feed files only from %s; put the file there, or change serve --feed-dir", r.FeedDir)
	}
	f, err := os.OpenInRoot(r.FeedDir, inside) // This also refuses links that lead outside.
	if err != nil {
		return fmt.Errorf("%w (the server looks for feed files in %s)", err, r.FeedDir)
	}
	return errors.Join(read(f), f.Close())
}

func (t *taker) take(e entry) {
	if t.spec.Filter == nil || t.matches(t.spec.Filter, e) {
		t.kept = append(t.kept, e.Range)
	}
	if t.spec.Except != nil && t.matches(t.spec.Except, e) {
		t.excepted = append(t.excepted, e.Range)
	}
}

func (t *taker) matches(filter live.Filter, e entry) bool {
	matches := true
	for attribute, wanted := range filter {
		value, has := e.attributes[attribute]
		if attribute == "family" {
			value, has = map[bool]string{true: "ipv4", false: "ipv6"}[e.From().Is4()], true
		}
		if !has && t.err == nil {
			t.err = fmt.Errorf("its entries have no %s to filter by", attribute)
		}
		matches = matches && slices.ContainsFunc(wanted, func(w string) bool { return strings.EqualFold(w, value) })
	}
	return matches
}

func (r *Resolver) refreshNames(ctx context.Context, g live.Group) live.Group {
	servers, err := resolvers(r.Resolvers)
	if err != nil {
		return g.Fail(err.Error(), time.Now())
	}
	answers := map[string]live.Answer{}
	var mu sync.Mutex
	var work errgroup.Group
	work.SetLimit(16)
	for _, name := range g.Spec.Members {
		work.Go(func() error {
			answer, server := lookUp(ctx, servers, name)
			mu.Lock()
			defer mu.Unlock()
			answers[name], g.Source = answer, "resolver "+server
			return nil
		})
	}
	_ = work.Wait() // Failures are kept in the answers.
	return g.WithAnswers(answers, time.Now())
}
