package calibrate

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/cost"
)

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
