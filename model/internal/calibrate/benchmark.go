package calibrate

import (
	"cmp"
	"math"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"stepcheck/model/internal/cost"
)

// The figures of a benchmark, each a time.
const (
	tpot = iota
	ttft
	tokenTime // the inverse of the throughput

	numFigures
)

// Figures are what a serving benchmark reports. Zero is unknown.
type Figures struct {
	TPOT, TTFT float64 // in seconds
	Throughput float64 // output tokens a second
}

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
	Label    any    // the caller's
	Load     string // equal for benchmarks that differ only in their deployment
	Open     bool   // its requests come at their own rate, so slower steps make larger batches
	// Play simulates the benchmark under some parameters.
	Play func(*cost.Parameters) (Figures, error)

	run                   *Run
	profiles              [numFigures]profile
	prompts, promptTokens float64
	unfinished            float64 // prefills in the step before
	waits                 float64 // how many times a request spends the front end's busy time, its own included
	size                  cost.Size
	initial               Figures
}

// A profile is steps drawn in proportion to the time that they add to a figure.
type profile struct {
	steps       []step
	stride, sum float64 // a step is drawn each time that the sum passes the stride
	scale, gain float64 // the figure is scale times the steps' relative time to the power of gain
}

// Add adds the next step of the benchmark's first simulation, which began some prompts that came through
// the front end, and left some requests queued. It does not keep w.
func (b *Benchmark) Add(o *cost.Operators, w *cost.Work, seconds float64, prompts, queued int) {
	b.prompts, b.promptTokens = b.prompts+float64(prompts), b.promptTokens+w.PrefillTokens
	b.size = cost.Size{Tokens: max(b.size.Tokens, int(w.Longest)), Requests: max(b.size.Requests, int(w.Requests))}
	b.profiles[tpot].add(o, w, seconds, w.Requests-w.Prefills)
	b.profiles[tokenTime].add(o, w, seconds, 1)
	// A new request also waits for the step or two that were under way, for which the one after its prefill stands.
	b.profiles[ttft].add(o, w, seconds, w.Prefills+float64(queued)+1.5*max(0, b.unfinished-w.Prefills))
	b.unfinished = w.Prefills
}

func (p *profile) add(o *cost.Operators, w *cost.Work, seconds, requests float64) {
	const most = 256
	p.stride = cmp.Or(p.stride, seconds*requests)
	p.sum += seconds * requests
	for ; requests > 0 && p.sum >= p.stride; p.sum -= p.stride {
		p.steps = append(p.steps, newStep(o, w, seconds))
		if len(p.steps) == most {
			p.steps = evenly(p.steps, most/2)
			p.sum += p.stride
			p.stride *= 2
		}
	}
}

// evenly returns at most n of the steps, spread over their sizes and contexts.
func evenly(steps []step, n int) []step {
	slices.SortStableFunc(steps, func(a, b step) int {
		return cmp.Or(kindOf(&a.Work)-kindOf(&b.Work), cmp.Compare(a.Tokens, b.Tokens), cmp.Compare(a.Context, b.Context))
	})
	kept := make([]step, min(n, len(steps)))
	for i := range kept {
		kept[i] = steps[(2*i+1)*len(steps)/(2*len(kept))]
	}
	return kept
}

// AddBenchmark adds a benchmark that has all its steps, and the figures that their simulation gave under some parameters.
func (r *Run) AddBenchmark(b *Benchmark, played Figures, p *cost.Parameters) {
	b.run, b.initial, b.waits = r, played, 1
	for i, most := range [numFigures]int{tpot: 12, ttft: 6, tokenTime: 12} {
		b.profiles[i].steps, b.profiles[i].gain = evenly(b.profiles[i].steps, most), 1
		for j := range b.profiles[i].steps {
			s := &b.profiles[i].steps[j]
			s.seconds = s.time(p)
			r.include(&s.Work)
		}
	}
	b.rescale(played, p)
	r.size = cost.Size{Tokens: max(r.size.Tokens, b.size.Tokens), Requests: max(r.size.Requests, b.size.Requests)}
	r.Benchmarks = append(r.Benchmarks, b)
}

// rescale makes the profiles give the played figures under the parameters.
func (b *Benchmark) rescale(played Figures, p *cost.Parameters) {
	for i, seconds := range played.times() {
		b.profiles[i].scale = max(seconds-b.frontEnd(i, p), seconds/10) / b.profiles[i].relativeTime(p)
	}
}

// replay plays the benchmark anew, since other step times make other batches. With probes it
// also measures what its queues make of slower steps, and of a slower front end.
func (b *Benchmark) replay(p *cost.Parameters, probe bool) error {
	const slower, busier = 1.1, 1.5
	played, err := b.Play(p)
	if err == nil && probe && b.has(ttft) && b.prompts > 0 {
		var then Figures
		moved := *p
		moved[cost.FrontEndRequestTime], moved[cost.FrontEndTokenTime] = busier*p[cost.FrontEndRequestTime], busier*p[cost.FrontEndTokenTime]
		then, err = b.Play(&moved)
		busy, _ := p.FrontEnd(b.promptTokens / b.prompts)
		b.waits = max(1, min((then.TTFT-played.TTFT)/(busier-1), 0.9*played.TTFT)/busy)
	}
	if err == nil && probe && b.Open {
		var then Figures
		moved := *p
		moved[cost.Level] *= slower
		then, err = b.Play(&moved)
		for i, seconds := range then.times() {
			gain := math.Log(max(1, (seconds-b.frontEnd(i, p))/(played.times()[i]-b.frontEnd(i, p)))) / math.Log(slower)
			if !math.IsNaN(gain) {
				b.profiles[i].gain = min(max(gain, 0.1), 4)
			}
		}
	}
	b.rescale(played, p)
	return err
}

// time is what a simulation would give for a figure, nearly.
func (b *Benchmark) time(figure int, p *cost.Parameters) float64 {
	return b.profiles[figure].scale*b.profiles[figure].relativeTime(p) + b.frontEnd(figure, p)
}

func (p *profile) relativeTime(parameters *cost.Parameters) float64 {
	sum := 0.0
	for i := range p.steps {
		sum += p.steps[i].time(parameters) / p.steps[i].seconds
	}
	return math.Pow(sum/float64(len(p.steps)), p.gain)
}

func (b *Benchmark) frontEnd(figure int, p *cost.Parameters) float64 {
	if figure != ttft || b.prompts == 0 {
		return 0
	}
	busy, delay := p.FrontEnd(b.promptTokens / b.prompts)
	return b.waits*busy + delay
}

// has reports whether a figure was both measured and simulated.
func (b *Benchmark) has(figure int) bool {
	return b.Measured.times()[figure] > 0 && b.initial.times()[figure] > 0 && len(b.profiles[figure].steps) > 0
}

// observations weighs TTFT less than TPOT, since it repeats less well. Throughput follows from the two,
// or from the rate that was offered, so it counts only in TPOT's place.
func (b *Benchmark) observations(weight float64) (all []observation) {
	shares := [numFigures]float64{tpot: 1, ttft: 0.5}
	if !b.has(tpot) {
		shares[tokenTime] = 1
	}
	for i, seconds := range b.Measured.times() {
		if b.has(i) && shares[i] > 0 {
			all = append(all, observation{weight * shares[i], seconds, func(p *cost.Parameters) float64 { return b.time(i, p) }})
		}
	}
	return all
}

// each calls do for every benchmark, on all the cores.
func each(benchmarks []*Benchmark, do func(i int, b *Benchmark) error) error {
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, b := range benchmarks {
		group.Go(func() error { return do(i, b) })
	}
	return group.Wait()
}
