package prompt_test

import (
	"context"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/projector/load"
	"stepcheck/testdata/need"
)

func TestRandomTextHasItsExactLengthAndKeepsItsPrefix(t *testing.T) {
	for _, name := range []string{"gpt2", "roberta-base", "SmolLM2-135M-Instruct", "mistral-7b"} {
		t.Run(name, func(t *testing.T) {
			vocabulary, err := prompt.LoadTokenizer(t.Context(), need.Tool(t, "tokenizers/"+name+".json"))
			if err != nil {
				t.Fatal(err)
			}
			compose, err := prompt.NewComposer(t.Context(), vocabulary, vocabulary.Added())
			if err != nil {
				t.Fatal(err)
			}
			rapid.Check(t, func(r *rapid.T) {
				prefix := load.Part{Seed: rapid.Uint64().Draw(r, "seed"), Tokens: rapid.IntRange(3, 100).Draw(r, "prefix")}
				length := rapid.IntRange(8, 300).Draw(r, "rest")
				encode := func(seed uint64) []int32 {
					text, _ := compose([]load.Part{prefix, {Seed: seed, Tokens: length}})
					ids, _ := vocabulary.EncodePrompt(text)
					return ids
				}
				a, b, shared := encode(1), encode(2), prefix.Tokens-1 // RoBERTa has one of its special tokens at the end
				if len(a) != prefix.Tokens+length || !slices.Equal(a[:shared], b[:shared]) || slices.Equal(a, b) {
					r.Fatalf("got %d tokens:\n%v\n%v", len(a), a, b)
				}
			})
		})
	}
}

// pairCounter has tokens that span words.
type pairCounter struct{ wordCounter }

func (pairCounter) Count(_ context.Context, text string) (int, error) {
	return len(strings.Fields(text)) - strings.Count(text, "e th"), nil
}

type letterCounter struct{ wordCounter }

func (letterCounter) Count(_ context.Context, text string) (int, error) { return len(text), nil }

func TestATokenizerThatCannotGiveAnExactLengthIsRefused(t *testing.T) {
	for want, counter := range map[string]prompt.Counter{"across spaces": pairCounter{}, "too few": letterCounter{}} {
		if _, err := prompt.NewComposer(t.Context(), counter, 0); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
