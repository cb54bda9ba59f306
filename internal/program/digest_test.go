package program_test

import (
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/policytest"
	"sluice/internal/program"
)

func TestDigestsAreThoseOfTheJSON(t *testing.T) {
	classifiers := []program.Classifier{{}, {Own: []program.Class{}}, {Links: []program.Link{{Pattern: "<\"é\n", Classes: []program.Class{{Zones: []string{}}}}}}}
	for seed := range 30 {
		r, err := analyze.Load(policytest.NewDraft(policytest.Seed(seed), 2, 8).Files(), nil)
		if err != nil {
			t.Fatal(err)
		}
		for _, c := range r.Devices {
			for _, table := range c.Program.Tables {
				classifiers = append(classifiers, table.Source, table.Dest)
				for _, rule := range table.Rules {
					unsealed := *rule
					if unsealed.ID = ""; rule.ID != program.Digest(unsealed)[:16] {
						t.Fatalf("they differ for %+v", unsealed)
					}
				}
			}
		}
	}
	for _, c := range classifiers {
		if c.Digest() != program.Digest(c) {
			t.Fatalf("they differ for %+v", c)
		}
	}
}
