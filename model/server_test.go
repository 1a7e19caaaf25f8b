package model_test

import (
	"fmt"
	"strings"
	"testing"

	"stepcheck/model"
)

// specOf reads "model device key=value ...".
func specOf(t *testing.T, text string) model.Spec {
	t.Helper()
	words := strings.Fields(text)
	spec := model.Spec{Model: words[0], Device: words[1]}
	for _, word := range words[2:] {
		key, value, _ := strings.Cut(word, "=")
		check(t, spec.Set(key, value))
	}
	return spec
}

func TestDefaultsGoByReleaseAndDevice(t *testing.T) {
	for text, want := range map[string]string{
		"llama-3.1-8b b200":                       "16384 1024",
		"llama-3.1-8b b200 server-version=0.27.0": "8192 1024",
		"llama-3.1-8b a100-sxm-80":                "2048 256",
		"llama-3.1-8b gb10 server-version=0.25.1": "8192 1024",
		"llama-3.1-8b gb10":                       "2048 256",
		"llama-3.1-8b tpu-v6e":                    "1024 256",
		"llama-3.1-8b tpu-v5e":                    "512 256",
		"llama-3.1-8b cpu tp=2":                   "4096 256",
		"llama-3.1-8b h100 server-version=0.11.0": "8192 1024 sync",
		"qwen3.5-27b h100 server-version=0.25.1":  "8192 1024 uncached",
		"qwen3.5-27b h100":                        "8192 1024",
		"gemma-4-31b l40s":                        "2496 256",
		"mine my-chip max-num-batched-tokens=100": "100 100",
		"deepseek-v3 h200 dp=8 expert-parallel=true all2all-backend=nixl_ep": "256 256",
	} {
		s := specOf(t, text).WithDefaults()
		got := strings.TrimSpace(fmt.Sprint(s.TokenBudget, s.MaxRequests, " ", s.Scheduling))
		if s.EnablePrefixCaching == model.Some(false) {
			got += " uncached"
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}

func TestTheAllToAllThatVLLMPicks(t *testing.T) {
	const gather, oneSided = "allgather_reducescatter", "flashinfer_nvlink_one_sided"
	for text, want := range map[string]string{
		"b200 dp=8 server-version=0.35.0":                        oneSided,
		"b200 dp=8 server-version=0.34.0":                        gather,
		"b200 dp=16 server-version=0.35.0":                       gather,
		"gb200 dp=16 server-version=0.35.0 all2all-backend=auto": oneSided,
		"h200 dp=8 server-version=0.35.0":                        gather,
		"h200 dp=8 all2all-backend=mooncake_ep":                  "deepep_low_latency",
		"h200 dp=8 all2all-backend=mori expert-parallel=false":   gather,
	} {
		device, settings, _ := strings.Cut(text, " ")
		if got := deploy(t, specOf(t, "deepseek-v3 "+device+" expert-parallel=true "+settings)).Exchange(); got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

func TestWhatVLLMRefuses(t *testing.T) {
	for text, want := range map[string]string{
		"llama-3.1-70b h100 tp=4":                                    "",
		"llama-3.1-70b h100 tp=2 pp=2":                               "cannot have pipeline stages",
		"llama-3.1-70b h100 pp=2 server-version=0.34.0":              "",
		"deepseek-v3 b200 tp=8 kv-bits=4":                            "latent attention",
		"deepseek-v3.2 b200 tp=8 kv-bits=4":                          "",
		"gpt-oss-120b h200 weight-bits=fp8":                          "MXFP4 checkpoint",
		"qwen3-32b h200 speculative=2,method=mtp":                    "no head",
		"qwen3-32b h200 max-num-batched-tokens=256 max-num-seqs=512": "over the token budget",
	} {
		err := deploy(t, specOf(t, text)).Refusal(true)
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestTheShareOfMemoryGoesByRelease(t *testing.T) {
	gib := func(settings string) float64 {
		return float64(deploy(t, specOf(t, "llama-3.1-8b h100 "+settings)).Memory().CacheBytes) / (1 << 30)
	}
	usual := gib("server-version=0.21.0")
	within(t, "an unknown release", gib(""), usual, 0)
	within(t, "all of 79.1 GiB, less 2 for the runtime", gib("server-version=0.34.0"), usual+0.08*79.1-2, 1e-6)
	within(t, "with NIXL", gib("server-version=0.34.0 prefill-replicas=1"), usual, 0)
}

func TestHostsOfAReplica(t *testing.T) {
	for text, want := range map[string]int{"h100 tp=8": 1, "h100 tp=8 pp=3": 3, "h100 tp=4 pp=3": 2, "gb200 tp=8": 2, "l40s tp=8": 1, "gh200 tp=2": 2} {
		if got := deploy(t, specOf(t, "llama-3.1-70b "+text)).Hosts(); got != want {
			t.Errorf("%s: got %d hosts, want %d", text, got, want)
		}
	}
}

func TestANameGivesShapesAndOnlyAKnownOneGivesMore(t *testing.T) {
	for name, want := range map[string]string{
		"qwen2.5-7b":                                  "qwen2.5-7b 16 32768 Qwen/Qwen2.5-7B-Instruct",
		"qwen3-32b-fp8":                               "qwen3-32b fp8 40960 Qwen/Qwen3-32B",
		"DeepSeek-R1":                                 "deepseek-v3 fp8 163840 deepseek-ai/DeepSeek-R1",
		"Qwen/Qwen2.5-7B":                             "qwen2.5-7b 16 131072",
		"moonshotai/Kimi-K2-Thinking":                 "kimi-k2 int4 262144",
		"Qwen/Qwen3-235B-A22B-Instruct-2507-FP8":      "qwen3-235b-a22b fp8 262144",
		"RedHatAI/Qwen2.5-7B-Instruct-quantized.w8a8": "qwen2.5-7b int8 32768",
		"RedHatAI/Meta-Llama-3.1-8B-quantized.w4a16":  "llama-3.1-8b int4 131072",
		"someone/Qwen3-8B-GPTQ-4bit":                  "qwen3-8b int4 40960",
		"someone/Qwen3-8B-AWQ-8bit":                   "qwen3-8b w8a16 40960",
		"someone/Qwen3-8B-GPTQ-Int8":                  "qwen3-8b w8a16 40960",
		"deepseek-ai/DeepSeek-V3-0731":                "deepseek-v3 fp8 0 warned warned",
		"Qwen/Qwen3-32B-Instruct-2611-FP8":            "qwen3-32b fp8 0 warned",
		"NousResearch/Hermes-3-Llama-3.1-8B":          "llama-3.1-8b 16 0 warned warned",
		"microsoft/Phi-4-mini-instruct":               "unknown",
		"cerebras/Qwen3-30B-A3B-REAP-25B":             "unknown",
		"yuhuili/EAGLE3-LLaMA3.1-Instruct-8B":         "unknown",
	} {
		got := "unknown"
		d, warnings, err := model.Resolve(model.Spec{Model: name, Device: "b300", TP: 4})
		if err == nil {
			got = fmt.Sprint(d.Model.Name, " ", d.WeightBits, " ", d.Model.MaxLength(), strings.Repeat(" warned", len(warnings)))
		}
		if err == nil && d.Launch(0).Checkpoint != name {
			got += " " + d.Launch(0).Checkpoint
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
	meta := deploy(t, specOf(t, "meta-llama/Meta-Llama-3.1-405B-Instruct-FP8 h100 tp=8"))
	within(t, "GiB of Meta's FP8, whose attention is wide", float64(meta.Memory().WeightBytes)/(1<<30), 57.75, 0.02)
}

func TestAConfigStretchesItsLimitAndSharesItsCache(t *testing.T) {
	of := func(keys string) model.Deployment {
		return deploy(t, model.Spec{Config: llamaWith(keys), Device: "h100"})
	}
	yarn := of(`"max_position_embeddings": 40960, "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}`)
	if got := yarn.Model.MaxLength(); got != 131072 {
		t.Errorf("the limit under YaRN is %d", got)
	}
	own, shared := of(`"num_hidden_layers": 4`), of(`"num_hidden_layers": 4, "num_kv_shared_layers": 3`)
	within(t, "KV with three of four layers shared", float64(shared.Memory().KVBytesPerToken), float64(own.Memory().KVBytesPerToken)/4, 0)

	// Layer 1 keeps a vector and an indexer's key for two tokens, and layer 3 for each. The others borrow them.
	compressed := of(`"num_hidden_layers": 5, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 512, "o_lora_rank": 512, "o_groups": 4,
		"sliding_window": 128, "compress_ratios": [0, 2, 2, 1, 1], "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3],
		"index_n_heads": 16, "index_head_dim": 128, "index_topk": 512`)
	grown := compressed.KVBytes(batch(1, 2000, 1)) - compressed.KVBytes(batch(1, 1000, 1))
	within(t, "bytes of 1,000 tokens", float64(grown), 1000*1.5*(584+132), 0)
}

func TestLoggedSizesHoldOnlyForTheLoggedServer(t *testing.T) {
	log := model.Spec{Model: "llama-3.1-8b", TP: 1, NumGPUBlocks: 1000, KVTokens: 16000, WeightBytes: 15 << 30}
	spec, _ := model.Spec{Device: "h100"}.OverLog(log)
	d := deploy(t, spec)
	if m := d.Memory(); m.KVCapacity != 16000 || m.WeightBytes != 15<<30 || d.KVCache(0).Blocks != 1000 {
		t.Errorf("the logged server has %+v", m)
	}
	contradicted, _ := model.Spec{Device: "h100", TP: 2}.OverLog(log)
	d.Device.MemoryGB *= 2
	for _, other := range []model.Deployment{d, deploy(t, contradicted), deploy(t, model.Spec{KVBits: "fp8"}.Over(spec))} {
		if m := other.Memory(); m.LoggedCache || m.KVCapacity < 400_000 {
			t.Errorf("%s has %+v", other, m)
		}
	}
}
