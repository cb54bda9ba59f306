package server

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
)

func TestViewsDoNotGrowWithTheFleet(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	var text strings.Builder
	text.WriteString("zones:\n  net: {default: true}\n")
	for i := range 30 {
		fmt.Fprintf(&text, "  z%02d: {subnets: 10.%[1]d.0.0/16}\n", i)
	}
	text.WriteString("devices:\n")
	for i := range 2000 {
		fmt.Fprintf(&text, "  h%04d: {class: host, addresses: 10.1.%d.%d, labels: {rack: r%02d}}\n", i, i/200, i%200+1, i%20)
	}
	r.apply(text.String())
	r.enrol("h1000")
	healthy, drifted := r.connect(r.enrol("h0000")), r.connect(r.enrol("h1999"))
	drifted.report.Drift = api.Drift{Repairs: 1, Last: time.Now()}
	r.tell(drifted)
	r.tell(healthy)

	for query, want := range map[string]string{
		"limit=3":                           "2000 from 0: h1999[drift] h1000[offline] h0001[]",
		"limit=3&offset=5000":               "2000 from 1998: h1998[] h0000[]",
		"standing=healthy":                  "1 from 0: h0000[]",
		"search=RACK%3Dr19+10.1.9.&limit=2": "10 from 0: h1999[drift] h1819[]",
		"search=offline":                    "1 from 0: h1000[offline]",
		"search=zone%3Dz01+h000&limit=1":    "10 from 0: h0001[]",
		"search=zone%3Dz02":                 "0 from 0:",
		"name=h100":                         "0 from 0:",
	} {
		page := get[api.FleetPage](r, "/v1/fleet?"+query)
		got := fmt.Sprintf("%d from %d:", page.Matching, page.Offset)
		for _, d := range page.Devices {
			got += fmt.Sprintf(" %s%v", d.Name, d.Troubles)
		}
		if got != want {
			t.Errorf("%s gives %s, and not %s", query, got, want)
		}
	}

	r.apply(text.String() + "rules: [{action: accept, source: net, dest: z01, service: https}]")
	for _, route := range []string{"fleet", "rollout", "events", "map", "matrix", "matrix/cell?source=net&dest=z01", "revisions/1", "revisions/2"} {
		if size := len(r.text(http.MethodGet, "/v1/"+route)); size > 32<<10 {
			t.Errorf("%s takes %d bytes", route, size)
		}
	}
	r.until("the matrix is whole", func() bool {
		return get[api.Matrix](r, "/v1/matrix").Pending+get[api.Matrix](r, "/v1/matrix?zones=NET,01").Pending == 0
	})
	if m := get[api.Matrix](r, "/v1/matrix"); len(m.Zones) != maxMatrixZones+1 || m.Omitted != 7 {
		t.Errorf("the matrix has %v, and %d more", m.Zones, m.Omitted)
	}
	if m := get[api.Matrix](r, "/v1/matrix?zones=NET,01"); fmt.Sprint(m.Zones, m.Rows[0][1]) != "[net z01 fw] {some https (tcp/443) false}" {
		t.Errorf("the matrix is %+v", m)
	}
	if opened := get[api.RevisionChanges](r, "/v1/revisions/2").Opened; opened.Total != 1 || opened.Flows[0].DevicesTotal != 2000 {
		t.Errorf("revision 2 opened %+v", opened)
	}
	refused(r, r.admin.Token, "GET /v1/revisions/3", 0, http.StatusNotFound, "from 1 to 2")
	refused(r, r.admin.Token, "GET /v1/matrix/cell?source=nett&dest=fw", 0, http.StatusNotFound, `did you mean "net"`)
	refused(r, r.admin.Token, "GET /v1/matrix?device=nobody", 0, http.StatusNotFound, "unknown device")
}

func TestEventsArePaged(t *testing.T) {
	r := serving(t)
	do[api.BlockList](r, "POST /v1/block", api.BlockRequest{Addresses: []string{"203.0.113.9"}, Message: `"action":"apply"`})
	do[api.Plan](r, "POST /v1/apply", api.Proposal{Files: []policy.File{{Name: "policy.yaml", Text: twoHosts + "# Again."}}})
	do[api.Plan](r, "POST /v1/apply", api.Proposal{Rollback: 1})
	for query, want := range map[string]string{
		"":                                "rollback apply block apply false",
		"revisions=true&limit=2":          "rollback apply true",
		"revisions=true&limit=1&before=3": "apply false",
	} {
		page, got := get[api.Events](r, "/v1/events?"+query), ""
		for _, e := range page.Events {
			got += string(e.Action) + " "
		}
		if got += fmt.Sprint(page.More); got != want {
			t.Errorf("%q gives %s, and not %s", query, got, want)
		}
	}
}

func TestADegradedModuleIsTrouble(t *testing.T) {
	t.Parallel()
	const text = `
zones: {net: {default: true}}
modules: {forge: {containers: {app: {publish: ["2222:22"]}}, listens: [{port: 22, source: net}]}}
devices: {a: {class: host}, git: {class: host, modules: forge}}
`
	r := start(t, Config{})
	r.apply(text)
	move := []analyze.Assignment{{Reference: "2222", Values: []string{"222"}}}
	do[api.Plan](r, "POST /v1/apply", api.Proposal{Settings: &api.SettingsChange{Device: "git", Module: "forge", Kind: "ports", Set: move}})
	r.apply(strings.ReplaceAll(strings.ReplaceAll(text, "2222:22", "3000"), "port: 22", "port: 3000"))
	if first := get[api.FleetPage](r, "/v1/fleet").Devices[0]; fmt.Sprint(first.Troubles, first.Degraded) != "[degraded] [forge]" {
		t.Errorf("the first device is %+v", first)
	}
	if troubled := get[api.Rollout](r, "/v1/rollout").Troubled; troubled != 1 {
		t.Errorf("%d devices are in trouble", troubled)
	}
}
