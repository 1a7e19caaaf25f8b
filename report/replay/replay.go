// Package replay works out what a replay says: its figures, findings and plots, and the files
// with a row for each step or request. Package report puts them into words.
//
// A [Builder] takes the results one at a time, in memory that does not grow with the log.
// Sums are exact, and quantiles are within 0.4% of their value.
package replay

import (
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"time"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/projector/load/requests"
)

const (
	keptFailures = 3
	mostEngines  = 1 << 16

	// A step's seconds lie between these. Beyond them, sums and ratios could overflow.
	shortestStep, longestStep = 1e-12, 1e9
)

// Options describe a replay, and say where its files go.
type Options struct {
	// Run is the log as it was opened. Its Spec is the deployment as it was named.
	Run model.Run

	// Deployment, if known, gives the hardware's limits for the roofline and the
	// "impossible" finding, whichever projector is used.
	Deployment *model.Deployment

	// Projector is its name. With Unscored there is none: every result is Unsampled, and the
	// summary has only what the server did.
	Projector string
	Unscored  bool

	// Scattered says that steps are picked out from between others, as by their phase. What
	// needs each step's neighbours is then left out: requests.csv, and the "saturated" finding.
	Scattered bool

	// Telemetry, if not nil, is read by Finish and laid over the run.
	Telemetry *parse.TelemetryReader

	// Window, if positive, limits the figures and findings to each engine's last stretch of
	// step time. The files with a row for each step or request still have them all.
	Window time.Duration

	// Client, if not nil, returns what the client measured of the request that the log calls id.
	// Its times then decide when the request arrived.
	Client func(id string) (ClientTimes, bool)

	// WhatIf is the command that opens this log in whatif. Advice adds targets to it.
	WhatIf string

	// Compare is the command that sets this log against itself. Advice adds the two stretches.
	Compare string

	// Diagnose is the command that opens this log in diagnose, if the projector is the user's
	// own model. Advice on the model's errors then points to it.
	Diagnose string

	// Perfetto, if not nil, receives the steps and requests as a trace for ui.perfetto.dev.
	Perfetto io.Writer

	// Create starts iterations.csv or requests.csv; closing them is the caller's job. If it is
	// nil, neither is written, and the summary has no plots.
	Create func(name string) (io.Writer, error)
}

// A Builder makes the report of one run. It is not safe for concurrent use.
type Builder struct {
	options Options
	tracker requests.Tracker

	// One of these takes the steps.
	tally  *tally
	recent *recent

	iterations *iterationRows
	requests   *requestRows // from the first request
	trace      *perfettoTrace
	profile    *Profile // nil unless the log is a profiler's trace

	origin model.Optional[float64] // the first step's start
	ends   []ending                // by engine

	// Of the step in hand.
	entry entry
	alone model.Step

	scored, failed, joined int
	failures               []model.Warning
}

// New starts a report.
func New(options Options) (b *Builder, err error) {
	b = &Builder{options: options}
	b.tracker.Done = b.addRequest
	if options.Deployment != nil {
		b.entry.ideal, err = model.NewIdealCost(*options.Deployment)
		if err != nil {
			return nil, err
		}
		b.options.Run.Spec = options.Deployment.Spec()
		b.options.Run.Spec.EnablePrefixCaching = options.Run.Spec.EnablePrefixCaching
	}
	b.options.Run.Spec.Config = nil
	if options.Window > 0 {
		b.recent = &recent{Seconds: options.Window.Seconds(), engines: map[int]*recentEngine{}}
	} else {
		b.tally = newTally(b.options.Run.Spec.MaxRequests)
	}
	if options.Perfetto != nil {
		b.trace = newPerfettoTrace(options.Perfetto, options.Run.Name, options.Run.Simulated)
	}
	if options.Run.Kernels != nil {
		b.profile = newProfile(options.Run.Kernels)
	}
	if options.Create != nil {
		w, err := options.Create("iterations.csv")
		if err != nil {
			return nil, err
		}
		b.iterations = newIterationRows(w, options.Run)
	}
	return b, nil
}

// Add counts the next result. It fits [projector.Replay] as its deliver function.
func (b *Builder) Add(r *projector.Result) error {
	err := check(r)
	if err != nil {
		return fmt.Errorf("the step at %s %w", r.Step.Source, err)
	}
	projected := 0.0
	if r.Scored() {
		projected = r.Estimate.Seconds
		b.scored++
	} else if !r.Unsampled {
		b.failed++
		if b.failed <= keptFailures {
			b.failures = append(b.failures, model.Warning{Position: r.Step.Source, Kind: "failed projection", Message: r.Err.Error()})
		}
	}
	err = b.setEntry(r, projected)
	if err != nil {
		return err
	}
	if b.recent != nil {
		b.recent.Add(&b.entry)
	} else {
		b.tally.Add(&b.entry)
	}
	if b.profile != nil && r.Scored() {
		b.profile.add(r, b.entry.ideal)
	}
	if b.trace != nil {
		b.trace.AddStep(&b.entry)
	}
	if b.iterations == nil || r.Unsampled && r.Step.Window == nil {
		return nil
	}
	return b.iterations.Add(r, &b.entry)
}

// An ending is that of an engine's latest step.
type ending struct {
	iteration int
	at        float64
}

func (b *Builder) setEntry(r *projector.Result, projected float64) error {
	step := &r.Step
	if b.ends == nil {
		b.origin = step.Start
	}
	for len(b.ends) <= step.Engine {
		b.ends = append(b.ends, ending{})
	}
	last := &b.ends[step.Engine]
	switch {
	case step.Window != nil && step.Start.Known && b.origin.Known:
		b.entry.setWindow(r, step.Start.Value-b.origin.Value)
	case step.Window != nil:
		b.entry.setWindow(r, last.at)
	default:
		service, err := b.tracker.Add(b.followed(step), projected)
		if err != nil {
			return err
		}
		b.entry.Set(r, service)
		b.entry.Pause = 0
		gap, follows := service.Start-last.at, step.Iteration-last.iteration <= 2*len(b.ends)-1 // else steps between were left out
		if gap >= noticedPause && follows && slices.ContainsFunc(service.ITLs, func(itl requests.ITL) bool { return itl.Seconds >= gap }) {
			b.entry.Pause = gap
		}
	}
	*last = ending{step.Iteration, b.entry.Service.End}
	return nil
}

// followed returns the step as the tracker may see it: without ids, if its neighbours are left out or its time is the kernels' alone.
func (b *Builder) followed(step *model.Step) *model.Step {
	if !b.options.Scattered && b.profile == nil {
		return step
	}
	b.alone = *step
	b.alone.IDs = nil
	return &b.alone
}

// addRequest takes a request that has ended.
func (b *Builder) addRequest(r *requests.Request) error {
	b.joinClient(r)
	if b.recent != nil {
		b.recent.AddRequest(r)
	} else {
		b.tally.AddRequest(r, false)
	}
	if b.trace != nil {
		b.trace.AddRequest(r)
	}
	if b.options.Create == nil {
		return nil
	}
	if b.requests == nil {
		w, err := b.options.Create("requests.csv")
		if err != nil {
			return err
		}
		b.requests = newRequestRows(w, b.options.Run.Simulated)
	}
	return b.requests.Add(r)
}

func check(r *projector.Result) error {
	plausible := func(seconds float64) bool { return seconds > shortestStep && seconds < longestStep }
	step := &r.Step
	switch {
	case len(step.Batch) == 0:
		return errors.New("has no request")
	case step.Engine < 0 || step.Engine > mostEngines:
		return fmt.Errorf("is of engine %d", step.Engine)
	case len(step.IDs) > 0 && len(step.IDs) != len(step.Batch):
		return fmt.Errorf("has %d ids for %d requests", len(step.IDs), len(step.Batch))
	case !plausible(step.Seconds):
		return fmt.Errorf("took %g s, which no step does; check the time's unit", step.Seconds)
	case r.Scored() && step.Window == nil && !plausible(r.Estimate.Seconds):
		return fmt.Errorf("is projected at %g s, which no step takes; check the model and its unit", r.Estimate.Seconds)
	}
	return nil
}

// Window returns the summary of the last [Options.Window], while the log goes on. It is nil if
// there is no window, or no scored step in it. It leaves out the counts that only Finish is given.
func (b *Builder) Window() *Summary {
	if b.recent == nil {
		return nil
	}
	t := b.closedTally()
	if b.isEmpty(t) {
		return nil
	}
	return b.summary(t, b.options.Run, 0)
}

func (b *Builder) isEmpty(t *tally) bool {
	return len(t.Engines) == 0 || t.Scored == 0 && !b.options.Unscored
}

func (b *Builder) closedTally() *tally {
	t := b.tally
	if b.recent != nil {
		t = b.recent.Tally(b.options.Run.Spec.MaxRequests, b.tracker.Held())
	}
	t.Close()
	return t
}

// Finish ends the report and writes the last rows of its files. run is the log after reading,
// which gives the idle and skipped steps; unselected counts those that the user left out.
// It is an error if no step was scored.
func (b *Builder) Finish(run model.Run, unselected int) (*Summary, error) {
	err := b.tracker.Close()
	if err != nil {
		return nil, err
	}
	t := b.closedTally()
	switch {
	case b.scored == 0 && b.failed > 0:
		return nil, fmt.Errorf("every projection failed; the first, for the step at %s", b.failures[0])
	case b.isEmpty(t):
		return nil, errors.New("no step was scored")
	case b.options.Client != nil && b.joined == 0:
		return nil, errors.New("no request in the log has the id of one of the client's records; " +
			"give the records of the same run, and a log with request ids, as the recorder writes")
	}
	note, err := t.readTelemetry(b.options.Telemetry)
	if err != nil {
		return nil, err
	}
	s := b.summary(t, run, unselected)
	s.note(note != "", "%s", note)
	if b.profile != nil {
		b.profile.finish(s)
	}
	if b.trace != nil {
		s.note(b.trace.Full, "The Perfetto trace ends after %s. Choose a later stretch with --where.", human.Plural(mostTracedSteps, "step"))
		err = b.trace.Close()
	}
	if b.requests != nil {
		err = errors.Join(err, b.requests.Flush())
	}
	if b.iterations != nil {
		err = errors.Join(err, b.iterations.Flush())
		s.Plots = plotsOf(t, s, b.options.Deployment)
	}
	return s, err
}

// ClientTimes are what a client measured of a request that succeeded.
type ClientTimes struct {
	TTFT         model.Optional[time.Duration] // missing if the reply was not streamed
	E2EL         time.Duration
	OutputTokens model.Optional[int]
}

// joinClient makes a request's wait all of the client's time that its steps do not account for.
// Only durations are compared, so the two clocks need not agree.
func (b *Builder) joinClient(r *requests.Request) {
	if b.options.Client == nil {
		return
	}
	times, found := b.options.Client(r.ID)
	if !found {
		return
	}
	b.joined++
	r.CutAtEnd = r.CutAtEnd && r.Output < times.OutputTokens.Or(math.MaxInt)
	switch {
	case times.TTFT.Known:
		r.Arrival = min(r.FirstToken-times.TTFT.Value.Seconds(), r.Start)
	case !r.CutAtEnd:
		r.Arrival = min(r.End-times.E2EL.Seconds(), r.Start)
	default:
		return
	}
	r.ArrivalFrom = FromClient
}

// FromClient is the evidence for an arrival that the client's records give.
const FromClient requests.Evidence = "client"
