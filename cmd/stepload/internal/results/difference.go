package results

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"

	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// alpha is how often two sides of one system may be called different, in any of the figures.
const alpha = 0.05

// A Sample has the [Tested] figures of each repeat of a run.
type Sample []record.Figures

var testedKey = regexp.MustCompile(`^((request|output)_throughput|request_goodput|joules_per_output_token|\w+(\.\d+)?_(ttft|tpot|itl|e2el)_ms)$`)

// Tested returns the figures by which runs are told apart.
func Tested(s *metrics.Summary) record.Figures {
	return lo.FilterMap(comparedFigures(s), func(f record.Figure, _ int) (record.Figure, bool) {
		if f.Key == "joules_per_output_token" { // its own label needs the row above
			f.Label = "Energy per output token (J)"
		}
		return f, testedKey.MatchString(f.Key)
	})
}

func (s Sample) values(key string) []float64 {
	return lo.FilterMap(slices.Concat(s...), func(f record.Figure, _ int) (float64, bool) { return f.Value, f.Key == key })
}

// The verdicts on a difference.
const (
	better = "better"
	worse  = "worse"
	same   = "not distinguishable"
)

// A Difference is the change of one figure from a baseline, with its confidence interval.
type Difference struct {
	Key     string  `json:"key"`
	Label   string  `json:"-"`
	Change  float64 `json:"change_pct"`
	Low     float64 `json:"low_pct"`
	High    float64 `json:"high_pct"`
	Verdict string  `json:"verdict"`
}

// Differences compares each figure that two runs or more of both sides have. The intervals hold
// together with 95% confidence: each is Welch's, widened by Bonferroni's rule.
func Differences(base, other Sample) []Difference {
	figures := lo.Filter(union(base...), func(f record.Figure, _ int) bool {
		from := base.values(f.Key)
		return len(from) > 1 && lo.Sum(from) > 0 && len(other.values(f.Key)) > 1
	})
	return lo.Map(figures, func(f record.Figure, _ int) Difference {
		d := Difference{Key: f.Key, Label: f.Label, Verdict: same}
		d.Change, d.Low, d.High = relativeChange(base.values(f.Key), other.values(f.Key), alpha/float64(len(figures)))
		switch {
		case d.Low <= 0 && d.High >= 0:
		case d.slowdown() > 0:
			d.Verdict = worse
		default:
			d.Verdict = better
		}
		return d
	})
}

// slowdown returns by how many percent the figure is worse.
func (d Difference) slowdown() float64 {
	if strings.HasSuffix(d.Key, "put") { // a throughput, or goodput
		return -d.Change
	}
	return d.Change
}

// vague reports whether the interval spans more than a factor of ten, as it may with two runs a side.
func (d Difference) vague() bool { return 100+d.High > 10*(100+d.Change) && d.Change > -100 }

func (d Difference) interval() string {
	switch {
	case !d.vague():
		return fmt.Sprintf("%s to %s", human.Signed(d.Low), human.Signed(d.High))
	case d.Verdict == same:
		return "too noisy to bound"
	}
	return "at least " + human.Signed(d.Low)
}

// String returns "median TPOT, +9.7% (+4.4% to +15.2%)".
func (d Difference) String() string {
	return fmt.Sprintf("%s, %s (%s)", inProse(d.Label), human.Signed(d.Change), d.interval())
}

// inProse turns the label "TPOT, median (ms)" into "median TPOT".
func inProse(label string) string {
	name, _, _ := strings.Cut(label, " (")
	latency, statistic, ok := strings.Cut(name, ", ")
	if ok {
		return statistic + " " + latency
	}
	return strings.ToLower(name)
}

// relativeChange is in percent. Noise scales with a figure, so logarithms are compared, unless a value is zero.
func relativeChange(from, to []float64, alpha float64) (change, low, high float64) {
	mean := stat.Mean(from, nil)
	transform, percent := math.Log, func(x float64) float64 { return 100 * math.Expm1(x) }
	if min(slices.Min(from), slices.Min(to)) <= 0 {
		transform, percent = func(v float64) float64 { return v / mean }, func(x float64) float64 { return 100 * x }
	}
	each := func(v float64, _ int) float64 { return transform(v) }
	shift, margin := welch(lo.Map(from, each), lo.Map(to, each), alpha)
	return percent(shift), max(percent(shift-margin), -100), percent(min(shift+margin, math.Log(math.MaxFloat32)))
}

// welch returns the difference of the means, and half the width of its confidence interval.
func welch(a, b []float64, alpha float64) (shift, margin float64) {
	const rounding = 1e-9 // the least margin, or equal values that were summed in another order would differ
	meanA, varA := stat.MeanVariance(a, nil)
	meanB, varB := stat.MeanVariance(b, nil)
	nA, nB := float64(len(a)), float64(len(b))
	errA, errB := varA/nA, varB/nB
	if errA+errB < rounding*rounding {
		return meanB - meanA, rounding
	}
	freedom := (errA + errB) * (errA + errB) / (errA*errA/(nA-1) + errB*errB/(nB-1))
	return meanB - meanA, tQuantile(freedom, alpha) * math.Sqrt(errA+errB)
}

func tQuantile(freedom, alpha float64) float64 {
	return distuv.StudentsT{Sigma: 1, Nu: freedom}.Quantile(1 - alpha/2)
}

// Mean is NaN if no repeat has the figure.
func (s Sample) Mean(key string) float64 { return stat.Mean(s.values(key), nil) }

// margin returns half the width of the mean's own 95% interval, in percent, or NaN.
func (s Sample) margin(key string) float64 {
	values := s.values(key)
	n := float64(len(values))
	if n < 2 {
		return math.NaN()
	}
	return 100 * tQuantile(n-1, alpha) * stat.StdErr(stat.StdDev(values, nil), n) / s.Mean(key)
}

// Conclusion says in a sentence how other differs from base. There must be differences.
func Conclusion(other, base string, differences []Difference) string {
	largest := func(all []Difference) Difference {
		return lo.MaxBy(all, func(a, b Difference) bool { return math.Abs(a.Change) > math.Abs(b.Change) })
	}
	var parts []string
	for _, verdict := range []string{worse, better} {
		found := lo.Filter(differences, func(d Difference, _ int) bool { return d.Verdict == verdict })
		if len(found) > 0 {
			parts = append(parts, fmt.Sprintf("%s than %s in %d of %d figures, most in %s", verdict, base, len(found), len(differences), largest(found)))
		}
	}
	if len(parts) > 0 {
		return other + " is " + strings.Join(parts, ", and ") + "."
	}
	text := fmt.Sprintf("%s is not distinguishable from %s in any of %d figures. The largest change is in %s.", other, base, len(differences), largest(differences))
	if lo.SomeBy(differences, Difference.vague) {
		text += " More repeats would tell more."
	}
	return text
}
