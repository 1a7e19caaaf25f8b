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
	"math"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/samber/lo"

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
	Spec      model.Spec  // what the user states, over what the log states, over what its steps show
	Price     Price       // of one of its devices
	Projector string      // its name, for a report
	Simulated bool        // the log or the calibration comes from an emulator
	Notes     human.Notes // what was taken from the log's steps

	Status func(string) // is told now and then how far its simulations have come; it may be nil
	sent   atomic.Int64 // requests, to all its servers

	Text    bool // its requests stand for real traffic, and so are not random tokens unless a setting says so
	Longest int  // tokens of its longest request, which evidence depends on; reading the log sets it

	Grade           // that every answer starts from
	ifCaching Grade // and that of those with a prefix cache

	// ReadRequests fills these.
	Traffic  *requests.Traffic
	Measured *Answer // the log's own figures
	Baseline *Answer // the same, simulated

	flags perfmodel.Flags
	log   Log            // nil if the source is only described
	warn  perfmodel.Warn // the log's

	// Its model.
	model       *perfmodel.Projector // as the flags open it
	deployment  *model.Deployment    // nil if only an external model knows it
	calibration *model.Calibration   // nil unless the built-in model is fitted
	ofTargets   *model.Calibration   // a fit to the kernels of other devices, or nil
	cost        *model.Cost          // the built-in model, with all of the calibration
	unreliable  string               // why not to rely on the calibration
	mistaken    string               // the flags of a server that the log fits far better
	level       float64              // the factor that brings a model which is not fitted to the log to its times, or 0
	offBy       float64              // the model's relative error on the log
	tabulated   bool                 // a Table may stand in for an external model

	// What else the log shows.
	sample      sample.Sample[model.Step]
	windows     *requests.Windows // nil unless it has those
	guessedKV   bool              // they do not state the size of the KV cache
	kvTokens    float64           // that the cache holds
	copies      int               // of its requests in Traffic, if it lacks some engines
	concurrency int               // of the client, if that ran a closed loop
	mayBeClosed int               // the concurrency of a closed loop that would have left the same log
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
	return &Source{Spec: spec.WithModelRead(), flags: flags}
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
	first := job
	first.Workload.RampTo, first.Workload.Ramp, first.Workload.Requests = 0, "", min(cmp.Or(job.Workload.Requests, enough), enough)
	profile, _ := first.Describe(ctx, 0, false) // the run says what is wrong with it
	s.Longest, s.Text = max(profile.Longest, job.Profile.Longest), job.Workload.Trace != "" || job.Texts != nil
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
	flags, ofTargets := flags.WithoutForeignKernels(spec)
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
		Spec: spec.WithModelRead(), Projector: p.Name, Simulated: log.Run().Simulated || p.Calibration != nil && p.Calibration.Simulated(),
		Grade: supported(), flags: flags, log: log, warn: warn, sample: sample.Sample[model.Step]{Most: sampleSteps},
		model: p, ofTargets: ofTargets, deployment: p.Deployment, calibration: p.Calibration, cost: p.Cost, offBy: leastError,
	}, nil
}

// ReadSteps reads the log for a caller that brings its own traffic. It needs no request ids.
func (s *Source) ReadSteps(ctx context.Context) error {
	if s.log.Run().Detail == model.DetailWindows {
		return s.readWindows(ctx)
	}
	return s.calibrate(ctx, func(steps projector.Source) error { return projector.Each(ctx, steps, func(*model.Step) {}) })
}

// ReadRequests rebuilds the log's requests, and serves them as they ran to see how far the simulation is off.
func (s *Source) ReadRequests(ctx context.Context, figures metrics.Options) error {
	if s.log.Scattered() {
		return errors.New("requests cannot be rebuilt from steps that --where picks out from between others; select by step, time or engine")
	}
	err := s.rebuild(ctx, figures)
	if err != nil || len(s.Traffic.Requests) == 0 { // which has withheld every answer
		s.Baseline = &Answer{Label: "source", Grade: s.Grade}
		return err
	}
	s.infer()
	return s.serveAsItRan(ctx, s.Job(figures))
}

func (s *Source) rebuild(ctx context.Context, figures metrics.Options) error {
	run := s.log.Run()
	if run.Detail == model.DetailWindows {
		return s.drawRequests(ctx)
	}
	measured := metrics.New(record.Header{Start: time.Unix(0, 0).UTC(), Backend: "log", Model: run.Spec.Model, Simulated: run.Simulated, Traffic: record.Traffic{Shared: true}}, figures)
	err := s.calibrate(ctx, func(steps projector.Source) (err error) {
		s.Traffic, err = requests.Read(ctx, steps, !strings.EqualFold(s.Spec.Scheduling, "sync"), measured)
		return err
	})
	if err != nil {
		return fmt.Errorf("%s: %w", run.Name, err)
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
		return errors.Join(s.gradeModel(ctx), s.model.Close())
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
		s.unreliable = lo.FirstOrEmpty(s.calibration.Caveats())
	}
	bias, size, err := s.errorOn(ctx, s.cost)
	room := s.unsized()
	room.MemoryShare = 1
	switch { // a fit would take a precision that nothing states for fast kernels
	case err != nil:
	case s.Spec.NumGPUBlocks > room.KVCache(s.Spec.BlockSize).Blocks: // the stated weights leave no room for the logged cache
		s.mistaken = s.lookalikes(ctx, size)
	case bias > 1.5*largeMiss:
		s.mistaken = s.lookalikes(ctx, size/2)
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

func (s *Source) notef(format string, args ...any) { s.Notes.AddIf(true, format, args...) }

// infer fills in the Spec, and says so in the Notes.
func (s *Source) infer() {
	s.inferLimits()
	s.inferCache()
	s.inferSpeculation()
	cut, waiting := lo.CountBy(s.Traffic.Requests, func(r requests.Logged) bool { return !r.Whole() }), s.Traffic.Waiting
	s.Notes.AddIf(cut > 0, "In no figure, but served as far as the log shows: %s that its ends may cut off.", human.Plural(cut, "request"))
	s.Notes.AddIf(waiting > 0, "Left out, since the log ends before their lengths show: %s still in the queue.", human.Plural(waiting, "request"))
	server, err := s.Open(Target{}, ignore)
	if err == nil { // or else serving the source reports it, as it does the warnings
		s.kvTokens = float64(server.KVTokens)
	}
	if s.windows == nil {
		s.inferClient()
	}
	s.inferEngines()
	s.Notes.AddIf(s.concurrency > 0, "The client kept %s in flight, and does so on each target; load= multiplies that.", human.Plural(s.concurrency, "request"))
}

func (s *Source) inferLimits() {
	switch tokens, isBudget := s.Traffic.Scheduler.LargestStep(); {
	case s.Spec.TokenBudget != 0:
	case isBudget:
		s.Spec.TokenBudget = tokens
		s.notef("The token budget is taken to be %s, where the steps stop; --max-num-batched-tokens states it.", human.Count(tokens))
	default:
		s.Spec.TokenBudget = max(tokens, s.Spec.WithDefaults().TokenBudget)
		s.notef("No step shows the token budget, so it is taken to be %s; --max-num-batched-tokens states it.", human.Count(s.Spec.TokenBudget))
	}
	switch most, isLimit := s.Traffic.Scheduler.LargestBatch(); {
	case s.Spec.MaxRequests != 0:
	case isLimit:
		s.Spec.MaxRequests = most
		s.notef("The sequence limit is taken to be %d, at which requests had to wait; --max-num-seqs states it.", most)
	case most > s.Spec.WithDefaults().MaxRequests:
		s.Spec.MaxRequests = most
	}
	s.Longest = lo.Max(lo.Map(s.Traffic.Requests, func(r requests.Logged, _ int) int { return r.Prompt + r.Output }))
	if s.Spec.MaxModelLen == 0 && s.Longest > s.maxLength() {
		s.Spec.MaxModelLen = s.Longest
	}
}

// maxLength returns the most tokens that the source takes in a request.
func (s *Source) maxLength() int {
	if s.deployment == nil {
		return cmp.Or(s.Spec.MaxModelLen, math.MaxInt32)
	}
	return cmp.Or(s.Spec.MaxModelLen, s.deployment.Model.MaxLength(), math.MaxInt32)
}

// inferClient finds a closed loop, whose arrivals would follow a target's replies.
func (s *Source) inferClient() {
	all, running := s.Traffic.Requests, 0
	if s.Traffic.ArrivalFrom == requests.FirstStep {
		running = s.Traffic.Scheduler.Peak().Requests
	}
	s.concurrency = load.ClosedLoop(load.Options{}.WithRequests("", all).Rows, running)
	if running > 0 && (running >= cmp.Or(s.Spec.MaxRequests, running) || 2*lo.CountBy(all, s.metFullEngine) > len(all)) { // a queue would look the same
		s.concurrency, s.mayBeClosed = 0, s.concurrency
	}
}

// inferCache takes a cache that ran full to be as large as its peak.
func (s *Source) inferCache() {
	scheduler := &s.Traffic.Scheduler
	_, sequenceLimited := scheduler.LargestBatch()
	ranFull := s.Traffic.Preemptions > 0 || scheduler.Held() && !sequenceLimited
	if ranFull && s.Spec.NumGPUBlocks+s.Spec.BlocksOverride == 0 {
		s.Spec.NumGPUBlocks = scheduler.PeakBlocks(cmp.Or(s.Spec.BlockSize, defaultBlockSize))
		s.notef("The KV cache ran full, so it is taken to hold its peak of %s blocks; --num-gpu-blocks-override states its size.", human.Count(s.Spec.NumGPUBlocks))
	}
}

// inferSpeculation takes the drafts' acceptance from the steps, and their length too if nothing states it.
func (s *Source) inferSpeculation() {
	drafts, spec := s.Traffic.Scheduler.Drafts, &s.Spec
	if drafts.Accepted == 0 || spec.Acceptance != 0 {
		return
	}
	if spec.SpeculativeTokens.Value == 0 {
		spec.SpeculativeTokens = model.Some((drafts.Proposed + drafts.Count - 1) / drafts.Count)
		spec.SpeculativeMethod = "ngram" // which adds no time, since a drafter's is already in the steps
	}
	spec.Acceptance = min(float64(drafts.Accepted)/float64(drafts.Count*spec.SpeculativeTokens.Value), 1)
	s.notef("Of %d speculative tokens a step, %s are accepted, as the steps show.", spec.SpeculativeTokens.Value, human.Percent(100*spec.Acceptance))
}

// inferEngines makes the log's engines and the deployment's agree.
func (s *Source) inferEngines() {
	inLog, dp := s.Traffic.Engines, cmp.Or(s.Spec.DP, 1)
	switch stated := dp * cmp.Or(s.Spec.Replicas, 1); {
	case inLog > stated && s.Spec.Replicas == 0:
		s.Spec.Replicas = (inLog + dp - 1) / dp
		s.notef("The log has %d engines, which are taken to be %s behind one router.", inLog, human.Plural(s.Spec.Replicas, "replica"))
	case inLog < stated && stated%inLog == 0:
		s.copies = stated / inLog
		s.concurrency, s.mayBeClosed = s.concurrency*s.copies, s.mayBeClosed*s.copies
		s.Traffic.Repeat(s.copies)
		s.notef("The log has %d of the %d engines, and the others are taken to get the same requests. The measured throughput and steps are those of the log alone.", inLog, stated)
	}
}
