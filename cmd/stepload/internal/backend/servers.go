package backend

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strconv"
	"strings"
	"unicode"

	"github.com/samber/lo"
	"github.com/tidwall/gjson"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

func plainFields(c *Config, call *Call) Fields {
	return Fields{"prompt": call.Text, "max_tokens": call.OutputTokens, "stream": c.Streaming}
}

// vLLM's demonstration server passes every field but two to SamplingParams, and fails on one that it
// does not know. Each reply, and each message of a stream, repeats the prompt and all the output so far.

func openVLLM(_ context.Context, c *Config) error {
	switch {
	case c.BeamSearch && (c.Temperature != nil && !c.greedy() || c.TopP != nil || c.TopK != nil):
		return c.cannot("--beam-search: it does not sample, so leave out --temperature, --top-p and --top-k")
	case !c.BeamSearch && c.BestOf > 1 && c.greedy():
		return c.cannot("--best-of: at temperature 0 all sequences are the same")
	}
	return nil
}

func vllmFields(c *Config, call *Call) Fields {
	f := plainFields(c, call)
	if c.FullReply {
		// The output is counted from its text, which must then show the ends of sequence too.
		f["ignore_eos"], f["skip_special_tokens"], f["spaces_between_special_tokens"] = true, false, false
	}
	if c.BestOf > 1 {
		f["best_of"] = c.BestOf
	}
	if c.BeamSearch {
		f["use_beam_search"], f["temperature"] = true, 0
	}
	return c.withSampling(f)
}

var errNoEcho = Failf(record.Malformed, "the reply does not start with the prompt, as this server's replies do")

func readVLLM(x *Exchange, m gjson.Result) error {
	text := m.Get("text.0")
	output, echoed := strings.CutPrefix(text.Str, x.call.Text)
	switch {
	case text.Type != gjson.String:
		return malformed(m.Raw)
	case !echoed:
		return errNoEcho
	}
	x.OutputTokens = countOf(m.Get("num_output_tokens_cf")) // from a server that was patched to count
	return x.outputSoFar(output)
}

// Text Generation Inference streams one token an event, and the last one has the whole text.

func describeTGI(ctx context.Context, c *Config) (Server, error) {
	info, err := c.ask(ctx, c.generateRoute("/info"), nil)
	return Server{Model: info.Get("model_id").Str, MaxLength: countOf(info.Get("max_total_tokens")).Value}, err
}

func openTGI(_ context.Context, c *Config) error {
	switch {
	case c.BestOf > 1 && (c.greedy() || c.SamplingSeed != nil):
		return c.cannot("--best-of: it needs sampling, with no --sampling-seed")
	case lo.FromPtr(c.SamplingSeed) < 0:
		return c.cannot("--sampling-seed: it cannot be negative")
	case c.Streaming:
		c.endpoint = c.generateRoute("/generate_stream")
	}
	return nil
}

// tgiFields leaves out the neutral values, which TGI refuses: temperature 0, top-p 1, top-k 0.
func tgiFields(c *Config, call *Call) Fields {
	p := c.withSampling(Fields{"max_new_tokens": call.OutputTokens, "details": true})
	if c.BestOf > 1 {
		p["best_of"] = c.BestOf
	}
	if c.BestOf > 1 || c.Temperature != nil {
		p["do_sample"] = !c.greedy()
	}
	for name, neutral := range map[string]bool{"temperature": false, "top_p": lo.FromPtr(c.TopP) == 1, "top_k": lo.FromPtr(c.TopK) <= 0} {
		if neutral || c.greedy() { // any of the three would turn sampling on
			delete(p, name)
		}
	}
	return Fields{"inputs": call.Text, "parameters": p}
}

func readTGI(x *Exchange, m gjson.Result) error {
	token, text := m.Get("token"), m.Get("generated_text")
	x.unfinished = text.Type != gjson.String
	if !x.unfinished {
		x.Finish, x.OutputTokens = m.Get("details.finish_reason").Str, countOf(m.Get("details.generated_tokens"))
		x.PromptTokens = cmp.Or(countOf(m.Get("details.input_length")), x.PromptTokens)
	}
	if token.IsObject() {
		return x.Output(token.Get("text").Str, 1)
	}
	return x.outputAt(m, "generated_text")
}

// The HTTP server in front of SAX answers with a list of text and score pairs.

func openSAX(_ context.Context, c *Config) error {
	if c.Model == "" {
		return errors.New("the sax backend needs --model, such as /sax/test/llama7b")
	}
	return nil
}

func saxFields(c *Config, call *Call) Fields {
	inputs := Fields{"per_example_max_decode_steps": call.OutputTokens}
	set(inputs, "temperature", c.Temperature)
	set(inputs, "per_example_top_p", c.TopP)
	set(inputs, "per_example_top_k", c.TopK)
	return Fields{"model": c.Model, "query": call.Text, "extra_inputs": inputs}
}

func readSAX(x *Exchange, m gjson.Result) error { return x.outputAt(m, "0.0") }

// readJetStreamHTTP reads what the wrapper passes on of a gRPC message: its text, and no token ids.
func readJetStreamHTTP(x *Exchange, m gjson.Result) error {
	switch text := m.Get("text"); {
	case text.Str != "":
		return x.Output(text.Str, 0)
	case text.Type == gjson.String:
		return nil
	case x.streamed && m.Get("response").Exists(): // its time would pass for that of a first token
		return Failf(record.Malformed, "this version of the server does not stream; use --no-stream")
	}
	return x.outputAt(m, "response")
}

// The three servers of Anyscale's llm-continuous-batching-benchmarks share the shape of a request and a reply.

const anyscaleReserved = "inputs total_benchmark_requests parameters.prompt_len parameters.reponse_len parameters.max_length"

func openAnyscale(_ context.Context, c *Config) error {
	if !c.FullReply {
		return c.cannot("--no-ignore-eos: the server always generates the length asked for")
	}
	return nil
}

func anyscaleFields(c *Config, call *Call) Fields {
	parameters := Fields{"prompt_len": call.PromptTokens, "reponse_len": call.OutputTokens} //nolint:misspell // so it is on the wire
	return Fields{"total_benchmark_requests": c.Requests, "inputs": call.Text, "parameters": parameters}
}

func naiveHFBatch() int {
	size, _ := strconv.Atoi(strings.TrimSpace(os.Getenv("NAIVE_HF_BS")))
	return size
}

func openNaiveHF(ctx context.Context, c *Config) error {
	if naiveHFBatch() < 1 && c.ExtraBody.at("parameters.batch_size") == nil {
		return errors.New(`the naive-hf backend needs a batch size: set NAIVE_HF_BS, or give --extra-body '{"parameters": {"batch_size": 8}}'`)
	}
	return openAnyscale(ctx, c)
}

func naiveHFFields(c *Config, call *Call) Fields {
	more := Fields{"batch_size": naiveHFBatch(), "max_length": call.PromptTokens + call.OutputTokens, "allow_variable_generation_length": false}
	return anyscaleFields(c, call).with(Fields{"parameters": more})
}

func readEchoed(x *Exchange, m gjson.Result) error {
	text := m.Get("generated_text")
	output, echoed := cutEcho(text.Str, x.call.Text)
	switch {
	case text.Type != gjson.String:
		return malformed(m.Raw)
	case !echoed:
		return errNoEcho
	}
	return x.Output(output, 0)
}

// readRayGen does not take ray_gen_len for a count, since it only repeats the length asked for.
func readRayGen(x *Exchange, m gjson.Result) error { return x.outputAt(m, "generated_text") }

// readFasterTransformer reads the text and count of a whole row of the server's batch: the prompt,
// the padding up to the longest prompt, and the output up to the longest output.
func readFasterTransformer(x *Exchange, m gjson.Result) error {
	tokens := countOf(m.Get("num_output_tokens")).Value
	if tokens < x.AskedPrompt {
		return readEchoed(x, m)
	}
	x.OutputTokens = model.Some(tokens - x.AskedPrompt)
	return nil
}

// cutEcho removes a prompt that a server has put through its tokenizer and in front of the
// output. That adds special tokens such as <s>, and may move spaces.
func cutEcho(text, prompt string) (output string, echoed bool) {
	for output = text; ; {
		rest, ok := cutIgnoringSpace(output, prompt)
		if ok {
			return rest, true
		}
		token, rest, closed := strings.Cut(strings.TrimSpace(output), ">")
		if !closed || !strings.HasPrefix(token, "<") || strings.Contains(token, " ") {
			return text, false
		}
		output = rest
	}
}

func cutIgnoringSpace(text, prefix string) (rest string, ok bool) {
	for _, want := range strings.Join(strings.Fields(prefix), "") {
		text, ok = strings.CutPrefix(strings.TrimLeftFunc(text, unicode.IsSpace), string(want))
		if !ok {
			return "", false
		}
	}
	return strings.TrimPrefix(text, prefix[len(strings.TrimRightFunc(prefix, unicode.IsSpace)):]), true
}
