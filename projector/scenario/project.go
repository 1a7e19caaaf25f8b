package scenario

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"math"
	"reflect"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/sample"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
)

// A Projection is what one run's batches would take on other deployments. It marshals to projection.json.
//
// A speed-up is the ratio of the model's sums on the source and on a target, so an error that it makes
// on both sides cancels, and a target's time is the measured time divided by it.
type Projection struct {
	Schema    string       `json:"schema"`
	Log       string       `json:"log"`
	Clock     string       `json:"clock"`
	Detail    model.Detail `json:"detail"`
	Simulated bool         `json:"simulated"`
	Projector string       `json:"projector"`

	Steps        int            `json:"steps"` // projected on every target
	Idle         int            `json:"idle"`
	Skipped      int            `json:"skipped"`
	SkippedFor   map[string]int `json:"skipped_for,omitempty"`
	Failed       int            `json:"failed"`
	Unsampled    int            `json:"unsampled"`
	Extrapolated int            `json:"extrapolated"` // steps that lie outside what the projector was fitted on

	Efficiency   float64 `json:"efficiency"` // of the projector on the source
	ErrorPct     float64 `json:"error_pct"`  // the mean size of its error there, weighted by time
	PeakKVTokens int     `json:"peak_kv_tokens"`

	Source  *Outcome    `json:"source"`
	Targets []*Outcome  `json:"targets"`
	Notes   human.Notes `json:"notes"`
}

// An Outcome is the run's batches on one deployment.
type Outcome struct {
	Label      string `json:"label"`
	Device     string `json:"device"`
	TP         int    `json:"tp"`
	Deployment string `json:"deployment,omitempty"`
	Grade
	Notes []string `json:"notes,omitempty"` // how to read its figures

	Fits   model.Optional[bool]    `json:"fits"` // the weights and the run's peak KV together
	Memory *Memory                 `json:"memory"`
	Price  model.Optional[float64] `json:"price_per_gpu_hour"`
	*Times
}

// MarshalJSON gives null for the figures of an outcome that is withheld.
func (o *Outcome) MarshalJSON() ([]byte, error) {
	type plain Outcome
	if o.Times != nil {
		return json.Marshal((*plain)(o))
	}
	var keys []string
	for field := range reflect.TypeFor[Times]().Fields() {
		keys = append(keys, field.Tag.Get("json"))
	}
	return JoinJSON((*plain)(o), nulls(keys))
}

// Times are the figures of an outcome.
type Times struct {
	TotalS      float64 `json:"total_s"` // the measured time, divided by Speedup
	Speedup     float64 `json:"speedup"` // SourceProjectedS / ProjectedS
	SpeedupLow  float64 `json:"speedup_low"`
	SpeedupHigh float64 `json:"speedup_high"`

	ProjectedS       float64 `json:"projected_s"` // the projector's own sums; a sample's are scaled to the run
	SourceProjectedS float64 `json:"source_projected_s"`

	Phases map[string]Phase `json:"phases"`

	TokensPerSPerGPU           float64                 `json:"tokens_per_s_per_gpu"` // prefill and decode
	DecodeTokensPerSPerGPU     float64                 `json:"decode_tokens_per_s_per_gpu"`
	CostPerMillionTokens       model.Optional[float64] `json:"cost_per_million_tokens"`
	CostPerMillionDecodeTokens model.Optional[float64] `json:"cost_per_million_decode_tokens"`

	Bound       model.Optional[model.Bound] `json:"bound"`       // of the steps that take the most time
	Sensitivity map[string]float64          `json:"sensitivity"` // the further speed-up from doubling each of the resources
}

// resources are those that a projection doubles, one at a time.
var resources = [...]string{"flops", "bandwidth", "link"}

// Memory is what one device must hold, and can.
type Memory struct {
	WeightsFit   bool  `json:"weights_fit"`
	WeightBytes  int64 `json:"weight_bytes"`
	PeakKVBytes  int64 `json:"peak_kv_bytes"`
	KVSpaceBytes int64 `json:"kv_space_bytes"`
}

// A Phase is one phase's steps on a deployment.
type Phase struct {
	StepS   float64 `json:"step_s"` // the measured mean, divided by Speedup
	Speedup float64 `json:"speedup"`
}

// Project holds the log's batches fixed, and projects them on each target: all of them, or a sample of so many.
// A step that the model fails on is a warning, and is left out of every sum.
func (s *Source) Project(ctx context.Context, targets []Target, steps int) (_ *Projection, err error) {
	options := projector.Options{Parallel: s.model.Parallel}
	run := s.log.Run()
	switch {
	case run.Detail == model.DetailWindows:
		err = errors.New("a log of windows has no batches to project; 'stepcheck whatif' takes it")
	case run.Kernels != nil:
		err = errors.New("a profiler's trace lacks the host's time; fit it with 'stepcheck calibrate', and project a log of the run with --calibration")
	case !s.flags.Chosen():
		err = cmp.Or(s.ReadSteps(ctx), s.log.Rewind())
	}
	if err == nil && steps > 0 {
		options.Sample, err = projector.NewSample(ctx, s.log, steps, sample.Shares{})
		err = cmp.Or(err, s.log.Rewind())
	}
	all := &sums{warn: s.log.Warn, deployment: s.deployment}
	defer func() { err = errors.Join(err, all.close()) }()
	if err == nil {
		err = s.addColumns(all, targets)
	}
	if err == nil {
		err = all.read(ctx, s.log, options)
	}
	if err != nil {
		return nil, err
	}
	p := all.projection(s.log.Run())
	p.Projector, p.Simulated = s.Projector, s.Simulated
	return p, nil
}

// addColumns opens the source and each target. Targets that get the same share of the calibration share
// a column for the source.
func (s *Source) addColumns(all *sums, targets []Target) error {
	source, err := s.column(Target{Text: "source"})
	if err != nil {
		return err
	}
	source.before, source.Grade = source, supported()
	all.add(source)
	before := map[model.Transfer]*column{source.pair.transfer: source}
	for _, t := range targets {
		c, err := s.column(t)
		if err != nil {
			return t.blame(err)
		}
		all.add(c)
		all.targets = append(all.targets, c)
		if before[c.pair.transfer] == nil {
			before[c.pair.transfer] = all.add(&column{label: "source", projector: c.pair.from})
		}
		c.before = before[c.pair.transfer]
		if s.flags.External() && !s.changesDeployment(t) {
			c.projector = source.projector // its cache gives the same answers, even if the model does not
		}
		if c.Model.Cost != nil {
			c.notes = append(c.notes, s.notesOn(t, c.side, source.pair.transfer)...)
		}
	}
	return nil
}

func (s *Source) column(t Target) (*column, error) {
	if !t.KeepsBatches(s.Spec) {
		return nil, errors.New("project holds the batches fixed, so this would change nothing; 'stepcheck whatif' serves the requests again")
	}
	to, err := s.side(t, t.Over(s.Spec), unlessUnfit(s.warn))
	if err != nil {
		return nil, err
	}
	c := &column{side: to, label: t.Text, projector: to.Model.Projector, deployment: to.Model.Deployment}
	if to.Model.Cost == nil {
		if len(t.Extra) > 0 { // a key of the model's own could change the memory
			c.deployment = nil
		}
		return c, nil
	}
	c.projector, c.Spec = to.pair.to, c.deployment.Spec()
	for _, resource := range resources {
		d := *c.deployment
		d.Device, _ = perfmodel.Edit(d.Device, map[string]string{resource: "2x"})
		c.doubled = append(c.doubled, s.pair(d).to)
	}
	return c, nil
}

// notesOn says how a target of the built-in model was treated, where a reader might expect otherwise.
func (s *Source) notesOn(t Target, to side, usual model.Transfer) (notes human.Notes) {
	d, source := to.Model.Deployment, s.deployment
	notes.AddIf(to.pair.transfer != usual && to.pair.transfer.Note != "", "%s, so the defaults stand in on both sides", to.pair.transfer.Note)
	narrow := slices.Contains([]string{"fp8", "int8", "nvfp4"}, d.WeightBits) && d.PeakFLOPS() <= 1e12*d.Device.BF16TFLOPS
	notes.AddIf(narrow && (d.Device.ID != source.Device.ID || d.WeightBits != source.WeightBits),
		"the device has no faster arithmetic for the weights' format, so that only saves it bytes")
	notes.AddIf(d.DP != source.DP || d.PP != source.PP, "each engine keeps the source's batches, so it serves another load in all; compare tok/s/GPU, or use whatif")
	notes.AddIf(d.Speculation.Tokens != source.Speculation.Tokens, "a decode keeps its tokens, so only the drafter's time changes, and not what speculation gains; use whatif")
	notes.AddIf(d.Eager && !t.Eager.Known && d.Device.Family != source.Device.Family, "it runs without CUDA graphs as the source did, unless it says eager=false")
	return notes
}

func (s *sums) projection(run model.Run) *Projection {
	peak, source := s.peak.Totals(), s.source()
	p := &Projection{
		Schema: "stepcheck.projection/1", Log: run.Name, Clock: run.Clock, Detail: run.Detail,
		Steps: s.scored, Idle: run.Idle, Skipped: run.Skipped, SkippedFor: run.SkippedFor, Failed: s.failed, Unsampled: s.unsampled,
		Efficiency: source.total[spent] / s.covered, ErrorPct: 100 * source.total[missed] / s.covered,
		PeakKVTokens: peak.Context() + peak.Tokens(), Extrapolated: s.extrapolated, Source: s.outcome(source),
		Notes: []string{"The batches are held fixed. A real server on other hardware would form other batches; " +
			"'stepcheck whatif' gives its latency, and 'stepcheck plan' its capacity."},
	}
	for _, c := range s.targets {
		o := s.outcome(c)
		p.doubt(o, c)
		p.Targets = append(p.Targets, o)
	}
	p.Notes.AddIf(!p.Source.Fits.Or(true), "The source itself does not seem to fit, yet it ran. Check its deployment. A shared prefix counts once for each request, so the peak KV may be too high.")
	p.Notes.AddIf(p.Skipped > 0, "The totals leave out %s: %s.", human.Plural(p.Skipped, "skipped step"), human.Causes(p.SkippedFor))
	p.Notes.AddIf(p.Failed > 0, "The speed-ups leave out %s that the model failed to project.", human.Plural(p.Failed, "step"))
	p.Notes.AddIf(p.Unsampled > 0, "The speed-ups come from a sample of %s, out of %s.", human.Plural(p.Steps, "step"), human.Count(p.Steps+p.Failed+p.Unsampled))
	return p
}

// doubt lowers a target's grade for what only the sums show.
func (p *Projection) doubt(o *Outcome, c *column) {
	switch m := o.Memory; {
	case o.Fits.Or(true):
	case !m.WeightsFit:
		o.withhold("the weights alone take %s of each device, and leave no room for a KV cache", human.Bytes(m.WeightBytes))
	default:
		o.doubt("the run's peak KV takes %s of each device, which has room for %s, so it would run smaller batches", human.Bytes(m.PeakKVBytes), human.Bytes(m.KVSpaceBytes))
	}
	if o.Evidence == Withheld {
		o.Times, o.Notes = nil, nil
		return
	} else if o.SpeedupLow == o.SpeedupHigh {
		o.doubtIf(!strings.EqualFold(o.Device, p.Source.Device) || o.TP != p.Source.TP, "the model gives it the very times of the source; check that it reads the device and tp")
		return
	}
	o.doubtIf(p.ErrorPct > 100*largeMiss, "the model is off by %s on the source, and only error that it also makes here cancels", human.Percent(p.ErrorPct))
	o.doubtIf(math.Abs(o.SourceProjectedS/p.Source.ProjectedS-1) > largeMiss, "the calibration moves the source's time by over %.0f%% and does not carry; if the cause is the source's alone, "+
		"such as a slow link, expect the end of the range", 100*largeMiss)
	o.doubtIf(c.extrapolated > 0, "the model extrapolates on %s of %s", human.Count(c.extrapolated), human.Plural(p.Steps, "step"))
}

func (s *sums) outcome(c *column) *Outcome {
	o := &Outcome{
		Label: c.label, Device: c.Spec.Device, TP: cmp.Or(c.Spec.TP, 1), Grade: c.Grade, Notes: c.notes,
		Price: model.Optional[float64]{Value: float64(c.Price), Known: c.Price > 0},
		Times: &Times{ProjectedS: c.total[spent], SourceProjectedS: c.before.total[spent], Phases: map[string]Phase{}, Bound: c.mainBound(), Sensitivity: c.sensitivity},
	}
	o.Speedup = o.SourceProjectedS / o.ProjectedS
	o.SpeedupLow, o.SpeedupHigh = s.speedupRange(c.before, c)
	for phase, steps := range s.phases {
		o.TotalS += steps.actual / o.Speedup
		if steps.scored > 0 {
			speedup := c.before.phases[phase][spent] / c.phases[phase][spent]
			o.Phases[model.Phase(phase).String()] = Phase{steps.actual / float64(steps.count) / speedup, speedup}
		}
	}
	deviceSeconds := o.TotalS * float64(o.TP*cmp.Or(c.Spec.PP, 1)/max(c.Spec.OverlappingStages(), 1)) // stages that take turns wait
	o.TokensPerSPerGPU, o.DecodeTokensPerSPerGPU = float64(s.tokens)/deviceSeconds, float64(s.output)/deviceSeconds
	o.CostPerMillionTokens, o.CostPerMillionDecodeTokens = c.Price.perMillion(o.TokensPerSPerGPU), c.Price.perMillion(o.DecodeTokensPerSPerGPU)
	d := c.deployment
	if d != nil {
		m := d.Memory()
		o.Deployment, o.Fits = d.String(), model.Some(d.Fits(s.peak))
		o.Memory = &Memory{d.Fits(nil), m.WeightBytes, d.KVBytes(s.peak), m.CacheBytes}
	}
	return o
}

// speedupRange spreads a speed-up by the model's error on the source and the error of carrying it, in quadrature.
// It also covers two readings of the source. Time that the model misses there may be the host's, which no target
// shortens. And what a calibration found and could not carry may be the source's alone, as a slow link is.
func (s *sums) speedupRange(before, after *column) (low, high float64) {
	was, is := before.total[spent], after.total[spent]
	if was == is && after.carried == 0 { // the target is the source, as far as these batches can tell
		return 1, 1
	}
	carrying := max(math.Log1p(after.carried), divisionError(before.total, after.total))
	spread := math.Exp(math.Hypot(carrying, math.Log1p(before.total[missed]/s.covered)))
	unseen := max(s.covered-was, 0)
	ends := reach([2]float64{was / is / spread, was / is * spread}, (was+unseen)/(is+unseen))
	ends = reach(ends, s.source().total[spent]/is)
	return ends[0], ends[1]
}

// divisionError is the least error of carrying. One log tells a step's whole time, but little of how it divides
// among parts that scale differently. So each part's change in share counts, times about the spread of its
// parameters between devices. That matters when, say, a slow link comes to take most of a step.
func divisionError(before, after tally) (sum float64) {
	const ofDevice, ofLinkOrHost = 0.15, 0.4
	was, is := floats.Sum(before[linear:bounded]), floats.Sum(after[linear:bounded])
	if was == 0 || is == 0 {
		return 0
	}
	for i, allowed := range []float64{ofDevice, ofDevice, ofLinkOrHost, ofLinkOrHost} {
		sum = math.Hypot(sum, allowed*(after[linear+i]/is-before[linear+i]/was))
	}
	return sum
}
