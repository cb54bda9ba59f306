package server

import (
	"bytes"
	"crypto/tls"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/pki"
)

func TestTokensAndHistory(t *testing.T) {
	r := serving(t)
	admin, ci, join := r.admin.Token, r.token("ci", api.ApplyRole, time.Hour), r.invite("web-*", 5)
	must(try[api.BlockList](r, ci, "POST /v1/block", api.BlockRequest{Addresses: []string{"203.0.113.1"}}))
	for name, status := range map[string]int{"ci": http.StatusConflict, "admin": 422, "server": 422, "join-1": 422, "a b": 422, "": 422, "x\x00": 422} {
		refused(r, admin, "POST /v1/tokens", api.TokenRequest{Name: name, Role: api.ReadRole}, status, "")
	}
	refused(r, admin, "POST /v1/tokens", api.TokenRequest{Name: "x", Role: api.AgentRole}, 422, "")
	refused(r, admin, "DELETE /v1/tokens/cu", 0, http.StatusNotFound, `did you mean "ci"`)

	listed := get[api.Tokens](r, "/v1/tokens").Tokens
	if len(listed) != 3 || listed[1].Name != "ci" || listed[1].Expires.IsZero() || listed[2].UsesLeft != 5 || listed[2].Device != "web-*" {
		t.Fatalf("the tokens are %+v", listed)
	}
	do[api.TokenInfo](r, "DELETE /v1/tokens/"+listed[2].Name, 0)
	refused(r, "", "POST "+api.JoinRoute, api.Join{Secret: join, Credential: pki.NewSecret()}, http.StatusUnauthorized, "does not know")
	agent := r.enrol("db")
	r.text(http.MethodPost, api.BackupRoute)

	var history []string
	for _, e := range get[api.History](r, "/v1/history").Events {
		history = append(history, e.Author+" "+string(e.Action))
	}
	if want := "admin apply, admin create-token, admin invite, ci block, admin revoke-token, admin invite, db enroll, admin backup"; strings.Join(history, ", ") != want {
		t.Errorf("the history is %q", history)
	}

	// No secret is in the log or in any file but admin.json, and no file is anyone else's to read.
	check := func(place string, text []byte) {
		for _, secret := range []string{admin, ci, join, agent} {
			if bytes.Contains(text, []byte(secret)) && filepath.Base(place) != contextFile {
				t.Errorf("%s holds a secret", place)
			}
		}
	}
	must(0, filepath.WalkDir(r.dir, func(path string, entry fs.DirEntry, err error) error {
		if mode := must(entry.Info()).Mode(); mode.Perm()&0o077 != 0 && path != r.dir {
			t.Errorf("%s has mode %v", path, mode)
		} else if mode.IsRegular() {
			check(path, must(os.ReadFile(path)))
		}
		return err
	}))
	r.stop()
	check("the log", r.log.Bytes())
}

func TestJoinTokenIsUsedNoMoreOftenThanStated(t *testing.T) {
	r := serving(t)
	secret, joined := r.invite("web-*", 5), atomic.Int64{}
	var racers sync.WaitGroup
	for range 20 {
		racers.Go(func() {
			join := api.Join{Secret: secret, Credential: pki.NewSecret(), Hostname: "localhost.localdomain"}
			first, err := try[api.Joined](r, "", "POST "+api.JoinRoute, join)
			if again, _ := try[api.Joined](r, "", "POST "+api.JoinRoute, join); err == nil && again == first {
				joined.Add(1)
			}
		})
	}
	racers.Wait()
	names := map[string]bool{}
	for _, e := range get[api.History](r, "/v1/history").Events {
		if e.Action == api.Enrolled {
			names[e.Subject] = true
		}
	}
	if joined.Load() != 5 || len(names) != 5 || !names["web-localhost"] {
		t.Errorf("%d joined, as %v", joined.Load(), names)
	}
}

func TestTemplateTokenReachesOnlyItsOwnMachines(t *testing.T) {
	r := serving(t)
	r.apply(strings.Replace(twoHosts, "ephemeral: 1s", "ephemeral: 1h", 1))
	secret := r.invite("web-*", 100)
	as := func(name string) api.Join { return api.Join{Secret: secret, Credential: pki.NewSecret(), Name: name} }
	for _, name := range []string{"db", "web-main", "web-eu-1", "web-", "web-*", "web-a b", "web-\x1b", "web-" + strings.Repeat("x", 100)} {
		refused(r, "", "POST "+api.JoinRoute, as(name), 422, "--name")
	}
	do[api.Joined](r, "POST "+api.JoinRoute, as("web-1"))
	refused(r, "", "POST "+api.JoinRoute, as("web-1"), http.StatusConflict, "--replace")
	refused(r, r.admin.Token, "POST /v1/devices/db/enroll", api.Invitation{TTL: time.Hour, Uses: 2}, 422, "works once")
	refused(r, r.admin.Token, "POST /v1/devices/db-*/enroll", api.Invitation{TTL: time.Hour}, http.StatusNotFound, "db-*")
	refused(r, "", "POST "+api.JoinRoute, api.Join{Secret: r.invite("db", 1), Credential: pki.NewSecret(), Name: "web-2"}, 422, "is for db")
}

func TestGroupsOfDevicesFollowTheMachinesWithinTheirBounds(t *testing.T) {
	r := serving(t)
	r.apply(strings.Replace(twoHosts, "ephemeral: 1s", "ephemeral: 1h", 1))
	db := r.connect(r.enrol("db"), "10.1.0.2")
	sets, _ := follow[api.SetUpdates](r, db.credential, api.SetsRoute, api.Holdings{})
	var members addrset.Set
	becomes := func(want string) {
		t.Helper()
		next(t, sets, func(m api.SetUpdates) bool {
			for _, u := range m.Groups {
				members, _ = u.Apply(members)
			}
			return m.Groups != nil && members.String() == want
		})
	}
	becomes("")
	generation := get[api.Status](r, "/v1/status").Generation
	one := r.connect(r.enrol("web-1"), "10.1.1.1", "10.1.0.99", "203.0.113.5")
	becomes("10.1.1.1")
	two := r.connect(r.enrol("web-2"), "10.1.1.3")
	one.report.Addresses = addrset.MustParse("10.1.1.7")
	r.tell(one)
	becomes("10.1.1.3 10.1.1.7")
	if st := get[api.Status](r, "/v1/status"); st.Generation != generation || len(db.programs) > 0 {
		t.Errorf("machines that came have changed the rules: %+v", st)
	}

	// An agent is sent no group that its own program does not name.
	others, hangUp := follow[api.SetUpdates](r, two.credential, api.SetsRoute, api.Holdings{Checksums: map[string]string{"web": "x"}})
	if m := next(t, others, func(m api.SetUpdates) bool { return m.Groups != nil }); len(m.Groups) != 1 || !m.Groups[0].Drop {
		t.Errorf("web-2 was sent %+v", m)
	}
	hangUp()

	do[api.Device](r, "POST /v1/devices/web-2/retire", api.Nothing{})
	becomes("10.1.1.7")
	r.apply(twoHosts)
	one.hangUp()
	becomes("")
	list := get[api.Devices](r, "/v1/devices")
	if len(list.Devices) != 2 || len(list.Templates) != 2 || !get[api.Status](r, "/v1/status").Converged {
		t.Errorf("what is left is %+v", list)
	}
	refused(r, one.credential, "POST "+api.ReportRoute, one.report, http.StatusUnauthorized, "enrol this machine again")
}

func TestOwnCertificateGoesToOtherClientsAndIsTakenUpWhenRenewed(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	c := Config{Certificate: filepath.Join(dir, "cert.pem"), Key: filepath.Join(dir, "key.pem")}
	renew := func() []byte {
		own := must(pki.NewAuthority())
		must(0, os.WriteFile(c.Certificate, own.Certificate, 0o600))
		must(0, os.WriteFile(c.Key, own.Key, 0o600))
		return must(tls.X509KeyPair(own.Certificate, own.Key)).Certificate[0]
	}
	first := renew()
	r := start(t, c)
	shown := func() []byte {
		dialer := tls.Dialer{Config: &tls.Config{ServerName: "sluice.example.org", InsecureSkipVerify: true}}
		conn := must(dialer.DialContext(t.Context(), "tcp", r.address)).(*tls.Conn)
		defer func() { _ = conn.Close() }()
		return conn.ConnectionState().PeerCertificates[0].Raw
	}
	must(0, os.WriteFile(c.Key, []byte("half written"), 0o600))
	r.until("the damaged key has been noticed", func() bool {
		if !slices.Equal(shown(), first) {
			t.Fatal("the operator's certificate is not shown")
		}
		r.log.mu.Lock()
		defer r.log.mu.Unlock()
		return strings.Contains(r.log.String(), "last good certificate")
	})
	second := renew()
	r.until("the renewed certificate is shown", func() bool { return slices.Equal(shown(), second) })
	if metrics := r.text(http.MethodGet, "/metrics"); !bytes.Contains(metrics, []byte("sluice_certificate_expiry_timestamp_seconds")) {
		t.Error("its expiry is not among the metrics")
	}
}
