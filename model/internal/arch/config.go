package arch

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
)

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

// kinds has, for some model types between spaces, what they imply.
var kinds = map[string]kind{
	`llama mistral ministral ministral3 mixtral phi3 granite granitemoe internlm2 internlm3 deepseek deepseek_v2 deepseek_v3
	deepseek_v32 kimi_k2 mimo_v2_flash chatglm dbrx glm glm4_moe baichuan exaone smollm3 olmo olmo2 olmoe seed_oss minimax_m2
	deepseek_v4 deepseek_v41 deepseek_v41_text deepseek_ref glm_moe_dsa kimi_linear nemotron-nas deci glm4_moe_lite glm4v_moe_text
	glm5_next_text mistral4 olmo3 phimoe ernie4_5_moe`: {},
	"qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen2_vl_text qwen2_5_vl_text mimo":                         {qkvBias: true},
	"minimax_m3 minimax_m3_vl minimax_m3_vl_text minimax_m3_text step3p5 step3p7 exaone4 exaone_moe": {qkNorm: true},

	"qwen3 qwen3_moe qwen3_vl_text qwen3_vl_moe_text": {qkNorm: true, headDim: 128},
	"qwen3_next qwen3_5_text qwen3_5_moe_text":        {qkNorm: true, gatedAttn: true},
	"gemma3_text gemma4_text gemma4_unified_text":     {tied: true, norms: 4, qkNorm: true, globalNth: 6, vocab: 262208, headDim: 256},
	"opt bloom gpt2 gpt_bigcode starcoder2":           {plainMLP: true, tied: true, layerNorm: true, allBias: true},

	"llama4_text":  {globalNth: 4},
	"gpt_oss":      {allBias: true, globalNth: 2},
	"gemma":        {tied: true, headDim: 256},
	"gemma2":       {tied: true, norms: 4, globalNth: 2, headDim: 256},
	"cohere":       {tied: true, norms: 1},
	"cohere2":      {tied: true, norms: 1, globalNth: 4},
	"glm4":         {norms: 4},
	"gpt_neox":     {plainMLP: true, layerNorm: true, allBias: true},
	"phi phi-msft": {plainMLP: true, layerNorm: true, allBias: true, norms: 1},
	"apertus":      {plainMLP: true, qkNorm: true},
	"nemotron":     {plainMLP: true, layerNorm: true},
	"nemotron_h":   {plainMLP: true, norms: 1},
}

func kindOf(modelType string) (_ kind, known bool) {
	types, known := lo.FindKeyBy(kinds, func(types string, _ kind) bool { return slices.Contains(strings.Fields(types), modelType) })
	return kinds[types], known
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
	syntax, invalid := errors.AsType[*json.SyntaxError](err)
	switch {
	case invalid:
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
		if c.values[key] != nil {
			return key, c.values[key]
		}
	}
	return keys[0], nil
}

// as returns the first value of the keys if it is a T, and else the zero T.
func as[T any](c config, keys ...string) T {
	_, value := c.find(keys...)
	typed, _ := value.(T)
	return typed
}

func (c config) has(keys ...string) bool       { return as[any](c, keys...) != nil }
func (c config) text(keys ...string) string    { return as[string](c, keys...) }
func (c config) number(keys ...string) float64 { return as[float64](c, keys...) }
func (c config) list(keys ...string) []any     { return as[[]any](c, keys...) }

// lists reports whether a key is a list that has the number n.
func (c config) lists(key string, n int) bool { return slices.Contains(c.list(key), any(float64(n))) }

// object returns a nested config, which is empty if there is none.
func (c config) object(keys ...string) config { return config{as[map[string]any](c, keys...), c.err} }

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

// inherit adds the keys of other that c lacks.
func (c config) inherit(other map[string]any) {
	for key, value := range other {
		if c.values[key] == nil {
			c.values[key] = value
		}
	}
}
