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

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model/document"
)

// maxFile is several times the largest tokenizer.json, and keeps a file of weights out of memory.
const maxFile = 256 << 20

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
	info, err := os.Stat(source)
	switch {
	case err == nil && info.IsDir():
		return fromFolder(func(name string) ([]byte, error) { return readFile(filepath.Join(source, name)) })
	case err == nil && filepath.Ext(source) == ".model":
		return nil, unsupported("SentencePiece's own file (give the model's tokenizer.json)")
	case err == nil:
		data, err := readFile(source)
		if err != nil {
			return nil, err
		}
		return parse(data)
	case !errors.Is(err, fs.ErrNotExist):
		return nil, err
	case !isHubName(source):
		return nil, errors.New("no such file or folder")
	}
	repo := newRepo(source)
	return fromFolder(func(name string) ([]byte, error) { return repo.file(ctx, name) })
}

func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := readBounded(document.Text(file))
	if bytes.HasPrefix(data, []byte("version https://git-lfs")) {
		return nil, fmt.Errorf("%s is only a Git LFS pointer; run git lfs pull", filepath.Base(path))
	}
	return data, err
}

func readBounded(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFile+1))
	if len(data) > maxFile {
		return nil, fmt.Errorf("more than %d MiB is too much for a tokenizer", maxFile>>20)
	}
	return data, err
}

func fromFolder(read folder) (*Tokenizer, error) {
	data, err := read("tokenizer.json")
	if err == nil {
		return parse(data)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	t, older := fromVocabAndMerges(read)
	if errors.Is(older, fs.ErrNotExist) {
		_, ok := errors.AsType[notFound](err)
		if ok {
			return nil, err
		}
		return nil, unsupported("a folder with no tokenizer.json")
	}
	return t, older
}

// A namedToken is a token in tokenizer_config.json: its text, or an object that holds it.
type namedToken struct {
	Content string `json:"content"`
}

func (n *namedToken) UnmarshalJSON(data []byte) error {
	type object namedToken
	if data[0] == '{' {
		return json.Unmarshal(data, (*object)(n))
	}
	return json.Unmarshal(data, &n.Content)
}

// gpt2Config is the tokenizer_config.json of a model that has GPT-2's three files.
type gpt2Config struct {
	Class          string     `json:"tokenizer_class"`
	AddPrefixSpace bool       `json:"add_prefix_space"`
	AddBOS         bool       `json:"add_bos_token"`
	BOS            namedToken `json:"bos_token"`
	EOS            namedToken `json:"eos_token"`
	Unknown        namedToken `json:"unk_token"`
	Pad            namedToken `json:"pad_token"`
}

// fromVocabAndMerges reads the files that came before tokenizer.json, which are all that OPT has.
func fromVocabAndMerges(read folder) (*Tokenizer, error) {
	var config gpt2Config
	var s spec
	err := read.decode("vocab.json", &s.Model.Vocab)
	if err != nil {
		return nil, err
	}
	err = read.decode("tokenizer_config.json", &config)
	if err != nil {
		return nil, err
	}
	if config.Class != "" && !strings.HasPrefix(config.Class, "GPT2Tokenizer") {
		return nil, unsupported("a %s with no tokenizer.json", config.Class)
	}
	merges, err := read("merges.txt")
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(merges)) {
		left, right, ok := strings.Cut(strings.TrimRight(line, "\r\n"), " ")
		if ok && left != "#version:" {
			s.Model.Merges = append(s.Model.Merges, mergeRule{left, right})
		}
	}
	s.PreTokenizer = &component{Type: "ByteLevel", AddPrefixSpace: &config.AddPrefixSpace}
	for _, token := range []namedToken{config.BOS, config.EOS, config.Unknown, config.Pad, {"<|endoftext|>"}} {
		id, ok := s.Model.Vocab[token.Content]
		if ok {
			s.AddedTokens = append(s.AddedTokens, addedToken{ID: id, Content: token.Content})
		}
	}
	id, ok := s.Model.Vocab[config.BOS.Content]
	if ok && config.AddBOS {
		s.PostProcessor = &component{Type: "TemplateProcessing", Single: []templateItem{{IDs: []int32{id}}, {}}}
	}
	return s.build()
}

func (read folder) decode(name string, into any) error {
	data, err := read(name)
	if err != nil {
		return err
	}
	err = json.Unmarshal(data, into)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

const downloadTimeout = 5 * time.Minute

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
type repo struct {
	name, revision string
	endpoint       string
	cache          string
}

func newRepo(source string) repo {
	name, revision, _ := strings.Cut(source, "@")
	return repo{
		name: name, revision: cmp.Or(revision, "main"), cache: document.HubFolder(name),
		endpoint: strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"),
	}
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
	// A cache that cannot be written only costs the next run a download.
	if err == nil {
		_ = r.store(served, filepath.Join("snapshots", served, name), data)
	} else if errors.Is(err, fs.ErrNotExist) { // the revision is there, so only the file is not
		_ = r.store(served, filepath.Join(".no_exist", served, name), nil)
		return nil, fs.ErrNotExist
	}
	return data, err
}

func (r repo) cachedCommit() string {
	commit := cmp.Or(document.HubCommit(r.cache, r.revision), r.revision)
	if commitID.MatchString(commit) {
		return commit
	}
	return ""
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
	address := r.endpoint + "/" + r.name + "/resolve/" + url.PathEscape(revision) + "/" + name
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
		data, err = readBounded(reply.Body)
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
	return (&http.Client{Timeout: downloadTimeout, Transport: withToken{request.URL.Host, r.token(), http.DefaultTransport}}).Do(request)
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

// store adds a file to the cache. It never moves a revision that the cache knows, since
// the weights of the earlier commit would then seem to be gone.
func (r repo) store(commit, path string, data []byte) error {
	err := writeWhole(filepath.Join(r.cache, path), data)
	if err != nil || r.cachedCommit() != "" {
		return err
	}
	return writeWhole(filepath.Join(r.cache, "refs", r.revision), []byte(commit))
}

// writeWhole writes a file so that another process sees all of it or nothing.
func writeWhole(path string, data []byte) error {
	err := os.MkdirAll(filepath.Dir(path), 0o755)
	if err != nil {
		return err
	}
	partial := fmt.Sprintf("%s.%d.incomplete", path, time.Now().UnixNano())
	defer os.Remove(partial)
	err = os.WriteFile(partial, data, 0o644)
	if err != nil {
		return err
	}
	return os.Rename(partial, path)
}
