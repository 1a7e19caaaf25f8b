package model_test

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"stepcheck/model"
)

// The exact counts are worked out from transformers' modules; the rounded ones are the model cards'.
func TestNewerFamiliesHaveTheirPublishedSize(t *testing.T) {
	const field = "../../cases/field/configs/"
	for name, want := range map[string]struct{ total, share float64 }{
		"nemotron-super-49b": {49867145216, 0}, "qwen3.6-27b-nvfp4": {26895998464, 0},
		field + "c2-nemotron-3-super-120b": {120668707840, 0}, field + "c3-nemotron-3-ultra.published": {549308993536, 0},
		field + "c3-nemotron-3-nano.to-dict": {31577940288, 0}, field + "c3-gemma-4-26b-a4b.to-dict": {25232800000, 0},
		"deepseek-v3.2": {671e9, 0.002}, "deepseek-v4-flash": {284e9, 0.002}, "glm-5-fp8": {744e9, 0.001},
		"kimi-k3": {2.8e12, 0.01}, "minimax-m3": {428e9, 0.005},
	} {
		total, _ := config(t, name).Parameters()
		within(t, name, float64(total), want.total, want.share)
	}
	_, active := config(t, field+"c2-nemotron-3-super-120b").Parameters()
	within(t, "active parameters of latent experts", float64(active), 12770237440, 0)
}

func TestEveryDecoderIsProjected(t *testing.T) {
	folder := filepath.Dir(shared(t, "configs/README.md").Name())
	files, err := filepath.Glob(filepath.Join(folder, "*.json"))
	check(t, err)
	field, err := filepath.Glob(filepath.Join(folder, "../../cases/field/configs/*.json"))
	check(t, err)
	device, err := model.LookupDevice("b200")
	check(t, err)
	for _, file := range append(files, field...) {
		if strings.Contains(file, "hf_quant") || strings.Contains(file, "encoder") {
			continue
		}
		data, err := os.ReadFile(file)
		check(t, err)
		a, err := model.ReadConfig(filepath.Base(file), bytes.NewReader(data), nil)
		check(t, err)
		d, _, err := model.NewDeployment(a, device, model.Spec{DP: 2, PP: 2, SpeculativeTokens: model.Some(2)})
		check(t, err)
		b := append(batch(8, 5000, 1), model.NewRequest(3000, 700))
		if seconds, least := builtIn(t, nil, d)(b), ideal(t, d)(b); !(least > 0 && seconds > least) || d.KVCache(0).Held(100, 1) < 1 {
			t.Errorf("%s takes %g s, and at least %g", d, seconds, least)
		}
	}
}

// Each pair is one model, as it is published and as transformers' to_dict() writes it.
func TestConfigsReadAlikeAfterToDict(t *testing.T) {
	const (
		four    = `"num_hidden_layers": 4, `
		experts = `"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512, `
		latent  = `"kv_lora_rank": 512, "q_lora_rank": 768, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, `
		indexer = `"index_topk": 512, "index_n_heads": 32, "index_head_dim": 128, `
		mamba   = `"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, `
	)
	for _, c := range []struct{ both, published, toDict, want string }{
		{
			four + experts + latent + indexer, `"first_k_dense_replace": 1, "index_topk_pattern": "FFSS"`,
			`"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"], "indexer_types": ["full", "full", "shared", "shared"],
			 "layer_types": ["indexed_attention", "indexed_attention", "indexed_attention", "indexed_attention"]`,
			"2 x sparse latent attention: 32 heads on 576 cached values; an earlier layer's indexer picks 512 keys",
		},
		{
			four + indexer + `"head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, `,
			`"compress_ratios": [0, 4, 128, 4, 0], "qk_rope_head_dim": 64`,
			`"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
			 "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention", "compressed_sparse_attention"]`,
			"2 x compressed sparse attention: 32 heads of 512 on 1 KV heads, in a window of 128 and on one key for 4 tokens",
		},
		{
			four, `"sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 1], "sparse_block_size": 128, "sparse_topk_blocks": 16,
			 "sparse_num_index_heads": 8, "sparse_index_dim": 128}`,
			`"index_block_size": 128, "index_topk_blocks": 16, "index_n_heads": 8, "index_head_dim": 128,
			 "layer_types": ["full_attention", "minimax_m3_sparse", "minimax_m3_sparse", "minimax_m3_sparse"]`,
			"3 x sparse attention: 32 heads of 128 on 8 KV heads; an indexer of 8 heads picks 2048 keys",
		},
		{
			four + latent, `"linear_attn_config": {"kda_layers": [1, 2, 3], "num_heads": 32, "head_dim": 128}`,
			`"linear_num_heads": 32, "linear_head_dim": 128, "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"]`,
			"3 x recurrent: 32 heads with a state of 128 x 128",
		},
		{
			experts + mamba + `"moe_latent_size": 1024, `, four + `"hybrid_override_pattern": "ME*-"`,
			`"num_hidden_layers": null, "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]`,
			"1 x experts: 2 of 8, each 1024 to 512 wide",
		},
		{
			`"num_hidden_layers": 2, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"], `,
			`"global_head_dim": 512, "num_global_key_value_heads": 2`, `"per_layer_config": {"01": {"head_dim": 512, "num_key_value_heads": 2}}`,
			"1 x attention: 32 heads of 512 on 2 KV heads",
		},
		{
			`"model_type": "step3p5", "sliding_window": 64, "sliding_window_pattern": 4, ` + four + experts,
			`"moe_layers_enum": "2, 3", "attention_other_setting": {"num_attention_heads": 96, "num_attention_groups": 8}`,
			`"mlp_layer_types": ["dense", "dense", "sparse", "sparse"], "num_sliding_attention_heads": 96`,
			"3 x local attention: 96 heads of 128 on 8 KV heads",
		},
		{
			four, `"intermediate_size": [512, 14336, 14336, 512], "num_key_value_heads_per_layer": [8, 8, 8, 2]`,
			`"per_layer_config": {"0": {"intermediate_size": 512}, "3": {"intermediate_size": 512, "num_key_value_heads": 2}}`,
			"2 x MLP: 4096 to 512 wide",
		},
		{
			four + mamba + `"model_type": "nemotron_h", "hybrid_override_pattern": "MM*-", `,
			`"tie_word_embeddings": false`, `"mamba_ssm_cache_dtype": "float32"`, "2 x recurrent",
		},
		{
			four + `"tie_word_embeddings": false, `, `"model_type": "llama"`,
			`"text_config": ` + string(llamaWith(four+`"tie_word_embeddings": true`)), "4 x MLP",
		},
	} {
		a := deploy(t, model.Spec{Config: llamaWith(c.both + c.published), Device: "h200"})
		b := deploy(t, model.Spec{Config: llamaWith(c.both + c.toDict), Device: "h200"})
		layers := strings.Join(a.Model.Layers(), "\n")
		if !slices.Equal(a.Model.Layers(), b.Model.Layers()) || a.Memory() != b.Memory() || !strings.Contains(layers, c.want) {
			t.Errorf("want %q in both of\n%s\n\n%s", c.want, layers, strings.Join(b.Model.Layers(), "\n"))
		}
	}
}

func TestSearchedLayersHaveTheirOwnShapes(t *testing.T) {
	d := deploy(t, model.Spec{Device: "h200", Config: llamaWith(`"num_hidden_layers": 3, "intermediate_size": null, "block_configs": [
		{"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 2.625}},
		{"attention": {"no_op": true}, "ffn": {"ffn_mult": 1.3}},
		{"attention": {"replace_with_linear": true}, "ffn": {"no_op": true}}]`)})
	// A width is two thirds of the multiple, rounded up to 256: 7168 and 3584. Four blocks have a norm, and so has the head.
	const attention, mlps, linear, norms = 4096*(4096+2*512) + 4096*4096, 3 * 4096 * (7168 + 3584), 4096 * 4096, 5 * 4096
	total, _ := d.Model.Parameters()
	within(t, "parameters", float64(total), attention+mlps+linear+norms+2*llamaHead, 0)
	within(t, "KV bytes", float64(d.Memory().KVBytesPerToken), 4*128*2*2, 0)
}

func TestCheckpointsOfMixedPrecision(t *testing.T) {
	const (
		mlp, output = 32 * 3 * 4096 * 14336, 32 * 4096 * 4096
		attention   = llamaLayers - mlp
		fp8         = `"weights": {"num_bits": 8, "type": "float"}, "input_activations": {"num_bits": 8}`
	)
	for _, c := range []struct {
		config, name string
		saved        float64 // bits
	}{
		{
			`"quant_algo": "MIXED_PRECISION", "quantized_layers": {"self_attn": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "W4A16_NVFP4"}, "lm_head": {"quant_algo": "W4A16_NVFP4"}}`,
			"nvfp4a16+fp8", 8*attention + 11.5*(mlp+llamaHead),
		},
		{
			`"quant_method": "compressed-tensors", "config_groups": {"a": {` + fp8 + `, "targets": ["Linear"]},
			 "b": {"weights": {"num_bits": 4, "group_size": 64}, "targets": ["re:.*mlp.*"]}}`,
			"int4+fp8", 8*attention + 11.75*mlp,
		},
		{`"quant_algo": "NVFP4", "ignore": ["*.q_proj", "*.k_proj", "*.v_proj"]`, "nvfp4", 11.5 * (mlp + output)},
		{`"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}, "exclude": ["*self_attn*"]`, "mxfp4", 11.75 * mlp},
	} {
		d := deploy(t, model.Spec{Config: llamaWith(`"quantization_config": {` + c.config + "}"), Device: "h100"})
		within(t, c.name, float64(d.Memory().WeightBytes), 2*8030261248-c.saved/8, exactly)
		if again, _, err := model.NewDeployment(d.Model, d.Device, d.Spec()); d.WeightBits != c.name || err != nil || again != d {
			t.Errorf("got %s, then %s and %v; want %s", d, again, err, c.name)
		}
	}
}

func TestRealCheckpointsOfMixedPrecision(t *testing.T) {
	const v4Experts, gemmaExperts = 43 * 256 * 3 * 4096 * 2048, 30 * 128 * 3 * 2816 * 704
	weights := func(name, stated string) float64 {
		data, err := io.ReadAll(shared(t, "configs/"+name+".json"))
		check(t, err)
		return float64(deploy(t, model.Spec{Config: data, Device: "b200", WeightBits: stated}).Memory().WeightBytes)
	}
	within(t, "Gemma 4, whose experts are not under mlp", weights("../../cases/field/configs/c1-gemma-4-26b-a4b-nvfp4", ""),
		2*25232800000-gemmaExperts*11.5/8, exactly)
	within(t, "DeepSeek-V4 as vLLM names it", weights("deepseek-v4-flash", "deepseek_v4_fp8"),
		weights("deepseek-v4-flash", "int8")-v4Experts*3.75/8, exactly)
}

func TestEveryFormatThatVLLMNames(t *testing.T) {
	for names, bits := range map[string]float64{
		"awq auto_awq awq_marlin gptq auto_gptq gptq_marlin moe_wna16":                         4 + 20.0/128,
		"fp8 fbgemm_fp8 modelopt fp8_per_tensor fp8_per_block fp8_per_channel deepseek_v4_fp8": 8,
		"experts_int8 int8_per_channel_weight_only":                                            8,
		"mxfp8 modelopt_mxfp8": 8.25, "mxfp4 gpt_oss_mxfp4": 4.25, "modelopt_fp4 nvfp4_per_token": 4.5,
	} {
		for name := range strings.FieldsSeq(names) {
			d := deploy(t, model.Spec{Model: "llama-3.1-8b", Device: "h200", WeightBits: name})
			within(t, name, float64(d.Memory().WeightBytes), 2*8030261248-llamaLayers*(16-bits)/8, exactly)
		}
	}
	plain := deploy(t, llama("h200", 1))
	for name := range strings.FieldsSeq("compressed-tensors fp_quant humming inc modelopt_mixed online quark torchao") {
		_, _, err := model.NewDeployment(plain.Model, plain.Device, model.Spec{WeightBits: name})
		wantError(t, err, "state the weight bits with -w")
	}
	for _, c := range []struct {
		model, format string
		bytes         int64
	}{
		{"deepseek-v3", "fp8_ds_mla", 61 * 656}, {"deepseek-v3", "nvfp4_ds_mla", 61 * 352}, {"deepseek-v3", "fp8_e4m3", 61 * 576},
		{"deepseek-v3.2", "fp8_ds_mla", 61 * (656 + 132)},
		{"deepseek-v4-flash", "auto", 43*584 + 21*(584+132)/4 + 20*584/128},
		{"llama-3.1-8b", "nvfp4", 32 * 8 * 256 * 4.5 / 8}, {"llama-3.1-8b", "int8_per_token_head", 32 * 8 * (256 + 2*4)},
		{"llama-3.1-8b", "turboquant_k8v4", 32 * 8 * (128 + 64 + 4)},
	} {
		if got := deploy(t, model.Spec{Model: c.model, Device: "h200", KVBits: c.format}).Memory().KVBytesPerToken; got != c.bytes {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
