package scenario

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"time"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/serving"
)

// A Job is a run, apart from the server. Equal jobs on equal servers give equal results.
// Only the workload is required.
type Job struct {
	Workload load.Options
	Setup    load.Setup // its MaxLength is the server's
	Texts    *Texts     // nil for random prompts
	Figures  metrics.Options
	Label    string
	Metadata map[string]string

	// Effort and Profile are for a search, and come from [Prepare].
	Effort  Effort
	Profile load.Profile

	// AtEngine says that the arrivals are those at an engine's queue, as a step log's are, so
	// that the server's front end adds no time.
	AtEngine bool
	// NoITL leaves out the figures that need the time of every token, and those of each replica, which is faster.
	NoITL bool
	// More adds figures to the summary before it is stored.
	More func(*metrics.Summary) []record.Figure
	// Stretch is the part of a long job that gives its ranges, if not its start.
	Stretch  *Job
	readings []reading // of that part, or else of the whole
	// LeaveOut picks requests, by their index in the workload, that are served but count as a warm-up.
	LeaveOut func(index int) bool

	// Steps is told of each step, which is valid until it returns. It makes a run slower, and no different.
	// Prefill replicas are numbered after the others.
	Steps func(replica int, step *model.Step) error
	// Record opens what takes the records and makes their figures, for a caller that stores them.
	// It too makes a run slower.
	Record func(record.Header) (Recorder, error)
}

// Texts are real prompts, tokenised once for any number of runs.
type Texts struct {
	Source func() load.Source // starts at the first prompt
	Tokens map[string][]int32 // of each prompt, for the prefix cache
}

// A Recorder takes each request's record as it ends, and must not keep it. Finish adds the
// figures that more derives from the summary.
type Recorder interface {
	Add(*record.Record) error
	Finish(end record.End, more func(*metrics.Summary) []record.Figure) (*metrics.Summary, error)
}

// Run serves the job's workload. The summary has each request, and marshals to the JSON of
// "stepload simulate". Runs may go on side by side.
func Run(ctx context.Context, s Server, job Job) (*metrics.Summary, error) {
	w, err := job.draw(ctx, s)
	if err != nil {
		return nil, err
	}
	header := job.header(s, w)
	layout := s.layout(job)
	recorder, err := newRecorder(job, header, &layout)
	if err != nil {
		return nil, err
	}
	cluster, err := serving.NewCluster(layout)
	if err != nil {
		return nil, err
	}
	p := &player{cluster: cluster, server: s, job: &job, run: header.Run, recorder: recorder}
	measured, err := p.playAll(ctx, w)
	if err != nil {
		return nil, err
	}
	counts := cluster.TakeCounts()
	end := record.End{Changes: w.Changes(), Warnings: w.Warnings(), Unsent: measured.unsent, Abandoned: measured.abandoned, Figures: s.engineFigures(counts)}
	return recorder.finish(end, func(summary *metrics.Summary) []record.Figure {
		summary.Warnings = append(summary.Warnings, warnings(counts)...)
		if job.More == nil {
			return s.costs(summary)
		}
		return append(s.costs(summary), job.More(summary)...)
	})
}

// draw returns the job's workload for a server.
func (job Job) draw(ctx context.Context, s Server) (*load.Workload, error) {
	job.Setup.MaxLength = s.Limits.MaxLength
	w, err := load.New(ctx, job.Workload, job.setup())
	if err == nil && s.Replicas > 1 && job.LeaveOut == nil { // for a log's own requests, gradeTraffic judges the route
		err = w.CheckRoute(s.Spec.Route)
	}
	return w, err
}

func (job Job) setup() load.Setup {
	if job.Texts != nil {
		job.Setup.Source = job.Texts.Source()
	}
	return job.Setup
}

// header takes nothing from the wall clock: virtual time starts at the Unix epoch, and
// the run's id is a hash of what it is.
func (job Job) header(s Server, w *load.Workload) record.Header {
	h := record.Header{
		Start: time.Unix(0, 0).UTC(), Version: model.Version(), Label: job.Label, Simulated: true,
		Backend: "simulate", Model: s.ModelName(), Traffic: w.Traffic(), Metadata: job.Metadata,
		Evidence: string(s.Evidence), Because: s.Because,
	}
	identity, _ := json.Marshal([]any{h, s.Spec, s.Limits, s.Title(), s.Spec.Route}) // plain values
	sum := sha256.Sum256(identity)
	h.Run = fmt.Sprintf("%x", sum[:8])
	return h
}

// warnings returns what the records cannot show.
func warnings(n serving.Counts) []model.Warning {
	if n.Extrapolated == 0 {
		return nil
	}
	return []model.Warning{{Kind: "extrapolated", Message: fmt.Sprintf(
		"%d of the %d steps lie outside the batches that the model was fitted on", n.Extrapolated, n.Steps)}}
}

func (s Server) engineFigures(n serving.Counts) []record.Figure {
	figures := []record.Figure{
		{Key: "steps", Label: "Engine steps", Value: float64(n.Steps)},
		{Key: "preemptions", Label: "Preemptions", Value: float64(n.Preemptions)},
		{Key: "kv_capacity_tokens", Label: "KV cache of an engine (tokens)", Value: float64(s.KVTokens)},
		{Key: "peak_kv_pct", Label: "  most in use (%)", Value: 100 * n.PeakKVUsage},
		{Key: "gpus", Label: "GPUs", Value: float64(s.Devices())},
	}
	if n.Extrapolated > 0 {
		figures = append(figures, record.Figure{Key: "extrapolated_steps", Label: "Steps outside the calibration", Value: float64(n.Extrapolated)})
	}
	return figures
}

// costs charges all the devices for the whole run, idle or not.
func (s Server) costs(summary *metrics.Summary) []record.Figure {
	if s.Price == 0 || summary.Completed == 0 {
		return nil
	}
	return []record.Figure{
		{Key: "cost_per_million_output_tokens", Label: "Cost per million output tokens", Value: s.CostPerMillion(summary.OutputRate().Value).Value},
		{Key: "cost_per_million_tokens", Label: "Cost per million tokens, in and out", Value: s.CostPerMillion(summary.TokenRate().Value).Value},
	}
}

// A recorder makes a run's figures. Records that are stored need the time of each token. Otherwise the
// cluster's tally gives the same figures, at no cost for each token.
type recorder struct {
	stored  Recorder
	figures *metrics.Accumulator // if none are stored
}

// newRecorder has the layout tell it what it needs.
func newRecorder(job Job, h record.Header, layout *serving.Layout) (recorder, error) {
	if job.Record != nil {
		layout.Output = func(r *serving.Request, at time.Duration, tokens int) {
			f, _ := r.Owner.(*flight)
			f.events = append(f.events, record.Event{At: at.Truncate(time.Microsecond), Tokens: tokens})
		}
		stored, err := job.Record(h)
		return recorder{stored: stored}, err
	}
	figures := metrics.New(h, job.Figures)
	figures.Expect(job.Workload.Requests)
	if !job.NoITL {
		layout.Tally = func(o serving.Outputs) { figures.AddEvents(o.Before, o.At, o.Requests, o.Tokens) }
	}
	return recorder{figures: figures}, nil
}

func (c recorder) add(r *record.Record, served *serving.Request) error {
	if c.stored != nil {
		return c.stored.Add(r)
	}
	events, first := served.Outputs()
	c.figures.AddWithoutEvents(r, events, first.Truncate(time.Microsecond))
	return nil
}

func (c recorder) finish(end record.End, more func(*metrics.Summary) []record.Figure) (*metrics.Summary, error) {
	if c.stored != nil {
		return c.stored.Finish(end, more)
	}
	c.figures.End(end)
	s := c.figures.Summary()
	s.Ending.Figures = append(s.Ending.Figures, more(s)...)
	return s, nil
}
