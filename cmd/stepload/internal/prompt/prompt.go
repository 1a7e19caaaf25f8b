// Package prompt supplies text to a workload: prompts from files, and random text of an
// exact length. All tokenising is done before the run starts.
package prompt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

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

const (
	openEndedPool = 10_000
	shortRun      = 100 // requests, in a run with no count or duration
	// reporterSeparator stands between the prompts in the file that reporter.py writes.
	reporterSeparator = "***********************************"
)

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
	Added    int     // the special tokens that count towards each prompt
	Warn     func(format string, args ...any)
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

// Read returns as many of the file's prompts as the run needs, and one at least.
func (o Options) Read(ctx context.Context, setup Setup) ([]load.Prompt, error) {
	s := &sampler{size: cmp.Or(o.MaxPrompts, setup.demand()), counter: setup.Counter, added: setup.Added}
	if o.Class != "" {
		s.class, _ = findClass(o.Class)
		if s.counter == nil {
			return nil, errors.New("--prompt-class selects by length in tokens, so it needs --tokenizer")
		}
	}
	sample, err := o.sample(ctx, s, setup)
	at, ok := errors.AsType[lineError](err)
	if ok {
		return nil, fmt.Errorf("%s:%d: %w", o.Prompts, at.line, at.error)
	}
	switch {
	case err != nil:
		return nil, err
	case len(sample) == 0 && s.class != nil:
		return nil, fmt.Errorf("%s has no prompt of %d to %d tokens, as --prompt-class %s needs", o.Prompts, s.class.minPrompt, s.class.maxPrompt, o.Class)
	case len(sample) == 0:
		return nil, fmt.Errorf("%s holds no prompts", o.Prompts)
	}
	if !setup.Workload.OutputTokens.IsZero() {
		for i := range sample {
			sample[i].dropReplies()
		}
	}
	if s.counter == nil && slices.ContainsFunc(sample, drawn.needsReplyLength) {
		return nil, fmt.Errorf("%s: the length of each reply is its request's output length, so give --tokenizer, or --output-tokens", o.Prompts)
	}
	return s.measure(ctx, sample)
}

func (o Options) sample(ctx context.Context, s *sampler, setup Setup) ([]drawn, error) {
	f, err := table.Open(ctx, o.Prompts)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	file, kind, err := o.newReader(f, setup.Workload, func(warning string) { setup.Warn("%s: %s", o.Prompts, warning) })
	if err != nil {
		return nil, fmt.Errorf("%s: %w", o.Prompts, err)
	}
	if o.Shuffle || kind == shareGPTFile || setup.Worker != 0 {
		s.random = rand.New(rand.NewPCG(uint64(setup.Workload.Seed), uint64(setup.Worker)))
	}
	sample, err := s.sample(ctx, file)
	switch {
	case kind == textFile && o.Separator == "" && slices.ContainsFunc(sample, func(d drawn) bool { return strings.Contains(d.text, reporterSeparator) }):
		setup.Warn("%s is read as one prompt a line; if asterisks separate its prompts, give --prompt-separator '%s'", o.Prompts, reporterSeparator)
	case kind == fieldFile && s.empty > 0:
		setup.Warn("%s: left out for having no text: %d of its entries", o.Prompts, s.empty)
	}
	return sample, err
}

// demand returns how many prompts the run may use.
func (s Setup) demand() int {
	w := s.Workload
	requests := float64(w.Requests)
	switch rate := max(w.Rate, w.RampTo); {
	case s.Endless, w.Requests == 0 && w.Duration > 0 && (rate == 0 || math.IsInf(rate, 1)):
		return openEndedPool
	case w.Requests == 0 && w.Duration > 0:
		requests = rate * w.Duration.Seconds()
	case w.Requests == 0:
		requests = shortRun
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

const (
	maxWords = 4096
	minWords = 16 // with fewer, random prompts would share their first blocks by chance
)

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

func singleTokenWords(ctx context.Context, counter Counter) (words []string, err error) {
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
func candidates(counter Counter) []string {
	local, ok := counter.(*Tokenizer)
	if ok {
		return local.Words()
	}
	common, _ := load.Words([]load.Part{{Tokens: maxWords}})
	return slices.Compact(slices.Sorted(strings.FieldsSeq(common)))
}
