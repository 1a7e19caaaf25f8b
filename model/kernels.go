package model

import (
	"slices"
	"strings"

	"stepcheck/model/document"
)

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

// ParseClass returns the class with a name.
func ParseClass(name string) (Class, error) {
	i := slices.Index(ClassNames(), strings.ToLower(strings.TrimSpace(name)))
	if i < 0 {
		return 0, document.Unknown("class", name, ClassNames())
	}
	return Class(i), nil
}

// MarshalText returns the class's name.
func (c Class) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

// ByClass returns the time on the device.
func (b Breakdown) ByClass() [NumClasses]float64 {
	return [NumClasses]float64{
		GEMM: b.Linear - b.Experts - b.Elementwise, Experts: b.Experts, Attention: b.Attention,
		Head: b.Head, Communication: b.Communication, Other: b.Elementwise,
	}
}

// A KernelSum is all the calls of one kernel in a trace, on the mean rank.
type KernelSum struct {
	Name    string  `json:"name"`
	Class   Class   `json:"class"`
	Unknown bool    `json:"unknown,omitempty"` // no pattern knows its name, so it counts as Other
	Calls   int     `json:"calls"`
	Seconds float64 `json:"seconds"`
}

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
