package calibrate

import "testing"

func TestSizeBinsTileTheTokens(t *testing.T) {
	for tokens := 1; tokens <= sizeEnd(numSizes-1); tokens++ {
		if size := sizeOf(tokens); tokens > sizeEnd(size) || size > 0 && tokens <= sizeEnd(size-1) {
			t.Fatalf("%d tokens are in bin %d, which ends at %d", tokens, size, sizeEnd(size))
		}
	}
	if got := sizeOf(1 << 30); got != numSizes-1 {
		t.Errorf("a huge step is in bin %d", got)
	}
}
