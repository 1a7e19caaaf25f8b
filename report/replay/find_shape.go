package replay

import (
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/model/stats"
)

const (
	offMedian    = 0.1  // a class is off if its median is this far from the model's level, in log units,
	offQuartile  = 0.05 // and three quarters of its steps are this far, on the same side
	leastInClass = 10
	shapeShare   = 0.01 // of the run's time, for a range to be worth reporting
	otherScale   = 0.33 // from this level on, in log units, a range's error says less than how it differs from the rest
)

// A dimension is a way to order one kind of step.
type dimension struct {
	kind    stepKind
	context bool // by context; else by size
}

func (d dimension) of(s *step) int {
	if d.context {
		return s.Context
	}
	return s.Size()
}

func (d dimension) unit() string {
	switch {
	case d.context:
		return "tokens of context"
	case d.kind == decodeOnly:
		return "requests"
	}
	return "tokens"
}

// A band is neighbouring classes along a dimension in which the model is off the same way.
type band struct {
	dimension
	from, to int // octaves, both included
	cell
	seconds float64 // between their actual time and what the model's level gives
}

// A shapeFit is what the ranges are judged by.
type shapeFit struct {
	sample []step
	scale  float64 // the steps that each of them stands for
	level  float64 // see modelLevel
}

// shapes finds, for each kind of step, the range in which the model is furthest off.
func shapes(r inquiry, sample []step, stalled []outlier) []Finding {
	// A stall is reported elsewhere, and is not the model's fault.
	isStall := lo.Keyify(lo.Map(stalled, func(o outlier, _ int) int { return o.Iteration }))
	sample = lo.Reject(sample, func(s step, _ int) bool { return lo.HasKey(isStall, s.Iteration) })
	if len(sample) == 0 {
		return nil
	}
	var findings []Finding
	f := shapeFit{sample, r.scale(), modelLevel(sample)}
	for kind := range stepKind(numKinds) {
		worst := band{seconds: shapeShare * r.summary.ActualS}
		for _, context := range []bool{false, true} {
			for _, b := range f.bands(dimension{kind, context}) {
				// Size is the plainer explanation, so context must do clearly better.
				if b.seconds > worst.seconds && (!context || worst.Steps == 0 || worst.context || b.seconds > 1.2*worst.seconds) {
					worst = b
				}
			}
		}
		if worst.Steps > 0 {
			findings = append(findings, f.shape(worst, r.otherCause(worst))...)
		}
	}
	return findings
}

// otherCause returns advice on what the log cannot tell, and would put the model off in that way.
func (r inquiry) otherCause(b band) string {
	d := r.options.Deployment
	if d == nil || r.options.Diagnose != "" || !d.Model.HasExperts() || d.Text || b.Efficiency() > 1 {
		return ""
	}
	return "If the prompts were real text, give --no-random-tokens: text reaches more experts. "
}

// modelLevel returns the log(actual / projected) that ranges are judged against. It is 0 unless
// the model errs the same way for four fifths of the time, as the roofline is meant to. Such a
// model has a scale and not a shape, and is judged from the fifth on which it is nearest.
func modelLevel(sample []step) float64 {
	const fairPart = 0.2
	ratios := ratiosOf(sample)
	level := math.Log(min(max(1, ratios.Quantile(fairPart)), ratios.Quantile(1-fairPart)))
	if math.Abs(level) < offMedian {
		return 0
	}
	return level
}

// ratiosOf returns the steps' actual / projected, weighted by their time.
func ratiosOf(steps []step) *stats.Sketch {
	var ratios stats.Sketch
	for i := range steps {
		ratios.Add(steps[i].Ratio(), steps[i].Actual)
	}
	return &ratios
}

// residuals returns log(actual / projected), less the level, of the sample's steps in each class.
func (f shapeFit) residuals(d dimension) (classes [stats.Octaves][]float64) {
	for _, s := range pick(f.sample, func(s *step) bool { return s.Kind() == d.kind }) {
		class := stats.Octave(d.of(s))
		classes[class] = append(classes[class], math.Log(s.Ratio())-f.level)
	}
	return classes
}

func (f shapeFit) bands(d dimension) []band {
	var found []band
	var medians [stats.Octaves]float64
	previous := 0
	for class, values := range f.residuals(d) {
		if len(values) < leastInClass {
			continue
		}
		q := quartilesOf(values)
		side := sideOf(q)
		medians[class] = math.Abs(q.median)
		if side != 0 && side == previous {
			found[len(found)-1].to = class
		} else if side != 0 {
			found = append(found, band{dimension: d, from: class, to: class})
		}
		previous = side
	}
	for i := range found {
		f.sum(&found[i])
		found[i].trim(&medians, f.level)
		f.sum(&found[i])
	}
	// Where the model is nearer the truth than its level is, it is not at fault.
	return slices.DeleteFunc(found, func(b band) bool { return math.Abs(math.Log(b.Efficiency())) < math.Abs(f.level) })
}

// sideOf returns 1 if a class is consistently slow, -1 if fast, and else 0.
func sideOf(q quartiles) int {
	switch {
	case q.median > offMedian && q.low > offQuartile:
		return 1
	case q.median < -offMedian && q.high < -offQuartile:
		return -1
	}
	return 0
}

// trim drops the classes at the band's ends that are less than two thirds as far off as the band is.
func (b *band) trim(medians *[stats.Octaves]float64, level float64) {
	least := min(math.Abs(math.Log(b.Efficiency())+level)*2/3, slices.Max(medians[b.from:b.to+1]))
	for medians[b.from] < least {
		b.from++
	}
	for medians[b.to] < least {
		b.to--
	}
}

func (b *band) has(s *step) bool {
	class := stats.Octave(b.of(s))
	return s.Kind() == b.kind && class >= b.from && class <= b.to
}

// sum totals a band over the run, of which each step of the sample stands for its share.
func (f shapeFit) sum(b *band) {
	b.cell = cell{}
	for _, s := range pick(f.sample, b.has) {
		b.add(s)
	}
	b.cell = cell{int(f.scale * float64(b.Steps)), f.scale * b.Projected, f.scale * b.Actual}
	b.seconds = min(math.Abs(b.Actual-b.Projected*math.Exp(f.level)), b.Actual)
}

// shape reports a band, unless the model is typically as far off on the other steps.
func (f shapeFit) shape(b band, otherCause string) []Finding {
	inside, rest := lo.FilterReject(f.sample, func(s step, _ int) bool { return b.has(&s) })
	restEfficiency := 1 / ratiosOf(rest).Quantile(0.5)
	nearer := math.Abs(math.Log(b.Efficiency())) < math.Abs(math.Log(restEfficiency))
	if nearer || !(math.Abs(math.Log(b.Efficiency()/restEfficiency)) > offMedian) {
		return nil
	}
	restMAPE := 100 * lo.MeanBy(rest, func(s step) float64 { return math.Abs(s.Error()) })
	span, errors := extent[int]{}, make([]float64, len(inside))
	for i := range inside {
		span.add(b.of(&inside[i]))
		errors[i] = 100 * inside[i].Error()
	}
	q := quartilesOf(errors)
	steps := fmt.Sprintf("%s that have %s", b.kind, span.Range().Of(b.unit()))
	message := fmt.Sprintf("The model is off by %s on %s; on the other steps its MAPE is %s.", human.Signed(100*(b.Efficiency()-1)), steps, human.Percent(restMAPE))
	seconds := min(math.Abs(b.Actual-b.Projected), b.Actual)
	if math.Abs(f.level) > otherScale {
		seconds = b.seconds
		message = fmt.Sprintf("Efficiency is %s on %s, and typically %s on the others.", human.Ratio(b.Efficiency()), steps, human.Ratio(restEfficiency))
	}
	return []Finding{{
		Kind:    "shape",
		Seconds: seconds,
		Message: message,
		Evidence: []string{
			fmt.Sprintf("Stalls aside, these %s took %s and were projected at %s.", human.Plural(b.Steps, "step"), human.Seconds(b.Actual), human.Seconds(b.Projected)),
			fmt.Sprintf("The middle half of their errors lie from %s to %s.", human.Signed(q.low), human.Signed(q.high)),
		},
		At: []Moment{inside[len(inside)/4].moment(), inside[len(inside)/2].moment(), inside[3*len(inside)/4].moment()},
		Advice: otherCause + "Calibrate on this log, or correct the model's term for that range. If the model is known to be right, " +
			"the server is what differs: profile one of these steps.",
	}}
}
