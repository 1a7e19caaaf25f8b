package arch

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// A row of the table stands for a config: its last column holds further keys as key=value, with ";" in a list.
//
//go:embed models.csv
var table string

// An Entry is a model in the catalogue.
type Entry struct {
	Name    string
	Aliases []string // other models of the same shape
	Model   func() *Model
}

// Catalogue lists the built-in models. Each is built when it is first asked for.
var Catalogue = sync.OnceValue(func() (entries []Entry) {
	for _, line := range strings.Split(strings.TrimSpace(table), "\n")[1:] {
		cells := strings.Split(strings.TrimSpace(line), ",")
		entries = append(entries, Entry{cells[0], strings.Fields(cells[1]), sync.OnceValue(func() *Model { return build(cells[0], cells[2:]) })})
	}
	return entries
})

// build panics on a bad row, which a test rules out.
func build(name string, cells []string) *Model {
	c := config{map[string]any{}, new(error)}
	set := func(key, text string) {
		var value any
		if json.Unmarshal([]byte(text), &value) != nil && text != "" {
			value = text
		}
		c.values[key] = value
	}
	for i, key := range []string{
		"model_type", "num_hidden_layers", "hidden_size", "num_attention_heads",
		"num_key_value_heads", "head_dim", "intermediate_size", "vocab_size", "max_position_embeddings",
	} {
		set(key, cells[i])
	}
	for pair := range strings.FieldsSeq(cells[len(cells)-1]) {
		key, text, _ := strings.Cut(pair, "=")
		set(key, strings.ReplaceAll(text, ";", ","))
	}
	method := c.text("quant_method")
	if method != "" {
		c.values["quantization_config"] = map[string]any{"quant_method": method, "weight_block_size": 128} // as FP8 models are published
	}
	weights := c.object("expert_weights")
	if weights.values != nil {
		group := map[string]any{"weights": weights.values, "targets": []any{"experts"}}
		c.values["quantization_config"] = map[string]any{"quant_method": "compressed-tensors", "config_groups": map[string]any{"experts": group}}
	}
	m, err := read(c)
	if err != nil {
		panic(fmt.Sprintf("catalogue model %s: %v", name, err))
	}
	return m
}

var (
	// Words of a repository's name that do not change the shapes.
	tuningWord = regexp.MustCompile(`^(meta|instruct|chat|base|it|hf|thinking|2507|dynamic)$`)
	formatWord = regexp.MustCompile(`^(bf16|fp8|awq|gptq|int4|int8|w8a8|w8a16|w4a16|fp4|nvfp4|mxfp4)$`)
	separator  = regexp.MustCompile(`[-_ ]+`)
)

// Find looks up a catalogue name or a Hugging Face id. If the id's last words name
// a weight format, as in Qwen3-32B-FP8, it returns the model in that format.
func Find(id string) (name string, m *Model, ok bool) {
	key, format := searchKey(id)
	for _, e := range Catalogue() {
		if !slices.ContainsFunc(append([]string{e.Name}, e.Aliases...), func(name string) bool {
			k, _ := searchKey(name)
			return k == key
		}) {
			continue
		}
		m := new(*e.Model())
		f, err := ParseFormat(format)
		if err == nil && !m.Quantization.IsCalled(format) {
			m.Quantization = m.Quantize(f)
			if f == nvfp4 {
				m.Caveats = append(slices.Clip(m.Caveats), "by its name every layer is taken as NVFP4, but such checkpoints keep some wider; give its config.json")
			}
		}
		return e.Name, m, true
	}
	return "", nil, false
}

func searchKey(id string) (key, format string) {
	id = strings.ToLower(id[strings.LastIndexByte(id, '/')+1:])
	for _, word := range separator.Split(id, -1) {
		switch {
		case word == "int8" && format == "gptq":
			format = w8a16.Name
		case formatWord.MatchString(word):
			format = word
		case !tuningWord.MatchString(word):
			key += word
		}
	}
	return key, format
}
