package server

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"sluice/internal/api"
	"sluice/internal/pki"
	"sluice/internal/policy"
	"sluice/internal/store"
)

func alreadyEnrolled(name string) error {
	return refuse(http.StatusConflict, `%s is enrolled already; to put another machine in its place, use "sluice enroll %[1]s --replace"`, name)
}

// invite makes a join token. Before the first policy there are no names to check against.
func (s *server) invite(ctx context.Context, name string, request api.Invitation) (api.Token, error) {
	token := api.JoinToken{Servers: s.reach.servers, Pin: s.authority.Pin(), Secret: pki.NewSecret()}
	invitation := store.Invitation{
		Hash: pki.Hash(token.Secret), Device: name, Expires: time.Now().Add(request.TTL).UTC(), Replaces: request.Replace, Uses: max(request.Uses, 1),
	}
	_, err := s.commit(ctx, func(d *draft) error {
		isTemplate := policy.IsTemplateName(name)
		if !isTemplate && !policy.IsDeviceName(name) {
			return refuse(http.StatusUnprocessableEntity, "%q cannot name a device; give its name as the policy has it", name)
		}
		if _, err := findDevice(d.revision, name); err != nil && (d.revision != nil || isTemplate) {
			return err
		}
		if invitation.Uses > 1 && !isTemplate {
			return refuse(http.StatusUnprocessableEntity, "%s is one machine, so its token works once; for many, add a template such as %[1]s-* to the policy", name)
		}
		if d.fleet.Devices[name].Enrolled && !request.Replace {
			return alreadyEnrolled(name)
		}
		d.events = []api.Event{{Author: caller(ctx), Action: api.Invited, Subject: name, Message: describeInvitation(invitation).Name}}
		d.writes = append(d.writes, func(tx *store.Tx) { tx.PutInvitation(invitation) })
		return nil
	})
	return api.Token{Device: name, Token: token.String(), Expires: invitation.Expires, Uses: invitation.Uses}, err
}

const (
	minCredential = 20
	maxNameLength = 63
	getAnother    = `get a new one with "sluice enroll DEVICE"`
)

// invitation returns the one that a join is made with, and the name that the join has enrolled before, if it is a repeat.
func (s *server) invitation(ctx context.Context, request api.Join, d *draft) (i store.Invitation, enrolled string, err error) {
	i, inDraft := d.invitations[pki.Hash(request.Secret)]
	if !inDraft {
		i, err = s.store.Invitation(ctx, pki.Hash(request.Secret))
	}
	if errors.Is(err, store.ErrNotFound) || len(request.Credential) < minCredential {
		return i, "", refuse(http.StatusUnauthorized, "the server does not know this join token; %s", getAnother)
	}
	holder, holderErr := s.store.Credential(ctx, pki.Hash(request.Credential))
	switch enrolled = d.joined[pki.Hash(request.Credential)]; {
	case enrolled != "":
	case err != nil || holderErr != nil && !errors.Is(holderErr, store.ErrNotFound):
		s.log.Error("a join token could not be looked up", "error", errors.Join(err, holderErr))
		err = errNoDatabase
	case holder.Role == api.AgentRole:
		enrolled = holder.Name
	case holderErr == nil:
		err = refuse(http.StatusUnprocessableEntity, "that credential is an operator's; an agent must make its own")
	case i.Used >= i.Uses && i.Uses == 1:
		err = refuse(http.StatusUnauthorized, "this join token has been used already; %s", getAnother)
	case i.Used >= i.Uses:
		err = refuse(http.StatusUnauthorized, "all %d uses of this join token have been used already; %s", i.Uses, getAnother)
	case time.Now().After(i.Expires):
		err = refuse(http.StatusUnauthorized, "this join token expired at %s; %s", i.Expires.Format(time.RFC3339), getAnother)
	}
	return i, enrolled, err
}

func (s *server) join(ctx context.Context, request api.Join) (api.Joined, error) {
	// A stranger is turned away without ever taking the lock.
	if err := s.guard.lookups.Acquire(ctx, 1); err != nil {
		return api.Joined{}, err
	}
	_, name, refused := s.invitation(ctx, request, &draft{})
	s.guard.lookups.Release(1)
	if refused == nil && name == "" {
		err := s.submit(ctx, func(d *draft) {
			// It is read again under the lock, which is what keeps count of the uses.
			var i store.Invitation
			if i, name, refused = s.invitation(ctx, request, d); refused != nil || name != "" {
				return
			}
			if name, refused = d.nameFor(i, request); refused == nil {
				d.enroll(name, i, pki.Hash(request.Credential))
			}
		})
		if err != nil {
			return api.Joined{}, err
		}
	}
	return api.Joined{Device: name, CA: string(s.authority.Certificate)}, refused
}

// nameFor returns the name that a join may have. A template's token reaches the machines of that
// template and no others, even if their names fit it too.
func (d *draft) nameFor(i store.Invitation, request api.Join) (string, error) {
	if request.Unasked && d.ledger.Unvouched {
		return "", refuse(http.StatusConflict, "the server was restored from a backup, which may be older than this machine's rules; apply the current policy, and the machine joins again")
	}
	name := cmp.Or(request.Name, i.Device)
	taken := func(name string) bool { return d.fleet.Devices[name].Enrolled && !i.Replaces }
	if policy.IsTemplateName(i.Device) {
		template := d.revision.Policy.Devices[i.Device]
		if template == nil {
			return "", refuse(http.StatusConflict, "this join token is for the template %s, which has left the policy; %s", i.Device, getAnother)
		}
		fits := func(name string) bool {
			return len(name) <= maxNameLength && policy.Fits(name, i.Device) && d.revision.Policy.Match(name) == template
		}
		if request.Name == "" {
			host, _, _ := strings.Cut(request.Hostname, ".")
			for _, name = range []string{host, strings.Replace(i.Device, "*", host, 1), strings.Replace(i.Device, "*", pki.Hash(request.Credential)[:8], 1)} {
				if fits(name) && !taken(name) {
					break
				}
			}
		}
		if !fits(name) {
			return "", refuse(http.StatusUnprocessableEntity, "this join token is for the template %s, and %q is not a name for one of its machines; give one with --name", i.Device, name)
		}
	} else if name != i.Device {
		return "", refuse(http.StatusUnprocessableEntity, "this join token is for %s, not %q; leave --name out", i.Device, name)
	}
	if taken(name) {
		return "", alreadyEnrolled(name)
	}
	return name, nil
}

func (d *draft) enroll(name string, i store.Invitation, credential string) {
	if goal, ok := goalOf(d.revision, name); ok {
		d.fleet.Admit(name, goal)
	}
	d.fleet.Enroll(name)
	d.contacts[name] = contact{credential: credential, seen: time.Now().UTC()} // This ends the feeds of a machine that is being replaced.
	d.advance, d.events = true, append(d.events, api.Event{Author: name, Action: api.Enrolled, Subject: name, Message: "with " + describeInvitation(i).Name})
	if i.Used++; d.joined == nil {
		d.invitations, d.joined = map[string]store.Invitation{}, map[string]string{}
	}
	d.invitations[i.Hash], d.joined[credential] = i, name
	d.writes = append(d.writes, func(tx *store.Tx) {
		tx.PutInvitation(i)
		tx.Grant(store.Credential{Hash: credential, Name: name, Role: api.AgentRole, Created: time.Now()})
	})
}
