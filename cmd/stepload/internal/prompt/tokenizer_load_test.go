package prompt

import (
	"cmp"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
)

// tiny knows "a", "b", a space, and merges that make "ab" and " ab".
const (
	tinyVocab = `{"a":0,"b":1,"Ġ":2,"ab":3,"Ġab":4,"</s>":5}`
	tiny      = `{"pre_tokenizer":{"type":"ByteLevel","add_prefix_space":false},"decoder":{"type":"ByteLevel"},
		"model":{"type":"BPE","vocab":` + tinyVocab + `,"merges":["a b",["Ġ","ab"]]}}`
	commit = "0123456789abcdef0123456789abcdef01234567"
)

func write(t *testing.T, path, text string) string {
	t.Helper()
	check(t, writeWhole(path, []byte(text)))
	return path
}

func wantIDs(t *testing.T, source, text string, want ...int32) {
	t.Helper()
	tokenizer, err := LoadTokenizer(t.Context(), source)
	check(t, err)
	got, err := tokenizer.EncodePrompt(text)
	check(t, err)
	if !slices.Equal(got, want) {
		t.Errorf("%s: %q gives %v, want %v", source, text, got, want)
	}
}

func wantError(t *testing.T, source, want string, isUnsupported bool) {
	t.Helper()
	_, err := LoadTokenizer(t.Context(), source)
	if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, ErrUnsupported) != isUnsupported {
		t.Errorf("got %v; want an error with %q (unsupported: %t)", err, want, isUnsupported)
	}
}

func TestLoadsAFileOrItsFolder(t *testing.T) {
	dir := t.TempDir()
	wantIDs(t, write(t, filepath.Join(dir, "tokenizer.json"), "\ufeff"+tiny), "ab ab ba", 3, 4, 2, 1, 0)
	wantIDs(t, dir, "ab ab ba", 3, 4, 2, 1, 0)
}

func TestLoadsVocabAndMerges(t *testing.T) {
	dir := t.TempDir()
	write(t, filepath.Join(dir, "vocab.json"), tinyVocab)
	write(t, filepath.Join(dir, "merges.txt"), "#version: 0.2\r\na b\r\nĠ ab\r\n")
	wantIDs(t, dir, "ab ab", 3, 4)
	write(t, filepath.Join(dir, "tokenizer_config.json"), `{"add_bos_token":true,"bos_token":{"content":"</s>"},"eos_token":"</s>","pad_token":null}`)
	wantIDs(t, dir, "ab ab</s>", 5, 3, 4, 5)
	write(t, filepath.Join(dir, "tokenizer_config.json"), `{"tokenizer_class":"Qwen2Tokenizer"}`)
	wantError(t, dir, "Qwen2Tokenizer", true)
}

func TestRefusals(t *testing.T) {
	with := func(keys string) string { return strings.TrimSuffix(tiny, "}") + "," + keys + "}" }
	for _, c := range []struct {
		file, want    string
		isUnsupported bool
	}{
		{with(`"normalizer":{"type":"Sequence","normalizers":[{"type":"Precompiled"}]}`), `normalizer "Precompiled"`, true},
		{with(`"pre_tokenizer":{"type":"BertPreTokenizer"}`), `pre-tokenizer "BertPreTokenizer"`, true},
		{with(`"pre_tokenizer":` + splitOn(`[\p{L}&&[^\p{Han}]]+`, "Isolated", false)), `"&&"`, true},
		{with(`"pre_tokenizer":` + splitOn(`(`, "Isolated", false)), "the pattern (", true},
		{with(`"post_processor":{"type":"New"}`), `post-processor "New"`, true},
		{with(`"model":{"dropout":0.1}`), "dropout", true},
		{with(`"model":{"type":"WordPiece"}`), "WordPiece", true},
		{with(`"version":"3.0"`), "version 3.0", true},
		{`{"model":{"vocab":[["a",-1.5]]}}`, "Unigram", true},
		{with(`"model":{"merges":["a c"]}`), `"a" and "c"`, false},
		{`{"model_type":"llama"}`, "not a tokenizer.json", false},
		{with(`"pre_tokenizer":{"type":"Metaspace","replacement":"` + "\x81" + `"}`), "not UTF-8", false},
		{tiny[:50], "not a tokenizer.json", false},
		{"version https://git-lfs.github.com/spec/v1\n", "git lfs pull", false},
	} {
		wantError(t, write(t, filepath.Join(t.TempDir(), "tokenizer.json"), c.file), c.want, c.isUnsupported)
	}
	wantError(t, t.TempDir(), "no tokenizer.json", true)
}

// standInHub serves a few models of "org" as the hub does, and counts requests.
func standInHub(t *testing.T) (home string, requests *atomic.Int32) {
	requests = new(atomic.Int32)
	files := map[string]string{
		"open/tokenizer.json": tiny, "gated/tokenizer.json": tiny, "mirrored/tokenizer.json": tiny,
		"older/vocab.json": tinyVocab, "older/merges.txt": "a b\n", "older/tokenizer_config.json": "{}",
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/org/{model}/resolve/{revision}/{file}", func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		model := r.PathValue("model")
		if model == "gated" && r.Header.Get("Authorization") != "Bearer let-me-in" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		if model != "absent" && (model != "mirrored" || r.Method == http.MethodHead) {
			w.Header().Set("X-Repo-Commit", commit)
		}
		if key := model + "/" + r.PathValue("file"); files[key] != "" {
			http.Redirect(w, r, "/store/"+key, http.StatusFound)
			return
		}
		w.WriteHeader(http.StatusNotFound)
	})
	mux.HandleFunc("/store/{key...}", func(w http.ResponseWriter, r *http.Request) { _, _ = w.Write([]byte(files[r.PathValue("key")])) })
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	for _, name := range strings.Fields(`HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN_PATH
		HF_HUB_OFFLINE TRANSFORMERS_OFFLINE HF_HUB_DISABLE_IMPLICIT_TOKEN`) {
		t.Setenv(name, "")
	}
	home = t.TempDir()
	t.Setenv("HF_HOME", home)
	t.Setenv("HF_ENDPOINT", server.URL+"/")
	return home, requests
}

func TestHubDownloadsOnceIntoTheSharedCache(t *testing.T) {
	home, requests := standInHub(t)
	wantIDs(t, "org/open", "ab ab", 3, 4)
	wantIDs(t, "org/older", "ab ab", 3, 2, 3)
	wantIDs(t, "org/mirrored", "ab", 3)
	first := requests.Load()
	ref, err := os.ReadFile(filepath.Join(home, "hub", "models--org--open", "refs", "main"))
	check(t, err)
	wantIDs(t, filepath.Join(home, "hub", "models--org--open", "snapshots", string(ref)), "ab", 3)

	wantIDs(t, "org/open", "ab", 3)
	wantIDs(t, "org/open@"+commit, "ab", 3)
	wantIDs(t, "org/older", "ab", 3)
	wantIDs(t, "org/mirrored", "ab", 3)
	t.Setenv("HF_HUB_OFFLINE", "1")
	wantIDs(t, "org/open", "ab", 3)
	wantError(t, "org/gated", "HF_HUB_OFFLINE", false)
	if more := requests.Load() - first; more != 0 {
		t.Errorf("%d requests for what is cached or forbidden", more)
	}
}

func TestHubKeepsTheCachedRevision(t *testing.T) {
	home, _ := standInHub(t)
	older := strings.Repeat("a", 40)
	path := write(t, filepath.Join(home, "hub", "models--org--open", "refs", "main"), older)
	wantIDs(t, "org/open", "ab", 3)
	if ref, _ := os.ReadFile(path); string(ref) != older {
		t.Errorf("main was moved to %s", ref)
	}
}

func TestHubToken(t *testing.T) {
	home, _ := standInHub(t)
	wantError(t, "org/gated", "HF_TOKEN", false)
	write(t, filepath.Join(home, "token"), "let-me-in\n")
	wantIDs(t, "org/gated", "ab", 3)
	t.Setenv("HF_HOME", t.TempDir())
	t.Setenv("HF_TOKEN", "let-me-in")
	wantIDs(t, "org/gated", "ab", 3)
}

func TestAMistypedPathIsNotSentToTheHub(t *testing.T) {
	_, requests := standInHub(t)
	for _, path := range []string{"model/tokenizer.json", "./model", "../model", "a/b/c", filepath.Join(t.TempDir(), "x"), "org/open@a/../../x"} {
		wantError(t, path, "no such file or folder", false)
	}
	if requests.Load() != 0 {
		t.Errorf("%d requests", requests.Load())
	}
	wantError(t, "org/absent", "no model of that name", false)
}

// A hop answers in a server's place, so nothing is sent.
type hop func(*http.Request)

func (h hop) RoundTrip(r *http.Request) (*http.Response, error) {
	h(r)
	return nil, errors.ErrUnsupported
}

func TestTheHubsTokenGoesOnlyToTheHubAndNeverInTheClear(t *testing.T) {
	for address, want := range map[string]bool{"https://hub.invalid/a": true, "http://hub.invalid/a": false, "https://store.hub.invalid/a": false} {
		got := !want
		see := hop(func(r *http.Request) { got = r.Header.Get("Authorization") == "Bearer secret" })
		_, _ = withToken{"hub.invalid", "secret", see}.RoundTrip(httptest.NewRequest(http.MethodGet, address, nil)) //nolint:bodyclose // there is none
		if got != want {
			t.Errorf("%s got the token: %v", address, got)
		}
	}
}

// A tokenizer.json is refused, or encodes any text into ids that are not negative.
func FuzzTokenizer(f *testing.F) {
	for _, p := range pipelines {
		f.Add(strings.TrimSuffix(tiny, "}")+","+cmp.Or(p.change, `"post_processor":{"type":"TemplateProcessing","single":[{"ids":[5]},{}]}`)+"}", "ab  [X]ba 12,</s>é")
	}
	f.Fuzz(func(t *testing.T, file, text string) {
		tokenizer, err := parse([]byte(file))
		if err != nil {
			return
		}
		if ids, _ := tokenizer.Encode(text); slices.ContainsFunc(ids, func(id int32) bool { return id < 0 }) {
			t.Errorf("%q gives %v", text, ids)
		}
	})
}
