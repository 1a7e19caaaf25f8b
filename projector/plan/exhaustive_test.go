package plan_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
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

// A problem asks for the most traffic on some GPUs, or for the fewest that carry a rate.
type problem struct {
	model, device string
	gpus          int
	rate          float64
	budgets       []int
	job           scenario.Job
}

// seededProblem has plain requests, a long tail, shared prefixes or conversations, by its seed modulo 4.
func seededProblem(seed uint64) problem {
	rng := rand.New(rand.NewPCG(seed, 21))
	pick := func(values ...string) string { return values[rng.IntN(len(values))] }
	length := func(values ...string) load.Length { return lo.Must(load.ParseLength(pick(values...))) }
	p := problem{model: pick("llama-3.1-8b", "qwen3-32b", "qwen3-30b-a3b"), device: pick("h100-sxm", "h200", "b200"), gpus: 2 + rng.IntN(3)}
	w := load.Options{PromptTokens: length("256", "500-1500", "4000"), OutputTokens: length("64", "100-300", "600"), Seed: int64(seed)}
	switch seed % 4 {
	case 1:
		w.PromptTokens, w.OutputTokens = length("exp:2000,16000", "exp:500,30000"), length("exp:300,2000", "exp:1000,8000")
	case 2:
		w.PromptTokens, w.PrefixTokens, w.Prefixes = length("3500-4500", "8000"), 3000, []int{1, 10, 300}[rng.IntN(3)]
	case 3:
		w.PromptTokens = length("256", "500-1500")
		lo.Must0(w.Turns.UnmarshalText([]byte(pick("3", "2-8"))))
		lo.Must0(w.Think.UnmarshalText([]byte(pick("2s", "exp:10s", "exp:3m"))))
	}
	p.job = scenario.Job{Workload: w, Figures: metrics.Options{Objective: record.Objectives{
		TTFT: lo.Must(time.ParseDuration(pick("700ms", "1500ms", "5s"))), TPOT: lo.Must(time.ParseDuration(pick("20ms", "30ms", "60ms"))),
	}}}
	return p
}

func (p problem) String() string {
	w := p.job.Workload
	return fmt.Sprintf("%s on %d %s at %g, %s in, %s out, %d prefixes, turns %s %s, %s", p.model, p.gpus, p.device, p.rate,
		w.PromptTokens, w.OutputTokens, w.Prefixes, w.Turns, w.Think, p.job.Figures.Objective)
}

func (p problem) source() *scenario.Source {
	return scenario.NewSource(model.Spec{Model: p.model}, perfmodel.Flags{})
}

func ignore(model.Warning) error { return nil }

func (p problem) plans(t testing.TB) []*plan.Plan {
	on := []scenario.Target{lo.Must(scenario.ParseTarget(p.device))}
	answer, err := plan.Question{Source: p.source(), On: on, GPUs: p.gpus, Rate: p.rate, Budgets: p.budgets, Job: p.job}.Answer(t.Context())
	if err != nil || len(answer.Plans) == 0 {
		t.Fatalf("%s: %v, %+v", p, err, answer)
	}
	return answer.Plans
}

// targets spells out every layout that leaves no room for another replica, with every token budget and route.
func (p problem) targets() (all []string) {
	engines, experts := []int{1}, p.model == "qwen3-30b-a3b"
	if experts {
		engines = []int{1, 2, 4}
	}
	for _, shape := range lo.CrossJoin4([]int{1, 2, 4}, engines, []int{1, 2, 4}, lo.Uniq([]bool{false, experts})) {
		tp, dp, pp, ep := shape.Unpack()
		size := tp * dp * pp
		if size > p.gpus || ep && tp*dp == 1 {
			continue
		}
		replica := fmt.Sprintf("%s,tp=%d,dp=%d,pp=%d,expert-parallel=%t", p.device, tp, dp, pp, ep)
		all = append(all, fmt.Sprintf("%s,replicas=%d", replica, p.gpus/size))
		for _, split := range lo.CrossJoin3(lo.RangeFrom(1, p.gpus), []int{1, 2}, engines) {
			replicas, prefillTP, prefillDP := split.Unpack()
			if n := (p.gpus - replicas*size) / (prefillTP * prefillDP); n > 0 && pp == 1 {
				all = append(all, fmt.Sprintf("%s,replicas=%d,prefill-replicas=%d,prefill-tp=%d,prefill-dp=%d", replica, replicas, n, prefillTP, prefillDP))
			}
		}
	}
	budgets, routes := p.budgets, []string{"round-robin", "least-loaded"}
	if budgets == nil {
		budgets = []int{256, 512, 1024, 2048, 4096, 8192, 16384}
	}
	if w := p.job.Workload; w.PrefixTokens > 0 || !w.Turns.IsZero() {
		routes = append(routes, "sticky", "prefix")
	}
	return lo.CrossJoinBy3(all, budgets, routes, func(layout string, budget int, route string) string {
		return fmt.Sprintf("%s,max-num-batched-tokens=%d,route=%s", layout, budget, route)
	})
}

// best simulates every layout whole, at just over the highest rate so far, and searches those that meet the SLO there.
// One with more doubts than the first plan counts with the low end of its range.
func (p problem) best(t testing.TB, first *plan.Plan) (rate float64, text string) {
	job := lo.Must(scenario.Prepare(t.Context(), p.job))
	rate, text = first.Rate, first.Target
	for _, other := range p.targets() {
		target := lo.Must(scenario.ParseTarget(other))
		server, err := p.source().Open(target, ignore)
		routed := max(target.Replicas, target.PrefillReplicas.Value) > 1
		if scenario.IsNoRoom(err) || !routed && target.Route != model.RoundRobin || err == nil && server.Limits.SafeLength() < job.Profile.Longest {
			continue
		} else if err != nil {
			t.Fatal(err)
		}
		doubted, needed := len(server.Because) > len(first.Because), 1.02*rate
		if doubted {
			needed *= server.Margin.Time
		}
		if !lo.Must(scenario.NewSearch(*server, job, scenario.Full).Try(t.Context(), needed)).Met {
			continue
		}
		found := lo.Must(server.Capacity(t.Context(), job))
		if doubted && found.RateRange != nil {
			found.Rate.Value = found.RateRange[0]
		}
		if found.Rate.Value > rate {
			rate, text = found.Rate.Value, other
		}
	}
	return rate, text
}

func (p problem) shortfallPct(t testing.TB) float64 {
	first := p.plans(t)[0]
	rate, text := p.best(t, first)
	pct := 100 * (1 - first.Rate/rate)
	if pct > 3 {
		t.Errorf("%s\n  plan %g: %s\n  best %g: %s", p, first.Rate, first.Target, rate, text)
	}
	return pct
}

// run serves a plan whole, as "stepload simulate" does, and returns the share of the requests that keep the SLO.
func (p problem) run(t testing.TB, on *plan.Plan, rate float64, requests int, seed int64) float64 {
	job := p.job
	job.NoITL, job.Workload.Rate, job.Workload.Requests, job.Workload.Seed = true, rate, requests, seed
	s := lo.Must(scenario.Run(t.Context(), *on.Server, job))
	if s.Failed > 0 || s.Ending.Clipped+s.Ending.Skipped > 0 {
		t.Errorf("%s: %s refuses %d requests, and cuts %d", p, on.Target, s.Failed, s.Ending.Clipped+s.Ending.Skipped)
	}
	return s.Attainment().Value
}

// promise holds a plan to a long run with another seed, and counts the seeds with which it passes its confirmation.
func (p problem) promise(t testing.TB, on *plan.Plan, seeds int) (longRunPct float64, passed int) {
	longRunPct = p.run(t, on, on.Load, 50_000, p.job.Workload.Seed+1000)
	if longRunPct < 88 {
		t.Errorf("%s\n  %s keeps %.1f%% at %g, limited by %s", p, on.Target, longRunPct, on.Load, on.Limit)
	}
	return longRunPct, lo.CountBy(lo.RangeFrom(int64(2000), seeds), func(seed int64) bool {
		return p.run(t, on, on.ConfirmRate, min(on.ConfirmRequests, 50_000), seed) >= 90
	})
}

func TestFirstPlanIsNearTheBest(t *testing.T) {
	need.Time(t)
	p := seededProblem(2)
	p.gpus, p.budgets = 2, []int{512, 8192}
	p.shortfallPct(t)
}

func TestAPlanIsAPromise(t *testing.T) {
	need.Time(t)
	for _, seed := range []uint64{1, 3} {
		p := seededProblem(seed)
		if _, passed := p.promise(t, p.plans(t)[0], 3); passed < 3 {
			t.Errorf("%s: %d of 3 confirmations pass", p, passed)
		}
	}
}

func TestMoreGPUsAreNeverWorse(t *testing.T) {
	need.Time(t)
	p := seededProblem(0)
	p.model, p.job.Workload.PromptTokens = "llama-3.1-8b", lo.Must(load.ParseLength("500-3000"))
	rates := lo.Map([]int{64, 65, 67}, func(gpus, _ int) float64 {
		p.gpus = gpus
		return p.plans(t)[0].Rate
	})
	if !slices.IsSorted(rates) {
		t.Errorf("64, 65 and 67 GPUs carry %v", rates)
	}
}

func TestCheapestPlanHasNoGPUToSpare(t *testing.T) {
	need.Time(t)
	p := seededProblem(0)
	p.model, p.device, p.gpus, p.rate, p.budgets = "llama-3.1-8b", "h100-sxm", 0, 25, []int{1024}
	p.job.Workload.PromptTokens = load.Fixed(3000)
	cheapest := p.plans(t)[0]
	p.gpus, p.rate = cheapest.GPUs-1, 0
	smaller, text := p.best(t, p.plans(t)[0])
	if cheapest.Rate < 25 || smaller >= 25 {
		t.Errorf("%s carries %g req/s, and %s %g", cheapest.Target, cheapest.Rate, text, smaller)
	}
}

// Fixing a setting only takes layouts away, so it must not find a better plan.
func TestTheOpenSearchFindsWhatANarrowOneDoes(t *testing.T) {
	need.Time(t)
	slo := func(ttftMS, tpotMS int) metrics.Options {
		return metrics.Options{Objective: record.Objectives{TTFT: time.Duration(ttftMS) * time.Millisecond, TPOT: time.Duration(tpotMS) * time.Millisecond}}
	}
	prefixed := load.Options{PromptTokens: load.Fixed(6000), PrefixTokens: 5500, Prefixes: 1000, OutputTokens: load.Fixed(100)}
	for narrow, p := range map[string]problem{
		",tp=1,route=prefix": {model: "llama-3.1-8b", device: "h100-sxm,prefill-replicas=0", gpus: 20, job: scenario.Job{Workload: prefixed, Figures: slo(300, 20)}},
		",tp=2": {model: "llama-3.3-70b", device: "h200,weight-bits=fp8,prefill-replicas=0", rate: 200, job: scenario.Job{
			Workload: load.Options{PromptTokens: load.Fixed(4000), OutputTokens: load.Fixed(500)}, Figures: slo(3000, 30),
		}},
	} {
		open := p.plans(t)[0]
		p.device += narrow
		if fixed := p.plans(t)[0]; open.Goodput < 0.96*fixed.Goodput {
			t.Errorf("%s carries %g on %d GPUs, but %s %g on %d", open.Target, open.Rate, open.GPUs, fixed.Target, fixed.Rate, fixed.GPUs)
		}
	}
}

// BenchmarkExhaustive takes a few minutes.
func BenchmarkExhaustive(b *testing.B) {
	for seed := range uint64(20) {
		b.Run(fmt.Sprint(seed), func(b *testing.B) {
			for b.Loop() {
				b.ReportMetric(seededProblem(seed).shortfallPct(b), "%-short-of-best")
			}
		})
	}
}

// BenchmarkPromise has up to 64 GPUs, and asks every third question for a rate. It checks each one's first plan, and shows
// how the last, which has had shorter trials, does.
func BenchmarkPromise(b *testing.B) {
	const seeds = 2
	for seed := range uint64(50) {
		p := seededProblem(100 + seed)
		p.gpus = []int{p.gpus, 8, 13, 64, p.gpus}[seed%5]
		if seed%3 == 2 {
			p.gpus, p.rate = 0, float64(5*p.gpus)/cmp.Or(float64(seed%4), 0.5)
		}
		b.Run(fmt.Sprint(seed), func(b *testing.B) {
			for b.Loop() {
				plans := p.plans(b)
				first, passed := p.promise(b, plans[0], seeds)
				last := first
				if len(plans) > 1 {
					last = p.run(b, plans[len(plans)-1], plans[len(plans)-1].Load, 50_000, 1000)
				}
				b.ReportMetric(first, "%-good")
				b.ReportMetric(last, "%-good-of-the-last-plan")
				b.ReportMetric(100*float64(passed)/seeds, "%-confirmed")
				b.ReportMetric(100*plans[0].ConfirmRate/plans[0].Load, "%-of-the-rate-to-confirm")
			}
		})
	}
}
