package benchmarks_test

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/benchmarks"
	"stepcheck/projector/load"
	"stepcheck/projector/perfmodel"
)

const header = "model,device,isl,osl,concurrency,requests,tpot_ms"

func read(t *testing.T, dir, text string) ([]benchmarks.Result, error) {
	t.Helper()
	path := filepath.Join(dir, "results")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return benchmarks.Read(t.Context(), []string{path}, benchmarks.Given{}, func(model.Warning) error { return nil })
}

func TestResultsThatCannotBePlayedAreRefused(t *testing.T) {
	const object = `{"model_id": "m", "device": "d", "mean_tpot_ms": 8, "completed": 1, `
	for text, want := range map[string]string{
		header + "\nm,d,-16,4,1,2,8":                                                               "isl: -16 is not a whole number from 0",
		header + "\nm,d,1e9,4,1,2,8":                                                               "with counts from 1 to 16777216",
		header + "\nm,d,16,4,1,1e9,8":                                                              "limit of 30 million requests",
		header + ",range_ratio\nm,d,16,4,1,2,8,80":                                                 "at most 1",
		header + "\n" + strings.Repeat("9", 9<<20):                                                 "limit of 8 MiB",
		object + `"input_lens": [-1], "output_lens": [2]}`:                                         "are not a request's lengths",
		object + `"request_rate": "fast"}`:                                                         `request_rate: "fast" is not a number`,
		header + ",num_gpus\nm,d,16,4,1,2,8,1\nm,d,16,4,1,2,8,2":                                   `results:3: "num_gpus" is 2, but its layout has 1 device`,
		header + ",tp,tp_size\nm,d,16,4,1,2,8,2,4":                                                 `"tp_size" would change the projection`,
		object + `"decode_context_parallel_size": "2"}`:                                            "cannot be played",
		object + `"enable_lora": "1"}`:                                                             `"enable_lora" is 1`,
		object + `"enable_chunked_prefill": "False"}`:                                              "enable_chunked_prefill: a server without it cannot be played",
		object + `"server_info": {"prefill": [{}], "decode": [{}]}}`:                               "separate prefill cannot be played",
		object + `"spec_decode_acceptance_length": 2.5}`:                                           "give them with --speculative",
		object + `"request_rate": "trace"}`:                                                        "give its requests with --trace",
		object + `"dataset_name": "generated-shared-prefix"}`:                                      "give its requests with --trace",
		object + `"server_info": {"torchao_config": "int4wo-128"}}`:                                "torchao's quantisation cannot be played",
		object + `"server_info": {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 8}}`: "a tree of drafts cannot be played",
		object + `"kv_cache_memory_bytes": 7000000000}`:                                            "would change the projection",
		object + `"errors": ["", "timed out"]}`:                                                    "1 of its 2 requests failed",
		object + `"input_lens": "many"}`:                                                           `input_lens: it must be a list`,
		object + `"total_input_tokens": 1e18, "output_lens": `:                                     "is the file cut short?",
	} {
		if _, err := read(t, t.TempDir(), text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.100q: got %v, want %q", text, err, want)
		}
	}
}

const vllm = `{"model_id": "m", "device": "d", "mean_tpot_ms": 8, "completed": 200, "num_prompts": 200, "request_rate": "inf", "rtfx": 0.0, `

func readOne(t *testing.T, text string) benchmarks.Result {
	t.Helper()
	results, err := read(t, t.TempDir(), text)
	if err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return results[0]
}

func TestSettingsAreThoseOfTheRun(t *testing.T) {
	const totals = vllm + `"total_input_tokens": 2000, "total_output_tokens": 400, `
	for keys, want := range map[string]string{
		`"prefill_replicas": "0", "prefill_tp": 0, "max_num_seqs": "None", "speculative": "false", "cpu_offload_gb": 0, "model_name": "x"`: "",
		`"max_model_len": -1, "server_info": {"mem_fraction_static": 0.8}`:                                                                 "gpu-memory-utilization=0.8",
		`"tensor_parallel_size": "2", "kv_cache_dtype": "fp8", "enforce_eager": "True", "async_scheduling": false`:                         "eager=true kv-bits=fp8 scheduling=sync tp=2",
		// 15,360 accepted in 10,240 steps are 1.5 of 3.
		`"spec_decode_num_drafts": 10240, "spec_decode_draft_tokens": 30720, "spec_decode_accepted_tokens": 15360`: "speculative=3,acceptance=0.5",
		// Half of the steps drafted fewer than 4, and a step gained one token.
		`"spec_decode_num_drafts": 100, "spec_decode_draft_tokens": 250, "spec_decode_accepted_tokens": 100,
			"spec_decode_per_position_acceptance_rates": [0.5, 0.3, 0.1, 0.1]`: "speculative=4,acceptance=0.25",
		`"spec_decode_acceptance_rate": 50, "spec_decode_acceptance_length": 2, "speculative_config": "{\"method\": \"mtp\"}"`: "speculative=2,acceptance=0.5,method=mtp",
		`"concurrency": 7.9, "max_concurrency": null, "server_info": {"device": "cuda", "tp_size": 8, "dp_size": 4, "enable_dp_attention": true,
			"ep_size": 8, "quantization": null, "kv_cache_dtype": "auto", "disaggregation_mode": "null"}`: "dp=4 expert-parallel=true tp=2",
		`"accept_length": 2.5, "server_info": {"tp_size": 2, "dp_size": 2, "chunked_prefill_size": 4096,
			"speculative_algorithm": "NEXTN", "speculative_num_draft_tokens": 4}`: "max-num-batched-tokens=4096 replicas=2 speculative=3,acceptance=0.5,method=mtp tp=2",
	} {
		var got []string
		for name, value := range readOne(t, totals+keys+"}").Settings.Stated() {
			if name != "model" && name != "device" && name != "random-tokens" {
				got = append(got, name+"="+value)
			}
		}
		if slices.Sort(got); strings.Join(got, " ") != want {
			t.Errorf("%s gives %s, want %s", keys, got, want)
		}
	}
}

func TestEachProgramsRangeRatio(t *testing.T) {
	const lengths = vllm + `"random_input_len": 8000, "random_output_len": 500, `
	for text, want := range map[string]string{
		header + ",range_ratio\nm,d,8000,500,1,2,8,0.2":                                                 "1600-8000",
		header + ",random_range_ratio\nm,d,8000,500,1,2,8,0.2":                                          "6400-9600",
		lengths + `"random_range_ratio": "0"}`:                                                          "8000",
		lengths + `"random_range_ratio": 1}`:                                                            "8000",
		lengths + `"random_prefix_len": 100}`:                                                           "8100",
		lengths + `"random_range_ratio": 0.2, "backend": "sglang"}`:                                     "1600-8000",
		lengths + `"random_range_ratio": 0, "backend": "vllm", "total_output_tokens_retokenized": 9}`:   "1-8000",
		lengths + `"dataset_name": "sharegpt", "total_input_tokens": 2000, "total_output_tokens": 400}`: "10",
	} {
		if got := readOne(t, text).Load.PromptTokens.String(); got != want {
			t.Errorf("%s gives prompts of %s, want %s", text, got, want)
		}
	}
}

// played sums up a result's requests.
type played struct {
	span                    float64
	prompts, outputs        int
	shortestOut, longestOut int
	shared                  int
}

func play(t *testing.T, text string) (p played) {
	t.Helper()
	r := readOne(t, text)
	options, err := r.Workload(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	w, err := load.New(t.Context(), options, load.Setup{})
	if err != nil {
		t.Fatal(err)
	}
	p.shortestOut = math.MaxInt
	for next, err := w.Next(); err == nil; next, err = w.Next() {
		p.span, p.prompts, p.outputs = next.At.Seconds(), p.prompts+next.PromptTokens, p.outputs+next.OutputTokens
		p.shortestOut, p.longestOut, p.shared = min(p.shortestOut, next.OutputTokens), max(p.longestOut, next.OutputTokens), 0
		for _, part := range next.Shared() {
			p.shared += part.Tokens
		}
	}
	return p
}

func TestArrivalsAreThoseOfTheRun(t *testing.T) {
	const totals, ramp = vllm + `"total_input_tokens": 2000, "total_output_tokens": 400, `, `"ramp_up_start_rps": 1, "ramp_up_end_rps": 40, "ramp_up_strategy": `
	const three = `{"model_id": "m", "device": "d", "mean_tpot_ms": 8, "completed": 3, "request_rate": "inf", "input_lens": [5, 6, 7], "output_lens": [2, 2, 2], "start_times": [100, 107, 103]`
	for text, want := range map[string]float64{
		header + ",rate,burstiness\nm,d,16,4,,200,8,10,0.7":             19.9,
		header + ",rate,burstiness\nm,d,16,4,,200,8,10,inf":             19.9,
		totals + ramp + `"linear"}`:                                     19.3, // the sum of 1 / (1 + 39 i / 199) for i below 199
		totals + ramp + `"exponential"}`:                                53.1, // and of 40 ^ (-i / 199)
		three + "}":                                                     7,
		three + `, "max_concurrency": 2}`:                               0, // a closed loop
		three + `, "max_concurrency": 2, "max_concurrent_requests": 1}`: 7,
		three + `, "max_concurrency": 2, "queue_times": [0, 1, 0]}`:     6,
	} {
		if got := play(t, text).span; math.Abs(got-want) > 0.05 {
			t.Errorf("%s: the arrivals span %g s, want %g", text, got, want)
		}
	}
}

func TestLengthsAreThoseOfTheRun(t *testing.T) {
	p := play(t, vllm+`"total_input_tokens": 200001, "total_output_tokens": 180001}`)
	if p.prompts != 200001 || p.outputs != 180001 || p.shortestOut > 820 || p.longestOut < 980 || p.longestOut > 1020 {
		t.Errorf("totals that do not divide give %+v", p)
	}
	// Outputs from 0.5 to 1.5 of 900 deviate by 900 / sqrt(12) = 260 tokens, which at 8 ms is 2,078 ms.
	p = play(t, vllm+`"total_input_tokens": 200000, "total_output_tokens": 180001, "std_e2el_ms": 2078}`)
	if math.Abs(float64(p.longestOut-p.shortestOut)-900) > 50 {
		t.Errorf("the spread of E2EL gives %+v", p)
	}
	// The last of 200 exponential quantiles is ln(400) = 6 times the mean.
	p = play(t, header+",lengths,mean_in,mean_out\nm,d,430,394,8,200,8,sharegpt,219,201")
	if p.prompts != 200*219 || p.outputs != 200*201 || math.Abs(float64(p.longestOut)-6*201) > 10 {
		t.Errorf("ShareGPT gives %+v", p)
	}
	p = play(t, header+",mean_in\nm,d,516,4,8,10,8,724")
	if p.prompts != 7240 || p.shared != 724-516 {
		t.Errorf("a cached prefix gives %+v", p)
	}
}

// FuzzResults checks that a result which is accepted has a load, and no figure that could not have been measured.
func FuzzResults(f *testing.F) {
	f.Add(header + ",range_ratio,tp,ep,kind,speculative,rate,ttft_ms\nm,d,\"1,024\",4,1,2,8.5,0.8,2,2,step,3,,20\n")
	f.Add(`[{"model_id": "m", "device": "d", "tp": "2", "completed": 2, "request_rate": 1, "burstiness": 2, "input_lens": [9, 30], "output_lens": [2, 3], "mean_tpot_ms": 8}]`)
	f.Add(`{"schema": "stepload.summary/1", "model_id": "m", "device": "d", "completed": 2, "total_input_tokens": 9, "total_output_tokens": 4, "mean_ttft_ms": 8, "traffic": {"arrival": "burst"}}`)
	f.Add(vllm + `"random_input_len": 8, "random_output_len": 5, "random_range_ratio": 0.5, "random_prefix_len": 1, "burstiness": Infinity, "accept_length": 2, "server_info": {"tp_size": 2, "dp_size": 2, "speculative_algorithm": "EAGLE"}}`)
	f.Add(vllm + `"total_input_tokens": 2001, "total_output_tokens": 401, "std_e2el_ms": 9, "ramp_up_strategy": "linear", "ramp_up_start_rps": 1, "ramp_up_end_rps": 4, "spec_decode_num_drafts": 1, "spec_decode_draft_tokens": 3}`)
	f.Add(vllm + `"input_lens": [9, 30], "output_lens": [2, 3], "start_times": [1, 2], "queue_times": [0, 0], "max_concurrency": 1}`)
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, text string) {
		results, _ := read(t, dir, text)
		for _, r := range results {
			m := r.Measured
			measured := m.TPOT.Known || m.TTFT.Known || m.Throughput.Known
			if !measured || min(m.TPOT.Or(1), m.TTFT.Or(1), m.Throughput.Or(1)) <= 0 || r.Load.Trace == "" && r.Load.PromptTokens.IsZero() {
				t.Errorf("%q gives %+v", text, r)
			}
			if r.Load.Requests > 1000 || r.Load.Duration > 0 {
				continue
			}
			options, _ := r.Workload(t.Context())
			if slices.ContainsFunc(options.Rows, func(row load.Row) bool { return math.IsNaN(row.At) || row.Prompt < 0 || row.Output < 0 }) {
				t.Errorf("%q gives %+v", text, options.Rows)
			}
		}
	})
}

func TestAReleaseThatIsNotNamedGoesByTheDate(t *testing.T) {
	// vLLM 0.11 came out on 2 October 2025, and 0.17 on 7 March 2026.
	for cells, want := range map[string]string{"latest,2025-10-08": "0.11.0", "nightly,2026-03-09": "0.17.0", "0.10.2,2026-03-09": "0.10.2", "latest,2026-01": "0.13.0", "latest,": ""} {
		if got := readOne(t, header+",engine_version,date\nm,d,16,4,1,2,8,"+cells).Settings.ServerVersion; got != want {
			t.Errorf("%s gives %q, want %q", cells, got, want)
		}
	}
}

// projected plays rows of a table with flags.
func projected(t *testing.T, text string, flags model.Spec) []benchmarks.Figures {
	t.Helper()
	path, quiet := filepath.Join(t.TempDir(), "results"), func(model.Warning) error { return nil }
	lo.Must0(os.WriteFile(path, []byte(text), 0o600))
	results := lo.Must(benchmarks.Read(t.Context(), []string{path}, benchmarks.Given{Settings: flags}, quiet))
	return lo.Map(lo.Must(benchmarks.PlayAll(t.Context(), results, perfmodel.Flags{}, quiet)), func(p benchmarks.Played, i int) benchmarks.Figures {
		if p.Err != nil {
			t.Fatalf("row %d: %v", i+1, p.Err)
		}
		return p.Projected
	})
}

func TestALoggedCacheHoldsBesideFlags(t *testing.T) {
	const row = "qwen3-8b,1000,24,32,32,9,"
	got := projected(t, "model,isl,osl,concurrency,requests,tpot_ms,logged_kv_tokens,num_gpu_blocks_override\n"+row+"4096,\n"+row+",256\n"+row+",", model.Spec{Device: "h100-sxm"})
	if got[0] != got[1] || got[0] == got[2] {
		t.Errorf("with 4,096 logged tokens, 256 blocks of 16, and neither: %+v", got)
	}
}

func TestARunThatWasMeasuredIsPlayedWhole(t *testing.T) {
	got := projected(t, header+`
qwen3-8b,h100-sxm,40000,2,1,1,9
qwen3-8b,h100-sxm,80000,2,1,1,9
qwen3-32b,h100-sxm,40000,2,1,1,9
qwen3-14b,rtx-5090,100,2,1,1,9`, model.Spec{ServerVersion: "0.11.0"})
	// The config's limit is 40,960 tokens. The last two rows need more memory than vLLM's default share.
	if !(got[1].TTFT.Value > 2*got[0].TTFT.Value) {
		t.Errorf("a prompt of twice the length was cut: %+v", got)
	}
}

// Measured on two L40S cards: 116 tokens a second with TP, and 81 with PP.
func TestTwoStagesLoseToTwoShardsAsMeasured(t *testing.T) {
	const row = "\nQwen/Qwen3.6-27B,l40s,4096,128,100,200,300,"
	got := projected(t, header+",tp,pp"+row+"2,1"+row+"1,2", model.Spec{})
	tp, pp := got[0].Throughput.Value, got[1].Throughput.Value
	if !(tp > 1.05*pp && math.Abs(tp/116-1) < 0.2 && math.Abs(pp/81-1) < 0.2) {
		t.Errorf("%.0f tokens a second with TP, and %.0f with PP", tp, pp)
	}
}

func TestADataSetIsTextAndDrawnLengthsAreRandomTokens(t *testing.T) {
	for lengths, want := range map[string]bool{"": true, "uniform 0.8n-n": true, "random": true, "sharegpt": false, "sonnet": false, "fixed (book text)": false} {
		if got := readOne(t, header+",lengths\nm,d,16,4,1,2,8,"+lengths).Settings.RandomTokens; got != model.Some(want) {
			t.Errorf("%q: random tokens are %v", lengths, got)
		}
	}
}
