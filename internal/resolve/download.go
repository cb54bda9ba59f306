package resolve

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/disk"
)

// publisherLimits is the least time that each publisher asks for between two downloads of one file.
var publisherLimits = map[string]time.Duration{
	"spamhaus.org":  time.Hour,
	"iptoasn.com":   time.Hour,
	"bgp.tools":     2 * time.Hour,
	"stat.ripe.net": 5 * time.Minute,
}

const (
	// maxAtOnce bounds the requests under way to a publisher that sets limits. RIPEstat allows 8 from one address.
	maxAtOnce = 4
	// maxWait is the longest that a publisher is believed when it asks to be left alone.
	maxWait = 24 * time.Hour
)

func publisherLimit(host string) time.Duration {
	for domain, limit := range publisherLimits {
		if strings.HasSuffix("."+strings.TrimSuffix(strings.ToLower(host), "."), "."+domain) {
			return limit
		}
	}
	return 0
}

// forbidden is where clouds keep their metadata services, which hand out credentials to whoever asks.
var forbidden = addrset.MustParse("169.254.0.0/16", "fe80::/10", "fd00:ec2::254", "100.100.100.200")

func checkAddress(addr netip.Addr) error {
	if forbidden.Contains(addr.WithZone("").Unmap()) {
		return fmt.Errorf("%s is a link-local or metadata address, which Sluice never fetches from", addr)
	}
	return nil
}

// checkDial runs on the address that is really dialled, so no name and no redirect gets round it.
func checkDial(_, address string, _ syscall.RawConn) error {
	addr, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	return checkAddress(addr.Addr())
}

// checkedProxy is the environment's proxy. A proxy does the dialling, so the target is checked here instead.
func checkedProxy(req *http.Request) (*url.URL, error) {
	proxy, err := http.ProxyFromEnvironment(req)
	if proxy == nil || err != nil {
		return nil, err
	}
	addrs, _ := net.DefaultResolver.LookupNetIP(req.Context(), "ip", req.URL.Hostname()) // Often only the proxy can.
	for _, addr := range addrs {
		err = errors.Join(err, checkAddress(addr))
	}
	return proxy, err
}

func checkRedirect(req *http.Request, via []*http.Request) error {
	req.Header.Del("Referer") // It would pass on any key in the first URL.
	switch {
	case len(via) > 5:
		return errors.New("it redirects more than 5 times")
	case via[len(via)-1].URL.Scheme == "https" && req.URL.Scheme != "https":
		return errors.New("it redirects from HTTPS to plain HTTP")
	}
	return nil
}

// downloader fetches URLs, and keeps the last good copy of each with the time of the last try.
// The directory is only a cache, but it is what keeps to publishers' limits across restarts.
type downloader struct {
	dir       string
	userAgent string
	client    *http.Client
	limit     func(host string) time.Duration
	// turns has a semaphore for each URL, and for each host with a limit.
	turns sync.Map
}

// turn waits until fewer than n callers hold a key.
func (d *downloader) turn(ctx context.Context, key string, n int) (release func(), err error) {
	stored, _ := d.turns.LoadOrStore(key, make(chan struct{}, n))
	holders := stored.(chan struct{})
	select {
	case holders <- struct{}{}:
		return func() { <-holders }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func newDownloader(dir, userAgent string) *downloader {
	return &downloader{dir: dir, userAgent: userAgent, limit: publisherLimit, client: &http.Client{
		Timeout: 5 * time.Minute, CheckRedirect: checkRedirect,
		Transport: &http.Transport{
			Proxy: checkedProxy, DialContext: (&net.Dialer{Timeout: 10 * time.Second, Control: checkDial}).DialContext,
			TLSHandshakeTimeout: 10 * time.Second, ResponseHeaderTimeout: 20 * time.Second, DisableKeepAlives: true,
		},
	}}
}

// record is what is remembered about one URL.
type record struct {
	ETag         string `json:"etag,omitempty"`
	LastModified string `json:"last_modified,omitempty"`
	// NotBefore is when the publisher may be asked again. Failure is what went wrong last time, if anything.
	NotBefore time.Time `json:"not_before"`
	Failure   string    `json:"failure,omitempty"`
}

const recordFormat = 1

// errTooSoon is a failure that must stand until the publisher may be asked again.
type errTooSoon record

func (e errTooSoon) Error() string {
	return fmt.Sprintf("%s (its publisher allows the next try at %s)", e.Failure, e.NotBefore.UTC().Format(time.RFC3339))
}

func (d *downloader) path(location *url.URL) string {
	sum := sha256.Sum256([]byte(location.String()))
	return filepath.Join(d.dir, hex.EncodeToString(sum[:16]))
}

// fetch passes the URL's content to read. If that is the copy on disk because the publisher may not
// be asked yet, it returns when it may.
func (d *downloader) fetch(ctx context.Context, location *url.URL, read func(io.Reader) error) (notBefore time.Time, err error) {
	path := d.path(location)
	release, err := d.turn(ctx, path, 1)
	if err != nil {
		return time.Time{}, err
	}
	defer release()

	var r record
	_ = disk.Load(path+".json", recordFormat, &r) // Without a record, the URL is new.
	if _, err := os.Stat(path); err != nil {
		r.ETag, r.LastModified = "", ""
	}
	if wait := time.Until(r.NotBefore); wait > 0 && wait <= maxWait { // Beyond that, the clock was wrong.
		if r.Failure != "" {
			return r.NotBefore, errTooSoon(r)
		}
		return r.NotBefore, readFile(path, read)
	}

	limit := d.limit(location.Hostname())
	if limit > 0 {
		release, err := d.turn(ctx, location.Hostname(), maxAtOnce)
		if err != nil {
			return time.Time{}, err
		}
		defer release()
	}

	// The try is recorded before it is made, so that a crash loop cannot hammer the publisher.
	r.NotBefore, r.Failure = time.Now().Add(limit), "the last download was interrupted"
	if err := disk.Save(path+".json", recordFormat, r); err != nil {
		return time.Time{}, err
	}
	if r.Failure, err = "", d.download(ctx, location, path, &r, read); err != nil {
		r.Failure = err.Error()
	}
	return r.NotBefore, errors.Join(err, disk.Save(path+".json", recordFormat, r))
}

func readFile(path string, read func(io.Reader) error) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(read(f), f.Close())
}

func (d *downloader) download(ctx context.Context, location *url.URL, path string, r *record, read func(io.Reader) error) error {
	var connected atomic.Bool
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }})
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, location.String(), nil)
	if err != nil {
		return err
	}
	for name, value := range map[string]string{"User-Agent": d.userAgent, "If-None-Match": r.ETag, "If-Modified-Since": r.LastModified} {
		if value != "" {
			req.Header.Set(name, value)
		}
	}
	resp, err := d.client.Do(req)
	if err != nil {
		if !connected.Load() {
			r.NotBefore = time.Time{} // The publisher saw no request.
		}
		return errors.Unwrap(err) // The wrapper repeats the URL, with any secret in it.
	}
	defer func() { _ = resp.Body.Close() }()

	switch resp.StatusCode {
	case http.StatusNotModified:
		return readFile(path, read)
	case http.StatusOK:
		// The copy on disk is replaced only by one that could be read to its end.
		err := disk.Replace(path, func(w io.Writer) error { return read(io.TeeReader(resp.Body, w)) })
		if err == nil {
			r.ETag, r.LastModified = resp.Header.Get("ETag"), resp.Header.Get("Last-Modified")
		}
		return err
	}
	if at := retryAfter(resp.Header.Get("Retry-After")); at.After(r.NotBefore) {
		r.NotBefore = at
	}
	return fmt.Errorf("it answered HTTP %d %s", resp.StatusCode, http.StatusText(resp.StatusCode))
}

// retryAfter reads a number of seconds or a date, and believes it up to a day.
func retryAfter(header string) time.Time {
	at, _ := http.ParseTime(header) // Anything else means no wait.
	if seconds, err := strconv.ParseUint(header, 10, 31); err == nil {
		at = time.Now().Add(time.Duration(seconds) * time.Second)
	}
	if latest := time.Now().Add(maxWait); at.After(latest) {
		return latest
	}
	return at
}
