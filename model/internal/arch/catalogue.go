package arch

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/samber/lo"
)

// A row stands for a config: its last column holds further keys as key=value, with ";" in place of a comma.
// A later row of the same name is a checkpoint of that shape whose config has other keys.
//
//go:embed models.csv
var modelRows string

// An entry is one name of a row: the catalogue's own, or a Hugging Face id.
type entry struct {
	name
	row, checkpoint string // the row's name, and what vLLM can load for this one
	model           func() *Model
}

// entries has the catalogue's own names first. A model is built when it is first asked for.
var entries = sync.OnceValue(func() []entry {
	var own, checkpoints []entry
	lines := strings.Split(strings.TrimSpace(modelRows), "\n")
	header, keysOf := strings.Split(lines[0], ","), map[string][]string{}
	for _, line := range lines[1:] {
		row := strings.Split(strings.TrimSpace(line), ",")
		keys, ids := slices.Concat(keysOf[row[0]], strings.Fields(row[len(row)-1])), strings.Fields(row[1])
		for i := 2; i < len(row)-1; i++ {
			keys = append(keys, header[i]+"="+row[i])
		}
		model := sync.OnceValue(func() *Model { return build(keys) })
		if keysOf[row[0]] == nil {
			keysOf[row[0]], own = keys, append(own, entry{parseName(row[0]), row[0], cmp.Or(ids...), model})
		}
		for _, id := range ids {
			checkpoints = append(checkpoints, entry{parseName(id), row[0], id, model})
		}
	}
	return append(own, checkpoints...)
})

// Names lists the catalogue.
func Names() []string {
	return lo.Uniq(lo.Map(entries(), func(e entry, _ int) string { return e.row }))
}

// build panics on a bad row, which a test rules out.
func build(keys []string) *Model {
	c := config{map[string]any{}, new(error)}
	for _, pair := range keys {
		key, text, _ := strings.Cut(pair, "=")
		var value any = text // unless it is JSON
		_ = json.Unmarshal([]byte(strings.ReplaceAll(text, ";", ",")), &value)
		if text != "" {
			c.values[key] = value
		}
	}
	return lo.Must(read(c))
}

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
	Origin
}

// An Origin is where a model's weights are, and how far that is known.
type Origin struct {
	Checkpoint       string // the id to load: the name itself if it has an owner, or else the entry's usual one
	CheckpointFormat string // of that checkpoint's weights

	ShapeOnly     bool // the name only resembles the entry's, so its context limit is not known
	GuessedFormat bool // and it has no word of its weights' format
}

// Find looks up a catalogue name or a Hugging Face id. A word such as FP8 or AWQ gives the weights' format.
func Find(id string) (Match, bool) {
	n := parseName(id)
	// Each owner quantises in a way of their own.
	candidates := lo.Filter(entries(), func(k entry, _ int) bool {
		return k.format == "" || k.format == "bf16" || k.format == n.format && k.owner == n.owner
	})
	for _, matches := range []func(entry) bool{
		func(k entry) bool { return k.exact == n.exact && k.owner == n.owner && k.format == n.format },
		func(k entry) bool { return k.exact == n.exact && (k.owner == "") == (n.owner == "") },
		func(k entry) bool { return k.exact == n.exact },
		func(k entry) bool { return k.loose == n.loose },
		func(k entry) bool { return n.resembles(k.name) },
	} {
		k, found := lo.Find(candidates, matches)
		if found {
			return k.match(id, n), true
		}
	}
	return Match{}, false
}

func (k entry) match(id string, n name) Match {
	m, shapeOnly := new(*k.model()), k.exact != n.exact && k.loose != n.loose
	found := Match{k.row, m, Origin{k.checkpoint, m.Quantization.Name(), shapeOnly, shapeOnly && n.format == ""}}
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
