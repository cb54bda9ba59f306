package server

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"sluice/internal/api"
	"sluice/internal/console"
	"sluice/internal/pki"
	"sluice/internal/store"
)

// sessionLife is how long a browser stays signed in, unless its token ends first.
const sessionLife = 12 * time.Hour

// consoleRoutes adds the console's files and its sign-in. Sessions are in the database, so any replica can answer.
func (r *replica) consoleRoutes(own *router) {
	own.HandleFunc("GET /{$}", console.Serve)
	own.HandleFunc("GET /assets/{file...}", console.Serve)
	own.HandleFunc("POST /v1/session", r.signIn)
	own.HandleFunc("DELETE /v1/session", r.signOut)
	own.HandleFunc("GET /v1/session", func(w http.ResponseWriter, req *http.Request) {
		answer(w, http.StatusOK, describeCredential(credential(req.Context())))
	})
}

func (r *replica) signIn(w http.ResponseWriter, req *http.Request) {
	if sessionOf(req) != "" { // Otherwise a session could renew itself for ever.
		fail(w, refuse(http.StatusUnauthorized, "signing in takes a token; send one as the bearer"))
		return
	}
	c, secret := credential(req.Context()), pki.NewSecret()
	if r.store.Write(req.Context(), func(tx *store.Tx) { tx.StartSession(pki.Hash(secret), c, time.Now().Add(sessionLife)) }) != nil {
		fail(w, errNoDatabase)
		return
	}
	r.log.Info("signed in to the console", "token", c.Name)
	setSession(w, secret, int(sessionLife/time.Second))
	answer(w, http.StatusOK, describeCredential(c))
}

func (r *replica) signOut(w http.ResponseWriter, req *http.Request) {
	if r.store.Write(req.Context(), func(tx *store.Tx) { tx.EndSession(pki.Hash(sessionOf(req))) }) != nil {
		fail(w, errNoDatabase)
		return
	}
	setSession(w, "", -1)
	answer(w, http.StatusOK, api.Nothing{})
}

func setSession(w http.ResponseWriter, secret string, seconds int) {
	http.SetCookie(w, &http.Cookie{
		Name: api.SessionCookie, Value: secret, Path: "/", MaxAge: seconds, HttpOnly: true, Secure: true, SameSite: http.SameSiteStrictMode,
	})
}

// sessionOf returns the secret of the session that a request rests on, if it has no token.
func sessionOf(r *http.Request) string {
	cookie, err := r.Cookie(api.SessionCookie)
	if err != nil || r.Header.Get("Authorization") != "" {
		return ""
	}
	return cookie.Value
}

// admitSession is identify for a browser. A session has its token's role, less what the console does
// not offer, so a stolen cookie cannot be turned into a token or a backup.
func (g *guard) admitSession(r *http.Request, need api.Role, hash string) (store.Credential, error) {
	// A browser adds the cookie by itself. Another page, even on another port of this host, cannot add the header.
	if site := r.Header.Get("Sec-Fetch-Site"); r.Header.Get(api.ConsoleHeader) == "" || site != "" && site != "same-origin" {
		return store.Credential{}, refuse(http.StatusForbidden, "a session is only for the console's own requests; use a token")
	}
	ctx, cancel := context.WithTimeout(r.Context(), handoverPatience)
	defer cancel()
	c, err := g.store.Session(ctx, hash)
	switch {
	case errors.Is(err, store.ErrNotFound), err == nil && !c.Expires.IsZero() && time.Now().After(c.Expires):
		g.forget(hash, true)
		return c, refuse(http.StatusUnauthorized, "this session is over, or its token has expired or been revoked; sign in again")
	case err != nil:
		return c, errNoDatabase
	case need == api.ReadRole, c.Role == api.AdminRole && slices.Contains(consoleActions, r.Pattern):
		return c, nil
	case slices.Contains(consoleActions, r.Pattern):
		return c, refuse(http.StatusForbidden, "the token %s has the role %s, and only an admin can act in the console; sign in as one, or use the command", c.Name, c.Role)
	}
	return c, refuse(http.StatusForbidden, "the console does not do this; use a token")
}

// consoleActions are the routes beyond reading that an admin's session may use.
var consoleActions = []string{"POST /v1/apply", "POST /v1/block", "POST /v1/unblock", "POST /v1/devices/{name}/skip", "POST /v1/groups/{name}/accept"}
