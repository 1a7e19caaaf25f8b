// Package legacy has the flags and the output of benchmark_throughput.py.
package legacy

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/tokenizer"
	"stepcheck/projector/load"
)

// Run does the script's job.
func Run(ctx context.Context, env *cli.Env, o Options) error {
	err := o.check()
	if err != nil {
		return err
	}
	prompts, err := o.prompts(ctx, env)
	if err == nil {
		err = o.truncate(env.Stdout, prompts)
	}
	if err != nil {
		return err
	}
	if o.PrintLens {
		_, err := io.WriteString(env.Stdout, lengthsAndExit(prompts))
		return err
	}
	log, err := os.OpenFile(o.Results, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return fmt.Errorf("--results_filename: %w", err)
	}
	return cmp.Or(o.benchmark(ctx, env, prompts, log), log.Close())
}

func (o Options) benchmark(ctx context.Context, env *cli.Env, prompts list, log io.Writer) error {
	fmt.Fprint(env.Stdout, o.opening(prompts))
	show, clearProgress := drive.ShowProgress(env)
	s, err := drive.Run(ctx, o.run(len(prompts)), drive.Setup{Source: &prompts, Warn: env.Warnf, Progress: show})
	clearProgress()
	err = cmp.Or(err, ctx.Err())
	if err != nil { // the line has no way to say that a run is partial
		return err
	}
	if s.Completed == 0 {
		return results.Verdict(s, o.FailOnError)
	}
	for _, warning := range s.Warnings {
		env.Warnf("%s", warning.Message)
	}
	for _, failure := range s.Failures {
		env.Warnf("%d of %d requests failed: %s", failure.Count, len(s.Requests), failure.Example)
	}
	if !s.TokenRate().Known {
		return fmt.Errorf("the tokenizer %s could not count every reply", o.Tokenizer)
	}
	line := o.resultsLine(s)
	_, logErr := io.WriteString(log, line)
	_, err = io.WriteString(env.Stdout, o.received(s)+line+table(s))
	return cmp.Or(logErr, err, results.Verdict(s, o.FailOnError))
}

// A list is a [load.Source] that gives each of its prompts once.
type list []load.Prompt

func (l *list) Next() (load.Prompt, error) {
	if len(*l) == 0 {
		return load.Prompt{}, io.EOF
	}
	next := (*l)[0]
	*l = (*l)[1:]
	return next, nil
}

// prompts makes every request's prompt and lengths.
func (o Options) prompts(ctx context.Context, env *cli.Env) (list, error) {
	counter, err := tokenizer.Load(ctx, o.Tokenizer)
	if err != nil {
		return nil, fmt.Errorf("%w; --tokenizer names another", err)
	}
	var prompts list
	var compose load.Composer
	if o.Random {
		prompts = make(list, o.Count)
		compose, err = prompt.NewComposer(ctx, counter, counter.Added())
	} else {
		all := prompt.Options{Prompts: o.PromptsFile, MaxPrompts: math.MaxInt32}
		prompts, err = all.Read(ctx, prompt.Setup{Counter: counter, Added: counter.Added(), Warn: env.Warnf})
	}
	if err != nil {
		return nil, err
	}
	return prompts, o.draw(ctx, prompts, compose)
}

// draw gives each prompt its output length and, with a composer, its random text. The lengths
// are the same on every run, but the text is not, or a second run would hit the prefix cache.
func (o Options) draw(ctx context.Context, prompts list, compose load.Composer) error {
	options, err := o.lengths(len(prompts))
	if err != nil {
		return err
	}
	lengths, err := load.New(ctx, options, load.Setup{Salt: rand.Uint64()})
	for i := 0; err == nil && i < len(prompts); i++ {
		var r load.Request
		r, err = lengths.Next()
		prompts[i].OutputTokens = r.OutputTokens
		if err == nil && compose != nil {
			prompts[i].Tokens = r.PromptTokens
			prompts[i].Text, err = compose(r.Parts())
		}
	}
	return err
}

// truncate shortens the outputs that do not fit, and says so in the script's words.
func (o Options) truncate(out io.Writer, prompts list) error {
	limit := o.MaxLength
	if o.Random { // the script does not measure a file's prompts
		limit = cmp.Or(limit, scriptMaxLength)
	}
	for i, p := range prompts {
		switch {
		case limit == 0 || p.Tokens+p.OutputTokens <= limit:
		case p.Tokens >= limit:
			return fmt.Errorf("a prompt of %d tokens leaves no room for output within %d; raise --max-model-len", p.Tokens, limit)
		default:
			fmt.Fprintf(out, "truncating long prompt+gen_len prompt_len=%d gen_len=%d\n", p.Tokens, p.OutputTokens)
			prompts[i].OutputTokens = limit - p.Tokens
		}
	}
	return nil
}
