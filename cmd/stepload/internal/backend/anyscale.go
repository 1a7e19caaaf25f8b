package backend

import (
	"errors"
	"maps"
	"os"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"stepcheck/model"
)

// anyscaleCan is what the three servers of Anyscale's llm-continuous-batching-benchmarks
// can do: naive-hf, raygen and fastertransformer. They share the shape of a request and a reply.
const anyscaleCan = Unary | IgnoreEOS | ExtraBody | NeedsLength

// openAnyscale makes a backend from a server's own parameters, if any, and the way to read
// the text and the count of its reply.
func openAnyscale(c *Config, more func(Call) Fields, read func(call Call, text string, tokens int, reply *Reply) error) (Backend, error) {
	if !c.FullReply {
		return nil, c.cannot("--no-ignore-eos", "the server always generates the length asked for")
	}
	fields := func(call Call) Fields {
		parameters := Fields{"prompt_len": call.PromptTokens, "reponse_len": call.OutputTokens} //nolint:misspell // so it is on the wire
		if more != nil {
			maps.Copy(parameters, more(call))
		}
		return Fields{"total_benchmark_requests": c.Requests, "inputs": call.Text, "parameters": parameters}
	}
	listen := func(call Call, reply *Reply) listener {
		return listener{message: onJSON(func(m gjson.Result) error {
			text := m.Get("generated_text")
			if text.Type != gjson.String {
				return malformed(m.Raw)
			}
			return read(call, text.Str, countOf(m.Get("num_output_tokens")).Value, reply)
		})}
	}
	return &endpoint{c, c.generateRoute("/generate"), whole, fields, listen},
		c.reserve("inputs", "total_benchmark_requests", "parameters.prompt_len", "parameters.reponse_len", "parameters.max_length")
}

// readEchoed takes a reply whose text starts with the prompt.
func readEchoed(call Call, text string, _ int, reply *Reply) error {
	output, echoed := cutEcho(text, call.Text)
	if !echoed {
		return errNoEcho()
	}
	return reply.Output(output, 0)
}

// The naive Hugging Face server waits for all requests of the run, and then extends every one
// to the length of the longest. Its text starts with the prompt.
func naiveHF() Kind {
	return Kind{Name: "naive-hf", Can: anyscaleCan | WholeBatch | Overruns, Open: openNaiveHF}
}

func openNaiveHF(c *Config) (Backend, error) {
	given, _ := asFields(c.ExtraBody["parameters"])
	batch, _ := strconv.Atoi(strings.TrimSpace(os.Getenv("NAIVE_HF_BS")))
	if batch < 1 && given["batch_size"] == nil {
		return nil, errors.New(`the naive-hf backend needs a batch size: set NAIVE_HF_BS, or give --extra-body '{"parameters": {"batch_size": 8}}'`)
	}
	more := func(call Call) Fields {
		return Fields{"batch_size": batch, "max_length": call.PromptTokens + call.OutputTokens, "allow_variable_generation_length": false}
	}
	return openAnyscale(c, more, readEchoed)
}

// The Ray server's ray_gen_len only repeats the length asked for, so it is not taken for a count.
func rayGen() Kind {
	return Kind{Name: "raygen", Can: anyscaleCan, Open: func(c *Config) (Backend, error) {
		return openAnyscale(c, nil, func(_ Call, text string, _ int, reply *Reply) error { return reply.Output(text, 0) })
	}}
}

// The FasterTransformer server counts a whole row of its batch: the prompt, the padding up
// to the longest prompt, and the output up to the longest output. Its text is that row too.
func fasterTransformer() Kind {
	return Kind{Name: "fastertransformer", Can: anyscaleCan | Overruns, Open: func(c *Config) (Backend, error) {
		return openAnyscale(c, nil, readFasterTransformer)
	}}
}

func readFasterTransformer(call Call, text string, tokens int, reply *Reply) error {
	if tokens < call.PromptTokens {
		return readEchoed(call, text, tokens, reply)
	}
	reply.OutputTokens = model.Some(tokens - call.PromptTokens)
	return nil
}
