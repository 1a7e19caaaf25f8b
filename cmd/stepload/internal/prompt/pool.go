package prompt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"stepcheck/projector/load"
)

// counters is how many texts are counted at once, which matters when a server counts them.
const counters = 8

// A sampler takes some of a file's prompts, in memory that does not depend on the file's size.
type sampler struct {
	size    int
	random  *rand.Rand // nil takes the first ones, in order
	class   *class     // nil takes any length
	counter Counter    // may be nil without a class
	added   int

	empty int // entries without text, of those that were looked at
}

// A drawn entry has a random key. Those with the lowest keys are a uniform sample, in random order.
type drawn struct {
	entry
	key float64
}

func (d drawn) needsReplyLength() bool { return d.reply != "" && d.outputTokens == 0 }

// dropReplies is for a run in which the replies' lengths do not count.
func (e *entry) dropReplies() {
	e.reply = ""
	for i := range e.later {
		e.later[i].reply = ""
	}
}

// A lineError is a fault at one line of a file.
type lineError struct {
	line int
	error
}

func (s *sampler) sample(ctx context.Context, file reader) ([]drawn, error) {
	var kept []drawn
	cutoff := 1.0 // a key from here up can no longer be among the lowest
	for s.random != nil || len(kept) < s.size {
		err := cmp.Or(ctx.Err(), file.Next())
		if errors.Is(err, io.EOF) {
			break
		}
		d, wanted := drawn{}, false
		if s.random != nil {
			d.key = s.random.Float64()
		}
		if err == nil && d.key < cutoff {
			d.entry, wanted, err = s.consider(ctx, file)
		}
		if err != nil {
			return nil, cmp.Or(ctx.Err(), error(lineError{file.Line(), err}))
		}
		if wanted {
			kept = append(kept, d)
		}
		if len(kept) > s.size+s.size/4 {
			kept = s.lowest(kept)
			cutoff = kept[len(kept)-1].key
		}
	}
	return s.lowest(kept), nil
}

func (s *sampler) lowest(kept []drawn) []drawn {
	slices.SortStableFunc(kept, func(a, b drawn) int { return cmp.Compare(a.key, b.key) })
	return slices.Delete(kept, min(s.size, len(kept)), len(kept))
}

// consider reads the current entry, and reports whether it is wanted.
func (s *sampler) consider(ctx context.Context, file reader) (entry, bool, error) {
	e, err := file.entry()
	switch {
	case err != nil:
		return e, false, err
	case strings.TrimSpace(e.text) == "":
		s.empty++
		return e, false, nil
	case s.class == nil:
		return e, true, nil
	case len(e.text)+s.added < s.class.minPrompt-1:
		return e, false, nil // a token has a byte at least, but for a space that may be put in front
	}
	tokens, err := s.counter.Count(ctx, e.text)
	tokens += s.added
	e.outputTokens = s.class.output
	return e, tokens >= s.class.minPrompt && tokens <= s.class.maxPrompt, err
}

// measure counts each prompt and reply, all before the run so that no send waits for it.
func (s *sampler) measure(ctx context.Context, sample []drawn) ([]load.Prompt, error) {
	prompts := make([]load.Prompt, len(sample))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(counters)
	for i, d := range sample {
		group.Go(func() (err error) {
			prompts[i], err = s.prompt(ctx, d.entry)
			return err
		})
	}
	err := group.Wait()
	if err != nil {
		return nil, fmt.Errorf("counting tokens: %w", err)
	}
	return prompts, nil
}

func (s *sampler) prompt(ctx context.Context, e entry) (load.Prompt, error) {
	var turns []load.Turn
	for _, x := range append([]exchange{e.exchange}, e.later...) {
		turn := load.Turn{Text: x.text, OutputTokens: e.outputTokens}
		err := ctx.Err()
		if err == nil && s.counter != nil {
			turn.Tokens, err = s.counter.Count(ctx, x.text)
		}
		if err == nil && s.counter != nil && e.outputTokens == 0 && x.reply != "" {
			turn.OutputTokens, err = s.counter.Count(ctx, x.reply)
		}
		if err != nil {
			return load.Prompt{}, err
		}
		turns = append(turns, turn)
	}
	p := load.Prompt{Text: e.text, Messages: e.messages, OutputTokens: turns[0].OutputTokens, Later: turns[1:]}
	if s.counter != nil {
		p.Tokens = turns[0].Tokens + s.added
	}
	return p, nil
}

// Cycle returns a source that goes through the prompts, and then starts again.
func Cycle(prompts []load.Prompt) load.Source { return &pool{prompts: prompts} }

type pool struct {
	prompts []load.Prompt
	given   int
}

func (p *pool) Next() (load.Prompt, error) {
	next := p.prompts[p.given%len(p.prompts)]
	next.Repeated = p.given >= len(p.prompts)
	p.given++
	return next, nil
}
