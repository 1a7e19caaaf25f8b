// Package stats holds the accumulators that reports are built from. Each is ready at its
// zero value, and none grows with the number of values that it is given.
package stats

import "math"

// A value's bucket is its exponent and the first bits of its mantissa.
const (
	mantissaBits = 7
	perOctave    = 1 << mantissaBits
	octaves      = 64
	smallest     = 1.0 / (1 << 24) // a smaller value counts as zero
	firstBucket  = (1023 - 24) << mantissaBits
)

// A Sketch estimates the quantiles of values that are not negative, to within 0.4% of
// the value between 1e-7 and 1e12. It takes 1 KiB for each doubling that the values span.
// Do not copy a Sketch that is in use; Merge it into an empty one.
type Sketch struct {
	pages    [octaves]*[perOctave]float64
	zero     float64 // the weight of values under smallest
	weight   float64
	min, max float64
}

// Add counts v with a weight, which is 1 for a plain quantile.
func (s *Sketch) Add(v, weight float64) {
	if !(weight > 0) {
		return
	}
	s.widen(v, v)
	s.weight += weight
	if !(v >= smallest) {
		s.zero += weight
		return
	}
	bucket := bucketOf(v)
	s.page(int(bucket / perOctave))[bucket%perOctave] += weight
}

func (s *Sketch) widen(low, high float64) {
	if low < s.min || s.weight == 0 {
		s.min = low
	}
	if high > s.max || s.weight == 0 {
		s.max = high
	}
}

func (s *Sketch) page(octave int) *[perOctave]float64 {
	if s.pages[octave] == nil {
		s.pages[octave] = new([perOctave]float64)
	}
	return s.pages[octave]
}

// Merge adds all that other has counted.
func (s *Sketch) Merge(other *Sketch) { s.mergeTimes(other, 1) }

func (s *Sketch) mergeTimes(other *Sketch, times float64) {
	if other.weight == 0 {
		return
	}
	s.widen(other.min, other.max)
	s.weight += times * other.weight
	s.zero += times * other.zero
	for octave, from := range other.pages {
		if from == nil {
			continue
		}
		to := s.page(octave)
		for i, weight := range from {
			to[i] += times * weight
		}
	}
}

// Weight returns the sum of the weights.
func (s *Sketch) Weight() float64 { return s.weight }

// Quantile returns the least value that at least the share q of the weight does not
// exceed. It is exact for 0 and 1, and NaN for an empty sketch.
func (s *Sketch) Quantile(q float64) float64 {
	switch {
	case s.weight == 0:
		return math.NaN()
	case q >= 1:
		return s.max
	}
	// The largest value is known exactly, so the last bucket's middle stands only for several.
	reached := func(seen, weight float64) bool {
		return weight > 0 && seen >= q*s.weight && (seen < s.weight || weight > 1)
	}
	seen := s.zero
	if q <= 0 || reached(seen, s.zero) {
		return s.min
	}
	for octave, page := range s.pages {
		for i := 0; page != nil && i < perOctave; i++ {
			seen += page[i]
			if reached(seen, page[i]) {
				bucket := uint64(firstBucket + octave*perOctave + i)
				return min(max(math.Float64frombits((2*bucket+1)<<(51-mantissaBits)), s.min), s.max)
			}
		}
	}
	return s.max
}

// WeightFrom returns the weight of the values in v's bucket and above it.
func (s *Sketch) WeightFrom(v float64) (weight float64) {
	if !(v >= smallest) {
		return s.weight
	}
	for bucket := bucketOf(v); bucket < octaves*perOctave; bucket++ {
		page := s.pages[bucket/perOctave]
		if page != nil {
			weight += page[bucket%perOctave]
		}
	}
	return weight
}

func bucketOf(v float64) uint64 {
	return min(math.Float64bits(v)>>(52-mantissaBits)-firstBucket, octaves*perOctave-1)
}

// Values is a Sketch that also knows its exact mean.
type Values struct {
	Sketch
	sum float64
}

// Add counts v that many times.
func (s *Values) Add(v float64, times int) {
	s.Sketch.Add(v, float64(times))
	s.sum += v * float64(times)
}

// Merge adds all that other has counted.
func (s *Values) Merge(other *Values) {
	s.Sketch.Merge(&other.Sketch)
	s.sum += other.sum
}

// Mean returns NaN if there is no value.
func (s *Values) Mean() float64 { return s.sum / s.weight }
