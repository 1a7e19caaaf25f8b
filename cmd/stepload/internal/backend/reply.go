package backend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"time"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// A Reply collects what a backend learns of one request. A count that the server does
// not give is left missing.
type Reply struct {
	PromptTokens model.Optional[int]
	OutputTokens model.Optional[int] // if missing, the sum of the events' counts, where each has one
	CachedTokens model.Optional[int]
	Finish       string

	start    time.Time
	arrived  time.Duration
	streamed bool
	events   []record.Event
	expected int // how many events to make room for at first

	keepText   bool
	text       []byte
	answerFrom int // where in text the reasoning ends

	maxMessage  int // bytes
	maxMessages int
}

// NewReply returns the reply to a call, with times that count from start. Its text is
// kept only if it may have to be counted, or sent back.
func (c *Config) NewReply(call *Call, start time.Time, keepText bool) *Reply {
	// Generous limits: a message may repeat the prompt and all the output so far, for
	// each sequence, with escapes or log-probabilities.
	sequences := max(c.BestOf, 1)
	each := 6*len(call.Text) + 16*call.PromptTokens + 4096*call.OutputTokens
	return &Reply{
		start: start, streamed: c.Streaming, keepText: keepText, expected: min(call.OutputTokens, 256),
		maxMessage:  min(1<<20+sequences*each, 256<<20),
		maxMessages: 1024 + 4*call.OutputTokens,
	}
}

// Arrived notes that data came just now. Call it before any parsing.
func (r *Reply) Arrived() { r.arrived = time.Since(r.start) }

// Output adds output that came with the data last noted: new text, without the prompt, and
// its count of tokens, or 0 if the server does not say. In a stream each call is one
// event, and the first marks the first token. The error says that the reply is endless.
func (r *Reply) Output(text string, tokens int) error {
	if len(r.events) >= r.maxMessages || len(r.text) > r.maxMessage {
		return errEndless()
	}
	if r.events == nil {
		r.events = make([]record.Event, 0, r.expected)
	}
	r.events = append(r.events, record.Event{At: r.arrived, Tokens: tokens})
	if r.keepText {
		r.text = append(r.text, text...)
	}
	return nil
}

// Text returns the output's text, if it was kept.
func (r *Reply) Text() string { return string(r.text) }

// Answer returns the text less any reasoning, which a chat's history leaves out.
func (r *Reply) Answer() string { return string(r.text[r.answerFrom:]) }

// Fill copies the reply into a record.
func (r *Reply) Fill(rec *record.Record) {
	rec.PromptTokens, rec.OutputTokens, rec.CachedTokens = r.PromptTokens, r.OutputTokens, r.CachedTokens
	rec.Finish, rec.End = clip(r.Finish, 64), r.arrived
	if r.streamed {
		rec.Events = r.events
	}
	uncounted := slices.ContainsFunc(r.events, func(e record.Event) bool { return e.Tokens == 0 })
	if !rec.OutputTokens.Known && len(r.events) > 0 && !uncounted {
		rec.OutputTokens.Known = true
		for _, e := range r.events {
			rec.OutputTokens.Value += e.Tokens
		}
	}
}

// A Failure is the error of a request whose cause a backend knows.
type Failure struct {
	Cause   record.Cause
	Message string
}

func (f *Failure) Error() string { return f.Message }

// Failf returns a [Failure].
func Failf(cause record.Cause, format string, args ...any) error {
	return &Failure{cause, fmt.Sprintf(format, args...)}
}

// malformed returns the failure for a message that is not in the backend's format.
func malformed(message string) error {
	return Failf(record.Malformed, "unexpected reply: %s", excerpt(message))
}

func errEndless() error {
	return Failf(record.Endless, "the reply goes on far beyond the length asked for")
}

// Explain returns the cause of a request's error, and a short message with no secret in it.
func (c *Config) Explain(err error) (record.Cause, string) {
	var withURL *url.Error
	if errors.As(err, &withURL) {
		err = withURL.Err
	}
	cause, message := causeOf(err), err.Error()
	var op *net.OpError
	if errors.As(err, &op) && op.Err != nil {
		message = op.Err.Error() // without the local port, so that like errors read alike
	}
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		message = "the server closed the connection before the reply's end"
	case errors.Is(err, context.DeadlineExceeded):
		message = fmt.Sprintf("no complete reply within %s (--timeout)", c.Timeout)
	}
	message = clip(strings.Join(strings.Fields(c.Redact(message)), " "), maxErrorText)
	if cause == "http_401" || cause == "http_403" {
		message += c.keyAdvice()
	}
	return cause, message
}

func causeOf(err error) record.Cause {
	var failure *Failure
	var timeout net.Error
	var op *net.OpError
	switch {
	case errors.As(err, &failure):
		return failure.Cause
	case errors.Is(err, context.Canceled):
		return record.Interrupted
	case errors.As(err, new(*net.DNSError)):
		return record.Unreachable
	case errors.As(err, &timeout) && timeout.Timeout():
		return record.Timeout
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, windowsRefused):
		return record.Refused
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE), errors.Is(err, syscall.EADDRNOTAVAIL):
		return record.Client
	case errors.As(err, &op) && op.Op == "remote error": // an alert, such as for a client certificate
		return record.TLS
	case errors.Is(err, io.ErrUnexpectedEOF):
		return record.Cut
	case op != nil && op.Op == "dial" && !errors.Is(err, syscall.ECONNRESET):
		return record.Unreachable
	case op != nil, errors.Is(err, io.EOF):
		return record.Reset
	}
	return record.Malformed // what is left are net/http's complaints about the reply
}

const (
	windowsRefused = syscall.Errno(10061)
	maxErrorText   = 300 // bytes
)

// excerpt returns the start of a reply. It is longer than any message that is kept,
// so that a secret is hidden whole before the message is cut.
func excerpt(text string) string { return text[:min(len(text), 16<<10)] }

func clip(text string, limit int) string {
	if len(text) > limit {
		text = text[:limit] + "..."
	}
	return strings.ToValidUTF8(text, "")
}
