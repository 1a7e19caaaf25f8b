package model

// A Class is a kind of kernel. The time of a step's kernels of one class is a measured term.
type Class int

// The classes.
const (
	GEMM          Class = iota // dense matrix products, without the head
	Experts                    // the experts' matrix products
	Attention                  // without the projections around it
	Head                       // the product with the vocabulary
	Communication              // collectives and transfers between devices
	Other                      // norms, rotary embeddings, activations, routing, cache writes, sampling and copies
	NumClasses
)

// ClassNames returns the classes' names, in order.
func ClassNames() []string {
	return []string{"gemm", "experts", "attention", "head", "communication", "other"}
}

func (c Class) String() string { return ClassNames()[c] }

// Kernels is what a profiler saw of a step on a device. Times are in seconds, and the means over
// the ranks that were traced.
type Kernels struct {
	// Seconds add up to the step's. Kernels that overlap share the time that they have in common.
	Seconds [NumClasses]float64

	// Neither of these is part of the step's time.
	Wait float64 // in collectives, for the slowest rank; 0 unless several were traced
	Idle float64 // between the step's kernels: the host's time, which a profiler lengthens

	NoContexts bool // the batch's contexts are not known, so attention cannot be judged
}
