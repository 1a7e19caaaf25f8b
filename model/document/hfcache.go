package document

// The local Hugging Face cache, by the layout and the environment variables of huggingface_hub.

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
)

// HubHome returns the folder that holds a login's token and, by default, the cache.
func HubHome() string {
	return expand(cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface")))
}

// HubFolder returns where the model named OWNER/NAME is cached, if it is.
func HubFolder(name string) string {
	cache := cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), filepath.Join(HubHome(), "hub"))
	return filepath.Join(expand(cache), "models--"+strings.ReplaceAll(name, "/", "--"))
}

// HubCommit returns the snapshot that a revision, such as "main", stands for in a model's folder, or "".
func HubCommit(folder, revision string) string {
	ref, _ := os.ReadFile(filepath.Join(folder, "refs", revision)) // none if it is not cached
	return strings.TrimSpace(string(ref))
}

// expand replaces a leading ~, which a container's settings leave for the program.
func expand(path string) string {
	rest, ok := strings.CutPrefix(filepath.ToSlash(path), "~/")
	if !ok {
		return path
	}
	home, _ := os.UserHomeDir() // with none, the cache is below the working folder
	return filepath.Join(home, rest)
}
