package resolve

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"sluice/internal/live"
)

func keep(c Config, saveErr error, groups ...live.Group) *Keeper {
	saved := map[string]live.Group{}
	for _, g := range groups {
		saved[g.Name] = g
	}
	return NewKeeper(New(c), saved, func(live.Group) error { return saveErr }, slog.New(slog.DiscardHandler))
}

func adopt(k *Keeper, groups map[string]live.Group, storeErr error) error {
	return k.Adopt(groups, func(name string) bool { return name == "retained" }, func(map[string]live.Group) error { return storeErr })
}

// apply makes one feed, named "g", the keeper's only group.
func apply(t *testing.T, k *Keeper, url string, period time.Duration) {
	t.Helper()
	groups, failed := k.Prepare(t.Context(), map[string]live.Spec{"g": {Type: live.Feed, Members: []string{url}, Refresh: period}}, false, nil)
	if must(t, adopt(k, groups, nil)); failed != nil {
		t.Fatal(failed[0].Problem)
	}
}

func run(t *testing.T, k *Keeper) {
	var running sync.WaitGroup
	running.Go(func() { k.Run(t.Context()) })
	t.Cleanup(running.Wait)
}

func await(t *testing.T, k *Keeper, name, members string) {
	t.Helper()
	deadline := time.After(time.Minute)
	for groups := k.Groups(); groups.ByName[name].Members.String() != members; groups = k.Groups() {
		select {
		case <-groups.Superseded:
		case <-deadline:
			t.Fatalf("group is %+v, want %s", groups.ByName[name], members)
		}
	}
}

func TestPrepareAndAdopt(t *testing.T) {
	p, full := publish(t, serve("192.0.2.1")), errors.New("disk full")
	k := keep(config(t), nil, group(live.Feed, "retained"), group(live.Feed, "dropped"))
	specs, before := map[string]live.Spec{"g": group(live.Feed, p.URL).Spec}, k.Groups()
	groups, _ := k.Prepare(t.Context(), specs, false, nil)
	if err := adopt(k, groups, full); !errors.Is(err, full) || k.Groups() != before {
		t.Fatalf("groups changed without being stored: %v", err)
	}
	must(t, adopt(k, groups, nil))
	if now := k.Groups(); len(now.ByName) != 2 || now.ByName["retained"].Name == "" || len(now.Members()) != 1 {
		t.Errorf("groups are %v", now.ByName)
	}

	// A known group is not fetched again, and what was prepared does not undo a later refresh.
	groups, _ = k.Prepare(t.Context(), specs, false, nil)
	p.expectRequests(t, 1)
	p.set(serve("192.0.2.3"))
	must(t, k.Refresh(t.Context(), "g"))
	must(t, adopt(k, groups, nil))
	expect(t, k.Groups().ByName["g"], "192.0.2.3", "")

	// Only a group with nothing to fall back on fails.
	p.set(serve(""))
	specs["new"] = specs["g"]
	groups, failed := k.Prepare(t.Context(), specs, true, nil)
	if expect(t, groups["g"], "192.0.2.3", "empty"); len(failed) != 1 || failed[0].Name != "new" {
		t.Errorf("failed: %v", failed)
	}
	groups, failed = k.Prepare(t.Context(), specs, false, []string{"g", "new"})
	if expect(t, groups["g"], "", ""); failed != nil {
		t.Errorf("failed although accepted: %v", failed)
	}
}

func TestVersionsFollowChanges(t *testing.T) {
	p, k := publish(t, serve(blocks(1))), keep(config(t), nil)
	apply(t, k, p.URL, 0)
	for i := range 14 {
		p.set(serve(blocks(1 + i/2)))
		must(t, k.Refresh(t.Context(), "g"))
	}
	versions := k.Groups().Versions("g")
	for i, v := range versions {
		if len(versions) != 1+keptVersions || v.Members.Len() != 7-i || v.Checksum != v.Members.Checksum() {
			t.Errorf("version %d of %d is %v", i, len(versions), v)
		}
	}
}

func TestChangeThatCannotBeSavedIsNotPublished(t *testing.T) {
	full := errors.New("disk full")
	p, k := publish(t, serve("192.0.2.1")), keep(config(t), full)
	apply(t, k, p.URL, 0)
	p.set(serve("192.0.2.3"))
	if err := k.Refresh(t.Context(), "g"); !errors.Is(err, full) {
		t.Errorf("got %v", err)
	}
	expect(t, k.Groups().ByName["g"], "192.0.2.1", "could not be stored: disk full")
}

func TestRefreshUnderWayUndoesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile        func(t *testing.T, k *Keeper, cancel func())
		members, problem string
	}{
		"accept": {func(t *testing.T, k *Keeper, _ func()) {
			if must(t, k.Accept("g")); !errors.Is(k.Accept("g"), ErrNothingHeld) {
				t.Error("accepted twice")
			}
		}, blocks(50), ""},
		"edit":      {func(t *testing.T, k *Keeper, _ func()) { apply(t, k, publish(t, serve("::1")).URL, 0) }, "::1", ""},
		"removal":   {func(t *testing.T, k *Keeper, _ func()) { must(t, adopt(k, nil, nil)) }, "", ""},
		"interrupt": {func(_ *testing.T, _ *Keeper, cancel func()) { cancel() }, blocks(500), "shrank"},
	} {
		t.Run(name, func(t *testing.T) {
			p, k := publish(t, serve(blocks(500))), keep(config(t), nil)
			apply(t, k, p.URL, 0)
			p.set(serve(blocks(50)))
			must(t, k.Refresh(t.Context(), "g"))

			handler, arrived, gate := gated("<html>")
			p.set(handler)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			done := make(chan error, 1)
			go func() { done <- k.Refresh(ctx, "g") }()
			<-arrived
			c.meanwhile(t, k, cancel)
			close(gate)
			if err := <-done; !errors.Is(err, ctx.Err()) {
				t.Errorf("got %v", err)
			}
			expect(t, k.Groups().ByName["g"], c.members, c.problem)
		})
	}
}

func TestSlowSourceDelaysNoOther(t *testing.T) {
	handler, arrived, gate := gated("192.0.2.9")
	slow, quick := publish(t, handler), publish(t, serve("192.0.2.1"))
	g := group(live.Feed, quick.URL)
	g.Spec.Refresh = 10 * time.Millisecond
	k := keep(config(t), nil, group(live.Feed, slow.URL), g)
	run(t, k)
	<-arrived
	await(t, k, quick.URL, "192.0.2.1")
	quick.set(serve("192.0.2.3"))
	await(t, k, quick.URL, "192.0.2.3")
	close(gate)
	await(t, k, slow.URL, "192.0.2.9")
	slow.expectRequests(t, 1)
}

func TestRunSharesOneDownload(t *testing.T) {
	p, c := publish(t, serve("192.0.2.0/24 1\n198.51.100.0/24 2\n")), config(t)
	c.ASNSource = p.URL
	k := keep(c, nil, group(live.ASN, "AS1"), group(live.ASN, "AS2"))
	run(t, k)
	await(t, k, "AS1", "192.0.2.0/24")
	await(t, k, "AS2", "198.51.100.0/24")
	p.expectRequests(t, 1)
}

func TestShorterPeriodTakesEffectAtOnce(t *testing.T) {
	p, k := publish(t, serve("192.0.2.1")), keep(config(t), nil)
	run(t, k)
	apply(t, k, p.URL, time.Hour)
	p.set(serve("192.0.2.3"))
	apply(t, k, p.URL, 10*time.Millisecond)
	await(t, k, "g", "192.0.2.3")
}

func TestUnusedDownloadsAreDeletedOnceTheirPublisherMayBeAskedAgain(t *testing.T) {
	c := config(t)
	p, k := publish(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, blocks(3)) }), keep(c, nil)
	k.resolver.downloads.limit = func(string) time.Duration { return time.Hour }
	apply(t, k, p.URL+"/limited", 0)
	k.resolver.downloads.limit = publisherLimit
	apply(t, k, p.URL+"/unused", 0)
	apply(t, k, p.URL+"/used", 0)
	must(t, os.WriteFile(filepath.Join(c.CacheDir, "not ours"), nil, 0o600))
	run(t, k)
	exists := func(name string) bool {
		u, _ := url.Parse(p.URL + "/" + name)
		files, _ := filepath.Glob(k.resolver.downloads.path(u) + "*")
		return files != nil
	}
	for deadline := time.Now().Add(time.Minute); exists("unused"); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the unused download stays")
		}
	}
	k.resolver.sweep(t.Context(), k.Groups().ByName)
	if left, _ := os.ReadDir(c.CacheDir); !exists("used") || !exists("limited") || len(left) != 5 {
		t.Errorf("what is left is %v", left)
	}
}

func TestGroupOfDevicesNeedsAServer(t *testing.T) {
	_, failed := keep(config(t), nil).Prepare(t.Context(), map[string]live.Spec{"web": {Type: live.Devices, Members: []string{"role=web"}}}, false, nil)
	if len(failed) != 1 || !strings.Contains(failed[0].Problem, "only a server") {
		t.Errorf("got %+v", failed)
	}
}
