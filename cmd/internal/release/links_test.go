package release

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stepcheck/testdata/need"
)

var (
	localLink   = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation = regexp.MustCompile(`[^\w -]`)
)

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	root := need.Root(t)
	pages, _ := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	readme := filepath.Join(root, "README.md")
	for _, page := range append(pages, readme) {
		if page != readme && !strings.Contains(read(t, readme), "(docs/"+filepath.Base(page)+")") {
			t.Errorf("the README does not list %s", filepath.Base(page))
		}
		for _, link := range localLink.FindAllStringSubmatch(read(t, page), -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			if _, err := os.Stat(target); err != nil || link[2] != "" && !slices.Contains(anchors(read(t, target)), link[2]) {
				t.Errorf("%s: nothing at %s", filepath.Base(page), link[0][1:])
			}
		}
	}
}

func anchors(page string) (found []string) {
	for _, h := range heading.FindAllStringSubmatch(page, -1) {
		found = append(found, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-"))
	}
	return found
}
