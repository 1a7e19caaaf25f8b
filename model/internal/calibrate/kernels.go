package calibrate

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/model/internal/cost"
	"stepcheck/model/internal/vllm"
	"stepcheck/model/sample"
)

// A table is timings that count as much as any other such, however many they are.
type table struct {
	kind    tableKind
	rank    int // of those of one kind only the highest count: in a graph, and then of the newest release
	kernel  string
	routing string
}

type tableKind struct {
	device  vllm.Device
	of      cost.Owner
	format  string
	decodes bool
}

// Kernels keeps a sample of timings. The zero value is ready to use.
type Kernels struct {
	tables []table
	kept   sample.Sample[cost.Timing]
}

// Add adds a timing that was made on a device. It passes over a product too thin for any layer, and a
// prefill too short for its attention to matter, and a device whose load comes of a made-up routing.
func (k *Kernels) Add(device vllm.Device, t cost.Timing) {
	if t.Of == cost.OfGEMM && min(t.In, t.Out) < 512 || t.Of == cost.OfAttention && t.Tokens > 1 && t.Tokens < 256 || t.EP > 1 && !t.Even {
		return
	}
	key := table{kind: tableKind{device, t.Of, t.Format, t.Of == cost.OfAttention && t.Tokens == 1}, kernel: t.Kernel, routing: t.Routing}
	key.rank = int(vllm.ParseRelease(t.Release))
	if t.Eager {
		key.rank = -1
	}
	if !slices.Contains(k.tables, key) {
		k.tables = append(k.tables, key)
	}
	k.kept.Most = 400
	kept := k.kept.Add(sample.Stratum{Kind: slices.Index(k.tables, key)})
	if kept != nil {
		*kept = t
	}
}

// Devices lists those that have timings.
func (k *Kernels) Devices() []vllm.Device {
	return lo.Uniq(lo.Map(k.tables, func(t table, _ int) vllm.Device { return t.kind.device }))
}

// subjects has one for each table that counts. Unless named, a table's kernel is taken to be the one that vLLM picks.
func (k *Kernels) subjects(named bool, base func(*cost.Deployment) cost.Parameters) (all []*subject, _ error) {
	picks := lo.GroupBy(k.kept.All(), func(p sample.Pick[cost.Timing]) int { return p.Stratum.Kind })
	for i, t := range k.tables {
		alike := lo.Filter(k.tables, func(other table, _ int) bool { return other.kind == t.kind && other.rank >= t.rank })
		if slices.ContainsFunc(alike, func(other table) bool { return other.rank > t.rank }) {
			continue
		}
		s := &subject{source: t.routing, physical: named}
		rows := lo.SumBy(alike, func(other table) float64 {
			return lo.SumBy(picks[slices.Index(k.tables, other)], func(p sample.Pick[cost.Timing]) float64 { return p.Weight })
		})
		for _, pick := range picks[i] {
			if !named {
				pick.Step.Kernel = ""
			}
			d, time, err := cost.Alone(t.kind.device, pick.Step)
			if err != nil {
				return nil, err
			}
			if s.deployment == nil {
				s.deployment, s.base, s.kernel = d, base(d), fmt.Sprintf("%s, %s", t.kind.of, cmp.Or(d.Kernel(t.kind.of), "16-bit"))
			}
			if !wasCached(time(&s.base), pick.Step.Seconds) {
				s.observations = append(s.observations, observation{pick.Weight / rows, pick.Step.Seconds, func(p *cost.Parameters) float64 { return new(time(p)).Total() }})
			}
		}
		floor := s.launchFloor()
		s.observations = slices.DeleteFunc(s.observations, func(o observation) bool { return o.seconds < 2*floor })
		all = append(all, s)
	}
	return all, nil
}

// launchFloor is the time of a table's smallest kernels, if that is so long that it must be the host's. Otherwise it is 0.
func (s *subject) launchFloor() float64 {
	const small, tooLong = 25e-6, 3
	tiny := lo.Filter(s.observations, func(o observation, _ int) bool { return o.time(&s.base) < small })
	slices.SortFunc(tiny, func(a, b observation) int { return cmp.Compare(a.seconds, b.seconds) })
	if len(tiny) == 0 || tiny[len(tiny)/2].seconds < tooLong*tiny[len(tiny)/2].time(&s.base) {
		return 0
	}
	return tiny[len(tiny)/2].seconds
}

// wasCached reports whether a kernel that was timed in a loop found its data in the L2 cache, as it never does in a step.
func wasCached(t cost.Time, seconds float64) bool {
	const largestCache = 128 << 20
	return t.Bytes < largestCache && seconds < t.MemoryBound
}

// withRouting gives each table's made-up routing its own skew, in place of that of real tokens.
func withRouting(share sharing) sharing {
	return func(s *subject, p cost.Parameter) []knob {
		if p.Info().Of == cost.OfRouting {
			return []knob{{s.source, p, 3 * p.Info().Width, true}}
		}
		return share(s, p)
	}
}

// A KernelError is the median error on the timings of one kind, of the defaults' priors and of a fit that saw every second timing.
type KernelError struct {
	Kernel    string  `json:"kernel"`
	Timings   int     `json:"timings"` // of the sample
	BeforePct float64 `json:"before_median_pct"`
	AfterPct  float64 `json:"after_median_pct"`
}

// Fit fits one device. Kernels that run alone on a cool device are faster than in a server, so each value
// is then moved by as much as steps and benchmarks moved its default.
func (k *Kernels) Fit(device vllm.Device) ([]Parameter, []KernelError, error) {
	subjects, err := k.subjects(false, func(d *cost.Deployment) cost.Parameters { return d.Parameters(cost.Shipped().Kernels) })
	if err != nil {
		return nil, nil, err
	}
	const noise = 0.002
	subjects = lo.Filter(subjects, func(s *subject, _ int) bool { return s.deployment.Device == device })
	errs := kernelErrors(subjects, solve(lo.Map(subjects, halfOf(0)), withRouting(byKernel), noise, nil))
	f := solve(subjects, withRouting(byKernel), noise, nil)
	fitted := f.describe()
	for i, entry := range fitted {
		p := cost.Parameter(slices.Index(cost.ParameterNames(), entry.Name))
		s, _ := lo.Find(subjects, func(s *subject) bool { return s.deployment.Kernel(p.Info().Of) == entry.Kernel })
		fitted[i].Default = human.Round(s.deployment.Defaults()[p], 5)
		fitted[i].Value = human.Round(p.Info().Clamp(entry.Value*fitted[i].Default/entry.Default), 5)
	}
	return fitted, errs, nil
}

func halfOf(half int) func(*subject, int) *subject {
	return func(whole *subject, _ int) *subject {
		s := *whole
		s.observations = lo.Filter(s.observations, func(_ observation, i int) bool { return i%2 == half })
		return &s
	}
}

func kernelErrors(subjects []*subject, f *fit) (errs []KernelError) {
	for _, alike := range lo.PartitionBy(lo.Map(subjects, halfOf(1)), func(s *subject) string { return s.kernel }) {
		var before, after []float64
		for _, s := range alike {
			p := f.parameters(s)
			for _, o := range s.observations {
				before, after = append(before, math.Abs(o.time(&s.base)/o.seconds-1)), append(after, math.Abs(o.time(p)/o.seconds-1))
			}
		}
		if len(after) > 0 {
			errs = append(errs, KernelError{alike[0].kernel, len(after), human.Round(100*median(before), 5), human.Round(100*median(after), 5)})
		}
	}
	return errs
}
