package model_test

import (
	"bytes"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"

	"stepcheck/model"
)

func config(t *testing.T, name string) model.Architecture {
	t.Helper()
	a, err := model.ReadConfig(name, shared(t, "configs/"+name+".json"), nil)
	check(t, err)
	return a
}

// The totals are the Hugging Face Hub's, less stored buffers, scales and vision towers.
func TestConfigsAndCatalogueHaveThePublishedParameters(t *testing.T) {
	for name, want := range map[string][2]int64{
		"llama-2-7b": {6738415616}, "llama-2-13b": {13015864320}, "llama-2-70b": {68976648192},
		"llama-3.1-8b": {8030261248}, "llama-3.1-70b": {70553706496}, "llama-3-70b": {70553706496},
		"qwen2.5-7b": {7615616512}, "qwen2.5-32b": {32763876352}, "qwen2.5-72b": {72706203648},
		"qwen3-32b": {32762123264}, "qwen3-0.6b": {596049920}, "qwen3-30b-a3b": {30532122624, 3353032704},
		"mistral-7b-v0.1": {7241732096}, "mixtral-8x7b": {46702792704, 12879925248},
		"deepseek-v3": {671026419200, 37552297472}, "deepseek-v2-lite": {15706484224, 2661150208},
		"gpt-oss-120b": {116829156672, 5711982912}, "gemma-2-27b": {27227128320}, "gemma-3-27b": {27009346304},
		"opt-13b": {12853473280}, "bloom-176b": {176247271424}, "phi-2": {2779683840}, "phi-4": {14659507200},
	} {
		if want[1] == 0 {
			want[1] = want[0]
		}
		listed, err := model.LookupModel(name)
		check(t, err)
		for _, a := range []model.Architecture{listed, config(t, name)} {
			if total, active := a.Parameters(); [2]int64{total, active} != want {
				t.Errorf("%s: got %d and %d, want %d", name, total, active, want)
			}
		}
	}
}

func TestCatalogueIsProjectedAsTheRealConfigsAre(t *testing.T) {
	device, b := model.Devices()[0], append(batch(8, 20000, 1), model.NewRequest(9000, 700))
	for _, name := range strings.Fields(`mistral-7b-v0.1 mistral-nemo qwen2.5-32b deepseek-v3 gpt-oss-120b gemma-2-27b gemma-3-1b
		gemma-3-27b llama-4-scout qwen3-next-80b-a3b qwen3.5-27b qwen3.6-35b-a3b deepseek-v3.2 deepseek-v4-flash
		glm-5-fp8 minimax-m2.5 qwen3.5-397b-a17b gemma-4-26b-a4b minimax-m3 kimi-k2.5 nemotron-3-nano-30b-a3b`) {
		listed, err := model.LookupModel(name)
		check(t, err)
		var estimates [2]model.Estimate
		for i, a := range []model.Architecture{listed, config(t, name)} {
			d, _, err := model.NewDeployment(a, device, model.Spec{})
			check(t, err)
			estimates[i] = costOf(t, nil, d).Price(b)
		}
		if !reflect.DeepEqual(estimates[0], estimates[1]) {
			t.Errorf("%s: %+v", name, estimates)
		}
	}
}

func TestConfigTraps(t *testing.T) {
	for name, want := range map[string][]string{
		"gemma-3-27b":             {"10 x attention: 32 heads of 128 on 16", "52 x local attention", "window of 1024"},
		"gemma-2-27b":             {"23 x local attention: 32 heads of 128"},
		"gemma-3-1b":              {"22 x local attention: 4 heads of 256 on 1 KV"},
		"gemma-4-26b-a4b":         {"5 x attention: 16 heads of 512 on 2", "25 x local attention: 16 heads of 256 on 8", "30 x MLP", "30 x experts: 8 of 128"},
		"qwen2.5-7b":              {"28 x attention"},
		"kimi-k2.5":               {"61 x latent attention: 64 heads on 576", "1 x MLP", "8 of 384"},
		"phi-2-legacy":            {"32 x MLP: 2560 to 10240"},
		"chatglm3-6b":             {"28 x attention: 32 heads of 128 on 2", "13696"},
		"dbrx":                    {"48 heads of 128 on 12", "4 of 16, each 6144 to 10752"},
		"llama-4-scout":           {"12 x attention", "in chunks of 8192", "1 of 16, each 5120 to 8192 wide, and 8192 shared"},
		"qwen3-next-80b-a3b":      {"12 x attention", "36 x recurrent"},
		"nemotron-h-56b":          {"10 x attention", "54 x recurrent: 256 heads with a state of 64 x 256", "54 x MLP"},
		"nemotron-3-nano-30b-a3b": {"6 x attention", "23 x recurrent", "23 x experts: 6 of 128", "3712 shared"},
		"mimo-v2-flash":           {"9 x attention: 64 heads of 192 on 4", "39 x local attention: 64 heads of 192 on 8", "1 x MLP", "47 x experts"},
	} {
		got := strings.Join(config(t, name).Layers(), "\n")
		for _, part := range want {
			if !strings.Contains(got, part) {
				t.Errorf("%s lacks %q:\n%s", name, part, got)
			}
		}
	}
	_, err := model.ReadConfig("m", shared(t, "configs/bge-large-encoder.json"), nil)
	wantError(t, err, "an encoder")
}

func TestRealCheckpointsKeepSomeLayersWide(t *testing.T) {
	const modelOpt = "llama-3.1-70b-fp8-modelopt"
	for name, c := range map[string]struct{ quantized, bits float64 }{
		"gpt-oss-120b":              {36 * 128 * 3 * 2880 * 2880, 4.25},
		"kimi-k2.5":                 {60 * 384 * 3 * 7168 * 2048, 4.5},
		"llama-4-scout-fp8-dynamic": {48 * 17 * 3 * 5120 * 8192, 8},
		"qwen3-8b-fp8":              {36 * (2*4096*4096 + 2*4096*1024 + 3*4096*12288), 8},
		modelOpt:                    {80 * (2*8192*8192 + 2*8192*1024 + 3*8192*28672), 8},
	} {
		var sidecar io.Reader
		if name == modelOpt {
			sidecar = shared(t, "configs/"+name+".hf_quant_config.json")
		}
		a, err := model.ReadConfig(name, shared(t, "configs/"+name+".json"), sidecar)
		check(t, err)
		d, _, err := model.NewDeployment(a, model.Devices()[0], model.Spec{})
		check(t, err)
		total, _ := a.Parameters()
		added := map[string]float64{ // by vLLM: it pads these experts, and tabulates ten million positions
			"gpt-oss-120b": c.quantized * 4.25 / 8 * (3072.0*2944/(2880*2880) - 1), "llama-4-scout-fp8-dynamic": 10485760 * 128 * 2,
		}
		within(t, name, float64(d.Memory().WeightBytes), 2*float64(total)-c.quantized*(16-c.bits)/8+added[name], exactly)
		if (d.KVBits == 8) != (name == modelOpt) {
			t.Errorf("%s has %d-bit KV", name, d.KVBits)
		}
	}
}

func TestQuantizationConfigs(t *testing.T) {
	const mlp, tensors = 32 * 3 * 4096 * 14336, `"quant_method": "compressed-tensors", "config_groups": {"g": `
	for _, c := range []struct {
		config, stated, format string
		quantized, bits        float64
	}{
		{`"quant_method": "awq", "bits": 4, "group_size": 128`, "", "int4", llamaLayers, 4 + 20.0/128},
		{`"quant_method": "gptq", "bits": 8, "group_size": -1`, "gptq_marlin", "w8a16", llamaLayers, 8},
		{`"quant_method": "gptq", "bits": 4, "group_size": 32, "lm_head": true`, "4", "int4", llamaLayers + llamaHead, 4 + 20.0/32},
		{`"quant_method": "awq", "bits": 4, "group_size": 128`, "fp8", "fp8", llamaLayers, 8},
		{`"quant_method": "fp8"`, "16", "16", 0, 16},
		{`"quant_method": "fp8", "modules_to_not_convert": ["self_attn"]`, "8", "fp8", mlp, 8},
		{`"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.1.*", "model.layers.31*"]`, "modelopt_fp4", "nvfp4", llamaLayers * 30 / 32, 4.5},
		{tensors + `{"weights": {"num_bits": 8, "type": "int"}, "input_activations": {"num_bits": 8}}}`, "compressed-tensors", "int8", llamaLayers, 8},
		{tensors + `{"weights": {"num_bits": 4, "type": "int", "group_size": 64}}}, "ignore": ["re:.*_attn"]`, "", "int4", mlp, 4.25},
		{tensors + `{"weights": {"num_bits": 8, "type": "float"}, "targets": ["re:.*mlp.*"]}}`, "", "w8a16", mlp, 8},
		{`"quant_method": "bitsandbytes"`, "4", "int4", llamaLayers, 4 + 20.0/128},
	} {
		d := deploy(t, model.Spec{Config: llamaWith(`"quantization_config": {` + c.config + "}"), Device: "h100", WeightBits: c.stated})
		within(t, c.config, float64(d.Memory().WeightBytes), 2*8030261248-c.quantized*(16-c.bits)/8, exactly)
		if d.WeightBits != c.format {
			t.Errorf("%s: got %s, want %s", c.config, d.WeightBits, c.format)
		}
	}
}

func TestBadConfigsNameTheirFault(t *testing.T) {
	for keys, want := range map[string]string{
		`"hidden_size": null`:                                              "the config has no hidden_size",
		`"hidden_size": "wide"`:                                            `hidden_size is "wide"`,
		`"num_attention_heads": 0`:                                         "num_attention_heads is 0",
		`"num_key_value_heads": 5`:                                         "cannot be grouped",
		`"intermediate_size": [1, 2]`:                                      "intermediate_size has 2 layers, but the model 32",
		`"hidden_size": [1, 2]`:                                            "per-layer shapes",
		`"ngram_vocab_size_base": 20000000`:                                "a table of n-gram embeddings",
		`"linear_attn_alpha_factor": 1`:                                    "lightning attention",
		`"layer_types": ["full_attention"]`:                                "layer_types has 1 layers",
		`"num_hidden_layers": 1, "layer_types": ["conv"]`:                  `"conv" cannot be modelled`,
		`"num_experts": 4, "num_experts_per_tok": 5`:                       "visits 5 experts",
		`"is_encoder_decoder": true`:                                       "encoder-decoder",
		`"model_type": "x", "architectures": ["XForMaskedLM"]`:             "an encoder",
		`"attn_type_list": [1, 0]`:                                         "recurrent layers (attn_type_list)",
		`"mamba_d_state": 16`:                                              "recurrent layers (mamba_d_state)",
		`"quantization_config": {"quant_method": "bitsandbytes"}`:          `"bitsandbytes" cannot be modelled`,
		`"index_topk": 64`:                                                 "an indexer without latent or compressed attention (index_topk)",
		`"sparse_config": {}`:                                              "sparse attention (sparse_config)",
		`"linear_attn_config": {}`:                                         "recurrent layers (linear_attn_config)",
		`"per_layer_config": {"32": {}}`:                                   "expected a layer's number",
		`"per_layer_config": {"03": {"num_experts": 4}}`:                   "a layer's own num_experts",
		`"num_hidden_layers": 1, "block_configs": [{"block_type": "moe"}]`: "per-layer shapes (block_configs)",
		`"a": 1,`: "line 2: not valid JSON",
	} {
		a, err := model.ReadConfig("m", bytes.NewReader(llamaWith(keys)), nil)
		if err == nil {
			_, _, err = model.NewDeployment(a, model.Devices()[0], model.Spec{})
		}
		wantError(t, err, want)
	}
}

func TestAListOfOnlyFullAttentionIsNoHybrid(t *testing.T) {
	_, err := model.ReadConfig("m", bytes.NewReader(llamaWith(`"num_hidden_layers": 2, "attn_type_list": [1, 1]`)), nil)
	check(t, err)
}

func TestAMethodsNameDoesNotHideAMixedCheckpoint(t *testing.T) {
	a, err := model.ReadConfig("m", bytes.NewReader(llamaWith(`"quantization_config": {"quant_algo": "MIXED_PRECISION"}`)), nil)
	check(t, err)
	_, _, err = model.NewDeployment(a, model.Devices()[0], model.Spec{WeightBits: "modelopt"})
	wantError(t, err, `"MIXED_PRECISION" cannot be modelled`)
}

func TestAnUnknownKindOfModelIsAWarning(t *testing.T) {
	a, err := model.ReadConfig("m", bytes.NewReader(llamaWith(`"model_type": "novel", "note": "NaN", "limit": -Infinity`)), nil)
	check(t, err)
	_, warnings, err := model.NewDeployment(a, model.Devices()[0], model.Spec{})
	if err != nil || len(warnings) != 1 || !strings.Contains(warnings[0].Message, `"novel" is not known`) {
		t.Errorf("got %v and %v", warnings, err)
	}
}

func TestLookupModel(t *testing.T) {
	for id, want := range map[string]string{
		"meta-llama/Meta-Llama-3-70B-Instruct":      "llama3-70b on 8 x b300, async",
		"Qwen/QwQ-32B":                              "qwen2.5-32b on 8 x b300, async",
		"Qwen/Qwen3-32B-FP8":                        "qwen3-32b on 8 x b300, fp8 weights, async",
		"Qwen/Qwen2.5-72B-Instruct-GPTQ-Int8":       "qwen2.5-72b on 8 x b300, w8a16 weights, async",
		"deepseek-ai/DeepSeek-R1":                   "deepseek-v3 on 8 x b300, fp8 weights, async",
		"mistralai/Mixtral-8x7B-Instruct-v0.1":      "mixtral-8x7b on 8 x b300, async",
		"bigscience/bloom":                          "bloom-176b on 8 x b300, async",
		"meta-llama/Llama-4-Scout-17B-16E-Instruct": "llama-4-scout on 8 x b300, async",
	} {
		if got := deploy(t, model.Spec{Model: id, Device: "b300", TP: 8}).String(); got != want {
			t.Errorf("%s: got %s", id, got)
		}
	}
	_, err := model.LookupModel("qwen2.5-33b")
	wantError(t, err, "did you mean")
	for _, a := range model.Models() {
		if found, err := model.LookupModel(a.Name); err != nil || found.Name != a.Name || !slices.Equal(found.Layers(), a.Layers()) {
			t.Errorf("%s gives %s and %v", a.Name, found.Name, err)
		}
	}
}

func FuzzReadConfig(f *testing.F) {
	f.Add(llamaWith(`"num_experts": 8, "num_experts_per_tok": 2, "sliding_window": 9, "sliding_window_pattern": 2, "full_attention_interval": 0`))
	f.Add(llamaWith(`"kv_lora_rank": 8, "qk_rope_head_dim": 2, "qk_nope_head_dim": 2, "v_head_dim": 2, "quantization_config": {"quant_method": "awq", "ignore": ["re:a"]}`))
	f.Add(llamaWith(`"head_dim": 512, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 4, "sliding_window": 9, "num_hidden_layers": 2, "compress_ratios": [2, 1], "kv_source_layer_ids": [0],
		"index_topk": 2, "index_n_heads": 2, "index_head_dim": 2, "num_kv_shared_layers": 1, "vision_config": {"depth": 2, "hidden_size": 8}, "rope_scaling": {"type": "yarn", "factor": 2}`))
	f.Add([]byte("org/Hermes-Llama-3.1-8B-quantized.w8a8"))
	f.Fuzz(func(t *testing.T, data []byte) {
		a, err := model.ReadConfig("m", bytes.NewReader(data), nil)
		if err != nil {
			a, err = model.LookupModel(string(data))
		}
		if err != nil {
			return
		}
		if d, _, err := model.NewDeployment(a, model.Devices()[0], model.Spec{}); err == nil {
			if total, _ := a.Parameters(); total <= 0 || !(builtIn(t, nil, d)(batch(2, 50, 3)) > 0) {
				t.Errorf("%d parameters, or no time", total)
			}
		}
	})
}
