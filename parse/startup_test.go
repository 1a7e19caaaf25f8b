package parse_test

import (
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/parse"
)

const (
	banner = "Initializing a V1 LLM engine (v0.25.1) with config: model='/hub/models--org--big-8b/snapshots/1f', " +
		"speculative_config=SpeculativeConfig(method='mtp', model='org/draft', dtype=torch.float32, num_spec_tokens=2), dtype=torch.bfloat16, " +
		"tensor_parallel_size=4, pipeline_parallel_size=1, data_parallel_size=1, quantization=fp8, enforce_eager=False, kv_cache_dtype=fp8_e4m3\n"
	startupLines = "non-default args: {'api_key': 'secret, really', 'enable_expert_parallel': True, 'async_scheduling': False, " +
		"'speculative_config': {'model': 'org/draft'}, 'max_num_seqs': 32}\n" +
		"Chunked prefill is enabled with max_num_batched_tokens=2048.\n" + banner + "GPU KV cache size: 1,000,000 tokens\n"
)

func TestStartupLines(t *testing.T) {
	steps, later := joinLines(schedulerLines(traffic(1, 3))), joinLines(schedulerLines(traffic(2, 3)))
	want := model.Spec{
		Model: "org/big-8b", TP: 4, PP: 1, DP: 1, DType: "bfloat16", WeightBits: "fp8", KVBits: "fp8_e4m3",
		ExpertParallel: model.Some(true), Scheduling: "sync", Eager: model.Some(false), TokenBudget: 2048, MaxRequests: 32,
		SpeculativeTokens: model.Some(2), SpeculativeMethod: "mtp", DraftModel: "org/draft", ServerVersion: "0.25.1", KVTokens: 1_000_000,
	}
	failedStart := "non-default args: {'async_scheduling': True}\n" + strings.Replace(banner, "size=4", "size=2", 1)
	got := mustRead(t, failedStart+startupLines+steps+startupLines+later, parse.Options{})
	if !reflect.DeepEqual(got.run.Spec, want) || len(got.warnings) > 0 {
		t.Errorf("got %+v with warnings %v\nwant %+v", got.run.Spec, got.warnings, want)
	}
	got = mustRead(t, startupLines+steps+failedStart+later, parse.Options{})
	if got.run.Spec.TP != 4 || len(got.warnings) != 1 || got.warnings[0].Kind != "another deployment" {
		t.Errorf("after a restart with another TP: %+v with warnings %v", got.run.Spec, got.warnings)
	}
}

func TestContextParallelismIsNamed(t *testing.T) {
	for ranks, want := range map[string]int{"1": 0, "4": 1} {
		start := strings.Replace(banner, "quantization=", "decode_context_parallel_size="+ranks+", quantization=", 1)
		got := mustRead(t, start+joinLines(schedulerLines(traffic(1, 3))), parse.Options{})
		if len(got.warnings) != want || want > 0 && got.warnings[0].Kind != "context parallelism" {
			t.Errorf("over %s GPUs: warnings %v", ranks, got.warnings)
		}
	}
}

func TestRealStartupLines(t *testing.T) {
	got := mustRead(t, string(shared(t, "startup-logs/vllm-qwen36-nvfp4.log"))+joinLines(vllmLines(traffic(1, 3))), parse.Options{})
	want := model.Spec{
		Model: "RedHatAI/Qwen3.6-35B-A3B-NVFP4", TP: 1, PP: 1, DP: 1, DType: "bfloat16", WeightBits: "compressed-tensors",
		Scheduling: "async", Eager: model.Some(false), MaxRequests: 32, SpeculativeTokens: model.Some(3), SpeculativeMethod: "mtp",
		GraphTokens: 256, MemoryShare: 0.85, ServerVersion: "0.25.1", MaxModelLen: 262144, BlockSize: 1072, EnablePrefixCaching: model.Some(false),
		KVTokens: 3_366_051, WeightBytes: 25_179_245_772, // 23.45 GiB
	}
	if !reflect.DeepEqual(got.run.Spec, want) {
		t.Errorf("got %+v\nwant %+v", got.run.Spec, want)
	}
}

func TestRealLogsWithoutSteps(t *testing.T) {
	for name, words := range map[string][]string{
		"sglang.log":            {"SGLang", "no step time", "--enable-forward-pass-metrics"},
		"vllm-failed-start.log": {"ends before the server is up"},
	} {
		err := read(string(shared(t, "startup-logs/"+name)), parse.Options{}).err
		for _, want := range words {
			if !errors.Is(err, parse.ErrNoSteps) || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: error %q lacks %q", name, err, want)
			}
		}
	}
}

func TestLaterLineCorrectsTheKVType(t *testing.T) {
	for _, c := range []struct{ banner, line, want string }{
		{"auto", "FlashInfer resolved query dtypes: prefill=torch.bfloat16, decode=torch.bfloat16, kv_cache_dtype=torch.float8_e4m3fn, arch=sm90", "fp8"},
		{"auto", "FlashInfer resolved query dtypes: prefill=torch.float8_e4m3fn, kv_cache_dtype=torch.bfloat16, arch=sm90", ""},
		{"auto", "Using KV cache scaling factor 1.0 for fp8_e4m3. If this is unintended, verify that k/v_scale scaling factors are properly set in the checkpoint.", "fp8"},
		{"fp8", "Using fp8_ds_mla KV cache format for FLASHMLA_SPARSE backend.", "fp8_ds_mla"},
		{"auto", "Using DeepSeek's fp8_ds_mla KV cache format.", "fp8_ds_mla"},
		{"fp8", "Using standard fp8 KV cache format. To use DeepSeek's fp8_ds_mla KV cache format, please set a backend", "fp8"},
	} {
		start := strings.Replace(banner, "fp8_e4m3", c.banner, 1) + c.line + "\n"
		got := mustRead(t, start+block("", 5, "9 ms")+start+block("", 9, "8 ms"), parse.Options{})
		if got.run.Spec.KVBits != c.want || len(got.warnings) > 0 {
			t.Errorf("%s: %q with warnings %v", c.line, got.run.Spec.KVBits, got.warnings)
		}
	}
}

func TestSGLangIsKnownByEitherFormOfItsArguments(t *testing.T) {
	for _, line := range []string{"server_args=ServerArgs(model_path='m')", "server_args={'model_path': 'm'}"} {
		if err := read(line+"\n", parse.Options{}).err; !strings.Contains(err.Error(), "this is SGLang's log") {
			t.Errorf("%s: %v", line, err)
		}
	}
}

func TestSGLangsStartupLines(t *testing.T) {
	const args = "[2026-01-05 09:00:00] server_args=ServerArgs(model_path='org/big', dtype='auto', quantization=None, kv_cache_dtype='auto', tp_size=8, dp_size=4, " +
		"enable_dp_attention=True, ep_size=8, chunked_prefill_size=-1, max_running_requests=48, disable_radix_cache=False, disable_overlap_schedule=True, " +
		"graphs=Graphs(dtype='float32', sizes=[1, 2]), speculative_algorithm='NEXTN', speculative_num_draft_tokens=4)\n"
	const sizes = "[2026-01-05 09:01:00 DP0 TP0] Load weight end. type=Big, avail mem=47.80 GB, mem usage=64.00 GB.\n" +
		"[2026-01-05 09:01:00 DP0 TP0] KV Cache is allocated. dtype: torch.float8_e4m3fn, #tokens: 185897, K size: 4.25 GB\n" +
		"[2026-01-05 09:01:00 DP0 TP0] max_total_num_tokens=185897, chunked_prefill_size=8192\n"
	whole := model.Spec{
		Server: "sglang", Model: "org/big", TP: 2, DP: 4, ExpertParallel: model.Some(true), KVBits: "fp8", MaxRequests: 48, EnablePrefixCaching: model.Some(true),
		Scheduling: "sync", SpeculativeMethod: "mtp", SpeculativeTokens: model.Some(3), WeightBytes: 64 << 30, KVTokens: 185897,
	}
	cut := model.Spec{Server: "sglang", Model: "org/big", Lost: []string{"tp"}}
	for log, want := range map[string]model.Spec{args + sizes: whole, args[:strings.Index(args, "8, dp_size")+1] + "\n": cut} {
		start, ok := errors.AsType[*parse.StartOnlyError](read(log, parse.Options{}).err)
		if !ok || !reflect.DeepEqual(start.Spec, want) {
			t.Errorf("got %+v\nwant %+v", start, want)
		}
	}
}

func TestOtherFormsOfStartupLines(t *testing.T) {
	const workers = "(Worker_TP0 pid=1) Model loading took 8 GiB\n(Worker_TP3 pid=4) Model loading took 8 GiB\n"
	for name, c := range map[string]struct{ log, want string }{
		"V0":        {"args: Namespace(model='m', tensor_parallel_size=2, block_size=32, max_num_seqs=256)\n# GPU blocks: 1000, # CPU blocks: 9\n", "2 256 32000 false "},
		"0.7":       {banner + "# cuda blocks: 1000, # CPU blocks: 9\n", "4 0 16000 false "},
		"stages":    {banner + "GPU KV cache size: 440,000 tokens\nGPU KV cache size: 458,752 tokens\n", "4 0 440000 false "},
		"no graphs": {strings.Replace(banner, "\n", ", compilation_config={'cudagraph_mode': <CUDAGraphMode.NONE: 0>}\n", 1), "4 0 0 true "},
		"offload":   {"non-default args: {'cpu_offload_gb': 20.0}\n" + banner, "4 0 0 false offloading"},
		"a tail":    {workers + "GPU KV cache size: 9,000 tokens\n", "4 0 9000 false "},
		"cropped":   {"non-default args: {'model_t\n" + workers, "4 0 0 false cut start-up lines"},
	} {
		got := read(c.log, parse.Options{})
		start, ok := errors.AsType[*parse.StartOnlyError](got.err)
		if !ok || fmt.Sprint(start.Spec.TP, start.Spec.MaxRequests, start.Spec.KVTokens, start.Spec.Eager.Value, " "+got.kinds()) != c.want {
			t.Errorf("%s: got %+v and %v, want %s", name, start, got.warnings, c.want)
		}
	}
}
