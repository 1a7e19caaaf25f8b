package compare

import (
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/robust"
	"stepcheck/model/sample"
	"stepcheck/model/stats"
)

const (
	blocks   = 10  // of time. Neighbouring steps are near copies, so the interval leaves out whole blocks
	minPeers = 3   // of A's steps that a cell needs, unless B has fewer still
	reach    = 1.1 // the fit is trusted for features up to this factor beyond the largest that A has
	tile     = 64  // the rows that a matrix kernel works on at a time: fewer cost as much

	// A step that takes longer than this many times its own run's fit has stalled, unless over this share of its size do.
	stallFactor, stallShare = 3, 0.02
)

// A size is a row of the report: a phase and a class of size, either of which may be every one.
type size struct {
	phase model.Phase
	class int
}

const everyPhase, everyClass = model.Phase(model.NumPhases), stats.Halves

// A tally sums some steps.
type tally struct {
	steps, seconds, stalls float64
	onA, expected          float64 // what comparable steps took in A, and what the model then expects of B
}

// A table has a tally for each size.
type table [everyPhase + 1][everyClass + 1]tally

func (t *table) at(s size) *tally { return &t[s.phase][s.class] }

// add counts steps in their size, their phase and the whole.
func (t *table) add(s size, more tally) {
	for _, in := range [...]*tally{t.at(s), &t[s.phase][everyClass], &t[everyPhase][everyClass]} {
		*in = tally{in.steps + more.steps, in.seconds + more.seconds, in.stalls + more.stalls, in.onA + more.onA, in.expected + more.expected}
	}
}

// logRatio is NaN if nothing was compared.
func (t tally) logRatio() float64 { return math.Log(t.seconds / t.onA) }

// A line has a number for each of the features in which a step's time is close to linear on any deployment:
// 1, its tokens, the pairs of a query and a key in its prefills, its decodes' context, and its requests.
type line [5]float64

// A point is a step, reduced to what its time depends on.
type point struct {
	size
	cell     cell
	features line
	tokens   int
	seconds  float64
	expected float64 // the factor by which the model expects it to differ from A's
	apart    bool    // it is never compared

	at     float64 // the share of the run's time before the step
	weight float64 // the steps that it stands for
}

// Steps in one cell are alike. Decode steps must agree in requests, tokens and context. Steps with prefill
// would rarely agree in all that, so they need only agree in phase and tokens, and a fit bridges the rest.
type cell struct {
	size                                       // so that each row of the report has cells of its own
	prefills                               int // 0 or 1
	requests, tokens, context, exactTokens int
}

// wider returns the cell in which the fit also bridges context, phase and the report's size.
func (c cell) wider() cell {
	c.size, c.context = size{}, -1
	return c
}

func (p *point) shape(batch model.Batch, t model.Totals) {
	// A bin ends on a round number, as the sizes do that engines pad a batch to.
	bin := func(n, precision int) int { return sample.SizeClass(max(n-1, 0), precision) }
	tokens, pairs := t.Tokens(), 0.0
	p.tokens, p.cell = tokens, cell{size: p.size, requests: bin(t.Requests(), 3), tokens: bin(tokens, 3), context: bin(t.Context(), 2)}
	if p.phase != model.Decode {
		tokens = (tokens + tile - 1) / tile * tile
		p.cell = cell{size: p.size, prefills: 1, tokens: bin(tokens/tile, 2)}
	}
	for _, r := range batch {
		if !r.Decoding {
			pairs += float64(r.Tokens) * (float64(r.Context) + float64(r.Tokens)/2)
		}
	}
	p.features = line{1, float64(tokens), pairs, float64(t.DecodeContext), float64(t.Requests())}
}

// points returns the run's sampled steps. Those with as many tokens as a budget get cells of their own: kernels differ
// by several percent from one count to the next, which averages out over a cell's counts, but not at a single one.
func (r *Run) points(budgets ...int) []*point {
	return lo.Map(r.sample.All(), func(pick sample.Pick[point], _ int) *point {
		p := &pick.Step
		p.weight, p.at = pick.Weight, p.at/r.sums[everyPhase][everyClass].seconds
		if p.cell.prefills > 0 && slices.Contains(budgets, p.tokens) {
			p.cell.exactTokens = p.tokens
		}
		return p
	})
}

// cutStalls takes the excess off each stalled step, and returns its sums. Stalls are rare: where many
// steps of a size are slow, that is the speed of that size.
func (r *Run) cutStalls(points []*point) *table {
	f := newFit(points)
	slow := lo.Filter(points, func(p *point, _ int) bool { return p.seconds > stallFactor*f.time(p) })
	var t table
	for _, p := range slow {
		t.add(p.size, tally{steps: p.weight})
	}
	for _, p := range slow {
		if t.at(p.size).steps <= max(1, stallShare*r.sums.at(p.size).steps) {
			t.add(p.size, tally{stalls: p.weight * (p.seconds - f.time(p))})
			p.seconds = f.time(p)
		}
	}
	return &t
}

// A fit has one line for decode steps and one for steps with prefill. No coefficient is negative.
type fit [2]line

func (f *fit) time(p *point) float64 { return floats.Dot(f[p.cell.prefills][:], p.features[:]) }

// newFit fits the relative errors. The solver's values are in units of a step's mean time for a feature at its mean.
func newFit(all []*point) *fit {
	const rounds, ordinaryError = 6, 0.05 // larger errors count less and less, so that stalls do not bend the fit
	var f fit
	for prefills := range f {
		l, points := f[prefills][:], lo.Filter(all, func(p *point, _ int) bool { return p.cell.prefills == prefills })
		problem := robust.Linear{
			Residuals: slices.Repeat([]float64{-1}, len(points)), Weights: lo.Map(points, func(p *point, _ int) float64 { return p.weight }), Knee: ordinaryError,
			At: make([]float64, len(l)), Least: make([]float64, len(l)), Most: slices.Repeat([]float64{math.Inf(1)}, len(l)),
		}
		seconds := lo.SumBy(points, func(p *point) float64 { return p.seconds })
		for j := range l {
			l[j] = seconds / max(lo.SumBy(points, func(p *point) float64 { return p.features[j] }), 1)
			problem.Slopes = append(problem.Slopes, lo.Map(points, func(p *point, _ int) float64 { return l[j] * p.features[j] / p.seconds }))
		}
		floats.Mul(l, problem.Solve(rounds))
		l[0] = max(l[0], 1e-9) // so that every step gets a positive time
	}
	return &f
}

// match tallies the steps of b that have peers in a. Such a step's time in A is what a's fit says of it,
// corrected by how far its peers are from that fit.
func match(a, b []*point) *table {
	f, cells := newFit(a), map[cell]tally{}
	var limits fit // the largest features that the fit is trusted for
	for _, p := range a {
		for _, in := range [...]cell{p.cell, p.cell.wider()} {
			c := cells[in]
			cells[in] = tally{steps: c.steps + 1, seconds: c.seconds + p.weight*p.seconds, onA: c.onA + p.weight*f.time(p)}
		}
		for j, x := range p.features {
			limits[p.cell.prefills][j] = max(limits[p.cell.prefills][j], reach*x)
		}
	}
	wanted := lo.CountValuesBy(b, func(p *point) cell { return p.cell })
	var t table
	for _, p := range b {
		least, peers, bridged := float64(min(minPeers, wanted[p.cell])), cells[p.cell], p.cell.prefills > 0
		if peers.steps < least {
			peers, bridged = cells[p.cell.wider()], true
		}
		trusted := !bridged || floats.EqualFunc(p.features[:], limits[p.cell.prefills][:], func(x, limit float64) bool { return x <= limit })
		if peers.steps >= least && trusted && !p.apart {
			onA := p.weight * f.time(p) * peers.seconds / peers.onA
			t.add(p.size, tally{steps: p.weight, seconds: p.weight * p.seconds, onA: onA, expected: onA * p.expected})
		}
	}
	return &t
}

// margins returns what gives half the 95% interval of a size's log ratio. That is NaN where the whole
// evidence lies in one block, and so tells nothing of its own spread.
func margins(a, b []*point) func(size) float64 {
	var without [2][]*table
	for block := range blocks {
		outside := func(p *point, _ int) bool { return int(blocks*p.at) != block }
		without[0] = append(without[0], match(lo.Filter(a, outside), b))
		without[1] = append(without[1], match(a, lo.Filter(b, outside)))
	}
	return func(s size) float64 {
		logRatio := func(t *table, _ int) float64 { return t.at(s).logRatio() }
		return math.Hypot(robust.Jackknife(lo.Map(without[0], logRatio)), robust.Jackknife(lo.Map(without[1], logRatio)))
	}
}

// compareSteps fills in the change of speed, overall and by phase and size.
func (c *Comparison) compareSteps(a, b *Run) {
	x, y := a.points(a.budget(), b.budget()), b.points(a.budget(), b.budget())
	stallsA, stallsB := a.cutStalls(x), b.cutStalls(y)
	compared, margin := match(x, y), margins(x, y)
	change := func(s size) Change {
		inA, inB, like := a.sums.at(s), b.sums.at(s), compared.at(s)
		c := slowdown(like.logRatio(), margin(s), int(inA.steps), int(inB.steps))
		c.Compared, c.ComparedS = int(math.Round(like.steps)), like.seconds
		c.ComparedShare = float64(c.Compared) / max(1, inB.steps)
		c.SpeedS, c.StallsS = like.seconds-like.onA, stallsB.at(s).stalls-stallsA.at(s).stalls
		c.WorkloadS = inB.seconds - inA.seconds - c.SpeedS - c.StallsS
		return c
	}
	whole := size{everyPhase, everyClass}
	c.Change = change(whole)
	for phase := range everyPhase {
		p := Phase{Change: change(size{phase, everyClass})}
		rows := []row{{phase: phase.String(), Change: p.Change}}
		for class := range everyClass {
			low, high := sample.SizeBounds(class, 1)
			s := Size{stats.SizeUnit(phase), low, high, change(size{phase, class})}
			if s.StepsA+s.StepsB > 0 {
				p.Sizes, rows = append(p.Sizes, s), append(rows, row{phase.String(), strings.ReplaceAll(stats.Range{Low: low, High: high}.Of(s.Unit), ",", ""), s.Change})
			}
		}
		if len(p.Sizes) > 0 {
			c.Phases[phase.String()], c.rows = p, append(c.rows, rows...)
		}
	}
	if a.cost != nil && b.cost != nil && a.described() != b.described() {
		like := compared.at(whole)
		if c.Compared == 0 {
			like = &tally{expected: b.sums.at(whole).seconds, onA: lo.SumBy(y, func(p *point) float64 { return p.weight * p.seconds / p.expected })}
		}
		c.ExpectedPct = percent(math.Log(like.expected / like.onA))
	}
	left := (c.B.ActualS - stallsB.at(whole).stalls - c.ComparedS) / c.B.ActualS
	c.Notes.AddIf(c.Compared < c.StepsB && left > 1-mostCompared,
		"Not comparable: %s of B, about %.0f%% of its time, of kinds that A lacks. Any change in their speed is counted as workload.", human.Plural(c.StepsB-c.Compared, "step"), 100*left)
}

// windowSpeed compares the levels of two logs of windows. Its interval is widened for what the yardstick
// may get wrong of the difference in their loads.
func windowSpeed(a, b *Run) Change {
	x, y := a.summary, b.summary
	if x.EfficiencyWithin == nil || y.EfficiencyWithin == nil {
		return Change{}
	}
	away := func(a, b float64) float64 { return math.Abs(math.Log(b / a)) }
	margin := math.Hypot(away(x.Efficiency, x.EfficiencyWithin[1]), away(y.Efficiency, y.EfficiencyWithin[1]))
	u, v := x.Serving, y.Serving
	mix := away((u.PrefillTokensPerS+1)/u.DecodeTokensPerS, (v.PrefillTokensPerS+1)/v.DecodeTokensPerS)
	if a.cost != nil {
		const ofTime, ofMix = 0.25, 0.1 // the model's error: on a change in ITL, and on one in the share of prefill
		margin += max(ofTime*away(x.Efficiency*u.TokenGapMS.Value.Mean, y.Efficiency*v.TokenGapMS.Value.Mean), ofMix*mix)
	} else { // slower steps alone change either the requests that run or the tokens a second, as the load is open or closed
		const gain = 4 // on a busy server, more work lengthens steps, which adds requests to them
		margin += min(away(u.BatchSize.Mean, v.BatchSize.Mean), gain*away(u.DecodeTokensPerS, v.DecodeTokensPerS)) + gain*mix
	}
	return slowdown(math.Log(x.Efficiency/y.Efficiency), margin, x.Windows, y.Windows)
}

func slowdown(logRatio, margin float64, stepsA, stepsB int) Change {
	return Change{SlowdownPct: percent(logRatio), LowPct: percent(logRatio - margin), HighPct: percent(logRatio + margin), StepsA: stepsA, StepsB: stepsB}
}

// percent rounds off the noise of floating point, so that equal runs differ by exactly 0.
func percent(logRatio float64) model.Optional[float64] {
	if math.IsNaN(logRatio) {
		return model.Optional[float64]{}
	}
	return model.Some(math.Round(math.Expm1(logRatio)*1e8)/1e6 + 0) // adding 0 turns -0 into 0
}
