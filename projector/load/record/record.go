// Package record defines what is kept of a run, and reads and writes it as JSON
// lines: a header, one record for each request, and an end line. Every figure is
// made from these, so a stored run can be judged again without its server.
package record

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
)

// A Record is one request. Its times count from the header's Start, and are
// stored in whole microseconds.
type Record struct {
	ID     string `json:"id"` // sent as X-Request-Id
	Warmup bool   `json:"warmup,omitzero"`

	Scheduled time.Duration `json:"scheduled_us,format:micro"`     // when it was due; in a closed loop, when its place came free
	Held      time.Duration `json:"held_us,omitzero,format:micro"` // how long the concurrency cap kept it back after that
	Sent      time.Duration `json:"sent_us,format:micro"`
	End       time.Duration `json:"end_us,format:micro"` // when the reply's last message, or the failure, came
	Events    []Event       `json:"-"`                   // empty unless the reply was streamed

	// Each counts from 1, and is 0 in a run without conversations, or with one server.
	Conversation int `json:"conversation,omitzero"`
	Turn         int `json:"turn,omitzero"`
	Replica      int `json:"replica,omitzero"`

	AskedPrompt int `json:"asked_prompt_tokens,omitzero"` // 0 for a text of unknown length
	AskedOutput int `json:"asked_output_tokens"`

	// As the server counted them, or failing that a tokenizer.
	PromptTokens model.Optional[int] `json:"prompt_tokens,omitzero"`
	OutputTokens model.Optional[int] `json:"output_tokens,omitzero"`
	CachedTokens model.Optional[int] `json:"cached_tokens,omitzero"` // prompt tokens that came from the prefix cache

	Finish string `json:"finish,omitzero"` // the server's reason for ending, such as "length"
	Cause  Cause  `json:"cause,omitzero"`  // empty on success
	Error  string `json:"error,omitzero"`
}

// An Event is a message of a stream that held output.
type Event struct {
	At     time.Duration
	Tokens int // 0 if the server did not say
}

// Failed is false for a request that was interrupted.
func (r *Record) Failed() bool { return r.Cause != "" && r.Cause != Interrupted }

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
	first, last := lo.FirstOrEmpty(r.Events), lo.LastOrEmpty(r.Events)
	later := r.OutputTokens.Or(0) - max(first.Tokens, 1)
	if len(r.Events) < 2 || later < 1 {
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
func NewRunID() string { return fmt.Sprintf("%016x", rand.Uint64()) }

// ID returns the id of a run's nth request. Its length is fixed and it has no hyphen,
// so that it can be found again inside the longer id that a server makes of it.
func ID(run string, n int) string {
	return run + strconv.FormatUint(1<<32|uint64(uint32(n)), 16)[1:]
}

// Schema names the format of a records file.
const Schema = "stepload.requests/1"

// A Header says what a run set out to do. It holds no secret.
type Header struct {
	Run string `json:"run"` // see [NewRunID]
	// Test is shared by the workers of one distributed test, whose runs are reported as one.
	Test      string    `json:"test,omitempty"`
	Start     time.Time `json:"start"`
	Version   string    `json:"version,omitempty"`
	Label     string    `json:"label,omitempty"`
	Simulated bool      `json:"simulated,omitempty"`
	// Evidence says how far a simulated run can be relied on, and Because why no further.
	Evidence string   `json:"evidence,omitempty"`
	Because  []string `json:"because,omitempty"`

	Backend string `json:"backend"`
	URL     string `json:"url,omitempty"`
	// Replicas has each server's address, if there are several; URL is then the first.
	Replicas  []string `json:"replicas,omitempty"`
	Route     string   `json:"route,omitempty"`
	Model     string   `json:"model,omitempty"`
	Tokenizer string   `json:"tokenizer,omitempty"`

	Traffic    Traffic    `json:"traffic"`
	Objectives Objectives `json:"objectives,omitzero"`
	// FreeLength is set where a reply may end before the length asked for.
	FreeLength bool              `json:"free_length,omitempty"`
	Metadata   map[string]string `json:"metadata,omitempty"`
}

// Traffic describes a workload.
type Traffic struct {
	Arrival     string  `json:"arrival"`
	Rate        float64 `json:"rate,omitempty"` // requests, or conversations, a second
	Burstiness  float64 `json:"burstiness,omitempty"`
	Ramp        string  `json:"ramp,omitempty"`
	RampTo      float64 `json:"ramp_to,omitempty"`
	Speed       float64 `json:"speed,omitempty"`
	Concurrency int     `json:"concurrency,omitempty"`
	Requests    int     `json:"requests,omitempty"`
	Seconds     float64 `json:"duration_s,omitempty"`

	Trace        string `json:"trace,omitempty"`
	PromptTokens string `json:"prompt_tokens,omitempty"`
	OutputTokens string `json:"output_tokens,omitempty"`
	PrefixTokens int    `json:"prefix_tokens,omitempty"`
	Prefixes     int    `json:"prefixes,omitempty"`
	Turns        string `json:"turns,omitempty"` // set if the requests are turns of conversations
	Think        string `json:"think,omitempty"`
	MaxLength    int    `json:"max_model_len,omitempty"`
	// Shared is set where prompts are meant to meet in the server's prefix cache.
	Shared bool  `json:"shared_prompts,omitempty"`
	Seed   int64 `json:"seed"`
}

// An End holds what is known only once a run is over. A killed run has none.
type End struct {
	Changes
	Interrupted bool `json:"interrupted,omitempty"`
	// Unsent counts requests that were due, but still held back when the time was up.
	Unsent int `json:"unsent,omitempty"`
	// Abandoned counts turns that were not sent because an earlier one had failed.
	Abandoned int `json:"abandoned_turns,omitempty"`
	// ClientCPU is the share of its cores that the client used, in percent; 0 if unknown.
	ClientCPU float64  `json:"client_cpu_pct,omitempty"`
	Figures   []Figure `json:"figures,omitempty"`
	// Warnings are those that the records cannot give again, such as that a replica was down.
	Warnings []model.Warning `json:"warnings,omitempty"`
	Server   []ServerSample  `json:"server_metrics,omitempty"`
}

// A ServerSample is one reading of a server's own metrics. The counts are since the
// measured requests began. What the server does not tell is missing.
type ServerSample struct {
	At      float64 `json:"at_s"` // after the header's Start
	Replica int     `json:"replica,omitempty"`

	KVUsage     model.Optional[float64] `json:"kv_usage,omitzero"` // 0 to 1
	Running     model.Optional[float64] `json:"running,omitzero"`
	Waiting     model.Optional[float64] `json:"waiting,omitzero"`
	Preemptions model.Optional[float64] `json:"preemptions,omitzero"`
	PrefixHits  model.Optional[float64] `json:"prefix_hit_rate,omitzero"` // 0 to 1, of the prompt tokens
	Acceptance  model.Optional[float64] `json:"acceptance_rate,omitzero"` // 0 to 1, of the draft tokens
}

// Changes counts how a workload departed from its source.
type Changes struct {
	Clipped  int `json:"clipped,omitempty"`  // shortened to fit the model
	Skipped  int `json:"skipped,omitempty"`  // left out as too long
	Empty    int `json:"empty,omitempty"`    // trace rows left out for having no prompt or no output
	Repeated int `json:"repeated,omitempty"` // texts that had been sent before
}

// A Figure is a measurement that the records do not give, such as energy.
type Figure struct {
	Key   string  `json:"key"`   // in JSON and CSV: "joules_per_token"
	Label string  `json:"label"` // in the table: "Energy per output token (J)"
	Value float64 `json:"value"`
}

// Figures are a list that leaves out what is not known.
type Figures []Figure

// Add appends a figure, if it is finite.
func (f *Figures) Add(key, label string, value float64) {
	if !math.IsNaN(value) && !math.IsInf(value, 0) {
		*f = append(*f, Figure{key, label, value})
	}
}

// Value returns the figure with the key, or NaN.
func (f Figures) Value(key string) float64 {
	return lo.FindOrElse(f, Figure{Value: math.NaN()}, func(f Figure) bool { return f.Key == key }).Value
}

// Virtual reports whether the run was played in virtual time, against no server.
func (h Header) Virtual() bool { return h.Simulated && h.URL == "" }

// Objectives are the limits that a good request keeps. Zero means no limit.
// As text they are "ttft=500ms,tpot=50ms,e2el=10s"; a bare number is in milliseconds.
type Objectives struct {
	TTFT, TPOT, E2EL time.Duration
}

func objectiveNames() []string { return []string{"ttft", "tpot", "e2el"} }

func (o *Objectives) limits() []*time.Duration { return []*time.Duration{&o.TTFT, &o.TPOT, &o.E2EL} }

// IsZero reports whether there is no limit at all.
func (o Objectives) IsZero() bool { return o == Objectives{} }

func (o Objectives) String() string {
	var parts []string
	for i, limit := range o.limits() {
		if *limit > 0 {
			parts = append(parts, objectiveNames()[i]+"="+limit.String())
		}
	}
	return strings.Join(parts, ",")
}

// MarshalText writes what UnmarshalText reads.
func (o Objectives) MarshalText() ([]byte, error) { return []byte(o.String()), nil }

// Keys counts the limits, which tells the command line whether a second --objective replaced one.
func (o Objectives) Keys() int { return strings.Count(o.String(), "=") }

// UnmarshalText adds the limits of text to o, so that a flag may be given several times.
func (o *Objectives) UnmarshalText(text []byte) error {
	for part := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' || r == ' ' }) {
		name, value, ok := strings.Cut(strings.Replace(part, ":", "=", 1), "=")
		name = strings.ToLower(name)
		limit, _ := time.ParseDuration(value)
		ms, err := strconv.ParseFloat(value, 64)
		if err == nil && math.Abs(ms) < 1e12 {
			limit = time.Duration(ms * float64(time.Millisecond))
		}
		switch at := slices.Index(objectiveNames(), name); {
		case !ok:
			return fmt.Errorf("objective %q: expected a name and a limit, such as ttft=500ms", part)
		case at < 0:
			return document.Unknown("objective", name, objectiveNames())
		case limit <= 0:
			return fmt.Errorf("objective %s: expected a time above zero, such as 500ms, found %q", name, value)
		default:
			*o.limits()[at] = limit
		}
	}
	return nil
}
