package prompt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"stepcheck/cmd/stepload/internal/tokenizer"
	"stepcheck/projector/load"
)

const (
	maxWords = 4096
	minWords = 16 // with fewer, random prompts would share their first blocks by chance
)

// NewComposer returns a writer of random text that has exactly the length asked for, with the
// special tokens that a server adds to it, of which there are added.
//
// Random token ids do not survive being decoded and encoded again. So the text is made of
// words that are one token each, wherever they stand, and no prompt needs to be tokenised.
func NewComposer(ctx context.Context, counter tokenizer.Counter, added int) (load.Composer, error) {
	words, err := singleTokenWords(ctx, counter)
	if err != nil {
		return nil, err
	}
	compose := func(parts []load.Part) (string, error) {
		draws := load.TokenIDs(parts, 0)
		var text strings.Builder
		for i, n := range draws[min(added, len(draws)-1):] { // the special tokens take the first places
			if i > 0 {
				text.WriteByte(' ')
			}
			text.WriteString(words[int(n)%len(words)])
		}
		return text.String(), nil
	}
	const trial = 4096
	text, _ := compose([]load.Part{{Tokens: trial + added}})
	tokens, err := counter.Count(ctx, text)
	if err == nil && tokens != trial {
		err = fmt.Errorf("the tokenizer joins words across spaces (%d words make %d tokens), so it cannot give random text an exact length; use --prompts", trial, tokens)
	}
	return compose, err
}

func singleTokenWords(ctx context.Context, counter tokenizer.Counter) (words []string, err error) {
	for _, word := range candidates(counter) {
		tokens, err := counter.Count(ctx, word+" "+word)
		if err != nil {
			return nil, err
		}
		if tokens == 2 {
			words = append(words, word)
		}
		if len(words) == maxWords {
			break
		}
	}
	if len(words) < minWords {
		return nil, errors.New("the tokenizer has too few whole words to write random text with; use --prompts")
	}
	return words, nil
}

// candidates returns the vocabulary's own words or, where a server counts, common English ones.
func candidates(counter tokenizer.Counter) []string {
	local, ok := counter.(*tokenizer.Tokenizer)
	if ok {
		return local.Words()
	}
	common, _ := load.Words([]load.Part{{Tokens: maxWords}})
	return slices.Compact(slices.Sorted(strings.FieldsSeq(common)))
}
