package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/api"
	"sluice/internal/disk"
)

func (s *session) tokens() *cobra.Command {
	list := s.command("list", "List operators' tokens, and the join tokens that can still be used", "sluice tokens list", 0, 0,
		func(ctx context.Context, _ []string) error {
			list, err := get[api.Tokens](ctx, s, "/v1/tokens")
			if err != nil {
				return err
			}
			return report(s, list, func() { s.printTokens(list.Tokens) })
		})
	revoke := s.command("revoke NAME", "Make a token stop working at once", "sluice tokens revoke ci", 1, 1,
		func(ctx context.Context, args []string) error {
			revoked, err := call[api.TokenInfo](ctx, s, http.MethodDelete, "/v1/tokens/"+segment(args[0]), api.Nothing{})
			if err != nil {
				return err
			}
			return report(s, revoked, func() { s.printf("Revoked %s.", revoked.Name) })
		})
	return group("tokens", "Say who may read, apply or administer", s.createToken(), list, revoke)
}

func (s *session) createToken() *cobra.Command {
	var request api.TokenRequest
	var output string
	cmd := s.command("create NAME", "Print a new token; it is shown this once",
		"sluice tokens create ci --role apply --ttl 90d --output ci.json\n  sluice tokens create prometheus --role read", 1, 1,
		func(ctx context.Context, args []string) error {
			if request.Name = args[0]; !request.Role.IsOperator() {
				return usage("--role must be read, apply or admin")
			}
			if err := checkOutput(output); err != nil {
				return err
			}
			token, err := post[api.NewToken](ctx, s, "/v1/tokens", request)
			if err != nil {
				return err
			}
			if output == "" {
				return report(s, token, func() { s.printf("%s", token.Token) })
			}
			if err := disk.Replace(output, func(w io.Writer) error { return json.NewEncoder(w).Encode(token.Context) }); err != nil {
				return fmt.Errorf(`the token was made but could not be saved: %w; use "sluice tokens revoke %s" and try again`, err, token.Name)
			}
			return report(s, token.TokenInfo, func() { s.printf("Wrote %s. Use it with --context or SLUICE_CONTEXT.", output) })
		})
	f := cmd.Flags()
	f.StringVar((*string)(&request.Role), "role", string(api.ReadRole), "its `role`: read, apply or admin")
	durationVar(f, &request.TTL, "ttl", 0, "how long it works (default until it is revoked)")
	f.StringVarP(&output, "output", "o", "", "write a context `file` with the token, and print no secret")
	return cmd
}

// checkOutput refuses a path that disk.Replace must not be given: it would put a file in the place of a link or a device.
func checkOutput(path string) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is a directory, a link or a device; name a plain file", path)
	}
	return nil
}

// segment makes a name one part of a route, even if it is empty or only dots.
func segment(name string) string {
	if strings.Trim(name, ".") == "" {
		name = strconv.Quote(name)
	}
	return url.PathEscape(name)
}

func (s *session) printTokens(tokens []api.TokenInfo) {
	rows := [][]string{{"NAME", "ROLE", "EXPIRES", "NOTES"}}
	for _, t := range tokens {
		note := ""
		switch {
		case t.Role == api.JoinRole:
			note = fmt.Sprintf("for %s, %s left", t.Device, plural(t.UsesLeft, "use"))
		case !t.Expires.IsZero() && time.Now().After(t.Expires):
			note = "expired"
		}
		rows = append(rows, []string{t.Name, string(t.Role), relative(t.Expires), note})
	}
	s.table(rows)
}
