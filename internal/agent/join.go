package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/pki"
)

// joinPatience is how long joining waits for a server that cannot be reached.
const joinPatience = 15 * time.Second

// token returns nil if none was given. A file that is not there counts as none: it may be deleted once it has served.
func (c Config) token() (*api.JoinToken, error) {
	text, flag := c.Join, "--join"
	if c.JoinFile != "" {
		data, err := os.ReadFile(c.JoinFile)
		if err == nil {
			data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil, nil
		} else if err != nil {
			return nil, fmt.Errorf("--join-file: %w", err)
		}
		text, flag = string(data), "--join-file "+c.JoinFile
	}
	if strings.TrimSpace(text) == "" {
		return nil, nil
	}
	token, err := api.ParseJoinToken(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return &token, nil
}

// credentials returns the machine's identity, or else a token that it has yet to use.
func (a *agent) credentials() (*identity, *api.JoinToken, error) {
	id, idErr := a.state.identity()
	token, err := a.config.token()
	switch {
	case errors.Is(idErr, disk.ErrNewer):
		return nil, nil, idErr
	case err != nil:
		return nil, nil, err
	case token != nil && (id == nil || id.Token != pki.Hash(token.Secret)):
		return nil, token, nil
	case idErr != nil:
		return nil, nil, fmt.Errorf(`%w; join again with a token from "sluice enroll DEVICE --replace"`, idErr)
	case id != nil && len(a.withGiven(id.Servers)) == 0:
		return nil, nil, fmt.Errorf("%s names no server; add --server", a.state.path(identityFile))
	case id == nil && a.config.JoinFile != "":
		return nil, nil, fmt.Errorf(`this machine has not enrolled, and %s holds no token; put there what "sluice enroll DEVICE" prints`, a.config.JoinFile)
	case id == nil:
		return nil, nil, fmt.Errorf(`this machine has not enrolled (%s holds no identity); add --join with the token from "sluice enroll DEVICE"`, a.state)
	}
	if servers := a.withGiven(id.Servers); !slices.Equal(servers, id.Servers) {
		id.Servers = servers
		if err := a.state.saveIdentity(id); err != nil {
			a.log.Warn("--server is used, but will not be remembered", "error", err)
		}
	}
	return id, nil, nil
}

// withGiven puts the addresses from the command line ahead of others.
func (a *agent) withGiven(servers []string) (all []string) {
	for _, server := range slices.Concat(a.config.Servers, servers) {
		if !slices.Contains(all, server) {
			all = append(all, server)
		}
	}
	return all
}

// join enrols the machine, and stores its identity. unasked says that no operator started this.
func (a *agent) join(ctx context.Context, token api.JoinToken, unasked bool) (*identity, error) {
	id := &identity{Servers: a.withGiven(token.Servers), Credential: pki.NewSecret(), Token: pki.Hash(token.Secret)}
	hostname, _ := os.Hostname() // The server says so if it needs one.
	request := api.Join{Secret: token.Secret, Credential: id.Credential, Name: a.config.Name, Hostname: hostname, Unasked: unasked}
	client := api.NewClient(id.Servers, pki.PinnedConfig(token.Pin), "")
	defer client.Close()
	for retry, start := new(backoff), time.Now(); id.Device == ""; {
		answer, err := api.Call[api.Joined](ctx, client, http.MethodPost, api.JoinRoute, request)
		status := statusOf(err)
		refused := status != 0 && status != http.StatusTooManyRequests && status < http.StatusInternalServerError
		if err == nil && answer.Device == "" {
			err = errors.New("the server's answer names no device")
		}
		if err != nil && (refused || errors.Is(err, pki.ErrWrongServer) || time.Since(start) > joinPatience || !retry.wait(ctx)) {
			return nil, fmt.Errorf("joining: %w", err)
		}
		id.Device, id.CA = answer.Device, answer.CA
	}

	// Serials from an earlier enrolment mean nothing now. The program stays until the first new one.
	a.floor.Serial, a.trial = 0, trial{}
	err := disk.Remove(a.state.path(trialFile))
	if err == nil && a.floor.Program != nil {
		err = a.state.saveFloor(a.floor)
	}
	if err = errors.Join(err, a.state.saveIdentity(id)); err != nil {
		return nil, err
	}
	a.log.Info("enrolled", "device", id.Device)
	return id, nil
}

// rejoinRest keeps a machine whose token is spent from asking again and again.
const rejoinRest = time.Minute

// rejoin is for a member of a template that was retired while it was silent. It returns nil if the machine stays as it is.
func (a *agent) rejoin(ctx context.Context) *identity {
	token, _ := a.config.token() // It was checked at the start.
	if token == nil || time.Since(a.triedRejoin) < rejoinRest {
		return nil
	}
	a.triedRejoin = time.Now()
	id, err := a.join(ctx, *token, true)
	if err != nil {
		a.log.Warn("the server does not know this machine, and it could not enrol again", "error", err)
	}
	return id
}
