package arch

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"

	"stepcheck/model/document"
)

const maxLayers = 4096

// recent has the models of the last configs, by the files' digests. A search reads one for each of
// its layouts, and telling which layers are quantised takes milliseconds.
var recent = struct {
	sync.Mutex
	models map[[2][sha256.Size]byte]*Model
}{models: map[[2][sha256.Size]byte]*Model{}}

// Read reads a Hugging Face config.json. sidecar is the hf_quant_config.json beside it, or empty.
func Read(data, sidecar []byte) (*Model, error) {
	const mostRecent = 64
	key := [2][sha256.Size]byte{sha256.Sum256(data), sha256.Sum256(sidecar)}
	recent.Lock()
	defer recent.Unlock()
	if recent.models[key] == nil {
		m, err := readFiles(data, sidecar)
		if err != nil {
			return nil, err
		}
		if len(recent.models) >= mostRecent {
			clear(recent.models)
		}
		recent.models[key] = m
	}
	return new(*recent.models[key]), nil
}

func readFiles(data, sidecar []byte) (*Model, error) {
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
	if !known {
		r.caveatf("model_type %q is not known: it is read as Llama-like (gated MLP), so check its parameter count", r.modelType)
	}
	r.m.Hidden = r.size(0, "hidden_size", "n_embd", "n_embed", "d_model")
	r.m.Layers = r.size(len(r.singleBlocks()), "num_hidden_layers", "n_layer", "n_layers", "num_layers")
	r.m.Vocab = r.size(r.vocab, "vocab_size", "padded_vocab_size")
	r.m.MaxLength = r.maxLength()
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
	if *r.err != nil {
		return nil, *r.err
	}
	return r.m, nil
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
	_, value := r.find("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
	length, _ := value.(float64)
	rope := r.object("rope_scaling", "rope_parameters")
	factor, _ := rope.values["factor"].(float64)
	original, _ := rope.values["original_max_position_embeddings"].(float64)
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

func (r *reader) caveatf(format string, args ...any) {
	r.m.Caveats = append(r.m.Caveats, fmt.Sprintf(format, args...))
}

func (r *reader) noteApproximations() {
	for _, feature := range [][2]string{
		{"hidden_size_per_layer_input", "per-layer embeddings count as weights, but their time is not modelled"},
		{"attn_res_block_size", "the mixing of earlier layers' outputs into the residual is not modelled"},
		{"zero_expert_num", "zero-computation experts are modelled as real ones"},
	} {
		if r.count(0, feature[0]) > 0 {
			r.caveatf("%s (%s)", feature[1], feature[0])
		}
	}
	if len(r.list("engram_layer_ids")) > 0 {
		r.caveatf("the tables of n-gram embeddings, which vLLM keeps in the host's memory, are left out (engram_layer_ids)")
	}
	if len(r.list("cross_attention_layers")) > 0 {
		r.caveatf("cross-attention layers are modelled as self-attention (cross_attention_layers)")
	}
}

// countVectors counts the small parameters that belong to no one kind of layer.
func (r *reader) countVectors() {
	m := r.m
	norm, perLayer := int64(m.Hidden), 2
	if r.layerNorm {
		norm *= 2
	}
	if r.norms > 0 {
		perLayer = r.norms
	}
	m.Vectors += int64(m.Layers*perLayer+1) * norm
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

// A kind holds what a model_type implies and its config does not state.
type kind struct {
	plainMLP  bool // two matrices; the activation's name does not tell
	tied      bool // unless tie_word_embeddings says otherwise
	layerNorm bool // norms have a bias
	norms     int  // in a layer, if not two
	qkvBias   bool
	allBias   bool // on every projection of the layers
	qkNorm    bool
	gatedAttn bool
	globalNth int // every nth layer sees the whole context, and the rest a window
	vocab     int // the class's default
	headDim   int // the class's default
}

func kindOf(modelType string) (k kind, known bool) {
	switch modelType {
	case "llama", "mistral", "ministral", "ministral3", "mixtral", "phi3", "granite", "granitemoe", "internlm2", "internlm3",
		"deepseek", "deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "mimo_v2_flash", "chatglm", "dbrx",
		"glm", "glm4_moe", "baichuan", "exaone", "smollm3", "olmo", "olmo2", "olmoe", "seed_oss", "minimax_m2",
		"deepseek_v4", "deepseek_v41", "deepseek_v41_text", "deepseek_ref", "glm_moe_dsa", "kimi_linear", "nemotron-nas", "deci",
		"glm4_moe_lite", "glm4v_moe_text", "glm5_next_text", "mistral4", "olmo3", "phimoe", "ernie4_5_moe":
		return kind{}, true
	case "qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text", "mimo":
		return kind{qkvBias: true}, true
	case "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text":
		return kind{qkNorm: true, headDim: 128}, true
	case "minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text", "minimax_m3_text", "step3p5", "step3p7", "exaone4", "exaone_moe":
		return kind{qkNorm: true}, true
	case "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text":
		return kind{qkNorm: true, gatedAttn: true}, true
	case "llama4_text":
		return kind{globalNth: 4}, true
	case "gpt_oss":
		return kind{allBias: true, globalNth: 2}, true
	case "gemma":
		return kind{tied: true, headDim: 256}, true
	case "gemma2":
		return kind{tied: true, norms: 4, globalNth: 2, headDim: 256}, true
	case "gemma3_text", "gemma4_text", "gemma4_unified_text":
		return kind{tied: true, norms: 4, qkNorm: true, globalNth: 6, vocab: 262208, headDim: 256}, true
	case "cohere":
		return kind{tied: true, norms: 1}, true
	case "cohere2":
		return kind{tied: true, norms: 1, globalNth: 4}, true
	case "glm4":
		return kind{norms: 4}, true
	case "opt", "bloom", "gpt2", "gpt_bigcode", "starcoder2":
		return kind{plainMLP: true, tied: true, layerNorm: true, allBias: true}, true
	case "gpt_neox":
		return kind{plainMLP: true, layerNorm: true, allBias: true}, true
	case "phi", "phi-msft":
		return kind{plainMLP: true, layerNorm: true, allBias: true, norms: 1}, true
	case "apertus":
		return kind{plainMLP: true, qkNorm: true}, true
	case "nemotron":
		return kind{plainMLP: true, layerNorm: true}, true
	case "nemotron_h":
		return kind{plainMLP: true, norms: 1}, true
	}
	return kind{}, false
}

// maxDimension is far above any real size.
const maxDimension = 1 << 22

// A config is a decoded config.json. Its getters take a key's spellings, read null as
// absent, and keep the first fault in err, so that readers need not check each call.
type config struct {
	values map[string]any
	err    *error
}

func decodeConfig(data []byte) (config, error) {
	data = document.ValidJSON(data)
	c := config{err: new(error)}
	err := json.Unmarshal(data, &c.values)
	var syntax *json.SyntaxError
	switch {
	case errors.As(err, &syntax):
		line := 1 + strings.Count(string(data[:syntax.Offset]), "\n")
		return c, fmt.Errorf("line %d: not valid JSON: %w", line, err)
	case err != nil || c.values == nil:
		return c, errors.New("not a model's config.json: expected a JSON object")
	}
	return c, nil
}

func (c config) failf(format string, args ...any) {
	if *c.err == nil {
		*c.err = fmt.Errorf(format, args...)
	}
}

func (c config) find(keys ...string) (key string, value any) {
	for _, key := range keys {
		value := c.values[key]
		if value != nil {
			return key, value
		}
	}
	return keys[0], nil
}

func (c config) has(keys ...string) bool {
	_, value := c.find(keys...)
	return value != nil
}

// count returns a whole number that may be zero, or fallback if there is none.
func (c config) count(fallback int, keys ...string) int {
	key, value := c.find(keys...)
	switch n := value.(type) {
	case nil:
		return fallback
	case []any:
		c.failf("%s is a list: per-layer shapes cannot be modelled", key)
		return fallback
	case float64:
		if n >= 0 && n <= maxDimension && n == math.Trunc(n) {
			return int(n)
		}
	}
	c.failf("%s is %#v; expected a whole number from 0 to %d", key, value, maxDimension)
	return fallback
}

// size returns a positive whole number, or fallback if there is none. With a fallback of 0
// the key is required. After a fault it returns 1, which is safe to divide by.
func (c config) size(fallback int, keys ...string) int {
	n := c.count(fallback, keys...)
	key, value := c.find(keys...)
	if n == 0 && value == nil {
		c.failf("the config has no %s", key)
	} else if n == 0 {
		c.failf("%s is 0; expected a positive number", key)
	}
	return max(n, 1)
}

func (c config) flag(fallback bool, keys ...string) bool {
	key, value := c.find(keys...)
	b, ok := value.(bool)
	if !ok && value != nil {
		c.failf("%s is %#v; expected true or false", key, value)
	}
	return b || !ok && fallback
}

func (c config) text(keys ...string) string {
	_, value := c.find(keys...)
	s, _ := value.(string)
	return s
}

func (c config) list(keys ...string) []any {
	_, value := c.find(keys...)
	items, _ := value.([]any)
	return items
}

// object returns a nested config, which is empty if there is none.
func (c config) object(keys ...string) config {
	_, value := c.find(keys...)
	values, _ := value.(map[string]any)
	return config{values, c.err}
}

// inherit adds the keys of other that c lacks.
func (c config) inherit(other map[string]any) {
	for key, value := range other {
		if c.values[key] == nil {
			c.values[key] = value
		}
	}
}
