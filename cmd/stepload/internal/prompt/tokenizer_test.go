package prompt

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"stepcheck/testdata/need"
)

// fragments are what the varied texts are made of.
var fragments = [][]string{
	strings.Fields("the quick Brown fox's DON'T we'll I'm they'VE unbelievable naïve Straße İstanbul camelCaseName HTTPServer a I"),
	{"func f(x []int) int {\n\treturn x[0] + 1\n}\n", "    if a >= b and c:\n        pass\n", "SELECT * FROM t;", `{"k": [1, 2.5e-3]}`, "https://example.com/a?b=c&d", "// ====", "x&=~0xFF;", "$HOME/`ls`"},
	{"你好，世界。", "今日は良い天気ですね", "カタカナ", "안녕하세요", "𠮷野家", "１２３", "ｆｕｌｌ", "龘"},
	{"Привет", "مرحبا", "नमस्ते", "สวัสดี", "Ελλάδα", "שלום", "e\u0301", "\u1100\u1161", "ﬁ", "½", "Ⅷ", "٣٤٥"},
	{"😀", "👩‍👩‍👧‍👦", "🇯🇵", "👍🏽", "❤️", "🦜🦜🦜"},
	{" ", " ", "  ", "   ", strings.Repeat(" ", 37), "\t", "\n", "\n\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\u2028", "\u0085", "\u200b", "\ufeff"},
	{"<|endoftext|>", "<s>", "</s>", "<unk>", "<mask>", " <mask> ", "<|im_start|>", "<|im_end|>", "<|im_", "<0x41>", "▁", "▁▁x", "Ġ", "[X]", "[X][Y]", "plum"},
	{"0", "7", "42", "1234567890", "3.14159", "1,000,000", "...", "!!!", "--", "'", "\"", "aaaaaaaaaaaaaaaaa", "\x00", "\x04", "\x1c", "\x7f", "\ufffd"},
}

// variedTexts returns each fragment alone, and then seeded mixtures, n texts in all.
func variedTexts(n int) []string {
	random := rand.New(rand.NewPCG(1, 2))
	texts := append(slices.Concat(fragments...), "")
	for len(texts) < n {
		var text strings.Builder
		for range 1 + random.IntN(30) {
			kind := fragments[random.IntN(len(fragments))]
			text.WriteString(kind[random.IntN(len(kind))])
			if random.IntN(2) == 0 {
				text.WriteByte(' ')
			}
		}
		texts = append(texts, text.String())
	}
	return texts
}

func splitOn(regex, behavior string, invert bool) string {
	quoted, _ := json.Marshal(regex)
	return fmt.Sprintf(`{"type":"Split","pattern":{"Regex":%s},"behavior":%q,"invert":%t}`, quoted, behavior, invert)
}

func thenBytes(splits ...string) string {
	return `"pre_tokenizer":{"type":"Sequence","pretokenizers":[` + strings.Join(splits, ",") +
		`,{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true,"use_regex":false}]}`
}

func metaspace(scheme string, split bool) string {
	return fmt.Sprintf(`{"type":"Metaspace","replacement":"▁","prepend_scheme":%q,"split":%t}`, scheme, split)
}

func added(id int, content, flag string) string {
	token := map[string]any{"id": id, "content": content, "special": false, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}
	token[flag] = true
	text, _ := json.Marshal(token)
	return string(text)
}

// pipelines are the four real tokenizers as they are, and then their vocabularies under the
// stages of models whose own files cannot be had without a licence or a login.
var pipelines = []struct{ name, vocabulary, change string }{
	{"GPT-2", "gpt2", ""},
	{"RoBERTa", "roberta-base", ""},
	{"SmolLM2", "SmolLM2-135M-Instruct", ""},
	{"Mistral 7B", "mistral-7b", ""},
	{"like Llama 3", "gpt2", `"model":{"ignore_merges":true},` + thenBytes(splitOn(
		`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`, "Isolated", false))},
	{"like Qwen", "gpt2", `"normalizer":{"type":"NFC"},` + thenBytes(splitOn(
		`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`, "Isolated", false))},
	{"like gpt-oss", "gpt2", thenBytes(splitOn(
		`[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|`+
			`[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|`+
			`\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+`, "Removed", true))},
	{"like DeepSeek", "gpt2", thenBytes(splitOn(`\p{N}{1,3}`, "Isolated", false), splitOn(`[一-龥぀-ゟ゠-ヿ]+`, "Isolated", false), splitOn(
		"[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|"+`[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`, "Isolated", false))},
	{"like Gemma", "mistral-7b", `"normalizer":{"type":"Replace","pattern":{"String":" "},"content":"▁"},
		"pre_tokenizer":{"type":"Split","pattern":{"String":" "},"behavior":"MergedWithPrevious","invert":false}`},
	{"like Mistral v0.3", "mistral-7b", `"normalizer":null,"pre_tokenizer":` + metaspace("first", false)},
	{"Metaspace and no byte fallback", "mistral-7b", `"model":{"byte_fallback":false},"normalizer":{"type":"NFKC"},
		"pre_tokenizer":` + metaspace("always", true) + `,"decoder":` + metaspace("always", true)},
	{"the other splits", "gpt2", `"normalizer":{"type":"Replace","pattern":{"Regex":" {2,}"},"content":" "},` + thenBytes(`{"type":"Punctuation","behavior":"Contiguous"}`, `{"type":"Digits","individual_digits":false}`,
		splitOn(`\s`, "MergedWithNext", false), splitOn(`[aeiou]`, "MergedWithPrevious", false), splitOn(`x$`, "Removed", false))},
	{"flags of added tokens", "gpt2", `"pre_tokenizer":{"type":"ByteLevel","add_prefix_space":true,"trim_offsets":true},"added_tokens":[` +
		added(50257, "[X]", "rstrip") + "," + added(50258, "[X][Y]", "lstrip") + "," + added(50259, "plum", "single_word") + "]"},
}

// changed writes a copy of a tokenizer.json with some keys, and keys of its model, replaced.
func changed(t *testing.T, path, change string) string {
	t.Helper()
	if change == "" {
		return path
	}
	var file, model, changes map[string]json.RawMessage
	data, err := os.ReadFile(path)
	check(t, err)
	check(t, json.Unmarshal(data, &file))
	check(t, json.Unmarshal([]byte("{"+change+"}"), &changes))
	if changes["model"] != nil {
		check(t, json.Unmarshal(file["model"], &model))
		check(t, json.Unmarshal(changes["model"], &model))
		changes["model"], _ = json.Marshal(model)
	}
	maps.Copy(file, changes)
	data, _ = json.Marshal(file)
	path = filepath.Join(t.TempDir(), "tokenizer.json")
	check(t, os.WriteFile(path, data, 0o600))
	return path
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestSameIDsAsTheTokenizersPackage(t *testing.T) {
	python := need.Python(t, "tokenizers")
	texts := variedTexts(1200)
	input, _ := json.Marshal(texts)
	for _, p := range pipelines {
		t.Run(p.name, func(t *testing.T) {
			path := changed(t, need.Tool(t, "tokenizers/"+p.vocabulary+".json"), p.change)
			saved := filepath.Join(t.TempDir(), "saved.json")
			command := exec.CommandContext(t.Context(), python, "testdata/reference.py", path, saved)
			command.Stdin, command.Stderr = bytes.NewReader(input), t.Output()
			output, err := command.Output()
			check(t, err)
			var want [][]int32
			check(t, json.Unmarshal(output, &want))
			compare(t, path, texts, want)
			compare(t, saved, texts, want)
		})
	}
}

func compare(t *testing.T, path string, texts []string, want [][]int32) {
	t.Helper()
	tokenizer, err := LoadTokenizer(t.Context(), path)
	check(t, err)
	for i, text := range texts {
		got, err := tokenizer.EncodePrompt(text)
		check(t, err)
		if !slices.Equal(got, want[i]) {
			t.Fatalf("%s: %q\n got %v\nwant %v", filepath.Base(path), text, got, want[i])
		}
	}
}

// BenchmarkLinearTime reports the time per byte of a 1 MiB text over that of the same bytes
// as 64 texts of 16 KiB. Linear time gives 1, and quadratic time 64.
func BenchmarkLinearTime(b *testing.B) {
	const parts, size = 64, 16 << 10
	shapes := [][2]string{{"varied", strings.Join(variedTexts(200), " ")}, {"spaces", " "}, {"one letter", "a"}, {"CJK", "世界"}}
	for _, vocabulary := range []string{"gpt2", "mistral-7b"} {
		tokenizer, err := LoadTokenizer(b.Context(), need.Tool(b, "tokenizers/"+vocabulary+".json"))
		check(b, err)
		for _, shape := range shapes {
			short := strings.ToValidUTF8(strings.Repeat(shape[1], size/len(shape[1])+1)[:size], "")
			long := strings.Repeat(short, parts)
			b.Run(vocabulary+"/"+shape[0], func(b *testing.B) {
				var whole, split time.Duration
				for b.Loop() {
					whole += timeEncode(b, tokenizer, long)
					for range parts {
						split += timeEncode(b, tokenizer, short)
					}
				}
				b.ReportMetric(float64(whole)/float64(split), "long/short")
				b.ReportMetric(float64(b.N*len(long))/1e6/whole.Seconds(), "MB/s")
			})
		}
	}
}

func timeEncode(b *testing.B, tokenizer *Tokenizer, text string) time.Duration {
	start := time.Now()
	_, err := tokenizer.Encode(text)
	check(b, err)
	return time.Since(start)
}
