package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"

	"sluice/internal/api"
	"sluice/internal/pki"
)

// relayHeader has the replicas' shared key, and the address of the client that a request is relayed for.
const relayHeader = "Sluice-Relay"

var errNotDialled = errors.New("the issuer cannot be reached")

// relayTo passes requests on to the issuer, until stop is called. That also breaks off those under
// way, so that no agent is left listening to an issuer that has frozen.
func (r *replica) relayTo(ctx context.Context, peer []string) (stop func()) {
	// Machines may share an address, such as that of a container bridge.
	peer = slices.DeleteFunc(slices.Clone(peer), func(address string) bool { return slices.Contains(r.self.Peer, address) })
	if len(peer) == 0 {
		r.log.Error("the issuer has the same address as this replica; give each its own with --replica-address", "address", r.self.Name())
		return func() {}
	}
	config, _ := pki.ClientConfig(string(r.authority.Certificate)) // The replica's own certificate was made from it.
	dialler := api.NewClient(peer, config, "")
	transport := &http.Transport{
		ForceAttemptHTTP2: true, HTTP2: &api.Keepalive, DisableCompression: true,
		DialTLSContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := dialler.Dial(ctx)
			if err != nil {
				err = fmt.Errorf("%w: %w", errNotDialled, err)
			}
			return conn, err
		},
	}
	term, end := context.WithCancel(ctx)
	r.take(&duty{serve: func(w http.ResponseWriter, req *http.Request) bool {
		if term.Err() != nil {
			return false
		}
		if _, relayed := r.guard.relayedFor(req); relayed { // Once is the most.
			fail(w, errNoIssuer)
			return true
		}
		ctx, cancel := context.WithCancel(req.Context())
		defer cancel()
		defer context.AfterFunc(term, cancel)()
		return r.relay(transport, w, req.WithContext(ctx))
	}})
	r.log.Info("relaying to the issuer", "address", peer[0])
	return func() {
		r.duty.Store(nil)
		end()
		transport.CloseIdleConnections()
	}
}

// relay returns false if the request can safely be tried again.
func (r *replica) relay(transport http.RoundTripper, w http.ResponseWriter, req *http.Request) (begun bool) {
	begun = true
	req.Body = io.NopCloser(req.Body) // A transport closes it even if it could not dial.
	proxy := httputil.ReverseProxy{
		Transport: transport, FlushInterval: -1, ErrorLog: slog.NewLogLogger(r.log.Handler(), slog.LevelDebug),
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host = "https", pki.ServerName
			p.Out.Header.Set(relayHeader, r.guard.relayKey+" "+remoteAddr(req.RemoteAddr).String())
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if errors.Is(err, errNotDialled) && req.Context().Value(bodyKey{}).(*patientBody).untouched() || req.Method == http.MethodGet {
				begun = false
				return
			}
			fail(w, refuse(http.StatusBadGateway, `contact with the issuing replica was lost, so this may or may not have been done: %v; see "sluice history"`, err))
		},
	}
	proxy.ServeHTTP(w, req)
	return begun
}
