package server

import (
	"database/sql"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/pki"
	"sluice/internal/policy"
	"sluice/internal/resolve"
)

func TestWhatCannotBeStoredIsNotHandedOut(t *testing.T) {
	r := serving(t)
	agent := r.connect(r.enrol("db"))
	db := must(sql.Open("sqlite", filepath.Join(r.dir, "sluice.db")+"?_pragma=busy_timeout(30000)"))
	defer func() { _ = db.Close() }()
	must(db.ExecContext(t.Context(), `CREATE TRIGGER full_disk BEFORE INSERT ON history BEGIN SELECT RAISE(FAIL, 'disk is full'); END`))
	changed := strings.Replace(twoHosts, "tcp/5432", "tcp/3306", 1)
	refused(r, r.admin.Token, "POST /v1/apply", api.Proposal{Files: []policy.File{{Name: "p.yaml", Text: changed}}}, http.StatusInternalServerError, "was not made")
	refused(r, r.admin.Token, "POST /v1/block", api.BlockRequest{Addresses: []string{"203.0.113.1"}}, http.StatusInternalServerError, "disk is full")
	if st := get[api.Status](r, "/v1/status"); st.Revision != 1 || !st.Converged || st.Blocks != 0 {
		t.Errorf("the failed changes left %+v", st)
	}
	must(db.ExecContext(t.Context(), `DROP TRIGGER full_disk`))
	r.apply(strings.Replace(twoHosts, "tcp/5432", "tcp/6379", 1))
	if h := next(t, agent.programs, nil); h.Serial != agent.report.Serial+1 || !strings.Contains(string(h.Program), "6379") {
		t.Errorf("the agent was handed %s", h.Program)
	}
}

func TestRestoredServerTakesNothingBack(t *testing.T) {
	t.Parallel()
	feeds := t.TempDir()
	list, backup := filepath.Join(feeds, "bad.txt"), filepath.Join(feeds, "backup")
	text := strings.Replace(twoHosts, "groups:\n", "groups:\n  bad: {type: feed, members: bad.txt}\n", 1) + `  - {action: drop, source: "net:+bad", dest: fw, priority: -1}` + "\n"
	must(0, os.WriteFile(list, []byte("203.0.113.1\n"), 0o600))
	r := start(t, Config{Sources: resolve.Config{FeedDir: feeds}})
	r.apply(text)
	db := r.connect(r.enrol("db"))
	r.connect(r.enrol("web-main")).hangUp()
	db.hangUp()
	r.until("both are offline", func() bool {
		return !slices.ContainsFunc(get[api.Status](r, "/v1/status").Devices, func(d api.DeviceStatus) bool { return d.Online })
	})
	do[api.BlockList](r, "POST /v1/block", api.BlockRequest{Addresses: []string{"203.0.113.50"}})
	must(0, os.WriteFile(backup, r.text(http.MethodPost, api.BackupRoute), 0o600))

	// After the backup, the device gets another block and newer members.
	do[api.BlockList](r, "POST /v1/block", api.BlockRequest{Addresses: []string{"203.0.113.60"}, For: time.Hour})
	sets, _ := follow[api.SetUpdates](r, db.credential, api.SetsRoute, api.Holdings{})
	held := api.Holdings{Blocks: next(t, sets, nil).Blocks.Entries, Checksums: map[string]string{"bad": addrset.MustParse("203.0.113.1", "203.0.113.3").Checksum()}}
	r.stop()
	must(0, os.Remove(list))

	restored := start(t, Config{Restore: backup, Sources: resolve.Config{FeedDir: feeds}})
	if st := must(try[api.Status](restored, r.admin.Token, "GET /v1/status", 0)); restored.admin.CA != r.admin.CA || st.Revision != 1 || len(st.WaitingFor) != 2 {
		t.Errorf("the server takes the backup's word for what devices run, or has lost its authority: %+v", st)
	}
	r = restored
	follow[api.Handout](r, db.credential, api.ProgramsRoute, db.report)
	sets, _ = follow[api.SetUpdates](r, db.credential, api.SetsRoute, held)
	if blocks := next(t, sets, nil).Blocks.Entries; len(blocks) != 2 || !blocks[1].Until.Equal(held.Blocks[1].Until) {
		t.Errorf("the device is left with the blocks %+v", blocks)
	}
	if blocks := get[api.BlockList](r, "/v1/blocks").Blocks; len(blocks) != 2 || !slices.Equal(blocks[1].Devices, []string{"db"}) {
		t.Errorf("an agent had a say about other devices: %+v", blocks)
	}
	must(0, os.WriteFile(list, []byte("203.0.113.1\n203.0.113.3\n203.0.113.5\n"), 0o600))
	do[api.Group](r, "POST /v1/groups/bad/refresh", api.Nothing{})
	isBad := func(u api.SetUpdate) bool { return u.Name == "bad" }
	if m := next(t, sets, func(m api.SetUpdates) bool { return slices.ContainsFunc(m.Groups, isBad) }); m.Groups[0].Added.Len() != 3 {
		t.Errorf("the device was sent the backup's members: %+v", m)
	}

	// A program that the device was still taking when the server was lost has the serial of the next one here.
	r.apply(text + "  - {action: drop, source: lan, dest: fw}\n")
	db.report.Serial, db.report.Program = db.report.Serial+1, "from the lost server"
	if r.tell(db); !strings.Contains(get[api.Status](r, "/v1/status").Devices[0].Error, "never issued") {
		t.Error("a program that the server never issued goes unnoticed")
	}
}

func TestOnlyAnOperatorsPolicyOverrulesAfterARestore(t *testing.T) {
	t.Parallel()
	text := strings.Replace(twoHosts, "10.1.0.3}", "10.1.0.3, modules: wiki}", 1) + "modules: {wiki: {listens: {port: 80, source: lan}}}\n"
	r, backup := start(t, Config{}), filepath.Join(t.TempDir(), "backup")
	r.apply(text)
	db, secret := r.connect(r.enrol("db")), r.invite("web-*", 5)
	must(0, os.WriteFile(backup, r.text(http.MethodPost, api.BackupRoute), 0o600))
	r.apply(strings.Replace(text, "tcp/5432", "tcp/3306", 1))
	r.confirm(db)
	r.stop()

	r = start(t, Config{Restore: backup})
	db.programs, _ = follow[api.Handout](r, db.credential, api.ProgramsRoute, db.report)
	do[api.Plan](r, "POST /v1/apply", api.Proposal{Settings: &api.SettingsChange{
		Device: "web-main", Module: "wiki", Kind: policy.Expose, Set: []analyze.Assignment{{Reference: "80", Values: []string{"ops"}}},
	}})
	do[json.RawMessage](r, "PUT /api/v1/address-groups/more", map[string]any{"name": "more", "type": "static", "members": []string{"192.0.2.99"}})
	r.until("Terraform's write is published", func() bool { return get[api.Status](r, "/v1/status").Revision == 3 })
	if d := get[api.Status](r, "/v1/status").Devices[0]; !strings.Contains(d.Error, "never issued") {
		t.Errorf("the device was taken back to the backup's rules: %+v", d)
	}
	returning := api.Join{Secret: secret, Credential: pki.NewSecret(), Name: "web-1", Unasked: true}
	refused(r, "", "POST "+api.JoinRoute, returning, http.StatusConflict, "restored from a backup")
	do[api.Joined](r, "POST "+api.JoinRoute, api.Join{Secret: secret, Credential: pki.NewSecret(), Name: "web-2"})

	r.apply(strings.Replace(text, "tcp/5432", "tcp/6379", 1))
	if h := next(t, db.programs, nil); h.Revision != 4 {
		t.Errorf("the device was handed revision %d", h.Revision)
	}
	do[api.Joined](r, "POST "+api.JoinRoute, returning)
}

func TestAPlanNamesTheGroupsThatGetOtherDevices(t *testing.T) {
	r := serving(t)
	for edit, want := range map[[2]string][]string{
		{"10.1.0.2}", "10.1.0.2, labels: {role: web}}"}: {"web"},
		{"10.1.1.0/24", "10.1.2.0/24"}:                  {"web"},
		{"  web-eu-*: {class: host}\n", ""}:             {"web"}, // Its machines fall under web-*.
		{"10.1.0.2}", "10.1.0.9, labels: {role: db}}"}:  nil,
	} {
		plan := do[api.Plan](r, "POST /v1/plan", api.Proposal{Files: []policy.File{{Name: "policy.yaml", Text: strings.Replace(twoHosts, edit[0], edit[1], 1)}}})
		if !slices.Equal(plan.Groups, want) || want != nil && !plan.Opens {
			t.Errorf("%q changes the groups %v, and opens: %t", edit, plan.Groups, plan.Opens)
		}
	}
}
