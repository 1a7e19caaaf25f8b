package scenario

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"sort"
	"time"

	"stepcheck/model"
	"stepcheck/model/human"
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

const never = time.Duration(math.MaxInt64)

// A player is the client of a simulated run. It takes no time, and neither does the network.
type player struct {
	*load.Workload
	server  Server
	job     *Job
	layout  serving.Layout
	cluster *serving.Cluster
	witness witness
	warmup  bool

	start time.Duration
	next  load.Request
	over  bool   // next is no request
	turns []turn // later turns of open conversations, the soonest first
	spare []*flight

	inFlight          int // requests
	places            int // taken under the concurrency cap
	refused           int // in a row
	unsent, abandoned int
}

type turn struct {
	due     time.Duration
	request *load.Request
}

// A flight is a request that the cluster has.
type flight struct {
	serving.Request
	asked     load.Request
	warmup    bool
	serial    int // in a trial
	due, sent time.Duration
	events    []record.Event // only for a job that stores its records
}

func (s Server) newPlayer(ctx context.Context, job Job, endless bool) (*player, error) {
	w, err := load.New(ctx, job.Workload, job.setup(s.Limits.MaxLength, endless))
	if err == nil && s.Replicas > 1 && !job.logged { // for a log's own requests, fitTraffic judges the route
		err = w.CheckRoute(s.Spec.Route)
	}
	return &player{Workload: w, server: s, job: &job, layout: s.layout(job)}, err
}

// playAll plays any warm-up and then the workload.
func (p *player) playAll(ctx context.Context, w witness) (err error) {
	p.witness = w
	p.cluster, err = serving.NewCluster(p.layout)
	first := *p
	first.Workload, first.warmup = p.Warmup(), true
	if err == nil && first.Workload != nil {
		err = first.play(ctx)
		p.cluster.TakeCounts()
	}
	if err != nil {
		return err
	}
	return p.play(ctx)
}

// play returns once the workload is over and its requests have ended.
func (p *player) play(ctx context.Context) error {
	p.start = p.cluster.Now()
	err := p.advance()
	for err == nil && (p.due() < never || p.inFlight > 0) {
		var finished []*serving.Request
		finished, err = p.cluster.Advance(ctx, p.due())
		if err == nil && len(finished) == 0 {
			err = cmp.Or(ctx.Err(), p.sendNext())
		}
		for _, r := range finished {
			f, _ := r.Owner.(*flight)
			err = cmp.Or(err, p.finish(f))
		}
	}
	if err != nil {
		return err
	}
	return p.giveUp() // conversations that ran out of time may hold every place
}

// due is when the next request may be sent, which may have passed.
func (p *player) due() time.Duration {
	due := never
	if !p.over && (p.Concurrency() == 0 || p.places < p.Concurrency()) {
		due = p.start + p.next.At
	}
	if len(p.turns) > 0 {
		due = min(due, p.turns[0].due)
	}
	return due
}

func (p *player) late(at time.Duration) bool { return p.Duration() > 0 && at-p.start >= p.Duration() }

func (p *player) sendNext() error {
	due, now := p.due(), p.cluster.Now()
	switch {
	case len(p.turns) > 0 && p.turns[0].due == due:
		next := p.turns[0].request
		p.turns = p.turns[1:]
		return p.send(next, due)
	case p.late(now):
		return p.giveUp()
	case p.Closed():
		due = now
	}
	p.places++
	return cmp.Or(p.send(&p.next, due), p.advance())
}

// mostRefused ends a closed loop that would otherwise go on for ever at one instant.
const mostRefused = 10_000

func (p *player) send(q *load.Request, due time.Duration) error {
	if p.inFlight > load.MostInFlight {
		return fmt.Errorf("over %s requests are waiting, so the load is far beyond what the server carries; lower --rate, or give --concurrency", human.Count(load.MostInFlight))
	}
	s := p.server.source
	if s.Status != nil && s.sent.Add(1)%10_000 == 0 {
		s.Status(human.Count(int(s.sent.Load())) + " requests simulated so far")
	}
	f := p.newFlight()
	f.asked, f.warmup, f.due, f.sent = *q, p.warmup, due.Truncate(time.Microsecond), p.cluster.Now().Truncate(time.Microsecond)
	f.Request = serving.Request{
		Prompt: q.PromptTokens, Output: q.OutputTokens, Shared: q.Shared(), Session: q.Session(), Owner: f,
		Untallied: p.warmup || p.job.logged && q.Cut,
	}
	if p.job.Texts != nil {
		f.Shared = q.SharedWith(serving.TokenParts(p.server.Limits.BlockSize, "", p.job.Texts.Tokens[q.Text]))
	}
	err := p.witness.sends(f, p.places)
	refusal := p.cluster.Add(&f.Request)
	if refusal == nil {
		p.inFlight, p.refused = p.inFlight+1, 0
		return err
	}
	p.places, p.refused, p.abandoned = p.places-1, p.refused+1, p.abandoned+q.TurnsLeft()
	if p.refused > mostRefused && p.Closed() && p.Requests() == 0 {
		return fmt.Errorf("every request is refused: %w", refusal)
	}
	return p.witness.ended(f, f.sent, refusal)
}

// newFlight reuses one that has ended, with its room for events.
func (p *player) newFlight() *flight {
	last := len(p.spare) - 1
	if last < 0 {
		return new(flight)
	}
	f := p.spare[last]
	p.spare, f.events = p.spare[:last], f.events[:0]
	return f
}

// finish queues the turn after one that has ended, or frees the conversation's place. Pauses shrink
// as the time does for which the prefix cache remembers.
func (p *player) finish(f *flight) error {
	now := p.cluster.Now()
	p.inFlight, p.spare = p.inFlight-1, append(p.spare, f)
	next, goesOn := f.asked.Follow(f.Output)
	due := now + time.Duration(float64(next.Think)/max(p.server.Limits.Haste, 1))
	switch {
	case !goesOn:
		p.places--
	case !p.late(due):
		i := sort.Search(len(p.turns), func(i int) bool { return p.turns[i].due > due })
		p.turns = slices.Insert(p.turns, i, turn{due, new(next)})
	}
	return p.witness.ended(f, now, nil)
}

func (p *player) advance() (err error) {
	p.next, err = p.Next()
	if errors.Is(err, io.EOF) {
		p.over, err = true, nil
	}
	return err
}

// giveUp ends the workload when its time is up, and counts the requests that were due.
func (p *player) giveUp() (err error) {
	for p.over = p.over || p.Closed(); err == nil && !p.over; p.unsent++ {
		err = p.advance()
	}
	return err
}
