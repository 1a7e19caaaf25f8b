package calibrate

import (
	"testing"

	"stepcheck/model/internal/cost"
)

func TestSizeBinsTileTheTokens(t *testing.T) {
	var end, last int
	for tokens := 1; tokens <= 1<<17; tokens++ {
		low, high, number := binOf(&cost.Work{Tokens: float64(tokens)})
		if begins := tokens == end+1; tokens > high || begins != (low == tokens) || begins != (number > last) {
			t.Fatalf("%d tokens are in bin %d, from %d to %d, after one that ends at %d", tokens, number, low, high, end)
		}
		end, last = high, number
	}
	for tokens, want := range map[float64][2]int{3: {3, 3}, 12: {9, 15}, 24: {24, 24}, 70: {65, 79}} {
		if low, high, _ := binOf(&cost.Work{Tokens: tokens}); [2]int{low, high} != want {
			t.Errorf("%g tokens go with %d to %d", tokens, low, high)
		}
	}
	if _, _, number := binOf(&cost.Work{Tokens: 1 << 40}); number >= numSizes {
		t.Errorf("a huge step is in bin %d", number)
	}
}
