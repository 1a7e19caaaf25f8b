package cost

import (
	"flag"
	"math"
	"slices"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model/robust"
)

var refit = flag.Bool("refit", false, "print new fits for kernelsOf")

func printKernelFits(t *testing.T) {
	for _, device := range []string{"h200", "b200"} {
		for _, kind := range [][]string{{"mla"}, {"dsa"}, {"dsv4_csa", "dsv4_hca"}, {"msa"}} {
			var modules []timedModule
			for _, table := range kind {
				modules = slices.Concat(modules, sample(timedModules(t, device, table+"_context")), sample(timedModules(t, device, table+"_generation")))
			}
			t.Logf("%s %s: %.2g", kind[0], device, fitKernels(modules))
		}
	}
}

// sample takes as many rows of each table, at a stride that shares no factor with the tables' grids.
func sample(modules []timedModule) []timedModule {
	return lo.Times(1500, func(i int) timedModule { return modules[i*7919%len(modules)] })
}

func fitKernels(modules []timedModule) kernelSet {
	first := modules[0].deployment
	a := first.Model.Attention[0]
	k, p := kernelsOf(first, a), first.Defaults()
	var problem robust.Problem
	var free []*float64
	add := func(least, most float64, values ...*float64) {
		for _, value := range lo.Filter(values, func(value *float64, _ int) bool { return *value != 0 }) {
			free = append(free, value)
			problem.Prior, problem.Ridge = append(problem.Prior, min(*value, most)), append(problem.Ridge, 2e-4/(*value**value))
			problem.Least, problem.Most = append(problem.Least, least), append(problem.Most, most)
		}
	}
	add(-7, 40, lo.Ternary(k.UnfusedKernels > 0, &k.UnfusedKernels, &k.Kernels))
	if !a.Latent() || !a.Sparse() { // that table's short prefills are left out
		add(0.1, 16, &k.PrefillKernels)
	}
	add(0.1, 16, &k.IndexKernels, &k.PrefillPasses, &k.DecodePasses, &k.HiddenPasses, &k.ScorePasses)
	add(0.02, 0.85/p[AttentionEfficiency], &k.Prefill, &k.Decode, &k.Index)
	add(0.02, 1/p[KVEfficiency], &k.Read, &k.IndexRead)
	add(0.01, 1, &k.EmptySlot)
	add(0.3, 2, &k.Narrow)
	set := func(x []float64) {
		for i, value := range free {
			*value = x[i]
		}
	}
	problem.At = problem.Prior
	problem.Evaluate = func(x []float64) []float64 {
		out := make([]float64, len(modules))
		set(x)
		operators := map[*Deployment]*Operators{}
		for i, m := range modules {
			if operators[m.deployment] == nil {
				m.deployment.kernels = &k
				operators[m.deployment] = New(m.deployment, false)
			}
			m.operators = operators[m.deployment]
			out[i] = math.Log(m.ratio(&p))
		}
		return out
	}
	x, _ := problem.Minimise()
	set(x)
	return k
}
