package project

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
)

const (
	// A model further off than this on the source deserves a word.
	largeErrorPct = 15

	heldFixed = "The batches are held fixed. A real server on other hardware would form other batches; " +
		"'stepcheck whatif' gives its latency, and 'stepcheck plan' its capacity."
)

func (p *Projection) verdict() string {
	usable := lo.Filter(p.Targets, func(o Outcome, _ int) bool { return o.Fits.Or(true) })
	if len(usable) == 0 {
		return "The run does not fit in the memory of any target."
	}
	best := slices.MaxFunc(usable, func(a, b Outcome) int { return cmp.Compare(a.Speedup, b.Speedup) })
	text := fmt.Sprintf("On %s these batches would take %s instead of %s, a speed-up of %s (%s).",
		best.Label, human.Seconds(best.TotalS), human.Seconds(p.Source.TotalS), times(best.Speedup), best.speedupRange())
	if len(usable) < len(p.Targets) {
		text += " No other target that fits is projected faster."
	} else if len(usable) > 1 {
		text += " No other target is projected faster."
	}
	source := p.Source
	source.Label = "the source"
	return text + cheapest(append([]Outcome{source}, usable...))
}

// cheapest names the outcome that costs least, and those that the ranges cannot tell from it.
func cheapest(outcomes []Outcome) string {
	withPrice := lo.Filter(outcomes, func(o Outcome, _ int) bool { return o.CostPerMillionTokens.Known })
	if len(withPrice) < 2 {
		return ""
	}
	slices.SortStableFunc(withPrice, func(a, b Outcome) int {
		return cmp.Compare(a.CostPerMillionTokens.Value, b.CostPerMillionTokens.Value)
	})
	best := withPrice[0]
	text := fmt.Sprintf(" Of those with a price, %s costs least: %s a million tokens.", best.Label, human.Number(best.CostPerMillionTokens.Value))
	near := labels(withPrice[1:], func(o Outcome) bool {
		gap := o.CostPerMillionTokens.Value / best.CostPerMillionTokens.Value
		return gap < max(best.Speedup/best.SpeedupLow, o.SpeedupHigh/o.Speedup)
	})
	if near != "" {
		text += " Too close to call: " + near + "."
	}
	return text
}

func labels(outcomes []Outcome, keep func(Outcome) bool) string {
	return strings.Join(lo.FilterMap(outcomes, func(o Outcome, _ int) (string, bool) { return o.Label, keep(o) }), "; ")
}

type notes []string

func (n *notes) addf(format string, args ...any) { *n = append(*n, fmt.Sprintf(format, args...)) }

func (p *Projection) caveats() []string {
	n := notes{heldFixed}
	p.noteTargets(&n)
	p.noteModel(&n)
	p.noteSteps(&n)
	return n
}

func (p *Projection) noteTargets(n *notes) {
	if !p.Source.Fits.Or(true) {
		n.addf("The source itself does not seem to fit, yet it ran. Check its deployment. A shared prefix counts once for each request, so the peak KV may be too high.")
	}
	for _, o := range p.Targets {
		if o.SpeedupLow == o.SpeedupHigh && (o.Device != p.Source.Device || o.TP != p.Source.TP) {
			n.addf("The model gives %s the very times of the source. Check that it reads the device and tp.", o.Label)
		}
		switch m := o.Memory; {
		case o.Fits.Or(true):
		case !m.WeightsFit:
			n.addf("%s does not fit: the weights alone take %s of each device and leave no room for KV. Its times are hypothetical.", o.Label, gibibytes(m.WeightBytes))
		default:
			n.addf("%s does not fit: the run's peak KV takes %s of each device, which has room for %s. It would have to run smaller batches.",
				o.Label, gibibytes(m.PeakKVBytes), gibibytes(m.KVSpaceBytes))
		}
	}
}

func (p *Projection) noteModel(n *notes) {
	if p.ErrorPct > largeErrorPct {
		n.addf("The model is off by %s on the source. Only error that it also makes on a target cancels.", human.Percent(p.ErrorPct))
	}
	far := labels(p.Targets, func(o Outcome) bool {
		return 100*math.Abs(o.SourceProjectedS/p.Source.ProjectedS-1) > largeErrorPct
	})
	if far != "" {
		n.addf("The calibration moves the source's time by over %d%%, and these targets are taken to differ from the defaults as much: %s. "+
			"If the cause is the source's alone, such as a slow link, expect the end of the range.", largeErrorPct, far)
	}
	if p.Extrapolated > 0 {
		n.addf("The model extrapolates on %s of %s, which the range does not cover.", human.Count(p.Extrapolated), human.Plural(p.Steps, "step"))
	}
}

func (p *Projection) noteSteps(n *notes) {
	if p.Skipped > 0 {
		n.addf("The totals leave out %s: %s.", human.Plural(p.Skipped, "skipped step"), human.Causes(p.SkippedFor))
	}
	if p.Failed > 0 {
		n.addf("The speed-ups leave out %s that the model failed to project.", human.Plural(p.Failed, "step"))
	}
	if p.Unsampled > 0 {
		n.addf("The speed-ups come from a sample of %s, out of %s. The range does not cover its chance error.", human.Plural(p.Steps, "step"), human.Count(p.Steps+p.Failed+p.Unsampled))
	}
}
