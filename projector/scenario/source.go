// Package scenario answers what some traffic would do on some deployment.
//
// A [Source] is the deployment that was measured, or only described, and a [Target] changes it.
// There are three answers: [Source.Project] holds a log's batches fixed, [Source.Serve] serves
// requests in virtual time, and [Server.Capacity] finds the highest rate within an SLO. All
// three take a target's model, price, margin and evidence from one place, so they cannot disagree.
package scenario

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/sample"
	"stepcheck/projector"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/load/requests"
	"stepcheck/projector/perfmodel"
)

// A Log is a run's steps.
type Log interface {
	projector.Source
	Run() model.Run
	Warn(model.Warning) error
	MatchEngines(*model.Deployment) // makes Read give each step its peers' batches
	Scattered() bool                // steps are picked out from between others
	Rewind() error                  // only Project calls it
}

// A Source is the deployment that targets change. Once it is read, it is safe for concurrent use.
type Source struct {
	Spec      model.Spec // what the user states, over what the log states, over what its steps show
	Price     Price      // of one of its devices
	Projector string     // its name, for a report
	Simulated bool       // the log or the calibration comes from an emulator
	Notes     []string   // what was taken from the log's steps

	Longest int // tokens of its longest request, which evidence depends on; reading the log sets it

	Grade // that every answer starts from

	// ReadRequests fills these.
	Traffic  *requests.Traffic
	Measured *Answer // the log's own figures
	Baseline *Answer // the same, simulated

	flags perfmodel.Flags
	log   Log            // nil if the source is only described
	warn  perfmodel.Warn // the log's

	// Its model.
	deployment  *model.Deployment  // nil if only an external model knows it
	calibration *model.Calibration // nil unless the built-in model is fitted
	cost        *model.Cost        // the built-in model, with all of the calibration
	doubts      []string           // reasons not to rely on the calibration
	level       float64            // the factor that brings a model which is not fitted to the log to its times, or 0
	offBy       float64            // the model's relative error on the log
	tabulated   bool               // a Table may stand in for an external model

	// What else the log shows.
	sample      sample.Sample[model.Step]
	windows     *windows // nil unless it has those
	kvTokens    float64  // that the cache holds
	copies      int      // of its requests in Traffic, if it lacks some engines
	concurrency int      // of the client, if that ran a closed loop
	mayBeClosed int      // the concurrency of a closed loop that would have left the same log
}

func ignore(model.Warning) error { return nil }

// once passes on each warning once, however many targets have it.
func once(warn perfmodel.Warn) perfmodel.Warn {
	var seen sync.Map
	return func(w model.Warning) error {
		_, again := seen.LoadOrStore(w, true)
		if again {
			return nil
		}
		return warn(w)
	}
}

// NewSource returns a source that no log is behind. Its targets may supply what spec leaves out.
func NewSource(spec model.Spec, flags perfmodel.Flags) *Source {
	return &Source{Spec: spec, flags: flags}
}

// Expect tells a source with no log of the requests to come, and returns their job ready to be served several times.
func (s *Source) Expect(ctx context.Context, job Job) (Job, error) {
	const enough = 2000 // requests of a trace
	info, err := os.Stat(job.Workload.Trace)
	if err == nil && (job.Workload.Duration == 0 || !info.Mode().IsRegular()) { // a pipe can be read only once
		err = job.Workload.Preload(ctx, job.Workload.Requests)
		if err != nil {
			return job, err
		}
	}
	first := job.Workload
	first.RampTo, first.Ramp, first.Requests = 0, "", min(cmp.Or(first.Requests, enough), enough)
	profile, _ := load.Describe(ctx, first, job.setup(), false) // the run says what is wrong with it
	s.Longest = max(profile.Longest, job.Profile.Longest)
	return job, nil
}

// OpenSource returns the source that wrote a log. Go on with ReadRequests, ReadSteps or Project,
// each of which calibrates the built-in model on the log unless the flags choose a model.
func OpenSource(log Log, given model.Spec, flags perfmodel.Flags) (*Source, error) {
	spec, warnings := given.OverLog(log.Run().Spec)
	err := errors.Join(given.Check(), perfmodel.Warn(log.Warn).All(warnings))
	if err != nil {
		return nil, err
	}
	if log.Run().Spec.BlocksOverride == 0 && given.BlocksOverride > 0 { // the flag states the size that the server had
		spec.NumGPUBlocks, spec.BlocksOverride, spec.KVTokens = given.BlocksOverride, 0, 0
	}
	warn := once(log.Warn)
	p, err := flags.Open(spec, warn)
	if err != nil {
		return nil, err
	}
	if p.Cost != nil {
		log.MatchEngines(p.Deployment)
	}
	if spec.NumGPUBlocks == 0 && spec.KVTokens > 0 { // the reader could not lay them out
		spec.NumGPUBlocks = spec.KVTokens / cmp.Or(spec.BlockSize, defaultBlockSize)
		if p.Deployment != nil {
			spec.NumGPUBlocks = p.Deployment.KVCache(spec.BlockSize).Blocks
		}
	}
	return &Source{
		Spec: spec, Projector: p.Name, Simulated: log.Run().Simulated || p.Calibration != nil && p.Calibration.Simulated(),
		Grade: supported(), flags: flags, log: log, warn: warn, sample: sample.Sample[model.Step]{Most: sampleSteps},
		deployment: p.Deployment, calibration: p.Calibration, cost: p.Cost, offBy: leastError,
	}, p.Close()
}

// ReadSteps reads the log for a caller that brings its own traffic. It needs no request ids.
func (s *Source) ReadSteps(ctx context.Context) error {
	if s.log.Run().Detail == model.DetailWindows {
		return s.readWindows(ctx)
	}
	return s.calibrate(ctx, func(steps projector.Source) error {
		var step model.Step
		for {
			err := steps.Read(&step)
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
		}
	})
}

// ReadRequests rebuilds the log's requests, and serves them as they ran to see how far the simulation is off.
func (s *Source) ReadRequests(ctx context.Context, figures metrics.Options) error {
	if s.log.Scattered() {
		return errors.New("requests cannot be rebuilt from steps that --where picks out from between others; select by step, time or engine")
	}
	err := s.rebuild(ctx, figures)
	if err == nil && len(s.Traffic.Requests) == 0 { // which has withheld every answer
		s.Baseline = &Answer{Label: "source", Grade: s.Grade}
		return nil
	}
	if err == nil {
		err = s.infer()
	}
	if err != nil {
		return err
	}
	return s.serveAsItRan(ctx, s.Job(figures))
}

func (s *Source) rebuild(ctx context.Context, figures metrics.Options) error {
	run := s.log.Run()
	if run.Detail == model.DetailWindows {
		err := s.readWindows(ctx)
		if err == nil {
			s.drawRequests()
		}
		return err
	}
	measured := metrics.New(record.Header{Start: time.Unix(0, 0).UTC(), Backend: "log", Model: run.Spec.Model, Simulated: run.Simulated}, figures)
	err := s.calibrate(ctx, func(steps projector.Source) (err error) {
		s.Traffic, err = requests.Read(steps, !strings.EqualFold(s.Spec.Scheduling, "sync"), measured)
		if err != nil {
			return fmt.Errorf("%s: %w", run.Name, err)
		}
		return nil
	})
	if err != nil {
		return err
	}
	measured.End(record.End{Figures: []record.Figure{
		{Key: "steps", Value: float64(s.Traffic.Scheduler.Steps)}, {Key: "preemptions", Value: float64(s.Traffic.Preemptions)},
	}})
	s.Measured = newAnswer("measured", measured.Summary())
	return nil
}

// calibrate has read go through the log, and fits the built-in model to its steps if no flag chooses a model.
func (s *Source) calibrate(ctx context.Context, read func(projector.Source) error) error {
	if s.flags.Chosen() {
		err := read(observed{s.log, s.keep})
		if err != nil {
			return err
		}
		return s.gradeModel(ctx)
	}
	var fitter model.Fitter
	err := fitter.Begin(s.log.Run(), *s.deployment)
	if err == nil {
		err = read(observed{s.log, func(step *model.Step) {
			s.keep(step)
			fitter.Add(step)
		}})
	}
	if err == nil {
		s.calibration, err = fitter.Fit()
	}
	if err != nil {
		return err
	}
	s.Projector = "built-in, calibrated on this log"
	if !s.calibration.Simulated() { // which a report says at its top
		s.doubts = s.calibration.Caveats()
	}
	s.cost, _, err = s.calibration.Cost(*s.deployment)
	return err
}

func (s *Source) keep(step *model.Step) {
	kept := s.sample.Add(sample.Stratum{Kind: int(step.Batch.Totals().Phase())})
	if kept != nil {
		*kept = step.Clone()
		for _, r := range step.Batch {
			s.Longest = max(s.Longest, r.Context+r.Tokens)
		}
	}
}

// observed shows each step to a function as it is read.
type observed struct {
	projector.Source
	see func(*model.Step)
}

func (o observed) Read(step *model.Step) error {
	err := o.Source.Read(step)
	if err == nil {
		o.see(step)
	}
	return err
}

// ForgetLayout keeps targets from taking over the source's replicas, and a limit that was set on its KV cache.
// Call it before Job: it also settles what other layouts get of cache hits that the log does not explain.
func (s *Source) ForgetLayout() {
	spec := &s.Spec
	spec.Replicas, spec.PrefillReplicas, spec.PrefillTP, spec.PrefillDP = 0, model.Optional[int]{}, 0, 0
	if spec.BlocksOverride > 0 {
		spec.BlocksOverride, spec.NumGPUBlocks = 0, 0
	}
	switch {
	case s.Traffic == nil || !s.hasUnknownHits():
	case s.Traffic.HitRate() > muchCached:
		s.withhold("%s; or describe the requests with --prompt-tokens, --output-tokens, --prefix-tokens and --prefixes", s.unknownHits())
	default:
		s.doubt("it does without the log's cache hits (%s of the prompt tokens), since the log does not show which prompts share them", human.Percent(100*s.Traffic.HitRate()))
		s.Traffic.Requests = uncached(s.Traffic.Requests)
	}
}

// Job returns the log's requests for the simulator. Its figures are of the whole requests, as the measured ones are.
func (s *Source) Job(figures metrics.Options) Job {
	job := s.jobOf(s.Traffic.Requests, figures)
	if len(s.stretch()) < len(s.Traffic.Requests) {
		job.Stretch = new(s.jobOf(s.stretch(), figures))
	}
	return job
}

func (s *Source) jobOf(logged []requests.Logged, figures metrics.Options) Job {
	w := load.Options{}.WithRequests(s.log.Run().Name, logged)
	if s.concurrency > 0 {
		w.Arrival, w.Concurrency = "burst", s.concurrency
	}
	cut := load.Cut(w.Rows)
	return Job{Workload: w, Figures: figures, AtEngine: true, LeaveOut: func(index int) bool { return cut[index%len(cut)] }}
}

// stretch returns the requests that give a range: all, or of a long log those in a row that arrived in the least
// time, where a slower step matters most.
func (s *Source) stretch() []requests.Logged {
	all, first := s.Traffic.Requests, 0
	n := max(stretchRequests, 4*s.concurrency)
	if len(all) <= max(longRun, n) || s.windows != nil {
		return all
	}
	for i := range len(all) - n + 1 {
		if all[i+n-1].At-all[i].At < all[first+n-1].At-all[first].At {
			first = i
		}
	}
	return all[first : first+n]
}
