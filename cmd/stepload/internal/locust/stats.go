package locust

import (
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

	latency, firstToken *entry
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

// The lines of the statistics.
const (
	method         = "LLM"
	latencyName    = "latency"
	firstTokenName = "time to first token"
)

// newReport starts an empty report. No list or map is nil, which Python would read as None.
func newReport(now time.Time) *report {
	return &report{
		Entries: []*entry{}, Errors: map[string]*failure{}, Requests: []row{},
		TokensSent: []int{}, TokensReceived: []int{}, Times: []float64{}, FirstTokens: []float64{},
		Total: newEntry("Aggregated", now), latency: newEntry(latencyName, now), firstToken: newEntry(firstTokenName, now),
	}
}

func newEntry(name string, now time.Time) *entry {
	return &entry{Name: name, Method: method, Start: unixSeconds(now),
		Histogram: map[int]int{}, PerSecond: map[int64]int{}, FailsPerSec: map[int64]int{}}
}

// add counts a request once in the total, which is all that Locust's charts draw. The total's
// time is the latency, or the TTFT. A failure has neither, so that a server which
// refuses at once does not look fast.
func (p *report) add(r *record.Record, now time.Time, chartFirstToken bool) {
	latency := model.Optional[time.Duration]{Value: r.End - r.Sent, Known: r.Cause == ""}
	first := r.TTFT()
	firstToken := model.Optional[time.Duration]{Value: first.Value, Known: first.Known && r.Cause == ""}

	p.latency.add(r, now, latency)
	if firstToken.Known {
		p.firstToken.add(r, now, firstToken)
	}
	if chartFirstToken {
		p.Total.add(r, now, firstToken)
	} else {
		p.Total.add(r, now, latency)
	}

	line := row{Time: latency.Value.Seconds(), Input: pointer(r.PromptTokens), Output: pointer(r.OutputTokens)}
	if first.Known {
		line.FirstToken = new(first.Value.Seconds())
	}
	if r.Cause == "" {
		line.Success = 1
		p.Successes++
		p.TokensSent, p.TokensReceived = append(p.TokensSent, r.PromptTokens.Or(0)), append(p.TokensReceived, r.OutputTokens.Or(0))
		p.Times, p.FirstTokens = append(p.Times, line.Time), append(p.FirstTokens, first.Value.Seconds())
	} else {
		p.addFailure(r, now)
	}
	p.Requests = append(p.Requests, line)
}

// addFailure groups by cause, and shows the first message of each: messages hold ports and
// ids, and would otherwise give the master a line for every request.
func (p *report) addFailure(r *record.Record, now time.Time) {
	f := p.Errors[string(r.Cause)]
	if f == nil {
		f = &failure{Name: latencyName, Method: method, Error: string(r.Cause) + ": " + r.Error, First: unixSeconds(now)}
		p.Errors[string(r.Cause)] = f
	}
	f.Occurrences++
	f.Last = unixSeconds(now)
	p.Failures++
}

// seal lists the entries that have anything in them.
func (p *report) seal() {
	for _, e := range []*entry{p.latency, p.firstToken} {
		if e.Requests > 0 {
			p.Entries = append(p.Entries, e)
		}
	}
}

func (e *entry) add(r *record.Record, now time.Time, took model.Optional[time.Duration]) {
	e.Requests++
	e.PerSecond[now.Unix()]++
	e.Last = new(unixSeconds(now))
	if r.Cause != "" {
		e.Failures++
		e.FailsPerSec[now.Unix()]++
	}
	if !took.Known {
		e.Untimed++
		return
	}
	ms := took.Value.Seconds() * 1e3
	e.Sum += ms
	whole := math.Round(ms) // the web UI may show these two as percentiles, with every digit
	e.Max = max(e.Max, whole)
	if e.Min == nil || whole < *e.Min {
		e.Min = &whole
	}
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

func unixSeconds(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }

func pointer(n model.Optional[int]) *int {
	if !n.Known {
		return nil
	}
	return new(n.Value)
}
