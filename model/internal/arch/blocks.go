package arch

import (
	"cmp"
	"slices"
)

// readAttention groups the attention layers by their shapes, with the global ones first.
func (r *reader) readAttention(layers []layer) {
	r.m.Sinks = r.modelType == "gpt_oss"
	r.m.WideQKNorm = r.text("qk_norm_type") == "per_layer"
	for i, l := range layers {
		if l&(global|local) == 0 {
			continue
		}
		a := r.at(i).attention(i, l)
		r.m.Vectors += int64(r.attentionVectors(a))
		r.m.addAttention(a)
	}
	slices.SortStableFunc(r.m.Attention, func(a, b Attention) int { return cmp.Compare(a.Window, b.Window) })
}

// addAttention adds layers to the group that has their shape, or else as a new one.
func (m *Model) addAttention(a Attention) {
	for i, group := range m.Attention {
		group.Layers = a.Layers
		if group == a {
			m.Attention[i].Layers += a.Layers
			return
		}
	}
	m.Attention = append(m.Attention, a)
}

func (r *reader) attention(i int, l layer) Attention {
	a := Attention{Layers: 1, Gated: r.flag(r.gatedAttn, "attn_output_gate", "attention_output_gate", "mla_use_output_gate")}
	a.Heads = r.size(0, "num_attention_heads", "n_head", "n_heads")
	switch {
	case r.compressed():
		r.readCompressed(&a, i)
	case r.count(0, "kv_lora_rank") > 0:
		r.readLatent(&a, i)
	default:
		r.readGrouped(&a, l)
		r.readBlockIndexer(&a, i)
		a.Borrowed = i > 0 && i >= r.m.Layers-r.count(0, "num_kv_shared_layers")
	}
	if l&local != 0 {
		a.Window, a.Chunked = r.window()
		if a.Window == 0 {
			r.failf("layer_types has local attention, but the config has no sliding_window")
		}
	}
	if a.Heads%a.KVHeads != 0 {
		r.failf("%d attention heads cannot be grouped over %d KV heads", a.Heads, a.KVHeads)
	}
	return a
}

// readGrouped reads multi-head or grouped-query attention.
func (r *reader) readGrouped(a *Attention, l layer) {
	a.KVHeads = a.Heads
	if r.flag(false, "multi_query") {
		a.KVHeads = 1
	}
	if r.flag(true, "multi_query_attention") {
		a.KVHeads = r.size(a.KVHeads, "num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num", "num_attention_groups")
	}
	a.KeyDim = r.size(cmp.Or(r.headDim, r.m.Hidden/a.Heads), "head_dim", "attention_head_dim", "kv_channels")
	a.ValueDim = r.size(a.KeyDim, "v_head_dim")
	if l&local != 0 {
		r.readLocalHeads(a)
		return
	}
	a.KeyDim, a.ValueDim = r.size(a.KeyDim, "global_head_dim"), r.size(a.ValueDim, "global_head_dim")
	a.KVHeads = r.size(a.KVHeads, "num_global_key_value_heads")
	a.KeysAreValues = r.flag(false, "attention_k_eq_v")
}

// readLocalHeads reads what layers with a window have in place of the model's heads.
func (r *reader) readLocalHeads(a *Attention) {
	if r.modelType == "mimo_v2_flash" { // the default of its class
		a.KVHeads *= 2
	}
	other := r.object("attention_other_setting")
	a.Heads = other.size(r.size(a.Heads, "swa_num_attention_heads", "num_sliding_attention_heads"), "num_attention_heads")
	a.KVHeads = other.size(r.size(a.KVHeads, "swa_num_key_value_heads"), "num_attention_groups")
	a.KeyDim, a.ValueDim = r.size(a.KeyDim, "swa_head_dim"), r.size(a.ValueDim, "swa_v_head_dim")
}

func (r *reader) readLatent(a *Attention, i int) {
	a.KVHeads = a.Heads // whatever num_key_value_heads says
	a.KVRank, a.QueryRank, a.RopeDim = r.size(0, "kv_lora_rank"), r.count(0, "q_lora_rank"), r.count(0, "qk_rope_head_dim")
	a.KeyDim, a.ValueDim = r.size(0, "qk_nope_head_dim")+a.RopeDim, r.size(0, "v_head_dim")
	if !r.has("index_topk") {
		return
	}
	a.Index = r.indexer(r.size(1, "index_kpool"))
	if r.reusesIndex(i) {
		a.Index = Indexer{TopK: a.Index.TopK}
	}
}

func (r *reader) indexer(pool int) Indexer {
	return Indexer{TopK: r.size(0, "index_topk"), Heads: r.size(0, "index_n_heads"), Dim: r.size(0, "index_head_dim"), Pool: pool}
}

// reusesIndex reports whether a layer attends to the keys that an earlier one chose.
func (r *reader) reusesIndex(i int) bool {
	kind := r.entry("indexer_types", i)
	if kind != nil {
		return kind == "shared"
	}
	pattern := r.text("index_topk_pattern")
	if i < len(pattern) {
		return pattern[i] == 'S'
	}
	return max(i-r.count(2, "index_skip_topk_offset")+1, 0)%r.size(1, "index_topk_freq") != 0
}

// compressed reports whether the model's attention is compressed.
func (r *reader) compressed() bool { return r.has("compress_ratios", "compress_rates") }

func (r *reader) readCompressed(a *Attention, i int) {
	const indexedRatio = 4 // layers that compress more attend to every compressed vector
	a.KVHeads, a.KeysAreValues = 1, true
	a.KeyDim, a.QueryRank = r.size(0, "head_dim"), r.size(0, "q_lora_rank")
	a.ValueDim, a.RopeDim = a.KeyDim, r.count(a.KeyDim/8, "qk_rope_head_dim")
	a.OutputGroups, a.OutputRank = r.size(0, "o_groups"), r.size(0, "o_lora_rank")
	kind, _ := r.entry("layer_types", i).(string)
	ratio := r.with(map[string]any{"compress_ratios": r.entry("compress_ratios", i)})
	a.Compression = ratio.count(r.object("compress_rates").count(0, kind), "compress_ratios")
	switch {
	case a.Compression > 0 && r.has("kv_source_layer_ids"): // DeepSeek-V4.1, where a few layers compress and choose for the rest
		a.Borrowed, a.Index = !r.lists("kv_source_layer_ids", i), r.indexer(a.Compression)
		if !r.lists("index_source_layer_ids", i) {
			a.Index = Indexer{TopK: a.Index.TopK}
		}
	case a.Compression == 1: // another way to write none
		a.Compression = 0
	case a.Compression == indexedRatio || kind == "compressed_sparse_attention":
		a.Index = r.indexer(a.Compression)
	}
}

// readBlockIndexer reads the sparse attention of MiniMax-M3, whose keys are flat after to_dict().
func (r *reader) readBlockIndexer(a *Attention, i int) {
	c := r.with(r.object("sparse_attention_config").values)
	sparse := c.has("sparse_topk_blocks", "index_topk_blocks") && c.flag(true, "use_sparse_attention")
	if !sparse || r.entry("layer_types", i) == "full_attention" || c.entry("sparse_attention_freq", i) == 0.0 {
		return
	}
	block := c.size(0, "sparse_block_size", "index_block_size")
	a.Index = Indexer{
		TopK: block * c.size(0, "sparse_topk_blocks", "index_topk_blocks"), Block: block, Pool: 1,
		Heads: c.size(0, "sparse_num_index_heads", "index_n_heads"), Dim: c.size(0, "sparse_index_dim", "index_head_dim"),
	}
}

// attentionVectors counts one layer's norms and biases.
func (r *reader) attentionVectors(a Attention) int {
	vectors := a.KVRank + a.QueryRank + 2*a.Index.Dim // a norm on each low-rank vector, and the indexer's
	if r.allBias || r.qkvBias || r.flag(false, "attention_bias", "add_qkv_bias") {
		vectors += a.Heads*a.KeyDim + a.CachedValues(1)
	}
	if r.allBias {
		vectors += r.m.Hidden
	}
	if r.qkNorm {
		vectors += 2 * a.KeyDim
	}
	if r.m.Sinks {
		vectors += a.Heads
	}
	return vectors
}

func (r *reader) readFeedForward(layers []layer) {
	for i, l := range layers {
		if l&dense != 0 {
			r.at(i).readMLP(i)
		}
	}
	n := countLayers(layers, routed)
	if n > 0 {
		r.readExperts(n)
	}
}

// readMLP adds that of layer i.
func (r *reader) readMLP(i int) {
	implied := 0
	if r.plainMLP {
		implied = 4 * r.m.Hidden
	}
	width := r.size(implied, "intermediate_size", "intermediate_size_mlp", "dense_intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size")
	width = r.size(width, "intermediate_size_mlp", "dense_intermediate_size")
	if r.flag(false, "use_double_wide_mlp") && i >= r.m.Layers-r.count(0, "num_kv_shared_layers") {
		width *= 2
	}
	r.m.Vectors += r.biases(width)

	mlp := &r.m.MLP
	mlp.Layers, mlp.Gated = mlp.Layers+1, !r.plainMLP
	like := slices.IndexFunc(mlp.Widths, func(w Width) bool { return w.Width == width })
	if like >= 0 {
		mlp.Widths[like].Layers++
	} else {
		mlp.Widths = append(mlp.Widths, Width{1, width})
	}
}

func (r *reader) readExperts(layers int) {
	e := Experts{Layers: layers, Count: r.expertCount(), Gated: !r.plainMLP}
	e.TopK = r.size(0, "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k", "moe_k")
	e.Width = r.size(0, "moe_intermediate_size", "intermediate_size", "ffn_hidden_size")
	e.Hidden = r.size(r.m.Hidden, "moe_latent_size", "routed_expert_hidden_size")
	if e.TopK > e.Count {
		r.failf("a token visits %d experts, but the model has %d", e.TopK, e.Count)
	}
	shared := r.count(0, "n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
	if r.modelType == "llama4_text" {
		shared = 1
	}
	e.SharedWidth = r.count(shared*e.Width, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim")

	e.Biases = r.biases(e.Width)
	vectors := int64(e.Count) * e.Biases
	e.Balanced = r.text("topk_method") == "noaux_tc"
	if r.allBias || e.Balanced || r.modelType == "nemotron_h" {
		vectors += int64(e.Count) // the router's bias
	}
	if r.count(0, "shared_expert_intermediate_size") > 0 {
		vectors += int64(r.m.Hidden) // the shared expert's gate
	}
	r.m.Vectors += int64(layers) * vectors
	r.m.Experts = e
}

// biases counts those of one feed-forward block.
func (r *reader) biases(width int) int64 {
	if !r.flag(r.allBias, "mlp_bias") {
		return 0
	}
	return int64(feedForward(r.m.Hidden, width, !r.plainMLP)[0].out + r.m.Hidden)
}

func (r *reader) readRecurrent(layers []layer) {
	s := Recurrent{Layers: countLayers(layers, recurrent), StateBytes: 2}
	if s.Layers == 0 {
		return
	}
	dtype := r.text("mamba_ssm_dtype", "mamba_ssm_cache_dtype")
	if dtype == "float32" || dtype == "" && r.modelType == "nemotron_h" { // as vLLM has it
		s.StateBytes = 4
	}
	var vectors int
	switch {
	case r.has("mamba_num_heads"):
		vectors = r.readMamba(&s)
	case r.has("linear_attn_config", "linear_num_heads"):
		vectors = r.readDeltaAttention(&s)
	default:
		vectors = r.readGatedDeltaNet(&s)
	}
	r.m.Vectors += int64(s.Layers) * int64(vectors)
	r.m.Recurrent = s
}

// readMamba reads Mamba-2 layers. Like the two below, it returns one layer's small parameters.
func (r *reader) readMamba(s *Recurrent) (vectors int) {
	s.Heads, s.HeadDim = r.size(0, "mamba_num_heads"), r.size(0, "mamba_head_dim")
	s.Groups, s.StateDim = r.size(0, "n_groups", "mamba_n_groups"), r.size(0, "ssm_state_size")
	s.Gates, s.Kernel = 1, r.size(4, "conv_kernel")
	return s.Channels(1)*(s.Kernel+1) + 3*s.Heads + s.Heads*s.HeadDim
}

func (r *reader) readGatedDeltaNet(s *Recurrent) (vectors int) {
	s.Heads, s.HeadDim = r.size(0, "linear_num_value_heads"), r.size(0, "linear_value_head_dim")
	s.Groups, s.StateDim = r.size(0, "linear_num_key_heads"), r.size(0, "linear_key_head_dim")
	s.Gates, s.Kernel = 2, r.size(4, "linear_conv_kernel_dim")
	return s.Channels(1)*s.Kernel + 2*s.Heads + s.HeadDim
}

// readDeltaAttention reads Kimi's layers, whose state vLLM keeps in 32 bits.
func (r *reader) readDeltaAttention(s *Recurrent) (vectors int) {
	c := r.object("linear_attn_config")
	s.Heads, s.HeadDim = c.size(r.count(0, "linear_num_heads"), "num_heads"), c.size(r.count(0, "linear_head_dim"), "head_dim")
	s.Groups, s.StateDim, s.StateBytes = s.Heads, s.HeadDim, 4
	s.Gates, s.Kernel = 1, c.size(r.count(4, "linear_conv_kernel_dim"), "short_conv_kernel_size")
	s.DecayRank = s.HeadDim
	if !c.flag(false, "use_full_rank_gate") {
		s.GateRank = s.HeadDim
	}
	return s.Channels(1)*s.Kernel + s.Heads*(1+s.HeadDim) + s.HeadDim
}
