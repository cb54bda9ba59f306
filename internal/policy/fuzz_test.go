package policy_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"sluice/internal/policy"
	"sluice/internal/policytest"
)

// parseAnything holds the reader to its contract: a policy, or problems that each have a place, a cause and a remedy.
func parseAnything(t *testing.T, data []byte) {
	file, err := policy.NewFile("p.yaml", data)
	if err == nil {
		_, err = policy.Parse([]policy.File{file})
	}
	problems, _ := errors.AsType[policy.Problems](err)
	if err != nil && len(problems) == 0 {
		t.Fatalf("%q: the error lists no problem: %v", data, err)
	}
	for _, p := range problems {
		if p.File != "p.yaml" || p.Line < 1 || p.Column < 1 || p.Message == "" || p.Remedy == "" {
			t.Fatalf("%q: incomplete problem %#v", data, p)
		}
	}
}

var oddValues = []string{
	"", "~", "[]", "{}", "[[a]]", "{a: b}", "[~]", `""`, `"a; b"`, "*x", "&x [*x]", "&x {<<: *x}", "!a", "!!int a", "022", "no", "fw", "all",
	`"all:"`, `"a:+"`, `"a:&"`, `"::ffff:1.2.3.4"`, `"fe80::1%eth0"`, "0.0.0.0/0", "-1", "99999999999999999999", "é",
}

func FuzzParse(f *testing.F) {
	examples, _ := filepath.Glob("../../examples/*.yaml")
	for _, path := range examples {
		data, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(data)
	}
	for _, value := range oddValues {
		f.Add([]byte(value))
		f.Add([]byte("zones: " + value + "\nrules: " + value))
	}
	f.Add([]byte("\xff\xfez\x00:\x00\x00\xd8"))
	f.Add([]byte(policytest.NewDraft(policytest.Seed(1), 2, 4).Files()[0].Text))
	f.Fuzz(parseAnything)
}

// Random bytes seldom get past the YAML reader, so this swaps single values in valid policies.
func TestOddValuesAreRefusedInPlace(t *testing.T) {
	for seed := range 1000 {
		r := policytest.Seed(seed)
		parts := strings.Split(policytest.NewDraft(r, 1, 2).Files()[0].Text, ": ")
		i := 1 + r.IntN(len(parts)-1)
		end := strings.IndexAny(parts[i], ",}\n")
		if strings.HasPrefix(parts[i], "[") {
			end = strings.LastIndex(parts[i], "]") + 1
		}
		parts[i] = policytest.Pick(r, oddValues...) + parts[i][max(end, 0):]
		parseAnything(t, []byte(strings.Join(parts, ": ")))
	}
}
