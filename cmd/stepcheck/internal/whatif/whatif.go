// Package whatif serves a log's own requests again under other settings, and reports what would change.
package whatif

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"stepcheck/cmd/stepcheck/internal/study"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/projector/target"
)

// A Question is a run, and the targets to serve its requests on.
type Question struct {
	Log      string
	Source   *study.Source
	Measured *metrics.Summary
	Targets  []target.List
	Figures  metrics.Options
	Price    float64 // of one of the source's devices for an hour; 0 if there is none
	Warn     perfmodel.Warn
}

// An Answer marshals to whatif.json.
type Answer struct {
	Schema    string     `json:"schema"`
	Log       string     `json:"log"`
	Projector string     `json:"projector"`
	Simulated bool       `json:"simulated"` // the log itself was
	Measured  *Outcome   `json:"measured"`
	Source    *Outcome   `json:"source"`
	Targets   []*Outcome `json:"targets"`
	Notes     []string   `json:"notes"`

	lists     []target.List
	objective record.Objectives
}

// Answer simulates the source, and then each target.
func (q Question) Answer(ctx context.Context) (*Answer, error) {
	a := &Answer{
		Schema: "stepcheck.whatif/1", Log: q.Log, Projector: q.Source.Projector, Simulated: q.Source.Simulated,
		Measured: q.measured(), Notes: append([]string{}, q.Source.Notes...), lists: q.Targets, objective: q.Figures.Objective,
	}
	targets := target.All(q.Targets)
	err := q.checkTold(targets)
	if err != nil {
		return nil, err
	}
	a.Source, err = q.serve(ctx, target.Target{Text: "source"}, nil)
	if err == nil && a.Source.Error != "" {
		err = errors.New(a.Source.Error)
	}
	if err != nil {
		return nil, fmt.Errorf("the log's own deployment: %w", err)
	}
	a.Targets = make([]*Outcome, len(targets))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, t := range targets {
		group.Go(func() (err error) {
			a.Targets[i], err = q.serve(ctx, t, a)
			if err != nil {
				return fmt.Errorf("target %q: %w", t.Text, err)
			}
			return nil
		})
	}
	err = group.Wait()
	if err != nil {
		return nil, err
	}
	a.addNotes()
	return a, q.noteCache(a)
}

// checkTold refuses a target whose change an external model would not see: its steps would take the source's times.
func (q Question) checkTold(targets []target.Target) (err error) {
	source, err := q.Source.Open(target.Target{}, ignoreWarning)
	if err != nil {
		return nil //nolint:nilerr // serving the source reports it
	}
	defer func() { err = errors.Join(err, source.Close()) }()
	for _, t := range targets {
		name := source.Model.Untold(source.Spec, t.Over(source.Spec))
		if name != "" {
			return fmt.Errorf("target %q: the model would never learn of the change, since its template has no {%s}", t.Text, name)
		}
	}
	return nil
}

func (q Question) measured() *Outcome {
	traffic := q.Source.Traffic
	q.Measured.Ending.Figures = []record.Figure{
		{Key: "steps", Value: float64(traffic.Scheduler.Steps)}, {Key: "preemptions", Value: float64(traffic.Preemptions)},
	}
	return newOutcome("measured", q.Measured)
}

// serve returns a target's outcome, with ranges unless so is nil. One that does not fit is an outcome too.
func (q Question) serve(ctx context.Context, t target.Target, so *Answer) (o *Outcome, err error) {
	server, err := q.Source.Open(t, q.Warn)
	noRoom, ok := errors.AsType[*scenario.NoRoomError](err)
	if ok {
		return &Outcome{Label: t.Text, Deployment: noRoom.Deployment.String(), Fits: model.Some(false), Error: "the weights leave no room for a KV cache"}, nil
	} else if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	if len(t.Extra) == 0 && (t.Device == "" || model.NameOneDevice(t.Device, q.Source.Settings.Device)) {
		server.Price = cmp.Or(server.Price, q.Price)
	}
	summary, err := q.run(ctx, server.Server, t)
	if err != nil {
		return nil, err
	}
	o = newOutcome(t.Text, summary)
	o.Deployment, o.GPUs = server.Model.Subject, server.Devices()
	o.kvTokens, o.sizedAnew = server.KVTokens, t.BlocksOverride == 0
	o.Fits = model.Optional[bool]{Value: true, Known: server.Deployment != nil}
	if summary.Failed > 0 {
		o.Fits, o.Error = model.Some(false), fmt.Sprintf("%d requests are refused: %s", summary.Failed, summary.Failures[0].Example)
	}
	if so != nil && o.clipped > so.Source.clipped { // the simulator shortens them, and they would pass for faster
		o.Fits, o.Error = model.Some(false), fmt.Sprintf("its max-model-len of %d is too short for %s", server.Limits.MaxLength, human.Plural(o.clipped, "request"))
	}
	if so == nil || o.Error != "" {
		return o, nil
	}
	return o, q.addRanges(ctx, o, server.Server, t, so)
}

func (q Question) run(ctx context.Context, server scenario.Server, t target.Target) (*metrics.Summary, error) {
	job := q.Source.Job(q.Figures)
	job.Label, job.Workload.Speed = t.Text, t.Load
	return scenario.Run(ctx, server, job)
}

// miss returns the relative error of the simulated source on a figure.
func (a *Answer) miss(key string) model.Optional[float64] {
	measured, simulated := a.Measured.figures[key], a.Source.figures[key]
	return model.Optional[float64]{Value: simulated/measured - 1, Known: measured > 0 && simulated > 0}
}

// AnyMeets reports whether on some target that share of the requests, in percent, meets the SLO.
func (a *Answer) AnyMeets(pct float64) bool {
	return slices.ContainsFunc(a.Targets, func(o *Outcome) bool { return o.value("attainment_pct") >= pct })
}
