package model_test

import (
	"testing"

	"stepcheck/model"
)

// Each test here rules out a mistake that published models have made. Llama-3.1-8B has 32
// layers of 4096, 32 heads of 128 on 8 KV heads, an MLP of 14336 and a vocabulary of 128256.
const (
	llamaLayers = 32 * (4096*(4096+2*1024) + 4096*4096 + 3*4096*14336) // weights
	llamaHead   = 4096 * 128256
	llamaKV     = 32 * 8 * 128 * 2 * 2 // bytes a token
	llamaPair   = 32 * 32 * 128 * 4    // FLOPs for a query and a key
	h100FLOPs   = 989.4e12
	h100Bytes   = 3350e9
	exactly     = 1e-9
)

func llama(device string, tp int) model.Spec {
	return model.Spec{Model: "llama-3.1-8b", Device: device, TP: tp}
}

func least(t *testing.T, spec model.Spec, b model.Batch) model.Estimate {
	t.Helper()
	cost, err := model.NewIdealCost(deploy(t, spec))
	check(t, err)
	return cost.Price(b)
}

func likely(t *testing.T, spec model.Spec, b model.Batch) model.Estimate {
	t.Helper()
	return costOf(t, nil, deploy(t, spec)).Price(b)
}

func TestRatesAreDenseTensorRatesOfOneGPU(t *testing.T) {
	for device, tflops := range map[string]float64{
		"h100-sxm": 989.4, "l40s": 362, "rtx-a6000": 154.8, // not sparse
		"rtx-3090": 71, "rtx-4090": 165.2, "bmg24": 98.3, // neither vector nor FP16-accumulate
		"gb200": 2500, // not a superchip
	} {
		within(t, device, least(t, llama(device, 1), batch(1, 0, 8192)).Breakdown.Linear, 2*8192*llamaLayers/(tflops*1e12), exactly)
	}
	fp8 := model.Spec{Model: "llama-3.1-8b", Device: "l40s", WeightBits: "fp8"}
	within(t, "fp8", least(t, fp8, batch(1, 0, 8192)).Breakdown.Linear, 2*8192*llamaLayers/733e12, exactly)
}

func TestBandwidthIsDecimalAndOfOneGPU(t *testing.T) {
	for device, bytes := range map[string]float64{"h100-sxm": h100Bytes, "gb200": 8000e9} {
		within(t, device, least(t, llama(device, 1), batch(1, 9, 1)).Breakdown.Linear, 2*llamaLayers/bytes, exactly)
	}
}

func TestLinksAreOneWayAndOnlyThoseInUse(t *testing.T) {
	const message = 64 * 1000 * 4096 * 2 // two all-reduces a layer
	for _, c := range []struct {
		device      string
		tp          int
		sent, bytes float64
	}{
		{"a100-sxm-80", 2, 1, 300e9},
		{"a100-pcie-80", 2, 1, 31.5e9}, // no NVLink
		{"a100-pcie-80", 4, 1.5, 31.5e9},
		{"mi300x", 2, 1, 64e9}, // one link of the mesh
		{"mi300x", 8, 1.75, 7 * 64e9},
		{"h100-sxm", 1, 0, 450e9},
	} {
		within(t, c.device, least(t, llama(c.device, c.tp), batch(1, 0, 1000)).Breakdown.Communication, c.sent*message/c.bytes, exactly)
	}
}

func TestKVIsSizedByKVHeadsAndNeverSplitsOne(t *testing.T) {
	for _, c := range []struct {
		model string
		tp    int
		bytes int64
	}{
		{"llama-3.1-8b", 1, llamaKV},
		{"llama-3.1-8b", 8, llamaKV / 8},
		{"llama-3.1-8b", 32, llamaKV / 8},
		{"deepseek-v3", 1, 61 * 576 * 2},
		{"deepseek-v3", 8, 61 * 576 * 2},
		{"qwen3-32b", 1, 64 * 8 * 128 * 2 * 2}, // head_dim is not 5120/64
		{"qwen3-30b-a3b", 1, 48 * 4 * 128 * 2 * 2},
	} {
		if got := deploy(t, model.Spec{Model: c.model, Device: "b300", TP: c.tp}).Memory().KVBytesPerToken; got != c.bytes {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestOnlyTheNewTokensAreCausal(t *testing.T) {
	attention := func(context int) float64 {
		return least(t, llama("h100", 1), batch(1, context, 2048)).Breakdown.Attention * h100FLOPs / llamaPair
	}
	within(t, "a first chunk, whose context leaves out its own tokens", attention(0), 2048*2049/2, exactly)
	within(t, "a later chunk", attention(10000), 2048*10000+2048*2049/2, exactly)
}

func TestGatedMLPHasThreeMatricesAndOthersTwo(t *testing.T) {
	linear := func(name string) float64 {
		return least(t, model.Spec{Model: name, Device: "h100"}, batch(1, 9, 1)).Breakdown.Linear * h100Bytes / 2
	}
	within(t, "llama", linear("llama-2-7b"), 32*(4*4096*4096+3*4096*11008), exactly)
	within(t, "opt", linear("opt-6.7b"), 32*(4*4096*4096+2*4096*16384), exactly)
}

func TestHeadRunsOnSampledRowsAndEmbeddingIsALookup(t *testing.T) {
	spec := llama("h100", 1)
	within(t, "prefill's head", least(t, spec, batch(1, 0, 8192)).Breakdown.Head, 2*llamaHead/h100Bytes, exactly)
	within(t, "bytes of a decode", least(t, spec, batch(1, 9, 1)).Bytes, 2*(llamaLayers+llamaHead)+10*llamaKV, exactly)

	speculative := batch(256, 100, 4)
	for i := range speculative {
		speculative[i].Decoding = true
	}
	within(t, "speculative head", least(t, spec, speculative).Breakdown.Head, 2*1024*llamaHead/h100FLOPs, exactly)
}

func TestExpertsReadGrowWithTheBatch(t *testing.T) {
	const expert = 48 * 3 * 2048 * 768 * 2 // bytes, in all layers
	beyondTopK := func(tokens int) float64 {
		spec := model.Spec{Model: "qwen3-30b-a3b", Device: "h200"}
		return likely(t, spec, batch(tokens, 1, 1)).Bytes - least(t, spec, batch(tokens, 1, 1)).Bytes
	}
	activations := beyondTopK(1) // of one token
	read := func(tokens int) float64 { return 8 + (beyondTopK(tokens)-float64(tokens)*activations)/expert }
	within(t, "one token's experts", 8+activations/expert, 8, 0.01)
	// Even, independent routing gives 82, and min(16 x 8, 128) all of them. Real tokens favour some experts.
	if got := read(16); got < 48 || got > 82 {
		t.Errorf("16 tokens read %.0f experts", got)
	}
	within(t, "1,024 tokens' experts", read(1024), 128, 0.05)
}

func TestWeightOnlyFormatsSaveBytesNotArithmetic(t *testing.T) {
	for device, bits := range map[string]string{"h100": "4", "b200": "awq", "a100": "fp8"} {
		plain, narrow := llama(device, 1), llama(device, 1)
		narrow.WeightBits = bits
		within(t, device, least(t, narrow, batch(1, 0, 8192)).Breakdown.Linear, least(t, plain, batch(1, 0, 8192)).Breakdown.Linear, exactly)
		if likely(t, narrow, batch(1, 0, 8192)).Seconds < likely(t, plain, batch(1, 0, 8192)).Seconds {
			t.Errorf("%s: prefill is faster with %s weights", device, bits)
		}
	}
}

func TestScalesCountAndTheHeadStaysWide(t *testing.T) {
	for name, bits := range map[string]float64{"mxfp4": 4.25, "nvfp4": 4.5, "fp8": 8, "gptq": 4 + 20.0/128} {
		spec := llama("h100", 1)
		spec.WeightBits = name
		parts := least(t, spec, batch(1, 9, 1)).Breakdown
		within(t, name, parts.Linear, llamaLayers*bits/8/h100Bytes, exactly)
		within(t, name+" head", parts.Head, 2*llamaHead/h100Bytes, exactly)
	}
}

func TestAWindowCountsOnlyIfItIsUsed(t *testing.T) {
	for keys, seen := range map[string]float64{
		`"sliding_window": 100`:                                                     100,
		`"sliding_window": 100, "use_sliding_window": false`:                        5000,
		`"sliding_window": 100, "use_sliding_window": true, "max_window_layers": 8`: (8*5000 + 24*100) / 32,
	} {
		spec := model.Spec{Config: llamaWith(keys), Device: "h100"}
		within(t, keys, least(t, spec, batch(1, 4999, 1)).Breakdown.Attention, seen*llamaKV/h100Bytes, exactly)
	}
}

func TestEachOperatorHasItsOwnBound(t *testing.T) {
	// The GEMMs of 1024 decodes wait for arithmetic and their attention for memory: the times add.
	want := 2*1024*(llamaLayers+llamaHead)/h100FLOPs + 1024*200*llamaKV/h100Bytes
	within(t, "a large decode step", least(t, llama("h100", 1), batch(1024, 199, 1)).Seconds, want, exactly)

	const latentPair = 61 * 128 * 2 * (2*512 + 64)
	latent := least(t, model.Spec{Model: "deepseek-v3", Device: "h20"}, batch(1, 9999, 1))
	within(t, "latent decode attention on an H20", latent.Breakdown.Attention, 10000*latentPair/148e12, exactly)
}

func TestAsyncSchedulingHidesTheHostUntilItIsTheLimit(t *testing.T) {
	seconds := func(name, scheduling string) float64 {
		return likely(t, model.Spec{Model: name, Device: "h100", Scheduling: scheduling}, batch(1, 100, 1)).Seconds
	}
	host := seconds("qwen3-32b", "sync") - seconds("qwen3-32b", "async")
	within(t, "what sync adds to a long step", host, 2e-3, 0.5)
	if short := seconds("opt-125m", "async"); short < 1.2*(seconds("opt-125m", "sync")-host) {
		t.Errorf("a short async step takes %g s, which is hardly more than the device does", short)
	}
}

func TestErrorsThatCancelInTheTotalShowByPhase(t *testing.T) {
	r := synthetic(t, llama("h100", 1), 2000)
	seconds := builtIn(t, nil, r.deployment)
	decode, prefill := r.where(decoding).projected(seconds), r.where(prefilling).projected(seconds)
	for i, s := range r.steps {
		r.steps[i].Seconds = seconds(s.Batch) / 0.8
		if decoding(s) {
			r.steps[i].Seconds = seconds(s.Batch) * (1 - 0.25*prefill/decode)
		}
	}
	within(t, "efficiency", r.efficiency(seconds), 1, 1e-6)
	mixed := calibrate(t, r).Fits[0].Runs[0].HeldOut[2]
	if within(t, "error before the fit", mixed.BeforePct, 20, 0.001); mixed.Phase != "mixed" {
		t.Errorf("got the phase %s", mixed.Phase)
	}
}
