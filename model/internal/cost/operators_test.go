package cost

import (
	"math"
	"slices"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

// These tests work out each operator's FLOPs, bytes and time for a toy: two layers of 1024, with 8 heads of 128
// on 2 KV heads, on a device of 100 TFLOP/s and 1 TB/s. No two parameters are equal, so a swap shows.

const (
	gemmRate, narrowRate, attentionRate = 0.8 * 100e12, 0.6 * 200e12, 0.5 * 100e12
	memoryRate, cacheRate               = 0.9 * 1e12, 0.75 * 1e12
	us                                  = 1e-6
)

func toyParameters() *Parameters {
	return &Parameters{
		GEMMEfficiency: 0.8, NarrowEfficiency: 0.6, AttentionEfficiency: 0.5, MemoryEfficiency: 0.9, KVEfficiency: 0.75,
		PackedEfficiency: 0.7, ElementwiseEfficiency: 0.65, LinkEfficiency: 0.55, ExpertEfficiency: 0.4, ExpertMemoryEfficiency: 0.85,
		WeightOnlyRows: 52, AttentionRamp: 70, ExpertKernels: 6, ExpertLaunches: 11, ExpertRamp: 128,
		MixedRereads: 0.1, UnevenContexts: 0.3, NarrowKVRows: 640, RoutingSpread: 0.95, RoutingSkew: 1, ExpertPadding: 12,
		KVTailTime: 0.05 * us, KernelTime: 3 * us, LinkLatency: 6 * us, LinkLatencyGrowth: 0.2, LinkRamp: 4 * us, LinkScaling: 1.1,
		StageStall: 0.35, HostTime: 1000 * us, RequestTime: 10 * us, LaunchTime: 30 * us, Level: 1,
	}
}

// toy takes more keys of the config, which beat its own.
func toy(keys string) *Deployment {
	m := lo.Must(arch.Read([]byte(`{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 1024, "num_attention_heads": 8,
		"num_key_value_heads": 2, "intermediate_size": 4096, "vocab_size": 32768`+keys+"}"), nil))
	device := vllm.Device{BF16TFLOPS: 100, FP8TFLOPS: 200, BandwidthGBs: 1000, Link: vllm.Switch, LinkGBs: 100, NodeSize: 4, NetworkGBs: 10}
	return On(vllm.Server{Model: m, Device: device, Split: arch.Split{TP: 1, DP: 1}, PP: 1, KV: arch.KVFormat{Bits: 16}})
}

const (
	withExperts = `, "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512`
	withMLA     = `, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128`
	withIndexer = `, "index_topk": 256, "index_n_heads": 16, "index_head_dim": 128`
)

func decodes(n, context int) []request      { return slices.Repeat([]request{{context, 1, true}}, n) }
func prefill(context, tokens int) []request { return []request{{context, tokens, false}} }

func reduce(d *Deployment, batch []request) (*Operators, *Work) {
	o := New(d, false)
	return o, new(Measure(o, batch, new(Buffer)))
}

func step(d *Deployment, batch []request) Time {
	o, w := reduce(d, batch)
	return o.Time(w, toyParameters())
}

// knee is the roofline, rounded where its two times are alike.
func knee(a, b float64) float64 { return math.Pow(math.Pow(a, 4)+math.Pow(b, 4), 0.25) }

func equal(t *testing.T, what string, got, want float64) {
	t.Helper()
	if !(math.Abs(got-want) <= 1e-9*want) {
		t.Errorf("%s: got %.9g, want %.9g", what, got, want)
	}
}

// does runs one operator, and compares its work and its time.
func does(t *testing.T, operator func(*Time) float64, flops, bytes, seconds float64) {
	t.Helper()
	var counted Time
	equal(t, "seconds", operator(&counted), seconds)
	equal(t, "FLOPs", counted.FLOPs, flops)
	equal(t, "bytes", counted.Bytes, bytes)
}

// The toy's matrices: QKV, output, gate and up, down.
const (
	toyWeights     = 2 * (1024*1536 + 1024*1024 + 1024*8192 + 4096*1024)
	toyActivations = 2 * (1024 + 1536 + 1024 + 1024 + 1024 + 8192 + 4096 + 1024) * 2 // bytes a token
)

func TestGEMMs(t *testing.T) {
	// 100 tokens run in a CUDA graph of 104, and in a tile of 128.
	const flops, tiled = 2 * 100 * toyWeights, 2 * 128 * toyWeights
	for _, c := range []struct {
		format                     string
		weightBytes, compute, read float64
	}{
		{"16", 2 * toyWeights, tiled / gemmRate, 2 * toyWeights},
		{"fp8", toyWeights, tiled / narrowRate, toyWeights / 0.7},
		{"nvfp4", toyWeights * 4.5 / 8, tiled / gemmRate, 2 * toyWeights * 4.5 / 8 / 0.7}, // expanded, and read again after 52 rows
	} {
		d := toy("")
		d.Quantization = d.Model.Quantize(lo.Must(arch.ParseFormat(c.format)))
		o, w := reduce(d, prefill(0, 100))
		does(t, func(t *Time) float64 {
			return o.dense.gemms[0].time(w.Tokens, o.host.paddedRows(w), toyParameters(), 1/memoryRate, t)
		}, flops, c.weightBytes+100*toyActivations, knee(c.compute, (c.read+104*toyActivations)/memoryRate))
	}
}

func TestElementwiseWorkAndTheHead(t *testing.T) {
	// Of 128 tokens, the head sees a prefill's last and the three decodes.
	got := step(toy(""), append(prefill(0, 125), decodes(3, 10)...))
	const elementwise = 128 * (4*4*1024*2 + 0.8*toyActivations) // four passes in each of four blocks
	gemms := knee(2*128*toyWeights/gemmRate, (2*toyWeights+128*toyActivations)/memoryRate)
	const head, logits = 1024 * 32768, 4 * 32768 * 4 * 4
	equal(t, "products", got.Terms[GEMM], gemms+2*4*3*us) // a layer has four, and six other kernels
	equal(t, "the rest", got.Terms[Other], elementwise/(0.65*memoryRate)+logits/memoryRate+2*6*3*us)
	equal(t, "head", got.Terms[Head], knee(2*16*head/gemmRate, (2*head+4*(1024+32768)*2)/memoryRate))

	for release, passes := range map[vllm.Release]float64{15: 24, 16: 6} {
		d := toy("")
		d.TopP, d.Release = true, release
		equal(t, "top-p", step(d, decodes(4, 10)).Terms[Other]-step(toy(""), decodes(4, 10)).Terms[Other], 4*32768*4*passes/memoryRate)
	}
}

func TestExperts(t *testing.T) {
	const expert, activations = 3 * 1024 * 512, (1024 + 1024 + 512 + 1024) * 2
	// A token skips an expert with a chance of 3/4. Under a skew of 1, n draws read n/(n+3) of them.
	draws := math.Pow(8, 0.95)
	uneven := draws / (draws + 3)
	for _, c := range []struct {
		keys               string
		dp                 int
		read, held, excess float64
	}{
		{"", 1, uneven, 16, 0},
		{`, "topk_method": "noaux_tc"`, 1, 1 - math.Pow(1+draws*(math.Pow(4.0/3, 0.25)-1), -4), 16, 0},
		// The busier of two devices is half a standard deviation above the mean.
		{"", 2, uneven + 0.5*math.Sqrt(uneven*(1-uneven)/8), 8, 0.5 * 0.5 / math.Sqrt(8)},
	} {
		d := toy(withExperts + c.keys)
		d.DP, d.ExpertParallel = c.dp, c.dp > 1
		o, w := reduce(d, decodes(8/c.dp, 10))
		visits, read := 2*8*4*c.held/16, 2*c.read*c.held // in both layers
		bytes := read*expert*2 + visits*activations
		compute := 2 * expert * (visits*(1+c.excess) + 12*read) * (1 + 128.0/512) / (0.4 * 100e12)
		does(t, func(t *Time) float64 { return o.experts.time(w.Tokens, w.Tokens, toyParameters(), 1/memoryRate, t) },
			2*expert*visits, bytes, math.Hypot(compute, bytes/(0.85*memoryRate))+2*2*3*us)
	}
}

func TestAttention(t *testing.T) {
	const pair, key, tail = 2 * 8 * 2 * 256, 2 * 2 * 256 * 2, 2 * 2 * 0.05 * us
	const pairs, wasted = 100*1000 + 100*101/2, 28*1100 + 128*100 + 70*100 // in the last tile, on the diagonal, and in starting
	for _, c := range []struct {
		keys         string
		kvBits       int
		batch        []request
		pairs, bytes float64
		seconds      float64
	}{
		{"", 16, decodes(4, 999), 4000, 4000 * key, knee(4000*pair/attentionRate, 4000*key/cacheRate+4*tail)},
		{`, "sliding_window": 64`, 16, decodes(4, 999), 256, 256 * key, knee(256*pair/attentionRate, 256*key/cacheRate+4*tail)},
		// A narrow cache is worked on in tiles of 640 queries, of which a KV head's four are real.
		{"", 8, decodes(4, 999), 4000, 4000 * key / 2, knee(160*4000*pair/attentionRate, 4000*key/2/cacheRate+4*tail)},
		// Contexts that deviate by 500 add 0.3 x 500 keys each.
		{"", 16, append(decodes(1, 499), decodes(1, 1499)...), 2000, 2000 * key, knee(2300*pair/attentionRate, 2300*key/cacheRate+2*tail)},
		// Beside a prefill, a decode rereads its keys a tenth of a time for each further head of the group.
		{
			"", 16, append(prefill(1000, 100), decodes(1, 999)...), pairs + 1000, 2100 * key,
			knee((pairs+wasted)*pair/attentionRate, 1100*key/cacheRate) + knee(1000*pair/attentionRate, 1.3*1000*key/cacheRate+tail),
		},
		{`, "head_dim": 64`, 16, prefill(1000, 100), pairs / 2, 1100 * key / 2, knee((pairs+wasted)*pair/2/attentionRate, 550*key/cacheRate)},
	} {
		d := toy(c.keys)
		d.KV.Bits = c.kvBits
		o, w := reduce(d, c.batch)
		does(t, func(t *Time) float64 { return o.attention[0].time(w, toyParameters(), 1/cacheRate, t) }, c.pairs*pair, c.bytes, c.seconds)
	}
}

func toyKernels(d *Deployment) *Deployment {
	d.kernels = &kernelSet{
		Kernels: 5, PrefillKernels: 2, IndexKernels: 7, UnfusedKernels: 11, PrefillPasses: 3, DecodePasses: 4, HiddenPasses: 6,
		Prefill: 1.2, Decode: 1.4, Read: 0.8, Index: 0.7, IndexRead: 0.6, ScorePasses: 2, EmptySlot: 0.25, Narrow: 1, LeastHeads: 16,
	}
	return d
}

func TestMLA(t *testing.T) {
	// On one of two devices: four heads, but the whole latent vector.
	d := toyKernels(toy(withMLA))
	d.TP = 2
	const key, absorbed = 2 * 576 * 2, 2*512 + 64
	o, w := reduce(d, decodes(4, 999))
	mla := func(t *Time) float64 { return o.mla[0].time(w, toyParameters(), 1/cacheRate, t) }
	flops, copied := 4000.0*2*4*2*absorbed, 4.0*2*(4*4*absorbed+6*1024)*2
	does(t, mla, flops, 4000*key, knee(flops/(1.4*attentionRate), 4000*key/(0.8*cacheRate)+4*2*0.05*us)+copied/cacheRate)

	// A prefill expands the 1,000 cached vectors to keys and values, and attends to those.
	o, w = reduce(d, prefill(1000, 128))
	const pair = 2 * 4 * 2 * (192 + 128)
	flops, copied = (128*1000+128*129/2)*pair+1000*2*4*2*512*256, 128*2*(3*4*absorbed+6*1024)*2
	does(t, mla, flops, 1128*key, knee((flops+128*128*pair)/(1.2*attentionRate), 1128*key/cacheRate)+copied/cacheRate+2*2*3*us)
}

func TestSparseAttention(t *testing.T) {
	const (
		absorbed, key       = 2*512 + 64, 2 * 576 * 2
		pair, padded        = 2 * 8 * 2 * absorbed, 2 * 16 * 2 * absorbed
		score, indexKey     = 2 * 16 * 2 * 128, 2 * 132
		indexRate, keysRate = 0.7 * 2 * attentionRate, 0.6 * cacheRate // it multiplies in FP8
	)
	d := toyKernels(toy(withMLA + withIndexer))
	// Each of four decodes scores 1,000 keys and attends to 256.
	o, w := reduce(d, decodes(4, 999))
	sparse := func(t *Time) float64 { return o.sparse[0].time(w, toyParameters(), 1/cacheRate, t) }
	copied := 4.0 * 2 * (4*16*absorbed + 6*1024) * 2
	does(t, sparse, 1024*pair+4000*score, 1024*key+4000*indexKey,
		knee(1024*padded/(1.4*attentionRate), 1024*key/(0.8*cacheRate))+knee(4000*score/indexRate, 4000*indexKey/keysRate)+copied/cacheRate)

	// A prompt of 100 tokens fills 5,050 of its 25,600 slots, and an empty one costs a quarter.
	o, w = reduce(d, prefill(0, 100))
	copied = 100 * 2 * (3*16*absorbed + 6*1024) * 2
	indexer := 5050*(score/indexRate+2*2*4/cacheRate) + 100*indexKey/keysRate
	does(t, sparse, 5050*(pair+score), 100*(key+indexKey), (5050+0.25*20550)*padded/(1.2*attentionRate)+indexer+copied/cacheRate+2*2*3*us)
}

func TestCompressedAttentionSeesItsWindowAndOneKeyForSomeTokens(t *testing.T) {
	d := toy(`, "head_dim": 512, "q_lora_rank": 256, "o_groups": 2, "o_lora_rank": 256, "sliding_window": 128, "compress_ratios": [4, 128]` + withIndexer)
	o, w := reduce(d, decodes(1, 12799))
	for i, want := range []struct{ keys, scored float64 }{{128 + 256, 3200}, {128 + 100, 0}} {
		flops, indexFLOPs, bytes := o.sparse[i].needed(w)
		equal(t, "FLOPs", flops, want.keys*8*2*1024)
		equal(t, "the indexer's FLOPs", indexFLOPs, want.scored*16*2*128)
		equal(t, "bytes", bytes, want.keys*512*2+want.scored*132)
	}
}

func TestRecurrentLayers(t *testing.T) {
	d := toy(`, "full_attention_interval": 2, "linear_num_value_heads": 8, "linear_num_key_heads": 4,
		"linear_value_head_dim": 128, "linear_key_head_dim": 64, "mamba_ssm_dtype": "float32"`)
	const state, channels = 8 * 128 * 64, 8*128 + 2*4*64
	// Four requests read and write their state and three inputs. The prefill's scan does so every 64 tokens.
	const flops, held, scanned = 131 * 6 * state, 4 * 2 * (4*state + 3*channels*2), 128 * (2*state/64 + 8*channels) * 2
	o, w := reduce(d, append(prefill(5000, 128), decodes(3, 5000)...))
	does(t, func(t *Time) float64 { return o.recurrent.time(w, toyParameters(), 1/cacheRate, t) },
		flops, held+scanned, knee(flops/attentionRate, (held+scanned)/cacheRate))
}

func TestHyperConnections(t *testing.T) {
	plain, streams := step(toy(""), decodes(8, 10)), step(toy(`, "hc_mult": 4`), decodes(8, 10))
	const bytes = 8 * 4 * 5 * 4 * 1024 * 2 // tokens, blocks, passes, streams
	equal(t, "bytes", streams.Bytes-plain.Bytes, bytes)
	equal(t, "seconds", streams.Terms[Other]-plain.Terms[Other], bytes/memoryRate+4*9*3*us)
}

func TestAllReduce(t *testing.T) {
	d := toy("")
	d.TP, d.Picks.OneShotBytes = 4, 240*1024*2
	// In each of four blocks a ring sends 2 x 3/4 of the rows. A device gathers 3/4 of the logits.
	// One exchange holds up to 240 rows, so there half of the two further rounds count.
	for rows, further := range map[int]float64{8: 0, 240: 1} {
		message := float64(rows) * 1024 * 2
		latency := 4 * (1.2*6*us + further*4*us)
		want := latency + (4*1.5*message+float64(rows)*0.75*32768*2)/(1.1*0.55*100e9)
		if got := step(d, decodes(rows, 10)).Terms[Communication]; math.Abs(got/want-1) > 0.001 {
			t.Errorf("%d rows: got %g s, want %g", rows, got, want)
		}
	}
}

func TestAllToAll(t *testing.T) {
	const row, ring2, ring4 = 1024 * 2, 8.5 * us, 11.5 * us
	for _, c := range []struct {
		tp, dp  int
		seconds float64 // in one layer, for 100 tokens an engine
	}{
		{1, 4, 2.9*ring4 + 2*300*row/(0.6*100e9)},
		{2, 2, 2.9*ring4 + 2*150*row/(0.6*100e9) + ring2 + 2*us},
		{1, 8, 2.9*(ring4+15*us) + 2*100*row/(0.8*10e9)}, // each device fetches one engine's tokens from the other node
	} {
		d := toy(withExperts)
		d.Split = arch.Split{TP: c.tp, DP: c.dp, ExpertParallel: true}
		equal(t, "seconds", New(d, false).allToAll.time(100), 2*c.seconds)
	}
}

func TestHost(t *testing.T) {
	for _, c := range []struct {
		batch       []request
		sync        bool
		added, host float64
	}{
		{decodes(8, 10), false, 0, 1080 * us},
		{decodes(8, 10), true, 1080 * us, 0},
		{prefill(0, 512), false, 0, 1010*us + 2*3*30*us},  // attention is launched between pieces of a graph
		{prefill(0, 513), false, 0, 1010*us + 2*12*30*us}, // and here every kernel is
	} {
		d := toy("")
		d.Sync = c.sync
		got := step(d, c.batch)
		device := got.Total() - got.Terms[Host]
		equal(t, "a step", got.Total(), c.added+knee(device, c.host))
	}
	got := step(toy(withExperts), prefill(0, 513))
	equal(t, "a step with experts", got.Total(), knee(got.Total()-got.Terms[Host], 1010*us+2*(8+11)*30*us))
}

func TestSparseLayersRunMoreKernels(t *testing.T) {
	d := toyKernels(toy(withMLA + withIndexer))
	equal(t, "compiled", lo.Sum(New(d, false).kernels[:]), 2*(12+4+5+7))
	d.Eager = true
	equal(t, "eager", lo.Sum(New(d, false).kernels[:]), 2*(12+4+5+7+11))
}

func TestPipelineStagesSendStallAndEachPrepareTheStep(t *testing.T) {
	one, four := toy(""), toy("")
	one.Sync, four.Sync, four.PP = true, true, 4
	alone := step(one, decodes(8, 10))
	// Three stages send the hidden state and the residual, and wait for the next.
	device := alone.Total() - alone.Terms[Host] + 3*(30*us+8*2*1024*2/(0.8*100e9))
	equal(t, "a step", new(step(four, decodes(8, 10))).Total(), device*(1+0.75*0.35)+4*1000*us+80*us)
}

func TestTheFrontEndIsBusyForARequestAndItsTokens(t *testing.T) {
	busy, delay := (&Parameters{FrontEndTime: 7e-3, FrontEndRequestTime: 2e-3, FrontEndTokenTime: 3 * us}).FrontEnd(1000)
	equal(t, "busy", busy, 5e-3)
	equal(t, "delay", delay, 7e-3)
}

func TestNarrowProductsAreQuantisedAndRunInWaves(t *testing.T) {
	d := toy("")
	d.Picks.WeightOnly = false
	d.Device.FP4TFLOPS, d.Family.IdleTiles, d.Quantization = 600, 40, d.Model.Quantize(lo.Must(arch.ParseFormat("nvfp4")))
	o, w := reduce(d, prefill(0, 128))
	// Of 600 TFLOPS only four times the 16-bit rate can be fed. Forty tiles of 128 x 128 idle for each inner dimension.
	const idle = 40 * 2 * 128 * 128 * 2 * (3*1024 + 4096)
	compute := (2*128*toyWeights + idle) * 1.15 / (0.6 * 400e12)
	equal(t, "products", o.dense.gemms[0].time(128, 128, toyParameters(), 1/memoryRate, new(Time)), knee(compute, (toyWeights*4.5/8/0.7+128*toyActivations)/memoryRate))
	p := toyParameters()
	p[Quantisers] = 1.5
	equal(t, "quantisers", o.Time(w, p).Terms[Other]-o.Time(w, toyParameters()).Terms[Other], 4*1.5*3*us)
}

func TestOneSidedSendsATokenOnceToEachDeviceThatNeedsIt(t *testing.T) {
	d := toy(withExperts)
	d.Split, d.Picks.AllToAll = arch.Split{TP: 1, DP: 4, ExpertParallel: true}, vllm.OneSided
	copies := 4 * (1 - math.Pow(0.75, 4))
	equal(t, "seconds", New(d, false).allToAll.time(100), 2*2*knee(8*us, 100*copies*1024*2/(0.8*100e9)))
}

func TestADrafterRunsOnceForEachDraftedToken(t *testing.T) {
	head := func(drafted int) float64 {
		d := toy("")
		d.Draft, d.Drafted = d.Model, drafted
		return step(d, decodes(4, 10)).Terms[Head]
	}
	equal(t, "the model's head and three of the drafter's", head(3), 4*step(toy(""), decodes(4, 10)).Terms[Head])
}

func TestAKernelsFactorHoldsWhereverItRuns(t *testing.T) {
	factors := Factors{"marlin": {"expert_padding": 2}, "hopper": {"expert_padding": 3}, "hopper marlin weight-only": {"expert_padding": 0.5}}
	for _, c := range []struct {
		family, kernel string
		want           float64
	}{{"ada", vllm.Marlin, 2}, {"ada", vllm.Triton, 1}, {"hopper", vllm.Triton, 3}, {"hopper", vllm.Marlin, 2 * 3 * 0.5}} {
		d := toy(withExperts)
		d.Family, d.Picks.Experts, d.Quantization = lo.Must(LookupFamily(c.family)), c.kernel, d.Model.Quantize(lo.Must(arch.ParseFormat("int4")))
		equal(t, c.family+" "+c.kernel, d.Parameters(factors)[ExpertPadding], c.want*ExpertPadding.Info().Start)
	}
}

func TestTheFilesNameOnlyParameters(t *testing.T) {
	names := slices.Concat(lo.Keys(numbers().Parameters), lo.Flatten(lo.Values(numbers().Traits)))
	for _, factors := range []Factors{numbers().Estimates, Shipped().Kernels, Shipped().Runs} {
		names = append(names, lo.Keys(lo.Assign(lo.Values(factors)...))...)
	}
	unknown := lo.Without(names, parameterNames...)
	if len(unknown) > 0 || len(parameterNames) != int(NumParameters) || len(numbers().Parameters) != len(parameterNames) {
		t.Errorf("%d names for %d parameters, and the unknown ones %q", len(parameterNames), NumParameters, unknown)
	}
}
