package schema_test

import (
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/jsonschema-go/jsonschema"
	"go.yaml.in/yaml/v4"

	"sluice/internal/policytest"
	"sluice/internal/schema"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// asJSON reads YAML as an editor does, with every key a string.
func asJSON(v any) any {
	switch v := v.(type) {
	case map[any]any:
		out := map[string]any{}
		for key, value := range v {
			out[fmt.Sprint(key)] = value
		}
		return asJSON(out)
	case map[string]any:
		for key, value := range v {
			v[key] = asJSON(value)
		}
	case []any:
		for i := range v {
			v[i] = asJSON(v[i])
		}
	}
	return v
}

func validator(t *testing.T) func(text string) error {
	var printed jsonschema.Schema
	if err := json.Unmarshal(must(json.Marshal(schema.Policy())), &printed); err != nil {
		t.Fatal(err)
	}
	resolved := must(printed.Resolve(nil))
	return func(text string) error {
		var doc any
		if err := yaml.Unmarshal([]byte(text), &doc); err != nil {
			return err
		}
		return resolved.Validate(asJSON(doc))
	}
}

func TestValidPoliciesFit(t *testing.T) {
	validate := validator(t)
	var texts []string
	for _, path := range must(filepath.Glob("../../examples/*.yaml")) {
		texts = append(texts, string(must(os.ReadFile(path))))
	}
	for _, page := range must(filepath.Glob("../../docs/*.md")) {
		for _, block := range regexp.MustCompile("(?ms)^```yaml\n(.*?)^```$").FindAllStringSubmatch(string(must(os.ReadFile(page))), -1) {
			texts = append(texts, block[1])
		}
	}
	for seed := range 30 {
		texts = append(texts, policytest.NewDraft(policytest.Seed(seed), 2, 6).Files()[0].Text)
	}
	for _, text := range append(texts, "rules: {action: ACCEPT, source: no, dest: fw, log: yes, family: 4}") {
		if err := validate(text); err != nil {
			t.Errorf("%v\n%s", err, text)
		}
	}
}

func TestMistakesDoNotFit(t *testing.T) {
	validate := validator(t)
	for _, text := range []string{"rule: []", "rules: [{action: allow, source: a, dest: b}]", "devices: {a: {}}", "zones: {a: {subnet: 10.0.0.0/8}}", "devices: {a: {class: host, modules: {m: {port: {}}}}}"} {
		if validate(text) == nil {
			t.Errorf("%s fits", text)
		}
	}
}

// The reader lists the keys that it takes in calls of only. A key that is added there must be added here.
func TestTheSchemaHasTheReadersKeys(t *testing.T) {
	described := map[string]bool{}
	var walk func(*jsonschema.Schema)
	walk = func(s *jsonschema.Schema) {
		if s == nil {
			return
		}
		for name := range s.Properties {
			described[name] = true
		}
		for _, sub := range slices.Concat(slices.Collect(maps.Values(s.Properties)), s.AnyOf, []*jsonschema.Schema{s.Items, s.AdditionalProperties}) {
			walk(sub)
		}
	}
	walk(schema.Policy())

	// These are not written out in such a call.
	read := map[string]bool{"ports": true, "expose": true}
	for name := range schema.Policy().Properties {
		read[name] = true
	}
	for _, path := range must(filepath.Glob("../policy/parse_*.go")) {
		ast.Inspect(must(parser.ParseFile(token.NewFileSet(), path, nil, 0)), func(n ast.Node) bool {
			call, ok := n.(*ast.CallExpr)
			if !ok {
				return true
			}
			name := fmt.Sprint(call.Fun)
			if selector, ok := call.Fun.(*ast.SelectorExpr); ok {
				name = selector.Sel.Name
			}
			if name == "only" || name == "members" || name == "append" && strings.Contains(fmt.Sprint(call.Args[0]), "keys") {
				for _, arg := range call.Args {
					if literal, ok := arg.(*ast.BasicLit); ok {
						read[must(strconv.Unquote(literal.Value))] = true
					}
				}
			}
			return true
		})
	}
	if diff := cmp.Diff(read, described); diff != "" {
		t.Errorf("the reader's keys (-) and the schema's (+) differ:\n%s", diff)
	}
}
