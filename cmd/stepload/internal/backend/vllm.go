package backend

import (
	"strings"

	"github.com/tidwall/gjson"
)

// vLLM's demonstration server passes every field but two to SamplingParams, and fails on
// one that it does not know. Each reply, and each message of a stream, repeats the prompt
// and all the output so far. It counts no tokens.
func vllmLegacy() Kind {
	return Kind{Name: "vllm", Open: openVLLM,
		Can: Stream | Unary | IgnoreEOS | Temperature | TopP | TopK | SamplingSeed | BestOf | BeamSearch | ExtraBody}
}

func openVLLM(c *Config) (Backend, error) {
	switch {
	case c.BeamSearch && c.BestOf < 2:
		return nil, c.cannot("--beam-search", "it needs a width of 2 or more from --best-of")
	case c.BeamSearch && (c.Temperature != nil && !c.greedy() || c.TopP != nil || c.TopK != nil):
		return nil, c.cannot("--beam-search", "it does not sample, so leave out --temperature, --top-p and --top-k")
	case !c.BeamSearch && c.BestOf > 1 && c.greedy():
		return nil, c.cannot("--best-of", "at temperature 0 all sequences are the same")
	}
	return &endpoint{c, c.generateRoute("/generate"), c.streamedAs(lines), c.vllmFields, listenToVLLM},
		c.reserve("prompt", "stream", "max_tokens", "n", "output_kind")
}

func (c *Config) vllmFields(call Call) Fields {
	f := Fields{"prompt": call.Text, "max_tokens": call.OutputTokens, "stream": c.Streaming}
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
	return c.sampling(f)
}

func listenToVLLM(call Call, reply *Reply) listener {
	stream := cumulativeStream{reply: reply}
	return listener{message: onJSON(func(m gjson.Result) error {
		text := m.Get("text.0")
		if text.Type != gjson.String {
			return malformed(m.Raw)
		}
		reply.OutputTokens = countOf(m.Get("num_output_tokens_cf")) // from a server that was patched to count
		output, echoed := strings.CutPrefix(text.Str, call.Text)
		if !echoed {
			return errNoEcho()
		}
		return stream.add(output)
	})}
}
