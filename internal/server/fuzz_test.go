package server

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"
	"time"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
	"sluice/internal/rollout"
	"sluice/internal/store"
)

func fuzzDraft() *draft {
	revision := must(analyze.Load([]policy.File{{Name: "policy.yaml", Text: twoHosts}}, nil))
	return &draft{revision: revision, fleet: &rollout.Fleet{Devices: map[string]rollout.Device{}}}
}

func FuzzJoin(f *testing.F) {
	for _, seed := range []string{`{"name": "web-1"}`, `{"name": "web-main"}`, `{"hostname": "eu-1.example.org"}`, `{"hostname": "*"}`, `{}`} {
		f.Add(seed)
	}
	d := fuzzDraft()
	f.Fuzz(func(t *testing.T, text string) {
		var join api.Join
		if json.Unmarshal([]byte(text), &join) != nil {
			return
		}
		name, err := d.nameFor(store.Invitation{Device: "web-*"}, join)
		if err == nil && (!policy.IsDeviceName(name) || d.revision.Policy.Match(name).Name != "web-*") || err != nil && join.Name == "" {
			t.Errorf("%+v is given the name %q, %v", join, name, err)
		}
	})
}

func FuzzBlocks(f *testing.F) {
	for _, seed := range []string{"192.0.2.1", "2001:db8::/32", "10.0.0.1 - 10.0.0.9", "::ffff:1.2.3.4", "fe80::1%eth0", "1.2.3.4-::1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		blocks, err := parseBlocks(api.BlockRequest{Addresses: []string{text}})
		if err != nil {
			return
		}
		var stored ledger
		blocks[0].Since = time.Now()
		must(0, json.Unmarshal(must(json.Marshal(ledger{Blocks: blocks})), &stored))
		if blocks[0].Addrs.Len() != 1 || !stored.Blocks[0].Addrs.Equal(blocks[0].Addrs) {
			t.Errorf("%q is read as %v, and stored as %v", text, blocks[0].Addrs, stored.Blocks[0].Addrs)
		}
	})
}

func FuzzCountValues(f *testing.F) {
	for _, seed := range []string{`{"a": [1, 2, {}], "b\\": "\",{["}`, `[[],[]]`, `"x"`} {
		f.Add(seed)
	}
	var inside func(v any) int
	inside = func(v any) (n int) {
		list, _ := v.([]any)
		object, _ := v.(map[string]any)
		for _, member := range slices.AppendSeq(list, maps.Values(object)) {
			n += 1 + inside(member)
		}
		return n
	}
	f.Fuzz(func(t *testing.T, text string) {
		var v any
		if json.Unmarshal([]byte(text), &v) == nil && countValues([]byte(text)) < inside(v) || countValues(must(json.Marshal(text))) != 0 {
			t.Errorf("%q is miscounted", text)
		}
	})
}
