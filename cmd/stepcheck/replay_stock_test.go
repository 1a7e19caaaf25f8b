package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load"
	"stepcheck/report/replay"
	"stepcheck/testdata/need"
)

func saved(t testing.TB, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	mustWork(t, os.WriteFile(path, data, 0o666))
	return path
}

// defaultLog writes what vLLM would have printed during the steps of one engine, and returns its path.
func defaultLog(t *testing.T, steps string) string {
	t.Helper()
	reader := lo.Must(parse.NewReader(bytes.NewReader(lo.Must(os.ReadFile(steps))), parse.Options{}))
	spec := reader.Run().Spec
	cache := cmp.Or(spec.NumGPUBlocks*16, 300_000)
	var log bytes.Buffer
	fmt.Fprintf(&log, "INFO non-default args: {'model': '%s', 'max_num_batched_tokens': %d}\nINFO GPU KV cache size: %d tokens\n", spec.Model, spec.TokenBudget, cache)
	var step model.Step
	var prompt, output int
	var tick, end float64
	prompts := map[string]int{} // counted, as vLLM does, with the first token
	for err := reader.Read(&step); !errors.Is(err, io.EOF); err = reader.Read(&step) {
		mustWork(t, err)
		start := step.Start.Or(end)
		for tick = cmp.Or(tick, start+10); start+step.Seconds > tick; tick += 10 {
			running, held := len(step.Batch), step.Batch.Totals().Context()
			if tick < start-0.01 { // it was idle
				running, held = 0, 0
			}
			fmt.Fprintf(&log, "INFO %s [loggers.py:1] Engine 000: Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "+
				"Running: %d reqs, Waiting: %d reqs, GPU KV cache usage: %.1f%%, Prefix cache hit rate: 0.0%%\n",
				time.Unix(int64(tick), 0).UTC().Format("01-02 15:04:05"), float64(prompt)/10, float64(output)/10, running, step.Queue.Value, 100*float64(held)/float64(cache))
			prompt, output = 0, 0
		}
		for i, r := range step.Batch {
			id := step.IDs[i]
			tokens, known := prompts[id]
			switch {
			case !known && !r.Decoding:
				log.WriteString(`INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200 OK` + "\n")
				fallthrough
			case !r.Decoding:
				prompts[id] += r.Tokens
			case known:
				prompt, output = prompt+tokens, output+1
				delete(prompts, id)
			}
		}
		output, end = output+step.Batch.Totals().Decodes, start+step.Seconds
	}
	return saved(t, "server.log", log.Bytes())
}

func kindsOf(s replay.Summary) string {
	return strings.Join(lo.Map(s.Findings, func(f replay.Finding, _ int) string { return f.Kind }), " ")
}

func TestDefaultLinesGiveWhatTheStepsDo(t *testing.T) {
	for _, budget := range []string{"512", "1024", "8196"} {
		path := need.Shared(t, "data/steps/h100/chunk-"+budget+".jsonl.gz")
		steps := resultOf[replay.Summary](t, 0, "replay", path)
		windows := resultOf[replay.Summary](t, 0, "replay", defaultLog(t, path), "-d", "h100-sxm", "-w", "fp8", "--kv-bits", "8", "--scheduling", "sync")
		itl := windows.Serving.TokenGapMS.Value
		t.Logf("%s: ITL %.1f %.1f for %.1f, efficiency %.3f %.3f for %.3f", budget, itl.Mean, *itl.MeanWithin, steps.Serving.TokenGapMS.Value.Mean,
			windows.Efficiency, *windows.EfficiencyWithin, steps.Efficiency)
		between(t, budget+": ITL", model.Some(itl.Mean/steps.Serving.TokenGapMS.Value.Mean), 0.9, 1.1)
		between(t, budget+": efficiency", model.Some(windows.Efficiency/steps.Efficiency), 0.9, 1.1)
		between(t, budget+": prompts", model.Some(windows.Load.PromptTokens.Value/steps.Load.PromptTokens.Value), 0.9, 1.1)
		between(t, budget+": rate", model.Some(windows.Load.RequestsPerS.Value/steps.Load.RequestsPerS.Value), 0.9, 1.1)
		if len(windows.Findings) > 0 {
			t.Errorf("%s: findings %s", budget, kindsOf(windows))
		}
	}
}

func TestWindowsClaimNoPercentileAndNeedNoDevice(t *testing.T) {
	path := need.Shared(t, "data/stock-logs/rtx4090-qwen2.5-7b-int4.log")
	got := resultOf[struct {
		Efficiency *float64
		Serving    struct {
			ITL map[string]any `json:"token_gap_ms"`
		}
	}](t, 0, "replay", path)
	// The sums of the lines' running requests and generation throughputs are 691 and 24,630.5. Some were in their prompts.
	if itl := got.Serving.ITL; got.Efficiency != nil || itl["p99"] != nil || math.Abs(itl["mean"].(float64)/(691/24.6305)-0.985) > 0.015 {
		t.Errorf("got %+v", got)
	}
}

// The simulator's logs are exact, so the model's level on their windows is 1.
func TestWindowsOfSimulatedLoads(t *testing.T) {
	for name, c := range map[string]struct {
		run      simulation
		findings string
	}{
		"light":      {simulation{rate: 0.4, requests: 1500, prompt: "300-900"}, ""},
		"busy":       {simulation{rate: 9, requests: 6000, prompt: "1000-3000"}, ""},
		"long":       {simulation{rate: 0.7, requests: 1000, prompt: "10000-24000"}, ""},
		"overloaded": {simulation{rate: 22, requests: 3000, prompt: "1000-3000", settings: "num-gpu-blocks-override=4000"}, "kv_full saturated"},
		"slowdown":   {simulation{rate: 9, requests: 12000, prompt: "300-900", slowFrom: 60000, slowTo: 80000, factor: 1.4}, "slowdown"},
	} {
		t.Run(name, func(t *testing.T) {
			need.Time(t)
			path := c.run.log(t)
			steps := resultOf[replay.Summary](t, 0, "replay", path)
			windows := resultOf[replay.Summary](t, 0, "replay", defaultLog(t, path), "-d", "h100-sxm")
			itl := windows.Serving.TokenGapMS.Value
			t.Logf("ITL %.1f %.1f for %.1f, efficiency %.3f %.3f for %.3f", itl.Mean, *itl.MeanWithin, steps.Serving.TokenGapMS.Value.Mean,
				windows.Efficiency, *windows.EfficiencyWithin, steps.Efficiency)
			between(t, "ITL", model.Some(itl.Mean/steps.Serving.TokenGapMS.Value.Mean), 0.88, 1.12)
			between(t, "efficiency", model.Some(windows.Efficiency/steps.Efficiency), 0.88, 1.12)
			between(t, "arrivals a second", windows.Load.RequestsPerS, 0.9*c.run.rate, 1.1*c.run.rate)
			kinds := strings.Join(slices.Sorted(strings.FieldsSeq(kindsOf(windows))), " ")
			if kinds != c.findings {
				t.Errorf("the findings are %q", kinds)
			}
		})
	}
}

// dailyLog writes the default log of a server whose load follows the hour, and whose steps take factor
// times as long. By Little's law, its running requests are its tokens a second times its ITL.
func dailyLog(t *testing.T, hours int, closedLoop bool, factor func(hour float64) float64) string {
	t.Helper()
	random := rand.New(rand.NewPCG(1, uint64(hours)))
	log := bytes.NewBufferString("INFO non-default args: {'model': 'llama-3.1-8b'}\nINFO GPU KV cache size: 450,000 tokens\n")
	for i := range 360 * hours {
		hour := float64(i) / 360
		itl, tokens := 0.007*factor(hour), 2000*(1+0.7*math.Sin(2*math.Pi*hour/24))*(1+0.05*random.NormFloat64())
		running := max(tokens*itl+math.Sqrt(tokens*itl)*random.NormFloat64(), 0)
		if closedLoop {
			running, tokens = 16, 16/itl*(1+0.05*random.NormFloat64())
		}
		fmt.Fprintf(log, "INFO %s [loggers.py:1] Engine 000: Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "+
			"Running: %.0f reqs, Waiting: 0 reqs, GPU KV cache usage: %.1f%%, Prefix cache hit rate: 0.0%%\n",
			time.Unix(int64(10*i+10), 0).UTC().Format("01-02 15:04:05"), tokens, tokens, running, running/5)
	}
	return saved(t, "server.log", log.Bytes())
}

func TestASlowdownOfWindowsIsFoundWhereItWasPlanted(t *testing.T) {
	for name, c := range map[string]struct {
		hours            int
		closedLoop       bool
		from, to, factor float64
	}{
		"none":                 {24, false, 0, 0, 1},
		"an hour":              {72, false, 40, 41, 1.5},
		"since an upgrade":     {72, false, 44, 72, 1.25},
		"for most of the log":  {72, false, 20, 72, 1.25},
		"under a fixed number": {2, true, 1, 1.5, 1.6},
	} {
		t.Run(name, func(t *testing.T) {
			need.Time(t)
			log := dailyLog(t, c.hours, c.closedLoop, func(hour float64) float64 {
				if hour >= c.from && hour < c.to {
					return c.factor
				}
				return 1
			})
			s := resultOf[replay.Summary](t, 0, "replay", log, "-d", "h100-sxm")
			if kindsOf(s) != map[bool]string{true: "slowdown"}[c.factor > 1] {
				t.Fatalf("the findings are %+v", s.Findings)
			}
			for _, f := range s.Findings {
				lost := 3600 * (c.to - c.from) * (1 - 1/c.factor)
				between(t, "the start", model.Some(f.At[0].AtS/3600), c.from-0.2, c.from+0.2)
				between(t, "the end", model.Some(f.At[1].AtS/3600), c.to-0.2, c.to+0.2)
				if want := time.Unix(int64(f.At[0].AtS), 0).UTC().Format("Jan 2 15:04"); c.hours > 2 && f.Date != want {
					t.Errorf("the date is %q, want %q", f.Date, want)
				}
				between(t, "the time lost", model.Some(f.Seconds), 0.75*lost, 1.25*lost)
			}
		})
	}
}

func TestTelemetryIsLaidOverADefaultLog(t *testing.T) {
	readings, out := "timestamp, index, power.draw [W]\n", t.TempDir()
	for minute := range 60 {
		readings += fmt.Sprintf("2026/01/01 00:%02d:00.000, 0, 400 W\n", minute)
	}
	log := dailyLog(t, 1, true, func(float64) float64 { return 1 })
	outputOf(t, 0, "replay", log, "--telemetry", saved(t, "gpu.csv", []byte(readings)), "-o", out)
	_, err := os.Stat(filepath.Join(out, "plots", "telemetry.png"))
	mustWork(t, err)
}

func TestPodsThatTakeTurnsDoNotAddUp(t *testing.T) {
	var log strings.Builder
	for i, line := range slices.Collect(strings.Lines(string(lo.Must(os.ReadFile(dailyLog(t, 1, true, func(float64) float64 { return 1 })))))) {
		if i%122 < 90 { // none runs in between
			fmt.Fprintf(&log, "[pod/vllm-%d/vllm] %s", i/122, line)
		}
	}
	s := resultOf[replay.Summary](t, 0, "replay", saved(t, "pods.log", []byte(log.String())))
	if len(s.Engines) != 3 || s.Load.Concurrency != model.Some(16.0) {
		t.Errorf("%d engines have %v requests in flight", len(s.Engines), s.Load.Concurrency)
	}
}

func TestTheBannerGivesTheTokenBudget(t *testing.T) {
	s := resultOf[replay.Summary](t, 0, "replay", need.Shared(t, "data/stock-logs/gb10-qwen3.6-35b-a3b.log.gz"))
	if s.Deployment.TokenBudget != 2048 { // its compiler says "compile range (1, 2048)"
		t.Errorf("the budget is %d", s.Deployment.TokenBudget)
	}
}

func TestPausesCountInTheRate(t *testing.T) {
	path := simulation{rate: 0.04, requests: 60, prompt: "300-900"}.log(t)
	truth := resultOf[replay.Summary](t, 0, "replay", path).Load.RequestsPerS.Value
	between(t, "the rate", resultOf[replay.Summary](t, 0, "replay", defaultLog(t, path)).Load.RequestsPerS, 0.9*truth, 1.1*truth)
}

// stepload draws the same requests from a log of windows as the plan did.
func TestAPlanFromWindowsIsConfirmedWithLengths(t *testing.T) {
	log := defaultLog(t, simulation{rate: 9, requests: 600, prompt: "1000"}.log(t))
	got := resultOf[struct {
		Plans []struct {
			Confirm string `json:"confirm_command"`
		}
	}](t, 0, "plan", log, "-d", "h100-sxm", "--on", "h100-sxm,max-num-batched-tokens=2048", "--gpus", "1", "--objective", "ttft=1s").Plans[0].Confirm
	drawn, err := load.Describe(t.Context(), load.Options{Trace: log}, load.Setup{}, false)
	if err != nil || !strings.Contains(got, "--trace "+log) || math.Abs(drawn.Prompt-1000) > 50 {
		t.Errorf("the command is %s, in which %s; %v", got, drawn, err)
	}
}

// Its prompts are long in some parts and its outputs in others, and requests are few. Its lines average 77 output tokens a second.
func TestDrawnRequestsFollowAVaryingLog(t *testing.T) {
	got := resultOf[struct {
		Source struct {
			Output model.Optional[float64] `json:"output_throughput"`
		}
	}](t, 0, "whatif", need.Shared(t, "data/stock-logs/gb10-qwen3.6-35b-a3b.log.gz"), "-d", "gb10", "--to", "max-num-seqs=64")
	between(t, "the output tokens a second", got.Source.Output, 72, 82)
}
