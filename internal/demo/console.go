package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"strings"
	"time"

	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/pki"
)

// watchlist is the rest of the policy of a fleet that is kept.
const watchlist = `---
groups:
  scanners: {type: feed, members: scanners.txt}
  operators: {type: static, members: [10.1.0.8/29]}
rules:
  - {action: drop, source: "net:+scanners", dest: all, priority: -1, comment: known scanners}
  - {action: accept, source: staff, dest: net, service: [http, https, dns], comment: staff may browse}
  - {action: accept, source: "staff:+operators", dest: net, service: ssh, comment: operators look after outside machines}
tests:
  - {source: guest, dest: staff, expect: deny}
`

// furnish gives each of the console's views something to show: a feed that has grown and is now
// held back, a block, and a staged rollout that can be rolled back.
func (s *stage) furnish(ctx context.Context) (err error) {
	run := func(args ...string) {
		if err == nil {
			_, err = s.Run(ctx, args...)
		}
	}
	list := func(addresses int) {
		var text strings.Builder
		for i := range addresses {
			fmt.Fprintf(&text, "192.0.2.%d\n", 2*i)
		}
		err = errors.Join(err, s.Write("server/feeds/scanners.txt", text.String()))
	}
	apply := func(policy, message string) {
		err = errors.Join(err, s.Write("policy.yaml", policy))
		run("apply", "policy.yaml", "--yes", "--wait", "--message", message)
	}

	text, err := os.ReadFile(s.Path("policy.yaml"))
	err = errors.Join(err, os.MkdirAll(s.Path("server", "feeds"), 0o700))
	policy := string(text) + watchlist
	list(40)
	apply(strings.Replace(policy, "[10.1.0.0/24]", "[10.1.0.0/24, 10.1.2.0/24]", 1), "Drop known scanners, and add the meeting rooms")
	for _, size := range []int{64, 58, 96} {
		list(size)
		run("groups", "refresh", "scanners")
	}
	apply(strings.Replace(policy, "10.1.1.0/24]", "10.1.1.0/24, 10.1.2.0/24]", 1), "The meeting rooms are for guests")
	run("block", "203.0.113.10", "--for", "24h", "--message", "guesses passwords")
	list(12)
	_, _ = s.Run(ctx, "groups", "refresh", "scanners") // It is refused as suspect, which is the point.
	return err
}

// trafficTime is how long a kept fleet's machines go on trying connections.
const trafficTime = 2 * time.Hour

// bustle tries one connection a second, permitted or not, so that there are hits and denials to see.
func (s *stage) bustle(ctx context.Context) {
	tries := []struct {
		on       *lab.Node
		from, to string
	}{
		{s.office, laptop, "10.4.0.10:80"}, {s.office, laptop, "10.4.0.10:5432"}, {s.internet, "198.51.100.2", "198.51.100.1:23"},
		{s.office, laptop, "203.0.113.200:443"}, {s.internet, "203.0.113.10", "198.51.100.1:22"}, {s.office, laptop, gitAddress + ":3000"},
		{s.servers, "10.4.0.10", laptop + ":445"}, {s.office, laptop, "10.4.0.10:8080"}, {s.office, laptop, "10.4.0.10:22"},
	}
	ctx, cancel := context.WithTimeout(ctx, trafficTime)
	defer cancel()
	for i := 0; ctx.Err() == nil; i++ {
		try := tries[i%len(tries)]
		_, _ = try.on.Probe(try.from, try.to) // Either outcome is worth seeing.
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}

// serveConsole passes plain HTTP from the machine's loopback on to the server, whose certificate no
// browser knows. It adds no credential: whoever connects has to sign in like anyone else.
func (s *stage) serveConsole(door net.Listener, ca string) (stop func() error, err error) {
	config, err := pki.ClientConfig(ca)
	if err != nil {
		return nil, err
	}
	// Not every browser keeps a Secure cookie from loopback, and all share cookies among its ports.
	_, port, _ := net.SplitHostPort(door.Addr().String())
	plainCookie := "sluice-demo-" + port
	proxy := &httputil.ReverseProxy{
		ErrorLog: log.New(io.Discard, "", 0),
		Transport: &http.Transport{TLSClientConfig: config, ForceAttemptHTTP2: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return s.Control.Dial(ctx, "", serverAddress)
		}},
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "https", serverAddress
			r.Out.Header.Del("Cookie")
			if cookie, err := r.In.Cookie(plainCookie); err == nil {
				r.Out.AddCookie(&http.Cookie{Name: api.SessionCookie, Value: cookie.Value})
			}
		},
		ModifyResponse: func(r *http.Response) error {
			for _, cookie := range r.Cookies() {
				cookie.Name, cookie.Secure = plainCookie, false
				r.Header.Set("Set-Cookie", cookie.String())
			}
			return nil
		},
	}
	web := &http.Server{Handler: proxy, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = web.Serve(door) }() // It ends when it is closed.
	return web.Close, nil
}
