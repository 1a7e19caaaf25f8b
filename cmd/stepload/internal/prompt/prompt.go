// Package prompt supplies text to a workload: prompts from files, and random text of an
// exact length. All tokenising is done before the run starts.
package prompt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/samber/lo"
	"golang.org/x/sync/errgroup"

	"stepcheck/model/document"
	"stepcheck/parse/table"
	"stepcheck/projector/load"
)

// Options are the flags for a tokenizer and for real prompts, and their keys in a plan.
type Options struct {
	Tokenizer  string `yaml:"tokenizer,omitempty" group:"Text" placeholder:"NAME|PATH" help:"A tokenizer.json, its folder, a Hugging Face name, or 'server' for its /tokenize. It counts what the server does not, and makes random prompts text."`
	Prompts    string `yaml:"prompts,omitempty" group:"Text" placeholder:"FILE" help:"Send the prompts of a file: text, CSV, or JSON such as chat messages, ShareGPT, Alpaca, MT-Bench or an OpenAI batch."`
	Separator  string `yaml:"prompt-separator,omitempty" group:"Text" name:"prompt-separator" placeholder:"TEXT" help:"What stands between the prompts of a text file (default: a line break)."`
	Class      string `yaml:"prompt-class,omitempty" group:"Text" name:"prompt-class" placeholder:"IN-OUT" help:"Take only short, medium or long prompts, and ask for short, medium or long outputs, as in short-long."`
	Shuffle    bool   `yaml:"shuffle,omitempty" group:"Text" help:"Draw the prompts at random, by --seed. ShareGPT's always are."`
	MaxPrompts int    `yaml:"max-prompts,omitempty" group:"Text" placeholder:"N" help:"Load at most this many, then repeat them (default: as many as the run needs, or 10,000 if that is open)."`
}

// FromServer is the tokenizer's name that stands for the server's /tokenize.
const FromServer = "server"

// Check reports what is wrong with the options, without reading a file.
func (o Options) Check(w load.Options) error {
	switch {
	case o.MaxPrompts < 0:
		return errors.New("--max-prompts cannot be negative")
	case o.Prompts == "" && (o.Separator != "" || o.Class != "" || o.Shuffle || o.MaxPrompts > 0):
		return errors.New("--prompt-class, --prompt-separator, --shuffle and --max-prompts need --prompts")
	case o.Prompts != "" && (!w.PromptTokens.IsZero() || w.Trace != "" || w.PrefixTokens > 0):
		return errors.New("--prompt-tokens, --prefix-tokens and --trace describe random prompts, so they cannot be used with --prompts")
	case o.Class != "":
		_, err := findClass(o.Class)
		return err
	}
	return nil
}

// Setup is what reading prompts needs besides the options.
type Setup struct {
	Workload load.Options
	Worker   int     // of a distributed test; each draws its own sample
	Endless  bool    // the count of requests is open, whatever Workload says
	Counter  Counter // may be nil
	Added    int     // the special tokens that count towards each prompt; 0 without a Counter
	Warn     func(format string, args ...any)
}

// LocalTokenizer loads the one that is named. It is nil, with no error, if that is none or the server's.
func (o Options) LocalTokenizer(ctx context.Context) (*Tokenizer, error) {
	if o.Tokenizer == "" || o.Tokenizer == FromServer {
		return nil, nil
	}
	return LoadTokenizer(ctx, o.Tokenizer)
}

// Source loads the prompts of the file that the options name. It is nil if they name none.
func (o Options) Source(ctx context.Context, setup Setup) (load.Source, error) {
	err := o.Check(setup.Workload)
	if err != nil || o.Prompts == "" {
		return nil, err
	}
	prompts, err := o.Read(ctx, setup)
	if err != nil {
		return nil, err
	}
	return Cycle(prompts), nil
}

// Cycle returns a source that goes through the prompts, and then starts again.
func Cycle(prompts []load.Prompt) load.Source { return &pool{prompts: prompts} }

type pool struct {
	prompts []load.Prompt
	given   int
}

func (p *pool) Next() (load.Prompt, error) {
	next := p.prompts[p.given%len(p.prompts)]
	next.Repeated, p.given = p.given >= len(p.prompts), p.given+1
	return next, nil
}

// A sampler takes some of a file's prompts, in memory that does not depend on the file's size.
type sampler struct {
	Options
	Setup
	class *class // nil takes any length
	empty int    // entries without text, of those that were looked at
}

// Read returns as many of the file's prompts as the run needs, and one at least.
func (o Options) Read(ctx context.Context, setup Setup) ([]load.Prompt, error) {
	s := &sampler{Options: o, Setup: setup}
	s.class, _ = findClass(o.Class)
	if s.class != nil && s.Counter == nil {
		return nil, errors.New("--prompt-class selects by length in tokens, so it needs --tokenizer")
	}
	sample, err := s.read(ctx)
	switch {
	case err != nil:
		return nil, cmp.Or(ctx.Err(), err)
	case len(sample) == 0 && s.class != nil:
		return nil, fmt.Errorf("%s has no prompt of %d to %d tokens, as --prompt-class %s needs", o.Prompts, s.class.minPrompt, s.class.maxPrompt, o.Class)
	case len(sample) == 0:
		return nil, fmt.Errorf("%s holds no prompts", o.Prompts)
	case s.Counter == nil && lo.SomeBy(sample, func(e entry) bool { return s.needsLength(e, e.turns[0]) }):
		return nil, fmt.Errorf("%s: the length of each reply is its request's output length, so give --tokenizer, or --output-tokens", o.Prompts)
	}
	// All is counted before the run, so that no send waits for it; and several at once, since a server may be counting.
	prompts := make([]load.Prompt, len(sample))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for i, e := range sample {
		group.Go(func() error { return s.measure(ctx, e, &prompts[i]) })
	}
	return prompts, group.Wait()
}

func (s *sampler) read(ctx context.Context) ([]entry, error) {
	// reporterSeparator stands between the prompts in the file that reporter.py writes.
	const reporterSeparator = "***********************************"
	f, err := table.Open(ctx, s.Prompts)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	file, shareGPT, err := s.newReader(f)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", s.Prompts, err)
	}
	draw := func() float64 { return 0 }
	if s.Shuffle || shareGPT || s.Worker != 0 {
		draw = rand.New(rand.NewPCG(uint64(s.Workload.Seed), uint64(s.Worker))).Float64
	}
	sample, err := s.sample(ctx, file, draw)
	switch _, isText := file.(*textReader); {
	case err != nil:
		return nil, fmt.Errorf("%s:%d: %w", s.Prompts, file.Line(), err)
	case isText && s.Separator == "" && lo.SomeBy(sample, func(e entry) bool { return strings.Contains(e.turns[0].text, reporterSeparator) }):
		s.Warn("%s is read as one prompt a line; if asterisks separate its prompts, give --prompt-separator '%s'", s.Prompts, reporterSeparator)
	case !isText && !shareGPT && s.empty > 0:
		s.Warn("%s: left out for having no text: %d of its entries", s.Prompts, s.empty)
	}
	return sample, nil
}

// sample keeps the entries that draw the lowest keys. Random keys give a uniform sample in random order, and zeros the first entries.
func (s *sampler) sample(ctx context.Context, file reader, draw func() float64) (kept []entry, _ error) {
	size := cmp.Or(s.MaxPrompts, s.demand())
	lowest := func() []entry {
		slices.SortStableFunc(kept, func(a, b entry) int { return cmp.Compare(a.key, b.key) })
		return slices.Delete(kept, min(size, len(kept)), len(kept))
	}
	for cutoff := 1.0; len(kept) < size || kept[size-1].key > 0; { // a key from the cutoff up can no longer be among the lowest
		err := cmp.Or(ctx.Err(), file.Next())
		key := draw()
		if err == nil && key < cutoff {
			kept, err = s.consider(ctx, file, key, kept)
		}
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if len(kept) > size+size/4 {
			kept = lowest()
			cutoff = kept[size-1].key
		}
	}
	return lowest(), nil
}

// consider reads the current entry, and appends it if it is wanted.
func (s *sampler) consider(ctx context.Context, file reader, key float64, kept []entry) ([]entry, error) {
	e, err := file.entry()
	e.key = key
	switch text := lo.FirstOrEmpty(e.turns).text; {
	case err != nil:
	case strings.TrimSpace(text) == "":
		s.empty++
	case s.class == nil:
		return append(kept, e), nil
	case len(text)+s.Added >= s.class.minPrompt-1: // a token has a byte at least, but for a space that may be put in front
		var tokens int
		tokens, err = s.Counter.Count(ctx, text)
		e.outputTokens = s.class.output
		if tokens+s.Added >= s.class.minPrompt && tokens+s.Added <= s.class.maxPrompt {
			return append(kept, e), err
		}
	}
	return kept, err
}

// needsLength reports whether only the length of a turn's reply tells how much output to ask for.
func (s *sampler) needsLength(e entry, turn exchange) bool {
	return turn.reply != "" && e.outputTokens == 0 && s.Workload.OutputTokens.IsZero()
}

func (s *sampler) measure(ctx context.Context, e entry, p *load.Prompt) (err error) {
	count := func(text string) (n int) {
		if s.Counter != nil && err == nil {
			n, err = s.Counter.Count(ctx, text)
		}
		return n
	}
	err = ctx.Err()
	turns := lo.Map(e.turns, func(x exchange, _ int) load.Turn {
		turn := load.Turn{Text: x.text, Tokens: count(x.text), OutputTokens: e.outputTokens}
		if s.needsLength(e, x) {
			turn.OutputTokens = count(x.reply)
		}
		return turn
	})
	*p = load.Prompt{Text: turns[0].Text, Tokens: turns[0].Tokens + s.Added, Messages: e.messages, OutputTokens: turns[0].OutputTokens, Later: turns[1:]}
	return err
}

// demand returns how many prompts the run may use.
func (s Setup) demand() int {
	w := s.Workload
	requests := float64(cmp.Or(w.Requests, 100)) // as in a run with no count or duration
	switch rate := max(w.Rate, w.RampTo); {
	case s.Endless, w.Requests == 0 && w.Duration > 0 && (rate == 0 || math.IsInf(rate, 1)):
		return 10_000
	case w.Requests == 0 && w.Duration > 0:
		requests = rate * w.Duration.Seconds()
	}
	// The margin is for chance arrivals, and for prompts that are skipped as too long.
	return int(min(1.25*requests+100+float64(w.Warmup), math.MaxInt32))
}

// A class selects prompts by length, and fixes the length of their output.
type class struct{ minPrompt, maxPrompt, output int }

// classes are named input-output. The lengths are those of reporter.py.
var classes = map[string]class{
	"short-short": {241, 289, 96}, "short-medium": {241, 289, 256}, "short-long": {241, 289, 1024},
	"medium-short": {1001, 1099, 96}, "medium-medium": {1001, 1099, 256}, "medium-long": {1001, 1099, 600},
	"long-short": {8001, 8199, 5}, "long-medium": {8001, 8199, 256}, "long-long": {8001, 8199, 600},
}

// findClass takes a class's name, or its two initials.
func findClass(name string) (*class, error) {
	for full, c := range classes {
		_, output, _ := strings.Cut(full, "-")
		if strings.EqualFold(name, full) || strings.EqualFold(name, full[:1]+output[:1]) {
			return &c, nil
		}
	}
	return nil, document.Unknown("--prompt-class", name, slices.Sorted(maps.Keys(classes)))
}

// NewComposer returns a writer of random text that has exactly the length asked for, with the
// special tokens that a server adds to it, of which there are added.
//
// Random token ids do not survive being decoded and encoded again. So the text is made of
// words that are one token each, wherever they stand, and no prompt needs to be tokenised.
func NewComposer(ctx context.Context, counter Counter, added int) (load.Composer, error) {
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

// singleTokenWords tries the vocabulary's own words or, where a server counts, common English ones.
func singleTokenWords(ctx context.Context, counter Counter) (words []string, err error) {
	const maxWords = 4096
	common, _ := load.Words([]load.Part{{Tokens: maxWords}})
	candidates := slices.Compact(slices.Sorted(strings.FieldsSeq(common)))
	local, hasVocabulary := counter.(*Tokenizer)
	if hasVocabulary {
		candidates = local.Words()
	}
	for _, word := range candidates {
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
	if len(words) < 16 { // with fewer, random prompts would share their first blocks by chance
		return nil, errors.New("the tokenizer has too few whole words to write random text with; use --prompts")
	}
	return words, nil
}
