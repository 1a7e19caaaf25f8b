package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
)

// legacyCmd are the script's flags, and three for what it has built in.
type legacyCmd struct {
	Backend     string `required:"" enum:"HfTextGenerationInference,vLLM,NaiveHfPipeline,RayGen,FasterTransformer" placeholder:"NAME" help:"One of ${enum}."`
	Port        int    `required:"" placeholder:"N" help:"The server's port."`
	Results     string `name:"results_filename" default:"log" placeholder:"FILE" help:"The file to append the results line to (default: ${default})."`
	Latencies   bool   `name:"log_latencies" help:"Add every request's latencies to that line."`
	FailOnError bool   `name:"fail_on_response_failure" help:"Exit with status 1 if a request fails."`
	Verbose     bool   `short:"v" help:"Print the lengths asked for and received."`
	PrintLens   bool   `name:"print-generation-lens-and-exit" help:"Print the lengths, and send nothing."`

	Distribution string  `group:"Arrivals" enum:"burst,uniform,poisson" default:"burst" placeholder:"KIND" help:"burst (default), uniform or poisson."`
	QPS          float64 `group:"Arrivals" name:"qps" default:"5" placeholder:"R" help:"Requests a second, unless in a burst (default: ${default})."`

	PromptsFile string `group:"Prompts" name:"prompts_filename" placeholder:"FILE" help:"Send each prompt of this file: a JSON string a line, or any form that run takes."`
	Random      bool   `group:"Prompts" name:"gen_random_prompts" help:"Send random text instead."`
	Count       int    `group:"Prompts" name:"random_prompt_count" placeholder:"N" help:"How many random prompts."`
	PromptMean  int    `group:"Prompts" name:"random_prompt_lens_mean" placeholder:"N" help:"Their mean length in tokens."`
	PromptRange int    `group:"Prompts" name:"random_prompt_lens_range" placeholder:"N" help:"The width of the range of their lengths."`

	FixedOutput int    `group:"Outputs" name:"fixed_max_tokens" placeholder:"N" help:"Ask for this many tokens."`
	Variable    bool   `group:"Outputs" name:"allow_variable_generation_length" help:"Draw the lengths instead."`
	OutputMean  int    `group:"Outputs" name:"variable_response_lens_mean" placeholder:"N" help:"Their mean."`
	OutputRange int    `group:"Outputs" name:"variable_response_lens_range" placeholder:"N" help:"The width of a uniform range, or the cap of an exponential."`
	OutputShape string `group:"Outputs" name:"variable_response_lens_distribution" enum:"uniform,exponential,capped_exponential" default:"uniform" placeholder:"KIND" help:"uniform (default), exponential or capped_exponential."`

	Host      string `group:"Fixed in the script" default:"localhost" placeholder:"NAME" help:"The server's host (default: ${default})."`
	Tokenizer string `group:"Fixed in the script" default:"facebook/opt-13b" placeholder:"NAME|PATH" help:"A tokenizer.json, its folder or a Hugging Face name (default: ${default})."`
	MaxLength int    `group:"Fixed in the script" name:"max-model-len" placeholder:"N" help:"Shorten an output to fit this length with its prompt (default: 2048 for random prompts)."`
}

const mostPromptTokens = 100e6

// The script's constants.
const (
	scriptSeed        = 0xCADE
	scriptMaxLength   = 2048
	scriptTimeout     = 6 * time.Hour
	scriptTemperature = 0.2 // for vLLM alone
)

var backends = map[string]string{
	"HfTextGenerationInference": "tgi", "vLLM": "vllm", "NaiveHfPipeline": "naive-hf",
	"RayGen": "raygen", "FasterTransformer": "fastertransformer",
}

func (o legacyCmd) check() error {
	switch {
	case o.Port < 1 || o.Port > 65535:
		return errors.New("--port must be from 1 to 65535")
	case o.Distribution != "burst" && !(o.QPS > 0):
		return errors.New("--qps must be above 0")
	case o.Random == (o.PromptsFile != ""):
		return errors.New("give either --prompts_filename or --gen_random_prompts")
	case o.Random && (o.Count < 1 || o.PromptMean < 2):
		return errors.New("--gen_random_prompts needs a --random_prompt_count of 1 or more, and a --random_prompt_lens_mean of 2 or more")
	case o.Count > metrics.MostKept || float64(o.Count)*(float64(o.PromptMean)+float64(o.PromptRange)/2) > mostPromptTokens:
		return errors.New("the prompts are made in advance, up to a million of them and 100 million tokens; 'stepload run' takes more")
	case o.Variable == (o.FixedOutput != 0) || o.FixedOutput < 0:
		return errors.New("give either --allow_variable_generation_length or a --fixed_max_tokens of 1 or more")
	case o.Variable && o.OutputMean < 1:
		return errors.New("--allow_variable_generation_length needs a --variable_response_lens_mean of 1 or more")
	case o.Variable && o.OutputShape != "uniform" && o.OutputRange < 1:
		return errors.New("exponential lengths need their cap as --variable_response_lens_range")
	case o.PromptRange < 0 || o.OutputRange < 0 || o.MaxLength < 0:
		return errors.New("a range or a length cannot be negative")
	}
	return nil
}

// lengths returns the workload that draws the lengths of count requests.
func (o legacyCmd) lengths(count int) (w load.Options, err error) {
	around := func(mean, width, least int) string {
		return fmt.Sprintf("%d-%d", max(mean-width/2, least), mean+width/2)
	}
	output := strconv.Itoa(o.FixedOutput)
	if o.Variable {
		output = map[string]string{
			"uniform":            around(o.OutputMean, o.OutputRange, 1),
			"exponential":        fmt.Sprintf("exp:%d,%d", o.OutputMean, o.OutputRange),
			"capped_exponential": fmt.Sprintf("capped-exp:%d,%d", o.OutputMean, o.OutputRange),
		}[o.OutputShape]
	}
	w = load.Options{Requests: count, Seed: scriptSeed}
	w.OutputTokens, err = load.ParseLength(output)
	if err == nil && o.Random {
		w.PromptTokens, err = load.ParseLength(around(o.PromptMean, o.PromptRange, 2)) // a start token and a word
	}
	return w, err
}

// run returns the run that sends count requests as the script does: unstreamed, and free to end early.
func (o legacyCmd) run(count int) drive.Options {
	run := drive.Options{
		Server: backend.Options{
			URL: net.JoinHostPort(o.Host, strconv.Itoa(o.Port)), Backend: backends[o.Backend], Timeout: scriptTimeout, Stream: new(false)},
		Workload: load.Options{Requests: count, Arrival: o.Distribution, Seed: scriptSeed},
		Text:     prompt.Options{Tokenizer: o.Tokenizer},
	}
	if o.Distribution != "burst" {
		run.Workload.Rate = o.QPS
	}
	if o.Backend == "vLLM" {
		run.Server.Temperature, run.Server.IgnoreEOS = new(scriptTemperature), new(false)
	}
	return run
}

func (legacyCmd) Help() string {
	return `It appends the script's line to the results file, and prints that line and the script's table. Unlike the script, it reads the replies of all five servers, and does not count an echoed prompt as output.

Example:

  stepload legacy --backend vLLM --port 8000 --tokenizer facebook/opt-13b \
    --gen_random_prompts --random_prompt_count 1000 \
    --random_prompt_lens_mean 512 --random_prompt_lens_range 0 --fixed_max_tokens 128`
}

// Run does the script's job.
func (o legacyCmd) Run(ctx context.Context, env *cli.Env) error {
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
		_, err := fmt.Fprintf(env.Stdout, "prompt_lens=%s\nresponse_lens=%s\nExiting...\n", pyInts(prompts, promptLength), pyInts(prompts, outputLength))
		return err
	}
	log, err := os.OpenFile(o.Results, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return fmt.Errorf("--results_filename: %w", err)
	}
	return cmp.Or(o.benchmark(ctx, env, prompts, log), log.Close())
}

func (o legacyCmd) benchmark(ctx context.Context, env *cli.Env, prompts []load.Prompt, log io.Writer) error {
	fmt.Fprint(env.Stdout, o.opening(prompts))
	s, err := drive.Run(ctx, o.run(len(prompts)), drive.Setup{Source: prompt.Cycle(prompts), Warn: env.Warnf, Status: env.Status})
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
	good := lo.Filter(s.Requests, func(r metrics.Request, _ int) bool { return r.Cause == "" })
	slices.SortStableFunc(good, func(a, b metrics.Request) int { return cmp.Compare(a.End, b.End) })
	if o.Verbose {
		fmt.Fprintf(env.Stdout, "check_len actual %s\ncheck_len expect %s\n",
			pySorted(good, func(r metrics.Request) int { return r.OutputTokens.Value }), pySorted(good, func(r metrics.Request) int { return r.AskedOutput }))
	}
	line := o.resultsLine(s, good)
	_, logErr := io.WriteString(log, line)
	_, err = io.WriteString(env.Stdout, line+prettyTable(s))
	return cmp.Or(logErr, err, results.Verdict(s, o.FailOnError))
}

// prompts makes every request's prompt and lengths.
func (o legacyCmd) prompts(ctx context.Context, env *cli.Env) (prompts []load.Prompt, err error) {
	counter, err := prompt.LoadTokenizer(ctx, o.Tokenizer)
	if err != nil {
		return nil, fmt.Errorf("%w; --tokenizer names another", err)
	}
	var compose load.Composer
	if o.Random {
		prompts = make([]load.Prompt, o.Count)
		compose, err = prompt.NewComposer(ctx, counter, counter.Added())
	} else {
		all := prompt.Options{Prompts: o.PromptsFile, MaxPrompts: metrics.MostKept + 1}
		prompts, err = all.Read(ctx, prompt.Setup{Counter: counter, Added: counter.Added(), Warn: env.Warnf})
	}
	if err != nil || len(prompts) > metrics.MostKept {
		return nil, cmp.Or(err, fmt.Errorf("%s has over a million prompts; 'stepload run --prompts' takes more", o.PromptsFile))
	}
	return prompts, o.draw(ctx, prompts, compose)
}

// draw gives each prompt its output length and, with a composer, its random text. The lengths
// are the same on every run, but the text is not, or a second run would hit the prefix cache.
func (o legacyCmd) draw(ctx context.Context, prompts []load.Prompt, compose load.Composer) error {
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
func (o legacyCmd) truncate(out io.Writer, prompts []load.Prompt) error {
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

func promptLength(p load.Prompt) int { return p.Tokens }
func outputLength(p load.Prompt) int { return p.OutputTokens }

func (o legacyCmd) opening(prompts []load.Prompt) string {
	text, qps := "", o.QPS
	if o.Verbose {
		text = fmt.Sprintf("prompt lens %s\nresponse lens %s\ntotal tokens %s\n",
			pyInts(prompts, promptLength), pyInts(prompts, outputLength), pySorted(prompts, func(p load.Prompt) int { return p.Tokens + p.OutputTokens }))
	}
	if o.Distribution == "burst" {
		qps = math.Inf(1)
	}
	return text + fmt.Sprintf("Starting with backend=%s, num_prompts=%d, allow_variable_generation_length=%s\ntraffic distribution=%s, qps=%s\n",
		o.Backend, len(prompts), lo.Capitalize(strconv.FormatBool(o.Variable)), o.Distribution, pyFloat(qps))
}

func (o legacyCmd) resultsLine(s *metrics.Summary, good []metrics.Request) string {
	var latencies, perToken []float64
	for _, r := range good {
		latency := float64((r.End - r.Sent).Microseconds()) / 1e6
		latencies = append(latencies, latency)
		if r.OutputTokens.Value > 0 {
			perToken = append(perToken, latency/float64(r.OutputTokens.Value))
		}
	}
	line := fmt.Sprintf("backend %s dur_s %.2f tokens_per_s %.2f qps %.2f successful_responses %d prompt_token_count %d response_token_count %d, median_token_latency=%s, median_e2e_latency=%s",
		o.Backend, s.Duration.Seconds(), s.TokenRate().Value, s.RequestRate().Value, s.Completed,
		s.InputTokens.Value, s.OutputTokens.Value, pyFloat(median(perToken)), pyFloat(median(latencies)))
	if o.Latencies {
		line += fmt.Sprintf(" all_e2e_latencies=%s all_per_token_latencies=%s", pyList(latencies, pyFloat), pyList(perToken, pyFloat))
	}
	return line + "\n"
}

func median(values []float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// prettyTable is laid out as by Python's PrettyTable.
func prettyTable(s *metrics.Summary) string {
	rule, heads, cells := "+", "|", "|"
	add := func(head string, value float64) {
		cell := fmt.Sprintf("%*.3f", len(head), value)
		rule, heads, cells = rule+strings.Repeat("-", len(cell)+2)+"+", heads+fmt.Sprintf(" %*s |", len(cell), head), cells+" "+cell+" |"
	}
	add("Total Time (s)", s.Duration.Seconds())
	for _, p := range []float64{50, 90, 99} {
		add(fmt.Sprintf("Query Time (%g%%ile)", p), s.E2EL.Percentile(p)/1000)
	}
	add("Query/sec", s.RequestRate().Value)
	add("Token/sec", s.TokenRate().Value)
	return strings.Join([]string{rule, heads, rule, cells, rule, ""}, "\n")
}

// pyFloat writes a number that is not negative as Python's repr does.
func pyFloat(x float64) string {
	switch {
	case math.IsNaN(x):
		return "nan"
	case math.IsInf(x, 1):
		return "inf"
	case x != 0 && x < 1e-4 || x >= 1e16:
		return strconv.FormatFloat(x, 'e', -1, 64)
	case x == math.Trunc(x):
		return strconv.FormatFloat(x, 'f', 1, 64)
	}
	return strconv.FormatFloat(x, 'f', -1, 64)
}

func pyInts[T any](items []T, value func(T) int) string {
	return pyList(items, func(item T) string { return strconv.Itoa(value(item)) })
}

func pySorted[T any](items []T, value func(T) int) string {
	return pyInts(slices.SortedFunc(slices.Values(items), func(a, b T) int { return value(a) - value(b) }), value)
}

func pyList[T any](values []T, format func(T) string) string {
	return "[" + strings.Join(lo.Map(values, func(v T, _ int) string { return format(v) }), ", ") + "]"
}
