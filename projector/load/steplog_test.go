package load

import (
	"slices"
	"testing"
	"time"

	"stepcheck/model"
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

func TestALogsPrefixesGiveConversationsAndGroups(t *testing.T) {
	request := func(at float64, prompt, cached int, p model.Sharing) requests.Logged {
		return requests.Logged{At: at, Start: at, End: at + 1, Prompt: prompt, Cached: cached, Output: 64, Prefix: p}
	}
	rows, primers := rowsOf([]requests.Logged{
		request(0, 160, 32, model.Sharing{Number: 8, From: 1, Tokens: 32}), // the first is from before the log
		request(1, 96, 0, model.Sharing{Number: 9, From: 1, Tokens: 32}),
		request(4, 200, 0, model.Sharing{Number: 10, From: 8, Tokens: 176, Continues: 8}), // it drops most of the reply
		request(5, 48, 0, model.Sharing{Number: 11}),
	})
	if len(rows) != 3 || len(primers) != 1 || primers[0].Prompt != 33 || rows[0].Group != 1 || rows[1].Group != 1 || rows[2].Group != 0 {
		t.Fatalf("got %+v, and the primers %+v", rows, primers)
	}
	w, err := New(t.Context(), Options{Trace: "log", Rows: rows}, Setup{})
	if err != nil {
		t.Fatal(err)
	}
	first, _ := w.Next()
	turn, _ := first.Follow(first.OutputTokens)
	if turn.PromptTokens != 200 || turn.Think != 3*time.Second || length(turn.Shared()) != 176 || !slices.Equal(turn.Shared(), first.Shared()) {
		t.Errorf("%+v follows %+v", turn, first)
	}
}
