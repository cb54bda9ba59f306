package cli

import (
	"testing"
	"time"
)

var durations = map[string]time.Duration{
	"7d": 7 * day, "7D": 7 * day, "1d12h": 36 * time.Hour, "90s": 90 * time.Second, " 1h30m ": 90 * time.Minute, "0": 0,
	"": -1, "d": -1, "7": -1, "-1h": -1, "-1d": -1, "1d-1h": -1, "1.5d": -1, "1h1d": -1, "99999d": -1, "soon": -1,
}

func TestDurations(t *testing.T) {
	for text, want := range durations {
		d := duration(-1)
		if err := d.Set(text); time.Duration(d) != want || (err != nil) != (want < 0) {
			t.Errorf("%q is read as %v, %v", text, time.Duration(d), err)
		}
	}
}

func FuzzDuration(f *testing.F) {
	for text := range durations {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var d, again duration
		if d.Set(text) == nil && (d < 0 || d <= duration(36500*day) && (again.Set(d.String()) != nil || again != d)) {
			t.Errorf("%q is read as %v, and that as %v", text, &d, &again)
		}
	})
}
