package resolve

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"sluice/internal/live"
)

func TestBrokenSourceKeepsTheMembers(t *testing.T) {
	good, packed := blocks(500), zipped(blocks(600))
	for name, c := range map[string]struct {
		handler http.HandlerFunc
		problem string
		held    bool
	}{
		"timeout":         {func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, "Timeout", false},
		"HTTP 500":        {respond(500, blocks(499)), "HTTP 500", false},
		"partial content": {respond(206, blocks(499)), "HTTP 206", false},
		"HTML":            {serve("\n<!DOCTYPE html><title>Just a moment</title>"), "HTML", false},
		"cut at a line":   {serve(blocks(499), "Content-Length", "99999"), "truncated", false},
		"cut in a line":   {serve(blocks(499)+"10.", "Content-Length", "99999"), "truncated", false},
		"cut at once":     {serve("", "Content-Length", "99999"), "truncated", false},
		"cut gzip":        {serve(packed[:len(packed)-4]), "truncated", false},
		"damaged gzip":    {serve(packed[:len(packed)-8] + "12345678"), "damaged", false},
		"redirect loop":   {respond(302, "", "Location", "/"), "redirects more", false},
		"too many ranges": {serve(blocks(1001)), "limit of 1000 ranges", false},
		"bomb":            {serve(zipped(strings.Repeat(strings.Repeat(" ", 999)+"\n", 1100)), "Content-Encoding", "gzip"), "limit of 1 MiB", false},
		"empty":           {serve(""), "empty", true},
		"only comments":   {serve("; merged into another list\n; EOF\n"), "empty", true},
		"collapse":        {serve(blocks(50)), "from 500 ranges to 50", true},
		"everything":      {serve(good + "0.0.0.0/0"), "100% of all IPv4", true},
	} {
		t.Run(name, func(t *testing.T) {
			p, r := publish(t, serve(good)), New(config(t))
			r.limits = smallLimits
			before := refresh(t, r, group(live.Feed, strings.Replace(p.URL, "//", "//me:secret@", 1)+"/?key=secret"))
			if p.set(c.handler); name == "timeout" {
				r.downloads.client.Timeout = 50 * time.Millisecond
			}
			g := refresh(t, r, before)
			expect(t, g, good, c.problem)
			if (g.Suspect != nil) != c.held || !g.Refreshed.Equal(before.Refreshed) || strings.Contains(g.Problem+g.Source, "secret") {
				t.Errorf("held %v, refreshed %v, source %q, problem %q", g.Suspect != nil, g.Refreshed, g.Source, g.Problem)
			}
			p.set(serve(blocks(1000)))
			r.downloads.client.Timeout = time.Minute
			expect(t, refresh(t, r, g), blocks(1000), "")
		})
	}
}

func TestOneFailedMemberHoldsTheGroup(t *testing.T) {
	a, b, r := publish(t, serve("192.0.2.1")), publish(t, serve("192.0.2.3")), New(config(t))
	g := refresh(t, r, group(live.Feed, a.URL, b.URL))
	a.set(respond(404, ""))
	expect(t, refresh(t, r, g), "192.0.2.1 192.0.2.3", a.URL+": it answered HTTP 404")
}

func TestOneDownloadServesEveryGroup(t *testing.T) {
	p, c := publish(t, serve(zipped(iptoasnSample))), config(t)
	c.ASNSource, c.Contact = p.URL+"/table.tsv.gz", "noc@example.org"
	groups := New(c).Refresh(t.Context(), []live.Group{group(live.ASN, "AS64500"), group(live.ASN, "AS645001"), group(live.ASN, "AS64500", "AS645001")})
	expect(t, groups[0], "192.0.2.0-192.0.2.200 2001:db8::/120", "")
	expect(t, groups[1], "198.51.100.0/24", "")
	expect(t, groups[2], "192.0.2.0-192.0.2.200 2001:db8::/120 198.51.100.0/24", "")
	p.expectRequests(t, 1)
	if agent := p.requests()[0].UserAgent(); agent != "sluice/1 (fleet firewall; noc@example.org)" || groups[2].Source != c.ASNSource {
		t.Errorf("User-Agent %q, source %q", agent, groups[2].Source)
	}
}

func TestRIPEstatIsAskedByAS(t *testing.T) {
	p, c := publish(t, serve(ripestatSample)), config(t)
	c.ASNSource = p.URL + "/data/announced-prefixes/data.json?min_peers_seeing=3"
	g := refresh(t, New(c), group(live.ASN, "AS64500"))
	if query := p.requests()[0].URL.RawQuery; query != "min_peers_seeing=3&resource=AS64500&sourceapp=sluice" {
		t.Errorf("the query is %s", query)
	}
	p.set(serve(`{"status":"ok","data":{"resource":"64500","prefixes":[]}}`))
	expect(t, refresh(t, New(c), g), "192.0.2.0/24 2001:db8::/32", "AS64500 is suddenly empty")
}

func TestFeedFilesAreConfined(t *testing.T) {
	c := config(t)
	parent := c.FeedDir
	c.FeedDir = filepath.Join(parent, "feeds")
	inside, outside := filepath.Join(c.FeedDir, "list"), filepath.Join(parent, "feeds-private")
	must(t, os.Mkdir(c.FeedDir, 0o700))
	for _, path := range []string{inside, outside} {
		must(t, os.WriteFile(path, []byte("192.0.2.1"), 0o600))
	}
	for link, target := range map[string]string{"alias": "list", "relative": "../feeds-private", "absolute": outside, "up": ".."} {
		must(t, os.Symlink(target, filepath.Join(c.FeedDir, link)))
	}
	for name, allowed := range map[string]bool{
		"list": true, inside: true, "alias": true,
		"../feeds-private": false, outside: false, c.FeedDir + "/../feeds-private": false, "relative": false, "absolute": false, "up/feeds-private": false,
	} {
		c.Confined = false
		expect(t, refresh(t, New(c), group(live.Feed, name)), "192.0.2.1", "")
		c.Confined = true
		if g := refresh(t, New(c), group(live.Feed, name)); allowed {
			expect(t, g, "192.0.2.1", "")
		} else {
			expect(t, g, "", "feed files")
		}
	}
}
