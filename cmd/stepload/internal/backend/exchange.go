package backend

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/samber/lo"
	"github.com/tidwall/gjson"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector/load/record"
)

// A Call is one request, in no protocol yet.
type Call struct {
	ID string
	// The prompt: TokenIDs if it is random and the backend can take them, else Text.
	TokenIDs []int32
	Text     string
	Messages []json.RawMessage // if not empty, a [Chat] backend sends these, and not Text

	PromptTokens int // 0 if unknown
	OutputTokens int
	// CacheSalt is set for a text that earlier runs may have sent, and that should not
	// meet theirs in the prefix cache. A backend sends it if it can.
	CacheSalt string
}

// An Exchange is a request that is ready to be sent, and then the record of its reply.
// A count that the server does not give is left missing.
type Exchange struct {
	*record.Record
	KeepText bool // the output may have to be counted, or sent back

	call     Call // empty where no reply needs it, since there may be tens of thousands
	body     []byte
	start    time.Time // of the record's clock
	streamed bool

	text       []byte
	answerFrom int  // where in text the reasoning ends
	seen       int  // bytes of output, where each message repeats them
	unfinished bool // the protocol has a last message, which has not come

	messages, maxMessages int
	maxBytes              int // of one message
}

// Prepare does all the work that can be done before a request is due, such as encoding its
// body. The Config of any replica can send the result. Its times count from start.
func (c *Config) Prepare(call Call, start time.Time) (x *Exchange, err error) {
	// Generous limits: a message may repeat the prompt and all the output so far, for
	// each sequence, with escapes or log-probabilities.
	each := 6*len(call.Text) + 16*call.PromptTokens + 4096*call.OutputTokens
	x = &Exchange{
		Record: &record.Record{ID: call.ID, AskedPrompt: call.PromptTokens, AskedOutput: call.OutputTokens}, start: start, streamed: c.Streaming,
		maxBytes: min(1<<20+max(c.BestOf, 1)*each, 256<<20), maxMessages: 1024 + 4*call.OutputTokens,
	}
	if c.Kind.api == "" {
		x.call = call
	}
	if c.Kind.Fields != nil {
		x.body, err = json.Marshal(c.Kind.Fields(c, &call).with(c.ExtraBody))
	}
	return x, err
}

// Send sends the request, reads its reply to the end, and completes the record, also with a
// failure. It returns soon after ctx ends, and is safe for concurrent use.
func (c *Config) Send(ctx context.Context, x *Exchange) {
	deadline := time.Now().Add(c.Timeout)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	x.Sent = time.Since(x.start)
	err := c.Kind.Send(ctx, c, x)
	if err != nil || x.End < x.Sent {
		x.Arrived()
	}
	if !x.OutputTokens.Known && len(x.Events) > 0 && !slices.ContainsFunc(x.Events, func(e record.Event) bool { return e.Tokens == 0 }) {
		x.OutputTokens = model.Some(lo.SumBy(x.Events, func(e record.Event) int { return e.Tokens }))
	}
	if !x.streamed {
		x.Events = nil
	}
	x.Finish = clip(x.Finish, 64)
	if err == nil {
		return
	}
	if !time.Now().Before(deadline) {
		<-ctx.Done() // a socket's own timer may be a moment ahead
	}
	// Once the client has hung up, a broken connection or a cut reply is only the consequence.
	failure, known := errors.AsType[*Failure](err)
	if !known || failure.Cause == record.Cut {
		err = cmp.Or(ctx.Err(), err)
	}
	failure = c.explain(err)
	x.Cause, x.Error = failure.Cause, failure.Message
}

// post is the Send of a protocol over HTTP.
func post(ctx context.Context, c *Config, x *Exchange) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body := x.body
	x.body = nil
	response, err := c.request(ctx, http.MethodPost, c.endpoint, x.ID, body)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	x.Arrived()
	x.PromptTokens = countOf(gjson.Parse(response.Header.Get("X-Prompt-Tokens"))) // as TGI tells it
	err = x.readReply(&c.Kind, response.Body)
	if errors.Is(err, errDone) {
		defer time.AfterFunc(drainLimit, cancel).Stop()
		_, _ = io.CopyN(io.Discard, response.Body, maxErrorBody) // at worst, the connection is not used again
		return nil
	}
	return err
}

// errDone is what a reader returns on a stream's last message, if the protocol has one.
var errDone = errors.New("the reply is complete")

func (x *Exchange) readReply(kind *Kind, body io.Reader) error {
	framing := whole
	if x.streamed {
		framing = kind.stream
	}
	if kind.api != "" {
		s := &openAIReply{Exchange: x}
		return s.judge(x.readMessages(body, framing, s.read))
	}
	err := x.readMessages(body, framing, func(data []byte) error {
		m, err := parseJSON(data)
		if err != nil {
			return err
		}
		return kind.read(x, m)
	})
	if err == nil && (x.messages == 0 || x.unfinished) {
		return Failf(record.Cut, "the stream ended before its last message")
	}
	return err
}

// Arrived notes that data came just now. Call it before any parsing.
func (x *Exchange) Arrived() { x.End = time.Since(x.start) }

// Output adds output that came with the data last noted: new text, without the prompt, and
// its count of tokens, or 0 if the server does not say. In a stream each call is one
// event, and the first marks the first token. The error says that the reply is endless.
func (x *Exchange) Output(text string, tokens int) error {
	if len(x.text) > x.maxBytes {
		return errEndless
	}
	if x.Events == nil {
		x.Events = make([]record.Event, 0, min(x.AskedOutput, 256))
	}
	x.Events = append(x.Events, record.Event{At: x.End, Tokens: tokens})
	if x.KeepText {
		x.text = append(x.text, text...)
	}
	return nil
}

// outputAt adds the text that a message must have at a path.
func (x *Exchange) outputAt(m gjson.Result, path string) error {
	text := m.Get(path)
	if text.Type != gjson.String {
		return malformed(m.Raw)
	}
	return x.Output(text.Str, 0)
}

// outputSoFar adds what is new in a message that repeats all the output so far.
func (x *Exchange) outputSoFar(text string) error {
	if len(text) <= x.seen {
		return nil
	}
	text, x.seen = text[x.seen:], len(text)
	return x.Output(text, 0)
}

// Text returns the output's text, if it was kept.
func (x *Exchange) Text() string { return string(x.text) }

// Answer returns the text less any reasoning, which a chat's history leaves out.
func (x *Exchange) Answer() string { return string(x.text[x.answerFrom:]) }

// parseJSON reads a message. One that reports an error is the server's failure.
func parseJSON(data []byte) (gjson.Result, error) {
	m := gjson.ParseBytes(data)
	valid := len(data) <= smallBuffer && gjson.ValidBytes(data) // which is quick, but has no limit on depth
	switch {
	case !valid && !json.Valid(data) && !json.Valid(document.ValidJSON(data)):
		return m, malformed(string(data))
	case m.Get("error").Type != gjson.Null || m.Get("object").Str == "error":
		return m, serverError(m.Raw)
	}
	return m, nil
}

// countOf returns a number of tokens, if value is one.
func countOf(value gjson.Result) model.Optional[int] {
	if value.Type != gjson.Number || value.Num < 0 || value.Num >= 1e9 {
		return model.Optional[int]{}
	}
	return model.Some(int(value.Num))
}

// A framing is how a body divides into messages.
type framing int

const (
	whole   framing = iota // the body is one message
	events                 // server-sent events; a message is an event's data
	objects                // JSON objects, with spaces, NUL bytes or nothing between them
)

// A buffer starts small, since there may be tens of thousands, and grows only
// for a long message or a reader that has fallen behind.
const (
	smallBuffer = 1 << 10
	busyBuffer  = 8 << 10
)

// A framer cuts a body into messages, which are valid only while they are handled.
type framer struct {
	*Exchange
	framing framing
	handle  func(message []byte) error

	idle   int    // bytes since the last message
	event  []byte // the data of the event in progress
	failed bool   // that event is named "error"
}

// readMessages goes on until the body ends or handle fails. It notes the time as soon as a read returns.
func (x *Exchange) readMessages(body io.Reader, framing framing, handle func(message []byte) error) error {
	f := framer{Exchange: x, framing: framing, handle: handle}
	for buf := make([]byte, 0, smallBuffer); ; {
		n, readErr := body.Read(buf[len(buf):cap(buf)])
		if n > 0 {
			x.Arrived()
		}
		buf, f.idle = buf[:len(buf)+n], f.idle+n
		rest, err := f.split(buf)
		switch size := cap(buf); {
		case err != nil:
			return err
		case errors.Is(readErr, io.EOF):
			return f.finish(rest)
		case readErr != nil:
			return readErr
		case f.idle > x.maxBytes:
			return errEndless
		case len(buf) == size && (size < busyBuffer || len(rest) > size/2):
			buf = append(make([]byte, 0, max(2*size, busyBuffer)), rest...)
		case len(rest) < len(buf):
			buf = append(buf[:0], rest...)
		}
	}
}

// split uses every line or object that is complete, and returns what follows them.
func (f *framer) split(data []byte) (rest []byte, err error) {
	for err == nil && f.framing != whole {
		var end int
		if f.framing == events {
			end = bytes.IndexByte(data, '\n') + 1
		} else {
			end = objectEnd(data)
		}
		if end == 0 {
			break
		}
		data, err = data[end:], f.use(data[:end])
	}
	return data, err
}

// objectEnd returns the offset after the first JSON object of data, or 0.
func objectEnd(data []byte) int {
	for i, depth := 0, 0; i < len(data); i++ {
		switch data[i] {
		case '"':
			_, n := leadingString(data[i:])
			if n == 0 {
				return 0
			}
			i += n - 1
		case '{':
			depth++
		case '}':
			depth--
			if depth <= 0 {
				return i + 1
			}
		}
	}
	return 0
}

// use takes an object, or a line of an event stream.
func (f *framer) use(piece []byte) error {
	if f.framing == objects {
		return f.deliver(bytes.Trim(piece, " \t\r\n\x00"))
	}
	line := bytes.TrimSuffix(bytes.TrimSuffix(piece, []byte("\n")), []byte("\r"))
	if len(line) == 0 {
		return f.endEvent()
	}
	switch field, value, _ := bytes.Cut(line, []byte(":")); string(field) {
	case "data":
		if len(f.event) > 0 {
			f.event = append(f.event, '\n')
		}
		f.event = append(f.event, bytes.TrimPrefix(value, []byte(" "))...)
	case "event":
		f.failed = string(bytes.TrimSpace(value)) == "error"
	case "error": // llama.cpp's way, before it took up OpenAI's
		return serverError(string(value))
	case "", "id", "retry":
	default:
		return notEvents(line)
	}
	return nil
}

func (f *framer) endEvent() error {
	data := f.event
	if f.failed {
		return serverError(cmp.Or(string(data), "an error event"))
	}
	f.event = f.event[:0]
	return f.deliver(data)
}

func (f *framer) deliver(message []byte) error {
	if len(message) == 0 {
		return nil
	}
	f.messages, f.idle = f.messages+1, 0
	if f.messages > f.maxMessages {
		return errEndless
	}
	return f.handle(message)
}

// finish uses what is left when the body ends. That may be a whole message without its
// separator, so it counts as cut only if it begins like one and cannot be read.
func (f *framer) finish(rest []byte) error {
	if f.framing == whole {
		f.messages++
		return f.handle(rest)
	}
	began := f.messages+len(f.event) > 0 || bytes.HasPrefix(rest, []byte("data:")) || f.framing == objects && bytes.HasPrefix(rest, []byte("{"))
	err := f.use(rest)
	if err == nil {
		err = f.endEvent()
	}
	if began && !errors.Is(err, errDone) && CauseOf(err) == record.Malformed {
		return Failf(record.Cut, "the stream ended in the middle of a message")
	}
	return err
}

// notEvents explains a line that does not belong in an event stream.
func notEvents(line []byte) error {
	_, err := parseJSON(line)
	switch {
	case CauseOf(err) == record.ServerError:
		return err
	case line[0] == '{':
		return Failf(record.Malformed, "expected a stream of events, found plain JSON (if the server cannot stream, use --no-stream): %s", excerpt(string(line)))
	}
	return Failf(record.Malformed, "expected a stream of events, found: %s", excerpt(string(line)))
}
