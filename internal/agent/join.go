package agent

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/pki"
)

// joinPatience is how long joining waits for a server that cannot be reached.
const joinPatience = 15 * time.Second

// identify returns the machine's identity, enrolling first if it is given a token that it has not used.
func identify(ctx context.Context, state stateDir, tokenText string) (id *identity, joined bool, err error) {
	id, err = state.identity()
	switch {
	case tokenText == "" && err != nil:
		return nil, false, fmt.Errorf(`%w; join again with a token from "sluice enroll DEVICE --replace"`, err)
	case tokenText == "" && id == nil:
		return nil, false, fmt.Errorf(`this machine has not enrolled (%s holds no identity); add --join with the token from "sluice enroll DEVICE"`, state)
	case tokenText == "", errors.Is(err, disk.ErrNewer):
		return id, false, err
	}
	token, err := api.ParseJoinToken(tokenText)
	if err != nil {
		return nil, false, fmt.Errorf("--join: %w", err)
	}
	if id != nil && id.Token == pki.Hash(token.Secret) {
		return id, false, nil
	}

	id = &identity{Servers: token.Servers, Credential: pki.NewSecret(), Token: pki.Hash(token.Secret)}
	client := api.NewClient(token.Servers, pki.PinnedConfig(token.Pin), "")
	defer client.Close()
	for retry, start := new(backoff), time.Now(); ; {
		answer, err := api.Call[api.Joined](ctx, client, http.MethodPost, api.JoinRoute, api.Join{Secret: token.Secret, Credential: id.Credential})
		if err == nil {
			id.Device, id.CA = answer.Device, answer.CA
			return id, true, nil
		}
		_, refused := errors.AsType[*api.Error](err)
		if refused || errors.Is(err, pki.ErrWrongServer) || time.Since(start) > joinPatience || !retry.wait(ctx) {
			return nil, false, fmt.Errorf("joining: %w", err)
		}
	}
}
