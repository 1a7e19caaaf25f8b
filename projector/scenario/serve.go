package scenario

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"

	"github.com/samber/lo"
	"golang.org/x/sync/errgroup"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// An Answer is a run as it was measured, or as one server would serve it. Its JSON also has the
// keys of "stepload simulate --json".
type Answer struct {
	Label      string                  `json:"target"`
	Deployment string                  `json:"deployment,omitempty"`
	GPUs       int                     `json:"gpus,omitempty"`
	Fits       model.Optional[bool]    `json:"fits,omitzero"`
	Error      string                  `json:"error,omitempty"` // why it cannot serve the requests
	HourlyCost model.Optional[float64] `json:"cost_per_hour,omitzero"`
	Changes    []Change                `json:"changes,omitempty"`
	Grade
	Notes  []string              `json:"notes,omitempty"` // how to read its figures
	Ranges map[string][2]float64 `json:"ranges,omitempty"`

	summary any // its JSON, and not the Summary, which holds every request
	figures figures
}

// figures are a run's numbers, by the keys of its JSON.
type figures map[string]float64

// rangedKeys are the figures that have a range.
var rangedKeys = []string{
	"mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "p99_tpot_ms", "mean_itl_ms", "p99_itl_ms", "mean_e2el_ms", "p99_e2el_ms",
	"output_throughput", "request_goodput", "attainment_pct", "steps", "preemptions", "cost_per_million_tokens",
}

func figuresOf(s *metrics.Summary) figures {
	all := s.Totals()
	for _, latency := range s.Latencies() {
		all = append(all, s.Statistics(latency)...)
	}
	return lo.SliceToMap(all, func(f record.Figure) (string, float64) { return f.Key, f.Value })
}

func newAnswer(label string, s *metrics.Summary) *Answer {
	ungraded := *s
	ungraded.Header.Evidence = ""
	summary, _ := json.Marshal(&ungraded) // it leaves out what is not finite
	return &Answer{Label: label, Grade: supported(), summary: json.RawMessage(summary), figures: figuresOf(s)}
}

// Answer returns the row of the target that does not fit.
func (e *NoRoomError) Answer(t Target) *Answer {
	a := &Answer{Label: cmp.Or(t.Text, e.Deployment.Device.ID), Deployment: e.Deployment.String()}
	a.refuse(noRoom)
	return a
}

// Capacity is Answer for a search.
func (e *NoRoomError) Capacity(t Target) Capacity {
	a, d := e.Answer(t), e.Deployment
	return Capacity{Target: a.Label, Device: d.Device.ID, TP: d.TP, TokenBudget: d.TokenBudget, Grade: a.Grade, Fits: a.Fits, Note: noRoom, Trials: []Trial{}}
}

// refuse withholds the answer of a server that cannot serve every request whole.
func (a *Answer) refuse(format string, args ...any) {
	a.Ranges, a.Fits, a.Error = nil, model.Some(false), fmt.Sprintf(format, args...)
	a.withhold("%s", a.Error)
}

// Figure returns the number with that key in the JSON, or NaN if it is missing or withheld.
func (a *Answer) Figure(key string) float64 {
	value, known := a.figures[key]
	if !known || a.Evidence == Withheld {
		return math.NaN()
	}
	return value
}

// Range returns a figure's range, or nil.
func (a *Answer) Range(key string) *[2]float64 {
	ends, has := a.Ranges[key]
	if !has {
		return nil
	}
	return &ends
}

// MarshalJSON joins the answer's own keys and its summary's in one object.
func (a *Answer) MarshalJSON() ([]byte, error) {
	type plain Answer
	if a.Evidence == Withheld {
		return JoinJSON(plain(*a), nulls(rangedKeys))
	}
	return JoinJSON(plain(*a), a.summary)
}

// JoinJSON returns the keys of two objects in one.
func JoinJSON(first, second any) ([]byte, error) {
	a, errA := json.Marshal(first)
	b, errB := json.Marshal(second)
	if errA != nil || errB != nil {
		return nil, errors.Join(errA, errB)
	}
	return slices.Concat(a[:len(a)-1], []byte(","), b[1:]), nil
}

func nulls(keys []string) map[string]any {
	return lo.SliceToMap(keys, func(key string) (string, any) { return key, nil })
}

// Serve runs a job, with the ranges that the server's margin gives. Refused requests are failures in the summary.
func (s Server) Serve(ctx context.Context, job Job) (*Answer, *metrics.Summary, error) {
	spread, err := s.spread(ctx, job)
	if err != nil {
		return nil, nil, err
	}
	summary, err := s.run(ctx, job, spread)
	if err != nil {
		return nil, nil, err
	}
	a := s.describe(newAnswer(job.Label, summary))
	a.join(spread.Grade)
	if a.Evidence != Withheld {
		a.Ranges = spread.ranges(a.figures)
	}
	a.doubtIf(2*a.figures["extrapolated_steps"] > a.figures["steps"], "most steps lie outside the batches that the model was fitted on")
	summary.Header.Evidence, summary.Header.Because = string(a.Evidence), a.Because
	return a, summary, nil
}

// describe gives an answer what is known of the server before any run.
func (s Server) describe(a *Answer) *Answer {
	a.Deployment, a.GPUs, a.Fits = s.Model.Subject, s.Devices(), model.Optional[bool]{Value: true, Known: s.Deployment != nil}
	a.HourlyCost = model.Optional[float64]{Value: float64(s.Price) * float64(a.GPUs), Known: s.Price > 0}
	a.Grade, a.Notes = s.Grade, s.notes
	return a
}

// Serve returns what a target would make of the log's requests, which are the job's. One that cannot be answered is withheld.
func (s *Source) Serve(ctx context.Context, t Target, job Job) (*Answer, error) {
	a, err := s.serve(ctx, t, job, func(server *Server, job *Job) Grade {
		if s.Evidence == Withheld {
			return s.Grade
		}
		return s.fitTraffic(t, server, job)
	})
	if err != nil {
		return nil, err
	}
	a.Changes = s.Changes(t)
	const sharedSteps = 0.06
	guess := s.UnseenMS() / 4 * float64(max(s.Spec.PP*s.Spec.PP, 1)) // a pipeline plans further ahead
	for key, ends := range a.Ranges {
		miss := s.Miss(key) // a latency may be as far off as the source's
		if miss.Known && strings.HasSuffix(key, "_ms") {
			ends = reach(ends, a.figures[key]/(1+miss.Value))
		}
		if strings.HasSuffix(key, "_ttft_ms") { // by as much as arrivals are a guess
			ends = [2]float64{max(ends[0]-guess, ends[0]/2), ends[1] + guess}
		}
		if key == "p99_itl_ms" && guess > 0 { // and with them which prompts share a step
			ends = [2]float64{ends[0] / (1 + sharedSteps), ends[1] * (1 + sharedSteps)}
		}
		a.Ranges[key] = ends
	}
	return a, nil
}

// serve lets prepare see the server and the job first, and withhold the answer.
func (s *Source) serve(ctx context.Context, t Target, job Job, prepare func(*Server, *Job) Grade) (_ *Answer, err error) {
	server, err := s.Open(t, s.warn)
	full, ok := errors.AsType[*NoRoomError](err)
	if ok {
		return full.Answer(t), nil
	} else if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	server.join(prepare(server, &job))
	if server.Evidence == Withheld {
		return server.describe(&Answer{Label: t.Text}), nil
	}
	job, err = t.Apply(job)
	if err != nil {
		return nil, err
	}
	a, summary, err := server.Serve(ctx, job)
	if err != nil {
		return nil, err
	}
	tooLong := summary.Ending.Clipped + summary.Ending.Skipped
	switch { // they would pass for faster
	case summary.Failed > 0:
		a.refuse("it refuses %s: %s", human.Plural(summary.Failed, "request"), summary.Failures[0].Example)
	case tooLong > 0:
		a.refuse("its max-model-len of %d is too short for %s", server.Limits.MaxLength, human.Plural(tooLong, "request"))
	}
	return a, nil
}

// ServeAll serves the job on each target, side by side.
func (s *Source) ServeAll(ctx context.Context, targets []Target, job Job) ([]*Answer, error) {
	answers := make([]*Answer, len(targets))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, t := range targets {
		group.Go(func() (err error) {
			answers[i], err = s.Serve(ctx, t, job)
			return t.blame(err)
		})
	}
	return answers, group.Wait()
}

// The one method for the range of a served figure: serve again with every step faster, and slower, by the margin.

// The ends of a range.
const (
	faster = iota
	slower
)
