package arch

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"
)

// A layer is the set of blocks that one layer has.
type layer uint8

const (
	global layer = 1 << iota // attention over the whole context
	local                    // attention over a window or a chunk
	recurrent
	dense  // an MLP
	routed // experts
)

func countLayers(layers []layer, block layer) int {
	return lo.CountBy(layers, func(l layer) bool { return l&block != 0 })
}

func (r *reader) layers() []layer {
	r.readLayerKeys()
	layers, blocks := make([]layer, r.m.Layers), r.singleBlocks()
	if blocks != nil && len(blocks) != len(layers) {
		r.failf("the list of layer types has %d layers, but the model %d", len(blocks), len(layers))
		return layers
	}
	for i := range layers {
		switch {
		case r.has("block_configs"):
			layers[i] = r.searchedLayer(i)
		case blocks != nil:
			layers[i] = r.block(blocks[i], global|recurrent|dense|routed)
		default:
			layers[i] = r.at(i).mixerOf(i) | r.feedForwardOf(i)
		}
	}
	return layers
}

// singleBlocks lists the layers' types in a model whose every layer is one block, and is nil for any other.
func (r *reader) singleBlocks() []any {
	pattern := r.text("hybrid_override_pattern")
	if pattern != "" {
		return lo.ToAnySlice(strings.Split(pattern, ""))
	}
	if r.has("mamba_num_heads") {
		return r.list("layers_block_type", "layer_types")
	}
	return nil
}

// layerTypes has what configs call each kind of block.
var layerTypes = map[string]layer{
	"*": global, "attention": global, "full_attention": global, "indexed_attention": global, "deepseek_sparse_attention": global, "minimax_m3_sparse": global,
	"sliding_attention": local, "chunked_attention": local, "compressed_sparse_attention": local, "heavily_compressed_attention": local,
	"M": recurrent, "mamba": recurrent, "linear_attention": recurrent,
	"-": dense, "mlp": dense, "dense": dense,
	"E": routed, "moe": routed, "sparse": routed, "hash_moe": routed,
}

// block reads a layer's type, which must be one of some blocks.
func (r *reader) block(name any, among layer) layer {
	l := layerTypes[fmt.Sprint(name)] & among
	if l == 0 {
		r.failf("the layer type %q cannot be modelled", name)
	}
	return l
}

func (r *reader) mixerOf(i int) layer {
	name, nth := r.entry("layer_types", i), r.count(0, "full_attention_interval")
	switch {
	case name != nil:
		return r.block(name, global|local|recurrent)
	case r.object("linear_attn_config").lists("kda_layers", i+1), nth > 0 && (i+1)%nth != 0:
		return recurrent
	case r.isLocal(i):
		return local
	}
	return global
}

func (r *reader) isLocal(i int) bool {
	window, _ := r.window()
	if window == 0 {
		return false
	}
	mark := r.entry("hybrid_layer_pattern", i)
	if mark != nil {
		return mark == 1.0
	}
	nth := r.count(r.globalNth, "sliding_window_pattern", "_sliding_window_pattern")
	if nth > 0 {
		return (i+1)%nth != 0
	}
	return i >= r.count(0, "max_window_layers")
}

// window returns the span of local layers, or 0 if the model has none.
func (r *reader) window() (span int, chunked bool) {
	// Qwen's configs state a window that they do not use, unless they turn it on.
	if r.has("sliding_window") && r.flag(!r.has("max_window_layers"), "use_sliding_window") {
		return r.count(0, "sliding_window"), false
	}
	span = r.count(0, "attention_chunk_size")
	return span, span > 0
}

func (r *reader) expertCount() int {
	return r.count(0, "num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
}

func (r *reader) feedForwardOf(i int) layer {
	switch name := r.entry("mlp_layer_types", i); {
	case r.expertCount() <= 1:
	case name != nil:
		return r.block(name, dense|routed)
	case r.flag(false, "enable_moe_block"):
		return dense | routed
	case r.hasExperts(i):
		return routed
	}
	return dense
}

func (r *reader) hasExperts(i int) bool {
	switch listed, mark := r.text("moe_layers_enum"), r.entry("moe_layer_freq", i); {
	case listed != "":
		return slices.Contains(strings.Split(strings.ReplaceAll(listed, " ", ""), ","), strconv.Itoa(i))
	case i < r.count(0, "first_k_dense_replace", "moe_layer_start_index"), r.lists("mlp_only_layers", i):
		return false
	case mark != nil:
		return mark == 1.0
	}
	return (i+1)%r.size(1, "decoder_sparse_step", "interleave_moe_layer_step") == 0 && i%r.size(1, "moe_layer_freq") == 0
}

// with returns a reader for which some keys have other values.
func (r *reader) with(keys map[string]any) *reader {
	if len(keys) == 0 {
		return r
	}
	changed := *r
	changed.values = lo.Assign(r.values, keys)
	return &changed
}

// at returns a reader for one layer, whose own keys beat the model's.
func (r *reader) at(i int) *reader { return r.with(r.layerKeys[i]) }

// entry returns layer i's item of a per-layer list, or nil if there is no such list.
func (r *reader) entry(key string, i int) any {
	items := r.list(key)
	if len(items) > 0 && len(items) < r.m.Layers {
		r.failf("%s has %d layers, but the model %d", key, len(items), r.m.Layers)
		return nil
	}
	return lo.NthOrEmpty(items, i)
}

// layerShapes lists the keys whose values may differ by layer.
var layerShapes = []string{"head_dim", "v_head_dim", "num_attention_heads", "num_key_value_heads", "sliding_window", "intermediate_size"}

// readLayerKeys reads what single layers change: a shape that is a list, and transformers' per_layer_config.
func (r *reader) readLayerKeys() {
	r.layerKeys = make([]map[string]any, r.m.Layers)
	for i := range r.layerKeys {
		r.layerKeys[i] = lo.FilterSliceToMap(layerShapes, func(key string) (string, any, bool) {
			value := cmp.Or(r.entry(key, i), r.entry(key+"_per_layer", i))
			return key, value, value != nil
		})
	}
	layers := r.object("per_layer_config")
	for number := range layers.values {
		i, err := strconv.Atoi(number)
		if err != nil || i < 0 || i >= r.m.Layers {
			r.failf("per_layer_config has the key %q; expected a layer's number", number)
			continue
		}
		for key, value := range layers.object(number).values {
			if !slices.Contains(layerShapes, key) {
				r.failf("a layer's own %s (per_layer_config) cannot be modelled", key)
			}
			r.layerKeys[i][key] = value
		}
	}
}

// searchedLayer reads an entry of block_configs, in which an architecture search has shrunk or removed each block.
func (r *reader) searchedLayer(i int) (l layer) {
	values, _ := r.entry("block_configs", i).(map[string]any)
	blocks := config{values, r.err}
	attention, mlp := blocks.object("attention"), blocks.object("ffn")
	if attention.values == nil || mlp.values == nil || attention.has("mamba") || mlp.has("moe") {
		r.failf("these per-layer shapes (block_configs) cannot be modelled: only a layer of an attention and an ffn can")
	}
	keys := map[string]any{}
	if r.keeps(attention) {
		l = global
		keys["num_key_value_heads"] = float64(r.size(0, "num_attention_heads") / attention.size(0, "n_heads_in_group"))
		if attention.has("window_length") {
			l = local
			keys["sliding_window"] = attention.values["window_length"]
		}
	}
	if r.keeps(mlp) {
		l |= dense
		width := 256 * share(int(2*mlp.number("ffn_mult")*float64(r.m.Hidden)/3), 256)
		keys["intermediate_size"] = float64(mlp.size(width, "intermediate_size"))
	}
	r.layerKeys[i] = keys
	return l
}

// keeps reports whether a searched block is still there, and counts what stands in its place if not.
func (r *reader) keeps(block config) bool {
	switch {
	case block.flag(false, "no_op"):
		r.m.Vectors -= int64(r.m.Hidden) // its norm
	case block.flag(false, "replace_with_linear"):
		r.m.Linears = append(r.m.Linears, Linear{1, r.m.Hidden, r.m.Hidden})
	default:
		return true
	}
	return false
}
