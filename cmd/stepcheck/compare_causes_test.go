package main

import (
	"bytes"
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/load"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/report/compare"
	"stepcheck/report/replay"
	"stepcheck/testdata/need"
)

var pairs = flag.Int("pairs", 7, "seeded pairs of runs for compare, with one change and with none")

// A simulation is a run of llama-3.1-8b on an H100, unless its settings say otherwise.
type simulation struct {
	settings, prompt string
	rate             float64
	requests, users  int
	prefix           int // tokens, of which there are eight
	seed             int64

	factor           float64 // on the time of the steps
	slowFrom, slowTo int     // which, if not all
}

type slowerModel struct {
	projector.Projector
	run   simulation
	steps *int
}

func (s slowerModel) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	e, err := s.Projector.Project(ctx, batch)
	if s.run.slowTo == 0 || *s.steps >= s.run.slowFrom && *s.steps < s.run.slowTo {
		e.Seconds *= s.run.factor
	}
	return e, err
}

func (s simulation) log(t *testing.T) string {
	t.Helper()
	spec := lo.Must(scenario.ParseTarget(cmp.Or(s.settings, "tp=1"))).Over(model.Spec{Model: "llama-3.1-8b", Device: "h100-sxm"})
	server := lo.Must(scenario.NewSource(spec, perfmodel.Flags{}).Open(scenario.Target{}, ignoreWarning))
	var log bytes.Buffer
	var steps int
	writer := lo.Must(server.NewLog(&log, "jsonl"))
	if s.factor > 0 {
		server.Projector = slowerModel{server.Projector, s, &steps}
	}
	w := load.Options{
		Requests: s.requests, Rate: s.rate, Concurrency: s.users, Seed: s.seed,
		PromptTokens: lo.Must(load.ParseLength(s.prompt)), OutputTokens: lo.Must(load.ParseLength("100-300")),
	}
	if s.prefix > 0 {
		w.PrefixTokens, w.Prefixes = s.prefix, 8
	}
	lo.Must(scenario.Run(t.Context(), *server, scenario.Job{Workload: w, AtEngine: true, Steps: func(_ int, step *model.Step) error {
		steps++
		return writer.Write(step)
	}}))
	mustWork(t, writer.Flush())
	return saved(t, "steps.jsonl", log.Bytes())
}

func drawRun(random *rand.Rand) simulation {
	prompt := 500 << random.IntN(4)
	s := simulation{
		settings: []string{"tp=1", "h200,model=qwen3-32b,tp=2", "a100-sxm-80,scheduling=sync", "h200,model=qwen3-30b-a3b"}[random.IntN(4)],
		prompt:   fmt.Sprintf("%d-%d", prompt, 2*prompt), prefix: prompt / 2, requests: 300 + random.IntN(200), seed: random.Int64N(1e6),
		rate: (0.4 + random.Float64()) * 3000 / float64(prompt+300),
	}
	if random.IntN(4) == 0 {
		s.rate, s.users = 0, 8+random.IntN(24)
	}
	return s
}

// plant makes one change, and returns its name.
func plant(kind int, s *simulation, random *rand.Rand) string {
	set := func(name string, values ...any) string {
		s.settings += fmt.Sprint(",", name, "=", values[random.IntN(len(values))])
		return name
	}
	switch kind % 7 {
	case 0:
		return set("max-num-batched-tokens", 256, 512, 1024, 16384)
	case 1:
		return set("max-num-seqs", 4, 8, 64)
	case 2:
		return set("enable-prefix-caching", false)
	case 3:
		return strings.TrimSuffix(set("num-gpu-blocks-override", 1500, 3000), "-override")
	case 4:
		s.rate, s.users = s.rate*(1.3+random.Float64()/2), 2*s.users
		if s.users > 0 {
			return "concurrency"
		}
		return "rate"
	case 5:
		s.prompt = fmt.Sprintf("%d-%d", 3*s.prefix, 5*s.prefix)
		return "prompt-tokens"
	}
	s.factor = 1.1
	return "step-time"
}

func TestCompareNamesThePlantedChangeFirst(t *testing.T) {
	need.Time(t)
	var named, quiet int
	for i := range *pairs {
		random := rand.New(rand.NewPCG(uint64(i), 32))
		a := drawRun(random)
		same := a
		same.seed++
		b := same
		want, logA := plant(i, &b, random), a.log(t)
		changed := resultOf[compare.Comparison](t, 0, "compare", logA, b.log(t)).Changes
		if len(changed) > 0 && strings.HasPrefix(changed[0].Setting, want) {
			named++
		} else {
			t.Logf("pair %d, %+v: planted %s, named %+v", i, b, want, changed)
		}
		unchanged := resultOf[compare.Comparison](t, 0, "compare", logA, same.log(t)).Changes
		if len(unchanged) == 0 {
			quiet++
		} else {
			t.Logf("pair %d, %+v: no change, named %+v", i, a, unchanged)
		}
	}
	t.Logf("of %d pairs, %d name the change first, and %d name none where there is none", *pairs, named, quiet)
	if 100*named < 90**pairs || 100*quiet < 95**pairs {
		t.Fail()
	}
}

func TestCompareSaysWhichOfTwoChangesExplains(t *testing.T) {
	a := simulation{rate: 6, requests: 300, prompt: "3000-5000"}
	b := a
	b.settings = "block-size=32,max-num-seqs=8,gpu-memory-utilization=0.8"
	c := resultOf[compare.Comparison](t, 1, "compare", a.log(t), b.log(t), "--max-latency-rise", "10")
	if c.Changes[0].Setting != "max-num-seqs" {
		t.Fatalf("the changes are %+v", c.Changes)
	}
	between(t, "its share", c.Changes[0].ExplainsPct, 90, 110)
	between(t, "the next one's", c.Changes[1].ExplainsPct, -10, 10)
	// A lower limit has smaller CUDA graphs, and one model timed both runs.
	outputOf(t, 0, "compare", a.log(t), b.log(t), "--no-files", "--max-slowdown", "2")
}

func TestCompareTheSameRequestsAtTwoBudgets(t *testing.T) {
	log := func(budget string) string { return need.Shared(t, "data/steps/h100/chunk-"+budget+".jsonl.gz") }
	c := resultOf[compare.Comparison](t, 0, "compare", log("512"), log("8196"))
	if fmt.Sprint(c.Changes) != fmt.Sprint([]compare.Cause{{Kind: "setting", Setting: "max-num-batched-tokens", A: 512, B: 8196}}) {
		t.Errorf("the changes are %+v", c.Changes)
	}
	between(t, "A's p99 ITL", c.Latency.A["p99_itl_ms"], 53, 55)
	between(t, "B's p99 ITL", c.Latency.B["p99_itl_ms"], 430, 440)
}

func TestCompareWindowsOnEitherSideOfARestart(t *testing.T) {
	a := simulation{rate: 9, requests: 3000, prompt: "500-1500"}
	b := a
	b.seed, b.factor, b.settings = 1, 1.3, "max-num-batched-tokens=2048"
	first, second := lo.Must(os.ReadFile(defaultLog(t, a.log(t)))), lo.Must(os.ReadFile(defaultLog(t, b.log(t))))
	joined := saved(t, "server.log", append(first, bytes.ReplaceAll(second, []byte("01-01 00:"), []byte("01-01 01:"))...))
	c := resultOf[compare.Comparison](t, 1, "compare", joined, joined, "-d", "h100-sxm", "--where", "time=..30m", "--b-where", "time=30m..", "--max-latency-rise", "10")
	names := lo.Map(c.Changes, func(cause compare.Cause, _ int) string { return cause.Setting })
	if fmt.Sprint(names) != "[max-num-batched-tokens step-time]" {
		t.Errorf("the changes are %+v", c.Changes)
	}
	between(t, "the slowdown", c.SlowdownPct, 18, 42)
	for where, budget := range map[string]int{"time=..30m": 8192, "time=0.02d..": 2048} {
		s := resultOf[replay.Summary](t, 0, "replay", joined, "--where", where, "--strict")
		if s.Deployment.TokenBudget != budget {
			t.Errorf("%s has the budget %d", where, s.Deployment.TokenBudget)
		}
	}
	banner := []byte("}\nINFO Initializing a V1 LLM engine (v0.25.1) with config: model='llama-3.1-8b', dtype=torch.bfloat16\n")
	joined = saved(t, "server.log", bytes.ReplaceAll(lo.Must(os.ReadFile(joined)), []byte("}\n"), banner))
	outputOf(t, 0, "replay", joined, "--no-files", "--strict", "--where", "time=30m..")
	outputOf(t, 2, "replay", joined, "--no-files", "--strict") // one budget cannot describe both
}

// Too few seats leave ITL as it was, or lower it.
func TestCompareWindowsSeeAQueue(t *testing.T) {
	a := simulation{rate: 9, requests: 2000, prompt: "500-1500"}
	b := a
	b.settings = "max-num-seqs=14"
	steps := b.log(t)
	truth := resultOf[replay.Summary](t, 0, "replay", steps).Serving.E2ELMS.Value.Mean
	c := resultOf[compare.Comparison](t, 1, "compare", defaultLog(t, a.log(t)), defaultLog(t, steps), "--max-latency-rise", "50")
	between(t, "B's mean E2EL", c.Latency.B["mean_e2el_ms"], 0.85*truth, 1.15*truth)
}

func TestCompareWindowsWithoutAccessLinesOrAModel(t *testing.T) {
	log := func(rate float64) string {
		text := lo.Must(os.ReadFile(defaultLog(t, simulation{rate: rate, requests: 2500, prompt: "1000-3000"}.log(t))))
		return saved(t, "server.log", bytes.ReplaceAll(text, []byte("POST"), []byte("GET")))
	}
	c := resultOf[compare.Comparison](t, 0, "compare", log(9), log(13))
	if len(c.Changes) != 1 || c.Changes[0].Setting != "rate" {
		t.Errorf("the changes are %+v", c.Changes)
	}
}

// Either change alone leaves the server under its capacity, and both overload it.
func TestCompareSharesAnOverloadBetweenTwoChanges(t *testing.T) {
	a := simulation{rate: 9, requests: 900, prompt: "1000-3000"}
	b := simulation{rate: 12, requests: 1200, prompt: "1300-3900", seed: 1}
	c := resultOf[compare.Comparison](t, 0, "compare", a.log(t), b.log(t))
	if len(c.Changes) != 2 {
		t.Fatalf("the changes are %+v", c.Changes)
	}
	for _, cause := range c.Changes {
		between(t, cause.Setting, cause.ExplainsPct, 30, 60)
	}
}

// The default log names no device, and spells the model another way.
func TestCompareStepsWithTheirOwnDefaultLog(t *testing.T) {
	steps := simulation{rate: 9, requests: 900, prompt: "500-1500"}.log(t)
	text := bytes.ReplaceAll(lo.Must(os.ReadFile(defaultLog(t, steps))), []byte("llama-3.1-8b"), []byte("meta-llama/Llama-3.1-8B-Instruct"))
	if c := resultOf[compare.Comparison](t, 0, "compare", steps, saved(t, "server.log", text)); len(c.Changes) > 0 {
		t.Errorf("the changes are %+v", c.Changes)
	}
}

// One process served prompts of 14,000 tokens, and later of 2,700. The model's error on prefill is no change of speed.
func TestCompareWindowsOfAnotherMixAreNotSlower(t *testing.T) {
	log := need.Shared(t, "data/stock-logs/gb10-qwen3.6-35b-a3b.log.gz")
	for _, cause := range resultOf[compare.Comparison](t, 0, "compare", log, log, "--where", "time=..45m", "--b-where", "time=2h..", "-d", "gb10").Changes {
		if cause.Kind != "load" || cause.ExplainsPct.Value > 200 {
			t.Errorf("got %+v", cause)
		}
	}
}

func TestADefaultLogIsCheckedAgainstItsBaseline(t *testing.T) {
	log := defaultLog(t, simulation{rate: 9, requests: 1500, prompt: "500-1500"}.log(t))
	baseline := filepath.Join(t.TempDir(), "baseline.json")
	outputOf(t, 0, "check", log, "-d", "h100-sxm", "--save-baseline", baseline)
	outputOf(t, 0, "check", log, "-d", "h100-sxm", "--baseline", baseline)
	if got := outputOf(t, 1, "check", log, "-d", "h100-sxm", "--baseline", baseline, "--ideal"); !strings.Contains(got, "the model got worse") {
		t.Errorf("the ideal model gives:\n%s", got)
	}
}
