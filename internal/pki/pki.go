// Package pki is the server's own certificate authority, and the secrets that clients present.
package pki

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"
)

// ServerName is in every server certificate. Clients check it in place of the address that they
// dialled: the authority signs nothing else, and the server may be reached by any address.
const ServerName = "server.sluice.internal"

const (
	authorityLife = 30 * 365 * 24 * time.Hour
	serverLife    = 90 * 24 * time.Hour
	// skew lets a machine whose clock is behind connect.
	skew = 7 * 24 * time.Hour
)

// Authority is a certificate and its key, both as PEM.
type Authority struct{ Certificate, Key []byte }

func issue(template *x509.Certificate, life time.Duration, parent *tls.Certificate) (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-skew), time.Now().Add(life)
	if parent == nil {
		parent = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent.Leaf, key.Public(), parent.PrivateKey)
	return tls.Certificate{Certificate: append([][]byte{der}, parent.Certificate...), PrivateKey: key, Leaf: template}, err
}

// NewAuthority makes an authority.
func NewAuthority() (Authority, error) {
	ca, err := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "Sluice authority"}, KeyUsage: x509.KeyUsageCertSign,
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
	}, authorityLife, nil)
	if err != nil {
		return Authority{}, err
	}
	key, err := x509.MarshalPKCS8PrivateKey(ca.PrivateKey)
	return Authority{encode("CERTIFICATE", ca.Certificate[0]), encode("PRIVATE KEY", key)}, err
}

func encode(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

// Pin identifies the authority in few enough bytes for a join token.
func (a Authority) Pin() string { return Hash(string(a.Certificate)) }

// DER returns the authority's certificate in its binary form.
func (a Authority) DER() []byte {
	if block, _ := pem.Decode(a.Certificate); block != nil {
		return block.Bytes
	}
	return nil
}

// ServerConfig returns TLS settings with a certificate for the given names and addresses, which renews itself.
// If there is an operator's own certificate, that goes to every client that does not ask for ServerName.
func (a Authority) ServerConfig(hosts []string, own *Files) (*tls.Config, error) {
	ca, err := tls.X509KeyPair(a.Certificate, a.Key)
	if err != nil {
		return nil, fmt.Errorf("reading the certificate authority: %w", err)
	}
	template := x509.Certificate{
		Subject: pkix.Name{CommonName: ServerName}, DNSNames: []string{ServerName},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	var mu sync.Mutex
	var current *tls.Certificate
	return &tls.Config{MinVersion: tls.VersionTLS13, GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if own != nil && hello.ServerName != ServerName {
			return own.Current(), nil
		}
		mu.Lock()
		defer mu.Unlock()
		if current == nil || time.Until(current.Leaf.NotAfter) < serverLife/3 {
			fresh := template
			renewed, err := issue(&fresh, serverLife, &ca)
			if err != nil {
				return nil, err
			}
			current = &renewed
		}
		return current, nil
	}}, nil
}

// ClientConfig returns TLS settings that trust only one authority.
func ClientConfig(authority string) (*tls.Config, error) {
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM([]byte(authority)) {
		return nil, errors.New(`its "ca" is not a PEM certificate`)
	}
	return &tls.Config{MinVersion: tls.VersionTLS13, RootCAs: roots, ServerName: ServerName, ClientSessionCache: tls.NewLRUClientSessionCache(1)}, nil
}

// ErrWrongServer says that a server is not the one that a pin names.
var ErrWrongServer = errors.New("its certificate is not from the authority that the token names")

// PinnedConfig is ClientConfig for a client that only has the authority's pin. The server sends the rest.
func PinnedConfig(pin string) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, ServerName: ServerName,
		InsecureSkipVerify: true, // VerifyConnection does the whole check.
		VerifyConnection: func(s tls.ConnectionState) error {
			i := slices.IndexFunc(s.PeerCertificates, func(c *x509.Certificate) bool { return Hash(string(encode("CERTIFICATE", c.Raw))) == pin })
			if i < 0 {
				return ErrWrongServer
			}
			roots := x509.NewCertPool()
			roots.AddCert(s.PeerCertificates[i])
			_, err := s.PeerCertificates[0].Verify(x509.VerifyOptions{Roots: roots, DNSName: ServerName})
			return err
		},
	}
}

// NewSecret returns a random credential.
func NewSecret() string { return rand.Text() }

// Hash is the form in which a secret is stored. Secrets are random, so a plain hash is enough.
func Hash(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}
