package server

import (
	"context"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"sluice/internal/api"
	"sluice/internal/pki"
	"sluice/internal/policy"
	"sluice/internal/store"
)

const (
	// adminName is the name of the token in admin.json.
	adminName = "admin"
	// restoredMark is added to that name by a restore.
	restoredMark = "@restored-"
	// serverName is the author of what the server does by itself.
	serverName = "server"
	// joinPrefix starts the name by which a join token is listed and revoked.
	joinPrefix = "join-"
)

var tokenName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.@+-]*$`)

// isServersOwn reports whether a name is that of the token in some admin.json.
func isServersOwn(name string) bool {
	return name == adminName || strings.HasPrefix(name, adminName+"@")
}

func (s *server) tokenRoutes(a huma.API) {
	route(a, "GET /v1/tokens", "List the tokens", func(ctx context.Context, _ *struct{}) (api.Tokens, error) { return s.listTokens(ctx) })
	route(a, "POST /v1/tokens", "Make an operator's token", func(ctx context.Context, in *body[api.TokenRequest]) (api.NewToken, error) {
		return s.createToken(ctx, in.Body)
	})
	route(a, "DELETE /v1/tokens/{name}", "Revoke a token", func(ctx context.Context, in *named) (api.TokenInfo, error) {
		return s.revokeToken(ctx, in.Name)
	})
}

func describeCredential(c store.Credential) api.TokenInfo {
	return api.TokenInfo{Name: c.Name, Role: c.Role, Created: c.Created, Expires: c.Expires}
}

func describeInvitation(i store.Invitation) api.TokenInfo {
	return api.TokenInfo{Name: joinPrefix + i.Hash[:10], Role: api.JoinRole, Expires: i.Expires, Device: i.Device, UsesLeft: i.Uses - i.Used}
}

// token is one that can be listed, and how to revoke it.
type token struct {
	api.TokenInfo
	revoke func(*store.Tx)
}

func (s *server) tokens(ctx context.Context) (all []token, err error) {
	operators, err := s.store.Operators(ctx)
	if err != nil {
		return nil, err
	}
	for _, c := range operators {
		all = append(all, token{describeCredential(c), func(tx *store.Tx) { tx.Revoke(c.Role, c.Name) }})
	}
	invitations, err := s.store.OpenInvitations(ctx)
	for _, i := range invitations {
		all = append(all, token{describeInvitation(i), func(tx *store.Tx) { tx.DeleteInvitation(i.Hash) }})
	}
	return all, err
}

func (s *server) listTokens(ctx context.Context) (list api.Tokens, err error) {
	all, err := s.tokens(ctx)
	for _, t := range all {
		list.Tokens = append(list.Tokens, t.TokenInfo)
	}
	return list, err
}

func (s *server) createToken(ctx context.Context, request api.TokenRequest) (api.NewToken, error) {
	name := request.Name
	if !tokenName.MatchString(name) {
		return api.NewToken{}, refuse(http.StatusUnprocessableEntity, "%q cannot name a token; use letters, digits and . _ @ + -", name)
	}
	if isServersOwn(name) || name == serverName || strings.HasPrefix(name, joinPrefix) {
		return api.NewToken{}, refuse(http.StatusUnprocessableEntity, "names like %s are kept for the server's own use; choose another", name)
	}
	secret := pki.NewSecret()
	c := store.Credential{Hash: pki.Hash(secret), Name: name, Role: request.Role, Created: time.Now().UTC().Truncate(time.Millisecond)}
	if request.TTL > 0 {
		c.Expires = c.Created.Add(request.TTL)
	}
	_, err := s.commit(ctx, func(d *draft) error {
		all, err := s.tokens(ctx)
		if slices.ContainsFunc(all, func(t token) bool { return t.Name == name }) {
			return refuse(http.StatusConflict, `there is a token named %s already; choose another name, or use "sluice tokens revoke %[1]s" first`, name)
		}
		d.events = []api.Event{{Author: caller(ctx), Action: api.TokenCreated, Subject: name, Message: "role " + string(c.Role)}}
		d.writes = append(d.writes, func(tx *store.Tx) { tx.Grant(c) })
		return err
	})
	return api.NewToken{TokenInfo: describeCredential(c), Context: s.reach.context(s.authority, secret)}, err
}

func (s *server) revokeToken(ctx context.Context, name string) (revoked api.TokenInfo, err error) {
	_, err = s.commit(ctx, func(d *draft) error {
		all, err := s.tokens(ctx)
		if err != nil {
			return err
		}
		var names []string
		for _, t := range all {
			if names = append(names, t.Name); t.Name == name {
				revoked, d.writes = t.TokenInfo, append(d.writes, t.revoke)
				d.events = []api.Event{{Author: caller(ctx), Action: api.TokenRevoked, Subject: name}}
				return nil
			}
		}
		return refuse(http.StatusNotFound, "%v", policy.Unknown("token", name, names))
	})
	return revoked, err
}
