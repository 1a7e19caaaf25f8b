package prompt_test

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/projector/load"
)

// wordCounter takes each word for a token.
type wordCounter struct{}

func (wordCounter) Added() int { return 1 }

func (wordCounter) Count(_ context.Context, text string) (int, error) {
	return len(strings.Fields(text)), nil
}

func save(t testing.TB, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func setup(t testing.TB) prompt.Setup {
	return prompt.Setup{Counter: wordCounter{}, Added: 1, Warn: t.Errorf}
}

func read(t testing.TB, o prompt.Options, s prompt.Setup) []load.Prompt {
	t.Helper()
	prompts, err := o.Read(t.Context(), s)
	if err != nil {
		t.Fatal(err)
	}
	return prompts
}

func texts(prompts []load.Prompt) (all []string) {
	for _, p := range prompts {
		all = append(all, p.Text)
	}
	return all
}

func zipped(text string) string {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	fmt.Fprint(w, text)
	_ = w.Close()
	return out.String()
}

func TestEveryFormGivesTheSamePrompts(t *testing.T) {
	want := []string{`[INST] Say "hi", {please}`, "Où est 東京?", "third"}
	lines := strings.Join(want, "\n")
	const first, rest = `"[INST] Say \"hi\", {please}"`, `"O\u00f9 est 東京?"`
	forms := map[string]string{
		"lines.txt":     lines + "\n",
		"no-extension":  lines,
		"spaced.txt":    "\n\n" + strings.Join(want, " \t\n\n\ufeff") + "\n",
		"strings.jsonl": first + "\n" + rest + "\n\n\"third\"\n",
		"strings.txt":   first + "\n" + rest + "\n\"third\"",
		"objects.txt":   `{"id": 1, "prompt": ` + first + "}\n{\"Prompt\": " + rest + "}\n{\"text\": \"third\", \"meta\": {\"a\": [\"}\"]}}\n",
		"list":          "[\n  " + first + ",\n  " + rest + ",\n  \"third\"\n]\n",
		"pretty.json":   "[{\n \"prompt\": " + first + "\n}, {\n \"prompt\": " + rest + "}, {\"prompt\":\"third\"}]",
		"sheet.csv":     "id,Prompt\n1,\"[INST] Say \"\"hi\"\", {please}\"\n2,Où est 東京?\n,\n3,third\n",
	}
	utf16 := func(text string) string {
		out, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		return out
	}
	crlf, cr := strings.NewReplacer("\n", "\r\n").Replace, strings.NewReplacer("\n", "\r").Replace
	for name, text := range forms {
		for how, saved := range map[string]string{
			"as it is": text, "CRLF": crlf(text), "CR": cr(text), "BOM": "\ufeff" + text, "UTF-16": utf16(crlf(text)), "gzip": zipped(text),
		} {
			if got := texts(read(t, prompt.Options{Prompts: save(t, name, saved)}, setup(t))); !slices.Equal(got, want) {
				t.Errorf("%s, %s: got %q", name, how, got)
			}
		}
	}
}

func TestAnyTextSurvivesJSON(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(r *rapid.T) {
		want := rapid.SliceOfN(rapid.StringMatching(`[a\\"{}\[\],\n\r é😀]{0,9}x`), 1, 9).Draw(r, "texts")
		var items []any
		for _, text := range want {
			items = append(items, rapid.SampledFrom([]any{text, map[string]any{"prompt": text, "other": []any{text}}}).Draw(r, "item"))
		}
		data, _ := json.MarshalIndent(items, "", " ")
		path := filepath.Join(dir, "prompts.json")
		if err := os.WriteFile(path, data, 0o600); err != nil {
			r.Fatal(err)
		}
		if got, err := (prompt.Options{Prompts: path}).Read(t.Context(), setup(t)); err != nil || !slices.Equal(texts(got), want) {
			r.Fatalf("got %q, %v", texts(got), err)
		}
	})
}

func TestAFaultIsNamedWithItsLine(t *testing.T) {
	for _, c := range [][3]string{
		{"p.txt", "", "holds no prompts"},
		{"p.txt", "good\r\n\r\ncaf\xe9\r\n", "p.txt:3: the file is not text"},
		{"p.bin", "\x01\x02\x03\x04\x00", "not text"},
		{"p.txt.gz", zipped("one\ntwo\n")[:20], "unexpected EOF"},
		{"p.jsonl", "\"one\"\nplain text\n", `p.jsonl:2: not valid JSON`},
		{"p.jsonl", "\"one\"\n\n{\"prompt\": \"open\n\"two\"\n", "p.jsonl:3: not valid JSON"},
		{"p.jsonl", "\"one\"\n{\"prompt\": \"tw", "p.jsonl:2: the JSON is not closed"},
		{"p.json", "[\"one\",\n\"two\",\n", "cut short"},
		{"p.jsonl", "{'prompt': 'one'}\n", "p.jsonl:1: not valid JSON"},
		{"p.jsonl", `{"query": "one", "id": 1}`, `no prompt among the keys ["query" "id"]`},
		{"p.jsonl", `{"prompt": [1, 2]}`, `prompt: it must be a list of texts`},
		{"p.txt.gz", zipped(strings.Repeat("a", 17<<20)), "limit of 16 MiB"},
		{"p.jsonl", `"` + strings.Repeat("a", 70<<20), "limit of 16 MiB"},
		{"p.jsonl", `{"prompt": "a", "max_tokens": "many"}`, `max_tokens: "many" is not a number`},
		{"p.jsonl", `{"prompt": "a", "output_tokens": 0}`, "whole number from 1"},
		{"p.jsonl", "{\"prompt\": \"caf\xe9\"}", "not text"},
		{"p.csv", "one\ntwo\n", "no header names"},
		{"p.csv", "prompt\nhello, world\n", "p.csv:2: the row has 2 cells"},
	} {
		_, err := prompt.Options{Prompts: save(t, c[0], c[1])}.Read(t.Context(), setup(t))
		if err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%q: got %v, want %q", c[1], err, c[2])
		}
	}
}

func TestLengths(t *testing.T) {
	for name, text := range map[string]string{
		"p.jsonl":      `{"prompt": "a b c", "output_tokens": 2}`,
		"openai.jsonl": `{"prompt": "a b c", "max_completion_tokens": 2}`,
		"tgi.jsonl":    `{"inputs": "a b c", "parameters": {"max_new_tokens": 2}}`,
		"p.csv":        "prompt;max_tokens\na b c;2\n",
		"chat.json":    `{"messages": [{"role": "user", "content": "a b c"}, {"role": "assistant", "content": "d e"}]}`,
		"sharegpt.json": `[{"conversations": []}, {"conversations": [{"from": "human", "value": "no reply"}]},
			{"id": "x", "conversations": [{"from": "human", "value": "a b c"}, {"from": "gpt", "value": "d e"}, {"from": "human", "value": "f"}]}]`,
	} {
		got := read(t, prompt.Options{Prompts: save(t, name, text)}, setup(t))
		if len(got) != 1 || got[0].Text != "a b c" || got[0].Tokens != 1+3 || got[0].OutputTokens != 2 {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

// outline shows a prompt's text, output length, number of messages and later turns.
func outline(p load.Prompt) string {
	text := fmt.Sprintf("%q +%d in %d", p.Text, p.OutputTokens, len(p.Messages))
	for _, turn := range p.Later {
		text += fmt.Sprintf(", %q %d+%d", turn.Text, turn.Tokens, turn.OutputTokens)
	}
	return text
}

func TestPublicForms(t *testing.T) {
	const history = `[{"role": "system", "content": "s"}, {"role": "user", "content": "u"}, {"role": "assistant", "content": "a a"}, {"role": "user", "content": "v"}]`
	for _, c := range []struct{ text, whole, inTurns string }{
		{`{"messages": ` + history + `}`, `"s\n\nu\n\na a\n\nv" +0 in 4`, `"s\n\nu" +2 in 2, "v" 1+0`},
		{`{"custom_id": "r", "body": {"messages": ` + history + `, "max_tokens": 5}}`, `"s\n\nu\n\na a\n\nv" +5 in 4`, `"s\n\nu" +5 in 2, "v" 1+5`},
		{`{"messages": [{"role": "user", "content": [{"type": "text", "text": "u"}, {"type": "text", "text": "v"}]}, {"role": "assistant", "content": [{"type": "text", "text": "a a a"}]}]}`, `"u\nv" +3 in 1`, ""},
		{`{"instruction": "Sort.", "input": "b a", "output": "a b"}`, `"Sort.\n\nb a" +2 in 0`, ""},
		{`{"instruction": "Hi.", "input": "", "output": "Hello."}`, `"Hi." +1 in 0`, ""},
		{`{"question_id": 1, "turns": ["u", "v w"]}`, `"u" +0 in 0`, `"u" +0 in 0, "v w" 2+0`},
		{`{"prompt_id": 1, "prompt": ["u", "v w"]}`, `"u" +0 in 0`, `"u" +0 in 0, "v w" 2+0`},
		{`{"conversations": [{"from": "human", "value": "u"}, {"from": "gpt", "value": "a"}, {"from": "human", "value": "v"}, {"from": "gpt", "value": "b b"}]}`, `"u" +1 in 0`, `"u" +1 in 0, "v" 1+2`},
	} {
		o, s := prompt.Options{Prompts: save(t, "p.jsonl", c.text)}, setup(t)
		if got := outline(read(t, o, s)[0]); got != c.whole {
			t.Errorf("%s gives %s, want %s", c.text, got, c.whole)
		}
		s.Workload.Turns.Length = load.Fixed(9)
		if got, want := outline(read(t, o, s)[0]), cmp.Or(c.inTurns, c.whole); got != want {
			t.Errorf("%s gives the turns %s, want %s", c.text, got, want)
		}
	}
}

func TestWhatIsNotUsedGetsOneWarning(t *testing.T) {
	for text, want := range map[string]string{
		`{"prompt": "a", "max_length": 7}`:                  `"max_length" is not used`,
		`{"prompt": "a", "max_tokns": 7}`:                   `"max_tokns" is not used`,
		`{"prompt": "a", "output_len": 7, "max_tokens": 9}`: `"output_len" is not used`,
		`{"prompt": "a", "system": "s"}`:                    `"system" is not sent`,
		`{"text": "a", "instruction": "b"}`:                 `"instruction" is not sent`,
		`{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image_url"}]}]}`: "parts that are not text",
	} {
		var warnings []string
		s := setup(t)
		s.Warn = func(format string, args ...any) { warnings = append(warnings, fmt.Sprintf(format, args...)) }
		read(t, prompt.Options{Prompts: save(t, "p.jsonl", text+"\n\"b\"\n"+text)}, s)
		if len(warnings) != 1 || !strings.Contains(warnings[0], want) {
			t.Errorf("%s gives %q", text, warnings)
		}
	}
}

// FuzzPrompts checks that every prompt which is accepted can be sent.
func FuzzPrompts(f *testing.F) {
	f.Add(uint8(1), `{"body": {"messages": [{"role": "user", "content": [{"type": "text", "text": "u"}]}, "x"], "max_tokens": 5}} "a" {"turns": ["u", "v"]}`)
	f.Add(uint8(0), "instruction;input;max_tokens\na;b;1.200\n")
	f.Add(uint8(2), "a\r\nb")
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, form uint8, text string) {
		path := filepath.Join(dir, []string{"p.csv", "p.json", "p.txt"}[form%3])
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		s := prompt.Setup{Counter: wordCounter{}, Warn: func(string, ...any) {}}
		s.Workload.Turns.Length = load.Fixed(int(form / 3 % 2))
		prompts, _ := prompt.Options{Prompts: path}.Read(t.Context(), s)
		for _, p := range prompts {
			_, err := json.Marshal(p.Messages)
			if err != nil || p.Tokens < 1 || !utf8.ValidString(p.Text) || slices.ContainsFunc(p.Messages, func(m json.RawMessage) bool { return len(m) == 0 }) {
				t.Fatalf("%q gives %+v", text, p)
			}
		}
	})
}

func TestSeparator(t *testing.T) {
	stars := strings.Repeat("*", 35)
	o := prompt.Options{Prompts: save(t, "prompts", "one\r\ntwo"+stars+"\r\nthree\r\n"+stars)}
	s, warned := setup(t), false
	s.Warn = func(string, ...any) { warned = true }
	if read(t, o, s); !warned {
		t.Error("no warning that the separator was not asked for")
	}
	o.Separator = stars
	if got := texts(read(t, o, setup(t))); !slices.Equal(got, []string{"one\ntwo", "three"}) {
		t.Errorf("got %q", got)
	}
}

func TestASourceRepeatsAndSaysSo(t *testing.T) {
	source, err := prompt.Options{Prompts: save(t, "p.txt", "a\nb\nc\n"), MaxPrompts: 2}.Source(t.Context(), setup(t))
	if err != nil {
		t.Fatal(err)
	}
	for i, want := range []string{"a", "b", "a", "b"} {
		if p, _ := source.Next(); p.Text != want || p.Repeated != (i >= 2) {
			t.Errorf("prompt %d: %+v", i, p)
		}
	}
}

// shareGPT writes conversations whose prompts start with their number.
func shareGPT(t testing.TB, count int, promptWords func(n int) int, replyWords int) string {
	path := save(t, "sharegpt.json", "")
	f, err := os.Create(path)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	w := bufio.NewWriter(f)
	for n := range count {
		fmt.Fprintf(w, "%c\n"+`{"id": "%d", "conversations": [{"from": "human", "value": "%d%s"}, {"from": "gpt", "value": "%s"}]}`,
			"[,"[min(n, 1)], n, n, strings.Repeat(" word", promptWords(n)-1), strings.Repeat(" reply", replyWords))
	}
	fmt.Fprint(w, "]")
	if err := w.Flush(); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestASampleIsSeededAndEven(t *testing.T) {
	o := prompt.Options{Prompts: shareGPT(t, 4000, func(int) int { return 1 }, 1), MaxPrompts: 400}
	draw := func(seed int64, worker int) []string {
		s := setup(t)
		s.Workload.Seed, s.Worker = seed, worker
		return texts(read(t, o, s))
	}
	sample := draw(1, 0)
	if !slices.Equal(sample, draw(1, 0)) || slices.Equal(sample, draw(2, 0)) || slices.Equal(sample, draw(1, 1)) {
		t.Error("the sample must depend on the seed and the worker, and on nothing else")
	}
	var quarters [4]int
	for _, text := range slices.Compact(slices.Sorted(slices.Values(sample))) {
		var n int
		_, _ = fmt.Sscan(text, &n)
		quarters[n/1000]++
	}
	// Each quarter has 100 of 400 on average, give or take sqrt(400 x 1/4 x 3/4) = 8.7.
	if slices.Min(quarters[:]) < 70 || quarters[0]+quarters[1]+quarters[2]+quarters[3] != 400 {
		t.Errorf("different prompts from each quarter of the file: %v", quarters)
	}
}

func TestClasses(t *testing.T) {
	lengths := []int{5, 240, 241, 289, 290, 1000, 1001, 1099, 1100, 8000, 8001, 8199, 8200}
	path := shareGPT(t, len(lengths), func(n int) int { return lengths[n] - 1 }, 1)
	// reporter.py: 240 < n < 290, 1000 < n < 1100 and 8000 < n < 8200.
	for class, want := range map[string][3]int{
		"short-short": {241, 289, 96}, "sm": {241, 289, 256}, "short-long": {241, 289, 1024},
		"ms": {1001, 1099, 96}, "medium-medium": {1001, 1099, 256}, "ML": {1001, 1099, 600},
		"long-short": {8001, 8199, 5}, "lm": {8001, 8199, 256}, "long-long": {8001, 8199, 600},
	} {
		got := read(t, prompt.Options{Prompts: path, Class: class}, setup(t))
		if len(got) != 2 || [3]int{min(got[0].Tokens, got[1].Tokens), max(got[0].Tokens, got[1].Tokens), got[0].OutputTokens} != want {
			t.Errorf("%s: %d prompts, the first of %d and %d tokens", class, len(got), got[0].Tokens, got[0].OutputTokens)
		}
	}
}

func TestOptionsThatDoNotFit(t *testing.T) {
	chats := shareGPT(t, 1, func(int) int { return 1 }, 1)
	for _, c := range []struct {
		o    prompt.Options
		s    prompt.Setup
		want string
	}{
		{prompt.Options{Class: "ss"}, setup(t), "need --prompts"},
		{prompt.Options{Prompts: chats, Class: "short-lung"}, setup(t), `did you mean "short-long"`},
		{prompt.Options{Prompts: chats, Class: "ll"}, setup(t), "no prompt of 8001 to 8199 tokens"},
		{prompt.Options{Prompts: chats, Class: "ll"}, prompt.Setup{}, "needs --tokenizer"},
		{prompt.Options{Prompts: chats}, prompt.Setup{}, "give --tokenizer, or --output-tokens"},
		{prompt.Options{Prompts: chats}, prompt.Setup{Workload: load.Options{PromptTokens: load.Fixed(9)}}, "--prompt-tokens"},
	} {
		if _, err := c.o.Source(t.Context(), c.s); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v, want %q", c.o, err, c.want)
		}
	}
}

func TestALargeFileNeedsLittleMemory(t *testing.T) {
	const conversations, replyWords = 5000, 1000 // 30 MB
	o := prompt.Options{Prompts: shareGPT(t, conversations, func(int) int { return 20 }, replyWords), MaxPrompts: 10}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	read(t, o, setup(t))
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 6<<20 {
		t.Errorf("allocated %d bytes in all", allocated)
	}
}
