package arch

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// A row of models stands for a config: its last column holds further keys as key=value, with ";" in a list.
// A row of variants is a checkpoint of that shape whose config has other keys.
var (
	//go:embed models.csv
	modelRows string
	//go:embed variants.csv
	variantRows string
)

// An Entry is a config in the catalogue.
type Entry struct {
	Name        string
	Checkpoints []string // the Hugging Face ids that have it, the usual one first
	Model       func() *Model
}

func rowsOf(table string) (rows [][]string) {
	for _, line := range strings.Split(strings.TrimSpace(table), "\n")[1:] {
		rows = append(rows, strings.Split(strings.TrimSpace(line), ","))
	}
	return rows
}

func newEntry(row []string, checkpoints, more string) Entry {
	return Entry{row[0], strings.Fields(checkpoints), sync.OnceValue(func() *Model { return build(row, more) })}
}

// Catalogue lists the built-in models. Each is built when it is first asked for.
var Catalogue = sync.OnceValue(func() (entries []Entry) {
	for _, row := range rowsOf(modelRows) {
		entries = append(entries, newEntry(row, row[1], ""))
	}
	return entries
})

// build panics on a bad row, which a test rules out.
func build(row []string, more string) *Model {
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
		set(key, row[2+i])
	}
	for pair := range strings.FieldsSeq(row[len(row)-1] + " " + more) {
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
		panic(fmt.Sprintf("catalogue model %s: %v", row[0], err))
	}
	return m
}

// A known is one name of an entry.
type known struct {
	Entry
	name
	checkpoint string
}

// knownNames has the catalogue's own names, then its checkpoints, and then their variants.
var knownNames = sync.OnceValue(func() (all []known) {
	for _, e := range Catalogue() {
		all = append(all, known{e, parseName(e.Name), cmp.Or(e.Checkpoints...)})
	}
	entries, models := slices.Clone(Catalogue()), rowsOf(modelRows)
	for _, variant := range rowsOf(variantRows) {
		row := models[slices.IndexFunc(models, func(row []string) bool { return row[0] == variant[1] })]
		entries = append(entries, newEntry(row, variant[0], variant[2]))
	}
	for _, e := range entries {
		for _, id := range e.Checkpoints {
			all = append(all, known{e, parseName(id), id})
		}
	}
	return all
})

// A name is a repository's id, taken apart.
type name struct {
	owner, format string
	words         []string // in lower case, without those of the format
	exact, loose  string   // the words joined, with and without those that only tell the tuning
}

var (
	separator   = regexp.MustCompile(`[-_ ]+|quantized\.?`)
	idleWord    = regexp.MustCompile(`^(|meta|nvidia|hf|dynamic|static|block|marlin|bnb|kv|g\d+)$`)
	tuningWord  = regexp.MustCompile(`^(instruct|chat|base|it)$`)
	formatWord  = regexp.MustCompile(`^(bf16|fp16|fp8|mxfp8|awq|gptq|int[48]|[48]bit|w8a8|w[48]a16|fp4|nvfp4|nvfp4a16|mxfp4)$`)
	sizeWord    = regexp.MustCompile(`^(a|e|\d+x)?[\d.]+[bm]$`)
	editionWord = regexp.MustCompile(`^(\d{4}|\d{6}|\d{8}|thinking|reasoning|preview|exp)$`)
	drafterWord = regexp.MustCompile(`eagle|draft|dflash|speculator|medusa|assistant`)
)

func parseName(id string) (n name) {
	parts := strings.Split(strings.Replace(strings.ToLower(id), "--", "/", 1), "/")
	if len(parts) > 1 {
		n.owner = parts[len(parts)-2]
	}
	for _, word := range separator.Split(parts[len(parts)-1], -1) {
		switch {
		case (word == "int8" || word == "8bit") && (n.format == "gptq" || n.format == "awq"), word == "8bit" && n.format == "":
			n.format = w8a16.Name
		case word == "4bit":
			n.format = cmp.Or(n.format, w4a16.Name)
		case formatWord.MatchString(word):
			n.format = cmp.Or(n.format, word) // a second one, as in NVFP4-FP8-KV, is the cache's
		case tuningWord.MatchString(word):
			n.exact += word
		case !idleWord.MatchString(word):
			n.words, n.exact, n.loose = append(n.words, word), n.exact+word, n.loose+word
		}
	}
	return n
}

// resembles reports whether n is other with more words, none of which tells of another shape.
// A name that has no size, such as phi-4, may only gain an edition: phi-4-mini is another model.
func (n name) resembles(other name) bool {
	sized := slices.ContainsFunc(other.words, sizeWord.MatchString)
	reshapes := func(word string) bool {
		return sizeWord.MatchString(word) || drafterWord.MatchString(word) || !sized && !editionWord.MatchString(word)
	}
	for first := range n.words {
		for end := first + 1; end <= len(n.words); end++ {
			if strings.Join(n.words[first:end], "") == other.loose {
				return !slices.ContainsFunc(slices.Concat(n.words[:first], n.words[end:]), reshapes)
			}
		}
	}
	return false
}

// A Match is what the catalogue knows of a name.
type Match struct {
	Name  string // of the entry
	Model *Model

	Checkpoint       string // the id to load: the name itself if it has an owner, or else the entry's usual one
	CheckpointFormat string // of that checkpoint's weights

	ShapeOnly     bool // the name only resembles the entry's, so its context limit is not known
	GuessedFormat bool // and it has no word of its weights' format
}

// Find looks up a catalogue name or a Hugging Face id. A word such as FP8 or AWQ gives the weights' format.
func Find(id string) (Match, bool) {
	n := parseName(id)
	// Each owner quantises in a way of their own.
	fits := func(k known) bool {
		return k.format == "" || k.format == "bf16" || k.format == n.format && k.owner == n.owner
	}
	for i, matches := range []func(known) bool{
		func(k known) bool { return k.exact == n.exact && k.owner == n.owner && k.format == n.format },
		func(k known) bool { return k.exact == n.exact && (k.owner == "") == (n.owner == "") },
		func(k known) bool { return k.exact == n.exact },
		func(k known) bool { return k.loose == n.loose },
		func(k known) bool { return n.resembles(k.name) },
	} {
		at := slices.IndexFunc(knownNames(), func(k known) bool { return fits(k) && matches(k) })
		if at >= 0 {
			return knownNames()[at].match(id, n, i == 4), true
		}
	}
	return Match{}, false
}

func (k known) match(id string, n name, shapeOnly bool) Match {
	m := new(*k.Model())
	found := Match{k.Name, m, k.checkpoint, m.Quantization.Name(), shapeOnly, shapeOnly && n.format == ""}
	f, err := ParseFormat(n.format)
	if err == nil && !m.Quantization.IsCalled(n.format) {
		m.Quantization = m.Quantize(f)
		if f == nvfp4 {
			m.Caveats = append(slices.Clip(m.Caveats), "by its name every layer is taken as NVFP4, but such checkpoints keep some wider; give its config.json")
		}
	}
	if shapeOnly {
		m.MaxLength = 0
	}
	if shapeOnly || n.owner != "" {
		found.Checkpoint, found.CheckpointFormat = id, m.Quantization.Name()
	}
	return found
}
