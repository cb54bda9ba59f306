package api

import (
	"encoding/json"
	"reflect"
	"testing"

	"sluice/internal/addrset"
)

func FuzzJoinToken(f *testing.F) {
	whole := JoinToken{Servers: []string{"192.0.2.1:7443"}, Pin: "pin", Secret: "secret"}.String()
	for _, seed := range []string{whole, whole[:20] + "\r\n " + whole[20:], whole[:30], "sluice1.e30", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		token, err := ParseJoinToken(text)
		if again, _ := ParseJoinToken(token.String()); err == nil && (len(token.Servers) == 0 || !reflect.DeepEqual(again, token)) {
			t.Errorf("%q is read as %+v, and that as %+v", text, token, again)
		}
	})
}

func FuzzContext(f *testing.F) {
	for _, seed := range []string{`{"server": "https://[::1]:7443", "servers": ["https://b"], "ca": "x"}`, `{"server": "http://a"}`, `{"server": "https://:1"}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var c Context
		if json.Unmarshal([]byte(text), &c) != nil {
			return
		}
		if client, err := c.Client(); err == nil && (len(client.servers) != 1+len(c.Servers) || client.tls.InsecureSkipVerify) {
			t.Errorf("%q gives a client for %v", text, client.servers)
		}
	})
}

func FuzzSetUpdate(f *testing.F) {
	held := addrset.MustParse("192.0.2.0/24", "2001:db8::/32")
	f.Add(`{"base": "x", "removed": "192.0.2.128/25", "added": "10.0.0.1-10.0.0.9 ::1"}`)
	f.Add(`{"added": "192.0.2.0/24 2001:db8::/32", "checksum": "` + held.Checksum() + `"}`)
	f.Fuzz(func(t *testing.T, text string) {
		var u SetUpdate
		if json.Unmarshal([]byte(text), &u) != nil {
			return
		}
		if members, _ := u.Apply(held); !members.Covers(u.Added) || members.Overlaps(u.Removed.Minus(u.Added)) && u.Base != "" {
			t.Errorf("%q gives %v", text, members)
		}
	})
}
