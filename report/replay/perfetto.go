package replay

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"

	"stepcheck/projector/load/requests"
)

// mostTracedSteps bounds a trace to about 100 MB, which a browser can still open.
const mostTracedSteps = 250_000

// A perfettoTrace writes steps and requests as they come, in the JSON format that ui.perfetto.dev opens.
// Each engine is a process with a track of steps, its counters, and tracks of requests. A failed
// write shows in Close.
type perfettoTrace struct {
	out     *bufio.Writer
	events  *json.Encoder
	started bool
	engines map[int]*traceEngine

	steps, threads int
	lastIteration  int
	Full           bool // steps were left out
}

type traceEngine struct {
	steps    track
	requests []track
	counters map[string]float64
}

// A track is what the format calls a thread. Its slices may nest, but not overlap.
type track struct {
	thread int
	end    int64 // of its latest slice
}

type traceEvent struct {
	Name     string    `json:"name"`
	Phase    string    `json:"ph"`
	Process  int       `json:"pid"`
	Thread   int       `json:"tid"`
	Time     int64     `json:"ts"` // microseconds
	Duration int64     `json:"dur,omitempty"`
	Category string    `json:"cat,omitempty"`
	Args     traceArgs `json:"args,omitempty"`
}

type traceArgs map[string]any

// newPerfettoTrace starts a trace.
func newPerfettoTrace(w io.Writer, log string, simulated bool) *perfettoTrace {
	t := &perfettoTrace{out: bufio.NewWriter(w), engines: map[int]*traceEngine{}}
	t.events = json.NewEncoder(t.out)
	about, _ := json.Marshal(traceArgs{"log": log, "simulated": simulated}) // a string and a bool cannot fail
	fmt.Fprintf(t.out, `{"displayTimeUnit":"ms","otherData":%s,"traceEvents":[`+"\n", about)
	return t
}

// micros converts a time. Perfetto drops what lies before zero, as an early arrival may.
func micros(seconds float64) int64 { return int64(math.Round(max(seconds, 0) * 1e6)) }

func (t *perfettoTrace) write(engine int, e traceEvent) {
	if t.started {
		_ = t.out.WriteByte(',')
	}
	t.started = true
	e.Process = engine + 1 // 0 is the kernel's
	_ = t.events.Encode(e)
}

func (t *perfettoTrace) engine(number int) *traceEngine {
	if t.engines[number] == nil {
		t.write(number, traceEvent{Name: "process_name", Phase: "M", Args: traceArgs{"name": fmt.Sprintf("engine %d", number)}})
		t.engines[number] = &traceEngine{steps: t.newTrack(number, "steps"), counters: map[string]float64{}}
	}
	return t.engines[number]
}

func (t *perfettoTrace) newTrack(engine int, name string) track {
	const firstThread = 1000 // a thread with a process's number would count as that process's
	thread := firstThread + t.threads
	t.threads++
	t.write(engine, traceEvent{Name: "thread_name", Phase: "M", Thread: thread, Args: traceArgs{"name": name}})
	return track{thread: thread}
}

// AddStep writes a step. It begins no earlier than the last one ended.
func (t *perfettoTrace) AddStep(s *entry) {
	t.Full = t.steps == mostTracedSteps
	if t.Full {
		return
	}
	t.steps++
	t.lastIteration = s.Iteration
	e := t.engine(s.Engine)
	start := max(micros(s.Start), e.steps.end)
	e.steps.end = max(micros(s.Service.End), start+1)
	details := traceArgs{"step": s.Iteration, "line": s.Source.Line, "requests": s.Requests, "tokens": s.Tokens, "context": s.Context}
	name := s.Phase.String()
	if s.Window != nil {
		name, details = "window", traceArgs{"line": s.Source.Line, "prompt_tokens": s.Window.PromptTokens, "output_tokens": s.Window.OutputTokens}
	} else if s.Projected > 0 {
		details["projected_ms"], details["efficiency"] = round3(1e3*s.Projected), round3(1/s.Ratio())
	}
	t.write(s.Engine, traceEvent{Name: name, Phase: "X", Thread: e.steps.thread, Time: start, Duration: e.steps.end - start, Args: details})
	count := func(name, unit string, value float64, known bool) {
		last, seen := e.counters[name]
		if known && (!seen || last != value) {
			e.counters[name] = value
			t.write(s.Engine, traceEvent{Name: name, Phase: "C", Time: start, Args: traceArgs{unit: value}})
		}
	}
	count("running", "requests", float64(s.Requests), true)
	count("waiting", "requests", float64(s.Queue.Value), s.Queue.Known)
	count("KV cache", "usage", round3(s.KVUsage.Value), s.KVUsage.Known)
}

func round3(v float64) float64 { return math.Round(1e3*v) / 1e3 }

// AddRequest writes a request, with its wait, its prefill and its decoding inside it.
func (t *perfettoTrace) AddRequest(r *requests.Request) {
	if r.FirstIteration > t.lastIteration {
		return
	}
	moments := []int64{micros(r.Arrival), micros(r.Start), micros(r.FirstToken), micros(r.End)}
	thread := t.freeThread(r.Engine, moments[0], moments[3])
	slice := func(name string, from, to int64, details traceArgs) {
		if from < to {
			t.write(r.Engine, traceEvent{Name: name, Phase: "X", Thread: thread, Time: from, Duration: to - from, Category: "request", Args: details})
		}
	}
	slice("request", moments[0], moments[3], traceArgs{
		"id": r.ID, "prompt_tokens": r.Prompt, "cached_tokens": r.Cached, "output_tokens": r.Output, "preemptions": r.Preemptions,
		"first_step": r.FirstIteration, "last_step": r.LastIteration,
	})
	for i, name := range []string{"queued", "prefill", "decode"} {
		slice(name, moments[i], moments[i+1], nil)
	}
}

// freeThread returns one of an engine's tracks of requests that is free from a time, and takes it until another.
func (t *perfettoTrace) freeThread(engine int, from, to int64) int {
	e := t.engine(engine)
	i := slices.IndexFunc(e.requests, func(free track) bool { return free.end <= from })
	if i < 0 {
		i = len(e.requests)
		e.requests = append(e.requests, t.newTrack(engine, "requests"))
	}
	e.requests[i].end = to
	return e.requests[i].thread
}

// Close ends the file, and returns the first error of any write.
func (t *perfettoTrace) Close() error {
	_, _ = t.out.WriteString("]}\n")
	return t.out.Flush()
}
