package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/model/internal/calibrate"
	"stepcheck/model/internal/cost"
	"stepcheck/model/internal/vllm"
	"stepcheck/model/sample"
)

// A Fitter fits a calibration to the steps of runs, to benchmarks, or to timings of kernels. It keeps a
// sample of each, a few megabytes at most. The zero Fitter is ready to use. It is not safe for concurrent use.
type Fitter struct {
	// Source names the group that measured what is added from now on. Only [Fitter.FitDefaults] reads it.
	Source string

	runs    []*fitterRun
	kernels calibrate.Kernels
	priors  cost.Factors // not nil in a fit of the defaults
	buffer  cost.Buffer
}

type fitterRun struct {
	calibrate.Run
	log    Run
	cost   *Cost // with the defaults
	stored sample.Sample[string]
	level  float64 // of a log of windows: its time over the defaults'
}

// Begin starts a run: the steps added from now on were measured on d.
func (f *Fitter) Begin(run Run, d Deployment) error {
	c, err := f.newCost(d)
	if err == nil {
		f.begin(run, c)
	}
	return err
}

func (f *Fitter) newCost(d Deployment) (*Cost, error) {
	c, err := NewCost(d)
	if err == nil && f.priors != nil {
		c.parameters = d.plain().Parameters(f.priors)
	}
	return c, err
}

func (f *Fitter) begin(run Run, c *Cost) *fitterRun {
	d := c.deployment
	r := &fitterRun{log: run, cost: c, Run: calibrate.Run{Deployment: d.plain(), Operators: c.operators, Identity: d.identity(), Source: f.Source}}
	f.runs = append(f.runs, r)
	return r
}

// storedSteps is the most steps of one run that a calibration stores.
const storedSteps = 200

// Add adds the run's next step, and does not keep it. It panics before the first Begin.
// If the step has measured terms, each operator is fitted to its own.
func (f *Fitter) Add(step *Step) {
	r := f.runs[len(f.runs)-1]
	w := r.cost.slowest(step.Batch, step.Peers, &f.buffer)
	if !(w.Tokens > 0 && step.Seconds > 0) || math.IsInf(step.Seconds, 1) {
		return
	}
	seconds, terms := step.Seconds, []float64(nil)
	if step.Kernels != nil {
		terms = slices.Clone(step.Kernels.Seconds[:])
		if step.Kernels.NoContexts {
			seconds, terms[Attention] = seconds-terms[Attention], 0
		}
	}
	r.Add(&w, seconds, terms)
	r.stored.Most = 2 * storedSteps
	text := r.stored.Add(sample.Stratum{Kind: int(min(1, w.Prefills))})
	if text != nil {
		*text = storedStep(step)
	}
}

// storedStep writes a step as docs/model.md describes.
func storedStep(step *Step) string {
	parts := []string{fmt.Sprintf("%.5g", 1e3*step.Seconds)}
	if step.Kernels != nil {
		parts[0] = strings.Join(lo.Map(step.Kernels.Seconds[:], func(s float64, _ int) string { return fmt.Sprintf("%.5g", 1e3*s) }), ",")
	}
	for i, b := range append([]Batch{step.Batch}, step.Peers...) {
		if i > 0 {
			parts = append(parts, "|")
		}
		decodes, prefills := lo.FilterReject(b, func(r Request, _ int) bool { return r.Decoding })
		parts = slices.Concat(parts, condensed(decodes, "d"), condensed(prefills, "p"))
	}
	return strings.Join(parts, " ")
}

// condensed sorts requests by context, and gives the means of at most eight groups of them.
func condensed(b Batch, kind string) []string {
	const groups = 8
	slices.SortFunc(b, func(a, b Request) int { return cmp.Compare(a.Context, b.Context) })
	return lo.Map(lo.Chunk(b, max(1, (len(b)+groups-1)/groups)), func(alike Batch, _ int) string {
		t, n := alike.Totals(), len(alike)
		return fmt.Sprintf("%dx%d+%d%s", n, (t.Context()+n/2)/n, (t.Tokens()+n/2)/n, kind)
	})
}

// AddLevel adds a run that tells only the level of the model: the defaults' time over the measured one.
func (f *Fitter) AddLevel(run Run, d Deployment, efficiency float64) error {
	if !(efficiency >= 0.1 && efficiency <= 10) {
		return fmt.Errorf("the model's time is %.3g of the measured one, so the deployment cannot be right", efficiency)
	}
	err := f.Begin(run, d)
	if err == nil {
		f.runs[len(f.runs)-1].level = 1 / efficiency
	}
	return err
}

// Figures are what a serving benchmark reports: TPOT and TTFT in seconds, and output tokens a second. Zero is unknown.
type Figures = calibrate.Figures

// A Benchmark is a measured run that left figures, and no steps.
type Benchmark struct {
	Name      string // of its file
	Label     any    // is given back with its [Score]
	Load      string // equal for benchmarks that differ only in their deployment
	Simulated bool
	Measured  Figures
	AtEngine  bool // its TTFT was measured without a front end
	Open      bool // its requests came at their own rate

	// Prefill is the replicas that computed its prompts, if they were apart.
	Prefill *Deployment

	// Play simulates the benchmark with a model for each kind of replica, and calls each, unless that is nil,
	// for every step in turn. Several benchmarks may be played at once.
	Play func(c, prefill *Cost, each func(*Step)) (Figures, error)
}

// AddBenchmark plays a benchmark that was measured on d. A fit plays it a few times more.
func (f *Fitter) AddBenchmark(b Benchmark, d Deployment) error {
	c, err := f.newCost(d)
	prefill := c
	if err == nil && b.Prefill != nil {
		prefill, err = f.newCost(*b.Prefill)
	}
	if err != nil {
		return err
	}
	kept := &calibrate.Benchmark{Measured: b.Measured, Label: b.Label, Load: b.Load, Open: b.Open}
	kept.Play = func(p *cost.Parameters) (Figures, error) {
		decoding, prefilling := *c, *prefill
		decoding.parameters, prefilling.parameters = *p, *p
		return b.Play(&decoding, &prefilling, nil)
	}
	played, err := b.Play(c, prefill, func(step *Step) {
		on, prompts := c, 0
		if slices.ContainsFunc(step.Batch, func(r Request) bool { return !r.Decoding && r.Tokens > 1 }) {
			on, prompts = prefill, lo.CountBy(step.Batch, func(r Request) bool { return r.Context == 0 && !b.AtEngine })
		}
		w := on.slowest(step.Batch, step.Peers, &f.buffer)
		kept.Add(on.operators, &w, step.Seconds, prompts, step.Queue.Value)
	})
	if err != nil {
		return err
	}
	r, found := lo.Find(f.runs, func(r *fitterRun) bool {
		return len(r.Benchmarks) > 0 && r.log.Name == b.Name && r.Source == f.Source && r.log.Simulated == b.Simulated &&
			r.Identity == d.identity() && r.cost.deployment.timesAlike(d)
	})
	if !found {
		r = f.begin(Run{Name: b.Name, Simulated: b.Simulated}, c)
	}
	r.AddBenchmark(kept, played, &c.parameters)
	return nil
}

// A KernelTiming is a row of a table of the times of single kernels.
type KernelTiming = cost.Timing

// The kinds of kernel that are timed.
const (
	TimedGEMM      = cost.OfGEMM
	TimedAttention = cost.OfAttention
	TimedExperts   = cost.OfExperts
	TimedAllReduce = cost.OfLink
)

// AddKernel adds a timing that was made on a device.
func (f *Fitter) AddKernel(device Device, t KernelTiming) { f.kernels.Add(vllm.Device(device), t) }

// Fit returns the calibration, with one set of parameters for each device and scheduling.
// The same steps always give the same one, and a few steps give one near the defaults.
func (f *Fitter) Fit() (*Calibration, error) {
	c := &Calibration{}
	for _, device := range f.kernels.Devices() {
		fit := DeviceFit{Form: currentForm, Device: Device(device), Scheduling: "async", Runs: []FittedRun{}}
		var err error
		fit.Parameters, fit.Kernels, err = f.kernels.Fit(device)
		if err != nil {
			return nil, err
		}
		c.Fits = append(c.Fits, fit)
	}
	measured := lo.Filter(f.runs, func(r *fitterRun, _ int) bool { return r.Steps+len(r.Benchmarks) > 0 || r.level > 0 })
	for _, runs := range lo.PartitionBy(measured, func(r *fitterRun) [2]any { return [2]any{r.Deployment.Device, r.Deployment.Sync} }) {
		fit, err := fitDevice(runs)
		if err != nil {
			return nil, err
		}
		c.Fits = append(c.Fits, fit)
	}
	if len(c.Fits) == 0 {
		return nil, errors.New("no steps to fit")
	}
	return c, nil
}

func fitDevice(runs []*fitterRun) (DeviceFit, error) {
	d := runs[0].cost.deployment
	fit := DeviceFit{Form: currentForm, Device: d.Device, Scheduling: d.Scheduling}
	var err error
	switch levels := lo.CountBy(runs, func(r *fitterRun) bool { return r.level > 0 }); levels {
	case 0:
		fit.Parameters, err = calibrate.Fit(lo.Map(runs, func(r *fitterRun, _ int) *calibrate.Run { return &r.Run }))
	case len(runs):
		level := math.Exp(lo.MeanBy(runs, func(r *fitterRun) float64 { return math.Log(r.level) }))
		fit.Parameters = []Parameter{{Name: cost.Level.String(), Value: human.Round(level, 5), Default: 1, Informed: true}}
	default:
		err = fmt.Errorf("%s has both a log of windows, which tells only the model's level, and steps or results; leave out the windows", d.Device.ID)
	}
	fit.Runs = lo.Map(runs, func(r *fitterRun, _ int) FittedRun { return r.record() })
	return fit, err
}

// record says what a run gave the fit, and how well the fit does on it.
func (r *fitterRun) record() FittedRun {
	d := r.cost.deployment
	return FittedRun{
		Name: r.log.Name, Clock: r.log.Clock, Detail: r.log.Detail, Simulated: r.log.Simulated,
		Deployment: d.String(), Identity: d.identity(), Spec: new(d.Spec()), Steps: r.Steps, Seconds: r.Seconds,
		Benchmarks: len(r.Benchmarks), Outliers: r.Outliers, Decode: r.Extent[0], WithPrefill: r.Extent[1],
		HeldOut: r.HeldOut, Correction: r.Correction,
		Sample: lo.FlatMap(r.stored.Thin(storedSteps, sample.Shares{Balanced: true}), func(p sample.Pick[string], _ int) []string { return []string{p.Step} }),
	}
}

// BeginDefaults makes this a fit of the built-in model's own defaults. Call it after the kernels' timings, which
// give the priors, and before the runs. Without timings, the priors stay those that are built in.
func (f *Fitter) BeginDefaults() (err error) {
	f.priors = lo.Assign(cost.Shipped().Kernels)
	if len(f.kernels.Devices()) > 0 {
		f.priors, err = f.kernels.Priors()
	}
	return err
}

// A Score is a benchmark's figures: measured, under the fitted defaults, and under a fit that saw nothing of its data source.
type Score = calibrate.Score

// FitDefaults returns what the file that the model is built with holds, and a score for each benchmark.
func (f *Fitter) FitDefaults() (file any, _ []Score, _ error) {
	simulated, found := lo.Find(f.runs, func(r *fitterRun) bool { return r.log.Simulated })
	if found {
		return nil, nil, errors.New(simulated.log.Name + " is simulated, so the defaults cannot rest on it")
	}
	if !slices.ContainsFunc(f.runs, func(r *fitterRun) bool { return len(r.Benchmarks) > 0 }) {
		return nil, nil, errors.New("the defaults need benchmark results to measure their errors on")
	}
	return calibrate.FitDefaults(f.priors, lo.Map(f.runs, func(r *fitterRun, _ int) *calibrate.Run { return &r.Run }))
}
