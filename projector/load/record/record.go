// Package record defines what is kept of a run, and reads and writes it as JSON
// lines: a header, one record for each request, and an end line. Every figure is
// made from these, so a stored run can be judged again without its server.
package record

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"time"

	"stepcheck/model"
)

// A Record is one request. Its times count from the header's Start, and are
// stored in whole microseconds.
type Record struct {
	ID     string `json:"-"` // sent as X-Request-Id
	Warmup bool   `json:"-"`

	Scheduled time.Duration `json:"-"` // when it was due; in a closed loop, when its place came free
	Held      time.Duration `json:"-"` // how long the concurrency cap kept it back after that
	Sent      time.Duration `json:"-"`
	End       time.Duration `json:"-"` // when the reply's last message, or the failure, came
	Events    []Event       `json:"-"` // empty unless the reply was streamed

	// Each counts from 1, and is 0 in a run without conversations, or with one server.
	Conversation int `json:"conversation,omitempty"`
	Turn         int `json:"turn,omitempty"`
	Replica      int `json:"replica,omitempty"`

	AskedPrompt int `json:"asked_prompt_tokens,omitempty"` // 0 for a text of unknown length
	AskedOutput int `json:"asked_output_tokens"`

	// As the server counted them, or failing that a tokenizer.
	PromptTokens model.Optional[int] `json:"prompt_tokens,omitzero"`
	OutputTokens model.Optional[int] `json:"output_tokens,omitzero"`
	CachedTokens model.Optional[int] `json:"cached_tokens,omitzero"` // prompt tokens that came from the prefix cache

	Finish string `json:"finish,omitempty"` // the server's reason for ending, such as "length"
	Cause  Cause  `json:"cause,omitempty"`  // empty on success
	Error  string `json:"error,omitempty"`
}

// An Event is a message of a stream that held output.
type Event struct {
	At     time.Duration
	Tokens int // 0 if the server did not say
}

// Lag returns how late the client itself was in sending the request.
func (r *Record) Lag() time.Duration { return r.Sent - r.Scheduled - r.Held }

// TTFT returns the time from sending to the first output.
func (r *Record) TTFT() model.Optional[time.Duration] {
	if len(r.Events) == 0 {
		return model.Optional[time.Duration]{}
	}
	return model.Some(r.Events[0].At - r.Sent)
}

// TPOT returns the time per output token after the first event.
func (r *Record) TPOT() model.Optional[time.Duration] {
	if len(r.Events) < 2 {
		return model.Optional[time.Duration]{}
	}
	first, last := r.Events[0], r.Events[len(r.Events)-1]
	later := r.OutputTokens.Or(0) - max(first.Tokens, 1)
	if later < 1 {
		return model.Optional[time.Duration]{}
	}
	return model.Some((last.At - first.At) / time.Duration(later))
}

// Truncate cuts the times to what a file holds, so that figures made now and
// figures made from the file are equal.
func (r *Record) Truncate() {
	cut := func(t time.Duration) time.Duration { return t - t%time.Microsecond }
	if r.Held > 0 {
		r.Held = cut(r.Scheduled+r.Held) - cut(r.Scheduled)
	}
	r.Scheduled, r.Sent, r.End = cut(r.Scheduled), cut(r.Sent), cut(r.End)
	for i := range r.Events {
		r.Events[i].At = cut(r.Events[i].At)
	}
}

// A Cause says why a request failed.
type Cause string

// The causes, besides those of [HTTPStatus].
const (
	Refused     Cause = "refused"      // nothing listens there
	Unreachable Cause = "unreachable"  // no such host, or no route to it
	TLS         Cause = "tls"          // the handshake or the certificate
	Reset       Cause = "reset"        // the connection broke
	Timeout     Cause = "timeout"      // no whole reply in time
	ServerError Cause = "server_error" // an error inside a reply that began well
	Cut         Cause = "cut"          // the reply stopped before its end
	Malformed   Cause = "malformed"    // the reply is not in the backend's format
	Endless     Cause = "endless"      // the reply is far longer than the request allows
	Client      Cause = "client"       // this machine ran out of files or ports
	Interrupted Cause = "interrupted"  // the run was stopped; this is not counted as a failure
)

// HTTPStatus returns the cause for a reply with an error status, such as "http_429".
func HTTPStatus(code int) Cause { return Cause(fmt.Sprintf("http_%d", code)) }

// NewRunID returns 16 random hex digits.
func NewRunID() string {
	var id [8]byte
	_, _ = rand.Read(id[:]) // never fails
	return hex.EncodeToString(id[:])
}

// ID returns the id of a run's nth request. Its length is fixed and it has no hyphen,
// so that it can be found again inside the longer id that a server makes of it.
func ID(run string, n int) string {
	var digits [8]byte
	hex.Encode(digits[:], binary.BigEndian.AppendUint32(make([]byte, 0, 4), uint32(n)))
	return run + string(digits[:])
}
