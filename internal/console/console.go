// Package console holds the web console: static files that draw what the server's API answers.
//
// The pages build their elements one by one and never parse markup, so a policy's text can only be
// text. The content security policy has browsers enforce that.
package console

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"fmt"
	"net/http"
	"path"
	"time"
)

//go:embed index.html assets
var files embed.FS

const securityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// contentTypes does not rest on the machine's own table, since browsers run no module of a wrong type.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".css": "text/css; charset=utf-8", ".svg": "image/svg+xml",
}

// Serve answers a request for "/" or for a file under "/assets/". None of them holds anything about the fleet.
func Serve(w http.ResponseWriter, r *http.Request) {
	name := r.URL.Path[1:]
	if name == "" {
		name = "index.html"
	}
	content, err := files.ReadFile(name)
	if err != nil {
		http.NotFound(w, r)
		return
	}
	for header, value := range map[string]string{
		"Content-Type": contentTypes[path.Ext(name)], "Cache-Control": "no-cache", "ETag": fmt.Sprintf(`"%.12x"`, sha256.Sum256(content)),
		"Content-Security-Policy": securityPolicy, "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer",
		"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Resource-Policy": "same-origin",
	} {
		w.Header().Set(header, value)
	}
	http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(content))
}
