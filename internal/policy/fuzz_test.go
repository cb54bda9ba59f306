package policy_test

import (
	"errors"
	"fmt"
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

func FuzzCompose(f *testing.F) {
	for _, value := range oddValues {
		f.Add([]byte("services: " + value))
		f.Add([]byte("services: {a: {ports: [" + value + "]}}"))
		f.Add([]byte("services: {a: {ports: [{target: 80, published: 80, host_ip: " + value + "}]}}"))
	}
	f.Add([]byte(`services: {"a.b": {ports: !override ["[::1]:80-81:90-91/udp"]}, "no": {ports: [22:22]}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		files, err := policy.AttachCompose([]policy.File{{Name: "p.yaml", Text: "modules: {m: {compose: c.yaml}}"}}, func(policy.File, string) (policy.File, error) {
			return policy.NewFile("c.yaml", data)
		})
		if problems, _ := errors.AsType[policy.Problems](err); err != nil && (len(problems) == 0 || problems[0].File != "c.yaml" || problems[0].Remedy == "") {
			t.Fatalf("%q: incomplete error %v", data, err)
		}
		// What the client has taken, the server must take, also after an export.
		if err == nil {
			if _, err := policy.Parse([]policy.File{{Name: "export.yaml", Text: policy.Join(files)}}); err != nil {
				t.Fatalf("%q: %v", data, err)
			}
		}
	})
}

func TestLimitsAreRefusedByName(t *testing.T) {
	laughs := "groups:\n  g: {type: static, members: &a0 [10.0.0.1]}\n"
	for i := range 30 {
		laughs += fmt.Sprintf("  g%d: &m%[1]d {type: static, members: *a0, <<: [%s]}\n", i+1, strings.Repeat(fmt.Sprintf("*m%d, ", i), 9*min(i, 1)))
	}
	for text, want := range map[string]string{
		"rules: [" + strings.Repeat("1,", 4_000_000) + "]": "limit of 3000000 values",
		laughs: "aliases expand to more than",
		"rules: " + strings.Repeat("[", 1_000_000):                                                  "depth",
		"rules: [&r {action: drop, source: all, dest: all}" + strings.Repeat(", *r", 100_000) + "]": "more than 100000 rules",
	} {
		if _, err := policy.Parse([]policy.File{{Name: "p.yaml", Text: text}}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("no %q in %.300v", want, err)
		}
	}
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
