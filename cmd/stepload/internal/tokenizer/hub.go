package tokenizer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"stepcheck/model/document"
)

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
		return nil, "", fmt.Errorf("no such file or folder, and the hub answers %s; check the name, and for a gated or private model set HF_TOKEN", reply.Status)
	}
	return nil, "", fmt.Errorf("the hub answers %s for %s; try again later, or give a path", reply.Status, name)
}

func (r repo) ask(ctx context.Context, method, address string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return nil, err
	}
	token := r.token()
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token) // net/http keeps it from other hosts on a redirect
	}
	return (&http.Client{Timeout: downloadTimeout}).Do(request)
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
