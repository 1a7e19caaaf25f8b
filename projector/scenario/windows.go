package scenario

// A log of windows as a source: it gives the model's level, and requests are drawn with its rates, lengths and hit rate.

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/projector/load"
	"stepcheck/projector/load/requests"
)

const (
	spanS        = 120    // a long log is played in spans of so many seconds, evenly spread over it
	mostSpans    = 256    // that are kept
	outputSpread = 0.3    // see spread; nothing shows that of outputs
	mostRequests = 12_000 // that are drawn, unless one span has more
)

// windows keeps an even choice of a log's spans, in memory that does not grow with it.
type windows struct {
	spans    map[int][]model.Step
	every    int             // span is kept
	origin   float64         // the first window's start
	clock    map[int]float64 // by engine, for windows that do not say when they start
	kvTokens float64         // that the cache is taken to hold, if the log does not say

	played [][]model.Step // with the gaps between the spans closed
	sums   model.Traffic  // of those
}

func (w *windows) add(step *model.Step) {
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

func (w *windows) thin() {
	w.every *= 2
	maps.DeleteFunc(w.spans, func(span int, _ []model.Step) bool { return span%w.every != 0 })
}

// choose thins the spans until their requests are few enough, and closes the gaps between them, but for pauses.
// Of a window that is longer than a span, only so much is played.
func (w *windows) choose() {
	for {
		w.played, w.sums = nil, model.Traffic{}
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
				w.sums.Add(step)
				end, output = max(end, step.Start.Value+min(step.Seconds, spanS)), output+step.Window.OutputTokens*min(1, spanS/step.Seconds)
			}
			w.played = append(w.played, steps)
		}
		if len(w.spans) == 1 || !(output/w.sums.OutputLength() > mostRequests) {
			w.repeat(end, output/w.sums.OutputLength())
			return
		}
		w.thin()
	}
}

// repeat plays a short log again and again, so that chance has less of a say. A queue at its end would grow with each lap.
func (w *windows) repeat(seconds, requests float64) {
	const leastRequests, mostLaps = 2000, 10
	lap := w.played
	for n := 1.0; n < mostLaps && n*requests < leastRequests && lo.LastOrEmpty(lo.LastOrEmpty(lap)).Queue.Value <= 1; n++ {
		for _, span := range lap {
			w.played = append(w.played, lo.Map(span, func(step model.Step, _ int) model.Step {
				step.Start.Value += n * seconds
				return step
			}))
		}
	}
}

// engines returns the most that have windows in one span.
func (w *windows) engines() int {
	return lo.Max(lo.MapToSlice(w.spans, func(_ int, steps []model.Step) int {
		return len(lo.UniqBy(steps, func(s model.Step) int { return s.Engine }))
	}))
}

// spread returns the standard deviation of the logarithms of the prompts' lengths, for a log that has only their mean.
// The KV usage shows it: the mean context of n running requests varies by that of one, over the root of n.
func (w *windows) spread() float64 {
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
	computed := w.sums.PromptLength() * w.sums.PromptTokens / (w.sums.PromptTokens + w.sums.CachedTokens.Value)
	output := w.sums.OutputLength()
	context := computed + output/2
	ofPrompts := max(squares/freedom*context*context-output*output/12, 0) // the rest is how far their outputs have come
	return min(math.Sqrt(math.Log1p(ofPrompts/(computed*computed))), 2*usual)
}

// burstiness returns the shape of the gamma distribution of the gaps between arrivals, which is 1 for Poisson's. The
// prompt tokens of a window vary by its requests, times the squared variation of their gaps and that of their lengths.
func (w *windows) burstiness() float64 {
	const leastRequests, least, most = 100, 0.1, 8
	var squares, sum float64
	for _, span := range w.played {
		before := map[int]*model.Step{}
		for i := range span {
			step, last := &span[i], before[span[i].Engine]
			if last != nil && step.Seconds < spanS/2 {
				a, b := admitted(last, &w.sums), admitted(step, &w.sums)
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

// draw returns requests that bring each window's prompt tokens, and the change in its queue, at random times within it.
// None has more than longest tokens.
func (w *windows) draw(spread, burstiness float64, longest int) (drawn []requests.Logged) {
	const enough = 50 // requests, for a span to have lengths of its own
	rng := rand.New(rand.NewPCG(1, 1))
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
			t = &w.sums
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
			r := requests.Logged{At: at, Start: at, End: at, Output: min(outputs[i], longest/2)}
			r.Prompt = min(prompts[i], longest-r.Output)
			r.Cached = min(int(hitRate*float64(r.Prompt)/defaultBlockSize+rng.Float64()), (r.Prompt-1)/defaultBlockSize) * defaultBlockSize
			r.Prefix = model.Sharing{Number: len(drawn) + 2, From: 1, Tokens: r.Cached} // one text, from before the log
			drawn = append(drawn, r)
		}
		span, t = nil, new(model.Traffic)
	}
	slices.SortStableFunc(drawn, func(a, b requests.Logged) int { return cmp.Compare(a.At, b.At) })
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

// measured returns the figures that the windows show.
func (w *windows) measured() *Answer {
	t := &w.sums
	known := lo.OmitBy(figures{
		"mean_ttft_ms": 1e3 * t.TTFT.Mean(), "mean_tpot_ms": 1e3 * t.TPOT.Mean(), "mean_itl_ms": 1e3 * t.MeanITL(), "mean_e2el_ms": 1e3 * t.MeanE2EL(),
		"output_throughput": t.OutputTokens / t.Duration(), "windows": float64(t.Windows),
	}, func(_ string, value float64) bool { return math.IsNaN(value) })
	summary, _ := json.Marshal(known)
	return &Answer{Label: "measured", Grade: supported(), summary: summary, figures: known}
}

// readWindows takes the level of the model from the log, unless a flag chooses the model.
func (s *Source) readWindows(ctx context.Context) error {
	p, err := s.flags.Open(s.Spec, ignore)
	if err != nil {
		return err
	}
	s.windows = &windows{spans: map[int][]model.Step{}, every: 1, clock: map[int]float64{}}
	if s.deployment != nil && s.log.Run().Spec.KVTokens+s.log.Run().Spec.NumGPUBlocks == 0 {
		s.windows.kvTokens = float64(s.deployment.KVTokens(s.deployment.KVCache(s.Spec.BlockSize)))
	}
	level, err := projector.Level(ctx, observed{s.log, s.windows.add}, p.Projector)
	err = errors.Join(err, p.Close())
	if err != nil {
		return err
	}
	s.windows.choose()
	s.tabulated = p.Cost == nil // whose error is small beside that of windows
	miss := math.Abs(level.Efficiency - 1)
	if s.flags.Chosen() {
		s.levelTo(level.Efficiency)
	} else {
		s.level, s.Projector = 1/level.Efficiency, "built-in, at the level of this log"
	}
	if miss > 2*largeMiss || s.flags.Chosen() && miss > largeMiss {
		s.doubt("the model's steps take %s times as long as the log's, and windows cannot tell which part is off", human.Number(level.Efficiency))
	}
	if level.High > level.Low {
		s.offBy = math.Hypot(s.offBy, (level.High-level.Low)/2/level.Efficiency)
	}
	s.offBy = max(s.offBy, windowsError)
	return nil
}

// InFlags returns a job of drawn requests, which no file has, with flags of about their lengths and hit rate in their place.
func (s *Source) InFlags(job Job) Job {
	if s.windows == nil || s.Traffic == nil {
		return job
	}
	like := func(least int, of func(requests.Logged, int) float64) load.Length {
		mean, deviation := stat.PopMeanStdDev(lo.Map(s.Traffic.Requests, of), nil)
		reach := max(min(math.Sqrt(3)*deviation, mean-float64(least)), 0)
		length, _ := load.ParseLength(fmt.Sprintf("%.0f-%.0f", mean-reach, mean+reach))
		return length
	}
	w := &job.Workload
	w.Trace, w.Rows, w.Primers = "", nil, nil
	w.PrefixTokens = lo.MeanBy(s.Traffic.Requests, func(r requests.Logged) int { return r.Cached })
	w.PromptTokens = like(w.PrefixTokens+1, func(r requests.Logged, _ int) float64 { return float64(r.Prompt) })
	w.OutputTokens = cmp.Or(w.OutputTokens, like(1, func(r requests.Logged, _ int) float64 { return float64(r.Output) }))
	if w.Arrival == "trace" {
		w.Arrival, w.Speed = "", 0
	}
	return job
}

// drawRequests gives the source traffic like that of its windows.
func (s *Source) drawRequests() {
	w := s.windows
	s.Measured, s.Traffic = w.measured(), &requests.Traffic{ArrivalFrom: requests.Recorded, Timed: true}
	if w.sums.OutputLength() >= 1 && w.sums.PromptLength() >= 1 {
		s.Traffic.Requests = w.draw(w.spread(), w.burstiness(), s.maxLength())
	}
	if len(s.Traffic.Requests) == 0 {
		s.withhold("the log does not show the requests' lengths; that takes some prompts, and either the lines of the requests or the KV cache's " +
			"size, from the server's start-up lines or --num-gpu-blocks-override")
		return
	}
	s.notef("The log has windows, so %s are drawn with its rates and its hit rate, and with %s tokens in and %s out on average.",
		human.Plural(len(s.Traffic.Requests), "request"), human.Number(w.sums.PromptLength()), human.Number(w.sums.OutputLength()))
	if !w.sums.CountsRequests() {
		s.doubt("the log counts no requests, so their mean lengths come from the KV usage; /metrics has them ('stepload subscribe')")
	} else if len(w.sums.Prompts.Buckets) == 0 {
		s.doubt("the log does not show how the requests' lengths vary")
	}
	if !w.sums.CountsRequests() && w.kvTokens > 0 && s.Spec.NumGPUBlocks == 0 {
		s.doubt("the log does not give the KV cache's size, on which those lengths depend; include the server's start-up lines")
	}
	if w.sums.AcceptedTokens > 0 {
		s.Traffic.Scheduler.Drafts.Count, s.Traffic.Scheduler.Drafts.Proposed, s.Traffic.Scheduler.Drafts.Accepted =
			max(int(cmp.Or(w.sums.Drafts, w.sums.Decodes())), 1), int(w.sums.DraftTokens), int(w.sums.AcceptedTokens)
	}
	most := lo.Max(lo.Map(lo.Flatten(w.played), func(step model.Step, _ int) int { return int(step.Window.Running) }))
	waited := lo.Filter(lo.Flatten(w.played), func(step model.Step, _ int) bool { return step.Queue.Value > 0 })
	atMost := lo.CountBy(waited, func(step model.Step) bool { return int(step.Window.Running) == most })
	if s.Spec.MaxRequests == 0 && (atMost >= 3 && 2*atMost > len(waited) || most > s.Spec.WithDefaults().MaxRequests) {
		s.Spec.MaxRequests = most
		s.notef("The sequence limit is taken to be %d, the most that ran; --max-num-seqs states it.", most)
	}
}
