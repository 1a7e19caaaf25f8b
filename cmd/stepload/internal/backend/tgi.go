package backend

import (
	"cmp"
	"context"
	"net/http"

	"github.com/tidwall/gjson"
)

// Text Generation Inference streams one token an event, and has no end marker: the last
// event is the one with the whole text. It cannot be told to ignore an end of sequence.
func tgi() Kind {
	return Kind{Name: "tgi", Describe: describeTGI, Open: openTGI,
		Can: Stream | Unary | Temperature | TopP | TopK | SamplingSeed | BestOf | ExtraBody}
}

func describeTGI(ctx context.Context, c *Config) (Server, error) {
	var info struct {
		Model     string `json:"model_id"`
		MaxLength int    `json:"max_total_tokens"`
	}
	err := c.Ask(ctx, c.generateRoute("/info"), nil, &info)
	return Server{Model: info.Model, MaxLength: info.MaxLength}, err
}

func openTGI(c *Config) (Backend, error) {
	switch {
	case c.BestOf > 1 && (c.greedy() || c.SamplingSeed != nil):
		return nil, c.cannot("--best-of", "it needs sampling, with no --sampling-seed")
	case c.SamplingSeed != nil && *c.SamplingSeed < 0:
		return nil, c.cannot("--sampling-seed", "it cannot be negative")
	}
	e := &endpoint{c, c.generateRoute("/generate"), whole, c.tgiFields, listenToTGI}
	if c.Streaming {
		e.url, e.framing = c.generateRoute("/generate_stream"), sse
	}
	return e, c.reserve("inputs", "parameters.max_new_tokens", "parameters.return_full_text")
}

// tgiFields leaves out the neutral values, which TGI refuses: temperature 0, top-p 1, top-k 0.
func (c *Config) tgiFields(call Call) Fields {
	p := Fields{"max_new_tokens": call.OutputTokens, "details": true}
	if c.BestOf > 1 {
		p["best_of"] = c.BestOf
	}
	if c.BestOf > 1 || c.Temperature != nil {
		p["do_sample"] = !c.greedy()
	}
	if !c.greedy() { // any of these would turn sampling on
		set(p, "temperature", c.Temperature)
		if c.TopP != nil && *c.TopP < 1 {
			p["top_p"] = *c.TopP
		}
		if c.TopK != nil && *c.TopK > 0 {
			p["top_k"] = *c.TopK
		}
	}
	set(p, "seed", c.SamplingSeed)
	return Fields{"inputs": call.Text, "parameters": p}
}

func listenToTGI(_ Call, reply *Reply) listener {
	finished := false
	return listener{
		headers: func(h http.Header) { reply.PromptTokens = countOf(gjson.Parse(h.Get("X-Prompt-Tokens"))) },
		message: onJSON(func(m gjson.Result) error {
			token, text := m.Get("token"), m.Get("generated_text")
			finished = text.Type == gjson.String
			if finished {
				reply.Finish, reply.OutputTokens = m.Get("details.finish_reason").Str, countOf(m.Get("details.generated_tokens"))
				reply.PromptTokens = cmp.Or(countOf(m.Get("details.input_length")), reply.PromptTokens)
			}
			switch {
			case token.IsObject():
				return reply.Output(token.Get("text").Str, 1)
			case finished:
				return reply.Output(text.Str, 0)
			}
			return malformed(m.Raw)
		}),
		end: func() error { return cutUnless(finished) },
	}
}
