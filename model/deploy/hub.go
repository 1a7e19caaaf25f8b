package deploy

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"stepcheck/model/document"
)

var (
	cacheFolder = regexp.MustCompile(`models--([^/\\]+?)--([^/\\]+)`)
	repository  = regexp.MustCompile(`^\w[\w.-]*/\w[\w.-]*$`)
)

// repositoryID turns a path in some machine's Hugging Face cache into "org/name",
// and returns any other name less its trailing slash.
func repositoryID(name string) string {
	part := cacheFolder.FindStringSubmatch(name)
	if part != nil {
		return part[1] + "/" + part[2]
	}
	return strings.TrimSuffix(name, "/")
}

// cachedConfig returns the path of a repository's config in the local Hugging Face cache, or "".
func cachedConfig(id string) string {
	if !repository.MatchString(id) {
		return ""
	}
	folder := document.HubFolder(id)
	var revisions []string
	main := document.HubCommit(folder, "main")
	if main != "" {
		revisions = append(revisions, main)
	}
	snapshots, _ := os.ReadDir(filepath.Join(folder, "snapshots")) // none if it is not cached
	for _, snapshot := range snapshots {
		revisions = append(revisions, snapshot.Name())
	}
	for _, revision := range revisions {
		path := filepath.Join(folder, "snapshots", revision, "config.json")
		if exists(path) {
			return path
		}
	}
	return ""
}
