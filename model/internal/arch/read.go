package arch

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

const maxLayers = 4096

// Read reads a Hugging Face config.json. sidecar is the hf_quant_config.json beside it, or empty.
func Read(data, sidecar []byte) (*Model, error) {
	c, err := decodeConfig(data)
	if err != nil {
		return nil, err
	}
	if len(sidecar) > 0 {
		q, err := decodeConfig(sidecar)
		if err != nil {
			return nil, fmt.Errorf("hf_quant_config.json: %w", err)
		}
		c.inherit(map[string]any{"quantization_config": q.values})
	}
	return read(c)
}

// A reader builds a Model from the config of its text decoder.
type reader struct {
	config
	kind
	modelType string
	layerKeys []map[string]any // that single layers change
	m         *Model
}

func read(outer config) (*Model, error) {
	r := reader{config: textConfig(outer), m: &Model{}}
	r.modelType = r.text("model_type")
	err := r.refusal()
	if err != nil {
		return nil, err
	}
	var known bool
	r.kind, known = kindOf(r.modelType)
	r.m.Caveats.AddIf(!known, "model_type %q is not known: it is read as Llama-like (gated MLP), so check its parameter count", r.modelType)
	r.m.Hidden = r.size(0, "hidden_size", "n_embd", "n_embed", "d_model")
	r.m.Layers = r.size(len(r.singleBlocks()), "num_hidden_layers", "n_layer", "n_layers", "num_layers")
	r.m.Vocab = r.size(r.vocab, "vocab_size", "padded_vocab_size")
	r.m.MaxLength, r.m.RemoteCode = r.maxLength(), outer.has("auto_map")
	r.m.TiedHead = r.flag(r.tied, "tie_word_embeddings")
	r.m.Streams, r.m.DraftVocab = r.count(0, "hc_mult"), r.count(0, "draft_vocab_size")
	r.m.HasMTP = r.count(0, "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules") > 0 || r.modelType == "qwen3_next"
	if r.m.Layers > maxLayers {
		return nil, fmt.Errorf("%d layers is over the limit of %d", r.m.Layers, maxLayers)
	}
	layers := r.layers()
	r.readAttention(layers)
	r.readRecurrent(layers)
	r.readFeedForward(layers)
	r.countVectors()
	r.readVision(outer.object("vision_config"))
	if r.m.tooLarge() {
		r.failf("the sizes make a model of over 10^15 parameters; one of them is wrong")
	}
	r.readQuantization(layers)
	r.noteApproximations()
	return r.m, *r.err
}

// textConfig returns the decoder's keys in one flat config.
func textConfig(outer config) config {
	c := outer
	inner := outer.object("text_config", "llm_config", "language_config", "transformer_layer_config")
	if inner.values != nil {
		c = inner
		for _, key := range []string{"model_type", "quantization_config", "tie_word_embeddings", "draft_vocab_size"} {
			c.inherit(map[string]any{key: outer.values[key]})
		}
		if !outer.flag(true, "tie_word_embeddings") { // to_dict() fills in the inner class's default, which may be true
			c.values["tie_word_embeddings"] = false
		}
	}
	c.inherit(c.object("ffn_config").values)
	c.inherit(c.object("attn_config").values)
	return c
}

// refusal names the feature of a model that is not modelled.
func (r *reader) refusal() error {
	encoder := strings.Contains(r.modelType, "bert") || slices.Contains([]string{"electra", "mpnet", "t5", "new"}, r.modelType)
	for _, class := range r.list("architectures") {
		name, _ := class.(string)
		encoder = encoder || strings.HasSuffix(name, "ForMaskedLM") || strings.HasSuffix(name, "EncoderModel")
	}
	switch {
	case r.flag(false, "is_encoder_decoder"):
		return errors.New("this is an encoder-decoder model; only decoders can be modelled")
	case encoder:
		return fmt.Errorf("this is an encoder (model_type %q); only decoders can be modelled", r.modelType)
	}
	for _, feature := range []struct {
		name  string
		found bool
		keys  []string
	}{
		{"this kind of sparse attention", true, []string{"sparse_config", "blocksparse_block_size", "indexer_budget"}},
		{"an indexer without latent or compressed attention", !r.has("kv_lora_rank") && !r.compressed(), []string{"index_topk"}},
		{"this kind of sparse attention", !r.object("sparse_attention_config").has("sparse_topk_blocks"), []string{"sparse_attention_config"}},
		{"a table of n-gram embeddings", true, []string{"engram_config", "ngram_vocab_size_base"}},
		{"lightning attention", true, []string{"linear_attn_alpha_factor"}},
		{"this kind of convolution layer", true, []string{"conv_L_cache"}},
		{"this layout of recurrent layers", r.singleBlocks() == nil, []string{"attn_layer_period", "layers_block_type", "mamba_d_state", "state_size"}},
		{"this layout of recurrent layers", !r.has("layer_types") && !r.object("linear_attn_config").has("kda_layers"), []string{"linear_attn_config"}},
		// MiniMax-M1: 1 is full attention.
		{"this layout of recurrent layers", slices.ContainsFunc(r.list("attn_type_list"), func(kind any) bool { return kind != 1.0 }), []string{"attn_type_list"}},
	} {
		key, value := r.find(feature.keys...)
		if value != nil && feature.found {
			return fmt.Errorf("%s (%s) cannot be modelled", feature.name, key)
		}
	}
	return nil
}

// readVision sizes the encoder as a usual one, with a projector that merges four patches.
func (r *reader) readVision(c config) {
	c.err = new(error) // it does not enter a projection, so a bad value is only unknown
	layers, hidden := c.count(0, "num_hidden_layers", "depth", "vt_num_hidden_layers"), c.count(0, "embed_dim", "vt_hidden_size", "hidden_size")
	width := c.count(4*hidden, "intermediate_size", "vt_intermediate_size")
	if layers == 0 || layers > maxLayers {
		return
	}
	r.m.Vision = Vision{
		Parameters:  int64(layers)*int64(hidden)*int64(4*hidden+2*width) + 4*int64(hidden)*int64(4*hidden+r.m.Hidden),
		WholeTokens: map[string]int{"gemma3_text": 260, "gemma4_text": 2496, "gemma4_unified_text": 2496}[r.modelType],
	}
}

// maxLength is stretched by the scaling of positions, as vLLM has it. It does not enter a projection, so a bad value is only unknown.
func (r *reader) maxLength() int {
	length := r.number("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
	rope := r.object("rope_scaling", "rope_parameters")
	factor, original := rope.number("factor"), rope.number("original_max_position_embeddings")
	switch scaling := rope.text("rope_type", "type"); {
	case r.modelType == "gemma3_text": // whose limit has its scaling in it
		length = cmp.Or(length, 131072)
	case scaling == "yarn":
		length = max(length, cmp.Or(original, length)*factor)
	case scaling == "linear" || scaling == "dynamic":
		length *= max(1, factor)
	}
	if length >= 1 && length < 1<<31 {
		return int(length)
	}
	return 0
}

func (r *reader) noteApproximations() {
	for _, feature := range [][2]string{
		{"hidden_size_per_layer_input", "per-layer embeddings count as weights, but their time is not modelled"},
		{"attn_res_block_size", "the mixing of earlier layers' outputs into the residual is not modelled"},
		{"zero_expert_num", "zero-computation experts are modelled as real ones"},
		{"engram_layer_ids", "the tables of n-gram embeddings, which vLLM keeps in the host's memory, are left out"},
		{"cross_attention_layers", "cross-attention layers are modelled as self-attention"},
	} {
		r.m.Caveats.AddIf(r.number(feature[0]) > 0 || len(r.list(feature[0])) > 0, "%s (%s)", feature[1], feature[0])
	}
}

// countVectors counts the small parameters that belong to no one kind of layer.
func (r *reader) countVectors() {
	m := r.m
	norm := int64(m.Hidden)
	if r.layerNorm {
		norm *= 2
	}
	m.Vectors += int64(m.Layers*cmp.Or(r.norms, 2)+1) * norm
	// Before each block, hyper-connections weigh the streams for its input, its output and each other.
	m.Vectors += int64(m.Blocks()) * int64(m.Streams*(m.Streams+2)) * int64(m.Streams) * int64(m.Hidden)
	// Gemma's per-layer embeddings have a table, two projections into them and one back.
	embedded := int64(m.Layers * r.count(0, "hidden_size_per_layer_input"))
	m.Vectors += embedded * int64(r.count(m.Vocab, "vocab_size_per_layer_input")+3*m.Hidden)
	switch r.modelType {
	case "opt":
		m.Vectors += int64(r.size(2048, "max_position_embeddings")+2) * int64(m.Hidden)
	case "gpt2", "gpt_bigcode":
		m.Vectors += int64(r.size(1024, "n_positions")) * int64(m.Hidden)
	case "bloom":
		m.Vectors += norm // after the embedding
	case "phi", "phi-msft":
		m.Vectors += int64(m.Vocab) // the head's bias
	}
}
