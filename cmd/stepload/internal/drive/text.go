package drive

import (
	"context"
	"errors"
	"fmt"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/cmd/stepload/internal/tokenizer"
	"stepcheck/projector/load"
)

// TextOptions are the flags for a tokenizer and for real prompts.
type TextOptions = prompt.Options

// text is what a run has for dealing with text. Any of it may be missing.
type text struct {
	source    load.Source
	compose   load.Composer // writes random text of exact length
	count     func(text string) (int, error)
	added     int    // the special tokens that compose leaves room for
	tokenizer string // its name, for the header
}

// write returns random text, whose length is exact only with a tokenizer.
func (t text) write(parts []load.Part) (string, error) {
	if t.compose == nil {
		return load.Words(parts)
	}
	return t.compose(parts)
}

// openText is called once the server has been asked about itself.
func (c *Client) openText(ctx context.Context, o Options, setup Setup) (t text, err error) {
	counter, name, err := c.openCounter(ctx, o.Text, setup)
	if err != nil {
		return t, err
	}
	if counter != nil {
		if c.server.PromptOverhead == 0 { // a chat template has the special tokens in it
			t.added = counter.Added()
		}
		// An interrupted run still counts the replies that it has.
		t.count = func(text string) (int, error) { return counter.Count(context.WithoutCancel(ctx), text) }
		t.tokenizer = name
	}
	switch {
	case setup.Source != nil:
		t.source = setup.Source
	case o.Text.Prompts != "" && counter == nil && c.config.Kind.Can.Has(backend.NeedsLength):
		err = fmt.Errorf("the %s server must be told each prompt's length, so --prompts needs --tokenizer", c.config.Kind.Name)
	case o.Text.Prompts != "":
		t.source, err = o.Text.Source(ctx, prompt.Setup{
			Workload: o.Workload, Worker: setup.Worker, Endless: setup.Endless, Counter: counter, Added: t.added, Warn: setup.warn})
	case counter != nil:
		t.compose, err = prompt.NewComposer(ctx, counter, t.added)
	}
	return t, err
}

// openCounter returns the tokenizer that was named, or else the server's. With no name, the
// server's is tried only for prompts from a file, and it is no error if there is none.
func (c *Client) openCounter(ctx context.Context, o TextOptions, setup Setup) (tokenizer.Counter, string, error) {
	if o.Tokenizer == "" && o.Prompts == "" {
		return nil, "", nil
	}
	var refusal error
	if o.Tokenizer != "" && o.Tokenizer != prompt.FromServer {
		var local *tokenizer.Tokenizer
		local, refusal = tokenizer.Load(ctx, o.Tokenizer)
		if !errors.Is(refusal, tokenizer.ErrUnsupported) {
			return local, o.Tokenizer, refusal
		}
	}
	remote, err := c.config.Counter(ctx)
	switch {
	case err == nil:
		if refusal != nil {
			setup.warn("%v; counting with the server's /tokenize instead", refusal)
		}
		return remote, prompt.FromServer, nil
	case refusal != nil:
		return nil, "", fmt.Errorf("%w, and the server cannot count instead: %w", refusal, err)
	case o.Tokenizer != "":
		return nil, "", fmt.Errorf("--tokenizer %s: %w", o.Tokenizer, err)
	}
	return nil, "", ctx.Err()
}
