package pki

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"sync"
	"time"
)

// rereadInterval is how soon a renewed certificate is taken up.
const rereadInterval = time.Second

// Files is a certificate that the operator keeps in files, and renews there. It is safe for concurrent use.
type Files struct {
	certificate, key string
	log              *slog.Logger

	mu      sync.Mutex
	current *tls.Certificate
	read    time.Time
	failing bool
}

// WatchFiles reads a certificate chain and its key, both as PEM.
func WatchFiles(certificate, key string, log *slog.Logger) (*Files, error) {
	f := &Files{certificate: certificate, key: key, log: log}
	return f, f.reread()
}

func (f *Files) reread() error {
	f.read = time.Now()
	pair, err := tls.LoadX509KeyPair(f.certificate, f.key)
	if err != nil {
		return fmt.Errorf("the certificate %s cannot be used with the key %s: %w; give both as PEM, the server's own certificate first", f.certificate, f.key, err)
	}
	f.current = &pair
	return nil
}

// Current returns what the files hold or, while they do not fit together, what they last did.
func (f *Files) Current() *tls.Certificate {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.read) > rereadInterval {
		err := f.reread()
		if err != nil && !f.failing {
			f.log.Warn("the last good certificate stays in use", "error", err)
		}
		f.failing = err != nil
	}
	return f.current
}
