package robust_test

import (
	"math"
	"slices"
	"testing"

	"stepcheck/model/robust"
)

// line fits the logarithms of a and b in a + b*n to times of 2 + 0.5*n, of which every tenth stalls.
func line(most float64) *robust.Problem {
	return &robust.Problem{
		Linear: robust.Linear{At: []float64{0, 0}, Least: []float64{-9, -9}, Most: []float64{math.Log(most), 9}},
		Evaluate: func(x []float64) (residuals []float64) {
			for n := range 100 {
				measured := 2 + 0.5*float64(n)
				if n%10 == 5 {
					measured *= 20
				}
				residuals = append(residuals, math.Log((math.Exp(x[0])+math.Exp(x[1])*float64(n))/measured))
			}
			return residuals
		},
	}
}

func TestStallsDoNotPullTheFit(t *testing.T) {
	x, _ := line(100).Minimise()
	if a, b := math.Exp(x[0]), math.Exp(x[1]); math.Abs(a/2-1) > 0.01 || math.Abs(b/0.5-1) > 0.01 {
		t.Errorf("fitted %.3f + %.3f n, want 2 + 0.5 n", a, b)
	}
}

func TestABoundHoldsAndTheOthersMakeUpForIt(t *testing.T) {
	x, _ := line(1.5).Minimise()
	if a, b := math.Exp(x[0]), math.Exp(x[1]); math.Abs(a-1.5) > 1e-6 || b <= 0.505 {
		t.Errorf("fitted %.3f + %.3f n, want 1.5 and a slope over 0.5", a, b)
	}
}

func TestExplainTellsTiedValuesFromUnseenOnes(t *testing.T) {
	p := robust.Linear{
		At: make([]float64, 3), Residuals: []float64{0, 0}, Ridge: []float64{0.01, 0.01, 0.01},
		Slopes: [][]float64{{1, 1}, {1, 1}, {0, 0}},
	}
	known := p.Explain()
	if !slices.Equal(known[0].Tied, []int{1}) || !known[1].Seen || known[2].Seen {
		t.Errorf("got %+v", known)
	}
}

// Unbounded, two tied values would trade off to -1 and 3. The first is at its bound already, so the second has to stay near 1.
func TestAValueAtItsBoundDoesNotPushAnotherToItsOwn(t *testing.T) {
	p := robust.Linear{
		At: []float64{0, 0.5}, Least: []float64{0, 0}, Most: []float64{1, 1.5}, Knee: 100,
		Slopes: [][]float64{{2, 2.1}, {1, 1}}, Residuals: []float64{-0.5, -0.4},
	}
	if x := p.Solve(1); math.Abs(x[0]) > 1e-6 || math.Abs(x[1]-0.95) > 0.01 {
		t.Errorf("got %.3f, want 0 and 0.95", x)
	}
}
