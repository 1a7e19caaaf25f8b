package backend

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// An endpoint is a [Backend] that posts JSON and reads JSON, which is all that most servers need.
type endpoint struct {
	config  *Config
	url     string
	framing Framing
	fields  func(call Call) Fields
	// listen starts the reading of one reply.
	listen func(call Call, reply *Reply) listener
}

// A listener reads the messages of one reply. Only message is required.
type listener struct {
	headers func(http.Header)
	message func(data []byte) error
	// unfinished reports whether a body that has ended well lacks the protocol's last message.
	unfinished func() bool
}

func (e *endpoint) Prepare(call Call) (Prepared, error) {
	body, err := e.config.Body(e.fields(call))
	return Prepared{call, body}, err
}

func (e *endpoint) Send(ctx context.Context, request Prepared, reply *Reply) error {
	l, heard := e.listen(request.Call, reply), false
	post := Post{URL: e.url, ID: request.ID, Body: request.Body, Framing: e.framing, Headers: l.headers}
	err := e.config.HTTP.Post(ctx, post, reply, func(data []byte) error {
		heard = true
		return l.message(data)
	})
	if err == nil && (!heard || l.unfinished != nil && l.unfinished()) {
		return Failf(record.Cut, "the stream ended before its last message")
	}
	return err
}

// generateRoute returns the URL of a route of a server whose address may be given with
// /generate or /generate_stream at its end.
func (c *Config) generateRoute(route string) string {
	return c.urlAt(trimGenerate(c.Base.Path) + route)
}

func trimGenerate(path string) string {
	return strings.TrimSuffix(strings.TrimSuffix(path, "/generate_stream"), "/generate")
}

// streamedAs returns the framing of a stream, or Whole if replies are not streamed.
func (c *Config) streamedAs(framing Framing) Framing {
	if c.Streaming {
		return framing
	}
	return Whole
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

// decode reads a message into a struct. The message must be no error, and complete must then hold.
func decode(data []byte, into any, complete func() bool) error {
	if json.Unmarshal(data, into) == nil && complete() {
		return nil
	}
	return unexpected(data)
}

// unexpected returns the failure for a message that holds no output: the server's error, if it is one.
func unexpected(data []byte) error {
	message, ok := errorMember(data)
	if ok {
		return Failf(record.ServerError, "%s", message)
	}
	return Malformed(data)
}

// parseObject reads a message that is on the path of every token, where [decode] is too slow.
func parseObject(data []byte) (gjson.Result, error) {
	message := gjson.ParseBytes(data)
	valid := len(data) <= smallBuffer && gjson.ValidBytes(data) // which is quick, but has no limit on depth
	if !message.IsObject() || !valid && !json.Valid([]byte(pythonNumbers.Replace(message.Raw))) {
		return message, Malformed(data)
	}
	return message, nil
}

// pythonNumbers makes JSON of the log-probabilities that Python writes.
var pythonNumbers = strings.NewReplacer("NaN", "0", "Infinity", "1")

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
	return c.reply.Output([]byte(text), 0)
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
