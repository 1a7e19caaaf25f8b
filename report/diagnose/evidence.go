package diagnose

import (
	"cmp"
	"context"
	"maps"
	"math"
	"regexp"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/stats"
	"stepcheck/projector"
)

// A Run is a sample of one log's steps, with a model's estimate of each. It keeps every scored
// step, so give it the results of a replay with a balanced sample.
type Run struct {
	Log        model.Run         // with the deployment as it was named
	Projector  string            // its name
	Deployment *model.Deployment // nil if the built-in model does not know it
	Terms      projector.TermMap // for a fit of knobs to a profiler's trace

	steps           []Step
	logged, sampled [model.NumPhases]int
	seen, failed    int
	seconds         float64
	probes          []probe
}

// A Step is a sampled step.
type Step struct {
	Batch    model.Batch
	Seconds  float64
	Kernels  *model.Kernels
	Matches  []projector.Match
	Estimate model.Estimate
	Weight   float64 // how many of the log's steps it stands for
}

// Add takes the run's next result. It fits [projector.Replay] as its deliver function.
func (r *Run) Add(result *projector.Result) error {
	step := &result.Step
	phase := step.Batch.Totals().Phase()
	r.logged[phase]++
	r.seen++
	r.seconds += step.Seconds
	switch {
	case result.Err != nil:
		r.failed++
	case result.Scored():
		r.sampled[phase]++
		r.steps = append(r.steps, Step{Batch: slices.Clone(step.Batch), Seconds: step.Seconds, Kernels: step.Kernels, Matches: result.Matches, Estimate: result.Estimate})
	}
	return nil
}

// Steps returns the scored steps so far, in log order.
func (r *Run) Steps() []Step {
	steps := slices.Clone(r.steps)
	for i := range steps {
		phase := steps[i].Batch.Totals().Phase()
		steps[i].Weight = float64(r.logged[phase]) / float64(r.sampled[phase])
	}
	return steps
}

// WithEstimates returns a copy of the run with another estimate for each of its Steps. A step
// whose estimate has no time leaves the sample.
func (r *Run) WithEstimates(estimates []model.Estimate) *Run {
	other := *r
	other.steps, other.probes = nil, nil
	for i, step := range r.steps {
		step, _ = r.projected(step, estimates[i])
		if step.Estimate.Seconds > 0 {
			other.steps = append(other.steps, step)
		} else {
			other.sampled[step.Batch.Totals().Phase()]--
		}
	}
	return &other
}

// projected returns a step of the run with another estimate, which for a trace is of the device's time.
func (r *Run) projected(step Step, e model.Estimate) (Step, error) {
	result := projector.Result{Step: model.Step{Kernels: step.Kernels}, Estimate: e}
	r.Terms.Match(&result)
	step.Estimate, step.Matches = result.Estimate, result.Matches
	return step, result.Err
}

// A probe is the model's answer for a batch of a workload that the logs may lack.
type probe struct {
	workload string
	point
}

// Probe asks the run's projector about a few batches of other workloads, so that a diagnosis
// can name the run that would tell two terms apart. A batch that it refuses is left out.
func (r *Run) Probe(ctx context.Context, p projector.Projector) {
	ask := func(workload string, requests, cached, tokens int) {
		batch := slices.Repeat(model.Batch{model.NewRequest(cached, tokens)}, requests)
		estimate, err := projector.Ask(ctx, p, batch)
		if err == nil {
			r.probes = append(r.probes, probe{workload, newPoint(r, Step{Batch: batch, Estimate: estimate})})
		}
	}
	ask("one short request at a time", 1, 128, 1)
	ask("128 short requests at a time", 128, 128, 1)
	ask("32 requests at a time with 8,000 tokens of context", 32, 8000, 1)
	ask("many prompts of 128 tokens", 16, 0, 128)
	ask("prompts of 16,000 tokens", 1, 14000, 2000)
}

// Terms that are not the model's own.
const (
	totalTerm = "total" // the only term of a model that names none
	otherTerm = "other" // what the model's terms leave of its total
)

// A point is a step, reduced to what corrections are made of.
type point struct {
	Step
	run    *Run
	totals model.Totals
	pairs  float64            // of a prefill's query and a key that it attends to
	terms  map[string]float64 // they add up to the estimate
}

func newPoint(run *Run, step Step) point {
	p := point{Step: step, run: run, totals: step.Batch.Totals(), terms: maps.Collect(step.Estimate.Terms())}
	for _, r := range step.Batch {
		if !r.Decoding {
			p.pairs += float64(r.Tokens) * (float64(r.Context) + float64(r.Tokens+1)/2)
		}
	}
	return p
}

func (p *point) tp() float64     { return float64(cmp.Or(p.run.Log.Spec.TP, 1)) }
func (p *point) tokens() float64 { return float64(p.totals.Tokens()) }

// seconds returns a term's time in a step.
func (p *point) seconds(term string) float64 {
	if term == totalTerm {
		return p.Estimate.Seconds
	}
	return p.terms[term]
}

// evidence is the steps of all the runs.
type evidence struct {
	runs   []*Run
	points []point
	terms  []string // sorted
	roles  map[string]role

	ignored  []string // terms that are longer than the total, and so no part of it
	overlaps bool     // the terms add up to more than the total
	termless int      // steps that are left out because they alone have no terms
}

func newEvidence(runs []*Run) *evidence {
	e := &evidence{runs: runs, terms: []string{totalTerm}}
	for _, run := range runs {
		for _, step := range run.Steps() {
			e.points = append(e.points, newPoint(run, step))
		}
	}
	e.ignoreOversize()
	e.findTerms()
	return e
}

func (e *evidence) onlyTotal() bool { return e.roles == nil }

// findTerms names the model's terms, if most steps have any, and leaves out the other steps.
func (e *evidence) findTerms() {
	withTerms := lo.Filter(e.points, func(p point, _ int) bool { return len(p.terms) > 0 })
	if 2*len(withTerms) < len(e.points) {
		return
	}
	e.points, e.termless = withTerms, len(e.points)-len(withTerms)
	var sums stats.Terms
	for i := range e.points {
		e.overlaps = e.points[i].reconcile() || e.overlaps
		sums.Merge(e.points[i].terms)
	}
	e.terms = slices.Sorted(maps.Keys(sums))
	e.roles = lo.SliceToMap(e.terms, func(term string) (string, role) { return term, e.roleOf(term) })
}

// roundingShare is the share of a total by which its terms may miss it.
const roundingShare = 0.01

// ignoreOversize drops the terms that cannot be part of the total, such as a model's own start-up time.
func (e *evidence) ignoreOversize() {
	over := map[string]int{}
	for _, p := range e.points {
		for name, seconds := range p.terms {
			if seconds > (1+roundingShare)*p.Estimate.Seconds {
				over[name]++
			}
		}
	}
	e.ignored = slices.Sorted(maps.Keys(lo.PickBy(over, func(_ string, steps int) bool { return 2*steps > len(e.points) })))
	for _, p := range e.points {
		maps.DeleteFunc(p.terms, func(name string, _ float64) bool { return slices.Contains(e.ignored, name) })
	}
}

// reconcile makes the terms add up to the total, and reports whether they exceeded it.
func (p *point) reconcile() (exceeded bool) {
	sum, total := 0.0, p.Estimate.Seconds
	for _, name := range slices.Sorted(maps.Keys(p.terms)) {
		sum += p.terms[name]
	}
	if sum < (1-roundingShare)*total {
		p.terms[otherTerm] += total - sum
		return false
	}
	for name := range p.terms {
		p.terms[name] *= total / sum
	}
	return sum > (1+roundingShare)*total
}

// shares returns some seconds of each sampled step, as a share of its actual time.
func (e *evidence) shares(seconds func(p *point) float64) []float64 {
	return lo.Times(len(e.points), func(i int) float64 { return seconds(&e.points[i]) / e.points[i].Seconds })
}

// mean returns the mean of f over the logs' steps, as the sample estimates it.
func (e *evidence) mean(f func(p *point) float64) float64 {
	var sum, weight float64
	for i := range e.points {
		sum += e.points[i].Weight * f(&e.points[i])
		weight += e.points[i].Weight
	}
	return sum / weight
}

// size returns a term's seconds in the mean step.
func (e *evidence) size(term string) float64 {
	return e.mean(func(p *point) float64 { return p.seconds(term) })
}

// where returns the evidence of some of the steps.
func (e *evidence) where(keep func(p *point) bool) *evidence {
	part := *e
	part.points = lo.Filter(e.points, func(p point, _ int) bool { return keep(&p) })
	return &part
}

// deployments groups the runs by model, device and precision.
func (e *evidence) deployments() [][]*Run {
	return lo.PartitionBy(e.runs, func(r *Run) [4]string {
		spec := r.Log.Spec
		return [4]string{spec.Model, spec.Device, spec.WeightBits, spec.KVBits}
	})
}

// mape returns the MAPE, in percent, of the model with a correction.
func (e *evidence) mape(c correction) float64 {
	return 100 * e.mean(func(p *point) float64 { return math.Abs(c.project(p)/p.Seconds - 1) })
}

// quantile returns a quantile of f over the sampled steps for which it is positive; 0 if none is.
func (e *evidence) quantile(q float64, f func(p *point) float64) float64 {
	values := lo.FilterMap(e.points, func(p point, _ int) (float64, bool) { return f(&p), f(&p) > 0 })
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[int(q*float64(len(values)-1)+0.5)]
}

// A role is the part of a step that a term stands for. A term that the model lacks gets its role's name.
type role string

const (
	roleUnknown          role = ""
	roleCommunication    role = "all_reduce"
	rolePrefillAttention role = "prefill_attention"
	roleKVRead           role = "kv_read"
	roleAttention        role = "attention" // both of those
	roleHost             role = "host"
	roleLinear           role = "gemm"
)

var (
	prefillName = regexp.MustCompile(`(?i)(prefill|prompt|context|ctx).*att|att.*(prefill|prompt|flop|compute)`)
	decodeName  = regexp.MustCompile(`(?i)kv|cache|(decode|gen).*att|att.*(decode|mem)`)
)

// roleOf goes by a term's name, and failing that by what the term grows with.
func (e *evidence) roleOf(term string) role {
	classes, named := projector.TermMap{}.Classes(term)
	switch {
	case !named:
	case len(classes) == 0:
		return roleHost
	case classes[0] == model.Communication:
		return roleCommunication
	case classes[0] != model.Attention:
		return roleLinear
	case prefillName.MatchString(term):
		return rolePrefillAttention
	case decodeName.MatchString(term):
		return roleKVRead
	default:
		return roleAttention
	}
	own := func(p *point) float64 { return p.terms[term] }
	if 3*e.mean(own) > e.size(totalTerm) && e.quantile(0.05, own) > e.quantile(0.5, own)/2 {
		return roleLinear // reading the weights is a large part of even the smallest step
	}
	for _, part := range parts {
		a, b := e.shares(own), e.shares(part.amount)
		if floats.Dot(a, b) > 0.98*floats.Norm(a, 2)*floats.Norm(b, 2) {
			return part.role
		}
	}
	return roleUnknown
}

// broad returns the role among those that the built-in model's breakdown tells apart.
func (r role) broad() role {
	if r == roleKVRead || r == rolePrefillAttention {
		return roleAttention
	}
	return r
}

// termFor returns the model's largest term in a role, or "".
func (e *evidence) termFor(r role) string {
	for _, wanted := range []role{r, r.broad()} {
		terms := lo.Filter(e.terms, func(term string, _ int) bool { return e.roles[term] == wanted })
		if len(terms) > 0 {
			return lo.MaxBy(terms, func(a, b string) bool { return e.size(a) > e.size(b) })
		}
	}
	return ""
}
