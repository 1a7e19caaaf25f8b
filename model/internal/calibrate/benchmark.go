package calibrate

import (
	"cmp"
	"slices"

	"stepcheck/model/internal/cost"
)

// The figures of a benchmark, each a time.
const (
	tpot = iota
	ttft
	tokenTime // the inverse of the throughput

	numFigures
)

// Figures has the fields of model.Figures, which converts to it.
type Figures struct{ TPOT, TTFT, Throughput float64 }

func (f Figures) times() [numFigures]float64 {
	times := [numFigures]float64{tpot: f.TPOT, ttft: f.TTFT}
	if f.Throughput > 0 {
		times[tokenTime] = 1 / f.Throughput
	}
	return times
}

// A Benchmark is a measured run that left no steps. A simulation of it is too slow to repeat for every
// trial of a fit, so a few of its steps stand for each figure, and a new simulation now and then sets their scale.
type Benchmark struct {
	Measured Figures
	Load     string // equal for benchmarks that differ only in their deployment
	// Play simulates the benchmark under some parameters.
	Play func(*cost.Parameters) (Figures, error)

	run                   *Run
	profiles              [numFigures]profile
	prompts, promptTokens float64
	unfinished            float64 // prefills in the step before
	initial, heldOut      [numFigures]float64
}

// A profile is steps drawn in proportion to the time that they add to a figure.
type profile struct {
	samples     []step
	stride, sum float64 // a step is drawn each time that the sum passes the stride
	scale       float64
}

// Add adds the next step of the benchmark's first simulation, which left some requests queued. It does not keep w.
func (b *Benchmark) Add(w *cost.Work, seconds float64, queued int) {
	b.promptTokens += w.PrefillTokens
	b.profiles[tpot].add(w, seconds, w.Requests-w.Prefills)
	b.profiles[tokenTime].add(w, seconds, 1)
	// A new request also waits for the step or two that were under way, for which the one after its prefill stands.
	b.profiles[ttft].add(w, seconds, w.Prefills+float64(queued)+1.5*max(0, b.unfinished-w.Prefills))
	b.unfinished = w.Prefills
}

// AddPrompts counts the prompts that a step began, which came through the front end.
func (b *Benchmark) AddPrompts(n int) { b.prompts += float64(n) }

func (p *profile) add(w *cost.Work, seconds, requests float64) {
	const most = 512
	p.stride = cmp.Or(p.stride, seconds*requests)
	p.sum += seconds * requests
	for ; requests > 0 && p.sum >= p.stride; p.sum -= p.stride {
		s := step{Work: *w, seconds: seconds}
		s.Attention = slices.Clone(s.Attention)
		p.samples = append(p.samples, s)
		if len(p.samples) == most {
			p.samples = evenly(p.samples, most/2)
			p.sum += p.stride
			p.stride *= 2
		}
	}
}

// evenly returns at most n of the samples, spread over their sizes and contexts.
func evenly(samples []step, n int) []step {
	slices.SortStableFunc(samples, func(a, b step) int {
		return cmp.Or(kindOf(&a.Work)-kindOf(&b.Work), cmp.Compare(a.Tokens, b.Tokens), cmp.Compare(a.Context, b.Context))
	})
	kept := make([]step, min(n, len(samples)))
	for i := range kept {
		kept[i] = samples[(2*i+1)*len(samples)/(2*len(kept))]
	}
	return kept
}

// AddBenchmark adds a benchmark that has all its steps, and the figures that their simulation gave under some parameters.
func (r *Run) AddBenchmark(b *Benchmark, played Figures, p *cost.Parameters) {
	b.run, b.initial = r, played.times()
	for i := range b.profiles {
		b.profiles[i].samples = evenly(b.profiles[i].samples, 12)
		for j := range b.profiles[i].samples {
			s := &b.profiles[i].samples[j]
			s.seconds = r.time(&s.Work, p)
			r.Extent.include(&s.Work)
		}
	}
	b.rescale(played, p)
	r.Benchmarks = append(r.Benchmarks, b)
}

// rescale makes the profiles give the played figures under the parameters.
func (b *Benchmark) rescale(played Figures, p *cost.Parameters) {
	for i, seconds := range played.times() {
		if seconds > 0 {
			b.profiles[i].scale = max(seconds-b.frontEnd(i, p), seconds/10) / b.relativeTime(i, p)
		}
	}
}

func (b *Benchmark) replay(p *cost.Parameters) error {
	played, err := b.Play(p)
	b.rescale(played, p)
	return err
}

// time is what a simulation would give for a figure, nearly.
func (b *Benchmark) time(figure int, p *cost.Parameters) float64 {
	return b.profiles[figure].scale*b.relativeTime(figure, p) + b.frontEnd(figure, p)
}

func (b *Benchmark) relativeTime(figure int, p *cost.Parameters) float64 {
	samples, sum := b.profiles[figure].samples, 0.0
	for i := range samples {
		sum += b.run.time(&samples[i].Work, p) / samples[i].seconds
	}
	return sum / float64(len(samples))
}

func (b *Benchmark) frontEnd(figure int, p *cost.Parameters) float64 {
	if figure != ttft || b.prompts == 0 {
		return 0
	}
	return p.FrontEnd(b.promptTokens / b.prompts)
}

// has reports whether a figure was both measured and simulated.
func (b *Benchmark) has(figure int) bool {
	return b.Measured.times()[figure] > 0 && b.initial[figure] > 0 && len(b.profiles[figure].samples) > 0
}

// observations weighs TTFT less than TPOT, since it repeats less well. Throughput follows from the two,
// or from the rate that was offered, so it counts only in TPOT's place.
func (b *Benchmark) observations(weight float64) []observation {
	shares := [numFigures]float64{tpot: 1, ttft: 0.25}
	if !b.has(tpot) {
		shares[tokenTime] = 1
	}
	var all []observation
	for i, seconds := range b.Measured.times() {
		if b.has(i) && shares[i] > 0 {
			all = append(all, observation{weight * shares[i], seconds, func(p *cost.Parameters) float64 { return b.time(i, p) }})
		}
	}
	return all
}
