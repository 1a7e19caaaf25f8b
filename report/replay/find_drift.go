package replay

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/stats"
)

const (
	blocks       = 10
	leastInBlock = 20
	driftGap     = 0.04  // between two blocks' interquartile ranges, in log units
	leftGap      = 0.005 // that the projector must leave, of a gap against the hardware's limit

	endBlocks = 3     // at each end of the run, for a trend
	trendGap  = 0.035 // between the two ends' medians
)

// drift finds similar steps that get slower or faster as the run goes on. It compares
// interquartile ranges, because block medians alone move with the mix of steps; and each
// kind of step apart, because many steady decodes would hide prefills that slow.
//
// A projector's fitted terms can absorb most of a drift that follows the load, so steps are
// also measured against the hardware's limit, which has none.
func drift(r inquiry, e *engine, sample []step) []Finding {
	var found []Finding
	for kind := range stepKind(numKinds) {
		steps := pick(sample, func(s *step) bool { return s.Engine == e.Number && s.Kind() == kind })
		c := newCourse(steps, e.Seconds.Value(), func(s *step) float64 { return s.Projected })
		trending := c.gap <= driftGap && kind == decodeOnly && c.findTrend()
		if c.gap <= leftGap && !trending {
			continue
		}
		var byLimit course
		if steps[0].Limit > 0 {
			byLimit = newCourse(steps, e.Seconds.Value(), func(s *step) float64 { return s.Limit })
		}
		clearest := c
		if !trending && c.gap <= driftGap {
			clearest = byLimit
		}
		if trending || clearest.gap > driftGap {
			found = append(found, driftFinding(r, e, kind, clearest, profiles(c, byLimit)))
		}
	}
	if r.small(lo.SumBy(found, func(f Finding) float64 { return f.Seconds })) {
		return nil
	}
	if len(found) < 2 {
		return found
	}
	if found[1].Seconds > found[0].Seconds {
		found[0], found[1] = found[1], found[0]
	}
	found[0].Seconds += found[1].Seconds
	found[0].Message += " Steps of the other kind drifted too."
	found[0].Evidence = append(found[0].Evidence, found[1].Message)
	return found[:1]
}

// A course is how similar steps fared in each tenth of an engine's step time.
type course struct {
	blocks     [blocks]block
	fast, slow int     // the blocks with the lowest upper quartile, and the highest lower one
	gap        float64 // between those quartiles; 0 if no block can be judged
}

type block struct {
	steps     []*step
	residuals []float64 // how much slower they were than their peers, in log units
	quartiles           // of those
}

func (b block) judged() bool { return len(b.steps) >= leastInBlock }

// newCourse measures steps against a reference, which takes out the effect of their size.
func newCourse(steps []*step, seconds float64, reference func(*step) float64) course {
	var c course
	for i, residual := range residuals(steps, reference) {
		b := &c.blocks[min(int(blocks*steps[i].At/seconds), blocks-1)]
		b.steps, b.residuals = append(b.steps, steps[i]), append(b.residuals, residual)
	}
	for i := range c.blocks {
		b := &c.blocks[i]
		if !b.judged() {
			continue
		}
		b.quartiles = quartilesOf(b.residuals)
		fast := c.blocks[c.fast]
		if !fast.judged() || b.high < fast.high {
			c.fast = i
		}
		slow := c.blocks[c.slow]
		if !slow.judged() || b.low > slow.low {
			c.slow = i
		}
	}
	c.gap = c.blocks[c.slow].low - c.blocks[c.fast].high
	return c
}

// findTrend reports whether the run's start and end differ by more than noise explains, and
// then makes them the fast and the slow block. Noisy times widen every block's quartiles until
// they overlap, but leave the medians of many steps sharp. Only decode steps have peers close
// enough for medians to be trusted.
func (c *course) findTrend() bool {
	const standardErrors = 5
	early, earlyError := level(c.blocks[:endBlocks])
	late, lateError := level(c.blocks[blocks-endBlocks:])
	if !(math.Abs(late-early) > max(trendGap, standardErrors*math.Hypot(earlyError, lateError))) {
		return false
	}
	first := slices.IndexFunc(c.blocks[:], block.judged)
	_, last, _ := lo.FindLastIndexOf(c.blocks[:], block.judged)
	c.fast, c.slow = first, last
	if late < early {
		c.fast, c.slow = last, first
	}
	return c.change(c.fast, c.slow) > trendGap
}

// level returns the median residual of the blocks that can be judged, and its standard
// error. Both are NaN unless there are two such blocks.
func level(some []block) (median, standardError float64) {
	judged := lo.Filter(some, func(b block, _ int) bool { return b.judged() })
	if len(judged) < 2 {
		return math.NaN(), math.NaN()
	}
	values := lo.FlatMap(judged, func(b block, _ int) []float64 { return b.residuals })
	q := quartilesOf(values)
	return q.median, (q.high - q.low) / math.Sqrt(float64(len(values))) // about right for a bell curve
}

// A driftGroup is what a step shares with its peers. Decode steps are many and alike, so they
// can be matched closely; steps with prefill cannot.
type driftGroup struct {
	phase         model.Phase
	size, context int
}

func driftGroupOf(s *step) driftGroup {
	if s.Phase == model.Decode {
		return driftGroup{s.Phase, stats.Padded(s.Tokens), stats.Half(s.Context)}
	}
	return driftGroup{s.Phase, stats.Octave(s.Tokens), 0}
}

// residuals returns each step's log(actual / reference), less the median of its peers'.
func residuals(steps []*step, reference func(*step) float64) []float64 {
	values, peers := make([]float64, len(steps)), map[driftGroup][]float64{}
	for i, s := range steps {
		values[i] = math.Log(s.Actual / reference(s))
		peers[driftGroupOf(s)] = append(peers[driftGroupOf(s)], values[i])
	}
	centres := lo.MapValues(peers, func(values []float64, _ driftGroup) float64 { return quartilesOf(values).median })
	for i, s := range steps {
		values[i] -= centres[driftGroupOf(s)]
	}
	return values
}

// change returns by what share similar steps took longer in one block than in another.
func (c *course) change(from, to int) float64 {
	return math.Exp(c.blocks[to].median-c.blocks[from].median) - 1
}

// onset narrows a change between two blocks to the last that is still near the old level,
// and the first that is near the new one.
func (c *course) onset(from, to int) (began, ended int) {
	began = from
	for i := from + 1; i < to; i++ {
		share := c.change(from, i) / c.change(from, to)
		switch {
		case !c.blocks[i].judged():
		case share < 0.25:
			began = i
		case share > 0.85:
			return began, i
		}
	}
	return began, to
}

func (c *course) profile() string {
	changes := make([]string, blocks)
	for i, b := range c.blocks {
		changes[i] = "?"
		if b.judged() {
			changes[i] = fmt.Sprintf("%d%%", int(math.Round(100*c.change(c.fast, i))))
		}
	}
	return strings.Join(changes, ", ")
}

// lost returns the time that the blocks' steps took over what they would in the fast block.
func (c *course) lost() (seconds float64) {
	for i, b := range c.blocks {
		if b.judged() && c.change(c.fast, i) > driftGap/2 {
			seconds -= lo.SumBy(b.steps, func(s *step) float64 { return s.Actual }) * c.change(i, c.fast)
		}
	}
	return seconds
}

func (b block) meanContext() float64 {
	return lo.MeanBy(b.steps, func(s *step) float64 { return float64(s.Context) })
}

func profiles(byProjector, byLimit course) []string {
	evidence := []string{"Slowdown in each tenth of the run: " + byProjector.profile() + "."}
	if byLimit.gap > 0 {
		evidence = append(evidence, "The same, sizing steps by their time at the hardware's peak and not by the projector: "+byLimit.profile()+".")
	}
	return evidence
}

func driftFinding(r inquiry, e *engine, kind stepKind, c course, evidence []string) Finding {
	from, to := min(c.fast, c.slow), max(c.fast, c.slow)
	way := "faster"
	if to == c.slow {
		way = "slower"
	}
	began, ended := c.onset(from, to)
	at := func(block int) float64 { return float64(block) * e.Seconds.Value() / blocks }
	start := func(block int) string { return Elapsed(e.Timeline.Clock(at(block))) }
	f := Finding{
		Kind:    "drift",
		Seconds: c.lost() * float64(r.Scored) / float64(len(r.Sample)),
		Message: fmt.Sprintf("At the same batch size, %s got %s %s between %s and %s into the run.",
			kind, percent(math.Abs(c.change(from, to))), way, start(began), start(ended+1)),
		Evidence: evidence,
		At:       []Moment{c.blocks[ended].steps[0].moment(), c.blocks[began].steps[0].moment()},
		Advice: "To see whether heat or power throttled the GPUs, record their telemetry and pass it with --telemetry. " +
			"Calibrate on a steady stretch only.",
	}
	// Peers share a size but not a context, so a load that builds up looks like drift.
	const grown = 1.5
	slow, fast := c.blocks[c.slow].meanContext(), c.blocks[c.fast].meanContext()
	if kind == withPrefill && fast > 0 && slow > grown*fast {
		f.Message += fmt.Sprintf(" The slow ones had %.1f times the context, which may cost more than the model says.", slow/fast)
		f.Advice = "If the plot of error against context shows one slope, the cause is the load and the model lacks a cost. " + f.Advice
	}
	r.Telemetry.cite(&f, e.wall(at(c.fast), at(c.fast+1)), e.wall(at(c.slow), at(c.slow+1)))
	return f
}
