package prompt

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model/document"
)

// A folder returns one of a model's files by name, or an error that is [fs.ErrNotExist].
type folder func(name string) ([]byte, error)

// LoadTokenizer reads a tokenizer from a tokenizer.json, its folder, or a model on the Hugging Face
// hub, named as OWNER/NAME or OWNER/NAME@REVISION.
func LoadTokenizer(ctx context.Context, source string) (*Tokenizer, error) {
	t, err := loadTokenizer(ctx, source)
	if err != nil {
		return nil, fmt.Errorf("tokenizer %s: %w", source, err)
	}
	return t, nil
}

func loadTokenizer(ctx context.Context, source string) (*Tokenizer, error) {
	var read folder
	switch info, err := os.Stat(source); {
	case errors.Is(err, fs.ErrNotExist) && isHubName(source):
		read = func(name string) ([]byte, error) { return newRepo(source).file(ctx, name) }
	case errors.Is(err, fs.ErrNotExist):
		return nil, errors.New("no such file or folder")
	case err == nil && info.IsDir():
		read = func(name string) ([]byte, error) { return readFile(filepath.Join(source, name)) }
	case filepath.Ext(source) == ".model":
		return nil, unsupported("SentencePiece's own file (give the model's tokenizer.json)")
	default:
		read = func(string) ([]byte, error) { return readFile(source) }
	}
	data, err := read("tokenizer.json")
	if err == nil {
		return parse(data)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	t, older := fromVocabAndMerges(read)
	switch {
	case !errors.Is(older, fs.ErrNotExist):
		return t, older
	case errors.As(err, new(notFound)):
		return nil, err
	}
	return nil, unsupported("a folder with no tokenizer.json")
}

func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readAll(document.Text(file))
}

func readAll(r io.Reader) ([]byte, error) {
	const most = 256 << 20 // several times the largest tokenizer.json; it keeps a file of weights out of memory
	switch data, err := io.ReadAll(io.LimitReader(r, most+1)); {
	case len(data) > most:
		return nil, fmt.Errorf("more than %d MiB is too much for a tokenizer", most>>20)
	case bytes.HasPrefix(data, []byte("version https://git-lfs")):
		return nil, errors.New("its file is only a Git LFS pointer; run git lfs pull")
	default:
		return data, err
	}
}

// fromVocabAndMerges reads GPT-2's three files, which came before tokenizer.json, and are all that OPT has.
func fromVocabAndMerges(read folder) (_ *Tokenizer, err error) {
	var files [3][]byte
	for i, name := range []string{"vocab.json", "tokenizer_config.json", "merges.txt"} {
		files[i], err = read(name)
		if i == 1 && errors.Is(err, fs.ErrNotExist) { // GPT-2's defaults then hold
			files[i] = []byte("{}")
		} else if err != nil {
			return nil, err
		}
	}
	config := gjson.ParseBytes(files[1])
	s := spec{PreTokenizer: fmt.Appendf(nil, `{"type": "ByteLevel", "add_prefix_space": %t}`, config.Get("add_prefix_space").Bool())}
	switch class := config.Get("tokenizer_class").Str; {
	case json.Unmarshal(files[0], &s.Model.Vocab) != nil || !json.Valid(files[1]):
		return nil, errors.New("vocab.json or tokenizer_config.json is not what its name says")
	case class != "" && !strings.HasPrefix(class, "GPT2Tokenizer"):
		return nil, unsupported("a %s with no tokenizer.json", class)
	}
	for line := range strings.Lines(string(files[2])) {
		left, right, ok := strings.Cut(strings.TrimRight(line, "\r\n"), " ")
		if ok && left != "#version:" {
			s.Model.Merges = append(s.Model.Merges, mergeRule{left, right})
		}
	}
	named := func(key string) string { return cmp.Or(config.Get(key).Str, config.Get(key+".content").Str) }
	for _, token := range []string{named("bos_token"), named("eos_token"), named("unk_token"), named("pad_token"), "<|endoftext|>"} {
		id, ok := s.Model.Vocab[token]
		if ok {
			s.AddedTokens = append(s.AddedTokens, addedToken{ID: id, Content: token})
		}
	}
	t, err := s.build()
	bos, ok := s.Model.Vocab[named("bos_token")]
	if err == nil && ok && config.Get("add_bos_token").Bool() {
		t.before = []int32{bos}
	}
	return t, err
}

var (
	hubName  = regexp.MustCompile(`^(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?$`)
	commitID = regexp.MustCompile(`^[0-9a-f]{40}$`)
)

// isHubName tells a model's name from a path with a slip in it, which is not to be sent anywhere.
func isHubName(source string) bool {
	return hubName.MatchString(source) && !strings.Contains(source, "..") && !slices.Contains([]string{".json", ".model"}, filepath.Ext(source))
}

// A repo is one revision of a model on the hub. It shares the cache, and the environment
// variables, of the huggingface_hub package.
type repo struct{ name, revision, cache string }

func newRepo(source string) repo {
	name, revision, _ := strings.Cut(source, "@")
	return repo{name, cmp.Or(revision, "main"), document.HubFolder(name)}
}

func envIsOn(name string) bool {
	return slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(os.Getenv(name)))
}

// notFound is a file that could not be had, where the model may not exist at all.
type notFound string

func (n notFound) Error() string        { return string(n) }
func (n notFound) Is(target error) bool { return target == fs.ErrNotExist }

// file returns a file from the cache, or else from the hub. Where the cache knows the
// revision's commit that one is used, as it is what a server on this machine has loaded.
func (r repo) file(ctx context.Context, name string) ([]byte, error) {
	commit := r.cachedCommit()
	if commit != "" {
		data, err := readFile(filepath.Join(r.cache, "snapshots", commit, name))
		if !errors.Is(err, fs.ErrNotExist) {
			return data, err
		}
		_, err = os.Stat(filepath.Join(r.cache, ".no_exist", commit, name))
		if err == nil {
			return nil, fs.ErrNotExist
		}
	}
	if envIsOn("HF_HUB_OFFLINE") || envIsOn("TRANSFORMERS_OFFLINE") {
		return nil, notFound(fmt.Sprintf("no such file or folder, no %s in the cache %s, and offline mode (HF_HUB_OFFLINE) forbids a download", name, r.cache))
	}
	data, served, err := r.download(ctx, cmp.Or(commit, r.revision), name)
	if !commitID.MatchString(served) {
		return data, err
	}
	if err == nil {
		r.store(served, "snapshots", name, data)
	} else if errors.Is(err, fs.ErrNotExist) { // the revision is there, so only the file is not
		r.store(served, ".no_exist", name, nil)
		return nil, fs.ErrNotExist
	}
	return data, err
}

func (r repo) cachedCommit() string {
	return commitID.FindString(cmp.Or(document.HubCommit(r.cache, r.revision), r.revision))
}

func (r repo) token() string {
	if envIsOn("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
		return ""
	}
	saved, _ := os.ReadFile(cmp.Or(os.Getenv("HF_TOKEN_PATH"), filepath.Join(document.HubHome(), "token")))
	return strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"), string(saved)))
}

// download returns a file, and the commit that the hub says it belongs to.
func (r repo) download(ctx context.Context, revision, name string) (data []byte, commit string, err error) {
	address := strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/") + "/" + r.name + "/resolve/" + url.PathEscape(revision) + "/" + name
	reply, err := r.ask(ctx, http.MethodGet, address)
	if err != nil {
		return nil, "", fmt.Errorf("no such file or folder, and the hub cannot be reached: %w", err)
	}
	defer reply.Body.Close()
	commit = commitOf(reply)
	if commit == "" && reply.StatusCode == http.StatusOK {
		if head, err := r.ask(ctx, http.MethodHead, address); err == nil { // some mirrors tell it only so
			defer head.Body.Close()
			commit = commitOf(head)
		}
	}
	switch reply.StatusCode {
	case http.StatusOK:
		data, err = readAll(reply.Body)
		return data, commit, err
	case http.StatusNotFound:
		return nil, commit, notFound("no such file or folder, and the hub has no model of that name with a " + name)
	case http.StatusUnauthorized, http.StatusForbidden:
		return nil, "", fmt.Errorf("no such file or folder, and the hub answers %s; check the name, and for a gated or private model set HF_TOKEN, which is sent only over https", reply.Status)
	}
	return nil, "", fmt.Errorf("the hub answers %s for %s; try again later, or give a path", reply.Status, name)
}

func (r repo) ask(ctx context.Context, method, address string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return nil, err
	}
	return (&http.Client{Timeout: 5 * time.Minute, Transport: withToken{request.URL.Host, r.token(), http.DefaultTransport}}).Do(request)
}

// withToken adds the user's token to each request for the hub itself, also after a redirect,
// unless it would cross a network in the clear.
type withToken struct {
	hub, token string
	next       http.RoundTripper
}

func (t withToken) RoundTrip(request *http.Request) (*http.Response, error) {
	to := request.URL
	if t.token != "" && to.Host == t.hub && (to.Scheme == "https" || backend.IsLoopback(to)) {
		request = request.Clone(request.Context())
		request.Header.Set("Authorization", "Bearer "+t.token)
	}
	return t.next.RoundTrip(request)
}

// commitOf looks at every hop, since a large file comes by redirect from a store that does not say.
func commitOf(reply *http.Response) (commit string) {
	for hop := reply; hop != nil && commit == ""; hop = hop.Request.Response {
		commit = hop.Header.Get("X-Repo-Commit")
	}
	return commit
}

// store adds a file to the cache, if it can. It never moves a revision that the cache knows,
// since the weights of the earlier commit would then seem to be gone.
func (r repo) store(commit, folder, name string, data []byte) {
	if writeWhole(filepath.Join(r.cache, folder, commit, name), data) == nil && r.cachedCommit() == "" {
		_ = writeWhole(filepath.Join(r.cache, "refs", r.revision), []byte(commit))
	}
}

// writeWhole writes a file so that another process sees all of it or nothing.
func writeWhole(path string, data []byte) error {
	partial := fmt.Sprintf("%s.%d.incomplete", path, time.Now().UnixNano())
	defer os.Remove(partial)
	err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(partial, data, 0o644))
	if err != nil {
		return err
	}
	return os.Rename(partial, path)
}
