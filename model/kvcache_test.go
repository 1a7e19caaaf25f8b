package model_test

import (
	"encoding/csv"
	"math"
	"slices"
	"strconv"
	"testing"

	"stepcheck/model"
)

// The figures are those that vLLM 0.25.1 printed on a GB10, in the logs of sostrowsk/dgx-spark-local-llm.
// That release allows for one step in flight.
func TestKVCacheHasTheSizeThatVLLMPrinted(t *testing.T) {
	for _, c := range []struct {
		spec      model.Spec
		gib       float64
		blockSize int
		tokens    float64
	}{
		{model.Spec{Model: "gemma-4-26b-a4b"}, 83.89, 16, 3875400},
		{model.Spec{Model: "qwen3.6-35b-a3b", SpeculativeTokens: model.Some(3)}, 74.22, 1072, 3366051},
	} {
		c.spec.Device, c.spec.ServerVersion, c.spec.TokenBudget = "gb10", "0.25.1", 2496
		d := deploy(t, c.spec)
		cache := d.KVCache(0)
		cache.Blocks = int(c.gib * (1 << 30) / float64(cache.BlockBytes))
		within(t, c.spec.Model, float64(d.KVTokens(cache)), c.tokens, 5e-4)
		within(t, "block size", float64(cache.BlockSize), float64(c.blockSize), 0)
	}
}

func TestMemoryIsWhatRealServersLogged(t *testing.T) {
	rows, err := csv.NewReader(shared(t, "serving/kv-capacity.csv")).ReadAll()
	check(t, err)
	var errs []float64
	for _, row := range rows[1:] {
		cell := func(name string) string { return row[slices.Index(rows[0], name)] }
		number := func(name string) float64 {
			n, _ := strconv.ParseFloat(cell(name), 64) // the share "default" is 0
			return n
		}
		d := deploy(t, model.Spec{
			Model: cell("model"), Device: cell("device"), ServerVersion: cell("release"), TP: int(number("tp")), PP: int(number("pp")),
			MemoryShare: number("share"), WeightBits: cell("weights"), KVBits: cell("kv_bits"),
		})
		m, name := d.Memory(), d.String()+" under "+cell("release")
		within(t, name+": weights", float64(m.WeightBytes+m.EncoderBytes)/(1<<30), number("logged_weights_gib"), 0.012)
		if off := float64(m.CacheBytes)/(1<<30) - number("logged_cache_gib"); math.Abs(off) > 1.6 {
			t.Errorf("%s: the cache is %+.2f GiB off", name, off)
		}
		// From 0.21 a model with windows counts its tokens by --max-model-len, which the table lacks.
		if d.Model.Name != "gpt-oss-120b" || cell("release") < "0.21" {
			errs = append(errs, math.Abs(float64(m.KVCapacity)/number("logged_tokens")-1))
		}
	}
	slices.Sort(errs)
	t.Logf("tokens of %d servers: median error %.1f%%, worst %.1f%%", len(errs), 100*errs[len(errs)/2], 100*errs[len(errs)-1])
	if errs[len(errs)/2] > 0.005 || errs[len(errs)-2] > 0.04 || errs[len(errs)-1] > 0.12 {
		t.Errorf("errors in tokens: %.3f", errs)
	}
}

func TestBlocksThatARequestHolds(t *testing.T) {
	for _, c := range []struct {
		model                          string
		context, tokens, held, lasting int
		blockBytes                     int64
	}{
		{"llama-3.1-8b", 1000, 1, 63, 63, 16 * llamaKV},
		// 18 layers keep all; 18 keep tokens 873 to 1000, which lie in blocks 54 to 62.
		{"gpt-oss-120b", 1000, 1, 63 + 9, 63, 16 * 18 * 8 * 64 * 2 * 2},
		{"gpt-oss-120b", 0, 1000, 63 + 63, 63, 16 * 18 * 8 * 64 * 2 * 2},
		// 10 global layers, and 52 local ones in six groups of ten, which keep blocks 248 to 312.
		{"gemma-3-27b", 5000, 1, 313 + 6*65, 313, 16 * 10 * 16 * 128 * 2 * 2},
		// 12 global layers, and three groups that keep the chunk from token 8192 on.
		{"llama-4-scout", 9000, 1, 563 + 3*51, 563, 16 * 12 * 8 * 128 * 2 * 2},
		// A state is as large as 1,048 tokens, so a block has 1,056. Three groups of ten layers each keep one state.
		{"qwen3.6-35b-a3b", 5000, 1, 5 + 3, 5, 1056 * 10 * 2 * 256 * 2 * 2},
	} {
		cache := deploy(t, model.Spec{Model: c.model, Device: "b300"}).KVCache(0)
		if held, lasting := cache.Held(c.context, c.tokens), cache.Lasting(c.context+c.tokens); held != c.held || lasting != c.lasting || cache.BlockBytes != c.blockBytes {
			t.Errorf("%+v: got %d, %d and %d", c, held, lasting, cache.BlockBytes)
		}
	}
}

func TestCompressedAttentionKeepsLittleOfALongContext(t *testing.T) {
	d := deploy(t, model.Spec{Model: "deepseek-v4-flash", Device: "b300"})
	const tokens, compressed, window = 1 << 20, 21*(584+132)/4.0 + 20*584/128.0, 43 * 584 * 129
	const compressors = (21*8*4*(512+128) + 20*128*2*512) * 4
	within(t, "bytes", float64(d.KVBytes(batch(1, tokens-1, 1))), tokens*compressed+window+compressors, exactly)
	cache := d.KVCache(0)
	within(t, "blocks", float64(cache.Held(tokens-1, 1))*float64(cache.BlockBytes), tokens*compressed+window+compressors, 0.001)
}

func TestAPipelineStageHoldsItsShareOfTheLayers(t *testing.T) {
	m := deploy(t, model.Spec{Model: "llama-3.1-8b", Device: "h100", PP: 3}).Memory() // 11 layers of 32
	within(t, "KV", float64(m.KVBytesPerToken), llamaKV*11/32, 0)
	within(t, "weights", float64(m.WeightBytes), 2*(llamaLayers*11/32+llamaHead), 1e-4)
}
