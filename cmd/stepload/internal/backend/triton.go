package backend

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"
	"github.com/tidwall/gjson"
)

// A tritonModel is what a TensorRT-LLM model behind Triton's generate extension takes, and how it replies.
// The extension silently ignores a field that the model lacks, and their names differ between
// models and releases, so they are taken from the model's own configuration.
type tritonModel struct {
	inputs               []gjson.Result
	maxTokens, minTokens string // the inputs' names
	fixed                Fields // what all requests have in common

	cumulative bool // each message has all the output so far
	mayEcho    bool // the output may start with the prompt
	finishes   bool // the last message has a finish reason
}

var (
	tritonPath = regexp.MustCompile(`/v2/models/([^/]+)(/versions/[^/]+)?$`)
	// tritonNoEcho are the inputs that keep the prompt out of the output.
	tritonNoEcho = []string{"exclude_input_in_output", "exclude_input_from_output"}
)

func openTriton(ctx context.Context, c *Config) error {
	route, inURL := "", tritonPath.FindStringSubmatch(c.generatePath())
	switch {
	case inURL == nil:
		c.Model = cmp.Or(c.Model, "ensemble")
		route = "/v2/models/" + c.Model
	case c.Model != "" && c.Model != inURL[1]:
		return fmt.Errorf("--url names the model %q, and --model names %q", inURL[1], c.Model)
	default:
		c.Model = inURL[1]
	}
	config, err := c.ask(ctx, c.generateRoute(route+"/config"), nil)
	if err != nil {
		return fmt.Errorf("cannot read the configuration of Triton's model %q at %s: %w; check --url and --model", c.Model, c.Address(), err)
	}
	m, decoupled := &c.triton, config.Get("model_transaction_policy.decoupled").Bool()
	m.inputs = config.Get("input").Array()
	m.maxTokens, m.minTokens = m.input("max_tokens"), m.input("min_tokens", "min_length")
	switch {
	case m.maxTokens == "" || m.input("text_input") == "":
		return fmt.Errorf("the model %q takes no text_input and max_tokens; name TensorRT-LLM's ensemble, BLS or LLM API model with --model", c.Model)
	case lo.FromPtr(c.Stream) && !decoupled:
		return c.cannot("--stream: the model is not in decoupled mode")
	}
	c.Streaming = c.Streaming && decoupled
	c.FullReply = c.FullReply && (lo.FromPtr(c.IgnoreEOS) || m.minTokens != "" || m.input("ignore_eos") != "")
	c.Kind.read, c.endpoint = m.read, c.generateRoute(route+"/generate")
	if c.Streaming {
		c.endpoint = c.generateRoute(route + "/generate_stream")
	}
	llmAPI := m.maxTokens != "max_tokens"
	accumulates := slices.Contains([]string{"true", "yes", "1", "t"}, strings.ToLower(config.Get("parameters.accumulate_tokens.string_value").Str))
	m.cumulative, m.mayEcho, m.finishes = c.Streaming && (llmAPI || accumulates), !c.Streaming && m.input(tritonNoEcho...) == "", m.input("return_finish_reason") != ""
	return m.fixFields(c)
}

// input returns the first of the names that the model takes, as it is or with the LLM API's prefix.
func (m *tritonModel) input(names ...string) string {
	for _, name := range names {
		for _, in := range m.inputs {
			if strings.TrimPrefix(in.Get("name").Str, "sampling_param_") == name {
				return in.Get("name").Str
			}
		}
	}
	return ""
}

func (m *tritonModel) fixFields(c *Config) error {
	m.fixed = Fields{}
	for _, field := range []struct {
		flag   string // empty if the model need not take it
		wanted bool
		value  any
		names  []string
	}{
		{"--stream", c.Streaming, true, []string{"stream", "streaming"}},
		{"--ignore-eos", c.FullReply && m.minTokens == "", true, []string{"ignore_eos"}},
		{"--temperature", c.Temperature != nil && !c.greedy(), c.Temperature, []string{"temperature"}},
		{"--top-p", c.TopP != nil, c.TopP, []string{"top_p", "runtime_top_p"}},
		{"--top-k", c.TopK != nil, c.TopK, []string{"top_k", "runtime_top_k"}},
		{"--temperature 0", c.greedy(), 1, []string{"top_k", "runtime_top_k"}},
		{"--sampling-seed", c.SamplingSeed != nil, c.SamplingSeed, []string{"seed", "random_seed"}},
		{"--best-of", c.BestOf > 1 && !c.BeamSearch, c.BestOf, []string{"best_of"}},
		{"--beam-search", c.BeamSearch, c.BestOf, []string{"beam_width"}},
		{"", true, true, tritonNoEcho},
		{"", true, true, []string{"return_finish_reason"}},
		{"", true, true, []string{"return_num_input_tokens"}},
		{"", !c.BeamSearch, true, []string{"return_num_output_tokens"}}, // it counts all the beams together
	} {
		switch name := m.input(field.names...); {
		case !field.wanted:
		case name != "":
			m.fixed[name] = field.value
		case field.flag != "":
			return c.cannot(fmt.Sprintf("%s: the model %q has no input %s", field.flag, c.Model, field.names[0]))
		}
	}
	for _, in := range m.inputs {
		name := in.Get("name").Str
		if (name == "bad_words" || name == "stop_words") && !in.Get("optional").Bool() { // as in early releases
			m.fixed[name] = ""
		}
	}
	return nil
}

func tritonFields(c *Config, call *Call) Fields {
	m := &c.triton
	f := Fields{"text_input": call.Text, m.maxTokens: call.OutputTokens}
	if c.FullReply && m.minTokens != "" {
		f[m.minTokens] = call.OutputTokens
	}
	return f.with(m.fixed)
}

func (m *tritonModel) read(x *Exchange, message gjson.Result) error {
	// Triton writes an output of one element bare, and one of several as a list.
	tensor := func(name string) gjson.Result { return lo.FirstOrEmpty(message.Get(name).Array()) }
	text, finish := tensor("text_output"), tensor("finish_reason").Str
	prompt, tokens := countOf(tensor("num_input_tokens")), countOf(tensor("num_output_tokens"))
	if finish != "None" { // Python's, until the end
		x.Finish = finish
	}
	if prompt.Value > 0 {
		x.PromptTokens = prompt
	}
	x.unfinished = m.finishes && x.Finish == ""
	switch {
	case text.Type != gjson.String:
		return malformed(message.Raw)
	case finish == "cancelled" || finish == "timeout":
		return gaveUp(finish)
	case m.cumulative:
		return x.outputSoFar(text.Str)
	case m.mayEcho:
		output, _ := cutEcho(text.Str, x.call.Text)
		return x.Output(output, 0)
	case tokens.Value == 0 && (tokens.Known || text.Str == ""):
		return nil
	}
	return x.Output(text.Str, tokens.Value)
}
