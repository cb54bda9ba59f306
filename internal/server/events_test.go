package server

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"sluice/internal/api"
)

// In a storm, reports are answered before they are stored. An agent never repeats one that was answered.
func TestAnAnsweredReportOutlastsAFailedCommit(t *testing.T) {
	t.Parallel()
	r, fleet := start(t, Config{}), "zones: {net: {default: true}}\ndevices:\n"
	voices := map[string]*voice{}
	for i := range 4 * stormEvents {
		voices[fmt.Sprint("d", i)], fleet = nil, fleet+fmt.Sprintf("  d%d: {class: host}\n", i)
	}
	r.apply(fleet)
	for name := range voices {
		voices[name] = r.connect(r.enrol(name))
	}
	r.apply(fleet + "rules: {action: accept, source: net, dest: fw, service: ssh}\n")
	for _, v := range voices {
		h := next(t, v.programs, func(h api.Handout) bool { return h.Revision == 2 })
		var envelope struct{ Hash string }
		must(0, json.Unmarshal(h.Program, &envelope))
		v.report.Serial, v.report.Program = h.Serial, envelope.Hash
	}

	// The first commit waits for this transaction, while the others queue. Then all of them fail.
	db := must(sql.Open("sqlite", filepath.Join(r.dir, "sluice.db")+"?_pragma=busy_timeout(60000)"))
	defer func() { _ = db.Close() }()
	tx := must(db.BeginTx(t.Context(), nil))
	must(tx.ExecContext(t.Context(), `CREATE TRIGGER broken BEFORE INSERT ON devices BEGIN SELECT RAISE(FAIL, 'broken'); END`))
	var reports sync.WaitGroup
	answered := make(chan string, len(voices))
	for name, v := range voices {
		reports.Go(func() {
			if _, err := try[api.Nothing](r, v.credential, "POST "+api.ReportRoute, v.report); err == nil {
				answered <- name
			}
		})
	}
	r.until("a report is answered", func() bool { return len(answered) > 0 })
	must(0, tx.Commit())
	reports.Wait()
	close(answered)
	r.until("a commit has failed", func() bool {
		r.log.mu.Lock()
		defer r.log.mu.Unlock()
		return strings.Contains(r.log.String(), "could not be stored")
	})
	must(db.ExecContext(t.Context(), `DROP TRIGGER broken`))
	for name := range answered {
		r.until(name+" has confirmed", func() bool { return !slices.Contains(get[api.Progress](r, "/v1/progress").WaitingFor, name) })
	}
}
