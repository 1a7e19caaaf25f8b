package simulation

import (
	"context"
	"errors"

	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/projector/load"
	"stepcheck/projector/scenario"
)

// ReadTexts returns nil if the options name no file.
func ReadTexts(ctx context.Context, o prompt.Options, w load.Options, warn func(string, ...any)) (*scenario.Texts, error) {
	err := o.Check(w)
	if err != nil || o.Prompts == "" {
		return nil, err
	}
	if o.Tokenizer == "" || o.Tokenizer == prompt.FromServer {
		return nil, errors.New("with no server to count them, --prompts needs --tokenizer NAME or PATH")
	}
	vocabulary, err := prompt.LoadTokenizer(ctx, o.Tokenizer)
	if err != nil {
		return nil, err
	}
	prompts, err := o.Read(ctx, prompt.Setup{Workload: w, Counter: vocabulary, Added: vocabulary.Added(), Warn: warn})
	if err != nil {
		return nil, err
	}
	t := &scenario.Texts{Source: func() load.Source { return prompt.Cycle(prompts) }, Tokens: map[string][]int32{}}
	for _, p := range prompts {
		t.Tokens[p.Text], err = vocabulary.EncodePrompt(p.Text)
		if err != nil {
			return nil, err
		}
	}
	return t, nil
}
