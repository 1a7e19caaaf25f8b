package model

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model/document"
)

// A Step is one engine iteration: a batch and its measured time.
//
// Readers fill a Step in place and reuse its slices, so it is valid only until
// it is filled again. Its strings may be kept; Clone keeps the rest.
type Step struct {
	Iteration int      // counts the run's usable steps from 0, before any selection
	Batch     Batch    // never empty: idle steps are only counted
	IDs       []string // one for each request, or empty if the log has none
	Seconds   float64  // the actual time, finite and positive

	Engine  int               // the data-parallel engine; 0 if there is only one
	Number  Optional[int]     // the server's count of the engine's steps, which engines in lockstep share
	Peers   []Batch           // the other engines' batches in this step, where known; an idle engine's is empty
	Queue   Optional[int]     // requests waiting
	Start   Optional[float64] // Unix seconds, or seconds on the log's own monotonic clock
	Segment string            // the log's label for this part of the workload, if any
	Source  Position          // the step's first line

	// Window is nil unless the log has windows in place of steps. Seconds is then its length.
	Window *Window

	KVUsage   Optional[float64] // the share of the KV cache that is in use, from 0 to 1
	Arrivals  []Arrival         // of the requests that are first scheduled in this step, if the log has them
	Prefixes  []Sharing         // likewise
	Preempted []string          // the ids of the requests that were preempted for this step

	Kernels *Kernels // nil unless the log is a profiler's trace; never changed, so it may be kept
}

// An Arrival is when a request reached the server, on the clock of [Step.Start].
type Arrival struct {
	ID string
	At float64
}

// A Sharing says what a request's prompt shares with earlier ones, whether or not a cache had it.
// The numbers of requests count from 1, and 0 stands for none.
type Sharing struct {
	ID        string
	Number    int // the request's own
	From      int // the request whose prompt and output begin with
	Tokens    int // so many of this prompt's first tokens
	Continues int // the request whose conversation this is the next turn of
}

// Clone returns a copy that shares no slice with s.
func (s *Step) Clone() Step {
	c := *s
	c.Arrivals = slices.Clone(s.Arrivals)
	c.Prefixes = slices.Clone(s.Prefixes)
	c.Preempted = slices.Clone(s.Preempted)
	c.Batch = slices.Clone(s.Batch)
	c.IDs = slices.Clone(s.IDs)
	c.Peers = slices.Clone(s.Peers)
	for i, peer := range c.Peers {
		c.Peers[i] = slices.Clone(peer)
	}
	return c
}

// A Position is a place in a file. Line counts from 1, and is 0 for the file as a whole.
type Position struct {
	File string `json:"file,omitempty"`
	Line int    `json:"line,omitempty"`
}

// String returns "file:line", less the parts that are unknown.
func (p Position) String() string {
	switch {
	case p.Line == 0:
		return p.File
	case p.File == "":
		return "line " + strconv.Itoa(p.Line)
	}
	return p.File + ":" + strconv.Itoa(p.Line)
}

// A Warning is a fault that did not stop the work.
type Warning struct {
	Position
	Kind    string `json:"kind"` // a short fixed phrase; warnings of one kind are folded together
	Message string `json:"message"`
}

// String returns the message behind its position.
func (w Warning) String() string {
	at := w.Position.String()
	if at != "" {
		return at + ": " + w.Message
	}
	return w.Message
}

// Warnings is a list in the making.
type Warnings []Warning

// AddIf adds a warning that has no position, if it applies.
func (w *Warnings) AddIf(applies bool, kind, format string, args ...any) {
	if applies {
		*w = append(*w, Warning{Kind: kind, Message: fmt.Sprintf(format, args...)})
	}
}

// Detail says how well a log tells the batch.
type Detail string

// The levels of detail, best first.
const (
	DetailRequests  Detail = "requests"  // exact
	DetailTotals    Detail = "totals"    // sums, spread evenly over the requests
	DetailEstimated Detail = "estimated" // context inferred
	DetailWindows   Detail = "windows"   // no steps, but a [Window] for each stretch of time
)

// A Run is what a log says about itself, and what reading it has left out so far.
type Run struct {
	Name      string // the log's file name
	Format    string
	Clock     string // the timer that gives the actual time
	Detail    Detail
	Simulated bool // made by an emulator or by hand: it proves nothing about a model
	Spec      Spec // what the log says of its deployment

	// Restarted is what it has said of a later start of the server, as far as it has been read.
	Restarted *Spec

	Kernels []KernelSum // of a profiler's trace, the largest first

	Idle       int            // steps with no request
	Skipped    int            // steps that could not be read or have no usable time
	SkippedFor map[string]int // Skipped, by the warning's kind
}

// A Request is one request's share of a step.
type Request struct {
	Context  int  // tokens cached before the step
	Tokens   int  // tokens scheduled in the step
	Decoding bool // generating output; a speculative decode has more than one token
}

// NewRequest is for sources that do not say which requests decode:
// one token on a non-empty context is a decode.
func NewRequest(context, tokens int) Request {
	return Request{Context: context, Tokens: tokens, Decoding: tokens == 1 && context > 0}
}

// A Batch is the requests of one step, in the log's order.
type Batch []Request

// Totals sums a batch.
type Totals struct {
	Prefills, Decodes             int // requests
	PrefillTokens, DecodeTokens   int // tokens scheduled
	PrefillContext, DecodeContext int // tokens cached before the step
}

// Totals sums the batch in one pass.
func (b Batch) Totals() Totals {
	var t Totals
	for _, r := range b {
		if r.Decoding {
			t.Decodes++
			t.DecodeTokens += r.Tokens
			t.DecodeContext += r.Context
		} else {
			t.Prefills++
			t.PrefillTokens += r.Tokens
			t.PrefillContext += r.Context
		}
	}
	return t
}

// Requests is the batch size.
func (t Totals) Requests() int { return t.Prefills + t.Decodes }

// Tokens is the number of tokens scheduled.
func (t Totals) Tokens() int { return t.PrefillTokens + t.DecodeTokens }

// Context is the number of tokens cached before the step.
func (t Totals) Context() int { return t.PrefillContext + t.DecodeContext }

// Phase says what kind of work the batch holds.
func (t Totals) Phase() Phase {
	switch {
	case t.Prefills == 0:
		return Decode
	case t.Decodes == 0:
		return Prefill
	}
	return Mixed
}

// A Phase is the kind of work in a step. Its values index arrays of length NumPhases.
type Phase int

// The phases, in the order that reports list them.
const (
	Decode  Phase = iota // only decoding requests
	Mixed                // both kinds; under load nearly all prefill work is here
	Prefill              // no decoding request

	NumPhases = 3
)

// String returns "decode", "mixed" or "prefill".
func (p Phase) String() string { return [NumPhases]string{"decode", "mixed", "prefill"}[p] }

// A Class is a kind of kernel. The time of a step's kernels of one class is a measured term.
type Class int

// The classes.
const (
	GEMM          Class = iota // dense matrix products, without the head
	Experts                    // the experts' matrix products
	Attention                  // without the projections around it
	Head                       // the product with the vocabulary
	Communication              // collectives and transfers between devices
	Other                      // norms, rotary embeddings, activations, routing, cache writes, sampling and copies
	NumClasses
)

// ClassNames returns the classes' names, in order.
func ClassNames() []string {
	return []string{"gemm", "experts", "attention", "head", "communication", "other"}
}

func (c Class) String() string { return ClassNames()[c] }

// ParseClass returns the class with a name.
func ParseClass(name string) (Class, error) {
	i := slices.Index(ClassNames(), strings.ToLower(strings.TrimSpace(name)))
	if i < 0 {
		return 0, document.Unknown("class", name, ClassNames())
	}
	return Class(i), nil
}

// MarshalText returns the class's name.
func (c Class) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

// UnmarshalText is [ParseClass].
func (c *Class) UnmarshalText(name []byte) (err error) {
	*c, err = ParseClass(string(name))
	return err
}

// ByClass returns the time on the device.
func (b Breakdown) ByClass() [NumClasses]float64 {
	return [NumClasses]float64{
		GEMM: b.Linear - b.Experts - b.Elementwise, Experts: b.Experts, Attention: b.Attention,
		Head: b.Head, Communication: b.Communication, Other: b.Elementwise,
	}
}

// A KernelSum is all the calls of one kernel in a trace, on the mean rank.
type KernelSum struct {
	Name    string  `json:"name"`
	Class   Class   `json:"class"`
	Unknown bool    `json:"unknown,omitempty"` // no pattern knows its name, so it counts as Other
	Calls   int     `json:"calls"`
	Seconds float64 `json:"seconds"`
}

// Kernels is what a profiler saw of a step on a device. Times are in seconds, and the means over
// the ranks that were traced.
type Kernels struct {
	// Seconds add up to the step's. Kernels that overlap share the time that they have in common.
	Seconds [NumClasses]float64 `json:"seconds"`

	// Neither of these is part of the step's time.
	Wait float64 `json:"wait_s,omitempty"` // in collectives, for the slowest rank; 0 unless several were traced
	Idle float64 `json:"idle_s,omitempty"` // between the step's kernels: the host's time, which a profiler lengthens

	NoContexts bool `json:"no_contexts,omitempty"`      // the batch's contexts are not known, so attention cannot be judged
	Guessed    bool `json:"guessed_contexts,omitempty"` // one figure stands for them all, so it can be judged only roughly
}
