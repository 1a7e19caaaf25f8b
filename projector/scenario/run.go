package scenario

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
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
	Texts    *Texts // nil for random prompts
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
	// Stretch is the part of a long job that gives its ranges, if not its start.
	Stretch  *Job
	readings []reading // of that part, or else of the whole
	logged   bool      // the requests are a log's own, and those that it cuts off are served but count as a warm-up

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

// Describe returns the profile of the job's requests, as a server with that limit on their length gets them.
func (job Job) Describe(ctx context.Context, maxLength int, caching bool) (load.Profile, error) {
	return load.Describe(ctx, job.Workload, job.setup(maxLength, false), caching)
}

func (job Job) setup(maxLength int, endless bool) load.Setup {
	setup := load.Setup{MaxLength: maxLength, Endless: endless}
	if job.Texts != nil {
		setup.Source = job.Texts.Source()
	}
	return setup
}

// Run serves the job's workload. The summary has each request, and marshals to the JSON of
// "stepload simulate". Runs may go on side by side.
func Run(ctx context.Context, s Server, job Job) (*metrics.Summary, error) {
	return s.run(ctx, job, spread{})
}

// run also gives the summary the ranges of its mean latencies.
func (s Server) run(ctx context.Context, job Job, ranges spread) (*metrics.Summary, error) {
	p, err := s.newPlayer(ctx, job, false)
	if err != nil {
		return nil, err
	}
	r, err := newRecorder(p)
	if err == nil {
		err = p.playAll(ctx, r)
	}
	if err != nil {
		return nil, err
	}
	n := p.cluster.TakeCounts()
	end := record.End{Changes: p.Changes(), Warnings: p.Warnings(), Unsent: p.unsent, Abandoned: p.abandoned, Figures: []record.Figure{
		{Key: "steps", Label: "Engine steps", Value: float64(n.Steps)},
		{Key: "preemptions", Label: "Preemptions", Value: float64(n.Preemptions)},
		{Key: "kv_capacity_tokens", Label: "KV cache of an engine (tokens)", Value: float64(s.KVTokens)},
		{Key: "peak_kv_pct", Label: "  most in use (%)", Value: 100 * n.PeakKVUsage},
		{Key: "gpus", Label: "GPUs", Value: float64(s.Devices())},
	}}
	if n.Extrapolated > 0 {
		end.Figures = append(end.Figures, record.Figure{Key: "extrapolated_steps", Label: "Steps outside the calibration", Value: float64(n.Extrapolated)})
		end.Warnings = append(end.Warnings, model.Warning{Kind: "extrapolated", Message: fmt.Sprintf(
			"%d of the %d steps lie outside the batches that the model was fitted on", n.Extrapolated, n.Steps)})
	}
	return r.finish(end, func(summary *metrics.Summary) []record.Figure {
		return append(s.costs(summary), ranges.means(summary)...)
	})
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

// A witness follows the requests of a run.
type witness interface {
	sends(f *flight, open int) error // so many requests, or conversations, are open
	ended(f *flight, now time.Duration, refusal error) error
}

// A recorder is the witness that makes a run's figures. Records that are stored need the time of each token. Otherwise the
// cluster's tally gives the same figures, at no cost for each token.
type recorder struct {
	run      string // its id
	serial   int
	replicas bool // records name theirs
	stored   Recorder
	figures  *metrics.Accumulator // if none are stored
}

// newRecorder has the player's cluster tell it what it needs. Its header takes nothing from the wall clock:
// virtual time starts at the Unix epoch, and the run's id is a hash of what it is.
func newRecorder(p *player) (r *recorder, err error) {
	s, job := p.server, p.job
	h := record.Header{
		Start: time.Unix(0, 0).UTC(), Version: model.Version(), Label: job.Label, Simulated: true,
		Backend: "simulate", Model: s.ModelName(), Traffic: p.Traffic(), Metadata: job.Metadata,
		Evidence: string(s.Evidence), Because: s.Because,
	}
	identity, _ := json.Marshal([]any{h, s.Spec, s.Limits, s.Title()}) // plain values
	sum := sha256.Sum256(identity)
	h.Run = fmt.Sprintf("%x", sum[:8])
	r = &recorder{run: h.Run, replicas: s.Replicas > 1 && !job.NoITL}
	if job.Record != nil {
		p.layout.Output = func(served *serving.Request, at time.Duration, tokens int) {
			f, _ := served.Owner.(*flight)
			f.events = append(f.events, record.Event{At: at.Truncate(time.Microsecond), Tokens: tokens})
		}
		r.stored, err = job.Record(h)
		return r, err
	}
	r.figures = metrics.New(h, job.Figures)
	r.figures.Expect(job.Workload.Requests)
	if !job.NoITL {
		p.layout.Tally = func(o serving.Outputs) { r.figures.AddEvents(o.Before, o.At, o.Requests, o.Tokens) }
	}
	return r, nil
}

func (c *recorder) sends(f *flight, _ int) error {
	f.ID, c.serial = record.ID(c.run, c.serial), c.serial+1
	return nil
}

func (c *recorder) ended(f *flight, now time.Duration, refusal error) error {
	r := record.Record{
		ID: f.ID, Warmup: f.Untallied, Scheduled: f.due, Held: f.sent - f.due, Sent: f.sent, End: now.Truncate(time.Microsecond),
		AskedPrompt: f.Prompt, AskedOutput: f.Output,
	}
	f.asked.Label(&r)
	if refusal != nil {
		r.Cause, r.Error = record.HTTPStatus(http.StatusBadRequest), refusal.Error()
	} else {
		r.Events, r.Finish = f.events, "length"
		r.PromptTokens, r.OutputTokens, r.CachedTokens = model.Some(f.Prompt), model.Some(f.Output), model.Some(f.Cached)
	}
	if refusal == nil && c.replicas {
		r.Replica = f.Replica + 1
	}
	if c.stored != nil {
		return c.stored.Add(&r)
	}
	c.figures.AddWithoutEvents(&r, f.Outputs, f.First.Truncate(time.Microsecond))
	return nil
}

func (c *recorder) finish(end record.End, more func(*metrics.Summary) []record.Figure) (*metrics.Summary, error) {
	if c.stored != nil {
		return c.stored.Finish(end, more)
	}
	c.figures.End(end)
	s := c.figures.Summary()
	s.Ending.Figures = append(s.Ending.Figures, more(s)...)
	return s, nil
}

func (s Server) newPlayer(ctx context.Context, job Job, endless bool) (*player, error) {
	w, err := load.New(ctx, job.Workload, job.setup(s.Limits.MaxLength, endless))
	if err == nil && s.Replicas > 1 && !job.logged { // for a log's own requests, fitTraffic judges the route
		err = w.CheckRoute(s.Spec.Route)
	}
	return &player{Workload: w, server: s, job: &job, layout: s.layout(job)}, err
}
