package locust

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
)

// MasterFile is the locustfile that the master runs.
//
//go:embed locustfile.py
var MasterFile string

// A Test is what the master asks of a worker, apart from the number of users.
type Test struct {
	Name    string // the same on every worker, and fit to name a folder
	Worker  int    // no other worker of this master has it, so it can set seeds apart
	Host    string
	Options Options
}

// Options are those of the master file. A zero one leaves the choice to the worker.
type Options struct {
	Backend       string `msgpack:"backend"`
	BestOf        int    `msgpack:"best_of"`
	MaxOutputLen  int    `msgpack:"max_output_len"`
	SaxModel      string `msgpack:"sax_model"`
	UseBeamSearch bool   `msgpack:"use_beam_search"`
	Tokenizer     string `msgpack:"tokenizer"`
	Chart         string `msgpack:"chart"` // "first-token" puts TTFT in Locust's charts
}

// A spawn is the master's order to run so many users. It sends one at each stage of a ramp.
type spawn struct {
	Timestamp   float64        `msgpack:"timestamp"`
	UserClasses map[string]int `msgpack:"user_classes_count"`
	Host        string         `msgpack:"host"`
	StopTimeout float64        `msgpack:"stop_timeout"` // seconds
	Parsed      struct {
		Options `msgpack:",inline"`
		Test    string `msgpack:"stepload_test"`
	} `msgpack:"parsed_options"`
}

// users sums the classes, since the worker has only one kind of user.
func (s spawn) users() int { return max(lo.Sum(lo.Values(s.UserClasses)), 0) }

// classes spreads the users that are alive over the master's classes. Those that are
// still finishing a request are counted under the first.
func (s spawn) classes(alive int) map[string]int {
	counts := map[string]int{}
	names := slices.Sorted(maps.Keys(s.UserClasses))
	for _, name := range names {
		counts[name] = min(s.UserClasses[name], alive)
		alive -= counts[name]
	}
	if len(names) > 0 {
		counts[names[0]] += alive
	}
	return counts
}

var plainName = regexp.MustCompile(`^\w[\w-]{0,63}$`)

// testName is the name that the master file gave the test, or else the one in use,
// or else the master's time.
func (s spawn) testName(current string) string {
	return cmp.Or(plainName.FindString(s.Parsed.Test), current, time.Unix(int64(s.Timestamp), 0).UTC().Format("20060102-150405"))
}

// Settings are a worker's own.
type Settings struct {
	Flags drive.Options
	Env   Options // see [OptionsFromEnv]
	Out   string  // the folder that gets a folder for each test
	Warn  func(format string, args ...any)
}

// DefaultOutput is the output length of ai-on-gke's tasks.py, whose options these are.
const DefaultOutput = 1024

// OptionsFromEnv reads the master file's environment variables, which the users of
// tasks.py set on their workers too.
func OptionsFromEnv(get func(string) string) (o Options, err error) {
	o.Backend, o.SaxModel, o.Tokenizer = get("BACKEND"), get("SAX_MODEL"), get("TOKENIZER")
	for name, field := range map[string]*int{"BEST_OF": &o.BestOf, "MAX_OUTPUT_LEN": &o.MaxOutputLen} {
		*field, err = strconv.Atoi(cmp.Or(get(name), "0"))
		if err != nil {
			return o, fmt.Errorf("the environment variable %s must be a whole number, not %q", name, get(name))
		}
	}
	beam := strings.ToLower(get("USE_BEAM_SEARCH"))
	o.UseBeamSearch = slices.Contains([]string{"true", "yes", "on", "1"}, beam)
	if !o.UseBeamSearch && !slices.Contains([]string{"", "false", "no", "off", "0"}, beam) {
		return o, fmt.Errorf("the environment variable USE_BEAM_SEARCH must be true or false, not %q", beam)
	}
	return o, nil
}

// Check reports the mistakes that no master could put right.
func (s Settings) Check(ctx context.Context) error {
	o, err := s.options(Test{})
	if o.Server.Backend == "" { // it is the master's to choose, so nothing can be held against it
		o.Server = backend.Options{}
	}
	err = cmp.Or(err, o.Check())
	if err != nil {
		return err
	}
	return o.CheckWorkload(ctx, true)
}

// options lays the master's choices over the flags, and those over the environment.
func (s Settings) options(t Test) (o drive.Options, err error) {
	o = s.Flags
	master, env, server := t.Options, s.Env, &o.Server
	server.URLs = lo.CoalesceSliceOrEmpty(strings.Fields(t.Host), server.URLs)
	server.Backend = cmp.Or(master.Backend, server.Backend, env.Backend)
	if server.Backend == "sax" {
		server.Model = cmp.Or(master.SaxModel, server.Model, env.SaxModel)
	}
	if master.BestOf == 1 { // the master file's default
		master.BestOf = 0
	}
	server.BestOf = cmp.Or(master.BestOf, server.BestOf, env.BestOf)
	server.BeamSearch = master.UseBeamSearch || server.BeamSearch || env.UseBeamSearch
	o.Text.Tokenizer = cmp.Or(master.Tokenizer, o.Text.Tokenizer, env.Tokenizer)

	length := master.MaxOutputLen
	if o.Workload.OutputTokens.IsZero() {
		length = cmp.Or(length, env.MaxOutputLen)
	}
	if length != 0 {
		o.Workload.OutputTokens, err = load.ParseLength(strconv.Itoa(length))
		if err != nil {
			return o, fmt.Errorf("max_output_len cannot be %d", length)
		}
	}
	return o, nil
}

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

func unixNow() float64 { return float64(time.Now().UnixMicro()) / 1e6 }

func orNil[T any](value T, known bool) *T {
	if !known {
		return nil
	}
	return &value
}
