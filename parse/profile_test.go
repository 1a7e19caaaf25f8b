package parse_test

import (
	"bytes"
	"encoding/json"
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

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/testdata/need"
)

// A trace is made step by step. Each step's mark is 10 ms after the last, and its kernels run 15 ms after
// it, and so within the next step's time.
type trace struct {
	rank   int
	events []map[string]any
	steps  int
}

// A ran is a kernel with its start in the step and its length, in microseconds.
type ran struct {
	name        string
	start, took float64
}

func (t *trace) step(mark string, kernels ...ran) *trace {
	at := 1e4 * float64(t.steps)
	t.steps++
	add := func(category, name string, start, took float64, args map[string]any) {
		t.events = append(t.events, map[string]any{"ph": "X", "cat": category, "name": name, "ts": at + start, "dur": took, "args": args})
	}
	add("user_annotation", mark, 0, 50, nil)
	add("gpu_user_annotation", mark, 15e3, 50, nil)
	add("python_function", `f("{") \ }`, 1, 1, nil)
	for i, k := range kernels {
		args := map[string]any{"correlation": len(t.events), "grid": []int{40, 1, 1}}
		add([]string{"cuda_runtime", "cuda_driver"}[i%2], "launch", float64(30*(i+1)), 1, args) // the later ones are outside the mark
		add("kernel", k.name, 15e3+k.start, k.took, args)
	}
	return t
}

func (t *trace) json() []byte {
	events := slices.Clone(t.events)
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(events), func(i, j int) { events[i], events[j] = events[j], events[i] })
	return lo.Must(json.Marshal(map[string]any{
		"baseTimeNanoseconds": 1.7e18, "deviceProperties": []any{map[string]any{"name": "NVIDIA H200"}},
		"distributedInfo": map[string]int{"rank": t.rank, "world_size": 2}, "traceEvents": events,
	}))
}

func readTraces(options parse.Options, files map[string][]byte) (steps []model.Step, run model.Run, err error) {
	names := lo.Keys(files)
	slices.Sort(names)
	f, err := parse.OpenFiles(names, options, func(name string) (io.ReadCloser, string, error) {
		return io.NopCloser(bytes.NewReader(files[name])), name, nil
	}, false)
	for err == nil {
		var step model.Step
		err = f.Read(&step)
		if errors.Is(err, io.EOF) {
			return steps, f.Run(), nil
		}
		steps = append(steps, step)
	}
	return nil, run, err
}

func stepsOf(t *testing.T, options parse.Options, tr *trace) []model.Step {
	t.Helper()
	steps, _, err := readTraces(options, map[string][]byte{"t.json": tr.json()})
	if err != nil {
		t.Fatal(err)
	}
	return steps
}

func micros(k *model.Kernels) string {
	return fmt.Sprintf("%.0f wait %.0f idle %.0f", lo.Map(k.Seconds[:], func(s float64, _ int) float64 { return 1e6 * s }), 1e6*k.Wait, 1e6*k.Idle)
}

const twoDecodes = "execute_context_0(0)_generation_2(2)"

func TestRealTracesGiveTheirSums(t *testing.T) {
	for name, want := range map[string]struct {
		device      string
		steps, idle int
		total       float64
		classes     map[model.Class]float64
	}{
		"mi300x-gpt-oss-20b-decode":     {"mi300x", 1, 0, 10.718, map[model.Class]float64{model.Experts: 7.03, model.Attention: 0.72, model.Head: 0.28}},
		"b200-gpt-oss-120b-tp8-prefill": {"b200", 1, 0, 11.666, map[model.Class]float64{model.Experts: 5.21, model.Communication: 2.12}},
		"rtx3090-gpt-oss-20b":           {"rtx-3090", 17, 1, 195.283, map[model.Class]float64{model.Experts: 98.24}},
	} {
		file := lo.Must(os.ReadFile(filepath.Join(need.Shared(t, "data/profiles"), name+".json.gz")))
		steps, run, err := readTraces(parse.Options{}, map[string][]byte{name: file})
		if err != nil || len(steps) != want.steps || run.Idle != want.idle || run.Spec.Device != want.device {
			t.Fatalf("%s: %d steps, %d idle, on %q; error %v", name, len(steps), run.Idle, run.Spec.Device, err)
		}
		near := func(what any, ms float64, seconds func(model.Step) float64) {
			if got := 1e3 * lo.SumBy(steps, seconds); math.Abs(got/ms-1) > 0.02 {
				t.Errorf("%s: %v takes %.3f ms, want %g", name, what, got, ms)
			}
		}
		near("all", want.total, func(s model.Step) float64 { return s.Seconds })
		for class, ms := range want.classes {
			near(class, ms, func(s model.Step) float64 { return s.Kernels.Seconds[class] })
		}
		if i := slices.IndexFunc(run.Kernels, func(k model.KernelSum) bool { return k.Unknown }); i >= 0 && 1e3*run.Kernels[i].Seconds > 0.01*want.total {
			t.Errorf("%s: no pattern knows %+v", name, run.Kernels[i])
		}
	}
}

func TestMarksGiveTheirBatches(t *testing.T) {
	for mark, want := range map[string]string{
		// Prefills of 8 tokens on 2, and of 4 on 6: sk = 10 + 10, sqsq = 64 + 16, sqsk = 80 + 40.
		"execute_14_context_2(sq12sk20sqsq80sqsk120)_generation_2(sq2sk31sqsq2sqsk31)": "[{15 1 true} {14 1 true} {2 8 false} {6 4 false}]",
		"step[EXTEND bs=2 toks=12 c_sqsq=80 c_sqsk=120 c_sk=20]":                       "[{2 8 false} {6 4 false}]",
		"step[MIXED bs=2 c=1 g=1 c_sq=5 c_sk=8 c_sqsq=25 c_sqsk=40 g_sq=1 g_sk=12]":    "[{11 1 true} {3 5 false}]",
		"step[DECODE bs=2 g_sq=4 g_sqsq=8 g_sqsk=60 g_sk=30]":                          "[{13 2 true} {13 2 true}]",
		"step[VERIFY bs=2 g_sq=8 g_sqsq=32 g_sqsk=120 g_sk=30]":                        "[{15 4 true} {15 4 true}]", // its lengths are those before the step
		"step[DECODE bs=1]":                             "[{1 1 true}] blind",
		"step[EXTEND bs=1 toks=9]":                      "[{0 9 false}] blind",
		"execute_context_1(888_788544)_generation_1(3)": "[{1 3 true} {0 888 false}] blind",
		"execute_new_1_cached_2":                        "[{1 1 true} {1 1 true} {0 38 false}] blind",
		"execute_new_0_cached_2":                        "[{1 1 true} {0 39 false}] blind", // 40 tokens are no two decodes
	} {
		step := stepsOf(t, parse.Options{}, new(trace).step(mark, ran{"reshape_and_cache_flash_kernel", 0, 5}))[0]
		got := fmt.Sprint(step.Batch)
		if step.Kernels.NoContexts {
			got += " blind"
		}
		if got != want {
			t.Errorf("%s: got %s, want %s", mark, got, want)
		}
	}
}

func TestSGLangsDrafterIsPartOfTheStep(t *testing.T) {
	drafts := parse.Options{Deployment: func(model.Spec) model.Deployment { return model.Deployment{Speculation: model.Speculation{Tokens: 3}} }}
	for verify, draft := range map[string]string{"step[VERIFY bs=2]": "step[DRAFT bs=2]", "step[TARGET_VERIFY bs=2]": "step[DECODE bs=2]"} {
		tr := new(trace).step(verify, ran{"fmha", 0, 50}).step(draft, ran{"fmha", 0, 7}).step("step[DRAFT_EXTEND_V2 bs=2]", ran{"fmha", 0, 3})
		if got := (result{steps: stepsOf(t, drafts, tr)}).brief(); got != "1+4 1+4 @0.06" {
			t.Errorf("%s: got %s", verify, got)
		}
		if _, _, err := readTraces(parse.Options{}, map[string][]byte{"t": tr.json()}); err == nil || !strings.Contains(err.Error(), "--speculative") {
			t.Errorf("%s without its drafts: got %v", verify, err)
		}
	}
}

func TestRanksGiveTheLayout(t *testing.T) {
	const named = `"pg_config":[{"pg_desc":"default_pg","pg_size":4},{"pg_desc":"tp:device","pg_size":2},{"pg_desc":"tp:cpu","pg_size":2},{"pg_desc":"ep:device","pg_size":4}],`
	for _, c := range []struct {
		names  []string
		groups string
		tp, dp int
	}{
		{[]string{"7-TP-0-DP-0-EP-0", "7-TP-1-DP-0-EP-1", "7-TP-2-DP-1-EP-2", "7-TP-3-DP-1-EP-3"}, "", 2, 2}, // SGLang's --tp 4 --dp 2 --enable-dp-attention
		{[]string{"dp0_pp0_tp0_rank0", "dp0_pp0_tp1_rank1", "dp1_pp0_tp0_rank0", "dp1_pp0_tp1_rank1"}, "", 2, 2},
		{[]string{"dp0_pp0_tp0_rank0", "dp0_pp0_tp1_rank1", "dp0_pp1_tp0_rank2", "dp0_pp1_tp1_rank3"}, "", 2, 0},
		{[]string{"7-TP-0", "7-TP-1", "7-TP-2", "7-TP-3"}, "", 4, 0},
		{[]string{"dp0_pp0_tp0_rank0", "dp0_pp0_tp1_rank1", "dp1_pp0_tp0_rank0", "dp1_pp0_tp1_rank1"}, named, 2, 2},
	} {
		files := map[string][]byte{}
		for rank, name := range c.names {
			text := (&trace{rank: rank}).step(lo.Ternary(name[0] == 'd', twoDecodes, "step[DECODE bs=2]"), ran{"fmha", 0, 5}).json()
			files[name+".trace.json"] = bytes.Replace(text, []byte(`"world_size":2`), []byte(c.groups+`"world_size":4`), 1)
		}
		if steps, run, err := readTraces(parse.Options{}, files); err != nil || run.Spec.TP != c.tp || run.Spec.DP != c.dp || len(steps) != max(c.dp, 1) {
			t.Errorf("%s: %d steps at TP %d and DP %d, error %v", c.names, len(steps), run.Spec.TP, run.Spec.DP, err)
		}
	}
}

func TestAConvertedTraceOpensWhole(t *testing.T) {
	tr := new(trace).step(twoDecodes, ran{"fmha", 0, 250}, ran{"mystery", 500, 125}, ran{"nvjet", 625, 500})
	steps, run, err := readTraces(parse.Options{}, map[string][]byte{"t": tr.json()})
	frozen := fixture(t, "compat/trace-steps-v1.jsonl")
	if err != nil || written(t, run, "jsonl", steps) != frozen {
		t.Fatalf("error %v, and the log\n%s", err, written(t, run, "jsonl", steps))
	}
	got := mustRead(t, frozen, parse.Options{})
	if micros(got.steps[0].Kernels) != "[0 0 250 500 0 125] wait 0 idle 250" || !got.steps[0].Kernels.NoContexts || !slices.Equal(got.run.Kernels, run.Kernels) {
		t.Errorf("got %+v of %+v", got.steps[0].Kernels, got.run)
	}
	if err := read(frozen+nativeStep(1, 1, 9), parse.Options{}).err; err == nil || !strings.Contains(err.Error(), "in every step") {
		t.Errorf("a step without kernels gives %v", err)
	}
}

func TestKernelsGoToTheStepThatLaunchedThemAndOverlapsCountOnce(t *testing.T) {
	own := lo.Must(parse.ReadKernelPatterns(bytes.NewReader(lo.Must(os.ReadFile("../testdata/compat/kernel-classes-v1.yaml")))))
	steps := stepsOf(t, parse.Options{KernelPatterns: own}, new(trace).
		step(twoDecodes, ran{"nvjet_a", 0, 100}, ran{"fused_moe_kernel", 60, 100}, ran{"ACME_gemm", 200, 10}, ran{"nvjet_a", 210, 300}, ran{"mystery", 510, 7}).
		step("execute_context_0(0)_generation_0(0)", ran{"Memcpy HtoD", 0, 1}).
		step(twoDecodes, ran{"nvjet_a", 0, 9}))
	// The first two share 40 us. The last GEMM is the head.
	if got, want := micros(steps[0].Kernels), "[80 80 10 300 0 7] wait 0 idle 40"; got != want || len(steps) != 2 || math.Abs(steps[1].Seconds-9e-6) > 1e-12 {
		t.Errorf("got %s, want %s, in %d steps", got, want, len(steps))
	}
}

func TestStepsThatATraceHasOnlyInPartAreSkipped(t *testing.T) {
	whole := []ran{{"fmha", 0, 5}, {"fmha", 5, 5}, {"fmha", 10, 5}}
	tr := new(trace).step(twoDecodes, whole...).step(twoDecodes, whole...).step(twoDecodes, whole...).step(twoDecodes, whole[:2]...).step(twoDecodes)
	steps, run, err := readTraces(parse.Options{}, map[string][]byte{"t": tr.json()})
	if err != nil || len(steps) != 3 || run.Skipped != 2 {
		t.Errorf("%d steps and %d skipped, error %v", len(steps), run.Skipped, err)
	}
}

func TestTheHeadIsFoundBeforeADrafterWithASmallerOne(t *testing.T) {
	kernels := lo.Times(64, func(i int) ran { return ran{"nvjet_layer", float64(10 * i), 10} })
	kernels = append(kernels, ran{"nvjet_head", 640, 200}, ran{"nvjet_layer", 840, 10}, ran{"nvjet_draft_head", 850, 15})
	if got, want := micros(stepsOf(t, parse.Options{}, new(trace).step(twoDecodes, kernels...))[0].Kernels), "[650 0 0 215 0 0] wait 0 idle 0"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestKernelsAreClassedByName(t *testing.T) {
	for class, names := range map[model.Class][]string{
		model.Attention: {
			"void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<cutlass::gemm::X>>>", "void flash::flash_fwd_splitkv_kernel<T>",
			"void flashinfer::BatchPrefillWithPagedKVCacheKernel<(flashinfer::PosEncodingMode)0>", "_fwd_grouped_kernel_stage1",
			"void paged_attention_ll4mi_QKV_mfma16_kernel<(vllm::Fp8KVCacheDataType)0>", "fused_recurrent_gated_delta_rule_fwd_kernel",
		},
		model.Experts: {
			"void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 4096u, (deep_gemm::GemmType)2>", "aiter::fmoe_bf16_blockscaleFp8_g1u1_vs_silu_1tg_ps_32x256",
			"void cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<T>>>", "void ck::kernel_moe_gemm<T>",
		},
		model.GEMM: {
			"void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 4096u, (deep_gemm::GemmType)0>", "void marlin::Marlin<half>", "_w8a8_block_fp8_matmul",
			"void wvSplitK_hf_sml_<T>", "sm90_xmma_gemm_bf16bf16_bf16f32", "triton_tem_fused_mm_0",
		},
		model.Communication: {"void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<RMSNorm>", "void deep_ep::internode_ll::dispatch<T>"},
		model.Other: {
			"triton_red_fused_all_reduce_marlin_gemm_0", "void vllm::moe::moe_sum_kernel<T>", "_silu_mul_fp8_quant_deep_gemm", "_gemma4_routing_kernel", "_fwd_kernel_ep_gather",
			"void vllm::concat_and_cache_mla_kernel<T>", "void flash::prepare_varlen_num_blocks_kernel<1>", "void flashinfer::norm::FusedAddRMSNormKernel<8u>",
		},
	} {
		for _, name := range names {
			_, run, err := readTraces(parse.Options{}, map[string][]byte{"t": new(trace).step(twoDecodes, ran{name, 0, 9}, ran{"nvjet_head", 9, 1}).json()})
			if err != nil || run.Kernels[0].Class != class || run.Kernels[0].Unknown {
				t.Errorf("want %s, got %+v; error %v", class, run.Kernels, err)
			}
		}
	}
}

func TestRanksAreOneRunAndTheirWaitIsNoCommunication(t *testing.T) {
	// Each rank in turn computes for 60 us longer, while the other waits in an all-reduce of 20 us.
	layers := func(first, second float64) []ran {
		return []ran{{"fused_moe", 0, first}, {"ncclKernel", first, 120 - first}, {"fused_moe", 120, second}, {"ncclKernel", 120 + second, 120 - second}}
	}
	const one = "execute_context_0(0)_generation_1(1)"
	a := new(trace).step(one, layers(1, 1)...).step(twoDecodes, layers(100, 40)...)
	b := (&trace{rank: 1, steps: 1}).step(twoDecodes, layers(40, 100)...) // its profiler began a step later
	frontEnd := []byte(`{"traceEvents": []}`)
	steps, run, err := readTraces(parse.Options{}, map[string][]byte{"0.async_llm": frontEnd, "rank0": a.json(), "rank1": b.json()})
	if err != nil || len(steps) != 1 || run.Skipped != 1 || run.Spec.TP != 2 || run.Spec.Device != "h200" {
		t.Fatalf("%d steps of %+v, error %v", len(steps), run.Spec, err)
	}
	if got, want := micros(steps[0].Kernels), "[0 140 0 0 40 0] wait 60 idle 0"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	for files, want := range map[[2]string]string{
		{"dp0_pp0_tp0_rank0.1.json", "dp0_pp1_tp0_rank1.1.json"}: "[0 1 0 1]",
		{"7-TP-0-DP-0.trace.json", "7-TP-1-DP-1.trace.json"}:     "[0 1 1 1 0 1 1 1]",
	} {
		same := new(trace).step(one, layers(1, 1)...).step(one, layers(1, 1)...).json()
		steps, _, err := readTraces(parse.Options{}, map[string][]byte{files[0]: same, files[1]: same})
		got := lo.FlatMap(steps, func(s model.Step, _ int) []int { return []int{s.Engine, len(s.Batch)} })
		if total := lo.SumBy(steps, func(s model.Step) float64 { return s.Seconds }); err != nil || fmt.Sprint(got) != want || math.Abs(total-4*240e-6) > 1e-9 {
			t.Errorf("%s: engines and requests %v in %g s, error %v", files, got, total, err)
		}
	}
}

func TestContextsComeFromTheLogsStepsOfTheSameTime(t *testing.T) {
	tr := new(trace).step(twoDecodes, ran{"fmha", 0, 5}).step(twoDecodes, ran{"fmha", 0, 5})
	log := func(timed bool) parse.Options {
		return parse.Options{ContextLog: func(visit func(*model.Step)) error {
			for i := range 9 {
				start := model.Optional[float64]{Value: 1.7e9 + 0.01*float64(i-4), Known: true}
				visit(&model.Step{Batch: model.Batch{model.NewRequest(100+i, 1), model.NewRequest(7, 1)}, Start: lo.Ternary(timed, start, model.Optional[float64]{})})
			}
			return nil
		}}
	}
	if step := stepsOf(t, log(true), tr)[1]; step.Batch[0].Context != 105 || step.Kernels.NoContexts {
		t.Errorf("got %+v", step)
	}
	if step := stepsOf(t, parse.Options{Context: 300}, tr)[0]; step.Batch.Totals().Context() != 600 || step.Kernels.NoContexts {
		t.Errorf("got %+v", step)
	}
	_, _, err := readTraces(log(false), map[string][]byte{"t": tr.json()})
	if err == nil || !strings.Contains(err.Error(), "8 stretches") {
		t.Errorf("without a clock, got %v", err)
	}
}

func TestATraceThatCannotBeReadSaysWhy(t *testing.T) {
	whole := new(trace).step(twoDecodes, ran{"fmha", 0, 5}).json()
	for want, text := range map[string][]byte{
		"was not written to its end": whole[:len(whole)-40],
		"none of its kernels":        new(trace).step(twoDecodes).json(),
		"are merged":                 bytes.Replace(new(trace).step(twoDecodes, ran{"fmha", 0, 5}).step(twoDecodes).json(), []byte(`"cat":"user_`), []byte(`"pid":"[TP01] 7","cat":"user_`), 1),
		"marks no step":              new(trace).step("forward", ran{"fmha", 0, 5}).json(),
		"does not tell its tokens":   new(trace).step("step[MIXED bs=2]", ran{"fmha", 0, 5}).json(),
	} {
		_, _, err := readTraces(parse.Options{}, map[string][]byte{"t": text})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func FuzzProfile(f *testing.F) {
	for _, mark := range []string{"execute_new_1_cached_2", "step[MIXED bs=2 c=1 g=1 c_sq=5 c_sk=8 g_sk=12]", "execute_14_context_2(sq12sk20sqsq80sqsk120)_generation_2(sq2sk31sqsq2sqsk31)"} {
		text := new(trace).step(mark, ran{"nvjet_and_cache", 0, 5}, ran{"nccl", 2, 9}).json()
		f.Add(text, text)
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		steps, _, _ := readTraces(parse.Options{Format: "torch-profiler"}, map[string][]byte{"rank0": first, "rank1": bytes.Replace(second, []byte(`"rank":0`), []byte(`"rank":1`), 1)})
		for _, s := range steps {
			if s.Kernels != nil && !(lo.Min(s.Kernels.Seconds[:]) >= 0 && s.Kernels.Wait >= 0 && s.Kernels.Wait+s.Kernels.Idle < math.Inf(1) && math.Abs(lo.Sum(s.Kernels.Seconds[:])/s.Seconds-1) < 1e-9) {
				t.Errorf("%g s of %+v", s.Seconds, s.Kernels)
			}
		}
	})
}

// BenchmarkProfile reads a trace whose events are all kernels, which is the slowest kind for its size.
func BenchmarkProfile(b *testing.B) {
	var tr trace
	for range 100 {
		tr.step(twoDecodes, slices.Repeat([]ran{{strings.Repeat("nvjet_", 30), 0, 5}}, 300)...)
	}
	files := map[string][]byte{"t": tr.json()}
	b.SetBytes(int64(len(files["t"])))
	for b.Loop() {
		lo.Must2(readTraces(parse.Options{}, files))
	}
}
