// Package report turns a replay's results into a summary with findings, and into files:
// CSV, JSON, plots and one HTML page.
//
// A [Builder] takes the results one at a time, in memory that does not grow with the log.
// Sums are exact, and quantiles are within 0.4% of their value.
package report

import (
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/projector/load/requests"
	"stepcheck/report/internal/perfetto"
	"stepcheck/report/internal/rows"
	"stepcheck/report/internal/tally"
)

const (
	keptFailures = 3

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

	Projector string // its name
	Command   string // that made the report, as it was typed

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

	// Diagnose is the command that opens this log in diagnose, if the projector is the user's
	// own model. Advice on the model's errors then points to it.
	Diagnose string

	// Perfetto, if not nil, receives the steps and requests as a trace for ui.perfetto.dev.
	Perfetto io.Writer

	// Create starts a file of the report; see [Files]. If it is nil, none is written.
	Create CreateFunc
}

// A CreateFunc starts the file with a slash-separated name. Closing it is the caller's job.
type CreateFunc func(name string) (io.Writer, error)

// A Builder makes the report of one run. It is not safe for concurrent use.
type Builder struct {
	options Options
	ideal   *model.Cost // nil if the deployment is unknown
	tracker requests.Tracker

	// One of these takes the steps.
	tally  *tally.Tally
	recent *tally.Recent

	iterations *rows.Iterations
	requests   *rows.Requests // from the first request
	trace      *perfetto.Trace

	// Of the step in hand.
	limit model.Estimate
	entry tally.Entry
	alone model.Step

	scored, failed, joined int
	failures               []model.Warning
}

// New starts a report.
func New(options Options) (*Builder, error) {
	b := &Builder{options: options}
	b.tracker.Done = b.addRequest
	d := options.Deployment
	if d != nil {
		var err error
		b.ideal, err = model.NewIdealCost(*d)
		if err != nil {
			return nil, err
		}
		b.options.Run.Spec = d.Spec()
	}
	b.options.Run.Spec.Config = nil
	if options.Window > 0 {
		b.recent = &tally.Recent{Seconds: options.Window.Seconds()}
	} else {
		b.tally = tally.New(b.options.Run.Spec.MaxRequests, math.MaxInt)
	}
	if options.Perfetto != nil {
		b.trace = perfetto.New(options.Perfetto, options.Run.Name, options.Run.Simulated)
	}
	if options.Create != nil {
		w, err := options.Create(iterationsFile)
		if err != nil {
			return nil, err
		}
		b.iterations = rows.NewIterations(w, options.Run.Detail, options.Run.Simulated)
	}
	return b, nil
}

// Add counts the next result. It fits [projector.Replay] as its deliver function.
func (b *Builder) Add(r *projector.Result) error {
	err := check(r)
	if err != nil {
		return fmt.Errorf("the step at %s %w", r.Step.Source, err)
	}
	b.count(r)
	service, err := b.tracker.Add(b.followed(&r.Step), lo.Ternary(r.Scored(), r.Estimate.Seconds, 0))
	if err != nil {
		return err
	}
	b.limit.Seconds = 0
	if b.ideal != nil && (b.tally == nil || b.tally.WillSample() || r.Estimate.FLOPs == 0 || r.Estimate.Bytes == 0) {
		b.limit = b.ideal.Price(r.Step.Batch)
	}
	b.entry.Set(r, service, &b.limit)
	if b.recent != nil {
		b.recent.Add(&b.entry)
	} else {
		b.tally.Add(&b.entry)
	}
	if b.trace != nil {
		b.trace.AddStep(&b.entry)
	}
	if b.iterations == nil || r.Unsampled {
		return nil
	}
	return b.iterations.Add(r, b.entry.Phase)
}

func (b *Builder) count(r *projector.Result) {
	switch {
	case r.Unsampled:
	case r.Err == nil:
		b.scored++
	default:
		b.failed++
		if b.failed <= keptFailures {
			b.failures = append(b.failures, model.Warning{Position: r.Step.Source, Kind: "failed projection", Message: r.Err.Error()})
		}
	}
}

// followed returns the step as the tracker may see it: without ids, if its neighbours are left out.
func (b *Builder) followed(step *model.Step) *model.Step {
	if !b.options.Scattered {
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
		b.tally.AddRequest(r)
	}
	if b.trace != nil {
		b.trace.AddRequest(r)
	}
	if b.options.Create == nil {
		return nil
	}
	if b.requests == nil {
		w, err := b.options.Create(requestsFile)
		if err != nil {
			return err
		}
		b.requests = rows.NewRequests(w, b.options.Run.Simulated)
	}
	return b.requests.Add(r)
}

func check(r *projector.Result) error {
	plausible := func(seconds float64) bool { return seconds > shortestStep && seconds < longestStep }
	step := &r.Step
	switch {
	case len(step.Batch) == 0:
		return errors.New("has no request")
	case len(step.IDs) > 0 && len(step.IDs) != len(step.Batch):
		return fmt.Errorf("has %d ids for %d requests", len(step.IDs), len(step.Batch))
	case !plausible(step.Seconds):
		return fmt.Errorf("took %g s, which no step does; check the time's unit", step.Seconds)
	case r.Scored() && !plausible(r.Estimate.Seconds):
		return fmt.Errorf("is projected at %g s, which no step takes; check the model and its unit", r.Estimate.Seconds)
	}
	return nil
}
