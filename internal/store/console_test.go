package store

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"sluice/internal/api"
)

func TestSessionsAreSharedAndBounded(t *testing.T) {
	onBoth(t, func(t *testing.T, open opener) {
		one, other := open.must(t), open.must(t)
		ada, bob := Credential{Hash: "a", Name: "ada", Role: api.AdminRole}, Credential{Hash: "b", Name: "bob", Role: api.ReadRole}
		must(0, one.Write(t.Context(), func(tx *Tx) {
			tx.Grant(ada)
			tx.Grant(bob)
			tx.StartSession("bob's", bob, time.Now().Add(time.Minute))
			for i := range maxSessions + 1 {
				tx.StartSession(fmt.Sprint(i), ada, time.Now().Add(time.Duration(i+1)*time.Hour))
			}
			tx.EndSession("2")
		}))
		for session, want := range map[string]string{"0": "", "1": "ada", "2": "", fmt.Sprint(maxSessions): "ada", "bob's": "bob", "a": ""} {
			if c, err := other.Session(t.Context(), session); c.Name != want || errors.Is(err, ErrNotFound) != (want == "") {
				t.Errorf("session %s is of %q, and not %q: %v", session, c.Name, want, err)
			}
		}
	})
}

func TestEventsByAction(t *testing.T) {
	onBoth(t, func(t *testing.T, open opener) {
		s := open.must(t)
		must(0, s.Write(t.Context(), func(tx *Tx) {
			for _, action := range []api.Action{api.Applied, api.RolledBack, api.Blocked, api.Applied, api.Applied} {
				tx.Record(api.Event{Action: action})
			}
		}))
		got := ""
		for _, e := range must(s.Events(t.Context(), 5, 2, api.Applied, api.RolledBack)) {
			got += fmt.Sprintf("%d %s, ", e.Position, e.Action)
		}
		if got != "4 apply, 2 rollback, " {
			t.Errorf("the events are %s", got)
		}
	})
}
