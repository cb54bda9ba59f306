package pki

import (
	"crypto/tls"
	"crypto/x509"
	"testing"
	"testing/synctest"
	"time"
)

func TestServerCertificateRenewsBeforeItLapses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		authority, err := NewAuthority()
		if err != nil {
			t.Fatal(err)
		}
		server, _ := authority.ServerConfig(nil, nil)
		client, _ := ClientConfig(string(authority.Certificate))
		for day := 0; day < 400; day += 7 {
			shown, err := server.GetCertificate(&tls.ClientHelloInfo{ServerName: ServerName})
			if err != nil {
				t.Fatal(err)
			}
			leaf, _ := x509.ParseCertificate(shown.Certificate[0])
			// A client's clock may be some days off.
			for _, off := range []time.Duration{-skew + time.Hour, skew} {
				if _, err := leaf.Verify(x509.VerifyOptions{Roots: client.RootCAs, DNSName: ServerName, CurrentTime: time.Now().Add(off)}); err != nil {
					t.Fatalf("on day %d: %v", day, err)
				}
			}
			time.Sleep(7 * 24 * time.Hour)
		}
	})
}
