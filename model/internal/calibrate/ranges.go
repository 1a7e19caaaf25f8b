package calibrate

import (
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/stat"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/cost"
	"stepcheck/model/internal/vllm"
)

// A miss is a left-out projection over its measurement, or the same of a speed-up.
type miss struct {
	source string // empty for a speed-up: some sources have only a pair or two, so each pair counts alike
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
	const leastHeld = 0.75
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
				m := miss{"", max(a.Grade, b.Grade), ratio(a) / ratio(b)}
				if to := b.benchmark.run.Deployment; from.Deployment.Device != to.Device || !from.Deployment.SamePrecision(to) {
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
	size, _ := m.Parameters()
	linked := d.TP * d.PP
	if lockstep {
		linked *= d.DP
	}
	has := map[string]bool{
		d.Format(cost.OfGEMM) + " weights":         true,
		d.Format(cost.OfExperts) + " experts":      m.Experts.Layers > 0,
		fmt.Sprintf("%d-bit KV caches", d.KV.Bits): true,

		"MLA":              m.Has(func(a arch.Attention) bool { return a.Latent() && !a.Sparse() }),
		"sparse attention": m.Has(arch.Attention.Sparse),
		"linear attention": m.Recurrent.Layers > 0 && m.Recurrent.Gates > 1,
		"Mamba":            m.Recurrent.Layers > 0 && m.Recurrent.Gates <= 1,
		"delta attention":  m.Recurrent.DecayRank > 0,

		"TP":                               d.TP > 1 && d.Device.Link != vllm.PCIe,
		"TP over PCIe":                     d.TP == 2 && d.Device.Link == vllm.PCIe,
		"TP over more than two PCIe cards": d.TP > 2 && d.Device.Link == vllm.PCIe,
		"expert parallelism":               d.ExpertParallel && m.Experts.Layers > 0 && d.TP*d.DP > 1,
		"DP attention":                     lockstep,
		"PP":                               d.PP > 1,
		"more than one node":               d.Device.NodeSize > 0 && linked > d.Device.NodeSize,
		"more than eight linked devices":   linked > 8,
		"models under 3B parameters":       size < 3e9,
		"vLLM before 0.9":                  d.Release > 0 && d.Release < 9,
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
