package plan_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/plan"
	"stepcheck/projector/scenario"
	"stepcheck/testdata/need"
)

// A problem asks for the most traffic on some GPUs.
type problem struct {
	model, device string
	experts       bool
	gpus          int
	budgets       []int
	job           scenario.Job
}

func seededProblem(seed uint64) problem {
	rng := rand.New(rand.NewPCG(seed, 21))
	pick := func(values ...string) string { return values[rng.IntN(len(values))] }
	p := problem{
		model: pick("llama-3.1-8b", "qwen3-32b", "qwen3-30b-a3b"), device: pick("h100-sxm", "h200", "b200"),
		gpus: 2 + rng.IntN(3), budgets: []int{256, 512, 1024, 2048, 4096, 8192, 16384},
	}
	p.experts = p.model == "qwen3-30b-a3b"
	p.job.Workload = load.Options{
		PromptTokens: lo.Must(load.ParseLength(pick("256", "500-1500", "exp:2000,16000", "4000"))),
		OutputTokens: lo.Must(load.ParseLength(pick("64", "100-300", "exp:300,2000"))),
		Requests:     []int{0, 2000}[seed%2], Seed: int64(seed),
	}
	p.job.Figures = metrics.Options{Objective: record.Objectives{
		TTFT: lo.Must(time.ParseDuration(pick("500ms", "1s", "3s"))), TPOT: lo.Must(time.ParseDuration(pick("20ms", "30ms", "60ms"))),
	}}
	return p
}

func (p problem) String() string {
	w := p.job.Workload
	return fmt.Sprintf("%s on %d %s, %s in, %s out, %s", p.model, p.gpus, p.device, w.PromptTokens, w.OutputTokens, p.job.Figures.Objective)
}

func (p problem) open(t scenario.Target, warn perfmodel.Warn) (*scenario.Server, error) {
	return scenario.NewSource(model.Spec{Model: p.model}, perfmodel.Flags{}).Open(t, warn)
}

func ignore(model.Warning) error { return nil }

func (p problem) firstPlan(t testing.TB, gpus int, rate float64, budgets []int) *plan.Plan {
	answer, err := plan.Question{
		On: []scenario.Target{lo.Must(scenario.ParseTarget(p.device))}, GPUs: gpus, Rate: rate, Budgets: budgets, Job: p.job,
		Open: p.open, Progress: func(int) {},
	}.Answer(t.Context())
	if err != nil || len(answer.Plans) == 0 {
		t.Fatalf("%s: %v, %+v", p, err, answer)
	}
	return answer.Plans[0]
}

// targets spells out every layout that leaves no room for another replica.
func (p problem) targets() (all []string) {
	engines := lo.Ternary(p.experts, []int{1, 2, 4}, []int{1})
	for _, shape := range lo.CrossJoin4([]int{1, 2, 4}, engines, []int{1, 2, 4}, lo.Uniq([]bool{false, p.experts})) {
		tp, dp, pp, ep := shape.Unpack()
		size := tp * dp * pp
		if size > p.gpus || ep && tp*dp == 1 {
			continue
		}
		replica := fmt.Sprintf("%s,tp=%d,dp=%d,pp=%d,expert-parallel=%t", p.device, tp, dp, pp, ep)
		all = append(all, fmt.Sprintf("%s,replicas=%d", replica, p.gpus/size))
		for _, split := range lo.CrossJoin3(lo.RangeFrom(1, p.gpus), []int{1, 2}, engines) {
			replicas, prefillTP, prefillDP := split.Unpack()
			if n := (p.gpus - replicas*size) / (prefillTP * prefillDP); n > 0 {
				all = append(all, fmt.Sprintf("%s,replicas=%d,prefill-replicas=%d,prefill-tp=%d,prefill-dp=%d", replica, replicas, n, prefillTP, prefillDP))
			}
		}
	}
	return lo.CrossJoinBy2(all, p.budgets, func(layout string, budget int) string {
		return fmt.Sprintf("%s,max-num-batched-tokens=%d", layout, budget)
	})
}

// best simulates every layout at the highest rate so far, and searches those that meet the SLO there.
func (p problem) best(t testing.TB, first *plan.Plan) (rate float64, text string) {
	job := lo.Must(scenario.Prepare(t.Context(), p.job))
	job.NoITL = true
	rate, text = first.Rate, first.Target
	for _, other := range p.targets() {
		server, err := p.open(lo.Must(scenario.ParseTarget(other)), ignore)
		if errors.As(err, new(*scenario.NoRoomError)) {
			continue
		} else if err != nil {
			t.Fatal(err)
		}
		trial, _ := lo.Must2(scenario.Try(t.Context(), *server, job, rate))
		if !trial.Met {
			continue
		}
		found := lo.Must(scenario.FindCapacity(t.Context(), *server, job, scenario.Hint{Rate: rate}))
		if found.Rate.Value > rate {
			rate, text = found.Rate.Value, other
		}
	}
	return rate, text
}

// check holds the first plan to the exhaustive search, and to a run with other arrivals and lengths.
func (p problem) check(t testing.TB, budgets []int) (shortfallPct, attainmentPct float64) {
	first := p.firstPlan(t, p.gpus, 0, budgets)
	rate, text := p.best(t, first)
	job := lo.Must(scenario.Prepare(t.Context(), p.job))
	job.Workload.Seed += 1000
	trial, _ := lo.Must2(scenario.Try(t.Context(), *first.Server, job, 0.97*first.Rate))
	shortfallPct = 100 * (1 - first.Rate/rate)
	t.Logf("%s\n  plan %g req/s: %s\n  best %g req/s: %s\n  with another seed: %.1f%%", p, first.Rate, first.Target, rate, text, trial.Attainment)
	if shortfallPct > 3 || trial.Attainment < 88 {
		t.Errorf("the plan is %.1f%% short of the best, and %.1f%% of its requests are good", shortfallPct, trial.Attainment)
	}
	return shortfallPct, trial.Attainment
}

func TestFirstPlanIsNearTheBest(t *testing.T) {
	need.Time(t)
	p := seededProblem(1)
	p.budgets = []int{512, 8192}
	p.check(t, p.budgets)
}

func TestCheapestPlanHasNoGPUToSpare(t *testing.T) {
	need.Time(t)
	const rate = 20
	p := seededProblem(1)
	p.budgets = []int{1024}
	cheapest := p.firstPlan(t, 0, rate, p.budgets)
	p.gpus = cheapest.GPUs - 1
	smaller, text := p.best(t, p.firstPlan(t, p.gpus, 0, p.budgets))
	if cheapest.Rate < rate || smaller >= rate {
		t.Errorf("%s carries %g req/s, and %s %g", cheapest.Target, cheapest.Rate, text, smaller)
	}
}

// BenchmarkExhaustive takes a few minutes.
func BenchmarkExhaustive(b *testing.B) {
	for seed := range uint64(20) {
		b.Run(fmt.Sprint(seed), func(b *testing.B) {
			for b.Loop() {
				shortfall, attainment := seededProblem(seed).check(b, nil)
				b.ReportMetric(shortfall, "%-short-of-best")
				b.ReportMetric(attainment, "%-good-with-another-seed")
			}
		})
	}
}
