package locust

import (
	"cmp"
	"math"
	"time"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// A report is what has happened since the last one, in the form of Locust's "stats" message.
type report struct {
	Entries     []*entry            `msgpack:"stats"`
	Total       *entry              `msgpack:"stats_total"`
	Errors      map[string]*failure `msgpack:"errors"`
	UserCount   int                 `msgpack:"user_count"`
	UserClasses map[string]int      `msgpack:"user_classes_count"`

	Requests []row `msgpack:"request-metrics"`

	// The master of ai-on-gke's tasks.py needs these too. Its lists have a value for each
	// success, so there a missing one is 0.
	Successes      int       `msgpack:"success-count"`
	Failures       int       `msgpack:"failure-count"`
	TokensSent     []int     `msgpack:"tokens-sent"`
	TokensReceived []int     `msgpack:"tokens-received"`
	Times          []float64 `msgpack:"test-time"`
	FirstTokens    []float64 `msgpack:"time_to_first_token"`
}

// A row is one request for the master's CSV. Its times are in seconds.
type row struct {
	Success    int      `msgpack:"success"`
	Time       float64  `msgpack:"total_request_time"`
	FirstToken *float64 `msgpack:"time_to_first_token"`
	Input      *int     `msgpack:"input_tokens"`
	Output     *int     `msgpack:"output_tokens"`
}

// An entry is a line of Locust's statistics. Its times are in milliseconds.
type entry struct {
	Name        string        `msgpack:"name"`
	Method      string        `msgpack:"method"`
	Start       float64       `msgpack:"start_time"`
	Last        *float64      `msgpack:"last_request_timestamp"`
	Requests    int           `msgpack:"num_requests"`
	Untimed     int           `msgpack:"num_none_requests"`
	Failures    int           `msgpack:"num_failures"`
	Sum         float64       `msgpack:"total_response_time"`
	Min         *float64      `msgpack:"min_response_time"`
	Max         float64       `msgpack:"max_response_time"`
	Size        int           `msgpack:"total_content_length"`
	Histogram   map[int]int   `msgpack:"response_times"`
	PerSecond   map[int64]int `msgpack:"num_reqs_per_sec"`
	FailsPerSec map[int64]int `msgpack:"num_fail_per_sec"`
}

type failure struct {
	Name        string  `msgpack:"name"`
	Method      string  `msgpack:"method"`
	Error       string  `msgpack:"error"`
	Occurrences int     `msgpack:"occurrences"`
	First       float64 `msgpack:"first_seen"`
	Last        float64 `msgpack:"last_seen"`
}

// The method of every line of the statistics, and the name of the first.
const method, latencyName = "LLM", "latency"

// newReport starts an empty report. No list or map is nil, which Python would read as None.
func newReport() *report {
	line := func(name string) *entry {
		return &entry{Name: name, Method: method, Start: unixNow(), Histogram: map[int]int{}, PerSecond: map[int64]int{}, FailsPerSec: map[int64]int{}}
	}
	return &report{
		Total: line("Aggregated"), Entries: []*entry{line(latencyName), line("time to first token")}, Errors: map[string]*failure{},
		Requests: []row{}, TokensSent: []int{}, TokensReceived: []int{}, Times: []float64{}, FirstTokens: []float64{},
	}
}

// add counts a request once in the total, which is all that Locust's charts draw. The total's
// time is the latency, or the TTFT.
func (p *report) add(r *record.Record, chartFirstToken bool) {
	latency, first := model.Some(r.End-r.Sent), r.TTFT()
	p.Entries[0].add(r, latency)
	if first.Known && r.Cause == "" {
		p.Entries[1].add(r, first)
	}
	if chartFirstToken {
		p.Total.add(r, first)
	} else {
		p.Total.add(r, latency)
	}
	line := row{Time: latency.Value.Seconds(), FirstToken: orNil(first.Value.Seconds(), first.Known),
		Input: orNil(r.PromptTokens.Value, r.PromptTokens.Known), Output: orNil(r.OutputTokens.Value, r.OutputTokens.Known)}
	if r.Cause == "" {
		line.Success, p.Successes = 1, p.Successes+1
		p.TokensSent, p.TokensReceived = append(p.TokensSent, r.PromptTokens.Or(0)), append(p.TokensReceived, r.OutputTokens.Or(0))
		p.Times, p.FirstTokens = append(p.Times, line.Time), append(p.FirstTokens, first.Value.Seconds())
	} else {
		// Grouped by cause: messages hold ports and ids, and would give the master a line for every request.
		f := cmp.Or(p.Errors[string(r.Cause)], &failure{Name: latencyName, Method: method, Error: string(r.Cause) + ": " + r.Error, First: unixNow()})
		f.Occurrences, f.Last = f.Occurrences+1, unixNow()
		p.Errors[string(r.Cause)], p.Failures = f, p.Failures+1
	}
	p.Requests = append(p.Requests, line)
}

// add gives a failure no time, so that a server which refuses at once does not look fast.
func (e *entry) add(r *record.Record, took model.Optional[time.Duration]) {
	now := unixNow()
	e.Requests, e.Last = e.Requests+1, &now
	e.PerSecond[int64(now)]++
	if r.Cause != "" {
		e.Failures++
		e.FailsPerSec[int64(now)]++
	}
	if r.Cause != "" || !took.Known {
		e.Untimed++
		return
	}
	ms := took.Value.Seconds() * 1e3
	whole := math.Round(ms) // the web UI may show the extremes as percentiles, with every digit
	e.Sum, e.Min, e.Max = e.Sum+ms, new(min(whole, *cmp.Or(e.Min, &whole))), max(e.Max, whole)
	e.Histogram[bucket(ms)]++
}

// bucket rounds as Locust does: to a millisecond, and from 100 ms to 100 s to two digits.
func bucket(ms float64) int {
	unit := 1.0
	for unit < 1000 && ms >= 100*unit {
		unit *= 10
	}
	return int(math.RoundToEven(ms/unit) * unit)
}
