package requests

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"

	"stepcheck/model"
	"stepcheck/projector"
)

const (
	spanS        = 120    // a long log is played in spans of so many seconds, evenly spread over it
	mostSpans    = 256    // that are kept
	mostRequests = 12_000 // that are drawn, unless one span has more
)

// Windows draw requests with the rates, lengths and hit rate of a log that has no steps. They keep an even choice
// of its spans, in memory that does not grow with it.
type Windows struct {
	spans    map[int][]model.Step
	every    int             // span is kept
	origin   float64         // the first window's start
	clock    map[int]float64 // by engine, for windows that do not say when they start
	kvTokens float64         // that the cache is taken to hold, if the log does not say

	played [][]model.Step // with the gaps between the spans closed
	Sums   model.Traffic  // of those
}

// NewWindows takes the tokens that the KV cache is thought to hold if the log does not say, and else 0.
func NewWindows(kvTokens float64) *Windows {
	return &Windows{spans: map[int][]model.Step{}, every: 1, clock: map[int]float64{}, kvTokens: kvTokens}
}

// Add takes the log's next window.
func (w *Windows) Add(step *model.Step) {
	kept := *step
	kept.Batch, kept.Window, kept.Start = nil, new(*step.Window), model.Some(step.Start.Or(w.clock[step.Engine]))
	kept.Window.Mix = nil
	if kept.Window.Context == 0 && kept.Window.Running > 0 {
		kept.Window.Context = w.kvTokens * step.KVUsage.Value / kept.Window.Running
	}
	if len(w.clock) == 0 {
		w.origin = kept.Start.Value
	}
	kept.Start.Value -= w.origin
	w.clock[step.Engine] += step.Seconds
	span := int(math.Floor(kept.Start.Value/max(spanS, step.Seconds) + 1e-3))
	if span%w.every == 0 {
		w.spans[span] = append(w.spans[span], kept)
	}
	for len(w.spans) > mostSpans {
		w.thin()
	}
}

func (w *Windows) thin() {
	w.every *= 2
	maps.DeleteFunc(w.spans, func(span int, _ []model.Step) bool { return span%w.every != 0 })
}

// choose thins the spans until their requests are few enough, and closes the gaps between them, but for pauses.
// Of a window that is longer than a span, only so much is played.
func (w *Windows) choose() {
	for {
		w.played, w.Sums = nil, model.Traffic{}
		var end, shift, output float64
		for _, span := range slices.Sorted(maps.Keys(w.spans)) {
			steps := slices.Clone(w.spans[span])
			start := lo.Min(lo.Map(steps, func(s model.Step, _ int) float64 { return s.Start.Value }))
			if w.every > 1 || steps[0].Seconds > spanS || start+shift-end > model.LongestPause {
				shift = end - start
			}
			for i := range steps {
				step := &steps[i]
				step.Start.Value += shift
				w.Sums.Add(step)
				end, output = max(end, step.Start.Value+min(step.Seconds, spanS)), output+step.Window.OutputTokens*min(1, spanS/step.Seconds)
			}
			w.played = append(w.played, steps)
		}
		if len(w.spans) == 1 || !(output/w.Sums.OutputLength() > mostRequests) {
			return
		}
		w.thin()
	}
}

// ErrNoLengths is the error of windows from which no requests can be drawn.
var ErrNoLengths = errors.New("the log does not show the requests' lengths; that takes some prompts, and either the lines of the requests or the KV cache's " +
	"size, from the server's start-up lines or --num-gpu-blocks-override")

// Traffic ends the log, and returns requests of at most so many tokens, and what it shows of the scheduler.
func (w *Windows) Traffic(longest int) (*Traffic, error) {
	w.choose()
	t := &Traffic{ArrivalFrom: Recorded, Timed: true}
	if w.Sums.OutputLength() >= 1 && w.Sums.PromptLength() >= 1 {
		t.Requests = w.Draw(0, longest)
	}
	if len(t.Requests) == 0 {
		return t, ErrNoLengths
	}
	t.Scheduler.Drafts = Drafts{max(int(cmp.Or(w.Sums.Drafts, w.Sums.Decodes())), 1), int(w.Sums.DraftTokens), int(w.Sums.AcceptedTokens)}
	for _, span := range w.played {
		t.Engines = max(t.Engines, len(lo.UniqBy(span, func(s model.Step) int { return s.Engine })))
		for _, step := range span {
			t.Scheduler.addRunning(int(step.Window.Running), step.Queue.Value > 0)
		}
	}
	return t, nil
}

// Rebuild returns the traffic of a log of either kind.
func Rebuild(ctx context.Context, log projector.Source, run model.Run) (*Traffic, error) {
	if run.Detail != model.DetailWindows {
		return Read(ctx, log, run.Spec.Scheduling != "sync", nil)
	}
	w := NewWindows(0)
	err := projector.Each(ctx, log, w.Add)
	if err != nil {
		return nil, err
	}
	return w.Traffic(cmp.Or(run.Spec.MaxModelLen, math.MaxInt32))
}

// spread returns the standard deviation of the logarithms of the prompts' lengths, for a log that has only their mean.
// The KV usage shows it: the mean context of n running requests varies by that of one, over the root of n.
func (w *Windows) spread() float64 {
	const usual, leastWindows = 0.6, 10
	var squares, freedom float64 // as shares of the mean context, which need no size of the cache
	for _, span := range w.played {
		var contexts, running []float64
		for _, step := range span {
			if step.Window.Context > 0 {
				contexts, running = append(contexts, step.Window.Context), append(running, step.Window.Running)
			}
		}
		if len(contexts) > 1 {
			mean, variance := stat.PopMeanVariance(contexts, running)
			squares += variance / (mean * mean) * floats.Sum(running)
			freedom += float64(len(contexts) - 1)
		}
	}
	if freedom < leastWindows {
		return usual
	}
	computed := w.Sums.PromptLength() * w.Sums.PromptTokens / (w.Sums.PromptTokens + w.Sums.CachedTokens.Value)
	output := w.Sums.OutputLength()
	context := computed + output/2
	ofPrompts := max(squares/freedom*context*context-output*output/12, 0) // the rest is how far their outputs have come
	return min(math.Sqrt(math.Log1p(ofPrompts/(computed*computed))), 2*usual)
}

// burstiness returns the shape of the gamma distribution of the gaps between arrivals, which is 1 for Poisson's. The
// prompt tokens of a window vary by its requests, times the squared variation of their gaps and that of their lengths.
func (w *Windows) burstiness() float64 {
	const leastRequests, least, most = 100, 0.1, 8
	var squares, sum float64
	for _, span := range w.played {
		before := map[int]*model.Step{}
		for i := range span {
			step, last := &span[i], before[span[i].Engine]
			if last != nil && step.Seconds < spanS/2 {
				a, b := admitted(last, &w.Sums), admitted(step, &w.Sums)
				squares, sum = squares+(a-b)*(a-b), sum+a+b
			}
			before[step.Engine] = step
		}
	}
	if sum < leastRequests {
		return 1
	}
	return 1 / lo.Clamp(squares/sum-math.Expm1(math.Pow(w.spread(), 2)), 1.0/most, 1/least)
}

// admitted returns how many of the traffic's mean requests have as many prompt tokens as a window.
func admitted(step *model.Step, t *model.Traffic) float64 {
	return (step.Window.PromptTokens + step.Window.CachedTokens.Value) / t.PromptLength()
}

// scatter returns n times within a stretch, whose gaps are drawn from a distribution.
func scatter(n int, start, seconds float64, gap distuv.Gamma, rng *rand.Rand) []float64 {
	if n <= 0 {
		return nil
	}
	times, turn := floats.CumSum(make([]float64, n), lo.Times(n, func(int) float64 { return gap.Rand() + 1e-9 })), rng.Float64()
	return lo.Map(times, func(t float64, _ int) float64 { return start + seconds*math.Mod(t/times[n-1]+turn, 1) })
}

// Draw returns requests that bring each window's prompt tokens, and the change in its queue, at random times within it.
// None has more than longest tokens. At an unevenness of -1 or 1, their lengths and gaps vary as little or as much as the log allows.
func (w *Windows) Draw(unevenness, longest int) (drawn []Logged) {
	const enough = 50 // requests, for a span to have lengths of its own
	rng, burstiness := rand.New(rand.NewPCG(1, 1)), w.burstiness()*math.Exp2(float64(-unevenness))
	spread := []float64{0.5 * w.spread(), w.spread(), 1.2*w.spread() + 0.1}[unevenness+1]
	outputSpread := []float64{0.1, 0.4, 0.8}[unevenness+1] // nothing shows it
	due, queues := 0.0, map[int]int{}
	var span []model.Step // of several, where it takes them to tell the lengths
	t := new(model.Traffic)
	for at, next := range w.played {
		for i := range next {
			t.Add(&next[i])
		}
		span = append(span, next...)
		tells := t.OutputTokens/t.OutputLength() >= enough && t.PromptLength() >= 1
		if !tells && at < len(w.played)-1 {
			continue
		} else if !tells {
			t = &w.Sums
		}
		wanted := lo.Map(span, func(step model.Step, _ int) float64 {
			arrived := admitted(&step, t) + float64(step.Queue.Value-queues[step.Engine])
			queues[step.Engine] = step.Queue.Value
			return arrived * min(1, spanS/step.Seconds)
		})
		n := max(int(due+floats.Sum(wanted)+0.5), 0)
		prompts, outputs := lengths(rng, n, &t.Prompts, t.PromptLength(), spread), lengths(rng, n, &t.Outputs, t.OutputLength(), outputSpread)
		var times []float64
		for i, step := range span { // it takes prompts until it has its tokens
			count := 0
			for due += wanted[i]; len(times)+count < n && (due > float64(prompts[len(times)+count])/t.PromptLength()/2 || i == len(span)-1); count++ {
				due -= float64(prompts[len(times)+count]) / t.PromptLength()
			}
			times = append(times, scatter(count, step.Start.Value, min(step.Seconds, spanS), distuv.Gamma{Alpha: burstiness, Beta: 1, Src: rng}, rng)...)
		}
		hitRate := t.CachedTokens.Value / (t.PromptTokens + t.CachedTokens.Value)
		for i, at := range times {
			r := Logged{At: at, Start: at, End: at, Output: min(outputs[i], longest/2)}
			r.Prompt = min(prompts[i], longest-r.Output)
			r.Cached = min(int(hitRate*float64(r.Prompt)/blockTokens+rng.Float64()), (r.Prompt-1)/blockTokens) * blockTokens
			r.Prefix = model.Sharing{Number: len(drawn) + 2, From: 1, Tokens: r.Cached} // one text, from before the log
			drawn = append(drawn, r)
		}
		span, t = nil, new(model.Traffic)
	}
	SortByArrival(drawn)
	return drawn
}

// lengths returns n in a random order, with that mean: the quantiles of a histogram, or else of a log-normal distribution.
func lengths(rng *rand.Rand, n int, h *model.Histogram, mean, spread float64) []int {
	all := lo.Times(n, func(i int) float64 {
		q := (float64(i) + 0.5) / float64(n)
		if len(h.Buckets) == 0 {
			return math.Exp(spread * distuv.UnitNormal.Quantile(q))
		}
		low, high := h.Quantile(q)
		return low + (min(high, 2.5*max(low, 1))-low)*rng.Float64()
	})
	floats.Scale(mean*float64(n)/floats.Sum(all), all)
	rng.Shuffle(n, func(i, j int) { all[i], all[j] = all[j], all[i] })
	return lo.Map(all, func(length float64, _ int) int { return max(int(length+rng.Float64()), 1) })
}
