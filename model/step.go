package model

import (
	"slices"
	"strconv"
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
