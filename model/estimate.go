package model

import (
	"iter"
	"slices"
)

// An Estimate is a projector's answer for one batch. Only Seconds is required:
// a zero in any other field means that the projector does not say.
type Estimate struct {
	Seconds      float64
	Breakdown    Breakdown // adds up to Seconds
	FLOPs        float64   // on one device
	Bytes        float64   // of memory traffic on one device
	Bound        Bound
	Extrapolated bool // the batch lies outside what the projector was fitted on

	// Wait is the part of Seconds that an engine in lockstep owes to its peers: the time beyond that of engines all like itself.
	Wait float64

	terms []Term // under a model's own names
}

// A Breakdown splits a step's time by operator, in seconds.
type Breakdown struct {
	Linear        float64 `json:"linear_s"` // projections, MLPs, experts and the elementwise work between them
	Attention     float64 `json:"attention_s"`
	Head          float64 `json:"head_s"`
	Communication float64 `json:"communication_s"`
	Overhead      float64 `json:"overhead_s"` // host time that the device does not hide

	// Parts of Linear, whose rest is the dense matrix products. Elementwise has the norms, the activations and the sampler.
	Experts, Elementwise float64 `json:"-"`
}

// Total is the sum of the parts; it is zero if there is no breakdown.
func (b Breakdown) Total() float64 {
	return b.Linear + b.Attention + b.Head + b.Communication + b.Overhead
}

// Bound names the resource that accounts for most of a step's time.
type Bound string

// The resources that can bound a step.
const (
	BoundCompute       Bound = "compute"
	BoundMemory        Bound = "memory"
	BoundCommunication Bound = "communication"
	BoundOverhead      Bound = "overhead"
)

// A Term is a named part of a projected time.
type Term struct {
	Name    string
	Seconds float64
}

// WithTerms returns e with terms under a model's own names, such as "kv_read". They need not
// add up to e.Seconds. The names must differ from each other.
func (e Estimate) WithTerms(terms ...Term) Estimate {
	e.terms = slices.Clone(terms)
	return e
}

// Terms yields each term's name and seconds: those given to [Estimate.WithTerms], in their
// order, or else those of the Breakdown. It does not allocate.
func (e Estimate) Terms() iter.Seq2[string, float64] {
	return func(yield func(string, float64) bool) {
		if len(e.terms) == 0 {
			e.Breakdown.Terms()(yield)
			return
		}
		for _, t := range e.terms {
			if !yield(t.Name, t.Seconds) {
				return
			}
		}
	}
}

// Terms yields the five parts under their names in JSON, or none if there is no breakdown.
func (b Breakdown) Terms() iter.Seq2[string, float64] {
	return func(yield func(string, float64) bool) {
		_ = b != Breakdown{} && yield("linear", b.Linear) && yield("attention", b.Attention) && yield("head", b.Head) &&
			yield("communication", b.Communication) && yield("overhead", b.Overhead)
	}
}
