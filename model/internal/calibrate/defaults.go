package calibrate

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/stat"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/cost"
)

// How far the fits move the defaults. They were chosen by the left-out errors, which depend little on them.
const (
	kernelNoise, runNoise = 0.0012, 0.0025 // see [solve]
	hostShare             = 0.2            // of a host parameter's width, for a source's own factor
	levelWidth            = 0.005          // of a source's factor on all its times
	far                   = 0.2            // the miss at which an observation counts half
	rounds                = 2              // of playing the benchmarks anew
)

// byGroup shares each parameter among its groups. The widths are shares of the parameter's own, by scope.
func byGroup(widths [cost.NumScopes]float64, own func(*subject, cost.Parameter) []knob) sharing {
	return func(s *subject, p cost.Parameter) []knob {
		knobs := own(s, p)
		for _, group := range s.deployment.Groups(p) {
			if p != cost.Level {
				knobs = append(knobs, knob{group.Name, p, widths[group.Scope] * p.Info().Width})
			}
		}
		return knobs
	}
}

// Priors fits the factors that kernel timings give. Some devices' kernels were launched by
// the host and some by a graph, so each device's fixed time is largely its own.
func (k *Kernels) Priors() (cost.Factors, error) {
	subjects, err := k.subjects(true, func(d *cost.Deployment) cost.Parameters { return d.Parameters() })
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(subjects, byFamily)
	share := byGroup([cost.NumScopes]float64{0.7, 1, 0.3, 0.5}, func(s *subject, p cost.Parameter) []knob {
		if p != cost.KernelTime {
			return nil
		}
		return []knob{{string(ownMark) + s.deployment.Device.ID, p, 1}}
	})
	return solve(subjects, withRouting(share), kernelNoise, nil).factors(), nil
}

// byFamily puts together the subjects that share most knobs, which the solver is faster for.
func byFamily(a, b *subject) int {
	return cmp.Compare(a.deployment.Family.Name, b.deployment.Family.Name)
}

// ofSource gives each data source factors for its hosts, and a small one on all its times, so that they do not bend the devices' physics.
func ofSource(s *subject, p cost.Parameter) []knob {
	switch of := p.Info().Of; {
	case s.source == "":
		return nil
	case p == cost.Level:
		return []knob{ownKnob(s, p, levelWidth)}
	case of == cost.OfHost || of == cost.OfScheduling:
		return []knob{ownKnob(s, p, hostShare*p.Info().Width)}
	}
	return nil
}

// A Score is a benchmark as the defaults project it, and as a fit does that saw nothing of its data source.
type Score struct {
	Label                     any
	Measured, Fitted, LeftOut Figures
	Grade                     cost.Grade // by the other sources
	Margin                    float64    // the factor on TPOT for that grade

	benchmark *Benchmark
}

// FitDefaults fits the factors of runs on top of those of kernels, and measures their errors. The
// benchmarks must have been played under the kernels' factors alone.
func FitDefaults(kernels cost.Factors, runs []*Run) (*cost.Defaults, []Score, error) {
	subjects := subjectsOf(runs, kernels)
	all := slices.SortedStableFunc(slices.Values(lo.Map(runs, func(r *Run, _ int) *subject { return subjects[r] })), byFamily)
	share := byGroup([cost.NumScopes]float64{0.6, 0.7, 0.7, 1.1}, ofSource)
	benchmarks := lo.FlatMap(runs, func(r *Run, _ int) []*Benchmark { return r.Benchmarks })
	f := solve(all, share, runNoise, nil)
	for range rounds {
		err := each(benchmarks, func(_ int, b *Benchmark) error { return b.replay(f.parameters(subjects[b.run]), true) })
		if err != nil {
			return nil, nil, err
		}
		f = solveTwice(all, share, f)
	}
	defaults := &cost.Defaults{Schema: "stepcheck.defaults/2", Kernels: kernels, Runs: f.factors(), Measured: coverageOf(runs)}

	factors, coverage := map[string]cost.Factors{}, map[string]cost.Coverage{}
	for _, source := range lo.Uniq(lo.Map(benchmarks, func(b *Benchmark, _ int) string { return b.run.Source })) {
		factors[source] = solveTwice(lo.Reject(all, func(s *subject, _ int) bool { return s.source == source }), share, nil).factors()
		coverage[source] = coverageOf(lo.Reject(runs, func(r *Run, _ int) bool { return r.Source == source }))
	}
	scores := make([]Score, len(benchmarks))
	err := each(benchmarks, func(i int, b *Benchmark) error {
		d := b.run.Deployment
		fitted, fittedErr := b.Play(new(d.Parameters(kernels, defaults.Runs)))
		leftOut, leftOutErr := b.Play(new(d.Parameters(kernels, factors[b.run.Source])))
		scores[i] = Score{Label: b.Label, Measured: b.Measured, Fitted: fitted, LeftOut: leftOut, benchmark: b}
		scores[i].Grade, _ = Cover(coverage[b.run.Source], d, b.size)
		return cmp.Or(fittedErr, leftOutErr)
	})
	defaults.Margins = marginsOf(scores)
	for i, s := range scores {
		scores[i].Margin = defaults.Margins[s.Grade].TPOT
	}
	return defaults, scores, err
}

// solveTwice discounts what a first fit misses by far, such as a card that is not the one stated.
func solveTwice(subjects []*subject, share sharing, start *fit) *fit {
	first := solve(subjects, share, runNoise, start)
	return solve(lo.Map(subjects, func(whole *subject, _ int) *subject {
		s, p := *whole, first.parameters(whole)
		s.observations = lo.Map(s.observations, func(o observation, _ int) observation {
			miss := math.Log(o.time(p)/o.seconds) / far
			return observation{o.weight / (1 + miss*miss), o.seconds, o.time}
		})
		return &s
	}), share, runNoise, first)
}

// subjectsOf counts each data source alike, unless it has only a few benchmarks. In a log, decodes count four times as
// much as steps with prefill, and what the priors miss by far is left out: a stall, or a faulty timer.
func subjectsOf(runs []*Run, kernels cost.Factors) map[*Run]*subject {
	const few, mostPoints = 4, 150
	subjects := map[*Run]*subject{}
	for _, own := range lo.GroupBy(runs, func(r *Run) string { return r.Source }) {
		benchmarks := lo.SumBy(own, func(r *Run) int { return len(r.Benchmarks) })
		for _, r := range own {
			s := &subject{deployment: r.Deployment, source: r.Source, base: r.Deployment.Parameters(kernels), physical: true}
			points := r.points()
			points = lo.Filter(points, func(pt point, i int) bool {
				return i%(1+len(points)/mostPoints) == 0 && !tooFar(pt.seconds/pt.time(&s.base))
			})
			share := 1 / float64(len(own))
			s.observations = observe(points, &s.base, [numKinds]float64{0.8 * share, 0.2 * share})
			for _, b := range r.Benchmarks {
				s.observations = append(s.observations, b.observations(1/float64(benchmarks+few))...)
			}
			subjects[r] = s
		}
	}
	return subjects
}

// A miss is a left-out projection over its measurement, or the same of a speed-up.
type miss struct {
	source string
	grade  cost.Grade
	ratio  float64
}

// marginsOf finds the factors for each grade, none narrower than that of a better grade.
func marginsOf(scores []Score) (margins [cost.NumGrades]cost.Margins) {
	tpots, toDevice, toLayout := missesOf(scores, tpot)
	ttfts, ttftToDevice, ttftToLayout := missesOf(scores, ttft)
	var before cost.Margins
	for grade := range cost.NumGrades {
		m := cost.Margins{
			TPOT: max(before.TPOT, factorOf(tpots, grade)), TTFT: max(before.TTFT, factorOf(ttfts, grade)),
			DeviceSpeedup: max(before.DeviceSpeedup, factorOf(toDevice, grade)), LayoutSpeedup: max(before.LayoutSpeedup, factorOf(toLayout, grade)),
			TTFTSpeedup: max(before.TTFTSpeedup, factorOf(slices.Concat(ttftToDevice, ttftToLayout), grade)),
		}
		margins[grade], before = m, m
	}
	// A source's misses go together, so the ranges are widened until they hold most of each one's too,
	// the rougher ones faster.
	const leastHeld = 0.7
	for _, own := range lo.GroupBy(tpots, func(m miss) string { return m.source }) {
		held := func(m miss) bool { return !(max(m.ratio, 1/m.ratio) > margins[m.grade].TPOT) }
		for float64(lo.CountBy(own, held)) < leastHeld*float64(len(own)) {
			for grade := range margins {
				margins[grade].TPOT = math.Round(100*margins[grade].TPOT+float64(1+2*grade)) / 100
			}
		}
	}
	// Nothing cancels the error of a device that no one has measured.
	margins[cost.NewFamily].DeviceSpeedup = max(margins[cost.NewFamily].DeviceSpeedup, margins[cost.NewFamily].TPOT)
	return margins
}

// missesOf returns those of a figure, and of its speed-up between each two deployments of one model under one load.
func missesOf(scores []Score, figure int) (plain, toDevice, toLayout []miss) {
	scores = lo.Filter(scores, func(s Score, _ int) bool { return s.benchmark.has(figure) })
	ratio := func(s Score) float64 { return s.LeftOut.times()[figure] / s.Measured.times()[figure] }
	for _, alike := range lo.PartitionBy(scores, func(s Score) [2]any {
		size, _ := s.benchmark.run.Deployment.Model.Parameters()
		return [2]any{size, s.benchmark.Load}
	}) {
		for i, a := range alike {
			from := a.benchmark.run
			plain = append(plain, miss{from.Source, a.Grade, ratio(a)})
			for _, b := range alike[:i] {
				m := miss{from.Source, max(a.Grade, b.Grade), ratio(a) / ratio(b)}
				if from.Deployment.Device != b.benchmark.run.Deployment.Device {
					toDevice = append(toDevice, m)
				} else if from.Identity != b.benchmark.run.Identity {
					toLayout = append(toLayout, m)
				}
			}
		}
	}
	return plain, toDevice, toLayout
}

// factorOf holds [cost.Held] of one grade's misses, either way. A data source counts by the square root of its misses:
// they are near copies of each other, but a few tell little.
func factorOf(misses []miss, grade cost.Grade) float64 {
	misses = lo.Filter(misses, func(m miss, _ int) bool { return m.grade == grade })
	if len(misses) == 0 {
		return 1
	}
	counts := lo.CountValuesBy(misses, func(m miss) string { return m.source })
	factors := lo.Map(misses, func(m miss, _ int) float64 { return max(m.ratio, 1/m.ratio) })
	weights := lo.Map(misses, func(m miss, _ int) float64 { return 1 / math.Sqrt(float64(counts[m.source])) })
	stat.SortWeighted(factors, weights)
	return math.Ceil(100*stat.Quantile(cost.Held, stat.Empirical, factors, weights)) / 100
}

// features names what a deployment has that runs kernels of its own: an operator in a precision, or a layout.
func features(d *cost.Deployment) []string {
	m, lockstep := d.Model, d.DP > 1 && d.Model.Experts.Layers > 0
	linked := d.TP * d.PP
	if lockstep {
		linked *= d.DP
	}
	has := map[string]bool{
		d.Format(cost.OfGEMM) + " weights":        true,
		d.Format(cost.OfExperts) + " experts":     m.Experts.Layers > 0,
		fmt.Sprintf("%d-bit KV caches", d.KVBits): true,

		"MLA":              slices.ContainsFunc(m.Attention, func(a arch.Attention) bool { return a.Latent() && !a.Sparse() }),
		"sparse attention": slices.ContainsFunc(m.Attention, arch.Attention.Sparse),
		"linear attention": m.Recurrent.Layers > 0 && m.Recurrent.Gates > 1,
		"Mamba":            m.Recurrent.Layers > 0 && m.Recurrent.Gates <= 1,
		"delta attention":  m.Recurrent.DecayRank > 0,

		"TP":                               d.TP > 1 && d.Device.Link != cost.LinkPCIe,
		"TP over PCIe":                     d.TP == 2 && d.Device.Link == cost.LinkPCIe,
		"TP over more than two PCIe cards": d.TP > 2 && d.Device.Link == cost.LinkPCIe,
		"expert parallelism":               d.ExpertParallel && m.Experts.Layers > 0 && d.TP*d.DP > 1,
		"DP attention":                     lockstep,
		"PP":                               d.PP > 1,
		"more than one node":               d.Device.NodeSize > 0 && linked > d.Device.NodeSize,
		"speculation":                      d.Drafted > 0,
		"eager mode":                       d.Eager,
		"top-p sampling":                   d.TopP,
	}
	return slices.Sorted(slices.Values(lo.Keys(lo.PickByValues(has, []bool{true}))))
}

// coverageOf lists what a log, or at least three benchmarks, measured.
func coverageOf(runs []*Run) cost.Coverage {
	const least = 3
	coverage := cost.Coverage{}
	for family, own := range lo.GroupBy(runs, func(r *Run) string { return r.Deployment.Family.Name }) {
		sizes, counts := map[string]cost.Size{}, map[string]int{}
		for _, r := range own {
			for _, feature := range features(r.Deployment) {
				counts[feature] += len(r.Benchmarks) + r.Steps
				sizes[feature] = cost.Size{Tokens: max(sizes[feature].Tokens, r.size.Tokens), Requests: max(sizes[feature].Requests, r.size.Requests)}
			}
		}
		coverage[family] = lo.PickBy(sizes, func(feature string, _ cost.Size) bool { return counts[feature] >= least })
	}
	return lo.PickBy(coverage, func(_ string, sizes map[string]cost.Size) bool { return len(sizes) > 0 })
}

// Cover grades a deployment under a workload, and names what the measurements lack.
func Cover(coverage cost.Coverage, d *cost.Deployment, size cost.Size) (cost.Grade, []string) {
	// How far beyond a measured size the model is trusted, and the sizes that any measurement stands for.
	const longer, larger, usualTokens, usualRequests = 2, 4, 8192, 64
	family := d.Family.Name
	if coverage[family] == nil {
		return cost.NewFamily, []string{lo.CoalesceOrEmpty(d.Device.ID, "this device")}
	}
	var lacks []string
	for _, feature := range features(d) {
		measured, ok := coverage[family][feature]
		switch {
		case !ok:
			lacks = append(lacks, feature+" on "+family)
		case size.Tokens > longer*max(usualTokens, measured.Tokens):
			lacks = append(lacks, "requests of "+strconv.Itoa(size.Tokens)+" tokens on "+family)
		case size.Requests > larger*max(usualRequests, measured.Requests):
			lacks = append(lacks, "steps of "+strconv.Itoa(size.Requests)+" requests on "+family)
		}
	}
	return min(cost.Grade(len(lacks)), cost.NewFeature), lo.Uniq(lacks)
}
