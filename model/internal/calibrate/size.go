package calibrate

import (
	"stepcheck/model/internal/cost"
	"stepcheck/model/sample"
)

// Steps are binned by kind and size: the fitter samples each bin apart, and the
// correction has one factor for each.
const (
	numKinds = 2   // decode, and with prefill
	numSizes = 110 // to 131,072 tokens; the last holds all larger steps too
)

func kindOf(w *cost.Work) int { return int(min(w.Prefills, 1)) }

func kindName(kind int) string { return [numKinds]string{"decode", "with_prefill"}[kind] }

// sizeOf bins a step's tokens. The round sizes at which CUDA graphs and GEMM tiles end run
// other kernels than their neighbours, so each has a bin of its own, between those for the
// sizes below and above it. They are 1, 2, 4, 8, 16, 24, 32, and then four in each doubling.
func sizeOf(tokens int) int {
	var round int // the first at or above tokens
	switch last := tokens - 1; {
	case tokens <= 16:
		round = sample.SizeClass(last, 0)
	case tokens <= 32:
		round = 3 + last/8
	default:
		round = sample.SizeClass(last, 2) - 9
	}
	size := 2*round + 1
	if size >= numSizes || tokens == sizeEnd(size) {
		return min(size, numSizes-1)
	}
	return 2 * round
}

// sizeEnd is the most tokens in a bin.
func sizeEnd(size int) int {
	round, below := size/2, 1-size%2
	switch {
	case round <= 4:
		return 1<<round - below
	case round <= 6:
		return 8*(round-2) - below
	}
	return (5+(round+1)%4)<<((round+5)/4) - below
}
