package scenario_test

import (
	"errors"
	"testing"

	"pgregory.net/rapid"

	"stepcheck/projector/scenario"
)

func TestBracketHoldsTheLimit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		bounds := scenario.Bounds{Lowest: 0.1, Start: rapid.Float64Range(0, 600).Draw(t, "start"), Highest: 500, Tolerance: 0.02}
		limit := rapid.Float64Range(0.01, 1000).Draw(t, "limit")
		tried := map[float64]bool{}
		b, err := scenario.Highest(bounds, func(rate float64) (bool, error) {
			if tried[rate] || rate < bounds.Lowest || rate > bounds.Highest {
				t.Fatalf("tried %g after %v", rate, tried)
			}
			tried[rate] = true
			return rate <= limit, nil
		})
		right := b.Met <= limit && limit < b.Missed && b.Missed <= b.Met*1.02
		if limit < bounds.Lowest {
			right = b == scenario.Bracket{Missed: bounds.Lowest}
		} else if limit >= bounds.Highest {
			right = b == scenario.Bracket{Met: bounds.Highest}
		}
		// 14 rates span 0.1 to 500 by doubling, and 6 bisections narrow a factor of 2 to 2%.
		if err != nil || !right || len(tried) > 14+6 {
			t.Fatalf("got %+v, %v after %d trials", b, err, len(tried))
		}
	})
}

func TestErrorKeepsWhatWasFound(t *testing.T) {
	broken := errors.New("broken")
	b, err := scenario.Highest(scenario.Bounds{Lowest: 1, Start: 1, Highest: 100, Tolerance: 0.1}, func(rate float64) (bool, error) {
		if rate > 4 {
			return false, broken
		}
		return true, nil
	})
	if !errors.Is(err, broken) || b != (scenario.Bracket{Met: 4}) {
		t.Errorf("got %+v, %v", b, err)
	}
	if _, err := scenario.Highest(scenario.Bounds{Lowest: 2, Highest: 1, Tolerance: 0.1}, nil); err == nil {
		t.Error("bounds in the wrong order were accepted")
	}
}
