package replay

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/model/stats"
)

const (
	stallRatio   = 2     // a stall takes at least this many times as long as its peers,
	stallSpread  = 3     // lies this many of their interquartile ranges above them,
	stallExcess  = 0.002 // and loses at least this many seconds
	noticedPause = 0.1   // seconds
	leastPeers   = 8
	warmupSteps  = 32 // a stall among a run's first steps is a warm-up
)

// An outlier is a step far over its peers.
type outlier struct {
	*step
	expected float64 // seconds, by its peers
}

func (o outlier) excess() float64 { return o.Actual - o.expected }

// stalls returns the single steps that are far over their peers, and their findings.
func stalls(r inquiry, shifted bool, slow spells) ([]outlier, []Finding) {
	// With a shifted timer, it is no stall if a step takes over time from the prefill after
	// it, or if a prefill keeps the time that its peers lose.
	explained := 0.0
	if shifted {
		explained = 3 * r.BeforePrefill.Excess.Quantile(0.75)
	}
	byTimer := func(o outlier) bool { return o.excess() < explained }
	var early, late []outlier
	partial := false
	for kind := range r.Peers {
		for class := range r.Peers[kind] {
			plain, beforePrefill := outliers(&r.Peers[kind], class)
			beforePrefill = slices.DeleteFunc(beforePrefill, byTimer)
			if stepKind(kind) == withPrefill {
				plain = slices.DeleteFunc(plain, byTimer)
			}
			partial = partial || len(plain) == topSize || len(beforePrefill) == topSize
			for _, o := range append(plain, beforePrefill...) {
				o.expected *= slow.factorAt(o.step)
				switch {
				case o.Actual < stallRatio*o.expected:
				case o.Iteration < warmupSteps:
					early = append(early, o)
				default:
					late = append(late, o)
				}
			}
		}
	}
	early, late = r.material(early), r.material(late)
	return slices.Concat(early, late), append(warmup(early), stallFinding(late, partial, r.unlogged())...)
}

// material returns the outliers, or none if they neither add up to much nor made a pause that a user notices.
func (r inquiry) material(found []outlier) []outlier {
	noticed := slices.ContainsFunc(found, func(o outlier) bool { return o.excess() >= noticedPause })
	if !noticed && r.small(lo.SumBy(found, outlier.excess)) {
		return nil
	}
	return found
}

// outliers returns those of one class.
func outliers(classes *[stats.Halves]peers, class int) (plain, beforePrefill []outlier) {
	if classes[class].Ratios.Weight() == 0 {
		return nil, nil
	}
	ratios := peerRatios(classes, class)
	if ratios.Weight() < leastPeers {
		return nil, nil
	}
	q := quartiles{ratios.Quantile(0.25), ratios.Quantile(0.5), ratios.Quantile(0.75)}
	limit := max(stallRatio*q.median, q.high*math.Pow(q.high/q.low, stallSpread))
	over := func(slowest top[step]) (found []outlier) {
		for _, s := range slowest {
			o := outlier{s.It, s.It.Projected * q.median}
			if o.Ratio() >= limit && o.excess() >= stallExcess {
				found = append(found, o)
			}
		}
		return found
	}
	return over(classes[class].Slowest), over(classes[class].SlowestBeforePrefill)
}

// peerRatios returns a class's ratios, with those of the nearest classes if it has few.
// It looks no further than to four times or a quarter of the size.
func peerRatios(classes *[stats.Halves]peers, class int) *stats.Sketch {
	const reach = 4
	var ratios stats.Sketch
	ratios.Merge(&classes[class].Ratios)
	for d := 1; d <= reach && ratios.Weight() < leastPeers; d++ {
		for _, other := range []int{class - d, class + d} {
			if other >= 0 && other < len(classes) {
				ratios.Merge(&classes[other].Ratios)
			}
		}
	}
	return &ratios
}

// summarise sorts the outliers, longest first, and makes a finding of them that lacks only its words.
func summarise(kind string, found []outlier) Finding {
	slices.SortStableFunc(found, func(a, b outlier) int { return cmp.Compare(b.excess(), a.excess()) })
	f := Finding{Kind: kind}
	for i, o := range found {
		f.Seconds += o.excess()
		if i < shownSteps {
			f.show(o.moment(), "%s took %s where similar steps take %s.", describeStep(o.step), human.Seconds(o.Actual), human.Seconds(o.expected))
		}
	}
	return f
}

func warmup(found []outlier) []Finding {
	if len(found) == 0 {
		return nil
	}
	f := summarise("warmup", found)
	last := slices.MaxFunc(found, func(a, b outlier) int { return a.Iteration - b.Iteration })
	f.Message = fmt.Sprintf("%s at the start took %s more than similar steps did later.", human.Plural(len(found), "step"), human.Seconds(f.Seconds))
	f.Advice = fmt.Sprintf("First steps pay for compiling and for filling caches. Leave them out with --warmup %d.", last.Iteration+1)
	return []Finding{f}
}

// stallFinding reports outliers after the start; partial says that there may be more than were kept.
func stallFinding(found []outlier, partial bool, unlogged int) []Finding {
	if len(found) == 0 {
		return nil
	}
	f := summarise("stall", found)
	count := human.Plural(len(found), "step")
	if partial {
		count = "At least " + count
	}
	f.Message = fmt.Sprintf("%s took over twice as long as similar steps; the worst took %s in place of %s.",
		count, human.Seconds(found[0].Actual), human.Seconds(found[0].expected))
	f.Advice = "Read the server's log around these lines for compilation, graph capture, preemption or garbage " +
		"collection, and check what else ran on the host."
	if unlogged > 0 {
		f.Message += fmt.Sprintf(" They may be waits for the prefills of the %s that the log lacks.", human.Plural(unlogged, "engine"))
		f.Advice = "Log every engine, and the waits can be told from real stalls. " + f.Advice
	}
	return []Finding{f}
}

// pauses finds time between steps in which requests waited for a token.
func pauses(r inquiry) []Finding {
	if len(r.Pauses) <= r.summary.Skipped { // a step that could not be read leaves such a gap
		return nil
	}
	worst := r.Pauses[0]
	f := Finding{
		Kind: "pause", At: momentsOf(r.Pauses), Seconds: lo.SumBy(r.Pauses, func(s ranked[step]) float64 { return s.Score }),
		Message: fmt.Sprintf("The engine ran no step for %s while requests were decoding, which made an ITL of %s.",
			human.Seconds(worst.Score), human.Seconds(worst.Score+worst.It.Actual)),
		Advice: "The time went between two steps, so look at the host: garbage collection, a blocked scheduler or front end, " +
			"or a process that was not given the CPU.",
	}
	if len(r.Pauses) > 1 {
		f.Message += fmt.Sprintf(" It is the longest of %d such pauses.", len(r.Pauses))
	}
	for _, s := range r.Pauses.First(shownSteps) {
		f.Evidence = append(f.Evidence, fmt.Sprintf("%s began %s after the one before it had ended.", describeStep(s.It), human.Seconds(s.Score)))
	}
	return []Finding{f}
}
