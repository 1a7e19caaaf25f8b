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

// Triton's generate extension passes a request's fields to a TensorRT-LLM model as inputs,
// and silently ignores one that the model lacks. Their names differ between models and
// releases, so they are taken from the model's own configuration.
func triton() Kind {
	var m tritonModel
	return Kind{Name: "triton", Describe: m.describe, Open: m.open,
		Can: Stream | Unary | IgnoreEOS | Temperature | TopP | TopK | SamplingSeed | BestOf | BeamSearch | ExtraBody}
}

// A tritonModel is a model's configuration, as far as it matters.
type tritonModel struct {
	Input  []tritonInput
	Policy struct{ Decoupled bool } `json:"model_transaction_policy"`
	Params map[string]struct {
		Value string `json:"string_value"`
	} `json:"parameters"`

	path string
	err  error // of asking for it
}

type tritonInput struct {
	Name     string
	Optional bool
}

var tritonPath = regexp.MustCompile(`/v2/models/([^/]+)(/versions/[^/]+)?$`)

func (m *tritonModel) describe(ctx context.Context, c *Config) (Server, error) {
	m.path = trimGenerate(c.Base.Path)
	name := cmp.Or(c.Model, "ensemble")
	inURL := tritonPath.FindStringSubmatch(m.path)
	if inURL == nil {
		m.path += "/v2/models/" + name
	} else {
		name = inURL[1]
	}
	if c.Model != "" && c.Model != name {
		m.err = fmt.Errorf("--url names the model %q, and --model names %q", name, c.Model)
		return Server{}, nil
	}
	err := c.Ask(ctx, c.urlAt(m.path+"/config"), nil, m)
	if err != nil {
		_, why := c.Explain(err)
		m.err = fmt.Errorf("cannot read the configuration of Triton's model %q at %s: %s; check --url and --model", name, c.Address(), why)
	}
	return Server{Model: name}, nil
}

// input returns the first of the names that the model takes, as it is or with the LLM API's prefix.
func (m *tritonModel) input(names ...string) string {
	for _, name := range names {
		for _, in := range m.Input {
			if strings.TrimPrefix(in.Name, "sampling_param_") == name {
				return in.Name
			}
		}
	}
	return ""
}

func (m *tritonModel) open(c *Config) (Backend, error) {
	maxTokens, minTokens := m.input("max_tokens"), m.input("min_tokens", "min_length")
	switch {
	case m.err != nil:
		return nil, m.err
	case maxTokens == "" || m.input("text_input") == "":
		return nil, fmt.Errorf("the model %q takes no text_input and max_tokens; name TensorRT-LLM's ensemble, BLS or LLM API model with --model", c.Model)
	case lo.FromPtr(c.Stream) && !m.Policy.Decoupled:
		return nil, c.cannot("--stream", "the model is not in decoupled mode")
	case c.BeamSearch && c.BestOf < 2:
		return nil, c.cannot("--beam-search", "it needs a width of 2 or more from --best-of")
	}
	c.Streaming = c.Streaming && m.Policy.Decoupled
	c.FullReply = c.FullReply && (lo.FromPtr(c.IgnoreEOS) || minTokens != "" || m.input("ignore_eos") != "")
	fixed, err := m.fixedFields(c, minTokens != "")
	e := &endpoint{c, c.urlAt(m.path + "/generate"), whole, nil, m.replies(c).listen}
	if c.Streaming {
		e.url, e.framing = c.urlAt(m.path+"/generate_stream"), sse
	}
	e.fields = func(call Call) Fields {
		f := merged(fixed, Fields{"text_input": call.Text, maxTokens: call.OutputTokens})
		if c.FullReply && minTokens != "" {
			f[minTokens] = call.OutputTokens
		}
		return f
	}
	return e, cmp.Or(err, c.reserve("text_input", maxTokens, "stream", "streaming", "exclude_input_in_output"))
}

// fixedFields returns what all requests have in common.
func (m *tritonModel) fixedFields(c *Config, hasMinimum bool) (Fields, error) {
	f := Fields{}
	for _, field := range []struct {
		flag   string // empty if the model need not take it
		wanted bool
		value  any
		names  []string
	}{
		{"--stream", c.Streaming, true, []string{"stream", "streaming"}},
		{"--ignore-eos", c.FullReply && !hasMinimum, true, []string{"ignore_eos"}},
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
			f[name] = field.value
		case field.flag != "":
			return nil, c.cannot(field.flag, fmt.Sprintf("the model %q has no input %s", c.Model, field.names[0]))
		}
	}
	for _, name := range []string{"bad_words", "stop_words"} { // early releases require them
		if slices.Contains(m.Input, tritonInput{Name: name}) {
			f[name] = ""
		}
	}
	return f, nil
}

// tritonNoEcho are the inputs that keep the prompt out of the output.
var tritonNoEcho = []string{"exclude_input_in_output", "exclude_input_from_output"}

// tritonReplies says how a model replies.
type tritonReplies struct {
	cumulative bool // each message has all the output so far
	mayEcho    bool // the output may start with the prompt
	finishes   bool // the last message has a finish reason
}

func (m *tritonModel) replies(c *Config) tritonReplies {
	llmAPI := m.input("max_tokens") != "max_tokens"
	accumulates := slices.Contains([]string{"true", "yes", "1", "t"}, strings.ToLower(m.Params["accumulate_tokens"].Value))
	return tritonReplies{
		cumulative: c.Streaming && (llmAPI || accumulates),
		mayEcho:    !c.Streaming && m.input(tritonNoEcho...) == "",
		finishes:   m.input("return_finish_reason") != "",
	}
}

// tensor returns an output's first element. Triton writes one element bare, and several as a list.
func tensor(message gjson.Result, name string) gjson.Result {
	value := message.Get(name)
	if value.IsArray() {
		return value.Get("0")
	}
	return value
}

func (t tritonReplies) listen(call Call, reply *Reply) listener {
	stream, heard := cumulativeStream{reply: reply}, false
	return listener{
		message: onJSON(func(m gjson.Result) error {
			text, tokens := tensor(m, "text_output"), countOf(tensor(m, "num_output_tokens"))
			if text.Type != gjson.String {
				return malformed(m.Raw)
			}
			heard = true
			finish := tensor(m, "finish_reason").Str
			if finish == "cancelled" || finish == "timeout" {
				return errGaveUp(finish)
			}
			if finish != "None" { // Python's, until the end
				reply.Finish = finish
			}
			prompt := countOf(tensor(m, "num_input_tokens"))
			if prompt.Value > 0 {
				reply.PromptTokens = prompt
			}
			switch {
			case t.cumulative:
				return stream.add(text.Str)
			case t.mayEcho:
				output, _ := cutEcho(text.Str, call.Text)
				return reply.Output(output, 0)
			case tokens.Value == 0 && (tokens.Known || text.Str == ""):
				return nil
			}
			return reply.Output(text.Str, tokens.Value)
		}),
		end: func() error { return cutUnless(heard && (!t.finishes || reply.Finish != "")) },
	}
}
