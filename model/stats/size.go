package stats

import (
	"strings"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/sample"
)

// Classes are numbered from 0 and below these counts, so they can index arrays.
// The last one holds all that is larger.
const (
	Octaves = 32
	Halves  = 2 * Octaves
)

// A Range is the counts from Low to High, both included.
type Range struct {
	Low  int `json:"min"`
	High int `json:"max"`
}

// String returns "8-15", or "1" for a range of one.
func (r Range) String() string {
	if r.Low == r.High {
		return human.Count(r.Low)
	}
	return human.Count(r.Low) + "-" + human.Count(r.High)
}

// Of returns "8-15 requests" or "1 request", for a unit in the plural.
func (r Range) Of(unit string) string {
	if r.High == 1 {
		unit = strings.TrimSuffix(unit, "s")
	}
	return r.String() + " " + unit
}

// Octave returns n's class among 0, 1, 2-3, 4-7, 8-15 and so on.
func Octave(n int) int { return min(sample.SizeClass(n, 0), Octaves-1) }

// OctaveRange returns the counts in a class of Octave.
func OctaveRange(class int) Range {
	low, high := sample.SizeBounds(class, 0)
	return Range{low, high}
}

// Half returns n's class among 0, 1, 2, 3, 4-5, 6-7, 8-11, 12-15, 16-23 and so on.
func Half(n int) int { return min(sample.SizeClass(n, 1), Halves-1) }

// Padded returns n's class among 1, 2, 3, 4, 5-6, 7-8, 9-12, 13-16 and so on. They end at the
// sizes of CUDA graphs: a step of 9 tokens is padded, and so is unlike one of 8.
func Padded(n int) int { return Half(n - 1) }

// Size returns the count that says most about a step's cost: its requests if they all
// decode, and else its tokens.
func Size(t model.Totals) int {
	if t.Phase() == model.Decode {
		return t.Requests()
	}
	return t.Tokens()
}

// SizeUnit names what Size counts in a phase.
func SizeUnit(phase model.Phase) string {
	if phase == model.Decode {
		return "requests"
	}
	return "tokens"
}
