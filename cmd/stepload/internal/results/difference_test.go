package results

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"stepcheck/projector/load/record"
)

var testKeys = []string{
	"request_throughput", "output_throughput", "request_goodput", "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms",
	"median_itl_ms", "p99_itl_ms", "median_e2el_ms", "p99_e2el_ms",
}

// noisy returns five repeats. Each figure has 2% noise of its own, which is the worst case for
// false alarms, and only the median TPOT is slowed, which is the worst for finding that.
func noisy(rng *rand.Rand, slowdown float64) (s Sample) {
	for range 5 {
		var figures []record.Figure
		for _, key := range testKeys {
			f := record.Figure{Key: key, Value: 40 * (1 + 0.02*rng.NormFloat64())}
			if key == "median_tpot_ms" {
				f.Value *= 1 + slowdown
			}
			figures = append(figures, f)
		}
		s = append(s, figures)
	}
	return s
}

func TestFalseAlarmsAndPower(t *testing.T) {
	const comparisons = 200
	alarms, found, covered := 0, 0, 0
	for seed := range uint64(comparisons) {
		rng := rand.New(rand.NewPCG(seed, 0))
		base := noisy(rng, 0)
		if slices.ContainsFunc(Differences(base, noisy(rng, 0)), func(d Difference) bool { return d.Verdict != same }) {
			alarms++
		}
		d := Differences(base, noisy(rng, 0.10))[slices.Index(testKeys, "median_tpot_ms")]
		if d.Verdict == worse {
			found++
		}
		if d.Low <= 10 && 10 <= d.High {
			covered++
		}
	}
	t.Logf("of %d: %d false alarms, %d slowdowns found, %d intervals hold the true 10%%", comparisons, alarms, found, covered)
	if alarms > comparisons*7/100 || found < comparisons*95/100 || covered < comparisons*95/100 {
		t.Fail()
	}
}

func sampleOf(key string, values ...float64) (s Sample) {
	for _, v := range values {
		s = append(s, []record.Figure{{Key: key, Value: v}})
	}
	return s
}

// The logarithms are 0, 0.1, 0.2 and 0.5, 0.6, 0.7. Each side has a variance of 0.01, so the standard
// error is sqrt(0.02/3) with 4 degrees of freedom, for which the tables give t = 2.776.
func TestAnIntervalByHand(t *testing.T) {
	e := math.Exp
	d := Differences(sampleOf("p99_itl_ms", e(0), e(0.1), e(0.2)), sampleOf("p99_itl_ms", e(0.5), e(0.6), e(0.7)))[0]
	margin := 2.776 * math.Sqrt(0.02/3)
	for _, pair := range [][2]float64{{d.Change, 0.5}, {d.Low, 0.5 - margin}, {d.High, 0.5 + margin}} {
		if want := 100 * (e(pair[1]) - 1); math.Abs(pair[0]-want) > 0.02 {
			t.Errorf("got %g%%, want %g%%", pair[0], want)
		}
	}
}

func TestVerdicts(t *testing.T) {
	for _, c := range []struct {
		key         string
		base, other []float64
		want        string
	}{
		{"request_goodput", []float64{5, 5.1, 4.9}, []float64{0, 0, 0}, worse},
		{"output_throughput", []float64{100, 100}, []float64{110, 110}, better},
		{"median_ttft_ms", []float64{0.1, 0.1, 0.1}, []float64{0.1, 0.1}, same},
		{"median_ttft_ms", []float64{1, 1000}, []float64{5, 5}, same},
	} {
		if d := Differences(sampleOf(c.key, c.base...), sampleOf(c.key, c.other...))[0]; d.Verdict != c.want || math.IsInf(d.High, 0) {
			t.Errorf("%v: got %+v", c, d)
		}
	}
}

// One side has no spread, so there is one degree of freedom, and t is 12.7.
func TestAnIntervalTooWideToReadIsSaidInWords(t *testing.T) {
	got := Conclusion("b", "a", Differences(sampleOf("p99_itl_ms", 1, 4), sampleOf("p99_itl_ms", 6, 6)))
	if !strings.HasSuffix(got, "+200.0% (too noisy to bound). More repeats would tell more.") {
		t.Error(got)
	}
}

func TestNoIntervalReachesBelowAllOfAFigure(t *testing.T) {
	d := Differences(sampleOf("request_goodput", 5, 5.1, 4.9), sampleOf("request_goodput", 5, 5, 0))[0]
	if d.Low != -100 || math.Round(d.Change) != -33 {
		t.Errorf("got %+v", d)
	}
}
