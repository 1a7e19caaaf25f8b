package scenario_test

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

var (
	oracleCases = flag.Int("oracle", 14, "seeded cases for TestOracle; the manual's figures are of 300")
	oracleFirst = flag.Int("oracle-first", 0, "the seed of its first case")
)

func ignore(model.Warning) error { return nil }

// A memoryLog is a log whose steps lose what strip takes from them.
type memoryLog struct {
	*parse.Reader
	steps projector.Source
	strip func(*model.Step)
}

func openLog(text []byte, strip func(*model.Step)) *memoryLog {
	r := lo.Must(parse.NewReader(bytes.NewReader(text), parse.Options{Name: "steps.jsonl"}))
	return &memoryLog{r, r, strip}
}

func (l *memoryLog) Read(step *model.Step) error {
	err := l.steps.Read(step)
	l.strip(step)
	return err
}

func (l *memoryLog) MatchEngines(d *model.Deployment) {
	if d.Lockstep() {
		l.steps = projector.Lockstep(l.Reader, d.DP)
	}
}

func (*memoryLog) Warn(model.Warning) error { return nil }
func (*memoryLog) Scattered() bool          { return false }
func (*memoryLog) Rewind() error            { return nil }

// simulate serves a workload on what a target makes of a deployment, and returns its figures and its first replica's log.
func simulate(t *testing.T, spec model.Spec, target scenario.Target, w load.Options) (*scenario.Answer, []byte, error) {
	t.Helper()
	server, err := scenario.NewSource(spec, perfmodel.Flags{}).Open(target, ignore)
	if err != nil {
		return nil, nil, err
	}
	var log bytes.Buffer
	writer := lo.Must(server.NewLog(&log, "jsonl"))
	job := lo.Must(target.Apply(scenario.Job{Workload: w, AtEngine: true}))
	if target.Text == "" {
		job.Steps = func(replica int, step *model.Step) error {
			if replica > 0 {
				return nil
			}
			return writer.Write(step)
		}
	}
	server.Margin = model.Margin{}
	answer, summary, err := server.Serve(t.Context(), job)
	if err == nil && summary.Failed+summary.Ending.Clipped+summary.Ending.Skipped > 0 {
		err = fmt.Errorf("%d requests are refused, or clipped", summary.Failed)
	}
	lo.Must0(writer.Flush())
	return answer, log.Bytes(), err
}

func whatif(t *testing.T, log []byte, given model.Spec, strip func(*model.Step), target scenario.Target) *scenario.Answer {
	t.Helper()
	source := lo.Must(scenario.OpenSource(openLog(log, strip), given, perfmodel.Flags{}))
	lo.Must0(source.ReadRequests(t.Context(), metrics.Options{}))
	return lo.Must(source.Serve(t.Context(), target, source.Job(metrics.Options{})))
}

func length(format string, args ...any) load.Length {
	return lo.Must(load.ParseLength(fmt.Sprintf(format, args...)))
}

var (
	oracleSources = []string{
		"h100-sxm,model=llama-3.1-8b", "h100-sxm,model=llama-3.1-8b,scheduling=sync,max-num-batched-tokens=2048",
		"a100-sxm-80,model=qwen3-32b,tp=2", "h200,model=llama-3.1-70b,tp=4,max-num-seqs=64", "l40s,model=llama-3.1-8b,weight-bits=fp8",
		"h200,model=qwen3-30b-a3b,dp=2", "b200,model=qwen3-32b,enable-prefix-caching=false", "h100-sxm,model=llama-3.1-8b,num-gpu-blocks-override=9000",
		"h200,model=gpt-oss-120b,tp=2", "mi300x,model=qwen3-32b,max-num-batched-tokens=1024",
		"h100-sxm,model=qwen3-32b,pp=2", "h200,model=llama-3.1-8b,speculative=2,acceptance=0.7,method=ngram", "h100-sxm,model=llama-3.1-8b,eager",
	}
	oracleTargets = []string{
		"max-num-batched-tokens=512", "max-num-batched-tokens=16384", "max-num-seqs=8", "max-num-seqs=32", "num-gpu-blocks-override=4000",
		"gpu-memory-utilization=0.6", "block-size=64", "enable-prefix-caching=false", "enable-prefix-caching=true", "max-model-len=65536",
		"replicas=2", "replicas=3,route=least-loaded", "replicas=2,route=sticky", "replicas=2,load=2x", "prefill-replicas=1", "dp=2", "pp=2",
		"tp=4", "tp=8", "h200", "b200", "a100-sxm-80", "mi300x", "weight-bits=fp8", "weight-bits=4", "kv-bits=fp8", "scheduling=sync", "scheduling=async",
		"eager", "max-cudagraph-capture-size=16", "speculative=3,acceptance=0.7,method=ngram", "dp=2,expert-parallel", "server-version=0.10.0",
		"dtype=float16", "load=0.5x", "load=1.5x", "bandwidth=2x", "flops=0.5x", "link=0.25x", "memory=1.5x",
	}
	oracleWorkloads = []string{"plain", "shared prefixes", "conversations", "bursts", "overload", "long prompts", "closed loop"}
)

// drawWorkload returns a workload of that kind, at a rate that loads the deployment to some share of its throughput.
func drawWorkload(t *testing.T, rng *rand.Rand, kind string, spec model.Spec) load.Options {
	t.Helper()
	prompt, output := 300+rng.IntN(2500), 30+rng.IntN(150)
	w := load.Options{Requests: 300, Seed: rng.Int64N(1e6), PromptTokens: length("%d-%d", prompt/2, 2*prompt), OutputTokens: length("%d-%d", output/2, 2*output)}
	share, turns := 0.15+0.5*rng.Float64(), 1.0
	switch kind {
	case "shared prefixes":
		w.PrefixTokens, w.Prefixes, w.PromptTokens = 2000+rng.IntN(2000), 2+rng.IntN(40), length("%d", 4000+prompt/4)
	case "conversations":
		turns = float64(3 + rng.IntN(4))
		lo.Must0(w.Turns.UnmarshalText(fmt.Append(nil, turns)))
		lo.Must0(w.Think.UnmarshalText([]byte("exp:2s")))
	case "bursts":
		w.Burstiness = 0.1 + 0.3*rng.Float64()
	case "overload":
		share = 1.2 + rng.Float64()
	case "long prompts":
		w.Requests, w.PromptTokens = 150, length("4000-30000")
	case "closed loop":
		w.Concurrency = 2 + rng.IntN(60)
		return w
	}
	burst := w
	burst.Requests, burst.Burstiness, burst.Think = w.Requests/2, 0, load.Think{}
	all, _, _ := simulate(t, spec, scenario.Target{Text: "at once"}, burst)
	w.Rate = share * all.Figure("request_throughput") / turns
	return w
}

// A score counts the answers from one kind of log.
type score struct{ cases, withheld, near, held int }

var oracleLimits = map[string]float64{"mean_tpot_ms": 0.1, "p99_itl_ms": 0.1, "mean_ttft_ms": 0.2}

// add returns what is amiss with an answer.
func (s *score) add(got, truth *scenario.Answer) (far, outside string) {
	s.cases++
	if got.Evidence == scenario.Withheld {
		s.withheld++
		return strings.Join(got.Because, "; "), ""
	}
	for key, limit := range oracleLimits {
		value, want, ends := got.Figure(key), truth.Figure(key), got.Range(key)
		text := fmt.Sprintf(" %s %.4g (%.4g to %.4g) for %.4g;", key, value, ends[0], ends[1], want)
		if !(math.Abs(value/want-1) <= limit) {
			far += text
		}
		if !(ends[0] <= want && want <= ends[1]) {
			outside += text
		}
	}
	s.near, s.held = s.near+lo.Count([]string{far}, ""), s.held+lo.Count([]string{outside}, "")
	return far, outside
}

// TestOracle simulates a source, asks about a target from its log, and simulates that target for the truth.
//
//	go test ./projector/scenario -run Oracle -v -oracle 300
func TestOracle(t *testing.T) {
	logs := []struct {
		name  string
		strip func(*model.Step)
		score
	}{
		{name: "whole", strip: whole},
		{name: "no arrivals", strip: func(s *model.Step) { s.Arrivals = nil }},
		{name: "no queue either", strip: func(s *model.Step) { s.Arrivals, s.Queue = nil, model.Optional[int]{} }},
		{name: "no prefixes", strip: func(s *model.Step) { s.Prefixes = nil }},
	}
	for seed := *oracleFirst; logs[0].cases < *oracleCases; seed++ {
		rng := rand.New(rand.NewPCG(uint64(seed), 1))
		from, kind := oracleSources[rng.IntN(len(oracleSources))], oracleWorkloads[seed%len(oracleWorkloads)]
		spec := lo.Must(scenario.ParseTarget(from)).WithDefaults()
		spec.Scheduling = cmp.Or(spec.Scheduling, "async") // as its log says, and whatever the release
		target := lo.Must(scenario.ParseTarget(oracleTargets[seed%len(oracleTargets)]))
		w := drawWorkload(t, rng, kind, spec)
		truth, _, err := simulate(t, spec, target, w)
		if err != nil { // no server could run it
			continue
		}
		_, log, err := simulate(t, spec, scenario.Target{}, w)
		lo.Must0(err)
		for i := range logs {
			far, outside := logs[i].add(whatif(t, log, model.Spec{}, logs[i].strip, target), truth)
			if i == 0 && far != "" || outside != "" {
				t.Logf("seed %d, %s, %s on %s to %s: %s", seed, logs[i].name, kind, from, target.Text, lo.CoalesceOrEmpty(outside, far))
			}
		}
	}
	chance := 3 * math.Sqrt(max(0, 1/float64(*oracleCases)-1.0/300)*0.05) // fewer cases leave more to chance
	for i, l := range logs {
		answered := float64(l.cases - l.withheld)
		t.Logf("%s: of %d cases %d are withheld; of the others, %.1f%% are near and %.1f%% within their ranges",
			l.name, l.cases, l.withheld, 100*float64(l.near)/answered, 100*float64(l.held)/answered)
		if float64(l.held) < (0.95-chance)*answered || i == 0 && float64(l.near) < (0.95-chance)*float64(l.cases) {
			t.Errorf("%s: under 95%%", l.name)
		}
	}
}

// Under async scheduling a full server runs one or two requests under its limit, which must not pass for room.
func TestAServerAtItsSequenceLimitHidesItsQueue(t *testing.T) {
	spec := to("h200,model=llama-3.1-70b,tp=4,max-num-seqs=64,scheduling=async").WithDefaults()
	w := load.Options{Rate: 9, Requests: 300, PromptTokens: length("900-3800"), OutputTokens: length("100-400")}
	truth, log, _ := simulate(t, spec, scenario.Target{}, w)
	a := whatif(t, log, model.Spec{}, func(s *model.Step) { s.Arrivals, s.Queue = nil, model.Optional[int]{} }, to("block-size=64"))
	if a.Evidence != scenario.Withheld {
		t.Errorf("TTFT is given as %.0f ms, and is %.0f", a.Figure("mean_ttft_ms"), truth.Figure("mean_ttft_ms"))
	}
}
