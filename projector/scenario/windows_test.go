package scenario_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/plan"
	"stepcheck/projector/scenario"
)

// defaultLog returns the lines that vLLM would have printed of a step log, one each ten seconds,
// with or without a line for each request.
func defaultLog(steps []byte, kvTokens int, access bool) []byte {
	text := fmt.Appendf(nil, "INFO 07-20 01:59:00 [kv_cache_utils.py:1] GPU KV cache size: %d tokens\n", kvTokens)
	log, seen := openLog(steps, whole), map[string]bool{}
	var step model.Step
	var prompt, output, cached, asked float64
	for window := 1; log.Read(&step) == nil; {
		for ; step.Start.Value+step.Seconds > float64(10*window); window++ {
			totals := step.Batch.Totals()
			running := totals.Requests()
			if step.Start.Value > float64(10*window) {
				running, totals = 0, model.Totals{}
			}
			text = fmt.Appendf(text, "INFO %s [loggers.py:1] Engine 000: Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "+
				"Running: %d reqs, Waiting: %d reqs, GPU KV cache usage: %.1f%%, Prefix cache hit rate: %.1f%%\n",
				time.Date(2025, 7, 20, 2, 0, 10*window, 0, time.UTC).Format("01-02 15:04:05"), prompt/10, output/10, running, step.Queue.Value,
				100*step.KVUsage.Or(float64(totals.Context()+totals.Tokens())/float64(kvTokens)), 100*cached/max(asked, 1))
			prompt, output = 0, 0
		}
		totals := step.Batch.Totals()
		prompt, output, asked = prompt+float64(totals.PrefillTokens), output+float64(totals.Decodes), asked+float64(totals.PrefillTokens)
		for i, id := range step.IDs {
			if seen[id] {
				continue
			}
			seen[id], output, cached, asked = true, output+1, cached+float64(step.Batch[i].Context), asked+float64(step.Batch[i].Context)
			if access {
				text = append(text, "INFO:     127.0.0.1:5 - \"POST /v1/completions HTTP/1.1\" 200 OK\n"...)
			}
		}
	}
	return text
}

// The expected figures are those that the data's own README gives for the other two budgets.
func TestDefaultLinesForetellMeasuredBudgets(t *testing.T) {
	steps := measuredLog(t, "h100/chunk-1024.jsonl.gz")
	spec := model.Spec{Model: "qwen2.5-32b", Device: "h100-sxm", WeightBits: "fp8", KVBits: "fp8", Scheduling: "sync", TokenBudget: 1024}
	for _, access := range []bool{true, false} {
		for budget, want := range map[int]float64{512: 54.0, 8196: 433.8} {
			a := whatif(t, defaultLog(steps, 280_000, access), spec, whole, scenario.Target{Spec: model.Spec{TokenBudget: budget}})
			got := a.Figure("p99_itl_ms")
			t.Logf("access lines %t, budget %d: p99 ITL %.1f (%.1f), measured %.1f, %+.1f%%; %s", access, budget, got, a.Ranges["p99_itl_ms"], want, 100*(got/want-1), a.Grade)
			if !(math.Abs(got/want-1) <= 0.2) || a.Evidence != scenario.Rough {
				t.Error("off by more than 20%, or not rough")
			}
		}
	}
}

// Near saturation a slower step makes a far longer ITL, so the level is easily overshot.
func TestAFullServersLinesGiveBackTheirITL(t *testing.T) {
	spec := to("h100-sxm,model=qwen3-32b,tp=2").WithDefaults()
	w := load.Options{Rate: 3, Requests: 1800, PromptTokens: length("exp:3000,16000"), OutputTokens: length("exp:400,2000")}
	truth, steps, _ := simulate(t, spec, scenario.Target{}, w)
	a := whatif(t, defaultLog(steps, int(truth.Figure("kv_capacity_tokens")), true), spec, whole, to("load=1x"))
	if got, want := a.Figure("mean_itl_ms"), truth.Figure("mean_itl_ms"); !(math.Abs(got/want-1) < 0.06) {
		t.Errorf("mean ITL is %.1f ms, want %.1f; %v", got, want, a.Grade)
	}
}

// A plan keeps the hit rate of a default log, and its range reaches to the rate that is left with none.
func TestAPlanFromLinesWithHits(t *testing.T) {
	spec := to("h100-sxm,model=llama-3.1-8b").WithDefaults()
	w := load.Options{Rate: 8, Requests: 1200, PromptTokens: length("3500-4500"), PrefixTokens: 3000, Prefixes: 4, OutputTokens: load.Fixed(50)}
	run, steps, _ := simulate(t, spec, scenario.Target{}, w)
	source := lo.Must(scenario.OpenSource(openLog(defaultLog(steps, int(run.Figure("kv_capacity_tokens")), true), whole), spec, perfmodel.Flags{}))
	lo.Must0(source.ReadRequests(t.Context(), metrics.Options{}))
	job, on := scenario.Job{}, to("h100-sxm,max-num-batched-tokens=2048")
	job.Figures.Objective.TTFT = time.Second
	first := func(q plan.Question) *plan.Plan {
		q.On, q.GPUs, q.Job = []scenario.Target{on}, 1, job
		return lo.Must(q.Answer(t.Context())).Plans[0]
	}
	got := first(plan.Question{Source: source, Log: "log", Replay: "log"})
	w.Rate, w.Requests = 0, 0
	job.Workload = w
	hits := first(plan.Question{Source: scenario.NewSource(spec, perfmodel.Flags{})}).Rate
	job.Workload.PrefixTokens, job.Workload.Prefixes = 0, 0
	none := first(plan.Question{Source: scenario.NewSource(spec, perfmodel.Flags{})}).Rate
	if got.Evidence != scenario.Rough || math.Abs(got.Rate/hits-1) > 0.15 || got.RateRange[0] > none || got.RateRange[0] < none/2 {
		t.Errorf("%g req/s (%v), %v; the requests themselves give %g, and %g with no hits", got.Rate, got.RateRange, got.Grade, hits, none)
	}
}

// TestOracleOfWindows is TestOracle from the lines of a default log. It has a quarter of the cases.
func TestOracleOfWindows(t *testing.T) {
	var s score
	for seed := *oracleFirst; s.cases < *oracleCases/4; seed++ {
		rng := rand.New(rand.NewPCG(uint64(seed), 2))
		from, kind := oracleSources[rng.IntN(len(oracleSources))], []string{"plain", "shared prefixes", "bursts", "long prompts"}[seed%4]
		spec := lo.Must(scenario.ParseTarget(from)).WithDefaults()
		target := lo.Must(scenario.ParseTarget(oracleTargets[rng.IntN(len(oracleTargets))]))
		w := drawWorkload(t, rng, kind, spec)
		w.Requests = int(300 * w.Rate)
		truth, _, err := simulate(t, spec, target, w)
		if err != nil || spec.DP > 1 {
			continue
		}
		source, log, _ := simulate(t, spec, scenario.Target{}, w)
		got := whatif(t, defaultLog(log, int(source.Figure("kv_capacity_tokens")), true), spec, whole, target)
		if far, outside := s.add(got, truth); outside != "" || got.Evidence == scenario.Withheld {
			t.Logf("seed %d, %s on %s to %s: %s", seed, kind, from, target.Text, lo.CoalesceOrEmpty(outside, far))
		}
	}
	t.Logf("of %d cases %d are withheld; of the others, %d are near and %d within their ranges", s.cases, s.withheld, s.near, s.held)
	if 3*s.held < 2*(s.cases-s.withheld) {
		t.Error("under two thirds are within their ranges")
	}
}
