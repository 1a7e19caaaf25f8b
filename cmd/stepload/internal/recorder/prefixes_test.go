package recorder_test

import (
	"encoding/json"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/samber/lo"
)

const block = 16

type request struct {
	Prompt []int  `json:"prompt"`
	Reply  []int  `json:"reply,omitempty"`
	Salt   string `json:"salt,omitempty"`
	LoRA   string `json:"lora,omitempty"`
	Image  string `json:"image,omitempty"` // in the second block
}

// prefixesOf returns what the recorder writes of each request: number, source, shared tokens, and whom it continues.
func prefixesOf(t *testing.T, requests []request, env ...string) (all [][4]int) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "prompts.json")
	lo.Must0(os.WriteFile(path, lo.Must(json.Marshal(requests)), 0o600))
	logs, _, stderr := play(t, "prompts", append(env, "PROMPTS="+path)...)
	for line := range strings.Lines(string(lo.Must(os.ReadFile(logs[0])))) {
		var step struct{ Prefixes map[string][4]int }
		lo.Must0(json.Unmarshal([]byte(line), &step))
		all = append(all, lo.Values(step.Prefixes)...)
	}
	if len(all) != len(requests) {
		t.Fatalf("%d prefixes for %d requests:\n%s", len(all), len(requests), stderr)
	}
	return all
}

func TestConversationsAndWhatKeepsPromptsApart(t *testing.T) {
	system, question, reply := lo.RangeFrom(0, 40), lo.RangeFrom(100, 60), lo.RangeFrom(200, 30)
	first := slices.Concat(system, question)
	second := slices.Concat(first, reply, lo.RangeFrom(300, 20))
	got := prefixesOf(t, []request{
		{Prompt: first, Reply: reply},
		{Prompt: slices.Concat(system, lo.RangeFrom(400, 90))}, // another user
		{Prompt: second, Reply: reply},
		{Prompt: slices.Concat(first, reply, lo.RangeFrom(500, 20))}, // a branch: the first has its next turn
		{Prompt: slices.Concat(second, lo.RangeFrom(600, 50))},       // the history leaves out the reply
		{Prompt: first, Salt: "other"},
		{Prompt: first, LoRA: "other"},
		{Prompt: first, Image: "cat"},
		{Prompt: first, Image: "cat"},
	})
	want := [][4]int{{1, 0, 0, 0}, {2, 1, 32, 0}, {3, 1, 128, 1}, {4, 1, 128, 0}, {5, 3, 144, 3}, {6, 0, 0, 0}, {7, 0, 0, 0}, {8, 1, 16, 0}, {9, 8, 96, 0}}
	if !slices.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestTheMatchIsTheLongestAndItsSourceTheFirst(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	fresh := func(most int) []int {
		return lo.Times(1+rng.IntN(most), func(int) int { return rng.IntN(2) / (1 + rng.IntN(30)) })
	}
	requests, earlier := []request{}, [][]int{nil}
	for range 300 {
		base := earlier[rng.IntN(len(earlier))]
		r := request{Prompt: slices.Concat(base[:rng.IntN(len(base)+1)], fresh(200)), Reply: fresh(60)}
		requests, earlier = append(requests, r), append(earlier, slices.Concat(r.Prompt, r.Reply))
	}
	for i, got := range prefixesOf(t, requests) {
		source, shared := 0, 0
		for n, tokens := range earlier[:i+1] {
			for prompt := requests[i].Prompt; shared+block <= min(len(tokens), len(prompt)) && slices.Equal(tokens[:shared+block], prompt[:shared+block]); {
				source, shared = n, shared+block
			}
		}
		if got[1] != source || got[2] != shared {
			t.Fatalf("request %d: got %v, want %d tokens of %d", i+1, got, shared, source)
		}
	}
}

func TestOnlyWhatWasNotUsedForLongIsForgotten(t *testing.T) {
	hot := lo.Range(2 * block)
	requests := lo.Times(50, func(i int) request { return request{Prompt: slices.Concat(hot, lo.RangeFrom(1000*(i+1), block))} })
	got := prefixesOf(t, append(requests, requests[49], requests[1]), "MOST_BLOCKS=1000")
	if want := [][4]int{{51, 50, 3 * block, 0}, {52, 1, 2 * block, 0}}; !slices.Equal(got[50:], want) {
		t.Errorf("got %v, want %v", got[50:], want)
	}
}
