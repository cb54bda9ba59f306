package program_test

import (
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/policytest"
	"sluice/internal/program"
)

func TestTheJudgeTakesTheFirstMatchInLongLists(t *testing.T) {
	t.Parallel()
	matched := 0
	for seed := range 6 {
		r := policytest.Seed(seed)
		revision, err := analyze.Load(policytest.NewDraft(r, 1, 6).WithLists(r).Files(), nil)
		if err != nil {
			t.Fatal(err)
		}
		p := revision.Devices["d0"].Program
		judge, table := program.NewJudge(p, policytest.Members(r)), p.Tables[program.Filter]
		var alone []*program.Table
		for _, rule := range table.Rules {
			alone = append(alone, table.WithRules([]*program.Rule{rule}))
		}
		for range 200 {
			f := policytest.Flow(r)
			var want *program.Rule
			for i := 0; i < len(alone) && want == nil; i++ {
				_, want = judge.DecideBy(alone[i], f)
			}
			if _, got := judge.DecideBy(table, f); got != want {
				t.Fatalf("seed %d, %+v: got %+v, want %+v", seed, f, got, want)
			}
			if want != nil && want.Comment != "" {
				matched++
			}
		}
	}
	if matched < 100 {
		t.Errorf("only %d flows matched a rule of the lists", matched)
	}
}
