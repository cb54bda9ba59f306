package program_test

import (
	"bytes"
	"encoding/json"
	"slices"
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/packet"
	"sluice/internal/policytest"
	"sluice/internal/program"
)

func TestADecoderGivesWhatDecodeGives(t *testing.T) {
	t.Parallel()
	r := policytest.Seed(1)
	draft, shared := policytest.NewDraft(r, 1, 30).WithLists(r), 0
	var decoder program.Decoder
	var last *program.Table
	for range 10 {
		draft = draft.Edit(r)
		revision, err := analyze.Load(draft.Files(), nil)
		if err != nil {
			t.Fatal(err)
		}
		p := revision.Devices["d0"].Program
		if last != nil {
			odd := program.Rule{Action: packet.Pass, Comment: `}{"id":"\`}.Seal()
			p = p.WithGates([]program.Gate{{Stage: program.Filter, Outcome: packet.Pass, Was: last.WithRules(append(slices.Clone(last.Rules), odd))}})
		}
		data := p.Encode()
		if plain, err := json.Marshal(p); err != nil || !bytes.HasSuffix(data, append(plain, '}')) {
			t.Fatalf("Encode does not write what the library does: %v", err)
		}
		got, err := decoder.Decode(data)
		if err != nil || !bytes.Equal(got.Encode(), data) {
			t.Fatalf("the program does not read back: %v", err)
		}
		if last != nil && got.Gates[0].Was.Rules[0] == last.Rules[0] {
			shared++
		}
		last = got.Tables[program.Filter]

		// A rule that keeps its ID but not its content must not pass for the one that is known.
		for _, damaged := range [][]byte{bytes.Replace(data, []byte(`"action":{"verb":"accept"`), []byte(`"action":{"verb":"drop"`), 1), data[:r.IntN(len(data))]} {
			if _, err := decoder.Decode(damaged); err == nil {
				t.Fatal("a damaged program was taken")
			}
		}
	}
	if shared != 9 {
		t.Errorf("%d of 9 programs shared rules with the one before", shared)
	}
}
