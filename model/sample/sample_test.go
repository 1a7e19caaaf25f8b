package sample_test

import (
	"math"
	"testing"

	"stepcheck/model/sample"
)

// Every fourth step is slow, and one in a thousand is of another kind.
func TestALongPeriodicRunIsKeptBoundedAndFair(t *testing.T) {
	const steps, most = 100_000, 2000
	s := sample.Sample[int]{Most: most}
	for i := range steps {
		var at sample.Stratum
		if i%1000 == 1 {
			at = sample.Stratum{Kind: 2, Size: 5}
		}
		if kept := s.Add(at); kept != nil {
			*kept = i
		}
	}
	for name, picks := range map[string][]sample.Pick[int]{"all": s.All(), "thinned": s.Thin(800, sample.Shares{Least: 100})} {
		var weight, slow, rare float64
		for _, p := range picks {
			if p.Step != p.Index {
				t.Fatalf("%s: step %d is kept as number %d", name, p.Step, p.Index)
			}
			weight += p.Weight
			if p.Step%4 == 0 {
				slow += p.Weight
			}
			if p.Stratum.Kind == 2 {
				rare++
			}
		}
		if len(picks) > most+100 || math.Abs(weight-steps) > 1e-6 || math.Abs(slow/weight-0.25) > 0.04 || rare != 100 {
			t.Errorf("%s: %d picks stand for %g steps, %g of them slow; %g rare ones are kept", name, len(picks), weight, slow, rare)
		}
	}
}
