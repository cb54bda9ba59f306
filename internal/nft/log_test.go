package nft

import (
	"encoding/hex"
	"testing"
)

const (
	v4 = "4500003c00004000400600000a0000010a000002"
	v6 = "20010db800000000000000000000000120010db8000000000000000000000002"
)

var headers = map[string]string{
	v4 + "c0000016": "10.0.0.1 -> 10.0.0.2 tcp/22",
	"4600003c00004000401100000a0000010a00000201010101" + "c0000035": "10.0.0.1 -> 10.0.0.2 udp/53",
	"4500003c000000b9400600000a0000010a000002" + "c0000016":         "10.0.0.1 -> 10.0.0.2 tcp/0 from port 0",
	v4 + "c0": "10.0.0.1 -> 10.0.0.2 tcp/0 from port 0",
	"6000000000100040" + v6 + "2c00000000000000" + "0600000100000000" + "c0000050": "2001:db8::1 -> 2001:db8::2 tcp/80",
	"6000000000102c40" + v6 + "060000b900000000" + "c0000050":                      "2001:db8::1 -> 2001:db8::2 tcp/0 from port 0",
	"6000000000103c40" + v6 + "06ff000000000000" + "c0000050":                      "2001:db8::1 -> 2001:db8::2 tcp/0 from port 0",
}

func TestHeadersAreReadPastOptionsAndNotPastTheEnd(t *testing.T) {
	for text, want := range headers {
		data, _ := hex.DecodeString(text)
		if h, ok := parseHeader(data); !ok || h.String() != want {
			t.Errorf("%s is read as %v, want %s", text, h, want)
		}
	}
}

func FuzzLoggedPacket(f *testing.F) {
	for text := range headers {
		data, _ := hex.DecodeString(text)
		var m messages
		m.bytes(loggedPayload, data)
		f.Add(m.data)
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if h, ok := parseHeader(data); ok && (!h.Src.IsValid() || h.Src.BitLen() != h.Dst.BitLen()) {
			t.Errorf("a header of mixed families: %v", h)
		}
		if p, ok := parseLogged(data); ok && p.Asked.Dst.BitLen() != p.Header.Src.BitLen() {
			t.Errorf("a flow of mixed families: %+v", p)
		}
	})
}

// Other programs decide what a dump holds.
func FuzzDumpedRule(f *testing.F) {
	r := newRule("", isKnown, source.address(4).in("s", true), count, accept.stmt())
	var m messages
	m.expressions(r.stmts)
	f.Add(m.data)
	f.Fuzz(func(t *testing.T, data []byte) {
		if r.isDumpedAs(data) && len(attributes(data).values()) != len(attributes(m.data).values()) {
			t.Error("a rule of another length passes for it")
		}
	})
}
