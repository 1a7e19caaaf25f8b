package backend

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector/load/record"
)

// An endpoint is a [Backend] that posts JSON and reads JSON, which is all that most servers need.
type endpoint struct {
	config  *Config
	url     string
	framing framing
	fields  func(call Call) Fields
	// listen starts the reading of one reply.
	listen func(call Call, reply *Reply) listener
}

// A listener reads the messages of one reply. Only message is required, and its data is valid
// only during the call.
type listener struct {
	headers func(http.Header)
	message func(data []byte) error
	end     func() error // judges a reply whose body has ended well, or whose last message has come
}

func (e *endpoint) Prepare(call Call) (Prepared, error) {
	body, err := json.Marshal(merged(e.fields(call), e.config.ExtraBody))
	call.TokenIDs, call.Messages = nil, nil // no reply needs them
	return Prepared{call, body}, err
}

func (e *endpoint) Send(ctx context.Context, request Prepared, reply *Reply) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	l := e.listen(request.Call, reply)
	response, err := e.config.send(ctx, http.MethodPost, e.url, request.ID, request.Body)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	reply.Arrived()
	if l.headers != nil {
		l.headers(response.Header)
	}
	f := framer{framing: e.framing, reply: reply, handle: l.message}
	err = f.read(response.Body)
	if errors.Is(err, errDone) {
		defer time.AfterFunc(drainLimit, cancel).Stop()
		_, _ = io.CopyN(io.Discard, response.Body, maxErrorBody) // at worst, the connection is not used again
		err = nil
	}
	switch {
	case err != nil:
		return err
	case l.end != nil:
		return l.end()
	}
	return cutUnless(f.messages > 0)
}

func cutUnless(finished bool) error {
	if finished {
		return nil
	}
	return Failf(record.Cut, "the stream ended before its last message")
}

// generateRoute returns the URL of a route of a server whose address may be given with
// /generate or /generate_stream at its end.
func (c *Config) generateRoute(route string) string {
	return c.urlAt(trimGenerate(c.Base.Path) + route)
}

func trimGenerate(path string) string {
	return strings.TrimSuffix(strings.TrimSuffix(path, "/generate_stream"), "/generate")
}

// streamedAs returns the framing of a stream, or whole if replies are not streamed.
func (c *Config) streamedAs(framing framing) framing {
	if c.Streaming {
		return framing
	}
	return whole
}

// cannot returns the error for an option that a backend cannot honour, or not in this company.
func (c *Config) cannot(option, reason string) error {
	return fmt.Errorf("the %s backend cannot honour %s: %s", c.Kind.Name, option, reason)
}

// reserve refuses --extra-body fields that would change the request behind the measurement's
// back. A dot leads into an object.
func (c *Config) reserve(paths ...string) error {
	for _, path := range paths {
		var value any = c.ExtraBody
		for name := range strings.SplitSeq(path, ".") {
			fields, _ := asFields(value)
			value = fields[name]
		}
		if value != nil {
			return fmt.Errorf("--extra-body cannot set %q, on which the measurement depends", path)
		}
	}
	return nil
}

// greedy reports whether --temperature 0 was given, which some servers want said in another way.
func (c *Config) greedy() bool { return c.Temperature != nil && *c.Temperature == 0 }

// onJSON returns a listener's message, which hands read each one that [parseJSON] accepts.
func onJSON(read func(m gjson.Result) error) func([]byte) error {
	return func(data []byte) error {
		m, err := parseJSON(data)
		if err != nil {
			return err
		}
		return read(m)
	}
}

// parseJSON reads a message. One that reports an error is the server's failure.
func parseJSON(data []byte) (gjson.Result, error) {
	m := gjson.ParseBytes(data)
	valid := len(data) <= smallBuffer && gjson.ValidBytes(data) // which is quick, but has no limit on depth
	switch {
	case !valid && !json.Valid(data) && !json.Valid(document.ValidJSON(data)):
		return m, malformed(string(data))
	case m.Get("error").Type != gjson.Null || m.Get("object").Str == "error":
		return m, Failf(record.ServerError, "%s", errorText(m.Raw))
	}
	return m, nil
}

// errorText finds the message in the body of an error, in any of the servers' shapes.
func errorText(body string) string {
	if !json.Valid([]byte(body)) {
		return excerpt(strings.TrimSpace(body))
	}
	value := gjson.Parse(body)
	for _, name := range []string{"error", "message", "detail"} {
		inner := value.Get(name)
		if inner.Type != gjson.Null {
			return errorText(excerpt(inner.Raw))
		}
	}
	return excerpt(value.String())
}

// countOf returns a number of tokens, if value is one.
func countOf(value gjson.Result) model.Optional[int] {
	if value.Type != gjson.Number || value.Num < 0 || value.Num >= 1e9 {
		return model.Optional[int]{}
	}
	return model.Some(int(value.Num))
}

// A cumulativeStream is one in which each message repeats all the text so far.
type cumulativeStream struct {
	reply *Reply
	seen  int // bytes
}

// add takes a message's text, without the prompt.
func (c *cumulativeStream) add(text string) error {
	if len(text) <= c.seen {
		return nil
	}
	text, c.seen = text[c.seen:], len(text)
	return c.reply.Output(text, 0)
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

func cutIgnoringSpace(text, prefix string) (string, bool) {
	for _, want := range prefix {
		if unicode.IsSpace(want) {
			continue
		}
		text = strings.TrimLeftFunc(text, unicode.IsSpace)
		got, size := utf8.DecodeRuneInString(text)
		if size == 0 || got != want {
			return "", false
		}
		text = text[size:]
	}
	return strings.TrimPrefix(text, prefix[len(strings.TrimRightFunc(prefix, unicode.IsSpace)):]), true
}

func errGaveUp(finish string) error {
	return Failf(record.ServerError, "the server gave up on the request (finish reason %q)", finish)
}

func errNoEcho() error {
	return Failf(record.Malformed, "the reply does not start with the prompt, as this server's replies do")
}

// sampling sets the options that were given, under the names that most servers use.
func (c *Config) sampling(f Fields) Fields {
	set(f, "temperature", c.Temperature)
	set(f, "top_p", c.TopP)
	set(f, "top_k", c.TopK)
	set(f, "seed", c.SamplingSeed)
	return f
}
