package analyze_test

import (
	"os"
	"path/filepath"
	"testing"

	"sluice/internal/analyze"
)

func TestExamplesPassWithoutWarnings(t *testing.T) {
	paths, _ := filepath.Glob("../../examples/*.yaml")
	if len(paths) == 0 {
		t.Fatal("found no example")
	}
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		r, err := analyze.Check(named(string(data)), nil)
		if err != nil {
			t.Errorf("%s: %v", path, err)
		} else if warnings := r.Warnings(); len(warnings) > 0 {
			t.Errorf("%s: %v", path, warnings)
		}
	}
}
