package scenario_test

import (
	"testing"
	"time"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// BenchmarkSimulate times whole runs with 32 requests running: scheduling, projecting with the
// built-in model, a record of each token, and the figures, but no files. Linear growth
// shows as a ratio of 10 between ten times the requests and one.
func BenchmarkSimulate(b *testing.B) {
	spec := model.Spec{Model: "qwen3-32b", Device: "b300", TP: 4, TokenBudget: 8192, MaxRequests: 32}
	m, err := scenario.Open(perfmodel.Flags{}, spec, func(model.Warning) error { return nil })
	if err != nil {
		b.Fatal(err)
	}
	prompts, _ := load.ParseLength("100-8000")
	outputs, _ := load.ParseLength("100-2000")
	for _, c := range []struct {
		name        string
		concurrency int
	}{{"closed-loop", 32}, {"all-queued", 0}} {
		b.Run(c.name, func(b *testing.B) {
			var steps float64
			var took [2]time.Duration
			for b.Loop() {
				for i, requests := range []int{2000, 20_000} {
					start := time.Now()
					s, err := scenario.Run(b.Context(), *m, scenario.Job{Workload: load.Options{
						Requests: requests, Concurrency: c.concurrency, PromptTokens: prompts, OutputTokens: outputs}})
					if err != nil || s.Completed != requests || s.Ending.Figures[0].Key != "steps" {
						b.Fatal(s, err)
					}
					took[i] += time.Since(start)
					steps += s.Ending.Figures[0].Value
				}
			}
			b.ReportMetric(steps/(took[0]+took[1]).Seconds(), "steps/s")
			b.ReportMetric(float64(took[1])/float64(took[0]), "x-time-for-10x-requests")
		})
	}
}
