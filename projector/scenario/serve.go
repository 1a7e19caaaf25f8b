package scenario

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// An Answer is a run as it was measured, or as one server would serve it. Its JSON also has the
// keys of "stepload simulate --json".
type Answer struct {
	Label      string               `json:"target"`
	Deployment string               `json:"deployment,omitempty"`
	GPUs       int                  `json:"gpus,omitempty"`
	Fits       model.Optional[bool] `json:"fits,omitzero"`
	Error      string               `json:"error,omitempty"` // why it cannot serve the requests
	Grade
	Ranges map[string][2]float64 `json:"ranges,omitempty"`

	summary json.RawMessage // not the Summary, which holds every request
	figures figures
	clipped int // requests that were shortened to fit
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
	byKey := figures{}
	for _, f := range all {
		byKey[f.Key] = f.Value
	}
	return byKey
}

func newAnswer(label string, s *metrics.Summary) *Answer {
	summary, _ := json.Marshal(s) // it leaves out what is not finite
	return &Answer{Label: label, Grade: Grade{Supported, []string{}}, summary: summary, figures: figuresOf(s), clipped: s.Ending.Clipped}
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
	a.Fits, a.Error = model.Some(false), fmt.Sprintf(format, args...)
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
	own, err := json.Marshal((*plain)(a))
	if err != nil || a.summary == nil {
		return own, err
	}
	return bytes.Join([][]byte{own[:len(own)-1], a.summary[1:]}, []byte(",")), nil
}

// Serve runs a job, with the ranges that the server's margin gives. Refused requests are failures in the summary.
func (s Server) Serve(ctx context.Context, job Job) (*Answer, *metrics.Summary, error) {
	info, err := os.Stat(job.Workload.Trace)
	if err == nil && !info.Mode().IsRegular() { // a pipe can be read only once
		err = job.Workload.Preload(ctx, job.Workload.Requests)
		if err != nil {
			return nil, nil, err
		}
	}
	spread, err := s.spread(ctx, job)
	if err != nil {
		return nil, nil, err
	}
	job.More = spread.means
	summary, err := Run(ctx, s, job)
	if err != nil {
		return nil, nil, err
	}
	a := newAnswer(job.Label, summary)
	a.Deployment, a.GPUs, a.Fits = s.Model.Subject, s.Devices(), model.Optional[bool]{Value: true, Known: s.Deployment != nil}
	a.Ranges = spread.ranges(a.figures)
	a.join(s.Grade)
	if slices.ContainsFunc(summary.Warnings, func(w model.Warning) bool { return w.Kind == "extrapolated" }) {
		a.doubt("some steps lie outside the batches that the model was fitted on")
	}
	return a, summary, nil
}

// Serve returns what a target would make of a job. One that cannot serve every request whole is an answer too.
func (s *Source) Serve(ctx context.Context, t Target, job Job) (_ *Answer, err error) {
	server, err := s.Open(t, s.log.Warn)
	full, ok := errors.AsType[*NoRoomError](err)
	if ok {
		return full.Answer(t), nil
	} else if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	if s.Baseline == nil { // which is what tells how far the model is off
		server.Margin = model.Margin{}
	}
	job, err = t.Apply(job)
	if err != nil {
		return nil, err
	}
	a, summary, err := server.Serve(ctx, job)
	switch {
	case err != nil:
		return nil, err
	case summary.Failed > 0:
		a.refuse("%d requests are refused: %s", summary.Failed, summary.Failures[0].Example)
	case s.Baseline == nil:
	case a.clipped > s.Baseline.clipped: // the simulator shortens them, and they would pass for faster
		a.refuse("its max-model-len of %d is too short for %s", server.Limits.MaxLength, human.Plural(a.clipped, "request"))
	default:
		s.allowForMisses(a)
	}
	if a.Evidence == Withheld {
		a.Ranges = nil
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

// serveAsItRan simulates the source itself.
func (s *Source) serveAsItRan(ctx context.Context, job Job) error {
	a, err := s.Serve(ctx, Target{Text: "source"}, job)
	if err == nil && a.Error != "" {
		err = errors.New(a.Error)
	}
	if err != nil {
		return fmt.Errorf("the log's own deployment: %w", err)
	}
	s.Baseline = a
	s.offBy = max(s.offBy, math.Abs(s.Miss("mean_itl_ms").Or(0)))
	if a.clipped > 0 {
		s.notef("The simulation shortens %s to the model's limit; give the server's --max-model-len.", human.Plural(a.clipped, "request"))
	}
	return nil
}

// Miss returns the relative error of the simulated source on a figure.
func (s *Source) Miss(key string) model.Optional[float64] {
	measured, simulated := s.Measured.figures[key], s.Baseline.figures[key]
	return model.Optional[float64]{Value: simulated/measured - 1, Known: measured > 0 && simulated > 0}
}

// allowForMisses makes each latency's range reach what it would be if it were as far off as the source's.
func (s *Source) allowForMisses(a *Answer) {
	for key, ends := range a.Ranges {
		miss := s.Miss(key)
		if miss.Known && strings.HasSuffix(key, "_ms") {
			a.Ranges[key] = reach(ends, a.figures[key]/(1+miss.Value))
		}
	}
}

func reach(ends [2]float64, value float64) [2]float64 {
	return [2]float64{min(ends[0], value), max(ends[1], value)}
}

// A long run takes its ranges, as shares, from a stretch of it.
const (
	stretchRequests = 1000
	longRun         = 4 * stretchRequests
)

// A spread is how a run's figures move when every step is faster, and slower, by the server's margin.
type spread struct {
	base figures // of the stretch; nil if the whole run was served again
	ends []figures
	ttft float64 // the factor by which TTFT may be further off than the steps
}

func (s Server) spread(ctx context.Context, job Job) (p spread, err error) {
	if s.Margin.Time == 0 {
		return p, nil
	}
	job, whole := job.stretch()
	job.Steps, job.Record = nil, nil
	serve := func(factor float64) figures {
		summary, failed := Run(ctx, s.Scaled(factor), job)
		err = cmp.Or(err, failed)
		if failed != nil {
			return nil
		}
		return figuresOf(summary)
	}
	if !whole {
		p.base = serve(1)
	}
	p.ends, p.ttft = []figures{serve(1 / s.Margin.Time), serve(s.Margin.Time)}, max(s.Margin.TTFT/s.Margin.Time, 1)
	return p, err
}

// stretch returns the job, or a part of it if it may be long.
func (job Job) stretch() (_ Job, whole bool) {
	w := &job.Workload
	switch {
	case job.Stretch != nil:
		job.Stretch = new(*job.Stretch)
		job.Stretch.Workload.Speed = w.Speed
		return *job.Stretch, false
	case len(w.Rows) > 0 || w.Requests <= longRun && (w.Requests > 0 || w.Duration == 0 && w.Trace == ""):
		return job, true
	}
	w.Requests = max(stretchRequests, w.Requests/20)
	return job, false
}

func (p spread) ranges(central figures) map[string][2]float64 {
	ranges := map[string][2]float64{}
	for _, key := range rangedKeys {
		value, known := central[key]
		if !known || p.ends == nil {
			continue
		}
		ends := [2]float64{value, value}
		for _, end := range p.ends {
			ends = reach(ends, p.moved(key, value, end))
		}
		if strings.HasSuffix(key, "_ttft_ms") {
			ends = [2]float64{ends[0] / p.ttft, ends[1] * p.ttft}
		}
		ranges[key] = ends
	}
	return ranges
}

// moved returns a figure of the whole run, changed as the stretch's is at one end.
func (p spread) moved(key string, whole float64, end figures) float64 {
	value, known := end[key]
	switch base := p.base[key]; {
	case !known:
		return whole
	case p.base == nil:
		return value
	case key == "attainment_pct":
		return min(max(whole+value-base, 0), 100)
	case base == 0:
		return whole + value
	default:
		return whole * value / base
	}
}

// means returns the ranges of the mean latencies, as figures that a run's records keep.
func (p spread) means(s *metrics.Summary) (means []record.Figure) {
	ranges := p.ranges(figuresOf(s))
	for _, name := range []string{"TTFT", "TPOT"} {
		key := "mean_" + strings.ToLower(name) + "_ms"
		ends, has := ranges[key]
		if has {
			means = append(means,
				record.Figure{Key: key + "_low", Label: "Range of mean " + name + ", from (ms)", Value: ends[0]},
				record.Figure{Key: key + "_high", Label: "Range of mean " + name + ", to (ms)", Value: ends[1]})
		}
	}
	return means
}

// Capacity returns the highest rate at which a target meets the SLO of a job from [Prepare], with its range.
func (s Server) Capacity(ctx context.Context, job Job) (Capacity, error) {
	c, err := FindCapacity(ctx, s, job, Hint{})
	if err != nil || !c.Rate.Known {
		return c, err
	}
	c.RateRange, err = RateRange(ctx, s, job, c.Rate.Value, 1)
	if err == nil {
		err = job.Workload.SetRate(c.Rate.Value)
	}
	if err != nil {
		return c, err
	}
	spread, err := s.spread(ctx, job)
	c.Summary.Ending.Figures = append(c.Summary.Ending.Figures, spread.means(c.Summary)...)
	return c, err
}
