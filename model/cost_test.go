package model_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"stepcheck/model"
)

func anyBatch(t *rapid.T) model.Batch {
	return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) model.Request {
		r := model.Request{Context: rapid.IntRange(0, 50000).Draw(t, "context"), Decoding: rapid.Bool().Draw(t, "decoding")}
		r.Tokens = rapid.IntRange(1, map[bool]int{true: 4, false: 9000}[r.Decoding]).Draw(t, "tokens")
		return r
	}), 1, 40).Draw(t, "batch")
}

func TestEveryDeploymentHasASaneTimeAboveItsIdeal(t *testing.T) {
	devices := model.Devices()
	for _, architecture := range model.Models() {
		rapid.Check(t, func(r *rapid.T) {
			d, _, err := model.NewDeployment(architecture, rapid.SampledFrom(devices).Draw(r, "device"), model.Spec{
				TP: rapid.SampledFrom([]int{1, 2, 4, 8}).Draw(r, "tp"), DP: rapid.IntRange(1, 2).Draw(r, "dp"),
				WeightBits:     rapid.SampledFrom([]string{"", "16", "fp8", "int8", "4", "mxfp4", "nvfp4"}).Draw(r, "weights"),
				KVBits:         rapid.SampledFrom([]string{"", "fp8"}).Draw(r, "kv"),
				Scheduling:     rapid.SampledFrom([]string{"sync", "async"}).Draw(r, "scheduling"),
				ExpertParallel: model.Some(rapid.Bool().Draw(r, "ep")), Eager: model.Some(rapid.Bool().Draw(r, "eager")),
			})
			if err != nil {
				wantError(t, err, "does not divide")
				return
			}
			b, cost := anyBatch(r), costOf(t, nil, d)
			e, bound := cost.Price(b), ideal(t, d)(b)
			if !(bound > 0 && bound < e.Seconds && e.Seconds < 1e5) || math.Abs(e.Breakdown.Total()/e.Seconds-1) > 1e-12 {
				r.Fatalf("%s: %+v against an ideal of %g", d, e, bound)
			}
			for i := range b {
				b[i].Context += 8192 * 2 // a whole number of chunks
			}
			if longer := cost.Price(b); longer.Seconds < e.Seconds*(1-1e-12) {
				r.Fatalf("%s: more context is faster: %g, then %g", d, e.Seconds, longer.Seconds)
			}
		})
	}
}

// The H20 reaches most of its small peak, and MLA's kernels are better than most.
func TestALongLatentPrefillOnAWeakDeviceStaysAboveItsIdeal(t *testing.T) {
	d, b := deploy(t, model.Spec{Model: "deepseek-v3", Device: "h20", TP: 8}), batch(1, 100000, 8192)
	if seconds, least := builtIn(t, nil, d)(b), ideal(t, d)(b); seconds < least {
		t.Errorf("%g s, under the bound of %g", seconds, least)
	}
}

func TestUnevenContextsAreSlowerThanEvenOnesButNotThanTheLongest(t *testing.T) {
	seconds := builtIn(t, nil, deploy(t, llama("b200", 1)))
	for _, short := range []int{1, 16} {
		uneven := append(batch(short, 0, 1), batch(32-short, 16000, 1)...)
		for i := range uneven {
			uneven[i].Decoding = true
		}
		even, longest := batch(32, 16000*(32-short)/32, 1), batch(32, 16000, 1)
		if got := seconds(uneven); got <= seconds(even) || got > seconds(longest)*(1+1e-12) {
			t.Errorf("%d short contexts: %g s, against %g if even and %g if all long", short, got, seconds(even), seconds(longest))
		}
	}
}

func TestLocalAttentionCountsAsATokenByTokenLoopDoes(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		span, chunked := rapid.IntRange(1, 40).Draw(r, "span"), rapid.Bool().Draw(r, "chunked")
		context, tokens := rapid.IntRange(0, 100).Draw(r, "context"), rapid.IntRange(1, 100).Draw(r, "tokens")
		pairs, keys := 0, map[int]bool{}
		for query := context; query < context+tokens; query++ {
			for key := 0; key <= query; key++ {
				if chunked && key/span == query/span || !chunked && query-key < span {
					pairs, keys[key] = pairs+1, true
				}
			}
		}
		name := map[bool]string{true: "attention_chunk_size", false: "sliding_window"}[chunked]
		e := least(t, model.Spec{Config: llamaWith(fmt.Sprintf("%q: %d", name, span)), Device: "h100"}, batch(1, context, tokens))
		if e.FLOPs != float64(2*tokens*llamaLayers+2*llamaHead+pairs*llamaPair) || e.Bytes != float64(2*(llamaLayers+llamaHead)+len(keys)*llamaKV) {
			r.Fatalf("want %d pairs and %d keys, got %+v", pairs, len(keys), e)
		}
	})
}

func TestRecurrentLayersHoldAFixedState(t *testing.T) {
	// 30 layers keep 32 heads of 128 x 128 in 32 bits and three inputs of 8192 channels; 10 keep KV.
	const state, kv = 30 * (32*128*128*4 + 3*8192*2), 10 * 2 * 256 * 2 * 2
	spec := model.Spec{Model: "qwen3.6-35b-a3b", Device: "h100"}
	within(t, "cache", float64(deploy(t, spec).KVBytes(batch(3, 999, 1))), 3*(state+1000*kv), exactly)
	within(t, "attention", least(t, spec, batch(3, 999, 1)).Breakdown.Attention, 3*(2*state+1000*kv)/h100Bytes, exactly)
}

func TestMambaLayersHoldAFixedState(t *testing.T) {
	spec := model.Spec{Device: "h100", TP: 2, Config: llamaWith(`"num_hidden_layers": 4, "hybrid_override_pattern": "M-M*",
		"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 256, "n_groups": 8, "conv_kernel": 4`)}
	const state = 2 * (64*64*256 + 3*(64*64+2*4*256)) * 2 // two layers, and half of each on a device
	within(t, "cache", float64(deploy(t, spec).KVBytes(batch(1, 99, 1))), state+100*llamaKV/32/2, exactly)
}

func TestExpertParallelismHoldsTheSameWeightsButWaitsForTheBusiestDevice(t *testing.T) {
	sliced := model.Spec{Model: "mixtral-8x7b", Device: "h100", TP: 8}
	whole := sliced
	whole.ExpertParallel = model.Some(true)
	within(t, "weights", float64(deploy(t, whole).Memory().WeightBytes), float64(deploy(t, sliced).Memory().WeightBytes), exactly)
	// One token visits two of eight experts: a quarter of every device's slices, or all that two devices hold.
	const held = 32 * 3 * 4096 * 14336 * 2
	within(t, "extra bytes", likely(t, whole, batch(1, 9, 1)).Bytes-likely(t, sliced, batch(1, 9, 1)).Bytes, 0.75*held, 0.15)
}

func TestBoundNamesTheLargestPart(t *testing.T) {
	for _, c := range []struct {
		spec  model.Spec
		batch model.Batch
		want  model.Bound
	}{
		{llama("h100", 1), batch(8, 1000, 1), model.BoundMemory},
		{llama("h100", 1), batch(1, 0, 4096), model.BoundCompute},
		{llama("h100-pcie", 8), batch(1, 0, 4096), model.BoundCommunication},
		{model.Spec{Model: "qwen3-0.6b", Device: "h100", Eager: model.Some(true)}, batch(1, 10, 1), model.BoundOverhead},
	} {
		if got := likely(t, c.spec, c.batch).Bound; got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
}

func TestProjectingDoesNotAllocateAndRefusesAnEmptyBatch(t *testing.T) {
	r := synthetic(t, model.Spec{Model: "gpt-oss-120b", Device: "h100", TP: 2}, 50)
	cost, b := costOf(t, calibrate(t, r), r.deployment), append(batch(31, 1000, 1), model.NewRequest(0, 500))
	if n := testing.AllocsPerRun(10, func() { _, _ = cost.Project(t.Context(), b); r.deployment.KVBytes(b) }); n > 0 {
		t.Errorf("%g allocations", n)
	}
	_, err := cost.Project(t.Context(), nil)
	wantError(t, err, "no tokens")
}

// BenchmarkPrice sets a projection beside the least that any model does: summing the batch.
func BenchmarkPrice(b *testing.B) {
	for _, name := range []string{"llama3-70b", "gpt-oss-120b", "qwen3.6-35b-a3b"} {
		b.Run(name, func(b *testing.B) {
			cost, step := costOf(b, nil, deploy(b, model.Spec{Model: name, Device: "h100", TP: 4})), batch(32, 3000, 1)
			for b.Loop() {
				cost.Price(step)
			}
			reportRatio(b, "x-totals", func() { step[0].Context = step.Totals().DecodeContext % 4096 })
		})
	}
}

func TestFitsCountsWeightsAndCache(t *testing.T) {
	// 0.92 of 79.1 GiB, less 0.33 GiB, 8 bytes for each logit of 1,024 requests, and 16.06 GB of weights.
	d := deploy(t, llama("h100", 1))
	within(t, "capacity", float64(d.Memory().KVCapacity), ((0.92*79.1-0.33)*(1<<30)-8*1024*128256-2*8030261248)/llamaKV, 1e-5)
	if !d.Fits(batch(46, 9999, 1)) || d.Fits(batch(47, 9999, 1)) {
		t.Error("46 requests of 10,000 tokens fit, and 47 do not")
	}
	d.MemoryShare = 0.2
	if d.Fits(nil) {
		t.Error("the weights do not fit in a fifth of the memory")
	}
}

func TestNewDeploymentRefusesOrWarns(t *testing.T) {
	base := deploy(t, model.Spec{Model: "qwen3-30b-a3b", Device: "h100"})
	for _, c := range []struct {
		spec         model.Spec
		err, warning string
	}{
		{spec: model.Spec{PP: 49}, err: "from 1 to the 48 layers"},
		{spec: model.Spec{TP: 3}, err: "32 attention heads, which tp=3 does not divide"},
		{spec: model.Spec{TP: -1}, err: "tp is -1"},
		{spec: model.Spec{Scheduling: "asinc"}, err: `did you mean "async"`},
		{spec: model.Spec{WeightBits: "q4"}, err: `unknown weight format "q4"`},
		{spec: model.Spec{WeightBits: "compressed-tensors"}, err: "does not tell the weights' width"},
		{spec: model.Spec{KVBits: "7"}, err: "unknown KV format"},
		{spec: model.Spec{DType: "int3"}, err: "unknown dtype"},
		{spec: model.Spec{DP: 2, ExpertParallel: model.Some(true), AllToAll: "mori_low_latency"}, warning: "modelled roughly"},
		{spec: model.Spec{DP: 2, AllToAll: "deepep"}, err: "unknown all-to-all back end"},
		{spec: model.Spec{TP: 16}, warning: "not measured"},
		{spec: model.Spec{DType: "torch.float32"}, warning: "does not fit"},
	} {
		_, warnings, err := model.NewDeployment(base.Model, base.Device, c.spec)
		if c.err != "" {
			wantError(t, err, c.err)
		} else if !slices.ContainsFunc(warnings, func(w model.Warning) bool { return w.Kind == c.warning }) {
			t.Errorf("%+v: got %v and %v", c.spec, warnings, err)
		}
	}
	_, err := model.NewCost(model.Deployment{})
	wantError(t, err, "no model")
}

// With at most ten requests the largest graph has 20 rows, so nothing is padded to 24.
func TestPaddingEndsAtTheLargestGraph(t *testing.T) {
	seconds := builtIn(t, nil, deploy(t, model.Spec{Model: "qwen3-30b-a3b", Device: "l40s", MaxRequests: 10}))
	if in, beyond := seconds(batch(1, 0, 20)), seconds(batch(1, 0, 21)); in > beyond {
		t.Errorf("20 tokens take %g s, and 21 take %g", in, beyond)
	}
}
