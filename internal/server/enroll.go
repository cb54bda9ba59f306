package server

import (
	"context"
	"errors"
	"net/http"
	"time"

	"sluice/internal/api"
	"sluice/internal/pki"
	"sluice/internal/store"
)

func alreadyEnrolled(name string) error {
	return refuse(http.StatusConflict, `%s is enrolled already; to put another machine in its place, use "sluice enroll %[1]s --replace"`, name)
}

// invite makes a join token. Before the first policy there are no names to check against.
func (s *server) invite(ctx context.Context, name string, request api.Invitation) (api.Token, error) {
	st := s.current.Load()
	if _, err := findDevice(st.revision, name); err != nil && st.revision != nil {
		return api.Token{}, err
	}
	if st.fleet.Devices[name].Enrolled && !request.Replace {
		return api.Token{}, alreadyEnrolled(name)
	}
	token := api.JoinToken{Servers: s.reach.servers, Pin: s.authority.Pin(), Secret: pki.NewSecret()}
	invitation := store.Invitation{Hash: pki.Hash(token.Secret), Device: name, Expires: time.Now().Add(request.TTL).UTC(), Replaces: request.Replace, Uses: 1}
	_, err := s.commit(ctx, func(d *draft) error {
		d.events = []api.Event{{Author: caller(ctx), Action: api.Invited, Subject: name, Message: describeInvitation(invitation).Name}}
		d.writes = append(d.writes, func(tx *store.Tx) { tx.PutInvitation(invitation) })
		return nil
	})
	return api.Token{Device: name, Token: token.String(), Expires: invitation.Expires}, err
}

// errRepeated ends a join that has succeeded before.
var errRepeated = errors.New("repeated")

const (
	minCredential = 20
	getAnother    = `get a new one with "sluice enroll DEVICE"`
)

func (s *server) join(ctx context.Context, request api.Join) (api.Joined, error) {
	invitation, err := s.store.Invitation(ctx, pki.Hash(request.Secret))
	if errors.Is(err, store.ErrNotFound) || len(request.Credential) < minCredential {
		err = refuse(http.StatusUnauthorized, "the server does not know this join token; %s", getAnother)
	}
	if err != nil {
		return api.Joined{}, err
	}
	hash := pki.Hash(request.Credential)
	_, err = s.commit(ctx, func(d *draft) (err error) {
		if holder, err := s.store.Credential(ctx, hash); err == nil && holder.Role == api.AgentRole {
			invitation.Device = holder.Name
			return errRepeated
		}
		// It is read again under the lock, which is what makes it single-use.
		switch invitation, err = s.store.Invitation(ctx, pki.Hash(request.Secret)); {
		case err != nil:
			return err
		case invitation.Used >= invitation.Uses:
			return refuse(http.StatusUnauthorized, "this join token has been used already; %s", getAnother)
		case time.Now().After(invitation.Expires):
			return refuse(http.StatusUnauthorized, "this join token expired at %s; %s", invitation.Expires.UTC().Format(time.RFC3339), getAnother)
		case d.fleet.Devices[invitation.Device].Enrolled && !invitation.Replaces:
			return alreadyEnrolled(invitation.Device)
		}
		invitation.Used++
		d.fleet.Enroll(invitation.Device)
		d.contacts[invitation.Device] = contact{credential: hash} // This ends the feeds of a machine that is being replaced.
		d.advance, d.events = true, []api.Event{{Author: invitation.Device, Action: api.Enrolled, Subject: invitation.Device}}
		d.writes = append(d.writes, func(tx *store.Tx) {
			tx.PutInvitation(invitation)
			tx.Grant(store.Credential{Hash: hash, Name: invitation.Device, Role: api.AgentRole, Created: time.Now()})
		})
		return nil
	})
	if errors.Is(err, errRepeated) {
		err = nil
	}
	return api.Joined{Device: invitation.Device, CA: string(s.authority.Certificate)}, err
}
