package load

import (
	"slices"
	"testing"

	"stepcheck/projector/load/requests"
)

func TestCachedPrefixComesFromAPromptThatIsStillCached(t *testing.T) {
	// The first prompt fits the last one's 1,000 cached tokens best, but 200,000 tokens lie between them.
	logged := []requests.Logged{{Prompt: 1000, Output: 1}}
	logged = append(logged, slices.Repeat([]requests.Logged{{Prompt: 2000, Output: 1}}, 100)...)
	logged = append(logged, requests.Logged{Prompt: 1500, Cached: 1000, Output: 1})
	rows, primers := rowsOf(requests.WithPrefixes(logged))
	last, before := rows[101].Prefix, rows[100].Prefix
	if len(primers) > 0 || len(last) != 1 || last[0].Tokens != 1000 || !slices.Equal(last, before) {
		t.Errorf("the last prompt begins with %v, and the one before it with %v; primers %v", last, before, primers)
	}
}
