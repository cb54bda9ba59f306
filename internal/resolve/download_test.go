package resolve

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/live"
)

// This calls only the checks, and makes no connection.
func TestLinkLocalAndMetadataAddressesAreRefused(t *testing.T) {
	for text, refused := range map[string]bool{
		"169.254.169.254": true, "169.254.0.0": true, "::ffff:169.254.169.254": true, "fe80::1": true, "fe80::1%eth0": true,
		"febf::1": true, "fd00:ec2::254": true, "100.100.100.200": true,
		"169.253.255.255": false, "169.255.0.0": false, "10.0.0.1": false, "127.0.0.1": false, "2001:db8::1": false,
	} {
		byAddress, byDial := checkAddress(netip.MustParseAddr(text)), checkDial("tcp", net.JoinHostPort(text, "80"), nil)
		if (byAddress != nil) != refused || (byDial != nil) != refused {
			t.Errorf("%s: got %v and %v", text, byAddress, byDial)
		}
	}
	if checkDial("tcp", "no address", nil) == nil {
		t.Error("an address that cannot be read was let through")
	}
}

// Loopback stands in for the forbidden addresses, so that a broken check reaches only the test's own server.
func TestDownloadsGoThroughTheAddressCheck(t *testing.T) {
	defer func(was addrset.Set) { forbidden = was }(forbidden)
	forbidden = addrset.MustParse("127.0.0.0/8", "::1")
	p := publish(t, serve("192.0.2.1"))
	expect(t, refresh(t, New(config(t)), group(live.Feed, p.URL)), "", "never fetches from")
	p.expectRequests(t, 0)
}

func TestConditionalRequests(t *testing.T) {
	const date = "Tue, 01 Jan 2030 00:00:00 GMT"
	p, c := publish(t, serve("192.0.2.1", "ETag", `"one"`, "Last-Modified", date)), config(t)
	validators := func(i int) string {
		h := p.requests()[i].Header
		return h.Get("If-None-Match") + h.Get("If-Modified-Since")
	}
	g := group(live.Feed, p.URL)
	refresh(t, New(c), g)
	p.set(serve("<html>", "ETag", `"bad"`))
	expect(t, refresh(t, New(c), g), "", "HTML")
	p.set(respond(304, ""))
	expect(t, refresh(t, New(c), g), "192.0.2.1", "")
	if validators(0) != "" || validators(2) != `"one"`+date {
		t.Errorf("sent %q, then %q", validators(0), validators(2))
	}

	records, _ := filepath.Glob(filepath.Join(c.CacheDir, "*.json"))
	must(t, os.Remove(strings.TrimSuffix(records[0], ".json")))
	if refresh(t, New(c), g); validators(3) != "" {
		t.Errorf("sent %q with no copy to fall back on", validators(3))
	}
}

// restart returns a new resolver on the same cache, to which every publisher allows one download an hour.
func restart(c Config) *Resolver {
	r := New(c)
	r.downloads.limit = func(string) time.Duration { return time.Hour }
	return r
}

func TestPublisherLimitHoldsAcrossRestarts(t *testing.T) {
	for _, c := range []struct {
		status           int
		members, problem string
	}{{200, "192.0.2.1", ""}, {500, "", "HTTP 500"}} {
		p, cfg, start := publish(t, respond(c.status, "192.0.2.1")), config(t), time.Now()
		for range 3 {
			g := group(live.Feed, p.URL)
			g.Spec.Refresh = time.Second
			g = refresh(t, restart(cfg), g)
			if expect(t, g, c.members, c.problem); g.Next.Before(start.Add(time.Hour)) {
				t.Errorf("the next try is at %v", g.Next)
			}
		}
		p.expectRequests(t, 1)
	}
}

func TestTryThatReachedNobodyDoesNotCount(t *testing.T) {
	p, c := publish(t, serve("192.0.2.1")), config(t)
	offline := restart(c)
	offline.downloads.client.Transport = &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("network is unreachable")
	}}
	g := refresh(t, offline, group(live.Feed, p.URL))
	expect(t, g, "", "unreachable")
	expect(t, refresh(t, restart(c), g), "192.0.2.1", "")
}

func TestRetryAfterHoldsAcrossRestarts(t *testing.T) {
	for header, requests := range map[string]int{"3600": 1, "999999999": 1, time.Now().Add(time.Hour).UTC().Format(http.TimeFormat): 1, "soon": 2} {
		p, c := publish(t, respond(429, "", "Retry-After", header)), config(t)
		g := refresh(t, New(c), refresh(t, New(c), group(live.Feed, p.URL)))
		if expect(t, g, "", "HTTP 429"); time.Until(g.Next) > maxWait {
			t.Errorf("%s: the next try is at %v", header, g.Next)
		}
		p.expectRequests(t, requests)
	}
}

func TestPublisherLimits(t *testing.T) {
	for host, want := range map[string]time.Duration{
		"www.spamhaus.org": time.Hour, "BGP.tools.": 2 * time.Hour, "iptoasn.com": time.Hour, "stat.ripe.net": 5 * time.Minute,
		"notbgp.tools": 0, "bgp.tools.example": 0,
	} {
		if got := publisherLimit(host); got != want {
			t.Errorf("%s: %v, want %v", host, got, want)
		}
	}
}

func TestRequestsAtOnceAreBoundedAcrossRefreshes(t *testing.T) {
	handler, arrived, gate := gated("192.0.2.1")
	p, r := publish(t, handler), restart(config(t))
	var running sync.WaitGroup
	defer running.Wait()
	for i := range maxAtOnce {
		running.Go(func() { expect(t, refresh(t, r, group(live.Feed, fmt.Sprint(p.URL, "/", i))), "192.0.2.1", "") })
		<-arrived
	}
	defer close(gate)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	expect(t, r.Refresh(ctx, []live.Group{group(live.Feed, p.URL)})[0], "", "deadline")
	p.expectRequests(t, maxAtOnce)
}

func TestRedirects(t *testing.T) {
	plain := publish(t, serve("192.0.2.9"))
	mux := http.NewServeMux()
	mux.Handle("/ips", respond(301, "", "Location", "/ips/"))
	mux.Handle("/plain", respond(301, "", "Location", plain.URL))
	mux.HandleFunc("/ips/", func(w http.ResponseWriter, r *http.Request) {
		if r.Referer() != "" {
			t.Errorf("the redirect passed on %s", r.Referer())
		}
		serve("192.0.2.1")(w, r)
	})
	secure, r := httptest.NewTLSServer(mux), New(config(t))
	defer secure.Close()
	expect(t, refresh(t, r, group(live.Feed, secure.URL+"/ips")), "", "certificate")
	r.downloads.client.Transport = secure.Client().Transport
	expect(t, refresh(t, r, group(live.Feed, secure.URL+"/ips?key=secret")), "192.0.2.1", "")
	expect(t, refresh(t, r, group(live.Feed, secure.URL+"/plain")), "", "from HTTPS to plain HTTP")
	plain.expectRequests(t, 0)
}
