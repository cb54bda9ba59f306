package server

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"sluice/internal/api"
	"sluice/internal/packet"
)

func TestBlocks(t *testing.T) {
	r := serving(t)
	block := func(address string, devices ...string) api.BlockRequest {
		return api.BlockRequest{Addresses: []string{"203.0.113.99", address}, Devices: devices}
	}
	for address, why := range map[string]string{
		"192.0.2.5": "management (policy.yaml:9)", "198.51.100.0/24": "198.51.100.8/30 is a source of management", "0.0.0.0/0": "loopback", "10.1.1.1/16": "10.1.0.0/16", "example.org": "example.org",
	} {
		refused(r, r.admin.Token, "POST /v1/block", block(address), 422, why)
	}
	for _, pick := range []string{"bd", "role=db", "role=", "="} {
		refused(r, r.admin.Token, "POST /v1/block", block("10.1.9.9", pick), http.StatusNotFound, pick)
	}
	if blocks := get[api.BlockList](r, "/v1/blocks").Blocks; len(blocks) > 0 {
		t.Fatalf("refusals left %+v", blocks)
	}

	db := r.connect(r.enrol("db"), "10.1.0.2")
	db.hangUp()
	r.until("db is offline", func() bool { return !get[api.Status](r, "/v1/status").Devices[0].Online })
	sets, _ := follow[api.SetUpdates](r, db.credential, api.SetsRoute, api.Holdings{})
	sent := func(want string) *api.Blocks {
		t.Helper()
		var got []string
		blocks := next(t, sets, func(m api.SetUpdates) bool { return m.Blocks != nil }).Blocks
		for _, e := range blocks.Entries {
			got = append(got, e.Addrs.String())
		}
		if strings.Join(got, ", ") != want {
			t.Fatalf("db was sent %q, not %q", got, want)
		}
		return blocks
	}
	sent("")
	do[api.BlockList](r, "POST /v1/block", block("10.1.9.9", "role=web"))
	sent("")
	made := do[api.BlockList](r, "POST /v1/block", block("10.1.0.2/31")).Blocks
	db.report.Blocks = sent("203.0.113.99, 10.1.0.3").Version
	if r.tell(db); len(made[0].WaitingFor) != 1 || len(get[api.BlockList](r, "/v1/blocks").Blocks[3].WaitingFor) != 0 {
		t.Errorf("who has confirmed is not known: %+v", made)
	}
	refused(r, r.admin.Token, "POST /v1/unblock", block("10.1.0.3"), http.StatusNotFound, "there is one of 10.1.0.2/31")
	if lifted := do[api.Lifted](r, "POST /v1/unblock", block("10.1.9.9", "role=web")); len(lifted.Lifted) != 2 || len(lifted.Remaining) != 1 {
		t.Errorf("unblocking gave %+v", lifted)
	}

	// Blocking again sets a new end, and blocks outlast a revision and a restart.
	do[api.BlockList](r, "POST /v1/block", api.BlockRequest{Addresses: []string{"203.0.113.99"}, For: time.Nanosecond})
	r.apply(twoHosts + "# Edited.\n")
	r.stop()
	if blocks := get[api.BlockList](start(t, Config{Dir: r.dir}), "/v1/blocks").Blocks; len(blocks) != 1 || blocks[0].Address != "10.1.0.2/31" {
		t.Errorf("what is left is %+v", blocks)
	}
}

func TestNoisyDeviceNeitherFillsTheServerNorDrownsAnother(t *testing.T) {
	r := serving(t)
	quiet, noisy := r.enrol("db"), r.enrol("web-main")
	send := func(credential string, n int, verdict packet.Verb, comment string) {
		sent := api.Activity{Counters: &api.Counters{Rules: map[string]api.Hits{"not a rule": {Packets: 1}}}}
		for i := range n {
			sent.Packets = append(sent.Packets, api.LoggedPacket{Verdict: verdict, Comment: comment, Protocol: packet.TCP, DestPort: uint16(i), Source: netip.IPv6Loopback(), Dest: netip.IPv6Loopback()})
		}
		must(try[api.Nothing](r, credential, "POST "+api.ActivityRoute, sent))
	}
	cursor := get[api.Log](r, "/v1/log").Cursor
	send(quiet, 3, packet.Accept, strings.Repeat("é", 100_000))
	for range 5 {
		send(noisy, api.MaxLoggedPackets+1, packet.Drop, "")
	}
	var all []api.LogEntry
	for range 4 {
		page := get[api.Log](r, fmt.Sprintf("/v1/log?limit=700&cursor=%d", cursor))
		all, cursor = append(all, page.Packets...), page.Cursor
	}
	if len(all) != 3+maxLoggedPerDevice || all[0].Device != "db" || len(all[0].Comment) > 300 {
		t.Errorf("the log has %d packets", len(all))
	}
	if last, denied := get[api.Log](r, "/v1/log?device=db&limit=1").Packets, get[api.Log](r, "/v1/log?device=db&denied=true").Packets; len(last) != 1 || last[0].DestPort != 2 || denied != nil {
		t.Errorf("the last is %+v, and the denied ones are %+v", last, denied)
	}
}

func TestMetricsFollowARollout(t *testing.T) {
	r := serving(t)
	db, web := r.connect(r.enrol("db")), r.connect(r.enrol("web-main"))
	shows := func(lines ...string) {
		t.Helper()
		for _, line := range lines {
			want, absent := strings.CutPrefix(line, "not ")
			r.until(line, func() bool {
				return strings.Contains(string(r.text(http.MethodGet, "/metrics")), "\nsluice_"+want+"\n") != absent
			})
		}
	}
	shows("issuer 1", "converged 1", "convergence_lag_seconds 0", "hold_age_seconds 0", `devices{phase="converged"} 2`, `group_stale{group="web"} 0`)

	// A paused device may be permitting anything, so an opening on another waits for it.
	web.report.Pause, web.report.Drift.Repairs = &api.Pause{}, 3
	r.tell(web)
	plan := r.apply(twoHosts + "  - {action: accept, source: fw, dest: lan, service: dns, devices: db}\n")
	r.confirm(db)
	shows(`device_paused{device="web-main"} 1`, `device_drift_repairs_total{device="web-main"} 3`, "converged 0", "not convergence_lag_seconds 0", "not hold_age_seconds 0")
	if st := get[api.Status](r, "/v1/status"); !plan.Staged || st.Devices[1].Pause == nil || st.Devices[1].Drift.Repairs != 3 || len(st.Devices[0].HeldFor) != 1 {
		t.Errorf("the status is %+v", st)
	}
	web.report.Pause = nil
	r.tell(web)
	r.confirm(db)
	shows("converged 1", "hold_age_seconds 0", "not rollout_duration_seconds_count 0")

	page, alerts := string(must(os.ReadFile("../../docs/monitoring.md"))), string(must(os.ReadFile("../../packaging/prometheus/alerts.yml")))
	served := string(r.text(http.MethodGet, "/metrics")) + "# TYPE sluice_certificate_expiry_timestamp_seconds gauge"
	for _, name := range regexp.MustCompile(`sluice_\w+`).FindAllString(page+alerts, -1) {
		if !strings.Contains(served, "# TYPE "+name+" ") && !strings.HasPrefix(name, "sluice_agent_") {
			t.Errorf("%s is described, but not served", name)
		}
	}
	for _, m := range regexp.MustCompile(`# TYPE (sluice_\w+)`).FindAllStringSubmatch(served, -1) {
		if !strings.Contains(page, "`"+m[1]+"`") {
			t.Errorf("%s is served, but not described", m[1])
		}
	}
}
